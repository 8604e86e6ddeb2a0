"""Threads, ours and the caller's, never change a result."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkit as sk
from seqkit import ops
from support import assert_same_bits


def results(_=None):
    """Of a computation large enough to be shared between threads."""
    rng = np.random.default_rng(0)
    x = sk.LoDTensor(rng.standard_normal((3001, 130), np.float32), [1000, 0, 1, 2000], requires_grad=True)
    weight = sk.LoDTensor(rng.standard_normal((130, 150), np.float32) / 10, requires_grad=True)
    y = ops.sequence_softmax(ops.log_softmax(ops.tanh(x @ weight)))
    loss = ops.sum(y * y)
    loss.backward()
    return np.concatenate([each.numpy().ravel() for each in (y, loss, x.grad, weight.grad)])


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_number_of_threads_changes_no_bit(count):
    expected = results()
    sk.set_num_threads(count)
    try:
        assert_same_bits(results(), expected)
    finally:
        sk.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())


def test_concurrent_callers_get_the_same_bits_and_their_own_no_grad():
    expected = results()
    with sk.no_grad(), ThreadPoolExecutor(4) as pool:
        for got in pool.map(results, range(4)):
            assert_same_bits(got, expected)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError)])
def test_bad_thread_count_is_refused(count, error):
    with pytest.raises(error, match="set_num_threads"):
        sk.set_num_threads(count)
