"""Threads take turns to build layers and to set them up. A layer holds no lock, since it is copied and pickled."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

import seqkit_kernels.once  # noqa: F401  # registers its fork hook before ours, so a fork takes its locks after ours

building = threading.RLock()
"""One for all layers, since they may share sublayers. A fork waits for it, so a child has no half-built layer."""

_setting_up: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_builders: list[int] = []  # the thread that is in a `build`, once for each of those that are nested


def setting_up(layer: object) -> threading.RLock:
    """The lock of one layer's `setup`, which runs a whole forward pass and so must not hold up other layers."""
    with building:
        return _setting_up.setdefault(id(layer), threading.RLock())


def run_build(build: Callable[[], None]) -> None:
    with building:
        depth = len(_builders)
        try:
            _builders.append(threading.get_ident())
            build()
        finally:
            del _builders[depth:]


def is_within_build() -> bool:
    return threading.get_ident() in _builders


def _after_fork_in_child() -> None:
    _setting_up.clear()
    building.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=building.acquire, after_in_parent=building.release, after_in_child=_after_fork_in_child)
