"""Settings that last for a `with` block, separately in each thread."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from seqkit_kernels.formula import FLOAT32

P = ParamSpec("P")
T = TypeVar("T")


class _Mode(threading.local):
    recording = True  # whether ops go on the tape
    trace: Any = None  # the innermost block being traced
    path: str | None = None  # overrides the path of every block and layer, for parity checks
    device: Any = None  # in a parity check, the back end to which every op moves its operands
    learning = True  # whether running statistics follow the data; not in a check
    draw_key: Any = None  # under PyTorch, a function that takes the keys of random draws from its generator
    fast = False  # whether products may give up the invariance promise
    float: np.dtype = FLOAT32  # float64 in a gradient check, where it also replaces every float32 operand

    def __init__(self) -> None:
        """Every setting is in the thread's own dict from the start, so that one update restores them all."""
        vars(self).update({name: value for name, value in vars(_Mode).items() if name[0] != "_"}, _previous=None)


mode = _Mode()


class using:
    """Changes settings of `mode`. A class, because a generator's context manager takes four times as long.

    Ctrl-C can land on the way into any `__exit__`, so code that runs at every step uses this as a decorator.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        """What to restore is kept with the thread, so one object may be entered again, or from several threads."""
        current = mode.__dict__
        current |= {**self._settings, "_previous": {**current}}  # with no call after it, at which Ctrl-C could land

    def __exit__(self, *_: object) -> None:
        current = mode.__dict__
        current |= current["_previous"]

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def within(*arguments: P.args, **options: P.kwargs) -> T:
            current = mode.__dict__
            previous = {**current}
            try:
                current |= self._settings
                return function(*arguments, **options)
            finally:
                current |= previous

        return within


def no_grad() -> using:
    """Within `with sk.no_grad():`, or a function decorated `@sk.no_grad()`, nothing is kept for a backward pass."""
    return using(recording=False)


def fast_math() -> using:
    """Within `with sk.fast_math():`, matrix products outside time loops may use cuBLAS and TF32 on a GPU.

    That is faster, but keeps 10 bits of each float32 factor, and a sequence's results may then depend on its batch.
    A backward pass follows the setting at the time that it runs. On the CPU nothing changes.
    """
    return using(fast=True)
