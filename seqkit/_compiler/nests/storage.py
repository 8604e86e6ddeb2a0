"""Decide where each value lies and in which order, so that lanes read neighbours and nothing is stored twice."""

import math
from functools import partial

from seqkit_kernels.backend import Shape
from seqkit_kernels.program import (
    Access,
    Array,
    Expression,
    Home,
    Load,
    Lookup,
    Product,
    Statement,
    Traits,
    substituted,
)

from ..._core.lowering import row_major
from .draft import Draft, Work, accesses, placement, restrided, weight, with_accesses

_LARGEST_COPY = 1 << 16  # elements that each task may keep in an order of its own
_LEAST_USES = 4


def arrange(draft: Draft, traits: Traits) -> None:
    _order_axes(draft)
    for phase in ("replay", "step"):
        _Turner(draft, phase).run()
    if not draft.tiles:
        _write_outputs_in_place(draft, traits)


class _Turner:
    """Copies what lies across a statement's lanes into the statement's own order, if it is read often enough: once at
    the start if it is the same at every step, or else just before, as for one side of a product of two matrices."""

    def __init__(self, draft: Draft, phase: str) -> None:
        self._draft, self._phase = draft, phase
        self._listed: list[Work] = []
        self._copies: dict[tuple[Access, Shape], int] = {}

    def run(self) -> None:
        for work in self._draft.phases[self._phase]:
            if isinstance(work, Statement):
                work = work._replace(value=substituted(work.value, partial(self._turned, work)))
            self._listed.append(work)
        self._draft.phases[self._phase] = self._listed

    def _turned(self, statement: Statement, load: Load | Lookup) -> Expression:
        access, array = load.access, self._draft.arrays[load.access.array]
        moving = [loop for loop, stride in enumerate(access.strides) if stride]
        shape = tuple(statement.sizes[loop] for loop in moving)
        if isinstance(load, Lookup) or access.strides[-1] in (0, 1) or array.run is not None:
            return load
        constant = array.home in (Home.SHARED, Home.SEQUENCE)
        reused = math.prod(statement.sizes) >= _LEAST_USES * math.prod(shape)
        if not (constant or reused) or math.prod(shape) > _LARGEST_COPY:
            return load
        source = access._replace(strides=tuple(access.strides[loop] for loop in moving))
        if (copy := self._copies.get((source, shape))) is None:
            home, listed = (Home.STATE, self._draft.phases["start"]) if constant else (Home.SCRATCH, self._listed)
            copy = self._copies[source, shape] = self._draft.add(Array(home, shape, array.dtype))
            listed.append(Statement(shape, None, Access(copy, 0, row_major(shape)), Load(source)))
        strides = dict(zip(moving, row_major(shape), strict=True))
        return Load(Access(copy, 0, tuple(strides.get(loop, 0) for loop in range(len(access.strides)))))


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
