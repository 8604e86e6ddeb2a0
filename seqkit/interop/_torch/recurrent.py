"""A recurrent layer behind the calling convention of `torch.nn.LSTM`, `GRU` and `RNN`."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ..._core import lod
from ..._core.errors import bad_type, bad_value
from ..._core.nested import replaced
from .layers import convert
from .module import Wrapper
from .ragged import Form, Rows, undress

_SETTINGS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional", "proj_size")


class Replacement(Wrapper):
    """See `sk.interop.accelerate`."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.RNNBase):
            raise bad_type(f"accelerate takes a torch.nn.LSTM, GRU or RNN, not a {type(module).__name__}.")
        super().__init__(convert(module))
        for name in _SETTINGS:
            setattr(self, name, getattr(module, name))
        self.to(module.weight_ih_l0.device)

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake. There is nothing to do."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        layer: Any = self.seqkit_layer
        layer.dropout = self.dropout  # which PyTorch's layers read at each call
        dense = not isinstance(input, PackedSequence) and not input.is_nested
        rows = self._rows_of_dense(input) if dense else undress(input)
        cells, count = self.num_layers * (1 + self.bidirectional), rows.form.lod.levels[0].count
        shape = (cells, self.hidden_size) if dense and input.ndim == 2 else (cells, count, self.hidden_size)

        def ours(state: Any) -> Any:
            if state.shape != shape:
                raise bad_value(f"for this input an initial state must be {shape}, not {tuple(state.shape)}.")
            return state.reshape(cells, count, self.hidden_size).transpose(0, 1).flatten(1)

        def theirs(state: Any) -> Any:
            by_cell = state.view(count, cells, self.hidden_size).transpose(0, 1).view(shape)
            return by_cell.clone(memory_format=torch.contiguous_format)

        y, state = self.run(rows, replaced(hx, torch.Tensor, ours))
        return y, replaced(state, torch.Tensor, theirs)

    def _rows_of_dense(self, x: Any) -> Rows:
        if x.ndim not in (2, 3):
            raise bad_value(f"a recurrent layer takes a tensor of two or three axes, not {tuple(x.shape)}.")
        outer, by_time = x.shape[:-1], x.ndim == 3 and not self.batch_first
        count, steps = (1, *outer) if x.ndim == 2 else outer[::-1] if by_time else outer
        places = np.arange(steps * count).reshape(steps, count).T.ravel() if by_time and count > 1 else None
        structure = lod.from_lengths([np.full(count, steps)], (count * steps,))
        return Rows(x.flatten(0, -2), Form(lod=structure, dress=lambda y: y.unflatten(0, outer), places=places))
