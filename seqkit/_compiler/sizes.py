"""How much of a value one sequence has at one step."""

import math

from .._core.op import Spec
from .._core.tensor import ROWS
from .._primitives.products import MatMul
from .graph import Block

_LEAST_LARGE = 256


def one_row(spec: Spec) -> tuple[int, ...]:
    return tuple(1 if size == ROWS else size for size in spec.shape)


def row_size(spec: Spec) -> int:
    return math.prod(one_row(spec))


def large_values(block: Block) -> frozenset[int]:
    """Those that would dwarf a loop's inputs, outputs and products if they were stored for every step."""
    products = [
        n.outputs[0] for n in block.nodes if isinstance(n.op, MatMul) and len(block.specs[n.outputs[0]].shape) == 2
    ]
    usual = max((row_size(block.specs[number]) for number in (*block.steps, *block.outputs, *products)), default=0)
    return frozenset(
        number
        for number, spec in enumerate(block.specs)
        if spec.shape[:1] == (ROWS,) and row_size(spec) >= max(_LEAST_LARGE, 2 * usual + 1)
    )
