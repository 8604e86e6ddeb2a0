"""Cells whose states have several axes, and whose output is not their state."""

import pickle

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, assert_matches_numpy, normal
from seqkit import nn, ops, testing
from support import assert_same_bits

HEADS, K, V = 2, 3, 2


class Associative(nn.Layer):
    """A matrix for each head, and a vector that sums the keys."""

    def __init__(self, heads=HEADS):
        self.heads, self.keys, self.values = heads, nn.Dense(HEADS * K, bias=False), nn.Dense(HEADS * V, bias=False)
        self.state_size = [(heads, HEADS * K // heads, HEADS * V // heads), HEADS * K]

    def forward(self, x, state):
        matrix, total = state
        x = ops.reshape(x, [-1, int(np.prod(x.shape[1:]))])
        k, v = ops.tanh(self.keys(x)), self.values(x)
        matrix = 0.9 * matrix + self.by_head(k)[:, :, :, None] * self.by_head(v)[:, :, None, :]
        return ops.sum(self.by_head(total + k)[:, :, :, None] * matrix, axis=2), (matrix, total + k)

    def by_head(self, x):
        return ops.reshape(x, [-1, self.heads, x.shape[1] // self.heads])


def associative(rows, matrix, total, keys, values, reverse):
    outputs = np.zeros((len(rows), HEADS, V))
    for t in reversed(range(len(rows))) if reverse else range(len(rows)):
        k, v = np.tanh(rows[t].ravel() @ keys), rows[t].ravel() @ values
        matrix = 0.9 * matrix + np.einsum("hk,hv->hkv", k.reshape(HEADS, K), v.reshape(HEADS, V))
        total = total + k
        outputs[t] = np.einsum("hk,hkv->hv", total.reshape(HEADS, K), matrix)
    return outputs, matrix, total


def two_by_two(rows, matrices, totals, **weights):
    matrices, totals = matrices.reshape(4, HEADS, K, V).copy(), totals.reshape(4, -1).copy()
    for pair in ([0, 1], [2, 3]):
        sides = []
        for i in pair:
            own = weights[f"cells.{i}.keys.weight"], weights[f"cells.{i}.values.weight"]
            ys, matrices[i], totals[i] = associative(rows, matrices[i], totals[i], *own, reverse=i % 2)
            sides.append(ys)
        rows = np.concatenate(sides, axis=1)
    return rows, [matrices.reshape(-1, K, V)], [totals.ravel()]


def parameters_of(layer):
    return dict(zip(layer.state_dict(), layer.parameters(), strict=True))


def test_a_stack_in_both_directions_from_a_given_state(path, device, rng):
    layer = nn.Recurrent(Associative, num_layers=2, bidirectional=True, path=path)
    x = normal(rng, [3], LENGTHS, device=device)
    state = normal(rng, [5, 4 * HEADS, K, V], device=device), normal(rng, [5, 4 * HEADS * K], device=device)
    assert_matches_numpy(layer.run(x, state), two_by_two, [x, *state], parameters_of(layer))


@pytest.mark.parametrize("row_axis", [(), (1,)], ids=str)
def test_a_learnt_state_over_two_levels(row_axis, path, rng):
    layer, outer = nn.Recurrent(Associative, num_layers=2, bidirectional=True, path=path), [2, 0, 3]
    x = normal(rng, [3], [outer, LENGTHS])
    shapes = {"matrices": (4 * HEADS, K, V), "totals": (4 * HEADS * K,)}
    first = {name: nn.Parameter(rng.standard_normal(row_axis + shape)) for name, shape in shapes.items()}
    y, state = layer.run(x, tuple(first.values()))
    assert [each.recursive_sequence_lengths() for each in (y, *state)] == [[outer, LENGTHS], [outer], [outer]]

    def one_sequence(parts, **shared):
        results = [two_by_two(rows, **shared) for rows in parts]
        return [[row for result in results for row in result[i]] for i in range(3)]

    assert_matches_numpy([y, *state], one_sequence, [x], first | parameters_of(layer))


def test_resuming_gives_the_same_bits(path, rng):
    layer, rows = nn.Recurrent(Associative, num_layers=2, path=path), rng.standard_normal((7, 3))
    whole, last = layer.run(sk.LoDTensor(rows, [7]))
    rest, resumed = layer.run(sk.LoDTensor(rows[3:], [4]), layer.run(sk.LoDTensor(rows[:3], [3]))[1])
    for got, expected in zip([rest, *resumed], [whole.numpy()[3:], *last], strict=True):
        assert_same_bits(got, expected)


def test_setup_explain_pickling_and_the_gradient_check(path, rng):
    layer = nn.Recurrent(Associative, bidirectional=True, path=path).setup([3])
    assert layer.output_shapes == [(2 * HEADS, V)] and "cells.1" in layer.explain()
    x = normal(rng, [3], LENGTHS, dtype="f")
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), layer(x))
    testing.check_gradients(layer, x)


def test_a_checkpoint_knows_the_division_into_heads(tmp_path):
    saved, file = nn.Recurrent(Associative).setup([3]), tmp_path / "model.safetensors"
    sk.save(file, saved)
    sk.load(file, same := nn.Recurrent(Associative))
    assert_same_bits(same.cells[0].keys.weight, saved.cells[0].keys.weight)
    with pytest.raises(ValueError, match=r"state_shapes.*2, 3, 2.* in the file.*1, 6, 4"):
        sk.load(file, nn.Recurrent(lambda: Associative(heads=1)))


def test_onnx_refuses_it(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match="Associative"):
        sk.interop.to_onnx(nn.Recurrent(Associative).setup([3]), tmp_path / "model.onnx")


class Given(nn.Layer):
    def __init__(self, state_size, step):
        self.state_size, self.step = state_size, step

    def forward(self, x, state):
        return self.step(x, state)


X = sk.LoDTensor(np.float32([[1], [2], [3]]), [3])


@pytest.mark.parametrize(
    ("state_size", "step", "outputs", "shapes"),
    [
        (1, lambda x, h: h + x, [1, 3, 6], (1, 1)),
        (1, lambda x, h: (h, h + x), [0, 1, 3], (1, 1)),
        (1, lambda x, h: (x > 1, h + x), [False, True, True], (1, 1)),
        ([1, 1], lambda x, s: (s[1], s[1] + x), [0, 1, 3], [(1, 1), (1, 1)]),
        ((1, 1), lambda x, s: (-x, (s[1], s[1] + x)), [-1, -2, -3], [(1, 1), (1, 1)]),
        ([(1, 1)], lambda x, s: (s[0] + x[:, None],), [1, 3, 6], [(1, 1, 1)]),
        ([[1, 1]], lambda x, s: (-x, s[0] + x[:, None]), [-1, -2, -3], [(1, 1, 1)]),
        (((1, 1),), lambda x, s: [-x, [s[0] + x[:, None]]], [-1, -2, -3], [(1, 1, 1)]),
    ],
)
def test_each_spelling(state_size, step, outputs, shapes, path):
    y, state = nn.Recurrent(lambda: Given(state_size, step), path=path).run(X)
    assert y.numpy().ravel().tolist() == outputs
    assert ([part.shape for part in state] if isinstance(state, tuple) else state.shape) == shapes
    assert (state[-1] if isinstance(state, tuple) else state).item() == 6


@pytest.mark.parametrize(
    ("state_size", "step", "words"),
    [
        ((2, 3, 3), lambda x, s: 0.5 * s + x, r"state_size = \[\(2, 3, 3\)\]"),
        ((3, 3), lambda x, s: s[:, 0], r"state_size = \[\(3, 3\)\]"),
        ([(3, 3)], lambda x, s: s.shape, r"\(s,\) = state"),
        ((1, 1), lambda x, s: (x, *s), r"return output, \(s1, s2\)"),
        ((1, 1), lambda x, s: (s, x), r"return output, \(s1, s2\)"),
        (1, lambda x, h: ((x, x), h), "return output, s1"),
        (1, lambda x, h: None, "returned NoneType"),
        ([(2, 2)], lambda x, s: (s[0], x), r"memory is float32 \[rows, 2, 2\]"),
        ([()], None, r"\[\(4, 64, 64\)\]"),
        ([], None, r"\[\(4, 64, 64\)\]"),
        ([[(2, 2)]], None, r"\[\(4, 64, 64\)\]"),
        ("64", None, r"\[\(4, 64, 64\)\]"),
        ([(2, 0)], None, "at least 1"),
    ],
)
def test_a_mistake_is_shown_the_right_spelling(state_size, step, words):
    with pytest.raises((AttributeError, TypeError, ValueError), match=words):
        nn.Recurrent(lambda: Given(state_size, step))(X)


def test_states_that_do_not_fit_side_by_side(path):
    sizes = iter([[(2, 2)], [(2, 3)]])
    layer = nn.Recurrent(lambda: Given(next(sizes), lambda x, s: (x, s)), num_layers=2, path=path)
    assert_same_bits(layer(X), X)
    for state in (None, np.zeros((1, 4, 2), "f")):
        with pytest.raises(ValueError, match="side by side"):
            layer.run(X, state)
