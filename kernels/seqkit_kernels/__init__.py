"""seqkit's back ends: raw arrays in, raw arrays out. Private to seqkit, which it never imports."""

from functools import cache

from .backend import Backend

DEVICES = ("cpu",)


@cache
def get_backend(device: str) -> Backend:
    """The one place where a device's name chooses code. Nothing is imported until it is asked for."""
    if device == "cpu":
        from .cpu.backend import CpuBackend

        return CpuBackend()
    raise ValueError(f"device {device!r} is not available; this version of seqkit runs on: {', '.join(DEVICES)}.")
