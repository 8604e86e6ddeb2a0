"""A row that is all minus infinity gets zero gradient, and leaves the others' as it is."""

import numpy as np
import pytest
from scipy import special

import seqkit as sk
from seqkit import nn, ops

INF = np.inf
SCORES = np.array([[-INF, -INF, -INF], [1, -INF, 2], [-INF, -INF, -INF]])
COTANGENT = np.array([[1.0, 2, 3], [4, 0, 6], [0, 0, 0]])
P, DY = special.softmax(SCORES[1]), COTANGENT[1]
OPS = {  # op, what it gives for an impossible row, and the gradient of the middle row
    "logsumexp": (lambda x: ops.logsumexp(x, keepdims=True), -INF, P * DY[0]),
    "softmax": (ops.softmax, np.nan, P * (DY - P @ DY)),
    "log_softmax": (ops.log_softmax, np.nan, DY - P * DY.sum()),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, ops.zeros_like(x[:, 0]).astype("int64")),
        np.nan,
        (P - [1, 0, 0]) * DY[0],
    ),
}


def in_a_loop(op, x, path):
    """`op` of each step of `x`, between a memory and its update."""
    with (rnn := sk.DynamicRNN(path=path)).block():
        step, h = rnn.step_input(x), rnn.memory(shape=[1])
        y = op(step + (ops.sequence_expand_as(h, step) if len(x.lod()) > 1 else h))
        unchanged = ops.where(y[:, :1] > 1e30, y[:, :1], 0)
        rnn.update_memory(h, ops.sequence_pool(unchanged, "sum") if len(x.lod()) > 1 else unchanged)
        rnn.output(y)
    return rnn()


@pytest.mark.parametrize("path", [None, "batch", "sequence", "reference"])
@pytest.mark.parametrize(("op", "value", "gradient"), OPS.values(), ids=OPS)
def test_along_the_last_axis(op, value, gradient, path, device):
    x = sk.LoDTensor(SCORES, [3], requires_grad=True, device=device)
    y = in_a_loop(op, x, path) if path else op(x)
    y.backward(COTANGENT[:, : y.shape[1]])
    np.testing.assert_array_equal(y.numpy()[[0, 2]], value)
    np.testing.assert_allclose(x.grad.numpy(), [[0, 0, 0], gradient, [0, 0, 0]], rtol=1e-12)


@pytest.mark.parametrize("path", [None, "batch", "sequence", "reference"])
def test_down_a_sequence(path, device):
    x = sk.LoDTensor(SCORES.reshape(9, 1), [[4], [3, 0, 3, 3]], requires_grad=True, device=device)
    y = in_a_loop(ops.sequence_softmax, x, path) if path else ops.sequence_softmax(x)
    y.backward(COTANGENT.reshape(9, 1))
    np.testing.assert_allclose(x.grad.numpy().reshape(3, 3), [[0, 0, 0], OPS["softmax"][2], [0, 0, 0]], rtol=1e-12)


@pytest.mark.parametrize("path", [None, "batch"])
@pytest.mark.parametrize(("kind", "gradient"), [("max", [1, 0]), ("average", [0.5, 0.5]), ("last", [0, 1])])
def test_pools_pass_minus_infinity_on_as_any_number(kind, gradient, path, device):
    def pool(rows):
        return ops.sequence_pool(rows, kind)

    x = sk.LoDTensor(np.full((2, 1), -INF), [[1], [2]], requires_grad=True, device=device)
    with (rnn := sk.DynamicRNN(path=path or "auto")).block():
        step, h = rnn.step_input(x), rnn.memory(shape=[1])
        rnn.update_memory(h, pool(step + ops.sequence_expand_as(h, step)))
    (y := rnn.final(h) if path else pool(x)).backward()
    assert (y.item(), x.grad.numpy().ravel().tolist()) == (-INF, gradient)


@pytest.mark.parametrize("op", [ops.logsumexp, ops.softmax, ops.log_softmax])
def test_nan_is_not_taken_for_an_impossible_row(op, device):
    x = sk.LoDTensor([[-INF, np.nan], [np.nan, -INF]], requires_grad=True, device=device)
    ops.sum(op(x)).backward()
    assert np.isnan(x.grad.numpy()).all()


def test_a_forward_algorithm_with_states_that_cannot_be_reached_yet(path, device, rng):
    """From state 0, each step stays or moves on by one. So three steps to state 2 stay once: first, second or last."""
    allowed = np.where(np.eye(4) + np.eye(4, k=-1), 0, -INF)  # [to, from]
    moves, emissions = nn.Parameter(allowed, device=device), rng.standard_normal((3, 4))
    x = sk.LoDTensor(emissions, [3], requires_grad=True, device=device)
    with (rnn := sk.DynamicRNN(path=path)).block():
        step, alpha = rnn.step_input(x), rnn.memory(init=np.array([[0, -INF, -INF, -INF]]))
        rnn.update_memory(alpha, ops.logsumexp(alpha[:, None] + moves) + step)
    rnn.final(alpha)[:, 2].backward()
    paths = np.eye(4)[[[0, 1, 2], [1, 1, 2], [1, 2, 2]]]
    shares = special.softmax((paths * emissions).sum((1, 2)))
    np.testing.assert_allclose(x.grad.numpy(), np.tensordot(shares, paths, 1), rtol=1e-12)
    np.testing.assert_allclose(moves.grad.numpy().sum(), 3, rtol=1e-12)


def test_a_crf_sequence_with_no_path_adds_nothing_to_the_transitions_gradient(device, rng):
    emissions, moves = rng.standard_normal((5, 3)), rng.standard_normal((5, 3))
    emissions[3] = -INF

    def gradients(lengths):
        x = sk.LoDTensor(emissions[: sum(lengths)], lengths, requires_grad=True, device=device)
        transition = nn.Parameter(moves, device=device)
        ops.sum(ops.linear_chain_crf(x, transition, np.zeros(sum(lengths), int))).backward()
        return x.grad.numpy(), transition.grad.numpy()

    (dx, d_moves), (dx_alone, d_moves_alone) = gradients([2, 0, 3]), gradients([2])
    np.testing.assert_array_equal(dx, np.vstack([dx_alone, np.zeros((3, 3))]))
    np.testing.assert_array_equal(d_moves, d_moves_alone)


@pytest.mark.parametrize(("zero_infinity", "loss"), [(False, INF), (True, 0)])
def test_a_ctc_frame_that_allows_no_class_makes_its_label_impossible(zero_infinity, loss, device):
    """The other sequence spells [1] in two frames of even odds: as 11, 01 or 10."""
    scores = [[0, 0], [-INF, -INF], [0, 0], [0, 0], [0, 0]]
    x = sk.LoDTensor(np.array(scores, float), [3, 2], requires_grad=True, device=device)
    y = ops.ctc_loss(x, sk.LoDTensor([1, 1], [1, 1], device=device), zero_infinity=zero_infinity)
    ops.sum(y).backward()
    np.testing.assert_allclose(y.numpy().ravel(), [loss, -np.log(3 / 4)], rtol=1e-12)
    np.testing.assert_allclose(x.grad.numpy(), [[0, 0]] * 3 + [[1 / 6, -1 / 6]] * 2, rtol=1e-12)
