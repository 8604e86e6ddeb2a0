"""Split axes until loops and arrays agree across reshapes, and find the classes of axes that are one and the same."""

import math
from typing import NamedTuple

from seqkit_kernels.program import Access, Load, Statement

from ..._core.lowering import row_major
from .draft import Draft, accesses, placement, with_loops

_LEAST_INNER = 8  # a shorter axis would spoil the lanes of all the work that it spread to


def refine(draft: Draft) -> None:
    own, before = draft.own_arrays(), None
    while before != draft.arrays:
        before = list(draft.arrays)
        draft.rewrite(lambda _, statement: _split_loops(draft, own, statement))
        for _, statement in draft.statements():
            for access in [] if draft.is_export(statement) else accesses(statement):
                if access.array in own:
                    _split_array(draft, statement, access)


def _split_loops(draft: Draft, own: set[int], statement: Statement) -> Statement:
    """A reduction's loop stays whole, since that fixes the order of its terms."""
    least = 2 if isinstance(statement.value, Load) and not statement.reduction else _LEAST_INNER
    for access in (access for access in accesses(statement) if access.array in own):
        for cut in row_major(draft.arrays[access.array].shape):
            for loop, (size, stride) in enumerate(zip(statement.sizes, access.strides, strict=True)):
                summed = statement.reduction is not None and statement.reduction.axis == loop
                if summed or stride <= 0 or cut % stride or access.offset % cut >= stride:
                    continue
                if least <= (inner := cut // stride) < size and size % inner == 0:
                    loops = [(each, old, 1) for old, each in enumerate(statement.sizes)]
                    loops[loop : loop + 1] = [(size // inner, loop, inner), (inner, loop, 1)]
                    return _split_loops(draft, own, with_loops(statement, loops))
    return statement


def _split_array(draft: Draft, statement: Statement, access: Access) -> None:
    array = draft.arrays[access.array]
    if math.prod(size for size, stride in zip(statement.sizes, access.strides, strict=True) if stride) != array.size:
        return
    shape = array.shape
    for cut in access.strides:
        for axis, (size, stride) in enumerate(zip(shape, row_major(shape), strict=True)):
            if cut % stride == 0 and _LEAST_INNER <= (inner := cut // stride) < size and size % inner == 0:
                shape = (*shape[:axis], size // inner, inner, *shape[axis + 1 :])
                break
    draft.arrays[access.array] = array._replace(shape=shape)


class Axis(NamedTuple):
    """A loop of the statement at this place in `Draft.statements()`, or an axis of this array."""

    of_array: bool
    owner: int
    number: int


class Classes:
    """Axes that some access lines up.

    `for_layout` leaves out two links, which would make one class of both axes of a matrix, as in an HMM or in `h h^T`:
    that from a memory's update to the memory, and those through vectors, which have only one layout anyway.
    """

    def __init__(self, draft: Draft, for_layout: bool = False) -> None:
        self._parents: dict[Axis, Axis] = {}
        own = {number for number in draft.own_arrays() if len(draft.arrays[number].shape) > for_layout}
        for index, (phase, statement) in enumerate(draft.statements()):
            is_update = phase == "step" and statement.target.array in draft.memories
            for access in accesses(statement)[is_update and for_layout :]:
                place = access.array in own and placement(access, statement.sizes, draft.arrays[access.array].shape)
                for loop, axis in place.lined_up.items() if place else ():
                    self._parents[self.of_loop(index, loop)] = self.of_array(access.array, axis)

    def of_loop(self, statement: int, loop: int) -> Axis:
        return self._root(Axis(False, statement, loop))

    def of_array(self, array: int, axis: int) -> Axis:
        return self._root(Axis(True, array, axis))

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis
