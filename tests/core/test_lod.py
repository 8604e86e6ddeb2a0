"""Making tensors, and reading their structure back."""

import copy
import pickle

import numpy as np
import pytest

from seqkit import LoDTensor
from support import assert_same_bits

ROWS = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.mark.parametrize(
    ("lengths", "offsets"),
    [
        ([[2, 0, 3]], [[0, 2, 2, 5]]),
        ([[0, 2, 1], [2, 0, 3]], [[0, 0, 2, 3], [0, 2, 2, 5]]),
        ([[1, 0, 2], [2, 0, 1], [1, 4, 0]], [[0, 1, 1, 3], [0, 2, 2, 3], [0, 1, 5, 5]]),
        ([[0, 0]], [[0, 0, 0]]),
        ([[]], [[0]]),
        ([[0, 0], []], [[0, 0, 0], [0]]),
    ],
    ids=str,
)
def test_lengths_offsets_and_nested_lists_describe_the_same_tensor(lengths, offsets, device):
    rows = ROWS[: offsets[-1][-1]]
    x = LoDTensor(rows, lengths, device=device)
    others = [LoDTensor.from_offsets(rows, offsets), pickle.loads(pickle.dumps(x)), copy.deepcopy(x), LoDTensor(x)]
    if lengths[-1]:  # with no innermost sequence, nested lists show neither a width nor a depth
        others.append(LoDTensor.from_sequences(x.to_sequences()))
    for each in [x, *others]:
        assert (each.recursive_sequence_lengths(), each.lod(), len(each)) == (lengths, offsets, len(lengths[0]))
        assert_same_bits(each.numpy(), rows)


@pytest.mark.parametrize(
    ("lengths", "levels"),
    [(None, []), ([], []), ([2, 3], [[2, 3]]), (np.uint8([2, 3]), [[2, 3]]), ([(2,), np.array([2, 3])], [[2], [2, 3]])],
)
def test_ways_to_give_lengths(lengths, levels):
    assert LoDTensor(ROWS, lengths).recursive_sequence_lengths() == levels
    assert LoDTensor(ROWS, [5]).with_lengths(lengths).recursive_sequence_lengths() == levels


def test_a_lod_never_changes():
    lengths = np.array([2, 3])
    x = LoDTensor(ROWS, lengths)
    lengths[0] = x.lod()[0][1] = x.recursive_sequence_lengths()[0][0] = 9
    x.with_lengths([5])
    assert (x.recursive_sequence_lengths(), x.lod()) == ([[2, 3]], [[0, 2, 5]])


@pytest.mark.parametrize(
    ("nested", "lengths", "rows"),
    [
        ([[1, 2], [], [3]], [[2, 0, 1]], np.int64([1, 2, 3])),
        ([[1], [2.5]], [[1, 1]], np.float32([1, 2.5])),
        ([[[1, 2], [3]], [], [[4]]], [[2, 0, 1], [2, 1, 1]], np.int64([1, 2, 3, 4])),
        ([[], np.ones((1, 2))], [[0, 1]], np.ones((1, 2))),
        ([], [[]], np.float32([])),
    ],
)
def test_from_sequences(nested, lengths, rows):
    x = LoDTensor.from_sequences(nested)
    assert x.recursive_sequence_lengths() == lengths
    assert_same_bits(x.numpy(), rows)


@pytest.mark.parametrize("lengths", [[2, 0, 3], [3], [0, 0], []], ids=str)
def test_from_padded_drops_the_padding(lengths, rng):
    padded = rng.standard_normal((len(lengths), 3, 2))
    x = LoDTensor.from_padded(padded, lengths)
    assert (x.shape, x.recursive_sequence_lengths()) == ((sum(lengths), 2), [lengths])
    for got, whole, length in zip(x.to_sequences(), padded, lengths, strict=True):
        assert_same_bits(got, whole[:length])


def test_contiguous_arrays_are_not_copied():
    assert np.shares_memory(LoDTensor(ROWS, [2, 3]).numpy(), ROWS)


BAD = {
    "too few rows": (lambda: LoDTensor(ROWS, [2, 2]), ValueError, "4.*5 rows"),
    "negative": (lambda: LoDTensor(ROWS, [6, -1]), ValueError, "negative"),
    "fractional": (lambda: LoDTensor(ROWS, [2.5, 2.5]), ValueError, "integers"),
    "NaN": (lambda: LoDTensor(ROWS, [np.nan]), ValueError, "integers"),
    "overflowing": (lambda: LoDTensor(ROWS, [2**62] * 4 + [5]), ValueError, "add up"),
    "outer level": (lambda: LoDTensor(ROWS, [[3], [2, 3]]), ValueError, "level 0"),
    "half nested": (lambda: LoDTensor(ROWS, [2, [2, 3]]), ValueError, "lengths"),
    "empty batch with rows": (lambda: LoDTensor(ROWS, [[]]), ValueError, "5 rows"),
    "a number": (lambda: LoDTensor(ROWS, 5), TypeError, "list"),
    "0-d data": (lambda: LoDTensor(1.0, [1]), ValueError, "0-d"),
    "with_lengths": (lambda: LoDTensor(ROWS).with_lengths([4]), ValueError, "5 rows"),
    "offsets decrease": (lambda: LoDTensor.from_offsets(ROWS, [0, 3, 2, 5]), ValueError, "decrease"),
    "offsets start late": (lambda: LoDTensor.from_offsets(ROWS, [1, 5]), ValueError, "start at 0"),
    "offsets end late": (lambda: LoDTensor.from_offsets(ROWS, [0, 6]), ValueError, "5 rows"),
    "padding too short": (lambda: LoDTensor.from_padded(ROWS, [3] * 5), ValueError, "from_padded"),
    "padded, negative": (lambda: LoDTensor.from_padded(ROWS, [1, 1, 1, 1, -1]), ValueError, "negative"),
    "ragged widths": (lambda: LoDTensor.from_sequences([ROWS, ROWS[:, :1]]), ValueError, "one shape"),
    "ragged depths": (lambda: LoDTensor.from_sequences([[1], [[2]]]), ValueError, "nested"),
    "mixed floats": (lambda: LoDTensor.from_sequences([ROWS, np.ones((1, 2))]), ValueError, "float64"),
    "ragged data": (lambda: LoDTensor([[1, 2], [3]]), ValueError, "from_sequences"),
    "float16": (lambda: LoDTensor(np.float16([1])), TypeError, "float16"),
    "text": (lambda: LoDTensor(["a"]), TypeError, "dtype"),
    "integer gradient": (lambda: LoDTensor([1], requires_grad=True), TypeError, "int64"),
    "unknown device": (lambda: LoDTensor(ROWS, device="abacus"), ValueError, "abacus"),
    "plain to_sequences": (lambda: LoDTensor(ROWS).to_sequences(), ValueError, "no LoD"),
    "item of many": (lambda: LoDTensor(ROWS).item(), ValueError, "single"),
    "truth of many": (lambda: bool(LoDTensor(ROWS) > 0), ValueError, "single"),
}


@pytest.mark.parametrize(("call", "error", "words"), BAD.values(), ids=BAD)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
