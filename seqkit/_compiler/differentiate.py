"""The backward pass of a loop, as another loop that runs the other way.

Its memories are the cotangents of the forward memories. Values with one row per sequence are saved by the forward
loop; values with a run of rows, which would take steps x static rows of memory, are recomputed. Gradients of
shared inputs are left to a tail after the loop, where each weight's is a single product over all steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

from seqkit_kernels.backend import Backend
from seqkit_kernels.formula import FLOAT32

from .._core.mode import using
from .._core.op import Saved
from .._core.tensor import LoDTensor
from .._primitives import dense
from .._primitives.indexing import ScatterAdd
from .._primitives.products import MatMul, Outer, OuterAndSum
from .graph import Block, Node, Total, Values, evaluate, inputs_of, needed_for, unique
from .trace import Symbol, Trace, numbers


class Backward(NamedTuple):
    saved: tuple[int, ...]  # forward values that the forward loop must output, besides its own outputs
    loop: Block
    from_forward: dict[int, int]  # input of `loop` -> the forward value that feeds it
    from_cotangent: dict[int, int]  # input of `loop` -> position among the forward outputs, then final memories
    constants: Values
    totals: tuple[int, ...]  # the values that the totals of `loop` become
    tail: tuple[Node, ...]
    gradients: list[int | None]  # for each forward input; a memory of `loop` stands for its final value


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
    computed = [number for node in block.nodes for number in node.outputs if block.specs[number].lod is None]
    fed = {number: trace.symbol(block.specs[number]) for number in (*block.inputs, *computed)}
    results = [*zip(block.outputs, block.outputs, strict=True), *zip(block.memories, block.updates, strict=True)]
    seeds = {i: trace.symbol(block.specs[number]) for i, (number, _) in enumerate(results) if number in active}
    carried = {results[i][0]: seed for i, seed in seeds.items() if i >= len(block.outputs)}

    with using(trace=trace, recording=trace.recording, float=FLOAT32):
        values: Values = dict(fed)
        evaluate([node for node in block.nodes if node.outputs[0] not in fed], values)
        cotangents = _pull_back(block, active, values, [(results[i][1], seed) for i, seed in seeds.items()])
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
    body, tail = _split_tail(trace, updates, gradients, totals)

    from_forward = {symbol._number: number for number, symbol in fed.items()}
    constants = {symbol._number: tensor for tensor, symbol in trace.captures.values()}
    statics, shared = (numbers([fed[number] for number in group]) for group in (block.statics, block.shared))
    memories, shared = numbers(list(carried.values())), shared + tuple(constants)
    per_step = [n for n in (*from_forward, *numbers(list(seeds.values()))) if n not in statics + shared + memories]
    available = {*per_step, *shared, *totals, *(number for node in tail for number in node.outputs)}
    step_gradients = [number for number in gradients[: len(block.steps)] if number is not None]
    outputs = unique(number for number in (*step_gradients, *inputs_of(tail)) if number not in available)

    # A memory's number stands for its final value afterwards, so its value at each step goes out under another.
    renamed = {number: trace.symbol(trace.specs[number])._number for number in outputs if number in memories + statics}
    body += tuple(Node(dense.Detach(), (number,), (copy,)) for number, copy in renamed.items())
    tail = tuple(node._replace(inputs=tuple(renamed.get(n, n) for n in node.inputs)) for node in tail)
    gradients[: len(block.steps)] = [n if n is None else renamed.get(n, n) for n in gradients[: len(block.steps)]]
    outputs = tuple(renamed.get(number, number) for number in outputs)

    used = {*inputs_of(body + tail), *updates, *step_gradients, *(total.value for total in totals.values())}
    steps = tuple(number for number in per_step if number in used or trace.specs[number].lod)
    loop = Block(tuple(trace.specs), body, steps, statics, memories, shared, updates, outputs, (), (*totals.values(),))
    from_forward = {number: source for number, source in from_forward.items() if number in loop.inputs}
    kept = block.steps + block.statics + block.shared + block.outputs
    saved = tuple(source for source in from_forward.values() if source not in kept)
    from_cotangent = {seed._number: i for i, seed in seeds.items() if seed._number in loop.inputs}
    return Backward(saved, loop, from_forward, from_cotangent, constants, tuple(totals), tail, gradients)


def _split_tail(
    trace: Trace, updates: Sequence[int], gradients: list[int | None], totals: dict[int, Total]
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The nodes that stay in the loop; and those from the first sum across sequences on, or from a product that
    nothing in the loop needs, such as the one for a step input's gradient.

    A sum of rows is begun in the loop, in a new entry of `totals`, so that its terms are never stored; unless a
    weight's gradient needs them anyway.
    """
    carried = [*updates, *(total.value for total in totals.values())]
    nodes = needed_for(trace.nodes, carried + [number for number in gradients if number is not None])
    stored = set(inputs_of(node for node in nodes if isinstance(node.op, Outer | OuterAndSum)))
    terms = [node.inputs[0] for node in nodes if isinstance(node.op, dense.SumRows) and node.inputs[0] not in stored]
    ragged = [number for node in nodes for number in node.outputs if trace.specs[number].lod]
    needed = set(needed_for(nodes, carried + terms + ragged))
    body: list[Node] = []
    tail: list[Node] = []
    late: set[int] = set()
    for node in nodes:
        sunk = isinstance(node.op, MatMul) and node not in needed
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
