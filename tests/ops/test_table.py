"""Each row of the op table, run eagerly."""

import operator

import numpy as np
import pytest

import seqkit as sk
from op_table import CASES, several
from seqkit import ops, testing
from support import assert_same_bits

LENGTHS = [[1], [3, 3], [2, 37, 1], [0, 4, 0], [0, 0], []]
TOLERANCE = {np.float32: {"rtol": 2e-6, "atol": 2e-6}, np.float64: {"rtol": 1e-13, "atol": 1e-13}}


def test_every_op_and_operator_has_a_row():
    binary = [name[2:] for name in dir(operator) if name.startswith("__") and callable(getattr(operator, name))]
    operators = {f"__{side}{name}" for name in binary for side in ("", "r")} & set(vars(sk.LoDTensor))
    operators.remove("__setitem__")  # which only refuses
    assert "__radd__" in operators
    assert set(ops.__all__) | operators <= {case.name.split()[0] for case in CASES}
    assert len({case.name for case in CASES}) == len(CASES)


def expected_values(case, arrays, lengths):
    """Each output, with its lengths."""
    arrays = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in arrays]
    if case.reads == "batch":
        return [(y, []) for y in several(case.reference(*arrays))]
    results = [several(case.reference(*case.shares(arrays, lengths, seq))) for seq in range(len(lengths))]
    nothing = [y[:0] for y in several(case.reference(*case.draw(np.random.default_rng(0), [1], np.float64)))]
    return [
        (np.concatenate(parts), [] if case.per == "sequence" else [list(map(len, parts[1:]))])
        for parts in zip(nothing, *results, strict=True)
    ]


def patterns(case):
    """The mean and the maximum of no rows have no value to compare."""
    return [each for each in LENGTHS if sum(each) or case.reads != "batch" or case.name.startswith("sum")]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", [case for case in CASES if case.reference], ids=str)
def test_values_match_numpy_on_each_sequence(case, dtype, device, rng):
    for lengths in patterns(case):
        arrays = case.draw(rng, lengths, dtype)
        outputs = several(case.op(*case.tensors(arrays, lengths, device)))
        for got, (expected, levels) in zip(outputs, expected_values(case, arrays, lengths), strict=True):
            assert got.recursive_sequence_lengths() == levels
            assert got.device == device
            if expected.dtype.kind == "f":
                assert (got.shape, got.dtype) == (expected.shape, dtype)
                np.testing.assert_allclose(got.numpy(), expected, **TOLERANCE[dtype], err_msg=f"lengths {lengths}")
            else:
                assert_same_bits(got.numpy(), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_match_central_differences(case, device, rng):
    lengths = [2, 0, 3, 1]
    inputs = case.tensors(case.draw(rng, lengths, np.float64), lengths, device)
    assert several(case.op(*inputs))[0].requires_grad == case.differentiable
    if case.differentiable:
        testing.check_gradients(case.op, *inputs)


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable and [] in patterns(case)], ids=str)
def test_a_batch_without_rows_gives_zero_gradients(case, device, rng):
    for lengths in ([], [0, 0]):
        inputs = case.tensors(case.draw(rng, lengths, np.float32), lengths, device)
        if case.name == "sequence_unpad" and lengths:  # its input has a row for each sequence, which is then not empty
            continue
        ops.sum(several(case.op(*inputs))[0]).backward()
        reached = [x for x in inputs if x.grad is not None]
        assert reached
        for x in reached:
            assert x.grad.lod() == x.lod()
            np.testing.assert_array_equal(x.grad.numpy(), np.zeros(x.shape, np.float32), strict=True)


@pytest.mark.parametrize("case", [case for case in CASES if case.reads != "batch"], ids=str)
def test_a_sequence_gives_the_same_bits_alone_as_in_a_batch(case, device, rng):
    def results(arrays, lengths, cotangent):
        """The outputs and the gradients that are not shared, each divided among the sequences."""
        inputs = case.tensors(arrays, lengths, device)
        outputs = several(case.op(*inputs))
        if case.differentiable:
            outputs[0].backward(cotangent)
        pairs = zip(case.inputs, inputs, strict=True)
        gradients = [x.grad for each, x in pairs if each.per != "shared" and x.grad is not None]
        return list(map(by_sequence, outputs + gradients))

    def by_sequence(y):
        return y.to_sequences() if y.lod() else list(y.numpy()[:, None])

    lengths = [7, 0, 1, 70, 3]
    arrays = case.draw(rng, lengths, np.float32)
    first = several(case.op(*case.tensors(arrays, lengths, device)))[0]
    cotangent = sk.LoDTensor(rng.standard_normal(first.shape, np.float32), first.recursive_sequence_lengths())
    together = results(arrays, lengths, cotangent)
    for seq, length in enumerate(lengths):
        alone = results(case.shares(arrays, lengths, seq), [length], by_sequence(cotangent)[seq])
        for (got,), whole in zip(alone, together, strict=True):
            assert_same_bits(got, whole[seq])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_strided_read_only_data_gives_the_same_bits_as_a_copy(case, device, rng):
    lengths = [2, 0, 3]
    arrays = case.draw(rng, lengths, np.float32)
    strided = [np.asfortranarray(np.stack([a, a]))[1, ...] for a in arrays]
    for array in arrays + strided:
        array.flags.writeable = False
    got, expected = (several(case.op(*case.tensors(each, lengths, device))) for each in (strided, arrays))
    for a, b in zip(got, expected, strict=True):
        assert_same_bits(a.numpy(), b.numpy())
