"""A program whose statements are not yet grouped into nests, and the arithmetic on accesses that its passes share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from seqkit_kernels.backend import Shape
from seqkit_kernels.program import (
    RUN,
    Access,
    Array,
    Expression,
    Home,
    Product,
    Program,
    Statement,
    reads,
    substituted,
)

from ..._core.lowering import row_major

Work = Statement | Product

_USUAL_RUN = 16  # rows, to weigh ragged work against the rest


@dataclass
class Draft:
    """Within a phase each scratch element is written once, and assignments to memories come last."""

    arrays: list[Array] = field(default_factory=list)
    phases: dict[str, list[Work]] = field(default_factory=lambda: {name: [] for name in Program(()).phases})
    projections: list[Product] = field(default_factory=list)
    tiles: list[int] = field(default_factory=list)
    stop: int | None = None
    memories: list[int] = field(default_factory=list)  # their STATE arrays
    in_order: set[int] = field(default_factory=set)  # targets of reductions whose axis must not get the lanes

    def add(self, array: Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def statements(self) -> Iterator[tuple[str, Statement]]:
        for phase, listed in self.phases.items():
            yield from ((phase, each) for each in listed if isinstance(each, Statement))

    def products(self) -> list[Product]:
        return self.projections + [each for each in self.phases["step"] if isinstance(each, Product)]

    def rewrite(self, change: Callable[[int, Statement], Statement]) -> None:
        """`change` is told each statement's place in `statements()`."""
        places = iter(range(sum(map(len, self.phases.values()))))
        for listed in self.phases.values():
            listed[:] = [change(next(places), each) if isinstance(each, Statement) else each for each in listed]

    def is_export(self, statement: Statement) -> bool:
        """Training saves more than inference, so whatever decides the order of a sum must ignore these."""
        return self.arrays[statement.target.array].home.is_buffer

    def own_arrays(self) -> set[int]:
        """Those whose shape and layout are the compiler's to choose."""
        own = {n for n, array in enumerate(self.arrays) if array.home in (Home.STATE, Home.HISTORY, Home.SCRATCH)}
        return own - {access.array for product in self.products() for access in accesses(product)}


def accesses(work: Work) -> list[Access]:
    return [work.target, *reads(work)]


def weight(phase: str, statement: Statement) -> float:
    """Its elements for each step, roughly."""
    often = 1 if phase in ("step", "replay") else 1 / 16
    return math.prod(statement.sizes) * often * (1 if statement.run is None else _USUAL_RUN)


def with_reads(value: Expression, change: Callable[[Access], Access]) -> Expression:
    return substituted(value, lambda load: replace(load, access=change(load.access)))


def with_accesses(statement: Statement, change: Callable[[Access], Access]) -> Statement:
    return statement._replace(target=change(statement.target), value=with_reads(statement.value, change))


def with_loops(statement: Statement, loops: Sequence[tuple[int, int, int]]) -> Statement:
    """Each new loop is `(size, old loop, how far it moves that one's index)`. A reduction's loop must stay whole."""

    def moved(access: Access) -> Access:
        return access._replace(strides=tuple(step and access.strides[old] * step for _, old, step in loops))

    reduction = statement.reduction
    if reduction and reduction.axis != RUN:
        reduction = reduction._replace(axis=[step and old for _, old, step in loops].index(reduction.axis))
    return with_accesses(statement, moved)._replace(sizes=tuple(size for size, _, _ in loops), reduction=reduction)


def squeezed(statement: Statement) -> Statement:
    """Without loops of one turn."""
    summed = statement.reduction and statement.reduction.axis
    return with_loops(statement, [(n, j, 1) for j, n in enumerate(statement.sizes) if n > 1 or j == summed])


class Placement(NamedTuple):
    """An access in terms of its array's axes."""

    starts: list[int]
    moves: dict[int, tuple[int, int]]  # for each loop that moves it: the axis, and the step along that
    lined_up: dict[int, int]  # for each loop that walks the whole of an axis in order: the axis


def placement(access: Access, sizes: Shape, shape: Shape) -> Placement | None:
    """None if some loop crosses from one axis into another."""
    strides = row_major(shape)
    starts = [stride and access.offset // stride % size for size, stride in zip(shape, strides, strict=True)]
    low, high, moves = list(starts), list(starts), {}
    for loop, (count, stride) in enumerate(zip(sizes, access.strides, strict=True)):
        if stride and count > 1:
            axis = next((axis for axis, each in enumerate(strides) if 0 < each <= abs(stride)), None)
            if axis is None or stride % strides[axis]:
                return None
            moves[loop] = axis, (step := stride // strides[axis])
            (high if step > 0 else low)[axis] += step * (count - 1)
    if any(first < 0 or last >= size for first, last, size in zip(low, high, shape, strict=True)):
        return None
    lined_up = {loop: axis for loop, (axis, step) in moves.items() if step == 1 and sizes[loop] == shape[axis]}
    return Placement(starts, moves, lined_up)


def restrided(access: Access, place: Placement, strides: Sequence[int], offset: int = 0) -> Access:
    """The same elements of an array whose axes have these strides."""
    moves = [place.moves.get(loop) for loop in range(len(access.strides))]
    return access._replace(
        offset=offset + sum(start * stride for start, stride in zip(place.starts, strides, strict=True)),
        strides=tuple(strides[move[0]] * move[1] if move else 0 for move in moves),
    )
