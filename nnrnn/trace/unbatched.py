"""Tracers for the values that have no batch axis, which NumPy computes outside the loop.

Those that depend on the weights alone, such as `w.T` or `np.exp(rate)`, are computed before the
loop. Those that derive from a sum over the batch, such as `a.T @ b`, are computed after it, from
the sum over all steps. Any NumPy call works on either, since it is only recorded and replayed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..autograd.gradients import read_only
from ..autograd.trees import leaves, map_leaves, structure
from .errors import unsupported
from .graph import Graph, Node, in_order
from .tracer import Tracer, added_at

# The shape of what these give does not depend on the values of their first argument.
_FIXED_SHAPE = {
    *(np.reshape, np.transpose, np.swapaxes, np.squeeze, np.expand_dims, np.broadcast_to, np.flip),
    *(np.ravel, np.astype, np.real, np.imag, np.sum, np.mean, np.max, np.min, np.triu, np.tril),
    *(np.concatenate, np.stack, np.diag, np.ones_like, np.linalg.inv, np.linalg.norm, np.cumsum),
    np.copy,
}


class Recipe(NamedTuple):
    """A NumPy call, some of whose arguments are `Unbatched`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Total(NamedTuple):
    """A sum over all rows and steps: of `left`, or of the matrix product `left.T @ right`."""

    graph: Graph
    left: Node
    right: Node | None = None
    count: int = 1  # type: ignore[assignment]  # the vectors that each side of a product has in a row


class Unbatched(Tracer):
    """An array with no batch axis.

    Args:
        example: Values of the right shape and dtype. For a constant, its real values.
        recipe: The call that computes it, or None for a weight, a constant or a total.
        total: The `Total` that it is, if any.
        guards: Given for a weight, whose values may differ at each call. The list collects the
            results whose shape depends on those values, such as `w[w > 0]`. If one of those shapes
            changes, the step is traced again.
        mixing: If it is the result of a call that mixed the rows of the batch, a description of
            that call. Using the result then raises an error.
    """

    priority = 0

    def __init__(
        self,
        example: Any,
        recipe: Recipe | None = None,
        total: Any = None,
        guards: list[Unbatched] | None = None,
        mixing: str | None = None,
    ) -> None:
        self.example, self.total = np.asarray(example), total
        self.guards, self.mixing = guards, mixing
        self.summed: bool = total is not None
        for source in _sources(recipe):
            self.summed |= source.summed
            self.mixing = self.mixing or source.mixing
            self.guards = source.guards if self.guards is None else self.guards
        self.varies: bool = self.summed or self.guards is not None or bool(self.mixing)
        self.recipe = recipe if self.varies else None
        self.shape, self.dtype = self.example.shape, self.example.dtype
        self._results: dict[Hashable, Any] = {}

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record each distinct call only once, so that it is also replayed only once."""
        recipe = Recipe(function, args, kwargs)
        if function in (np.zeros_like, added_at) or any(s.is_scratch for s in _sources(recipe)):
            return _result_of(Recipe(function, *map_leaves(_as_it_is_now, (args, kwargs))))
        key = function, structure((args, kwargs)), *map(_identity, leaves((args, kwargs)))
        if key not in self._results:
            self._results[key] = _result_of(recipe), recipe  # holding it keeps the key's ids valid
        return self._results[key][0]

    def transpose_of(self) -> Unbatched | None:
        """The matrix that this one is the transpose of, if it was made that way."""
        return self.recipe.args[0] if self.recipe and _transposes(self.recipe) else None

    def reshape_of(self) -> Unbatched | None:
        """The array whose elements this one has in the same order, if it was made that way."""
        return self.recipe.args[0] if self.recipe and _is_plain_reshape(self.recipe) else None


def _transposes(recipe: Recipe) -> bool:
    function, args, kwargs = recipe
    if function not in (np.transpose, np.swapaxes) or args[0].ndim != 2:
        return False
    return bool(function(np.empty((0, 1)), *args[1:], **kwargs).shape == (1, 0))


def _identity(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    plain = isinstance(value, int | float | complex | str | slice | np.generic | np.dtype)
    return (type(value), repr(value)) if plain else id(value)


def _as_it_is_now(value: Any) -> Any:
    """A copy of a scratch array, which later additions into that array do not reach."""
    if not (isinstance(value, Unbatched) and value.is_scratch):
        return value
    return Unbatched(value.example, value.recipe, value.total, value.guards, value.mixing)


def _is_plain_reshape(recipe: Recipe) -> bool:
    """Whether this is `np.reshape(array, shape)`, with no `order`."""
    return recipe.function is np.reshape and len(recipe.args) == 2 and not recipe.kwargs


def _result_of(recipe: Recipe) -> Any:
    """Run a call on the examples, and return tracers that remember how to make it again."""
    function, args, kwargs = recipe
    first = args[0] if args else None
    total = first.total if isinstance(first, Unbatched) else None
    if total and total.right and _transposes(recipe):  # right.T @ left, with no copy at the end
        return Unbatched(
            args[0].example.T, total=total._replace(left=total.right, right=total.left)
        )
    if total and not total.right:  # fold a reshape or an addition into the loop's own sum
        if _is_plain_reshape(recipe):
            return Unbatched(args[0].example.reshape(args[1]), total=total)
        other = getattr(args[-1], "total", None) if function is np.add else None
        if other and not other.right and args[0].shape == args[1].shape:
            both = total.graph.apply("add", [total.left, other.left], total.left.dtype)
            return Unbatched(args[0].example, total=total._replace(left=both))
    example_args, example_kwargs = map_leaves(
        lambda value: value.example if isinstance(value, Unbatched) else value, (args, kwargs)
    )
    example = function(*example_args, **example_kwargs)
    if function is np.zeros_like:
        return Unbatched(example)
    if function is np.split and isinstance(first, Unbatched) and _sources(recipe) == [first]:
        axis = (args[2] if len(args) > 2 else kwargs.get("axis", 0)) % first.ndim
        edges = np.cumsum([0, *(part.shape[axis] for part in example)]).tolist()
        if edges[-1] == first.shape[axis]:  # slices are much quicker to make again
            return [first[(*[slice(None)] * axis, slice(*ends))] for ends in pairwise(edges)]
    recipe = Recipe(function, *map_leaves(_copy_of_constant, (args, kwargs)))
    if isinstance(example, tuple | list):
        several = Unbatched(0, recipe)
        parts = iter(range(len(example)))
        result = map_leaves(
            lambda part: Unbatched(part, Recipe(operator.getitem, (several, next(parts)), {})),
            example,
        )
    else:
        result = Unbatched(example, recipe)
    for part in leaves(result):
        if part.guards is not None and not part.summed and not has_fixed_shape(recipe):
            part.guards.append(part)
    return result


def _copy_of_constant(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def has_fixed_shape(recipe: Recipe) -> bool:
    """Whether it is certain that no value can change the shape of a call's result."""
    function, args, kwargs = recipe
    if isinstance(function, np.ufunc) or (function is np.where and len(args) == 3):
        return True
    others = [value for value in leaves((args[1:], kwargs)) if isinstance(value, Tracer)]
    if function is operator.getitem:
        return not any(index.dtype == bool for index in others)
    return not others and function in _FIXED_SHAPE


def _sources(recipe: Recipe | None) -> list[Unbatched]:
    values = leaves(recipe[1:]) if recipe else []
    return [value for value in values if isinstance(value, Unbatched)]


def ancestors(outputs: Sequence[Unbatched]) -> list[Unbatched]:
    """`outputs` and all that they are computed from, each after its sources."""
    return in_order(outputs, lambda value: _sources(value.recipe))


def totals_in(outputs: Sequence[Unbatched]) -> list[Unbatched]:
    """The sums over the batch that `outputs` are computed from."""
    return [value for value in ancestors(outputs) if value.total]


def forget_examples(outputs: Sequence[Unbatched]) -> None:
    """Free the copies of the weights that tracing needed."""
    for value in ancestors(outputs):
        value._results.clear()
        if value.varies:
            value.example = value.stand_in()


def replay(outputs: Sequence[Unbatched], inputs: Sequence[Unbatched]) -> Callable[..., list[Any]]:
    """A function from the values of `inputs` to those of `outputs`.

    It runs at every call of a loop, so it is written out as source, with a line for each recipe.
    That source holds only numbered names: `v3 = c0(v1, c1)`.
    """
    scope: dict[str, Any] = {}
    names = {id(value): f"v{number}" for number, value in enumerate(inputs)}

    def spelled(value: Any) -> str:
        if isinstance(value, Unbatched):
            return names[id(value)]
        if not any(isinstance(leaf, Unbatched) for leaf in leaves(value)):
            scope[name := f"c{len(scope)}"] = value
            return name
        if isinstance(value, dict):
            return "{" + ", ".join(f"{spelled(k)}: {spelled(v)}" for k, v in value.items()) + "}"
        members = "".join(f"{spelled(member)}, " for member in value)
        return f"[{members}]" if isinstance(value, list) else f"({members})"

    lines = [f"def run({', '.join(f'v{number}' for number in range(len(inputs)))}):"]
    for number, value in enumerate(ancestors(outputs), len(inputs)):
        if id(value) in names:
            continue
        if value.recipe is None:
            names[id(value)] = spelled(read_only(value.example))  # it may be handed out
            continue
        function, args, kwargs = value.recipe
        arguments = [*map(spelled, args), *([f"**{spelled(kwargs)}"] if kwargs else [])]
        if _is_plain_reshape(value.recipe):  # the method is several times quicker
            lines.append(f"v{number} = {arguments[0]}.reshape({arguments[1]})")
        else:
            lines.append(f"v{number} = {spelled(function)}({', '.join(arguments)})")
        names[id(value)] = f"v{number}"
    lines.append(f"return [{', '.join(map(spelled, outputs))}]")
    exec("\n    ".join(lines), scope)
    return scope.pop("run")  # type: ignore[no-any-return]


def check_linear(outputs: Sequence[Unbatched]) -> None:
    """Refuse recipes that are not linear, since they run after the sum over steps, not before."""
    outputs = [output for output in outputs if not output.total]
    sums = totals_in(outputs)
    rng, follow = np.random.default_rng(0), replay(outputs, sums)
    first, second = ([scale * rng.standard_normal(s.shape) for s in sums] for scale in (1, 1e3))
    with np.errstate(all="ignore"):
        results = follow(*first), follow(*second), follow(*map(np.add, first, second))
        for a, b, both in zip(*results, strict=True):
            finite = np.isfinite(a + b)
            scale = np.max(np.abs(b), initial=0, where=finite)
            if not np.allclose(a + b, np.where(finite, both, a + b), 1e-5, 1e-6 * scale, True):
                unsupported("a weight's gradient that is not linear in its sum over the batch")
