"""A whole block as one op, which is how a block comes to work inside another block."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqkit_kernels.formula import INT64
from seqkit_kernels.segments import Segments

from .._core import lod
from .._core.arguments import one_of
from .._core.lod import SymbolicLoD
from .._core.mode import mode
from .._core.op import Op, Spec, common_backend
from .._core.tensor import ROWS, LoDTensor, constant
from .plan import Planned
from .run import Schedule, run_plan, run_stepwise

PATHS = ("auto", "batch", "sequence", "reference")


def checked_path(who: str, path: str) -> str:
    return one_of(who, "path", path, PATHS)


def count_sequences(steps: Sequence[LoDTensor], statics: Sequence[LoDTensor], inits: Sequence[LoDTensor]) -> int:
    """The size of the batch, on which all of these real tensors must agree. A 0-d init fills any batch."""
    for other in steps[1:]:
        if problem := lod.difference(steps[0]._lod.levels[:1], other._lod.levels[:1]):
            raise ValueError(
                f"DynamicRNN.step_input: step inputs advance together, but {problem}. "
                "Use static_input() for data that every step sees whole."
            )
    counts = [("the step input", len(x)) for x in steps[:1]] + [("a static input", len(x)) for x in statics]
    counts += [("an initial state", x._shape[0]) for x in inits if x._shape]
    for what, count in counts[1:]:
        if count != counts[0][1]:
            raise ValueError(
                f"DynamicRNN: {counts[0][0]} is for {counts[0][1]} sequences, but {what} is for {count}. "
                "Give one row, or one sequence, for each sequence of the batch, in the same order."
            )
    return counts[0][1] if counts else 0


@dataclass(frozen=True)
class Scan(Op):
    """Inputs: those of the block, less the step index. Outputs: those of the block, then each memory's last value.

    With `innermost`, the steps are the rows of the innermost sequences, and final values keep the outer levels.
    """

    planned: Planned
    indexed: bool
    reverse: bool
    path: str
    max_steps: int | None = None
    innermost: bool = False

    @property
    def name(self) -> str:
        return "recurrent block"

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        block, source = self.planned.block, inputs[0]._lod
        static = all(x._lod.static for x in inputs if x._lod)

        def fresh(number: int, depth: int) -> SymbolicLoD:  # negative, so never the origin of an input
            return SymbolicLoD(~(len(inputs[0]._trace.specs) + number), depth, static)

        outputs = []
        for number, (shape, dtype, inner) in enumerate(block.specs[value] for value in block.outputs):
            if self.max_steps is None and inner is None:
                outputs.append(Spec(shape, dtype, source if self.innermost else source.outer(1)))
            else:
                outputs.append(Spec(shape, dtype, fresh(number, inner.depth + 1 if inner else 1)))
        outer = source.outer(source.depth - 1) if self.innermost else None
        return outputs + [Spec((ROWS, *block.specs[m].shape[1:]), block.specs[m].dtype, outer) for m in block.memories]

    def run(self, *inputs: LoDTensor) -> list[LoDTensor]:
        block, outer, backend = self.planned.block, (), next(x._backend for x in inputs if x._shape)
        if any(x._backend is not backend for x in inputs):  # numbers that the block met before any of its inputs
            inputs = tuple(x if x._shape or x._edge else x._moved(backend) for x in inputs)
            common_backend(self, inputs)
        first_static = len(block.steps) - self.indexed
        steps, rest = inputs[:first_static], inputs[first_static:]
        if self.innermost and steps[0]._lod.depth > 1:
            outer = steps[0]._lod.levels[:-1]
            steps = tuple(_with_levels(x, x._lod.levels[-1:]) for x in steps)
            rest = tuple(_with_levels(x, ()) if x._lod else x for x in rest)
        statics, inits = rest[: len(block.statics)], rest[len(block.statics) :][: len(block.memories)]
        count = count_sequences(steps, statics, inits)
        segments = steps[0]._lod.levels[0] if steps else Segments(np.full(count, self.max_steps, np.int64))
        schedule = Schedule(segments, self.reverse, mode.path or self.path)

        items = [_with_levels(x, x._lod.levels[1:]) for x in steps]
        if self.indexed:
            items.append(constant(schedule.times()[:, None], INT64, inputs[0]))
        items += rest
        for x, number in zip(items, block.inputs, strict=True):
            if x._dtype != block.specs[number].dtype:  # compiled code trusts these
                raise ValueError(
                    f"a recurrent block traced with a {block.specs[number].dtype} tensor was given {x._dtype}; "
                    "its input, state and parameters must keep one dtype. Convert them with .astype() or layer.to()."
                )

        if schedule.path == "reference":
            outputs, finals, segments = run_stepwise(block, schedule, items)
        else:
            outputs, finals, segments = run_plan(self.planned.plan, schedule, items)
        outputs = [_with_levels(y, (*outer, segments, *y._levels())) for y in outputs]
        return outputs + ([_with_levels(final, outer) for final in finals] if outer else finals)


def _with_levels(x: LoDTensor, levels: tuple[Segments, ...]) -> LoDTensor:
    return x._alias(lod.from_levels(levels), x._edge if mode.recording else None)
