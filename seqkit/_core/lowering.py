"""What an op's `lower` works with, to write itself as statements of a compiled loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from seqkit_kernels.backend import Shape
from seqkit_kernels.formula import Formula
from seqkit_kernels.program import Access, Expression, Kind, Load


def row_major(shape: Shape) -> Shape:
    """Strides, with 0 for an axis of size 1."""
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


class Row(NamedTuple):
    """A value as one sequence sees it, in which the row axis has size 1; or a run of such rows."""

    shape: Shape
    dtype: np.dtype
    run: int | None


class View(NamedTuple):
    """A `Row`'s elements in an array. Slicing, transposing and broadcasting only change how they are read."""

    shape: Shape
    dtype: np.dtype
    run: int | None
    array: int
    offset: int
    strides: Shape
    ahead: int = 0

    @property
    def row(self) -> Row:
        return Row(self.shape, self.dtype, self.run)

    @property
    def access(self) -> Access:
        return Access(self.array, self.offset, self.strides, ahead=self.ahead)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == row_major(self.shape)

    def load(self, shape: Shape | None = None) -> Load:
        return Load((self if shape is None else self.broadcast(shape)).access)

    def broadcast(self, shape: Shape) -> View:
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def transposed(self, axes: Shape) -> View:
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, chosen: range) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(chosen), strides[axis] * chosen.step * (len(chosen) > 1)
        offset = self.offset + chosen.start * self.strides[axis]
        return self._replace(shape=tuple(shape), offset=offset, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        """None if that takes a copy."""
        pieces: list[tuple[int, int]] = []  # the size and stride of each evenly spaced stretch, innermost last
        for size, stride in zip(self.shape, self.strides, strict=True):
            if pieces and size > 1 and pieces[-1][1] == size * stride:
                pieces[-1] = pieces[-1][0] * size, stride
            elif size > 1:
                pieces.append((size, stride))
        strides: list[int] = []
        for size in reversed(shape):
            left, stride = pieces.pop() if size > 1 else (1, 0)
            if left % size:
                return None
            if left > size:
                pieces.append((left // size, stride * size))
            strides.insert(0, stride)
        return self._replace(shape=shape, strides=tuple(strides))


class Lowering(Protocol):
    def allocate(self, row: Row) -> View:
        """A new array, for `assign` to fill."""

    def assign(self, target: View, value: Expression) -> None:
        """`value`, whose loads have the shape of `target`, for each element of that."""

    def compute(self, row: Row, value: Expression) -> View:
        """`allocate`, and `assign` the whole."""

    def reshape(self, x: View, shape: Shape) -> View:
        """A view, or else a copy."""

    def map(self, out: Row, formula: Formula, operands: Sequence[View]) -> View:
        """With broadcasting."""

    def reduce(self, kind: Kind, x: View, axis: int, in_order: bool = False) -> View:
        """The axis stays, with size 1. `in_order` keeps the lanes off it, so that any program gives the same bits."""

    def pool(self, kind: Kind, x: View) -> View:
        """One row from a run."""

    def product(self, out: Row, x: View, weight: View, transposed: bool, addend: View | None) -> View:
        """As `MatMul`."""

    def table(self, x: View) -> View:
        """One row of `x`, for a `Lookup` to choose which."""

    def stored_run(self, x: View) -> View:
        """`x` with memory of its own for each row of its run, as a `Lookup` needs."""

    def report(self, who: str, bound: int) -> int:
        """The buffer in which a `Check` reports an id that is out of range."""
