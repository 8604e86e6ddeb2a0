"""Cells, and the layers that run them, against their equations in NumPy."""

from functools import partial

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, assert_close, assert_matches_numpy, flatten, normal, numpy_scan, scan, sigmoid
from seqkit import nn, ops, testing
from support import assert_same_bits

WIDTH, HIDDEN = 3, 5


def relu(x):
    return np.maximum(x, 0)


def rnn_step(x, h, weight_x, weight_h, bias, activation=np.tanh):
    return activation(x @ weight_x + h @ weight_h + bias)


def lstm_step(x, h, c, weight_x, weight_h, bias, peephole=None, gate=sigmoid, candidate=np.tanh, cell=np.tanh):
    i, f, g, o = np.split(x @ weight_x + h @ weight_h + bias, 4)
    p_i, p_f, p_o = (0, 0, 0) if peephole is None else np.split(peephole, 3)
    c = gate(f + p_f * c) * c + gate(i + p_i * c) * candidate(g)
    return gate(o + p_o * c) * cell(c), c


def gru_step(x, h, weight_x, weight_h, bias, bias_n=None, weight_n=None, gate=sigmoid, candidate=np.tanh):
    from_x, from_h = x @ weight_x + bias, h @ weight_h
    r, z = np.split(gate(from_x[: 2 * HIDDEN] + from_h[: 2 * HIDDEN]), 2)
    recurrent = r * (from_h[2 * HIDDEN :] + bias_n) if weight_n is None else (r * h) @ weight_n
    return z * h + (1 - z) * candidate(from_x[2 * HIDDEN :] + recurrent)


OTHERS = {"gate_activation": "tanh", "candidate_activation": "relu"}
VARIANTS = {
    "rnn": ("RNN", {}, rnn_step),
    "rnn_relu": ("RNN", {"activation": "relu"}, partial(rnn_step, activation=relu)),
    "lstm": ("LSTM", {}, lstm_step),
    "lstm_peepholes": ("LSTM", {"peepholes": True}, lstm_step),
    "lstm_activations": (
        "LSTM",
        {"peepholes": True, "cell_activation": "sigmoid", **OTHERS},
        partial(lstm_step, gate=np.tanh, candidate=relu, cell=sigmoid),
    ),
    "gru": ("GRU", {}, gru_step),
    "gru_reset_before": ("GRU", {"reset_after": False}, gru_step),
    "gru_activations": ("GRU", OTHERS, partial(gru_step, gate=np.tanh, candidate=relu)),
}
every_variant = pytest.mark.parametrize(("kind", "options", "step"), VARIANTS.values(), ids=VARIANTS)


def inputs_for(kind, rng, device=None):
    """`x`, the state as a layer takes it, and the state's tensors."""
    parts = [normal(rng, [len(LENGTHS), HIDDEN], device=device) for _ in range(1 + (kind == "LSTM"))]
    return normal(rng, [WIDTH], LENGTHS, device=device), tuple(parts) if kind == "LSTM" else parts[0], parts


def parameters_of(cell):
    return {name: getattr(cell, name) for name in cell.state_dict()}


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
@every_variant
def test_layer(kind, options, step, reverse, path, device, rng):
    layer = getattr(nn, kind)(HIDDEN, reverse=reverse, path=path, **options)
    x, state, parts = inputs_for(kind, rng, device)

    def one_sequence(rows, *state, **weights):
        results = numpy_scan(partial(step, **weights), rows, *state, reverse=reverse)
        return results[0], *results[len(state) :]

    assert_matches_numpy(layer.run(x, state), one_sequence, [x, *parts], parameters_of(layer.cells[0]))
    assert_same_bits(layer(x), layer.run(x)[0])


@every_variant
def test_layer_passes_a_gradient_check(kind, options, step, rng):
    layer = getattr(nn, kind)(HIDDEN, reverse=True, **options)
    testing.check_gradients(layer.run, *inputs_for(kind, rng)[:2], parameters=layer)


@every_variant
def test_cell_outside_a_block(kind, options, step, device, rng):
    cell = getattr(nn, kind + "Cell")(HIDDEN, **options)
    x, (_, state, parts) = normal(rng, [len(LENGTHS), WIDTH], device=device), inputs_for(kind, rng, device)
    new = cell(x, state)
    assert_matches_numpy(new, lambda *a, **w: [[y] for y in flatten(step(*a, **w))], [x, *parts], parameters_of(cell))


@pytest.mark.parametrize(("kind", "step"), [("RNN", rnn_step), ("LSTM", lstm_step), ("GRU", gru_step)])
def test_cell_in_a_block(kind, step, path, device, rng):
    cell, (x, _, parts) = getattr(nn, kind + "Cell")(HIDDEN), inputs_for(kind, rng, device)
    results = scan(lambda row, *state: cell(row, state if kind == "LSTM" else state[0]), x, *parts, path=path)
    assert_matches_numpy(results, lambda *a, **w: numpy_scan(partial(step, **w), *a), [x, *parts], parameters_of(cell))


class Leaky(nn.Layer):
    """A user's cell, whose two states differ in width."""

    state_size = (HIDDEN, 1)

    def __init__(self):
        self.dense, self.rate = nn.Dense(HIDDEN, "tanh"), 0.25

    def forward(self, x, state):
        h, total = state
        return h + self.rate * self.dense(x, h) * ops.sigmoid(total), total + ops.sum(h, axis=1, keepdims=True)


def leaky_step(x, h, total, weight, weight_1, bias):
    return h + 0.25 * np.tanh(x @ weight + h @ weight_1 + bias) * sigmoid(total), total + h.sum()


def test_recurrent_stacks_a_users_cell_in_both_directions(path, device, rng):
    layer = nn.Recurrent(Leaky, num_layers=2, bidirectional=True, path=path)
    x = normal(rng, [WIDTH], LENGTHS, device=device)
    state = normal(rng, [len(LENGTHS), 4 * HIDDEN], device=device), normal(rng, [len(LENGTHS), 4], device=device)
    results = layer.run(x, state)

    def one_sequence(rows, h, total, **weights):
        h, total, weights = h.reshape(4, -1).copy(), total.reshape(4, 1).copy(), list(weights.values())
        for pair in ([0, 1], [2, 3]):
            sides = []
            for i in pair:
                step = partial(leaky_step, **dict(zip(["weight", "weight_1", "bias"], weights[3 * i :], strict=False)))
                ys, _, (h[i],), (total[i],) = numpy_scan(step, rows, h[i], total[i], reverse=i % 2)
                sides.append(np.reshape(ys, (-1, HIDDEN)))
            rows = np.hstack(sides)
        return rows, [h.ravel()], [total.ravel()]

    shared = dict(zip(layer.state_dict(), layer.parameters(), strict=True))
    assert_matches_numpy(results, one_sequence, [x, *state], shared)


def test_a_cell_sees_new_weights_and_settings(rng):
    layer = nn.Recurrent(Leaky)
    (cell,) = layer.cells
    for lengths in ([3], LENGTHS, [1, 1]):
        x = normal(rng, [WIDTH], lengths)
        assert layer(x).lod() == x.lod()
    cell.dense.weight.assign(np.zeros((WIDTH, HIDDEN)))
    cell.dense.bias.assign(np.ones(HIDDEN))
    assert_close(layer(x), np.full((2, HIDDEN), 0.25 * np.tanh(1) * 0.5))
    cell.rate = 1.0
    assert_close(layer(x), np.full((2, HIDDEN), np.tanh(1) * 0.5))


def test_two_levels_run_over_the_inner_one_and_states_keep_the_outer(path, device, rng):
    layer, outer = nn.LSTM(HIDDEN, path=path), [2, 0, 3]
    x = normal(rng, [WIDTH], [outer, LENGTHS], device=device)
    state = tuple(normal(rng, [HIDDEN], outer, device=device) for _ in "hc")
    y, (h, c) = layer.run(x, state)
    assert [each.recursive_sequence_lengths() for each in (y, h, c)] == [[outer, LENGTHS], [outer], [outer]]

    def one_sequence(*parts, **weights):
        results = [numpy_scan(partial(lstm_step, **weights), *part) for part in zip(*parts, strict=True)]
        return [[row for result in results for row in result[i]] for i in (0, 2, 3)]

    assert_matches_numpy([y, h, c], one_sequence, [x, *state], parameters_of(layer.cells[0]))
    assert x.grad.lod() == x.lod() and state[0].grad.lod() == h.lod()


class Noisy(nn.Layer):
    state_size = 64

    def forward(self, x, h):
        return nn.Dropout(0.5)(x + 0 * h)


@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_cell_may_draw_at_random_over_nested_sequences(in_a_block, path, device):
    layer, rnn = nn.Recurrent(Noisy, path=path), sk.DynamicRNN(path=path)
    x = sk.LoDTensor(np.ones((sum(LENGTHS), 64)), [[1, 2], [2, 0, 3], LENGTHS], device=device)
    if in_a_block:
        with rnn.block():
            rnn.output(layer(rnn.step_input(x)))
    y = rnn() if in_a_block else layer(x)
    assert y.lod() == x.lod()
    assert set(y.numpy().ravel()) == {0, 2} and len(np.unique(y.numpy(), axis=0)) == sum(LENGTHS)


def test_dropout_acts_between_layers_and_only_in_training(rng):
    x, single, stack = normal(rng, [WIDTH], LENGTHS), nn.GRU(HIDDEN, dropout=0.5), nn.GRU(HIDDEN, num_layers=2)
    assert_same_bits(single(x), single.eval()(x))
    y, h = stack.run(x)
    stack.dropout = 0.5
    dropped_y, dropped_h = stack.run(x)
    assert_same_bits(dropped_h[:, :HIDDEN], h[:, :HIDDEN])
    assert dropped_y.numpy().all() and (dropped_y.numpy() != y.numpy()).any()
    assert_same_bits(stack.eval()(x), y)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nn.GRU(HIDDEN)(x.with_lengths(None)), ValueError, "GRU.*LoD"),
        (lambda x: nn.GRU(HIDDEN).run(x, sk.LoDTensor(np.zeros((2, HIDDEN)))), ValueError, "initial state"),
        (lambda x: nn.GRU(HIDDEN).run(x, sk.LoDTensor(np.zeros((5, HIDDEN), "float32"))), ValueError, "float32"),
        (lambda x: nn.LSTM(HIDDEN).run(x, sk.LoDTensor(np.zeros((5, HIDDEN)))), ValueError, "LSTM.*state"),
        (lambda x: nn.RNN(HIDDEN, path="fast"), ValueError, "path"),
        (lambda x: nn.RNN(HIDDEN, activation="cube"), ValueError, "cube"),
        (lambda x: nn.Recurrent(nn.GRUCell(HIDDEN)), TypeError, "makes a cell"),
    ],
)
def test_bad_arguments(call, error, words, rng):
    with pytest.raises(error, match=words):
        call(normal(rng, [WIDTH], LENGTHS))
