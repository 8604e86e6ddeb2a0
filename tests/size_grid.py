"""The cells, sizes and row counts on which two ways of running a recurrence are compared."""

import numpy as np

from seqkit import nn

_PLAIN = (1, 10, 64, 128, 256, 512), (1, 5, 20, 100, 128)
_GATED = (32, 64, 128, 256, 512), (1, 5, 100, 500)
_RELU_LSTM = {"peepholes": True, "candidate_activation": "relu", "cell_activation": "sigmoid"}

# name: layer, its options, hidden sizes, total rows
CELLS = {
    "rnn": (nn.RNN, {}, *_PLAIN),
    "gru": (nn.GRU, {}, *_GATED),
    "gru_sigmoid": (nn.GRU, {"candidate_activation": "sigmoid"}, *_GATED),
    "lstm": (nn.LSTM, {}, *_GATED),
    "lstm_peephole_relu": (nn.LSTM, _RELU_LSTM, *_GATED),
}
GRID = [(cell, size) for cell, (_, _, sizes, _) in CELLS.items() for size in sizes]


def make_layer(cell, size, **options):
    layer, own_options, _, _ = CELLS[cell]
    return layer(size, **own_options, **options)


def random_cut(rng, rows):
    """Lengths that add up to `rows`. The number of sequences is log-uniform, so that long ones are common too."""
    count = round(rows ** rng.random())
    cuts = np.sort(rng.choice(np.arange(1, rows), count - 1, replace=False))
    return np.diff([0, *cuts, rows]).tolist()


def batches(cell, size, reverse):
    """The lengths of one batch for each of the cell's row counts; the same at every call."""
    rng = np.random.default_rng([list(CELLS).index(cell), size, reverse])
    return [random_cut(rng, rows) for rows in CELLS[cell][3]]
