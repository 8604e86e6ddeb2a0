"""Inference a window of steps at a time, so that what is stored between the parts of a plan does not grow with them.

A sequence that is resumed gives the same bits as the whole, so no result changes.
"""

from collections.abc import Sequence

import numpy as np

from seqkit_kernels.segments import Segments

from ..._compiler import Plan
from ..._core.mode import mode
from ..._core.tensor import LoDTensor
from ..._primitives.indexing import take
from .planned import run_plan
from .schedule import Results, Schedule
from .stepwise import in_order

_WINDOW_BYTES = 1 << 25


def run_in_windows(plan: Plan, schedule: Schedule, inputs: Sequence[LoDTensor]) -> Results:
    steps, block = schedule.steps, plan.block
    if plan.passing_bytes * steps.total <= _WINDOW_BYTES or block.stop:
        return run_plan(plan, schedule, inputs)
    if mode.recording and any(x.requires_grad for x in inputs):
        return run_plan(plan, schedule, inputs)

    inputs, stepping, parts = list(inputs), len(block.steps), []
    memories = slice(first := stepping + len(block.statics), first + len(block.memories))
    done = np.zeros_like(steps.lengths)
    while running := np.count_nonzero(left := steps.lengths - done):
        window = Segments(np.minimum(left, max(_WINDOW_BYTES // (plan.passing_bytes * int(running)), 1)))
        starts = steps.offsets[:-1] + (left - window.lengths if schedule.reverse else done)
        items = starts[window.seq_ids] + window.positions
        given = [take(x, items) for x in inputs[:stepping]] + inputs[stepping:]
        outputs, inputs[memories], _ = run_plan(plan, schedule._replace(steps=window), given)
        parts.append((items, outputs))
        done = done + window.lengths
    return Results(in_order(parts), inputs[memories], steps)
