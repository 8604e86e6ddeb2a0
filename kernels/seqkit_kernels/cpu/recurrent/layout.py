"""Where a thread keeps a program's arrays. Pure arithmetic."""

from itertools import groupby
from typing import TypeVar

from ...program import SPAN, Array, Home, Nest, Product, Program, reads, writes
from ..codegen.values import Val

SLOTS = 96  # the most sequences that advance together, and the most rows whose projections are computed ahead
PARTIAL_BYTES = 256  # for each result of a reduction along the lanes, until it is folded

_Count = TypeVar("_Count", int, Val)


def padded(size: int) -> int:
    """Whole cache lines; and for a large array an odd number, which spreads its like over the cache's sets."""
    return -(-size // 64) * 64 | 64 * (size >= 1024)


def row_bytes(array: Array) -> int:
    return array.size * array.dtype.itemsize


class Block:
    """Single rows, and after them room for the longest run of each ragged array."""

    def __init__(self) -> None:
        self.single = self.ragged = 0  # bytes, and bytes for each row of the longest run
        self.offsets: dict[int, int] = {}

    def add(self, number: int, array: Array) -> None:
        if array.run is None:
            self.offsets[number] = self.single
            self.single += padded(row_bytes(array)) * (SPAN + 1 if array.home is Home.HISTORY else 1)
        else:
            self.offsets[number] = self.ragged
            self.ragged += padded(row_bytes(array))

    def bytes(self, longest: _Count) -> _Count:
        return longest * self.ragged + self.single


class Layout:
    """A thread has a window of projected rows, room for partial sums, one common block, and a block for each slot.

    A product serves many sequences at once, so scratch that is alive while one runs must be in the slots' blocks.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.buffers = program, program.buffers
        self.ragged = [number for number in self.buffers if program.arrays[number].run is not None]
        self.products = [*program.projections, *(stage for stage in program.step if isinstance(stage, Product))]
        self.window, self.common, self.slot = Block(), Block(), Block()

        groups = [list(group) for _, group in groupby(program.step, type)]
        touched = [{access.array for stage in group for access in reads(stage) + writes(stage)} for group in groups]
        lasting = {access.array for product in self.products for access in reads(product) + writes(product)}
        for number, array in enumerate(program.arrays):
            if array.home is Home.PROJECTION:
                self.window.add(number, array)
            elif array.home is Home.SCRATCH and number not in lasting and sum(number in each for each in touched) < 2:
                self.common.add(number, array)
            elif array.home in (Home.SCRATCH, Home.STATE, Home.HISTORY):
                self.slot.add(number, array)
        self.slot.single |= 64
        self.window.single |= 64

        nests = [stage for stages in program.phases.values() for stage in stages if isinstance(stage, Nest)]
        self.partials_at = SLOTS * self.window.single
        self.common_at = self.partials_at + PARTIAL_BYTES * max(map(_partial_rows, nests), default=0)

    def bytes(self, longest: _Count, slots: int) -> _Count:
        common, slot = self.common, self.slot
        return longest * (common.ragged + slot.ragged * slots) + (self.common_at + common.single + slot.single * slots)


def _partial_rows(nest: Nest) -> int:
    last = len(nest.sizes) - 1
    across = sum(each.reduction is not None and each.reduction.axis == last for each in nest.statements)
    return across * max(nest.sizes[:-1], default=0)
