"""By default nn.LSTM, nn.GRU and nn.RNN compute what PyTorch computes."""

import numpy as np
import pytest

from recurrent.harness import differentiate, flatten, normal
from seqkit import nn

torch = pytest.importorskip("torch")

WIDTH, HIDDEN, LENGTHS = 3, 5, [3, 1, 6, 3, 2]


def in_our_layout(module, read):
    """`read(parameter)` for each of the module's parameters, by our names."""
    result = {}
    for index, parameters in enumerate(module.all_weights):
        weight_x, weight_h, bias_x, bias_h = (read(p).detach().numpy() for p in parameters)
        cell = {"weight_x": weight_x.T, "weight_h": weight_h.T, "bias": bias_x}
        if isinstance(module, torch.nn.GRU):
            cell["bias_n"] = bias_h[2 * HIDDEN :]
        result |= {f"cells.{index}.{name}": value for name, value in cell.items()}
    return result


def torch_module(kind, dtype, **options):
    """With zeros in the part of the second bias that merely adds to the first."""
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(WIDTH, HIDDEN, dtype=getattr(torch, dtype), **options)
    for *_, bias_h in module.all_weights:
        bias_h.data[: 2 * HIDDEN if kind == "GRU" else None] = 0
    return module


def torch_outputs(module, x, *state):
    rnn = torch.nn.utils.rnn
    parts = [part.reshape(len(LENGTHS), -1, HIDDEN).transpose(0, 1).contiguous() for part in state]
    packed = rnn.pack_sequence(x.split(LENGTHS), enforce_sorted=False)
    y, final = module(packed, parts[0] if len(parts) == 1 else tuple(parts) or None)
    padded = rnn.pad_packed_sequence(y, batch_first=True)[0]
    rows = torch.cat([sequence[:length] for sequence, length in zip(padded, LENGTHS, strict=True)])
    return [rows, *(part.transpose(0, 1).flatten(1) for part in flatten(final))]


@pytest.mark.parametrize(
    ("num_layers", "bidirectional", "given_state", "dtype"),
    [(1, False, False, "float64"), (3, False, True, "float64"), (2, True, True, "float64"), (2, True, True, "float32")],
)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_outputs_states_and_gradients(kind, num_layers, bidirectional, given_state, dtype, path, device, rng):
    module = torch_module(kind, dtype, num_layers=num_layers, bidirectional=bidirectional)
    layer = getattr(nn, kind)(HIDDEN, num_layers=num_layers, bidirectional=bidirectional, path=path)
    layer.load_state_dict(in_our_layout(module, lambda p: p))
    x = normal(rng, [WIDTH], LENGTHS, dtype=dtype, device=device)
    shape = len(LENGTHS), len(layer.cells) * HIDDEN
    state = [normal(rng, shape, dtype=dtype, device=device) for _ in range(given_state * (1 + (kind == "LSTM")))]
    outputs = layer.run(x, state[0] if len(state) == 1 else tuple(state) or None)
    ours = differentiate(outputs, [x, *state, *layer.parameters()])

    inputs = [torch.tensor(each.numpy(), requires_grad=True) for each in (x, *state)]
    ys = torch_outputs(module, *inputs)
    torch.autograd.backward(ys, [torch.tensor(dy) for dy in ours.cotangents])
    dws = in_our_layout(module, lambda p: p.grad)
    theirs = [y.detach().numpy() for y in ys] + [each.grad.numpy() for each in inputs]
    theirs += [dws[name] for name in layer.state_dict()]

    assert outputs[0].recursive_sequence_lengths() == [LENGTHS]
    bound = 1e-5 if dtype == "float32" else 1e-10
    for got, expected in zip(ours.outputs + ours.gradients, theirs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=bound, atol=bound, strict=True)
