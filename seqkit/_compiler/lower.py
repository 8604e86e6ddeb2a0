"""From a step graph of ops on shaped tensors to a back end's `Program` of flat rows."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from seqkit_kernels.formula import BOOL, COMBINE, FLOAT64, IDENTITY, INT64, conversion, total_dtype
from seqkit_kernels.program import ONE_ROW, Buffer, Program, Store, Value

from .._core.op import Spec
from .._core.tensor import ROWS
from .._primitives.dense import Broadcast, Detach, Map, Reduce, Reshape
from .._primitives.indexing import CheckIds, Gather
from .._primitives.layout import Concat, Split, Transpose
from .._primitives.products import MatMul
from .._primitives.sequence import Expand, Lengths, Pool, Positions
from .graph import Block, Node

_WIDEST_PLAIN_SUM = 1024  # a back end spreads a row's sum over 8 lanes or more, so these are short chains


def _one_row(spec: Spec) -> tuple[int, ...]:
    return tuple(1 if size == ROWS else size for size in spec.shape)


def _width(spec: Spec) -> int:
    return math.prod(_one_row(spec))


class Lowered:
    """The program's buffers are the block's inputs, outputs and totals, the stop flags if any, and then `extras`.
    The totals' buffers are float64, whatever their terms are.

    extras      for each: the `CheckIds` that it reports for, or (input position, transposed) for a packed weight
    carriers    for each symbolic LoD, the position of an input that has it
    agreements  pairs of input positions whose lengths the program takes to be equal
    """

    def __init__(self, block: Block) -> None:
        self._block, self._specs = block, block.specs
        self._positions = {number: position for position, number in enumerate(block.inputs)}
        self._values: list[Value] = []
        self.extras: list[CheckIds | tuple[int, bool]] = []
        self.agreements: set[tuple[int, int]] = set()
        self.carriers: dict[Any, int] = {}

        kinds = ["step"] * len(block.steps) + ["sequence"] * len(block.statics + block.memories)
        kinds += ["call"] * len(block.shared) + ["step"] * len(block.outputs)
        self._buffers = [self._buffer(per, n) for per, n in zip(kinds, block.inputs + block.outputs, strict=True)]
        for value, like in block.totals:
            ragged = like is not None and self._ragged(like)
            self._buffers.append(Buffer("sequence", _width(self._specs[value]), FLOAT64, ragged))
        self._buffers += [Buffer("sequence", 1, BOOL) for _ in block.stop]
        self._first_extra = len(self._buffers)

        self._at: dict[int, int] = {}
        for position, number in enumerate(block.inputs):
            spec, rows = self._specs[number], position if self._ragged(number) else ONE_ROW
            if spec.lod:
                self._agree(self.carriers.setdefault(spec.lod, position), position)
            self._at[number] = self._emit("read", (), _width(spec), spec.dtype, rows, position)
        terms = [total.value for total in block.totals]
        wide = {number: self._converted(self._at[number], FLOAT64) for number in block.inputs if number in terms}
        for node in block.nodes:
            self._at.update(zip(node.outputs, self._lower(node), strict=True))
            # Widened at once, a term is still in registers.
            wide |= {number: self._converted(self._at[number], FLOAT64) for number in node.outputs if number in terms}

        stores = [
            Store(self._at[new], self._positions[memory], "update")
            for memory, new in zip(block.memories, block.updates, strict=True)
            if new != memory
        ]
        results: list[tuple[int, Any]] = [(self._at[number], "write") for number in block.outputs]
        results += [(wide[number], "add") for number in terms]
        results += [(self._at[number], "write") for number in block.stop]
        stores += [Store(value, buffer, mode) for buffer, (value, mode) in enumerate(results, len(block.inputs))]
        stop = self._first_extra - 1 if block.stop else None
        self.program = Program(tuple(self._buffers), tuple(self._values), tuple(stores), stop)

    def _ragged(self, number: int) -> bool:
        return self._specs[number].lod is not None

    def _buffer(self, per: Any, number: int) -> Buffer:
        return Buffer(per, _width(self._specs[number]), self._specs[number].dtype, self._ragged(number))

    def _agree(self, first: int, second: int) -> None:
        if first != second:
            self.agreements.add((first, second))

    def _extra(self, purpose: CheckIds | tuple[int, bool], dtype: np.dtype) -> int:
        if purpose not in self.extras:
            self.extras.append(purpose)
            self._buffers.append(Buffer("call", 1, dtype))
        return self._first_extra + self.extras.index(purpose)

    def _emit(self, op: str, args: Sequence[int], width: int, dtype: np.dtype, rows: int, detail: Any = None) -> int:
        self._values.append(Value(op, tuple(args), width, dtype, rows, detail))
        return len(self._values) - 1

    def _lower(self, node: Node) -> list[int]:
        op, out = node.op, self._specs[node.outputs[0]]
        args = [self._at[number] for number in node.inputs]
        carriers = [self.carriers[self._specs[number].lod] for number in node.inputs if self._ragged(number)]
        for other in carriers[1:]:
            self._agree(carriers[0], other)
        rows = self.carriers[out.lod] if out.lod else ONE_ROW

        def emit(name: str, operands: Sequence[int], detail: Any = None) -> list[int]:
            return [self._emit(name, operands, _width(out), out.dtype, rows, detail)]

        def stretched(i: int) -> int:
            return self._pick(args, np.broadcast_to(self._elements(node)[i], _one_row(out)), rows)

        match op:
            case Reshape() | Detach():
                return args
            case Map():
                whole = [self._values[arg].width in (1, _width(out)) for arg in args]
                return emit("map", [arg if whole[i] else stretched(i) for i, arg in enumerate(args)], op.formula)
            case MatMul():
                weight = self._extra((self._positions[node.inputs[1]], op.transposed), out.dtype)
                return emit("product", args[:1] + args[2:], weight)
            case Broadcast():
                return [stretched(0)]
            case Split():
                (x,) = self._elements(node)
                return [self._pick(args, x.take(range(*span), op.axis), rows) for span in op.ranges]
            case Concat():
                return [self._pick(args, np.concatenate(self._elements(node), op.axis), rows)]
            case Transpose():
                return [self._pick(args, self._elements(node)[0].transpose(op.axes), rows)]
            case Reduce():
                return [self._reduce(op, args, self._elements(node)[0], rows)]
            case Expand():
                return emit("view", args[:1], 0)
            case Pool():
                return [self._combined("pool", op.kind, args[0], _width(out), rows)]
            case Positions():
                return emit("position", ())
            case Lengths():
                return emit("length", (), carriers[0])
            case Gather():
                return emit("lookup", args[1:], self._positions[node.inputs[0]])
            case CheckIds():
                return emit("check", args, (op.bound, self._extra(op, INT64)))
        raise AssertionError(f"{op.name} was taken to be fusable, but has no lowering")

    def _elements(self, node: Node) -> list[np.ndarray]:
        """One row of each input, with each element's name in place of its value: `input << 32 | column`.

        NumPy's own moves, applied to these, say where every element of a result comes from.
        """
        specs = [self._specs[number] for number in node.inputs]
        return [(np.arange(_width(spec)) + (i << 32)).reshape(_one_row(spec)) for i, spec in enumerate(specs)]

    def _pick(self, args: Sequence[int], elements: np.ndarray, rows: int) -> int:
        """A value made of these elements, from runs of neighbouring columns and runs of one repeated column."""
        names, pieces, start = elements.ravel().tolist(), [], 0
        while start < len(names):
            step = 0 if names[start + 1 : start + 2] == [names[start]] else 1
            stop = start + 1
            while stop < len(names) and names[stop] == names[stop - 1] + step:
                stop += 1
            source, column = args[names[start] >> 32], names[start] & 0xFFFFFFFF
            dtype = self._values[source].dtype
            piece = self._emit("view", [source], stop - start if step else 1, dtype, rows, column)
            pieces.append(piece if step else self._emit("map", [piece], stop - start, dtype, rows, IDENTITY))
            start = stop
        return self._joined(pieces, rows)

    def _joined(self, pieces: list[int], rows: int) -> int:
        width, dtype = sum(self._values[piece].width for piece in pieces), self._values[pieces[0]].dtype
        return pieces[0] if len(pieces) == 1 else self._emit("concat", pieces, width, dtype, rows)

    def _converted(self, x: int, dtype: np.dtype) -> int:
        value = self._values[x]
        return x if value.dtype == dtype else self._emit("map", [x], value.width, dtype, value.rows, conversion(dtype))

    def _combined(self, op: str, kind: str, x: int, width: int, rows: int) -> int:
        """A "pool" or "reduce" of `x`. A sum that can be long is taken in float64, and rounded once."""
        value = self._values[x]
        short = op == "reduce" and value.width <= _WIDEST_PLAIN_SUM
        dtype = value.dtype if short else total_dtype(kind, value.dtype)
        return self._converted(self._emit(op, [self._converted(x, dtype)], width, dtype, rows, kind), value.dtype)

    def _reduce(self, op: Reduce, args: list[int], elements: np.ndarray, rows: int) -> int:
        dtype = self._values[args[0]].dtype
        if math.prod(elements.shape[op.axis + 1 :]) == 1:
            vectors = [self._pick(args, vector, rows) for vector in elements.reshape(-1, elements.shape[op.axis])]
            return self._joined([self._combined("reduce", op.kind, x, 1, rows) for x in vectors], rows)
        layers = [self._pick(args, layer, rows) for layer in np.moveaxis(elements, op.axis, 0)]
        width = elements.size // len(layers)
        return reduce(lambda a, b: self._emit("map", [a, b], width, dtype, rows, COMBINE[op.kind]), layers)
