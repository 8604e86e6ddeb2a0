"""Gradients that users write in ops, and `detach`, against backward passes written out in NumPy."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, assert_close, cut, differentiate, normal, scan
from seqkit import nn, ops, testing
from support import assert_same_bits


@sk.custom_gradient
def spike(v, threshold, sharpness=2.0):
    def rule(dy):
        dv = dy / (1 + sharpness * ops.abs(v - threshold)) ** 2
        return dv, -dv

    return (v > threshold).astype(v.dtype), rule


@sk.custom_gradient
def clipped(x, bound):
    return x, lambda dy: ops.clip(dy, -bound, bound)


@sk.custom_gradient
def product(a, b):
    return a * b, lambda dy: (dy * b, dy * a)


def test_eagerly(device, rng):
    v, threshold = normal(rng, [3], LENGTHS, device=device), nn.Parameter(np.array([0.1, 0.2, 0.3]), device=device)
    y = spike(v, threshold, sharpness=3.0)
    run, gap = differentiate(y, [v, threshold]), v.numpy() - threshold.numpy()
    dv = run.cotangents[0] / (1 + 3 * abs(gap)) ** 2
    assert y.lod() == v.lod() == v.grad.lod()
    assert_close(y, (gap > 0).astype(float))
    assert_close(run.gradients[0], dv)
    assert_close(run.gradients[1], -dv.sum(0))


def test_refilling_an_input_changes_no_gradient():
    buffer, weight = np.array([3.0]), nn.Parameter(np.array([2.0]))
    y = product(weight, buffer)
    buffer[:] = 100
    y.backward()
    assert weight.grad.item() == 3


class Spiking(nn.Layer):
    state_size = 3

    def __init__(self, weight, threshold):
        self.weight, self.threshold, self.sharpness = weight, threshold, 2.0

    def forward(self, x, v):
        v = 0.8 * v + x
        fired = spike(v, self.threshold, sharpness=self.sharpness)
        return fired, v - fired @ self.weight


def spiking_by_hand(rows, cotangents, weight, threshold, sharpness):
    v, gaps = np.zeros(3), []
    for x in rows:
        gaps.append((v := 0.8 * v + x) - threshold)
        v = v - (gaps[-1] > 0) @ weight
    dv, dx, dweight, dthreshold = np.zeros(3), np.zeros_like(rows), np.zeros((3, 3)), np.zeros(3)
    for t in reversed(range(len(rows))):
        through = (cotangents[t] - weight @ dv) / (1 + sharpness * abs(gaps[t])) ** 2
        dweight -= np.outer(gaps[t] > 0, dv)
        dthreshold -= through
        dx[t] = dv + through
        dv = 0.8 * dx[t]
    return np.reshape(gaps, (-1, 3)) > 0, dx, dweight, dthreshold


def test_a_spiking_cell_with_the_settings_of_each_call(path, device, rng):
    weight, threshold = (nn.Parameter(0.3 * rng.standard_normal(shape), device=device) for shape in [(3, 3), 3])
    layer, x = nn.Recurrent(lambda: Spiking(weight, threshold), path=path), normal(rng, [3], LENGTHS, device=device)
    for sharpness in (2.0, 5.0):
        layer.cells[0].sharpness = sharpness
        run = differentiate(layer(x), [x, weight, threshold])
        parts = zip(cut(x.numpy(), [LENGTHS]), cut(run.cotangents[0], [LENGTHS]), strict=True)
        each = [spiking_by_hand(*part, weight.numpy(), threshold.numpy(), sharpness) for part in parts]
        fired, dx, dweight, dthreshold = zip(*each, strict=True)
        assert_close(run.outputs[0], np.concatenate(fired).astype(float))
        for got, expected in zip(run.gradients, [np.concatenate(dx), sum(dweight), sum(dthreshold)], strict=True):
            assert_close(got, expected)
    with sk.no_grad():
        assert_same_bits(layer(x), run.outputs[0])
    assert "custom_gradient" in layer.explain()
    assert path == "reference" or "Left op by op: nothing" in layer.explain()


def test_other_numbers_in_a_rule_make_no_new_plan(rng):
    def plan(bound):
        rnn = sk.DynamicRNN()
        with rnn.block():
            rnn.output(clipped(rnn.step_input(normal(rng, [1], [2])), bound))
        return rnn._traced.planned

    assert plan(0.5) is plan(0.25)


def test_clipping_sees_the_whole_cotangent_of_each_step(path, device):
    x = sk.LoDTensor(np.ones((4, 1)), [4], requires_grad=True, device=device)
    y, _ = scan(lambda row, h: clipped(2 * h + row, 5.0), x, 1, path=path)
    ops.sum(y).backward()
    assert y.numpy().ravel().tolist() == [1, 3, 7, 15] and x.grad.numpy().ravel().tolist() == [5, 5, 3, 1]


def test_a_value_used_in_the_loop_and_after_it_is_clipped_once(path):
    x, rnn = sk.LoDTensor(np.ones((2, 1)), [2], requires_grad=True), sk.DynamicRNN(path=path)
    with rnn.block():
        row, h = clipped(rnn.step_input(x), 1.5), rnn.memory(shape=1)
        rnn.update_memory(h, h + row)
        rnn.output(row * 1.0)
    (ops.sum(rnn()) + ops.sum(rnn.final(h))).backward()
    assert x.grad.numpy().ravel().tolist() == [1.5, 1.5]


@pytest.mark.parametrize("lengths", [None, [1, 2]], ids=str)
def test_on_a_static_input_the_rule_acts_at_each_step(lengths, path):
    given = sk.LoDTensor(np.ones((3 if lengths else 2, 1)), lengths, requires_grad=True)

    def step(row, h, static):
        static = clipped(static, 1.0)
        return h + row * (ops.sequence_pool(static, "sum") if lengths else static)

    x = sk.LoDTensor(np.array([[0.5], [4.0], [4.0], [-4.0]]), [3, 1])
    ops.sum(scan(step, x, 1, statics=[given], path=path)[1]).backward()
    assert given.grad.numpy().ravel().tolist() == [2.5, -1, -1][: given.shape[0]]


def test_a_true_rule_passes_the_checks_in_and_out_of_a_block(path, rng):
    weight, x = nn.Parameter(np.float32([0.5, -0.7])), normal(rng, [2], LENGTHS, dtype="f")

    def model(x):
        return product(scan(lambda row, h: ops.tanh(product(product(h, row), weight) + row), x, 2, path=path)[0], x)

    testing.check_gradients(model, x, parameters=[weight])
    testing.check_parity(model, x, parameters=[weight], devices=["cpu"])


def test_a_rule_may_read_the_result_other_step_values_and_give_a_matrix_a_gradient_for_each_row(path, rng):
    weight, x = nn.Parameter(rng.standard_normal((2, 2))), normal(rng, [2], LENGTHS)

    def step(row, h):
        @sk.custom_gradient
        def layer(h, weight, unused):
            def rule(dy):
                dz = dy * (1 - y * y) * (row > 0)
                return dz @ ops.transpose(weight), h[:, :, None] * dz[:, None, :], None

            return (y := ops.tanh(h @ weight * (row > 0))), rule

        return layer(h, weight, row) + row

    testing.check_gradients(lambda x: scan(step, x, 2, path=path)[0], x, parameters=[weight])


def test_a_method_on_a_weight_alone_and_a_rule_that_calls_itself(path):
    class Binary(nn.Layer):
        state_size, scale = 1, 3.0

        @sk.custom_gradient
        def sign(self, x):
            return ops.where(x > 0, 1 + 0 * x, -1), lambda dy: self.scale * self.sign(dy)

        def forward(self, x, h):
            return h + self.sign(x) * self.sign(weight)

    weight, x = nn.Parameter(np.array([-0.1])), sk.LoDTensor(np.array([[5.0], [7.0]]), [2], requires_grad=True)
    ops.sum(y := nn.Recurrent(Binary, path=path)(x)).backward()
    assert y.numpy().ravel().tolist() == [-1, -2]
    assert x.grad.numpy().ravel().tolist() == [-3, -3] and weight.grad.item() == 3


def test_a_rule_may_draw_at_random(path):
    x = sk.LoDTensor(np.ones((3, 64)), [3], requires_grad=True)
    noisy = sk.custom_gradient(lambda x: (x, lambda dy: dy * ops.bernoulli_like(dy, 0.5)))
    ops.sum(scan(lambda row, h: h + noisy(row), x, 64, path=path)[1]).backward()
    assert set(x.grad.numpy().ravel()) == {0, 1} and len(np.unique(x.grad.numpy(), axis=0)) == 3


def test_in_a_block_inside_a_block(path):
    x, rnn = sk.LoDTensor(np.ones((4, 1)), [[1], [4]], requires_grad=True), sk.DynamicRNN(path=path)
    with rnn.block():
        rnn.output(scan(lambda row, h: clipped(2 * h + row, 5.0), rnn.step_input(x), 1, path=path)[0])
    ops.sum(rnn()).backward()
    assert x.grad.numpy().ravel().tolist() == [5, 5, 3, 1]


@pytest.mark.parametrize("in_a_block", [False, True])
@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda x, p: (x, lambda dy: dy), ValueError, "returned 1 gradients, but 2"),
        (lambda x, p: (x, lambda dy: (dy, dy, dy)), ValueError, "returned 3 gradients"),
        (lambda x, p: (x, lambda dy: (dy[:, :1], None)), ValueError, r"argument 1 must be float64 \[\w+, 2\]"),
        (lambda x, p: (x, lambda dy: (None, dy[:, :1])), ValueError, "argument 2 must be"),
        (lambda x, p: (x, lambda dy: (dy.astype("float32"), None)), ValueError, "float64.*not float32"),
        (lambda x, p: (x, lambda dy: (0, None)), TypeError, "LoDTensor or None, not int"),
        (lambda x, p: x, TypeError, "return y, lambda"),
        (lambda x, p: ((x, x), print), TypeError, "one tensor"),
        (lambda x, p: (x > 0, print), TypeError, "astype"),
        (lambda x, p: (x * nn.Parameter(np.ones(2)), print), ValueError, "would get none"),
    ],
)
def test_a_bad_function_or_rule(body, error, words, in_a_block, rng):
    function, x, p = sk.custom_gradient(body), normal(rng, [2], [3]), nn.Parameter(np.ones(2))
    with pytest.raises(error, match=words):
        scan(lambda row, h: function(row, p), x, 2) if in_a_block else ops.sum(function(x, p)).backward()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda h, s, p: sk.custom_gradient(lambda p: (p * h, print))(p), "would get none"),
        (lambda h, s, p: sk.custom_gradient(lambda h, p: (p, print))(h, p), "step's rows"),
        (lambda h, s, p: sk.custom_gradient(lambda h, p: (h, lambda dy: (dy, p)))(h, p), r"\[rows, 2\], not"),
        (lambda h, s, p: sk.custom_gradient(lambda h, s: (h, lambda dy: (dy, dy)))(h, s), "1 LoD levels, not 0"),
        (lambda h, s, p: sk.custom_gradient(lambda h, i: (h, lambda dy: (dy, dy)))(h, h > 0), "must be None"),
    ],
)
def test_mistakes_in_a_block(make, words, rng):
    x = normal(rng, [2], [3])
    with pytest.raises(ValueError, match=words):
        scan(lambda row, h, source: make(h, source, nn.Parameter(np.ones(2))), x, 2, statics=[x])


def test_detach_in_a_block_keeps_the_value_and_stops_the_gradient(path, device, rng):
    x, weight = normal(rng, [2], [3], device=device), normal(rng, [2, 2], device=device)
    y, _ = scan(lambda row, h: (h @ weight + row).detach() + 0.5 * h + row @ weight.detach(), x, 2, path=path)
    run, w, h, states = differentiate(y, [x, weight]), weight.numpy(), np.zeros(2), []
    for row in x.numpy():
        states.append(h := h @ w + row + 0.5 * h + row @ w)
    decay = np.array([[1, 0.5, 0.25], [0, 1, 0.5], [0, 0, 1]])
    assert_close(run.outputs[0], np.array(states))
    assert_close(run.gradients[0], decay @ run.cotangents[0] @ w.T)
    assert not run.gradients[1].any()
