"""Sizes and spellings that must cost no more memory, and use no fewer threads, than their neighbours."""

import tracemalloc

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from seqkit_kernels.cpu import memory


def rows(rng, lengths, *shapes):
    drawn = (rng.standard_normal((sum(lengths), *shape), "f") / shape[-1] for shape in shapes)
    return [sk.LoDTensor(x, lengths, requires_grad=True) for x in drawn]


def block(step, state, inputs, path="auto"):
    """`step(S, *rows)` gives the next state and an output."""
    with (rnn := sk.DynamicRNN(path=path)).block():
        S = rnn.memory(shape=state)
        new, y = step(S, *map(rnn.step_input, inputs))
        rnn.update_memory(S, new)
        rnn.output(y)
    return rnn


def gradients(step, state, inputs, path="auto"):
    y = block(step, state, inputs, path)()
    ops.sum(y * y).backward()
    found = [x.grad.numpy() for x in inputs]
    for x in inputs:
        x.grad = None
    return found


def assert_gradients_as_written(step, state, inputs):
    for got, want in zip(gradients(step, state, inputs), gradients(step, state, inputs, "reference"), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


def peak(function, *arguments):
    memory._pool.clear()  # whose blocks would not be counted
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def states_for_each_step(step, state, shapes, rng):
    """What a further step adds to training's memory, with the state as its unit."""
    gradients(step, state, rows(rng, [2], *shapes))
    short, long = (peak(gradients, step, state, rows(rng, [steps], *shapes)) for steps in (256, 512))
    return (long - short) / (256 * 4 * np.prod(state))


def delta(S, q, k, v):
    S = S + k[..., None] * (v - ops.einsum("bk,bkv->bv", k, S))[:, None]
    return S, ops.einsum("bk,bkv->bv", q, S)


@pytest.mark.parametrize("size", [256, 257])
def test_the_tiles_of_one_wide_head_export_much_less_than_its_state(size, rng):
    assert_gradients_as_written(delta, (size, size), rows(rng, [19, 2], *[(size,)] * 3))
    assert states_for_each_step(delta, (size, size), [(size,)] * 3, rng) < 0.3


def shifted(S, q, k, v):
    S = ops.concat([S[:, 1:], (k[..., None] * v[:, None])[:, :1]], 1)
    return S, ops.einsum("bk,bkv->bv", q, S)


def test_the_gradient_of_a_large_value_s_slice_stays_in_the_loop(rng):
    assert_gradients_as_written(shifted, (128, 128), rows(rng, [19, 2], *[(128,)] * 3))
    assert states_for_each_step(shifted, (128, 128), [(128,)] * 3, rng) < 0.3


def retention(S, q, k, v):
    S = 0.9 * S + k[..., None] * v[..., None, :]
    return S, ops.einsum("bhk,bhkv->bhv", q, S)


def test_backward_is_tiled_when_no_gradient_joins_a_state_with_its_cotangent(rng):
    inputs = rows(rng, [19, 2], *[(4, 64)] * 3)
    assert "tiles 4\n" in block(retention, (4, 64, 64), inputs).explain(programs=True).split("Backward program")[1]
    assert_gradients_as_written(retention, (4, 64, 64), inputs)


@pytest.mark.parametrize("use", ["projected", "output", "sunk"])
def test_a_static_matrix_is_not_repeated_for_every_step(use, rng):
    (matrices,) = rows(rng, [2], (128, 128))
    matrices, weight = matrices.with_lengths(None), nn.Parameter(rng.standard_normal((128, 128), "f") / 8)

    def run(x, path="auto"):
        with sk.no_grad(), (rnn := sk.DynamicRNN(path=path)).block():
            h, read = rnn.memory(shape=[128]), ops.einsum("bk,bkv->bv", rnn.step_input(x), rnn.static_input(matrices))
            rnn.update_memory(h, ops.tanh(h + read @ weight + 0.1))
            rnn.output({"projected": h, "output": read, "sunk": h @ weight + read}[use])
        return rnn().numpy()

    (short,), (long,) = rows(rng, [3, 2], (128,)), rows(rng, [300, 212], (128,))
    np.testing.assert_allclose(run(short), run(short, "reference"), rtol=0, atol=1e-6)
    assert peak(run, long) < 512 * matrices.numpy()[0].nbytes / 8


def test_a_wide_embedding_is_still_projected_for_many_steps_at_once():
    table, dense = nn.Embedding(5, 768), nn.Dense(8)
    ids = sk.LoDTensor(np.ones((3, 1), "int64"), [3])
    rnn = block(lambda h, word: (ops.tanh(h + dense(table(word))), h), [8], [ids])
    assert "matmul" in rnn.explain().split("Fused")[0]


@pytest.mark.parametrize("reverse", [False, True])
def test_inference_stores_a_window_of_what_its_products_make(reverse, rng, monkeypatch):
    monkeypatch.setattr("seqkit._recurrent.run.windows._WINDOW_BYTES", 1 << 20)
    monkeypatch.setattr(memory, "_POOL_BYTES", 0)
    monkeypatch.setattr(memory, "_pool", {})
    (x,), wide, narrow = rows(rng, [700, 0, 3, 2000], (4,)), nn.Dense(2048), nn.Dense(2)

    def run():
        with (rnn := sk.DynamicRNN(reverse=reverse)).block():
            h = rnn.memory(shape=[2048])
            rnn.update_memory(h, new := ops.tanh(0.5 * h + wide(rnn.step_input(x)) + rnn.step_idx / 1000))
            rnn.output(narrow(new))
        return rnn(), rnn.final(h)

    whole = run()
    with sk.no_grad():
        run()
        tracemalloc.start()
        try:
            in_windows, peak = run(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 2703 * 2048 * 4 / 5
    for got, expected in zip(in_windows, whole, strict=True):
        assert got.recursive_sequence_lengths() == expected.recursive_sequence_lengths()
        assert got.numpy().tobytes() == expected.numpy().tobytes()
