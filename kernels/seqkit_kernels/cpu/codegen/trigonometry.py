"""sin and cos as vector code, for float32 and float64.

Nothing branches on arguments up to a million. Larger ones need up to a thousand bits of pi, and go to the C library.
"""

import math
from fractions import Fraction

import numpy as np
from llvmlite import ir

from ...formula import FLOAT64
from .code import Code
from .elementary import horner, integers_like
from .values import Val

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494") / 2
_ORDINARY = 2.0**20
_PART_BITS = 33  # so that a part of pi/2 times an ordinary number of quarter turns is exact in float64
_PARTS = {4: 2, 8: 4}  # enough for the floats that lie closest to a multiple of pi/2
_TERMS = {4: 4, 8: 8}  # of each Taylor series after its first, on |r| <= pi/4


def _parts_of_half_pi(count: int) -> list[float]:
    parts, rest = [], _HALF_PI
    for index in range(1, count):
        unit = Fraction(2) ** (1 - _PART_BITS * index)
        parts.append(float(rest - rest % unit))
        rest %= unit
    return [*parts, float(rest)]


def _sine_after(code: Code, size: Val, quarter_turns: int) -> Val:
    """sin(size + quarter_turns * pi/2), for an ordinary size >= 0."""
    wide, shifter = size.cast(FLOAT64), 1.5 * 2.0 ** np.finfo(size.dtype).nmant + quarter_turns
    shifted = code.fma(size, 2 / math.pi, shifter)  # the whole quarter turns, in the low bits
    n, quadrant = (shifted - shifter).cast(FLOAT64), shifted.bits(integers_like(size))
    for part in _parts_of_half_pi(_PARTS[size.dtype.itemsize]):
        wide = code.fma(n, -part, wide)
    r, terms = wide.cast(size.dtype), _TERMS[size.dtype.itemsize]
    square = r * r
    odd = horner(code, square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms + 1)])
    cosine = horner(code, square, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 2)])
    value = (quadrant & 1).equals(0).choose(code.fma(r * square, odd, r), cosine)
    return (quadrant & 2).equals(0).choose(value, -value)


def _unless_huge(code: Code, name: str, x: Val, ordinary: Val) -> Val:
    """`ordinary`, but the C library's function `name` in just those lanes where x is huge."""
    huge, result = x.call("fabs") > _ORDINARY, code.variable(ordinary)
    lanes = code.builder.bitcast(huge.ir, ir.IntType(x.lanes or 1))
    with code.builder.if_then(code.builder.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
        result.set(huge.choose(x.call(name), ordinary))
    return result.get()


def sin(code: Code, x: Val) -> Val:
    return _unless_huge(code, "sin", x, _sine_after(code, x.call("fabs"), 0) * x.like(1).call("copysign", x))


def cos(code: Code, x: Val) -> Val:
    return _unless_huge(code, "cos", x, _sine_after(code, x.call("fabs"), 1))
