"""A step function traced once and then run over the innermost sequences of any batch."""

from collections.abc import Callable, Sequence
from typing import Any

from seqkit_kernels.backend import Shape

from .._core.errors import bad_value
from .._core.mode import mode, using
from .._core.op import apply, widened
from .._core.tensor import LoDTensor, zero
from .._primitives import random, rules
from .._primitives.dense import as_tensor
from .._primitives.sequence import lengths
from .builder import Builder
from .scan import scan

StepFunction = Callable[[LoDTensor, list[LoDTensor]], Sequence[LoDTensor]]


class TracedCell:
    """`step(x, states)` gives the next states, of which the first `outputs` are also kept at every step.

    A `reusable` cell may be run again after the parameters that `step` reads have changed.
    """

    def __init__(
        self, who: str, step: StepFunction, x: LoDTensor, shapes: Sequence[Shape], outputs: int, reusable: bool
    ) -> None:
        x = widened(x)
        dtype = x.dtype if x.dtype.kind == "f" else mode.float
        with using(recording=True):
            builder = Builder(x._backend, reusable=reusable)
            try:
                with using(trace=builder):
                    row = builder.step(x, innermost=True)
                    memories = [builder.memory(shape, dtype) for shape in shapes]
                    for memory, new in zip(memories, step(row, list(memories)), strict=True):
                        builder.update(who, memory, new)
                    self.traced = builder.finish([builder.updates[memory._number] for memory in memories[:outputs]])
            finally:
                builder.release()
        self._zero, self._count, self._outputs = zero(dtype, x._backend), len(shapes), outputs

    def run(
        self, x: LoDTensor, states: Sequence[LoDTensor | None] | None, reverse: bool, path: str
    ) -> tuple[list[LoDTensor], list[LoDTensor]]:
        """The kept states at every step, and the last value of every state. Missing first states are zeros."""
        planned, captures, indexed, keyed = self.traced
        keys = [random.row_keys(lengths(x))] if keyed else []
        inits = [self._zero if state is None else state for state in states] if states else [self._zero] * self._count
        results = apply(scan(planned, indexed, reverse, path, None, True), x, *keys, *inits, *captures)
        return results[: self._outputs], results[self._outputs :]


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
