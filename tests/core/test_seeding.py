"""Initial weights and random draws."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from seqkit._core import seeding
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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_forked_workers_draw_apart_and_repeatably(run_python, tmp_path):
    run_python(f"""
        import multiprocessing
        import numpy as np, seqkit as sk

        context, path = multiprocessing.get_context("fork"), {str(tmp_path / "run.safetensors")!r}

        def draws():
            mask, order = sk.ops.bernoulli_like(np.ones(64), 0.5), sk.data.batches([1] * 30, 30)[0]
            return mask.numpy().tobytes(), order.tobytes(), sk.nn.Dense(2).setup([2]).weight.numpy().tobytes()

        def forked(work=draws):
            ours, theirs = context.Pipe()
            (worker := context.Process(target=lambda: theirs.send(work()))).start()
            result = ours.recv()
            worker.join()
            return result

        def family(seed):
            sk.seed(seed)
            return [forked(), forked(), forked(forked), draws()]

        first, other = family(1), family(2)
        assert family(1) == first
        assert [len(set(each)) for each in zip(*first, *other)] == [8, 8, 2]  # masks, shuffles and weights
        sk.seed(1)
        assert draws() == first[-1] == forked(lambda: sk.seed(1) or draws())

        model = sk.nn.Dense(1).setup([1])
        sk.save(path, model, optimizer := sk.optim.SGD(model, 0.1))
        expected = forked()
        sk.load(path, model, optimizer)
        assert forked() == expected
        """)


def test_setting_up_a_layer_does_not_touch_another_threads_draws():
    expected = [draws([2]).numpy() for _ in range(2)]
    sk.seed(0)
    with seeding.keys_restored(5), ThreadPoolExecutor(1) as other:
        draws([2])
        assert_same_bits(other.submit(draws, [2]).result().numpy(), expected[0])
    assert_same_bits(draws([2]).numpy(), expected[1])


def test_a_seed_within_a_check_repeats_its_draws_and_no_others():
    sk.seed(1)
    seeded = draws([2]).numpy()
    sk.seed(0)
    with seeding.keys_restored(5):
        sk.seed(1)
        assert_same_bits(draws([2]).numpy(), seeded)
    following = draws([2]).numpy()
    sk.seed(0)
    assert_same_bits(draws([2]).numpy(), following)
