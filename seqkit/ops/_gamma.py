"""Formulas for the logarithm of the gamma function, and for its derivative, digamma.

Both step an argument into [1, 3), where a polynomial serves, or use Stirling's series from 8 on, and reflect a negative
one. They work in float64, because reflection subtracts nearly equal terms. Near their zeros on the negative axis the
error is a few float64 ulps of those terms, rather than of the result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seqkit_kernels import formula as f
from seqkit_kernels.formula import Expr

# Each table is the polynomial in v that interpolates at the Chebyshev nodes of [-1, 1], worked out to 60 digits.
# fmt: off
# lgamma(2 + v) / (v * (1 + v)), which takes out both zeros.
_LGAMMA = [
    0.42278433509846713, -0.10031730167435392, 0.03296500062115691, -0.012384192193371805, 0.004998641164627129,
    -0.0021081308339216706, 0.0009153769240386907, -0.0004057073983775151, 0.0001825526153982638,
    -8.309511477709561e-05, 3.816907658276081e-05, -1.7661767658452517e-05, 8.221234475942905e-06,
    -3.846858091533014e-06, 1.8113906873056685e-06, -8.54560908975883e-07, 3.958940459367468e-07,
    -1.878442644643758e-07, 1.042041826608264e-07, -4.9827532071170234e-08, 5.910565853507869e-09,
    -2.7296358592514825e-09, 1.6194359237484174e-08, -7.842557720538356e-09, -4.312495770350818e-09,
    2.0986002157033107e-09, 1.5746606982777302e-09, -7.639292345836201e-10,
]
# digamma(2 + v) * (2 + v) / (v - root), which takes out the zero and the nearest pole.
_DIGAMMA = [
    1.5706150772082106, 0.263829629238102, -0.042739120647744426, 0.009897851182315426, -0.0026564137225546986,
    0.0007704444903043639, -0.00023392420097456348, 7.310841242364281e-05, -2.3288650027172305e-05,
    7.515410789175596e-06, -2.4472561077865433e-06, 8.02130790395513e-07, -2.640697951330336e-07,
    8.694715690331395e-08, -2.8786555197424655e-08, 9.902274354062073e-09, -3.2888570883506356e-09,
    8.115753925822345e-10, -2.6984208159220096e-10, 2.1500836026931592e-10, -7.160696716661893e-11,
]
# fmt: on
_ROOT, _ROOT_REST = -0.5383678550316376, -1.5522348162858677e-17
_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798]  # B2, B4, ...
_STIRLING_FROM = 8
_WHOLE_FROM = 2.0**52  # every float64 from here on is a whole number


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = f.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = f.fma(total, x, coefficient)
    return total


class _Stepped(NamedTuple):
    """gamma(a) = gamma(rest) * product, with `rest` below 3 for an `a` below Stirling's range."""

    rest: Expr
    product: Expr
    slope: Expr  # the derivative of `product`


def _step_down(a: Expr) -> _Stepped:
    steps = a >= 3
    rest, product, slope = f.select(steps, a - 1, a), f.select(steps, a - 1, 1), f.cast(steps, f.FLOAT64)
    for _ in range(4, _STIRLING_FROM):
        steps, lower = rest >= 3, rest - 1
        slope = f.select(steps, f.fma(slope, lower, product), slope)
        rest, product = f.select(steps, lower, rest), f.select(steps, product * lower, product)
    return _Stepped(rest, product, slope)


def _off_whole(a: Expr) -> Expr:
    """`a` less the nearest whole number, for a >= 0."""
    off = f.select(a >= _WHOLE_FROM, 0, a - ((a + _WHOLE_FROM) - _WHOLE_FROM))
    return f.select(a < 0.5, a, off)  # any arithmetic would flush a subnormal to a pole


def _sin_pi_over_pi(x: Expr) -> Expr:
    """sin(pi x) / pi for |x| <= 1/2, by its Taylor series."""
    series = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]
    return f.select(abs(x) < 1e-9, x, x * _polynomial(x * x, series))  # a subnormal stays as it is


def lgamma(x: Expr) -> Expr:
    """log |gamma(x)| in float64, for a float x. It is infinite at the poles."""
    a = abs(f.cast(x, f.FLOAT64))
    below_one, large = a < 1, a >= _STIRLING_FROM
    rest, product, _ = _step_down(a)
    v = f.select(below_one, a - 1, rest - 2)
    near = v * f.select(below_one, a, rest - 1) * _polynomial(v, _LGAMMA)  # below one, this is lgamma(1 + a)
    log = f.log(f.select(below_one | large, a, product))
    inverse = 1 / a
    series = _polynomial(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    stirling = f.fma(a - 0.5, log - 1, f.fma(series, inverse, (math.log(2 * math.pi) - 1) / 2))
    positive = f.select(large, stirling, near + f.select(below_one, -log, log))

    # gamma(-a) * gamma(1 + a) = -pi / sin(pi a), and gamma(1 + a) = a * gamma(a).
    sine = _sin_pi_over_pi(abs(_off_whole(a)))
    reflected = -f.log(f.select(below_one, sine, sine * a)) - f.select(below_one, near, positive)
    return f.select(x < 0, f.select(f.equal(sine, 0), math.inf, reflected), positive)


def digamma(x: Expr) -> Expr:
    """The derivative of `lgamma`. It is -1/x at either zero, and NaN at the other poles."""
    a = abs(wide := f.cast(x, f.FLOAT64))
    below_one, inverse = a < 1, 1 / a
    rest, product, slope = _step_down(a)
    v = f.select(below_one, a - 1, rest - 2)
    from_root = f.select(below_one, a - (1 + _ROOT), v - _ROOT) - _ROOT_REST
    near = from_root * _polynomial(v, _DIGAMMA) / (v + 2) + slope / product  # below one, this is digamma(1 + a)
    square = inverse * inverse
    series = _polynomial(square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    shifted = f.select(a >= _STIRLING_FROM, f.log(a) - f.fma(series, square, 0.5 * inverse), near)
    positive = f.select(below_one, near - 1 / wide, shifted)

    # digamma(-a) = digamma(1 + a) + pi cot(pi a), and digamma(1 + a) = digamma(a) + 1/a.
    off = _off_whole(a)
    cotangent = math.pi * _sin_pi_over_pi(0.5 - abs(off)) / _sin_pi_over_pi(off)
    reflected = f.select(below_one, near, shifted + inverse) + cotangent
    return f.select(x < 0, f.select(f.equal(off, 0) & (a >= 1), math.nan, reflected), positive)
