"""Dense, Embedding, LayerNorm, Dropout and Sequential."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, optim
from support import assert_same_bits

LENGTHS = [4, 0, 9, 1]


def _dense(F, p, *xs):
    return sum(x @ p[f"weight_{i}" if i else "weight"] for i, x in enumerate(xs)) + p.get("bias", 0)


def _stack(F, p, x):
    hidden = F.linear(x, p["layers.0.weight"].T, p["layers.0.bias"]).relu()
    return F.layer_norm(hidden, [6], p["layers.1.weight"], p["layers.1.bias"]).tanh()


LAYERS = {  # the layer, the row shapes of its inputs (None for ids), and the same in torch.nn.functional
    "Dense": (lambda: nn.Dense(70), [(33,)], _dense),
    "Dense, no bias": (lambda: nn.Dense(1, bias=False), [(3,)], _dense),
    "Dense, 3-d": (lambda: nn.Dense(4), [(2, 3)], _dense),
    "Dense, three inputs": (lambda: nn.Dense(4, "sigmoid"), [(3,), (1,), (5,)], lambda *a: _dense(*a).sigmoid()),
    "Embedding": (lambda: nn.Embedding(5, 3), [None], lambda F, p, ids: F.embedding(ids, p["weight"])),
    "LayerNorm": (nn.LayerNorm, [(37,)], lambda F, p, x: F.layer_norm(x, [37], **p)),
    "LayerNorm, 3-d": (lambda: nn.LayerNorm(0.1), [(2, 3)], lambda F, p, x: F.layer_norm(x, [3], **p, eps=0.1)),
    "Sequential": (lambda: nn.Sequential(nn.Dense(6, "relu"), nn.LayerNorm(), ops.tanh), [(3,)], _stack),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(("make", "shapes", "reference"), LAYERS.values(), ids=LAYERS)
def test_outputs_and_gradients_match_pytorch(make, shapes, reference, dtype, tolerance, device, rng):
    torch, rows = pytest.importorskip("torch"), sum(LENGTHS)
    arrays = [rng.standard_normal((rows, *s), dtype) if s else rng.integers(4, size=rows) for s in shapes]
    ours = [sk.LoDTensor(a, LENGTHS, requires_grad=a.dtype == dtype, device=device) for a in arrays]
    theirs = [torch.tensor(a, requires_grad=a.dtype == dtype) for a in arrays]
    layer = make().to(device, dtype).setup(*ours)
    layer.load_state_dict({name: rng.standard_normal(p.shape) for name, p in layer.state_dict().items()})
    parameters = {name: torch.tensor(values, requires_grad=True) for name, values in layer.state_dict().items()}
    y, expected = layer(*ours), reference(torch.nn.functional, parameters, *theirs)
    cotangent = rng.standard_normal(y.shape, dtype)
    y.backward(cotangent), expected.backward(torch.tensor(cotangent))
    assert y.recursive_sequence_lengths() == [LENGTHS]
    pairs = zip(ours + layer.parameters(), [*theirs, *parameters.values()], strict=True)
    for a, b in [(y, expected.detach())] + [(a.grad, b.grad) for a, b in pairs if b.requires_grad]:
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=tolerance, atol=tolerance, strict=True)


def test_layer_norm_survives_a_large_mean_and_a_constant_row(device):
    y = nn.LayerNorm()(sk.LoDTensor([[9999.0, 10001.0], [5.0, 5.0]], device=device))
    np.testing.assert_allclose(y.numpy(), [[-1, 1], [0, 0]], rtol=1e-5)


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_dropout_scales_what_it_keeps_and_backward_uses_the_same_mask(p, device):
    x, layer = sk.LoDTensor(np.ones((200, 50)), [150, 50], requires_grad=True, device=device), nn.Dropout(p)
    y = layer(x)
    ops.sum(y).backward()
    kept = y.numpy() != 0
    assert kept.mean() == pytest.approx(1 - p, abs=4 * np.sqrt(p * (1 - p) / kept.size))
    np.testing.assert_allclose(y.numpy() * (1 - p), kept, rtol=1e-15)
    assert_same_bits(x.grad.numpy(), y.numpy())
    assert_same_bits(layer.eval()(x).numpy(), x.numpy())


def test_dropout_per_sequence_shares_one_mask_between_rows(device):
    y = nn.Dropout(0.5, per_sequence=True)(sk.LoDTensor(np.ones((7, 64)), [3, 4], device=device))
    assert [len(np.unique(rows, axis=0)) for rows in (*y.to_sequences(), y.numpy())] == [1, 1, 2]


def test_a_trained_mlp_gives_a_row_the_same_bits_alone_as_in_a_batch(device, rng):
    x, target = (sk.LoDTensor(rng.standard_normal((3, n), np.float32), device=device) for n in (10, 1))
    model = nn.Sequential(nn.Dense(100, "relu"), nn.Dense(100, "relu"), nn.Dense(1))
    optimizer = optim.Adam(model)
    for _ in range(100):
        optimizer.zero_grad()
        ops.mean(ops.mse(model(x), target)).backward()
        optimizer.step()
    together = model(x).numpy()
    np.testing.assert_allclose(together, target.numpy(), atol=0.05)
    with sk.no_grad():
        for row in range(3):
            assert_same_bits(model(x[row : row + 1]).numpy(), together[row : row + 1])


ROW = np.ones((1, 3), np.float32)
BAD = {
    "no units": (lambda: nn.Dense(0), ValueError, "units"),
    "another width": (lambda: nn.Dense(2).setup([4])(ROW), ValueError, "set up for"),
    "another count": (lambda: nn.Dense(2).setup([3])(ROW, ROW), ValueError, "1 inputs"),
    "a list of inputs": (lambda: nn.Dense(2)([sk.LoDTensor(ROW)] * 2), ValueError, "separate arguments"),
    "unequal rows": (lambda: nn.Dense(2)(ROW.repeat(2, 0), ROW.repeat(3, 0)), ValueError, r"\[3, 2\]"),
    "a row axis in a sample": (lambda: nn.Dense(2).setup([-1, 3]), ValueError, "row axis"),
    "norm, another width": (lambda: nn.LayerNorm().setup([1])(ROW), ValueError, "LayerNorm"),
    "id": (lambda: nn.Embedding(3, 2)(np.array([3])), IndexError, "3"),
    "p": (lambda: nn.Dropout(1.1), ValueError, "Dropout"),
    "a list of layers": (lambda: nn.Sequential([nn.Dense(1)]), TypeError, "separate arguments"),
    "integer parameters": (lambda: nn.Dense(1).to(dtype="int32"), TypeError, "int32"),
    "unknown device": (lambda: nn.Dense(1).to("abacus"), ValueError, "abacus"),
}


@pytest.mark.parametrize(("call", "error", "words"), BAD.values(), ids=BAD)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
