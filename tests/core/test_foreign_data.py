"""Lengths, frames, columns and masked arrays, as other libraries hold them."""

import array as typed
from collections import deque

import numpy as np
import pytest

import seqkit as sk
from seqkit import LoDTensor, nn, ops
from seqkit.interop import from_arrow
from support import assert_same_bits

ROWS = np.arange(6, dtype="float32").reshape(3, 2)
library = pytest.importorskip


class OnlyDLPack:
    def __init__(self, values):
        array = np.array(values)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyArray:
    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values, dtype)


def objects(items):
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


VECTORS = {
    "PyTorch": lambda values: library("torch").tensor(values),
    "0-d tensors": lambda values: list(library("torch").tensor(values)),
    "LoDTensor": LoDTensor,
    "LoDTensor with a LoD": lambda values: LoDTensor(values, [len(values)]),
    "Series": lambda values: library("pandas").Series(values, index=range(7, 7 + len(values))),
    "backward index": lambda values: library("pandas").Series(values, index=range(len(values))[::-1]),
    "nullable Series": lambda values: library("pandas").Series(values, dtype="Int64"),
    "Polars": lambda values: library("polars").Series(values),
    "Arrow": lambda values: library("pyarrow").chunked_array([values[:1], values[1:]]),
    "Awkward": lambda values: library("awkward").Array(values),
    "objects": objects,
    "__array__": OnlyArray,
    "DLPack": OnlyDLPack,
}


@pytest.mark.parametrize("vector", VECTORS.values(), ids=VECTORS)
def test_lengths_and_offsets(vector):
    for x in (
        LoDTensor(ROWS, vector([2, 0, 1])),
        LoDTensor(ROWS).with_lengths(vector([2, 0, 1])),
        LoDTensor.from_dlpack(ROWS, vector([2, 0, 1])),
        LoDTensor.from_offsets(ROWS, vector([0, 2, 2, 3])),
        LoDTensor.from_padded(np.ones((3, 2)), vector([2, 0, 1])),
    ):
        assert x.recursive_sequence_lengths() == [[2, 0, 1]]
    assert LoDTensor(ROWS, [vector([1, 2]), vector([2, 0, 1])]).recursive_sequence_lengths() == [[1, 2], [2, 0, 1]]


@pytest.mark.parametrize("kind", ["PyTorch", "Series", "Polars", "__array__"])
def test_lengths_and_offsets_that_ops_take(kind):
    vector, x = VECTORS[kind], LoDTensor([1, 2, 3], [2, 1])
    assert ops.sequence_mask(vector([2, 1])).numpy().tolist() == [[1, 1], [1, 0]]
    assert ops.sequence_unpad([[1, 2], [3, 0]], vector([2, 1])).lod() == [[0, 2, 3]]
    assert ops.sequence_slice(x, vector([1, 0]), vector([1, 1])).numpy().tolist() == [2, 3]


def test_lengths_on_a_device(device):
    assert LoDTensor(ROWS, LoDTensor([2, 1], device=device)).lod() == [[0, 2, 3]]


def test_lengths_in_another_librarys_gpu_array(gpu):
    for lengths in (library("cupy").array([2, 1]), library("torch").tensor([2, 1], device=gpu)):
        assert LoDTensor(ROWS, lengths).lod() == [[0, 2, 3]]


COLUMNS = {
    "objects": objects,
    "pandas": lambda lists: library("pandas").Series(lists, index=range(len(lists), 0, -1)),
    "pandas from Parquet": lambda lists: library("pandas") and library("pyarrow").array(lists).to_pandas(),
    "pandas on Arrow": lambda lists: library("pandas").Series(
        library("pandas").arrays.ArrowExtensionArray(library("pyarrow").array(lists))
    ),
    "Polars": lambda lists: library("polars").Series(lists),
    "Awkward": lambda lists: library("awkward").Array(lists),
    "Arrow": lambda lists: library("pyarrow").array(lists),
}


@pytest.mark.parametrize(
    ("lists", "lengths"),
    [
        ([[1, 2], [], [3]], [[2, 0, 1]]),
        ([[1], [2], [3]], [[1, 1, 1]]),
        ([[[1, 2], []], [], [[3]]], [[2, 0, 1], [2, 0, 1]]),
        ([[[1], [2], [3]]], [[3], [1, 1, 1]]),
    ],
    ids=["ragged", "even", "nested", "nested and even"],
)
@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_list_columns(column, lists, lengths):
    readers = [LoDTensor.from_sequences] if column is objects else [LoDTensor.from_sequences, from_arrow]
    for read in readers:
        x = read(column(lists))
        assert x.recursive_sequence_lengths() == lengths
        assert_same_bits(x.numpy(), np.int64([1, 2, 3]))


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_missing_sequence_is_refused(column):
    with pytest.raises(ValueError, match=r"null|must be an array or a list"):
        LoDTensor.from_sequences(column([[1], None]))


@pytest.mark.parametrize("kind", ["objects", "pandas"])
def test_a_column_of_arrays(kind):
    x = LoDTensor.from_sequences(COLUMNS[kind]([ROWS[:2], ROWS[2:]]))
    assert x.recursive_sequence_lengths() == [[2, 1]]
    assert_same_bits(x.numpy(), ROWS)


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_column_of_vectors_gives_rows(column):
    assert LoDTensor(column(ROWS.tolist()), [2, 1]).numpy().tolist() == ROWS.tolist()


def test_a_column_of_fixed_size_lists_gives_sequences():
    column = library("pyarrow").FixedSizeListArray.from_arrays(ROWS.ravel(), 2)
    assert [each.tolist() for each in LoDTensor.from_sequences(column).to_sequences()] == ROWS.tolist()


def test_equally_long_sequences_in_an_object_array():
    assert LoDTensor.from_sequences(np.array([[1, 2], [3, 4]], object)).lod() == [[0, 2, 4]]
    with pytest.raises(ValueError, match="which axes are levels"):
        LoDTensor.from_sequences(np.array([ROWS, ROWS], object))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 2, 1)], ids=str)
def test_fixed_shape_tensors_are_rows(axes):
    pa, rows = library("pyarrow"), np.arange(72.0).reshape(3, 2, 3, 4).transpose(axes)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(rows)
    x = from_arrow(pa.ListArray.from_arrays([0, 1, 3], tensors)[1:])
    assert x.recursive_sequence_lengths() == [[2]]
    assert_same_bits(x.numpy(), rows[1:])
    assert_same_bits(LoDTensor(tensors, [3]).numpy(), rows)


def test_a_permutation_that_arrow_reads_in_two_ways_is_refused():
    rows = np.arange(72.0).reshape(3, 2, 3, 4).transpose(0, 2, 3, 1)
    with pytest.raises(ValueError, match="permutation"):
        from_arrow(library("pyarrow").FixedShapeTensorArray.from_numpy_ndarray(rows))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda pandas: pandas.DataFrame({"x": [[1]]}), TypeError, "one column"),
        (lambda pandas: pandas.Series([1.0]), ValueError, "numbers, not sequences"),
        (lambda pandas: pandas.Series([[1, None]]), TypeError, "missing"),
    ],
)
def test_what_is_no_column_of_sequences_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        LoDTensor.from_sequences(make(library("pandas")))


TIME = 1.7e9 + 1  # float32 has no such number
PRECISE = {
    "pandas": lambda: library("pandas").DataFrame({"time": [TIME]}),
    "beside booleans": lambda: library("pandas").DataFrame({"time": [TIME], "weekend": [True]}),
    "nullable": lambda: library("pandas").DataFrame({"time": [TIME], "n": [1]}, dtype="Float64"),
    "Polars": lambda: library("polars").DataFrame({"time": [TIME]}),
    "Arrow": lambda: library("pyarrow").array([TIME]),
    "Arrow table": lambda: library("pyarrow").table({"time": [TIME]}),
    "Awkward": lambda: library("awkward").Array([TIME]),
    "array.array": lambda: typed.array("d", [TIME]),
    "__array__": lambda: OnlyArray([TIME]),
}


@pytest.mark.parametrize("make", PRECISE.values(), ids=PRECISE)
def test_float64_keeps_its_digits(make):
    for x in (LoDTensor(make()), nn.Parameter(make()), LoDTensor.from_padded([make()], [1])):
        assert x.dtype == np.float64 and x.numpy().flat[0] == TIME


def test_float64_keeps_its_digits_among_others():
    assert LoDTensor([[0.0], np.array([TIME])]).numpy().tolist() == [[0], [TIME]]
    assert LoDTensor.from_sequences([PRECISE["pandas"]()]).item() == TIME


@pytest.mark.parametrize("numbers", [0.5, [], [0.5], ([1, 0.5],), deque([0.5]), [[0.5], np.float32([1])]], ids=str)
def test_python_floats_become_float32(numbers):
    assert LoDTensor(numbers).dtype == np.float32


MASKED = np.ma.masked_equal([1.0, -999.0], -999.0)
TAKERS = {
    "constructor": lambda: LoDTensor(MASKED, [2]),
    "in a list": lambda: LoDTensor([[MASKED]]),
    "from_sequences": lambda: LoDTensor.from_sequences([MASKED]),
    "objects": lambda: LoDTensor.from_sequences(np.ma.array(objects([[1], [2, 3]]), mask=[0, 1])),
    "from_padded": lambda: LoDTensor.from_padded(MASKED[None], [2]),
    "from_dlpack": lambda: LoDTensor.from_dlpack(MASKED),
    "lengths": lambda: LoDTensor(ROWS, np.ma.masked_equal([2, 1], 1)),
    "op": lambda: ops.tanh(MASKED),
    "operator": lambda: LoDTensor(np.ones(2)) + MASKED,
    "index": lambda: LoDTensor(ROWS)[np.ma.masked_equal([2, 1], 1)],
    "layer": lambda: nn.Dense(1)(MASKED[None]),
    "init": lambda: nn.Layer().add_parameter("w", (2,), MASKED),
    "Parameter": lambda: nn.Parameter(MASKED),
    "assign": lambda: nn.Parameter([0.0, 0.0]).assign(MASKED),
    "cotangent": lambda: nn.Parameter([0.0, 0.0]).backward(MASKED),
    "batches": lambda: sk.data.batches(np.ma.masked_equal([2, 1], 1), 1),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_a_mask_is_never_dropped(take):
    with pytest.raises(TypeError, match=r"mask.*filled"):
        take()


def test_a_mask_may_hide_nothing_but_padding():
    assert LoDTensor(MASKED[:1]).numpy().tolist() == [1]
    x = LoDTensor.from_padded(MASKED[None], [1])
    assert type(x.numpy()) is np.ndarray and x.numpy().tolist() == [1]


NULLABLE = {
    "pandas": lambda values: pytest.importorskip("pandas").Series(values).convert_dtypes(),
    "polars": lambda values: pytest.importorskip("polars").Series(values),
    "pyarrow": lambda values: pytest.importorskip("pyarrow").array(values),
}


@pytest.mark.parametrize("column", NULLABLE.values(), ids=NULLABLE)
def test_a_null_never_passes_for_a_number(column):
    pytest.importorskip("pyarrow")
    for number in (1, 1.5):
        np.testing.assert_array_equal(sk.LoDTensor(column([number, None])).numpy(), [number, np.nan])
    with pytest.raises(ValueError, match="null"):
        sk.LoDTensor(column([True, None]))
    with pytest.raises(ValueError, match="integers"):
        sk.LoDTensor([1.0], column([1, None]))
    with pytest.raises(TypeError, match="ids must be integers"):
        sk.ops.embedding(column([1, None]), np.ones((2, 2)))


OPERANDS = {
    "pandas": lambda values: pytest.importorskip("pandas").Series(values, index=[1, 0]),
    "masked": np.ma.array,
    "torch": lambda values: pytest.importorskip("torch").from_numpy(values),
}


@pytest.mark.parametrize("operand", OPERANDS.values(), ids=OPERANDS)
def test_an_operator_with_another_librarys_array_keeps_the_gradient(operand):
    x, weights = sk.LoDTensor([1.0, 1.0], [2], requires_grad=True), operand(np.float32([2, 3]))
    (sk.ops.sum(x * weights) + sk.ops.sum(weights * x)).backward()
    assert x.grad.numpy().tolist() == [4, 6]
