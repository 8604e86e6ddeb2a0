"""Scalar formulas: the device-neutral description of a pointwise kernel.

A formula is an ordinary function of `Expr`s, such as `lambda dy, y: dy * (1 - y * y)`. It is flattened
once into instructions, and each back end has a rule for each instruction's name.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int64, np.float32, np.float64))

_FLOATING = {"div", "exp", "log", "sqrt", "tanh", "sigmoid", "expm1", "log1p", "sin", "cos", "erf", "normal_cdf"}
_COMPARISONS = {"lt", "le", "eq", "ne"}
_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "floordiv", "mod", "pow", "shl", "shr"}
_BITWISE = {"and", "or", "xor", "not", "shl", "shr"}


def _operator(name: str, swapped: bool = False) -> Callable[..., Expr]:
    return lambda *operands: call(name, *(operands[::-1] if swapped else operands))


class Expr:
    """A scalar in a formula. Python numbers mix in and take the type of what they meet."""

    def __init__(self, name: str, operands: tuple[Expr, ...] = (), detail: Any = None) -> None:
        self.name, self.operands, self.detail = name, operands, detail

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __mod__, __pow__ = _operator("floordiv"), _operator("mod"), _operator("pow")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)


def call(name: str, *operands: Expr | float) -> Expr:
    return Expr(name, tuple(x if isinstance(x, Expr) else Expr("const", detail=x) for x in operands))


def cast(x: Expr, dtype: np.dtype) -> Expr:
    return Expr("cast", (x,), dtype)


absolute, exp, log, sqrt, tanh, sigmoid = map(_operator, ("abs", "exp", "log", "sqrt", "tanh", "sigmoid"))
expm1, log1p, sin, cos, erf = map(_operator, ("expm1", "log1p", "sin", "cos", "erf"))
normal_cdf = _operator("normal_cdf")  # (1 + erf(x / sqrt(2))) / 2, with a small relative error in the lower tail too
cast_like = _operator("cast_like")  # cast_like(x, model) is x in the type of `model`
equal, not_equal = _operator("eq"), _operator("ne")
maximum, minimum = _operator("max"), _operator("min")  # NaN if either operand is
fma = _operator("fma")  # a * b + c, for floats; rounded once where the processor can
select = _operator("select")  # select(condition, if_true, if_false)


class Instruction(NamedTuple):
    name: str
    operands: tuple[int, ...]  # earlier instructions
    detail: Any  # the position of an "arg", the number in a "const", the dtype of a "cast"


class Formula:
    """A function of scalars with one result or a tuple of them.

    Parameters that the function ignores are dropped: a kernel takes only those listed in `uses`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        results = function(*(Expr("arg", detail=i) for i in range(len(inspect.signature(function).parameters))))
        numbered: dict[Expr, int] = {}

        def number(expr: Expr) -> int:
            if expr not in numbered:
                for operand in expr.operands:
                    number(operand)
                numbered[expr] = len(numbered)
            return numbered[expr]

        self.results = [number(expr) for expr in (results if isinstance(results, tuple) else (results,))]
        self.uses = sorted(expr.detail for expr in numbered if expr.name == "arg")
        self.instructions = [
            Instruction(
                e.name, tuple(map(number, e.operands)), self.uses.index(e.detail) if e.name == "arg" else e.detail
            )
            for e in numbered
        ]

    def __repr__(self) -> str:
        """Complete, because compiled kernels are cached under it."""
        return f"Formula({[tuple(instruction) for instruction in self.instructions]}, {self.results})"

    def types(self, dtypes: tuple[np.dtype, ...]) -> list[tuple[np.dtype, np.dtype]]:
        """For each instruction, the type that its operands are converted to and the type of its result."""
        types: list[tuple[np.dtype, np.dtype]] = []
        for name, operands, detail in self.instructions:
            if name == "arg":
                common = dtypes[detail]
            elif name == "const":
                common = FLOAT32 if isinstance(detail, float) else INT64
            elif name == "cast":
                common = detail
            else:
                operands = operands[1:] if name in ("select", "cast_like") else operands
                strong = [types[i][1] for i in operands if self.instructions[i].name != "const"]
                weak = [types[i][1] for i in operands if self.instructions[i].name == "const"]
                common = _common_type(name, strong or weak, fractional=FLOAT32 in weak)
            types.append((common, BOOL if name in _COMPARISONS else common))
        return types

    def result_dtypes(self, dtypes: tuple[np.dtype, ...]) -> list[np.dtype]:
        types = self.types(dtypes)
        return [types[i][1] for i in self.results]


def _common_type(name: str, dtypes: list[np.dtype], fractional: bool) -> np.dtype:
    """Unlike in NumPy, an integer never widens a float."""
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    if floats or fractional or name in _FLOATING:
        if name in _BITWISE:
            raise TypeError("bitwise operators take integers or booleans, not floats")
        return np.result_type(FLOAT32, *floats)
    common = np.result_type(*dtypes)
    return INT64 if common.kind == "f" or (common == BOOL and name in _ARITHMETIC) else common


IDENTITY = Formula(lambda x: x)
COMBINE = {
    "sum": Formula(lambda a, b: a + b),
    "max": Formula(lambda a, b: maximum(a, b)),
    "min": Formula(lambda a, b: minimum(a, b)),
}
"""How each kind of reduction joins two values."""


@cache
def conversion(dtype: np.dtype) -> Formula:
    return Formula(lambda x: cast(x, dtype))


def total_dtype(kind: str, dtype: np.dtype) -> np.dtype:
    """A loss or a bias gradient adds millions of terms, which a float32 total would start to drop."""
    return FLOAT64 if kind in ("sum", "norm") and dtype.kind == "f" else dtype
