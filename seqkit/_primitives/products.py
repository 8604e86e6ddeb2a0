"""Matrix products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqkit_kernels.backend import Array, Backend, Shape

from .._core.errors import bad_value
from .._core.mode import mode
from .._core.op import Gradients, Op, Saved, Spec, apply
from .._core.tensor import ROWS, LoDTensor, has_rows
from . import rules
from .dense import add, astype, sum_to


def as_matrix(x: LoDTensor) -> Array:
    return x._data if len(x._shape) == 2 else x._data.reshape(math.prod(x._shape[:-1]), x._shape[-1])


@dataclass(frozen=True)
class MatMul(Op):
    """`x @ weight`, or `x @ weight.T`, over the last axis of `x`. A third input is where each sum starts."""

    transposed: bool = False

    def infer(self, x: LoDTensor, weight: LoDTensor, *addend: LoDTensor) -> Spec:
        depth, width = weight._shape[::-1] if self.transposed else weight._shape
        if ROWS in weight._shape:
            raise bad_value(
                "matmul: a step value on the right would mix the sequences of a block. "
                "Put it on the left, or use sequence_pool(a * b, 'sum') for a sum over a sequence's rows."
            )
        if x._shape[-1] != depth:
            raise bad_value(
                f"matmul: cannot multiply {rules.show(x._shape)} by {rules.show(weight._shape)}; "
                f"the left side has {x._shape[-1]} columns, so the right side needs as many rows."
            )
        if x._dtype != weight._dtype or (addend and addend[0]._dtype != x._dtype):
            rules.check_floats("matmul", (x, weight, *addend))
        structure = rules.common_lod("matmul", (x, *addend)) if addend and addend[0]._lod else x._lod
        return Spec((*x._shape[:-1], width), x._dtype, structure)

    def forward(self, kernels: Backend, out: Spec, x: LoDTensor, weight: LoDTensor, *addend: LoDTensor) -> Array:
        if 0 in out.shape:  # not even worth packing the weight for
            return kernels.empty(out.shape, out.dtype)
        start = addend[0]._data if addend else None
        return kernels.matmul(as_matrix(x), weight._packed(self.transposed), start, mode.fast).reshape(out.shape)

    def keep(self, inputs: Sequence[LoDTensor], outputs: Sequence[LoDTensor]) -> Sequence[Any]:
        return inputs[:2]

    def backward(self, saved: Saved, dy: LoDTensor) -> Gradients:
        x, weight = saved.kept
        dx = apply(MatMul(not self.transposed), dy, weight) if saved.wanted[0] else None
        if len(saved.wanted) == 3 and all(saved.wanted[1:]) and not self.transposed:
            bias = saved.shapes[2]
            if math.prod(bias[:-1]) == 1:
                return [dx, *apply(OuterAndSum(bias), x, dy)]
        dweight = apply(Outer(), *((dy, x) if self.transposed else (x, dy))) if saved.wanted[1] else None
        return [dx, dweight, *(sum_to(dy, shape) if saved.wanted[2] else None for shape in saved.shapes[2:])]


@dataclass(frozen=True)
class Outer(Op):
    """`x.T @ y`, summed over all rows: the gradient of a weight."""

    differentiable = False

    def infer(self, x: LoDTensor, y: LoDTensor) -> Spec:
        return Spec((x._shape[-1], y._shape[-1]), x._dtype)

    def forward(self, kernels: Backend, out: Spec, x: LoDTensor, y: LoDTensor) -> Array:
        return kernels.outer(as_matrix(x), as_matrix(y), mode.fast)


@dataclass(frozen=True)
class OuterAndSum(Op):
    """`Outer`, and the sum of the rows of `y` in the shape of a bias, from one pass over `y`."""

    bias: Shape
    differentiable = False

    def infer(self, x: LoDTensor, y: LoDTensor) -> list[Spec]:
        return [Spec((x._shape[-1], y._shape[-1]), x._dtype), Spec(self.bias, x._dtype)]

    def forward(self, kernels: Backend, out: list[Spec], x: LoDTensor, y: LoDTensor) -> list[Array]:
        product, total = kernels.outer_and_sum(as_matrix(x), as_matrix(y), mode.fast)
        return [product, total.reshape(self.bias)]


_MATMUL = MatMul()


def affine(x: LoDTensor, weight: LoDTensor, addend: LoDTensor | None = None) -> LoDTensor:
    """`addend + x @ weight` for a floating-point matrix `weight`; in one pass if `addend` has the result's width."""
    x = x if x._dtype.kind == "f" else astype(x, weight._dtype)
    if addend is None:
        return apply(_MATMUL, x, weight)
    width = weight._shape[1]
    whole = addend._shape == (*x._shape[:-1], width) and (addend._lod is None) == (x._lod is None)
    if addend._dtype.kind == "f" and (whole or (addend._shape in ((width,), (1, width)) and not has_rows(addend))):
        return apply(_MATMUL, x, weight, addend)
    return add(apply(_MATMUL, x, weight), addend)
