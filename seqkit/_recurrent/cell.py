"""A step function, traced and then run over the innermost sequences of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqkit_kernels.backend import Shape
from seqkit_kernels.formula import FLOAT32

from .._core.errors import bad_value
from .._core.mode import mode
from .._core.op import apply, widened
from .._core.tensor import ROWS, LoDTensor, zero
from .._primitives import random, rules
from .._primitives.dense import as_tensor
from .._primitives.sequence import lengths
from .builder import Builder, Traced
from .scan import scan

StepFunction = Callable[..., Sequence[LoDTensor]]
Layout = tuple[Shape, np.dtype]


class TracedCell:
    """It holds the tensors that the step captured, and so is right only for as long as the step would repeat itself."""

    def __init__(self, traced: Traced, zeros: tuple[LoDTensor, ...], outputs: int) -> None:
        self.planned, self._captures, self._indexed, self._keyed = traced
        self._zeros, self._outputs = zeros, outputs

    def run(
        self,
        x: LoDTensor,
        states: Sequence[LoDTensor | None] | None,
        reverse: bool,
        path: str,
        weights: Sequence[LoDTensor] = (),
    ) -> tuple[list[LoDTensor], list[LoDTensor]]:
        """The kept states at every step, and the last value of every state. Missing first states are zeros."""
        inputs = (x, random.row_keys(lengths(x))) if self._keyed else (x,)
        inits = _or_zeros(states, self._zeros) if states else self._zeros
        op = scan(self.planned, self._indexed, reverse, path, None, True)
        results = apply(op, *inputs, *inits, *weights, *self._captures)
        return results[: self._outputs], results[self._outputs :]


def _or_zeros(states: Sequence[LoDTensor | None], zeros: Sequence[LoDTensor]) -> list[LoDTensor]:
    return [default if state is None else state for state, default in zip(states, zeros, strict=True)]


def trace_cell(
    who: str, step: StepFunction, x: LoDTensor, widths: Sequence[int], outputs: int, weights: Sequence[Layout] = ()
) -> TracedCell:
    """`step(row, states, *weights)` gives the next states, of which the first `outputs` are also kept at every step."""
    x = widened(x)
    dtype, builder = x.dtype if x.dtype.kind == "f" else mode.float, Builder(x._backend)
    try:
        mode.trace = builder
        row, memories = builder.step(x, innermost=True), [builder.memory((width,), dtype) for width in widths]
        shared = [builder.share(shape, mode.float if kind == FLOAT32 else kind) for shape, kind in weights]  # widened
        for memory, new in zip(memories, step(row, list(memories), *shared), strict=True):
            builder.update(who, memory, new)
        traced = builder.finish([builder.updates[memory._number] for memory in memories[:outputs]])
    finally:
        mode.trace = builder.parent
        builder.release()
    return TracedCell(traced, (zero(dtype, x._backend),) * len(widths), outputs)


def initial_state(who: str, state: Any, x: LoDTensor, width: int) -> LoDTensor | None:
    """`state`, once it is known to hold `width` numbers for each innermost sequence of `x`; None stays None."""
    if state is None:
        return None
    state, shape = as_tensor(who, state, [x]), (ROWS if x._trace else x._lod.levels[-1].count, width)
    if state._shape != shape:
        raise bad_value(
            f"{who}: an initial state must be {rules.show(shape)}, one row for each "
            f"innermost sequence of the input, not {rules.show(state.shape)}."
        )
    rules.check_floats(who, [widened(x), widened(state)])
    if state._lod or x._lod.depth > 1:
        rules.common_lod(who, [lengths(x), state])
    return state
