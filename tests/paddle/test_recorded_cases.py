"""Outputs and gradients recorded from PaddlePaddle 1.8.5."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import seqkit as sk
from seqkit import ops

CASES = json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "paddle_cases.json.gz").read_bytes()))
TOLERANCE = {"float64": 1e-10, "float32": 1e-5}  # on |got - stored| / (1 + |stored|); integers are exact


def static_last(rnn, x, static, W, W_static, b):
    with rnn.block():
        row, whole = rnn.step_input(x), rnn.record(rnn.static_input(static))
        rnn.output(row @ W + ops.sequence_pool(whole, "last") @ W_static + b)
    return rnn(), ops.sequence_pool(rnn(), "last"), *rnn.steps(whole)


def boot_memory(rnn, x, boot, W, U, b):
    with rnn.block():
        row, h = rnn.step_input(x), rnn.memory(init=boot)
        new_h = ops.tanh(row @ W + h @ U + b)
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    return rnn()


def attention(rnn, x, enc, boot, W, U, b, W_enc, W_query, v, W_ctx):
    with rnn.block():
        row, source, h = rnn.step_input(x), rnn.static_input(enc), rnn.memory(init=boot)
        share = ops.sequence_softmax(ops.tanh(source @ W_enc + ops.sequence_expand_as(h @ W_query, source)) @ v)
        new_h = ops.tanh(row @ W + h @ U + ops.sequence_pool(share * source, "sum") @ W_ctx + b)
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    return rnn()


def two_in_two_out(rnn, x, y, W, U, V, Q, b, g_init):
    with rnn.block():
        x_t, y_t = rnn.step_input(x), rnn.step_input(y)
        h, g = rnn.memory(shape=U.shape[1:]), rnn.memory(shape=y.shape[1:], value=g_init)
        new_h, new_g = ops.tanh(x_t @ W + h @ U + g @ V + b), ops.sigmoid(y_t + h @ Q) * g + y_t
        rnn.update_memory(h, new_h)
        rnn.update_memory(g, new_g)
        rnn.output(new_h, new_g)
    return rnn()


def nested(rnn, x, W, U, b, pool_type):
    with rnn.block():
        inner, h = rnn.step_input(x), rnn.memory(shape=U.shape[1:])
        new_h = ops.tanh(ops.sequence_pool(inner, pool_type) @ W + h @ U + b)
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    return rnn()


PROGRAMS = {f.__name__: f for f in (static_last, boot_memory, attention, two_in_two_out, nested)}


def crf_decoding(emission, transition, label=None):
    tags = ops.crf_decoding(emission, transition)
    return tags if label is None else (tags == label).astype("int64")


def edit_distance(**arguments):
    distances = ops.edit_distance(**arguments)
    return distances, sk.LoDTensor([len(distances)])


def without(attribute, op):
    return lambda **arguments: op(**{name: value for name, value in arguments.items() if name != attribute})


# Each entry takes the case's inputs and attributes by name, and returns its outputs in the stored order.
OPS = {name: getattr(ops, name) for name in ops.__all__ if not name.startswith("dynamic")} | {
    "sequence_concat": lambda **inputs: ops.sequence_concat(list(inputs.values())),
    "sequence_conv": without("filter_size", ops.sequence_conv),
    "row_conv": without("future_context_size", ops.row_conv),
    "warpctc": without("norm_by_times", ops.ctc_loss),
    "crf_decoding": crf_decoding,
    "edit_distance": edit_distance,
}
OPS_WITH_A_PATH = {
    "dynamic_lstm": ops.dynamic_lstm,
    "dynamic_gru": ops.dynamic_gru,
    "dynamic_rnn": lambda program, path, **rest: PROGRAMS[program](sk.DynamicRNN(path=path), **rest),
}


def cases_of(table):
    return pytest.mark.parametrize("case", [c for c in CASES if c["op"] in table], ids=lambda case: case["name"])


def array(stored):
    return np.array(stored["data"], stored["dtype"]).reshape(stored["shape"])


def assert_as_stored(name, got, stored):
    assert got.recursive_sequence_lengths() == (stored["lengths"] or []), name
    bound = TOLERANCE.get(stored["dtype"], 0)
    np.testing.assert_allclose(got.numpy(), array(stored), rtol=bound, atol=bound, strict=True, err_msg=name)


def check_case(case, op, device, **options):
    inputs = {
        name: sk.LoDTensor(array(stored), stored["lengths"], requires_grad=name in case["grads"], device=device)
        for name, stored in case["inputs"].items()
    }
    results = op(**inputs, **case["attrs"], **options)
    outputs = dict(zip(case["outputs"], results if isinstance(results, tuple) else [results], strict=True))
    for name, stored in case["outputs"].items():
        assert_as_stored(name, outputs[name], stored)
    if case["grads"]:
        cotangents = {name: sk.LoDTensor(array(stored), device=device) for name, stored in case["cotangents"].items()}
        sum(ops.sum(outputs[name] * dy) for name, dy in cotangents.items()).backward()
    for name, stored in case["grads"].items():
        assert_as_stored(f"the gradient of {name}", inputs[name].grad, stored)


@cases_of(OPS)
def test_op(case, device):
    check_case(case, OPS[case["op"]], device)


@cases_of(OPS_WITH_A_PATH)
def test_recurrence(case, path, device):
    check_case(case, OPS_WITH_A_PATH[case["op"]], device, path=path)


def test_every_recorded_case_is_run():
    assert len([case for case in CASES if case["op"] in OPS | OPS_WITH_A_PATH]) == len(CASES) == 141
