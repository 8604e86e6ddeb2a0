"""The device-neutral description of one step of a recurrent loop, as one sequence sees it.

A program knows nothing of gradients: a backward pass is another program, run the other way.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

ONE_ROW = -1


class Buffer(NamedTuple):
    """An array given at run time, and which part of it a step sees."""

    per: Literal["step", "sequence", "call"]
    width: int
    dtype: np.dtype
    ragged: bool = False  # a run of rows for each step or sequence, rather than one


class Value(NamedTuple):
    """One row of `width` columns, or a run of such rows. A single row or column broadcasts in "map".

    op        args                detail         result
    read                          buffer         this step's part of the buffer
    view      x                   first column   columns of x; a single row is repeated if `rows` is ragged
    map       operands            formula        its result, element by element
    concat    pieces                             the pieces side by side
    reduce    x                   kind           one column: the sum, max or min of each row
    pool      x                   kind           one row: the sum, max, min, first or last of the run; or zeros
    product   x, optional addend  buffer         addend + x @ the packed matrix in the buffer
    lookup    id                  buffer         that row of the table in the buffer
    check     id                  bound, buffer  id if in [0, bound); else 0, and (1, id) goes in the buffer
    position                                     each row's index in its run
    length                        buffer         the number of rows in that ragged buffer's run
    """

    op: str
    args: tuple[int, ...]  # earlier values
    width: int
    dtype: np.dtype
    rows: int = ONE_ROW  # or a ragged buffer whose run is as long as this value's
    detail: Any = None


class Store(NamedTuple):
    """ "write" fills a buffer that nothing reads; "update" replaces a memory after the step has read it;
    "add" accumulates, and adds up a run of rows if the buffer is not ragged.

    Stores, pools and reductions add in their values' own dtype; a program casts to float64 where a sum can be long.
    """

    value: int
    buffer: int
    mode: Literal["write", "update", "add"]


class Program(NamedTuple):
    buffers: tuple[Buffer, ...]
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    stop: int | None = None  # a boolean per-sequence buffer: a sequence ends after the step that sets it
