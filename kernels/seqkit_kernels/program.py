"""The contract between the compiler and a back end: a recurrent loop, as one task sees it.

A task is one tile of one sequence. Tasks never interact, and each does this:

    start
    for each step:
        checkpoint       before steps 0, SPAN, 2 * SPAN, ...
        restore, replay  see `Program`
        step
        carry            after every CARRY steps
    finish

A program knows nothing of gradients: a backward pass is another program, run the other way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple

import numpy as np

from .formula import Formula

SPAN = 16  # steps from one checkpoint to the next
CARRY = 32  # terms that a total adds in float32, before it moves them to float64
RUN = -1  # as the axis of a reduction: the rows of a run

Kind = Literal["sum", "max", "min", "first", "last"]


class Traits(NamedTuple):
    """What the compiler needs to know of a back end."""

    lanes: int  # float32s that it works on at once, along the last axis of a nest
    stacked_products: bool  # whether a `Product` may have several rows or heads
    rereads_outputs: bool  # whether reading a single row back from an output is as cheap as from scratch
    across_lanes: int = 4  # vector operations for each result of a reduction along the lanes


class Home(Enum):
    """Where an array lives. The first four are buffers, which the caller gives, and a task sees one row of each."""

    STEP = "step"  # a row for each step of each sequence
    SEQUENCE = "sequence"  # a row for each sequence
    SHARED = "shared"  # one row
    CHECKPOINT = "checkpoint"  # sequence s at time t sees row `first row of s // SPAN + s + t // SPAN`
    PROJECTION = "projection"  # like STEP, but the back end fills it; see `Program.projections`
    STATE = "state"  # lasts from a task's start to its finish
    HISTORY = "history"  # likewise, with SPAN + 1 rows; time t sees row `t % SPAN + ahead`
    SCRATCH = "scratch"  # written and then read within one phase of one step
    REGISTER = "register"  # only read in the nest that writes it, so never stored

    @property
    def is_buffer(self) -> bool:
        return self in (Home.STEP, Home.SEQUENCE, Home.SHARED, Home.CHECKPOINT)

    def __repr__(self) -> str:
        return self.name


class Array(NamedTuple):
    """A row in row-major order; or, if it has a `run`, a run of such rows, whose length is known only at run time."""

    home: Home
    shape: tuple[int, ...]
    dtype: np.dtype
    run: int | None = None  # a ragged buffer whose run is as long; a ragged buffer names itself

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Access(NamedTuple):
    """Element `offset + strides . (a statement's indices) + tile_strides . (the tile's indices)` of a row.

    In a ragged array that row is the one at the statement's position in its run.
    """

    array: int
    offset: int
    strides: tuple[int, ...]
    tile_strides: tuple[int, ...] = ()  # may be shorter than `Program.tiles`; the rest are 0
    ahead: int = 0


@dataclass(frozen=True)
class Load:
    access: Access


@dataclass(frozen=True)
class Lookup:
    """A load from another row: of a shared table, or of the array's run. The int64 `row` is in range."""

    access: Access
    row: Expression


@dataclass(frozen=True)
class Apply:
    formula: Formula  # with one result
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Zero:
    dtype: np.dtype


@dataclass(frozen=True)
class Position:
    """The int64 index of the row in its run."""


@dataclass(frozen=True)
class Length:
    """The int64 number of rows in this ragged buffer's run."""

    run: int


@dataclass(frozen=True)
class Check:
    """The int64 `index` if it is in `[0, bound)`; otherwise 0, and the shared buffer `report` becomes (1, index)."""

    index: Expression
    bound: int
    report: int


Expression = Load | Lookup | Apply | Zero | Position | Length | Check


class Reduction(NamedTuple):
    """Values are combined along one axis, in their own dtype, and replace the target, which has stride 0 there.

    The order may depend on the axis's size, and on whether it is the last; never on what else shares the nest.
    Along any axis but the last, and along RUN, it is the order of the index. An empty run gives zeros.
    """

    kind: Kind  # "first" and "last" only along RUN
    axis: int
    dot: bool = False  # the value is an `Apply` that multiplies two floats, and each term is a fused multiply-add


class Statement(NamedTuple):
    """`target = value`, at each index below `sizes`, and at each position in `run` if there is one."""

    sizes: tuple[int, ...]  # at least one, once compiled. The last is the axis for lanes.
    run: int | None
    target: Access
    value: Expression
    reduction: Reduction | None = None


class Nest(NamedTuple):
    """Statements with the same sizes and run, as one loop nest whose points are independent but for reductions.

    At each point a `Load` of an earlier statement's very target gives that statement's value. Every other load sees
    memory as it was before the nest, so a back end must load all that a point needs before it stores anything.
    """

    statements: tuple[Statement, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.statements[0].sizes

    @property
    def run(self) -> int | None:
        return self.statements[0].run


class Product(NamedTuple):
    """`target = addend + left @ weight`, which can serve many sequences at once. Accesses give only an offset.

    From there `left` is `[rows, heads, depth]`, and `target` and `addend` are `[rows, heads, width]`, all contiguous.
    `weight` is a shared buffer that holds what `Backend.pack` made of `[depth, width]` or `[heads, depth, width]`.
    """

    run: int | None
    target: Access
    left: Access
    addend: Access | None
    weight: int
    depth: int
    width: int
    rows: int = 1
    heads: int = 1


Stage = Nest | Product


class Program(NamedTuple):
    """Time counts steps; in a program with `replay`, from the loop's last step back.

    projections  products of whole STEP, SHARED or earlier PROJECTION rows, for any number of steps at once and ahead
    tiles        a sequence has a task for each index below these sizes; a program with products has none
    restore      runs before the first step, and before each whose time is the last of a span, at that span's first time
    replay       follows it, for each time from there up to that of the step, and sees that time's rows
    stop         a boolean SEQUENCE buffer: a sequence ends after the step that sets it

    `start` and `finish` run for empty sequences too, and see no step's rows; neither does `carry`.
    """

    arrays: tuple[Array, ...]
    projections: tuple[Product, ...] = ()
    tiles: tuple[int, ...] = ()
    start: tuple[Nest, ...] = ()
    checkpoint: tuple[Nest, ...] = ()
    restore: tuple[Nest, ...] = ()
    replay: tuple[Nest, ...] = ()
    step: tuple[Stage, ...] = ()
    carry: tuple[Nest, ...] = ()
    finish: tuple[Nest, ...] = ()
    stop: int | None = None

    @property
    def buffers(self) -> list[int]:
        return [number for number, array in enumerate(self.arrays) if array.home.is_buffer]

    @property
    def phases(self) -> dict[str, tuple[Stage, ...]]:
        names = "start", "checkpoint", "restore", "replay", "step", "carry", "finish"
        return {name: getattr(self, name) for name in names}


def operands(value: Expression) -> tuple[Expression, ...]:
    match value:
        case Apply():
            return value.operands
        case Lookup():
            return (value.row,)
        case Check():
            return (value.index,)
    return ()


def walk(value: Expression) -> Iterator[Expression]:
    """`value` and all that it is made of."""
    yield value
    for each in operands(value):
        yield from walk(each)


def substituted(value: Expression, change: Callable[[Load | Lookup], Expression]) -> Expression:
    """`value` with each of its loads changed."""
    match value:
        case Load():
            return change(value)
        case Lookup():
            return change(replace(value, row=substituted(value.row, change)))
        case Apply():
            return replace(value, operands=tuple(substituted(each, change) for each in value.operands))
        case Check():
            return replace(value, index=substituted(value.index, change))
    return value


def reads(work: Statement | Stage) -> list[Access]:
    if isinstance(work, Product):
        return [work.left] if work.addend is None else [work.left, work.addend]
    if isinstance(work, Nest):
        return [access for statement in work.statements for access in reads(statement)]
    return [each.access for each in walk(work.value) if isinstance(each, Load | Lookup)]


def writes(work: Statement | Stage) -> list[Access]:
    return [statement.target for statement in work.statements] if isinstance(work, Nest) else [work.target]
