"""The time loop. Sequences never interact, so each task takes a group of them to their ends, alone.

The paths differ in how they form groups, and so in the order of all the work:
"sequence" has one sequence in each; "batch" has one group for each thread, which advances all its running
sequences a step at a time; "auto" has groups small enough for their state to stay in cache.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from ..fusion import Fusion
from ..program import Program
from ..segments import Segments
from . import matmul, memory, threads
from .codegen.code import BYTE, Code
from .codegen.jit import Library
from .codegen.target import Target
from .memory import address
from .step import CHUNK, Scratch, Step


def _product_dtypes(program: Program) -> list[np.dtype]:
    return list(dict.fromkeys(value.dtype for value in program.values if value.op == "product"))


def _generate(module: ir.Module, target: Target, program: Program) -> None:
    """Task t runs the sequences `order[bounds[t]:bounds[t + 1]]`, and keeps its list of running ones there."""
    ragged, dtypes = [i for i, buffer in enumerate(program.buffers) if buffer.ragged], _product_dtypes(program)
    with Code(module, target, "loop", 3) as code:
        arguments, task, thread = code.args
        words = iter(code.words(arguments, 7 + len(dtypes) + len(program.buffers) + len(ragged)))
        order, bounds, offsets, reverse, scratch, scratch_bytes, longest = (next(words) for _ in range(7))
        products = {dtype: next(words) for dtype in dtypes}
        buffers = [next(words) for _ in program.buffers]
        extents = {buffer: next(words) for buffer in ragged}
        body = Step(code, program, buffers, extents, products, scratch + thread * scratch_bytes, longest)

        group = order + code.load(bounds, task) * 8
        running, step = code.variable(code.load(bounds, task + 1) - code.load(bounds, task)), code.variable(0)
        rows = code.stack(CHUNK)
        with code.loop(lambda: running.get() > 0):
            count, chunks = running.get(), (running.get() + (CHUNK - 1)) // CHUNK
            with code.range(0, chunks) as chunk:
                first = count * chunk // chunks
                size, sequences = count * (chunk + 1) // chunks - first, group + first * 8
                with code.range(0, size) as slot:
                    start, stop = code.words(offsets + code.load(sequences, slot) * 8, 2)
                    code.store((reverse > 0).choose(stop - 1 - step.get(), start + step.get()), rows, slot)
                body.emit(size, sequences, rows, step.get() & 1)

            step.set(step.get() + 1)
            running.set(0)
            with code.range(0, count) as slot:
                sequence = code.load(group, slot)
                start, stop = code.words(offsets + sequence * 8, 2)
                continues = stop - start > step.get()
                if program.stop is not None:
                    continues &= code.load(buffers[program.stop], sequence, BYTE).equals(0)
                with code.when(continues):
                    code.store(sequence, group, running.get())
                    running.set(running.get() + 1)


def group_bounds(lengths: np.ndarray, path: str, helpers: int) -> np.ndarray:
    """Cut non-empty sequences, longest first, into groups of neighbours with about equal numbers of rows.

    Neighbours end together, which keeps tiles full and the number of passes over the weights low.
    """
    count = len(lengths)
    groups = helpers if path == "batch" else helpers * -(-count // (helpers * CHUNK))
    if path == "sequence" or groups >= count:
        return np.arange(count + 1, dtype=np.int64)
    if groups == 1:
        return np.array([0, count], np.int64)
    ends = np.add.accumulate(lengths)
    return (ends - lengths / 2).searchsorted(np.arange(groups + 1) * (ends[-1] / groups))


class CpuLoop:
    def __init__(self, program: Program) -> None:
        self._task = Library(("loop",), _generate, program).task("loop")
        self._scratch = Scratch(Fusion(program))
        self._products = [matmul.kernels(dtype).product.address for dtype in _product_dtypes(program)]
        self._work_per_row = sum(
            value.width * (program.values[value.args[0]].width if value.op == "product" else 8)
            for value in program.values
        )

    def __call__(
        self, steps: Segments, buffers: Sequence[Any], extents: Sequence[Segments], reverse: bool, path: str
    ) -> None:
        if steps.total == 0:
            return
        pool, order = threads.pool(), steps.order[: np.count_nonzero(steps.lengths)].copy()
        helpers = threads.share(steps.total * self._work_per_row, matmul.WORK_PER_THREAD)
        bounds = group_bounds(steps.lengths[order], path, helpers)
        longest = max([extent.longest for extent in extents], default=0)
        scratch = memory.empty((pool.size, self._scratch.bytes(longest, min(CHUNK, len(order)))), BYTE)
        arguments = [address(order), address(bounds), address(steps.offsets), reverse]
        arguments += [address(scratch), scratch.shape[1], longest, *self._products]
        arguments += [address(each.panels if type(each) is matmul.PackedMatrix else each) for each in buffers]
        arguments += [address(extent.offsets) for extent in extents]
        pool.run(self._task, arguments, len(bounds) - 1)


compile_loop = lru_cache(maxsize=256)(CpuLoop)
