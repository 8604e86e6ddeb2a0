"""Choose a path for a recurrent loop, and launch it."""

from collections.abc import Sequence

import numpy as np

from ..formula import BOOL, INT64
from ..program import ONE_ROW, Program
from ..projections import split_projections
from ..segments import Segments
from . import step
from .device import Device
from .driver import DeviceArray
from .layout import Layout
from .matmul import matmul
from .pointwise import zeros

_SEQUENCES_PER_MULTIPROCESSOR = 4  # beyond this a block takes several in turn, and loads its weights once for all
_STEPS_BETWEEN_LOOKS = 16  # when generating by separate launches, to see whether every sequence has stopped


def _ranked(steps: Segments) -> np.ndarray:
    order = steps.order[: np.count_nonzero(steps.lengths)]
    return np.stack([order, steps.offsets[order], steps.lengths[order]], axis=1)


def _running(steps: Segments) -> np.ndarray:
    return steps.count - np.bincount(steps.lengths).cumsum()[:-1]


class CudaLoop:
    def __init__(self, device: Device, program: Program) -> None:
        self._device, (self._projections, program) = device, split_projections(program)
        self._program = program
        self.layouts = {path: Layout(program, device.limits, path) for path in ("sequence", "batch")}
        self._ragged = [i for i, buffer in enumerate(program.buffers) if buffer.ragged]

    def choose(self, steps: Segments) -> str:
        """Sequence-wise needs no grid barrier, so it wins while the weights stay on chip. Its products take a row at
        a time, though, so it loses once there are full tiles of rows for every multiprocessor."""
        crowded = steps.total > 8 * steps.longest * self._device.limits.multiprocessors
        sequence = self.layouts["sequence"]
        return "sequence" if sequence.resident and not (crowded and sequence.shared_bytes > 1 << 16) else "batch"

    def _projected(self, buffers: Sequence[DeviceArray], fast: bool) -> list[DeviceArray]:
        """`buffers` and then the projections, each one product over all steps."""
        arrays = list(buffers)
        for x, weight, addend, _ in self._projections:
            rows = arrays[x].reshape(-1, arrays[weight].shape[0])
            arrays.append(matmul(self._device, rows, arrays[weight], None if addend is None else arrays[addend], fast))
        return arrays

    def __call__(
        self,
        steps: Segments,
        buffers: Sequence[DeviceArray],
        extents: Sequence[Segments],
        reverse: bool,
        path: str,
        fast: bool = False,
    ) -> None:
        device, layout = self._device, self.layouts[self.choose(steps) if path == "auto" else path]
        kernel, ranked = device.kernel(step.source, layout), device.table(steps, _ranked)
        count, multiprocessors = ranked.shape[0], device.limits.multiprocessors
        slots = count if layout.path == "batch" else min(count, _SEQUENCES_PER_MULTIPROCESSOR * multiprocessors)
        rows = {ONE_ROW: slots} | {i: extent.total for i, extent in zip(self._ragged, extents, strict=True)}
        arrays = [*self._projected(buffers, fast), *map(device.offsets, extents)]
        arrays += [device.empty((rows[run], width), dtype) for (run, dtype), width in layout.arrays.items()]
        if layout.path == "sequence":
            return kernel(slots, ranked, count, reverse, *arrays)

        stops = self._program.stop is not None
        if stops:
            arrays += [zeros(device, (count,), BOOL), zeros(device, (steps.longest,), INT64)]
        blocks = layout.shares * min(multiprocessors // layout.shares, count)
        schedule = ranked, device.table(steps, _running), reverse
        if layout.persistent:
            return kernel(blocks, *schedule, 0, steps.longest, 0, *arrays)
        for now in range(steps.longest):
            for phase in range(len(layout.phases)):
                kernel(blocks, *schedule, now, now + 1, phase, *arrays)
            if stops and (now + 1) % _STEPS_BETWEEN_LOOKS == 0 and not device.download(arrays[-1])[now]:
                break
        return None
