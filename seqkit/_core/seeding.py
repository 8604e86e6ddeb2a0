"""The process's random state: one stream for initial weights, and one of keys for draws on tensors."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .arguments import whole_number

_streams: dict[str, np.random.Generator] = {}


def _start(entropy: int | None) -> None:
    _streams["weights"], _streams["keys"] = np.random.default_rng(entropy).spawn(2)


def seed(n: int) -> None:
    """Make initial weights and random draws repeat from here on, on every path and device."""
    _start(whole_number("seed", "n", n, least=0))


def weight_generator() -> np.random.Generator:
    return _streams["weights"]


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
