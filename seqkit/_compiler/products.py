"""Recognise a matrix product that is spelled as a broadcast product and a sum, so that spelling cannot matter."""

from typing import NamedTuple

from seqkit_kernels.formula import FLOAT32

from .._core.mode import using
from .._core.op import apply
from .._core.tensor import LoDTensor
from .._primitives import dense
from .._primitives.contraction import contract
from .graph import Block, Node, Values, evaluate
from .phases import Phase, phases
from .trace import Trace, retraced


class _Terms(NamedTuple):
    """`x * weight`, summed over some axes, which stay with size 1."""

    x: int
    weight: int
    summed: frozenset[int] = frozenset()
    detached: bool = False  # `no_grad` within a block adds `Detach` only if gradients are on around it


def find_products(block: Block) -> Block:
    phase, found = phases(block), dict[int, _Terms]()
    trace = Trace(None)  # type: ignore[arg-type]  # no constant is made here, so no device is needed
    values: Values = {number: trace.symbol(block.specs[number]) for number in block.inputs}
    with using(trace=trace, recording=trace.recording, float=FLOAT32):
        for node in block.nodes:
            if terms := _terms(block, node, phase, found):
                found[node.outputs[0]] = terms
            if terms and isinstance(node.op, dense.Reduce) and (product := _product(terms, values)) is not None:
                values[node.outputs[0]] = dense.reshape(product, block.specs[node.outputs[0]].shape)
            else:
                evaluate([node], values)
    return retraced(block, trace, values)


def _terms(block: Block, node: Node, phase: dict[int, Phase], found: dict[int, _Terms]) -> _Terms | None:
    op, earlier = node.op, found.get(node.inputs[0])
    if op is dense.multiply:
        weight, x = sorted(node.inputs, key=phase.__getitem__)
        floats = block.specs[x].dtype == block.specs[weight].dtype and block.specs[x].dtype.kind == "f"
        return _Terms(x, weight) if floats and phase[weight] == Phase.SHARED < phase[x] else None
    if earlier and isinstance(op, dense.Detach):
        return earlier._replace(detached=True)
    if earlier and isinstance(op, dense.Reduce) and op.kind == "sum":
        return earlier._replace(summed=earlier.summed | {op.axis})
    return None


def _product(terms: _Terms, values: Values) -> LoDTensor | None:
    """None unless both sides have an axis that is summed, and the weight one of its own that is kept."""
    x, weight = values[terms.x], values[terms.weight]
    axes, weight_axes = range(x.ndim), range(x.ndim - weight.ndim, x.ndim)
    long = {axis for axis, size in zip(weight_axes, weight.shape, strict=True) if size > 1}
    own = {axis for axis in long if x.shape[axis] == 1}
    if not (own - terms.summed and (long - own) & terms.summed):
        return None
    if terms.detached:
        x, weight = apply(dense.Detach(), x), apply(dense.Detach(), weight)
    return contract(x, axes, weight, weight_axes, [axis for axis in axes if axis not in terms.summed])
