"""A matrix product for each entry of a batch."""

import numpy as np

from .device import Device
from .driver import DeviceArray
from .reduce import reduce
from .source import WARP, Source, assemble

_PIECE = 2048  # a deeper sum, such as one over all rows, is shared among threads and finished in float64


def source(dtype: np.dtype, lanes: int) -> Source:
    return assemble(["scalar.cuh", "batched.cu"], {"T": dtype, "LANES": lanes, "PIECE": _PIECE})


def batched_matmul(
    device: Device, a: DeviceArray, b: DeviceArray, a_transposed: bool, b_transposed: bool
) -> DeviceArray:
    batch, m, k, n = a.shape[0], a.shape[1 + a_transposed], a.shape[2 - a_transposed], b.shape[2 - b_transposed]
    if a.size == 0 or b.size == 0:
        return device.zeros((batch, m, n), a.dtype)
    pieces, lanes = -(-k // _PIECE), WARP if b_transposed and k >= WARP else 1
    out = device.empty((batch, pieces, m * n), a.dtype)
    strides = *((1, m) if a_transposed else (k, 1)), *((1, k) if b_transposed else (n, 1))
    device.kernel(source, a.dtype, lanes).over(out.size * lanes, a, b, out, out.size, m, k, n, *strides)
    return (out if pieces == 1 else reduce(device, "sum", out)).reshape(batch, m, n)
