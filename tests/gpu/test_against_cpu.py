"""Each CUDA path against each CPU path, on the size grid."""

import itertools

import numpy as np
import pytest

from recurrent.harness import differentiate
from size_grid import GRID, batches, make_layer
from support import assert_same_bits, random_tensor

# With the emulator's limits these reach weights in registers, in shared memory and streamed; one share and several;
# and widths that fill no quad. test_layouts.py confirms such reach.
EMULATED = [
    *[("rnn", size, "float32", 128) for size in (1, 10, 64)],
    *[(cell, 32, dtype, 100) for cell in ("gru_sigmoid", "lstm_peephole_relu") for dtype in ("float32", "float64")],
    ("gru", 64, "float64", 100),
    ("lstm", 128, "float32", 100),
    ("lstm_peephole_relu", 256, "float32", 5),
    ("gru", 512, "float32", 5),
    ("rnn", 512, "float64", 20),
]


def compare(device, cell, size, dtype, reverse, most_rows, rng):
    layer = make_layer(cell, size, reverse=reverse)
    for lengths in [each for each in batches(cell, size, reverse) if sum(each) <= most_rows]:
        x, runs = random_tensor(rng, lengths, size, dtype=dtype, requires_grad=True), {}
        for where, layer.path in itertools.product(("cpu", device), ("sequence", "batch")):
            ys, _, (dx, *dws) = differentiate(layer.to(where).run(x.to(where)), [x, *layer.parameters()])
            runs[where, layer.path] = [*ys, dx], dws
        bound, per_sequence = (1e-4, len(lengths)) if dtype == "float32" else (1e-10, 1)
        for ours, theirs in itertools.product(("sequence", "batch"), repeat=2):
            for part, atol in enumerate((bound, bound * per_sequence)):
                for got, expected in zip(runs[device, ours][part], runs["cpu", theirs][part], strict=True):
                    np.testing.assert_allclose(got, expected, rtol=0, atol=atol, equal_nan=False, strict=True)
        for got, expected in zip(runs[device, "sequence"][0], runs[device, "batch"][0], strict=True):
            assert_same_bits(got, expected)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("cell", "size"), GRID)
def test_the_whole_grid(gpu, cell, size, dtype, reverse, rng):
    compare(gpu, cell, size, dtype, reverse, 500, rng)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
@pytest.mark.parametrize(("cell", "size", "dtype", "most_rows"), EMULATED)
def test_part_of_the_grid(emulator, cell, size, dtype, most_rows, reverse, rng):
    compare(emulator, cell, size, dtype, reverse, most_rows, rng)
