"""The cells of docs/cells.md compute what the page says, in the compiled loop."""

import re
from pathlib import Path

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, testing
from support import assert_same_bits, random_tensor

PAGE, SIZE = Path(__file__).parents[2] / "docs" / "cells.md", 6
ARGUMENTS = {
    "LayerNormLSTM": (),
    "GatedLinearAttention": (2,),
    "DropoutLSTM": (0.5,),
    "ZoneoutGRU": (0.25,),
    "ResettingGRU": (),
    "WeightDropRNN": (0.5,),
}


@pytest.fixture(scope="module")
def make():
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), cells := {})
    return lambda name: nn.Recurrent(lambda: cells[name](SIZE, *ARGUMENTS[name]))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normalised(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def weights(layer):
    return {name.split(".")[-1]: values for name, values in layer.state_dict().items() if "norm" not in name}


def lstm(terms, c, finish=lambda c: c):
    i, f, g, o = np.split(terms, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(finish(c)), c


def gru(w, x, h):
    (x_r, x_z, x_n), (h_r, h_z, h_n) = np.split(x @ w["weight_x"] + w["bias"], 3), np.split(h @ w["weight_h"], 3)
    z = sigmoid(x_z + h_z)
    return z * h + (1 - z) * np.tanh(x_n + sigmoid(x_r + h_r) * (h_n + w["bias_n"]))


def unrolled(step, sequence):
    state, outputs = (np.zeros(SIZE),) * 2, []
    for row in sequence:
        outputs.append((state := step(row, *state))[0])
    return np.array(outputs).reshape(-1, SIZE)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_fused_and_the_same_on_every_path_and_device(name, make, device, rng):
    layer, x = make(name), random_tensor(rng, [3, 0, 5], 3)
    testing.check_parity(layer, x, devices=["cpu", device], paths=["reference", "batch", "sequence"])
    assert "Left op by op: nothing" in layer.explain()
    if device == "cpu":
        testing.check_gradients(lambda x: (sk.seed(1), layer(x))[1], x, parameters=layer)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("LayerNormLSTM", lambda w, x, h, c: lstm(normalised(x @ w["weight"] + h @ w["weight_1"]), c, normalised)),
        ("DropoutLSTM", lambda w, x, h, c: lstm(x @ w["weight_x"] + h @ w["weight_h"] + w["bias"], c)),
        ("ZoneoutGRU", lambda w, x, h, _: (0.25 * h + 0.75 * gru(w, x, h), None)),
        ("ResettingGRU", lambda w, x, h, _: (gru(w, x[:-1], h * (x[-1] <= 0)), None)),
        ("WeightDropRNN", lambda w, x, h, _: (np.tanh(x @ w["weight"] + w["bias"] + h @ w["weight_h"]), None)),
    ],
)
def test_values_after_training(name, step, make, rng):
    layer, x = make(name).eval(), random_tensor(rng, [3, 0, 9], 3, dtype=np.float64)
    for got, sequence in zip(layer(x).to_sequences(), x.to_sequences(), strict=True):
        np.testing.assert_allclose(got, unrolled(lambda *rest: step(weights(layer), *rest), sequence), atol=1e-12)


def test_gated_linear_attention(make, rng):
    layer, x = make("GatedLinearAttention"), random_tensor(rng, [3, 0, 9], 3, dtype=np.float64)
    outputs, w = layer(x).to_sequences(), weights(layer)
    for got, sequence in zip(outputs, x.to_sequences(), strict=True):
        state = np.zeros((2, SIZE, SIZE))
        for y, row in zip(got, sequence, strict=True):
            q, k, v, gate = (row @ w["weight"] + w["bias"]).reshape(4, 2, SIZE)
            state = np.einsum("hk,hkv->hkv", sigmoid(gate), state) + np.einsum("hk,hv->hkv", k, v)
            np.testing.assert_allclose(y, np.einsum("hk,hkv->hv", q, state), atol=1e-12)


def test_recurrent_dropout_keeps_one_mask_for_each_sequence(make, rng):
    layer, x, found = make("DropoutLSTM"), random_tensor(rng, [9] * 4, 3, dtype=np.float64), []
    outputs, w = layer(x).to_sequences(), weights(layer)

    def with_mask(mask):
        return lambda x, h, c: lstm(x @ w["weight_x"] + (h * mask) @ w["weight_h"] + w["bias"], c)

    for got, sequence in zip(outputs, x.to_sequences(), strict=True):
        masks = np.ndindex((2,) * SIZE)
        (mask,) = (m for m in masks if np.allclose(got, unrolled(with_mask(np.array(m) * 2), sequence), 0, 1e-12))
        found.append(mask)
    assert len(set(found)) > 1


def test_zoneout_keeps_other_units_at_each_step(make, rng):
    layer, x = make("ZoneoutGRU"), random_tensor(rng, [500], 3, dtype=np.float64)
    y = layer(x).numpy()
    kept, updated = (
        y[1:] == y[:-1],
        np.array([gru(weights(layer), *pair) for pair in zip(x.numpy()[1:], y, strict=False)]),
    )
    np.testing.assert_allclose(y[1:][~kept], updated[~kept], atol=1e-12)
    np.testing.assert_allclose(kept.mean(0), 0.25, atol=0.08)  # four standard deviations


def test_no_gradient_crosses_a_reset(make, rng):
    x = random_tensor(rng, [4], 3, requires_grad=True)
    y = make("ResettingGRU")(ops.concat([x, np.array([[0], [0], [1], [0]])]))
    ops.sum(ops.sequence_pool(y, "last")).backward()
    assert_same_bits(x.grad.numpy().any(1), [False, False, True, True])
