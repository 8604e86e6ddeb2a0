"""The CUDA C for where a value lies.

It is written in terms of `at`, a sequence's `Place`; `position`, the row within a ragged run; and `column` and `local`,
one column as global memory and as the block's own memory count it.
"""

from ...fusion import Place
from ...program import ONE_ROW
from ..source import C_TYPES
from .layout import Layout


class Addresses:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._buffers = layout, layout.program.buffers

    def run(self, buffer: int) -> tuple[str, str]:
        """The first row and the length of a ragged buffer's run."""
        index = "at.row" if self._buffers[buffer].per == "step" else "at.sequence"
        return f"extent{buffer}[{index}]", f"(extent{buffer}[{index} + 1] - extent{buffer}[{index}])"

    def in_buffer(self, number: int, column: int = 0) -> str:
        buffer = self._buffers[number]
        row = {"step": "at.row", "sequence": "at.sequence", "call": "0"}[buffer.per]
        row = f"({self.run(number)[0]} + position)" if buffer.ragged else row
        return f"(b{number} + {row} * {buffer.width} + {column})"

    def start(self, place: Place) -> str:
        layout, home = self._layout, place[:2]
        if home in layout.on_chip:
            first = f"shared_at<{C_TYPES[layout.row(home).dtype]}>({layout.on_chip[home]})"
            return f"({first} + at.seat * {self.pitch(place)} + {layout.local(place.column)})"
        if not place.scratch:
            return self.in_buffer(place.owner, place.column)
        array, column = layout.scratch[place.owner]
        row = "at.slot" if array[0] == ONE_ROW else f"({self.run(array[0])[0]} + position)"
        return f"(scratch{list(layout.arrays).index(array)} + {row} * {self.pitch(place)} + {column + place.column})"

    def pitch(self, place: Place) -> int:
        """The elements from one row to the next."""
        layout, home = self._layout, place[:2]
        if home in layout.on_chip:
            return layout.pitch(home)
        return layout.arrays[layout.scratch[place.owner][0]] if place.scratch else self._buffers[place.owner].width

    def element(self, place: Place, width: int) -> str:
        """A single column is broadcast."""
        index = 0 if width == 1 else "local" if place[:2] in self._layout.on_chip else "column"
        return f"{self.start(place)}[{index}]"

    def value(self, number: int) -> str:
        return self.element(self._layout.fusion.place(number), self._layout.values[number].width)
