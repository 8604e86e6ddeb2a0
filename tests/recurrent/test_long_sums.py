"""Sums over a loop's steps, and over rows within a step, are as accurate at any length.

Terms are equal, so that their rounding errors add up.
"""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import differentiate, normal, scan
from seqkit import nn, ops
from support import assert_long_sum, assert_same_bits, many_terms, repeated_rows

ROW = np.float32([0.1, 0.7, 1.3])
EXACT = ROW.astype(float)


@pytest.fixture
def terms(device):
    return many_terms(device)


def zeros(*shape, lengths=None, device):
    return sk.LoDTensor(np.zeros(shape, "f"), lengths, requires_grad=True, device=device)


def in_loop(h, *terms):
    """The sum of `terms`, which are zeros, computed within the loop; and with a slope of 1 for each."""
    return ops.tanh(sum(terms, h * 0))


@pytest.mark.parametrize("sequences", [1, 1000])
@pytest.mark.parametrize("path", ["batch", "sequence"])
def test_the_gradients_of_what_all_steps_share(path, sequences, terms, device):
    x = repeated_rows(ROW, [terms // sequences] * sequences, device)
    weight, bias, shift, scalar = (zeros(*shape, device=device) for shape in [(3, 3), (3,), (3,), ()])
    y, _ = scan(lambda row, h: in_loop(h, in_loop(h, row @ weight + bias), shift, scalar) * row, x, 3, path=path)
    ops.sum(y).backward()
    assert_long_sum(weight.grad, terms * np.outer(EXACT, EXACT))
    assert_long_sum(bias.grad, terms * EXACT)
    assert_long_sum(shift.grad, terms * EXACT)
    assert_long_sum(scalar.grad, terms * EXACT.sum())


def test_the_gradients_of_what_all_steps_share_op_by_op():
    steps, weight, bias = 2000, zeros(3, 3, device="cpu"), zeros(3, device="cpu")
    x = repeated_rows(ROW, [steps], "cpu")
    ops.sum(scan(lambda row, h: in_loop(h, row @ weight + bias) * row, x, 3, path="reference")[0]).backward()
    assert_long_sum(weight.grad, steps * np.outer(EXACT, EXACT))
    assert_long_sum(bias.grad, steps * EXACT)


def test_the_gradient_of_a_table_that_a_loop_looks_up(terms, device):
    x, table = repeated_rows(ROW, [terms], device), zeros(2, 3, device=device)
    y, _ = scan(lambda row, h: ops.tanh(ops.embedding(ops.argmax(h), table)) * row, x, 3)
    ops.sum(y).backward()
    assert_long_sum(table.grad, [terms * EXACT, 0 * EXACT])


def static_gradients(lengths, path, device):
    """Of static rows that the loop uses, of static sequences, and of static rows whose use is hoisted."""

    def step(row, h, single, run, early):
        pooled = ops.sequence_pool(ops.tanh(run + ops.sequence_expand_as(h * 0, run)), "sum")
        return in_loop(h, single, pooled) * row + ops.tanh(early * row)

    count = len(lengths)
    statics = [zeros(count * (n or 1), 3, lengths=n and [n] * count, device=device) for n in (None, 2, None)]
    ops.sum(scan(step, repeated_rows(ROW, lengths, device), 3, statics=statics, path=path)[0]).backward()
    return [x.grad.numpy().reshape(count, -1, 3) for x in statics]


@pytest.mark.parametrize("path", ["batch", "sequence"])
def test_the_gradients_of_static_inputs(path, terms, device):
    for gradient in static_gradients([terms, 5], path, device):
        assert_long_sum(gradient, np.broadcast_to(np.outer([terms, 5], EXACT)[:, None], gradient.shape))


def test_the_gradients_of_static_inputs_op_by_op():
    lengths = list(range(1500, 0, -100))
    for gradient in static_gradients(lengths, "reference", "cpu"):
        assert_long_sum(gradient, np.broadcast_to(np.outer(lengths, EXACT)[:, None], gradient.shape))


def test_pools_over_a_long_static_input_and_their_gradients(path, terms, device):
    def step(row, h, source):
        return ops.sequence_pool(source * ops.sequence_expand_as(h, source) * scale, "sum")

    scale, h = (sk.LoDTensor(np.ones(shape, "f"), requires_grad=True, device=device) for shape in [(3,), (1, 3)])
    x, source = repeated_rows(ROW, [1], device), repeated_rows(ROW, [terms], device)
    y, _ = scan(step, x, h, statics=[source], path=path)
    ops.sum(y).backward()
    for total in (y, h.grad, scale.grad):
        assert_long_sum(total.numpy().ravel(), terms * EXACT)


def test_a_softmax_over_a_long_static_input(terms, device):
    def step(row, h, source):
        return ops.sequence_pool(ops.sequence_softmax(source + ops.sequence_expand_as(h, source)) * source, "sum")

    source = np.tile(ROW, (terms, 1))
    source[0] += 1
    statics, powers = [sk.LoDTensor(source, [terms], device=device)], np.exp(source.astype(float))
    y, _ = scan(step, repeated_rows(ROW, [1], device), 3, statics=statics)
    assert_long_sum(y, [(powers * source).sum(0) / powers.sum(0)])


def test_a_sum_along_a_wide_row_and_the_gradient_of_a_broadcast(terms, device):
    x, h = repeated_rows(np.full(terms, ROW[0]), [1], device), repeated_rows(np.ones(1, "f"), [1], device)
    y, _ = scan(lambda row, h: ops.sum(row * h, 1, keepdims=True), x, h)
    ops.sum(y).backward()
    assert_long_sum(y, [[terms * EXACT[0]]])
    assert_long_sum(h.grad, [[terms * EXACT[0]]])


def test_a_deep_product_in_a_loop(terms, device):
    x, h = repeated_rows(np.full(terms, ROW[0]), [1, 1], device), repeated_rows(np.ones(1, "f"), [1, 1], device)
    weight = nn.Parameter(np.ones((terms, 1), "f"), device=device)
    assert_long_sum(scan(lambda row, h: (row * h) @ weight, x, h)[0], [[terms * EXACT[0]]] * 2)


def test_gradients_op_by_op_are_the_same_bits_whenever_other_sequences_end(rng):
    def step(row, h, source):
        return ops.tanh(ops.top_k(h, 5)[0] * source + h * row + source * 0.3)

    def gradients(count):
        x, h, source = inputs = [sk.LoDTensor(each[:count], requires_grad=True) for each in batch]
        y, _ = scan(step, x, h, statics=[source])
        return differentiate(y, inputs, [dy[: y.shape[0]]]).gradients

    batch = [normal(rng, [5], [70, 3, 9, 50, 100], dtype="f"), *(normal(rng, [5, 5], dtype="f") for _ in "hs")]
    dy = rng.standard_normal(batch[0].shape, "f")
    for alone, together in zip(gradients(1), gradients(5), strict=True):
        assert_same_bits(alone, together[: len(alone)])
