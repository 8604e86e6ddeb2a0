"""Hoist what no memory feeds to before the loop, and sink what feeds no memory to after it."""

from dataclasses import dataclass, field
from typing import Any

from seqkit_kernels.once import cached_property

from .._primitives.dense import Broadcast, Detach, Map, Reshape
from .._primitives.layout import Concat, Split
from .._primitives.products import MatMul
from .fusable import obstacle
from .graph import Block, Node, inputs_of, unique
from .phases import Phase, phases, pinned

_CHEAPER_FUSED = (Map, Split, Concat, Reshape, Broadcast, Detach)  # than as a pass over memory of their own


@dataclass(frozen=True)
class Plan:
    block: Block
    per_sequence: list[Node]  # run first, on the static inputs and captures as they are
    per_step: list[Node]  # then on all steps of all sequences at once
    loop: Block
    projections: list[Node]  # nodes of `loop` that the back end hoists itself
    after: list[Node]  # again on all steps at once
    static: frozenset[int]  # values with an item per sequence, which `per_step` and `after` must repeat
    obstacles: list[tuple[Node, str]]  # what keeps the loop from being fused
    kernels: dict[Any, Any] = field(default_factory=dict)  # by device and the gradients wanted

    @cached_property
    def loop_inputs(self) -> list[int] | None:
        """If the loop is the whole plan, the position of each of its inputs among the block's."""
        whole = not (self.per_sequence or self.per_step or self.after) and self.loop.outputs == self.block.outputs
        return [self.block.inputs.index(number) for number in self.loop.inputs] if whole and self.loop.results else None


def _is_projection(block: Block, node: Node, phase: dict[int, Phase]) -> bool:
    """Whether `node` is a product of step rows that a back end can compute ahead of its loop. Handed over with the
    loop, its result need not be stored for all steps at once."""
    if not isinstance(node.op, MatMul) or block.specs[node.inputs[0]].lod:
        return False
    return phase[node.inputs[0]] == Phase.STEP and all(phase[number] != Phase.STATIC for number in node.inputs)


def partition(block: Block) -> Plan:
    phase = phases(block)
    looped: list[Node] = []
    after: list[Node] = []
    in_loop = {*block.updates, *block.stop}
    for node in reversed(block.nodes):
        if phase[node.outputs[0]] == Phase.LOOP:
            if pinned(block, node) or not in_loop.isdisjoint(node.outputs):
                in_loop.update(node.inputs)
                looped.insert(0, node)
            else:
                after.insert(0, node)
    obstacles = [(node, reason) for node in looped if (reason := obstacle(block, node))]

    per_step: list[Node] = []
    projections: list[Node] = []
    outside = {*block.outputs, *inputs_of(after)}
    for node in reversed(block.nodes):
        if phase[node.outputs[0]] == Phase.STEP:
            free = not obstacles and not obstacle(block, node) and outside.isdisjoint(node.outputs)
            feeds = [each.inputs.index(n) for each in projections for n in node.outputs if n in each.inputs]
            if free and 0 not in feeds and _is_projection(block, node, phase):
                projections.insert(0, node)
            elif not (free and not feeds and isinstance(node.op, _CHEAPER_FUSED)):
                outside.update(node.inputs)
                per_step.insert(0, node)
                continue
            phase.update(dict.fromkeys(node.outputs, Phase.LOOP))
            looped.insert(0, node)

    read = unique([*inputs_of(looped), *block.updates, *block.stop])
    made = {*block.memories, *(number for node in looped for number in node.outputs)}
    steps, statics, shared = (
        tuple(number for number in read if phase[number] == wanted)
        for wanted in (Phase.STEP, Phase.STATIC, Phase.SHARED)
    )
    outputs = unique(number for number in (*block.outputs, *inputs_of(after)) if number in made)
    loop = Block(block.specs, tuple(looped), steps, statics, block.memories, shared, block.updates, outputs, block.stop)
    per_sequence = [node for node in block.nodes if phase[node.outputs[0]] <= Phase.STATIC]
    static = frozenset(number for number, each in phase.items() if each == Phase.STATIC)
    return Plan(block, per_sequence, per_step, loop, projections, after, static, obstacles)
