"""Which nodes a compiled loop can hold. Whatever passes here has a gradient that it can hold too."""

from collections.abc import Sequence

from .._core.op import Op, Spec
from .._primitives.function import CallFunction
from .graph import Node


def obstacle(specs: Sequence[Spec], node: Node) -> str | None:
    """Why `node` cannot be fused, or None if it can."""
    touched = [specs[number] for number in node.inputs + node.outputs]
    if isinstance(node.op, CallFunction):
        return "an sk.Function is Python code"
    if any(spec.lod and spec.lod.depth > 1 for spec in touched):
        return "it works on more than one LoD level within a step"
    if any(0 in spec.shape for spec in touched):
        return "it has a row with no elements"
    if type(node.op).lower is Op.lower:
        return "it has no fused form, and depends on a memory or static rows"
    return None
