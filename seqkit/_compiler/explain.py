"""A plan in words."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from .._primitives.products import MatMul
from .._primitives.rules import show
from .graph import Block, Node
from .planned import Planned


def _describe(block: Block, node: Node) -> str:
    if isinstance(node.op, MatMul):
        return "matmul " + " @ ".join(show(block.specs[number].shape) for number in node.inputs[:2])
    return node.op.name


def _section(title: str, block: Block, nodes: Sequence[Node]) -> str:
    counts = Counter(_describe(block, node) for node in nodes)
    listed = ", ".join(name if count == 1 else f"{name} (x{count})" for name, count in counts.items())
    return textwrap.fill(f"{title}: {listed or 'nothing'}", 110, subsequent_indent="    ")


def explain(planned: Planned, path: str) -> str:
    if path == "reference":
        return _section('Left op by op, because path="reference"', planned.block, planned.block.nodes)
    plan = planned.plan
    fused, stepwise = ((), plan.loop.nodes) if plan.obstacles else (plan.loop.nodes, ())
    hoisted = [node for node in plan.block.nodes if node in plan.per_step or node in plan.projections]
    lines = [
        _section("Hoisted, once per sequence (no step changes them)", plan.block, plan.per_sequence),
        _section("Hoisted, for many steps at once (no memory feeds them)", plan.block, hoisted),
        _section("Fused in the compiled loop", plan.block, [node for node in fused if node not in hoisted]),
        _section("Sunk after the loop (they feed no memory)", plan.block, plan.after),
        _section("Left op by op", plan.block, stepwise),
    ]
    lines += [f"    because of {_describe(plan.block, node)}: {reason}" for node, reason in plan.obstacles]
    lines += [
        textwrap.indent(f"Inner block:\n{explain(inner, getattr(node.op, 'path', path))}", "    ")
        for node in plan.block.nodes
        if (inner := getattr(node.op, "planned", None))
    ]
    return "\n".join(lines)
