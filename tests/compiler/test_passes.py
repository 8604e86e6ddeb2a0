"""What each pass decides, read from `explain()`."""

import re
import textwrap

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops

RNG = np.random.default_rng(0)


def block(step, state, *rows, weights=()):
    """`step(S, *rows, *weights)` gives the next state and an output."""
    inputs = [sk.LoDTensor(RNG.standard_normal((3, *shape), "f"), [3], requires_grad=True) for shape in rows]
    with (rnn := sk.DynamicRNN()).block():
        S = rnn.memory(shape=state)
        new, y = step(S, *map(rnn.step_input, inputs), *(nn.Parameter(np.ones(shape, "f")) for shape in weights))
        rnn.update_memory(S, new)
        rnn.output(y)
    return rnn


def memory(rnn):
    return re.search(r"^Memory 0 \[.*?\]: (.*)", rnn.explain(), re.MULTILINE)[1]


def phase(rnn, name="step", program="Forward"):
    """That part of a program, with arrays numbered as they appear."""
    text = rnn.explain(programs=True).split(f"{program} program:")[1].split("Backward")[0]
    lines, names = re.search(rf"^    {name}:\n((?:      .*\n?)+)", text, re.MULTILINE)[1], {}
    lines = re.sub(r"\b([a-z]{4,})\d+", lambda m: names.setdefault(m[0], f"{m[1]}{len(names)}"), lines)
    return textwrap.dedent(lines).strip()


def delta(S, q, k, v, decay):
    S = decay[..., None, None] * S
    S = S + k[..., None] * (v - ops.einsum("bhk,bhkv->bhv", k, S))[..., None, :]
    return S, ops.einsum("bhk,bhkv->bhv", q, S)


def delta_block(heads=4, size=64):
    return block(delta, (heads, size, size), *[(heads, size)] * 3, (heads,))


def test_the_delta_rule_takes_two_passes_over_a_head_and_stores_no_other_matrix():
    expected = """
        for i < 64, j < 64:
          scratch0[j] = sum over i of state1[64i + j] * step2[64t0 + i]
        for i < 64:
          register3[i] = step4[t0] * scratch0[i]
          scratch5[i] = step6[64t0 + i] - register3[i]
        for i < 64, j < 64:
          scratch7[j] = sum over i of step8[64t0 + i] * {new}
          state1[64i + j] = {new}
        for i < 64:
          step9[64t0 + i] = scratch7[i]
    """.format(new="fma(step2[64t0 + i], scratch5[j], (step4[t0] * state1[64i + j]))")
    assert phase(delta_block()) == textwrap.dedent(expected).strip()


def test_a_replay_is_only_the_update():
    assert phase(delta_block(), "replay", "Backward").count("for ") == 1


def fast_weights(A, h, x):
    A = 0.9 * A + h[..., None] * h[:, None]
    return A, ops.einsum("bij,bj->bi", A, x)


@pytest.mark.parametrize("make", [delta_block, lambda: block(fast_weights, (64, 64), (64,), (64,))])
def test_all_of_a_backward_step_walks_a_state_the_same_way(make):
    text = phase(make(), "step", "Backward")
    assert "[64i + j]" in text and "[i + 64j]" not in text


def test_a_program_does_not_grow_with_its_state():
    assert len({phase(delta_block(heads, size)).count("\n") for heads, size in ((4, 48), (64, 64), (2, 512))}) == 1


SPELLINGS = {
    "einsum": lambda x, m: ops.einsum("bhk,bhkv->bhv" if m.ndim == 4 else "bhk,hkv->bhv", x, m),
    "matmul": lambda x, m: (x[..., None, :] @ m)[..., 0, :],
    "sum": lambda x, m: ops.sum(x[..., None] * m, axis=2),
}


@pytest.mark.parametrize("size", [5, 33, 200])
def test_spelling_does_not_matter(size):
    with_state = {
        phase(block(lambda S, x, f=f: (S + x[..., None], f(x, S)), (3, size, size), (3, size)))
        for f in SPELLINGS.values()
    }
    with_weight = {
        phase(block(lambda h, x, w, f=f: (x + f(h, w), h), (3, size), (3, size), weights=[(3, size, size)]))
        for f in SPELLINGS.values()
    }
    assert len(with_state) == len(with_weight) == 1
    assert (" @ " in with_weight.pop()) == (size > 5)


def mamba(h, x, B, C, A):
    h = ops.exp(x[..., None] * A) * h + x[..., None] * B[:, None]
    return h, ops.einsum("bdn,bn->bd", h, C)


def test_explain_says_how_a_memory_is_split_stored_and_saved():
    replayed = "in training saved every 16 steps, and replayed"
    assert memory(delta_block()) == f"split into 4 tiles along axis 1; stored as [64, 64]; {replayed}"
    assert memory(delta_block(2, 256)).startswith("split into 2 tiles along axis 1 and 16 tiles along axis 3; ")
    scan = block(mamba, (256, 16), (256,), (16,), (16,), weights=[(256, 16)])
    assert memory(scan) == f"split into 4 tiles along axis 1; stored as [16, 64], transposed; {replayed}"
    dense = block(lambda h, x, w: (ops.tanh(x + h @ w), h), (1024,), (1024,), weights=[(1024, 1024)])
    assert memory(dense) == "not split; stored as [1024]; in training saved at every step"
    assert memory(block(lambda h, x: (h + x, h + x), (3,), (3,))).endswith("in training not saved")


MIXING = {
    "summed": lambda S: S - ops.mean(S, axis=(1, 2), keepdims=True),
    "shifted": lambda S: S[:, ::-1, ::-1],
    "met twice": lambda S: S + S.mT,
}


@pytest.mark.parametrize("mix", MIXING.values(), ids=MIXING)
def test_an_axis_that_mixes_is_not_split(mix):
    assert memory(block(lambda S, x: (mix(S) + x, S), (64, 64), (64, 64))).startswith("not split")


def test_a_flat_state_is_split_where_the_step_reshapes_it_into_heads():
    def step(flat, *rows):
        S, y = delta(ops.reshape(flat, (-1, 4, 64, 64)), *rows)
        return ops.reshape(S, (-1, 4 * 64 * 64)), y

    assert memory(block(step, (4 * 64 * 64,), *[(4, 64)] * 3, (4,))).startswith("split into 4 tiles")


def test_only_products_leave_a_loop_with_a_large_state():
    def step(h, x, A, into, out):
        x, B, C = ops.split(x @ into, [256, 16, 16])
        h, y = mamba(h, ops.tanh(x), B, C, A)
        return h, y @ out

    text = block(step, (256, 16), (8,), weights=[(256, 16), (8, 288), (256, 8)]).explain(programs=True)
    assert "(no memory feeds them): matmul [rows, 8] @ [8, 288]\n" in text
    assert "(they feed no memory): matmul [rows, 256] @ [256, 8]\n" in text
    assert text.count("    tiles 4\n") == 2


def test_a_gradient_that_is_clipped_is_not_taken_in_parts():
    @sk.custom_gradient
    def clipped(x):
        return x, lambda dy: ops.clip(dy, -1, 1)

    def step(h, x, B, C, A):
        return mamba(h, x, clipped(B + 0 * ops.sum(C, 1, keepdims=True)), C, A)

    backward = block(step, (256, 16), (256,), (16,), (16,), weights=[(256, 16)]).explain(True).split("Backward")[1]
    assert "tiles" not in backward


def test_a_function_that_feeds_no_memory_runs_once_after_the_compiled_loop():
    calls = []

    class Doubled(sk.Function):
        def forward(self, ctx, x):
            calls.append(len(x))
            return 2 * x

    with sk.no_grad():
        rnn = block(lambda h, x: (h + 0 * x + 1, Doubled.apply(h)), (1,), (1,))
        assert rnn().numpy().tolist() == [[0], [2], [4]]
    assert calls == [3] and "Left op by op: nothing" in rnn.explain()
