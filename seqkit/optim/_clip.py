"""Gradient clipping."""

from typing import Any

from seqkit_kernels import formula as f

from .. import ops
from .._core import tape
from .._core.arguments import number
from .._core.mode import FLOAT64, no_grad
from .._core.tensor import LoDTensor
from .._primitives.dense import Map
from ..nn._layer import members_of

_square = Map("square", lambda x: f.cast(x, FLOAT64) * x)  # exploding float32 gradients overflow when squared


def clip_grad_norm(model: Any, max_norm: float) -> LoDTensor:
    """Scale all gradients together so that their joint L2 norm is at most `max_norm`.

    Returns the norm that they had, as a 0-d float64 tensor.
    """
    max_norm = number("clip_grad_norm", "max_norm", max_norm)
    leaves = [leaf for p in members_of("clip_grad_norm", model).parameters() if (leaf := p._leaf())]
    gradients = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
    with no_grad():
        squares = [ops.sum(_square(gradient)).to(gradients[0][1].device) for _, gradient in gradients]
        norm = ops.sqrt(ops.sum(ops.stack(squares))) if squares else LoDTensor(FLOAT64.type(0))
        scale = ops.where(norm > max_norm, max_norm / norm, 1.0)
        for leaf, gradient in gradients:
            leaf.grad = tape.as_gradient(gradient * scale.astype(gradient.dtype).to(gradient.device), None)
    return norm
