"""Adding rows into a table by their ids: the gradient of a lookup."""

import numpy as np
from llvmlite import ir

from ..backend import first_outside
from . import memory, threads
from .codegen.code import Code, Lanes
from .codegen.jit import kernel
from .codegen.target import Target
from .codegen.values import Val


def _generate(module: ir.Module, target: Target, dtype: np.dtype) -> None:
    with Code(module, target, "scatter_add", 3) as code:
        (count, width), (rows, ids, out) = code.words(code.args[0], 2), code.arrays(code.args[0], 3, 2)
        with code.range(0, count) as row:
            start = code.load(ids, row) * width

            def add(column: Val, lanes: Lanes) -> None:
                total = code.load(out, start + column, dtype, lanes) + code.load(
                    rows, row * width + column, dtype, lanes
                )
                code.store(total, out, start + column, lanes)

            with code.when(width.equals(1)):  # a masked vector would wait for the store before it
                code.columns(1, 1, add)
            with code.when(width > 1):
                code.columns(width, target.lanes(dtype), add)


def scatter_add(rows: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """The ids were checked in the forward pass, but their array is the user's to change."""
    if first_outside(ids, count) is not None:
        raise IndexError("an array of ids changed between the forward and the backward pass; give seqkit a copy.")
    out = memory.zeros((count, rows.shape[1]), rows.dtype)
    if rows.size:
        threads.pool().run(kernel("scatter_add", _generate, rows.dtype), 1, rows.shape, (rows, ids, out))
    return out
