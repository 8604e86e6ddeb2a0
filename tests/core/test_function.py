"""Users' own ops."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import ops, testing
from support import assert_same_bits, random_tensor


class ProductAndTotal(sk.Function):
    def forward(self, ctx, a, b):
        ctx.save(a, b)
        return a * b, a.sum(1, keepdims=True)

    def backward(self, ctx, dproduct, dtotal):
        a, b = ctx.saved
        return dproduct * b + dtotal, dproduct * a

    def output_shapes(self, a, b):
        return [a, (1,)]


class SequenceSum(sk.Function):
    per_sequence = True

    def forward(self, ctx, x):
        return np.stack([s.sum(0) for s in np.split(x, np.cumsum(ctx.lengths[0][-1])[:-1])])

    def backward(self, ctx, dy):
        return np.repeat(dy, ctx.lengths[0][-1], 0)


def function(forward, backward=None):
    methods = {"forward": lambda self, ctx, x: forward(x), "backward": lambda self, ctx, dy: backward(dy)}
    return type("Mine", (sk.Function,), methods)()


def test_several_inputs_and_outputs(rng):
    a, b = (random_tensor(rng, [2, 0, 3], 4) for _ in range(2))
    product, total = ProductAndTotal.apply(a, b)
    assert_same_bits(product.numpy(), a.numpy() * b.numpy())
    assert (product.lod(), total.lod(), total.shape) == (a.lod(), a.lod(), (5, 1))
    testing.check_gradients(ProductAndTotal(), a, b)
    testing.check_gradients(lambda a, b: ProductAndTotal.apply(a, b)[1], a, b)


def test_one_row_per_sequence_from_the_lengths(rng):
    x = random_tensor(rng, [[2, 1], [2, 0, 3]], 4)
    assert SequenceSum.apply(x).recursive_sequence_lengths() == [[2, 1]]
    testing.check_gradients(SequenceSum(), x)


def test_in_a_block_it_runs_unfused_and_has_gradients(rng, path):
    def run(x):
        rnn = sk.DynamicRNN(path=path)
        with rnn.block():
            row, h = rnn.step_input(x), rnn.memory(shape=[2], value=1.0)
            product, total = ProductAndTotal.apply(h, row)
            rnn.update_memory(h, ops.tanh(product + total))
            rnn.output(product)
        assert path == "reference" or "ProductAndTotal" in rnn.explain()
        return rnn()

    testing.check_gradients(run, random_tensor(rng, [2, 0, 3], 2))


BAD = {
    "5 rows": function(lambda x: x[:2]),
    "read-only": function(lambda x: x.__iadd__(1)),
    "Mine.backward.*shape": function(np.copy, lambda dy: dy[:, :1]),
    "2 gradients for 1": function(np.copy, lambda dy: (dy, dy)),
}


@pytest.mark.parametrize("words", BAD)
def test_a_mistake_in_a_function_is_reported(words, rng):
    with pytest.raises(ValueError, match=words):
        ops.sum(BAD[words](random_tensor(rng, [2, 3], 2, requires_grad=True))).backward()


def test_a_call_leaves_the_callers_array_writable():
    array = np.ones((2, 2))
    function(np.copy)(sk.LoDTensor(array))
    assert array.flags.writeable
