"""A parameter as the first value of a memory, or as a layer's initial state."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, assert_close, assert_matches_numpy, differentiate, normal, numpy_scan
from seqkit import nn, ops, testing

SPELLINGS = {
    "one_row": ((1, 3), None),
    "one_row_and_its_shape": ((1, 3), [3]),
    "whole_shape": ((3,), [3]),
}


def recurrence(x, init, shape, path):
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        h, row = rnn.memory(init, shape), rnn.step_input(x)
        rnn.update_memory(h, new := ops.tanh(h + row))
        rnn.output(new)
    return rnn(), rnn.final(h)


def one_sequence(rows, first):
    return numpy_scan(lambda x, h: np.tanh(h + x), rows, first.reshape(rows.shape[1:]))


@pytest.mark.parametrize("lengths", [[4], [2, 0, 3], LENGTHS], ids=str)
@pytest.mark.parametrize(("size", "shape"), SPELLINGS.values(), ids=SPELLINGS)
def test_it_starts_every_sequence_of_any_batch(size, shape, lengths, path, rng):
    x, first = normal(rng, [3], lengths), nn.Parameter(rng.standard_normal(size))
    assert_matches_numpy(recurrence(x, first, shape, path), one_sequence, [x], {"first": first})


@pytest.mark.parametrize("shape", [(), (1,), (1, 2), (5, 2)], ids=str)
def test_a_whole_shape_is_never_read_as_rows(shape, path, device, rng):
    x, first = normal(rng, shape, LENGTHS, device=device), nn.Parameter(rng.standard_normal(shape), device=device)
    assert_matches_numpy(recurrence(x, first, first.shape, path), one_sequence, [x], {"first": first})


def test_a_parameter_with_a_row_for_each_sequence_is_not_shared(path, rng):
    x, first = normal(rng, [3], LENGTHS), nn.Parameter(rng.standard_normal((5, 3)))
    assert_matches_numpy(recurrence(x, first, None, path), one_sequence, [x, first], {})


def test_an_empty_batch(path):
    x, first = sk.LoDTensor(np.zeros((0, 3)), [[]]), nn.Parameter(np.ones((1, 3)))
    assert recurrence(x, first, None, path)[1].shape == (0, 3)


def test_in_a_block_inside_a_block(path, rng):
    x, first = normal(rng, [3], [[2, 0, 3], LENGTHS]), nn.Parameter(rng.standard_normal((1, 3)))
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        rnn.output(recurrence(rnn.step_input(x), first, None, path)[1])

    def lasts(parts, first):
        return [[one_sequence(rows, first)[1][0] for rows in parts]]

    assert_matches_numpy(rnn(), lasts, [x], {"first": first})


@pytest.mark.parametrize("others", [None, [[1]], [[1], [2], [3]]], ids=str)
def test_while_generating_it_defines_the_batch_only_if_nothing_else_does(others, path):
    rnn = sk.DynamicRNN(max_steps=2, path=path)
    with rnn.block():
        token = rnn.memory(init=np.array([[10]]))
        rnn.update_memory(token, token + (1 if others is None else rnn.static_input(np.array(others))))
    assert rnn.final(token).dtype == np.int64
    assert rnn.final(token).numpy().tolist() == [[10 + 2 * n] for (n,) in others or [[1]]]


def test_a_float32_parameter_passes_a_gradient_check(path, rng):
    x, first = normal(rng, [3], LENGTHS, dtype="f"), nn.Parameter(np.float32([0.1, 0.2, 0.3]))
    testing.check_gradients(lambda x: recurrence(x, first, [3], path), x, parameters=[first])


@pytest.mark.parametrize(
    ("size", "shape", "words"),
    [((3,), None, r"init=p, shape=p\.shape"), ((2,), [3], "whole shape"), ((), [3], "value="), ((), None, "value=")],
)
def test_a_parameter_that_fits_no_spelling(size, shape, words, rng):
    with pytest.raises(ValueError, match=words):
        recurrence(normal(rng, [3], LENGTHS), nn.Parameter(np.ones(size)), shape, "auto")


def test_a_vector_as_long_as_the_batch_gets_the_same_advice(rng):
    with pytest.raises(ValueError, match=r"init=p, shape=p\.shape"):
        recurrence(normal(rng, [3], [2, 0, 3]), nn.Parameter(np.ones(3)), None, "auto")


@pytest.mark.parametrize("in_a_block", [False, True])
@pytest.mark.parametrize("size", [(5,), (1, 5)], ids=str)
def test_as_a_layers_state_it_equals_a_copy_for_each_sequence(size, in_a_block, path, device, rng):
    layer, x = nn.LSTM(5, path=path), normal(rng, [3], [[2, 0, 3], LENGTHS], device=device)
    first = [nn.Parameter(rng.standard_normal(size), device=device) for _ in "hc"]
    copies = [sk.LoDTensor(np.tile(p.numpy(), (5, 1)), requires_grad=True, device=device) for p in first]
    expected, rnn = differentiate(layer(x, tuple(copies)), copies), sk.DynamicRNN(path=path)
    if in_a_block:
        with rnn.block():
            rnn.output(layer(rnn.step_input(x), tuple(first)))
    got = differentiate(rnn() if in_a_block else layer(x, tuple(first)), first)
    assert_close(got.outputs[0], expected.outputs[0])
    for gradient, by_sequence in zip(got.gradients, expected.gradients, strict=True):
        assert_close(gradient, by_sequence.sum(0).reshape(size))
