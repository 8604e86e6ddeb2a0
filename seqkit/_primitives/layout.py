"""Primitives that cut, join and permute axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from seqkit_kernels.backend import Array, Backend, Shape

from .._core import lod
from .._core.errors import bad_value
from .._core.op import Gradients, Op, Saved, Spec, apply
from .._core.tensor import LoDTensor
from . import rules
from .dense import three_axes, zeros


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def consecutive(sizes: list[int]) -> tuple[tuple[int, int], ...]:
    ranges, start = [], 0
    for size in sizes:
        ranges.append((start, start := start + size))
    return tuple(ranges)


@dataclass(frozen=True)
class Split(Op):
    """The pieces `start:stop` of one axis, which are in order and do not overlap. Axis 0 loses its LoD."""

    axis: int
    ranges: tuple[tuple[int, int], ...]

    def infer(self, x: LoDTensor) -> list[Spec]:
        rules.keeps_sequences_apart("split", x, self.axis)
        structure = x._lod if self.axis else None
        return [Spec(resized(x._shape, self.axis, stop - start), x._dtype, structure) for start, stop in self.ranges]

    def forward(self, kernels: Backend, out: list[Spec], x: LoDTensor) -> list[Array]:
        whole = x._data.reshape(three_axes(x._shape, self.axis))
        return [kernels.slice(whole, *span).reshape(piece.shape) for span, piece in zip(self.ranges, out, strict=True)]

    def backward(self, saved: Saved, *dys: LoDTensor | None) -> Gradients:
        given = [(span, dy) for span, dy in zip(self.ranges, dys, strict=True) if dy is not None]
        shape, pieces, covered = saved.shapes[0], [], 0
        for (start, stop), dy in [*given, ((shape[self.axis],) * 2, None)]:
            if start > covered:
                pieces.append(zeros(resized(shape, self.axis, start - covered), given[0][1]))
            pieces += [] if dy is None else [dy]
            covered = stop
        return [apply(Concat(self.axis), *pieces)]


@dataclass(frozen=True)
class Concat(Op):
    """Tensors of one dtype joined along an axis. Axis 0 loses its LoD."""

    axis: int

    def infer(self, *xs: LoDTensor) -> Spec:
        rules.check_floats("concat", xs)
        if len({resized(x._shape, self.axis, 0) for x in xs}) > 1 or any(x.ndim != xs[0].ndim for x in xs):
            shapes = ", ".join(rules.show(x._shape) for x in xs)
            raise bad_value(f"concat: the shapes {shapes} must be equal except on axis {self.axis}.")
        for x in xs:
            rules.keeps_sequences_apart("concat", x, self.axis)
        shape = resized(xs[0]._shape, self.axis, sum(x._shape[self.axis] for x in xs))
        return Spec(shape, xs[0]._dtype, rules.common_lod("concat", xs) if self.axis else None)

    def forward(self, kernels: Backend, out: Spec, *xs: LoDTensor) -> Array:
        return kernels.concat([x._data.reshape(three_axes(x._shape, self.axis)) for x in xs]).reshape(out.shape)

    def backward(self, saved: Saved, dy: LoDTensor) -> Gradients:
        return apply(Split(self.axis, consecutive([shape[self.axis] for shape in saved.shapes])), dy)


def join(xs: Sequence[LoDTensor]) -> LoDTensor:
    """The items of each tensor, one after another."""
    rows = apply(Concat(0), *xs)
    return rows._alias(lod.concatenate([x._lod for x in xs]), rows._edge) if xs[0]._lod else rows


@dataclass(frozen=True)
class Transpose(Op):
    axes: Shape

    def infer(self, x: LoDTensor) -> Spec:
        return Spec(tuple(x._shape[axis] for axis in self.axes), x._dtype, x._lod)

    def forward(self, kernels: Backend, out: Spec, x: LoDTensor) -> Array:
        return kernels.transpose(x._data, self.axes)

    def backward(self, saved: Saved, dy: LoDTensor) -> Gradients:
        return [apply(Transpose(tuple(map(self.axes.index, range(len(self.axes))))), dy)]
