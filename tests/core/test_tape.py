"""Recording and replaying eager computations."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from support import assert_same_bits


@pytest.fixture
def x(device):
    return sk.LoDTensor([1.0, 2.0, 3.0], [2, 0, 1], requires_grad=True, device=device)


def gradient(x):
    return x.grad.numpy().tolist()


def test_gradients_accumulate_until_zero_grad(x):
    assert x.grad is None
    loss = ops.sum(x * x)
    loss.backward()
    first = x.grad
    loss.backward()
    assert (gradient(x), first.numpy().tolist(), x.grad.lod()) == ([4, 8, 12], [2, 4, 6], x.lod())
    x.zero_grad()
    ops.sum(x).backward()
    assert gradient(x) == [1, 1, 1]


def test_a_cotangent_may_be_broadcast_and_is_not_kept(x):
    number = np.float32([2])
    (x + 1).backward(np.broadcast_to(number, 3))
    whole = np.ones(3, np.float32)
    x.backward(whole)
    number[:] = whole[:] = 0
    assert gradient(x) == [3, 3, 3]


def test_gradients_flow_through_changes_of_lod_dtype_and_device(x):
    y = x.with_lengths([1, 2]).astype("float64").to("cpu")
    ops.sum(ops.sequence_pool(y, "last")).backward()
    assert_same_bits(x.grad.numpy(), np.float32([1, 0, 1]))
    assert x.grad.lod() == x.lod()


def test_two_gradients_share_no_writable_memory(x):
    other = sk.LoDTensor(x, requires_grad=True)
    ops.sum(x + other).backward()
    with contextlib.suppress(ValueError):  # a read-only array is as good as a separate one
        other.grad.numpy()[:] = 0
    assert gradient(x) == [1, 1, 1]


def test_detach_cuts_the_tape(x):
    ops.sum(x * x.detach()).backward()
    assert gradient(x) == [1, 2, 3]


def test_no_grad_nests_decorates_and_ends_after_an_error(x):
    with pytest.raises(KeyError), sk.no_grad():
        with sk.no_grad():
            pass
        inside = x * 2
        raise KeyError
    double = sk.no_grad()(lambda: x * 2)
    assert [y.requires_grad for y in (inside, double(), double(), x * 2)] == [False, False, False, True]


def test_second_derivatives_raise(x):
    ops.sum(x * x).backward()
    with pytest.raises(ValueError, match="second derivative"):
        ops.sum(x.grad * x).backward()
    assert gradient(x) == [2, 4, 6]


def test_backward_after_a_parameter_changed_raises_and_adds_nothing(x):
    weight = nn.Parameter(2.0, device=x.device)
    loss = ops.sum(x * weight + x)
    weight.assign(3.0)
    with pytest.raises(ValueError, match="changed"):
        loss.backward()
    assert x.grad is None and weight.grad is None


def test_a_deep_graph_meets_no_recursion_limit(x):
    y = x
    for _ in range(10_000):
        y = y + x
    ops.sum(y).backward()
    del y
    assert gradient(x) == [10_001] * 3


def test_a_value_used_twice_is_visited_once(x):
    y = x
    for _ in range(100):
        y = y + y
    ops.sum(y).backward()
    assert gradient(x) == [2.0**100] * 3


def test_a_graph_is_freed_with_its_last_tensor_without_the_cycle_collector(x):
    gc.disable()
    try:
        hidden = x + 1
        loss, alive = ops.sum(ops.tanh(hidden * hidden)), weakref.ref(hidden)
        loss.backward()
        del hidden, loss
        assert alive() is None
    finally:
        gc.enable()


BAD = {
    "needs a cotangent": lambda x: x.backward(),
    "shape": lambda x: x.backward(np.ones((3, 1))),
    "LoD": lambda x: x.backward(x.with_lengths([3])),
    "requires a gradient": lambda x: ops.sum(x.detach()).backward(),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_backward_is_refused(words, x):
    with pytest.raises(ValueError, match=words):
        BAD[words](x)


def test_one_no_grad_object_can_be_entered_again():
    x, block = sk.LoDTensor([1.0], requires_grad=True), sk.no_grad()
    with block:
        with block:
            assert not (x * 2).requires_grad
        assert not (x * 2).requires_grad
    assert (x * 2).requires_grad
