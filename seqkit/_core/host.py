"""Between users' lists and arrays and the flat arrays that tensors hold."""

from typing import Any

import numpy as np

from seqkit_kernels.formula import FLOAT32, FLOAT64

from . import lod
from .errors import bad_type, bad_value
from .mode import mode

_DLPACK_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned host memory, and 13 managed memory


def as_dtype(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype.kind in "SU":
        raise bad_type(f"LoDTensor: dtype {dtype} is text. Give each token an integer id, for nn.Embedding to look up.")
    if dtype.kind not in "biu" and dtype.newbyteorder("=") not in (FLOAT32, FLOAT64):
        raise bad_type(f"LoDTensor: dtype {dtype} is not supported; use float32, float64, an integer type or bool.")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_array(data: Any) -> np.ndarray:
    """Arrays keep their dtype; Python floats become float32."""
    if type(data) is np.ndarray and data.dtype is FLOAT32:
        return data
    try:
        array = np.asarray(data)
    except ValueError:
        if not isinstance(data, list | tuple):
            raise
        raise bad_value(
            "LoDTensor: these lists differ in length. For a list of sequences use LoDTensor.from_sequences."
        ) from None
    if array is not data and array.dtype == FLOAT64 and _is_python_numbers(data):
        return array.astype(mode.float)
    return array.astype(as_dtype(array.dtype), copy=False)


def dlpack_device(array: Any) -> str:
    if not hasattr(array, "__dlpack_device__"):
        raise bad_type(f"LoDTensor.from_dlpack: a {type(array).__name__} has no DLPack; use LoDTensor(data, lengths).")
    if (kind := array.__dlpack_device__()[0]) not in _DLPACK_DEVICES:
        raise bad_value(f"LoDTensor.from_dlpack: DLPack's device {kind!r} is not the CPU or CUDA; move the array.")
    return _DLPACK_DEVICES[kind]


def abridged(array: np.ndarray) -> str:
    """A few lines at most: a large array shows its corners, with each row as one vector."""
    if array.ndim > 2 and array.size > 24:
        array = array.reshape(len(array), -1)
    most, edge = (24, 2) if array.ndim > 1 else (10, 3)
    return np.array2string(array, threshold=most, edgeitems=edge, precision=4, separator=", ")


def exactly(who: str, name: str, value: Any, dtype: np.dtype) -> None:
    """Refuses a number, or numbers, that an integer or boolean `dtype` would change."""
    given, low, high = np.asarray(value), *((0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max))
    if not all(low <= number <= high and number == int(number) for number in given.ravel().tolist()):
        raise bad_value(f"{who}: {name} is {given}, which the tensor's dtype, {dtype}, cannot hold.")


def _is_python_numbers(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


def flatten_sequences(nested: Any) -> tuple[np.ndarray, list[list[int]]]:
    """Rows and lengths. The innermost sequences are arrays, or else lists of numbers."""
    if not isinstance(nested, list | tuple):
        raise bad_type(f"LoDTensor.from_sequences takes a list of sequences, not {type(nested).__name__}.")
    items, lengths = list(nested), []
    for _ in range(lod.MOST_LEVELS):
        if not all(hasattr(item, "__len__") and getattr(item, "ndim", 1) for item in items):
            raise bad_value(
                "LoDTensor.from_sequences: every sequence must be an array or a list, equally deeply nested."
            )
        lengths.append([len(item) for item in items])
        lists = [item for item in items if isinstance(item, list | tuple)]
        if not any(hasattr(child, "__len__") for item in lists for child in item):
            break
        if len(lists) != len(items):
            raise bad_value("LoDTensor.from_sequences: arrays and lists of sequences are mixed at one level.")
        items = [child for item in items for child in item]
    else:
        raise lod.too_deep()
    arrays = [as_array(item) for item in items]
    arrays = [a for a in arrays if len(a)] or sorted(arrays, key=np.ndim)[-1:] or [np.empty(0, mode.float)]
    dtypes, shapes = {a.dtype for a in arrays}, {a.shape[1:] for a in arrays}
    if len(shapes) > 1:
        raise bad_value(f"LoDTensor.from_sequences: rows must all have one shape, but there are {sorted(shapes)}.")
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    if len(floats) > 1:
        raise bad_value("LoDTensor.from_sequences: some sequences are float32 and some float64; convert them first.")
    return np.concatenate(arrays, dtype=floats[0] if floats else None), lengths


def nest_sequences(rows: np.ndarray, offsets: list[list[int]]) -> list[Any]:
    items: Any = rows
    for level in reversed(offsets):
        items = [items[level[i] : level[i + 1]] for i in range(len(level) - 1)]
    return items


def unpad(padded: np.ndarray, lengths: Any) -> np.ndarray:
    """The rows `padded[i, :lengths[i]]`, one sequence after another."""
    levels = lod.integer_levels("lengths", lengths) or [np.empty(0, np.int64)]
    if padded.ndim < 2 or len(levels[-1]) != len(padded) or levels[-1].max(initial=0) > padded.shape[1]:
        raise bad_value(
            f"LoDTensor.from_padded: {len(levels[-1])} sequences of up to {levels[-1].max(initial=0)} rows do not fit "
            f"an array of shape {padded.shape}; it must be [sequences, padded length, ...]."
        )
    return padded[np.arange(padded.shape[1]) < levels[-1][:, None]]
