import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from support import assert_same_bits, random_tensor


def listed(*arguments, **options):
    return [batch.tolist() for batch in sk.data.batches(*arguments, **options)]


def test_batches_in_order():
    lengths = [3, 0, 2, 9, 1, 1, 1, 4]
    assert listed(lengths, 3, shuffle=False) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert listed(lengths, max_rows=5, shuffle=False) == [[0, 1, 2], [3], [4, 5, 6], [7]]
    assert listed(lengths, 2, max_rows=5, shuffle=False) == [[0, 1], [2], [3], [4, 5], [6, 7]]
    assert listed(lengths, 4, shuffle=False, bucket=True) == [[1, 4, 5, 6], [2, 0, 7, 3]]
    assert listed([], 2) == [] and listed([0, 0], max_rows=1, shuffle=False) == [[0, 1]]


def test_a_tensor_is_batched_by_the_rows_of_its_outermost_sequences():
    x = sk.LoDTensor(np.ones(9), [[2, 0, 1, 1], [2, 2, 1, 4]])
    assert listed(x, max_rows=5, shuffle=False) == [[0, 1, 2], [3]]
    assert listed(sk.LoDTensor([3, 5, 2]), max_rows=4, shuffle=False) == [[0], [1], [2]]


@pytest.mark.parametrize("bucket", [False, True])
def test_shuffled_epochs_differ_cover_everything_and_repeat(bucket, rng):
    lengths = rng.integers(0, 30, 500)
    first, second = (listed(lengths, max_rows=200, bucket=bucket) for _ in range(2))
    assert set(map(frozenset, first)) != set(map(frozenset, second))
    assert np.sort(np.concatenate(first)).tolist() == list(range(500))
    assert max(lengths[batch].sum() for batch in first) <= 200
    assert (np.median([np.ptp(lengths[batch]) for batch in first]) <= 1) == bucket
    assert not (np.diff([lengths[batch].max() for batch in first]) >= 0).all()
    sk.seed(0)
    assert listed(lengths, max_rows=200, bucket=bucket) == first
    assert listed(lengths, 9, bucket=bucket, seed=4) == listed(lengths, 9, bucket=bucket, seed=4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2],), ValueError, "give batch_size"),
        (([1, -2], 2), ValueError, "cannot be negative"),
        (([1.5], 2), TypeError, "must hold integers"),
        ((100, 2), ValueError, "one number for each sequence"),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        sk.data.batches(*arguments)


def test_a_state_carried_through_chunks_gives_the_bits_of_one_run(device, rng):
    x, layer, state, pieces = random_tensor(rng, [7, 0, 2, 3], 3).to(device), nn.GRU(4), None, []
    for chunk in sk.data.chunks(x, 3):
        y, state = layer.run(chunk, state)
        pieces.append(y)
    assert [y.recursive_sequence_lengths() for y in pieces] == [[[3, 0, 2, 3]], [[3, 0, 0, 0]], [[1, 0, 0, 0]]]
    for got, expected in zip((ops.sequence_concat(pieces), state), layer.run(x), strict=True):
        assert_same_bits(got, expected)
