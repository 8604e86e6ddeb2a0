"""Before anything is timed: seqkit, given PyTorch's weights, must give PyTorch's outputs and input gradients."""

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence

import seqkit as sk
from ours import make_model
from peers import CUSTOM, torch_layers, torch_norm_lstm


def _weights(cell, layers):
    if cell == CUSTOM:
        wx, wh, norm = layers
        named = {"dense.weight": wx.weight.T, "dense.weight_1": wh.weight.T, "dense.bias": wx.bias}
        return named | {"norm.weight": norm.weight, "norm.bias": norm.bias}
    named = {"weight_x": layers.weight_ih_l0.T, "weight_h": layers.weight_hh_l0.T}
    recurrent = layers.bias_hh_l0.clone()
    if cell == "gru":
        named["bias_n"] = layers.bias_hh_l0[-layers.hidden_size :]
        recurrent[-layers.hidden_size :] = 0
    return {f"cells.0.{name}": value for name, value in (named | {"bias": layers.bias_ih_l0 + recurrent}).items()}


def verify(cell, workload, device):
    torch.manual_seed(0)
    lengths, (d, h) = workload["batches"][0], (workload["input"], workload["hidden"])
    layers, rows = torch_layers(cell, d, h), torch.randn(sum(lengths), d, requires_grad=True)
    packed = pack_sequence(rows.split(lengths), enforce_sorted=False)
    order = pack_sequence(torch.arange(len(rows)).split(lengths), enforce_sorted=False).data.argsort()
    expected = (torch_norm_lstm(layers, packed) if cell == CUSTOM else layers(packed)[0].data)[order]
    expected.backward(cotangent := torch.randn(expected.shape))

    model, x = make_model(cell, h), sk.LoDTensor(rows.detach().numpy(), [lengths], requires_grad=True, device=device)
    model.load_state_dict({name: value.detach().numpy() for name, value in _weights(cell, layers).items()})
    (y := model(x)).backward(cotangent.numpy())
    for got, wanted in ((y, expected), (x.grad, rows.grad)):
        np.testing.assert_allclose(got.numpy(), wanted.detach().numpy(), rtol=1e-4, atol=1e-4)
