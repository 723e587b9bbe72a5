"""The plan of the wide layout: for each sweep, lists of fused loops, products and copies.

Planning starts from the results and works back, so nothing is computed that they do not need. Each
value gets a phase number, which rises after every product or reduction. Values of one phase that
read the same elements share a loop. A value is computed in the first loop that reads it, and stored
only if a later one reads it too. When that later loop belongs to the backward sweep, this is BPTT's
save and load.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...trace import TracedStep
from ...trace.graph import LOOPS, in_order
from ...trace.unbatched import Unbatched
from ..layout import (
    AHEAD,
    BEHIND,
    CARRY,
    EACH_STEP,
    FIXED,
    LINE,
    START,
    Place,
    record_size,
    round_up,
)
from ..lower.access import Access, nest
from ..lower.vectors import IN_MEMORY, INPUTS, REDUCTIONS, Pieces, Value, Vectors, starts_of
from .instructions import Call, Plan, copying, elimination, row_product
from .nested import call_loop
from .wide_loop import LoopBuilder

_MOST_LINES = 250  # in one loop, since LLVM's time grows faster than the length of a block


class _Job(NamedTuple):
    """Something that a loop does with `values`, once it has computed them."""

    values: Sequence[Value]
    access: Access
    finish: Callable[[LoopBuilder], None]


def _base(value: Value) -> Value:
    return value.args[0] if value.op == "view" else value


class Planner:
    """Plans the sweeps of one trace, in order. The backward one may read values of the forward one.

    Within a section, loops run in the even phases, and products and copies in the odd ones.
    """

    def __init__(self, trace: TracedStep) -> None:
        self.real, self.vectors = trace.graph.dtype, Vectors(trace.graph.dtype)
        self.plans = [Plan(sweep, trace) for sweep in (trace.forward, trace.backward) if sweep]
        self.places: dict[Value, Place] = {}
        self.computed_in: dict[Value, tuple[LoopBuilder, tuple[int, int]]] = {}
        self.results: dict[Value, list[Place]] = {}  # of each inner loop
        self.totals: dict[Value, Unbatched] = {}  # what the sums of an inner loop go into
        # The sweep and the section that are being planned, and the work of that section:
        self.here = (0, AHEAD)
        self.ready: dict[Value, int] = {}  # the first phase that can read each value
        self.jobs: dict[int, list[_Job]] = defaultdict(list)
        self.calls: dict[int, list[Call]] = defaultdict(list)
        for number, plan in enumerate(self.plans):
            for op, nodes in (("stream", plan.sweep.streams), ("context", plan.sweep.context)):
                for position, node in enumerate(nodes):
                    self.vectors.declare(node, op, position)
            for position, node in enumerate(plan.sweep.carried):
                self.vectors.declare(node, "carried", (number, position))
            self._forget_what_is_cheap()
            self._plan_sweep(number)

    @property
    def plan(self) -> Plan:
        return self.plans[self.here[0]]

    def _forget_what_is_cheap(self) -> None:
        """Save less for the next sweep.

        It will read the inputs again, and recompute the large values that a broadcast made from
        small ones. The argument of a maximum is still saved, since the backward pass compares it
        with the maximum bit for bit.
        """
        exact = {value.args[0] for value in self.places if value.op == "max"}
        sources: dict[Value, set[Value]] = {}  # what must be saved to recompute each cheap value
        for value in self.computed_in:  # each comes after its arguments
            needs = set().union(*(sources.get(arg, {_base(arg)}) for arg in value.args))
            needs = {need for need in needs if need.op not in INPUTS}
            if value.cuts and value not in exact and 2 * sum(n.width for n in needs) <= value.width:
                sources[value] = needs
        for value in [*sources, *(value for value in self.places if value.op == "stream")]:
            self.computed_in.pop(value, None)
            self.places.pop(value, None)

    def _plan_sweep(self, number: int) -> None:
        plan, lower = self.plans[number], self.vectors.lower
        sweep = plan.sweep
        # What the step gives besides its state: the values to read, and what to do with them.
        extras: list[tuple[list[Value], Callable[[], None]]] = []
        for position, node in enumerate(sweep.emitted):
            if node.size:
                value = self.vectors.in_memory(lower(node))
                extras.append(([value], partial(self._emit, value, plan.first_emitted + position)))
        outers = []
        for leaf in plan.sums:
            if leaf.total.left.op in LOOPS:
                self.totals[loop := lower(leaf.total.left)[0].value] = leaf
                assert loop not in self.places
                extras.append(([loop], partial(self._wait_for, loop)))  # type: ignore[arg-type]
            elif leaf.total.right is None:
                pieces = lower(leaf.total.left)
                extras.append(([piece.value for piece in pieces], partial(self._sum, leaf, pieces)))
            else:
                sides = [
                    self.vectors.in_memory(lower(side))
                    for side in (leaf.total.left, leaf.total.right)
                ]
                outers.append((sides, partial(self._outer, leaf, *sides)))
                extras += [([side], partial(self._wait_for, side)) for side in sides]  # type: ignore[misc]
        per_row = [self.vectors.flushed(node) if number else lower(node) for node in sweep.updated]
        per_row += map(lower, sweep.row_sums)

        self.here = (number, AHEAD)  # products that need no state take many steps at once
        roots = [piece.value for pieces in per_row for piece in pieces]
        stepwise: set[Value] = set()
        needed = self._missing(roots + [value for values, _ in extras for value in values])
        for value in needed:
            if value.op in ("carried", "context", *LOOPS) or not stepwise.isdisjoint(value.args):
                stepwise.add(value)
            elif value.op == "product":
                self._wait_for(value)
        self._close()

        self.here = (number, EACH_STEP)  # both sweeps of an inner loop must get the same rows
        self._wait_for(*(value for value in needed if value.op in LOOPS))
        for position, (pieces, place) in enumerate(zip(per_row, plan.carries, strict=True)):
            self._store_pieces(pieces, place, None if position < len(sweep.updated) else "sum")
        later = []
        for values, job in extras + outers:  # products that feed no state wait for many steps too
            missing = self._missing(values)
            reads_context = any(_base(v).op == "context" for m in missing for v in (m, *m.args))
            is_outer = any(job is other for _, other in outers)
            if not reads_context and (is_outer or any(value.op == "product" for value in missing)):
                later.append(job)
            else:
                job()
        self._close()

        self.here = (number, BEHIND)
        for job in later:
            job()
        self._close()

    def _missing(self, roots: Iterable[Value]) -> list[Value]:
        """The values that `roots` need and that are not planned yet, each after its arguments."""

        def is_known(value: Value) -> bool:
            planned = value in self.places or value in self.computed_in or value in self.ready
            return planned and _base(value).op != "context"

        found = in_order(roots, lambda value: () if is_known(value) else value.args)
        return [value for value in found if not is_known(value)]

    def _wait_for(self, *values: Value) -> int:
        """Plan what `values` need, and return the first phase that can read them."""
        for missing in self._missing(values):
            self.ready[missing] = self._schedule(missing)
        return max((self.ready.get(value, 0) for value in values), default=0)

    def _schedule(self, value: Value) -> int:
        phase = max((self.ready.get(arg, 0) for arg in value.args), default=0)
        if value.op in ("stream", "carried"):
            self._read_input(value)
        elif value.op in ("product", "row_product", "eliminate", *LOOPS):
            calls = {"product": self._product, **dict.fromkeys(LOOPS, self._loop)}
            calls.get(value.op, self._linear_algebra)(value, phase | 1)
            return (phase | 1) + 1
        elif value.op == "result":
            self.places[value] = self.results[value.args[0]][value.payload]
        elif value.op == "join" or value.op in REDUCTIONS:
            place = self.places[value] = self.plan.allocate(value.width, value.dtype)
            if value.op == "scatter":
                return self._scatter(value, place, starts_anew=True)
            combine, size = (None, 0) if value.op == "join" else (value.op, value.width)
            pairs = zip(value.args, value.accesses, strict=True)
            return max(self._store(arg, place, access, combine, size) for arg, access in pairs)
        return phase

    def _read_input(self, value: Value) -> None:
        if value.op == "stream":
            plan, section, number = self.plan, AHEAD, self.here[0]
            kernel, source = "gather", value.payload
        else:  # a copy, so that the step is free to overwrite the state
            (number, position), section = value.payload, EACH_STEP
            plan = self.plans[number]
            kernel, source = "copy", plan.carries[position]
        place = self.places[value] = plan.allocate(value.width, value.dtype)
        plan.sections[section].insert(0, copying(kernel, place, source))
        place.buffer.users.add((number, section))

    def _place(self, value: Value) -> Place:
        """Where this section finds the first element of `value` in memory."""
        plan = self.plan
        if value.op == "view":
            return self._place(value.args[0]).after(value.accesses[0].offset)
        if value.op in ("constant", "context"):
            if value not in plan.loaded:
                is_shared = value.op == "constant"
                array = (
                    plan.constant(value.payload)
                    if is_shared
                    else plan.first_context + value.payload
                )
                plan.loaded[value] = plan.allocate(
                    value.width, value.dtype, FIXED if is_shared else CARRY
                )
                plan.sections[START].append(copying("gather", plan.loaded[value], array))
            return plan.loaded[value]
        if value not in self.places:
            loop, there = self.computed_in[value]
            self.places[value] = self.plans[there[0]].allocate(value.width, value.dtype)
            self.places[value].buffer.users.add(there)
            loop.store(value, self.places[value], Access.contiguous(value.width))
        self.places[value].buffer.users.add(self.here)
        return self.places[value]

    def _product(self, value: Value, phase: int) -> None:
        (depth, width), plan, size = value.payload.shape, self.plan, self.real.itemsize
        array = plan.constant(value.payload)
        if (key := id(value.payload)) not in plan.loaded:
            plan.loaded[key] = plan.allocate(
                depth * round_up(width, LINE // size), self.real, FIXED
            )
            plan.sections[START].append(Call("pack", size, [plan.loaded[key], array, depth, width]))
        self.places[value] = plan.allocate(value.width, self.real)
        operands = [self._place(value.args[0]), plan.loaded[key], self._place(value)]
        count = value.args[0].width // depth
        arguments = [*operands, depth, width, 0, array, "tile", count]
        self.calls[phase].append(Call("product", size, arguments, count * depth * width))

    def _linear_algebra(self, value: Value, phase: int) -> None:
        self.places[value] = self.plan.allocate(value.width, value.dtype)
        calls: Any = elimination if value.op == "eliminate" else row_product
        self.calls[phase] += calls(*map(self._place, (value, *value.args)), *value.payload)

    def _loop(self, value: Value, phase: int) -> None:
        inputs, is_backward = list(map(self._place, value.args)), value.op == "backward_loop"
        kept = inputs.pop(0) if is_backward else self.plan.allocate(value.width, value.dtype)
        calls, self.results[value] = call_loop(
            self.plan, value.payload, is_backward, kept, inputs, self.totals.get(value)
        )
        self.calls[phase] += calls
        self.places[value] = kept
        for place in (kept, *self.results[value]):
            place.buffer.users.add(self.here)

    def _outer(self, leaf: Unbatched, left: Value, right: Value) -> None:
        count, size = leaf.total.count, self.real.itemsize
        # The kernel's vectors run along the result's rows, so those should not be short.
        transposed = right.width < min(left.width, 2 * count * LINE // size)
        left, right = (right, left) if transposed else (left, right)
        shape = left.width // count, right.width // count
        stride = record_size(shape[1] * size)
        place, phase = self.plan.total(leaf, shape, stride, transposed), self._wait_for(left, right)
        arguments = [self._place(left), self._place(right), place, *shape, stride, 0, "tile", count]
        self.calls[phase | 1].append(Call("product", size, arguments, left.width * shape[1]))

    def _sum(self, leaf: Unbatched, pieces: Pieces) -> None:
        stride = round_up(leaf.size * self.real.itemsize, LINE)
        self._store_pieces(pieces, self.plan.total(leaf, (1, leaf.size), stride, False), "sum")

    def _emit(self, value: Value, array: int) -> None:
        phase = self._wait_for(value)
        self.calls[phase | 1].append(copying("scatter", self._place(value), array, value.width))

    def _store_pieces(self, pieces: Pieces, place: Place, combine: str | None) -> None:
        for (value, width), start in zip(pieces, starts_of(pieces), strict=True):
            # A sum of sums goes straight to the total, with no copy of its own for each row.
            if (
                combine
                and value.op == "scatter"
                and value.payload == "sum"
                and value.width == width
            ):
                self._scatter(value, place.after(start), starts_anew=False)
            else:
                self._store(value, place, Access.contiguous(width, start), combine)

    def _store(
        self, value: Value, place: Place, access: Access, combine: str | None, size: int = 0
    ) -> int:
        def finish(loop: LoopBuilder) -> None:
            loop.store(value, place, access, combine, size)
            place.buffer.users.add(self.here)
            is_copy = not combine and access.is_contiguous and place.buffer.space is None
            if is_copy and value in self.computed_in:  # later readers can find it here
                self.places.setdefault(value, place.after(access.offset))

        return self._add_job(_Job([value], access, finish))

    def _scatter(self, value: Value, place: Place, starts_anew: bool) -> int:
        def finish(loop: LoopBuilder) -> None:
            loop.scatter(value, place, starts_anew)
            place.buffer.users.add(self.here)

        return self._add_job(_Job(value.args, value.accesses[0], finish))

    def _add_job(self, job: _Job) -> int:
        """Put a job in the first loop phase that can do it, and return the phase after that."""
        phase = round_up(self._wait_for(*job.values), 2)
        self.jobs[phase].append(job)
        return phase + 1

    def _inputs_of(self, value: Value) -> Sequence[Value]:
        """What a loop must have in registers to compute `value`: nothing, if it can load it."""
        if value.op in IN_MEMORY or value in self.computed_in:
            return ()
        return value.args[1:] if value.op == "lookup" else value.args

    def _compute(self, roots: Sequence[Value], loops: list[LoopBuilder]) -> None:
        """Make `roots` available inside the last of `loops`, and begin another when it is full."""
        for value in in_order(roots, self._inputs_of):
            if len(loops[-1]) > _MOST_LINES:
                loops.append(LoopBuilder(loops[-1].width, self.real))
            if value.op in IN_MEMORY or value.op == "literal" or value in self.computed_in:
                continue
            self._load(self._inputs_of(value), loops[-1])
            if value.op == "lookup":
                loops[-1].lookup(value, *self._table(value.args[0]))
            else:
                loops[-1].compute(value)
            self.computed_in[value] = loops[-1], self.here
        self._load(roots, loops[-1])

    def _load(self, values: Sequence[Value], loop: LoopBuilder) -> None:
        for value in values:
            if value in loop.positions:
                continue
            if value.op == "literal":
                loop.literal(value)
            elif value.op == "view":
                loop.load(value, self._place(value.args[0]), value.accesses[0])
            else:
                loop.load(value, self._place(value), Access.contiguous(value.width))

    def _table(self, table: Value) -> tuple[Place, bool]:
        """A shared table may be far larger than what is read of it, so it is not copied."""
        if table.op != "constant":
            return self._place(table), False
        plan, key = self.plan, ("address", table)
        if key not in plan.loaded:
            plan.loaded[key] = plan.allocate(1, np.dtype(np.int64), FIXED)
            arguments = [plan.loaded[key], plan.contiguous_constant(table.payload)]
            plan.sections[START].append(Call("locate", self.real.itemsize, arguments))
        return plan.loaded[key], True

    def _groups(self, jobs: list[_Job]) -> list[list[_Job]]:
        """Jobs share a loop if they read some of the same elements, and their loops nest alike."""
        groups: list[tuple[list[_Job], set[Any], frozenset[int]]] = []
        seen: set[Value] = set()  # what these read is in a group already
        for job in jobs:
            width = job.access.width
            found = in_order(job.values, lambda v: () if v in seen else self._inputs_of(v))
            seen.update(found)
            reads: set[Any] = {value for value in found if value.width > 1}
            members, cuts = [job], job.access.cuts.union(*(value.cuts for value in job.values))
            reads |= {"one number"} if width == 1 else set()
            for group in groups[:]:
                if group[0][0].access.width == width and group[1] & reads and nest(cuts | group[2]):
                    groups.remove(group)
                    members, reads, cuts = group[0] + members, reads | group[1], cuts | group[2]
            groups.append((members, reads, cuts))
        return [members for members, _, _ in groups]

    def _close(self) -> None:
        """Write out this section, phase by phase."""
        section = self.plan.sections[self.here[1]]
        for phase in sorted({*self.jobs, *self.calls}):
            for jobs in self._groups(self.jobs[phase]):
                loops = [LoopBuilder(jobs[0].access.width, self.real)]
                for job in jobs:
                    self._compute(job.values, loops)
                    job.finish(loops[-1])
                section += loops
            section += self.calls[phase]
        for table in (self.ready, self.jobs, self.calls):
            table.clear()
