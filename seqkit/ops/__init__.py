"""Functions on LoDTensors. Each works eagerly and, if it keeps sequences apart, in a DynamicRNN block."""

from . import _methods as _methods
from ._indexing import embedding, take_along_axis, top_k
from ._matmul import matmul
from ._pointwise import absolute as abs
from ._pointwise import (
    bernoulli_like,
    clip,
    exp,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    softplus,
    sqrt,
    tanh,
    where,
    zeros_like,
)
from ._recurrent import dynamic_gru, dynamic_lstm
from ._reduce import argmax, cross_entropy, log_softmax, logsumexp, max, mean, mse, softmax, sum
from ._sequence import sequence_expand_as, sequence_pool, sequence_softmax
from ._shape import concat, reshape, split, stack, transpose

__all__ = [
    "abs",
    "argmax",
    "bernoulli_like",
    "clip",
    "concat",
    "cross_entropy",
    "dynamic_gru",
    "dynamic_lstm",
    "embedding",
    "exp",
    "log",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "minimum",
    "mse",
    "relu",
    "reshape",
    "sequence_expand_as",
    "sequence_pool",
    "sequence_softmax",
    "sigmoid",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "sum",
    "take_along_axis",
    "tanh",
    "top_k",
    "transpose",
    "where",
    "zeros_like",
]
