"""Initial weights and random draws."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from support import assert_same_bits


def draws(lengths, p=0.5, device="cpu", **options):
    return ops.bernoulli_like(sk.LoDTensor(np.zeros((sum(lengths), 64)), lengths, device=device), p, **options)


@pytest.mark.parametrize("draw", [lambda: draws([3, 2]), lambda: nn.Dense(4).setup([3]).weight], ids=["op", "weights"])
def test_a_seed_repeats_the_whole_series(draw):
    def series(seed):
        sk.seed(seed)
        return [draw().numpy().tobytes() for _ in range(2)]

    assert series(1) == series(1)
    assert len({*series(1), *series(2)}) == 4


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 1.0])
def test_draws_have_the_given_rate(p, device):
    values = draws([500, 0, 500], p, device).numpy()
    assert set(np.unique(values)) <= {0, 1}
    assert abs(values.mean() - p) <= 4 * np.sqrt(p * (1 - p) / values.size)


@pytest.mark.parametrize(("per_sequence", "distinct"), [(False, 9), (True, 3)])
def test_draws_are_new_for_each_row_or_each_sequence(per_sequence, distinct, device):
    assert len(np.unique(draws([3, 2, 4], device=device, per_sequence=per_sequence).numpy(), axis=0)) == distinct


def test_draws_depend_neither_on_the_device_nor_on_other_sequences_lengths(device):
    first = draws([3, 2])[1]
    sk.seed(0)
    assert_same_bits(draws([7, 2, 1], device=device)[1].numpy(), first.numpy())


@pytest.mark.parametrize(("seed", "error"), [(-1, ValueError), (0.5, TypeError), (None, TypeError)])
def test_bad_seed_is_refused(seed, error):
    with pytest.raises(error, match="seed"):
        sk.seed(seed)
