"""The error of a sum does not grow with its length.

Terms are equal, or nearly: their rounding errors then add up, where those of random terms would mostly cancel.
"""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from seqkit_kernels.cpu import threads
from support import assert_long_sum, assert_same_bits, many_terms, repeated_rows

ROW = np.float32([0.1, 0.7, 1.3])
EXACT = ROW.astype(float)


@pytest.fixture
def terms(device):
    return many_terms(device)


def parameter(values, device):
    return nn.Parameter(np.float32(values), device=device)


def test_the_gradients_of_a_weight_and_a_bias(terms, device):
    weight, bias = parameter(np.ones((3, 3)), device), parameter(np.ones(3), device)
    (repeated_rows(ROW, [terms], device) @ weight + bias).backward(np.tile(ROW, (terms, 1)))
    assert_long_sum(weight.grad, terms * np.outer(EXACT, EXACT))
    assert_long_sum(bias.grad, terms * EXACT)


@pytest.mark.parametrize("rows", [255, 257, 2000, 8191, 8193, 33 * 8192 + 1])
def test_a_weight_gradient_on_both_sides_of_each_block(rows, rng):
    x, dy = (rng.uniform(1, 2, width).astype("f") for width in (19, 35))
    weight = parameter(np.ones((19, 35)), "cpu")
    (repeated_rows(x, [rows], "cpu") @ weight).backward(np.tile(dy, (rows, 1)))
    assert_long_sum(weight.grad, rows * np.outer(x.astype(float), dy))


def test_a_deep_product_and_the_input_gradient_of_a_wide_one(terms, device):
    deep, wide = parameter(np.tile(ROW, (terms, 1)), device), parameter(np.tile(ROW[:, None], terms), device)
    assert_long_sum(sk.LoDTensor(np.ones((2, terms), "f"), device=device) @ deep, [terms * EXACT] * 2)
    x = repeated_rows(ROW, [2], device)
    ops.sum(x @ wide).backward()
    assert_long_sum(x.grad, [terms * EXACT] * 2)


def test_the_gradient_of_an_embedding(terms, device):
    table, ids = parameter(np.ones((4, 3)), device), np.where(np.arange(terms) % 100, 2, 0)
    ops.embedding(sk.LoDTensor(ids, [terms], device=device), table).backward(np.tile(ROW, (terms, 1)))
    assert_long_sum(table.grad, np.outer(np.bincount(ids, minlength=4), EXACT))


def test_reductions_and_pools(terms, device):
    x = repeated_rows(ROW, [terms], device)
    assert_long_sum(ops.sum(x), terms * EXACT.sum())
    assert_long_sum(ops.mean(x, 0), EXACT)
    assert_long_sum(ops.sum(ops.transpose(sk.LoDTensor(x.numpy(), device=device)), 1), terms * EXACT)
    assert_long_sum(ops.sequence_pool(x, "sum"), [terms * EXACT])


def test_the_gradient_of_an_expanded_row(terms, device):
    x = sk.LoDTensor(ROW[None], requires_grad=True, device=device)
    ops.sequence_expand_as(x, repeated_rows(ROW, [terms], device)).backward(np.tile(ROW, (terms, 1)))
    assert_long_sum(x.grad, [terms * EXACT])


@pytest.mark.parametrize("pixels", [1, 100, 10_000])
def test_the_gradients_of_a_convolution(pixels, terms, device):
    layer, images = nn.Conv2D(3, 1).to(device), terms // pixels
    y = layer(sk.LoDTensor(np.tile(ROW[:, None, None], (images, 1, 1, pixels)), device=device))
    y.backward(np.tile(ROW[:, None, None], (images, 1, 1, pixels)))
    assert_long_sum(layer.weight.grad.numpy().reshape(3, 3), terms * np.outer(EXACT, EXACT))
    assert_long_sum(layer.bias.grad, terms * EXACT)


@pytest.mark.parametrize("sequences", [1, 5000])
def test_a_crf(sequences, terms, device):
    """With no transition scores, rows are independent. Large emissions make large totals, which round coarsely."""
    x = repeated_rows(ROW + 500, [terms // sequences] * sequences, device)
    transitions, moves = parameter(np.zeros((5, 3)), device), terms - sequences
    labels = sk.LoDTensor(np.zeros(terms, int), x.recursive_sequence_lengths(), device=device)
    (loss := ops.sum(ops.linear_chain_crf(x, transitions, labels))).backward()

    chosen, powers = np.eye(3)[0], np.exp((ROW + 500).astype(float) - 500)
    chances = powers / powers.sum()
    ends, pairs = sequences * (chances - chosen), moves * (np.outer(chances, chances) - np.outer(chosen, chosen))
    assert_long_sum(loss, -terms * np.log(chances[0]))
    assert_long_sum(x.grad, np.tile(chances - chosen, (terms, 1)))
    assert_long_sum(transitions.grad, [ends, ends, *pairs])


def test_ctc(terms, device):
    """The one token is so much less likely than a blank that it takes a single frame, and any frame as likely."""
    x = repeated_rows(np.float32([-500.1, -600.7, 0]), [terms], device)
    (loss := ops.ctc_loss(x, sk.LoDTensor([1], [1], device=device))).backward()
    blank, token, _ = x.numpy()[0].astype(float)
    assert_long_sum(loss, [[-(terms - 1) * blank - token - np.log(terms)]])
    assert_long_sum(x.grad.numpy()[:, [0, 2]], np.tile([1 / terms - 1, 1], (terms, 1)))


@pytest.mark.parametrize("uses", [32, 33, 65, 3000])
def test_a_tensor_with_many_uses_on_the_tape(uses, device):
    weight, row = parameter(np.zeros(3), device), sk.LoDTensor(ROW, device=device)
    shared = weight * 2
    ops.sum(ops.stack([each * row for _ in range(uses) for each in (weight, shared)])).backward()
    assert_long_sum(weight.grad, 3 * uses * EXACT)


def test_long_sums_are_the_same_bits_on_any_number_of_threads(rng):
    ids, dy = sk.LoDTensor(rng.integers(0, 50, 20_000), [20_000]), rng.standard_normal((20_000, 200), "f")
    images = rng.standard_normal((50, 2, 30, 30), "f")
    model, convolution = nn.Sequential(nn.Embedding(50, 40), nn.Dense(200)), nn.Conv2D(4, 3)

    def gradients(count):
        sk.set_num_threads(count)
        model.zero_grad(), convolution.zero_grad()
        model(ids).backward(dy)
        ops.sum(convolution(images)).backward()
        return np.concatenate([p.grad.numpy().ravel() for p in [*model.parameters(), *convolution.parameters()]])

    before = threads.pool().size
    try:
        for count in (2, 3, 5):
            assert_same_bits(gradients(count), gradients(1))
    finally:
        sk.set_num_threads(before)
