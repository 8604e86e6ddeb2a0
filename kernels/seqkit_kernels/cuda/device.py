"""A driver with what every kernel needs on top: arrays, a cache of compiled kernels, and the typed launcher."""

import math
import operator
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ..backend import Shape
from ..segments import Segments
from .driver import DeviceArray, Driver
from .source import WARP, Source

T = TypeVar("T")
_MOST_PARAMETERS = 512  # of 8 bytes each; only CUDA 12.1 and later allow more than 4 KB
_BLOCKS_PER_MULTIPROCESSOR = 16  # twice what can be resident; a kernel's threads loop over any further work


class Kernel:
    """The only way to launch. CuPy checks nothing, and would turn a slip in an argument into a wrong address."""

    def __init__(self, driver: Driver, source: Source) -> None:
        self._driver, self._source = driver, source
        self._name, self._parameters = source.signature()
        if source.threads % WARP or source.shared_bytes > driver.limits.shared_bytes:
            raise ValueError(f"{self._name}: {source.threads} threads and {source.shared_bytes} B do not make a block.")
        if len(self._parameters) > _MOST_PARAMETERS:
            raise ValueError(
                f"this block needs {len(self._parameters)} arrays, counting those that it saves for its backward pass, "
                f"but a CUDA kernel takes at most {_MOST_PARAMETERS}. Divide it into several, or run it on the CPU."
            )
        self._launch = driver.compile(source)

    def __call__(self, blocks: int, *arguments: Any) -> None:
        if len(arguments) != len(self._parameters):
            raise TypeError(f"{self._name} takes {len(self._parameters)} arguments, not {len(arguments)}.")
        # One block of a cooperative kernel fits on each multiprocessor, whatever it uses.
        if not 0 <= blocks <= (self._driver.limits.multiprocessors if self._source.cooperative else 2**31 - 1):
            raise ValueError(f"{self._name} cannot be launched with {blocks} blocks.")
        raw = []
        for (name, dtype, pointer, _), value in zip(self._parameters, arguments, strict=True):
            if pointer and type(value) is DeviceArray and value.driver is self._driver and value.dtype == dtype:
                raw.append(value.memory)
            elif not pointer and dtype == np.int64 and isinstance(value, int | np.integer):
                raw.append(operator.index(value))
            else:
                expected = f"a {dtype} array on {self._driver.name}" if pointer else "an integer"
                raise TypeError(
                    f"{self._name}: {name} must be {expected}, not {getattr(value, 'dtype', '')} {value!r}."
                )
        if blocks:
            self._launch(blocks, raw)

    def over(self, threads: int, *arguments: Any) -> None:
        """Launch a kernel that strides over the grid, with work for this many threads."""
        most = self._driver.limits.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self(min(-(-threads // self._source.threads), most), *arguments)


class Device:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.limits = driver, driver.limits
        self._kernels = lru_cache(maxsize=1024)(lambda make, *settings: Kernel(driver, make(*settings)))
        self._scalars = lru_cache(maxsize=256)(lambda raw, dtype: self._upload(np.frombuffer(raw, dtype).reshape(())))
        self._derived: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()

    def kernel(self, make: Callable[..., Source], *settings: Hashable) -> Kernel:
        """The kernel of `make(*settings)`, compiled on first use."""
        return self._kernels(make, *settings)

    def empty(self, shape: Shape, dtype: np.dtype, bounds: tuple[int, int] | None = None) -> DeviceArray:
        memory = self._allocating(self.driver.allocate, shape, dtype, math.prod(shape), dtype)
        return DeviceArray(self.driver, memory, shape, bounds)

    def upload(self, array: np.ndarray) -> DeviceArray:
        """No kernel writes to a 0-d array that came from the host, so equal ones share their memory."""
        return self._upload(array) if array.ndim else self._scalars(array.tobytes(), array.dtype)

    def download(self, array: DeviceArray) -> np.ndarray:
        return self.driver.download(array.memory).reshape(array.shape)

    def table(self, structure: T, derive: Callable[[T], np.ndarray]) -> DeviceArray:
        """`derive(structure)` on the device, uploaded once for as long as `structure` lives."""
        tables = self._derived.setdefault(structure, {})
        if derive not in tables:
            tables[derive] = self.upload(derive(structure))
        return tables[derive]

    def offsets(self, segments: Segments) -> DeviceArray:
        return self.table(segments, _offsets)

    def _upload(self, array: np.ndarray) -> DeviceArray:
        bounds = (int(array.min()), int(array.max())) if array.size and array.dtype.kind in "iu" else None
        memory = self._allocating(self.driver.upload, array.shape, array.dtype, array.ravel())
        return DeviceArray(self.driver, memory, array.shape, bounds)

    def _allocating(self, call: Callable[..., T], shape: Shape, dtype: np.dtype, *arguments: Any) -> T:
        try:
            return call(*arguments)
        except MemoryError as error:
            raise MemoryError(
                f"{self.driver.name} is out of memory: {math.prod(shape) * dtype.itemsize / 2**20:,.0f} MiB are needed "
                f"for a {dtype} array of shape {shape}. Use smaller batches, or sk.no_grad() where nothing is trained."
            ) from error


def _offsets(segments: Segments) -> np.ndarray:
    return segments.offsets
