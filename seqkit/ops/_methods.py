"""Attach to LoDTensor its operators and the methods that are ops, which the core cannot import."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from seqkit_kernels import formula as f

from .._core import host
from .._core.mode import FLOAT32, mode
from .._core.op import apply
from .._core.tensor import LoDTensor
from .._primitives import dense
from .._primitives.dense import Map
from . import _pointwise as pointwise
from ._indexing import getitem
from ._matmul import matmul

_Binary = Callable[[Any, Any], LoDTensor]
_OPERANDS = (LoDTensor, int, float, np.ndarray, np.generic, list, tuple)


def _power(base: Any, exponent: Any) -> LoDTensor:
    return pointwise.square(base) if type(exponent) is int and exponent == 2 else pointwise.power(base, exponent)


def _without_gradient(name: str, function: Callable[[Any, Any], Any]) -> _Binary:
    return Map(name, lambda a, b: function(a, b))


def _method(function: _Binary, swapped: bool) -> _Binary:
    def method(self: LoDTensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if swapped else function(self, other)

    return method


def astype(self: LoDTensor, dtype: Any) -> LoDTensor:
    """This tensor in another dtype. Gradients flow between float32 and float64."""
    dtype = host.as_dtype(dtype)
    return dense.astype(self, mode.float if dtype == FLOAT32 else dtype)


def detach(self: LoDTensor) -> LoDTensor:
    """The same values, cut off from the tape."""
    return apply(dense.Detach(), self)


_ARITHMETIC: dict[str, _Binary] = {
    "add": dense.add,
    "sub": pointwise.subtract,
    "mul": dense.multiply,
    "truediv": pointwise.divide,
    "mod": pointwise.remainder,
    "pow": _power,
    "matmul": matmul,
    **{
        n: _without_gradient(n, getattr(operator, f"__{n}__"))
        for n in ("floordiv", "and", "or", "xor", "lshift", "rshift")
    },
}
_COMPARISONS: dict[str, _Binary] = {
    "eq": dense.equal,
    "ne": _without_gradient("not_equal", f.not_equal),
    **{name: _without_gradient(name, getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
}
_invert = Map("invert", lambda x: ~x)
_METHODS: dict[str, Callable[..., LoDTensor]] = {
    **{f"__{name}__": _method(function, False) for name, function in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _method(function, True) for name, function in _ARITHMETIC.items()},
    "__neg__": lambda self: pointwise.negative(self),
    "__pos__": lambda self: self,
    "__invert__": lambda self: _invert(self),
    "__abs__": pointwise.absolute,
    "__getitem__": getitem,
    "astype": astype,
    "detach": detach,
}
for _name, _function in _METHODS.items():
    setattr(LoDTensor, _name, _function)
