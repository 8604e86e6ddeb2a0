"""The back-end interface against NumPy, at sizes on both sides of every vector, tile and block edge.

test_targets.py runs this file again for each of the other vector widths.
"""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from seqkit_kernels import formula as f
from seqkit_kernels import get_backend
from seqkit_kernels.segments import Segments
from support import assert_same_bits, random_tensor

cpu = get_backend("cpu")
WIDTHS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 130, 259, 515]

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def whole_numbers(rng, shape, dtype):
    """Small enough for every sum of products to be exact, so results must be equal in any order."""
    return rng.integers(-8, 9, shape).astype(dtype)


def test_matmul(rng, dtype):
    for width in WIDTHS:
        for rows in [1, 2, 3, 4, 5, 6, 7, 11, 13, 48, 49, 101]:
            depth = rng.integers(1, 70)
            x, weight, addend = (whole_numbers(rng, s, dtype) for s in [(rows, depth), (depth, width), (rows, width)])
            packed = cpu.pack(weight, False)
            np.testing.assert_array_equal(cpu.matmul(x, packed, None), x @ weight)
            np.testing.assert_array_equal(cpu.matmul(x, packed, addend), x @ weight + addend)
            np.testing.assert_array_equal(
                cpu.matmul(x, cpu.pack(weight.T.copy(), True), addend[0]), x @ weight + addend[0]
            )


def test_a_row_of_a_product_is_independent_of_the_rows_around_it(rng, dtype):
    x, packed = (
        rng.standard_normal((60, 300)).astype(dtype),
        cpu.pack(rng.standard_normal((300, 259)).astype(dtype), False),
    )
    together = cpu.matmul(x, packed, None)
    for rows in range(1, 14):
        assert_same_bits(cpu.matmul(x[-rows:], packed, None), together[-rows:])


def test_outer(rng, dtype):
    for width in WIDTHS:
        for depth, rows in [(1, 1), (5, 7), (128, 64), (129, 193), (300, 401)]:
            x, y = whole_numbers(rng, (depth, rows), dtype), whole_numbers(rng, (depth, width), dtype)
            np.testing.assert_array_equal(cpu.outer(x, y), x.T @ y)


def test_map_broadcasts(rng, dtype):
    formula = f.Formula(lambda a, b: (a * 2 - b, a < b))
    for width in WIDTHS:
        shape = (70, 2, 3, width)
        for other in [shape, (), (width,), (70, 1, 1, 1), (3, 1), (70, 1, 3, 1), (2, 1, width)]:
            a, b = whole_numbers(rng, shape, dtype), np.asarray(whole_numbers(rng, other, dtype))
            difference, less = cpu.map(formula, [a, b], shape)
            np.testing.assert_array_equal(difference, a * 2 - b, strict=True)
            np.testing.assert_array_equal(less, a < b, strict=True)


@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_reductions(rng, dtype, kind):
    lengths = np.array([3, 0, 1, 140, 0])
    for width in WIDTHS:
        x = whole_numbers(rng, (144, width), dtype) + (20 if kind == "min" else -20)  # 0 is not a neutral padding
        np.testing.assert_array_equal(cpu.reduce(kind, x[:, :, None])[:, 0], getattr(x, kind)(1))
        expected = [getattr(s, kind)(0) if len(s) else np.zeros(width) for s in np.split(x, lengths.cumsum()[:-1])]
        np.testing.assert_array_equal(cpu.pool(kind, x, Segments(lengths)), expected)


def test_long_sums_do_not_drop_small_terms(dtype):
    x = np.ones(4096, dtype)
    x[0] = 2**24
    assert cpu.reduce("sum", x.reshape(1, -1, 1)).item() == dtype(2**24 + 4095)
    assert cpu.reduce("sum", x.reshape(1, -1, 2))[0, 0] == dtype(2**24 + 2047)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("exp", np.exp), ("log", np.log), ("tanh", np.tanh), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))],
)
def test_elementary_functions(rng, dtype, name, reference):
    x = (
        np.concatenate([rng.standard_normal(5001) * scale for scale in (1e-20, 1e-3, 1, 15)])
        .clip(-80, 80)
        .astype(dtype)
    )
    x = abs(x) if name == "log" else x
    (got,) = cpu.map(f.Formula(lambda x: getattr(f, name)(x)), [x], x.shape)
    np.testing.assert_allclose(got, reference(x.astype(np.longdouble)), rtol=4 * np.finfo(dtype).eps)


def test_a_loop_with_every_kind_of_pass(rng, dtype):
    key, query, score, gates, norm = nn.Dense(19), nn.Dense(19), nn.Dense(1), nn.Dense(2 * 35), nn.LayerNorm()

    def model(x, memory):
        rnn = sk.DynamicRNN()
        with rnn.block():
            step, source, h = rnn.step_input(x), rnn.static_input(memory), rnn.memory(shape=[35])
            weights = ops.sequence_softmax(score(ops.tanh(key(source) + ops.sequence_expand_as(query(h), source))))
            keep, new = ops.split(norm(gates(step, h, ops.sequence_pool(source * weights, "sum"))), 2)
            rnn.update_memory(h, new := ops.sigmoid(keep) * h + ops.tanh(new))
            rnn.output(new)
        return rnn()

    inputs = [random_tensor(rng, rng.integers(0, 6, 53).tolist(), width, dtype=dtype) for width in (5, 67)]
    layers = [key, query, score, gates, norm]
    testing.check_parity(model, *inputs, parameters=layers)
    testing.check_parity(model, *inputs, parameters=layers, paths=["auto", "batch", "sequence"], rtol=0, atol=0)
