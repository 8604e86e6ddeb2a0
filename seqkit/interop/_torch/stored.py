"""Weights that `accelerate` once kept under seqkit's names, and that users' files still hold."""

import torch
from torch import Tensor
from torch.nn import RNNBase


def rename_weights(module: RNNBase, tensors: dict[str, Tensor], prefix: str = "") -> None:
    """Put PyTorch's name and layout in place of each `cells.N.name` in `tensors`. Gradients flow through."""
    directions = 1 + module.bidirectional
    for i in range(module.num_layers * directions):
        ours, suffix = f"{prefix}cells.{i}.", f"_l{i // directions}{'_reverse' if i % directions else ''}"
        for name, theirs in (("weight_x", "weight_ih"), ("weight_h", "weight_hh")):
            if ours + name in tensors:
                tensors[prefix + theirs + suffix] = tensors.pop(ours + name).T.contiguous()
        if ours + "bias" in tensors:
            bias = tensors[f"{prefix}bias_ih{suffix}"] = tensors.pop(ours + "bias")
            if module.mode != "GRU":
                tensors[f"{prefix}bias_hh{suffix}"] = torch.zeros_like(bias)
        if module.mode == "GRU" and ours + "bias_n" in tensors:
            candidate = tensors.pop(ours + "bias_n")
            tensors[f"{prefix}bias_hh{suffix}"] = torch.nn.functional.pad(candidate, (2 * len(candidate), 0))
