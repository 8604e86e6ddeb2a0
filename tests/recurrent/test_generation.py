"""Blocks with `max_steps` and no step input."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import assert_matches_numpy, normal, softmax
from seqkit import ops
from support import assert_same_bits


def count_down(start, max_steps, path, device, stop=True):
    rnn = sk.DynamicRNN(max_steps=max_steps, path=path)
    with rnn.block():
        n = rnn.memory(init=sk.LoDTensor(np.array(start, np.int64).reshape(-1, 1), device=device))
        rnn.update_memory(n, n - 1)
        rnn.output(ops.concat([rnn.record(n), rnn.step_idx]))
        if stop:
            rnn.stop_when(n == 1)
    return rnn, n


@pytest.mark.parametrize(
    ("start", "max_steps", "stop", "lengths"),
    [
        ([2, 9, 1, 4], 4, True, [2, 4, 1, 4]),
        ([2, 1], 3, False, [3, 3]),
        ([2, 1], 0, True, [0, 0]),
        ([], 3, True, []),
    ],
)
def test_a_sequence_ends_after_its_condition_holds_or_at_max_steps(start, max_steps, stop, lengths, path, device):
    rnn, n = count_down(start, max_steps, path, device, stop)
    assert rnn().recursive_sequence_lengths() == [lengths]
    assert rnn().numpy().tolist() == [[s - t, t] for s, count in zip(start, lengths, strict=True) for t in range(count)]
    assert_same_bits(rnn.final(n), (np.array(start, np.int64) - np.array(lengths, np.int64))[:, None])


def test_recorded_steps_are_ranked_by_the_generated_lengths(path, device):
    rnn, n = count_down([2, 3, 1], 5, path, device)
    assert [step.numpy()[:, 0].tolist() for step in rnn.steps(n)] == [[3, 2, 1], [2, 1], [1]]


def test_a_static_input_alone_defines_the_batch(path, device):
    rnn = sk.DynamicRNN(max_steps=3, path=path)
    with rnn.block():
        limit = rnn.static_input(sk.LoDTensor(np.array([[1], [7], [0]]), device=device))
        rnn.stop_when(rnn.step_idx >= limit)
        rnn.output(limit)
    assert [each[:, 0].tolist() for each in rnn().to_sequences()] == [[1, 1], [7, 7, 7], [0]]


def test_greedy_decoding_with_attention_and_its_gradients(path, device, rng):
    h0, source = normal(rng, [8, 3], device=device), normal(rng, [3], [3, 1, 0, 2, 4, 1, 2, 5], device=device)
    table, head = normal(rng, [4, 3], device=device), normal(rng, [3, 4], device=device)
    rnn = sk.DynamicRNN(max_steps=6, path=path)
    with rnn.block():
        s, h = rnn.static_input(source), rnn.memory(init=h0)
        token = rnn.memory(init=sk.LoDTensor(np.ones((8, 1), np.int64), device=device))
        share = ops.sequence_softmax(ops.sum(s * ops.sequence_expand_as(h, s), axis=1, keepdims=True))
        new_h = ops.tanh(ops.embedding(token, table) - h + ops.sequence_pool(s * share, "sum"))
        logits = new_h @ head
        new_token = ops.argmax(logits, keepdims=True)
        rnn.update_memory(h, new_h)
        rnn.update_memory(token, new_token)
        rnn.stop_when(new_token == 0)
        rnn.output(new_token, logits, share)

    def one_sequence(h, s, table, head):
        tokens, logits, shares = [[1]], [], []
        while len(logits) < 6 and tokens[-1] != [0]:
            share = softmax(s @ h)
            h = np.tanh(table[tokens[-1][0]] - h + share @ s)
            logits.append(h @ head)
            tokens.append([logits[-1].argmax()])
            shares.extend(share[:, None])
        return tokens[1:], logits, shares, [h]

    (lengths,) = rnn()[0].recursive_sequence_lengths()
    assert min(lengths) < max(lengths) == 6, "some sequences should stop early and others run out of steps"
    assert_matches_numpy([rnn(), rnn.final(h)], one_sequence, [h0, source], {"table": table, "head": head})
