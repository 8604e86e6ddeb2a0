"""From a device's name, as users give it, to its back end."""

from functools import cache

from seqkit_kernels import DEVICES, get_backend
from seqkit_kernels.backend import Backend

from .errors import bad_value


@cache
def backend_for(device: str) -> Backend:
    if device not in DEVICES:
        raise bad_value(
            f"there is no device {device!r}; the devices are {', '.join(map(repr, DEVICES))}. CUDA_VISIBLE_DEVICES "
            "chooses among GPUs. For another dtype use x.astype(dtype), or layer.to(dtype=dtype)."
        )
    return get_backend(device)
