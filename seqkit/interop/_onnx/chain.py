"""The nodes of an ONNX graph that compute, once it is certain that they form one chain.

Exporters put all sorts of Transposes and Reshapes between layers, and compute weights and zero states from constants
and shapes. Rather than recognise each habit, those nodes are run, on a probe whose elements are all different. What
reaches each layer must then be exactly the rows that left the last one.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ..._core.errors import bad_value
from .cells import OPERATORS

_STANDARD = ("", "ai.onnx")
_LAYOUT = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_STATE_PLUMBING = _LAYOUT | {"Cast", "Concat", "Equal", "Expand", "Gather", "Shape", "Slice", "Split", "Where"}
_PROBE = (3, 2, 5)  # steps, batch and width, where the graph leaves them open


class Unsupported(ValueError):
    def __init__(self, node: Any, what: str) -> None:
        super().__init__(f"the {node.op_type} node {node.name or node.output[0]!r} {what}")


class Link(NamedTuple):
    node: Any
    attributes: dict[str, Any]  # with the defaults of the model's opset
    constants: list[Any]  # for each input: its array, or None if it is absent or not constant


class Chain:
    def __init__(self, model: Any, computing: Collection[str]) -> None:
        self._graph, self._computing = model.graph, computing
        self._opset = max(each.version for each in model.opset_import if each.domain in _STANDARD)
        self._values = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        inputs = {each.name: each for each in model.graph.input if each.name not in self._values}
        source = self._source(inputs)
        self._given, self._final = set(inputs) - {source}, set[str]()  # lengths and first states; last states
        self._data: set[str] = set()  # every value made from the rows
        self._timed = False  # whether a recurrent node has shown which axis counts steps
        sizes = [max(size.dim_value, 0) for size in inputs[source].type.tensor_type.shape.dim] or [0, 0, 0]
        if len(sizes) not in (2, 3):
            raise bad_value(f"the input {source!r} must be [steps, batch, D] or [steps, batch], in either order")
        self._advance(source, _probe([size or default for size, default in zip(sizes, _PROBE, strict=False)]))

    def _source(self, inputs: Collection[str]) -> str:
        """The input whose values reach the first recurrent node as X."""
        sources = {name: {name} for name in inputs}
        for node in self._graph.node:
            if node.op_type in OPERATORS:
                if len(found := sources.get(node.input[0], set())) != 1:
                    raise Unsupported(node, f"must take X from one input of the graph, not from {sorted(found)}")
                return found.pop()
            reached = set().union(*(sources.get(name, ()) for name in node.input if node.op_type != "Shape"))
            sources |= dict.fromkeys(node.output, reached)
        raise bad_value("the graph has no LSTM, GRU or RNN node")

    def _advance(self, name: str, value: np.ndarray, rows: np.ndarray | None = None) -> None:
        """`value` is the newest layer's output, and `rows` the same with steps and batch first."""
        self._values[name], self._latest, self._output = value, {name}, value
        self._rows = value if rows is None else rows
        self._data.add(name)

    def links(self) -> Iterator[Link]:
        for node in self._graph.node:
            if node.domain not in _STANDARD or any(a.type == AttributeProto.GRAPH for a in node.attribute):
                raise Unsupported(node, "is not supported")
            inputs = set(node.input) - {""}
            data, states = inputs & self._data, inputs & (self._given | self._final)
            if states and not data:
                self._plumbing(node, inputs)
            elif not data or node.op_type == "Shape":
                self._run(node)
            elif node.op_type not in _LAYOUT and node.op_type not in self._computing:
                raise Unsupported(node, "is not supported")
            elif len(data) > 1 or not data <= self._latest or (states and node.op_type not in OPERATORS):
                raise Unsupported(node, "joins two branches, but only a single chain of layers is supported")
            elif node.op_type in _LAYOUT:
                self._run(node)
                self._data.add(node.output[0])
                self._latest.add(node.output[0])
            else:
                yield from self._link(node, data.pop())
        for name in (each.name for each in self._graph.output if each.name in self._data):
            arrangements = (self._output, self._rows, self._rows.swapaxes(0, 1))
            if name not in self._latest or not any(
                np.array_equal(self._values[name].ravel(), a.ravel()) for a in arrangements
            ):
                raise bad_value(f"the output {name!r} is not the last layer's rows as they are")

    def _run(self, node: Any) -> None:
        feeds = {name: self._values[name] for name in node.input if name}
        inputs, outputs = ([*map(helper.make_empty_tensor_value_info, names)] for names in (feeds, node.output))
        try:
            evaluator = ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), {"": self._opset})
            self._values |= zip(node.output, evaluator.run(None, feeds), strict=True)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(node, f"cannot be evaluated ({error})") from error

    def _plumbing(self, node: Any, inputs: set[str]) -> None:
        """States may be cut and joined, since `run` takes and gives them whole."""
        constants = [self._values[name] for name in inputs if name in self._values]
        if node.op_type not in _STATE_PLUMBING or any(each.dtype.kind == "f" and each.any() for each in constants):
            raise Unsupported(node, "computes with states or lengths, which is not supported")
        (self._final if inputs & self._final else self._given).update(node.output)

    def _link(self, node: Any, data: str) -> Iterator[Link]:
        """The reader checks the link before its output's shape is relied on."""
        schema = defs.get_schema(node.op_type, self._opset)
        stated = [*(each.default_value for each in schema.attributes.values()), *node.attribute]
        attributes = {each.name: helper.get_attribute_value(each) for each in stated if each.type}
        constants: list[Any] = [None if name == data else self._values.get(name) for name in node.input]
        recurrent, x = node.op_type in OPERATORS, self._values[data]
        by_batch = bool(recurrent and attributes.get("layout"))
        ways = [by_batch] if recurrent and self._timed else [False, True]
        swapped = next((way for way in ways if np.array_equal(x, self._rows.swapaxes(0, way))), None)
        if swapped is None or x.ndim != (2 if node.op_type == "Gather" else 3):
            raise Unsupported(node, "gets its rows in an arrangement that mixes steps, sequences or features")
        if self._final.intersection(node.input):
            raise Unsupported(node, "starts from another layer's final state, which is not supported")
        yield Link(node, attributes, constants)
        if recurrent:
            directions, _, size = constants[2].shape
            y = _probe([*x.swapaxes(0, by_batch).shape[:2], directions, size])
            self._advance(
                node.output[0], y.swapaxes(0, 1) if by_batch else y.swapaxes(1, 2), y.reshape(*y.shape[:2], -1)
            )
            self._final.update(node.output[1:])
            self._timed = True
        else:
            matrices = [each for each in constants if node.op_type in ("Gather", "MatMul") and each is not None]
            y = _probe([*x.shape[:2], (matrices or [x])[0].shape[-1]])
            self._advance(node.output[0], y, y.swapaxes(0, swapped))


def _probe(shape: list[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)
