"""Update rules and gradient clipping."""

import copy
import pickle

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, optim
from support import assert_same_bits

RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.05}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
]
ROW = np.ones((1, 3), np.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_steps_match_pytorch(name, options, dtype, tolerance, device, rng):
    """One parameter sits some steps out, and the learning rate changes on the way."""
    torch = pytest.importorskip("torch")
    arrays = [rng.standard_normal(shape, dtype) for shape in [(5, 7), (3,), ()]]
    ours, theirs = [nn.Parameter(a, device=device) for a in arrays], [torch.tensor(a).requires_grad_() for a in arrays]
    optimizer, reference = getattr(optim, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)
    for step in range(8):
        optimizer.zero_grad(), reference.zero_grad()
        for a, b in list(zip(ours, theirs, strict=True))[step % 3 == 0 :]:
            cotangent = rng.standard_normal(a.shape, dtype)
            (a * a).backward(cotangent), (b * b).backward(torch.tensor(cotangent))
        if step == 4:
            optimizer.lr = reference.param_groups[0]["lr"] = optimizer.lr / 2
        optimizer.step(), reference.step()
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_pytorch(max_norm, device, rng):
    torch = pytest.importorskip("torch")
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(5, 7), (3,), (2,)]]
    ours, theirs = [nn.Parameter(a, device=device) for a in arrays], [torch.tensor(a).requires_grad_() for a in arrays]
    for a, b in zip(ours[:2], theirs[:2], strict=True):
        ops.sum(a * a).backward(), (b * b).sum().backward()
    norm, expected = optim.clip_grad_norm(ours, max_norm), torch.nn.utils.clip_grad_norm_(theirs, max_norm)
    assert float(norm) == pytest.approx(float(expected), rel=1e-6) and ours[2].grad is None
    for a, b in zip(ours[:2], theirs[:2], strict=True):
        np.testing.assert_allclose(a.grad.numpy(), b.grad.numpy(), rtol=1e-6, strict=True)


@pytest.mark.parametrize(("gradient", "clipped"), [([3e30, 4e30], [0.6, 0.8]), ([0, 0], [0, 0])])
def test_clipping_exploded_and_zero_gradients(gradient, clipped, device):
    parameter = nn.Parameter([1.0, 1.0], device=device)
    assert float(optim.clip_grad_norm(parameter, 1.0)) == 0
    parameter.backward(np.float32(gradient))
    assert float(optim.clip_grad_norm(parameter, 1.0)) == pytest.approx(np.hypot(*gradient))
    np.testing.assert_allclose(parameter.grad.numpy(), clipped, rtol=1e-6)


def test_adam_stays_finite_after_an_exploded_gradient(device):
    parameter = nn.Parameter([1.0], device=device)
    optimizer = optim.Adam(parameter)
    parameter.backward(np.float32([1e30]))
    optimizer.step(), optimizer.step()
    assert parameter.item() == pytest.approx(1, abs=2.1 * optimizer.lr)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: [m, m], nn.Sequential], ids=["layer", "twice", "nested"])
def test_parameters_made_later_are_updated_once(wrap):
    layer = nn.Dense(2)
    optimizer = optim.SGD(wrap(layer), lr=0.5)
    optimizer.step()
    ops.sum(layer(ROW)).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert layer.bias.numpy().tolist() == [-0.5, -0.5] and layer.bias.grad is None


def test_a_frozen_layer_does_not_even_decay():
    layer = nn.Dense(2)
    optimizer = optim.AdamW(layer)
    ops.sum(layer(ROW)).backward()
    optimizer.step()
    before = layer.freeze().weight.numpy().copy()
    optimizer.step()
    assert_same_bits(layer.weight.numpy(), before)


def test_training_continues_after_a_change_of_dtype():
    layer = nn.Dense(1)
    optimizer = optim.SGD(layer, lr=1, momentum=0.5)
    for dtype in (np.float32, np.float64):
        optimizer.zero_grad()
        layer.to(dtype=dtype)(ROW.astype(dtype)).backward()
        optimizer.step()
    assert_same_bits(layer.bias.numpy(), np.float64([-2.5]))


def test_backward_after_a_step_raises():
    layer = nn.Dense(1)
    loss = layer(ROW)
    loss.backward()
    optim.Adam(layer).step()
    with pytest.raises(ValueError, match="changed"):
        loss.backward()


BAD = {
    "lr": (lambda: optim.SGD(nn.Dense(1), lr=-1), ValueError),
    "betas": (lambda: optim.Adam(nn.Dense(1), betas=(0.9, 1)), ValueError),
    "max_norm": (lambda: optim.clip_grad_norm(nn.Dense(1), -1), ValueError),
    "Parameter": (lambda: optim.Adam([sk.LoDTensor(ROW, requires_grad=True)]), TypeError),
    "empty": (lambda: optim.Adam(list(nn.Dense(1).parameters())), ValueError),
}


@pytest.mark.parametrize("word", BAD)
def test_bad_argument_is_refused(word):
    call, error = BAD[word]
    with pytest.raises(error, match=word):
        call()


@pytest.mark.parametrize(("gradient", "clipped"), [([1e38, 0], [0.25, 0]), ([3e38, 3e38], [32**-0.5] * 2)])
def test_clipping_at_the_edge_of_float32(gradient, clipped, device):
    parameter = nn.Parameter([0.0, 0.0], device=device)
    parameter.grad = gradient
    assert optim.clip_grad_norm(parameter, 0.25).item() == pytest.approx(np.hypot(*gradient))
    np.testing.assert_allclose(parameter.grad.numpy(), clipped, rtol=1e-6)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))], ids=["copy", "pickle"])
def test_a_copy_keeps_its_moments(twin, device):
    def step(weight, optimizer):
        weight.grad = weight * weight
        optimizer.step()
        return weight.numpy().tolist()

    step(*(original := (weight := nn.Parameter([1.0, -2.0], device=device), optim.Adam(weight, lr=0.5))))
    assert step(*twin(original)) == step(*original)


EXTREME_RULES = [("AdamW", {"lr": 1.0, "weight_decay": 1.0}), ("AdamW", {"lr": 1.0, "weight_decay": 1.5})]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "options"), RULES + EXTREME_RULES, ids=str)
def test_an_infinite_entry_is_a_constant_that_leaves_no_trace(name, options, dtype, device):
    mixed, finite = (nn.Parameter(dtype(values), device=device) for values in ([2, -np.inf, np.inf], [2, 5, 5]))
    optimizer = getattr(optim, name)([mixed, finite], **options)
    for _ in range(3):
        mixed.grad, finite.grad = [1, 0, np.nan], [1, 0, 0]
        optimizer.step()
    assert mixed.numpy().tolist() == [finite.numpy()[0], -np.inf, np.inf]
    mixed.assign([0, 0, 0])
    mixed.grad = [0, 0, 0]
    optimizer.step()
    assert mixed.numpy()[1:].tolist() == [0, 0]


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_a_crf_trains_with_forbidden_moves_and_clipping(name, options, device, rng):
    x = sk.LoDTensor(rng.standard_normal((4, 3), np.float32), [4], device=device)
    tags = sk.LoDTensor([1, 2, 0, 0], [4], device=device)
    crf, forbidden = nn.CRF().setup(x), np.zeros((5, 3), bool)
    forbidden[0, 2] = forbidden[1, 1] = forbidden[2, 2] = True  # a start, a stop and a move
    crf.transition.assign(np.where(forbidden, -np.inf, 0))
    optimizer, first_loss = getattr(optim, name)(crf, **options), crf(x, tags).item()
    for _ in range(3):
        optimizer.zero_grad()
        crf(x, tags).backward()
        assert np.isfinite(optim.clip_grad_norm(crf, 0.5).item())
        optimizer.step()
    scores = crf.transition.numpy()
    assert (scores[forbidden] == -np.inf).all() and np.isfinite(scores[~forbidden]).all()
    assert crf(x, tags).item() < first_loss
