"""The register-tiled core of every matrix product.

A packed matrix is `[panels, depth, panel]`, zero-padded on the right. Each output element is one chain of
fused multiply-adds in depth order, starting from its addend, whatever tile it falls in. That is what makes
a row's result independent of the rows around it.
"""

import numpy as np
from llvmlite import ir

from .codegen.code import Code, Lanes
from .codegen.target import Target
from .codegen.values import Val

TILE_ROWS = 6
_LINE = 64  # bytes
_CHAINS = 8  # independent sums that keep two FMA units of latency 4 busy


def generate_product(module: ir.Module, target: Target, dtype: np.dtype) -> Code:
    """product(rows, lefts, addends, outs, left_step, packed, depth, start, width, backwards)

    For r < rows and start <= n < width:  outs[r][n] = addends[r][n] + sum_k lefts[r][k * left_step] * packed[k, n]

    lefts, addends, outs  arrays of row addresses, so rows may lie anywhere; `addends` may be 0 for none,
                          and a row's addend may be its output
    start                 the first column of a panel
    backwards             visit the panels last to first; alternating starts on those still in cache
    """
    panel = target.panel(dtype)
    vectors = panel // target.lanes(dtype)
    narrow = {rows: _generate_tile(module, target, dtype, rows, 1) for rows in range(1, TILE_ROWS + 1)}
    spans = {rows: span for rows in narrow if (span := -(-_CHAINS // (rows * vectors))) > 1}
    wide = {rows: _generate_tile(module, target, dtype, rows, span) for rows, span in spans.items()}

    with Code(module, target, "product", 10) as code:
        rows, lefts, addends, outs, left_step, packed, depth, start, width, backwards = code.args
        panels, panel_bytes = (width + (panel - 1)) // panel, depth * (panel * dtype.itemsize)

        def run(tile: Code, row: Val, index: Val, upcoming: Val) -> None:
            offset, weights = row * 8, packed + index * panel_bytes
            addresses = lefts + offset, addends.differs(0).choose(addends + offset, 0), outs + offset
            code.call(tile, *addresses, left_step, weights, depth, index * panel, width, weights + upcoming)

        # Too few rows to fill the FMA pipelines from one panel: take several at once.
        done = code.variable(start // panel)
        for count, span in spans.items():
            with code.when(rows.equals(count)):
                with code.range(0, groups := (panels - done.get()) // span) as turn:
                    index = done.get() + (backwards > 0).choose(groups - 1 - turn, turn) * span
                    run(wide[count], code.constant(0), index, code.constant(0))
                done.set(done.get() + groups * span)

        # Tiles of nearly equal height, since 4 + 4 rows run faster than 6 + 2.
        tiles = (rows + (TILE_ROWS - 1)) // TILE_ROWS
        short, taller = rows // tiles, rows % tiles
        with code.range(first := done.get(), panels) as turn, code.range(0, tiles) as tile:
            index = (backwards > 0).choose(panels - 1 - turn + first, turn)
            height = (tile < taller).choose(short + 1, short)
            # Each tile brings a part of the next panel into L2, so that weights from further off arrive unnoticed.
            part = tile * depth * _LINE
            upcoming = (backwards > 0).choose(part - panel_bytes, part + panel_bytes)
            upcoming = ((part < panel_bytes) & (turn + 1 < panels)).choose(upcoming, 0)
            for count, function in narrow.items():
                with code.when(height.equals(count)):
                    run(function, tile * short + tile.at_most(taller), index, upcoming)
    return code


def _generate_tile(module: ir.Module, target: Target, dtype: np.dtype, rows: int, span: int) -> Code:
    """`rows` rows by `span` panels from column `first`, with every sum in a register throughout."""
    count, panel = target.lanes(dtype), target.panel(dtype)
    columns = range(0, span * panel, count)
    with Code(module, target, f"tile_{rows}x{span}", 9) as code:
        lefts, addends, outs, left_step, weights, depth, first, width, upcoming = code.args
        sums = [[code.variable(code.constant(0, dtype, count)) for _ in columns] for _ in range(rows)]
        whole = first + span * panel <= width

        def transfer(addresses: Val, storing: bool) -> None:
            for ragged_edge in (False, True):
                with code.when(~whole if ragged_edge else whole):
                    for address, row in zip(code.words(addresses, rows), sums, strict=True):
                        for column, total in zip(columns, row, strict=True):
                            lanes = code.first_lanes(width - first - column, count) if ragged_edge else Lanes(count)
                            if storing:
                                code.store(total.get(), address, first + column, lanes)
                            else:
                                total.set(code.load(address, first + column, dtype, lanes))

        with code.when(addends.differs(0)):
            transfer(addends, storing=False)
        sources = code.words(lefts, rows)
        panels = [weights + depth * (i * panel * dtype.itemsize) for i in range(span)]

        def accumulate(k: Val) -> None:
            if span == 1:
                code.prefetch(upcoming, k * _LINE)
            right = [code.load(panels[c // panel], k * panel + c % panel, dtype, Lanes(count)) for c in columns]
            for source, row in zip(sources, sums, strict=True):
                left = code.load(source, k * left_step, dtype).splat(count)
                for total, weight in zip(row, right, strict=True):
                    total.set(code.fma(left, weight, total.get()))

        with code.range(0, depth) as k:
            accumulate(k)
        transfer(outs, storing=True)
    return code
