"""Choose each statement's axis for the lanes and make it the last loop, with the others in one order for all.

The choice is made for whole classes of axes, so that statements which feed each other agree and can share a nest.
"""

from collections import defaultdict

from seqkit_kernels.program import SPAN, Home, Statement, Traits

from .axes import Axis, Classes
from .draft import Draft, accesses, placement, weight, with_loops

# In vector operations.
_GATHER = 4  # for a vector whose elements lie apart
_TURN = 1  # for starting the loop over the lanes


def choose_lanes(draft: Draft, traits: Traits) -> None:
    lanes = traits.lanes
    classes, statements, fixed = Classes(draft, for_layout=True), list(draft.statements()), _fixed_arrays(draft)

    def cost(phase: str, statement: Statement, loop: int) -> float:
        """For each vector's worth of elements."""
        size, gathers = statement.sizes[loop], 0.0
        for access in accesses(statement):
            if access.array in fixed and access.strides[loop] not in (0, 1):
                copied = phase in ("step", "replay") and draft.arrays[access.array].home in (Home.SHARED, Home.SEQUENCE)
                gathers += 1 / SPAN if copied else 1  # see `storage.py`
        across = statement.reduction is not None and statement.reduction.axis == loop
        return (-(-size // lanes) + _TURN + traits.across_lanes * across) * lanes / size + _GATHER * gathers

    totals, weights = defaultdict[Axis, float](float), defaultdict[Axis, float](float)
    ranks: dict[Axis, int] = {}
    for index, (phase, statement) in sorted(enumerate(statements), key=lambda each: -weight(*each[1])):
        for loop in [] if draft.is_export(statement) else range(len(statement.sizes)):
            ranks.setdefault(axis := classes.of_loop(index, loop), len(ranks))
            totals[axis] += weight(phase, statement) * cost(phase, statement, loop)
            weights[axis] += weight(phase, statement)

    def ordered(index: int, statement: Statement) -> Statement:
        axes = [classes.of_loop(index, loop) for loop in range(len(statement.sizes))]

        def badness(loop: int) -> tuple[float, ...]:
            """Between equally good classes, all statements must choose the same."""
            own, axis = cost(statements[index][0], statement, loop), axes[loop]
            return totals[axis] / weights[axis] if axis in ranks else own, -ranks.get(axis, 0), own, -loop

        barred = statement.reduction.axis if statement.reduction and statement.target.array in draft.in_order else None
        last = min((loop for loop in range(len(axes)) if loop != barred), key=badness, default=None)
        others = sorted(set(range(len(axes))) - {last}, key=lambda loop: (ranks.get(axes[loop], 0), loop))
        loops = [(statement.sizes[loop], loop, 1) for loop in others]
        return with_loops(statement, [*loops, (1, 0, 0) if last is None else (statement.sizes[last], last, 1)])

    draft.rewrite(ordered)


def _fixed_arrays(draft: Draft) -> set[int]:
    """Those whose layout cannot follow the lanes."""
    fixed = set(range(len(draft.arrays))) - draft.own_arrays()
    for _, statement in draft.statements():
        for access in [] if draft.is_export(statement) else accesses(statement):
            if access.array not in fixed and not placement(access, statement.sizes, draft.arrays[access.array].shape):
                fixed.add(access.array)
    return fixed
