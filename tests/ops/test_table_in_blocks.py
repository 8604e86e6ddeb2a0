"""Each row of the op table inside a block, fed by a memory and feeding it, so that it must run in the loop."""

import math

import numpy as np
import pytest

import seqkit as sk
from op_table import CASES, several
from seqkit import ops, testing

STEPS = [2, 0, 3, 1]


def nudged(x, h):
    """`x` made to depend on `h [rows, 1]`, within the same range of values."""
    h = ops.reshape(h, [-1] + [1] * (x.ndim - 1))
    if x.dtype.kind == "f":
        return x * (1 + h * 0.25)
    return x ^ (h > 0) if x.dtype == bool else ops.where(h > 0, x, 1)


def block_with(case, role, drive, *inputs):
    """The op sees rows of a "step" input, or the sequences of a "static" or "nested" one."""
    rnn = sk.DynamicRNN()
    with rnn.block():
        total = rnn.step_input(drive)
        h = rnn.memory(shape=[1], value=0.5)
        arguments = []
        for each, x in zip(case.inputs, inputs, strict=True):
            if each.per != "shared":
                x = rnn.static_input(x) if role == "static" else rnn.step_input(x)
                x = nudged(x, ops.sequence_expand_as(h, x) if role != "step" and each.per != "sequence" else h)
            arguments.append(x)
        for y in several(case.op(*arguments)):
            y = ops.sequence_pool(y, "sum") if role != "step" and case.per != "sequence" else y
            rnn.output(y)
            if size := math.prod(y.shape[1:]):
                total = total + ops.sum(ops.reshape(y, [-1, size]).astype(h.dtype), -1, keepdims=True) * 0.03
        rnn.update_memory(h, ops.tanh(total))
    return rnn, h


def recurrence(case, role, *inputs):
    rnn, h = block_with(case, role, *inputs)
    return *several(rnn()), rnn.final(h)


def inputs_for(case, role, device, rng):
    lengths, outer = {"step": (STEPS, []), "static": ([3, 2, 0, 4], []), "nested": ([1, 3, 0, 2, 4, 1], [STEPS])}[role]
    pairs = zip(case.inputs, case.draw(rng, lengths, np.float64), strict=True)
    drive = sk.LoDTensor(rng.standard_normal((sum(STEPS), 1)), STEPS, device=device)
    return drive, *(
        sk.LoDTensor(array, None if each.per == "shared" else outer + each.levels(lengths), device=device)
        for each, array in pairs
    )


def roles(case):
    """Each role compiles a loop, so of the row-wise ops only one of each kind is also given whole sequences."""
    if case.name in ("where", "__matmul__", "concat", "softmax", "embedding", "take_along_axis"):
        return ["step", "static", "nested"]
    return {"row": ["step"], "sequence": ["static", "nested"], "batch": []}[case.reads]


@pytest.mark.parametrize(("case", "role"), [(case, role) for case in CASES for role in roles(case)], ids=str)
def test_every_path_agrees_with_the_reference_path(case, role, device, rng):
    inputs = inputs_for(case, role, device, rng)
    testing.check_parity(
        lambda *xs: recurrence(case, role, *xs), *inputs, devices=[device], paths=["reference", "batch", "sequence"]
    )


@pytest.mark.parametrize("case", [case for case in CASES if case.reads != "batch"], ids=str)
def test_an_op_that_a_memory_depends_on_fuses_exactly_if_its_row_says_so(case, rng):
    for role in ["step"] * (case.reads == "row") + ["static", "nested"]:
        rnn, _ = block_with(case, role, *inputs_for(case, role, "cpu", rng))
        lines = rnn.explain().splitlines()  # those of an inner block are indented
        assert ("Left op by op: nothing" in lines) == case.fuses, (role, lines)


@pytest.mark.parametrize("case", [case for case in CASES if case.reads == "sequence"], ids=str)
def test_an_op_that_no_memory_feeds_is_hoisted_and_gives_what_it_does_outside(case, device, rng):
    _, *inputs = inputs_for(case, "nested", device, rng)
    rnn = sk.DynamicRNN()
    with rnn.block():
        pairs = zip(case.inputs, inputs, strict=True)
        rnn.output(*several(case.op(*(x if each.per == "shared" else rnn.step_input(x) for each, x in pairs))))
    assert "Left op by op: nothing" in rnn.explain()
    for inside, outside in zip(several(rnn()), several(case.op(*inputs)), strict=True):
        assert inside.lod() == outside.lod()
        np.testing.assert_allclose(inside.numpy(), outside.numpy(), rtol=1e-12, strict=True)


@pytest.mark.parametrize("case", [case for case in CASES if case.reads == "batch"], ids=str)
def test_an_op_that_mixes_sequences_is_refused(case, device, rng):
    with pytest.raises(ValueError, match="mix the sequences"):
        recurrence(case, "step", *inputs_for(case, "step", device, rng))
