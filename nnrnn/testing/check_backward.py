"""Backward passes that are written out by hand: as a function, as a method, or beside a loss."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Array
from ..autograd.trees import CONTAINERS, members
from .adapters.calls import (
    Call,
    by_name,
    float_leaves,
    is_float,
    map_named,
    positional,
    title,
    watch_backward,
    widened,
)
from .adapters.isolation import containers, reachable
from .adapters.libraries import Library, to_numpy
from .numerics.problem import Problem, TimeAxis, Values
from .numerics.verdict import judge
from .report import Report, deliver, fail, inconclusive

#: Runs the forward pass on a library's arrays. Returns the output, and a function from the
#: upstream gradient to the gradients, by name.
Forward = Callable[[dict[str, Any]], tuple[Any, Callable[[Any], dict[str, Any]]]]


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
            integers and masks. For several outputs it takes a tuple, or one argument for each.
        *inputs: Arrays, or dicts, lists and tuples of them. The functions get float64 copies.
        cache: Whether `forward` returns a cache last, which `backward` takes in place of the
            inputs. By default, whether `backward` has a parameter called `cache`.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **constants: Passed along wherever the inputs are, and not differentiated.

    Example:
        ```python
        print(nnrnn.check_backward(np.sin, lambda dy, x: dy * np.cos(x), np.arange(3.0)))
        ```
    """
    __tracebackhide__ = True
    call = Call(forward, inputs, constants, [Library()], others=[backward])
    cached = "cache" in [p.name for p in positional(backward)[1:]] if cache is None else cache

    def run(tensors: dict[str, Any]) -> Any:
        out, saved = _without_cache(call(tensors)) if cached else (call(copy.deepcopy(tensors)), 0)
        rest = ([saved], {}) if cached else call.arguments(tensors)
        return out, lambda dout: _by_input(_apply(backward, dout, *rest), call, every=True)

    report = _check(call, run, time_axis, f"your function {title(backward)}", every=True)
    if not cached and isinstance(report.error, TypeError | ValueError | AttributeError):
        report.notes.append("if forward returns (out, cache), pass cache=True")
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
            of the parameters. It is left unchanged.
        *inputs: The arguments of `forward`, which gets float64 copies.
        parameters: Where each parameter and its gradient are: `{"W": "dW"}`, or with a path,
            `{"params.W": "grads.W"}`. By default, every float array `W` that it has, with `dW`.
        time_axis: The axis along which the sequence runs, or a dict of them by input name.
        raise_exception: Raise `CheckError` unless the verdict is a pass.
        **constants: Passed to `forward`, and not differentiated.
    """
    __tracebackhide__ = True
    if not all(callable(getattr(layer, name, None)) for name in ("forward", "backward")):
        raise TypeError(f"{title(layer)} must have forward and backward methods. Try gradcheck.")
    if not isinstance(parameters, Mapping | None):
        raise TypeError(f'parameters must be a dict such as {{"W": "dW"}}, but got {parameters!r}')
    found, is_default = reachable([("", layer)], closures=False), parameters is None
    if parameters is None:
        names = [name for name, value in found if isinstance(value, np.ndarray) and is_float(value)]
        parameters = {k: _with_d(k) for k in names if k not in map(_with_d, names)}
    call = Call(layer.forward, inputs, constants, [Library()], layer)
    paths: dict[str, tuple[str, str]] = {}  # of each parameter and of its gradient
    for path, gradient in parameters.items():
        for name, leaf in by_name({path: _follow(layer, path)}).items():
            if not is_float(leaf):
                raise ValueError(
                    f"parameters names {name!r}, but {title(layer)} has no floats there"
                )
            if np.ndim(leaf) and any(leaf is call.arrays[key] for key in paths):
                raise ValueError(f"parameters names the array at {name!r} twice. Leave one out.")
            key = f"self.{name}" if name in call.given else name
            paths[key] = name, gradient + name.removeprefix(path)
            call.arrays[key], call.values[key] = leaf, widened(leaf)
    cached = "cache" in [p.name for p in positional(layer.backward)]
    is_loss = not inspect.signature(layer.backward).parameters  # it takes no upstream gradient
    aliases = [(held, key, member) for held in containers(found) for key, member in members(held)]

    def put(path: str, new: Any) -> None:
        """Give these values to the array at `path`, and to its views and other names."""
        if isinstance(old := _follow(layer, path), np.ndarray):
            with suppress(TypeError, ValueError):
                np.copyto(old, new)
                new = old if old.dtype == new.dtype else new
            for held, key in [(held, key) for held, key, member in aliases if member is old]:
                held[key] = new
        _follow(layer, path, new)

    def run(tensors: dict[str, Any]) -> Any:
        for key, (path, gradient) in paths.items():
            put(path, tensors[key])
            if is_float(stored := _follow(layer, gradient)):
                put(gradient, call.library.wrap(np.zeros_like(widened(stored)), False))
        out, *saved = _without_cache(call(tensors)) if cached else (call(tensors),)

        def backward(dout: Any) -> dict[str, Any]:
            returned = layer.backward() if is_loss else _apply(layer.backward, dout, saved, {})
            grads = _by_input(returned, call)
            for key, (_, gradient) in paths.items():
                grads[key] = _follow(layer, gradient)
                if grads[key] is None:
                    note = f"stored no {gradient}. Say where the gradients are with parameters="
                    if is_default:
                        raise inconclusive("nothing to check", f"backward {note}")
                    fail("backward", note)
            return _scaled(grads, dout) if is_loss else grads

        return out, backward

    before = {path: _follow(layer, path) for pair in paths.values() for path in pair}
    call.reach += before.items()  # `reachable` misses slots and class attributes
    try:
        report = _check(call, run, time_axis, f"your method {title(layer)}.backward", repeat=False)
    finally:
        for path, array in before.items():
            _follow(layer, path, array)
    return deliver(report, title(layer), raise_exception)


def _check(
    call: Call,
    run: Forward,
    time_axis: TimeAxis,
    checked: str,
    every: bool = False,
    repeat: bool = True,
) -> Report:
    """Check the gradients that `run` gives. With `every`, no float input may be left without."""
    values, fixed = call.values, {*call.held, *by_name(call.keywords)}
    call.free = [name for name, leaf in call.arrays.items() if getattr(leaf, "requires_grad", 0)]
    floats = [name for name, a in values.items() if is_float(a) and a.size and name not in fixed]

    def forward(values: Values) -> list[Array]:
        with call.running(values) as tensors:
            return [to_numpy(y) for y in float_leaves(run(tensors)[0])]

    def backward(values: Values, upstream: list[Array]) -> Values:
        with call.running(values) as tensors:
            out, pull_back = run(tensors)

            def gradients(seeds: list[Any]) -> Values:
                parts = iter(seeds)
                found = pull_back(map_named(lambda _, a: next(parts) if is_float(a) else None, out))
                return {k: widened(grad) for k, grad in found.items() if grad is not None}

            seeds = [call.library.wrap(u, False) for u in upstream]
            watched = {"an input": tensors, "the output": out}
            return watch_backward(gradients, seeds, watched, repeat)

    with call:
        problem = Problem(values, floats, forward, backward)
        # The first call is at other inputs, so that a stale cache from it gives a wrong gradient.
        for factor in (0.99, 1):
            moved = {name: np.array(factor * values[name]) for name in floats}
            if grads := call.choose_library(partial(problem.try_out, moved)):
                problem.free = [name for name in floats if name in grads]
                break
        for name in [name for name, array in values.items() if array.dtype.kind in "iu"]:
            # Whole numbers are not constants if they get a gradient.
            with suppress(Exception), np.errstate(all="ignore"):  # indices cannot be floats
                if problem.try_out({name: values[name].astype(float)})[name].any():
                    values[name] = values[name].astype(float)
                    problem.free.append(name)
        report = judge(problem, time_axis)
    report.checked = checked
    covered = {re.split(r"[.\[]", name)[0] for name in problem.free}
    for name in [name for name in floats if name not in problem.free and values[name].ndim]:
        advice = "If it is a constant, such as a target, pass it by keyword"
        report.notes.insert(0, f"there was no gradient for {name}. {advice}")
        is_mask = values[name].any() and np.isin(values[name], (0, 1)).all()
        if report and not is_mask and (every or re.split(r"[.\[]", name)[0] in covered):
            report.verdict, report.cause = "inconclusive", "nothing to check"
    return report


def _follow(value: Any, path: str, new: Any = None) -> Any:
    """The value at a path such as `layers[0].W`, or None. If `new` is given, it is put there."""
    for part in re.findall(r"[^.\[\]'\"]+", path):
        holder = value
        keys = {str(key): key for key, _ in members(holder) if isinstance(holder, CONTAINERS)}
        value = holder[keys[part]] if part in keys else getattr(holder, part, None)
    if new is not None and new is not value:
        holder.__setitem__(keys[part], new) if part in keys else setattr(holder, part, new)
    return value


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
        ours, first = (
            {name: np.shape(leaf) for name, leaf in by_name(tree).items()}
            for tree in (grads, next(iter(inputs.values())))
        )
        several = isinstance(grads, tuple | list) and ours != first
        grads = grads if several and (len(inputs) > 1 or len(grads) == 1) else (grads,)
        options = [list(inputs), floats, arrays, [] if every else floats[: len(grads)]]
        if not (fits := [names for names in options if len(names) == len(grads)]):
            fail(
                "backward",
                f"the number of gradients is {len(grads)}, for the inputs {', '.join(inputs)}. "
                "Return one for each, in that order, with None for integers and masks",
            )
        grads = dict(zip(fits[0], grads, strict=True))
    given, found = by_name(grads), {}
    for name in by_name(inputs).keys() & call.values.keys():
        inner = name.partition(".")[2]  # `p.w` may come back as `p.w`, `p.dw`, `w` or `dw`
        aliases = [key for key in (_with_d(name), inner, _with_d(inner)) if key not in call.values]
        found[name] = next((given[key] for key in (name, *aliases) if key in given), None)
    return found
