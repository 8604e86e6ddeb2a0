"""An optimiser's part of a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import optim
from .._core.arguments import number, whole_number
from .._core.errors import bad_type, bad_value
from .._core.parameter import Parameter
from .._core.tensor import LoDTensor
from ..nn._layer import Layer
from ..nn._values import Skipped
from ..optim._optimizers import Optimizer
from ..optim._schedules import Schedule
from . import rates
from .container import Contents, parsing

_WHOLE = "__optimizer__"
PREFIX = f"{_WHOLE}."


def _names(who: str, optimizer: Any, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
    """The optimiser's parameters, under the model's names for them."""
    if not isinstance(optimizer, Optimizer):
        raise bad_type(f"{who}: the optimizer must be one of seqkit.optim's, not {type(optimizer).__name__}.")
    trained = set(map(id, optimizer._model._own_parameters()))
    named = {name: parameter for name, parameter in parameters.items() if id(parameter) in trained}
    if len(named) < len(trained):
        raise bad_value(
            f"{who}: the optimiser trains {len(trained) - len(named)} parameters that are not in the model. "
            "Pass the model that it was made with."
        )
    return named


def capture(who: str, optimizer: Any, parameters: dict[str, Parameter]) -> tuple[dict[str, Any], dict[str, LoDTensor]]:
    steps, arrays = {}, {}
    for name, parameter in _names(who, optimizer, parameters).items():
        if state := optimizer._states.get(id(parameter)):
            steps[name] = state.steps
            for moment, values in zip(optimizer._moments, state.moments, strict=True):
                arrays[f"{PREFIX}{moment}.{name}"] = LoDTensor._wrap(state.backend, values)
    arguments = {name: np.asarray(getattr(optimizer, name), float).tolist() for name in optimizer._arguments}
    header = {"kind": optimizer._kind, "arguments": arguments, "steps": optimizer._steps, "parameters": steps}
    if callable(optimizer._lr):
        header["schedule"] = rates.sampled(optimizer._lr, optimizer._steps)
    else:
        arguments["lr"] = optimizer._lr
    return header, arrays


def prepare(
    who: str,
    contents: Contents,
    optimizer: Any,
    parameters: dict[str, Parameter],
    strict: bool,
    lr: float | Schedule | None,
) -> tuple[Callable[[], None], Skipped]:
    """Check everything, and return what then changes the optimiser and cannot fail."""
    lr = lr if lr is None or callable(lr) else number(who, "lr", lr)
    named, header = _names(who, optimizer, parameters), contents.header.get("optimizer")
    if header is None:
        if strict:
            raise bad_value(f"{who}: it was saved without an optimiser. Leave that out, or pass strict=False.")
        return lambda: setattr(optimizer, "lr", optimizer._lr if lr is None else lr), Skipped([_WHOLE], [], [])
    with parsing(who):
        saved = getattr(optim, header["kind"])(Layer(), **header["arguments"])
        settings = {name: getattr(saved, name) for name in saved._arguments}
        saved_rate = rates.saved_in(header)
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
    if (others := [name for name in found if name not in named]) and strict:
        raise bad_value(
            f"{who}: its optimiser also trained {others}, which this one does not; strict=False skips them."
        )
    settings["_states"] = [(named[name], moments, steps) for name, (steps, moments) in found.items() if name in named]
    settings["_lr"] = rates.resumed(who, saved_rate, optimizer._lr, settings["_steps"]) if lr is None else lr
    return lambda: optimizer.__setstate__(settings), Skipped([], [f"{PREFIX}{name}" for name in others], [])
