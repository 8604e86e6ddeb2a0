"""Generate the kernel of a recurrent loop: one step's sweeps, products and barriers, set into src/loop.cu."""

from collections.abc import Iterable

from ...fusion import Place, Sweep
from ...program import ONE_ROW
from ..source import C_TYPES, Source, assemble
from .addresses import Addresses
from .layout import Home, Layout
from .sweeps import Sweeps

_BLOCK_BARRIER, _TEAM_BARRIER = "__syncthreads();", "team.wait();"


def source(layout: Layout) -> Source:
    """After the loop's own parameters come the program's buffers, their extents, the scratch arrays and exchanges."""
    step = _Step(layout)
    names = "shares", "members", "period", "own", "tall", "brought", "brought_at", "long_step"
    return assemble(
        ["scalar.cuh", "team.cuh", "product.cuh", "loop.cu"],
        {name.upper(): getattr(layout, name) for name in names},
        threads=layout.threads,
        shared_bytes=layout.shared_bytes,
        team=layout.shares,
        parameters=", ".join(step.parameters()),
        weights="\n".join(step.weights()),
        load="\n".join(step.copies("{chip} = {home};") + step.sweeps.prologue),
        step="\n".join(step.lines),
        store="\n".join(step.copies("{home} = {chip};")),
    )


class _Step:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.program, self.fusion, self.values = layout, layout.program, layout.fusion, layout.values
        self.at, self.sweeps, self.exchanged = Addresses(layout), Sweeps(layout), layout.exchanged()
        self.lines: list[str] = []
        self._read: set[Home] = set()  # since the latest barrier
        self._written: set[Home] = set()
        together: list[int] = []  # products in a row, of which none reads another
        for each in self.fusion.passes:
            if isinstance(each, Sweep) or layout.left(each)[:2] in map(self._home, together):
                self._products(together)
                together = []
            if isinstance(each, Sweep):
                self._sweep(each)
            else:
                together.append(each)
        self._products(together)
        if self.program.stop is not None:
            self._barrier(_TEAM_BARRIER)
            self.lines.append(f"team.end_stopped(b{self.program.stop}, step);")
            self._barrier(_TEAM_BARRIER)
        elif self._read or self._written:
            self._barrier(_BLOCK_BARRIER)

    def parameters(self) -> list[str]:
        buffers = self.program.buffers
        written = {store.buffer for store in self.program.stores}
        written.update(value.detail[1] for value in self.values if value.op == "check")
        listed = [
            f"{C_TYPES[buffer.dtype]}* b{i}" if i in written else f"const {C_TYPES[buffer.dtype]}* __restrict__ b{i}"
            for i, buffer in enumerate(buffers)
        ]
        listed += [f"const i64* __restrict__ extent{i}" for i, buffer in enumerate(buffers) if buffer.ragged]
        listed += [f"{C_TYPES[dtype]}* scratch{i}" for i, (_, dtype) in enumerate(self.layout.arrays)]
        return listed + [f"{C_TYPES[self.values[number].dtype]}* exchange{number}" for number in self.exchanged]

    def weights(self) -> list[str]:
        return [
            f"Weights<{C_TYPES[p.dtype]}, {p.depth}, {p.width}, {p.period}, {p.own}, {p.chains}, {p.held}, {p.staged}> "
            f"weights{number}(b{self.values[number].detail}, {p.staged_at}, {p.partials_at});"
            for number, p in self.layout.products.items()
        ]

    def copies(self, statement: str) -> list[str]:
        """`statement` for each element of the memories and totals that stay on chip."""
        lines = []
        for scratch, buffer in self.layout.on_chip:
            if not scratch:
                width = self.program.buffers[buffer].width
                chip, home = self.at.element(Place(False, buffer), width), f"{self.at.in_buffer(buffer)}[column]"
                lines += self.sweeps.each_element(width, [statement.format(chip=chip, home=home)], "FIRST_STEP")
        return lines

    def _home(self, number: int) -> Home:
        return self.fusion.place(number)[:2]

    def _barrier(self, which: str) -> None:
        self.lines.append(which)
        self._read, self._written = set(), set()

    def _touch(self, reads: Iterable[Home], writes: Iterable[Home] = ()) -> None:
        """Wait for the block, if the code that comes next may not overlap with that before it."""
        reads, writes = set(reads), set(writes)
        if reads & self._written or writes & (self._read | self._written):
            self._barrier(_BLOCK_BARRIER)
        self._read |= reads
        self._written |= writes

    def _sweep(self, sweep: Sweep) -> None:
        used = [arg for number in sweep.values for arg in self.values[number].args] + [w.value for w in sweep.writes]
        totals = [number for number in sweep.values if self.values[number].op in ("reduce", "pool")]
        reads = [self._home(number) for number in used if self.fusion.source(number)[0] not in sweep.values]
        self._touch(reads, [*map(self._home, totals), *(write.place[:2] for write in sweep.writes)])
        self.lines += self.sweeps(sweep)

    def _products(self, numbers: list[int]) -> None:
        if not numbers:
            return
        layout, exchanged = self.layout, [number for number in numbers if number in self.exchanged]
        for number in exchanged:
            left, p = layout.left(number), layout.products[number]
            self._touch([left[:2]])
            self.lines.append(f"auto* const left{number} = team.exchange(exchange{number}, {p.pitch});")
            publish = f"left{number}[at.member * {p.pitch} + column] = {self.at.element(left, p.depth)};"
            self.lines += self.sweeps.each_element(p.depth, [publish])
        if exchanged or layout.shares > 1:
            self._barrier(_TEAM_BARRIER)
        for number in numbers:
            reads = [] if number in exchanged else [layout.left(number)[:2]]
            brings = [(True, -1)] * (number in exchanged and layout.brought > 0)  # all into the same memory
            self._touch(reads, [self._home(number), *brings])
            self.lines += self._multiply(number)
        if layout.shares > 1 and not layout.period:  # the results go to the blocks that their sequences were dealt to
            self._barrier(_TEAM_BARRIER)

    def _multiply(self, number: int) -> list[str]:
        value, left, weights = self.values[number], self.layout.left(number), f"weights{number}"
        locate = "const Place at = team.place(position, step); " * (value.rows == ONE_ROW)
        result = f"{self.at.value(number)} = sum;"
        store = f"[&](i64 position, int local, int column, {C_TYPES[value.dtype]} sum) {{ {locate}{result} }}"
        if number in self.exchanged:
            return [f"{weights}.multiply_exchanged(left{number}, team.running(), {store});"]
        pitch, rows = self.at.pitch(left), "team.running()" if value.rows == ONE_ROW else self.at.run(value.rows)[1]
        aligned = int(pitch % 4 == 0 and left.column % 4 == 0)
        call = f"{weights}.multiply<{pitch}, {aligned}>({self.at.start(left)}, {rows}, {store});"
        if value.rows == ONE_ROW:
            return ["{", "const Place at = team.place(0, step);", call, "}"]
        each_member = "for (int member = 0, position = 0; member < team.running(); ++member)"
        return [each_member, f"if (const Place at = team.place(member, step); at.running) {call}"]
