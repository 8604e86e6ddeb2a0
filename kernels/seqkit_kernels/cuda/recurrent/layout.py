"""How blocks divide a loop, and where its weights, memories and scratch live. Pure arithmetic."""

import math
from typing import NamedTuple

import numpy as np

from ...fusion import Fusion, Place, Sweep
from ...program import ONE_ROW, Buffer, Program, Store, Value
from ..driver import Limits
from ..source import WARP
from .prepare import bare_products

_MOST_THREADS = 256  # so that each may have all of a thread's 255 registers, and a block all of a multiprocessor's
_WEIGHTS_PER_THREAD = 128  # 4-byte words, which leaves a thread the registers to work with
_MOST_MEMBERS = 32
_TERM = 16  # weights: four of a chain's rows by four columns

# The rows of a tile and the registers left for weights: if these all stay on chip, and if some have to be read for each
# tile. By the size of the floats, and whether there are several rows. NVRTC shows spills with more registers.
_TILES = {
    (4, False): [(1, 176), (1, 128)],
    (4, True): [(4, 144), (16, 48)],
    (8, False): [(1, 128), (1, 64)],
    (8, True): [(2, 96), (4, 0)],
}
_SHORT_STEP = 5  # sweeps, and two for each product
_LONG_STEP_REGISTERS = 64  # that a longer step takes from the weights


def _parts(size: int, grain: int) -> int:
    return -(-size // grain)


def _rounded(size: int, grain: int) -> int:
    return _parts(size, grain) * grain


class Product(NamedTuple):
    """The template arguments of `Weights` in src/product.cuh, and where its parts of shared memory start."""

    dtype: np.dtype
    depth: int
    width: int
    period: int
    own: int
    held: int = 0
    staged: int = 0
    staged_at: int = 0
    partials_at: int = 0

    @property
    def chains(self) -> int:
        """Fixes the order of the sums, so it must depend on nothing but the depth."""
        return min(1 << (_parts(self.depth, 32) - 1).bit_length(), 128)

    @property
    def slabs(self) -> int:
        return _parts(self.chains, 16)

    @property
    def items(self) -> int:
        return _rounded(self.width // self.period * self.own // 4 * self.chains, WARP * self.slabs)

    @property
    def terms(self) -> int:
        return _parts(self.depth, 4 * self.chains)

    @property
    def term_bytes(self) -> int:
        return self.items * _TERM * self.dtype.itemsize

    @property
    def pitch(self) -> int:
        """From one row of the left side to the next, in a team's exchange."""
        return _rounded(self.depth, 4)


class _Fusion(Fusion):
    """Reading an output back would be a trip to global memory, so a single row is kept in scratch as well."""

    def _is_home(self, store: Store) -> bool:
        return self.values[store.value].rows != ONE_ROW and super()._is_home(store)


Home = tuple[bool, int]
"""A `Place` without its column."""


class Layout:
    """A team of blocks holds one copy of the weights, and takes a group of sequences through all their steps.

    shares    the blocks of a team, which divide the columns of each product
    members   the most sequences in a group
    period    if not 0, nothing but the products relates two columns unless they are a multiple of this apart. Each
              block then has `own` columns of every period, for every member. Otherwise blocks are dealt whole members.
    seats     how many members a block has a part of
    products  by the number of the value
    tall      the rows of a product's tile
    brought   how many rows of a product's left side are copied to shared memory at once, at `brought_at`
    on_chip   the offset in shared memory of each home that lives there
    scratch   for each value in global scratch, its array and first column; `arrays` has their rows, dtype and width
    """

    def __init__(self, program: Program, limits: Limits, path: str) -> None:
        self.program = bare_products(program)
        self.fusion, self.path, self._room = _Fusion(self.program), path, limits.shared_bytes
        self.values = values = self.fusion.values
        self.sweeps = [each for each in self.fusion.passes if isinstance(each, Sweep)]
        whole = {
            n: Product(v.dtype, values[v.args[0]].width, v.width, v.width, _rounded(v.width, 4))
            for n, v in enumerate(values)
            if v.op == "product"
        }
        self.long_step = len(self.sweeps) + 2 * len(whole) > _SHORT_STEP
        self._arrange(whole, shares=1)
        if path == "batch" and limits.cooperative and not self.resident:
            self._find_a_team(whole, limits.multiprocessors)
        blocks = limits.multiprocessors * (_MOST_THREADS // self.threads if self.shares == 1 else 1)
        self.teams = blocks // self.shares  # that are sure to run at once

        self.arrays: dict[tuple[int, np.dtype], int] = {}
        self.scratch: dict[int, tuple[tuple[int, np.dtype], int]] = {}
        for number in self.fusion.scratch():
            if (True, number) not in self.on_chip:
                array = values[number].rows, values[number].dtype
                self.scratch[number] = array, self.arrays.get(array, 0)
                self.arrays[array] = self.arrays.get(array, 0) + _rounded(values[number].width, 4)

    @property
    def resident(self) -> bool:
        """Whether every weight stays on chip."""
        return all(each.held + each.staged == each.terms for each in self.products.values())

    def local(self, columns: int) -> int:
        """How many of these columns a block has."""
        return columns // self.period * self.own if self.period else columns

    def pitch(self, home: Home) -> int:
        """From one seat's row to the next, on chip."""
        return _rounded(self.local(self.row(home).width), 4)

    def row(self, home: Home) -> Value | Buffer:
        return self.values[home[1]] if home[0] else self.program.buffers[home[1]]

    def left(self, product: int) -> Place:
        return self.fusion.place(self.values[product].args[0])

    def exchanged(self) -> list[int]:
        """The products of single rows whose left side goes through global memory, for the whole team to read."""
        single = [n for n in self.products if self.values[n].rows == ONE_ROW]
        return [n for n in single if self.shares > 1 or self.left(n)[:2] not in self.on_chip]

    def _find_a_team(self, whole: dict[int, Product], multiprocessors: int) -> None:
        """The smallest that has all the weights in registers; or, once it is half as large again, on chip."""
        words = sum(p.depth * p.width * p.dtype.itemsize // 4 for p in whole.values())
        least = max(_parts(words, _MOST_THREADS * _WEIGHTS_PER_THREAD), 2)
        for teams in range(max(multiprocessors // least, 1), 0, -1):
            self._arrange(whole, multiprocessors // teams)
            large = teams <= multiprocessors // (least * 3 // 2)
            if all(p.held == p.terms for p in self.products.values()) or (large and self.resident):
                break

    def _arrange(self, whole: dict[int, Product], shares: int) -> None:
        period = self._period() if shares > 1 else 0
        self.period = period if period >= 4 * shares else 0
        self.own = _rounded(_parts(self.period, shares), 4)
        self.products = {
            n: p._replace(period=self.period or p.width, own=self.own or _rounded(_parts(p.width, shares), 4))
            for n, p in whole.items()
        }
        self.shares = max([_parts(p.period, p.own) for p in self.products.values()], default=1)
        self._choose_threads()
        itemsize = max([p.dtype.itemsize for p in whole.values()], default=4)
        by_rows = self.path == "batch" or any(self.values[n].rows != ONE_ROW for n in whole)
        for self.tall, registers in _TILES[itemsize, by_rows]:
            self.shared_bytes = 0
            self._place_rows()
            self._place_weights(registers - _LONG_STEP_REGISTERS * self.long_step)
            if self.resident:
                break

    def _period(self) -> int:
        if any(value.rows != ONE_ROW for value in self.values):
            return 0
        changing = {store.buffer for store in self.program.stores}
        sizes = [self.values[value.args[0]].width for value in self.values if value.op == "product"]
        sizes += [size for sweep in self.sweeps for size in (sweep.width, *(w.place.column for w in sweep.writes))]
        for number, value in enumerate(self.values):
            place = self.fusion.place(number)
            if place.scratch or place.owner in changing:
                sizes += [value.width, place.column]
        return math.gcd(*sizes)

    def _choose_threads(self) -> None:
        products = self.products.values()
        wanted = [_parts(p.items, _parts(p.items, _MOST_THREADS)) for p in products] or [s.width for s in self.sweeps]
        if self.shares > 1 or any(sweep.rows != ONE_ROW for sweep in self.sweeps):
            wanted.append(_MOST_THREADS)
        grain = WARP * max([p.slabs for p in products], default=1)
        self.threads = min(_rounded(max(wanted, default=1), grain), _MOST_THREADS)

    def _reserve(self, size: int) -> int:
        offset, self.shared_bytes = self.shared_bytes, self.shared_bytes + _rounded(size, 16)
        return offset

    def _place_rows(self) -> None:
        """Memories, totals and scratch get up to a quarter of the block's room, and so do the rows brought in."""
        dealt = 1 if self.period else self.shares
        homes = [(False, store.buffer) for store in self.program.stores if store.mode != "write"]
        homes = [home for home in homes if not self.program.buffers[home[1]].ragged]
        scratch = [n for n in self.fusion.scratch() if self.values[n].rows == ONE_ROW]
        homes += [(True, n) for n in scratch if dealt == 1 or n not in self.products]
        itemsizes = {home: self.row(home).dtype.itemsize for home in homes}
        sizes = {home: self.pitch(home) * itemsize for home, itemsize in itemsizes.items() if itemsize >= 4}
        room = self._room // 4 // (_MOST_THREADS // self.threads)
        self.members = 1
        if self.path == "batch":
            fitting = room // max(sum(sizes.values()), 1) * dealt
            self.members = min(max(fitting // self.tall, 1) * self.tall, _MOST_MEMBERS)
        self.seats = _parts(self.members, dealt)
        self._reserve(32 * self.members)  # `Member` in src/team.cuh
        self.on_chip: dict[Home, int] = {}
        for home, size in sizes.items():
            if size * self.seats <= room:
                self.on_chip[home] = self._reserve(size * self.seats)
                room -= size * self.seats

        shared = [self.products[n] for n in self.exchanged() if self.shares > 1]
        longest = max([p.pitch * p.dtype.itemsize for p in shared], default=0)
        self.brought = longest and min(self._room // 3 // longest, self.members) // self.tall * self.tall
        self.brought_at = self._reserve(self.brought * longest)

    def _place_weights(self, registers: int) -> None:
        """In registers, then in shared memory, as far as each goes."""
        for number, p in self.products.items():
            partials = 2 * self.threads // WARP * self.tall * 8 * p.dtype.itemsize
            self.products[number] = p._replace(partials_at=self._reserve(partials if p.slabs > 1 else 0))
        for number, p in self.products.items():
            each = _parts(p.items, self.threads) * _TERM * p.dtype.itemsize // 4
            held = min(p.terms, max(registers, 0) // each)
            registers -= held * each
            staged = min(p.terms - held, max(self._room - self.shared_bytes, 0) // p.term_bytes)
            self.products[number] = p._replace(held=held, staged=staged, staged_at=self._reserve(staged * p.term_bytes))
