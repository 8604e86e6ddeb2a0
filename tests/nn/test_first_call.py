"""Threads that make a shared model's first call together."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import seqkit as sk
from seqkit import nn
from support import assert_same_bits, random_tensor

THREADS = 4


class Grown(nn.Layer):
    def build(self, shape):
        self.inner = nn.Dense(8).setup(shape)

    def forward(self, x):
        return self.inner(x)


def make():
    return nn.Sequential(nn.LSTM(64, bidirectional=True), Grown(), nn.LayerNorm(), nn.Dense(16))


@pytest.fixture
def together():
    """Runs a function in several threads that start at once and are switched as often as can be."""
    interval, barrier = sys.getswitchinterval(), threading.Barrier(THREADS)
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(THREADS) as pool:
        yield lambda function, x: list(pool.map(lambda _: (barrier.wait(60), function(x))[1], range(THREADS)))
    sys.setswitchinterval(interval)


def test_all_get_what_one_thread_would(together, rng):
    x = random_tensor(rng, [5, 3], 32)
    expected = make()(x)
    for _ in range(15):
        sk.seed(0)
        for y in together(make(), x):
            assert_same_bits(y, expected)


def test_setting_up_together_leaves_the_mode_alone(together):
    for _ in range(10):
        together((model := make()).setup, [32])
        assert model.training and model[1].inner.training


def test_a_forward_pass_may_itself_use_threads(together):
    class Ensemble(nn.Layer):
        def __init__(self):
            self.member = nn.Dense(2)

        def forward(self, x):
            return tuple(together(self.member, x))

    assert Ensemble().setup([3]).output_shapes == [(2,)] * THREADS


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_is_forked_during_a_build_can_build():
    started = threading.Event()

    class Slow(Grown):
        def build(self, shape):
            started.set()
            threading.Event().wait(0.2)  # so that the fork is asked for meanwhile
            super().build(shape)

    thread = threading.Thread(target=(layer := Slow()).setup, args=[[3]])
    thread.start()
    started.wait(60)
    child = multiprocessing.get_context("fork").Process(target=layer.setup, args=[[3]], daemon=True)
    child.start()
    child.join(60), thread.join(60)
    assert child.exitcode == 0
