"""Generate one step of a recurrent loop for a chunk of sequences: its sweeps and its products."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from ..formula import COMBINE
from ..fusion import Fusion, Place, Sweep
from ..program import ONE_ROW, Program, Value
from .codegen.code import SCALAR, Code, Lanes
from .codegen.formulas import RowReduction, emit
from .codegen.values import Val

CHUNK = 48  # sequences that share a product; more would push their scratch out of L2


class Scratch:
    """Where a thread keeps values between passes: one common block, then a block for each slot of a chunk.

    A block holds its single rows first, then room for the longest run of each ragged value.
    """

    def __init__(self, fusion: Fusion) -> None:
        self.sizes = [[0, 0], [0, 0]]  # bytes, by [one per slot?][for each ragged row?]
        self.offsets: dict[int, tuple[bool, int]] = {}
        for number, per_slot in fusion.scratch().items():
            value = fusion.values[number]
            self.offsets[number] = per_slot, self.sizes[per_slot][value.rows != ONE_ROW]
            self.sizes[per_slot][value.rows != ONE_ROW] += -(-value.width * value.dtype.itemsize // 64) * 64
        self.sizes[True][False] |= 64  # an odd number of cache lines spreads the slots over the cache's sets

    def bytes(self, longest: int, slots: int) -> int:
        (common, common_ragged), (slot, slot_ragged) = self.sizes
        return common + common_ragged * longest + slots * (slot + slot_ragged * longest)


class Step:
    """Emits code into `code`. The current slot and ragged row are held here while a loop's body is written."""

    def __init__(
        self,
        code: Code,
        program: Program,
        buffers: list[Val],
        extents: dict[int, Val],
        products: dict[np.dtype, Val],
        scratch: Val,
        longest: Val,
    ) -> None:
        self.code, self.program, self.fusion = code, program, Fusion(program)
        self.buffers, self.extents, self.products = buffers, extents, products
        self.scratch, self.longest, self.layout = scratch, longest, Scratch(self.fusion)
        self.values = self.fusion.values

    def emit(self, count: Val, sequences: Val, rows: Val, backwards: Val) -> None:
        """One step for `count` slots; `sequences` and `rows` are int64 arrays that say what each slot holds."""
        self.count, self.sequences, self.rows = count, sequences, rows
        for is_sweep, passes in groupby(self.fusion.passes, lambda each: isinstance(each, Sweep)):
            if is_sweep:
                with self._slots():
                    for sweep in passes:
                        assert isinstance(sweep, Sweep)
                        self._sweep(sweep)
            else:
                for number in passes:
                    assert isinstance(number, int)
                    self._product(number, backwards)

    @contextmanager
    def _slots(self) -> Iterator[None]:
        code = self.code
        with code.range(0, self.count) as self.slot:
            self.index = {"step": code.load(self.rows, self.slot), "sequence": code.load(self.sequences, self.slot)}
            self.runs = {}
            for buffer, offsets in self.extents.items():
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
            address = self.scratch + place.column * value.dtype.itemsize
            if per_slot:
                address += common + self.longest * common_ragged + self.slot * (slot + self.longest * slot_ragged)
            if value.rows == ONE_ROW:
                return address + offset
            row = self.position * (value.width * value.dtype.itemsize)
            return address + self.layout.sizes[per_slot][False] + self.longest * offset + row
        buffer = self.program.buffers[place.owner]
        index = self.runs[place.owner][0] + self.position if buffer.ragged else self.index.get(buffer.per, 0)
        return self.buffers[place.owner] + (index * buffer.width + place.column) * buffer.dtype.itemsize

    def _product(self, number: int, backwards: Val) -> None:
        """Collects the addresses of rows, from any number of sequences, and multiplies a chunk at a time."""
        code, value = self.code, self.values[number]
        operands = {arg: code.stack(CHUNK) for arg in (number, *value.args)}
        lefts, addends = operands[value.args[0]], operands[value.args[1]] if len(value.args) > 1 else 0
        shape = (self.buffers[value.detail], self.values[value.args[0]].width, value.width)
        waiting = code.variable(0)

        def flush(least: int) -> None:
            with code.when(waiting.get() >= least):
                code.call(
                    self.products[value.dtype], waiting.get(), lefts, addends, operands[number], 1, *shape, backwards
                )
                waiting.set(0)

        with self._slots(), self._rows(value.rows):
            for arg, addresses in operands.items():
                code.store(self._address(self.fusion.place(arg)), addresses, waiting.get())
            waiting.set(waiting.get() + 1)
            flush(CHUNK)
        flush(1)

    def _sweep(self, sweep: Sweep) -> None:
        code, place = self.code, self.fusion.place
        members = {number: self.values[number] for number in sweep.values}
        dtypes = [self.values[number].dtype for number in (*members, *(write.value for write in sweep.writes))]
        count = min(map(code.target.lanes, [dtype for dtype in dtypes if dtype.kind == "f"] or dtypes))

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

    def _columns(self, sweep: Sweep, totals: dict[int, RowReduction], column: Val, lanes: Lanes) -> None:
        """The body of a sweep, for one vector of columns."""
        code, registers = self.code, dict[int, Val]()

        def fetch(number: int) -> Val:
            if (source := self.fusion.source(number)[0]) in registers:
                return registers[source]
            value, address = self.values[number], self._address(self.fusion.place(number))
            if value.width == 1:
                return code.load(address, 0, value.dtype).splat(lanes.size)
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
                registers[number] = code.load(
                    self.buffers[value.detail], row * value.width + column, value.dtype, lanes
                )
            else:
                registers[number] = self._elementwise(value, [fetch(arg) for arg in value.args])
        for write, result in [(write, fetch(write.value)) for write in sweep.writes]:
            address = self._address(write.place)
            if write.add:
                result += code.load(address, column, result.dtype, lanes)
            code.store(result, address, column, lanes)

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
            self.code.store(self.code.constant(1), self.buffers[report], 0, SCALAR)
            self.code.store(index, self.buffers[report], 1, SCALAR)
        return valid.choose(index, 0)
