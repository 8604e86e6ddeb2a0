"""Running one sequence at a time gives what running one step at a time gives."""

import numpy as np
import pytest

from recurrent.harness import differentiate
from size_grid import GRID, batches, make_layer
from support import assert_same_bits, random_tensor


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reversed"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("cell", "size"), GRID)
def test_sequence_wise_equals_batch_wise(cell, size, dtype, reverse, rng):
    layer = make_layer(cell, size, reverse=reverse)
    for lengths in batches(cell, size, reverse):
        x = random_tensor(rng, lengths, size, dtype=dtype, requires_grad=True)
        runs = []
        for layer.path in ("sequence", "batch"):
            runs.append(differentiate(layer.run(x), [x, *layer.parameters()]))
        (ys, _, (dx, *dws)), (other_ys, _, (other_dx, *other_dws)) = runs
        for got, expected in zip([*ys, dx], [*other_ys, other_dx], strict=True):
            assert np.isfinite(got).all() and got.any()
            assert_same_bits(got, expected)
        bound = 1e-4 * len(lengths) if dtype == "float32" else 1e-10
        for got, expected in zip(dws, other_dws, strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=bound, equal_nan=False)
