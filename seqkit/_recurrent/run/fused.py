"""A compiled loop and its compiled backward pass, as one entry on the tape."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from seqkit_kernels.backend import Backend
from seqkit_kernels.formula import FLOAT32
from seqkit_kernels.once import cached_property
from seqkit_kernels.segments import Segments

from ..._compiler.differentiate import differentiate
from ..._compiler.graph import Block, Values, evaluate
from ..._core import tape
from ..._core.mode import using
from ..._core.op import Gradients
from ..._core.tensor import LoDTensor, zero
from ..._primitives.indexing import take
from .compiled import CompiledLoop
from .schedule import Results, Schedule

_SPEC = attrgetter("_shape", "_dtype", "_lod")


class FusedLoop:
    """For one device and one choice of the inputs that need gradients."""

    def __init__(self, block: Block, backend: Backend, wanted: Sequence[bool]) -> None:
        self._block, self._backend = block, backend
        self._backward = differentiate(block, wanted, backend) if any(wanted) else None
        self._written = block.outputs + (self._backward.saved if self._backward else ())
        places = {number: place for place, number in enumerate(block.inputs + self._written)}
        self._kept = {n: places[source] for n, source in self._backward.from_forward.items()} if self._backward else {}
        self._forward_loop = CompiledLoop(block._replace(outputs=self._written), backend)

    @cached_property
    def _backward_loop(self) -> CompiledLoop:
        assert self._backward is not None
        return CompiledLoop(self._backward.loop, self._backend)

    def __call__(self, schedule: Schedule, inputs: Sequence[LoDTensor]) -> Results:
        block = self._block
        written, finals, _ = self._forward_loop(schedule, inputs)
        if block.stop:  # each sequence had room for the most steps allowed; close the gaps
            steps = Segments(finals[0]._host()[:, 0].copy())
            items = schedule.steps.offsets[steps.seq_ids] + steps.positions
            written, schedule = [take(y, items) for y in written], schedule._replace(steps=steps)
        count = len(block.outputs)
        if self._backward is None:
            return Results(written, finals, schedule.steps)
        results, known = written[:count] + finals, [*inputs, *written]
        kept = dict(zip(self._kept, map(known.__getitem__, self._kept.values()), strict=True))
        rule = partial(self._gradients, schedule, kept, list(map(_SPEC, results)))
        results = tape.record("a recurrent block", rule, inputs, results)
        return Results(results[:count], results[count:], schedule.steps)

    def _gradients(self, schedule: Schedule, kept: Values, specs: list[Any], *dys: LoDTensor | None) -> Gradients:
        assert self._backward is not None
        backward, loop = self._backward, self._backward.loop
        values = kept | backward.constants
        with using(float=FLOAT32):
            for number, position in backward.from_cotangent.items():
                dy, (shape, dtype, structure) = dys[position], specs[position]
                if dy is None and number in loop.memories:
                    dy = zero(dtype, self._backend)
                elif dy is None:
                    dy = LoDTensor._wrap(self._backend, self._backend.zeros(shape, dtype), structure)
                values[number] = dy
            inputs = list(map(values.__getitem__, loop.inputs))
            outputs, finals, totals = self._backward_loop(
                Schedule(schedule.steps, not schedule.reverse, schedule.path), inputs
            )
            values.update(zip(loop.outputs + loop.memories + backward.totals, outputs + finals + totals, strict=True))
            evaluate(backward.tail, values)
        return list(map(values.get, backward.gradients))  # type: ignore[arg-type]  # None stays None
