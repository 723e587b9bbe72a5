"""Joins the sweeps of loops, and the NumPy calls around them, into single native calls.

Each call of the log gets a level: an odd one if it can be native, and an even one if it needs
Python. Each odd level that has a sweep becomes one `Chain`.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..autograd.trees import leaves
from ..compiler import Chain, Link, Operand
from .glue import Glue, Kind, in_memory, kind_of
from .shortcuts import reshape, same
from .source import numbers_in
from .sweeps import FixedSweep, require_threads
from .trace import LARGE, Call, Form, Name, Trace

_MOST_GLUE = 400  # calls in one function; more would take long to compile, and gain little
_MOST_ELEMENTS = 1 << 23  # a chain frees nothing until it ends, so the next begins after so many
_VIEWS = {reshape, np.asarray, np.ascontiguousarray}
_SILENT = reshape, same, np.asarray, np.empty, operator.getitem, require_threads
_BYTES = np.dtype(np.uint8)
_MEMORY_OF_A_LEASE = operator.attrgetter("block.words.obj")


def with_chains(trace: Trace, calls: Sequence[Call], later: set[int]) -> list[Call]:
    """Calls that give the same values for the names in `later`. Some may no longer be needed."""
    sweeps = [call.function for call in calls if isinstance(call.function, FixedSweep)]
    return list(_Levels(trace, calls, later, sweeps[0].real).calls() if sweeps else calls)


def is_silent(call: Call) -> bool:
    """Whether a call is known to give no floating-point warning."""
    is_chain = isinstance(getattr(call.function, "__self__", None), Chain)
    return is_chain or call.function in _SILENT


class _Levels:
    """The calls of a log, sorted by level. A view has the level of the memory that it shows."""

    def __init__(
        self, trace: Trace, calls: Sequence[Call], later: set[int], real: np.dtype
    ) -> None:
        self._trace, self._forms = trace, trace.forms
        self._origins: dict[int, int] = {}  # of each view
        self._kinds: dict[int, Kind] = {}  # of each call of glue
        self._parts: dict[int, dict[int, int]] = {}  # the names of each sweep's results
        self._level: dict[int, int] = {}
        self._last_read: dict[int, int] = {}  # the level at which, by any call but a view
        in_python = 0  # calls in Python keep their order, since some draw numbers or raise errors
        # Glue writes in C order, and a call such as `x.ravel("K")` could tell.
        orders = {a.upper() for call in calls for a in leaves(call[2:4]) if isinstance(a, str)}
        most_glue = _MOST_GLUE if orders.isdisjoint({"A", "K"}) else 0
        written = 0  # elements, by all sweeps so far
        for call in calls:
            read = numbers_in(call[2:4])
            level = max([self._level.get(number, 0) for number in read], default=0)
            if isinstance(call.function, FixedSweep):
                self._parts[call.result] = {}
                level = max(level, 2 * (written // _MOST_ELEMENTS)) | 1
                written += sum(math.prod(shape) for shape, _ in call.function.launch.results)
            elif self._is_part(call):
                self._parts[call.args[0].number][call.args[1]] = call.result
            elif self._is_view(call):
                self._origins[call.result], read = self._origin(call.args[0].number), set()
            elif len(self._kinds) < most_glue and (kind := kind_of(call, self._forms, real)):
                self._kinds[call.result], level = kind, level | 1
            else:
                level = in_python = max(in_python, level + level % 2)
            self._level[call.result] = level
            self._last_read |= {n: max(level, self._last_read.get(n, 0)) for n in read}
        self._calls, self._later = sorted(calls, key=lambda call: self._level[call.result]), later

    def _origin(self, number: int) -> int:
        return self._origins.get(number, number)

    def _is_part(self, call: Call) -> bool:
        whole = call.args[0] if call.function is operator.getitem else None
        return isinstance(whole, Name) and whole.number in self._parts

    def _is_view(self, call: Call) -> bool:
        if call.function not in _VIEWS or not numbers_in(call.args[:1]):
            return False
        old, new = self._forms[call.args[0].number], self._forms[call.result]
        return old.is_numpy and old.is_contiguous and old.dtype == new.dtype != bool

    def calls(self) -> Iterator[Call]:
        for _, group in itertools.groupby(self._calls, lambda call: self._level[call.result]):
            level = list(group)
            has_sweep = any(call.result in self._parts for call in level)
            yield from self._as_chain(level) if has_sweep else level

    def _sources(self, call: Call) -> set[int]:
        return set(map(self._origin, numbers_in(call[2:4])))

    def _stages(self, level: list[Call]) -> list[list[Call]]:
        """The calls of each launch. Glue joins the first step of its kind that is late enough."""
        stages: list[list[Call]] = []
        kinds: list[Kind | None] = []
        ready: dict[int, int] = {}  # the first stage that can read each name
        for call in level:
            first = max([ready.get(number, 0) for number in self._sources(call)], default=0)
            if (kind := self._kinds.get(call.result)) and kind in kinds[first:]:
                stages[first := kinds.index(kind, first)].append(call)
            elif kind or call.result in self._parts:
                first = len(stages)
                stages.append([call])
                kinds.append(kind)
            is_total = kind is not None and kind.size > self._forms[call.result].size
            ready[call.result] = first + is_total
        return stages

    def _links(self, level: list[Call], here: set[int], outside: set[int]) -> list[Link]:
        """The launches of a level, whose names are `here`. Python reads those in `outside`."""
        threads = max(call.function.launch.parts for call in level if call.result in self._parts)
        links, wanted = [], set(map(self._origin, outside))
        for stage in reversed(self._stages(level)):
            if kind := self._kinds.get(stage[0].result):
                glue = Glue(kind, self._forms, self._origin)
                for call in stage:
                    glue.add(call)
                links.append(glue.link(wanted, threads))
            else:
                links.append(self._sweep(stage[0], here))
            wanted.update(*map(self._sources, stage))
        return links[::-1]

    def _as_chain(self, level: list[Call]) -> Iterator[Call]:
        """Calls that make the arrays which Python will read, run the chain, and take views."""
        here = {call.result for call in level}
        outside = {
            n for n in here if n in self._later or self._last_read.get(n, 0) > self._level[n]
        }
        links, before = self._links(level, here, outside), list[Call]()
        given: dict[int, Name] = {}
        for number in sorted(outside):
            if (origin := self._origin(number)) in here and origin not in given:
                given[origin] = self._allocate(number, before)
        for link in links:
            for key, shape, *_ in filter(None, (*link.operands, link.mask, link.saved)):
                if (
                    isinstance(key, int)
                    and key not in here
                    and not (key in given and shape is None)
                ):
                    given[key] = Name(key) if shape is None else self._readable(key, before)
        arrays = tuple(self._as_array(name, before) for name in given.values())
        run = Chain(links, list(given)).run
        yield from before
        yield Call(self._trace.new(None).name.number, run, arrays, {}, is_kept=True)
        for call in level:
            origin = self._origin(call.result)
            if origin not in here:
                yield call
            elif origin in given:
                yield from self._taken_from(given[origin], call.result)

    def _new(self, calls: list[Call], form: Form, function: Any, *args: Any) -> Name:
        """Add a call that gives an array like `form`, as a chain holds it."""
        name = self._trace.new(None).name
        self._forms[name.number] = form._replace(is_numpy=True, is_scalar=False)
        calls.append(Call(name.number, function, args, {}, form.size > LARGE))
        return name

    def _allocate(self, number: int, calls: list[Call]) -> Name:
        """Make the memory for a name that Python reads."""
        form = self._forms[number]
        if form.is_numpy:
            return self._new(calls, form, np.empty, form.shape, in_memory(form.dtype))
        sweep = next(c for c in self._calls if number in self._parts.get(c.result, {}).values())
        calls.append(Call(number, sweep.function.saved.lease, (), {}))
        return Name(number)

    def _readable(self, number: int, calls: list[Call]) -> Name:
        """A name from Python as a contiguous array."""
        form = self._forms[number]
        if not form.is_numpy or (form.is_contiguous and not form.is_scalar and form.dtype != bool):
            return Name(number)
        return self._new(calls, form, np.ascontiguousarray, Name(number), in_memory(form.dtype))

    def _as_array(self, name: Name, calls: list[Call]) -> Name:
        """The same name, or the memory of the saved values that it stands for."""
        form = self._forms[name.number]
        return name if form.is_numpy else self._new(calls, form, _MEMORY_OF_A_LEASE, name)

    def _taken_from(self, memory: Name, number: int) -> list[Call]:
        """The calls that give a name its own shape and type."""
        form, shape, calls = self._forms[number], self._forms[memory.number].shape, list[Call]()
        if form.dtype == bool:
            memory = self._new(calls, form, np.not_equal, memory, 0)
            memory = self._new(calls, form, np.asarray, memory)
        if form.is_scalar:
            calls.append(Call(number, operator.getitem, (memory, (0,) * len(shape)), {}))
        elif form.is_numpy:
            is_alike, is_large = shape == form.shape, form.size > LARGE
            function, args = (same, (memory,)) if is_alike else (reshape, (memory, form.shape))
            calls.append(Call(number, function, args, {}, is_large))
        return calls

    def _sweep(self, call: Call, here: set[int]) -> Link:
        sweep, (inputs, constants, mask, saved, heaps) = call.function, call.args
        launch, parts = sweep.launch, self._parts[call.result]

        def read(name: Name, may_stride: bool = False) -> Operand:
            if name.constant is not None:
                return Operand(np.asarray(name.constant, order="K" if may_stride else "C"))
            form, origin = self._forms[name.number], self._origin(name.number)
            is_strided = may_stride and not (form.is_contiguous or origin in here)
            return Operand(origin, None if is_strided else form.shape, in_memory(form.dtype))

        *written, memory = (parts.get(k, (call.result, k)) for k in range(len(launch.results) + 1))
        results = [Operand(key, *kind) for key, kind in zip(written, launch.results, strict=True)]
        operands = [read(name, not launch.prepare) for name in inputs] + results
        return Link(
            launch,
            [*operands, *map(read, [*constants, *heaps])],  # each heap must live until this has run
            sweep.refuses_nan,
            mask and read(mask),
            sweep.saved and Operand(saved.number if saved else memory, (sweep.saved.size,), _BYTES),
            read(heaps[-1]) if heaps else None,
            results if launch.allocate is np.zeros else (),
        )
