"""Small helpers that tests share. None of them computes an expected value with seqkit."""

import numpy as np

import seqkit as sk

FUSED_PATHS = ("auto", "batch", "sequence")


def random_tensor(rng, lengths, *row_shape, dtype=np.float32, requires_grad=False):
    """Normal values for these lengths: one flat level, or a list of levels."""
    levels = lengths if len(lengths) and isinstance(lengths[0], list) else [lengths]
    data = rng.standard_normal((sum(levels[-1]), *row_shape)).astype(dtype)
    return sk.LoDTensor(data, levels, requires_grad=requires_grad)


def assert_same_bits(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    np.testing.assert_array_equal(got, expected, strict=True)
    assert got.tobytes() == expected.tobytes(), "equal as numbers, but not bit for bit (a zero's sign, or a NaN)"
