"""Which nodes a compiled loop can hold. Whatever passes here has a gradient that it can hold too."""

from collections.abc import Sequence

from .._core.op import Op, Spec
from .._primitives.function import CallFunction
from .._primitives.indexing import Gather
from .custom_gradient import CustomGradient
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
    if isinstance(node.op, CustomGradient):
        return _in_rule(node.op)
    if type(node.op).lower is Op.lower:
        return "it has no fused form, and depends on a memory or static rows"
    return None


def _in_rule(op: CustomGradient) -> str | None:
    for node in op.nodes:
        computed_table = isinstance(node.op, Gather) and node.inputs[0] not in op.reads
        if computed_table or obstacle(op.specs, node):
            return f"its rule uses {node.op.name} in a way that has no fused form"
    return None
