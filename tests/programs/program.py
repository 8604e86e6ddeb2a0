"""A generated block as data, and as the Python source that seqkit runs and that a failure prints."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Tensor(NamedTuple):
    """Random data from outside the block. With `lengths`, axis 0 of `shape` is their total."""

    name: str
    dtype: str
    shape: tuple
    lengths: list
    grad: bool
    shared: bool


class Value(NamedTuple):
    name: str
    kind: str  # as in a dtype: "f", "i" or "b"
    shape: tuple  # of a row
    run: str = ""  # none for one row per sequence; values that name the same run have equally many rows


class Learnt(NamedTuple):
    """A shared tensor from which every sequence starts."""

    keyword: str  # "init" or "value"
    tensor: str


class Line(NamedTuple):
    targets: str
    expression: str


@dataclass
class Block:
    name: str
    reverse: bool = False
    max_steps: int | None = None
    steps: dict = field(default_factory=dict)  # each of these three maps a Value to the name of its source
    statics: dict = field(default_factory=dict)
    memories: dict = field(default_factory=dict)  # or to the number that fills it, or to a `Learnt`
    body: list = field(default_factory=list)  # lines and inner blocks
    updates: list = field(default_factory=list)
    stop: str | None = None
    outputs: list = field(default_factory=list)
    results: list = field(default_factory=list)  # the names, outside, of the outputs and then of the final memories

    def carrier(self, memory):
        """The static input whose rows a ragged memory has."""
        return next(x for x in self.statics if x.run == memory.run)

    def source(self):
        rnn, count = self.name, len(self.outputs)
        inside = [f"{x.name} = {rnn}.step_input({source})" for x, source in self.steps.items()]
        inside += [f"{x.name} = {rnn}.static_input({source})" for x, source in self.statics.items()]
        for x, init in self.memories.items():
            keyword, first = init if isinstance(init, Learnt) else ("value", init)
            start = f"init={init}" if isinstance(init, str) else f"shape={list(x.shape)}, {keyword}={first}"
            start += f", like={self.carrier(x).name}" if x.run else ""
            inside.append(f"{x.name} = {rnn}.memory({start})")
        for each in self.body:
            inside += each.source() if isinstance(each, Block) else [" = ".join(each)]
        inside += [f"{rnn}.update_memory({x.name}, {new})" for x, new in zip(self.memories, self.updates, strict=True)]
        inside += [f"{rnn}.stop_when({self.stop})"] * bool(self.stop)
        inside += [f"{rnn}.output({', '.join(y.name for y in self.outputs)})"] * bool(count)
        options = "reverse=True, " * self.reverse + f"max_steps={self.max_steps}, " * (self.max_steps is not None)
        lines = [f"{rnn} = sk.DynamicRNN({options}path=path)", f"with {rnn}.block():", *(f"    {s}" for s in inside)]
        lines += [f"{', '.join(self.results[:count])} = {rnn}()"] * bool(count)
        return lines + [
            f"{y} = {rnn}.final({x.name})" for y, x in zip(self.results[count:], self.memories, strict=True)
        ]


@dataclass(repr=False)
class Program:
    dtype: str
    sequences: int
    tensors: list
    block: Block
    with_cotangent: list
    threads: int
    seed: int

    def __repr__(self):
        lines = [f"# {self.sequences} sequences, {self.threads} threads, data seed {self.seed}"]
        lines.append(f"# cotangents for {self.with_cotangent}")
        for name, dtype, shape, lengths, grad, _ in self.tensors:
            lines.append(f"{name}: {dtype}{list(shape)}" + f"  # lengths {lengths}" * bool(lengths) + "  # grad" * grad)
        return "\n".join(["", *lines, *self.block.source(), ""])
