"""Inputs that broke the recurrences of other frameworks."""

from operator import add

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, differentiate, flatten, normal, scan
from seqkit import nn, ops, testing
from support import assert_same_bits


@pytest.fixture
def column(device):
    def make(values, lengths=None):
        return sk.LoDTensor(np.array(values, np.float32).reshape(-1, 1), lengths, requires_grad=True, device=device)

    return make


def values(x):
    return x.numpy().ravel().tolist()


def test_an_empty_sequence_passes_its_state_and_gradient_through(column, path):
    x, h0 = column([1, 2, 3], [2, 0, 1]), column([10, 20, 30])
    y, final = scan(add, x, h0, path=path)
    assert (values(y), y.lod(), values(final)) == ([11, 13, 33], x.lod(), [13, 20, 33])
    final.backward(np.array([[1], [2], [3]]))
    assert (values(h0.grad), values(x.grad)) == ([1, 2, 3], [1, 1, 3])


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_empty_batch_in_a_layer(kind, lengths, path, device, rng):
    layer, x = kind(5, num_layers=2, bidirectional=True, path=path), normal(rng, [3], [lengths], device=device)
    y, *state = flatten(layer.run(x))
    assert (y.shape, y.recursive_sequence_lengths()) == ((0, 10), [lengths])
    for part in state:
        assert_same_bits(part, np.zeros((len(lengths), 20)))
    sum(ops.sum(each) for each in (y, *state)).backward()
    for leaf in (x, *layer.parameters()):
        np.testing.assert_array_equal(leaf.grad, np.zeros(leaf.shape), strict=True)


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_an_empty_batch_in_a_block(lengths, column, path):
    x, h0, static = column([], [lengths]), column([7] * len(lengths)), column([1] * len(lengths), [[1] * len(lengths)])
    y, final = scan(lambda x, h, s: x + ops.sequence_pool(s, "sum") * h, x, h0, statics=[static], path=path)
    assert (y.shape, y.lod(), final.shape, values(final)) == ((0, 1), x.lod(), h0.shape, values(h0))
    (ops.sum(y) + ops.sum(final)).backward()
    assert (values(x.grad), values(h0.grad), values(static.grad)) == ([], [1] * len(lengths), [0] * len(lengths))


def test_the_initial_state_is_in_the_callers_order(column, path):
    assert values(scan(add, column([1] * 6, [1, 3, 2]), column([10, 20, 30]), path=path)[1]) == [11, 23, 32]


def test_reversed_outputs_stay_on_their_inputs_rows(column, path):
    y, final = scan(lambda x, h: 2 * h + x, column([1, 2, 3, 4], [3, 1]), 1, reverse=True, path=path)
    assert (values(y), values(final)) == ([17, 8, 3, 4], [17, 4])


def test_a_static_inputs_gradient_adds_up_over_its_own_steps(column, path):
    static = column([1, 10, 100])
    _, final = scan(lambda x, h, s: h + s, column([0] * 6, [1, 3, 2]), 1, statics=[static], path=path)
    ops.sum(final).backward()
    assert (values(final), values(static.grad)) == ([1, 30, 200], [1, 3, 2])


def test_unequal_step_inputs_name_the_sequence(column, path):
    rnn = sk.DynamicRNN(path=path)
    with pytest.raises(ValueError, match="sequence 0"), rnn.block():
        rnn.output(rnn.step_input(column([1, 2, 3], [2, 1])) + rnn.step_input(column([1, 2, 3], [1, 2])))


def test_nesting(column, path):
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        inner = rnn.step_input(column([1, 2, 3, 4, 5, 6], [[2, 1], [2, 1, 3]]))
        total, subtotal = rnn.memory(shape=[1]), scan(add, inner, 1, path=path)[1]
        rnn.update_memory(total, total + subtotal)
        rnn.output(subtotal)
    assert (values(rnn()), rnn().recursive_sequence_lengths()) == ([3, 3, 15], [[2, 1]])
    assert values(rnn.final(total)) == [6, 15]


def test_gradients_arrive_through_the_cell_state(path, device, rng):
    inputs = [normal(rng, [8], [2, 0, 3], device=device)]
    inputs += [normal(rng, shape, device=device) for shape in ([2, 8], [1, 14], [3, 2], [3, 2])]
    testing.check_gradients(lambda *inputs: ops.dynamic_lstm(*inputs, path=path)[1], *inputs)
    layer, x = nn.LSTM(2, path=path), normal(rng, [3], [2, 0, 3], device=device)
    testing.check_gradients(lambda x: layer.run(x)[1][1], x, parameters=layer)


@pytest.mark.parametrize(
    ("reset_after", "weights", "candidate"),
    [
        (True, {"weight_h": [[0, 0, 2]], "bias": [0, -100, 0], "bias_n": [1]}, 0.9051),
        (False, {"weight_h": [[0, 0]], "bias": [0, -100, 1], "weight_n": [[2]]}, 0.9640),
    ],
)
def test_the_two_gru_formulas(reset_after, weights, candidate, column, path):
    """The update gate is shut, so the new state is the candidate."""
    layer = nn.GRU(1, reset_after=reset_after, path=path)
    layer.load_state_dict({f"cells.0.{k}": np.float32(v) for k, v in {"weight_x": [[0, 0, 0]], **weights}.items()})
    assert layer(column([0], [1]), column([1])).item() == pytest.approx(candidate, abs=1e-4)


def test_seeded_dropout_repeats_and_is_the_same_on_every_path(path, device, rng):
    layer, x = nn.LSTM(5, num_layers=2, dropout=0.5).setup(normal(rng, [3], [1])), normal(rng, [3], LENGTHS)
    x = sk.LoDTensor(x, requires_grad=True, device=device)
    runs = []
    for layer.path in (path, path, path, "reference"):
        sk.seed(7)
        run = differentiate(layer.to(device)(x), [x, *layer.parameters()])
        runs.append(np.concatenate([array.ravel() for array in run.outputs + run.gradients]))
    assert_same_bits(runs[1], runs[0])
    assert_same_bits(runs[2], runs[0])
    np.testing.assert_allclose(runs[0], runs[3], rtol=1e-10, atol=1e-10)
    assert (layer(x).numpy() != run.outputs[0]).any()


@pytest.mark.parametrize("reverse", [False, True])
def test_each_step_has_its_own_mask_in_both_passes_and_on_every_path(reverse, path, device):
    def run(path, device):
        sk.seed(7)
        x, dropout = sk.LoDTensor(np.ones((11, 64)), LENGTHS, requires_grad=True, device=device), nn.Dropout(0.5)
        y, _ = scan(lambda x, h: dropout(x + 0 * h), x, 64, reverse=reverse, path=path)
        ops.sum(y).backward()
        return y.numpy(), x.grad.numpy()

    y, dx = run(path, device)
    assert set(y.ravel()) == {0, 2} and len(np.unique(y, axis=0)) == len(y)
    np.testing.assert_array_equal(dx, y)
    np.testing.assert_array_equal(y, run("reference", "cpu")[0])


def test_ten_thousand_steps_meet_no_recursion_limit(column, path):
    x = column([1] * 10_003, [3, 10_000])
    y, final = scan(add, x, 1, path=path)
    ops.sum(y).backward()
    assert values(final) == [3, 10_000]
    assert values(x.grad) == [3, 2, 1, *range(10_000, 0, -1)]


def test_an_mlp_gives_a_row_the_same_bits_alone(device, rng):
    model, x = nn.Sequential(nn.Dense(40, "tanh"), nn.Dense(9)), normal(rng, [3, 50], dtype="f", device=device)
    assert_same_bits(model(x[:1]), model(x)[:1])


def test_a_gru_gives_the_same_bits_at_once_in_halves_singly_and_shuffled(device, rng):
    layer, x = nn.GRU(5), normal(rng, [3], rng.integers(0, 4, 100).tolist(), dtype="f", device=device)
    whole = layer(x)
    for part in [np.arange(50), np.arange(50, 100), *np.arange(100)[:, None], rng.permutation(100)]:
        assert_same_bits(layer(x[part]), whole[part])


def test_strided_and_read_only_data(path, device, rng):
    def run(prepare):
        x, weight, bias = (
            sk.LoDTensor(prepare(array), lengths, requires_grad=True, device=device)
            for array, lengths in zip(arrays, [[2, 0, 3], None, None], strict=True)
        )
        (y := ops.dynamic_gru(x, weight, bias, path=path)).backward(prepare(np.broadcast_to([1.0, -2.0], (5, 2))))
        return np.concatenate([each.numpy().ravel() for each in (y, x.grad, weight.grad, bias.grad)])

    arrays = rng.standard_normal((5, 12))[:, ::2], rng.standard_normal((6, 2)).T, rng.standard_normal((1, 6))
    arrays[2].flags.writeable = False
    assert_same_bits(run(lambda array: array), run(np.ndarray.copy))
