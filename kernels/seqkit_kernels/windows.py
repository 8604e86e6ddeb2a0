"""Which pixels each window of a convolution or pooling covers, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from .once import cached_property

OUTSIDE = -1
Pair = tuple[int, int]
_MOST_CACHED = 1 << 21  # table entries; with what is derived from them, some 60 MB
_cached: dict[tuple[Pair, ...], tuple[Windows, Pair]] = {}


class Windows:
    """`sources[tap, window]` is a pixel of a flat image of `size` pixels, or OUTSIDE. No tap reads a pixel twice.

    Kernels know nothing else of strides and padding, so a gradient is the same kernel with another table.
    """

    def __init__(self, sources: np.ndarray, size: int) -> None:
        self.sources, self.size = np.ascontiguousarray(sources, np.int64), size
        self.taps, self.count = sources.shape
        self.derived: dict[Any, Any] = {}  # a back end's own tables, which go when this does

    @cached_property
    def inverse(self) -> Windows:
        """For each tap and pixel, the window that reads the pixel there."""
        table = np.full((self.taps, self.size + 1), OUTSIDE, np.int64)  # OUTSIDE itself indexes the spare column
        for row, sources in zip(table, self.sources, strict=True):
            row[sources] = np.arange(self.count)
        return Windows(table[:, :-1], self.count)


def sliding(image: Pair, kernel: Pair, stride: Pair, padding: Pair) -> tuple[Windows, Pair]:
    """The windows of a kernel that fits the padded image, and how many there are down and across."""
    found = _cached.get(key := (image, kernel, stride, padding))
    if found is None:
        if sum(windows.sources.size + 256 for windows, _ in list(_cached.values())) > _MOST_CACHED:
            _cached.clear()
        found = _cached[key] = _sliding(*key)
    return found


def _sliding(image: Pair, kernel: Pair, stride: Pair, padding: Pair) -> tuple[Windows, Pair]:
    y, x = (
        np.arange(k)[:, None] + np.arange(-pad, size + pad - k + 1, step)
        for size, k, step, pad in zip(image, kernel, stride, padding, strict=True)
    )
    grid, y, x = (y.shape[1], x.shape[1]), y[:, None, :, None], x[None, :, None, :]
    sources = np.where(((y >= 0) & (y < image[0])) & ((x >= 0) & (x < image[1])), y * image[1] + x, OUTSIDE)
    return Windows(sources.reshape(kernel[0] * kernel[1], -1), image[0] * image[1]), grid
