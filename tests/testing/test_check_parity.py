"""The parity check must fail when it should, and only then."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from support import random_tensor


class PathDependent(nn.Layer):
    """Adds `fault` to its output unless its block runs by the reference path."""

    def __init__(self, fault):
        self.dense, self.fault = nn.Dense(3), fault

    def forward(self, x):
        rnn = sk.DynamicRNN()
        with rnn.block():
            rnn.output(self.dense(rnn.step_input(x)))
        return rnn() if "reference" in rnn.explain() else rnn() + self.fault(self, x)


ONE_ELEMENT = np.zeros((5, 3), np.float32)
ONE_ELEMENT[3, 2] = 0.01
FAULTS = {
    "output 0.*sequence 2, step 1": lambda model, x: ONE_ELEMENT,
    "output 0.*nan": lambda model, x: np.where(ONE_ELEMENT, np.nan, ONE_ELEMENT),
    "input 0.*sequence 2, step 1": lambda model, x: (x - x.detach()) * ONE_ELEMENT,
    "dense.bias": lambda model, x: (model.dense.bias - model.dense.bias.detach()) * 0.01,
}


@pytest.fixture
def x(rng):
    return random_tensor(rng, [2, 0, 3], 3)


@pytest.mark.parametrize("words", FAULTS)
def test_a_difference_between_paths_is_caught_and_located(words, x):
    with pytest.raises(AssertionError, match=f"failed for .*{words}"):
        testing.check_parity(PathDependent(FAULTS[words]), x, paths=["reference", "batch"])


def test_tolerances_can_be_set(x):
    model = PathDependent(lambda model, x: ONE_ELEMENT)
    assert "output 0" in str(testing.check_parity(model, x, atol=0.02))
    with pytest.raises(AssertionError, match="output 0"):
        testing.check_parity(model, x, atol=0.005)


def test_a_model_with_dropout_passes_on_every_path_and_is_left_as_found(x):
    model = nn.Sequential(nn.Dropout(0.5), nn.RNN(4, path="batch")).setup(x)
    before = model.state_dict()
    report = str(testing.check_parity(model, x))
    assert all(word in report for word in ("auto", "batch", "sequence", "reference", "output", "input", *before))
    np.testing.assert_equal(model.state_dict(), before)
    assert model[1].path == "batch" and model.training and all(p.grad is None for p in model.parameters())


def test_it_raises_when_nothing_was_compared(x):
    with pytest.raises(AssertionError, match="nothing was compared"):
        testing.check_parity(nn.RNN(4), x, devices=["cpu"], paths=["batch", "batch"])
    with pytest.raises(AssertionError, match="nothing was compared"):
        testing.check_parity(ops.tanh, x[:0])


@pytest.mark.parametrize(("option", "name"), [("devices", "cuda:99"), ("devices", "abacus"), ("paths", "scenic")])
def test_an_absent_device_or_path_raises(option, name, x):
    with pytest.raises((ValueError, RuntimeError), match=name):
        testing.check_parity(nn.RNN(4), x, **{option: [name]})
