"""The time loop. Sequences never interact, so each task takes a group of them to their ends, alone.

The paths differ in how they form groups, and so in the order of all the work:
"sequence" has one sequence in each; "batch" has one group for each thread, which advances all its running
sequences a step at a time; "auto" has groups small enough for their state to stay in cache.

With few sequences or large weights there is one group instead, and the threads are a team that divides each
product's columns and each sweep's slots.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from llvmlite import ir

from ..fusion import Sweep
from ..program import ONE_ROW, Program
from ..segments import Segments
from . import jobs, matmul, memory, pointwise, threads
from .codegen.code import BYTE, Code
from .codegen.jit import Library
from .codegen.target import Target
from .codegen.values import Val
from .step import CHUNK, WINDOW, Call, Chunk, Layout, Step

_SWEEP_WORK = 8  # what one element of a sweep's value costs, in multiply-adds
_ROW_WORK = 1024  # what the narrowest row costs
_ROWS_PER_PASS = 1  # what a step costs a group besides its rows; 0.5 to 1.5 did equally well on Zen 5
_WORTH_BALANCING = 1 << 24  # multiply-adds; the balancing itself takes as long as a tenth of them
_SCRATCH_BYTES = 1 << 24  # each slot has room for the longest run, so beyond this a chunk has fewer slots
_CACHED_WEIGHTS = 3 << 18  # bytes that stay in a core's L2 from step to step


def _generate_sweeps(module: ir.Module, target: Target, layout: Layout, sweeps: list[Sweep]) -> Code:
    """A task that takes its share of a chunk's slots. Its arguments are the number of shares and the chunk."""
    with Code(module, target, module.get_unique_name("sweeps"), 3) as code:
        arguments, share, thread = code.args
        shares, chunk = code.load(arguments), Chunk(*code.words(arguments, len(Chunk._fields), 1))
        Step(code, layout, chunk, thread).sweeps(sweeps, *chunk.size.portion(share, shares))
    return code


def _generate_product(module: ir.Module, target: Target, layout: Layout, number: int) -> Code:
    """Its arguments are the direction and the chunk. LLVM's time grows faster than a function, so each has its own."""
    with Code(module, target, module.get_unique_name("product"), 1 + len(Chunk._fields)) as code:
        chunk = Chunk(*code.args[1:])
        Step(code, layout, chunk, chunk.owner).product(number, code.args[0])
    return code


def _emit_step(code: Code, layout: Layout, call: Call, chunk: Chunk, backwards: Val) -> None:
    for are_sweeps, group in groupby(layout.fusion.passes, lambda each: isinstance(each, Sweep)):
        passes: list[Any] = list(group)
        if not are_sweeps:
            for number in passes:
                code.call(_generate_product(code.function.module, code.target, layout, number), backwards, *chunk)
            continue
        task = _generate_sweeps(code.function.module, code.target, layout, passes)
        work = sum(
            _SWEEP_WORK * s.width * (len(s.values) + 1) * (1 if s.rows == ONE_ROW else call.longest) for s in passes
        )
        shares = call.threads.at_most(chunk.size).at_most(chunk.size * work // matmul.WORK_PER_THREAD).at_least(1)
        jobs.share_out(code, (call.run, call.pool), task, shares, chunk, chunk.owner)


def _generate(module: ir.Module, target: Target, program: Program) -> None:
    """Task t runs the sequences `order[bounds[t]:bounds[t + 1]]`; or if `groups` is given, that share of `order`.

    The running ones are those at the front. A program that stops sequences keeps that so by rewriting `order`.
    """
    layout = Layout(program)
    assert program.stop is None or not layout.projections, "rows are projected ahead only where lengths are known"
    with Code(module, target, "loop", 3) as code:
        arguments, task, thread = code.args
        call = Call(code, layout, arguments)
        begin, end = map(code.variable, call.count.portion(task, call.groups.at_least(1)))
        with code.when(call.groups.equals(0)):
            begin.set(code.load(call.bounds, task))
            end.set(code.load(call.bounds, task + 1))
        group, running = call.order + begin.get() * 8, code.variable(end.get() - begin.get())
        window = call.scratch + thread * call.scratch_bytes
        step, listed, used, windows = (code.variable(0) for _ in range(4))
        rows, longest = code.stack(WINDOW), call.longest
        slots = (call.scratch_bytes - layout.bytes(longest, 0)) // (layout.bytes(longest, 1) - layout.bytes(longest, 0))

        def list_rows(sequences: Val, size: Val, alone: Val) -> None:
            """This step's rows; and while they fit, later steps' too, if the chunk is the only one."""
            when, more = code.variable(step.get()), code.variable(1)
            listed.set(0)
            with code.loop(lambda: more.get() > 0):
                before = listed.get()
                with code.range(0, size) as slot:
                    start, stop = code.words(call.offsets + code.load(sequences, slot) * 8, 2)
                    with code.when(when.get() < stop - start):
                        code.store(
                            (call.reverse > 0).choose(stop - 1 - when.get(), start + when.get()), rows, listed.get()
                        )
                        listed.set(listed.get() + 1)
                when.set(when.get() + 1)
                added = listed.get() - before
                more.set((alone & (listed.get() + added <= WINDOW)).choose(added, 0) if layout.projections else 0)

        def last_has_ended() -> Val:
            start, stop = code.words(call.offsets + code.load(group, running.get().at_least(1) - 1) * 8, 2)
            return (running.get() > 0) & (stop - start <= step.get())

        def drop_ended() -> None:
            with code.when(running.get() > 0), code.loop(last_has_ended):
                running.set(running.get() - 1)

        drop_ended()
        with code.loop(lambda: (running.get() > 0) & jobs.wanted(code, arguments)):
            count, chunks = running.get(), (running.get() + slots - 1) // slots
            with jobs.long_range(code, 0, chunks) as index:
                first, after = count.portion(index, chunks)
                size, sequences = after - first, group + first * 8
                with code.when(used.get().equals(listed.get())):
                    list_rows(sequences, size, chunks.equals(1))
                    ahead = Chunk(arguments, listed.get(), sequences, rows, window, thread)
                    Step(code, layout, ahead, thread).project(windows.get() & 1)
                    windows.set(windows.get() + 1)
                    used.set(0)
                at = used.get()
                chunk = Chunk(arguments, size, sequences, rows + at * 8, window + at * layout.window_row, thread)
                _emit_step(code, layout, call, chunk, step.get() & 1)
                used.set(at + size)

            step.set(step.get() + 1)
            if program.stop is not None:
                running.set(0)
                with code.range(0, count) as slot:
                    sequence = code.load(group, slot)
                    with code.when(code.load(call.buffer(program.stop), sequence, BYTE).equals(0)):
                        code.store(sequence, group, running.get())
                        running.set(running.get() + 1)
            drop_ended()


def balanced_bounds(lengths: np.ndarray, groups: int) -> np.ndarray:
    """Cut sequences, longest first, into groups of neighbours with about equal work.

    Neighbours end together, which keeps tiles full and the number of passes over the weights low. Even so the first
    group has many steps with few rows, and a pass over the weights for each.
    """
    ends = np.add.accumulate(lengths)
    middles = ends - lengths / 2 + (lengths[0] - lengths) * (_ROWS_PER_PASS / groups)
    bounds = middles.searchsorted(np.arange(groups + 1) * (ends[-1] / groups))
    bounds[-1] = len(lengths)
    return bounds


class CpuLoop:
    def __init__(self, program: Program) -> None:
        self._task, self._layout = Library(("loop",), _generate, program).task("loop"), Layout(program)
        self._products = [matmul.kernels(dtype).rows_product.address for dtype in self._layout.product_dtypes]
        self._stops, values = program.stop is not None, self._layout.fusion.values
        self._weight_bytes = sum(
            v.width * values[v.args[0]].width * v.dtype.itemsize for v in values if v.op == "product"
        )
        self._work = [0, 0]  # for each step of a sequence, and for each row of its ragged runs
        for value in program.values:
            each = program.values[value.args[0]].width if value.op == "product" else _SWEEP_WORK
            self._work[value.rows != ONE_ROW] += value.width * each

    def groups(self, count: int, helpers: int, path: str) -> int:
        """How many groups `count` sequences form. If it is 1, then `helpers` threads are its team."""
        if path == "sequence":
            return count
        if count < helpers or (self._weight_bytes > _CACHED_WEIGHTS and count <= helpers * CHUNK):
            return 1
        return helpers if path == "batch" else helpers * -(-count // (helpers * CHUNK))

    def __call__(
        self,
        steps: Segments,
        buffers: Sequence[Any],
        extents: Sequence[Segments],
        reverse: bool,
        path: str,
        fast: bool = False,
    ) -> None:
        pool, count = threads.pool(), steps.count
        bounds = order = pointwise.broadcast(steps.order, (count,)) if self._stops else steps.order
        longest = max([extent.longest for extent in extents]) if extents else 0
        work = steps.total * (self._work[0] + self._work[1] * longest)
        helpers = threads.share(work, matmul.WORK_PER_THREAD)
        groups = even = self.groups(count, helpers, path)
        if 1 < groups == helpers < count:  # too few to even out by taking turns
            if path == "auto" and work < _WORTH_BALANCING:
                groups = even = min(count, 2 * helpers)
            else:
                bounds, even = balanced_bounds(steps.lengths[order], groups), 0
        team = (helpers, *pool.team()) if groups == 1 < helpers else (1, 0, 0)
        slots = min(CHUNK, count)
        if (each := self._layout.bytes(longest, slots)) > _SCRATCH_BYTES:
            each = self._layout.bytes(longest, max(1, slots * _SCRATCH_BYTES // each))
        scratch = memory.empty((pool.size, each), BYTE)
        words = *team, reverse, each, longest, count, even, *self._products
        arrays = [order, bounds, steps.offsets, scratch, *buffers]
        if extents:
            arrays += [extent.offsets for extent in extents]
        pool.run(self._task, groups, words, arrays, work + steps.total * (1 + longest) * _ROW_WORK)


compile_loop = lru_cache(maxsize=256)(CpuLoop)
