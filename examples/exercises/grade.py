"""Grade a file of answers to the exercises.

    python examples/exercises/grade.py answers.py [NAME ...]

The forward passes and inputs come from problems.py beside this script, whatever the file says.
Exit status: 0 if all that was graded passes, 1 if any of it does not, 2 if nothing was graded.
"""

import argparse
import copy
import functools
import json
import runpy
import sys
import traceback
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

import nnrnn
from nnrnn.autograd import OPS
from nnrnn.autograd.trees import leaves, map_leaves
from nnrnn.testing import Finding, Report

PROBLEMS = Path(__file__).resolve().with_name("problems.py")
COURSE = runpy.run_path(str(PROBLEMS))  # a copy of its own, which no answer can import and change
CELLS = {"MinimalCell": ("w_f", "w_g"), "LeakyCell": ("w", "leak")}  # and what their steps read
NAMES = [n.removesuffix("_forward") for n in COURSE if n.endswith("_forward") or n in CELLS]

SEQUENCES = "leaky_rnn", "coupled_lstm", "masked_rnn", "truncated_rnn", "checkpointed_rnn"
FIXED_CACHE = "checkpointed_rnn", "online"  # doing without the saved states is the exercise
FORBIDDEN = {"autograd", "jax", "solutions", "tensorflow", "torch"}
NOISY = 500  # a finite difference magnifies rounding by more, and a formula by less than 10


class Refused(Exception):
    """The answer leaves the work to something else, or is not there."""


def by_hand(function):
    """`function`, which is refused if it puts anything on nnrnn's tape."""

    def next_node():
        return (nnrnn.Tensor(0.0, requires_grad=True) + 0).node.number

    def guarded(*args):
        before = next_node()
        result = function(*args)
        if next_node() != before + 1:
            raise Refused("it uses nnrnn's tape. Write the backward pass with arrays alone")
        return result

    return guarded


@contextmanager
def without_built_in_derivatives():
    """Let the `rule` of each of nnrnn's ops give its result, but not its backward pass."""

    def refuse(*_):
        raise Refused("it calls one of nnrnn's backward passes. Write your own")

    def forward_only(rule):
        return lambda *args, **keywords: (rule(*args, **keywords)[0], refuse)

    with ExitStack() as patches:
        for op in (op for op in OPS.values() if hasattr(op, "rule")):
            patches.enter_context(mock.patch.object(op, "rule", forward_only(op.rule)))
        yield


def magnification(gradients, dy, inputs):
    """How much more the gradients move than the inputs, when those change in their last digits."""
    rng, change = np.random.default_rng(0), 1e-15

    def jittered(value):
        is_float = value.dtype.kind == "f"
        return np.array(value * (1 + change * rng.normal(size=value.shape))) if is_float else value

    runs = [gradients(*copy.deepcopy((dy, *map_leaves(jittered, inputs)))) for _ in range(5)]
    flat = np.array([np.concatenate(leaves(run), axis=None) for run in runs], float)
    spread = np.median(np.abs(flat - np.median(flat, axis=0)), axis=0)
    return spread.max() / np.abs(flat).max() / change


def on_real_numbers(forward):
    """`forward`, which is refused if it is given complex numbers."""

    def guarded(*args, **keywords):
        if any(map(np.iscomplexobj, leaves((args, keywords)))):
            raise Refused("it takes a complex step through the forward pass. Derive the gradient")
        return forward(*args, **keywords)

    return guarded


def function_exercise(name, answers):
    """The course's forward pass, the student's two passes, and the course's inputs."""
    if not callable(backward := answers.get(f"{name}_backward")):
        raise Refused(f"the file has no function {name}_backward")
    forward = COURSE[f"{name}_forward"]
    if f"{name}_forward" in (scope := getattr(backward, "__globals__", {})):
        scope[f"{name}_forward"] = on_real_numbers(scope[f"{name}_forward"])
    own = forward if name in FIXED_CACHE else answers.get(f"{name}_forward", forward)
    return forward, own, backward, COURSE[f"{name}_inputs"]()


def cell_exercise(name, answers):
    """The same for one step of a cell, as a function of `x`, `h_prev` and a dict of weights."""
    if name not in answers or not callable(getattr(answers[name], "step_backward", None)):
        raise Refused(f"the file has no class {name} with a method step_backward")
    ours, theirs = COURSE[name](), answers[name]()
    fixed = {key: array.astype(float) for key, array in ours.state_dict().items()}

    def holding(cell, weights):
        cell = copy.copy(cell)
        vars(cell).update(fixed | weights)
        return cell

    def step_of(cell):
        def forward(x, h_prev, weights):
            (h,), saved = holding(cell, weights).step(x, nnrnn.State("h", [h_prev]))
            return h, (weights, saved)

        return forward

    def backward(dh, cache):
        weights, saved = cache
        dx, (dh_prev,), dweights = holding(theirs, weights).step_backward(
            saved, nnrnn.State("h", [dh])
        )
        if dweights.keys() != weights.keys():
            raise Refused(f"it must return the gradients of {[*weights]}, not of {[*dweights]}")
        return dx, dh_prev, dweights

    x, h_prev = COURSE["normal"]((COURSE["B"], len(fixed["u"])), (COURSE["B"], COURSE["H"]))
    inputs = x, h_prev, {key: fixed[key] for key in CELLS[name]}
    return step_of(ours), step_of(theirs), backward, inputs


def with_constant_states(forward, inputs):
    """The function whose true gradient is the truncated one: later chunks start from constants."""
    states, chunk = forward(*inputs)[0], COURSE["CHUNK"]

    def truncated(x, h, u, w):
        starts = {t: states[:, t - 1] if t else h for t in range(0, x.shape[1], chunk)}
        parts = [forward(x[:, t : t + chunk], start, u, w)[0] for t, start in starts.items()]
        return np.concatenate(parts, axis=1), None

    return truncated


def hint_on(own, forward, inputs):
    """How the student's forward pass differs from the course's, or nothing if it does not."""
    try:
        theirs, ours = (function(*copy.deepcopy(inputs))[0] for function in (own, forward))
        error = np.abs(theirs - ours).max() / np.abs(ours).max()
    except Exception:
        error = np.inf
    if error < 1e-13:
        return None
    how = "slightly, as if by an epsilon" if error < 1e-2 else "or does not run"
    return f"your forward pass differs from the course's, {how}. The course's was used"


def check(name, forward, own, backward, inputs):
    """Compare the student's gradients with the slopes of the course's forward pass."""
    truth = with_constant_states(forward, inputs) if name == "truncated_rnn" else forward
    hint = hint_on(own, forward, inputs)

    @functools.wraps(truth)  # so that the report has the names of the inputs
    def output(*inputs):
        return truth(*inputs)[0]

    @by_hand
    def gradients(dy, *inputs):
        return backward(dy, (forward if hint else own)(*inputs)[1])

    time_axis = {"x": 1} | ({"mask": 1} if name == "masked_rnn" else {})
    options = {"time_axis": time_axis if name in SEQUENCES else None, "raise_exception": False}
    report = nnrnn.check_backward(output, gradients, *inputs, cache=False, **options)
    if (
        not (report.findings or report.unchecked)
        and magnification(gradients, output(*inputs), inputs) > NOISY
    ):
        raise Refused(
            "rounding shows in its result, as in a finite difference. Derive the gradient"
        )
    report.notes += [hint] if hint else []
    return report


def moved(value):
    """An input with other floats in it, so that no answer passes on one set of numbers alone."""
    factors = np.random.default_rng(1).uniform(0.6, 1, value.shape)
    return np.array(value * factors) if value.dtype.kind == "f" else value


def grade(name, answers, loaded):
    """The report on one exercise. Its verdict is a pass or a failure."""
    try:
        *passes, inputs = (cell_exercise if name in CELLS else function_exercise)(name, answers)
        for values in (inputs, map_leaves(moved, inputs)):
            report = check(name, *passes, values)
            # An answer that is right to 7 digits has the right derivative, in float32.
            is_right = report or (report.cause in ("float32", "precision") and not report.unchecked)
            report.verdict, report.cause = "pass" if is_right else "fail", None
            if not report:
                break
        if imported := FORBIDDEN & sys.modules.keys() - loaded:
            raise Refused(f"the file imports {min(imported)}, which could do the work for it")
    except (Exception, SystemExit) as error:
        report = Report("fail", findings=[Finding("answer", f"{type(error).__name__}: {error}")])
    report.subject, report.checked = name, ""
    return report


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="your copy of problems.py, with the answers")
    parser.add_argument("names", nargs="*", metavar="NAME", help="the exercises; by default, all")
    parser.add_argument("--json", action="store_true", help="print a JSON list of the reports")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"there is no exercise {unknown[0]}. Choose from {', '.join(NAMES)}")
    if args.file.resolve() == PROBLEMS:
        parser.error("answers are graded against problems.py, so write yours in a copy of it")
    loaded = set(sys.modules)
    sys.path.append(str(args.file.resolve().parent))  # so that it can import its neighbours
    with redirect_stdout(sys.stderr):  # what the file prints is not part of the report
        try:
            answers = runpy.run_path(str(args.file))
        except (Exception, SystemExit) as error:
            traceback.print_exception(error)
            return 2
        with without_built_in_derivatives():
            reports = [grade(name, answers, loaded) for name in args.names or NAMES]
    for report in reports:
        if report.error and not isinstance(report.error, NotImplementedError | Refused):
            traceback.print_exception(report.error)
    if args.json:
        print(json.dumps([json.loads(report.to_json()) for report in reports]))
    else:
        print(*reports, f"{sum(map(bool, reports))} of {len(reports)} pass", sep="\n")
    return 0 if all(reports) else 1


if __name__ == "__main__":
    sys.exit(main())
