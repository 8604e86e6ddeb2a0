"""Loops whose addresses depend on the data, in Numba."""

from collections.abc import Callable

import numba
import numpy as np

from ..once import compiling


def compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        kernel = numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # Numba found no folder that it can write to
        kernel = numba.njit(nogil=True)(function)
    known = set()

    def call(*arrays: np.ndarray) -> None:
        if (kinds := tuple([(x.dtype, x.flags.writeable) for x in arrays])) not in known:
            with compiling:
                kernel.compile(tuple(map(numba.typeof, arrays)))
            known.add(kinds)
        kernel(*arrays)

    return call


@compiled
def scatter_add(rows: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    """out[ids[r]] += rows[r], in row order. The ids were checked, but their array is the user's to change."""
    for row in range(len(ids)):
        if not 0 <= ids[row] < len(out):
            raise IndexError("an array of ids changed between the forward and the backward pass")
        source, target = rows[row], out[ids[row]]
        for column in range(len(source)):
            target[column] += source[column]


@compiled
def top_k(x: np.ndarray, out: np.ndarray) -> None:
    """out [rows, k]: the best columns of each row of x, kept sorted by insertion. 1 <= k <= columns."""
    k = out.shape[1]
    for row in range(len(x)):
        values, best = x[row], out[row]
        for column in range(len(values)):
            new, place = values[column], min(column, k)
            while place > 0:
                old = values[best[place - 1]]
                if new <= old or old != old:
                    break
                if place < k:
                    best[place] = best[place - 1]
                place -= 1
            if place < k:
                best[place] = column
