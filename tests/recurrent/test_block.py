"""What a DynamicRNN block can say, against NumPy on one sequence at a time."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, assert_matches_numpy, normal, numpy_scan, scan, sigmoid, softmax, standardise
from seqkit import nn, ops
from support import FUSED_PATHS, assert_same_bits

COUNT, WIDTH = len(LENGTHS), 3


class Cube(sk.Function):
    def forward(self, ctx, x):
        ctx.save(x)
        return x**3

    def backward(self, ctx, dy):
        return 3 * ctx.saved[0] ** 2 * dy


def attend(x, h, s, w):
    scores = ops.tanh(s @ w + ops.sequence_expand_as(h, s)) @ w[:, :1]
    return ops.tanh(x + ops.sequence_pool(s * ops.sequence_softmax(scores), "sum"))


def pooled(kind, reduce):
    return (
        lambda x, h, s, w: ops.tanh(x @ w + ops.sequence_pool(s * ops.sequence_expand_as(h, s), kind, 0.5)),
        lambda x, h, s, w: np.tanh(x @ w + (reduce(s * h) if len(s) else 0.5)),
    )


# The next memory from a row, the memory, a static sequence and a captured matrix: in seqkit, then in NumPy.
STEPS = {
    "attention": (attend, lambda x, h, s, w: np.tanh(x + (s * softmax(np.tanh(s @ w + h) @ w[:, :1])).sum(0))),
    "layer_norm": (lambda x, h, s, w: nn.LayerNorm()(h @ w + x), lambda x, h, s, w: standardise(h @ w + x)),
    "softmax": (lambda x, h, s, w: ops.softmax(h @ w) - x, lambda x, h, s, w: softmax(h @ w) - x),
    "where": (lambda x, h, s, w: ops.where(h > x, h * x, x @ w), lambda x, h, s, w: np.where(h > x, h * x, x @ w)),
    "columns": (
        lambda x, h, s, w: ops.concat([h[:, 1:], x[:, :1]]) * w[:1],
        lambda x, h, s, w: np.hstack([h[1:], x[:1]]) * w[0],
    ),
    "top_k": (lambda x, h, s, w: x * ops.top_k(h @ w, 1)[0], lambda x, h, s, w: x * (h @ w).max()),
    "function": (lambda x, h, s, w: Cube.apply(ops.tanh(h @ w + x)), lambda x, h, s, w: np.tanh(h @ w + x) ** 3),
    "pool_average": pooled("average", lambda s: s.mean(0)),
    "pool_max": pooled("max", lambda s: s.max(0)),
    "pool_last": pooled("last", lambda s: s[-1]),
}


@pytest.fixture
def x(rng, device):
    return normal(rng, [WIDTH], LENGTHS, device=device)


@pytest.fixture
def h0(rng, device):
    return normal(rng, [COUNT, WIDTH], device=device)


@pytest.fixture
def w(rng, device):
    return normal(rng, [WIDTH, WIDTH], device=device)


@pytest.fixture
def static(rng, device):
    return normal(rng, [WIDTH], [3, 2, 0, 1, 5], device=device)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
@pytest.mark.parametrize(("step", "numpy_step"), STEPS.values(), ids=STEPS)
def test_step(step, numpy_step, reverse, x, h0, static, w, path):
    def one_sequence(rows, h, s, w):
        return numpy_scan(lambda row, h: numpy_step(row, h, s, w), rows, h, reverse=reverse)

    results = scan(lambda *a: step(*a, w), x, h0, statics=[static], reverse=reverse, path=path)
    assert_matches_numpy(results, one_sequence, [x, h0, static], {"w": w})


def test_several_step_inputs_one_of_them_nested(x, h0, path, device, rng):
    words = normal(rng, [WIDTH], [LENGTHS, [2, 0, 1, 3, 1, 2, 2, 0, 1, 4, 1]], device=device)
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        row, word, h = rnn.step_input(x), rnn.step_input(words), rnn.memory(init=h0)
        scaled = word * ops.sequence_expand_as(h, word)
        rnn.update_memory(h, ops.tanh(row + ops.sequence_pool(scaled, "sum")))
        rnn.output(h, scaled)
    assert [y.lod() for y in rnn()] == [x.lod(), words.lod()]

    def one_sequence(rows, words, h):
        hs, scaled = [], []
        for row, word in zip(rows, words, strict=True):
            hs.append(h)
            scaled.extend(word * h)
            h = np.tanh(row + (word * h).sum(0))
        return hs, scaled

    assert_matches_numpy(rnn(), one_sequence, [x, words, h0], {})


def test_three_levels_give_each_step_two(h0, path, device, rng):
    x = normal(rng, [WIDTH], [[1, 0, 2, 0, 1], [2, 0, 1, 2], LENGTHS], device=device)
    results = scan(lambda x, h: h * ops.sequence_pool(ops.sequence_pool(x, "sum"), "sum"), x, h0, path=path)

    def one_sequence(items, h):
        return numpy_scan(lambda item, h: h * sum(inner.sum(0) for inner in item), items, h)

    assert_matches_numpy(results, one_sequence, [x, h0], {})


def test_updates_take_effect_together(x, h0, path):
    def rotate(row, a, b, c):
        return b, a, a * row + c

    results = scan(rotate, x, h0, WIDTH, h0, path=path)
    assert_matches_numpy(results, lambda rows, h: numpy_scan(rotate, rows, h, 0 * h, h), [x, h0], {})


def test_an_output_that_is_an_input(x, h0, path):
    def run():
        rnn = sk.DynamicRNN(path=path)
        with rnn.block():
            rnn.output(rnn.step_input(x), rnn.static_input(h0))
        return rnn()

    assert_matches_numpy(run(), lambda rows, h: (rows, [h] * len(rows)), [x, h0], {})
    with sk.no_grad():
        assert [y.requires_grad for y in run()] == [False, False]


def test_a_memory_may_have_several_axes(x, path):
    def step(row, m):
        return ops.tanh(m) * 0.5 + ops.reshape(row, [-1, WIDTH, 1]) * ops.reshape(row, [-1, 1, WIDTH])

    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        row, m = rnn.step_input(x), rnn.memory(shape=[WIDTH, WIDTH], value=2)
        rnn.update_memory(m, step(row, m))

    def one_sequence(rows):
        return numpy_scan(lambda row, m: np.tanh(m) * 0.5 + np.outer(row, row), rows, np.full((WIDTH, WIDTH), 2.0))[1:]

    assert_matches_numpy(rnn.final(m), one_sequence, [x], {})


def test_memory_dtypes_and_integer_arithmetic(path, device):
    ids = sk.LoDTensor(np.array([[1], [2], [3]]), [1, 2], device=device)
    large = sk.LoDTensor(np.array([[2**60], [5]]), device=device)  # more bits than a float64 holds
    (_, halves), (total, _) = scan(lambda i, n, h: (n * 2 + i, h + 0.5), ids, large, 1, path=path)
    assert_same_bits(total, np.array([[2**61 + 1], [27]]))
    assert_same_bits(halves, np.float32([[0.5], [0.5], [1]]))

    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        rnn.step_input(ids), rnn.step_input(ids.astype(np.float64))
        h = rnn.memory(shape=[2], value=0.1)
        rnn.update_memory(h, h)
    assert_same_bits(rnn.final(h), np.full((2, 2), 0.1))


@pytest.mark.parametrize(("reverse", "expected"), [(False, [0, 1, 0, 1, 2]), (True, [1, 0, 2, 1, 0])])
def test_step_idx_counts_in_execution_order(reverse, expected, path, device):
    rnn = sk.DynamicRNN(reverse=reverse, path=path)
    with rnn.block():
        rnn.step_input(sk.LoDTensor(np.zeros((5, 1)), [2, 0, 3], device=device))
        total = rnn.memory(init=sk.LoDTensor(np.zeros((3, 1), np.int64), device=device))
        rnn.update_memory(total, total * 10 + rnn.step_idx)
        rnn.output(rnn.step_idx)
    assert_same_bits(rnn(), np.array(expected)[:, None])
    assert_same_bits(rnn.final(total), np.array([[1], [0], [12]]))


@pytest.mark.parametrize(
    ("reverse", "rows", "memories"),
    [
        (False, [[3, 1, 6, 0], [4, 2, 7], [5]], [[0, 0, 0, 0], [3, 1, 6], [7]]),
        (True, [[5, 2, 7, 0], [4, 1, 6], [3]], [[0, 0, 0, 0], [5, 2, 7], [9]]),
    ],
)
def test_steps_are_in_rank_order_with_ties_in_input_order(reverse, rows, memories, path, device):
    rnn = sk.DynamicRNN(reverse=reverse, path=path)
    with rnn.block():
        row = rnn.step_input(sk.LoDTensor(np.arange(8.0)[:, None], [1, 2, 0, 3, 2], device=device))
        h = rnn.memory(shape=[1])
        rnn.update_memory(h, h + row)
        rnn.record(row), rnn.record(h)
    assert [[step.numpy()[:, 0].tolist() for step in rnn.steps(y)] for y in (row, h)] == [rows, memories]


def test_captures_are_shared_by_all_rows_and_get_gradients(x, w, path, device, rng):
    shapes = {"scalar": (), "vector": (WIDTH,), "row": (1, WIDTH)}
    shared = {"w": nn.Parameter(w.numpy(), device=device)} | {
        k: normal(rng, shape, device=device) for k, shape in shapes.items()
    }

    def step(x, h, w, scalar, vector, row, tanh):
        return tanh(h @ (w * scalar) + x @ w) * vector + row * scalar

    def one_sequence(rows, row, **rest):
        return numpy_scan(lambda x, h: step(x, h, row=row[0], tanh=np.tanh, **rest), rows, np.zeros(WIDTH))

    results = scan(lambda x, h: step(x, h, tanh=ops.tanh, **shared), x, WIDTH, path=path)
    assert_matches_numpy(results, one_sequence, [x], shared)


def test_python_floats_are_not_frozen_into_a_plan(x, path):
    for rate in (0.5, 0.25, 1.0, 0.0):

        def step(row, h, rate=rate):
            return rate * h + row

        results = scan(step, x, WIDTH, path=path)
        assert_matches_numpy(results, lambda rows: numpy_scan(step, rows, np.zeros(WIDTH)), [x], {})


def test_an_lstm_over_each_sub_sequence_starts_from_the_memory(h0, path, device, rng):
    x, lstm = normal(rng, [WIDTH], [[2, 0, 1, 1, 1], LENGTHS], device=device), nn.LSTM(WIDTH, path=path)
    results = scan(lambda inner, h: lstm.run(inner, (h, h))[1][0], x, h0, path=path)

    def one_sequence(items, h, weight_x, weight_h, bias):
        def step(rows, h):
            c = h
            for row in rows:
                i, f, g, o = np.split(row @ weight_x + h @ weight_h + bias, 4)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
            return h

        return numpy_scan(step, items, h)

    (cell,) = lstm.cells
    assert_matches_numpy(results, one_sequence, [x, h0], {name: getattr(cell, name) for name in cell.state_dict()})


@pytest.mark.parametrize("inner_path", ["auto", "reference"])
def test_a_block_inside_a_block_walks_the_static_input(inner_path, x, h0, static, w, path):
    def step(row, h, s):
        options = {"statics": [row], "reverse": True, "path": inner_path}
        return scan(lambda item, g, row: ops.tanh(g @ w + item * row), s, h, **options)[1]

    def one_sequence(rows, h, s, w):
        return numpy_scan(lambda row, h: numpy_scan(lambda i, g: np.tanh(g @ w + i * row), s[::-1], h)[1], rows, h)

    assert_matches_numpy(scan(step, x, h0, statics=[static], path=path), one_sequence, [x, h0, static], {"w": w})


@pytest.mark.parametrize("per_sequence", [False, True])
def test_draws_on_a_static_input_are_new_at_each_step_and_site(per_sequence, x, path, device):
    def draw(path):
        sk.seed(3)
        rnn, dropout = sk.DynamicRNN(path=path), nn.Dropout(0.5, per_sequence=per_sequence)
        with rnn.block():
            rnn.step_input(x)
            ones = rnn.static_input(sk.LoDTensor(np.ones((COUNT, 64)), device=device))
            rnn.output(dropout(ones), dropout(ones))
        return np.concatenate([y.numpy() for y in rnn()])

    masks = draw(path)
    assert len(np.unique(masks, axis=0)) == 2 * (np.count_nonzero(LENGTHS) if per_sequence else sum(LENGTHS))
    assert_same_bits(masks, draw("reference"))


def explained(step, x, h0, static, w, path):
    """The sections of `explain()`, by the first word of their titles."""
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        row, h = rnn.step_input(x), rnn.memory(init=h0)
        rnn.update_memory(h, step(ops.exp(row) @ w, h, rnn.static_input(static), w))
        rnn.output(ops.sigmoid(h) @ w)
    sections = dict.fromkeys(["Hoisted", "Fused", "Sunk", "Left", "Memory"], "")
    for line in rnn.explain().replace("\n ", " ").splitlines():
        sections[line.split()[0].rstrip(",")] += line.split(": ", 1)[1]
    return sections


@pytest.mark.parametrize("path", FUSED_PATHS)
@pytest.mark.parametrize("name", [name for name in STEPS if name not in ("function", "top_k")])
def test_explain_shows_nothing_left_op_by_op(name, x, h0, static, w, path):
    sections = explained(STEPS[name][0], x, h0, static, w, path)
    assert sections["Left"] == "nothing" and sections["Fused"] != "nothing"
    assert "exp" in sections["Hoisted"] and "sigmoid" in sections["Fused"] and "matmul" in sections["Sunk"]


def test_explain_says_why_ops_are_left(x, h0, static, w):
    assert "because of Cube" in explained(STEPS["function"][0], x, h0, static, w, "auto")["Left"]
    assert "tanh" in explained(attend, x, h0, static, w, "reference")["Left"]


def test_the_comparison_with_numpy_catches_a_slightly_wrong_gradient(x):
    class WrongCube(Cube):
        def backward(self, ctx, dy):
            return 1.001 * super().backward(ctx, dy)

    with pytest.raises(AssertionError, match="gradient"):
        assert_matches_numpy(WrongCube.apply(x), lambda rows: [rows**3], [x], {})
