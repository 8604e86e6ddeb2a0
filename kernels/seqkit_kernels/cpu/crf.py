"""The loss of a linear-chain CRF and its gradients, in float64 logarithms, with vectors along the tags.

The forward pass keeps `incoming [rows, tags]`: the total score of all paths into each tag, before its emission.
The backward pass carries each tag's probability to the row before, in the shares that made up that total.
Totals grow with the length, and their rounding with them, so each row's probabilities are scaled to add up to 1 again.
"""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from ..backend import PullBack
from ..formula import FLOAT64, conversion
from ..segments import Segments
from . import jobs, memory, pointwise, reduce, threads
from .codegen import elementary
from .codegen.code import SCALAR, Code, Lanes
from .codegen.formulas import RowReduction
from .codegen.jit import Generator, kernel
from .codegen.target import Target
from .codegen.values import Operand, Val

_START, _STOP, _MOVES = range(3)  # rows of the transition matrix
_MOST_TASKS = 16  # each has a partial gradient of its own, so their number must not depend on the threads


class _Batch:
    """What both kernels read. Their own arrays start at argument `FREE`."""

    FREE = 8

    def __init__(self, code: Code, dtype: np.dtype) -> None:
        (arguments, task, _), self.code, self.dtype = code.args, code, dtype
        tasks, count, self.tags = code.words(arguments, 3)
        self.emissions, self.transitions, self.labels, self.offsets, self.incoming = code.arrays(arguments, 5, 3)
        self.share = count.portion(task, tasks)

    def read(self, matrix: Val, row: Operand, tag: Val, lanes: Lanes = SCALAR) -> Val:
        dtype = FLOAT64 if matrix is self.incoming else self.dtype
        return self.code.load(matrix, self.tags * row + tag, dtype, lanes).cast(FLOAT64)

    def reached(self, row: Val, tag: Val) -> Val:
        return self.read(self.incoming, row, tag) + self.read(self.emissions, row, tag)

    def moved(self, row: Val, source: Val, tag: Val, lanes: Lanes) -> Val:
        """The score of all paths through `source` at the row before, and on to `tag`."""
        return self.reached(row - 1, source).splat(lanes.size) + self.read(
            self.transitions, source + _MOVES, tag, lanes
        )

    def ended(self, row: Val, tag: Val) -> Val:
        return self.reached(row, tag) + self.read(self.transitions, _STOP, tag)

    def log_sum(self, term: Callable[[Val], Val], lanes: int | None = None) -> Val:
        """Over all tags."""
        code = self.code
        top, total = (code.variable(code.constant(start, FLOAT64, lanes)) for start in (elementary.LOWEST, 0))
        with code.range(0, self.tags) as tag:
            top.set(top.get().at_least(term(tag)))
        with code.range(0, self.tags) as tag:
            total.set(total.get() + elementary.exp(code, term(tag) - top.get()))
        return top.get() + elementary.log(code, total.get())

    def walk_labels(self, start: Val, stop: Val, visit: Callable[[bool, Operand, Val], None]) -> None:
        """Calls `visit(is an emission?, row, tag)` for each score on the labelled path."""
        source = self.code.variable(_START)
        with self.code.range(start, stop) as row:
            tag = self.code.load(self.labels, row)
            visit(False, source.get(), tag)
            visit(True, row, tag)
            source.set(tag + _MOVES)
        visit(False, _STOP, source.get() - _MOVES)


def _generate_loss(module: ir.Module, target: Target, dtype: np.dtype) -> None:
    count = target.lanes(FLOAT64)
    with Code(module, target, "crf", 3) as code:
        b, (losses,) = _Batch(code, dtype), code.arrays(code.args[0], 1, _Batch.FREE)
        with code.range(*b.share) as sequence:
            (start, stop), loss = code.words(b.offsets + sequence * 8, 2), code.variable(code.constant(0, FLOAT64))
            with code.when(start < stop):
                with code.range(0, b.tags) as tag:
                    code.store(b.read(b.transitions, _START, tag), b.incoming, start * b.tags + tag)
                with jobs.long_range(code, start + 1, stop) as row:

                    def advance(tag: Val, lanes: Lanes) -> None:
                        total = b.log_sum(lambda source: b.moved(row, source, tag, lanes), count)
                        code.store(total, b.incoming, row * b.tags + tag, lanes)

                    code.columns(b.tags, count, advance)

                def score(emission: bool, row: Operand, tag: Val) -> None:
                    loss.set(loss.get() + b.read(b.emissions if emission else b.transitions, row, tag))

                b.walk_labels(start, stop, score)
                loss.set(b.log_sum(lambda tag: b.ended(stop - 1, tag)) - loss.get())
            code.store(loss.get().cast(dtype), losses, sequence)


def _generate_gradients(module: ir.Module, target: Target, dtype: np.dtype) -> None:
    count = target.lanes(FLOAT64)
    with Code(module, target, "crf", 3) as code:
        b, task = _Batch(code, dtype), code.args[1]
        dy, d_emissions, partials, scratch = code.arrays(code.args[0], 4, b.FREE)
        d_transitions = partials + task * (b.tags + _MOVES) * b.tags * 8

        def shares(row: Val) -> Val:
            """`dy` times each tag's probability. Two rows' worth are kept at a time."""
            return scratch + (2 * task + (row & 1)) * b.tags * 8

        def add(value: Val, row: Operand, tag: Val, lanes: Lanes = SCALAR) -> None:
            total = code.load(d_transitions, b.tags * row + tag, FLOAT64, lanes) + value
            code.store(total, d_transitions, b.tags * row + tag, lanes)

        def settle(row: Val, share_of: Callable[[Val], Val]) -> None:
            """Keeps the row's shares, which then add up to `scale`, and writes its emissions' gradient."""
            mass, label = code.variable(scale.like(0)), code.load(b.labels, row)
            with code.range(0, b.tags) as tag:
                code.store(share := share_of(tag), shares(row), tag)
                mass.set(mass.get() + share)
            correction = mass.get().differs(0).choose(scale / mass.get(), 1)
            with code.range(0, b.tags) as tag:
                code.store(share := code.load(shares(row), tag, FLOAT64) * correction, shares(row), tag)
                code.store(tag.equals(label).choose(share - scale, share).cast(dtype), d_emissions, row * b.tags + tag)

        def leaving(row: Val, source: Val) -> Val:
            """The share of `source` at the row before: the sum of its moves, each of which is counted here."""
            total = RowReduction(code, "sum", FLOAT64, count)

            def retreat(tag: Val, lanes: Lanes) -> None:
                whole = b.read(b.incoming, row, tag, lanes).at_least(elementary.LOWEST)
                part = elementary.exp(code, b.moved(row, source, tag, lanes) - whole)
                total.include(share := part * code.load(shares(row), tag, FLOAT64, lanes), lanes)
                add(share, source + _MOVES, tag, lanes)

            code.columns(b.tags, count, retreat)
            return total.result()

        with code.range(*b.share) as sequence:
            (start, stop), scale = code.words(b.offsets + sequence * 8, 2), code.load(dy, sequence, dtype).cast(FLOAT64)
            with code.when(start < stop):
                total = b.log_sum(lambda tag: b.ended(stop - 1, tag))
                possible = total.differs(-math.inf)  # a sequence with no path gets zero gradient
                total, scale = possible.choose(total, 0), possible.choose(scale, 0)
                settle(stop - 1, lambda tag: scale * elementary.exp(code, b.ended(stop - 1, tag) - total))
                with code.range(0, b.tags) as tag:
                    add(code.load(shares(stop - 1), tag, FLOAT64), _STOP, tag)
                with jobs.long_range(code, 1, stop - start) as back:
                    settle(stop - back - 1, lambda source: leaving(stop - back, source))
                with code.range(0, b.tags) as tag:
                    add(code.load(shares(start), tag, FLOAT64), _START, tag)
                b.walk_labels(start, stop, lambda emission, *at: None if emission else add(-scale, *at))


def crf(
    emissions: np.ndarray, transitions: np.ndarray, labels: np.ndarray, steps: Segments
) -> tuple[np.ndarray, PullBack]:
    dtype, tags, tasks = emissions.dtype, emissions.shape[1], min(steps.count, _MOST_TASKS)
    incoming, losses = memory.empty(emissions.shape, FLOAT64), memory.empty((steps.count, 1), dtype)
    arrays = emissions, transitions, labels, steps.offsets, incoming

    def run(generate: Generator, *more: np.ndarray) -> None:
        if tasks:
            work = emissions.size * tags * elementary.EXP_WORK
            threads.pool().run(kernel("crf", generate, dtype), tasks, (tasks, steps.count, tags), arrays + more, work)

    def pull_back(dy: np.ndarray) -> list[np.ndarray]:
        d_emissions = memory.empty(emissions.shape, dtype)
        partials = memory.zeros((1, tasks, transitions.size), FLOAT64)
        run(_generate_gradients, dy, d_emissions, partials, memory.empty((tasks, 2, tags), FLOAT64))
        total = reduce.reduce("sum", partials).reshape(transitions.shape)
        return [d_emissions, *pointwise.apply_formula(conversion(dtype), [total], total.shape)]

    run(_generate_loss, losses)
    return losses, pull_back
