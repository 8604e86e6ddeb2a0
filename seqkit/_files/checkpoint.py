"""A model, its optimiser and the random state as the contents of a file.

The header keeps the shapes that each layer was built for. A model that has not been called is built from those, so a
file that does not fit it is refused at once, and not at its first call.
"""

from typing import Any

import numpy as np

from .._core import seeding
from .._core.arguments import whole_number
from .._core.errors import bad_value, cause
from ..nn._layer import Layer, members_of, owner_of, unchanged_on_error
from . import optimizer as optimizers
from .container import Contents, parsing

KIND = "checkpoint"

_Shapes = dict[str, tuple[Any, ...] | None]
"""For each layer of the saved model, its sample shapes; None if it had not been built."""


def capture(who: str, model: Any, optimizer: Any) -> Contents:
    model = members_of(who, model)
    shapes = {name: layer._input_shapes for name, layer in model._layers().items()}
    header: dict[str, Any] = {"layers": shapes, "random": seeding.states()}
    arrays = model.state_dict()
    if optimizer is not None:
        header["optimizer"], moments = optimizers.capture(who, optimizer, model._named_parameters())
        arrays |= moments
    return Contents(KIND, header, arrays)


def restore(who: str, contents: Contents, model: Any, optimizer: Any, strict: bool) -> None:
    model = members_of(who, model)
    state = {name: array for name, array in contents.arrays.items() if not name.startswith(optimizers.PREFIX)}
    with parsing(who):
        shapes = {name: None if each is None else _tuples(each) for name, each in contents.header["layers"].items()}
        streams = seeding.streams_from(contents.header["random"])
    before = seeding.streams_from(seeding.states())
    try:
        with unchanged_on_error(model._layers().values()):
            _build(who, model, shapes, state, strict)
            _check_fit(who, model, shapes, state, strict)
            parameters = model._named_parameters()
            finish = None if optimizer is None else optimizers.prepare(who, contents, optimizer, parameters, strict)
            model.load_state_dict(state, strict)
    except BaseException:
        seeding.resume(before)  # building drew initial weights
        raise
    for layer in model._layers().values():
        if layer._loaded_strictly and not layer._loaded:  # the saved model had yet to use it too
            layer._loaded_strictly = False
    if finish:
        finish()
    seeding.resume(streams)


def _tuples(shapes: Any) -> Any:
    if isinstance(shapes, list | tuple):
        return tuple(map(_tuples, shapes))
    return whole_number("a shape", "each size", shapes, least=0)


def _build(who: str, model: Layer, shapes: _Shapes, state: dict[str, np.ndarray], strict: bool) -> None:
    """Without `strict`, only the layers that the file has values for. Building one may make further layers."""
    existing = model._named_parameters()
    while True:
        layers = model._layers()
        wanted = layers if strict else {owner_of(name, layers) for name in state if name not in existing}
        ready = [(n, layer) for n, layer in layers.items() if n in wanted and layer._has_yet_to_build()]
        if not (ready := [(name, layer) for name, layer in ready if shapes.get(name) is not None]):
            break
        for name, layer in ready:
            try:
                layer._build(shapes[name] or ())
            except (TypeError, ValueError) as error:
                raise bad_value(
                    f"{who}: it does not fit the layer {name or type(layer).__name__!r}: {cause(error)}"
                ) from error
    for name, parameter in model._named_parameters().items():
        if name in state and name not in existing and layers[owner_of(name, layers)]._dtype is None:
            parameter._convert(parameter._backend, np.result_type(state[name], parameter.dtype))


def _check_fit(who: str, model: Layer, shapes: _Shapes, state: dict[str, np.ndarray], strict: bool) -> None:
    parameters, layers = model._named_parameters(), model._layers()
    for name, parameter in parameters.items():
        if name in state and state[name].shape != parameter.shape:
            raise bad_value(f"{who}: {name} has shape {state[name].shape} there, but {parameter.shape} in the model.")
    unbuilt = [name for name, layer in layers.items() if layer._has_yet_to_build()]
    missing = [name for name in parameters if name not in state] + [name for name in unbuilt if name not in shapes]
    unexpected = [name for name in state if name not in parameters and owner_of(name, layers) not in unbuilt]
    if strict and (missing or unexpected):
        raise bad_value(
            f"{who}: it does not fit the model. Missing from the file: {missing}; unexpected in it: {unexpected}. "
            "strict=False skips them."
        )
