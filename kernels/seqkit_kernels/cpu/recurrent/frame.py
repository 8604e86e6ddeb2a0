"""What generated code knows of the call, of the sequences that it is working on, and of where their arrays lie."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from ...program import SPAN, Access, Home
from ..codegen.code import Code
from ..codegen.values import Val
from .layout import Layout, padded, row_bytes

_Word = TypeVar("_Word")
_Array = TypeVar("_Array")


class Words(NamedTuple, Generic[_Word]):
    """A call's arguments start with these: numbers in Python, and `Val`s in generated code."""

    threads: _Word  # these three are the team that a product is given
    run: _Word
    pool: _Word
    reverse: _Word
    sequences: _Word
    groups: _Word  # that share them evenly; or 0, and `bounds` says how
    slots: _Word
    longest: _Word  # of all runs
    scratch_bytes: _Word  # of each thread
    float32_product: _Word
    float64_product: _Word


class Arrays(NamedTuple, Generic[_Array]):
    """These come next; then the program's buffers, and then the offsets of each ragged one."""

    order: _Array
    bounds: _Array
    offsets: _Array
    scratch: _Array


class Call:
    """The arguments, read in generated code."""

    def __init__(self, code: Code, layout: Layout, arguments: Val) -> None:
        first_array = len(Words._fields)
        self.team, self.words = arguments, Words(*code.words(arguments, first_array))
        self.arrays = Arrays(*code.arrays(arguments, len(Arrays._fields), first_array))
        self._layout, self._given = layout, code.arrays_on_demand(arguments, first_array + len(Arrays._fields))

    def buffer(self, array: int) -> Val:
        return self._given(self._layout.buffers.index(array))

    def extent(self, array: int) -> Val:
        return self._given(len(self._layout.buffers) + self._layout.ragged.index(array))


class Chunk(NamedTuple):
    """`size` slots at one step. `sequences`, `seats` and `rows` are int64 arrays with an entry for each."""

    arguments: Val
    size: Val
    sequences: Val
    seats: Val  # which block of scratch is the slot's
    rows: Val
    window: Val  # the projections of slot 0, and then of the others
    owner: Val  # the thread whose scratch holds the slots' blocks
    tile: Val
    step: Val


class Frame:
    """The current slot, row, time and position are held here while the body of a loop over them is written."""

    def __init__(self, code: Code, layout: Layout, chunk: Chunk, thread: Val) -> None:
        self.code, self.layout, self.chunk, self.call = code, layout, chunk, Call(code, layout, chunk.arguments)
        self.arrays, words, scratch = layout.program.arrays, self.call.words, self.call.arrays.scratch
        self.partials = scratch + words.scratch_bytes * thread + layout.partials_at
        self._common = scratch + words.scratch_bytes * thread + layout.common_at
        self._blocks = scratch + words.scratch_bytes * chunk.owner + layout.bytes(words.longest, 0)
        tiles = layout.program.tiles
        self._tile = [chunk.tile // math.prod(tiles[level + 1 :]) % count for level, count in enumerate(tiles)]
        self.direction = 1 - 2 * words.reverse  # from this row to the next
        self.position = code.constant(0)

    @contextmanager
    def slots(self, first: Val | int, stop: Val, stepping: bool = True) -> Iterator[None]:
        code, chunk = self.code, self.chunk
        with code.range(first, stop) as self.slot:
            self._sequence, self._seat = code.load(chunk.sequences, self.slot), code.load(chunk.seats, self.slot)
            self._first_row, end = code.words(self.call.arrays.offsets + self._sequence * 8, 2)
            self.time = end - self._first_row - 1 - chunk.step if self.layout.program.replay else chunk.step
            self.runs: dict[int, tuple[Val, Val]] = {}  # the first row and the length
            self._find_runs(Home.SEQUENCE, self._sequence)
            if stepping:
                self.move_to(code.load(chunk.rows, self.slot))
            yield

    def move_to(self, row: Val) -> None:
        self.row = row
        self._find_runs(Home.STEP, row)

    def _find_runs(self, home: Home, index: Val) -> None:
        for array in self.layout.ragged:
            if self.arrays[array].home is home:
                start, stop = self.code.words(self.call.extent(array) + index * 8, 2)
                self.runs[array] = start, stop - start

    @contextmanager
    def positions(self, run: int | None) -> Iterator[None]:
        if run is None:
            yield
        else:
            with self.code.range(0, self.runs[run][1]) as self.position:
                yield

    def address(self, access: Access, row: Val | None = None) -> Val:
        """Of its first element; for a `Lookup`, in another `row`."""
        array = self.arrays[access.array]
        start, tiles = self._start(access), zip(self._tile, access.tile_strides, strict=False)
        if row is not None or array.run is not None:
            start += (self.position if row is None else row) * row_bytes(array)
        return start + sum((index * stride for index, stride in tiles), access.offset) * array.dtype.itemsize

    def _start(self, access: Access) -> Val:
        number, layout, longest = access.array, self.layout, self.call.words.longest
        array = self.arrays[number]
        if array.home.is_buffer:
            return self.call.buffer(number) + self._buffer_row(number) * row_bytes(array)
        if array.home is Home.PROJECTION:
            return self.chunk.window + self.slot * layout.window.single + layout.window.offsets[number]
        if number in layout.common.offsets:
            block, start = layout.common, self._common
        else:
            block, start = layout.slot, self._blocks + self._seat * layout.slot.bytes(longest)
        if array.home is Home.HISTORY:
            start += ((self.time & (SPAN - 1)) + access.ahead) * padded(row_bytes(array))
        offset = block.offsets[number]
        return start + (offset if array.run is None else longest * offset + block.single)

    def _buffer_row(self, number: int) -> Val | int:
        if self.arrays[number].run is not None:
            return self.runs[number][0]
        match self.arrays[number].home:
            case Home.STEP:
                return self.row
            case Home.SEQUENCE:
                return self._sequence
            case Home.CHECKPOINT:
                return self._first_row // SPAN + self._sequence + self.time // SPAN
        return 0
