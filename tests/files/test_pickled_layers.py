"""Layers that an earlier release pickled."""

import pickle
from pathlib import Path

import numpy as np

from seqkit import nn, ops

RECURRENT = Path(__file__).parent / "version-1" / "recurrent.pickle"
"""An input; an LSTM, a GRU and a Recurrent, each with its output; and a GRU that was never called."""


def test_recurrent_layers_compute_what_they_did_and_train():
    x, called, _ = pickle.loads(RECURRENT.read_bytes())
    assert [type(layer) for layer, _ in called] == [nn.LSTM, nn.GRU, nn.Recurrent]
    for layer, expected in called:
        np.testing.assert_allclose(y := layer.run(x)[0], expected, rtol=1e-12)  # another processor rounds differently
        ops.sum(y).backward()
        assert all(parameter.grad.numpy().any() for parameter in layer.parameters())
        assert "Fused" in layer.explain()
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x), y)


def test_a_recurrent_layer_that_was_not_built_still_builds():
    x, _, layer = pickle.loads(RECURRENT.read_bytes())
    assert layer(x).shape == (4, 2)
    assert list(layer.state_dict()) == ["cells.0.weight_x", "cells.0.weight_h", "cells.0.bias", "cells.0.bias_n"]
