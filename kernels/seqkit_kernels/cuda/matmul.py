"""Whole-array matrix products. A packed matrix is simply row-major `[depth, width]`."""

import numpy as np

from .device import Device
from .driver import DeviceArray
from .pointwise import View, copy, whole, zeros
from .source import Source, assemble

_TILE, _DEPTH = 64, 16  # as in src/matmul.cu


def source(dtype: np.dtype, scale: int) -> Source:
    shared_bytes = _DEPTH * (2 * scale * _TILE + 4) * dtype.itemsize
    return assemble(["matmul.cu"], {"T": dtype, "SCALE": scale}, shared_bytes=shared_bytes)


def pack(device: Device, matrix: DeviceArray, transposed: bool) -> DeviceArray:
    return copy(device, View(matrix, (1, matrix.shape[1])), matrix.shape[::-1]) if transposed else matrix


def matmul(
    device: Device, x: DeviceArray, weight: DeviceArray, addend: DeviceArray | None, fast: bool = False
) -> DeviceArray:
    (rows, depth), width = x.shape, weight.shape[1]
    if fast and x.size and weight.size:
        start = None if addend is None else whole(addend.reshape(-1, width), 2)
        out = device.empty((rows, width), x.dtype) if start is None else copy(device, start, (rows, width))
        device.driver.gemm(x, weight, out, transpose_a=False, add=start is not None, tf32=True)
        return out
    out = device.empty((rows, width), x.dtype)
    if out.size:
        # Large tiles load half as much for each multiply-add, once there are enough of them to fill the GPU.
        large = (
            x.dtype == np.float32 and (rows // (2 * _TILE)) * (width // (2 * _TILE)) >= device.limits.multiprocessors
        )
        tile = _TILE * (1 + large)
        starts = (x, 0, 0) if addend is None else (addend, 1, width if addend.size == out.size else 0)
        blocks = -(-rows // tile) * -(-width // tile)
        device.kernel(source, x.dtype, 1 + large)(blocks, x, weight, *starts, out, rows, depth, width)
    return out


def outer(device: Device, x: DeviceArray, y: DeviceArray, fast: bool = False) -> DeviceArray:
    shape = (x.shape[1], y.shape[1])
    if x.size == 0 or y.size == 0:
        return zeros(device, shape, x.dtype)
    out = device.empty(shape, x.dtype)
    device.driver.gemm(x, y, out, transpose_a=True, add=False, tf32=fast)
    return out
