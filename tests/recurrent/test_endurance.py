"""Training that goes on for long, or in several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import scan
from seqkit import nn, ops, optim
from seqkit_kernels.cpu import memory
from support import assert_same_bits, random_tensor


class Model(nn.Layer):
    def __init__(self, path="auto"):
        self.encoder, self.attention, self.cell, self.path = nn.GRU(6), nn.Attention(4), nn.RNNCell(6), path

    def step(self, row, h, source):
        return self.cell(row + self.attention(h, source)[0], h)

    def forward(self, x):
        encoded = self.encoder(x)
        return ops.mean(scan(self.step, encoded, 6, statics=[encoded], path=self.path)[0] ** 2)


def train(model, optimizer, rng, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(random_tensor(rng, rng.integers(1, 9, rng.integers(1, 6)).tolist(), 3)).backward()
        optimizer.step()


@pytest.mark.parametrize("path", ["auto", "reference"])
def test_a_step_leaves_no_object_behind_and_nothing_for_the_cycle_collector(path, run_python):
    """In a process of its own, since pytest's threads and earlier tests leave garbage too."""
    script = f"""
        import gc
        from recurrent.test_endurance import Model, np, optim, sk, train

        optimizer = optim.Adam(model := Model({path!r}))
        train(model, optimizer, np.random.default_rng(0), 30)
        gc.collect()
        gc.disable()
        before = sum(isinstance(each, sk.LoDTensor) for each in gc.get_objects())
        train(model, optimizer, np.random.default_rng(1), 30)
        print(sum(isinstance(each, sk.LoDTensor) for each in gc.get_objects()) - before, gc.collect())
    """
    assert run_python(script, PYTHONPATH=str(Path(__file__).parents[1])) == "0 0"


def test_two_threads_trace_and_train_at_once():
    def trained(seed, model, barrier=None):
        if barrier:  # both threads are inside their blocks together, at every step
            model.step = lambda *values: (barrier.wait(60), Model.step(model, *values))[1]
        train(model, optim.Adam(model, lr=0.1), np.random.default_rng(seed), 20)
        return np.concatenate([values.ravel() for values in model.state_dict().values()])

    def models():
        sk.seed(0)
        return [Model().setup(random_tensor(np.random.default_rng(0), [2], 3)) for _ in range(2)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as both:
            together = list(both.map(trained, range(2), models(), [threading.Barrier(2)] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert_same_bits(together, list(map(trained, range(2), models())))


def test_one_long_static_input_does_not_make_room_for_itself_in_every_sequence(rng, monkeypatch):
    def step(row, h, source):
        return ops.sequence_pool(ops.tanh(dense(source * ops.sequence_expand_as(h + row, source))), "average")

    def run(chosen):
        return scan(step, x[chosen], 64, statics=[source[chosen]])[1]

    dense, asked, empty = nn.Dense(64), [], memory.empty
    x, source = random_tensor(rng, [2] * 300, 64), random_tensor(rng, [50_000] + [3] * 299, 64)
    monkeypatch.setattr(
        memory, "empty", lambda *args: asked.append((array := empty(*args)).nbytes // len(array)) or array
    )
    assert_same_bits(run(slice(None))[1:], run(slice(1, None)))
    assert max(asked) < 4 * source.numpy().nbytes  # for each thread
