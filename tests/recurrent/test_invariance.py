"""A sequence's outputs and input gradients are the same bits, however it is batched, scheduled or resumed."""

import os
from typing import NamedTuple

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import differentiate, flatten, normal, scan
from seqkit import nn, ops
from support import FUSED_PATHS, assert_same_bits

WIDTH, HIDDEN = 19, 37  # no multiples of a vector's width


class Builtin(nn.Layer):
    def __init__(self, layer):
        self.layer, self.state_widths = layer, [len(layer.cells) * HIDDEN] * (1 + isinstance(layer, nn.LSTM))

    def forward(self, x, source, *state, path):
        self.layer.path = path
        return flatten(self.layer.run(x, state if len(state) > 1 else state[0]))


class Attention(nn.Layer):
    state_widths = (HIDDEN,)

    def __init__(self):
        self.key, self.query, self.score, self.head = nn.Dense(21), nn.Dense(21), nn.Dense(1), nn.Dense(7)
        self.cell = nn.GRUCell(HIDDEN)

    def step(self, row, h, source):
        energy = ops.tanh(self.key(source) + ops.sequence_expand_as(self.query(h), source))
        context = ops.sequence_pool(source * ops.sequence_softmax(self.score(energy)), "sum")
        return self.cell(ops.concat([row, context]), h)

    def forward(self, x, source, h, path):
        y, h = scan(self.step, x, h, statics=[source], path=path)
        return [ops.log_softmax(self.head(y)), h]


class NormalisedLSTM(nn.Layer):
    state_widths = (HIDDEN, HIDDEN)

    def __init__(self):
        self.from_x, self.from_h = (nn.Sequential(nn.Dense(4 * HIDDEN), nn.LayerNorm()) for _ in "xh")
        self.norm = nn.LayerNorm()

    def step(self, row, h, c):
        i, f, g, o = ops.split(self.from_x(row) + self.from_h(h), 4)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        return ops.sigmoid(o) * ops.tanh(self.norm(c)), c

    def forward(self, x, source, h, c, path):
        (y, _), state = scan(self.step, x, h, c, path=path)
        return [y, *state]


MODELS = {
    "rnn": lambda: Builtin(nn.RNN(HIDDEN)),
    "gru": lambda: Builtin(nn.GRU(HIDDEN, reset_after=False)),
    "stacked_lstm": lambda: Builtin(nn.LSTM(HIDDEN, num_layers=2)),
    "bidirectional_lstm": lambda: Builtin(nn.LSTM(HIDDEN, bidirectional=True)),
    "attention": Attention,
    "layer_norm": NormalisedLSTM,
}


class Trial(NamedTuple):
    """A model and a batch, with what one run gave for it."""

    model: nn.Layer
    inputs: list
    outputs: list
    cotangents: list
    gradients: list

    def check(self, chosen=slice(None), path="auto"):
        """Run the chosen sequences alone, expect their share of the first run, and return the weight gradients."""
        inputs = [sk.LoDTensor(x[chosen], requires_grad=True) for x in self.inputs]
        cotangents = [dy[chosen].numpy() for dy in self.cotangents]
        run = differentiate(self.model(*inputs, path=path), inputs + self.model.parameters(), cotangents)
        whole = self.outputs + self.gradients[: len(inputs)]
        for got, expected in zip(run.outputs + run.gradients[: len(inputs)], whole, strict=True):
            assert_same_bits(got, expected[chosen])
        return run.gradients[len(inputs) :]


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


@pytest.fixture(params=[(0, "float32"), (1, "float32"), (2, "float64")], ids="{0[0]}-{0[1]}".format)
def trial(request, name, device):
    seed, dtype = request.param
    count, longest = (11, 6) if device == "cuda-emulator" else (53, 25)  # 53 are more than one product takes
    rng, model = np.random.default_rng(seed), MODELS[name]()
    options = {"dtype": dtype, "device": device}
    inputs = [normal(rng, [WIDTH], rng.integers(0, most, count).tolist(), **options) for most in (longest, longest - 2)]
    inputs += [normal(rng, [count, width], **options) for width in model.state_widths]
    outputs = model(*inputs, path="auto")
    leaves = inputs + model.parameters()
    run = differentiate(outputs, leaves)
    assert all(np.isfinite(array).all() for array in run.outputs + run.gradients)

    def like(arrays, tensors):
        return [
            sk.LoDTensor(a, x.recursive_sequence_lengths(), device=device) for a, x in zip(arrays, tensors, strict=True)
        ]

    return Trial(model, inputs, outputs, like(run.cotangents, outputs), like(run.gradients, leaves))


def test_whatever_else_is_in_the_batch_in_any_order_by_any_path(trial, rng):
    total = len(trial.inputs[0])
    for path in FUSED_PATHS:
        trial.check(rng.permutation(total), path)
        for count in (1, 2, rng.integers(3, 8), rng.integers(8, 2 * total)):
            trial.check(rng.integers(0, total, count), path)


def test_on_any_number_of_threads_and_weight_gradients_repeat(trial):
    try:
        for threads, path in zip((1, 2, 3, 5), (*FUSED_PATHS, "auto"), strict=True):
            sk.set_num_threads(threads)
            for got, expected in zip(trial.check(path=path), trial.check(path=path), strict=True):
                assert_same_bits(got, expected)
    finally:
        sk.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())


def test_without_gradients(trial):
    with sk.no_grad():
        for path in FUSED_PATHS:
            for got, expected in zip(trial.model(*trial.inputs, path=path), trial.outputs, strict=True):
                assert not got.requires_grad
                assert_same_bits(got, expected)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "bidirectional_lstm"])
def test_resumed_from_a_returned_state(trial, rng):
    """The static input is left out: its gradient is a sum over steps, which two runs must add up in two parts."""
    x, source, *state = trial.inputs
    lengths = np.array(x.recursive_sequence_lengths()[0])
    first = rng.integers(0, lengths + 1)
    early = np.concatenate([np.arange(n) < k for n, k in zip(lengths, first, strict=True)])
    head, tail = (
        sk.LoDTensor(x.numpy()[rows], counts.tolist(), requires_grad=True, device=x.device)
        for rows, counts in ((early, first), (~early, lengths - first))
    )
    y_head, *middle = trial.model(head, source, *state, path="sequence")
    y_tail, *final = trial.model(tail, source, *middle, path="batch")

    def halves(whole, *rest):
        return [whole.numpy()[early], whole.numpy()[~early], *(each.numpy() for each in rest)]

    run = differentiate([y_head, y_tail, *final], [head, tail, *state], halves(*trial.cotangents))
    dx, _, *dstate = trial.gradients[: len(trial.inputs)]
    for got, expected in zip(run.outputs + run.gradients, halves(*trial.outputs) + halves(dx, *dstate), strict=True):
        assert_same_bits(got, expected)


def test_a_nan_stays_in_its_own_sequence(trial):
    x, *rest = trial.inputs
    poisoned, offsets = x.numpy().copy(), x.lod()[0]
    victim = int(np.argmax(np.diff(offsets)))
    poisoned[offsets[victim]] = np.nan
    outputs = trial.model(sk.LoDTensor.from_offsets(poisoned, [offsets], device=x.device), *rest, path="batch")
    assert np.isnan(outputs[-1].numpy()[victim]).all()
    others = np.delete(np.arange(len(x)), victim)
    for got, expected in zip(outputs, trial.outputs, strict=True):
        assert_same_bits(got[others], expected[others])
