"""What newcomers get wrong. Each error names the cause, the fix and the line, which here is that of the lambda."""

import math
import operator

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, optim

ROWS = np.ones((5, 3), np.float32)
X, IDS = sk.LoDTensor(ROWS, [2, 3]), sk.LoDTensor([0, 1, 2, 1, 0], [2, 3])


def trained():
    ops.sum((layer := nn.Dense(2))(X)).backward()
    return layer.weight


class Remaker(nn.Layer):
    def forward(self, make):
        return make(self), make(self)


EAGER = {
    "ragged list": (lambda: sk.LoDTensor([[1, 2], [3]]), ValueError, "differ in length", "from_sequences"),
    "offsets for lengths": (lambda: sk.LoDTensor(ROWS, [0, 2, 5]), ValueError, "add up to 7", "from_offsets"),
    "padded array": (lambda: sk.LoDTensor(np.ones((2, 3, 4)), [2, 3]), ValueError, "has 2 rows", "from_padded"),
    "words": (lambda: sk.LoDTensor.from_sequences([["a", "b"], ["c"]]), TypeError, "text", "integer id"),
    "gpu": (lambda: X.to("gpu"), ValueError, "no device 'gpu'", "'cuda'"),
    "dtype for device": (lambda: nn.Dense(2).to("float64"), ValueError, "no device", "to(dtype="),
    "input size": (lambda: nn.LSTM(3, 4), TypeError, "learns its input's size", "nn.LSTM(hidden_size)"),
    "input size by name": (lambda: nn.GRUCell(input_size=3, hidden_size=4), TypeError, "learns", "(hidden_size)"),
    "input size of Dense": (lambda: nn.Dense(3, 4), TypeError, "learns", "nn.Dense(units)"),
    "width for epsilon": (lambda: nn.LayerNorm(64), TypeError, "learns", "nn.LayerNorm()"),
    "batch_first": (lambda: nn.GRU(4, batch_first=True), TypeError, "layout", "nn.GRU(hidden_size)"),
    "class called": (lambda: nn.Dense(X), TypeError, "made first", "layer(x)"),
    "PyTorch's layer": (lambda: nn.Linear, AttributeError, "no attribute 'Linear'", "nn.Dense"),
    "PyTorch's method": (lambda: X.mean(), AttributeError, "no attribute 'mean'", "ops.mean(x)"),
    "NumPy's function": (lambda: np.tanh(X), TypeError, "NumPy's tanh", "ops.tanh"),
    "NumPy's reduction": (lambda: np.sum(X), TypeError, "NumPy's add", "ops.sum"),
    "assignment": (lambda: operator.setitem(X, 0, 1), TypeError, "never changes", "ops.where"),
    "unbracketed and": (lambda: X > 0 & X < 1, TypeError, "not floats", "(x > 0) & (x < 1)"),
    "no lengths": (lambda: nn.LSTM(4)(np.ones((2, 3, 4))), ValueError, "no LoD", "from_padded"),
    "list of arrays": (lambda: nn.Dense(4)([ROWS, ROWS[:2]]), TypeError, "not a list", "from_sequences"),
    "ids without embedding": (lambda: nn.LSTM(4)(IDS), ValueError, "[rows, features]", "nn.Embedding"),
    "float ids": (lambda: nn.Embedding(3, 4)(IDS * 1.0), TypeError, "must be integers", "astype"),
    "small vocabulary": (lambda: nn.Embedding(2, 4)(IDS), IndexError, "id 2", "entry for every id"),
    "float64 input": (lambda: nn.Dense(2).setup([3])(np.ones((5, 3))), ValueError, "cannot be mixed", "astype"),
    "layer reused": (lambda: nn.Dense(2).setup([4])(X), ValueError, "was set up for", "separate layer"),
    "weight too early": (lambda: nn.Dense(2).weight, AttributeError, "no 'weight'", "layer.setup"),
    "forward called": (lambda: nn.Dense(2).forward(X), AttributeError, "makes its parameters", "layer(x)"),
    "parameter in forward": (lambda: Remaker()(lambda m: m.add_parameter("w", 2)), ValueError, "already", "build()"),
    "parameters too early": (lambda: optim.Adam([*nn.Dense(2).parameters()]), ValueError, "empty", "layer itself"),
    "update by hand": (lambda: operator.isub(p := trained(), p.grad), ValueError, "in place", "no_grad"),
    "one-hot labels": (lambda: ops.cross_entropy(X, X), ValueError, "[5, 3] and [5, 3]", "class numbers"),
    "label per sequence": (lambda: ops.cross_entropy(X, [0, 1]), ValueError, "[5, 3] and [2]", "sequence_pool"),
    "pooled added to rows": (lambda: X + ops.sequence_pool(X, "sum"), ValueError, "row axis", "sequence_expand_as"),
    "loss not reduced": (lambda: nn.Dense(2)(X).backward(), ValueError, "needs a cotangent", "ops.mean"),
    "concat without a list": (lambda: ops.concat(X, X), TypeError, "takes a list", "concat([a, b])"),
}
IN_A_BLOCK = {
    "if": (lambda rnn, x, h: x if h > 0 else h, ValueError, "on symbols", "ops.where"),
    "math": (lambda rnn, x, h: math.tanh(h), ValueError, "on symbols", "seqkit.ops"),
    "NumPy": (lambda rnn, x, h: np.tanh(x + h), TypeError, "NumPy's tanh", "ops.tanh"),
    "no step_input": (lambda rnn, x, h: X + h, ValueError, "sequences of its own", "step_input"),
    "mean": (lambda rnn, x, h: ops.mean(h), ValueError, "mix the sequences", "another axis"),
    "layer for cell": (lambda rnn, x, h: nn.LSTM(3)(x), ValueError, "one row per sequence", "nn.LSTMCell"),
    "shape for init": (lambda rnn, x, h: rnn.memory([3]), TypeError, "is init", "memory(shape=[3])"),
    "pair as update": (lambda rnn, x, h: rnn.update_memory(h, (h, h)), TypeError, "not tuple", "memory of its own"),
    "wider update": (lambda rnn, x, h: rnn.update_memory(h, ops.concat([x, h])), ValueError, "6]", "declare"),
    "result too early": (lambda rnn, x, h: rnn(), ValueError, "only after", "below"),
}


def check(call, mistake, kind, cause, fix):
    with pytest.raises(kind) as caught:
        call()
    message, _, place = str(caught.value).partition("\n  at ")
    assert cause in message and fix in message
    assert place == f"{__file__}, line {mistake.__code__.co_firstlineno}"


@pytest.mark.parametrize("name", EAGER)
def test_a_mistake_outside_a_block(name):
    check(EAGER[name][0], *EAGER[name])


@pytest.mark.parametrize("name", IN_A_BLOCK)
def test_a_mistake_in_a_block(name):
    def trace():
        with (rnn := sk.DynamicRNN()).block():
            IN_A_BLOCK[name][0](rnn, rnn.step_input(X), rnn.memory(shape=[3]))

    check(trace, *IN_A_BLOCK[name])


def test_an_update_by_hand_trains_under_no_grad():
    before = (weight := trained()).numpy()
    with sk.no_grad():
        for parameter in [weight]:
            parameter -= 0.5 * parameter.grad
    np.testing.assert_array_equal(weight, before - 2.5)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
)
@pytest.mark.parametrize("left", [np.array([7, 8, 9, 10, 11]), np.int64(7)], ids=["array", "scalar"])
def test_numpy_on_the_left_of_an_operator_is_no_mistake(name, left):
    result = getattr(operator, name)(left, IDS + 1)
    assert result.lod() == IDS.lod()
    np.testing.assert_allclose(result, getattr(operator, name)(left, IDS.numpy() + 1), rtol=1e-6)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_numpy_number_on_the_left_of_a_comparison_takes_the_tensors_dtype(name):
    result = getattr(operator, name)(np.float64(1), IDS * 1.0)
    np.testing.assert_array_equal(result, getattr(operator, name)(1, IDS.numpy()), strict=True)
