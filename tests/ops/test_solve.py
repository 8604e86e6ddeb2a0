"""Small linear systems, against LAPACK."""

import numpy as np
import pytest

import seqkit as sk
from blocks import eagerly, in_a_block
from seqkit import ops, testing

LENGTHS = [3, 0, 2]
each_way = pytest.mark.parametrize("run", [eagerly, in_a_block])


def well_conditioned(rng, shape):
    return np.linalg.qr(rng.standard_normal(shape))[0] * rng.uniform(1, 3, shape[-1])


@pytest.mark.parametrize("n", [0, 1, 2, 5, 32])
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_every_size(n, dtype, error, rng):
    a, b = well_conditioned(rng, (7, n, n)).astype(dtype), rng.standard_normal((7, n, 3)).astype(dtype)
    np.testing.assert_allclose(ops.solve(a, b).numpy(), np.linalg.solve(a, b), rtol=0, atol=error, strict=True)


@pytest.mark.parametrize("left", [(), (1,), (3,), (2, 1), (0, 1)], ids=str)
@pytest.mark.parametrize("right", [(3,), (3, 3), (3, 0), (3, 3, 2), (1, 1, 3, 3, 1)], ids=str)
def test_numpys_shapes(left, right, rng):
    a, b = well_conditioned(rng, (*left, 3, 3)), rng.standard_normal(right)
    np.testing.assert_allclose(ops.solve(a, b).numpy(), np.linalg.solve(a, b), atol=1e-13, strict=True)


SEQUENCES = {  # the shapes of a and b, where 5 is the rows of sequences; and whether b holds vectors
    "matrices": ((5, 3, 3), (5, 3, 2), False),
    "vectors": ((5, 3, 3), (5, 3), True),
    "vectors by head": ((5, 2, 3, 3), (5, 2, 3), True),
    "one matrix": ((3, 3), (5, 3), True),
    "a stack of one": ((1, 3, 3), (5, 3, 2), False),
    "a matrix for each head": ((2, 3, 3), (5, 2, 3, 1), False),
    "one right side": ((5, 3, 3), (3, 3), False),
    "one vector": ((5, 3, 3), (3,), True),
}


@each_way
@pytest.mark.parametrize(("left", "right", "vectors"), SEQUENCES.values(), ids=SEQUENCES)
def test_sequences(left, right, vectors, run, rng):
    a, b = well_conditioned(rng, left), rng.standard_normal(right)
    inputs = [sk.LoDTensor(x, LENGTHS if len(x) == 5 else None) for x in (a, b)]
    x = run(ops.solve, *inputs)
    assert x.recursive_sequence_lengths() == [LENGTHS]
    expected = np.linalg.solve(a, b[..., None])[..., 0] if vectors else np.linalg.solve(a, b)
    np.testing.assert_allclose(x.numpy(), expected, atol=1e-13, strict=True)
    testing.check_gradients(lambda *xs: run(ops.solve, *xs), *inputs)


HARD = {
    "a zero first": [[0, 1], [1, 0]],
    "a tiny first": [[1e-20, 1], [1, 1]],
    "equal pivots": [[1, 1], [-1, 1]],
    "scales far apart": [[1e30, 0], [0, 1e-30]],
    "one large row": [[1e14, 1e14], [1, 2]],
    "a small last pivot": [[1, 1], [1, 1 + 2.0**-30]],
}


@pytest.mark.parametrize("a", HARD.values(), ids=HARD)
def test_matrices_that_need_care(a):
    a = np.array(a, float)
    np.testing.assert_allclose(ops.solve(a, a @ [1, 2]).numpy(), [1, 2], rtol=1e-13)


def test_entries_that_cancel_keep_their_gradients():
    a = sk.LoDTensor(np.array([[2.0, 2, 1], [1, 1, 3], [0, 1, 0]]))
    testing.check_gradients(ops.solve, a, sk.LoDTensor(np.array([2.0, 1, 0])))


@pytest.mark.parametrize("n", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_matrix_gives_nan_and_spoils_no_other(n, dtype, rng):
    a = (rng.integers(-5, 6, (500, n, n - 1)) @ rng.integers(-5, 6, (500, n - 1, n))).astype(dtype)
    a[0], b = np.eye(n), rng.standard_normal(n).astype(dtype)
    x = ops.solve(a, b).numpy()
    np.testing.assert_array_equal(x[0], b)
    assert np.isnan(x[1:]).all()


def test_nan_anywhere_in_a_matrix_gives_nan():
    a = np.where(np.eye(9, dtype=bool).reshape(9, 3, 3), np.nan, np.eye(3))
    assert np.isnan(ops.solve(a, np.ones(3)).numpy()).all()


def ones(*shape, lengths=None):
    return sk.LoDTensor(np.ones(shape), lengths)


A = ones(5, 3, 3, lengths=LENGTHS)
MISTAKES = {
    "not square": (lambda: ops.solve(ones(2, 3), ones(2)), r"must be \[\.\.\., n, n\]"),
    "a vector": (lambda: ops.solve(ones(3), ones(3)), r"must be \[\.\.\., n, n\]"),
    "rows as equations": (lambda: ops.solve(ones(5, 5, lengths=LENGTHS), ones(5)), "rows of sequences"),
    "too large": (lambda: ops.solve(ones(33, 33), ones(33)), "at most 32 unknowns, not 33"),
    "a number": (lambda: ops.solve(A, ones()), r"must be \[\.\.\., 3, r\]"),
    "rows as a vector": (lambda: ops.solve(ones(5, 5), ones(5, lengths=LENGTHS)), "the second"),
    "plain vectors": (lambda: ops.solve(ones(5, 3, 3), ones(5, 3)), r"b\[\.\.\., None\]"),
    "stacks": (lambda: ops.solve(A, ones(4, 3, 1)), "sizes 5 and 4"),
    "moved rows": (lambda: ops.solve(A, ones(2, 1, 3, 1)), "must stay first"),
    "two LoDs": (lambda: ops.solve(A, ones(5, 3, lengths=[5])), "solve.*LoDs differ"),
    "floats": (lambda: ops.solve(A, np.ones(3, "f")), "solve: float32 and float64"),
    "captured rows": (lambda: in_a_block(ops.solve, A, ones(5, 3, 1)), "captured tensor"),
}


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
