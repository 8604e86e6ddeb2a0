"""The parity check's verdict must not depend on units: faults fail, and another device's rounding passes."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from seqkit._core.mode import mode
from support import random_tensor

PATHS = ["reference", "batch"]
every_scale = pytest.mark.parametrize("scale", [1e-12, 1e-8, 1e-4, 1, 1e4, 1e8])


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture
def x(rng, dtype):
    return random_tensor(rng, [2, 0, 3], 3, dtype=dtype)


class OnOnePath(sk.Function):
    """The identity, except that on `path` its result or its gradient is scaled at some place."""

    def __init__(self, forward=1, backward=1, where=..., path="batch"):
        self.factors, self.where, self.path = (forward, backward), where, path

    def scaled(self, array, factor):
        array = array.copy()
        array[self.where] *= factor
        return array

    def forward(self, ctx, x):
        ctx.save(*(self.factors if mode.path == self.path else (1, 1)))
        return self.scaled(x, ctx.saved[0])

    def backward(self, ctx, dy):
        return self.scaled(dy, ctx.saved[1])


class OtherRounding(sk.Function):
    """On one path, moves each value and gradient by up to 4 units in the last place, as a GPU's functions may.

    Like those, it is exact for the limits 0, 1 and -1.
    """

    def moved(self, ctx, array):
        scrambled = array.view(f"u{array.itemsize}").astype(np.uint64) * 0x9E3779B97F4A7C15 >> 40
        units = (scrambled.astype(int) % 9 - 4) * ctx.saved[0] * (abs(array) != 1)
        return (array + units * np.spacing(array) * (array != 0)).astype(array.dtype)

    def forward(self, ctx, x):
        ctx.save(mode.path == "batch")
        return self.moved(ctx, x)

    def backward(self, ctx, dy):
        return self.moved(ctx, dy)


def fails(fn, *inputs, words, **options):
    with pytest.raises(AssertionError, match=f"failed for {words}"):
        testing.check_parity(fn, *inputs, devices="cpu", paths=PATHS, **options)


def passes(fn, *inputs, **options):
    return str(testing.check_parity(fn, *inputs, devices="cpu", paths=PATHS, **options))


@every_scale
@pytest.mark.parametrize(("factor", "where"), [(-1, ...), (2, ...), (0, ...), (1.001, ...), (1.001, (3, 0))], ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_each_fault_fails_on_either_side(path, factor, where, scale, x):
    fails(lambda x: OnOnePath(factor, 1, where, path)(ops.tanh(x) * scale), x, words="output 0")
    fails(lambda x: ops.tanh(OnOnePath(1, factor, where, path)(x) / scale), x * scale, words="the gradient of input 0")


@every_scale
def test_one_unlisted_parameter_among_larger_ones(scale, x):
    first, second = nn.Dense(2), nn.Dense(2).setup(x)
    fails(
        lambda x: first(x) * scale + (x @ OnOnePath(backward=1.001)(second.weight)) * (scale * 1e-6),
        x,
        words="the gradient of parameter Dense.weight",
    )


def test_doubled_probabilities_of_a_large_vocabulary(rng):
    fails(lambda x: OnOnePath(2)(ops.softmax(x * 0.1)), random_tensor(rng, [2], 50_000), words="output 0")


def test_the_least_likely_sequence_is_compared_too(rng, dtype):
    def probability(x, fault):
        return fault(ops.exp(OtherRounding()(ops.sequence_pool(ops.log_softmax(x)[:, :1], "sum"))))

    x = random_tensor(rng, [30, 2], 6, dtype=dtype)
    passes(lambda x: probability(x, OtherRounding()), x)
    fails(lambda x: probability(x, OnOnePath(2, where=0)), x, words="output 0.*row 0")


def test_a_huge_mask_or_output_hides_nothing(x):
    mask = np.array([0, -1e30, 0], x.dtype)
    fails(lambda x: OnOnePath(1.1, where=(3, 0))(x + mask), x, words="output 0")
    fails(lambda x: (x * 1e8, OnOnePath(backward=2)(x) * 1e-12), x, words="the gradient of input 0 through output 1")


def test_a_fault_of_the_baselines_float32_code_is_not_taken_for_rounding(rng):
    def fn(x):
        return OnOnePath(1.5, path="reference")(x) if x.dtype == np.float32 else x * 1

    fails(fn, random_tensor(rng, [2, 0, 3], 3), words="output 0")


def test_a_model_that_changes_between_calls_fails(x):
    factors = iter([1] + [2] * 1000)
    fails(lambda x: x * 1e-9 * next(factors), x, words="output 0 on a second call")


@pytest.mark.parametrize("start", [0, 50_000, 2**60])
def test_integers_must_be_equal(start):
    fails(lambda ids: ids + int(mode.path == "batch"), sk.LoDTensor(np.arange(3) + start, [3]), words="output 0")


def test_a_tie_must_be_broken_alike(dtype):
    x = sk.LoDTensor(np.array([[0.37, 0.37], [1, 2]], dtype), [2])

    def larger(x):
        a, b = x[:, :1], x[:, 1:]
        return ops.where(a >= b if mode.path == "batch" else a > b, a, b)

    fails(larger, x, words="the gradient of input 0")


def test_a_kink_that_rounding_crosses_is_not_blamed(dtype):
    edge = dtype(0.37)
    x = sk.LoDTensor(np.array([[edge], [0.9], [0.1]], dtype), [3])
    up = OnOnePath(1 + 2 * float(np.finfo(dtype).eps))
    assert "cannot decide 1 elements" in passes(lambda x: ops.relu(up(x) - float(edge)), x)


other = OtherRounding()


def recurrence(x):
    """An LSTM over the rows of `x [rows, 8]`, for six steps."""
    weights = np.random.default_rng(1).standard_normal((4, 8, 8)).astype(x.dtype) / 3
    h = c = x * 0
    for _ in range(6):
        i, f, g, o = (other((x + h) @ w) for w in weights)
        c = other(ops.sigmoid(f)) * c + other(ops.sigmoid(i)) * other(ops.tanh(g))
        h = other(ops.sigmoid(o)) * other(ops.tanh(c))
    return h, c


RIGHT = {
    "a recurrence": recurrence,
    "a confident loss": lambda x: other(ops.logsumexp(other(x), -1)) - ops.max(x, -1),
    "tanh": lambda x: other(ops.tanh(other(x))),
    "a saturated gate": lambda x: x * (1 - other(ops.sigmoid(x))),
    "tanh's own slope": lambda x: 1 - (y := other(ops.tanh(x))) * y,
    "softmax": lambda x: other(ops.softmax(other(x))),
    "a sum of probabilities": lambda x: ops.sum(other(ops.softmax(x)), -1),
    "centred": lambda x: other(x + 100) - other(ops.mean(x + 100, -1, keepdims=True)),
    "a sum that is zero": lambda x: ops.sum(other(x - ops.mean(x, -1, keepdims=True)), -1),
    "exactly zero on one path": lambda x: other(x) - x,
}


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1, 5, 20, 1e4, 1e8])
@pytest.mark.parametrize("name", RIGHT)
def test_another_devices_rounding_passes(name, scale, rng, dtype):
    assert "output 0" in passes(RIGHT[name], random_tensor(rng, [40, 0, 60], 8, dtype=dtype) * scale)


@pytest.mark.parametrize("scale", [1e-12, 1, 30, 1e8])
def test_layers_agree_across_devices(scale, x, cuda):
    model = nn.Sequential(nn.Dense(4), nn.BatchNorm(), nn.GRU(3)), nn.LSTM(3)
    report = testing.check_parity(
        lambda x: [each(x) for each in model], x * scale, devices=["cpu", cuda], paths="batch"
    )
    assert f"on {cuda}/batch" in str(report)


def test_a_given_tolerance_is_neither_scaled_nor_widened(x):
    assert "output 0" in passes(lambda x: OnOnePath(2, 2)(x) * 1e-6, x, atol=1e-4)
    assert "output 0" in passes(lambda x: OnOnePath(1.01, 1.01)(x) * 1e8, x, rtol=0.02, atol=0)
    fails(lambda x: OnOnePath(1.01)(x) * 1e8, x, words="output 0", rtol=0.005, atol=1)
    fails(other, x, words="", rtol=0, atol=0)


@pytest.mark.parametrize("paths", [["batch", "reference"], ["reference", "batch"]])
def test_a_fault_that_last_bits_decide_does_not_pass_for_rounding(x, paths):
    class Erratic(sk.Function):
        def forward(self, ctx, x):
            ctx.save((x.view(f"u{x.itemsize}") % 2 == 0) | (mode.path == "reference"))
            return x.copy()

        def backward(self, ctx, dy):
            return dy * ctx.saved[0]

    with pytest.raises(AssertionError, match="failed for the gradient of input 0"):
        testing.check_parity(Erratic(), x, paths=paths)
