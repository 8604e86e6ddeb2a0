"""The backward pass of a loop, as another loop that runs the other way.

Its memories are the cotangents of the forward memories, and `saving.py` says how it gets forward values. Gradients of
shared inputs are left to a tail after the loop, where each weight's is a single product over all steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seqkit_kernels.backend import Backend
from seqkit_kernels.formula import FLOAT32

from .._core.mode import using
from .._core.op import Saved, Spec
from .._core.tensor import ROWS, LoDTensor
from .._primitives import dense
from .._primitives.indexing import ScatterAdd
from .._primitives.layout import Concat
from .._primitives.products import MatMul, Outer, OuterAndSum
from .graph import Block, Node, Replay, Total, Values, inputs_of, needed_for, renumbered, unique
from .saving import saving
from .sizes import large_values, row_size
from .trace import Symbol, Trace, numbers


class Backward(NamedTuple):
    forward: Block  # the forward loop, with what it saves as further outputs
    loop: Block
    from_forward: dict[int, int]  # input of `loop` -> the forward value that feeds it
    from_cotangent: dict[int, int]  # input of `loop` -> position among the forward outputs, then final memories
    constants: Values
    totals: tuple[int, ...]  # the values that the totals of `loop` become
    tail: tuple[Node, ...]
    gradients: list[int | None]  # for each forward input; a memory of `loop` stands for its final value
    idle: tuple[int, ...]  # the positions, among the forward memories, of those that no wanted input reaches


def _active_values(block: Block, wanted: Sequence[bool]) -> set[int]:
    """The values that depend differentiably on a wanted input, at this step or an earlier one."""
    active, known = {number for number, on in zip(block.inputs, wanted, strict=True) if on}, -1
    while known != len(active):
        known = len(active)
        for op, inputs, outputs in block.nodes:
            if any(op.flows([number in active for number in inputs])):
                active.update(number for number in outputs if block.specs[number].dtype.kind == "f")
        active.update(memory for memory, new in zip(block.memories, block.updates, strict=True) if new in active)
    return active


def _pull_back(block: Block, active: set[int], values: Values, seeds: list[tuple[int, LoDTensor]]) -> Values:
    cotangents: Values = {}

    def send(number: int, gradient: LoDTensor | None) -> None:
        if gradient is not None and number in active:
            cotangents[number] = dense.add(cotangents[number], gradient) if number in cotangents else gradient

    for number, seed in seeds:
        send(number, seed)
    for op, inputs, outputs in reversed(block.nodes):
        if any(number in cotangents for number in outputs):
            kept = op.keep([values[number] for number in inputs], [values[number] for number in outputs])
            saved = Saved(kept, [block.specs[n].shape for n in inputs], op.flows([n in active for n in inputs]))
            for number, gradient in zip(inputs, op.backward(saved, *map(cotangents.get, outputs)), strict=True):
                send(number, gradient)
    return cotangents


def differentiate(block: Block, wanted: Sequence[bool], backend: Backend) -> Backward:
    active, trace = _active_values(block, wanted), Trace(backend)
    computed = [number for node in block.nodes for number in node.outputs]
    fed = {number: trace.symbol(block.specs[number]) for number in (*block.inputs, *computed)}
    results = [*zip(block.outputs, block.outputs, strict=True), *zip(block.memories, block.updates, strict=True)]
    seeds = {i: trace.symbol(block.specs[number]) for i, (number, _) in enumerate(results) if number in active}
    carried = {results[i][0]: seed for i, seed in seeds.items() if i >= len(block.outputs)}

    with using(trace=trace, recording=trace.recording, float=FLOAT32):
        cotangents = _pull_back(block, active, dict(fed), [(results[i][1], seed) for i, seed in seeds.items()])
        updates = numbers([cotangents[m] if m in cotangents else dense.zeros(d.shape, d) for m, d in carried.items()])

    # Where each wanted gradient ends up: a loop output, a total, a final memory or a result of the tail.
    totals: dict[int, Total] = {}
    gradients: list[int | None] = []
    for number, on in zip(block.inputs, wanted, strict=True):
        gradient = carried.get(number, cotangents.get(number)) if on else None
        if isinstance(gradient, Symbol) and number in block.statics:
            total = Total(gradient._number, fed[number]._number)
            gradient = trace.symbol(block.specs[number])
            totals[gradient._number] = total
        gradients.append(gradient._number if isinstance(gradient, Symbol) else None)
    body, tail = _split_tail(block, trace, updates, gradients, totals)
    step_gradients = [number for number in gradients[: len(block.steps)] if number is not None]

    ours = {number: symbol._number for number, symbol in fed.items()}
    theirs = {number: source for source, number in ours.items()}
    for_step = [*inputs_of(body), *updates, *step_gradients, *(total.value for total in totals.values())]
    plan = saving(block, *({theirs[n] for n in group if n in theirs} for group in (for_step, inputs_of(tail))))
    body = renumbered(plan.recomputed, ours) + body
    replay = plan.replay and Replay(
        renumbered(plan.replay.nodes, ours), *(tuple(map(ours.__getitem__, group)) for group in plan.replay[1:])
    )

    constants = {symbol._number: tensor for tensor, symbol in trace.captures.values()}
    given, statics, shared = (
        tuple(map(ours.__getitem__, group)) for group in (block.steps + plan.saved, block.statics, block.shared)
    )
    memories, shared = numbers(list(carried.values())), shared + tuple(constants)
    per_step = [*given, *(number for number in numbers(list(seeds.values())) if number not in memories)]
    available = {*per_step, *shared, *totals, *(number for node in tail for number in node.outputs)}
    outputs = unique(number for number in (*step_gradients, *inputs_of(tail)) if number not in available)

    # A memory's number stands for its final value afterwards, so its value at each step goes out under another.
    renamed = {number: trace.symbol(trace.specs[number])._number for number in outputs if number in memories + statics}
    body += tuple(Node(dense.Detach(), (number,), (copy,)) for number, copy in renamed.items())
    tail = renumbered(tail, renamed)
    gradients[: len(block.steps)] = [n if n is None else renamed.get(n, n) for n in gradients[: len(block.steps)]]
    outputs = tuple(renamed.get(number, number) for number in outputs)

    used = {*for_step, *inputs_of(body + tail), *([*inputs_of(replay.nodes), *replay.updates] if replay else ())}
    steps = tuple(number for number in per_step if number in used or trace.specs[number].lod)
    loop = Block(tuple(trace.specs), body, steps, statics, memories, shared, updates, outputs)
    loop = loop._replace(totals=tuple(totals.values()), replay=replay)
    forward = block._replace(
        outputs=block.outputs + tuple(number for number in plan.saved if number not in block.outputs),
        checkpointed=plan.replay.memories if plan.replay else (),
    )
    from_forward = {number: theirs[number] for number in loop.inputs if number in theirs}
    from_cotangent = {seed._number: i for i, seed in seeds.items() if seed._number in loop.inputs}
    idle = tuple(i for i, number in enumerate(block.memories) if number not in active)
    return Backward(forward, loop, from_forward, from_cotangent, constants, tuple(totals), tail, gradients, idle)


def _split_tail(
    block: Block, trace: Trace, updates: Sequence[int], gradients: list[int | None], totals: dict[int, Total]
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The nodes that stay in the loop; and those from the first sum across sequences on, or from a product that
    nothing in the loop needs, such as the one for a step input's gradient. In a loop that may be tiled, joining
    gradients waits too, since some may be each tile's own and others sums over all tiles.

    A sum of rows is begun in the loop, in a new entry of `totals`, so that its terms are never stored; unless a
    weight's gradient needs them anyway.
    """
    carried = [*updates, *(total.value for total in totals.values())]
    nodes = needed_for(trace.nodes, carried + [number for number in gradients if number is not None])
    stored = set(inputs_of(node for node in nodes if isinstance(node.op, Outer | OuterAndSum)))
    terms = [node.inputs[0] for node in nodes if isinstance(node.op, dense.SumRows) and node.inputs[0] not in stored]
    large = large_values(block)
    tiled, least = not large.isdisjoint(block.memories), min((row_size(block.specs[n]) for n in large), default=math.inf)
    bulky = [number for node in nodes for number in node.outputs if _is_bulky(trace.specs[number], least)]
    needed = set(needed_for(nodes, carried + terms + bulky))
    body: list[Node] = []
    tail: list[Node] = []
    late: set[int] = set()
    for node in nodes:
        sunk = isinstance(node.op, MatMul | Concat if tiled else MatMul) and node not in needed
        if isinstance(node.op, dense.SumRows) and node.inputs[0] in terms:
            total = trace.symbol(trace.specs[node.inputs[0]]._replace(lod=None))._number
            totals[total] = Total(node.inputs[0], None)
            node = node._replace(inputs=(total,))
        if (
            sunk
            or isinstance(node.op, dense.SumRows | Outer | OuterAndSum | ScatterAdd)
            or not late.isdisjoint(node.inputs)
        ):
            late.update(node.outputs)
            tail.append(node)
        else:
            body.append(node)
    return tuple(body), tuple(tail)


def _is_bulky(spec: Spec, least: float) -> bool:
    """Too much to store for every step."""
    return spec.lod is not None or (spec.shape[:1] == (ROWS,) and row_size(spec) >= least)
