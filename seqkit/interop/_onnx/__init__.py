"""ONNX. This file has the public functions; `writer` and `reader` import onnx."""

from typing import Any

from ..._core.extras import require
from ..._files.atomic import PathLike, checked_path, replace_file


def to_onnx(layer: Any, path: PathLike, *, initial_states: bool = False) -> None:
    """Write an LSTM, GRU or RNN, or a Sequential of those and Embedding, Dense, LayerNorm, activations and Dropout.

    The graph computes what the layer does in `eval()` mode, on padded batches. It takes `x [steps, batch, D]`, or
    int64 ids `[steps, batch]`, and int32 `sequence_lens [batch]`. It gives `y [steps, batch, ...]` and the final states
    `h` and `c`, each `[layers * directions, batch, H]`. With `initial_states` it also takes `initial_h` and
    `initial_c`. In a Sequential, the names of states start with their layer's, as in `layers.1.h`.
    """
    require("to_onnx", "onnx", "onnx")
    from .writer import model_of

    replace_file(checked_path("to_onnx", path), model_of(layer, initial_states).SerializeToString())


def from_onnx(path: PathLike) -> Any:
    """An ordinary LSTM, GRU or RNN from an ONNX file; or a Sequential, if the graph chains more kinds of layer.

    The layer takes `[rows, D]`, or ids `[rows]`, whose LoD stands for `sequence_lens`. Initial states go to
    `layer.run`. An operator or attribute that seqkit lacks raises a ValueError that names it.
    """
    require("from_onnx", "onnx", "onnx")
    from .reader import layer_in

    return layer_in(checked_path("from_onnx", path))
