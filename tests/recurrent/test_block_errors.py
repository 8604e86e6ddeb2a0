"""Mistakes in a block are refused in words that help, and leave nothing behind."""

import contextlib
from operator import add
from pathlib import Path

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import scan
from seqkit import nn, ops

X = sk.LoDTensor(np.ones((5, 2), np.float32), [2, 3])
ONE_ROW_EACH = sk.LoDTensor(np.ones((2, 2), np.float32))


def trace(mistake, **options):
    rnn = sk.DynamicRNN(**options)
    with rnn.block():
        row, h = rnn.step_input(X), rnn.memory(shape=[2])
        mistake(rnn, h)
        rnn.update_memory(h, h + row)
    return rnn, h


WITH_THE_USERS_LINE = {
    "capture_with_a_lod": (lambda rnn, h: h + X, "static_input"),
    "capture_lined_up_with_rows": (lambda rnn, h: h + ONE_ROW_EACH, "static_input"),
    "capture_joined_to_rows": (lambda rnn, h: ops.concat([h, ONE_ROW_EACH]), "static_input"),
    "capture_as_output": (lambda rnn, h: rnn.output(ONE_ROW_EACH), "static_input"),
    "branch_on_a_symbol": (lambda rnn, h: 1 if h > 0 else 0, "ops.where"),
    "numpy_of_a_symbol": (lambda rnn, h: h.numpy(), "record"),
    "len_of_a_symbol": (lambda rnn, h: len(h), "symbols"),
    "update_of_another_shape": (lambda rnn, h: rnn.update_memory(h, h[:, :1]), "shape"),
    "update_of_another_dtype": (lambda rnn, h: rnn.update_memory(h, h.astype("float64")), "float64"),
    "update_of_no_memory": (lambda rnn, h: rnn.update_memory(h + 1, h), r"memory\(\)"),
    "step_input_without_a_lod": (lambda rnn, h: rnn.step_input(ONE_ROW_EACH), "static_input"),
    "result_inside_the_block": (lambda rnn, h: rnn(), "after"),
}


@pytest.mark.parametrize(("mistake", "advice"), WITH_THE_USERS_LINE.values(), ids=WITH_THE_USERS_LINE)
def test_the_error_gives_the_users_line_and_the_fix(mistake, advice):
    with pytest.raises(ValueError, match=advice) as caught:
        trace(mistake)
    assert caught.match(rf"{Path(__file__).name}\D+{mistake.__code__.co_firstlineno}\b")


MIXING = {
    "mean": ops.mean,
    "sum": lambda h: ops.sum(h, axis=0),
    "max": lambda h: ops.max(h, axis=0),
    "softmax": lambda h: ops.softmax(h, axis=0),
    "argmax": lambda h: ops.argmax(h, axis=0),
    "transpose": ops.transpose,
    "reshape": lambda h: ops.reshape(h, [-1, 1]),
    "concat": lambda h: ops.concat([h, h], axis=0),
    "stack": lambda h: ops.stack([h, h]),
    "split": lambda h: ops.split(h, 2, axis=0),
    "matmul": lambda h: ops.matmul(h, h),
    "index": lambda h: h[0],
    "slice": lambda h: h[1:],
}


@pytest.mark.parametrize("op", MIXING.values(), ids=MIXING)
def test_an_op_that_mixes_sequences_raises(op):
    with pytest.raises(ValueError, match=r"row|sequence"):
        trace(lambda rnn, h: op(h))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda rnn, h: rnn.memory(shape=[2]), "never updated"),
        (lambda rnn, h: rnn.memory(), "init=.*shape="),
        (lambda rnn, h: rnn.update_memory(h, h), "already"),
        (lambda rnn, h: rnn.memory(init=ONE_ROW_EACH[[0, 1, 1]]), "2 sequences.*for 3"),
        (lambda rnn, h: rnn.static_input(X[:1]), "2 sequences.*for 1"),
        (lambda rnn, h: rnn.stop_when(h[:, :1] > 0), "max_steps"),
    ],
)
def test_a_badly_declared_block(mistake, words):
    with pytest.raises(ValueError, match=words):
        trace(mistake)


def test_generating_needs_a_batch_and_no_step_input():
    with pytest.raises(ValueError, match="max_steps"):
        trace(lambda rnn, h: None, max_steps=3)
    rnn = sk.DynamicRNN(max_steps=3)
    with pytest.raises(ValueError, match="defines the batch"), rnn.block():
        rnn.output(rnn.step_idx)


def test_misuse_after_the_block():
    rnn, h = trace(lambda rnn, h: None)
    for call, words in [(rnn, "output"), (lambda: rnn.steps(h), "record"), (lambda: h + 1, "after the block")]:
        with pytest.raises(ValueError, match=words):
            call()


def test_static_inputs_combined_row_by_row_must_agree(path):
    def step(row, h, a, b):
        return ops.sequence_pool(a * ops.sequence_expand_as(h, a) + b, "sum")

    with pytest.raises(ValueError, match="LoD"):
        scan(step, X, 2, statics=[X, X.with_lengths([3, 2])], path=path)


@pytest.mark.parametrize("bad_id", [3, -1])
def test_a_bad_id_made_in_the_loop_is_an_index_error(bad_id, path):
    table, ids = sk.LoDTensor(np.ones((3, 2), np.float32)), sk.LoDTensor(np.array([[0], [bad_id]]))
    with pytest.raises(IndexError, match=str(bad_id)):
        scan(lambda row, h, i: (h + ops.embedding(i, table), i + 0), X, 2, ids, path=path)


@pytest.mark.parametrize("nested", [False, True])
def test_an_exception_in_a_block_leaves_no_state_behind(nested):
    dense, rnn = nn.Dense(2), sk.DynamicRNN()

    def fail(row, *_):
        with sk.no_grad():
            dense(row)
            raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"), rnn.block():
        row = rnn.step_input(X)
        scan(fail, rnn.static_input(X), 2) if nested else fail(row)
    with pytest.raises(ValueError, match="block"):
        rnn()
    ops.sum(dense(X)).backward()
    assert dense.bias.grad.numpy().tolist() == [5, 5]
    assert scan(add, X, 2)[1].numpy().tolist() == [[2, 2], [3, 3]]


def test_a_block_works_in_an_exception_handler_and_on_an_exit_stack():
    x, rnn = sk.LoDTensor([[1.0]], [1]), sk.DynamicRNN()
    try:
        raise KeyError
    except KeyError:
        with pytest.raises(ZeroDivisionError), rnn.block():
            rnn.output(1 / 0)
        with contextlib.ExitStack() as stack:
            stack.enter_context(rnn.block())
            rnn.output(rnn.step_input(x) * 2)
    assert rnn().item() == 2
