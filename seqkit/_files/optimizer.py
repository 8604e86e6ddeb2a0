"""An optimiser's part of a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import optim
from .._core.arguments import whole_number
from .._core.errors import bad_type, bad_value
from .._core.parameter import Parameter
from ..nn._layer import Layer
from ..optim._optimizers import Optimizer
from .container import Contents, parsing

PREFIX = "__optimizer__."


def _names(who: str, optimizer: Any, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
    """The optimiser's parameters, under the model's names for them."""
    if not isinstance(optimizer, Optimizer):
        raise bad_type(f"{who}: the optimizer must be one of seqkit.optim's, not {type(optimizer).__name__}.")
    trained = set(map(id, optimizer._model.parameters()))
    named = {name: parameter for name, parameter in parameters.items() if id(parameter) in trained}
    if len(named) < len(trained):
        raise bad_value(
            f"{who}: the optimiser trains {len(trained) - len(named)} parameters that are not in the model. "
            "Pass the model that it was made with."
        )
    return named


def capture(who: str, optimizer: Any, parameters: dict[str, Parameter]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    steps, arrays = {}, {}
    for name, parameter in _names(who, optimizer, parameters).items():
        if state := optimizer._states.get(id(parameter)):
            steps[name] = state.steps
            for moment, values in zip(optimizer._moments, state.moments, strict=True):
                arrays[f"{PREFIX}{moment}.{name}"] = state.backend.to_host(values)
    arguments = {name: np.asarray(getattr(optimizer, name), float).tolist() for name in optimizer._arguments}
    if not callable(optimizer._lr):  # a schedule is code, which the program that loads must give again
        arguments["lr"] = optimizer._lr
    return {"kind": optimizer._kind, "arguments": arguments, "steps": optimizer._steps, "parameters": steps}, arrays


def prepare(
    who: str, contents: Contents, optimizer: Any, parameters: dict[str, Parameter], strict: bool
) -> Callable[[], None]:
    """Check everything, and return what then changes the optimiser and cannot fail."""
    named, header = _names(who, optimizer, parameters), contents.header.get("optimizer")
    if header is None:
        if strict:
            raise bad_value(f"{who}: it was saved without an optimiser. Leave that out, or pass strict=False.")
        return lambda: None
    with parsing(who):
        saved = getattr(optim, header["kind"])(Layer(), **header["arguments"])
        settings = {"_lr" if name == "lr" else name: getattr(saved, name) for name in header["arguments"]}
        settings["_steps"] = whole_number(who, "steps", header["steps"], least=0)
        found = {
            name: (whole_number(who, "steps", steps), [contents.arrays[f"{PREFIX}{m}.{name}"] for m in saved._moments])
            for name, steps in header["parameters"].items()
        }
        if any(
            moment.shape != contents.arrays[name].shape for name, (_, moments) in found.items() for moment in moments
        ):
            raise bad_value("a moment has another shape than its parameter")
    if saved._kind != optimizer._kind:
        raise bad_value(f"{who}: it holds the state of the optimiser {saved._kind}, not of {optimizer._kind}.")
    if strict and (others := [name for name in found if name not in named]):
        raise bad_value(
            f"{who}: its optimiser also trained {others}, which this one does not; strict=False skips them."
        )
    settings["_states"] = [(named[name], moments, steps) for name, (steps, moments) in found.items() if name in named]
    if callable(optimizer._lr):
        settings.pop("_lr", None)
    return lambda: optimizer.__setstate__(settings)
