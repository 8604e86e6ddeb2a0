"""The gradient check's verdict must not depend on units: faults fail, and right functions pass, at every scale."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from support import random_tensor
from testing.planted import Planted

SCALES = [1e-12, 1e-8, 1e-4, 1, 1e4, 1e8]
every_scale = pytest.mark.parametrize("scale", SCALES)


FAULTS = {
    "wrong sign": Planted(..., -1),
    "doubled": Planted(..., 2),
    "missing": Planted(..., 0),
    "slightly off": Planted(..., 1.001),
    "one element": Planted((3, 1), 1.001),
}
SCALED = {  # a function of x, and the scale of x
    "outputs": lambda s: (lambda x: ops.tanh(x) * s, 1),
    "inputs": lambda s: (lambda x: ops.tanh(x / s), s),
    "both": lambda s: (lambda x: x * x * x, s),
    "logarithm": lambda s: (lambda x: ops.log(x * x), s),
    "normalised": lambda s: (lambda x: x / ops.sqrt(ops.sum(x * x, -1, keepdims=True)), s),
    "added to one": lambda s: (lambda x: ops.log(ops.abs(x + 1)), s),
    "far from zero": lambda s: (lambda x: ops.sum(x * x) + s, 1),
    "a bump": lambda s: (lambda x: ops.exp(-(x / s) * (x / s)), s),
    "kinked": lambda s: (lambda x: ops.maximum(x, x * 0.1), s),
}


def blames(fn, *inputs, words="input 0", **options):
    with pytest.raises(AssertionError, match=f"failed for the gradient of {words}"):
        testing.check_gradients(fn, *inputs, **options)


def passes(fn, *inputs, **options):
    assert "cannot decide" not in str(testing.check_gradients(fn, *inputs, **options))


@pytest.fixture
def x(rng):
    return random_tensor(rng, [2, 0, 3], 3, dtype=np.float64)


@every_scale
@pytest.mark.parametrize("kind", SCALED)
def test_a_right_gradient_passes_and_each_fault_fails(kind, scale, x):
    fn, size = SCALED[kind](scale)
    passes(fn, x * size)
    for fault in FAULTS.values():
        blames(lambda x, fault=fault: fn(fault(x)), x * size)


@every_scale
def test_one_wrong_element_of_a_large_tensor_is_found(scale, rng):
    x = random_tensor(rng, [700, 800], 2, dtype=np.float64) * scale
    for fn in (lambda x: x * x, lambda x: x + 1):
        blames(lambda x, fn=fn: fn(Planted((900, 1), 1.01)(x)), x, words="input 0.*sequence 1, step 200, column 1")


@every_scale
def test_one_wrong_parameter_among_larger_ones_is_named(scale, x):
    first, second = nn.Dense(2, "tanh"), nn.Dense(2).setup(x)

    def model(x, fault):
        return first(x) * scale + (x @ fault(second.weight)) * (scale * 1e-6)

    passes(lambda x: model(x, Planted(..., 1)), x)
    blames(lambda x: model(x, Planted(..., 1.001)), x, words="parameter Dense.weight")


@pytest.mark.parametrize("lengths", [[25, 15], [120, 3]], ids=str)
def test_the_least_likely_sequence_is_checked_too(lengths, rng):
    def probability(x):
        return ops.exp(ops.sequence_pool(ops.log_softmax(x)[:, :1], "sum"))

    x = random_tensor(rng, lengths, 2 if lengths[0] > 100 else 6)
    passes(probability, x)
    for factor in (-1, 2):
        blames(lambda x, factor=factor: probability(Planted(slice(lengths[0]), factor)(x)), x, words=".*sequence 0")


def test_a_small_output_is_checked_beside_a_large_one(x):
    passes(lambda x: (x * 1e8, ops.tanh(x) * 1e-12), x)
    blames(lambda x: (x * 1e8, ops.tanh(Planted(..., 1.001)(x)) * 1e-12), x, words="input 0 through output 1")


CANCELLING = {
    "a large loss": lambda x: ops.sum((x * 0.01 + 100) * (x * 0.01 + 100)),
    "added and taken away": lambda x: (ops.tanh(x) + 1e8) - 1e8,
    "the same, beside a smooth term": lambda x: ((x + 1e8) - 1e8) + x * 1e-3,
    "exp(x) - 1": lambda x: ops.exp(x * 1e-9) - 1,
    "a variance from moments": lambda x: ops.mean((x + 1e4) * (x + 1e4)) - ops.mean(x + 1e4) * ops.mean(x + 1e4),
    "far inputs": lambda x: ops.tanh((x + 1e6) * 1.1 - 1.1e6),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_cancellation_neither_fails_a_right_gradient_nor_hides_a_wrong_one(name, x):
    testing.check_gradients(CANCELLING[name], x)
    for factor in (-1, 2, 0, 1.01):
        blames(lambda x, factor=factor: CANCELLING[name](Planted(..., factor)(x)), x)


def test_a_narrow_curve_far_from_zero(x):
    passes(lambda x: ops.softplus(x - 1e8), x + 1e8)
    blames(lambda x: ops.softplus(Planted((3, 1), 1.01)(x) - 1e8), x + 1e8)


def test_an_op_that_computes_in_float32(x):
    class Narrow(sk.Function):
        def forward(self, ctx, x):
            ctx.save(y := np.tanh(x.astype(np.float32)).astype(x.dtype))
            return y

        def backward(self, ctx, dy):
            return dy * (1 - ctx.saved[0] ** 2)

    testing.check_gradients(Narrow(), x)
    blames(lambda x: Narrow()(Planted(..., 1.01)(x)), x)


ZERO = {
    "unused": lambda x: x * 0 + 1,
    "a sum of probabilities": lambda x: ops.sum(ops.softmax(x), -1),
    "a sum of centred values": lambda x: ops.sum(x - ops.mean(x, -1, keepdims=True), -1),
    "the same product twice": lambda x: x * 0.3 * 0.7 - x * 0.7 * 0.3,
    "a unit vector's length": lambda x: ops.sum(x * x / ops.sum(x * x, -1, keepdims=True), -1),
}


@every_scale
@pytest.mark.parametrize("name", ZERO)
def test_a_gradient_that_is_zero(name, scale, x):
    testing.check_gradients(lambda x: ZERO[name](x) * scale, x)
    blames(lambda x: (ZERO[name](x) + ops.sum(Planted(..., 2)(x) - x) * 1e-6) * scale, x)


@every_scale
def test_a_bias_that_normalisation_removes(scale, x):
    testing.check_gradients(nn.Sequential(nn.Dense(3), nn.BatchNorm()), x * scale)


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 10, 30, 100, 1e8])
@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(2), lambda: nn.LSTM(2), lambda: ops.softmax], ids=["GRU", "LSTM", "softmax"]
)
def test_saturated_and_idle_gates_pass(make, scale, x):
    assert "input 0" in str(testing.check_gradients(make(), x * scale))


KINKS = {
    "relu": ops.relu,
    "maximum": lambda x: ops.maximum(x, x * 0.5),
    "a tie in a row": lambda x: ops.max(x, -1),
    "a tie in a sequence": lambda x: ops.sequence_pool(x, "max"),
    "hidden by cancellation": lambda x: (ops.maximum(x * 2, x) + 1) - 1,
}


@pytest.mark.parametrize(
    ("name", "scale"), [(name, s) for name in KINKS for s in ([1] if "hidden" in name else SCALES)]
)
def test_a_kink_is_named_and_the_gradient_is_checked_beside_it(name, scale):
    x = sk.LoDTensor(np.array([[0, 0, 0], [1, 2, -1], [0, -1, 0], [0, 0, 0], [0, -2, -3.0]]) * scale, [2, 0, 3])
    report = str(testing.check_gradients(KINKS[name], x))
    assert "has a kink" in report and "nearby" in report and "FAIL" not in report
    blames(lambda x: KINKS[name](Planted(3, 1.01)(x)), x, words=".*sequence 2, step 1")


@every_scale
def test_a_gradient_where_the_function_is_flat_is_blamed(scale, x):
    class NoMask(Planted):
        def forward(self, ctx, x):
            return np.maximum(x, 0)

    blames(NoMask(..., 1), x * scale)


@every_scale
def test_a_dead_zone_has_no_gradient(scale):
    x = sk.LoDTensor(np.array([[0.3], [0.9999], [-0.99], [1.5]]) * scale, [4])
    testing.check_gradients(lambda x: ops.relu(x - scale) - ops.relu(-x - scale), x)


def test_jumps_and_the_edge_of_a_domain_are_not_blamed():
    def refuses_negatives(x):
        if (x.numpy() < 0).any():
            raise ValueError("negative")
        return x * x

    x = sk.LoDTensor(np.array([[0.0], [1e-9], [2.0]]), [3])
    for fn in (ops.sqrt, lambda x: ops.exp(x * 400), refuses_negatives, lambda x: ops.where(x > 0, x + 1, x)):
        assert "jumps there, or is not finite on both sides" in str(testing.check_gradients(fn, x))


@pytest.mark.parametrize("factor", [1, -1])
def test_it_says_so_when_rounding_hides_everything(factor, x):
    with pytest.raises(AssertionError, match="cannot decide any element"):
        testing.check_gradients(lambda x: Planted(..., factor)(x) * 1e-12 + 1e8, x)


def test_a_rule_that_ignores_its_cotangent_is_not_taken_for_rounding(x):
    class Ignoring(Planted):
        def backward(self, ctx, dy):
            return np.sign(dy)

    blames(Ignoring(None), x)


def test_a_nan_output_is_not_blamed_on_the_gradient(x):
    with pytest.raises(AssertionError, match="gives NaN"):
        testing.check_gradients(ops.log, x)


def test_a_given_tolerance_is_neither_scaled_nor_widened(x):
    testing.check_gradients(lambda x: Planted(..., -1)(x) * 1e-9, x, atol=1e-7)
    blames(lambda x: Planted(..., -1)(x) * 1e-6, x, atol=1e-7)
    blames(lambda x: ops.tanh(Planted(..., 0)(x) * 100) * 1e-4, x / 100, atol=1e-3)
    testing.check_gradients(lambda x: Planted(..., 1.001)(x) * 1e8, x, rtol=2e-3, atol=0)
    blames(lambda x: Planted(..., 1.001)(x) * 1e8, x, rtol=5e-4, atol=1)
    with pytest.raises(AssertionError, match="cannot decide to within atol=1e-12"):
        testing.check_gradients(lambda x: ops.tanh(x) + 1e8, x, rtol=0, atol=1e-12)
