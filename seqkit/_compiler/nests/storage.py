"""Decide where each value lies and in which order, so that lanes read neighbours and nothing is stored twice."""

import math

from seqkit_kernels.program import Access, Array, Expression, Home, Load, Lookup, Product, Statement, Traits

from ..._core.lowering import row_major
from .draft import Draft, Work, accesses, placement, restrided, substituted, weight, with_accesses

_LARGEST_COPY = 1 << 16  # elements of a weight that each task may keep in an order of its own


def arrange(draft: Draft, traits: Traits) -> None:
    _copy_strided_inputs(draft)
    _order_axes(draft)
    if not draft.tiles:
        _write_outputs_in_place(draft, traits)


def _copy_strided_inputs(draft: Draft) -> None:
    """What stays the same from step to step, but lies across the lanes, is turned once at the start."""
    copies: dict[tuple[Access, tuple[int, ...]], int] = {}
    starts: list[Work] = []

    def turned(statement: Statement, load: Access) -> Access:
        array, moving = draft.arrays[load.array], [loop for loop, stride in enumerate(load.strides) if stride]
        shape = tuple(statement.sizes[loop] for loop in moving)
        constant = array.home in (Home.SHARED, Home.SEQUENCE) and array.run is None
        if not constant or load.strides[-1] in (0, 1) or math.prod(shape) > _LARGEST_COPY:
            return load
        source = load._replace(strides=tuple(load.strides[loop] for loop in moving))
        if (source, shape) not in copies:
            copies[source, shape] = draft.add(Array(Home.STATE, shape, array.dtype))
            starts.append(Statement(shape, None, Access(copies[source, shape], 0, row_major(shape)), Load(source)))
        strides = dict(zip(moving, row_major(shape), strict=True))
        return Access(copies[source, shape], 0, tuple(strides.get(loop, 0) for loop in range(len(load.strides))))

    def rewritten(statement: Statement) -> Statement:
        def load(each: Load | Lookup) -> Expression:
            return Load(turned(statement, each.access)) if isinstance(each, Load) else each

        return statement._replace(value=substituted(statement.value, load))

    for phase in ("replay", "step"):
        draft.phases[phase] = [rewritten(each) if isinstance(each, Statement) else each for each in draft.phases[phase]]
    draft.phases["start"] += starts


def _order_axes(draft: Draft) -> None:
    """An array's axes take the order of the loops of the largest statement that has its lanes in it."""
    own, orders = draft.own_arrays(), dict[int, list[int]]()
    for _, statement in sorted(draft.statements(), key=lambda each: -weight(*each)):
        for access in (access for access in accesses(statement) if access.array in own):
            shape = draft.arrays[access.array].shape
            if (place := placement(access, statement.sizes, shape)) is None:
                own.discard(access.array)
            elif access.strides[-1] and access.array not in orders:
                loops = {axis: loop for loop, (axis, _) in place.moves.items()}
                orders[access.array] = sorted(range(len(shape)), key=lambda axis: loops.get(axis, -1))
    old = list(draft.arrays)
    for number in own & orders.keys():
        draft.arrays[number] = old[number]._replace(shape=tuple(old[number].shape[axis] for axis in orders[number]))

    def moved(statement: Statement, access: Access) -> Access:
        if access.array not in own or access.array not in orders:
            return access
        place = placement(access, statement.sizes, old[access.array].shape)
        assert place is not None
        strides = dict(zip(orders[access.array], row_major(draft.arrays[access.array].shape), strict=True))
        return restrided(access, place, [strides[axis] for axis in sorted(strides)])

    draft.rewrite(lambda _, statement: with_accesses(statement, lambda access: moved(statement, access)))


def _write_outputs_in_place(draft: Draft, traits: Traits) -> None:
    """A scratch array that is copied whole to an output lives there instead."""
    homes, kept = dict[int, int](), list[Work]()
    for work in draft.phases["step"]:
        if isinstance(work, Statement) and isinstance(work.value, Load) and work.reduction is None:
            source, target = work.value.access, work.target
            array, output = draft.arrays[source.array], draft.arrays[target.array]
            same = source == target._replace(array=source.array) and array.size == output.size
            movable = (array.home, output.home, array.run) == (Home.SCRATCH, Home.STEP, work.run)
            if same and movable and source.array not in homes and (traits.rereads_outputs or work.run is not None):
                homes[source.array] = target.array
                continue
        kept.append(work)

    def moved(access: Access) -> Access:
        return access._replace(array=homes.get(access.array, access.array))

    def rewritten(work: Work) -> Work:
        if isinstance(work, Product):
            return work._replace(
                target=moved(work.target), left=moved(work.left), addend=work.addend and moved(work.addend)
            )
        return with_accesses(work, moved)

    draft.phases["step"] = list(map(rewritten, kept))
