"""A trainable tensor."""

from typing import Any

import numpy as np

from seqkit_kernels.backend import Array, Backend, Packed

from . import host
from .tensor import LoDTensor


class Parameter(LoDTensor):
    """A floating-point tensor that owns its storage and requires a gradient.

    Its values change only through `assign` and optimisers, which replace the storage and never write into it.
    An array from `numpy()` is therefore a snapshot, and the packed copies that products read can be cached.
    """

    __slots__ = ("_packings", "_version")
    _packings: dict[bool, Packed]
    _version: int

    def __init__(self, data: Any, *, requires_grad: bool = True, device: str | None = None) -> None:
        array = np.array(host.as_array(data), order="C")
        if array.dtype.kind != "f":
            raise TypeError(f"Parameter: the values must be float32 or float64, not {array.dtype}.")
        array.flags.writeable = False
        super().__init__(array, requires_grad=requires_grad, device=device)
        self._packings, self._version = {}, 0

    def numpy(self) -> np.ndarray:
        """The current values, read-only."""
        array = super().numpy()
        array.flags.writeable = False
        return array

    def assign(self, values: Any) -> None:
        """Replace the values with a copy of an array or tensor of the same shape."""
        self._replace(self._matching("Parameter.assign", values)._data)

    def _replace(self, data: Array) -> None:
        if isinstance(data, np.ndarray):  # also through detach() and reshape(), which share it
            data.flags.writeable = False
        self._data, self._dtype, self._packings = data, data.dtype, {}
        self._version += 1

    def _convert(self, backend: Backend, dtype: np.dtype) -> None:
        if (backend, dtype) != (self._backend, self._dtype):
            gradient = self.grad
            self._replace(backend.from_host(self.numpy().astype(dtype)))
            self._backend = backend
            self.grad = gradient

    def _packed(self, transposed: bool) -> Packed:
        packings = self._packings
        if transposed not in packings:
            packings[transposed] = super()._packed(transposed)
        return packings[transposed]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.numpy(), self.requires_grad, self.device)


class Statistic(Parameter):
    """A value that a layer saves and moves with its parameters, but that nothing trains."""

    __slots__ = ()


def _restore(kind: type[Parameter], data: np.ndarray, requires_grad: bool, device: str) -> Parameter:
    return kind(data, requires_grad=requires_grad, device=device)
