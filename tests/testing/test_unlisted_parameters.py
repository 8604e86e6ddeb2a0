"""Both checks cover whatever trainable tensors a function uses, listed or not."""

import gc

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from support import assert_same_bits, random_tensor


class Scaled(sk.Function):
    """The identity, whose gradient is scaled; with no factor, it gives none."""

    def __init__(self, factor):
        self.factor = factor

    def forward(self, ctx, x):
        return x.copy()

    def backward(self, ctx, dy):
        return None if self.factor is None else dy * self.factor


def in_a_block(x, w):
    rnn = sk.DynamicRNN()
    with rnn.block():
        h = rnn.memory(shape=[3])
        rnn.update_memory(h, ops.tanh(h * w[0] + rnn.step_input(x)))
    return rnn.final(h)


USES = {
    "in an op": lambda x, w, fault: x * fault(w),
    "only with lengths": lambda x, w, fault: x * fault(w.with_lengths([2, 0, 3])),
    "in a block": lambda x, w, fault: in_a_block(x, fault(w)),
}
KINDS = {"parameter": nn.Parameter, "tensor": lambda values: sk.LoDTensor(values, requires_grad=True)}


@pytest.fixture
def x(rng):
    return random_tensor(rng, [2, 0, 3], 3)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_in_a_closure_is_checked_and_left_as_found(kind, use, x, rng):
    values = rng.standard_normal((5, 3), np.float32)
    w = KINDS[kind](values.copy())
    assert "parameter of shape (5, 3)" in str(testing.check_gradients(lambda x: USES[use](x, w, Scaled(1)), x))
    for factor in (-1, None):
        with pytest.raises(AssertionError, match=r"failed for the gradient of parameter of shape \(5, 3\)"):
            testing.check_gradients(lambda x, factor=factor: USES[use](x, w, Scaled(factor)), x)
    assert_same_bits(w.numpy(), values)
    assert w.grad is None


def test_a_tensor_that_was_given_lengths_beforehand_moves_with_its_original(x, rng):
    w = nn.Parameter(rng.standard_normal((5, 3), np.float32))
    ragged = w.with_lengths([2, 0, 3])
    assert "(5, 3)" in str(testing.check_gradients(lambda x: x * ragged + w * w, x))


@pytest.mark.parametrize("check", [testing.check_gradients, testing.check_parity])
def test_layers_are_named_and_frozen_ones_are_left_out(check, x):
    listed, unlisted, frozen = nn.Dense(3), nn.GRU(2), nn.LayerNorm().freeze()
    report = str(check(lambda x: unlisted(frozen(listed(x))), x, parameters=listed))
    assert "parameter weight" in report and "GRUCell.weight_h" in report and "LayerNorm" not in report


def test_a_listed_parameter_that_no_gradient_reaches_fails(x):
    w = nn.Parameter(np.ones(3, np.float32))
    with pytest.raises(AssertionError, match="failed for the gradient of parameter"):
        testing.check_gradients(lambda x: x * w.detach(), x, parameters=w)


def test_a_result_from_before_the_check_is_a_constant(rng):
    layer, x = nn.Dense(3), random_tensor(rng, [2, 0, 3], 3, dtype=np.float64)
    earlier = layer(x)
    assert "weight" not in str(testing.check_gradients(lambda x: (x * earlier, earlier), x))
    assert "weight" in str(testing.check_gradients(lambda x: layer(x) * earlier, x))
    ops.sum(earlier).backward()
    assert layer.weight.grad is not None


def test_a_parameter_that_each_call_makes_anew_is_a_constant(x):
    assert "parameter" not in str(testing.check_gradients(lambda x: x * nn.Parameter(np.ones(3, np.float32)), x))


def test_a_parameter_that_cannot_be_found_is_an_error(x):
    w = nn.Parameter(np.ones(3, np.float32))
    gc.freeze()
    try:
        with pytest.raises(AssertionError, match="cannot be found"):
            testing.check_gradients(lambda x: x * w, x)
    finally:
        gc.unfreeze()
