"""erf and the normal distribution function as branch-free vector code, for float32 and float64.

Each table is the polynomial that interpolates at the Chebyshev nodes of its range, worked out to 60 digits.
"""

import math

from .code import Code
from .elementary import exp_of_negative, horner
from .values import Val

# fmt: off
# erf(x) / x - 1 in powers of x**2, for |x| <= 1.
_ERF = {
    4: [0.12837917, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-05],
    8: [
        0.1283791670955126, -0.3761263890318375, 0.11283791670954879, -0.026866170645076792, 0.0052239776248180145,
        -0.000854832698083379, 0.0001205533111164271, -1.4925595266831182e-05, 1.6461000484121368e-06,
        -1.6350312701054695e-07, 1.4659775274047436e-08, -1.1372848856791674e-09, 5.957176147748911e-11,
    ],
}
# normal_cdf(-a) * exp(a**2 / 2) * (a + 1), which is nearly flat, in powers of (a - 4) / (a + 4), for 0 <= a <= _END.
_TAIL = {
    4: [
        0.4720532, -0.09670347, 0.013999636, 0.028600033, -0.032197814, 0.01793945, -0.005002141, -0.00029991876,
        0.00069084484, -6.6737186e-05, -7.437455e-05,
    ],
    8: [
        0.47205320650984467, -0.09670347732652582, 0.013999634724425385, 0.028600364053551482, -0.032197837428084124,
        0.017936097479653624, -0.005002378591084706, -0.0002856230976918773, 0.0006948971050647634,
        -9.443025611294547e-05, -8.785318732035834e-05, 2.1250059867512045e-05, 1.3626886779207572e-05,
        -3.4322292663927294e-06, -2.6129632472369104e-06, 4.0453496074040365e-07, 5.521195332242644e-07,
        1.42485002339593e-09, -1.1116003136701888e-07, -1.9907797909474972e-08, 1.776183188385037e-08,
        6.268135725359487e-09, -1.576226490491662e-09, -8.021393100262695e-10,
    ],
}
# fmt: on
_END = {4: 15, 8: 40}  # where the tail has underflowed


def _tail(code: Code, size: Val) -> Val:
    """normal_cdf(-size), for size >= 0."""
    a = size.at_most(_END[size.dtype.itemsize])
    flat = horner(code, (a - 4) / (a + 4), _TAIL[a.dtype.itemsize])
    half = a * -0.5
    exponent = half * a
    lost = code.fma(half, a, -exponent)  # which exp would magnify to hundreds of ulps
    return code.fma(flat, lost, flat) / (a + 1) * exp_of_negative(code, exponent)


def normal_cdf(code: Code, x: Val) -> Val:
    tail = _tail(code, x.call("fabs"))
    return (x < 0).choose(tail, 1 - tail)


def erf(code: Code, x: Val) -> Val:
    size = x.call("fabs")
    near = code.fma(size, horner(code, size * size, _ERF[x.dtype.itemsize]), size)
    far = code.fma(_tail(code, size * math.sqrt(2)), -2, 1)
    return (size < 1).choose(near, far).call("copysign", x)
