"""The CPU's rule for each instruction of a `Formula`, and for reducing a row."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ...formula import BOOL, COMBINE, Formula
from ...instructions import Argument, Call, Cast, Constant, Op
from . import elementary, gaussian, trigonometry
from .code import Code, Lanes
from .values import Val


def _divmod(a: Val, b: Val) -> tuple[Val, Val]:
    """Python's floor division and remainder. Integer division by 0 gives 0 for both, as in NumPy."""
    if a.dtype.kind == "f":
        remainder = a % b
        quotient = b.equals(0).choose(a / b, ((a - remainder) / b).call("rint"))
    else:
        negate = b.equals(-1) & (b < 0)  # dividing the most negative integer by -1 would trap
        divisor = (b.equals(0) | negate).choose(b.like(1), b)
        quotient, remainder = negate.choose(-a, b.differs(0).choose(a // divisor, 0)), a % divisor
    overshot = remainder.differs(0) & ((remainder < 0) ^ (b < 0))
    return overshot.choose(quotient - 1, quotient), overshot.choose(remainder + b, remainder)


def _power(base: Val, exponent: Val) -> Val:
    if base.dtype.kind == "f":
        return base.call("pow", exponent)
    result, square = base.like(1), base
    for bit in range(8 * base.dtype.itemsize):
        result, square = ((exponent >> bit) & 1).equals(1).choose(result * square, result), square * square
    return ((exponent < 0) & _absolute(base).differs(1)).choose(base.like(0), result)


def _absolute(x: Val) -> Val:
    return x.call("fabs") if x.dtype.kind == "f" else (x < 0).choose(-x, x)


def _shift(x: Val, count: Val, left: bool) -> Val:
    """As in NumPy, a count outside the type's width shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    return fits.choose(x << count, 0) if left else fits.choose(x >> count, (x >> last) >> 1)


_RULES: dict[Op, Callable[..., Val]] = {
    **{op: getattr(operator, op.name.lower()) for op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.XOR, Op.LT, Op.LE)},
    Op.DIV: operator.truediv,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.invert,
    Op.EQ: Val.equals,
    Op.NE: Val.differs,
    Op.SELECT: Val.choose,
    Op.ABS: _absolute,
    Op.POW: _power,
    Op.CAST_LIKE: lambda x, model: x,
    Op.SQRT: lambda x: x.call("sqrt"),
    Op.FLOORDIV: lambda a, b: _divmod(a, b)[0],
    Op.MOD: lambda a, b: _divmod(a, b)[1],
    Op.SHL: lambda x, count: _shift(x, count, left=True),
    Op.SHR: lambda x, count: _shift(x, count, left=False),
    Op.MAX: lambda a, b: b.differs(b).choose(b, a.at_least(b)),
    Op.MIN: lambda a, b: b.differs(b).choose(b, a.at_most(b)),
}
_ELEMENTARY: dict[Op, Callable[..., Val]] = {
    Op.FMA: Code.fma,
    **{op: getattr(elementary, op.name.lower()) for op in (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.SIGMOID)},
    Op.SIN: trigonometry.sin,
    Op.COS: trigonometry.cos,
    Op.ERF: gaussian.erf,
    Op.NORMAL_CDF: gaussian.normal_cdf,
}


def emit(code: Code, formula: Formula, args: Sequence[Val]) -> list[Val]:
    """The results of `formula` for `args`, which are all scalars or all vectors of one length."""
    values: dict[int, Val] = {}

    def operand(index: int, dtype: np.dtype) -> Val:
        if isinstance(known := formula.instructions[index], Constant):
            return code.constant(known.number, dtype, args[0].lanes)
        return values[index].cast(dtype)

    types = formula.types(tuple(arg.dtype for arg in args))
    for index, (instruction, (common, _)) in enumerate(zip(formula.instructions, types, strict=True)):
        match instruction:
            case Argument(position):
                values[index] = args[position]
            case Cast(source, dtype):
                values[index] = operand(source, dtype)
            case Call(op, operands):
                inputs = [operand(i, BOOL if (op, at) == (Op.SELECT, 0) else common) for at, i in enumerate(operands)]
                values[index] = _ELEMENTARY[op](code, *inputs) if op in _ELEMENTARY else _RULES[op](*inputs)
    return [values[index] for index in formula.results]


def neutral(kind: str, dtype: np.dtype) -> float:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"max": low, "min": high}.get(kind, 0)


class RowReduction:
    """One running total per lane, then a fixed tree: an order that depends on the row's width alone."""

    def __init__(self, code: Code, kind: str, dtype: np.dtype, lanes: int | None) -> None:
        self._code, self._formula = code, COMBINE[kind]
        self._neutral = neutral(kind, dtype)
        self._totals = code.variable(code.constant(self._neutral, dtype, lanes))

    def _combine(self, a: Val, b: Val) -> Val:
        return emit(self._code, self._formula, [a, b])[0]

    def include(self, x: Val, lanes: Lanes) -> None:
        x = x if lanes.mask is None else lanes.mask.choose(x, self._neutral)
        self._totals.set(self._combine(self._totals.get(), x))

    def result(self) -> Val:
        return self._totals.get().fold(self._combine)
