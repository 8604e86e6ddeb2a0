"""The cells of benchmarks/zoo as models, and others whose shapes reach the corners of a back end's nests."""

import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np

import seqkit as sk
from seqkit import ops

_FOLDER = Path(__file__).resolve().parents[1] / "benchmarks" / "zoo"
_cells = types.SimpleNamespace(**runpy.run_path(str(_FOLDER / "cells.py")))
with mock.patch.dict(sys.modules, cells=_cells):
    runpy.run_path(str(_FOLDER / "more_cells.py"))
ZOO, Cell, DRAW = _cells.CELLS, _cells.Cell, _cells.DRAW


def model_of(cell):
    """A function of the cell's inputs and then its parameters, which gives its outputs and its last memories."""

    def model(*tensors):
        inputs, parameters = tensors[: len(cell.inputs)], tensors[len(cell.inputs) :]
        rnn = sk.DynamicRNN()
        with rnn.block():
            rows = [rnn.step_input(x) for x in inputs]
            old = [rnn.memory(shape=shape) for shape in cell.memories]
            *new, y = cell.step(ops, *old, *rows, *parameters)
            for pair in zip(old, new, strict=True):
                rnn.update_memory(*pair)
            rnn.output(y)
        results = rnn(), *map(rnn.final, old)
        assert "Left op by op: nothing" in rnn.explain()
        return results

    return model


def arguments_of(cell, lengths, rng, dtype=np.float32):
    inputs = [DRAW[kind](rng, (sum(lengths), *shape)).astype(dtype) for kind, shape in cell.inputs]
    parameters = [DRAW[kind](rng, shape).astype(dtype) for kind, shape in cell.parameters]
    return [sk.LoDTensor(x, [lengths], requires_grad=True) for x in inputs] + [
        sk.LoDTensor(each, requires_grad=True) for each in parameters
    ]


def delta(heads, k, v):
    inputs = [("unit", (heads, k))] * 2 + [("normal", (heads, v)), ("near one", (heads,)), ("fraction", (heads,))]
    return Cell(ZOO["delta"].step, [(heads, k, v)], inputs, (heads, v), [])


def mamba(channels, size):
    inputs = [("normal", (channels,)), ("fraction", (channels,)), ("normal", (size,)), ("normal", (size,))]
    return Cell(ZOO["mamba"].step, [(channels, size)], inputs, (channels,), [("negative", (channels, size))])


def every_axis(*shape):
    """Reductions of several kinds along each of three axes share a nest."""

    def step(xp, state, x):
        state = xp.tanh(0.5 * state + x)
        parts = [xp.sum(state, axis=1), xp.max(state, axis=2), xp.min(state, axis=3), xp.sum(state * x, axis=3)]
        y = xp.concat([xp.reshape(each, [-1, int(np.prod(each.shape[1:]))]) for each in parts])
        return state * xp.sigmoid(xp.mean(y, axis=1))[:, None, None, None], y

    return Cell(step, [shape], [("normal", shape)], None, [])


def fed_back(k, v):
    """A matrix state that is replayed, whose keys come from a product with the last read-out."""

    def step(xp, state, h, x, value, weight):
        key = xp.tanh(h @ weight + x)
        state = 0.9 * state + key[:, :, None] * value[:, None, :]
        h = xp.tanh(xp.sum(state * x[:, :, None], axis=1))
        return state, h, h

    return Cell(step, [(k, v), (v,)], [("unit", (k,)), ("normal", (v,))], (v,), [("small", (v, k))])


def with_an_untiled_output(heads, width):
    """Every tile computes part of the output, which only one may store."""

    def step(xp, state, x, gate):
        gate = xp.sigmoid(gate)
        return xp.tanh(gate[:, :, None] * state + x), gate

    return Cell(step, [(heads, width)], [("normal", (heads, width)), ("normal", (1,))], (1,), [])
