"""A block as one native loop: its buffers are allocated here, and the back end does the rest."""

from collections.abc import Sequence
from operator import attrgetter

from seqkit_kernels.backend import Backend
from seqkit_kernels.formula import BOOL, FLOAT64, INT64, conversion
from seqkit_kernels.segments import Segments

from ..._compiler.graph import Block
from ..._compiler.lower import Lowered
from ..._core import lod
from ..._core.errors import bad_value
from ..._core.lod import LoD
from ..._core.mode import mode
from ..._core.tensor import LoDTensor, zero
from ..._primitives.indexing import CheckIds
from .schedule import Schedule

_DATA = attrgetter("_data")


class CompiledLoop:
    def __init__(self, block: Block, backend: Backend) -> None:
        self._block, self._backend, self._lowered = block, backend, Lowered(block)
        self._loop = backend.compile_loop(self._lowered.program)
        first = len(block.steps + block.statics)
        self._memories = [
            (i, block.specs[number].shape[1:], zero(block.specs[number].dtype, backend))
            for i, number in enumerate(block.memories, first)
        ]
        self._outputs = [(spec.shape[1:], spec.dtype, spec.lod) for spec in map(block.specs.__getitem__, block.outputs)]
        self._totals = [
            (block.specs[value].shape[1:], block.specs[value].dtype, None if like is None else block.inputs.index(like))
            for value, like in block.totals
        ]
        self._ragged = [i for i, buffer in enumerate(self._lowered.program.buffers) if buffer.ragged]

    def __call__(
        self, schedule: Schedule, inputs: Sequence[LoDTensor]
    ) -> tuple[list[LoDTensor], list[LoDTensor], list[LoDTensor]]:
        """The outputs, final memories and totals. Nothing goes on the tape."""
        kernels, lowered, steps, wrap = self._backend, self._lowered, schedule.steps, LoDTensor._wrap
        for pair in lowered.agreements:
            self._check_lengths(pair, inputs, steps)

        tensors, finals, outputs, totals = list(inputs), [], [], []
        for position, row_shape, zeros in self._memories:
            init, shape = inputs[position], (steps.count, *row_shape)
            data = kernels.zeros(shape, init._dtype) if init is zeros else kernels.broadcast(init._data, shape)
            tensors[position] = wrap(kernels, data)
            finals.append(tensors[position])
        for row_shape, dtype, symbolic in self._outputs:
            rows = self._per_step(lowered.carriers[symbolic], inputs, steps) if symbolic else None
            outputs.append(
                wrap(kernels, kernels.empty(((rows or steps).total, *row_shape), dtype), rows and LoD((rows,)))
            )
        for row_shape, _, like in self._totals:
            structure = None if like is None else inputs[like]._lod
            shape = (structure.levels[0].total if structure else steps.count, *row_shape)
            totals.append(wrap(kernels, kernels.zeros(shape, FLOAT64), structure))
        if steps.total == 0:
            return outputs, finals, self._rounded(totals) if totals else totals

        tensors += outputs + totals
        buffers, reports = list(map(_DATA, tensors)), []
        if self._block.stop:
            buffers.append(kernels.empty((steps.count,), BOOL))
        for extra in lowered.extras:
            if isinstance(extra, CheckIds):
                buffers.append(kernels.zeros((2,), INT64))
                reports.append((extra, buffers[-1]))
            else:
                buffers.append(inputs[extra[0]]._packed(extra[1]))
        extents = [tensors[i]._lod.levels[0] for i in self._ragged] if self._ragged else ()
        self._loop(steps, buffers, extents, schedule.reverse, schedule.path, mode.fast)
        for check, report in reports:
            failed, index = kernels.to_host(report)
            if failed:
                raise check.error(index)
        return outputs, finals, self._rounded(totals) if totals else totals

    def _rounded(self, totals: list[LoDTensor]) -> list[LoDTensor]:
        """Each in the dtype of its terms."""
        kernels = self._backend
        return [
            LoDTensor._wrap(kernels, kernels.map(conversion(dtype), [x._data], x._shape)[0], x._lod)
            for x, (_, dtype, _) in zip(totals, self._totals, strict=True)
        ]

    def _per_step(self, position: int, inputs: Sequence[LoDTensor], steps: Segments) -> Segments:
        """How many rows of a ragged input each step sees."""
        level = inputs[position]._lod.levels[0]
        return level if position < len(self._block.steps) else Segments(level.lengths[steps.seq_ids])

    def _check_lengths(self, pair: tuple[int, int], inputs: Sequence[LoDTensor], steps: Segments) -> None:
        alike = (pair[0] < len(self._block.steps)) == (pair[1] < len(self._block.steps))
        a, b = (inputs[i]._lod.levels[0] if alike else self._per_step(i, inputs, steps) for i in pair)
        if problem := lod.difference([a], [b]):
            raise bad_value(f"DynamicRNN: the block combines two inputs row by row, but their LoDs differ: {problem}.")
