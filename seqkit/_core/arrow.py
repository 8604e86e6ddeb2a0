"""Reading any library's column through Arrow. Each list type is a level, and what is inside the last is a row."""

import math
from typing import Any

import numpy as np

from .errors import bad_type, bad_value
from .extras import require

_PROTOCOLS = ("__arrow_c_array__", "__arrow_c_stream__", "__arrow_array__")


def is_column(value: object) -> bool:
    return any(hasattr(value, name) for name in _PROTOCOLS)


def rows_and_lengths(who: str, column: object) -> tuple[np.ndarray, list[np.ndarray]]:
    """The values are not copied, unless they are booleans, permuted, or in several chunks."""
    require(who, "pyarrow", "arrow")
    import pyarrow as pa

    array = _one_array(who, column)
    variable = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
    levels: list[np.ndarray] = []
    shape, whole = [len(array)], array.type  # `shape` has the fixed sizes since the last level
    last_axes: list[int] = []  # the order in which a tensor type presents them
    while True:
        if array.null_count:
            raise bad_value(
                f"{who}: entry {array.is_null().index(True)} of the {array.type} values is null. "
                "Use an empty list for an empty sequence, or fill_null() or drop_null()."
            )
        if isinstance(array.type, pa.FixedShapeTensorType):
            last_axes = [len(shape) + axis for axis in _permutation(who, array.type)]
            shape += array.type.shape
            array = array.storage
        elif isinstance(array.type, pa.FixedSizeListType):
            shape.append(array.type.list_size)
        elif isinstance(array.type, variable):
            levels += [np.full(math.prod(shape[:i]), shape[i]) for i in range(1, len(shape))]
            levels.append(array.value_lengths().to_numpy())
            shape = [int(levels[-1].sum(dtype=np.int64))]
        else:
            break
        array = array.flatten()
    if pa.types.is_null(array.type):  # what Arrow infers from empty lists
        array = array.cast(pa.float32())
    if not (pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64(), pa.bool_())):
        raise bad_type(f"{who}: {whole} holds {array.type}, not float32, float64, integers or booleans; cast it.")
    rows = array.to_numpy(zero_copy_only=False).reshape(shape)
    return np.moveaxis(rows, last_axes, sorted(last_axes)), levels


def _one_array(who: str, column: object) -> Any:
    import pyarrow as pa

    if not is_column(column):
        raise bad_type(f"{who} takes an array or a column that Arrow can read, not a {type(column).__name__}.")
    chunks = pa.chunked_array(column if hasattr(column, "__arrow_c_stream__") else [pa.array(column)])
    if pa.types.is_struct(chunks.type):
        raise bad_type(f"{who} takes one column, but this {type(column).__name__} has {chunks.type}; choose one.")
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()


def _permutation(who: str, tensor_type: Any) -> list[int]:
    """PyArrow writes one order and reads another unless the permutation is its own inverse."""
    order = tensor_type.permutation or []
    if [order[axis] for axis in order] != sorted(order):
        raise bad_value(
            f"{who}: these tensors are stored under the permutation {order}, which Arrow's writers and readers take "
            "in different ways. Make the column from np.ascontiguousarray(array)."
        )
    return order or list(range(len(tensor_type.shape)))
