"""Axis 0 counts outermost sequences, or rows without a LoD."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import ops, testing
from support import assert_same_bits

NESTED = [[[0, 1], [2]], [], [[], [3, 4, 5]], [[6]]]
PLAIN = np.arange(24.0).reshape(4, 3, 2)
SELECTIONS = [slice(1, 3), slice(None, None, -1), slice(2, 2), slice(-2, 99), [3, 0, 0, -2], [], [True, False] * 2]


def as_lists(x):
    return [[s.tolist() for s in outer] for outer in x.to_sequences()]


@pytest.mark.parametrize("index", SELECTIONS, ids=str)
def test_selecting_sequences(index, device):
    x = sk.LoDTensor.from_sequences(NESTED, device=device)
    assert as_lists(x[index]) == [NESTED[i] for i in np.arange(4)[index]]


@pytest.mark.parametrize("index", [*SELECTIONS, 2, -1, (1, 2), (..., 0), None, (slice(1, 3), [2, 0])], ids=str)
def test_a_plain_tensor_is_indexed_like_an_array(index, device):
    assert_same_bits(sk.LoDTensor(PLAIN, device=device)[index].numpy(), PLAIN[index])


def test_a_single_index_drops_a_level(device):
    x = sk.LoDTensor.from_sequences(NESTED, device=device)
    assert [item.recursive_sequence_lengths() for item in x] == [[[2, 1]], [[]], [[0, 3]], [[1]]]
    assert (x[2][-1].lod(), x[2][-1].numpy().tolist(), x[2][-1][np.int64(1)].item()) == ([], [3, 4, 5], 4)


def test_a_tensor_can_be_the_index(device):
    x = sk.LoDTensor.from_sequences(NESTED, device=device)
    assert as_lists(x[sk.LoDTensor([[3], [0]], device=device)]) == [NESTED[3], NESTED[0]]


def test_batches_join_along_axis_0(device):
    x = sk.LoDTensor.from_sequences(NESTED, device=device)
    assert as_lists(ops.concat([x[2:], x[:0], x[:2]], 0)) == NESTED[2:] + NESTED[:2]


@pytest.mark.parametrize(
    "select",
    [lambda x: x[[2, 0, 2]], lambda x: x[2], lambda x: x[1:, :1], lambda x: ops.concat([x[2:], x], 0)],
    ids=["repeats", "one", "columns too", "joined"],
)
def test_gradients_return_to_the_selected_rows(select, device, rng):
    testing.check_gradients(select, sk.LoDTensor(rng.standard_normal((5, 2)), [2, 0, 3], device=device))


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *((index, IndexError) for index in (2, -3, [0, 2], (slice(None), 3), (0, 0, 0), [True])),
        *((index, TypeError) for index in (0.5, "a", [[0, 1]])),
        (None, ValueError),
    ],
    ids=str,
)
def test_bad_index_is_refused(index, error):
    with pytest.raises(error):
        sk.LoDTensor(np.ones((5, 3)), [2, 3])[index]
