"""The order of a narrow kernel's lines, which fills the lanes that a few rows leave free.

Only what leads from the old state to the new one must take the steps one by one. The rest can be
done `AHEAD` of a chunk or `BEHIND` it, with several steps in each vector. In a backward sweep that
is most of the work: all of the recomputed step, and the gradients of the inputs and the weights.
"""

from collections.abc import Iterable, Iterator, Sequence

from ..layout import AHEAD, BEHIND, EACH_STEP, START
from ..lower.costs import COSTLY, instructions_in
from ..lower.scalars import Scalar

#: These lie in memory already, so each section reads them for itself.
READ_ANYWHERE = "stream", "saved"


def sections_of(
    lines: Sequence[Scalar], state: Iterable[int], steps: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each line's section, and the lines that a later section reads.

    Args:
        lines: The lines of a sweep.
        state: Those that it carries on or saves.
        steps: How many steps fit in a vector.
    """
    changes, follows_state, leads_to_state = set[int](), set[int](), set(state)
    for position, line in enumerate(lines):
        if line.op == "carried" or not follows_state.isdisjoint(line.args):
            follows_state.add(position)
        if line.op in (*READ_ANYWHERE, "carried") or not changes.isdisjoint(line.args):
            changes.add(position)
    for position in reversed(range(len(lines))):
        if position in leads_to_state:
            leads_to_state.update(lines[position].args)

    def split(ahead: int, behind: int) -> tuple[float, tuple[int, ...], tuple[int, ...]]:
        sections = [START] * len(lines)
        for p in changes:
            own = behind if p not in leads_to_state else EACH_STEP if p in follows_state else ahead
            sections[p] = own if lines[p].args else EACH_STEP
        reads = {(arg, sections[p]) for p in changes for arg in lines[p].args if arg in changes}
        reads |= {(p, EACH_STEP) for p in changes.intersection(state)}
        moved = [p for p, section in reads if sections[p] != section]
        work = sum(
            instructions_in(lines[p].op) / (1 if sections[p] == EACH_STEP else steps)
            for p in changes
        )
        passed = {p for p in moved if lines[p].op not in READ_ANYWHERE}
        return work + len(moved) + 3 * len({*sections}), tuple(sections), tuple(sorted(passed))

    choices = [(a, b) for a in (EACH_STEP, AHEAD) for b in (EACH_STEP, BEHIND)]
    return min(split(*choice) for choice in choices[: 4 if steps > 1 else 1])[1:]


def side_by_side(lines: Sequence[Scalar], positions: list[int], most: int) -> Iterator[list[int]]:
    """These lines in a valid order, in groups of costly functions that do not wait for each other.

    A line's level counts the costly functions in the longest chain that ends with it.
    """
    levels: dict[int, int] = {}
    groups: dict[tuple[int, bool, str, str], list[int]] = {}
    for position in positions:
        op, dtype, args, _ = lines[position]
        is_costly = most > 1 and op in COSTLY
        levels[position] = level = is_costly + max([levels.get(arg, 0) for arg in args], default=0)
        key = (level, False, op, dtype) if is_costly else (level, True, "", "")
        groups.setdefault(key, []).append(position)
    for (_, is_cheap, _, _), group in sorted(groups.items()):
        size = 1 if is_cheap else most
        yield from (group[start : start + size] for start in range(0, len(group), size))
