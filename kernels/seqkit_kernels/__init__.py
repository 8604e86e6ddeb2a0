"""seqkit's back ends: raw arrays in, raw arrays out. Private to seqkit, which it never imports."""

import os
from typing import cast

from .backend import Backend
from .once import once

DEVICES = ("cpu", "cuda", "cuda-emulator")


@once
def get_backend(device: str) -> Backend:
    """The one place where a device's name chooses code. Nothing is imported until it is asked for.

    Raises RuntimeError for a device that this machine lacks.
    """
    if device == "cpu":
        from .cpu.backend import CpuBackend

        return CpuBackend()
    from .cuda.backend import CudaBackend
    from .cuda.cupy_driver import CupyDriver
    from .cuda.emulator import Emulator

    return cast(Backend, CudaBackend({"cuda": CupyDriver, "cuda-emulator": Emulator}[device]()))


def hardware() -> list[str]:
    """The real devices that work here. The emulator is not one: it runs only when it is named."""
    try:
        return ["cpu", get_backend("cuda").name]
    except RuntimeError:
        return ["cpu"]


def cores() -> set[int]:
    """Those that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def set_num_threads(count: int) -> None:
    from .cpu import threads

    threads.set_num_threads(count)
