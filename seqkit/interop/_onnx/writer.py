"""Layers as an ONNX graph on padded, time-major batches."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, checker, helper, numpy_helper

from ... import nn
from ..._core.errors import bad_type, bad_value
from ...ops._pointwise import LEAK
from .cells import ACTIVATIONS, OPERATORS, PEEPHOLES, reordered

_OPSET, _IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that old runtimes read the file
_CELLS = {operator.layer._cell: name for name, operator in OPERATORS.items()}


def model_of(layer: Any, initial_states: bool) -> Any:
    if not isinstance(layer, nn.Layer):
        raise bad_type(f"to_onnx takes a layer and then a path, not a {type(layer).__name__}.")
    chain = list(_chain(layer, ""))
    if unbuilt := [name or type(each).__name__ for name, each in layer._layers().items() if each._has_yet_to_build()]:
        raise bad_value(f"to_onnx: {unbuilt[0]} has no parameters yet; call the layer, or its setup(), first.")
    if not layer.parameters():
        raise bad_value("to_onnx: the layer has no parameters, so the width and dtype of its input are unknown.")
    if sum(math.prod(p.shape) * p.dtype.itemsize for p in layer.parameters()) > checker.MAXIMUM_PROTOBUF:
        raise bad_value("to_onnx: the parameters take more than the 2 GB that one ONNX file can hold.")
    graph = _Graph(layer.parameters()[0].dtype, initial_states)
    x = graph.input_for(chain)
    for prefix, each in chain:
        x = getattr(graph, _writer_of(each))(each, x, prefix)
    return graph.finish(x)


def _writer_of(layer: Any) -> str:
    """A subclass is written as its base only if it computes the same."""
    writers: dict[Any, str] = {
        nn.Recurrent: "recurrent",
        nn.Embedding: "embedding",
        nn.Dense: "dense",
        nn.LayerNorm: "layer_norm",
        nn.Activation: "activation",
        nn.Softmax: "softmax",
    }
    return next((name for kind, name in writers.items() if getattr(type(layer), "forward", None) is kind.forward), "")


def _chain(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if getattr(type(layer), "forward", None) is nn.Sequential.forward:
        for i, each in enumerate(layer.layers):
            yield from _chain(each, f"{prefix}layers.{i}.")
    elif _writer_of(layer):
        yield prefix, layer
    elif type(layer) is not nn.Dropout:
        raise _refusal(prefix, f"is a {type(layer).__name__}")


def _refusal(prefix: str, what: str) -> ValueError:
    return bad_value(
        f"to_onnx: {prefix.rstrip('.') or 'the layer'} {what}, which cannot be exported. A Sequential of LSTM, GRU, "
        "RNN, Embedding, Dense, LayerNorm, Activation, Softmax and Dropout can."
    )


def _cell_weights(cell: Any, gates: list[int]) -> list[np.ndarray | None]:
    """ONNX's W, R, B and P for one direction."""
    values, size = cell.state_dict(), cell.hidden_size
    weight_h = np.hstack([values[name] for name in ("weight_h", "weight_n") if name in values])
    biases = None
    if "bias" in values:
        second = np.zeros_like(values["bias"])
        second[-size:] = values.get("bias_n", 0)
        biases = np.concatenate([reordered(values["bias"], gates), reordered(second, gates)])
    peepholes = reordered(values["peephole"], PEEPHOLES) if "peephole" in values else None
    return [reordered(values["weight_x"].T, gates), reordered(weight_h.T, gates), biases, peepholes]


class _Graph:
    """Each method for a layer takes the name of a value `[steps, batch, width]`, and gives that of the next."""

    def __init__(self, dtype: np.dtype, initial_states: bool) -> None:
        self._dtype, self._type, self._initial_states = dtype, helper.np_dtype_to_tensor_dtype(dtype), initial_states
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._states: list[Any] = []
        self._width = 0

    def _op(self, kind: str, *inputs: Any, outputs: Any = None, **attributes: Any) -> str:
        """An input is a name, an array, or None where an optional one is left out."""
        names = [x if isinstance(x, str) else "" if x is None else self._constant(x) for x in inputs]
        while not names[-1]:
            names.pop()
        outputs = outputs or [f"{kind}_{len(self._nodes)}"]
        self._nodes.append(helper.make_node(kind, names, outputs, f"{kind}_{len(self._nodes)}", **attributes))
        return outputs[0]

    def _constant(self, values: Any) -> str:
        array = np.asarray(values, np.int64 if isinstance(values, list) else None)
        self._constants.append(numpy_helper.from_array(array, name := f"constant_{len(self._constants)}"))
        return name

    def input_for(self, chain: list[tuple[str, Any]]) -> str:
        first: Any = next(each for _, each in chain if not isinstance(each, nn.Activation | nn.Softmax))
        if isinstance(first, nn.Embedding):
            self._inputs.append(helper.make_tensor_value_info("x", TensorProto.INT64, ["steps", "batch"]))
        else:
            self._width = getattr(first, "cells", [first])[0]._input_shapes[0][-1]
            self._inputs.append(helper.make_tensor_value_info("x", self._type, ["steps", "batch", self._width]))
        if any(isinstance(each, nn.Recurrent) for _, each in chain):
            self._inputs.append(helper.make_tensor_value_info("sequence_lens", TensorProto.INT32, ["batch"]))
        return "x"

    def finish(self, y: str) -> Any:
        self._op("Identity", y, outputs=["y"])
        outputs = [helper.make_tensor_value_info("y", self._type, ["steps", "batch", self._width]), *self._states]
        graph = helper.make_graph(self._nodes, "seqkit", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, producer_name="seqkit", opset_imports=opsets, ir_version=_IR_VERSION)

    def embedding(self, layer: Any, x: str, prefix: str) -> str:
        if x != "x":
            raise _refusal(prefix, "is an Embedding after other layers")
        self._width = layer.width
        return self._op("Gather", layer.weight, x)

    def dense(self, layer: Any, x: str, prefix: str) -> str:
        if len(layer._input_shapes) > 1:
            raise _refusal(prefix, "is a Dense of several inputs")
        self._width, x = layer.units, self._op("MatMul", x, layer.weight)
        return self._activate(layer.activation, x if layer.bias is None else self._op("Add", x, layer.bias), LEAK)

    def activation(self, layer: Any, x: str, prefix: str) -> str:
        return self._activate(layer.name, x, layer.slope)

    def _activate(self, name: str | None, x: str, slope: float) -> str:
        if name is None or name == "identity":
            return x
        return self._op(ACTIVATIONS[name][0], x, **({"alpha": slope} if name == "leaky_relu" else {}))

    def softmax(self, layer: Any, x: str, prefix: str) -> str:
        return self._op("Softmax", x, axis=-1)

    def layer_norm(self, layer: Any, x: str, prefix: str) -> str:
        weight = np.ones(self._width, self._dtype) if layer.weight is None else layer.weight
        return self._op("LayerNormalization", x, weight, layer.bias, epsilon=layer.epsilon)

    def recurrent(self, layer: Any, x: str, prefix: str) -> str:
        if unknown := [cell for cell in layer.cells if type(cell) not in _CELLS]:
            raise _refusal(prefix, f"has a {type(unknown[0]).__name__} as its cell")
        if len({(type(c), c.hidden_size, *c._named_parameters()) for c in layer.cells}) > 1:
            raise _refusal(prefix, "has cells of different kinds")
        kind, size, count = _CELLS[type(layer.cells[0])], layer.cells[0].hidden_size, len(layer._directions)
        letters, finals = OPERATORS[kind].states, []
        initial: list[str | None]
        for start in range(0, len(layer.cells), count):
            cells, initial = layer.cells[start : start + count], [None] * 2
            if self._initial_states:
                initial[: len(letters)] = [
                    self._op("Slice", f"{prefix}initial_{s}", [start], [start + count]) for s in letters
                ]
            y, *final = self._one_layer(kind, cells, layer._directions, x, initial)
            finals.append([self._final(*pair) for pair in zip(final, initial, strict=False)])
            self._width = count * size
            x = self._op("Reshape", self._op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, self._width])
        for letter, parts in zip(letters, zip(*finals, strict=True), strict=True):
            self._op("Concat", *parts, outputs=[prefix + letter], axis=0)
            shape = [len(layer.cells), "batch", size]
            self._states.append(helper.make_tensor_value_info(prefix + letter, self._type, shape))
            if self._initial_states:
                self._inputs.append(helper.make_tensor_value_info(f"{prefix}initial_{letter}", self._type, shape))
        return x

    def _one_layer(self, kind: str, cells: list[Any], directions: Any, x: str, initial: list[Any]) -> list[str]:
        operator = OPERATORS[kind]
        each_way: Any = zip(*(_cell_weights(cell, operator.gates) for cell in cells), strict=True)
        w, r, b, p = (None if arrays[0] is None else np.stack(arrays) for arrays in each_way)
        chosen = [ACTIVATIONS[getattr(cell, option) or "identity"] for cell in cells for option in operator.activations]
        attributes = {
            "hidden_size": cells[0].hidden_size,
            "direction": "bidirectional" if len(cells) == 2 else "reverse" if directions[0] else "forward",
            "activations": [name for name, _, _ in chosen],
            "activation_alpha": [alpha for _, alphas, _ in chosen for alpha in alphas] or None,
            "activation_beta": [beta for _, _, betas in chosen for beta in betas] or None,
            "linear_before_reset": int(cells[0]._reset_after) if kind == "GRU" else None,
        }
        outputs = [f"{kind}_{len(self._nodes)}_{part}" for part in f"y{operator.states}"]
        self._op(kind, x, w, r, b, "sequence_lens", *initial, p, outputs=outputs, **attributes)
        return outputs

    def _final(self, state: str, initial: str | None) -> str:
        """An empty sequence ends in its initial state, where ONNX Runtime gives zeros."""
        if initial is None:
            return state
        empty = self._op("Unsqueeze", self._op("Equal", "sequence_lens", np.int32(0)), [1])
        return self._op("Where", empty, initial, state)
