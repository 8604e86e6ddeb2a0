"""Adding rows into a table by their ids: the gradient of a lookup."""

import numpy as np
from llvmlite import ir

from ..backend import first_outside
from ..formula import INT64, total_dtype
from . import memory, threads
from .codegen.code import Code, Lanes
from .codegen.jit import kernel
from .codegen.target import Target, host_target
from .codegen.values import Val

_NO_ROW = -1


def _generate(module: ir.Module, target: Target, dtype: np.dtype, one_column: bool) -> None:
    """Links the rows of each id into a list, so that one row of wide totals serves every id in turn.

    first   [ids]    the first row with each id; only those that occur are touched
    later   [rows]   the next row with the same id
    totals           one row, in whole vectors; zeros before and after
    """
    total_type, count = total_dtype("sum", dtype), target.lanes(dtype)
    with Code(module, target, "scatter_add", 3) as code:
        size, width = code.words(code.args[0], 2)
        rows, ids, out, first, later, totals = code.arrays(code.args[0], 6, 2)
        with code.range(0, size) as row:
            code.store(code.constant(_NO_ROW), first, code.load(ids, row))
        with code.range(0, size) as back:
            index = code.load(ids, row := size - 1 - back)
            code.store(code.load(first, index), later, row)
            code.store(row, first, index)

        def with_row(row: Val, column: Val, lanes: Lanes) -> Val:
            term = code.load(rows, row * width + column, dtype, lanes).cast(total_type)
            return code.load(totals, column, total_type, Lanes(lanes.size)) + term

        def add(column: Val, lanes: Lanes) -> None:
            code.store(with_row(current.get(), column, lanes), totals, column)

        def add_last(column: Val, lanes: Lanes) -> None:
            code.store(with_row(current.get(), column, lanes).cast(dtype), out, index * width + column, lanes)
            code.store(code.constant(0, total_type, lanes.size), totals, column)

        with code.range(0, size) as row, code.when(code.load(first, index := code.load(ids, row)).equals(row)):
            current = code.variable(row)
            with code.loop(lambda: code.load(later, current.get()).differs(_NO_ROW)):
                code.columns(1 if one_column else width, count, add)
                current.set(code.load(later, current.get()))
            code.columns(1 if one_column else width, count, add_last)


def scatter_add(rows: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """The ids were checked in the forward pass, but their array is the user's to change."""
    if first_outside(ids, count) is not None:
        raise IndexError("an array of ids changed between the forward and the backward pass; give seqkit a copy.")
    (size, width), dtype = rows.shape, rows.dtype
    out = memory.zeros((count, width), dtype)
    if rows.size:
        links = memory.empty((count,), INT64), memory.empty((size,), INT64)
        totals = memory.zeros((width + host_target().lanes(dtype),), total_dtype("sum", dtype))
        task = kernel("scatter_add", _generate, dtype, width == 1)
        threads.pool().run(task, 1, rows.shape, (rows, ids, out, *links, totals))
    return out
