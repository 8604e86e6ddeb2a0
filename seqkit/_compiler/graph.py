"""The step graph. Immutable, and free of lengths and values, so a block is its own plan's cache key."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .._core.op import Op, Spec, apply
from .._core.tensor import LoDTensor


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]  # values are numbered; a number indexes `Block.specs`
    outputs: tuple[int, ...]


class Total(NamedTuple):
    """A value added up over the steps of each sequence."""

    value: int
    like: int | None  # the static input whose rows the total has; None for one row per sequence


class Replay(NamedTuple):
    """How a backward loop gets the forward loop's large values again, a span at a time, from checkpoints."""

    nodes: tuple[Node, ...]
    memories: tuple[int, ...]
    updates: tuple[int, ...]
    kept: tuple[int, ...]  # values that the backward step reads from the replay, besides the memories


class Block(NamedTuple):
    """One step of a loop."""

    specs: tuple[Spec, ...]
    nodes: tuple[Node, ...]
    steps: tuple[int, ...]  # inputs with an item for each step
    statics: tuple[int, ...]  # inputs with an item for each sequence
    memories: tuple[int, ...]
    shared: tuple[int, ...]  # inputs that all rows share
    updates: tuple[int, ...]  # the next value of each memory
    outputs: tuple[int, ...]
    stop: tuple[int, ...] = ()  # at most one; a block that has one counts its steps in its first memory
    totals: tuple[Total, ...] = ()  # only in a backward loop
    replay: Replay | None = None  # likewise
    checkpointed: tuple[int, ...] = ()  # the memories that a forward loop saves for a replay

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.steps + self.statics + self.memories + self.shared

    @property
    def results(self) -> tuple[int, ...]:
        return self.updates + self.outputs + self.stop + tuple(total.value for total in self.totals)


Values = dict[int, LoDTensor]


def evaluate(nodes: Iterable[Node], values: Values) -> None:
    """Apply each node's op, to tensors or to the symbols of another trace, and add the results to `values`."""
    for op, inputs, outputs in nodes:
        result = apply(op, *map(values.__getitem__, inputs))
        if type(result) is list:
            values.update(zip(outputs, result, strict=True))
        else:
            values[outputs[0]] = result


def needed_for(nodes: Sequence[Node], wanted: Iterable[int]) -> tuple[Node, ...]:
    """The nodes that `wanted` depend on, in order."""
    live, kept = set(wanted), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


def with_users(nodes: Sequence[Node], chosen: set[Node]) -> list[Node]:
    """The `chosen` nodes and those that depend on them, in order."""
    made, found = set[int](), list[Node]()
    for node in nodes:
        if node in chosen or not made.isdisjoint(node.inputs):
            made.update(node.outputs)
            found.append(node)
    return found


def inputs_of(nodes: Iterable[Node]) -> list[int]:
    return [number for node in nodes for number in node.inputs]


def unique(numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(numbers))


def renumbered(nodes: Iterable[Node], numbers: Mapping[int, int]) -> tuple[Node, ...]:
    """Values that `numbers` does not list keep theirs."""
    return tuple(
        Node(op, *(tuple(numbers.get(number, number) for number in group) for group in groups)) for op, *groups in nodes
    )
