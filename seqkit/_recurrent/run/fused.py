"""A compiled loop and its compiled backward pass, as one entry on the tape."""

from collections.abc import Sequence
from functools import cached_property, partial

from seqkit_kernels.backend import Backend
from seqkit_kernels.segments import Segments

from ..._core import tape
from ..._core.mode import FLOAT32, using
from ..._core.op import Gradients, Spec, spec_of
from ..._core.tensor import LoDTensor, constant
from ..._primitives.dense import zeros
from ..._primitives.indexing import take
from ..graph import Block, Values, evaluate
from ..plan.differentiate import differentiate
from .compiled import CompiledLoop
from .schedule import Results, Schedule


class FusedLoop:
    """For one device and one choice of the inputs that need gradients."""

    def __init__(self, block: Block, backend: Backend, wanted: Sequence[bool]) -> None:
        self._block, self._backend = block, backend
        self._backward = differentiate(block, wanted, backend) if any(wanted) else None
        self._written = block.outputs + (self._backward.saved if self._backward else ())
        self._forward_loop = CompiledLoop(block._replace(outputs=self._written), backend)

    @cached_property
    def _backward_loop(self) -> CompiledLoop:
        assert self._backward is not None
        return CompiledLoop(self._backward.loop, self._backend)

    def __call__(self, schedule: Schedule, inputs: Sequence[LoDTensor]) -> Results:
        block = self._block
        written, finals, _ = self._forward_loop(schedule, inputs)
        if block.stop:  # each sequence had room for the most steps allowed; close the gaps
            steps = Segments(finals[0].numpy()[:, 0].copy())
            items = schedule.steps.offsets[steps.seq_ids] + steps.positions
            written, schedule = [take(y, items) for y in written], schedule._replace(steps=steps)
        results = written[: len(block.outputs)] + finals
        if self._backward is not None:
            known = dict(zip(block.inputs + self._written, [*inputs, *written], strict=True))
            kept = {number: known[source] for number, source in self._backward.from_forward.items()}
            rule = partial(self._gradients, schedule, kept, [spec_of(y) for y in results])
            results = tape.record("a recurrent block", rule, inputs, results)
        return Results(results[: len(block.outputs)], results[len(block.outputs) :], schedule.steps)

    def _gradients(self, schedule: Schedule, kept: Values, specs: list[Spec], *dys: LoDTensor | None) -> Gradients:
        assert self._backward is not None
        backward, loop = self._backward, self._backward.loop
        values, some = kept | backward.constants, next(dy for dy in dys if dy is not None)
        with using(float=FLOAT32):
            for number, position in backward.from_cotangent.items():
                dy, (shape, dtype, structure) = dys[position], specs[position]
                if dy is None:
                    zero = constant(0, dtype, some)
                    dy = zero if number in loop.memories else zeros(shape, zero)._alias(structure, None)
                values[number] = dy
            inputs = [values[number] for number in loop.inputs]
            outputs, finals, totals = self._backward_loop(schedule._replace(reverse=not schedule.reverse), inputs)
            values.update(zip(loop.outputs + loop.memories + backward.totals, outputs + finals + totals, strict=True))
            evaluate(backward.tail, values)
        return [None if number is None else values[number] for number in backward.gradients]
