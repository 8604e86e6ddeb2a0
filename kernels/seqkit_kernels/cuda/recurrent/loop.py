"""Choose a path for a recurrent loop, and launch it."""

from collections.abc import Sequence

import numpy as np

from ...formula import INT64
from ...program import ONE_ROW, Program
from ...projections import split_projections
from ...segments import Segments
from ..device import Device
from ..driver import DeviceArray
from ..matmul import matmul
from . import step
from .layout import Layout

_SEQUENCE_WAVES = 4  # of blocks; beyond this a block takes several sequences in turn, and loads its weights once
_COUNTER_PITCH = 16  # as in src/team.cuh


def _schedule(steps: Segments) -> np.ndarray:
    return np.concatenate((steps.order, steps.offsets))


class CudaLoop:
    def __init__(self, device: Device, program: Program) -> None:
        self._device, (self._projections, program) = device, split_projections(program)
        self.layouts = {path: Layout(program, device.limits, path) for path in ("sequence", "batch")}
        self._ragged = [i for i, buffer in enumerate(program.buffers) if buffer.ragged]
        self._exchanges = {
            path: [layout.products[number] for number in layout.exchanged()] for path, layout in self.layouts.items()
        }
        self._fits_a_block = self.layouts["sequence"].resident

    def choose(self, steps: Segments) -> str:
        """A block to a sequence has the shortest steps, while the weights fit in it. Its products take a row at a
        time, though, so it loses once every block has several sequences to get through."""
        blocks = self.layouts["sequence"].teams
        crowded = steps.count > 2 * blocks and steps.total > 2 * blocks * steps.longest
        return "sequence" if self._fits_a_block and not crowded else "batch"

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
        kernel = device.kernel(step.source, layout)
        arrays = [*self._projected(buffers, fast), *map(device.offsets, extents)]
        teams = min(steps.count, layout.teams * (_SEQUENCE_WAVES if layout.path == "sequence" else 1))
        slots = teams * layout.members
        for (run, dtype), width in layout.arrays.items():
            rows = slots if run == ONE_ROW else extents[self._ragged.index(run)].total
            arrays.append(device.empty((rows, width), dtype))
        arrays += [device.empty((2 * slots, each.pitch), each.dtype) for each in self._exchanges[layout.path]]
        counters = device.zeros((teams, _COUNTER_PITCH), INT64) if layout.shares > 1 else device.nothing
        kernel(teams * layout.shares, device.table(steps, _schedule), steps.count, reverse, counters, *arrays)
