"""Ops that work element by element. Each is a formula and its gradients, as functions of `(dy, y, *operands)`."""

from collections.abc import Callable
from typing import Any

from seqkit_kernels import formula as f

from .._core.arguments import number, one_of
from .._core.tensor import LoDTensor
from .._primitives import dense, random
from .._primitives.dense import Map, as_tensor


def _softplus(x: f.Expr) -> f.Expr:
    small = f.exp(-abs(x))
    rounded = (1 + small) - 1  # log(1 + small) is corrected for what that sum lost
    return f.maximum(x, 0) + f.select(f.equal(rounded, 0), small, f.log(1 + small) * (small / rounded))


def _if_larger(a: f.Expr, b: f.Expr, dy: f.Expr) -> f.Expr:
    return f.select(a > b, dy, f.select(f.equal(a, b), dy * 0.5, 0))


subtract = Map("subtract", lambda a, b: a - b, lambda dy, y, a, b: dy, lambda dy, y, a, b: -dy)
divide = Map("divide", lambda a, b: a / b, lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -dy * y / b)
remainder = Map("remainder", lambda a, b: a % b, lambda dy, y, a, b: dy, lambda dy, y, a, b: -dy * (a // b))
negative = Map("negative", lambda x: -x, lambda dy, y, x: -dy)
square = Map("square", lambda x: x * x, lambda dy, y, x: dy * (x + x))
power = Map(
    "power",
    lambda a, b: a**b,
    lambda dy, y, a, b: f.select(f.equal(b, 0), 0, dy * b * a ** (b - 1)),
    lambda dy, y, a, b: f.select(f.equal(a, 0), 0, dy * y * f.log(a)),
)
_sigmoid = Map("sigmoid", lambda x: f.sigmoid(x), lambda dy, y, x: dy * (y * (1 - y)))
_tanh = Map("tanh", lambda x: f.tanh(x), lambda dy, y, x: dy * (1 - y * y))
_relu = Map("relu", lambda x: f.maximum(x, 0), lambda dy, y, x: f.select(y <= 0, 0, dy))
leaky = Map(
    "leaky_relu",
    lambda x, slope: f.select(x > 0, x, x * slope),
    lambda dy, y, x, slope: f.select(x > 0, dy, dy * slope),
    lambda dy, y, x, slope: f.select(x > 0, 0, dy * x),
)
_exp = Map("exp", lambda x: f.exp(x), lambda dy, y, x: dy * y)
_log = Map("log", lambda x: f.log(x), lambda dy, y, x: dy / x)
_sqrt = Map("sqrt", lambda x: f.sqrt(x), lambda dy, y, x: dy / (y + y))
_abs = Map("abs", lambda x: abs(x), lambda dy, y, x: f.select(x < 0, -dy, f.select(f.equal(x, 0), 0, dy)))
_soft = Map("softplus", _softplus, lambda dy, y, x: dy * f.sigmoid(x))
_maximum = Map(
    "maximum",
    lambda a, b: f.maximum(a, b),
    lambda dy, y, a, b: _if_larger(a, b, dy),
    lambda dy, y, a, b: _if_larger(b, a, dy),
)
_minimum = Map(
    "minimum",
    lambda a, b: f.minimum(a, b),
    lambda dy, y, a, b: _if_larger(b, a, dy),
    lambda dy, y, a, b: _if_larger(a, b, dy),
)
_at_least = Map(
    "clip",
    lambda x, low: f.maximum(x, low),
    lambda dy, y, x, low: f.select(x < low, 0, dy),
    lambda dy, y, x, low: f.select(x < low, dy, 0),
)
_at_most = Map(
    "clip",
    lambda x, high: f.minimum(x, high),
    lambda dy, y, x, high: f.select(x > high, 0, dy),
    lambda dy, y, x, high: f.select(x > high, dy, 0),
)
_where = Map(
    "where",
    lambda c, a, b: f.select(c, a, b),
    None,
    lambda dy, y, c, a, b: f.select(c, dy, 0),
    lambda dy, y, c, a, b: f.select(c, 0, dy),
)


def sigmoid(x: LoDTensor) -> LoDTensor:
    """`1 / (1 + exp(-x))`, with the shape and LoD of `x`."""
    return _sigmoid(x)


def tanh(x: LoDTensor) -> LoDTensor:
    """The hyperbolic tangent, with the shape and LoD of `x`."""
    return _tanh(x)


def relu(x: LoDTensor) -> LoDTensor:
    """`max(x, 0)`, with the shape and LoD of `x`. The gradient at 0 is 0."""
    return _relu(x)


def exp(x: LoDTensor) -> LoDTensor:
    """`e ** x`, with the shape and LoD of `x`."""
    return _exp(x)


def log(x: LoDTensor) -> LoDTensor:
    """The natural logarithm, with the shape and LoD of `x`."""
    return _log(x)


def sqrt(x: LoDTensor) -> LoDTensor:
    """The square root, with the shape and LoD of `x`."""
    return _sqrt(x)


def absolute(x: LoDTensor) -> LoDTensor:
    """The absolute value, with the shape and LoD of `x`. The gradient at 0 is 0."""
    return _abs(x)


def softplus(x: LoDTensor) -> LoDTensor:
    """`log(1 + exp(x))` without overflow, with the shape and LoD of `x`."""
    return _soft(x)


def maximum(a: Any, b: Any) -> LoDTensor:
    """The larger of two tensors or numbers, in their broadcast shape; equals share the gradient."""
    return _maximum(a, b)


def minimum(a: Any, b: Any) -> LoDTensor:
    """The smaller of two tensors or numbers, in their broadcast shape; equals share the gradient."""
    return _minimum(a, b)


def clip(x: LoDTensor, min: Any = None, max: Any = None) -> LoDTensor:
    """`x` limited to `[min, max]`. Each bound is a number, a tensor or None. At a bound, `x` has the gradient."""
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"clip: the lower bound {min} is above the upper bound {max}.")
    x = as_tensor("clip", x) if min is None else _at_least(x, min)
    return x if max is None else _at_most(x, max)


def where(condition: LoDTensor, a: Any, b: Any) -> LoDTensor:
    """`a` where the boolean `condition` holds and `b` elsewhere, in their broadcast shape. Either may be a number."""
    condition = as_tensor("where", condition, (a, b))
    if condition.dtype != f.BOOL:
        raise TypeError(f"where: the condition must be boolean, such as `x > 0`, not {condition.dtype}.")
    return _where(condition, a, b)


def zeros_like(x: LoDTensor) -> LoDTensor:
    """Zeros with the shape, dtype and LoD of `x`."""
    x = as_tensor("zeros_like", x)
    return dense.zeros(x.shape, x)


def bernoulli_like(x: LoDTensor, p: float, *, per_sequence: bool = False) -> LoDTensor:
    """Ones with probability `p`, else zeros, with the shape, dtype and LoD of `x`.

    With `per_sequence`, all rows of an innermost sequence, and all steps of a block, get the same draw.
    """
    x, p = as_tensor("bernoulli_like", x), number("bernoulli_like", "p", p, high=1)
    draws = random.bernoulli(x if x.shape else dense.reshape(x, (1,)), p, per_sequence)
    return dense.astype(dense.reshape(draws, x.shape), x.dtype)


LEAK = 0.01
_ACTIVATIONS: dict[str, Callable[[LoDTensor], LoDTensor]] = {
    "identity": lambda x: x,
    "leaky_relu": lambda x: leaky(x, LEAK),
    "relu": relu,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "tanh": tanh,
}


def checked_activation(who: str, name: str | None) -> str:
    return "identity" if name is None else one_of(who, "an activation", name, _ACTIVATIONS)


def activate(name: str, x: LoDTensor) -> LoDTensor:
    return _ACTIVATIONS[name](x)
