"""Running a recurrence forward and backward, and comparing it with plain NumPy one sequence at a time."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

import seqkit as sk
from seqkit import ops

LENGTHS = [2, 0, 4, 1, 4]  # unsorted, with a tie and an empty sequence


def normal(rng, shape, lengths=None, *, dtype=np.float64, device=None):
    """A tensor that wants a gradient. With `lengths`, `shape` is that of one row."""
    if lengths is not None:
        shape = (sum(lengths[-1] if lengths and isinstance(lengths[0], list) else lengths), *shape)
    data = (0.6 * rng.standard_normal(shape)).astype(dtype)
    return sk.LoDTensor(data, lengths, requires_grad=True, device=device)


def flatten(result):
    return [y for part in result for y in flatten(part)] if isinstance(result, tuple | list) else [result]


class Run(NamedTuple):
    outputs: list
    cotangents: list
    gradients: list


def differentiate(outputs, leaves, cotangents=None):
    """Backward from seeded random cotangents. A leaf that gets no gradient counts as getting zeros."""
    outputs, rng = flatten(outputs), np.random.default_rng(1)
    cotangents = cotangents or [rng.standard_normal(y.shape).astype(y.dtype) for y in outputs]
    for x in leaves:
        x.zero_grad()
    pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if y.dtype.kind == "f"]
    sum(ops.sum(y * sk.LoDTensor(dy, device=y.device)) for y, dy in pairs).backward()
    gradients = [np.zeros(x.shape, x.dtype) if x.grad is None else x.grad.numpy() for x in leaves]
    return Run([y.numpy() for y in outputs], cotangents, gradients)


def assert_close(got, expected, what=""):
    """For float64 results that differ only in the order of their sums."""
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-10, atol=1e-10, strict=True, err_msg=what)


def cut(array, levels):
    """One item per outermost sequence, as nested lists of arrays; without levels, the rows."""
    for lengths in reversed(levels):
        array = [array[start:stop] for start, stop in pairwise(np.cumsum([0, *lengths]))]
    return list(array)


def assert_matches_numpy(outputs, one_sequence, batch, shared):
    """Compare `outputs`, and the gradient of every input, with `one_sequence(*its parts of batch, **shared)`.

    That function returns a list of rows for each output. Its gradients are taken by central differences along a
    random direction, so no expected value comes from seqkit.
    """
    tensors = dict(enumerate(batch)) | shared
    values = {key: x.numpy() for key, x in tensors.items()}
    leaves = {key: x for key, x in tensors.items() if x.requires_grad}
    run = differentiate(outputs, list(leaves.values()))

    def evaluate(values):
        parts = [cut(values[i], x.recursive_sequence_lengths()) for i, x in enumerate(batch)]
        results = [one_sequence(*part, **{key: values[key] for key in shared}) for part in zip(*parts, strict=True)]
        return [np.array([row for rows in output for row in rows]) for output in zip(*results, strict=True)]

    def loss(values):
        pairs = zip(evaluate(values), run.cotangents, strict=True)
        return sum(np.vdot(y, dy) for y, dy in pairs if y.dtype.kind == "f")

    for number, (got, expected) in enumerate(zip(run.outputs, evaluate(values), strict=True)):
        assert_close(got, expected, f"output {number}")
    rng = np.random.default_rng(2)
    for key, gradient in zip(leaves, run.gradients, strict=True):
        direction = rng.standard_normal(gradient.shape)
        above, below = (loss(values | {key: values[key] + step * direction}) for step in (1e-6, -1e-6))
        got, slope = np.vdot(gradient, direction), (above - below) / 2e-6
        np.testing.assert_allclose(got, slope, rtol=1e-6, atol=1e-7, err_msg=f"the gradient of input {key}")


def scan(step, x, *inits, statics=(), **options):
    """`(outputs, finals)` of a block whose `step(row, *memories, *statics)` gives the next memories.

    All of them are outputs too. An init is a tensor, or a width for zeros.
    """
    rnn = sk.DynamicRNN(**options)
    with rnn.block():
        row = rnn.step_input(x)
        memories = [rnn.memory(shape=[init]) if isinstance(init, int) else rnn.memory(init=init) for init in inits]
        updates = flatten(step(row, *memories, *map(rnn.static_input, statics)))
        for memory, new in zip(memories, updates, strict=True):
            rnn.update_memory(memory, new)
        rnn.output(*updates)
    finals = tuple(map(rnn.final, memories))
    return rnn(), finals if len(finals) > 1 else finals[0]


def numpy_scan(step, rows, *state, reverse=False):
    """What `scan` gives for one sequence: each memory at every row, then each memory's last value."""
    states = []
    for row in rows[::-1] if reverse else rows:
        states.append(state := flatten(step(row, *state)))
    states = states[::-1] if reverse else states
    return [[each[i] for each in states] for i in range(len(state))] + [[last] for last in state]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=0):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardise(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)
