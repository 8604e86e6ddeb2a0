"""The gradient check must fail when it should, and only then."""

from collections import namedtuple

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from support import assert_same_bits, random_tensor
from testing.planted import Planted


@pytest.fixture
def x(rng):
    return random_tensor(rng, [2, 0, 3], 3)


@pytest.mark.parametrize("factor", [1.001, 0, np.nan])
def test_a_wrong_gradient_is_caught_and_located(factor, x):
    with pytest.raises(AssertionError, match=r"input 1.*sequence 2, step 1"):
        testing.check_gradients(lambda a, b: a + Planted((3, 2), factor)(b), x, x)


@pytest.mark.parametrize(
    ("holder", "key"), [(list, 0), (namedtuple("State", "h")._make, 0), (lambda xs: {"h": xs[0]}, "h")]
)
def test_inputs_within_lists_named_tuples_and_dicts_are_checked(holder, key, x):
    with pytest.raises(AssertionError, match=rf"input 1\[{key!r}].*sequence 2, step 1"):
        testing.check_gradients(lambda a, state: a + Planted((3, 2))(state[key]), x, holder([x]))


def test_a_wrong_gradient_is_located_in_nested_sequences(x):
    with pytest.raises(AssertionError, match=r"sequence 1, sub-sequence 1, step 2"):
        testing.check_gradients(Planted((4, 0)), x.with_lengths([[1, 2], [2, 0, 3]]))


def test_a_wrong_gradient_of_a_parameter_is_caught(x):
    layer = nn.Dense(2)
    with pytest.raises(AssertionError, match="bias"):
        testing.check_gradients(lambda x: layer(x) + Planted(1)(layer.bias), x, parameters=layer)


def test_permuted_and_missing_gradients_are_caught(x):
    class Permuted(Planted):
        def backward(self, ctx, dy):
            return dy[::-1]

    for wrong in (Permuted(None), lambda x: x.detach()):
        with pytest.raises(AssertionError, match="input 0"):
            testing.check_gradients(wrong, x)


def test_one_wrong_row_of_a_larger_tensor_is_caught(rng):
    x = random_tensor(rng, [300, 300], 1)
    for row in (0, 299, 300, 599):
        with pytest.raises(AssertionError, match="input 0"):
            testing.check_gradients(Planted(row, 2), x)


def test_the_cotangent_is_not_an_input_drawn_from_the_same_seed(x):
    """A normalised row has no slope along itself, so that cotangent would give every element a zero gradient."""
    with pytest.raises(AssertionError, match="failed for the gradient of input 0"):
        testing.check_gradients(lambda x: (y := Planted(..., 2)(x)) / ops.sqrt(ops.sum(y * y, -1, keepdims=True)), x)


@pytest.mark.parametrize("check", [testing.check_gradients, testing.check_parity])
@pytest.mark.parametrize("name", ["rtol", "atol"])
def test_a_negative_tolerance_is_refused(check, name, x):
    with pytest.raises(ValueError, match=f"{name} must be between"):
        check(ops.tanh, x, **{name: -1})


def test_tolerances_can_be_set(x):
    for tolerance in ({"rtol": 0.01}, {"atol": 0.01}):
        assert "input 0" in str(testing.check_gradients(Planted((3, 2)), x, **tolerance))


def test_a_random_function_is_called_random(x):
    with pytest.raises(AssertionError, match="random"):
        testing.check_gradients(nn.Dropout(0.5), x)


def test_float32_is_checked_in_float64_with_whatever_the_function_holds(x):
    checked, unchecked, constant = nn.Dense(3, "tanh"), nn.Dense(3), np.float32([0.1, 2, 3])
    report = testing.check_gradients(lambda x: unchecked(checked(x)) * constant, x, parameters=checked, rtol=1e-7)
    assert all(name in str(report) for name in ("input 0", "weight", "bias"))
    assert checked(x).dtype == unchecked(x).dtype == np.float32


@pytest.mark.parametrize("factor", [1, 2], ids=["passing", "failing"])
def test_the_model_and_inputs_are_left_as_found(factor, x):
    model = nn.Sequential(nn.Dense(3), Planted(0, factor), nn.Dense(2).freeze())
    ops.sum(model(x)).backward()
    pending = model(x)

    def snapshot():
        tensors = [x, model(x), *model.parameters(), model[0].weight.grad]
        return [(each.numpy().tobytes(), each.dtype, each.requires_grad) for each in tensors]

    before = snapshot()
    try:
        testing.check_gradients(model, x)
        assert factor == 1
    except AssertionError as error:
        assert "check_gradients" in str(error) and factor == 2
    assert snapshot() == before
    ops.sum(pending).backward()


def test_later_random_draws_are_not_disturbed(x):
    expected = ops.bernoulli_like(x, 0.5).numpy()
    sk.seed(0)
    testing.check_gradients(ops.tanh, x)
    assert_same_bits(ops.bernoulli_like(x, 0.5).numpy(), expected)


@pytest.mark.parametrize(
    "check",
    [
        lambda x: testing.check_gradients(ops.tanh, x[:0]),
        lambda x: testing.check_gradients(ops.tanh, x > 0),
        lambda x: testing.check_gradients(ops.argmax, x),
        lambda x: testing.check_gradients(lambda x: x.numpy(), x),
    ],
    ids=["no rows", "no floating input", "no floating output", "no tensor"],
)
def test_it_raises_when_nothing_was_compared(check, x):
    with pytest.raises(AssertionError, match="nothing was compared"):
        check(x)
