"""How a nest's points fall to threads, and which arrays that leaves in the hands of one thread. Pure arithmetic."""

import math
from collections.abc import Iterable

from ...program import RUN, Access, Nest, Statement, reads
from ..source import WARP

FEW_ROUNDS = 4  # points of a thread, for all of which it can fetch inputs ahead
_MOST_SLABS = 4


def parts(size: int, grain: int) -> int:
    return -(-size // grain)


def rounded(size: int, grain: int) -> int:
    return parts(size, grain) * grain


def by_slabs(width: int) -> bool:
    """The order of a reduction along a last axis of this size.

    If so, each slab of 32 columns is combined by a tree and then the slabs in order, so that a warp can take each.
    Otherwise a lane combines every 32nd column in order, and one tree combines the lanes.
    """
    return width % WARP == 0 and WARP < width <= _MOST_SLABS * WARP


class Spread:
    """An axis that a reduction runs along is a loop of each thread. The others are numbered in row-major order as
    `points`, and neighbouring threads take neighbouring points.

    serial    such loops but for the last axis and the run, outermost first
    parallel  the other axes before the last
    pooled    whether the run is such a loop too, outside those
    across    the reductions along the last axis. If there are any, `lanes` threads of a warp share that axis, and take
              `chunks` columns each.

    If it is known that only `abreast` threads share a large nest, the outer axes that they do not need are loops too.
    """

    def __init__(self, nest: Nest, abreast: int | None = None) -> None:
        self.nest, self.sizes, self.last = nest, nest.sizes, len(nest.sizes) - 1
        summed = [each.reduction.axis for each in nest.statements if each.reduction]
        self.serial = sorted(set(summed) - {RUN, self.last}, key=lambda axis: (summed.count(axis), axis))
        self.parallel = [axis for axis in range(self.last) if axis not in summed]
        self.pooled, self.across, self.reduces = RUN in summed, self.along(self.last), bool(summed)
        self.lanes = min(WARP, 1 << (self.sizes[-1] - 1).bit_length()) if self.across else self.sizes[-1]
        self.chunks = parts(self.sizes[-1], self.lanes)
        self.points = math.prod(self.sizes[axis] for axis in self.parallel) * self.lanes
        if abreast and nest.run is None and self.points > FEW_ROUNDS * abreast:
            spare = [axis for axis in self.parallel if self.weight(axis) % abreast == 0]
            self.serial, self.parallel = spare + self.serial, self.parallel[len(spare) :]
            self.points //= math.prod(self.sizes[axis] for axis in spare)

    def along(self, axis: int) -> list[Statement]:
        return [each for each in self.nest.statements if each.reduction and each.reduction.axis == axis]

    def weight(self, axis: int) -> int:
        """How many points lie between neighbours along a parallel axis."""
        return math.prod(self.sizes[each] for each in self.parallel if each > axis) * self.lanes

    def turns(self, abreast: int) -> int:
        """How often a thread goes through the statements, if this many share the points."""
        return parts(self.points, abreast) * self.chunks * math.prod(self.sizes[axis] for axis in self.serial)

    def keeps_to_itself(self, access: Access, abreast: int) -> bool:
        """Whether element e of the array is touched by thread `e % abreast` alone."""
        width = self.sizes[-1]
        if self.nest.run is not None or (self.parallel and width != self.lanes):
            return False
        if self.chunks > 1 and abreast != WARP:
            return False
        if self.across and abreast % WARP and self.points // self.lanes * width > abreast:
            return False  # whole warps take such a nest's points
        wanted = {axis: self.weight(axis) for axis in self.parallel} | {self.last: 1}
        jumps = [access.offset, *(access.strides[axis] for axis in self.serial)]
        in_step = all(access.strides[axis] == stride for axis, stride in wanted.items() if self.sizes[axis] > 1)
        return in_step and all(jump % abreast == 0 for jump in jumps)


def private_arrays(spreads: Iterable[Spread], abreast: int) -> set[int]:
    """Those of which each element is only ever touched by one thread, so that they need no barrier."""
    seen, shared = set[int](), set[int]()
    for spread in spreads:
        shared.update(each.target.array for each in spread.across)
        for access in reads(spread.nest) + [each.target for each in spread.nest.statements]:
            (seen if spread.keeps_to_itself(access, abreast) else shared).add(access.array)
    return seen - shared
