"""Softmax as one kernel, for real tensors. In a block it is written in pointwise ops and reductions, which fuse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqkit_kernels import formula as f
from seqkit_kernels.backend import Array, Backend

from .._core.op import Gradients, Op, Saved, Spec, spec_of
from .._core.tensor import LoDTensor
from .dense import Map, multiply, reduce
from .sequence import expand, pool

_gradient = Map("softmax gradient", lambda dy, y, total: y * (dy - total))
_log_gradient = Map("log_softmax gradient", lambda dy, y, total: dy - f.exp(y) * total)


@dataclass(frozen=True)
class Softmax(Op):
    axis: int | None  # None for the rows of each innermost sequence
    log: bool = False

    def infer(self, x: LoDTensor) -> Spec:
        return spec_of(x)

    def forward(self, kernels: Backend, out: Spec, x: LoDTensor) -> Array:
        split, segments = (1, x._lod.levels[-1]) if self.axis is None else (self.axis + 1, x._shape[self.axis])
        rows = x._data.reshape(math.prod(x._shape[:split]), math.prod(x._shape[split:]))
        return kernels.softmax(rows, segments, self.log).reshape(out.shape)

    def keep(self, inputs: Sequence[LoDTensor], outputs: Sequence[LoDTensor]) -> Sequence[Any]:
        return outputs

    def backward(self, saved: Saved, dy: LoDTensor) -> Gradients:
        (y,) = saved.kept
        terms = dy if self.log else multiply(dy, y)
        total = expand(pool("sum", terms), y) if self.axis is None else reduce("sum", terms, self.axis)
        return [(_log_gradient if self.log else _gradient)(dy, y, total)]
