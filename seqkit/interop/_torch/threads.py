"""Our CPU kernels on PyTorch's threads, which would otherwise spin beside ours after each of its ops."""

import ctypes
import os
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

import torch

from seqkit_kernels.cpu.threads import HostedPool

_PROCESS = os.getpid()


@lru_cache(maxsize=8)
def _pool(size: int) -> AbstractContextManager[None]:
    """A build of PyTorch without GNU OpenMP's interface, as on Windows, leaves us our own threads."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return HostedPool(size, ctypes.cast(parallel, ctypes.c_void_p).value or 0) if parallel else nullcontext()


def their_threads() -> AbstractContextManager[None]:
    """Or only the calling one in a forked child, where OpenMP would wait for threads that no longer exist."""
    return _pool(torch.get_num_threads() if os.getpid() == _PROCESS else 1)
