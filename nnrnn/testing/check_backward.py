"""Backward passes that are written out by hand: as a function, as a method, or beside a loss."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Array
from .adapters.calls import (
    Call,
    by_name,
    float_leaves,
    is_float,
    map_named,
    positional,
    title,
    widened,
)
from .adapters.libraries import Library, to_numpy
from .adapters.objects import attributes, copy_with, follow, is_layer
from .numerics.problem import Problem, TimeAxis, Values
from .numerics.verdict import judge
from .report import Report, deliver, fail, inconclusive

#: Runs the forward pass on a library's arrays. Returns the output, and a function from the
#: upstream gradient to the gradients, by name.
Forward = Callable[[dict[str, Any]], tuple[Any, Callable[[Any], dict[str, Any]]]]


class WrongForm(TypeError):
    """The code returns more than its entry point can place. That is no verdict on its numbers."""


def check_backward(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    /,
    *inputs: Any,
    cache: bool | None = None,
    time_axis: TimeAxis = None,
    raise_exception: bool = True,
    **constants: Any,
) -> Report:
    """Check a backward pass that is written as a function.

    Args:
        forward: `forward(*inputs)` returns an array, or a tuple of them.
        backward: `backward(dout, *inputs)` returns one gradient for each input, with None for
            integers and booleans. For several outputs it takes a tuple, or one argument for each.
            It may change or use up what it is given.
        *inputs: Arrays, or dicts, lists and tuples of them. The functions get float64 copies.
        cache: Whether `forward` returns a cache last, which `backward` takes in place of the
            inputs. By default, whether `backward` has a parameter called `cache`, or has too few
            parameters to take the inputs.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **constants: Passed along wherever the inputs are, and not differentiated.

    Example:
        ```python
        print(nnrnn.check_backward(np.sin, lambda dy, x: dy * np.cos(x), np.arange(3.0)))
        ```
    """
    __tracebackhide__ = True
    call = Call(forward, inputs, constants, [Library()])
    cached = _takes_cache(backward, len(inputs)) if cache is None else cache

    def run(tensors: dict[str, Any]) -> Any:
        out, saved = _without_cache(call(tensors)) if cached else (call(copy.deepcopy(tensors)), 0)
        rest = ([saved], {}) if cached else call.arguments(tensors)
        return out, lambda dout: _by_input(_apply(backward, dout, *rest), call, every=True)

    report = _check(call, run, time_axis, f"your function {title(backward)}", every=True)
    if cache is None and not (cached or report) and isinstance(call.result(lambda y: y), tuple):
        advice = (
            "If the last is a cache for backward, pass cache=True or call its parameter `cache`, "
            "and otherwise pass cache=False"
        )
        if report.error:
            raise TypeError(f"forward returns several values. {advice}.") from report.error
        report.notes.append(f"forward returns several values. {advice}")
        if len(inputs) == 1:  # so backward's parameters fit both readings
            report.verdict, report.cause = "inconclusive", "nothing to check"
    return deliver(report, title(backward), raise_exception)


def check_gradient(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    time_axis: TimeAxis = None,
    raise_exception: bool = True,
    **constants: Any,
) -> Report:
    """Check a function that returns a loss and its gradient, as for `scipy.optimize`.

    Args:
        function: Returns `(loss, gradients)`, with a gradient for the first input or for each.
        *inputs: Arrays, or dicts, lists and tuples of them. The function gets float64 copies.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **constants: Passed on, and not differentiated.

    Example:
        ```python
        print(nnrnn.check_gradient(lambda w: (w @ w, 2 * w), np.arange(3.0)))
        ```
    """
    __tracebackhide__ = True
    if inputs and type(inputs[0]) is list and all(type(item) is int for item in inputs[0]):
        inputs = np.array(inputs[0], float), *inputs[1:]
    call = Call(function, inputs, constants, [Library()])

    def run(tensors: dict[str, Any]) -> Any:
        result = call(tensors)
        if not isinstance(result, tuple | list) or len(result) < 2 or to_numpy(result[0]).size != 1:
            raise TypeError(
                f"{title(function)} must return (loss, gradients), with one number as the loss. "
                "For a separate backward function, use check_backward."
            )
        grads = result[1] if len(result) == 2 else tuple(result[1:])
        return result[0], lambda dloss: _scaled(_by_input(grads, call), dloss)

    report = _check(call, run, time_axis, f"the gradient that {title(function)} returns")
    return deliver(report, title(function), raise_exception)


def check_object(
    layer: Any,
    /,
    *inputs: Any,
    parameters: Mapping[str, str] | None = None,
    time_axis: TimeAxis = None,
    raise_exception: bool = True,
    **constants: Any,
) -> Report:
    """Check an object that has `forward` and `backward` methods, and stores its gradients.

    Args:
        layer: Its `backward(dout)` returns the gradients of the inputs, and sets or adds to those
            of the parameters. Each call is made on a `copy.deepcopy` of it.
        *inputs: The arguments of `forward`, which gets float64 copies.
        parameters: Where each parameter and its gradient are: `{"W": "dW"}`, or with a path,
            `{"params.W": "grads.W"}`. By default, each float array `W` goes with `dW`, also in
            the layers that it holds.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **constants: Passed to `forward`, and not differentiated.
    """
    __tracebackhide__ = True
    if not is_layer(layer):
        raise TypeError(f"{title(layer)} must have forward and backward methods. Try gradcheck.")
    if not isinstance(parameters, Mapping | None):
        raise TypeError(f'parameters must be a dict such as {{"W": "dW"}}, but got {parameters!r}')
    found, is_default = attributes(layer), parameters is None
    if parameters is None:
        names = [k for k, value in found.items() if hasattr(value, "__array__") and is_float(value)]
        parameters = {k: _with_d(k) for k in names if k not in map(_with_d, names)}
    call = Call(layer.forward, inputs, constants, [Library()], owner=())
    paths: dict[str, tuple[str, str]] = {}  # of each parameter and of its gradient
    for path, gradient in parameters.items():
        for name, leaf in by_name({path: follow(layer, path)}).items():
            if not is_float(leaf):
                raise ValueError(
                    f"parameters names {name!r}, but {title(layer)} has no floats there"
                )
            if np.ndim(leaf) and any(leaf is call.arrays[key] for key in paths):
                raise ValueError(f"parameters names the array at {name!r} twice. Leave one out.")
            key = f"self.{name}" if name in call.known else name
            paths[key] = name, gradient + name.removeprefix(path)
            call.known[key], call.arrays[key], call.values[key] = leaf, leaf, widened(leaf)
    named = {id(follow(layer, path)) for pair in paths.values() for path in pair}
    call.known |= {f"self.{k}": value for k, value in found.items() if id(value) not in named}
    cached = "cache" in [p.name for p in positional(layer.backward)]
    is_loss = not inspect.signature(layer.backward).parameters  # it takes no upstream gradient

    def run(tensors: dict[str, Any]) -> Any:
        new = {path: tensors[key] for key, (path, _) in paths.items()}
        for _, gradient in paths.values():
            if is_float(stored := follow(layer, gradient)):
                new[gradient] = call.library.wrap(np.zeros_like(widened(stored)), False)
        twin, (args, keywords) = copy_with(layer, new), call.arguments(tensors)
        result = twin.forward(*args, **keywords)
        out, *saved = _without_cache(result) if cached else (result,)

        def backward(dout: Any) -> dict[str, Any]:
            returned = twin.backward() if is_loss else _apply(twin.backward, dout, saved, {})
            grads = _by_input(returned, call)
            for key, (_, gradient) in paths.items():
                grads[key] = follow(twin, gradient)
                if grads[key] is None:
                    note = f"stored no {gradient}. Say where the gradients are with parameters="
                    if is_default:
                        raise inconclusive("nothing to check", f"backward {note}")
                    fail("backward", note)
            return _scaled(grads, dout) if is_loss else grads

        return out, backward

    report = _check(call, run, time_axis, f"your method {title(layer)}.backward")
    if any(finding.name in paths and finding.true == 0 for finding in report.findings):
        report.notes.append("it ran on a copy, so forward must read its parameters through self")
    return deliver(report, title(layer), raise_exception)


def _check(
    call: Call, run: Forward, time_axis: TimeAxis, checked: str, every: bool = False
) -> Report:
    """Check the gradients that `run` gives. With `every`, no float array may be left without."""
    values, fixed = call.values, {*call.held, *by_name(call.keywords)}
    call.run = lambda tensors: run(tensors)[0]
    call.free = [name for name, leaf in call.arrays.items() if getattr(leaf, "requires_grad", 0)]
    floats = [name for name, a in values.items() if is_float(a) and a.size and name not in fixed]

    def forward(values: Values) -> list[Array]:
        with call.running(values) as tensors:
            return [to_numpy(y) for y in float_leaves(call.run(tensors))]

    def backward(values: Values, upstream: list[Array]) -> Values:
        """Every backward pass follows a forward pass of its own, and so gets a fresh cache."""
        with call.running(values) as tensors:
            out, pull_back = run(tensors)
            seeds = (call.library.wrap(u, False) for u in upstream)
            found = pull_back(map_named(lambda _, a: next(seeds) if is_float(a) else None, out))
            return {name: widened(grad) for name, grad in found.items() if grad is not None}

    # The first calls are at other inputs, so that a stale cache from them gives a wrong gradient.
    moved = {name: np.array(0.99 * values[name]) for name in floats}
    try:
        call.discover(moved)
    except Exception:  # they are outside the function's domain
        call.discover(moved := {})
    floats = [name for name in floats if name in values and name not in call.held]
    problem = Problem(values, floats, forward, backward)
    try:
        if grads := call.choose_library(partial(problem.try_out, moved)):
            problem.free = [name for name in floats if name in grads]
        for name in [name for name, array in values.items() if array.dtype.kind in "iu"]:
            if problem.has_gradient(name):  # then these whole numbers are not constants
                values[name] = values[name].astype(float)
                problem.free.append(name)
        report = judge(problem, time_axis)
    finally:
        call.finish()
    if isinstance(report.error, WrongForm):
        raise report.error
    report.checked, report.unchecked = checked, call.unchecked(problem.free)
    # Without `every` an input may have no gradient, but then no part of it may have one.
    covered = {re.split(r"[.\[]", name)[0] for name in problem.free}
    missing = [k for k in floats if k not in problem.free and type(call.arrays[k]) is not float]
    if missing := [name for name in missing if every or re.split(r"[.\[]", name)[0] in covered]:
        advice = (
            "Return one. Pass a constant, such as a target or a mask, by keyword, or make it "
            "an argument's default"
        )
        report.notes.insert(0, f"there was no gradient for {', '.join(missing)}. {advice}")
        if report:
            report.verdict, report.cause = "inconclusive", "nothing to check"
    return report


def _takes_cache(backward: Any, count: int) -> bool:
    """Whether `backward` asks for a cache, or cannot take `count` inputs after its first."""
    if "cache" in [p.name for p in positional(backward)[1:]]:
        return True
    try:
        with suppress(ValueError):  # some built-ins have no signature
            inspect.signature(backward).bind_partial(*range(1 + count))
    except TypeError:
        return True
    return False


def _scaled(grads: dict[str, Any], dloss: Any) -> dict[str, Any]:
    return {k: None if g is None else to_numpy(dloss).item() * widened(g) for k, g in grads.items()}


def _with_d(name: str) -> str:
    """`p.dw` for `p.w`."""
    return re.sub(r"[^.]+$", r"d\g<0>", name)


def _without_cache(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) < 2:
        raise TypeError("forward must return (out, cache), or pass cache=False")
    return result[0] if len(result) == 2 else result[:-1], result[-1]


def _apply(backward: Any, dout: Any, rest: list[Any], constants: dict[str, Any]) -> Any:
    """Call `backward`, with one argument for each output if it has a parameter for each."""
    own = [p for p in positional(backward) if p.name not in constants]
    names, required = [p.name for p in own], sum(p.default is p.empty for p in own)
    count = names.index("cache") if "cache" in names else required - len(rest)
    spread = isinstance(dout, tuple | list) and len(dout) == count > 1
    return backward(*(dout if spread else [dout]), *rest, **constants)


def _by_input(grads: Any, call: Call, every: bool = False) -> dict[str, Any]:
    """What backward returned, by input name. Without `every`, the last inputs may have none."""
    inputs, floats = call.inputs, [k for k, a in call.inputs.items() if float_leaves(a)]
    arrays = [name for name in floats if not np.isscalar(inputs[name])]
    if grads is None and every:
        fail("backward", f"returned None. Return a gradient for each of {', '.join(inputs)}")
    if inputs and not isinstance(grads, dict | None):
        first = next(iter(inputs.values()))
        ours, its = ({k: np.shape(a) for k, a in by_name(t).items()} for t in (grads, first))
        several = isinstance(grads, tuple | list) and ours != its
        only_a_tree = len(inputs) == 1 and "" not in its  # which a longer tuple must belong to
        grads = grads if several and not (only_a_tree and len(grads) > 1) else (grads,)
        while len(grads) > len(inputs) and grads[-1] is None:  # for constants given by keyword
            grads = grads[:-1]
        options = [list(inputs), floats, arrays, [] if every else floats[: len(grads)]]
        if not (fits := [names for names in options if len(names) == len(grads)]):
            message = (
                f"the number of gradients is {len(grads)}, for the inputs {', '.join(inputs)}. "
                "Return one for each, in that order, with None for integers, and nothing else"
            )
            if len(grads) > len(inputs):
                raise WrongForm(message)
            fail("backward", message)
        grads = dict(zip(fits[0], grads, strict=True))
    given, found = by_name(grads), {}
    for name in by_name(inputs).keys() & call.values.keys():
        inner = name.partition(".")[2]  # `p.w` may come back as `p.w`, `p.dw`, `w` or `dw`
        aliases = [key for key in (_with_d(name), inner, _with_d(inner)) if key not in call.values]
        found[name] = next((given[key] for key in (name, *aliases) if key in given), None)
    return found
