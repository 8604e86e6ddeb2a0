"""The CUDA C for where an element lies.

It is written in terms of `at`, a task's `Place`; `step`; `position`, the row within a ragged run; and `i0`, `i1`, ...,
a nest's indices. Where blocks divide the columns a nest has one axis, and `local` is `i0` as the block counts it.
"""

import math
from collections.abc import Iterable

from ...program import Access, Home
from ..source import C_TYPES
from .layout import Layout
from .spread import Spread

_BUFFER_ROWS = {
    Home.STEP: "at.row",
    Home.PROJECTION: "at.row",
    Home.SEQUENCE: "at.sequence",
    Home.CHECKPOINT: "at.checkpoint",
    Home.SHARED: "0",
}


def _sum(constant: int, terms: Iterable[tuple[str, int]]) -> str:
    return " + ".join([str(constant), *(f"{name} * {factor}" for name, factor in terms if factor)])


class Addresses:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._arrays, tiles = layout, layout.program.arrays, layout.program.tiles
        self._tile = [f"(at.tile / {math.prod(tiles[level + 1 :])} % {count})" for level, count in enumerate(tiles)]

    def run(self, buffer: int) -> tuple[str, str]:
        """The first row and the length of a ragged buffer's run."""
        index = _BUFFER_ROWS[self._arrays[buffer].home]
        return f"extent{buffer}[{index}]", f"(extent{buffer}[{index} + 1] - extent{buffer}[{index}])"

    def start(self, access: Access, row: str | None = None) -> str:
        """A pointer to its first element; for a `Lookup`, in another `row`."""
        layout, number, array = self._layout, access.array, self._arrays[access.array]
        pitch, offset = self.pitch(number), access.offset
        if number in layout.on_chip:
            first = f"shared_at<{C_TYPES[array.dtype]}>({layout.on_chip[number]})"
            return f"({first} + at.seat * {pitch} + {layout.local(offset)})"
        if array.run is not None:
            row = f"({self.run(array.run)[0]} + {row or 'position'})"
        if number not in layout.scratch:
            tile = _sum(offset, zip(self._tile, access.tile_strides, strict=False))
            return f"(b{number} + {row or _BUFFER_ROWS[array.home]} * {pitch} + {tile})"
        group, column = layout.scratch[number]
        first = f"scratch{list(layout.arrays).index(group)} + {row or 'at.slot'} * {pitch}"
        if array.run is not None:
            first += f" + at.tile * {layout.arrays[group]}"
        if array.home is Home.HISTORY:
            first += f" + u32(step) % SPAN * {layout.row_pitch(number)}"
        return f"({first} + {column + access.ahead * layout.row_pitch(number) + offset})"

    def pitch(self, number: int) -> int:
        """The elements from one row, seat or slot to the next."""
        layout, array = self._layout, self._arrays[number]
        if number in layout.on_chip:
            return layout.pitch(number)
        if number in layout.scratch:
            return layout.arrays[layout.scratch[number][0]] * (1 if array.run is None else layout.tiles)
        return array.size

    def column(self, access: Access) -> str:
        """In a contiguous row."""
        return f"{self.start(access)}[{'local' if access.array in self._layout.on_chip else 'i0'}]"

    def element(self, access: Access, spread: Spread, row: str | None = None) -> str:
        layout = self._layout
        if access.array in layout.in_registers:
            loops = [(f"i{axis}", access.strides[axis] // layout.abreast) for axis in spread.serial]
            loops += [("round", 1), ("chunk", int(spread.chunks > 1))]
            return f"own{access.array}[{_sum(access.offset // layout.abreast, loops)}]"
        if layout.period and access.array in layout.on_chip:
            return self.column(access)
        # Apart from the thread's own indices, those of an unrolled loop become constants in the instructions.
        ours, looping = (
            _sum(
                0,
                (
                    (f"i{axis}", stride)
                    for axis, stride in enumerate(access.strides)
                    if (axis in spread.serial) is serial
                ),
            )
            for serial in (False, True)
        )
        return f"({self.start(access, row)} + ({ours}))[{looping}]"

    def in_first_tiles(self, target: Access) -> list[str]:
        """The conditions for storing it. Every tile computes what depends on none of them, and the first stores it."""
        if not self._arrays[target.array].home.is_buffer:
            return []
        strides = (*target.tile_strides, *[0] * len(self._tile))
        return [f"{index} == 0" for index, stride in zip(self._tile, strides, strict=False) if not stride]
