"""A block gives the same bits under `no_grad`, although its loop then saves nothing and so is fused differently."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import flatten, normal, scan
from seqkit import ops
from support import assert_same_bits


def assert_same_without_gradients(run):
    with sk.no_grad():
        plain = flatten(run())
    for got, expected in zip(plain, flatten(run()), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("width", [12, 37, 100])
def test_with_memories_of_mixed_dtypes(width, rng, device):
    def step(row, h, other):
        total = ops.sum(h * row, 1, keepdims=True)
        return ops.tanh(row + total), ops.tanh(other * total.astype("float64"))

    x, h = normal(rng, [width], [5, 2], dtype="f", device=device), normal(rng, [2, width], dtype="f", device=device)
    other = normal(rng, [2, width], device=device)
    assert_same_without_gradients(lambda: scan(step, x, h, other))


def test_with_no_grad_inside_the_block(rng, device):
    def step(row, h):
        with sk.no_grad():
            frozen = h @ u + row @ w + bias
        return ops.tanh(frozen + row @ v)

    x = normal(rng, [5], [9, 4], dtype="f", device=device)
    u, v, w, bias = (normal(rng, shape, dtype="f", device=device) for shape in [[5, 5]] * 3 + [[5]])
    assert_same_without_gradients(lambda: scan(step, x, 5))
    y, _ = scan(step, x, 5)
    ops.sum(y).backward()
    assert u.grad is w.grad is bias.grad is None
    np.testing.assert_allclose(v.grad.numpy(), x.numpy().T @ (1 - y.numpy() ** 2), rtol=1e-5, atol=1e-6)
