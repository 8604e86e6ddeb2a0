"""Memories with a static input's rows."""

import numpy as np
import pytest

import seqkit as sk
from recurrent.harness import LENGTHS, assert_close, assert_matches_numpy, normal, softmax
from seqkit import nn, ops, testing
from support import assert_same_bits

SOURCES = [3, 2, 1, 4, 5]


def attend(x, encoded, kernel, declare, **options):
    """Location-sensitive attention, whose scores see the earlier weights near each row."""
    rnn = sk.DynamicRNN(**options)
    with rnn.block():
        query, source = rnn.step_input(x), rnn.static_input(encoded)
        coverage = declare(rnn, source)
        scores = ops.sum(source * ops.sequence_expand_as(query, source), axis=1, keepdims=True)
        weights = ops.sequence_softmax(scores + ops.sequence_conv(coverage, kernel))
        rnn.update_memory(coverage, coverage + weights)
        rnn.output(ops.sequence_pool(weights * source, "sum"), coverage)
    return *rnn(), rnn.final(coverage)


def numpy_attend(queries, source, coverage, kernel, reverse=False):
    contexts, seen, order = [], [], slice(None, None, -1 if reverse else 1)
    for query in queries[order]:
        near = np.convolve(coverage[:, 0], kernel[::-1, 0])[1:-1]
        weights = softmax(source @ query + near)[:, None]
        contexts.append((weights * source).sum(0))
        seen.append(coverage)
        coverage = coverage + weights
    return contexts[order], [row for rows in seen[order] for row in rows], coverage


def problem(rng, device=None):
    kernel = normal(rng, [3, 1], device=device)
    return normal(rng, [2], LENGTHS, device=device), normal(rng, [2], SOURCES, device=device), kernel


def zeros(rnn, source):
    return rnn.memory(like=source, shape=[1])


@pytest.mark.parametrize("reverse", [False, True])
def test_from_a_tensor_with_the_static_inputs_lod(reverse, path, device, rng):
    (x, encoded, kernel), init = problem(rng, device), normal(rng, [1], SOURCES, device=device)
    results = attend(x, encoded, kernel, lambda rnn, s: rnn.memory(init, like=s), path=path, reverse=reverse)
    assert results[1].recursive_sequence_lengths() == [LENGTHS, np.repeat(SOURCES, LENGTHS).tolist()]
    assert results[2].recursive_sequence_lengths() == [SOURCES]

    def one_sequence(*parts, kernel):
        return numpy_attend(*parts, kernel, reverse)

    assert_matches_numpy(results, one_sequence, [x, encoded, init], {"kernel": kernel})


FIRST_VALUES = {
    "zeros": (lambda rnn, s, p: zeros(rnn, s), lambda s, p: 0),
    "number": (lambda rnn, s, p: rnn.memory(like=s, shape=1, value=0.5), lambda s, p: 0.5),
    "like_a_computed_value": (lambda rnn, s, p: rnn.memory(like=s[:, :1]), lambda s, p: 0),
    "learnt_value": (lambda rnn, s, p: rnn.memory(like=s, shape=[1], value=p), lambda s, p: p),
    "learnt_init": (lambda rnn, s, p: rnn.memory(p, p.shape, like=s), lambda s, p: p),
    "computed_init": (
        lambda rnn, s, p: rnn.memory(init=ops.sequence_softmax(s[:, :1] * p)),
        lambda s, p: softmax(s[:, :1] * p),
    ),
}


@pytest.mark.parametrize(("declare", "first"), FIRST_VALUES.values(), ids=FIRST_VALUES)
def test_other_first_values(declare, first, path, rng):
    (x, encoded, kernel), p = problem(rng), nn.Parameter(np.array([0.3]))
    results = attend(x, encoded, kernel, lambda rnn, source: declare(rnn, source, p), path=path)

    def one_sequence(queries, source, kernel, p):
        return numpy_attend(queries, source, np.zeros((len(source), 1)) + first(source, p), kernel)

    assert_matches_numpy(results, one_sequence, [x, encoded], {"kernel": kernel, "p": p})


def test_a_plain_init_computed_from_a_static_input(path, rng):
    x, encoded, _ = problem(rng)
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        h = rnn.memory(init=ops.sequence_pool(rnn.static_input(encoded), "sum"))
        rnn.update_memory(h, h * rnn.step_input(x))
    assert_matches_numpy(rnn.final(h), lambda rows, source: [[source.sum(0) * rows.prod(0)]], [x, encoded], {})


def test_the_same_bits_alone_in_a_batch_and_resumed(path, rng):
    x, encoded, kernel = problem(rng)
    together = attend(x, encoded, kernel, zeros, path=path)[2][4:]
    assert_same_bits(attend(x[4:], encoded[4:], kernel, zeros, path=path)[2], together)
    start, rest = (sk.LoDTensor(rows, [2]) for rows in np.split(x[4].numpy(), 2))
    with sk.no_grad():
        state = attend(start, encoded[4:], kernel, zeros, path=path)[2]
        resumed = attend(rest, encoded[4:], kernel, lambda rnn, s: rnn.memory(state, like=s), path=path)[2]
    assert_same_bits(resumed, together)


def test_in_a_block_inside_a_block(path, rng):
    x, encoded, kernel = normal(rng, [2], [[2, 0, 3], LENGTHS]), normal(rng, [2], [3, 1, 2]), normal(rng, [3, 1])
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        queries, source = rnn.step_input(x), rnn.static_input(encoded)
        outer = zeros(rnn, source)
        inner = attend(queries, source, kernel, lambda rnn, s: rnn.memory(outer, like=s), path=path)[2]
        rnn.update_memory(outer, 0.5 * inner)

    def one_sequence(parts, source, kernel):
        coverage = np.zeros((len(source), 1))
        for queries in parts:
            coverage = 0.5 * numpy_attend(queries, source, coverage, kernel)[2]
        return [coverage]

    assert_matches_numpy(rnn.final(outer), one_sequence, [x, encoded], {"kernel": kernel})


@pytest.mark.parametrize("lengths", [[2, 0, 1], [1, 1, 1], []], ids=str)
def test_generating_until_the_memory_says_so(lengths, path):
    rates = np.array([1.0, 2.0, 5.0])[: sum(lengths), None]
    rnn = sk.DynamicRNN(max_steps=4, path=path)
    with rnn.block():
        source = rnn.static_input(sk.LoDTensor(rates, [lengths]))
        total = rnn.memory(like=source)
        rnn.update_memory(total, total + source)
        rnn.stop_when(ops.sequence_pool(total + source, "sum") > 5)
    steps = {(2, 0, 1): [2, 2, 2], (1, 1, 1): [4, 3, 2], (): []}[tuple(lengths)]
    assert rnn.final(total).recursive_sequence_lengths() == [lengths]
    assert_close(rnn.final(total), rates * np.reshape(steps, (-1, 1)))


def replaced_by_another_input(x, first, second, path):
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        row, a, b = rnn.step_input(x), rnn.static_input(first), rnn.static_input(second)
        memory = rnn.memory(like=a)
        rnn.update_memory(memory, b * ops.sequence_expand_as(row + ops.sequence_pool(memory, "sum"), b))
    return rnn.final(memory)


def test_an_update_may_have_another_inputs_equal_lod(path, device, rng):
    (x, first, _), second = problem(rng, device), normal(rng, [2], SOURCES, device=device)

    def one_sequence(rows, a, b):
        memory = np.zeros_like(a)
        for row in rows:
            memory = b * (row + memory.sum(0))
        return [memory]

    assert_matches_numpy(replaced_by_another_input(x, first, second, path), one_sequence, [x, first, second], {})
    with pytest.raises(ValueError, match="LoDs differ"):
        replaced_by_another_input(x, first, second.with_lengths(SOURCES[::-1]), path).numpy()


def test_float32_passes_the_gradient_check(path, rng):
    x, encoded = normal(rng, [2], [2, 1], dtype="f"), normal(rng, [2], [3, 2], dtype="f")
    kernel = normal(rng, [3, 1], dtype="f")
    testing.check_gradients(lambda *inputs: attend(*inputs, zeros, path=path), x, encoded, kernel)


def test_without_like_an_inits_lod_only_groups_its_rows(path):
    boot, rnn = sk.LoDTensor(np.ones((2, 1)), [1, 1]), sk.DynamicRNN(max_steps=1, path=path)
    with rnn.block():
        source, h = rnn.static_input(boot), rnn.memory(init=boot)
        rnn.update_memory(h, h + ops.sequence_pool(source, "sum"))
    assert rnn.final(h).lod() == [] and rnn.final(h).numpy().tolist() == [[2], [2]]


ENCODED = sk.LoDTensor(np.ones((5, 2), "f"), [3, 2])
STEPS = ENCODED.with_lengths([[3, 2], [1] * 5])
NESTED = ENCODED.with_lengths([[1, 1], [3, 2]])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda rnn, row, s: rnn.memory(init=ENCODED), "like="),
        (lambda rnn, row, s: rnn.memory(like=ENCODED), r"rnn\.static_input"),
        (lambda rnn, row, s: rnn.memory(like=row), "static input with one LoD level"),
        (lambda rnn, row, s: rnn.memory(like=rnn.step_input(STEPS)), "static input with one LoD level"),
        (lambda rnn, row, s: rnn.memory(like=rnn.static_input(NESTED)), "static input with one LoD level"),
        (lambda rnn, row, s: rnn.memory(ENCODED.with_lengths([2, 3]), like=s), "LoDs differ"),
        (lambda rnn, row, s: rnn.memory(np.ones((2, 2), "f"), like=s), "sequence_expand_as"),
        (lambda rnn, row, s: rnn.memory(init=ops.sequence_expand_as(row, s)), "before the first step"),
        (lambda rnn, row, s: rnn.memory(init=row), "before the first step"),
        (lambda rnn, row, s: rnn.update_memory(rnn.memory(like=s), row), "sequence_expand_as"),
        (lambda rnn, row, s: rnn.update_memory(rnn.memory(shape=2), s), "like="),
    ],
)
def test_a_mistake_names_its_fix(mistake, words):
    rnn = sk.DynamicRNN()
    with pytest.raises(ValueError, match=words), rnn.block():
        mistake(rnn, rnn.step_input(ENCODED), rnn.static_input(ENCODED))
