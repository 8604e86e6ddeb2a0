"""Generate the kernel of a recurrent loop: one step's sweeps and products, set into either path's time loop."""

from ..fusion import Place, Sweep
from ..program import ONE_ROW, Value
from .formulas import emit
from .layout import Layout, Phase, has_products
from .source import C_TYPES, WARP, Source, assemble

_BLOCK_BARRIER, _GRID_BARRIER = "__syncthreads();", "cooperative_groups::this_grid().sync();"


def source(layout: Layout) -> Source:
    """After each loop's own parameters come the program's buffers, their extents, the scratch arrays, and for a
    batch-wise loop that can stop: `ended` for each sequence and `continuing` for each step, both zero at first."""
    step = _Step(layout)
    return assemble(
        ["scalar.cuh", "product.cuh", "loop.cuh", f"{layout.path}_loop.cu"],
        {"SHARES": layout.shares, "PERSISTENT": layout.persistent},
        threads=layout.threads,
        shared_bytes=layout.shared_bytes,
        cooperative=layout.persistent,
        parameters=", ".join(step.parameters()),
        weights="\n".join(step.weights()),
        step="\n".join(step.sequence_step() if layout.path == "sequence" else step.batch_step()),
        load_memories="\n".join(f"copy_row({chip}, {home}, {width});" for chip, home, width in step.memories()),
        store_memories="\n".join(f"copy_row({home}, {chip}, {width});" for chip, home, width in step.memories()),
    )


class _Step:
    """Addresses are written in terms of `at`, the sequence's `Place`, and `position`, the row within a ragged run."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.program, self.fusion = layout, layout.program, layout.fusion
        self.values, self.arrays = self.fusion.values, list(layout.arrays)

    def parameters(self) -> list[str]:
        buffers = self.program.buffers
        written = {store.buffer for store in self.program.stores} | {
            v.detail[1] for v in self.values if v.op == "check"
        }
        listed = [
            f"{C_TYPES[buffer.dtype]}* b{i}" if i in written else f"const {C_TYPES[buffer.dtype]}* __restrict__ b{i}"
            for i, buffer in enumerate(buffers)
        ]
        listed += [f"const i64* __restrict__ extent{i}" for i, buffer in enumerate(buffers) if buffer.ragged]
        listed += [f"{C_TYPES[dtype]}* scratch{i}" for i, (_, dtype) in enumerate(self.arrays)]
        return listed + ["bool* ended", "i64* continuing"] * (
            self.layout.path == "batch" and self.program.stop is not None
        )

    def weights(self) -> list[str]:
        share = "share" if self.layout.path == "batch" else 0
        return [
            f"const Weights<{C_TYPES[p.dtype]}, {p.depth}, {p.width}, {p.chains}, {p.quads}, {p.held}, {p.staged}> "
            f"weights{buffer}(b{buffer}, {p.offset}, {share});"
            for buffer, p in self.layout.products.items()
        ]

    def memories(self) -> list[tuple[str, str, int]]:
        on_chip = [owner for scratch, owner in self.layout.on_chip if not scratch]
        return [(self._address(Place(False, i)), self._in_buffer(i), self.program.buffers[i].width) for i in on_chip]

    def sequence_step(self) -> list[str]:
        lines = []
        for phase in self.layout.phases:
            lines += self._sweeps(phase) + [self._multiply(n, 1, "1", "") for n in phase if isinstance(n, int)]
            lines.append(_BLOCK_BARRIER)
        if self.program.stop is not None:
            lines += [f"const bool stops = *{self._in_buffer(self.program.stop)};", _BLOCK_BARRIER, "if (stops) break;"]
        return lines

    def batch_step(self) -> list[str]:
        phases, stops, lines = self.layout.phases, self.program.stop is not None, []
        for index, phase in enumerate(phases):
            last = index == len(phases) - 1
            lines.append(f"if (PERSISTENT || phase == {index}) {{")
            if has_products(phase):
                lines += [self._batch_product(number) for number in phase if isinstance(number, int)]
            else:
                lines += [
                    "for (i64 rank = blockIdx.x; rank < count; rank += gridDim.x) {",
                    "const Place at = place(rank);",
                ]
                lines += ["if (ended[rank]) continue;"] * stops + self._sweeps(phase)
                if last and self.program.stop is not None:
                    lines += [
                        _BLOCK_BARRIER,
                        f"if (threadIdx.x == 0 && !(ended[rank] = *{self._in_buffer(self.program.stop)}))",
                    ]
                    lines.append("atomicExch((u64*)continuing + step, 1ULL);")
                lines.append("}")
            lines.append("}")
            if self.layout.persistent:  # from sweeps to sweeps, a sequence stays in its block
                local = last and not (stops or has_products(phase) or has_products(phases[0]))
                lines.append(_BLOCK_BARRIER if local else _GRID_BARRIER)
        return lines + ["if (!continuing[step]) break;"] * (stops and self.layout.persistent)

    def _run(self, buffer: int) -> tuple[str, str]:
        """The first row and the length of a ragged buffer's run."""
        index = "at.row" if self.program.buffers[buffer].per == "step" else "at.sequence"
        return f"extent{buffer}[{index}]", f"(extent{buffer}[{index} + 1] - extent{buffer}[{index}])"

    def _in_buffer(self, number: int, column: int = 0) -> str:
        buffer = self.program.buffers[number]
        row = {"step": "at.row", "sequence": "at.sequence", "call": "0"}[buffer.per]
        row = f"({self._run(number)[0]} + position)" if buffer.ragged else row
        return f"(b{number} + {row} * {buffer.width} + {column})"

    def _address(self, place: Place) -> str:
        if place[:2] in self.layout.on_chip:
            dtype = self.values[place.owner].dtype if place.scratch else self.program.buffers[place.owner].dtype
            return f"(shared_at<{C_TYPES[dtype]}>({self.layout.on_chip[place[:2]]}) + {place.column})"
        if not place.scratch:
            return self._in_buffer(place.owner, place.column)
        array, column = self.layout.scratch[place.owner]
        row = "at.slot" if array[0] == ONE_ROW else f"({self._run(array[0])[0]} + position)"
        return f"(scratch{self.arrays.index(array)} + {row} * {self.layout.arrays[array]} + {column + place.column})"

    def _home(self, number: int) -> str:
        return self._address(self.fusion.place(number))

    def _multiply(self, number: int, tall: int, count: str, locate: str) -> str:
        """A product over the run of the sequence `at`, or else over `count` sequences that `locate` finds."""
        value = self.values[number]
        left, addend = (*map(self._home, value.args), "nullptr")[:2]
        operands = f"Operands<{C_TYPES[value.dtype]}>{{{left}, {addend}, {self._home(number)}}}"
        count, locate = (count, locate) if value.rows == ONE_ROW else (self._run(value.rows)[1], "")
        return f"weights{value.detail}.multiply<{tall}>({count}, [&](i64 position) {{ {locate}return {operands}; }});"

    def _batch_product(self, number: int) -> str:
        value = self.values[number]
        call = self._multiply(
            number, 32 // value.dtype.itemsize, "in_group", "const Place at = place(group + position * groups); "
        )
        if value.rows == ONE_ROW:
            return call
        return f"for (i64 rank = group; rank < count; rank += groups) {{\nconst Place at = place(rank);\n{call}\n}}"

    def _sweeps(self, phase: Phase) -> list[str]:
        sweeps = [self._sweep(each) for each in phase if isinstance(each, Sweep)]
        return [line for sweep in sweeps for line in (_BLOCK_BARRIER, *sweep)][1:]

    def _sweep(self, sweep: Sweep) -> list[str]:
        """`lanes` threads share a row. A row sum always takes one warp, so its order depends on the width alone."""
        members, threads = {number: self.values[number] for number in sweep.values}, self.layout.threads
        totals = {number: value for number, value in members.items() if value.op == "reduce"}
        pools = [number for number, value in members.items() if value.op == "pool"]
        gathers_rows = any(write.add and not self.program.buffers[write.place.owner].ragged for write in sweep.writes)
        in_order = sweep.rows == ONE_ROW or bool(pools) or gathers_rows
        lanes = WARP if totals else threads if in_order else min(WARP, 1 << (sweep.width - 1).bit_length())
        columns = f"for (int column = threadIdx.x % {lanes}; column < {sweep.width}; column += {lanes})"
        first, stride = (0, 1) if in_order else (f"threadIdx.x / {lanes}", threads // lanes)

        lines = [f"if (threadIdx.x < {lanes if in_order else threads}) {{"]
        lines += [f"{columns} {self._home(number)}[column] = 0;" for number in pools]
        rows = 1 if sweep.rows == ONE_ROW else self._run(sweep.rows)[1]
        lines.append(f"for (i64 position = {first}, rows = {rows}; position < rows; position += {stride}) {{")
        lines += [f"auto total{n} = neutral<{v.detail.upper()}, {C_TYPES[v.dtype]}>();" for n, v in totals.items()]
        lines += [f"{columns} {{", *self._column(sweep), "}"]
        for number, value in totals.items():
            lines.append(f"total{number} = across_warp<{value.detail.upper()}>(total{number});")
            lines.append(f"if (threadIdx.x % WARP == 0) *{self._home(number)} = total{number};")
        return [*lines, "}", "}"]

    def _column(self, sweep: Sweep) -> list[str]:
        lines, registers = list[str](), dict[int, str]()

        def fetch(number: int) -> str:
            return f"{self._home(number)}[{0 if self.values[number].width == 1 else 'column'}]"

        def value_of(number: int) -> str:
            return registers.get(self.fusion.source(number)[0]) or fetch(number)

        for number in sweep.values:
            value = self.values[number]
            args = [value_of(arg) for arg in value.args]
            if value.op == "reduce":
                lines.append(f"total{number} = combine<{value.detail.upper()}>(total{number}, {args[0]});")
            elif value.op == "pool":
                later = f"combine<{value.detail.upper()}>({fetch(number)}, {args[0]})"
                lines.append(f"{fetch(number)} = position ? {later} : {args[0]};")
            elif value.op == "map":
                typed = [(text, self.values[arg].dtype) for text, arg in zip(args, value.args, strict=True)]
                statements, (registers[number],) = emit(value.detail, typed, f"v{number}")
                lines += statements
            else:
                registers[number] = f"v{number}"
                lines.append(f"const auto v{number} = {self._indexed(value, args)};")
        lines += [f"const auto result{i} = {value_of(write.value)};" for i, write in enumerate(sweep.writes)]
        return lines + [
            f"{self._address(w.place)}[column] {'+' * w.add}= result{i};" for i, w in enumerate(sweep.writes)
        ]

    def _indexed(self, value: Value, args: list[str]) -> str:
        if value.op == "lookup":
            return f"b{value.detail}[{args[0]} * {value.width} + column]"
        if value.op == "check":
            return f"checked_id({args[0]}, {value.detail[0]}, b{value.detail[1]})"
        return "position" if value.op == "position" else self._run(value.detail)[1]
