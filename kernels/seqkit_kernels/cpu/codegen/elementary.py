"""exp, log, tanh and sigmoid as branch-free vector code, for float32 and float64.

Each is good to a few units in the last place, passes NaN on and saturates for huge arguments.
"""

import functools
import math
import operator

import numpy as np

from .code import Code
from .values import Val

EXP_WORK = 256  # multiply-adds of a large product that take as long as one term of a `log_add`
LOWEST = -1e300  # a shift for float64 logarithms that keeps minus infinity from making NaN

# ln 2 in two parts. The first ends in enough zero bits for its product with an exponent to be exact.
_LN2 = {4: (0.693359375, -2.1219444005469058e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_EXP_TERMS = {4: 7, 8: 13}  # of the Taylor series on |r| <= ln(2)/2, which then errs by under half an ulp
_LOG_TERMS = {4: 5, 8: 11}  # likewise for atanh(s)/s on |s| <= 0.172


def _integers(x: Val) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _horner(code: Code, x: Val, coefficients: list[float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = code.fma(total, x, coefficient)
    return total


def _reduce(code: Code, x: Val) -> tuple[Val, Val, Val]:
    """Split exp(x) into 2**n * (1 + r*q). Returns r, q, and an integer whose low bits are n."""
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds to a whole number, left in the low bits
    shifted = code.fma(x, 1 / math.log(2), shifter)
    n, (high, low) = shifted - shifter, _LN2[x.dtype.itemsize]
    r = code.fma(n, -low, code.fma(n, -high, x))
    q = _horner(code, r, [1 / math.factorial(k + 1) for k in range(_EXP_TERMS[x.dtype.itemsize])])
    return r, q, shifted.bits(_integers(x))


def _power_of_two(n: Val, dtype: np.dtype) -> Val:
    """2**n from the low bits of n: 0 just below the normal range, infinity just above it."""
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).bits(dtype)


def exp(code: Code, x: Val) -> Val:
    info = np.finfo(x.dtype)
    limit = (info.maxexp + info.nmant + 2) * math.log(2)
    r, q, n = _reduce(code, x.at_least(-limit).at_most(limit))
    half = n >> 1  # scaling twice reaches both the subnormals and infinity
    return code.fma(r, q, 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def exp_of_negative(code: Code, x: Val) -> Val:
    """A cheaper `exp`, for x <= 0, whose results below the normal range become 0."""
    r, q, n = _reduce(code, x.at_least((1 - np.finfo(x.dtype).maxexp) * math.log(2)))
    return code.fma(r, q, 1) * _power_of_two(n, x.dtype)


def sigmoid(code: Code, x: Val) -> Val:
    r, q, n = _reduce(code, (-x).at_least(-64).at_most(np.finfo(x.dtype).maxexp * math.log(2)))
    return 1 / code.fma(code.fma(r, q, 1), _power_of_two(n, x.dtype), 1)


def tanh(code: Code, x: Val) -> Val:
    """e / (e + 2) with e = exp(2|x|) - 1, which is formed without cancellation and so stays accurate near 0."""
    size = x.call("fabs").at_most(20)
    r, q, n = _reduce(code, size + size)
    scale = _power_of_two(n, x.dtype)
    e = code.fma(r * q, scale, scale - 1)
    return (e / (e + 2)).call("copysign", x)


def log(code: Code, x: Val) -> Val:
    """With x = 2**n * m and m in [sqrt(1/2), sqrt(2)): n ln 2 + 2 atanh((m - 1) / (m + 1))."""
    info, integers = np.finfo(x.dtype), _integers(x)
    subnormal = x < float(info.tiny)
    bits = subnormal.choose(x * 2.0**info.nmant, x).bits(integers)
    exponent = (bits - x.like(math.sqrt(0.5)).bits(integers)) >> info.nmant
    m = (bits - (exponent << info.nmant)).bits(x.dtype)
    n = exponent.cast(np.dtype(np.int32)).cast(x.dtype) - subnormal.choose(x.like(info.nmant), 0)
    s, (high, low) = (m - 1) / (m + 1), _LN2[x.dtype.itemsize]
    series = _horner(code, s * s, [2 / (2 * k + 1) for k in range(_LOG_TERMS[x.dtype.itemsize])])
    result = code.fma(n, high, code.fma(s, series, n * low))
    special = x.equals(0).choose(x.like(-math.inf), (x < 0).choose(x.like(math.nan), x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def log_add(code: Code, *terms: Val) -> Val:
    """log(exp(a) + exp(b) + ...), for float64 terms."""
    top = functools.reduce(Val.at_least, terms, terms[0].like(LOWEST))
    return top + log(code, functools.reduce(operator.add, [exp_of_negative(code, term - top) for term in terms]))
