"""Where a loop's weights, memories and scratch live on the GPU, and the shape of its grid. Pure arithmetic."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..fusion import Fusion, Sweep
from ..program import ONE_ROW, Program
from .driver import Limits
from .source import WARP

_BATCH_THREADS, _MOST_THREADS = 256, 512
_REGISTER_FILE, _MOST_REGISTERS = 1 << 16, 255  # of a multiprocessor and of a thread, on every GPU since 2014
_WORKING_REGISTERS = {4: 96, 8: 128}  # left to the cell, by the size of its floats; NVRTC shows spills with fewer


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class Product(NamedTuple):
    """The template arguments of `Weights` in src/product.cuh, and where its staged terms start."""

    dtype: np.dtype
    depth: int
    width: int
    quads: int
    held: int = 0
    staged: int = 0
    offset: int = 0

    @property
    def chains(self) -> int:
        """Fixes the order of the sums, so it must depend on nothing but the depth."""
        return 1 << min(max(self.depth // 32, 1), WARP).bit_length() - 1

    @property
    def items(self) -> int:
        return _rounded(self.quads * self.chains, WARP)

    @property
    def terms(self) -> int:
        return -(-self.depth // self.chains)

    @property
    def term_bytes(self) -> int:
        return self.items * 4 * self.dtype.itemsize


Phase = list[Sweep] | list[int]


def has_products(phase: Phase) -> bool:
    return any(isinstance(each, int) for each in phase)


def _phases(fusion: Fusion, stops: bool) -> list[Phase]:
    """Runs of sweeps, and runs of products of which none reads another.

    A loop that can stop ends with sweeps, if need be none, after which it looks at the flags.
    """
    phases: list[list] = []
    for _, passes in groupby(fusion.passes, lambda each: isinstance(each, Sweep)):
        phases.append([])
        for each in passes:
            if isinstance(each, int) and any(fusion.source(arg)[0] in phases[-1] for arg in fusion.values[each].args):
                phases.append([])
            phases[-1].append(each)
    return [*phases, []] if stops and has_products(phases[-1]) else phases


class Layout:
    """For one path on one device.

    products  by the buffer that holds the matrix
    shares    how many blocks divide the columns of each product
    resident  whether every weight stays on chip
    on_chip   the offset in shared memory of each (is it scratch?, value or buffer) that lives there
    scratch   for each value in global scratch, its array and first column; `arrays` has their rows, dtype and width
    """

    def __init__(self, program: Program, limits: Limits, path: str) -> None:
        self.program, self.fusion, self.path = program, Fusion(program), path
        self.phases, values = _phases(self.fusion, program.stop is not None), self.fusion.values
        self.products = {
            v.detail: Product(v.dtype, values[v.args[0]].width, v.width, -(-v.width // 4))
            for v in values
            if v.op == "product"
        }
        self.shared_bytes, self.shares = 0, 1
        self.on_chip: dict[tuple[bool, int], int] = {}
        if path == "sequence":
            self._for_one_block(limits)
        else:
            self._for_the_grid(limits)
        self.resident = all(each.held + each.staged == each.terms for each in self.products.values())
        self.persistent = path == "batch" and self.resident and bool(limits.cooperative)

        self.arrays: dict[tuple[int, np.dtype], int] = {}
        self.scratch: dict[int, tuple[tuple[int, np.dtype], int]] = {}
        for number in self.fusion.scratch():
            if (True, number) not in self.on_chip:
                array = values[number].rows, values[number].dtype
                self.scratch[number] = array, self.arrays.get(array, 0)
                self.arrays[array] = self.arrays.get(array, 0) + values[number].width

    def _reserve(self, size: int) -> int:
        offset, self.shared_bytes = self.shared_bytes, self.shared_bytes + _rounded(size, 16)
        return offset

    def _for_one_block(self, limits: Limits) -> None:
        values, buffers = self.fusion.values, self.program.buffers
        wanted = [each.items for each in self.products.values()]
        wanted += [each.width for each in self.fusion.passes if isinstance(each, Sweep)]
        self.threads = min(_rounded(max(wanted, default=1), WARP), _MOST_THREADS)

        rows = {(False, store.buffer): buffers[store.buffer] for store in self.program.stores if store.mode == "update"}
        rows |= {(True, n): values[n] for n in self.fusion.scratch() if values[n].rows == ONE_ROW}  # type: ignore[misc]
        for key, row in rows.items():
            size = row.width * row.dtype.itemsize
            if row.dtype.itemsize >= 4 and self.shared_bytes + size <= limits.shared_bytes // 4:
                self.on_chip[key] = self._reserve(size)

        itemsize = max([value.dtype.itemsize for value in values if value.dtype.kind == "f"], default=4)
        registers = min(_REGISTER_FILE // _rounded(self.threads, 128), _MOST_REGISTERS) - _WORKING_REGISTERS[itemsize]
        for buffer, product in self.products.items():
            held = min(product.terms, registers // product.dtype.itemsize) if product.items <= self.threads else 0
            registers -= held * product.dtype.itemsize  # a quad of n-byte floats fills n registers
            staged = min(product.terms - held, (limits.shared_bytes - self.shared_bytes) // product.term_bytes)
            offset = self._reserve(staged * product.term_bytes)
            self.products[buffer] = product._replace(held=held, staged=staged, offset=offset)

    def _for_the_grid(self, limits: Limits) -> None:
        """Enough shares for one item per thread, and more if the weights then fit. Some memory is left for L1."""
        self.threads, whole = _BATCH_THREADS, self.products
        least = min(max([-(-p.items // self.threads) for p in whole.values()], default=1), limits.multiprocessors)
        for self.shares in range(least, limits.multiprocessors + 1):
            self.products = {key: p._replace(quads=-(-p.quads // self.shares)) for key, p in whole.items()}
            if (
                limits.cooperative
                and sum(p.terms * p.term_bytes for p in self.products.values()) <= limits.shared_bytes * 3 // 4
            ):
                for key, p in self.products.items():
                    self.products[key] = p._replace(staged=p.terms, offset=self._reserve(p.terms * p.term_bytes))
                return
