"""The CTC loss and its gradient, in float64 logarithms, with vectors along the states and a task for each sequence.

A label of U tokens has 2U + 1 states: blanks, with the tokens between them. `ctc_lattice` gives the layout.
Scores grow with the length, and their rounding with them, so each frame's probabilities are scaled to add up to 1.
"""

import math
import sys

import numpy as np
from llvmlite import ir

from ..backend import PullBack
from ..formula import FLOAT64
from ..lattice import GUARDS, ctc_lattice
from ..segments import Segments
from . import jobs, memory, threads
from .codegen import elementary
from .codegen.code import Code, Lanes
from .codegen.formulas import RowReduction
from .codegen.jit import kernel
from .codegen.target import Target
from .codegen.values import Val


class _Sequence:
    """What both kernels know of their sequence. Their own arrays start at argument `FREE`."""

    FREE = 9

    def __init__(self, code: Code, dtype: np.dtype) -> None:
        (arguments, self.number, _), self.code, self.dtype = code.args, code, dtype
        self.classes, self.blank, self.longest = code.words(arguments, 3)
        self.log_probs, frames, labels, tokens, lattice, cells = code.arrays(arguments, 6, 3)
        (self.start, stop), (first, end) = (code.words(offsets + self.number * 8, 2) for offsets in (frames, tokens))
        self.frames, self.tokens, self.labels = stop - self.start, end - first, labels + first * 8
        self.states, self.lattice = 2 * self.tokens + 1, lattice + code.load(cells, self.number) * 8
        self.skips, self.never = self.row(-2), code.constant(-math.inf, FLOAT64)

    def row(self, frame: Val | int) -> Val:
        return self.lattice + ((frame + 2) * (self.states + GUARDS) + GUARDS) * 8

    def element(self, frame: Val, token: Val | None) -> Val:
        """Where a token of the label, or else the blank, is in an array of `[rows, classes]`."""
        return (self.start + frame) * self.classes + (
            self.blank if token is None else self.code.load(self.labels, token)
        )

    def emission(self, frame: Val, token: Val | None = None) -> Val:
        return self.code.load(self.log_probs, self.element(frame, token), self.dtype).cast(FLOAT64)

    def arriving(self, row: Val, state: Val, lanes: Lanes, direction: int) -> Val:
        """The total of `row` over the states one move away: earlier ones for -1, later ones for 1."""
        stay, step, skip = (self.code.load(row, state + i * direction, FLOAT64, lanes) for i in range(3))
        allowed = self.code.load(self.skips, state + (1 + direction), FLOAT64, lanes)
        return elementary.log_add(self.code, stay, step, skip + allowed)

    def total(self) -> Val:
        last = self.row(self.frames - 1)
        return elementary.log_add(self.code, *(self.code.load(last, self.states - i, FLOAT64) for i in (1, 2)))


def _generate(module: ir.Module, target: Target, dtype: np.dtype) -> None:
    count = target.lanes(FLOAT64)
    with Code(module, target, "loss", 3) as code:
        s = _Sequence(code, dtype)
        with code.range(-GUARDS, 2 * s.states + GUARDS) as cell:
            code.store(s.never, s.skips, cell)
        code.store(s.never.like(0), s.row(-1))
        with code.range(1, s.tokens) as token:
            differs = code.load(s.labels, token).differs(code.load(s.labels, token - 1))
            code.store(differs.choose(s.never.like(0), s.never), s.skips, 2 * token + 1)
        with jobs.long_range(code, 0, s.frames) as frame:
            row, blank = s.row(frame), s.emission(frame)
            for place, value in enumerate([s.never] * GUARDS + [blank], -GUARDS):
                code.store(value, row, place)
            with code.range(0, s.tokens) as token:
                code.store(s.emission(frame, token), row, 2 * token + 1)
                code.store(blank, row, 2 * token + 2)
        with jobs.long_range(code, 0, s.frames) as frame:

            def advance(state: Val, lanes: Lanes) -> None:
                emitted = code.load(s.row(frame), state, FLOAT64, lanes)
                code.store(emitted + s.arriving(s.row(frame - 1), state, lanes, -1), s.row(frame), state, lanes)

            code.columns(s.states, count, advance)
        code.store((0 - s.total()).cast(dtype), code.arrays(code.args[0], 1, s.FREE)[0], s.number)

    with Code(module, target, "gradient", 3) as code:
        s = _Sequence(code, dtype)
        dy, out, scratch, class_totals = code.arrays(code.args[0], 4, s.FREE)
        by_class = class_totals + code.args[2] * s.classes * 8  # zeros, between frames
        later, shares = (scratch + (2 * code.args[2] + i) * s.longest * 8 for i in range(2))
        total, scale = s.total(), -code.load(dy, s.number, dtype).cast(FLOAT64)
        with code.range(0, s.states + GUARDS) as state:
            code.store(state.equals(s.states - 1).choose(s.never.like(0), s.never), later, state)
        with code.when(total.differs(-math.inf)), jobs.long_range(code, 0, s.frames) as back:
            frame, mass = s.frames - 1 - back, RowReduction(code, "sum", FLOAT64, count)

            def retreat(state: Val, lanes: Lanes) -> None:
                rest = s.arriving(later, state, lanes, 1)
                code.store(rest, later, state, lanes)
                through = code.load(s.row(frame), state, FLOAT64, lanes) + rest - total.splat(count)
                code.store(share := elementary.exp(code, through), shares, state, lanes)
                mass.include(share, lanes)

            def add(value: Val, address: Val, index: Val | int) -> None:
                code.store(code.load(address, index, value.dtype) + value, address, index)

            code.columns(s.states, count, retreat)
            blank, blanks = s.emission(frame), code.variable(code.load(shares, 0, FLOAT64))
            add(blank, later, 0)
            with code.range(0, s.tokens) as token:
                add(s.emission(frame, token), later, 2 * token + 1)
                add(blank, later, 2 * token + 2)
                add(code.load(shares, 2 * token + 1, FLOAT64), by_class, code.load(s.labels, token))
                blanks.set(blanks.get() + code.load(shares, 2 * token + 2, FLOAT64))
            factor = scale / mass.result().at_least(sys.float_info.epsilon)  # huge scores can round it to 0
            add((blanks.get() * factor).cast(dtype), out, s.element(frame, None))
            with code.range(0, s.tokens) as token:  # the first token of a class takes its whole total
                label = code.load(s.labels, token)
                add((code.load(by_class, label, FLOAT64) * factor).cast(dtype), out, s.element(frame, token))
                code.store(factor.like(0), by_class, label)


def ctc(
    log_probs: np.ndarray, frames: Segments, labels: np.ndarray, tokens: Segments, blank: int
) -> tuple[np.ndarray, PullBack]:
    cells, dtype, longest = ctc_lattice(frames, tokens), log_probs.dtype, 2 * tokens.longest + 1 + GUARDS
    lattice, losses = memory.empty((cells.total,), FLOAT64), memory.empty((frames.count, 1), dtype)
    arrays = log_probs, frames.offsets, labels, tokens.offsets, lattice, cells.offsets

    def run(pool: threads.Pool, name: str, *more: np.ndarray) -> None:
        if frames.count:
            words, work = (log_probs.shape[1], blank, longest), 3 * cells.total * elementary.EXP_WORK
            pool.run(kernel(name, _generate, dtype), frames.count, words, arrays + more, work)

    def pull_back(dy: np.ndarray) -> list[np.ndarray]:
        out, pool = memory.zeros(log_probs.shape, dtype), threads.pool()
        class_totals = memory.zeros((pool.size, log_probs.shape[1]), FLOAT64)
        run(pool, "gradient", dy, out, memory.empty((pool.size, 2, longest), FLOAT64), class_totals)
        return [out]

    run(threads.pool(), "loss", losses)
    return losses, pull_back
