"""Run a program on every path, and compare the results with NumPy's and with each other."""

import contextlib
from functools import cache
from unittest import mock

import numpy as np

import seqkit as sk
from programs.in_numpy import Doubtful, Ops, evaluate
from seqkit import ops
from seqkit_kernels.cpu import threads

TOLERANCE = {"float64": 1e-10, "float32": 1e-4}  # the manual's, between paths and devices
SLOPE_TOLERANCE = {"float64": 1e-6, "float32": 1e-4}  # in float64 it is the differences that limit this
MARGIN = {"float64": 1e-10, "float32": 1e-5}  # values closer than this, yet not equal, may compare either way
STEP = 1e-6


def random_arrays(program):
    rng, arrays = np.random.default_rng(program.seed), {}
    for x in program.tensors:
        data = 0.7 * rng.standard_normal(x.shape) / (x.shape[0] ** 0.5 if x.shared and len(x.shape) == 2 else 1)
        arrays[x.name] = np.asarray({"int64": 4 * data, "bool": data > 0}.get(x.dtype, data)).astype(x.dtype)
    return arrays


def normal(name, y, dtype):
    """A result's cotangent, or the direction in which a tensor is moved."""
    return np.random.default_rng(list(name.encode())).standard_normal(y.shape).astype(dtype)


def expectation(program):
    """The results, and a function for the central difference of the loss in a tensor's direction. Or `Doubtful`."""
    arrays = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in random_arrays(program).items()}
    dtype = program.dtype
    results = evaluate(program, arrays, first := Ops(MARGIN[dtype]))
    for name, (y, lengths) in evaluate(program, arrays, Ops(MARGIN[dtype], jitter=2 * np.finfo(dtype).eps)).items():
        near = TOLERANCE[dtype] / 10
        if lengths != results[name][1] or not np.allclose(y, results[name][0], near, near) or (abs(y) > 1e4).any():
            raise Doubtful("rounding errors or values grow too large")

    @cache
    def slope(name, step):
        moved = (arrays | {name: arrays[name] + each * normal(name, arrays[name], float)} for each in (step, -step))
        above, below = (evaluate(program, each, Ops(replay=first.choices)) for each in moved)
        changes = {y: above[y][0] - below[y][0] for y in program.with_cotangent if above[y][0].dtype.kind == "f"}
        return sum(np.vdot(change, normal(y, change, dtype)) for y, change in changes.items()) / (2 * step)

    return results, slope


def run(program, device, path, backward=True):
    """The `(rows, lengths)` of each result and, under its tensor's name, of each gradient."""
    arrays, names = random_arrays(program), {"sk": sk, "ops": ops, "path": path}
    for x in program.tensors:
        names[x.name] = sk.LoDTensor(arrays[x.name].copy(), x.lengths, requires_grad=x.grad, device=device)
    with contextlib.nullcontext() if backward else sk.no_grad():
        exec("\n".join(program.block.source()), names)
    found = {name: names[name] for name in program.block.results}
    if backward:
        pulled = {name: found[name] for name in program.with_cotangent if found[name].requires_grad}
        if pulled:
            sum(ops.sum(y * normal(name, y, y.dtype)) for name, y in pulled.items()).backward()
        for x in (names[x.name] for x in program.tensors if x.grad and names[x.name].grad is None):
            x.grad = np.zeros(x.shape)
        found |= {x.name: names[x.name].grad for x in program.tensors if x.grad}
    for name, array in arrays.items():
        assert names[name].numpy().tobytes() == array.tobytes(), f"{path}: an input was overwritten: {name}"
    return {name: (y.numpy(), y.recursive_sequence_lengths()) for name, y in found.items()}


@contextlib.contextmanager
def on_threads(number):
    """Work is shared out however small it is, or programs of this size would never leave the first thread."""
    before = threads.pool().size
    sk.set_num_threads(number)
    try:
        with mock.patch.object(threads, "share", lambda *_: number):
            yield
    finally:
        sk.set_num_threads(before)


def check(program, device):
    """Whether NumPy's answer was beyond doubt. If it was not, only the bits of the paths were compared."""
    with on_threads(1):
        auto, reference = run(program, device, "auto"), run(program, device, "reference")
    with on_threads(program.threads):
        for path in ("auto", "batch", "sequence"):
            for backward in [False] if (path, program.threads) == ("auto", 1) else [True, False]:
                for name, (y, lengths) in run(program, device, path, backward).items():
                    both = [(np.where(x == x, x, 0).tobytes(), (x != x).tobytes()) for x in (y, auto[name][0])]
                    assert both[0] == both[1] and lengths == auto[name][1], f"{path}, {backward=}: other bits: {name}"
    try:
        results, slope = expectation(program)
    except Doubtful:
        return False

    tolerance = TOLERANCE[program.dtype]
    for path, found in (("reference", reference), ("auto", auto)):
        for name, (y, lengths) in results.items():
            got, y = found[name][0], y.astype(program.dtype) if y.dtype.kind == "f" else y
            assert (got.shape, got.dtype, found[name][1]) == (y.shape, y.dtype, lengths), f"{path}: wrong form: {name}"
            assert np.allclose(got, y, tolerance, tolerance), f"{path}: wrong values: {name}\n{got}\n{y}"
        for name, _, shape, levels, _, _ in filter(lambda x: x.grad, program.tensors):
            (dx, lengths), size = found[name], 1 + np.linalg.norm(reference[name][0])
            assert (dx.shape, dx.dtype, lengths) == (shape, program.dtype, levels), f"{path}: wrong form: {name}"
            got, expected = np.vdot(dx, normal(name, dx, float)), slope(name, STEP)
            if not abs(got - expected) <= (allowed := SLOPE_TOLERANCE[program.dtype] * size):
                expected = (4 * slope(name, STEP / 2) - expected) / 3  # cancels the difference's own leading error
            assert abs(got - expected) <= allowed, f"{path}: wrong gradient: {name}\n{got} {expected}"
            assert np.allclose(dx, reference[name][0], 0, tolerance * size), f"not the reference's gradient: {name}"
    return True
