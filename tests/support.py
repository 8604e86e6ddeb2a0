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


def many_terms(device):
    """The emulator is too slow for a million. One float32 sum of its number already errs by 1e-4."""
    return 10_000 if device == "cuda-emulator" else 1_000_000


def repeated_rows(row, lengths, device):
    return sk.LoDTensor(np.tile(row, (sum(lengths), 1)), lengths, requires_grad=True, device=device)


def assert_long_sum(got, exact):
    """A float32 result against float64, to the manual's tolerance for a sum of any length."""
    got = np.asarray(got)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got.astype(float), np.asarray(exact, float), rtol=1e-5, strict=True)
