"""The CUDA C of one nest:

    for each of the thread's points:                    see `Spread`
        for each position in the run, if it is pooled:
            for each index of the serial axes:
                for each chunk of the last axis:        if reductions run along it
                    every statement

A reduction along the innermost of these loops is kept in a register; one along another loop, in its target.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...formula import INT64, Formula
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
    Position,
    Statement,
    Zero,
    reads,
    writes,
)
from ..formulas import emit
from ..source import C_TYPES, WARP
from .addresses import Addresses
from .layout import Layout
from .spread import Spread, by_slabs, parts, rounded

_MOST_TOGETHER = 16  # results that cross the lanes together, for about one shuffle each


class Moment(NamedTuple):
    """Which of a block's tasks take part, and at which step."""

    step: str
    seats: str
    condition: str | None


NOW = Moment("step", "team.running_seats()", "at.running")
OUTSIDE_STEPS = Moment("0", "team.seats()", None)


class _Value(NamedTuple):
    text: str
    dtype: np.dtype


def _when(conditions: Sequence[str | None], body: list[str]) -> list[str]:
    joined = " && ".join(filter(None, conditions))
    return [f"if ({joined}) {{" if joined else "{", *body, "}"]


def each_column(layout: Layout, width: int, body: list[str]) -> list[str]:
    """`body` for this block's columns of the running sequences."""
    own = layout.local(width)
    return [
        f"for (int element = thread(); element < {NOW.seats} * {own}; element += THREADS) {{",
        f"const Place at = team.seated(element / {own}, step);",
        f"const int local = element % {own}, i0 = team.column_of(local);",
        *_when([NOW.condition, "i0 >= 0"], body),
        "}",
    ]


class NestCode:
    """`early` names the loads that have been fetched ahead."""

    def __init__(self, layout: Layout, spread: Spread) -> None:
        self._layout, self._spread, self._at, self._arrays = layout, spread, Addresses(layout), layout.program.arrays
        self._nest, self._sizes = spread.nest, spread.sizes
        touched = reads(self._nest) + writes(self._nest)
        self._held = [access for access in touched if access.array in layout.in_registers]
        self._abreast = layout.abreast if any(each.array in layout.private for each in touched) else layout.threads
        if spread.across:
            self._abreast = rounded(self._abreast, WARP)
        self._ragged = self._nest.run is not None and not spread.pooled
        self._points = layout.local(spread.points)
        if spread.across and not self._ragged:  # so that a warp is never split between tasks
            self._points = rounded(self._points, WARP)
        self.rounds = parts(self._points, self._abreast)
        self._innermost = spread.serial[-1] if spread.serial else RUN if spread.pooled else None
        self._slabs = by_slabs(self._sizes[-1])
        self.early: dict[Access, str] = {}

    def element(self, access: Access) -> str:
        return self._at.element(access, self._spread)

    def over_points(self, body: list[str], moment: Moment, first_only: bool = False, unroll: bool = False) -> list[str]:
        """`body` for each of the thread's points; `round` counts them."""
        spread, points, now = self._spread, self._points, moment.condition
        indices = [
            f"i{axis} = point / {spread.weight(axis)}" + f" % {self._sizes[axis]}" * (axis != spread.parallel[0])
            for axis in spread.parallel
        ] + [f"{'lane' if spread.across else f'i{spread.last}'} = point % {spread.lanes}"]
        owned = "i0 >= 0" if self._layout.period else None
        if owned:
            indices = ["local = point", "i0 = team.column_of(local)"]
        inside = [f"const int {', '.join(indices)};", *_when([owned], body)]
        if self._ragged:
            most = f"rows * {points}"
            most = f"({most} + WARP - 1) / WARP * WARP" if spread.across else most
            rows = [
                f"for (i64 element = thread(), rows = {self._rows()}; element < {most}; element += THREADS) {{",
                f"const i64 position = element / {points};",
                f"const u32 point = element % {points};",
                *inside,
                "}",
            ]
            seat = [f"const Place at = team.seated(seat, {moment.step});", *_when([now], rows)]
            return [f"for (int seat = 0; seat < {moment.seats}; ++seat) {{", *seat, "}"]
        if self._layout.solo:
            rounds = 1 if first_only else self.rounds
            conditions = [
                None if moment is NOW else now,
                f"mine < {self._abreast}" if self._abreast < self._layout.threads else None,
                f"point < {points}" if points % self._abreast else None,
            ]
            # The remainder tells the compiler the range of `thread()`, so that it knows each round's outer indices.
            head = f"for (u32 round = 0, mine = thread() % THREADS; round < {rounds}; ++round) {{"
            place = f"const Place at = team.seated(0, {moment.step});"
            point = f"const u32 point = mine + round * {self._abreast};"
            unrolling = self._unrolling(unroll or bool(self._held), plain=not (spread.reduces or spread.serial))
            return [unrolling, head, place, point, *_when(conditions, inside), "}"]
        more = f"element < {moment.seats} * {points}"
        return [
            f"if (const int element = thread(); {more}) {{"
            if first_only
            else f"for (int element = thread(), round = 0; {more}; element += THREADS, ++round) {{",
            f"const Place at = team.seated(element / {points}, {moment.step});",
            f"const int point = element % {points};",
            *_when([now], inside),
            "}",
        ]

    def body(self) -> list[str]:
        """The work of one point."""
        spread = self._spread
        if not spread.pooled:
            return self._loops(spread.serial)
        each_row = ["for (i64 position = 0; position < rows; ++position) {", *self._loops(spread.serial), "}"]
        in_memory = [each for each in spread.along(RUN) if not self._in_register(each)]
        zeros = self._columns([f"{self.element(each.target)} = 0;" for each in in_memory])
        for axis in spread.serial:
            zeros = [f"for (int i{axis} = 0; i{axis} < {self._sizes[axis]}; ++i{axis}) {{", *zeros, "}"]
        empty = _when(["rows == 0"], zeros) if in_memory else []
        return [f"const i64 rows = {self._rows()};", *empty, *self._with_totals(RUN, each_row)]

    def _rows(self) -> str:
        assert self._nest.run is not None
        return self._at.run(self._nest.run)[1]

    def _unrolling(self, whole: bool, plain: bool = True) -> str:
        """An index into registers must be a constant. Other loops are unrolled only until their loads overlap."""
        return "#pragma unroll" if whole else f"#pragma unroll {(8 if self._layout.solo else 2) if plain else 1}"

    def _type(self, statement: Statement) -> str:
        return C_TYPES[self._arrays[statement.target.array].dtype]

    def _total(self, statement: Statement) -> str:
        return f"total{self._nest.statements.index(statement)}"

    def _in_register(self, statement: Statement) -> bool:
        assert statement.reduction is not None
        return statement.reduction.axis == self._innermost and self._spread.chunks == 1

    def _live(self) -> str | None:
        """For lanes that have no point, and are only there because a shuffle takes a whole warp."""
        if self._ragged:
            return "position < rows" if self._spread.across else None
        return f"point < {self._spread.points}" if self._spread.across and self._spread.points % WARP else None

    def _with_totals(self, axis: int, loop: list[str]) -> list[str]:
        kept = [each for each in self._spread.along(axis) if self._in_register(each)]
        stores = [f"{self.element(each.target)} = {self._total(each)};" for each in kept]
        starts = [f"{self._type(each)} {self._total(each)} = 0;" for each in kept]
        return [*starts, *loop, *(self._columns(stores) if kept else [])]

    def _loops(self, axes: list[int]) -> list[str]:
        if not axes:
            return self._across(None, 1) if self._spread.across else self._statements()
        axis, size = axes[0], self._sizes[axes[0]]
        whole = any(access.strides[axis] for access in self._held)
        if len(axes) > 1 or not self._spread.across:
            head = f"for (int i{axis} = 0; i{axis} < {size}; ++i{axis}) {{"
            return self._with_totals(axis, [self._unrolling(whole, len(axes) == 1), head, *self._loops(axes[1:]), "}"])
        together = math.gcd(size, self._spread.lanes, 1 if self._slabs else _MOST_TOGETHER if self._layout.solo else 2)
        head = f"for (int first = 0; first < {size}; first += {together}) {{"
        return self._with_totals(axis, [self._unrolling(whole, False), head, *self._across(axis, together), "}"])

    def _columns(self, body: list[str], then: Sequence[str] = ()) -> list[str]:
        """`body` for each of a lane's columns, and `then` for every lane."""
        spread, width = self._spread, self._sizes[-1]
        if not spread.across:
            return body
        return [
            self._unrolling(bool(self._held), plain=not spread.serial),
            f"for (int chunk = 0; chunk < {spread.chunks}; ++chunk) {{",
            f"const int i{spread.last} = chunk * {spread.lanes} + lane;",
            *_when([self._live(), f"i{spread.last} < {width}" if width % spread.lanes else None], body),
            *then,
            "}",
        ]

    def _across(self, axis: int | None, together: int) -> list[str]:
        """The results along the last axis for `together` indices of another, from `first` on."""
        lanes, starts, slabs, ends, stores = self._spread.lanes, list[str](), list[str](), list[str](), list[str]()
        declared = []
        for each in self._spread.across:
            assert each.reduction is not None
            total, how = self._total(each), each.reduction.kind.upper()
            neutral = f"neutral<{how}, {self._type(each)}>()"
            declared.append(f"{self._type(each)} {total}s[{together}];")
            starts.append(f"auto {total} = {total}s[k] = {neutral};")
            if self._slabs:
                slabs.append(f"combine_across_lanes<{how}, 1, WARP / 2, 1>(&{total});")
                slabs.append(f"{total}s[k] = combine<{how}>({total}s[k], {total}), {total} = {neutral};")
            else:
                slabs.append(f"{total}s[k] = {total};")
                ends.append(f"combine_across_lanes<{how}, {together}, {lanes // 2}, 1>({total}s);")
            stores.append(f"{self.element(each.target)} = {total}s[0];")
        index = [] if axis is None else [f"const int i{axis} = first + k;"]
        one = [*index, *starts, *self._columns(self._statements(), slabs)]
        landed = [f"const int k = lane / {lanes // together};", *index, *stores]
        rows = ["#pragma unroll", f"for (int k = 0; k < {together}; ++k) {{", *one, "}"]
        return [*declared, *rows, *ends, *_when([self._live(), f"lane % {lanes // together} == 0"], landed)]

    def _statements(self) -> list[str]:
        """Every load comes before the first store."""
        values = _Values(self._layout, self._spread, self.early)
        stores: list[str] = []
        for each in self._nest.statements:
            if each.reduction:
                stores.append(self._reduced(each, values))
                continue
            values.known[each.target] = value = values.of(each.value)
            if self._arrays[each.target.array].home is not Home.REGISTER:
                store = f"{self.element(each.target)} = {value.text};"
                conditions = self._at.in_first_tiles(each.target)
                stores += _when(conditions, [store]) if conditions else [store]
        return values.lines + stores

    def _reduced(self, statement: Statement, values: "_Values") -> str:
        assert statement.reduction is not None
        kind, axis, dot = statement.reduction
        index, across = "position" if axis == RUN else f"i{axis}", axis == self._spread.last
        total = before = self._total(statement)
        if not (across or self._in_register(statement)):
            total = self.element(statement.target)
            before = f"({index} ? {total} : {self._type(statement)}(0))"
        if dot:
            assert isinstance(statement.value, Apply)
            a, b = (values.of(each).text for each in statement.value.operands)
            return f"{total} = fma({a}, {b}, {before});"
        term = values.of(statement.value).text
        combined = f"combine<{kind.upper()}, {self._type(statement)}>({before}, {term})"
        return f"{total} = {combined};" if across or kind == "sum" else f"{total} = {index} ? {combined} : {term};"


class _Values:
    """The expressions of one point, each computed once."""

    def __init__(self, layout: Layout, spread: Spread, early: dict[Access, str]) -> None:
        self._spread, self._at, self._arrays = spread, Addresses(layout), layout.program.arrays
        self.lines: list[str] = []
        self.known = {access: _Value(text, self._arrays[access.array].dtype) for access, text in early.items()}
        self._applied: dict[tuple[Formula, tuple[_Value, ...]], _Value] = {}

    def of(self, value: Expression) -> _Value:
        match value:
            case Load(access):
                if access not in self.known:
                    dtype = self._arrays[access.array].dtype
                    self.known[access] = self._named(self._at.element(access, self._spread), dtype)
                return self.known[access]
            case Lookup(access, row):
                element = self._at.element(access, self._spread, self.of(row).text)
                return self._named(element, self._arrays[access.array].dtype)
            case Apply(formula, operands):
                key = formula, tuple(map(self.of, operands))
                if key not in self._applied:
                    lines, (result,) = emit(formula, key[1], f"v{len(self.lines)}")
                    self.lines += lines
                    types = formula.types(tuple(each.dtype for each in key[1]))
                    self._applied[key] = _Value(result, types[formula.results[0]][1])
                return self._applied[key]
            case Check(index, bound, report):
                return self._named(f"checked_id({self.of(index).text}, {bound}, b{report})", INT64)
            case Zero(dtype):
                return _Value(f"{C_TYPES[dtype]}(0)", dtype)
            case Position():
                return _Value("position", INT64)
            case Length(run):
                return self._named(self._at.run(run)[1], INT64)

    def _named(self, text: str, dtype: np.dtype) -> _Value:
        self.lines.append(f"const {C_TYPES[dtype]} {(name := f'v{len(self.lines)}')} = {text};")
        return _Value(name, dtype)
