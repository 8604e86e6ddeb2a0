"""Aligned arrays from a pool, because a fresh large array costs a page fault every 4 KB."""

import ctypes
import math
import sys

import numpy as np

_ALIGNMENT = 64
_SMALLEST_POOLED = 1 << 14  # below this, malloc reuses memory by itself
_POOL_BYTES = 1 << 28
_BLOCKS_PER_SIZE = 32  # bounds the search for a free block

_pool: dict[int, list[np.ndarray]] = {}
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer right after the object header
_word_at = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data` in a fifth of the time; a recurrent call needs a dozen of them."""
    return _word_at(id(array) + _DATA_FIELD).value


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED:
        return np.empty(shape, dtype)
    grain = 1 << (size.bit_length() - 3)  # four sizes to an octave, so that similar batches share blocks
    block = _free_block(-(-size // grain) * grain + _ALIGNMENT)
    return np.ndarray(shape, dtype, block, -address(block) % _ALIGNMENT)


def _first_with_references(blocks: list[np.ndarray], count: int) -> np.ndarray | None:
    for block in blocks:
        if sys.getrefcount(block) == count:
            return block
    return None


# Every view holds a reference to its block, so a block is free when it has no more than a new one has.
_UNUSED = next(count for count in range(8) if _first_with_references([np.empty(0)], count) is not None)


def _free_block(size: int) -> np.ndarray:
    block = _first_with_references(_pool.get(size, []), _UNUSED)
    if block is None:
        block = np.empty(size, np.uint8)
        if size <= _POOL_BYTES // 2:
            if size + sum(each * len(blocks) for each, blocks in list(_pool.items())) > _POOL_BYTES:
                _pool.clear()  # blocks in use live on in their arrays
            blocks = _pool.setdefault(size, [])
            blocks[:] = [*blocks[1 - _BLOCKS_PER_SIZE :], block]
    return block
