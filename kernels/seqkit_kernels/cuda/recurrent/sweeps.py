"""The CUDA C of a step's sweeps."""

from ...fusion import Sweep
from ...program import ONE_ROW, Value
from ..formulas import emit
from ..source import C_TYPES, WARP
from .addresses import Addresses
from .layout import Layout

_MOST_EARLY = 12  # values fetched a step ahead; each keeps a register from the weights


class Sweeps:
    """`prologue` must run before a group's first step, to fetch what the sweeps generated so far expect early."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._values, self._fusion, self._at = layout, layout.values, layout.fusion, Addresses(layout)
        self._written = {store.buffer for store in layout.program.stores}
        self._early_count = 0
        self.prologue: list[str] = []

    def each_element(self, width: int, body: list[str], step: str = "step", first_only: bool = False) -> list[str]:
        """`body` for this block's columns of the sequences that run at `step`; the threads share them out."""
        own = self._layout.local(width)
        more, later = f"element < team.seats({step}) * {own}", "element += THREADS"
        return [
            f"if (const int element = thread(); {more}) {{"
            if first_only
            else f"for (int element = thread(); {more}; {later}) {{",
            f"const Place at = team.seated(element / {own}, {step});",
            f"const int local = element % {own}, column = team.column_of(local);",
            "if (at.running && column >= 0) {",
            *body,
            "}",
            "}",
        ]

    def __call__(self, sweep: Sweep) -> list[str]:
        if sweep.rows != ONE_ROW or any(self._values[number].op == "reduce" for number in sweep.values):
            return self._by_lanes(sweep)
        early = self._early(sweep)
        if not early:
            return self.each_element(sweep.width, self._column(sweep, {}))
        # Global memory is a step's worth of time away, so a thread asks for its first element's inputs a step ahead.
        fetches = [f"{name} = {self._at.value(number)};" for number, name in early.items()]
        self.prologue += [f"{C_TYPES[self._values[number].dtype]} {name} = 0;" for number, name in early.items()]
        self.prologue += self.each_element(sweep.width, fetches, "FIRST_STEP", first_only=True)
        body = ["if (element >= THREADS) {", *fetches, "}", *self._column(sweep, early)]
        return self.each_element(sweep.width, body) + self.each_element(sweep.width, fetches, "step + 1", True)

    def _early(self, sweep: Sweep) -> dict[int, str]:
        """A name for each of the inputs that the loop does not write."""
        used = [arg for number in sweep.values for arg in self._values[number].args]
        early = {}
        for number in dict.fromkeys(used + [write.value for write in sweep.writes]):
            place = self._fusion.place(number)
            if not place.scratch and place.owner not in self._written and self._early_count < _MOST_EARLY:
                early[number] = f"early{self._early_count}"
                self._early_count += 1
        return early

    def _by_lanes(self, sweep: Sweep) -> list[str]:
        """`lanes` threads share a row. A row sum always takes one warp, so its order depends on the width alone."""
        members, threads = {number: self._values[number] for number in sweep.values}, self._layout.threads
        totals = {number: value for number, value in members.items() if value.op == "reduce"}
        pools = [number for number, value in members.items() if value.op == "pool"]
        buffers = self._layout.program.buffers
        in_order = bool(pools) or any(write.add and not buffers[write.place.owner].ragged for write in sweep.writes)
        lanes = WARP if totals else threads if in_order else min(WARP, 1 << (sweep.width - 1).bit_length())
        columns = (
            f"for (int column = thread() % {lanes}, local = column; column < {sweep.width}; local = column += {lanes})"
        )
        in_turn, side_by_side = (0, 1), (f"thread() / {lanes}", threads // lanes)
        by_seats = in_order or sweep.rows == ONE_ROW
        seats, positions = (side_by_side, in_turn) if by_seats else (in_turn, side_by_side)
        rows = 1 if sweep.rows == ONE_ROW else self._at.run(sweep.rows)[1]

        lines = [f"for (int seat = {seats[0]}; seat < team.seats(step); seat += {seats[1]}) {{"]
        lines += ["const Place at = team.seated(seat, step);", "if (!at.running) continue;"]
        lines += [f"{columns} {self._at.value(number)} = 0;" for number in pools]
        lines.append(
            f"for (i64 position = {positions[0]}, rows = {rows}; position < rows; position += {positions[1]}) {{"
        )
        lines += [f"auto total{n} = neutral<{v.detail.upper()}, {C_TYPES[v.dtype]}>();" for n, v in totals.items()]
        lines += [f"{columns} {{", *self._column(sweep, {}), "}"]
        for number, value in totals.items():
            lines.append(f"total{number} = across_warp<{value.detail.upper()}>(total{number});")
            lines.append(f"if (thread() % WARP == 0) {self._at.value(number)} = total{number};")
        return [*lines, "}", "}"]

    def _column(self, sweep: Sweep, early: dict[int, str]) -> list[str]:
        lines, registers, fetch = list[str](), dict[int, str](), self._at.value

        def value_of(number: int) -> str:
            return early.get(number) or registers.get(self._fusion.source(number)[0]) or fetch(number)

        for number in sweep.values:
            value = self._values[number]
            args = [value_of(arg) for arg in value.args]
            if value.op == "reduce":
                lines.append(f"total{number} = combine<{value.detail.upper()}>(total{number}, {args[0]});")
            elif value.op == "pool":
                later = f"combine<{value.detail.upper()}>({fetch(number)}, {args[0]})"
                lines.append(f"{fetch(number)} = position ? {later} : {args[0]};")
            elif value.op == "map":
                typed = [(text, self._values[arg].dtype) for text, arg in zip(args, value.args, strict=True)]
                statements, (registers[number],) = emit(value.detail, typed, f"v{number}")
                lines += statements
            else:
                registers[number] = f"v{number}"
                lines.append(f"const auto v{number} = {self._indexed(value, args)};")
        lines += [f"const auto result{i} = {value_of(write.value)};" for i, write in enumerate(sweep.writes)]
        return lines + [
            f"{self._at.element(w.place, sweep.width)} {'+' * w.add}= result{i};" for i, w in enumerate(sweep.writes)
        ]

    def _indexed(self, value: Value, args: list[str]) -> str:
        if value.op == "lookup":
            return f"b{value.detail}[{args[0]} * {value.width} + column]"
        if value.op == "check":
            return f"checked_id({args[0]}, {value.detail[0]}, b{value.detail[1]})"
        return "position" if value.op == "position" else self._at.run(value.detail)[1]
