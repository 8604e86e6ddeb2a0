"""The process's random state: a stream each for initial weights, the keys of draws on tensors, and shuffling."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .arguments import whole_number

_streams: dict[str, np.random.Generator] = {}


def _start(entropy: int | None) -> None:
    _streams["weights"], _streams["keys"], _streams["order"] = np.random.default_rng(entropy).spawn(3)


def seed(n: int) -> None:
    """Make initial weights, random draws and shuffles repeat from here on, on every path and device."""
    _start(whole_number("seed", "n", n, least=0))


def weight_generator() -> np.random.Generator:
    return _streams["weights"]


def order_generator() -> np.random.Generator:
    return _streams["order"]


def next_key() -> int:
    """A key for one call of a random op or of a block that contains some."""
    return int(_streams["keys"].integers(2**63))


@contextmanager
def keys_restored(n: int | None = None) -> Iterator[None]:
    """Draws inside, seeded by `n` if it is given, do not disturb the draws that follow."""
    before = _streams["keys"]
    _streams["keys"] = copy.deepcopy(before) if n is None else np.random.default_rng(n)
    try:
        yield
    finally:
        _streams["keys"] = before


_start(None)
