"""The processor that code is generated for, and the tile sizes that follow from it."""

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np

# name: (bytes in a vector register, vectors across a product tile). With 6 rows, a tile's sums and one row
# of weights fill the register file: 6*4 + 4 of 32 registers, or 6*2 + 2 of 16.
SHAPES = {"avx512": (64, 4), "avx2": (32, 2), "sse": (16, 2), "neon": (16, 4)}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    shape: str

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "+fma" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def registers(self) -> int:
        return 8 * SHAPES[self.shape][1]

    def lanes(self, dtype: np.dtype) -> int:
        return SHAPES[self.shape][0] // max(dtype.itemsize, 4)

    def panel(self, dtype: np.dtype) -> int:
        """Columns in one panel of a packed matrix."""
        return SHAPES[self.shape][1] * self.lanes(dtype)


@cache
def host_target() -> Target:
    """This processor. SEQKIT_CPU_TARGET gives it another one's vector width and tiles, which LLVM then
    maps onto the instructions that are really there, so any machine can test every shape."""
    features = llvm.get_host_cpu_features()
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), "neon")
    if target.is_x86:
        target = replace(target, shape="avx512" if features["avx512f"] else "avx2" if features["avx2"] else "sse")
    shape = os.environ.get("SEQKIT_CPU_TARGET", target.shape)
    if shape not in SHAPES:
        raise ValueError(f"SEQKIT_CPU_TARGET is {shape!r}; it must be one of {', '.join(SHAPES)}, or unset.")
    return replace(target, shape=shape)
