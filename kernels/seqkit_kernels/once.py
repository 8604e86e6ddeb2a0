"""Compiling and loading, one thread at a time."""

import logging  # noqa: F401  # registers its fork hook before ours, so a fork takes its lock, which Numba needs, last
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import TypeVar

T = TypeVar("T")

compiling = threading.RLock()
"""A fork waits for it, or the child would inherit a compiler's own locks while they are held."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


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
