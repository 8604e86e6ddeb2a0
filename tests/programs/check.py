"""Run a program on every path, and compare the results with NumPy's and with each other."""

import contextlib
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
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


@sk.custom_gradient
def spike(v, threshold):
    def rule(dy):
        dv = dy / (1 + (v - threshold) ** 2)
        return dv, -dv

    return (v > threshold).astype(v.dtype), rule


CUSTOM = SimpleNamespace(
    spike=spike,
    mirrored_gradient=sk.custom_gradient(lambda x: (x, lambda dy: dy[:, ::-1])),
    clipped_gradient=sk.custom_gradient(lambda x: (x, lambda dy: ops.clip(dy, -0.5, 0.5))),
)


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


def execute(lines, tensors, path):
    """The names that this source leaves behind."""
    exec("\n".join(lines), names := {"sk": sk, "ops": ops, "custom": CUSTOM, "path": path, **tensors})
    return names


def as_tensors(program, arrays, device):
    return {
        x.name: sk.LoDTensor(arrays[x.name].copy(), x.lengths, requires_grad=x.grad, device=device)
        for x in program.tensors
    }


def pull(pairs):
    """Backward from each result with its cotangent."""
    if terms := [ops.sum(y * dy) for y, dy in pairs if y.requires_grad]:
        sum(terms).backward()


def run(program, device, path, backward=True):
    """The `(rows, lengths)` of each result and, under its tensor's name, of each gradient."""
    arrays = random_arrays(program)
    with contextlib.nullcontext() if backward else sk.no_grad():
        names = execute(program.block.source(), as_tensors(program, arrays, device), path)
    found = {name: names[name] for name in program.block.results}
    if backward:
        pull((y, normal(name, y, y.dtype)) for name, y in found.items() if name in program.with_cotangent)
        for x in (names[x.name] for x in program.tensors if x.grad and names[x.name].grad is None):
            x.grad = np.zeros(x.shape)
        found |= {x.name: names[x.name].grad for x in program.tensors if x.grad}
    for name, array in arrays.items():
        assert names[name].numpy().tobytes() == array.tobytes(), f"{path}: an input was overwritten: {name}"
    return {name: (y.numpy(), y.recursive_sequence_lengths()) for name, y in found.items()}


def same_bits(a, b):
    """All NaNs count as one."""
    first, second = ((x.shape, np.where(x == x, x, 0).tobytes(), (x != x).tobytes()) for x in (a, b))
    return first == second


def rows_of(levels, spans):
    """The rows and lengths that are left of a tensor, given a slice of the items of each sequence that stays."""
    if not levels:
        return list(spans), []
    chosen, cuts, lengths = list(spans), list(spans.values()), []
    for level in levels:
        offsets = np.cumsum([0, *level])
        kept = [range(offsets[i], offsets[i + 1])[cut] for i, cut in zip(chosen, cuts, strict=True)]
        chosen = [item for items in kept for item in items]
        cuts = [slice(None)] * len(chosen)
        lengths.append(list(map(len, kept)))
    return chosen, lengths


def check_pieces(program, device, whole, pieces, what):
    """Runs some of the sequences in pieces, each from the memories that the one before left. Their results and input
    gradients must be the very rows of `whole`."""
    arrays, block, described = random_arrays(program), program.block, {x.name: x for x in program.tensors}
    sequences, outputs = dict.fromkeys(pieces[0], slice(None)), block.results[: len(block.outputs)]
    inputs, results = [], []  # of each: its name, its rows in the whole, and the tensor

    def part(name, spans):
        rows, lengths = rows_of(described[name].lengths, spans)
        x = sk.LoDTensor(arrays[name][rows], lengths, requires_grad=described[name].grad, device=device)
        inputs.append((name, rows, x))
        return x

    stepping, lasting = set(block.steps.values()), {*block.statics.values(), *block.memories.values()}
    tensors = as_tensors(program, arrays, device)
    tensors |= {x.name: part(x.name, sequences) for x in program.tensors if x.name in lasting}
    block = replace(block, steps={x: f"{source}_part" for x, source in block.steps.items()})
    for spans in pieces:
        names = execute(block.source(), tensors | {f"{name}_part": part(name, spans) for name in stepping}, "auto")
        results += [(name, rows_of(whole[name][1], spans)[0], names[name]) for name in outputs]
        finals = {name: names[name] for name in block.results[len(outputs) :]}
        tensors |= {f"{name}_before": y for name, y in finals.items()}
        block = replace(block, memories={x: f"{y}_before" for x, y in zip(block.memories, finals, strict=True)})
    results += [(name, rows_of(whole[name][1], sequences)[0], y) for name, y in finals.items()]
    pull((y, normal(n, whole[n][0], y.dtype)[rows]) for n, rows, y in results if n in program.with_cotangent)

    for name, rows, y in results:
        assert same_bits(y.numpy(), whole[name][0][rows]), f"{what}: other bits: {name}"
    summed_here = stepping & lasting | set(block.statics.values() if len(pieces) > 1 else ())
    for name, rows, x in inputs:
        if x.requires_grad and name not in summed_here:
            dx = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
            assert np.array_equal(dx, whole[name][0][rows], equal_nan=True), f"{what}: other bits: {name}"


def check_other_batches(program, device, whole):
    """Some of the sequences in another order; and all of them, stopped at a step of their own and resumed."""
    rng, block = np.random.default_rng(program.seed), program.block
    some = rng.permutation(program.sequences)[: rng.integers(1, max(program.sequences, 2))]
    check_pieces(program, device, whole, [dict.fromkeys(some.tolist(), slice(None))], "in another batch")
    if block.steps and block.memories and "rnn.step_idx" not in repr(program):
        lengths = next(x.lengths[0] for x in program.tensors if x.name in block.steps.values())
        cuts = [rng.integers(length + 1) for length in lengths]
        pieces = [dict(enumerate(slice(at) for at in cuts)), dict(enumerate(slice(at, None) for at in cuts))]
        check_pieces(program, device, whole, pieces[:: -1 if block.reverse else 1], "resumed")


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
                    same = same_bits(y, auto[name][0]) and lengths == auto[name][1]
                    assert same, f"{path}, {backward=}: other bits: {name}"
        check_other_batches(program, device, auto)
    try:
        results, slope = expectation(program)
    except Doubtful:
        return False

    tolerance, has_slopes = TOLERANCE[program.dtype], "clipped_gradient" not in repr(program)
    for path, found in (("reference", reference), ("auto", auto)):
        for name, (y, lengths) in results.items():
            got, y = found[name][0], y.astype(program.dtype) if y.dtype.kind == "f" else y
            assert (got.shape, got.dtype, found[name][1]) == (y.shape, y.dtype, lengths), f"{path}: wrong form: {name}"
            assert np.allclose(got, y, tolerance, tolerance), f"{path}: wrong values: {name}\n{got}\n{y}"
        for name, _, shape, levels, _, _ in filter(lambda x: x.grad, program.tensors):
            (dx, lengths), size = found[name], 1 + np.linalg.norm(reference[name][0])
            assert (dx.shape, dx.dtype, lengths) == (shape, program.dtype, levels), f"{path}: wrong form: {name}"
            assert np.allclose(dx, reference[name][0], 0, tolerance * size), f"not the reference's gradient: {name}"
            if not has_slopes:
                continue
            got, expected = np.vdot(dx, normal(name, dx, float)), slope(name, STEP)
            if not abs(got - expected) <= (allowed := SLOPE_TOLERANCE[program.dtype] * size):
                expected = (4 * slope(name, STEP / 2) - expected) / 3  # cancels the difference's own leading error
            assert abs(got - expected) <= allowed, f"{path}: wrong gradient: {name}\n{got} {expected}"
    return True
