"""A step function, traced and then run over the innermost sequences of a batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqkit_kernels.backend import Backend, Shape
from seqkit_kernels.formula import FLOAT32

from .._core.errors import bad_value
from .._core.mode import mode, using
from .._core.op import apply, widened
from .._core.tensor import LoDTensor, zero
from .._primitives import random, rules
from .._primitives.dense import as_tensor
from .._primitives.sequence import lengths
from .builder import Builder, Traced
from .scan import scan

StepFunction = Callable[..., Sequence[LoDTensor]]
Layout = tuple[Shape, np.dtype]


class TracedCell(NamedTuple):
    """It holds the tensors that the step captured, and so is right only for as long as the step would repeat itself."""

    traced: Traced
    zeros: tuple[LoDTensor, ...]  # one for each state
    outputs: int

    def run(
        self,
        x: LoDTensor,
        states: Sequence[LoDTensor | None] | None,
        reverse: bool,
        path: str,
        weights: Sequence[LoDTensor] = (),
    ) -> tuple[list[LoDTensor], list[LoDTensor]]:
        """The kept states at every step, and the last value of every state. Missing first states are zeros."""
        (planned, captures, indexed, keyed), zeros, outputs = self
        keys = [random.row_keys(lengths(x))] if keyed else ()
        inits = [zeros[0] if state is None else state for state in states] if states else zeros
        results = apply(scan(planned, indexed, reverse, path, None, True), x, *keys, *inits, *weights, *captures)
        return results[:outputs], results[outputs:]


@using(recording=True)  # so that the graph, and with it the rounding, is the same under no_grad
def trace_cell(
    who: str,
    step: StepFunction,
    row: Layout,
    backend: Backend,
    widths: Sequence[int],
    outputs: int,
    weights: Sequence[Layout] = (),
) -> TracedCell:
    """`step(x, states, *weights)` gives the next states, of which the first `outputs` are also kept at every step."""
    row_shape, row_dtype = _widened(*row)
    dtype, builder = row_dtype if row_dtype.kind == "f" else mode.float, Builder(backend)
    try:
        mode.trace = builder
        x, memories = builder.step_row(row_shape, row_dtype), [builder.memory((n,), dtype) for n in widths]
        updates = step(x, list(memories), *[builder.share(*_widened(*weight)) for weight in weights])
        for memory, new in zip(memories, updates, strict=True):
            builder.update(who, memory, new)
        traced = builder.finish([builder.updates[memory._number] for memory in memories[:outputs]])
    finally:
        mode.trace = builder.parent
        builder.release()
    return TracedCell(traced, (zero(dtype, backend),) * len(widths), outputs)


def _widened(shape: Shape, dtype: np.dtype) -> Layout:
    """What `widened` makes of such a tensor."""
    return shape, mode.float if dtype == FLOAT32 else dtype


def initial_state(who: str, state: Any, x: LoDTensor, width: int) -> LoDTensor | None:
    """`state`, once it is known to hold `width` numbers for each innermost sequence of `x`; None stays None."""
    if state is None:
        return None
    state, per_sequence = as_tensor(who, state, [x]), lengths(x)
    if state.shape != (per_sequence.shape[0], width):
        raise bad_value(
            f"{who}: an initial state must be {rules.show((per_sequence.shape[0], width))}, one row for each "
            f"innermost sequence of the input, not {rules.show(state.shape)}."
        )
    rules.check_floats(who, [widened(x), widened(state)])
    rules.common_lod(who, [per_sequence, state])
    return state
