"""`nnrnn check`: check everything that is built in, or one thing from a user's file."""

import argparse
import json
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnrnn import loop, models, nn, recurrent
from nnrnn.autograd import OPS
from nnrnn.recurrent import Cell, Layer, cells
from nnrnn.seeding import seeded
from nnrnn.testing import (
    Report,
    check_backward,
    check_cell,
    check_gradient,
    check_layer,
    check_object,
    gradcheck,
)
from nnrnn.testing.adapters.modules import is_module
from nnrnn.testing.adapters.objects import is_layer
from nnrnn.testing.examples import arguments_for
from nnrnn.testing.report import combine, crash, deliver

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
USAGE = 2  # as in argparse: nothing was checked


class UsageError(Exception):
    """The target cannot be checked as it is given."""


def add_parser(subparsers: Any) -> None:
    """Add `check`."""
    parser = subparsers.add_parser(
        "check",
        help="check gradients: of everything built in, or of your own code",
        description="Check every built-in op, cell and layer, or one thing from a file.",
        epilog="Exit status: 0 pass, 1 fail, 3 inconclusive, 2 if nothing could be checked.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "target",
        nargs="?",
        metavar="FILE:NAME",
        help="a cell, layer, module or function of nnrnn, PyTorch or JAX; an object with forward "
        "and backward; a step for scan; or NAME_forward "
        "with NAME_backward. The file's NAME_inputs() or example_inputs() returns its arguments",
    )
    parser.add_argument(
        "--returns-gradient",
        action="store_true",
        help="the function returns (loss, gradient): check that gradient",
    )
    parser.add_argument(
        "--order", type=int, choices=(1, 2), default=1, help="2 for second derivatives"
    )
    parser.add_argument("--time-axis", type=int, metavar="AXIS", help="the axis of the time steps")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled engine")


def run(args: argparse.Namespace) -> int:
    """Run the checks, print the result and return the exit status."""
    with seeded(0):
        if args.target is None and (
            args.order == 2 or args.time_axis is not None or args.returns_gradient
        ):
            options = "--order, --time-axis and --returns-gradient"
            print(f"nnrnn check: error: {options} need a FILE:NAME", file=sys.stderr)
            return USAGE
        if args.target is None:
            return _check_built_ins(args)
        try:
            with redirect_stdout(sys.stderr):  # what the file prints is not part of the report
                report = _check_target(args)
        except UsageError as error:
            print(f"nnrnn check: error: {error}", file=sys.stderr)
            return USAGE
        except (Exception, SystemExit) as error:  # Python's status 1 would mean a wrong gradient
            traceback.print_exception(error)
            return USAGE
    if report.error:
        traceback.print_exception(report.error)
    print(report.to_json() if args.json else report)
    return STATUS[report.verdict]


def _check_built_ins(args: argparse.Namespace) -> int:
    reports = {}
    if not args.json:
        print(f"{'kind':<7}{'name':<22}{'verdict':<14}resolution")
    for kind, name, check in _built_ins(not args.no_compile):
        try:
            report = check()
        except Exception as error:  # one broken op should not hide the other rows
            report = crash(name, error)
        reports[name] = deliver(report, name, raise_exception=False)
        if not args.json:
            resolution = f"{report.resolution:.0e}" if report.resolution else "-"
            print(f"{kind:<7}{name:<22}{report.verdict:<14}{resolution}", flush=True)
    if args.json:
        print(json.dumps([json.loads(report.to_json()) for report in reports.values()]))
    else:
        print(f"\n{sum(map(bool, reports.values()))} of {len(reports)} pass")
        for report in reports.values():
            if not report:
                print(report)
    return STATUS[combine(reports).verdict]


def _built_ins(compiled: bool) -> Iterator[tuple[str, str, Callable[[], Report]]]:
    rng = np.random.default_rng(0)

    def check_op(name: str) -> Report:
        calls = [arguments_for(name, lambda o: o[int(rng.integers(len(o)))], rng) for _ in range(5)]
        reports = [gradcheck(OPS[name], *a, raise_exception=False, **k) for a, k in calls]
        return combine({f"example {i}": report for i, report in enumerate(reports)})

    for name in OPS:
        yield "op", name, partial(check_op, name)
    lstm, gru = partial(cells.LSTMCell, 3, 4), partial(cells.GRUCell, 3, 4)
    special: dict[str, tuple[Any, ...]] = {
        "ProjectedLSTMCell": (3, 4, 2),
        "LayerNormLSTMCell": (3, 4, 0.3),
        "VariationalDropout": (gru(), 0.3),
        "Zoneout": (lstm(), 0.3),
    }
    for name in cells.__all__:
        cell = getattr(cells, name)(*special.get(name, (3, 4)))
        yield "cell", name, partial(check_cell, cell, compiled=compiled, raise_exception=False)
    x = rng.normal(size=(3, 5, 3))
    for module in [
        *(nn.Linear(3, 2), nn.LayerNorm(3), nn.Dropout(0.3), nn.Embedding(3, 2)),
        *(nn.RMSNorm(3), recurrent.CausalConv1d(3, 3)),
        recurrent.Residual(cells.GRUCell(3, 3), nn.RMSNorm(3)),
        recurrent.Recurrent(lstm(), learn_initial_state=True, recompute=2),
        recurrent.Reverse(gru()),
        recurrent.Bidirectional(lstm(), gru(), "product"),
        recurrent.Stack(gru())
        .add(lstm(), reverse=True, depends=2)
        .add(nn.Linear(8, 2), depends=(2, 1)),
        *(stack(3, 4, 2, dropout=0.3) for stack in (recurrent.RNN, recurrent.GRU, recurrent.LSTM)),
        models.StackedLSTM(3, 4, 2, 0.3),
        models.Network(gru(), nn.Linear(4, 2), "mean"),
        models.LSTMNetwork(3, 4, 2, 1, 0.3, bidirectional=True),
    ]:
        given = x.argmax(axis=-1) if isinstance(module, nn.Embedding) else x
        yield "layer", type(module).__name__, partial(_check_module, module, (given,))


def _check_module(
    module: Any, inputs: tuple[Any, ...], context: Any = None, **options: Any
) -> Report:
    keywords = {"context": context} if context else {}
    reports = {
        "gradients": gradcheck(module, *inputs, raise_exception=False, **options, **keywords)
    }
    if not isinstance(module, Layer):
        return reports["gradients"]
    rules = check_layer(module, inputs[0], raise_exception=False, **keywords)
    reports["the handling of padding, resets and chunks"] = rules
    return combine(reports)


def _check_target(args: argparse.Namespace) -> Report:
    file, _, name = args.target.removesuffix(".apply").rpartition(":")
    if not file or not name:
        raise UsageError(f"expected FILE:NAME, such as cell.py:MyCell, but got {args.target!r}")
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file}")
    sys.path.insert(0, str(Path(file).resolve().parent))  # so that it can import its neighbours
    try:
        return deliver(_check_named(runpy.run_path(file), name, args), name, False)
    finally:
        sys.path.pop(0)


def _check_named(scope: dict[str, Any], name: str, args: argparse.Namespace) -> Report:
    """Choose and run the check that suits the object called `name` in the user's file."""
    stem = name.removesuffix("forward").removesuffix("backward").removesuffix("_")
    forward, backward, maker = (
        f"{stem}_{end}".lstrip("_") for end in ("forward", "backward", "inputs")
    )
    subject: Any = scope.get(name)
    context = scope[f"{name}_context"]() if f"{name}_context" in scope else None

    def inputs() -> tuple[Any, ...]:
        if make := scope.get(maker) or scope.get("example_inputs"):
            return given if isinstance(given := make(), tuple) else (given,)
        modules = subject.named_modules() if isinstance(subject, nn.Module) else []
        first = next(
            (m for _, m in modules if hasattr(m, "input_size") or isinstance(m, nn.Embedding)), None
        )
        if width := getattr(first, "input_size", None):
            return (np.random.default_rng(0).normal(size=(3, 5, width)),)
        raise UsageError(f"{name} needs inputs: define {maker}(), returning a tuple of arguments")

    def first_order(check: Callable[..., Report], *arguments: Any, **keywords: Any) -> Report:
        if args.order == 2:
            raise UsageError(
                f"--order 2 is for what gradcheck checks, but {name} needs {check.__name__}"
            )
        if args.time_axis is not None:
            keywords["time_axis"] = args.time_axis
        return check(*arguments, raise_exception=False, **keywords)

    function = scope.get(forward) or scope.get(stem)
    has_methods = is_layer(subject)
    if args.returns_gradient and callable(subject):
        return first_order(check_gradient, subject, *inputs())
    if (
        function
        and backward in scope
        and not (is_module(subject) or has_methods or _is_automatic(subject))
    ):
        return first_order(check_backward, function, scope[backward], *inputs())
    if isinstance(subject, Cell) or (isinstance(subject, type) and issubclass(subject, Cell)):
        return first_order(check_cell, subject, context=context, compiled=not args.no_compile)
    if isinstance(subject, type) and not _is_automatic(subject):
        raise UsageError(
            f"{name} is a class. Make one in the file, model = {name}(...), and check that"
        )
    if has_methods and not isinstance(subject, type):
        parameters = scope.get(f"{name}_parameters")
        return first_order(check_object, subject, *inputs(), parameters=parameters)
    if not callable(subject):
        raise UsageError(f"the file has no function or module {name}, nor {forward} and {backward}")
    if name.endswith("forward") and not _is_automatic(subject):
        raise UsageError(f"the file has {name} but no {backward}")
    given, options = inputs(), {"order": args.order, "time_axis": args.time_axis}
    if len(given) == 1 and isinstance(given[0], dict) and given[0].keys() >= {"xs", "state"}:
        rest = {key: value for key, value in given[0].items() if key not in ("xs", "state")}
        return _check_module(
            loop.scan, (subject, given[0]["xs"], given[0]["state"]), **options, **rest
        )
    return _check_module(subject, given, context, **options)


def _is_automatic(subject: Any) -> bool:
    """Whether `subject` is an op, a `torch.autograd.Function` or a `jax.custom_vjp`."""
    return any(hasattr(subject, name) for name in ("rule", "setup_context", "defvjp", "defjvp"))
