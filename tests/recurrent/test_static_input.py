"""A static input with a LoD of its own, beside step inputs that must be ranked."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import normal
from seqkit import nn, ops, testing
from support import assert_same_bits


@pytest.fixture
def inputs(rng, device):
    return normal(rng, [10], [2, 1, 3], device=device), normal(rng, [4], [1, 2, 3], device=device)


def test_each_step_sees_the_static_sequences_still_running(inputs, path):
    x, static = inputs
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        rnn.output(rnn.step_input(x))
        whole = rnn.record(rnn.static_input(static))
    steps = rnn.steps(whole)
    assert [step.recursive_sequence_lengths() for step in steps] == [[[3, 1, 2]], [[3, 1]], [[3]]]
    for step, rows in zip(steps, [[3, 4, 5, 0, 1, 2], [3, 4, 5, 0], [3, 4, 5]], strict=True):
        assert_same_bits(step, static.numpy()[rows])


def test_its_gradient_matches_central_differences_and_has_its_lod(inputs, path):
    x, static = inputs
    dense = nn.Dense(5)

    def loss(x, static):
        rnn = sk.DynamicRNN(path=path)
        with rnn.block():
            rnn.output(dense(rnn.step_input(x), ops.sequence_pool(rnn.static_input(static), "last")))
        return ops.mean(ops.sequence_pool(rnn(), "last"))

    loss(x, static).backward()
    assert static.grad.recursive_sequence_lengths() == [[1, 2, 3]]
    assert np.flatnonzero(static.grad.numpy().any(axis=1)).tolist() == [0, 2, 5]
    testing.check_gradients(loss, x, static, parameters=dense)
