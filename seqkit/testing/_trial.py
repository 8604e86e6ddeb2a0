"""Running a function on private copies of its inputs, and leaving its parameters as they were."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._core import seeding, tape
from .._core.mode import using
from .._core.nested import rebuilt, tensors_in
from .._core.parameter import Parameter
from .._core.tensor import LoDTensor
from ..nn._layer import Layer, members_of
from ..nn._samples import as_inputs
from ._report import NothingToCheck


class Trial:
    """`tensors` holds, by name, what gradients are taken for: the floating-point inputs and trainable parameters."""

    def __init__(self, who: str, fn: Callable[..., Any], inputs: Sequence[Any], model: Any, seed: int) -> None:
        self.who, self.seed, self._fn = who, seed, fn
        self.tensors: dict[str, LoDTensor] = {}
        self._inputs = [self._private(f"input {i}", as_inputs(x)) for i, x in enumerate(inputs)]
        self.outputs(recording=False)  # layers make their parameters on their first call
        model = fn if model is None and isinstance(fn, Layer) else model
        for name, parameter in members_of(who, [] if model is None else model)._named_parameters().items():
            if parameter.requires_grad and all(parameter is not x for x in self.tensors.values()):
                self.tensors[f"parameter {name}"] = parameter

    def _private(self, name: str, x: Any) -> Any:
        if isinstance(x, dict):
            return {key: self._private(f"{name}[{key!r}]", item) for key, item in x.items()}
        if isinstance(x, tuple | list):
            return rebuilt(x, [self._private(f"{name}[{i}]", item) for i, item in enumerate(x)])
        if isinstance(x, LoDTensor) and x.dtype.kind == "f":
            x = self.tensors[name] = x if isinstance(x, Parameter) and x.requires_grad else x._alias(x._lod, None)
            x.requires_grad = True
        return x

    def outputs(self, recording: bool, draws: int = 0) -> list[LoDTensor]:
        """Every call with the same `draws` makes the same random draws."""
        with using(recording=recording, learning=False), seeding.keys_restored(self.seed + draws):
            outputs = list(tensors_in(self._fn(*self._inputs)))
        if not outputs:
            raise NothingToCheck(f"{self.who}: the function returned no LoDTensor, so nothing was compared.")
        return outputs

    def cotangents(self, outputs: Sequence[LoDTensor]) -> list[np.ndarray]:
        """Random, since all ones would hide a wrong permutation."""
        rng = np.random.default_rng(self.seed)
        return [rng.standard_normal(y.shape) for y in outputs]

    def gradients(self, outputs: Sequence[LoDTensor]) -> dict[str, np.ndarray]:
        """Of `sum(outputs * cotangents)`. No tensor's `.grad` is touched."""
        pairs = zip(outputs, self.cotangents(outputs), strict=True)
        found = tape.gradients([(y._edge, y._matching(self.who, dy)) for y, dy in pairs if y._edge])
        gradients = {name: found.get(x._leaf()) for name, x in self.tensors.items()}  # type: ignore[arg-type]
        return {
            name: np.zeros(self.tensors[name].shape, self.tensors[name].dtype) if dx is None else dx.numpy()
            for name, dx in gradients.items()
        }

    @contextmanager
    def replacing_values(self) -> Iterator[Callable[[LoDTensor, np.ndarray], None]]:
        """Yields a function that gives one of `tensors` other values until the end of the block."""

        def replace(x: LoDTensor, data: Any) -> None:
            x._data, x._dtype = data, data.dtype
            if isinstance(x, Parameter):
                x._packings = {}

        originals = [(x, x._data) for x in self.tensors.values()]
        try:
            yield lambda x, array: replace(x, x._backend.from_host(array))
        finally:
            for x, data in originals:
                replace(x, data)
                if isinstance(x, Parameter):
                    x._let_go()
