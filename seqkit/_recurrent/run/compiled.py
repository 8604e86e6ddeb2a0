"""A block as one native loop: its buffers are allocated here, and the back end does the rest."""

from collections.abc import Sequence

import numpy as np

from seqkit_kernels.backend import Backend
from seqkit_kernels.formula import BOOL
from seqkit_kernels.segments import Segments

from ..._core import lod
from ..._core.lod import LoD
from ..._core.mode import mode
from ..._core.tensor import LoDTensor
from ..._primitives.indexing import CheckIds
from ..graph import Block
from ..plan.lower import Lowered
from .schedule import Schedule


class CompiledLoop:
    def __init__(self, block: Block, backend: Backend) -> None:
        self._block, self._backend, self._lowered = block, backend, Lowered(block)
        self._loop = backend.compile_loop(self._lowered.program)
        first = len(block.steps + block.statics)
        self._memories = [(i, block.specs[number].shape[1:]) for i, number in enumerate(block.memories, first)]
        self._outputs = [block.specs[number] for number in block.outputs]
        self._ragged = [i for i, buffer in enumerate(self._lowered.program.buffers) if buffer.ragged]

    def __call__(
        self, schedule: Schedule, inputs: Sequence[LoDTensor]
    ) -> tuple[list[LoDTensor], list[LoDTensor], list[LoDTensor]]:
        """The outputs, final memories and totals. Nothing goes on the tape."""
        block, kernels, lowered, steps, wrap = (
            self._block,
            self._backend,
            self._lowered,
            schedule.steps,
            LoDTensor._wrap,
        )
        for pair in lowered.agreements:
            self._check_lengths(pair, inputs, steps)

        tensors, finals = list(inputs), []
        for position, row_shape in self._memories:
            tensors[position] = wrap(kernels, kernels.broadcast(inputs[position]._data, (steps.count, *row_shape)))
            finals.append(tensors[position])
        outputs = []
        for shape, dtype, symbolic in self._outputs:
            rows = self._per_step(lowered.carriers[symbolic], inputs, steps) if symbolic else None
            data = kernels.empty(((rows or steps).total, *shape[1:]), dtype)
            outputs.append(wrap(kernels, data, LoD((rows,)) if rows else None))
        totals = []
        for value, like in block.totals:
            shape, dtype, _ = block.specs[value]
            structure = None if like is None else inputs[block.inputs.index(like)]._lod
            shape = (structure.levels[0].total if structure else steps.count, *shape[1:])
            totals.append(wrap(kernels, kernels.broadcast(kernels.from_host(np.zeros((), dtype)), shape), structure))
        tensors += outputs + totals
        if steps.total == 0:
            return outputs, finals, totals

        buffers = [x._data for x in tensors] + [kernels.empty((steps.count,), BOOL) for _ in block.stop]
        reports = []
        for extra in lowered.extras:
            if isinstance(extra, CheckIds):
                buffers.append(kernels.from_host(np.zeros(2, np.int64)))
                reports.append((extra, buffers[-1]))
            else:
                buffers.append(inputs[extra[0]]._packed(extra[1]))
        self._loop(
            steps,
            buffers,
            [tensors[i]._lod.levels[0] for i in self._ragged],
            schedule.reverse,
            schedule.path,
            mode.fast,
        )
        for check, report in reports:
            failed, index = kernels.to_host(report)
            if failed:
                raise check.error(index)
        return outputs, finals, totals

    def _per_step(self, position: int, inputs: Sequence[LoDTensor], steps: Segments) -> Segments:
        """How many rows of a ragged input each step sees."""
        level = inputs[position]._lod.levels[0]
        return level if position < len(self._block.steps) else Segments(level.lengths[steps.seq_ids])

    def _check_lengths(self, pair: tuple[int, int], inputs: Sequence[LoDTensor], steps: Segments) -> None:
        alike = (pair[0] < len(self._block.steps)) == (pair[1] < len(self._block.steps))
        a, b = (inputs[i]._lod.levels[0] if alike else self._per_step(i, inputs, steps) for i in pair)
        if problem := lod.difference([a], [b]):
            raise ValueError(f"DynamicRNN: the block combines two inputs row by row, but their LoDs differ: {problem}.")
