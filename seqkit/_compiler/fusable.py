"""Which nodes a compiled loop can hold. Whatever passes here has a gradient that `lower` can handle too."""

import math

from .._primitives.dense import Broadcast, Detach, Map, Reduce, Reshape
from .._primitives.function import CallFunction
from .._primitives.indexing import CheckIds, Gather
from .._primitives.layout import Concat, Split, Transpose
from .._primitives.products import MatMul
from .._primitives.sequence import Expand, Lengths, Pool, Positions
from .graph import Block, Node

_MOST_PIECES = 32  # a row of several axes is handled as its vectors along the last one, each in code of its own
_ANY_ROW_SHAPE = (Reshape, Detach, Expand, Pool, Positions, Lengths)
_PIECEWISE = (Map, Broadcast, Reduce, Split, Concat, Transpose)


def obstacle(block: Block, node: Node) -> str | None:
    """Why `node` cannot be fused, or None if it can."""
    op, specs = node.op, [block.specs[number] for number in node.inputs + node.outputs]
    if isinstance(op, CallFunction):
        return "an sk.Function is Python code"
    if any(spec.lod and spec.lod.depth > 1 for spec in specs):
        return "it works on more than one LoD level within a step"
    if any(0 in spec.shape for spec in specs):
        return "it has a row with no elements"
    if isinstance(op, MatMul):
        return None if len(specs[0].shape) == 2 else "its rows are not vectors"
    if isinstance(op, Gather | CheckIds):
        ids = specs[1 if isinstance(op, Gather) else 0]
        return None if math.prod(ids.shape[1:]) == 1 else "it takes several ids per row"
    if isinstance(op, Transpose) and op.axes[-1] != len(op.axes) - 1:
        return "it moves the last axis"
    if isinstance(op, _PIECEWISE):
        aligned = isinstance(op, Map) and all(spec.shape in (specs[-1].shape, ()) for spec in specs)
        pieces = max(math.prod(spec.shape[1:-1]) for spec in specs)
        return None if aligned or pieces <= _MOST_PIECES else f"a row holds more than {_MOST_PIECES} vectors"
    return None if isinstance(op, _ANY_ROW_SHAPE) else "it has no fused form, and depends on a memory or static rows"
