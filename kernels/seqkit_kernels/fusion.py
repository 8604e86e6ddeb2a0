"""Order a program's values into as few passes over memory as their dependencies allow.

Values of one shape that depend on each other only column by column share a sweep, and reach each other
in registers. Everything else goes through memory: its output buffer if it has one, else scratch.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .formula import IDENTITY
from .program import Program, Store, Value

_ELEMENTWISE = {"map", "lookup", "check", "position", "length"}


class Place(NamedTuple):
    """Columns from `column` on, in a buffer or in the scratch memory of a value."""

    scratch: bool
    owner: int
    column: int = 0


class Write(NamedTuple):
    value: int
    place: Place
    add: bool = False


@dataclass
class Sweep:
    """One loop over `width` columns: compute `values`, and only then carry out `writes`."""

    rows: int
    width: int
    values: list[int] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)


class Fusion:
    """`passes` holds, in order, sweeps and the numbers of product values."""

    def __init__(self, program: Program) -> None:
        self.values = list(program.values)
        self.passes: list[Sweep | int] = []
        self._done: dict[int, int] = {}  # value -> the pass that completes it
        self._touched: dict[int, list[tuple[int, bool]]] = {}  # value -> (pass, column by column?) of each access
        self._outputs = {store.value: store.buffer for store in program.stores if self._is_home(store)}

        stores = [self._staged(store) for store in program.stores if self._outputs.get(store.value) != store.buffer]
        for number in range(len(self.values)):
            self._schedule(number)
        for store in sorted(stores, key=lambda store: store.mode == "update"):
            earliest = self._last_read(store.buffer) if store.mode == "update" else 0
            self._write(Write(store.value, Place(False, store.buffer), store.mode == "add"), earliest)
        for number, done in self._done.items():
            sweep = self.passes[done]
            kept = number in self._outputs or number in self._touched
            if kept and isinstance(sweep, Sweep) and self.values[number].op in _ELEMENTWISE:
                sweep.writes.append(Write(number, self.place(number)))

    def source(self, number: int) -> tuple[int, int]:
        """The value that a chain of views looks at, and the first column that they show."""
        column = 0
        while (value := self.values[number]).op == "view":
            number, column = value.args[0], column + value.detail
        return number, column

    def place(self, number: int) -> Place:
        number, column = self.source(number)
        if self.values[number].op == "read":
            return Place(False, self.values[number].detail, column)
        return Place(False, self._outputs[number], column) if number in self._outputs else Place(True, number, column)

    def scratch(self) -> dict[int, bool]:
        """The values kept in scratch, and whether a product runs while each is alive.

        A product serves many sequences at once, so only those values need scratch for every sequence.
        """
        return {
            number: any(isinstance(p, int) for p in self.passes[min(accesses)[0] : max(accesses)[0] + 1])
            for number, touched in self._touched.items()
            if self.place(number).scratch
            for accesses in [[*touched, (self._done[number], False)]]
        }

    def _is_home(self, store: Store) -> bool:
        return store.mode == "write" and self.values[store.value].op not in ("read", "view")

    def _staged(self, store: Store) -> Store:
        """Memories may swap, so an update that comes straight from a buffer goes through a copy."""
        if store.mode != "update" or self.values[self.source(store.value)[0]].op != "read":
            return store
        self.values.append(self.values[store.value]._replace(op="map", args=(store.value,), detail=IDENTITY))
        return store._replace(value=len(self.values) - 1)

    def _schedule(self, number: int) -> None:
        value = self.values[number]
        if value.op in ("read", "view"):
            return
        if value.op == "product":
            index = len(self.passes)
            self.passes.append(number)
            for arg in value.args:
                self._touch(arg, index, None)
        elif value.op == "concat":
            index, place = 0, self.place(number)
            for arg in value.args:
                written = self._write(Write(arg, place))
                self._touch(number, written, None)
                index, place = max(index, written), place._replace(column=place.column + self.values[arg].width)
        else:
            shape = self.values[value.args[0]] if value.op in ("reduce", "pool") else value
            aligned = None if value.op == "lookup" else shape
            earliest = max((self._ready(arg, aligned) for arg in value.args), default=0)
            index, sweep = self._sweep(shape, earliest, latest=True)
            sweep.values.append(number)
            for arg in value.args:
                self._touch(arg, index, aligned)
        if value.op not in _ELEMENTWISE:
            self._touch(number, index, None)
        self._done[number] = index

    def _write(self, write: Write, earliest: int = 0) -> int:
        shape = self.values[write.value]
        index, sweep = self._sweep(shape, max(earliest, self._ready(write.value, shape)), latest=False)
        sweep.writes.append(write)
        self._touch(write.value, index, shape)
        return index

    def _sweep(self, shape: Value, earliest: int, latest: bool) -> tuple[int, Sweep]:
        """The first or latest sweep of this shape from `earliest` on; a new one if there is none."""
        fits = [
            (index, sweep)
            for index, sweep in enumerate(self.passes[earliest:], earliest)
            if isinstance(sweep, Sweep) and (sweep.rows, sweep.width) == (shape.rows, shape.width)
        ]
        if fits:
            return fits[-1 if latest else 0]
        self.passes.append(sweep := Sweep(shape.rows, shape.width))
        return len(self.passes) - 1, sweep

    def _lines_up(self, arg: int, shape: Value | None) -> bool:
        """Whether a sweep of `shape` reads each element of the source of `arg` at that element's own turn."""
        source = self.values[self.source(arg)[0]]
        whole = self.values[arg].width == source.width
        return shape is not None and whole and (source.rows, source.width) == (shape.rows, shape.width)

    def _ready(self, arg: int, shape: Value | None) -> int:
        """The first pass in which a sweep of `shape` may use `arg`."""
        number = self.source(arg)[0]
        if self.values[number].op == "read":
            return 0
        in_registers = self.values[number].op in _ELEMENTWISE and self._lines_up(arg, shape)
        return self._done[number] + (0 if in_registers else 1)

    def _touch(self, arg: int, index: int, shape: Value | None) -> None:
        number, lines_up = self.source(arg)[0], self._lines_up(arg, shape)
        if not (lines_up and self._done.get(number) == index):
            self._touched.setdefault(number, []).append((index, lines_up))

    def _last_read(self, buffer: int) -> int:
        """The first pass that may overwrite `buffer`."""
        reads = [n for n in self._touched if self.values[n].op == "read" and self.values[n].detail == buffer]
        return max((index + (not lines_up) for n in reads for index, lines_up in self._touched[n]), default=0)
