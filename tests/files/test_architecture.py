"""A file does not load into a model that computes something else from the same shapes, and loads into any other."""

import inspect

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from seqkit._files import architecture

ROWS, IMAGES = [4], [2, 6, 6]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def after_dense(*steps):
    return nn.Sequential(nn.Dense(4), *steps)


def after_conv(*steps):
    return nn.Sequential(nn.Conv2D(2, 1), *steps)


def repeating(step):
    layers = nn.Dense(4), nn.Dense(4)
    return nn.Sequential(*layers, layers[step])


class MyLSTM(nn.LSTM):
    pass


class Holder(nn.Layer):
    def __init__(self, **layers):
        vars(self).update(layers)

    def forward(self, x):
        return self.main(x)


class Renamed(Holder):
    pass


class MyDense(nn.Layer):
    def build(self, shape):
        self.add_parameter("weight", (*shape, 4)), self.add_parameter("bias", 4)


DIFFERENT = {
    "layers or directions": lambda: (nn.LSTM(4, num_layers=2), nn.LSTM(4, bidirectional=True), ROWS, "directions"),
    "reverse": lambda: (nn.GRU(4), nn.GRU(4, reverse=True), ROWS, "directions"),
    "subclass": lambda: (MyLSTM(4), MyLSTM(4, reverse=True), ROWS, "directions"),
    "in a user's layer": lambda: (Holder(main=nn.RNN(4)), Holder(main=nn.RNN(4, reverse=True)), ROWS, "main has"),
    "kind of cell": lambda: (nn.LSTM(1), nn.RNN(4), ROWS, "weight_h"),
    "RNN": lambda: (nn.RNN(4), nn.RNN(4, activation="relu"), ROWS, "cells.0 has activation 'tanh'"),
    "GRU": lambda: (nn.GRU(4), nn.GRU(4, gate_activation="tanh"), ROWS, "gate_activation"),
    "LSTM": lambda: (nn.LSTM(4), nn.LSTM(4, cell_activation="relu"), ROWS, "cell_activation"),
    "Dense": lambda: (nn.Dense(4), nn.Dense(4, "relu"), ROWS, "activation"),
    "class": lambda: (nn.Dense(4), nn.SequenceConv(4, 1), ROWS, "class 'Dense'"),
    "causal": lambda: (nn.SequenceConv(4), nn.SequenceConv(4, padding_start=-2), ROWS, "padding_start"),
    "epsilon": lambda: (nn.LayerNorm(), nn.LayerNorm(0.1), ROWS, "epsilon"),
    "stride": lambda: (nn.Conv2D(2, 3), nn.Conv2D(2, 3, stride=2), IMAGES, "stride"),
    "pool": lambda: (after_conv(nn.Pool2D("max", 2)), after_conv(nn.Pool2D("average", 2)), IMAGES, "kind"),
    "whole pool": lambda: (after_conv(nn.Pool2D("max")), after_conv(nn.Pool2D("max", 2)), IMAGES, "size"),
    "axis": lambda: (after_conv(nn.Softmax(1)), after_conv(nn.Softmax()), IMAGES, "axis"),
    "step": lambda: (after_dense(nn.Activation("relu")), after_dense(nn.Activation("tanh")), ROWS, "name"),
    "op as a step": lambda: (after_dense(ops.gelu), after_dense(ops.silu), ROWS, "name 'gelu'"),
    "op for a layer": lambda: (after_dense(nn.Activation("relu")), after_dense(ops.tanh), ROWS, "name 'relu'"),
    "repeated step": lambda: (repeating(0), repeating(1), ROWS, "repeats"),
    "dropped step": lambda: (after_dense(nn.Softmax()), after_dense(nn.Dropout(0.1)), ROWS, "2 steps"),
    "added function": lambda: (after_dense(), after_dense(ops.tanh), ROWS, "1 steps"),
}
ALIKE = {
    "dropout and path": lambda: (nn.GRU(4, num_layers=2), nn.GRU(4, num_layers=2, dropout=0.5, path="batch").eval()),
    "spelt out": lambda: (nn.LSTM(4), nn.Recurrent(lambda: nn.LSTMCell(4))),
    "subclass": lambda: (nn.LSTM(4), MyLSTM(4).freeze()),
    "renamed class": lambda: (Holder(main=nn.Dense(4)), Renamed(main=nn.Dense(4))),
    "own class": lambda: (nn.Dense(4), MyDense()),
    "renamed activation": lambda: (Holder(main=nn.Dense(4), f=nn.Softmax()), Holder(main=nn.Dense(4), g=nn.Softmax())),
    "no activation": lambda: (nn.Dense(4), nn.Dense(4, "identity")),
    "centred": lambda: (nn.SequenceConv(4), nn.SequenceConv(4, padding_start=-1)),
    "epsilon in float32": lambda: (nn.LayerNorm(float(np.float32(1e-5))), nn.LayerNorm(1e-5)),
    "momentum": lambda: (nn.BatchNorm(), nn.BatchNorm(0.5)),
    "initial slope": lambda: (nn.PReLU(), nn.PReLU(slope=0.1)),
    "axis from the back": lambda: (after_dense(nn.Softmax(1)), after_dense(nn.Softmax(-1))),
    "function for a step": lambda: (after_dense(nn.Activation("relu")), after_dense(ops.relu)),
    "dropout removed": lambda: (
        after_dense(nn.Dropout(0.5), nn.Activation("relu"), nn.Softmax()),
        after_dense(nn.Activation("relu"), nn.Softmax()),
    ),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_another_architecture_is_refused(case, file):
    saved, other, shape, words = DIFFERENT[case]()
    sk.save(file, saved.setup(shape))
    with pytest.raises(ValueError, match=words):
        sk.load(file, other)
    assert other.parameters() == []


@pytest.mark.parametrize("case", ALIKE)
def test_a_harmless_difference_is_not(case, file):
    saved, other = ALIKE[case]()
    sk.save(file, saved.setup(ROWS))
    assert not sk.load(file, other)
    np.testing.assert_equal(other.state_dict(), saved.state_dict())


def test_without_strict_the_difference_is_returned(file):
    sk.save(file, saved := nn.GRU(4).setup(ROWS))
    skipped = sk.load(file, other := nn.GRU(4, reverse=True), strict=False)
    assert skipped.different == ["the model has directions ['forward'] in the file, but ['reverse'] here"]
    np.testing.assert_equal(other.state_dict(), saved.state_dict())


def test_an_option_may_hold_what_json_cannot(file):
    layer, norm = nn.Dense(4).setup(ROWS), nn.LayerNorm().setup(ROWS)
    layer.activation, norm.epsilon = ops.tanh, np.float32(0.5)
    sk.save(file, [layer, norm])
    assert not sk.load(file, [nn.Dense(4), nn.LayerNorm(0.5)])


def test_every_layer_has_a_record():
    layers = [kind for name in nn.__all__ if inspect.isclass(kind := getattr(nn, name)) and issubclass(kind, nn.Layer)]
    assert {kind for kind in layers if not issubclass(kind, tuple(architecture.OPTIONS))} == {nn.Dropout, nn.Layer}
