"""Computing things once, in ways that are safe with threads and across a fork."""

import logging  # noqa: F401  # registers its fork hook before ours, so a fork takes its lock, which Numba needs, last
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any, Generic, TypeVar

T = TypeVar("T")

compiling = threading.RLock()
"""A fork waits for it, or the child would inherit a compiler's own locks while they are held."""

_held_across_forks = [compiling]


def hold_across_forks(lock: Any) -> None:
    """Make a fork wait for another lock too, after `compiling`."""
    with compiling:
        _held_across_forks.append(lock)


def _acquire_all() -> None:
    for lock in _held_across_forks:
        lock.acquire()


def _release_all() -> None:
    for lock in _held_across_forks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)


def once(function: Callable[..., T]) -> Callable[..., T]:
    """As `functools.cache`, but threads that race get the same result, and it lives as long as the process.

    Back ends are compared by identity, and compiled code is reached by its address, so neither may have a twin.
    """
    results = cache(function)

    @cache
    @wraps(function)
    def locked(*arguments: Hashable) -> T:
        with compiling:
            return results(*arguments)

    return locked


class cached_property(Generic[T]):
    """Without the lock that Python 3.11's has, which a forked child may inherit while another thread holds it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
