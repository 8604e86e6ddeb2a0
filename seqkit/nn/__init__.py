"""Layers. None is told its input size or its batch size."""

from .._core.parameter import Parameter
from ._basic import Dense, Dropout, Embedding, LayerNorm, Sequential
from ._cells import GRUCell, LSTMCell, RNNCell
from ._layer import Layer
from ._recurrent import GRU, LSTM, RNN, Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Dense",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "Parameter",
    "RNNCell",
    "Recurrent",
    "Sequential",
]
