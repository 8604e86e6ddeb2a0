"""Kernels over the windows of images."""

from operator import attrgetter

import numpy as np

from ..windows import Windows
from .device import Device
from .driver import DeviceArray
from .matmul import outer
from .pointwise import transpose
from .source import Source, assemble

_GROUP = 8  # filters that share each pixel that a thread loads
_SOURCES = attrgetter("sources")


def source(file: str, dtype: np.dtype) -> Source:
    return assemble([file], {"T": dtype, "GROUP": _GROUP})


def unfold(device: Device, x: DeviceArray, windows: Windows, fill: float) -> DeviceArray:
    out, filler = device.empty((x.shape[0], *windows.sources.shape), x.dtype), device.upload(np.array(fill, x.dtype))
    arguments = x, device.table(windows, _SOURCES), filler, out, out.size, windows.size, windows.sources.size
    device.kernel(source, "unfold.cu", x.dtype).over(out.size, *arguments)
    return out


def fold(device: Device, x: DeviceArray, windows: Windows) -> DeviceArray:
    out = device.empty((x.shape[0], windows.size), x.dtype)
    arguments = x, device.table(windows.inverse, _SOURCES), out, out.size, windows.size, windows.taps, windows.count
    device.kernel(source, "fold.cu", x.dtype).over(out.size, *arguments)
    return out


def convolve(
    device: Device, x: DeviceArray, weight: DeviceArray, bias: DeviceArray | None, windows: Windows
) -> DeviceArray:
    (images, channels, size), filters = x.shape, weight.shape[0]
    out, jobs = device.empty((images, filters, windows.count), x.dtype), images * -(-filters // _GROUP) * windows.count
    arrays = x, weight, bias or device.zeros((filters,), x.dtype), device.table(windows, _SOURCES), out
    sizes = jobs, channels, size, filters, windows.taps, windows.count
    device.kernel(source, "convolve.cu", x.dtype).over(jobs, *arrays, *sizes)
    return out


def weight_gradient(device: Device, x: DeviceArray, dy: DeviceArray, windows: Windows) -> DeviceArray:
    (images, channels, size), filters = x.shape, dy.shape[1]
    unfolded = unfold(device, x.reshape(images * channels, size), windows, 0)
    left, right = (
        transpose(device, each.reshape(images, width, windows.count), (0, 2, 1)).reshape(images * windows.count, width)
        for each, width in ((dy, filters), (unfolded, channels * windows.taps))
    )
    return outer(device, left, right).reshape(filters, channels, windows.taps)
