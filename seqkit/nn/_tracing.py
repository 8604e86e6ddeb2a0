"""The step graph of a cell, as its Python says at this call.

A cell may read anything, so it is traced at every call. The exception is a standard cell that runs only seqkit's code:
its graph is a function of its `Equations`, and is cached under those.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from seqkit_kernels.backend import Backend, Shape

from .._core.arguments import whole_number
from .._core.errors import bad_type, bad_value
from .._core.mode import mode
from .._core.parameter import Parameter
from .._core.tensor import LoDTensor
from .._recurrent.cell import Layout, TracedCell, trace_cell
from ._cells import GRUCell, LSTMCell, RNNCell
from ._layer import Layer

StateSize = int | tuple[int, ...]

_METHODS = ("__call__", "forward", "_equations")  # all that decide what a standard cell computes
_methods_of = attrgetter(*_METHODS)
_STANDARD = {kind: _methods_of(kind) for kind in (RNNCell, LSTMCell, GRUCell)}


def state_size_of(who: str, cell: Layer) -> StateSize:
    """A tuple if the state is one."""
    size: Any
    if type(cell) in _STANDARD:  # on which a missing attribute is slow, because the error gives advice
        size = cell.__dict__.get("state_size")
    elif isinstance(cell, Layer):
        size = getattr(cell, "state_size", None)
    else:
        raise bad_type(f"{who}: a cell must be an nn.Layer, not {type(cell).__name__}.")
    if size is None and (size := getattr(cell, "hidden_size", None)) is None:
        raise bad_type(
            f"{who}: {type(cell).__name__} must say how wide its state is. Set self.state_size to a number, "
            "or to a tuple of numbers if the state is a tuple of tensors."
        )
    return tuple(size) if type(size) is list else size


def widths_of(who: str, size: StateSize) -> list[int]:
    return [whole_number(who, "state_size", n) for n in (size if isinstance(size, tuple) else [size])]


def graph_of(who: str, cell: Any, size: StateSize, x: LoDTensor) -> tuple[TracedCell, Sequence[Parameter]]:
    """The graph for rows of `x`, and the weights to run it with."""
    kind: type = type(cell)
    if kind not in _STANDARD or _methods_of(kind) != _STANDARD[kind] or not cell.__dict__.keys().isdisjoint(_METHODS):
        return _traced(who, kind, cell, size, x), ()
    row_shape = x._shape[1:]
    if not cell._called or cell._input_shapes[0] != row_shape:
        _traced(who, kind, cell, size, x)  # a real call sets the cell up, or refuses the input
    step, weights, settings = cell._equations()
    layouts: list[Layout | None] = []
    present = []
    for weight in weights:
        if weight is None:
            layouts.append(None)
        elif type(weight) is Parameter:
            layouts.append((weight._shape, weight._dtype))
            present.append(weight)
        else:
            return _traced(who, kind, cell, size, x), ()
    return _standard(who, kind, step, settings, size, row_shape, x._dtype, x._backend, mode.float, *layouts), present


@lru_cache(maxsize=256)
def _standard(
    who: str,
    kind: type,
    step: Callable[..., Any],
    settings: tuple[str, ...],
    size: StateSize,
    row_shape: Shape,
    dtype: np.dtype,
    backend: Backend,
    _float: np.dtype,  # which the trace reads from `mode`
    *layouts: Layout | None,
) -> TracedCell:
    def cell(x: LoDTensor, state: Any, *present: LoDTensor) -> Any:
        weights = iter(present)
        return step(x, state, *(None if layout is None else next(weights) for layout in layouts), *settings)

    no_rows = LoDTensor._wrap(backend, backend.empty((0, *row_shape), dtype))
    return _traced(who, kind, cell, size, no_rows, [layout for layout in layouts if layout is not None])


def _traced(
    who: str, kind: type, cell: Callable[..., Any], size: StateSize, x: LoDTensor, weights: Sequence[Layout] = ()
) -> TracedCell:
    def step(row: LoDTensor, states: list[LoDTensor], *shared: LoDTensor) -> Sequence[LoDTensor]:
        new = cell(row, tuple(states) if isinstance(size, tuple) else states[0], *shared)
        parts = new if isinstance(new, tuple | list) else [new]
        if len(parts) != len(states):
            raise bad_value(
                f"{who}: {kind.__name__} must return its next state, which by its state_size is {len(states)} "
                f"tensors, but it returned {len(parts)}."
            )
        return parts

    return trace_cell(who, step, x, widths_of(who, size), outputs=1, weights=weights)
