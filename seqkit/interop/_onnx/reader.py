"""An ONNX file as layers."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ... import nn
from ..._core.errors import bad_value, cause
from .._weights import cell_values, filled
from .cells import ACTIVATIONS, OPERATORS, PEEPHOLES, reordered
from .chain import Chain, Link, Unsupported

_OURS = {theirs.lower(): ours for ours, (theirs, _, _) in ACTIVATIONS.items()}


class _Step(NamedTuple):
    """A layer to be made. Consecutive recurrent ones with the same options become one stack."""

    kind: Any
    options: dict[str, Any]
    values: Any  # by name; for a recurrent layer, ONNX's W, R, B and P for each direction


def layer_in(path: Path) -> nn.Layer:
    who = f"from_onnx({str(path)!r})"
    try:
        model = onnx.load(path, format="protobuf")
        if not model.graph.node or not model.opset_import:
            raise DecodeError("its nodes or its opset are missing")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise bad_value(f"{who}: this is not a whole ONNX model ({error}).") from None
    steps: list[_Step] = []
    try:
        for link in Chain(model, _READERS).links():
            _READERS[link.node.op_type](link, steps)
        layers = _layers(steps)
    except KeyError as error:
        raise bad_value(f"{who}: a node uses {error}, which no earlier node gives.") from None
    except ValueError as error:
        raise bad_value(f"{who}: {cause(error).rstrip('.')}.") from error
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


def _layers(steps: list[_Step]) -> list[nn.Layer]:
    layers = []
    for (kind, options), group in itertools.groupby(steps, lambda step: step[:2]):
        stack = [step.values for step in group]
        if issubclass(kind, nn.Recurrent):
            layers.append(layer := kind(num_layers=len(stack), **options))
            for cell, (w, r, b, p) in zip(layer.cells, itertools.chain(*stack), strict=True):
                filled(cell, w.shape[1:], cell_values(cell, w, r, b) | ({} if p is None else {"peephole": p}))
        elif stack[0]:
            layers += [filled(kind(**options), () if kind is nn.Embedding else v["weight"].shape[:1], v) for v in stack]
        else:
            layers += [kind(**options) for _ in stack]
    return layers


def _weight(link: Link, index: int, name: str, shape: tuple[int | None, ...], optional: bool = False) -> Any:
    """Input `index`, which has `shape`, where None stands for any size."""
    if index >= len(link.node.input) or not link.node.input[index]:
        if optional:
            return None
        raise Unsupported(link.node, f"has no {name}")
    if (array := link.constants[index]) is None:
        raise Unsupported(link.node, f"takes {name} from an input of the graph; store it in the file as an initializer")
    if array.dtype not in (np.float32, np.float64):
        raise Unsupported(link.node, f"has a {name} of {array.dtype}, but only float32 and float64 are supported")
    if array.ndim != len(shape) or any(size not in (None, got) for size, got in zip(shape, array.shape, strict=True)):
        raise Unsupported(link.node, f"has a {name} of shape {array.shape}, not {str(shape).replace('None', 'any')}")
    return array


def _only(link: Link, **allowed: tuple[Any, ...]) -> None:
    for name, values in allowed.items():
        if (value := link.attributes.get(name)) not in values:
            raise Unsupported(link.node, f"has the attribute {name}={value!r}, which is not supported")


def _activations(link: Link, directions: int) -> dict[str, str]:
    defaults = OPERATORS[link.node.op_type].activations
    names = [name.decode() for name in link.attributes.get("activations", [])] or [*defaults.values()] * directions
    alphas, betas = (iter(link.attributes.get(f"activation_{which}", [])) for which in ("alpha", "beta"))
    chosen = []
    for name in names[: len(defaults) * directions]:
        if name.lower() not in _OURS:
            raise Unsupported(link.node, f"has the activation {name}, which is not supported")
        _, alpha, beta = ACTIVATIONS[ours := _OURS[name.lower()]]
        given = [next(alphas, each) for each in alpha] + [next(betas, each) for each in beta]
        if not np.allclose(given, alpha + beta, rtol=1e-7, atol=0):
            raise Unsupported(link.node, f"has {name} with activation_alpha and beta {given}, not {alpha + beta}")
        chosen.append(ours)
    if chosen != chosen[: len(defaults)] * directions or len(chosen) < len(defaults):
        raise Unsupported(link.node, f"must have the same {len(defaults)} activations in each direction, not {names}")
    return dict(zip(defaults, chosen, strict=False))


def _recurrent(link: Link, steps: list[_Step]) -> None:
    _only(link, clip=(None,), input_forget=(0, None), direction=(b"forward", b"reverse", b"bidirectional"))
    operator, direction = OPERATORS[link.node.op_type], link.attributes.get("direction")
    count, gates = 1 + (direction == b"bidirectional"), np.argsort(operator.gates)
    size = link.attributes.get("hidden_size") or _weight(link, 2, "R", (count, None, None)).shape[-1]
    w, r = (
        _weight(link, 1, "W", (count, len(gates) * size, None)),
        _weight(link, 2, "R", (count, len(gates) * size, size)),
    )
    b, p = _weight(link, 3, "B", (count, 2 * len(gates) * size), True), _weight(link, 7, "P", (count, 3 * size), True)
    for name, state in zip(("initial_h", "initial_c"), link.constants[5:], strict=False):
        if state is not None and state.any():
            raise Unsupported(
                link.node, f"has a stored {name}, which a layer cannot keep; make it an input, and pass it to run()"
            )
    options = {
        "hidden_size": size,
        "bidirectional": count == 2,
        "reverse": direction == b"reverse",
        "bias": b is not None,
    }
    options |= _activations(link, count) | ({} if p is None else {"peepholes": True})
    if operator.layer is nn.GRU:
        options["reset_after"] = bool(link.attributes.get("linear_before_reset"))
    each_way = [
        (
            reordered(w[i], gates),
            reordered(r[i], gates),
            None if b is None else tuple(reordered(half, gates) for half in np.split(b[i], 2)),
            None if p is None else reordered(p[i], np.argsort(PEEPHOLES)),
        )
        for i in range(count)
    ]
    steps.append(_Step(operator.layer, options, each_way))


def _gather(link: Link, steps: list[_Step]) -> None:
    if link.constants[0] is None:
        raise Unsupported(link.node, "picks from the rows, which is not supported")
    _only(link, axis=(0,))
    table = _weight(link, 0, "table", (None, None))
    steps.append(_Step(nn.Embedding, dict(zip(("count", "width"), table.shape, strict=True)), {"weight": table}))


def _matmul(link: Link, steps: list[_Step]) -> None:
    weight = _weight(link, 1, "weight", (None, None))
    steps.append(_Step(nn.Dense, {"units": weight.shape[1], "bias": False}, {"weight": weight}))


def _add(link: Link, steps: list[_Step]) -> None:
    if not steps or steps[-1].kind is not nn.Dense or steps[-1].options["bias"]:
        raise Unsupported(link.node, "is supported only as the bias of a MatMul")
    _, options, values = steps[-1]
    options["bias"], values["bias"] = True, _weight(link, int(link.constants[0] is None), "bias", (options["units"],))


def _layer_norm(link: Link, steps: list[_Step]) -> None:
    _only(link, axis=(-1, 2))
    values = {"weight": _weight(link, 1, "Scale", (None,))}
    if (bias := _weight(link, 2, "B", values["weight"].shape, True)) is not None:
        values["bias"] = bias
    steps.append(_Step(nn.LayerNorm, {"epsilon": link.attributes["epsilon"], "bias": bias is not None}, values))


def _activation(link: Link, steps: list[_Step]) -> None:
    name = _OURS[link.node.op_type.lower()]
    steps.append(_Step(nn.Activation, {"name": name, "slope": link.attributes.get("alpha")}, {}))


def _softmax(link: Link, steps: list[_Step]) -> None:
    _only(link, axis=(-1, 2))
    steps.append(_Step(nn.Softmax, {}, {}))


_READERS: dict[str, Callable[[Link, list[_Step]], None]] = {
    **dict.fromkeys(OPERATORS, _recurrent),
    **dict.fromkeys(("LeakyRelu", "Relu", "Sigmoid", "Softplus", "Tanh"), _activation),
    "Add": _add,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "Softmax": _softmax,
}
