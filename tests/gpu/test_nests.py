"""Cells whose states have several axes: tiles, replay, and every way of spreading a nest over threads."""

import numpy as np
import pytest

import seqkit as sk
import zoo_cells
from seqkit import testing
from seqkit._core.mode import using
from seqkit_kernels import get_backend
from seqkit_kernels.cuda.backend import CudaBackend
from seqkit_kernels.cuda.driver import Limits
from seqkit_kernels.cuda.emulator import Emulator
from support import FUSED_PATHS, assert_same_bits, random_tensor
from zoo_cells import ZOO, arguments_of, model_of

LENGTHS = [2, 0, 34, 1]  # the longest has three spans and a carry


def results(backend, path, cell, arguments):
    """The outputs, and then the gradients of the step inputs."""
    for each in arguments:
        each.zero_grad()
    with using(device=backend, path=path):
        outputs = model_of(cell)(*arguments)
        sum(sk.ops.sum(y * y) for y in outputs).backward()
    return [y.numpy() for y in outputs] + [x.grad.numpy() for x in arguments[: len(cell.inputs)]]


def check(device, cell, lengths, rng, dtype=np.float32):
    arguments = arguments_of(cell, lengths, rng, dtype)
    testing.check_parity(model_of(cell), *arguments, devices=["cpu", device], paths=["sequence"])
    first, *others = [results(get_backend(device), path, cell, arguments) for path in FUSED_PATHS]
    with sk.no_grad(), using(device=get_backend(device)):
        others.append([y.numpy() for y in model_of(cell)(*arguments)])
    for other in others:
        for got, expected in zip(other, first, strict=False):
            assert_same_bits(got, expected)


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(cuda, name, rng):
    check(cuda, ZOO[name], LENGTHS, rng)


SHAPES = {
    "narrower than a warp": zoo_cells.delta(3, 20, 18),
    "a warp and a bit": zoo_cells.delta(1, 35, 41),
    "three slabs": zoo_cells.delta(2, 6, 96),
    "too long to unroll": zoo_cells.delta(1, 131, 37),
    "tiles of tiles": zoo_cells.delta(2, 72, 128),
    "partial sums": zoo_cells.mamba(96, 5),
    "every axis": zoo_cells.every_axis(3, 5, 12),
    "every axis, with slabs": zoo_cells.every_axis(2, 3, 64),
    "replay and products": zoo_cells.fed_back(24, 32),
    "an untiled output": zoo_cells.with_an_untiled_output(4, 256),
}


@pytest.mark.parametrize("name", SHAPES)
def test_awkward_shapes(cuda, name, rng):
    check(cuda, SHAPES[name], [2, 0, 18, 1], rng)


def test_float64(cuda, rng):
    check(cuda, zoo_cells.delta(2, 32, 64), [17, 1], rng, np.float64)


def test_a_state_in_one_warp_of_a_block_that_also_attends(cuda, rng):
    def model(x, source):
        with (rnn := sk.DynamicRNN()).block():
            rows, state = rnn.static_input(source), rnn.memory(shape=(2, 32))
            weights = sk.ops.softmax(state + rnn.step_input(x), axis=1)
            new = weights * sk.ops.sum(weights * state + weights, axis=2, keepdims=True) / 32
            rnn.update_memory(state, new)
            seen = sk.ops.tanh(rows * sk.ops.sequence_expand_as(sk.ops.sum(new, axis=1), rows))
            rnn.output(sk.ops.sum(new * new, axis=2), sk.ops.sequence_pool(seen, "sum"))
        return rnn()

    x, source = random_tensor(rng, [3, 1], 2, 32), random_tensor(rng, [2, 5], 32)
    testing.check_parity(model, x, source, devices=["cpu", cuda], paths=["sequence"])


def on_any_gpu(cell, lengths, rng, *limits):
    arguments = arguments_of(cell, lengths, rng)
    expected = results(get_backend("cuda-emulator"), "sequence", cell, arguments)
    for each in limits:
        got = results(CudaBackend(Emulator(each)), "batch", cell, arguments)
        for pair in zip(got, expected, strict=True):
            assert_same_bits(*pair)


def test_tasks_that_share_a_block_enter_their_spans_at_their_own_steps(emulator, layouts, rng):
    on_any_gpu(SHAPES["narrower than a warp"], [17, 0, 3, 33, 16, 1], rng, Limits(1, 227 << 10, True))
    assert any(each.replays and each.tiles > 1 and each.members > 1 for each in layouts)


def test_a_state_that_is_too_large_for_the_chip(emulator, layouts, rng):
    on_any_gpu(zoo_cells.delta(1, 137, 37), [17, 2, 1], rng, Limits(1, 8 << 10, True))
    roomy, _, cramped, _ = ([n for n in each.on_chip if each.program.arrays[n].size > 4096] for each in layouts)
    assert roomy and not cramped


def test_a_team_replays(emulator, layouts, rng):
    on_any_gpu(zoo_cells.fed_back(180, 160), [2, 17, 0, 1], rng, Limits(3, 32 << 10, True))
    assert any(each.replays and each.shares > 1 for each in layouts)


def test_a_history_is_as_large_for_any_batch(emulator, monkeypatch, rng):
    cell, largest = zoo_cells.delta(1, 32, 32), []
    backend = CudaBackend(driver := Emulator(Limits(1, 64 << 10, True)))
    allocate, sizes = driver.allocate, []
    monkeypatch.setattr(driver, "allocate", lambda size, dtype: sizes.append(size) or allocate(size, dtype))
    for count in (10, 20):
        results(backend, "sequence", cell, arguments_of(cell, [1] * count, rng))
        largest.append(max(sizes))
    assert largest == [8 * 17 * 32 * 32] * 2  # eight blocks of one warp fit a multiprocessor
