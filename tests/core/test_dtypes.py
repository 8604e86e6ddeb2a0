"""Which dtype and LoD a result has."""

import operator

import numpy as np
import pytest

from seqkit import LoDTensor, ops
from support import assert_same_bits

INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool", *INTEGERS])
def test_arrays_keep_their_dtype(dtype, device):
    array = np.array([[0, 1], [5, 0], [3, 100]]).astype(dtype)
    x = LoDTensor(array, [1, 2], device=device)
    assert_same_bits(ops.concat([x[[1, 0]], x[[1, 0]]]).numpy(), np.tile(array[[1, 2, 0]], 2))
    assert_same_bits(ops.max(x, 1).numpy(), array.max(1))
    assert_same_bits(x.astype("float64").numpy(), array.astype("float64"))
    assert ops.sum(x).item() == array.sum()


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(0.1, "float32"), ([[1, 0.1]], "float32"), ([1], "int64"), ([True], "bool"), (np.ones(1, ">f8"), "float64")],
)
def test_dtype_of_other_data(data, dtype):
    assert_same_bits(LoDTensor(data).numpy(), np.array(data, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("number", [0.1, 3, True, np.float64(0.1), 10**30], ids=repr)
def test_a_scalar_takes_the_dtype_of_the_tensor(number, dtype, device):
    array = np.array([1, 7], dtype)
    assert_same_bits((number * LoDTensor(array, device=device)).numpy(), array * np.array(number, dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "pow", "lt", "rshift"])
def test_integer_arithmetic_is_numpys(name, dtype, device):
    array, op = np.array([-7, 0, 2, 100, 2**62 + 1]).astype(dtype), getattr(operator, name)
    assert_same_bits(op(LoDTensor(array, device=device), 3).numpy(), op(array, 3))


def test_integers_join_floats_without_widening_them(device):
    whole, single, double = (LoDTensor(np.array([1, 2], t), device=device) for t in ("int64", "float32", "float64"))
    for got, expected in [
        (whole * single, np.float32([1, 4])),
        (whole * double, np.float64([1, 4])),
        (whole * 0.5, np.float32([0.5, 1])),
        (whole / 2, np.float32([0.5, 1])),
        (ops.mean(whole > 1), np.float32(0.5)),
        (ops.concat([whole, single]), np.float32([1, 2, 1, 2])),
    ]:
        assert_same_bits(got.numpy(), expected)


def test_integer_division_by_zero_gives_zero_as_in_numpy(device):
    x, y = LoDTensor([5, -(2**63)], device=device), LoDTensor([0, -1], device=device)
    assert ((x // y).numpy().tolist(), (x % y).numpy().tolist()) == ([0, -(2**63)], [0, 0])


def test_a_plain_operand_adopts_the_lod_but_its_gradient_does_not(device):
    x = LoDTensor(np.ones((3, 2)), [2, 1], requires_grad=True, device=device)
    plain = LoDTensor(np.ones((3, 1)), requires_grad=True, device=device)
    for y in (x * plain, plain * x, ops.concat([plain, x]), ops.mse(plain, x[:, :1]), np.ones(2) - x):
        assert y.lod() == x.lod()
        ops.sum(y).backward()
    assert (x.grad.lod(), plain.grad.lod()) == (x.lod(), [])
