"""Generate the parts of one step of a recurrent loop, for a chunk of sequences: its sweeps and its products."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from ..formula import COMBINE, FLOAT32
from ..fusion import Fusion, Place, Sweep
from ..program import ONE_ROW, Program, Value
from ..projections import split_projections
from .codegen.code import SCALAR, Code, Lanes
from .codegen.formulas import RowReduction, emit
from .codegen.values import Val

CHUNK = 48  # sequences that share a product; more would push their scratch out of L2
WINDOW = 2 * CHUNK  # rows whose projections are computed together, ahead of their steps
_Count = TypeVar("_Count", int, Val)


def _lines(width: int, dtype: np.dtype) -> int:
    """The bytes of a row, in whole cache lines."""
    return -(-width * dtype.itemsize // 64) * 64


class Layout:
    """A program's passes, and where a thread keeps values between them: a window of projected rows, one common
    block, then a block for each slot of a chunk.

    A block holds its single rows first, then room for the longest run of each ragged value.
    """

    def __init__(self, whole: Program) -> None:
        self.projections, self.program = split_projections(whole)
        self.fusion, self.given = Fusion(self.program), len(whole.buffers)
        self.ragged = [i for i, buffer in enumerate(whole.buffers) if buffer.ragged]
        self.product_dtypes = list(dict.fromkeys(value.dtype for value in whole.values if value.op == "product"))

        self.projected, self.window_row = {}, 0
        for number, buffer in enumerate(self.program.buffers[self.given :], self.given):
            self.projected[number] = self.window_row
            self.window_row += _lines(buffer.width, buffer.dtype)
        self.sizes = [[0, 0], [0, 0]]  # bytes, by [one per slot?][for each ragged row?]
        self.offsets: dict[int, tuple[bool, int]] = {}
        for number, per_slot in self.fusion.scratch().items():
            value = self.fusion.values[number]
            self.offsets[number] = per_slot, self.sizes[per_slot][value.rows != ONE_ROW]
            self.sizes[per_slot][value.rows != ONE_ROW] += _lines(value.width, value.dtype)
        self.sizes[True][False] |= 64  # an odd number of cache lines spreads the rows over the cache's sets
        self.window_row |= 64

    def bytes(self, longest: _Count, slots: int) -> _Count:
        (common, common_ragged), (slot, slot_ragged) = self.sizes
        return WINDOW * self.window_row + common + common_ragged * longest + slots * (slot + slot_ragged * longest)


class Call:
    """The words that Python passes, read in generated code. `team` is the address of the first three."""

    def __init__(self, code: Code, layout: Layout, arguments: Val) -> None:
        self.team, self.threads, self.run, self.pool = arguments, *code.words(arguments, 3)
        self.reverse, self.scratch_bytes, self.longest, self.count, self.groups = code.words(arguments, 5, 3)
        self.products = dict(
            zip(layout.product_dtypes, code.words(arguments, len(layout.product_dtypes), 8), strict=True)
        )
        self.order, self.bounds, self.offsets, self.scratch = code.arrays(arguments, 4, 8 + len(self.products))
        self.buffer = code.arrays_on_demand(arguments, first := 12 + len(self.products))
        self.extents = dict(
            zip(layout.ragged, code.arrays(arguments, len(layout.ragged), first + layout.given), strict=True)
        )


class Chunk(NamedTuple):
    """`size` slots at one step. `sequences` and `rows` are int64 arrays that say what each slot holds."""

    arguments: Val
    size: Val
    sequences: Val
    rows: Val
    window: Val  # the projections of slot 0, and then of the others
    owner: Val  # the thread whose scratch holds the slots' blocks


class Step:
    """Emits code into `code`. The current slot and ragged row are held here while a loop's body is written."""

    def __init__(self, code: Code, layout: Layout, chunk: Chunk, thread: Val) -> None:
        self.code, self.layout, self.chunk, self.call = code, layout, chunk, Call(code, layout, chunk.arguments)
        self.program, self.fusion, self.values = layout.program, layout.fusion, layout.fusion.values
        self.buffer, self.longest = self.call.buffer, self.call.longest
        blocks = self.call.scratch + WINDOW * layout.window_row
        self.scratch = [blocks + self.call.scratch_bytes * each for each in (thread, chunk.owner)]  # by [per slot?]

    def sweeps(self, sweeps: Iterable[Sweep], first: Val, stop: Val) -> None:
        with self._slots(first, stop):
            for sweep in sweeps:
                self._sweep(sweep)

    def project(self, backwards: Val) -> None:
        """Fill the window. Here the chunk's slots are its rows, of any number of steps."""
        code, buffers = self.code, self.program.buffers
        for x, weight, addend, out in self.layout.projections:
            operands = {buffer: code.stack(WINDOW) for buffer in (x, addend, out) if buffer is not None}
            with code.range(0, self.chunk.size) as self.slot:
                self.index = {"step": code.load(self.chunk.rows, self.slot)}
                for buffer, addresses in operands.items():
                    code.store(self._address(Place(False, buffer)), addresses, self.slot)
            tables = operands[x], 0 if addend is None else operands[addend], operands[out]
            shape = self.buffer(weight), buffers[x].width, buffers[out].width
            code.call(
                self.call.products[buffers[out].dtype], self.call.team, self.chunk.size, *tables, *shape, backwards
            )

    @contextmanager
    def _slots(self, first: Val | int, stop: Val) -> Iterator[None]:
        code, chunk = self.code, self.chunk
        with code.range(first, stop) as self.slot:
            self.index = {"step": code.load(chunk.rows, self.slot), "sequence": code.load(chunk.sequences, self.slot)}
            self.runs = {}
            for buffer, offsets in self.call.extents.items():
                index = self.index[self.program.buffers[buffer].per]
                start = code.load(offsets, index)
                self.runs[buffer] = start, code.load(offsets, index + 1) - start
            yield

    @contextmanager
    def _rows(self, rows: int) -> Iterator[None]:
        self.position = self.code.constant(0)
        if rows == ONE_ROW:
            yield
        else:
            with self.code.range(0, self.runs[rows][1]) as self.position:
                yield

    def _address(self, place: Place) -> Val:
        if place.scratch:
            value, (per_slot, offset) = self.values[place.owner], self.layout.offsets[place.owner]
            (common, common_ragged), (slot, slot_ragged) = self.layout.sizes
            address = self.scratch[per_slot] + place.column * value.dtype.itemsize
            if per_slot:
                address += common + self.longest * common_ragged + self.slot * (slot + self.longest * slot_ragged)
            if value.rows == ONE_ROW:
                return address + offset
            row = self.position * (value.width * value.dtype.itemsize)
            return address + self.layout.sizes[per_slot][False] + self.longest * offset + row
        buffer = self.program.buffers[place.owner]
        if place.owner in self.layout.projected:
            offset = self.layout.projected[place.owner] + place.column * buffer.dtype.itemsize
            return self.chunk.window + self.slot * self.layout.window_row + offset
        index = self.runs[place.owner][0] + self.position if buffer.ragged else self.index.get(buffer.per, 0)
        return self.buffer(place.owner) + (index * buffer.width + place.column) * buffer.dtype.itemsize

    def product(self, number: int, backwards: Val) -> None:
        """Collects the addresses of rows, from any number of sequences, and multiplies a chunk at a time."""
        code, value = self.code, self.values[number]
        operands = {arg: code.stack(CHUNK) for arg in (number, *value.args)}
        lefts, addends = operands[value.args[0]], operands[value.args[1]] if len(value.args) > 1 else 0
        shape = (self.buffer(value.detail), self.values[value.args[0]].width, value.width)
        waiting = code.variable(0)

        def flush(least: int) -> None:
            with code.when(waiting.get() >= least):
                tables = lefts, addends, operands[number]
                code.call(self.call.products[value.dtype], self.call.team, waiting.get(), *tables, *shape, backwards)
                waiting.set(0)

        with self._slots(0, self.chunk.size), self._rows(value.rows):
            for arg, addresses in operands.items():
                code.store(self._address(self.fusion.place(arg)), addresses, waiting.get())
            waiting.set(waiting.get() + 1)
            flush(CHUNK)
        flush(1)

    def _sweep(self, sweep: Sweep) -> None:
        code, place = self.code, self.fusion.place
        members = {number: self.values[number] for number in sweep.values}
        count = self._vector_length(sweep)

        def clear_pools(column: Val, lanes: Lanes) -> None:
            for number, value in members.items():
                if value.op == "pool":
                    code.store(code.constant(0, value.dtype, lanes.size), self._address(place(number)), column, lanes)

        code.columns(sweep.width, count, clear_pools)
        with self._rows(sweep.rows):
            totals = {
                number: RowReduction(code, value.detail, value.dtype, count if sweep.width > 1 else None)
                for number, value in members.items()
                if value.op == "reduce"
            }
            code.columns(sweep.width, count, lambda column, lanes: self._columns(sweep, totals, column, lanes))
            for number, total in totals.items():
                code.store(total.result(), self._address(place(number)))

    def _vector_length(self, sweep: Sweep) -> int:
        """The lanes fix the order of a row's reduction. What else shares its sweep, as a value saved for the backward
        pass may, must not change that order, so there they follow from the width alone."""
        dtypes = [self.values[number].dtype for number in (*sweep.values, *(write.value for write in sweep.writes))]
        if FLOAT32 in dtypes or any(self.values[number].op == "reduce" for number in sweep.values):
            count = self.code.target.lanes(FLOAT32)
        else:
            count = min(map(self.code.target.lanes, dtypes))
        count *= 2 if sweep.width >= 2 * count else 1  # two chains of activations overlap; 5 to 10% of a small cell
        return count

    def _columns(self, sweep: Sweep, totals: dict[int, RowReduction], column: Val, lanes: Lanes) -> None:
        """The body of a sweep, for one vector of columns."""
        code, registers = self.code, dict[int, Val]()

        def fetch(number: int) -> Val:
            if (source := self.fusion.source(number)[0]) in registers:
                return registers[source]
            value, address = self.values[number], self._address(self.fusion.place(number))
            if value.width == 1:
                return code.load(address, 0, value.dtype).splat(lanes.size)
            self._prefetch(self.fusion.place(number), column, lanes)
            return code.load(address, column, value.dtype, lanes)

        for number in sweep.values:
            value = self.values[number]
            if value.op == "reduce":
                totals[number].include(fetch(value.args[0]), lanes)
            elif value.op == "pool":
                pooled = self._pooled(value.detail, fetch(number), fetch(value.args[0]))
                code.store(pooled, self._address(self.fusion.place(number)), column, lanes)
            elif value.op == "lookup":
                row = code.load(self._address(self.fusion.place(value.args[0])))
                registers[number] = code.load(self.buffer(value.detail), row * value.width + column, value.dtype, lanes)
            else:
                registers[number] = self._elementwise(value, [fetch(arg) for arg in value.args])
        for write, result in [(write, fetch(write.value)) for write in sweep.writes]:
            address = self._address(write.place)
            if write.add:
                result += code.load(address, column, result.dtype, lanes)
            code.store(result, address, column, lanes)
            self._prefetch(write.place, column, lanes)

    def _prefetch(self, place: Place, column: Val, lanes: Lanes) -> None:
        """The same columns of the next step's row. Hardware cannot follow a stream for each buffer and sequence."""
        if not place.scratch and place.owner < self.layout.given:
            buffer = self.program.buffers[place.owner]
            if buffer.per == "step" and not buffer.ragged:
                size = buffer.dtype.itemsize
                following = self._address(place) + (1 - 2 * self.call.reverse) * (buffer.width * size) + column * size
                for offset in range(0, (lanes.size or 1) * size, 64):
                    self.code.prefetch(following, offset)

    def _pooled(self, kind: str, old: Val, new: Val) -> Val:
        later = emit(self.code, COMBINE[kind], [old, new])[0] if kind in COMBINE else old if kind == "first" else new
        return later if kind == "sum" else self.position.equals(0).choose(new, later)

    def _elementwise(self, value: Value, args: list[Val]) -> Val:
        if value.op == "map":
            return emit(self.code, value.detail, args)[0]
        if value.op == "position":
            return self.position
        if value.op == "length":
            return self.runs[value.detail][1]
        (bound, report), (index,) = value.detail, args
        valid = (index >= 0) & (index < bound)
        with self.code.when(~valid):
            self.code.store(self.code.constant(1), self.buffer(report), 0, SCALAR)
            self.code.store(index, self.buffer(report), 1, SCALAR)
        return valid.choose(index, 0)
