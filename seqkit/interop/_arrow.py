"""Arrow's list arrays. Each list type is a level, and the fixed-size lists inside the last are a row's axes."""

import math
from typing import Any

import numpy as np

from .._core.errors import bad_type, bad_value
from .._core.extras import require
from .._core.tensor import LoDTensor
from .._primitives.dense import as_tensor


def from_arrow(array: Any) -> LoDTensor:
    """From a PyArrow array or table column of lists, nested or not, of numbers or of fixed-size lists.

    `list<list<fixed_size_list<float, D>>>` gives `[rows, D]` with two levels. Slices are respected and nulls refused.
    The values are not copied, unless they are booleans or lie in several chunks.
    """
    require("from_arrow", "pyarrow", "arrow")
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if not isinstance(array, pa.Array):
        raise bad_type(f"from_arrow takes a pyarrow array or one column of a table, not a {type(array).__name__}.")
    variable = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
    levels: list[np.ndarray] = []
    shape, whole = [len(array)], array.type  # `shape` has the fixed sizes since the last level
    while True:
        if array.null_count:
            raise bad_value(
                f"from_arrow: entry {array.is_null().index(True)} of the {array.type} values is null. "
                "Use an empty list for an empty sequence, or fill_null() or drop_null()."
            )
        if isinstance(array.type, pa.FixedSizeListType):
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
        raise bad_type(f"from_arrow: {whole} holds {array.type}, not float32, float64, integers or booleans; cast it.")
    return LoDTensor(array.to_numpy(zero_copy_only=False).reshape(shape), levels)


def to_arrow(x: LoDTensor) -> Any:
    """`x [rows, ...]` as a PyArrow array: a large list for each level, and a fixed-size list for each axis of a row.

    On the CPU, values other than booleans are not copied.
    """
    require("to_arrow", "pyarrow", "arrow")
    import pyarrow as pa

    if not (x := as_tensor("to_arrow", x)).ndim:
        raise bad_value("to_arrow: a 0-d tensor has no rows; use .item().")
    array = pa.array(x.numpy().ravel())
    for axis in reversed(range(1, x.ndim)):
        kind = pa.list_(array.type, x.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(x.shape[:axis]), [None], children=[array])
    for level in reversed(x._levels()):
        array = pa.LargeListArray.from_arrays(level.offsets, array)
    return array
