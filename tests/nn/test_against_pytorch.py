"""Layers beside their PyTorch counterparts, forward and backward, with the same parameters."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn

torch = pytest.importorskip("torch")
F = torch.nn.functional
IMAGE = (3, 7, 6)


def conv(filters, kernel, shape=IMAGE, **options):
    geometry = {key: value for key, value in options.items() if key != "bias"}
    return lambda: nn.Conv2D(filters, kernel, **options), lambda x, **p: F.conv2d(x, **p, **geometry), [shape]


def pool(kind, *geometry):
    function = {"max": F.max_pool2d, "average": F.avg_pool2d}[kind]
    return lambda: nn.Pool2D(kind, *geometry), lambda x: function(x, *geometry), [IMAGE]


def batch_norm(shape):
    return nn.BatchNorm, lambda x, **p: F.batch_norm(x, None, None, **p, training=True), [shape]


def attention(query, source, score, **p):
    """For the three sequences of LENGTHS, with a query for each row."""
    contexts = []
    for q, s in zip(query.split(LENGTHS), source.split(LENGTHS), strict=True):
        keys, queries = (s @ p["key.weight"])[None], (q @ p["query.weight"] + p["query.bias"])[:, None]
        contexts.append(score(keys, queries, p).softmax(1) @ s)
    return torch.cat(contexts)


def sequence_conv(x, weight, bias):
    filters = weight.reshape(3, 4, -1).permute(2, 1, 0)
    return torch.cat([F.conv1d(F.pad(s.T, (2, 0)), filters, bias).T for s in x.split(LENGTHS) if len(s)]).tanh()


LENGTHS = [2, 0, 3]
CASES = {
    "add": (nn.Add, lambda a, b, c: a + b + c, [IMAGE] * 3),
    "add one": (nn.Add, lambda a: a * 1, [(2,)]),
    "concat": (nn.Concat, lambda *xs: torch.cat(xs, -1), [(2,), (1,), (3,)]),
    "concat channels": (lambda: nn.Concat(1), lambda *xs: torch.cat(xs, 1), [IMAGE, (1, 7, 6)]),
    "flatten": (nn.Flatten, lambda x: x.flatten(1), [IMAGE]),
    **{
        name: (lambda name=name: nn.Activation(name), getattr(F, name), [(5,)])
        for name in ("relu", "leaky_relu", "sigmoid", "softplus", "tanh")
    },
    "leaky_relu 0.2": (lambda: nn.Activation("leaky_relu", 0.2), lambda x: F.leaky_relu(x, 0.2), [(5,)]),
    "prelu": (nn.PReLU, F.prelu, [IMAGE]),
    "prelu per channel": (lambda: nn.PReLU(per_channel=True), F.prelu, [IMAGE]),
    "prelu per feature": (lambda: nn.PReLU(per_channel=True), F.prelu, [(5,)]),
    "softmax": (nn.Softmax, lambda x: x.softmax(-1), [IMAGE]),
    "softmax of channels": (lambda: nn.Softmax(1), lambda x: x.softmax(1), [IMAGE]),
    **{f"batch norm {len(shape)}": batch_norm(shape) for shape in [(4,), (4, 2), IMAGE]},
    **{
        f"lrn {n}": (
            lambda n=n: nn.LRN(n, 0.5, 0.6, 2),
            lambda x, n=n: F.local_response_norm(x, n, 0.5, 0.6, 2),
            [IMAGE],
        )
        for n in (1, 2, 3, 9)
    },
    "lrn defaults": (lambda: nn.LRN(5), lambda x: F.local_response_norm(x, 5), [(8, 2, 2)]),
    "conv": conv(4, 3),
    "conv same": conv(9, 3, (11, 9, 15), padding=1),
    "conv 1x1 without bias": conv(1, 1, bias=False),
    "conv strided": conv(5, 3, stride=2, padding=1),
    "conv that skips pixels": conv(2, 2, stride=3),
    "conv uneven": conv(3, (2, 4), stride=(1, 2), padding=(3, 0)),
    "conv of the whole image": conv(7, (7, 6)),
    "conv of many channels": conv(2, 2, (70, 3, 3)),
    **{
        f"{kind} pool {geometry}": pool(kind, *geometry)
        for kind in ("max", "average")
        for geometry in [(2,), (3, 2, 1), ((2, 3), (1, 2), (1, 0))]
    },
    "global max": (lambda: nn.Pool2D("max"), lambda x: F.adaptive_max_pool2d(x, 1), [IMAGE]),
    "global average": (lambda: nn.Pool2D("average"), lambda x: F.adaptive_avg_pool2d(x, 1), [IMAGE]),
    "causal sequence conv": (lambda: nn.SequenceConv(5, 3, -2, activation="tanh"), sequence_conv, [(4,)]),
    "additive attention": (
        lambda: nn.Attention(6),
        lambda *xs, **p: attention(*xs, lambda k, q, p: (k + q).tanh() @ p["score.weight"][:, 0], **p),
        [(3,), (4,)],
    ),
    "dot attention": (
        lambda: nn.Attention(6, "dot"),
        lambda *xs, **p: attention(*xs, lambda k, q, p: (k * q).sum(2) / 6**0.5, **p),
        [(3,), (4,)],
    ),
}


def compare(layer, function, arrays, device, rng, tolerance):
    inputs = [sk.LoDTensor(a, LENGTHS, requires_grad=True, device=device) for a in arrays]
    names = [name for name in layer.setup(*inputs).state_dict() if "running" not in name]
    for parameter in layer.parameters():
        parameter.assign(rng.standard_normal(parameter.shape))
    ours = inputs + layer.parameters()
    theirs = [torch.tensor(x.numpy(), dtype=torch.float64, requires_grad=True) for x in ours]
    y = result[0] if isinstance(result := layer(*inputs), tuple) else result
    expected = function(*theirs[: len(inputs)], **dict(zip(names, theirs[len(inputs) :], strict=True)))
    assert (y.shape, y.lod(), layer.output_shapes[0]) == (expected.shape, inputs[0].lod(), expected.shape[1:])
    y.backward(dy := rng.standard_normal(y.shape))
    expected.backward(torch.tensor(dy))
    for got, wanted in [(y, expected.detach()), *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))]:
        assert got.dtype == arrays[0].dtype
        np.testing.assert_allclose(got.numpy(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(name, dtype, tolerance, device, rng):
    make, function, shapes = CASES[name]
    compare(make(), function, [rng.standard_normal((5, *s)).astype(dtype) for s in shapes], device, rng, tolerance)


@pytest.mark.parametrize("name", [name for name in CASES if "max" in name.split()])
def test_the_first_of_equal_maxima_takes_the_gradient(name, device, rng):
    make, function, _ = CASES[name]
    compare(make(), function, [rng.integers(-3, 0, (5, *IMAGE)) * 1.0], device, rng, 1e-12)


@pytest.mark.parametrize("shape", [(4,), IMAGE])
def test_batch_norm_follows_the_data_and_then_uses_what_it_saw(shape, device, rng):
    ours = nn.BatchNorm(momentum=0.3)
    theirs = (torch.nn.BatchNorm1d if len(shape) == 1 else torch.nn.BatchNorm2d)(shape[0], momentum=0.3).double()
    for rows, training in [(5, True), (2, True), (9, True), (1, False), (3, False)]:
        x = rng.normal(3, 2, (rows, *shape))
        expected = theirs.train(training)(torch.tensor(x)).detach()
        np.testing.assert_allclose(ours.train(training)(sk.LoDTensor(x, device=device)), expected, atol=1e-10)
    for name, values in ours.state_dict().items():
        np.testing.assert_allclose(values, theirs.state_dict()[name], atol=1e-12)
