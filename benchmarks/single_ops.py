"""Single ops beside a copy of their input, or beside PyTorch. Results are compared before they are timed."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

import seqkit as sk
from peers import THREADS
from seqkit import nn, ops
from timing import ratios, run_parts, show, timed

RNG = np.random.default_rng(0)
STREAMING = {
    **{f"pool {kind}": partial(ops.sequence_pool, pool_type=kind) for kind in ("sum", "average", "max")},
    "sequence_softmax": ops.sequence_softmax,
    "softmax": ops.softmax,
}
# rows, channels, image size, filters, kernel size, stride, padding
CONVOLUTIONS = {
    "first": (32, 3, 64, 32, 3, 1, 1),
    "valid": (64, 16, 28, 32, 5, 1, 0),
    "middle": (32, 64, 28, 64, 3, 1, 1),
    "deep": (16, 256, 14, 256, 3, 1, 1),
    "pointwise": (32, 128, 14, 128, 1, 1, 0),
    "strided": (32, 32, 32, 64, 3, 2, 1),
    "tiny": (256, 32, 4, 64, 3, 1, 1),
}


def streaming():
    """Against one NumPy copy into memory that exists already."""
    for sequences, width in [(64, 256), (1024, 256), (8192, 256), (8192, 32), (65536, 1)]:
        lengths = RNG.integers(4, 37, sequences)
        x = sk.LoDTensor(array := RNG.standard_normal((lengths.sum(), width), np.float32), lengths)
        repeats, spare = max(2, 10**7 // array.size), np.empty_like(array)
        copy = timed(partial(np.copyto, spare, array), repeats)
        calls = {
            name: timed(partial(op, x), repeats) for name, op in STREAMING.items() if width > 1 or name != "softmax"
        }
        results = dict(zip(calls, ratios(copy, *calls.values(), seconds=1), strict=True))
        show(f"time / a copy's, {len(array)} x {width} ({array.nbytes / 2**20:.0f} MB)", results)


def against_torch(title, ours, theirs, a, b):
    """Each function's inputs are listed in `a` and `b`: the one that it takes, and then its parameters."""
    (x, *_), (torch_x, *_) = a, b
    expected = theirs(torch_x).detach().numpy()
    np.testing.assert_allclose(ours(x).numpy().reshape(expected.shape), expected, rtol=1e-4, atol=1e-4)
    dy, torch_dy = sk.LoDTensor(np.ones(ours(x).shape, "f")), torch.ones(expected.shape)

    def our_step():
        for each in a:
            each.grad = None
        ours(x).backward(dy)

    modes = {
        "forward": (sk.no_grad()(lambda: ours(x)), torch.no_grad()(lambda: theirs(torch_x))),
        "training": (our_step, lambda: torch.autograd.grad(theirs(torch_x), b, torch_dy)),
    }
    results = {
        mode: ratios(*(timed(call, 3, rest=0.03) for call in pair), seconds=1)[0] for mode, pair in modes.items()
    }
    show(f"PyTorch's time / ours, {title}", results)


def ctc():
    """PyTorch gets its logits padded beforehand; both take the softmax."""
    for sequences, longest, classes in [(16, 40, 11), (32, 200, 30), (16, 800, 30), (16, 200, 1000)]:
        frames = RNG.integers(longest // 2, longest + 1, sequences)
        labels = sk.LoDTensor(RNG.integers(1, classes, (frames // 5).sum()), frames // 5)
        arguments = [torch.tensor(each) for each in (labels.numpy(), frames, frames // 5)]

        def theirs(logits, arguments=arguments):
            return functional.ctc_loss(logits.log_softmax(2), *arguments, reduction="none")

        x = sk.LoDTensor(RNG.standard_normal((frames.sum(), classes), np.float32), frames, requires_grad=True)
        padded = torch.tensor(ops.sequence_pad(x)[0].numpy().swapaxes(0, 1).copy(), requires_grad=True)
        title = f"CTC, {sequences} sequences of up to {longest} frames, {classes} classes"
        against_torch(title, partial(ops.ctc_loss, label=labels), theirs, [x], [padded])


def convolution():
    for name, (rows, channels, size, filters, *geometry) in CONVOLUTIONS.items():
        ours, theirs = nn.Conv2D(filters, *geometry), torch.nn.Conv2d(channels, filters, *geometry)
        ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
        x = sk.LoDTensor(RNG.standard_normal((rows, channels, size, size), np.float32), requires_grad=True)
        a, b = [x, *ours.setup(x).parameters()], [torch.tensor(x.numpy(), requires_grad=True), *theirs.parameters()]
        against_torch(f"Conv2D, {name}", ours, theirs, a, b)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    sk.set_num_threads(THREADS)
    run_parts(__doc__, streaming, ctc, convolution)
