"""The step graph of a cell, as its Python says at this call.

A cell may read anything, so it is traced at every call. The exception is a standard cell that runs only seqkit's code:
its graph is a function of its `Equations`, and is cached under those.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from seqkit_kernels.backend import Backend

from .._core.arguments import whole_number
from .._core.errors import bad_type, bad_value
from .._core.mode import mode
from .._core.parameter import Parameter
from .._core.tensor import LoDTensor
from .._recurrent.cell import Layout, TracedCell, trace_cell
from ._cells import GRUCell, LSTMCell, RNNCell
from ._layer import Layer

StateSize = int | tuple[int, ...]

_METHODS = ("__call__", "forward", "_step", "_expect", "_equations")  # all that a call of a standard cell goes through
_methods_of = attrgetter(*_METHODS)
_STANDARD = {kind: _methods_of(kind) for kind in (RNNCell, LSTMCell, GRUCell)}


def state_size_of(who: str, cell: Layer) -> StateSize:
    """A tuple if the state is one."""
    if not isinstance(cell, Layer):
        raise bad_type(f"{who}: a cell must be an nn.Layer, not {type(cell).__name__}.")
    size: Any = getattr(cell, "state_size", None)
    if size is None and (size := getattr(cell, "hidden_size", None)) is None:
        raise bad_type(
            f"{who}: {type(cell).__name__} must say how wide its state is. Set self.state_size to a number, "
            "or to a tuple of numbers if the state is a tuple of tensors."
        )
    return tuple(size) if isinstance(size, (tuple, list)) else size


def widths_of(who: str, size: StateSize) -> list[int]:
    return [whole_number(who, "state_size", n) for n in (size if isinstance(size, tuple) else [size])]


def graph_of(who: str, cell: Any, size: StateSize, x: LoDTensor) -> tuple[TracedCell, Sequence[Parameter]]:
    """The graph for rows of `x`, and the weights to run it with."""
    kind, row = type(cell), (x._shape[1:], x._dtype)
    if kind not in _STANDARD or _methods_of(kind) != _STANDARD[kind] or not vars(cell).keys().isdisjoint(_METHODS):
        return _traced(who, kind.__name__, cell, size, row, x._backend), ()
    if not cell._called or cell._input_shapes[0] != row[0]:
        _traced(who, kind.__name__, cell, size, row, x._backend)  # a real call sets the cell up, or refuses the input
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
            return _traced(who, kind.__name__, cell, size, row, x._backend), ()
    return _standard(who, kind, step, settings, size, row, x._backend, mode.float, *layouts), present


@lru_cache(maxsize=256)
def _standard(
    who: str,
    kind: type,
    step: Callable[..., Any],
    settings: tuple[str, ...],
    size: StateSize,
    row: Layout,
    backend: Backend,
    _float: np.dtype,  # which the trace reads from `mode`
    *layouts: Layout | None,
) -> TracedCell:
    def cell(x: LoDTensor, state: Any, *present: LoDTensor) -> Any:
        weights = iter(present)
        return step(x, state, *(layout and next(weights) for layout in layouts), *settings)

    return _traced(who, kind.__name__, cell, size, row, backend, [layout for layout in layouts if layout])


def _traced(
    who: str,
    name: str,
    cell: Callable[..., Any],
    size: StateSize,
    row: Layout,
    backend: Backend,
    weights: Sequence[Layout] = (),
) -> TracedCell:
    def step(x: LoDTensor, states: list[LoDTensor], *shared: LoDTensor) -> Sequence[LoDTensor]:
        new = cell(x, tuple(states) if isinstance(size, tuple) else states[0], *shared)
        parts = new if isinstance(new, tuple | list) else [new]
        if len(parts) != len(states):
            raise bad_value(
                f"{who}: {name} must return its next state, which by its state_size is {len(states)} tensors, "
                f"but it returned {len(parts)}."
            )
        return parts

    return trace_cell(who, step, row, backend, widths_of(who, size), outputs=1, weights=weights)
