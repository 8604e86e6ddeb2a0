"""The `Lowering` that ops write their statements with."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seqkit_kernels import formula as f
from seqkit_kernels.backend import Shape
from seqkit_kernels.formula import INT64, Formula, conversion, total_dtype
from seqkit_kernels.program import RUN, Apply, Array, Expression, Home, Kind, Product, Reduction, Statement, Traits

from .._core.lowering import Row, View, row_major
from .nests.draft import Draft, squeezed

_LONGEST_PLAIN_SUM = 1024  # terms; a longer sum is taken in float64
_LEAST_STACKED = 256  # weights in a matrix, below which a nest multiplies a stack of rows faster than a product does

_ADD, _SUBTRACT, _MULTIPLY = Formula(lambda a, b: a + b), Formula(lambda a, b: a - b), Formula(lambda a, b: a * b)
_PLUS_PRODUCT = Formula(lambda a, b, c: f.fma(a, b, c))
_MINUS_PRODUCT = Formula(lambda a, b, c: f.fma(-a, b, c))


class Weight(NamedTuple):
    """A shared input, packed for products."""

    position: int
    transposed: bool


class Table(NamedTuple):
    """A shared input, whose rows are looked up."""

    position: int


class Report(NamedTuple):
    """Two int64 zeros, for a `Check`."""

    who: str
    bound: int


Extra = Weight | Table | Report


def _is(formula: Formula, known: Formula) -> bool:
    return formula.instructions == known.instructions


class Emitter:
    """Appends to one phase of a draft at a time. `extras` are the buffers that ops asked for, in order."""

    def __init__(self, draft: Draft, traits: Traits) -> None:
        self.draft, self.phase, self._traits = draft, "step", traits
        self.extras: dict[Extra, int] = {}
        self._factors: dict[int, tuple[View, View]] = {}  # of each array that is a product of two floats

    def array(self, home: Home, row: Row) -> View:
        """A ragged buffer has rows of its own, as many as those of `row.run`."""
        run = len(self.draft.arrays) if home.is_buffer and row.run is not None else row.run
        number = self.draft.add(Array(home, tuple(size for size in row.shape if size > 1), row.dtype, run))
        return View(*row, number, 0, row_major(row.shape))

    def append(self, statement: Statement) -> None:
        self.draft.phases[self.phase].append(squeezed(statement))

    def allocate(self, row: Row) -> View:
        return self.array(Home.SCRATCH, row)

    def assign(self, target: View, value: Expression) -> None:
        self.append(Statement(target.shape, target.run, target.access, value))

    def compute(self, row: Row, value: Expression) -> View:
        self.assign(y := self.allocate(row), value)
        return y

    def copy(self, x: View) -> View:
        return self.compute(x.row, x.load())

    def reshape(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or self.reshape(self.copy(x), shape)

    def map(self, out: Row, formula: Formula, operands: Sequence[View]) -> View:
        """An outer product is added with one rounding, as a matrix product's terms are. Other products are not, since
        `a * a - b * b` would then be below zero for equal a and b."""
        floats = out.dtype.kind == "f" and all(x.dtype == out.dtype for x in operands)
        if floats and (_is(formula, _ADD) or _is(formula, _SUBTRACT)):
            a, b = operands
            adding = _is(formula, _ADD)
            for product, other in ((b, a), (a, b))[: 1 + adding]:
                if (factors := self._outer_factors(product, out.shape)) and not self._outer_factors(other, out.shape):
                    formula, operands = _PLUS_PRODUCT if adding else _MINUS_PRODUCT, [*factors, other]
                    break
        y = self.compute(out, Apply(formula, tuple(x.load(out.shape) for x in operands)))
        if floats and _is(formula, _MULTIPLY):
            self._factors[y.array] = operands[0].broadcast(out.shape), operands[1].broadcast(out.shape)
        return y

    def _factors_of(self, x: View) -> list[View]:
        """Two views whose product is `x`, if it is the whole of a product with no axes merged; else none. Whether
        factors can merge theirs depends on how they lie, which a replay need not share with its forward loop."""
        if x.array not in self._factors or not x.is_contiguous or math.prod(x.shape) != self.draft.arrays[x.array].size:
            return []
        if not set(row_major(self._factors[x.array][0].shape)) <= {0, *x.strides}:
            return []
        a, b = (factor.reshaped(x.shape) for factor in self._factors[x.array])
        return [a, b] if a and b else []

    def _outer_factors(self, x: View, shape: Shape) -> list[View]:
        factors = self._factors_of(x) if x.shape == shape else []
        moving = [{axis for axis, stride in enumerate(factor.strides) if stride} for factor in factors]
        return factors if factors and moving[0] - moving[1] and moving[1] - moving[0] else []

    def reduce(self, kind: Kind, x: View, axis: int, in_order: bool = False) -> View:
        if x.shape[axis] == 1:
            return x
        if x.shape[axis] > _LONGEST_PLAIN_SUM or kind != "sum" or not (factors := self._factors_of(x)):
            return self._combined(kind, x, axis, x.shape[axis] > _LONGEST_PLAIN_SUM, in_order)
        for scaled, other in [] if in_order or sum(size > 1 for size in x.shape) < 2 else (factors, factors[::-1]):
            # A factor that all terms share, such as a state's decay, multiplies their sum instead.
            parts = sorted(self._factors_of(scaled), key=lambda part: part.strides[axis] != 0)
            if parts and parts[0].strides[axis] == 0 and parts[1].is_contiguous:
                total = self._dot(x.row, parts[1], other, axis, in_order)
                return self.map(total.row, _MULTIPLY, [parts[0].sliced(axis, range(1)), total])
        return self._dot(x.row, factors[0], factors[1], axis, in_order)

    def pool(self, kind: Kind, x: View) -> View:
        return self._combined(kind, x, RUN, True, False)

    def _reduction(self, terms: Row, value: Expression, reduction: Reduction, in_order: bool) -> View:
        shape = tuple(1 if axis == reduction.axis else size for axis, size in enumerate(terms.shape))
        y = self.allocate(Row(shape, terms.dtype, None if reduction.axis == RUN else terms.run))
        self.append(Statement(terms.shape, terms.run, y.access, value, reduction))
        if in_order:
            self.draft.in_order.add(y.array)
        return y

    def _combined(self, kind: Kind, x: View, axis: int, long: bool, in_order: bool) -> View:
        dtype = total_dtype(kind, x.dtype) if long else x.dtype
        if dtype == x.dtype:
            return self._reduction(x.row, x.load(), Reduction(kind, axis), in_order)
        terms = Apply(conversion(dtype), (x.load(),))
        total = self._reduction(x.row._replace(dtype=dtype), terms, Reduction(kind, axis), in_order)
        return self.compute(total.row._replace(dtype=x.dtype), Apply(conversion(x.dtype), (total.load(),)))

    def _dot(self, terms: Row, a: View, b: View, axis: int, in_order: bool) -> View:
        return self._reduction(terms, Apply(_MULTIPLY, (a.load(), b.load())), Reduction("sum", axis, True), in_order)

    def product(self, out: Row, x: View, weight: View, transposed: bool, addend: View | None) -> View:
        heads, depth, width = math.prod(weight.shape[:-2]), x.shape[-1], out.shape[-1]
        rows = math.prod(x.shape[:-1]) // heads
        worthwhile = rows * heads == 1 or (self._traits.stacked_products and depth * width >= _LEAST_STACKED)
        if not (worthwhile and self._is_whole(weight, Home.SHARED)):
            return self._product_as_nest(out, x, weight, transposed, addend)
        left = x if x.is_contiguous else self.copy(x)
        start = addend and addend.broadcast(out.shape)
        start = self.copy(start._replace(run=out.run)) if start and not start.is_contiguous else start
        stepping = Home.STEP, Home.PROJECTION
        ahead = out.run is None and rows * heads == 1 and self._is_whole(left, *stepping)
        ahead = ahead and (start is None or self._is_whole(start, Home.SHARED, *stepping))
        y = self.array(Home.PROJECTION if ahead else Home.SCRATCH, out)
        packed = self._extra(Weight(weight.array, transposed), Row((), out.dtype, None)).array
        product = Product(out.run, y.access, left.access, start and start.access, packed, depth, width, rows, heads)
        if ahead:
            self.draft.projections.append(product)
        else:
            self.draft.phases[self.phase].append(product)
        return y

    def _product_as_nest(self, out: Row, x: View, weight: View, transposed: bool, addend: View | None) -> View:
        *heads, first, second = range(len(weight.shape))
        matrix = weight.transposed((*heads, second, first)) if transposed else weight
        terms = Row((*x.shape, out.shape[-1]), out.dtype, out.run)
        products = self.map(terms, _MULTIPLY, [self.reshape(x, (*x.shape, 1)), matrix])
        y = self.reshape(self.reduce("sum", products, len(x.shape) - 1), out.shape)
        return y if addend is None else self.compute(out, Apply(_ADD, (addend.load(out.shape), y.load())))

    def _is_whole(self, x: View, *homes: Home) -> bool:
        array = self.draft.arrays[x.array]
        return array.home in homes and x.is_contiguous and math.prod(x.shape) == array.size

    def _extra(self, purpose: Extra, row: Row) -> View:
        if purpose not in self.extras:
            self.extras[purpose] = self.array(Home.SHARED, row).array
        return View(*row, self.extras[purpose], 0, row_major(row.shape))

    def table(self, x: View) -> View:
        assert self._is_whole(x, Home.SHARED)
        return self._extra(Table(x.array), Row(x.shape[1:], x.dtype, None))

    def stored_run(self, x: View) -> View:
        return self.copy(x) if self.draft.arrays[x.array].run is None else x

    def report(self, who: str, bound: int) -> int:
        return self._extra(Report(who, bound), Row((2,), INT64, None)).array
