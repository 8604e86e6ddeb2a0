"""The `Driver` for a real GPU. It is the only code that the emulator does not reach, so it is kept small."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .driver import DeviceArray, Launch, Limits, Memory
from .source import Source

OPTIONS = ("--std=c++17", "--fmad=false")  # only an explicit fma fuses, so inlined copies of a cell round alike
_DEFAULT_MATH, _TF32_MATH = 0, 3  # cublasMath_t
_ALIGNMENT = 32  # products read four elements at once


class CupyDriver:
    name = "cuda"

    def __init__(self) -> None:
        try:
            import cupy

            attributes = cupy.cuda.Device().attributes  # first, since a missing GPU is the plainest cause to report
            cupy.cuda.nvrtc.getVersion()
            import cupy.cublas
        except (ImportError, RuntimeError) as error:
            raise RuntimeError(
                f"the device 'cuda' is not available ({type(error).__name__}: {error}). It needs an NVIDIA GPU, its "
                "driver, and CuPy from seqkit's extra 'cuda13' or 'cuda12'. Without a GPU, 'cuda-emulator' runs the "
                "same kernels slowly, for tests."
            ) from error
        self._cupy, self._id = cupy, cupy.cuda.runtime.getDevice()
        names = ("MultiProcessorCount", "MaxSharedMemoryPerBlockOptin", "CooperativeLaunch")
        self.limits = Limits(*(attributes[name] for name in names))

    def _check_gpu(self, what: str, number: int) -> None:
        if number != self._id:
            raise ValueError(f"{what} is GPU {number}, but seqkit began on GPU {self._id}, and uses only that one.")

    def allocate(self, size: int, dtype: np.dtype) -> Memory:
        self._check_gpu("the current device", self._cupy.cuda.runtime.getDevice())
        return self._cupy.empty(size, dtype)

    def upload(self, flat: np.ndarray) -> Memory:
        """Without waiting. CuPy copies to pinned memory first, unless the user's is pinned, and so could change."""
        self._check_gpu("the current device", self._cupy.cuda.runtime.getDevice())
        pinned = flat.size and self._cupy.cuda.pinned_memory.is_memory_pinned(flat.ctypes.data)
        return self._cupy.array(flat.copy() if pinned else flat)

    def download(self, memory: Memory) -> np.ndarray:
        return memory.get()

    def compile(self, source: Source) -> Launch:
        name, _ = source.signature()
        kernel = self._cupy.RawKernel(source.text, name, OPTIONS, enable_cooperative_groups=source.cooperative)
        kernel.max_dynamic_shared_size_bytes = source.shared_bytes

        def launch(blocks: int, arguments: Sequence[Any]) -> None:  # CuPy passes a Python int as an int64
            kernel((blocks,), (source.threads,), tuple(arguments), shared_mem=source.shared_bytes)

        return launch

    def gemm(self, a: DeviceArray, b: DeviceArray, out: DeviceArray, transpose_a: bool, add: bool, tf32: bool) -> None:
        """Unlike `cupy.matmul`, `cupy.cublas.gemm` does not let CUPY_TF32 change the precision."""
        cuda = self._cupy.cuda
        handle = cuda.device.get_cublas_handle()
        cuda.cublas.setMathMode(handle, _TF32_MATH if tf32 else _DEFAULT_MATH)
        try:
            self._cupy.cublas.gemm("T" if transpose_a else "N", "N", *map(self.export, (a, b, out)), 1.0, float(add))
        finally:
            cuda.cublas.setMathMode(handle, _DEFAULT_MATH)

    def export(self, array: DeviceArray) -> Any:
        return array.memory.reshape(array.shape)

    def adopt(self, value: Any) -> DeviceArray | None:
        return DeviceArray(self, value.flatten(), value.shape) if isinstance(value, self._cupy.ndarray) else None

    to_dlpack = export

    def from_dlpack(self, value: Any) -> DeviceArray:
        array = self._cupy.from_dlpack(value)
        self._check_gpu("this array's device", array.device.id)
        usable = array.flags.c_contiguous and array.data.ptr % _ALIGNMENT == 0
        return DeviceArray(self, (array if usable else array.copy("C")).reshape(-1), array.shape)
