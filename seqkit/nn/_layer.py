"""The base class of all layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from seqkit_kernels.backend import Shape
from seqkit_kernels.formula import FLOAT32

from .._core import host, seeding
from .._core.arguments import whole_number
from .._core.devices import backend_for
from .._core.errors import bad_type, bad_value
from .._core.mode import mode, using
from .._core.nested import tensors_in
from .._core.parameter import Parameter, Statistic
from .._core.tensor import LoDTensor
from . import _samples
from ._init import initial_values
from ._summary import tabulate


class Layer:
    """A function with parameters, which learns their sizes from its first inputs.

    Subclass it and write `forward`. Make parameters in `build`, with `add_parameter`. Sublayers and parameters
    are found in attributes, and in lists, tuples and dicts there.
    """

    training = True
    """Whether the layer is in training mode; see `train` and `eval`."""
    output_shapes: list[Shape] | None = None
    """After set-up, the shape of one row of each output."""

    # Class-level defaults, so that a subclass need not call `super().__init__()`.
    _input_shapes: tuple[Any, ...] | None = None  # set once `build` has run
    _called = False  # `sk.load` builds a layer before its first call, which still settles its dtype and device
    _added: tuple[str, ...] = ()  # the parameters from `add_parameter`, which follow that dtype and device
    _makes_parameters = True  # False where `build` is known only to check shapes
    _dtype: np.dtype | None = None
    _device: str | None = None
    _frozen = False
    _loaded: Mapping[str, np.ndarray] = {}  # values from `load_state_dict` for what `build` has yet to make
    _loaded_strictly = False  # whether those must be exactly what it makes
    _revision = 0  # counts changes to the layer's settings, after which a traced cell is out of date

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "training":
            vars(self)["_revision"] = self._revision + 1

    def build(self, *sample_shapes: Any, **_: Any) -> None:
        """Make the parameters, given each input's shape without its row axis. Runs once, eagerly even in a block."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Compute the output, or a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        for x in inputs:
            if not isinstance(x, LoDTensor):
                inputs = self._as_inputs(inputs)
                break
        if not self._called:
            self._prepare_for(inputs)
        result = self.forward(*inputs, **options)
        if self.output_shapes is None:
            self.output_shapes = [y.shape[1:] for y in tensors_in(result)]
        return result

    def _as_inputs(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return _samples.as_inputs(inputs, self._device)

    def _prepare_for(self, inputs: Sequence[Any]) -> None:
        with unchanged_on_error([self]):
            for x in sorted(tensors_in(inputs), key=lambda x: x.dtype.kind != "f")[:1]:
                self._device = self._device or x.device
                self._dtype = x.dtype if self._dtype is None and x.dtype.kind == "f" else self._dtype
            if self._input_shapes is None:
                self._build(_samples.shapes_of(inputs))
            else:
                added = [vars(self).get(name) for name in self._added]
                _convert([p for p in added if isinstance(p, Parameter) and not p._lender], self._device, self._dtype)
        self._called = True

    def _build(self, shapes: tuple[Any, ...]) -> None:
        known = {id(layer) for layer in self._layers().values()}
        with using(trace=None):
            self.build(*shapes)
        self._pass_settings({name: layer for name, layer in self._layers().items() if id(layer) not in known})
        self._input_shapes = shapes

    def _has_yet_to_build(self) -> bool:
        """Whether this layer, apart from its sublayers, may still make parameters."""
        return self._input_shapes is None and self._makes_parameters and type(self).build is not Layer.build

    def _pass_settings(self, made: dict[str, Layer]) -> None:
        """Sublayers made in `build` missed every `to`, `freeze`, `eval` and `load_state_dict` before it."""
        waiting, strict = dict(self._loaded), self._loaded_strictly
        for name, layer in made.items():
            if not any(name.startswith(f"{outer}.") for outer in made):
                layer.to(self._device, self._dtype)
                layer.train(self.training and layer.training)
                if self._frozen:
                    layer.freeze()
                share = {key[len(name) + 1 :]: waiting.pop(key) for key in list(waiting) if key.startswith(f"{name}.")}
                layer.load_state_dict(share, strict)
        if waiting and strict:
            raise bad_value(f"{type(self).__name__}: values were loaded for {list(waiting)}, which it lacks.")
        self._loaded, self._loaded_strictly = {}, False

    def setup(self, *samples: Any) -> Self:
        """Make all parameters and set `output_shapes`, from a sample shape or an example tensor for each input.

        The first call does this by itself.
        """
        examples = [
            _samples.example_for(type(self).__name__, x, self._dtype or mode.float, self._device) for x in samples
        ]
        modes = [(layer, layer.training) for layer in self._layers().values()]
        try:
            with using(trace=None, recording=False), seeding.keys_restored():
                self.output_shapes = [y.shape[1:] for y in tensors_in(self.eval()(*examples))]
        finally:
            for layer, training in [*((layer, modes[0][1]) for layer in self._layers().values()), *modes]:
                layer.training = training
        return self

    def add_parameter(self, name: str, shape: Sequence[int] | int, init: Any = "glorot") -> Parameter:
        """Make a parameter, store it as the attribute `name`, and return it.

        `init` is "glorot", "normal", "orthogonal", "zeros" or "ones"; a number or array; or a function of the shape.
        """
        return self._add(Parameter, name, shape, init)

    def _add(self, kind: type[Parameter], name: str, shape: Sequence[int] | int, init: Any) -> Parameter:
        who = f"{type(self).__name__}.add_parameter({name!r})"
        if not isinstance(name, str) or not name or "." in name:
            raise bad_value(f"{who}: the name must be a string without dots.")
        if getattr(self, name, None) is not None:
            raise bad_value(f"{who}: the layer uses this name already. Make parameters in build(), which runs once.")
        sizes = tuple(
            whole_number(who, "a size", n, least=0) for n in (shape if isinstance(shape, Sequence) else [shape])
        )
        if self._loaded_strictly and name not in self._loaded:
            raise bad_value(f"{who}: this parameter is missing from the values loaded; strict=False allows that.")
        values = initial_values(who, self._loaded.get(name, init), sizes)
        trained = kind is Parameter and not self._frozen
        parameter = kind(values.astype(self._dtype or FLOAT32), requires_grad=trained, device=self._device)
        self._loaded = {key: array for key, array in self._loaded.items() if key != name}
        self._added = (*self._added, name)
        setattr(self, name, parameter)
        return parameter

    def _members(self) -> list[tuple[str, Layer | Parameter]]:
        """Every parameter and sublayer once, under the first dotted name that leads to it."""
        found: list[tuple[str, Layer | Parameter]] = []
        _collect(_attributes(self), "", {id(self)}, found)
        return found

    def _layers(self) -> dict[str, Layer]:
        return {"": self} | {name: member for name, member in self._members() if isinstance(member, Layer)}

    def _named_parameters(self) -> dict[str, Parameter]:
        named: dict[str, Parameter] = {}
        for name, member in self._members():
            if isinstance(member, Parameter) and named.setdefault(name, member) is not member:
                raise bad_value(f"{type(self).__name__} has two parameters named {name!r}; change a dict's key.")
        return named

    def parameters(self) -> list[Parameter]:
        """Every parameter made so far, frozen or not, here and in sublayers. A shared one appears once."""
        return [p for _, p in self._members() if isinstance(p, Parameter) and type(p) is not Statistic]

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the values of every parameter and running statistic, by dotted name."""
        waiting = {
            f"{prefix}.{name}".lstrip("."): values
            for prefix, layer in self._layers().items()
            for name, values in layer._loaded.items()
        }
        return {name: np.array(values) for name, values in (self._named_parameters() | waiting).items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take the values in `state`, all or none. A layer that is not set up yet keeps its share until it is.

        With `strict`, a name that is missing from `state`, or that the layer does not have, is an error:
        now, or at set-up if it cannot be known sooner.
        """
        parameters, layers = self._named_parameters(), self._layers()
        waiting: dict[str, dict[str, np.ndarray]] = {
            n: {} for n, layer in layers.items() if layer._input_shapes is None
        }
        unknown, missing = [], [name for name in parameters if name not in state]
        for name in (name for name in state if name not in parameters):
            if layers[owner := owner_of(str(name), layers)]._has_yet_to_build():
                waiting[owner][name.removeprefix(f"{owner}.")] = np.array(state[name])
            else:
                unknown.append(name)
        if strict and (missing or unknown):
            raise bad_value(f"load_state_dict: missing {missing}, unexpected {unknown}; strict=False skips them.")
        ready = [(p, p._matching(f"load_state_dict, {n}", state[n])) for n, p in parameters.items() if n in state]
        for parameter, values in ready:
            parameter._replace(values._data)
        for owner, share in waiting.items():
            layer = layers[owner]
            layer._loaded, layer._loaded_strictly = share if strict else {**layer._loaded, **share}, strict

    def zero_grad(self) -> None:
        """Forget every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, training: bool = True) -> Self:
        """Put this layer and its sublayers in training mode, in which dropout acts and BatchNorm uses the batch."""
        for layer in self._layers().values():
            layer.training = training
        return self

    def eval(self) -> Self:
        """Leave training mode."""
        return self.train(False)

    def freeze(self) -> Self:
        """Give no gradient to the parameters here and in sublayers, including those made later."""
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> Self:
        for layer in self._layers().values():
            vars(layer)["_frozen"] = frozen
        for parameter in self.parameters():
            parameter.requires_grad = not frozen
        return self

    def to(self, device: str | None = None, dtype: Any = None) -> Self:
        """Move or convert the parameters in place, including those made later."""
        if dtype is not None and (dtype := host.as_dtype(dtype)).kind != "f":
            raise bad_type(f"{type(self).__name__}.to: parameters are float32 or float64, not {dtype}.")
        _convert(self._named_parameters().values(), device, dtype)
        for layer in self._layers().values():
            layer._device, layer._dtype = device or layer._device, layer._dtype if dtype is None else dtype
        return self

    def summary(self) -> str:
        """Print, and return, a table of each layer's input shapes, output shapes and number of parameters."""
        rows = [
            (name, type(layer).__name__, layer._input_shapes, layer.output_shapes, layer.parameters())
            for name, layer in self._layers().items()
        ]
        print(table := tabulate(rows))
        return table


_HOLDERS = (Parameter, Layer, list, tuple, dict)
_BOOKKEEPING = {"_added", "_input_shapes", "_loaded", "output_shapes"}


def _attributes(layer: Layer) -> list[tuple[str, Any]]:
    return [item for item in vars(layer).items() if isinstance(item[1], _HOLDERS) and item[0] not in _BOOKKEEPING]


def _collect(items: Iterable[tuple[Any, Any]], prefix: str, seen: set[int], found: list[Any]) -> None:
    for key, value in items:
        if isinstance(value, _HOLDERS) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Parameter):
                found.append((f"{prefix}{key}", value))
            elif isinstance(value, Layer):
                found.append((f"{prefix}{key}", value))
                _collect(_attributes(value), f"{prefix}{key}.", seen, found)
            else:
                _collect(value.items() if isinstance(value, dict) else enumerate(value), f"{prefix}{key}.", seen, found)


def _convert(parameters: Iterable[Parameter], device: str | None, dtype: np.dtype | None) -> None:
    backend = None if device is None else backend_for(device)
    for parameter in parameters:
        parameter._convert(backend or parameter._backend, parameter.dtype if dtype is None else dtype)


def owner_of(name: str, layers: Iterable[str]) -> str:
    """Of these dotted names of layers, the innermost that leads to `name`."""
    return max((prefix for prefix in layers if not prefix or name.startswith(f"{prefix}.")), key=len)


@contextmanager
def unchanged_on_error(layers: Iterable[Layer]) -> Iterator[None]:
    """Undoes a failed `build`: its changes to attributes, and to the lists and dicts in them."""
    attributes = [vars(layer) for layer in layers]
    containers = [
        *attributes,
        *(value for each in attributes for value in each.values() if type(value) in (list, dict)),
    ]
    copies = [container.copy() for container in containers]
    try:
        yield
    except BaseException:
        for container, copy in zip(containers, copies, strict=True):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(copy)
        raise


def members_of(who: str, model: Any) -> Layer:
    """A layer, a parameter or a list of them as one layer, which sees parameters that are made later."""
    if isinstance(model, Layer):
        return model
    holder = Layer()
    vars(holder)["model"] = model = list(model) if isinstance(model, Iterator) else model
    items = model.values() if isinstance(model, dict) else model if isinstance(model, list | tuple) else None
    if items is None and not isinstance(model, Parameter):
        raise bad_type(f"{who} takes a layer, an nn.Parameter or a list of them, not {type(model).__name__}.")
    for item in items or ():
        members_of(who, item)
    return holder
