"""A scalar or vector in generated code, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from ...formula import BOOL

I32 = ir.IntType(32)


def llvm_type(dtype: np.dtype, lanes: int | None = None) -> ir.Type:
    if dtype.kind == "f":
        scalar = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        scalar = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def type_suffix(dtype: np.dtype, lanes: int | None) -> str:
    return f"{f'v{lanes}' if lanes else ''}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


def _binary(floating: str, signed: str, unsigned: str = "", swapped: bool = False) -> Callable[[Val, Operand], Val]:
    def operator(self: Val, other: Operand) -> Val:
        name = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)
        operands = (self.ir, self.like(other).ir)
        return self.wrap(getattr(self.builder, name)(*(operands[::-1] if swapped else operands)))

    return operator


def _comparison(symbol: str) -> Callable[[Val, Operand], Val]:
    def operator(self: Val, other: Operand) -> Val:
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return self.wrap(getattr(self.builder, name)(symbol, self.ir, self.like(other).ir), BOOL)

    return operator


class Val:
    """Each operator is one machine operation, so `//` and `%` truncate. Nothing is ever reassociated or
    contracted: an expression rounds alike wherever it is inlined and whichever lane it runs in."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> None:
        self.builder, self.ir, self.dtype = builder, value, dtype
        self.lanes: int | None = value.type.count if isinstance(value.type, ir.VectorType) else None

    @staticmethod
    def constant(builder: ir.IRBuilder, number: float, dtype: np.dtype, lanes: int | None = None) -> Val:
        number = float(dtype.type(number)) if dtype.kind == "f" else int(number)
        return Val(builder, ir.Constant(llvm_type(dtype, lanes), [number] * lanes if lanes else number), dtype)

    def wrap(self, value: ir.Value, dtype: np.dtype | None = None) -> Val:
        return Val(self.builder, value, self.dtype if dtype is None else dtype)

    def like(self, other: Operand) -> Val:
        return other if isinstance(other, Val) else Val.constant(self.builder, other, self.dtype, self.lanes)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _binary("", "sdiv", "udiv"), _binary("frem", "srem", "urem")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Val:
        return self.wrap(self.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ (1 if self.dtype == BOOL else -1)

    def choose(self, if_true: Val, if_false: Operand) -> Val:
        return if_true.wrap(self.builder.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def at_most(self, bound: Operand) -> Val:
        """The smaller of the two; a NaN in `self` stays."""
        return (self > bound).choose(self.like(bound), self)

    def at_least(self, bound: Operand) -> Val:
        return (self < bound).choose(self.like(bound), self)

    def call(self, name: str, *others: Operand) -> Val:
        """An LLVM intrinsic whose operands and result all have this type."""
        name = f"llvm.{name}.{type_suffix(self.dtype, self.lanes)}"
        return self.wrap(intrinsic(self.builder, name, self.ir.type, self.ir, *(self.like(x).ir for x in others)))

    def bits(self, dtype: np.dtype) -> Val:
        return self.wrap(self.builder.bitcast(self.ir, llvm_type(dtype, self.lanes)), dtype)

    def cast(self, dtype: np.dtype) -> Val:
        """The same number as another type. Floats saturate on becoming integers, and NaN becomes 0."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        result, signed, wider = (
            llvm_type(dtype, self.lanes),
            self.dtype.kind == "i",
            dtype.itemsize > self.dtype.itemsize,
        )
        if self.dtype.kind == "f" and dtype.kind != "f":
            suffix = f"{type_suffix(dtype, self.lanes)}.{type_suffix(self.dtype, self.lanes)}"
            name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{suffix}"
            return self.wrap(intrinsic(self.builder, name, result, self.ir), dtype)
        if self.dtype.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if wider or self.dtype == BOOL else "trunc"
        return self.wrap(getattr(self.builder, name)(self.ir, result), dtype)

    def splat(self, lanes: int | None) -> Val:
        if lanes is None:
            return self
        vector = self.builder.insert_element(ir.Constant(llvm_type(self.dtype, lanes), None), self.ir, I32(0))
        return self.wrap(vector).shuffle([0] * lanes)

    def portion(self, index: Val, parts: Val) -> tuple[Val, Val]:
        """The start and stop of part `index`, when this many things are cut into nearly equal parts."""
        return self * index // parts, self * (index + 1) // parts

    def shuffle(self, lanes: list[int]) -> Val:
        return self.wrap(self.builder.shuffle_vector(self.ir, self.ir, ir.VectorType(I32, len(lanes))(lanes)))

    def interleave(self, other: Val) -> list[Val]:
        """The lanes of both in turn, as two vectors."""
        count = self.lanes or 1
        order = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
        halves = (ir.VectorType(I32, count)(half) for half in (order[:count], order[count:]))
        return [self.wrap(self.builder.shuffle_vector(self.ir, other.ir, half)) for half in halves]

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """All lanes combined into a scalar, by a fixed tree."""
        value = self
        while value.lanes and (half := value.lanes // 2):
            value = combine(value.shuffle(list(range(half))), value.shuffle(list(range(half, 2 * half))))
        return value.wrap(self.builder.extract_element(value.ir, I32(0))) if value.lanes else value


def transposed(rows: list[Val]) -> list[Val]:
    """The columns of a square, in log2(n) rounds of interleaving."""
    for _ in range(len(rows).bit_length() - 1):
        rows = [half for a, b in zip(rows, rows[len(rows) // 2 :], strict=False) for half in a.interleave(b)]
    return rows


Operand = Val | float
