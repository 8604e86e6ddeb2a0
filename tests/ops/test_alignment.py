"""CRF, CTC and edit distance at their edges: against enumeration, and against PyTorch on long sequences."""

import itertools

import numpy as np
import pytest

import references
import seqkit as sk
from seqkit import nn, ops, testing
from support import assert_same_bits, random_tensor


@pytest.mark.parametrize("forbidden", [0.0, -1e4, -np.inf])
def test_crf_against_every_path(forbidden, device, rng):
    emission, transition = rng.standard_normal((5, 3)), rng.standard_normal((5, 3))
    transition[0, 1] += forbidden
    transition[2:, 2] += forbidden  # nothing leads to tag 2
    emission[3, 0] += forbidden
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    scores = np.array([references.path_score(emission, transition, path) for path in paths])
    label, probabilities = paths[scores.argsort()[-3]], np.exp(scores - np.logaddexp.reduce(scores))

    x, weights = (sk.LoDTensor(a, n, requires_grad=True, device=device) for a, n in ((emission, [5]), (transition, [])))
    (loss := ops.linear_chain_crf(x, weights, label)).backward()
    assert loss.item() == pytest.approx(-np.log(np.sort(probabilities)[-3]), rel=1e-12)
    marginals = np.tensordot(probabilities, np.eye(3)[paths], 1)
    np.testing.assert_allclose(x.grad.numpy(), marginals - np.eye(3)[label], atol=1e-12)
    assert np.isfinite(weights.grad.numpy()).all()
    assert ops.crf_decoding(x, weights).numpy().ravel().tolist() == paths[scores.argmax()].tolist()


def test_crf_with_more_tags_than_threads_and_more_sequences_than_partial_sums(device, rng):
    for tags, lengths in [(1, [3]), (17, [2, 0, 1] * 45), (131, [3, 1])]:
        x, transition = random_tensor(rng, lengths, tags, dtype=np.float64), rng.standard_normal((tags + 2, tags))
        label = sk.LoDTensor(rng.integers(0, tags, sum(lengths)), lengths)
        pairs = list(zip(x.to_sequences(), label.to_sequences(), strict=True))
        expected = np.concatenate([references.crf_loss(s, transition, y) for s, y in pairs])
        np.testing.assert_allclose(
            ops.linear_chain_crf(x.to(device), transition, label.to(device)), expected, atol=1e-11
        )
        best = np.concatenate([references.viterbi(s, transition) for s, _ in pairs])
        assert_same_bits(ops.crf_decoding(x.to(device), transition), best)
        if device == "cpu":
            testing.check_gradients(ops.linear_chain_crf, x, transition, label)
        else:
            testing.check_parity(ops.linear_chain_crf, x, transition, label, devices=["cpu", device], paths="auto")


def test_a_long_confident_crf_keeps_its_small_loss_in_float32(rng):
    label = rng.integers(0, 4, 20_000)
    emission, transition = (np.eye(4)[label] * 20 + 100).astype("f"), np.zeros((6, 4), "f")
    loss = ops.linear_chain_crf(sk.LoDTensor(emission, [20_000]), transition, label).item()
    assert loss == pytest.approx(20_000 * np.log1p(3 * np.exp(-20)), rel=0.05)  # 1.2e-4, from scores of 2.4e6


def test_ctc_against_every_path(device, rng):
    logits = rng.standard_normal((5, 3))
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    spelt = {}
    for path in itertools.product(range(3), repeat=5):
        label = tuple(token for token, _ in itertools.groupby(path) if token != 1)
        spelt[label] = spelt.get(label, 0) + p[range(5), path].prod()
    x = sk.LoDTensor.from_sequences([logits] * len(spelt), device=device)
    losses = ops.ctc_loss(x, sk.LoDTensor.from_sequences(list(spelt), device=device), blank=1)
    np.testing.assert_allclose(losses.numpy()[:, 0], -np.log(list(spelt.values())), rtol=1e-12)


@pytest.mark.parametrize("blank", [0, 5])
def test_ctc_matches_pytorch_where_probabilities_would_underflow(blank, device, rng):
    torch = pytest.importorskip("torch")
    frames, tokens = [300, 7, 150], [100, 0, 70]
    x = random_tensor(rng, frames, 6, dtype=np.float64).numpy() * 4 + 12 * np.eye(6)[blank]
    labels, dy = (rng.integers(1, 6, sum(tokens)) + blank) % 6, rng.standard_normal((3, 1))
    ours, theirs = sk.LoDTensor(x, frames, requires_grad=True, device=device), torch.tensor(x, requires_grad=True)
    (losses := ops.ctc_loss(ours, sk.LoDTensor(labels, tokens, device=device), blank)).backward(dy)
    padded = torch.nn.utils.rnn.pad_sequence(theirs.log_softmax(1).split(frames))
    expected = torch.nn.functional.ctc_loss(padded, torch.tensor(labels), frames, tokens, blank, "none")
    expected.backward(torch.tensor(dy[:, 0]))
    np.testing.assert_allclose(losses.numpy()[:, 0], expected.detach(), rtol=1e-12)
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, atol=1e-10)


@pytest.mark.parametrize(("zero_infinity", "impossible"), [(False, np.inf), (True, 0)])
def test_a_ctc_label_that_cannot_fit(zero_infinity, impossible, device):
    x = sk.LoDTensor(np.zeros((4, 3)), [2, 0, 2, 0], requires_grad=True, device=device)
    losses = ops.ctc_loss(x, sk.LoDTensor([1, 1, 2, 1, 2], [2, 1, 2, 0], device=device), zero_infinity=zero_infinity)
    np.testing.assert_allclose(losses.numpy()[:, 0], [impossible, impossible, np.log(9), 0])
    losses.backward(np.ones((4, 1)))
    np.testing.assert_allclose(x.grad.numpy() * 3, [[0, 0, 0], [0, 0, 0], [1, -2, 1], [1, 1, -2]])


@pytest.mark.parametrize("loss", [ops.ctc_loss, lambda x, y: nn.CRF()(x, y)], ids=["ctc", "crf"])
def test_nan_stays_in_its_sequence(loss, device, rng):
    data = rng.standard_normal((6, 3))
    data[2, 1] = np.nan
    x = sk.LoDTensor(data, [2, 2, 2], requires_grad=True, device=device)
    (losses := loss(x, sk.LoDTensor([1, 2] * 3, [2, 2, 2], device=device))).backward(np.ones((3, 1)))
    assert np.isnan(losses.numpy()[:, 0]).tolist() == [False, True, False]
    assert [np.isnan(s).any() for s in x.grad.to_sequences()] == [False, True, False]


@pytest.mark.parametrize("loss", [ops.ctc_loss, lambda x, y: nn.CRF()(x, y)], ids=["ctc", "crf"])
def test_labels_that_change_before_backward_do_no_harm(loss, rng):
    gradients = []
    for later in (1, 10**12):
        x, labels = random_tensor(np.random.default_rng(0), [2], 3, requires_grad=True), np.array([1, 2])
        y = loss(x, sk.LoDTensor(labels, [2]))
        labels[0] = later
        y.backward()
        gradients.append(x.grad)
    assert_same_bits(*gradients)


def test_an_empty_reference_counts_as_length_one(device):
    hyp, ref = sk.LoDTensor([4, 5, 1, 2, 3], [2, 0, 3], device=device), sk.LoDTensor([1, 3], [0, 0, 2], device=device)
    assert_same_bits(ops.edit_distance(hyp, ref), np.array([[2], [0], [0.5]], "f"))


def test_a_decoder_refuses_nan(device):
    scores, moves = np.zeros((3, 2)), np.zeros((4, 2))
    clean = sk.LoDTensor(scores.copy(), [1, 2], device=device)
    scores[2, 1] = np.nan
    spoilt = sk.LoDTensor(scores, [1, 2], device=device)
    with pytest.raises(ValueError, match="crf_decoding: emission holds NaN"):
        ops.crf_decoding(spoilt, moves)
    with pytest.raises(ValueError, match="crf_decoding: transition holds NaN"):
        ops.crf_decoding(clean, moves + np.array([0, np.nan]))
    with pytest.raises(ValueError, match="ctc_greedy_decoder: x holds NaN"):
        ops.ctc_greedy_decoder(spoilt)
