"""Generate one loop nest, for one sequence.

    for each position in the run, and each index of the outer axes:
        for each block of the last axis, which is a few pieces, each one LLVM vector:
            for each index of the inner axis:
                every statement, on every piece

The inner axis is the one that most reductions run along, so that their totals stay in registers.
"""

import functools
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np

from ...formula import COMBINE, FLOAT32
from ...instructions import COSTLY
from ...program import (
    RUN,
    Access,
    Apply,
    Check,
    Expression,
    Home,
    Length,
    Load,
    Lookup,
    Nest,
    Position,
    Statement,
    Zero,
    operands,
    reads,
    walk,
    writes,
)
from ..codegen.code import Lanes, Variable
from ..codegen.formulas import emit, neutral
from ..codegen.values import Val
from . import vectors
from .frame import Frame
from .layout import PARTIAL_BYTES, row_bytes

_LONG = 16  # vectors of a sum along the lanes, from which it runs as two chains
_NEAR_ROW = 2048  # bytes of a step's row that are worth prefetching all at once


class _Piece(NamedTuple):
    offset: int  # from the block's first column
    size: int


class NestCode:
    def __init__(self, frame: Frame, nest: Nest) -> None:
        self.frame, self.code, self.nest, self.arrays = frame, frame.code, nest, frame.arrays
        self.lanes, self.last = frame.code.target.lanes(FLOAT32), len(nest.sizes) - 1
        summed = [each.reduction.axis for each in nest.statements if each.reduction]
        self.inner = max(reversed(range(self.last)), key=summed.count, default=None)
        self.across = [each for each in nest.statements if each.reduction and each.reduction.axis == self.last]
        self.along = [each for each in nest.statements if each.reduction and each.reduction.axis == self.inner]
        self.chains = 2 if nest.sizes[-1] >= _LONG * self.lanes else 1
        self.varies = cache(self._varies)
        self.hoisted = list(dict.fromkeys(part for each in nest.statements for part in self._invariant(each.value)))
        self.index: dict[int, Val] = {}
        self.known: dict[tuple[Expression, _Piece | None], Val] = {}

    def emit(self) -> None:
        code, frame, nest = self.code, self.frame, self.nest
        pools = [each for each in nest.statements if each.reduction and each.reduction.axis == RUN]
        if pools and nest.run is not None:
            zeros = [Statement(nest.sizes, None, each.target, Zero(self._dtype(each))) for each in pools]
            with code.when(frame.runs[nest.run][1].equals(0)):
                NestCode(frame, Nest(tuple(zeros))).emit()
        if self.inner is not None:
            self._prefetch_rows()
        with frame.positions(nest.run), ExitStack() as loops:
            for axis in range(self.last):
                if axis != self.inner:
                    self.index[axis] = loops.enter_context(code.range(0, nest.sizes[axis]))
            self._columns()

    def _dtype(self, statement: Statement) -> np.dtype:
        return self.arrays[statement.target.array].dtype

    def _varies(self, value: Expression) -> frozenset[int]:
        """The axes along which it changes."""
        strides = value.access.strides if isinstance(value, Load | Lookup) else ()
        return frozenset(axis for axis, stride in enumerate(strides) if stride).union(
            *map(self.varies, operands(value))
        )

    def _invariant(self, value: Expression) -> list[Expression]:
        if self.inner is None or self.nest.sizes[self.inner] == 1:
            return []
        if self.inner not in self.varies(value):
            return [value]
        return [part for each in operands(value) for part in self._invariant(each)]

    def _block(self) -> tuple[int, int]:
        """The pieces in a block, and the vectors in a piece. A long formula wants its chains of dependent operations
        interleaved, so it takes one wide piece; a short one takes as many pieces as there are registers for."""
        parts = [part for statement in self.nest.statements for part in walk(statement.value)]
        costly = any(isinstance(part, Apply) and not COSTLY.isdisjoint(part.formula.ops) for part in parts)
        accesses = reads(self.nest) + writes(self.nest)
        if any(access.strides[-1] not in (0, 1) for access in accesses):
            return (self.chains if self.across else 1), 1
        if self.inner is None or costly:
            return 1, 2 if self.inner is None or len(self.along) > 2 else 4
        held = len(self.along) + sum(self.last in self.varies(each) for each in self.hoisted)
        held *= max(self.arrays[access.array].dtype.itemsize for access in accesses) // 8 + 1
        return next(count for count in (8, 4, 2) if count == 2 or count * held <= self.code.target.registers - 4), 1

    def _columns(self) -> None:
        code, width = self.code, self.nest.sizes[-1]
        count, wide = self._block()
        size, block = wide * self.lanes, count * wide * self.lanes

        def pieces(columns: int) -> list[_Piece]:
            return [_Piece(offset, min(size, columns - offset)) for offset in range(0, columns, size)]

        # Without an inner axis the partial sums along the lanes stay in registers.
        self.totals = [
            [code.variable(x) for x in self._neutral_chains(each)] for each in self.across if self.inner is None
        ]
        whole = width - width % block
        if whole > block:
            self._clear_partials()
            with code.range(0, whole, block) as column:
                self._inner_loop(column, pieces(block), False)
        elif whole:
            self._inner_loop(code.constant(0), pieces(block), True)
        if whole < width:
            self._inner_loop(code.constant(whole), pieces(width - whole), whole == 0)
        for number, statement in enumerate(self.across):
            self._fold(number, statement)

    def _neutral(self, statement: Statement, count: int) -> Val:
        assert statement.reduction is not None
        dtype = self._dtype(statement)
        return self.code.constant(neutral(statement.reduction.kind, dtype), dtype, vectors.lanes_for(count))

    def _neutral_chains(self, statement: Statement) -> list[Val]:
        return [self._neutral(statement, self.lanes)] * self.chains

    def _inner_loop(self, column: Val, pieces: list[_Piece], first: bool) -> None:
        code, self.index[self.last], self.known = self.code, column, {}
        if self.inner is None:
            return self._point(pieces, {}, first)
        for value in self.hoisted:
            for piece in pieces:
                self._vector(value, piece)
        totals = {(s, piece): code.variable(self._neutral(s, piece.size)) for s in self.along for piece in pieces}
        with code.range(0, self.nest.sizes[self.inner]) as self.index[self.inner]:
            self._point(pieces, totals, first)
        for (statement, piece), total in totals.items():
            self._store(total.get(), statement.target, piece)
        return None

    def _point(self, pieces: list[_Piece], totals: dict[tuple[Statement, _Piece], Variable], first: bool) -> None:
        partials = {statement: self._load_partials(n, statement, first) for n, statement in enumerate(self.across)}
        for piece in pieces:
            results: list[tuple[Val, Access]] = []
            for statement in self.nest.statements:
                if statement.reduction is None:
                    result = self._vector(statement.value, piece)
                    self.known[self._key(Load(statement.target), piece)] = result
                    if self.arrays[statement.target.array].home is not Home.REGISTER:
                        results.append((result, statement.target))
                elif statement.reduction.axis == self.last:
                    self._add_to_partials(statement, piece, partials[statement])
                elif total := totals.get((statement, piece)):
                    total.set(self._combined(statement, total.get(), self._terms(statement, piece)))
                else:
                    results.append((self._add_in_memory(statement, piece), statement.target))
            for result, target in results:
                self._store(result, target, piece)
        for number, chains in enumerate(partials.values()):
            self._store_partials(number, chains)

    # Values

    def _key(self, value: Expression, piece: _Piece) -> tuple[Expression, _Piece | None]:
        return value, piece if self.last in self.varies(value) else None

    def _vector(self, value: Expression, piece: _Piece) -> Val:
        result = self._value(value, piece)
        return result if result.lanes else result.splat(vectors.lanes_for(piece.size))

    def _value(self, value: Expression, piece: _Piece) -> Val:
        """A scalar, if it is the same in all lanes."""
        if (key := self._key(value, piece)) not in self.known:
            self.known[key] = self._computed(value, key[1] or _Piece(0, 1))
        return self.known[key]

    def _computed(self, value: Expression, piece: _Piece) -> Val:
        match value:
            case Load():
                return self._load(value.access, piece)
            case Apply():
                return emit(self.code, value.formula, [self._vector(each, piece) for each in value.operands])[0]
            case Lookup():
                rows = vectors.elements(self._value(value.row, piece))
                spread = [_Piece(piece.offset + lane, 1) for lane in range(len(rows))] if len(rows) > 1 else [piece]
                return vectors.joined([self._load(value.access, *each) for each in zip(spread, rows, strict=True)])
            case Check():
                return vectors.joined(
                    [self._checked(value, i) for i in vectors.elements(self._value(value.index, piece))]
                )
            case Zero():
                return self.code.constant(0, value.dtype)
            case Position():
                return self.frame.position
            case Length():
                return self.frame.runs[value.run][1]

    def _checked(self, check: Check, index: Val) -> Val:
        valid = (index >= 0) & (index < check.bound)
        with self.code.when(~valid):
            self.code.store(self.code.constant(1), self.frame.call.buffer(check.report), 0)
            self.code.store(index, self.frame.call.buffer(check.report), 1)
        return valid.choose(index, 0)

    # Memory

    def _element(self, access: Access, offset: int) -> Val:
        moves = (self.index[axis] * stride for axis, stride in enumerate(access.strides) if stride)
        return sum(moves, self.code.constant(offset * access.strides[-1]))

    def _load(self, access: Access, piece: _Piece, row: Val | None = None) -> Val:
        address, index = self.frame.address(access, row), self._element(access, piece.offset)
        self._prefetch_columns(access, piece)
        return vectors.load(self.code, address, index, self.arrays[access.array].dtype, piece.size, access.strides[-1])

    def _store(self, value: Val, access: Access, piece: _Piece) -> None:
        vectors.store(
            self.code, value, self.frame.address(access), self._element(access, piece.offset), access.strides[-1]
        )
        self._prefetch_columns(access, piece)

    def _next_row(self, access: Access) -> Val | None:
        """Hardware cannot follow a stream for each buffer, sequence and tile."""
        array = self.arrays[access.array]
        if array.home is not Home.STEP or array.run is not None:
            return None
        return self.frame.address(access) + self.frame.direction * row_bytes(array)

    def _prefetch_columns(self, access: Access, piece: _Piece) -> None:
        if self.inner is None and access.strides[-1] == 1 and (address := self._next_row(access)):
            size = self.arrays[access.array].dtype.itemsize
            for offset in range(0, piece.size * size, 64):
                self.code.prefetch(address, self._element(access, piece.offset) * size + offset)

    def _prefetch_rows(self) -> None:
        for access in dict.fromkeys(reads(self.nest) + writes(self.nest)):
            last = sum((size - 1) * stride for size, stride in zip(self.nest.sizes, access.strides, strict=True))
            span = (last + 1) * self.arrays[access.array].dtype.itemsize
            if span <= _NEAR_ROW and (address := self._next_row(access)):
                for offset in range(0, span, 64):
                    self.code.prefetch(address, offset)

    # Reductions

    def _terms(self, statement: Statement, piece: _Piece) -> list[Val]:
        """One vector, or the two factors of a dot product."""
        assert statement.reduction is not None
        parts = operands(statement.value) if statement.reduction.dot else (statement.value,)
        return [self._vector(each, piece) for each in parts]

    def _combined(self, statement: Statement, total: Val, terms: list[Val]) -> Val:
        assert statement.reduction is not None
        if len(terms) == 2:
            return self.code.fma(terms[0], terms[1], total)
        return emit(self.code, COMBINE[statement.reduction.kind], [total, *terms])[0]

    def _add_in_memory(self, statement: Statement, piece: _Piece) -> Val:
        assert statement.reduction is not None
        kind, axis, _ = statement.reduction
        starting = (self.frame.position if axis == RUN else self.index[axis]).equals(0)
        old, terms = self._load(statement.target, piece), self._terms(statement, piece)
        if kind in ("first", "last"):
            return terms[0] if kind == "last" else starting.choose(terms[0], old)
        return self._combined(statement, starting.choose(self._neutral(statement, piece.size), old), terms)

    def _add_to_partials(self, statement: Statement, piece: _Piece, chains: list[Val]) -> None:
        """Vector i of the last axis goes to chain `i % chains`, however the axis is cut into blocks."""
        assert statement.reduction is not None
        terms, filler = self._terms(statement, piece), neutral(statement.reduction.kind, self._dtype(statement))
        for first in range(0, piece.size, self.lanes):
            chain = (piece.offset + first) // self.lanes % self.chains
            parts = [vectors.part(term, first, self.lanes, filler) for term in terms]
            chains[chain] = self._combined(statement, chains[chain], parts)

    def _partials(self, number: int, row: Val) -> Val:
        """Rows are as close as they can be, within the room that the layout gives."""
        assert self.inner is not None
        pitch = self.chains * self.lanes * self._dtype(self.across[number]).itemsize
        return self.frame.partials + number * self.nest.sizes[self.inner] * PARTIAL_BYTES + row * pitch

    def _stored_partials(self, number: int, row: Val) -> list[Val]:
        address, dtype = self._partials(number, row), self._dtype(self.across[number])
        return [self.code.load(address, chain * self.lanes, dtype, Lanes(self.lanes)) for chain in range(self.chains)]

    def _load_partials(self, number: int, statement: Statement, first: bool) -> list[Val]:
        if self.inner is None:
            return [total.get() for total in self.totals[number]]
        return self._neutral_chains(statement) if first else self._stored_partials(number, self.index[self.inner])

    def _clear_partials(self) -> None:
        if self.inner is not None and self.across:
            with self.code.range(0, self.nest.sizes[self.inner]) as self.index[self.inner]:
                for number, statement in enumerate(self.across):
                    self._store_partials(number, self._neutral_chains(statement))

    def _store_partials(self, number: int, chains: list[Val]) -> None:
        for chain, value in enumerate(chains):
            if self.inner is None:
                self.totals[number][chain].set(value)
            else:
                self.code.store(value, self._partials(number, self.index[self.inner]), chain * self.lanes)

    def _fold(self, number: int, statement: Statement) -> None:
        code, inner, target = self.code, self.inner, statement.target

        def combine(a: Val, b: Val) -> Val:
            return self._combined(statement, a, [b])

        def rows(first: Val, count: int) -> None:
            assert inner is not None
            self.index[inner] = first
            sums = [functools.reduce(combine, self._stored_partials(number, first + row)) for row in range(count)]
            result = vectors.folded(sums + sums[:1] * (self.lanes - count), combine)
            result = vectors.joined(vectors.elements(result)[:count]) if count < self.lanes else result
            vectors.store(code, result, self.frame.address(target), self._element(target, 0), target.strides[inner])

        if inner is None:
            total = functools.reduce(combine, [total.get() for total in self.totals[number]])
            return self._store(total.fold(combine), target, _Piece(0, 1))
        rest = self.nest.sizes[inner] % self.lanes
        with code.range(0, whole := self.nest.sizes[inner] - rest, self.lanes) as first:
            rows(first, self.lanes)
        if rest:
            rows(code.constant(whole), rest)
        return None
