"""The process's random state: a stream each for initial weights, the keys of draws on tensors, and shuffling."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .arguments import whole_number
from .mode import mode

_streams: dict[str, np.random.Generator] = {}
_rank = 0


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
    return mode.draw_key() if mode.draw_key else int(_streams["keys"].integers(2**63)) ^ _rank


def draw_apart(rank: int) -> None:
    """Ranks draw differently on tensors, yet from equal streams, so that one rank's checkpoint resumes them all."""
    global _rank
    _rank = rank


def states() -> dict[str, Any]:
    """Where each stream stands, in plain numbers and strings."""
    return {name: stream.bit_generator.state for name, stream in _streams.items()}


def streams_from(saved: dict[str, Any]) -> dict[str, np.random.Generator]:
    """New streams that go on from `states()`; `resume` puts them to use."""
    streams = {name: np.random.Generator(np.random.PCG64()) for name in _streams}
    for name, stream in streams.items():
        stream.bit_generator.state = saved[name]
    return streams


def resume(streams: dict[str, np.random.Generator]) -> None:
    _streams.update(streams)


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
