"""Nothing that users do to memory which they share with seqkit changes a gradient."""

import contextlib
import copy
import ctypes
import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import seqkit as sk
from op_table import CASES, several
from seqkit import nn, ops
from support import assert_same_bits


def overwrite(array):
    """As a library does that ignores the read-only flag."""
    ctypes.memset(array.ctypes.data, 0, array.nbytes)


def through_arrow(x):
    pytest.importorskip("pyarrow")
    return sk.interop.to_arrow(ops.reshape(x, -1)).to_numpy()


WAYS_OUT = {
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "DLPack": np.from_dlpack,
    "PyTorch": lambda x: pytest.importorskip("torch").from_dlpack(x).numpy(),
    "Arrow": through_arrow,
    "to_sequences": lambda x: x.with_lengths([len(x)]).to_sequences()[0],
    "detach": lambda x: x.detach().numpy(),
    "reshape": lambda x: ops.reshape(x, (1, -1)).numpy(),
    "constructor": lambda x: sk.LoDTensor(x).numpy(),
    "copy": lambda x: copy.copy(x).numpy(),
}


@pytest.fixture(params=WAYS_OUT)
def array_of(request):
    return WAYS_OUT[request.param]


def test_editing_a_result_changes_neither_it_nor_its_gradient(array_of):
    x = sk.LoDTensor(np.zeros(3, "float32"), requires_grad=True)
    y = ops.sigmoid(x)
    overwrite(array_of(y))
    ops.sum(y * y).backward()
    assert x.grad.numpy().tolist() == [0.25] * 3


@pytest.mark.parametrize("early", [True, False], ids=["taken before its use", "taken after"])
def test_editing_a_constant_that_an_op_made(early, array_of):
    weight, scale = nn.Parameter([1.0, 1.0]), sk.LoDTensor([1.0, 2.0]) * 2
    array = array_of(scale) if early else None
    loss = ops.sum(weight * scale)
    overwrite(array if early else array_of(scale))
    loss.backward()
    assert weight.grad.numpy().tolist() == [2, 4]


def test_editing_the_array_of_a_gradient(array_of):
    weight = nn.Parameter([1.0, 2.0])
    loss = ops.sum(weight * weight)
    loss.backward()
    overwrite(array_of(weight.grad))
    loss.backward()
    assert weight.grad.numpy().tolist() == [4, 8]


def test_an_edit_that_would_be_lost_is_refused():
    weight = nn.Parameter([1.0, 2.0])
    (y := weight * weight).backward(np.ones(2))
    for x in (y, weight, weight.grad):
        for array in (x.numpy(), np.asarray(x), np.from_dlpack(x)):
            with pytest.raises(ValueError, match="read-only"):
                array *= 100
        with pytest.raises(BufferError, match="must copy"):
            np.from_dlpack(x, copy=False)
        assert np.array(x).flags.writeable


def test_a_result_goes_out_to_a_library_that_knows_no_read_only_flag():
    y = nn.Parameter([1.0, 2.0]) * 2
    assert pytest.importorskip("torch").from_dlpack(y.__dlpack__()).tolist() == [2, 4]


def test_dlpack_cannot_change_a_parameter():
    weight = nn.Parameter([1.0, 2.0])
    for x in (weight, weight.detach(), sk.LoDTensor(weight)):
        overwrite(np.from_dlpack(x))
    assert weight.numpy().tolist() == [1, 2]


def from_arrow(buffer):
    pa = pytest.importorskip("pyarrow")
    return sk.interop.from_arrow(pa.FixedSizeListArray.from_arrays(buffer.ravel(), 1))


def from_csr(buffer):
    rows = len(buffer)
    return sk.interop.from_csr(sparse.csr_array((buffer.ravel(), np.arange(rows), [0, rows])))[1]


def from_pickle(buffer):
    parts = []
    return pickle.loads(pickle.dumps(sk.LoDTensor(buffer), 5, buffer_callback=parts.append), buffers=parts)


class Identity(sk.Function):
    def forward(self, ctx, x):
        return x


WAYS_IN = {
    "constructor": sk.LoDTensor,
    "raw array": lambda buffer: buffer,
    "read-only view": lambda buffer: np.broadcast_to(buffer, buffer.shape),
    "offsets": lambda buffer: sk.LoDTensor.from_offsets(buffer, [0, len(buffer)]),
    "DLPack": sk.LoDTensor.from_dlpack,
    "Arrow": from_arrow,
    "SciPy": from_csr,
    "pickle": from_pickle,
    "views": lambda buffer: ops.reshape(buffer.ravel(), (-1, 1)).detach().with_lengths([len(buffer)]),
    "Function": Identity.apply,
}


@pytest.mark.parametrize("rows", [1, 8192])
@pytest.mark.parametrize("tensor_of", WAYS_IN.values(), ids=WAYS_IN)
def test_refilling_an_input_buffer(tensor_of, rows):
    dense, buffer, loss = nn.Dense(1), np.zeros((rows, 1), "float32"), 0
    for value in (1, 2, 2, 4):
        buffer[-1] = value
        loss = loss + ops.sum(dense(tensor_of(buffer)))
    buffer[:] = 100
    loss.backward()
    assert dense.weight.grad.item() == 9


def test_one_tensor_follows_its_buffer_from_step_to_step():
    weight, x, gradients = nn.Parameter(1.0), sk.LoDTensor(buffer := np.zeros(8192, "float32")), []
    for value in (1, 2):
        buffer[:] = value
        weight.zero_grad()
        ops.sum(x * weight).backward()
        gradients.append(weight.grad.item())
    assert gradients == [8192, 16384]


def test_refilling_a_buffer_on_the_gpu(gpu):
    import cupy

    weight, buffer, loss = nn.Parameter(1.0, device=gpu), cupy.zeros(8192, "float32"), 0
    for value in (1, 2, 2, 4):
        buffer[-1] = value
        loss = loss + ops.sum(y := sk.LoDTensor.from_dlpack(buffer) * weight)
    loss = loss + ops.sum(y * y)
    buffer[:] = cupy.from_dlpack(y)[:] = 100
    loss.backward()
    assert weight.grad.item() == 9 + 32


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=str)
def test_every_op_keeps_what_it_saw(case):
    def gradients(edit):
        arrays = case.draw(np.random.default_rng(1), lengths := [2, 0, 4], np.float32)
        outputs = several(case.op(*(inputs := case.tensors(arrays, lengths, "cpu"))))
        for array in arrays + [y.numpy() for y in outputs]:
            edit(array)
        outputs[0].backward(np.random.default_rng(2).standard_normal(outputs[0].shape))
        return [x.grad.numpy() for x in inputs if x.grad is not None]

    sk.seed(0)
    expected = gradients(lambda array: None)
    sk.seed(0)
    for got, right in zip(gradients(overwrite), expected, strict=True):
        assert_same_bits(got, right)


def test_a_loop_keeps_its_inputs_and_outputs(path):
    """h = w * s * c * x * h over two steps, so the last h is `init * (w * s * c)**2 * x0 * x1`."""
    x, static, captured, init = arrays = [np.float32(each) for each in ([[2], [3]], [[5]], [1], [[7]])]
    weight = nn.Parameter([1.0])
    with (rnn := sk.DynamicRNN(path=path)).block():
        h, doubled = rnn.memory(init), rnn.step_input(sk.LoDTensor(x, [2])) * 2
        new = h * weight * rnn.static_input(static) * captured * doubled / 2
        rnn.update_memory(h, new)
        rnn.output(new, doubled)
    last = rnn.final(h)
    for array in arrays + [y.numpy() for y in rnn()]:
        overwrite(array)
    last.backward()
    assert weight.grad.item() == 2 * 7 * 25 * 6


def test_a_recurrent_layer_keeps_its_input_lengths_and_state(rng):
    def gradients(edit):
        arrays = x, lengths, h = rows.copy(), np.array([2, 3]), state.copy()
        layer.zero_grad()
        y, _ = layer.run(sk.LoDTensor(x, lengths), h)
        for array in (*arrays, y.numpy()):
            edit(array)
        ops.sum(y).backward()
        return [p.grad.numpy() for p in layer.parameters()]

    layer, rows, state = nn.GRU(4), rng.standard_normal((5, 3), "float32"), rng.standard_normal((2, 4), "float32")
    for got, expected in zip(gradients(overwrite), gradients(lambda array: None), strict=True):
        assert_same_bits(got, expected)


def test_ids_and_indices_may_be_refilled():
    table, ids = nn.Parameter(np.ones((3, 1), "float32")), np.array([0, 2, 2])
    loss = ops.sum(ops.embedding(ids, table)) + ops.sum(table[ids])
    ids[:] = 10**9
    loss.backward()
    assert table.grad.numpy().tolist() == [[2], [0], [4]]


def test_arrays_that_are_assigned_are_not_kept(device):
    weight, values = nn.Parameter([0.0, 0.0], device=device), np.float32([1, 2])
    weight.assign(sk.LoDTensor(values))
    weight.grad = values
    loss = ops.sum(weight * weight)
    values[:] = 0
    loss.backward()
    assert weight.grad.numpy().tolist() == [3, 6]


class Square(sk.Function):
    """It works in buffers of its own, which each call fills anew."""

    def __init__(self):
        self.result, self.slope = np.empty(1, "float32"), np.empty(1, "float32")

    def forward(self, ctx, x):
        ctx.save(x, np.multiply(x, 0.5, out=self.slope))
        ctx.also = (self.slope[:],)
        return np.square(x, out=self.result)

    def backward(self, ctx, dy):
        return np.multiply(dy, ctx.saved[0] + ctx.saved[1] + ctx.also[0], out=self.result)


def test_a_function_may_reuse_its_buffers():
    square, arrays = Square(), [np.float32([2]), np.float32([3])]
    a, b = (sk.LoDTensor(array, requires_grad=True) for array in arrays)
    product = square(a) * square(b)
    for array in arrays:
        overwrite(array)
    product.backward()
    assert (product.item(), a.grad.item(), b.grad.item()) == (36, 36, 24)


def test_pytorch_may_change_a_parameter_that_it_lends():
    torch = pytest.importorskip("torch")
    dense, x = nn.Dense(1).setup([1]), sk.LoDTensor([[1.0]], requires_grad=True)
    dense.weight.assign([[3.0]])
    module = sk.interop.to_torch(dense)
    y = dense(x)
    with torch.no_grad():
        module.weight.zero_()
    y.backward()
    assert x.grad.item() == 3


@contextlib.contextmanager
def allocating_less_than(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.fixture
def large():
    """Too large for the pool of arrays to hide a copy of it."""
    return np.zeros((1 << 13, 4200), "float32")


def test_inference_copies_nothing(large):
    with sk.no_grad():
        dense, gru = nn.Dense(1), nn.GRU(1)
        dense(large[:2]), gru(sk.LoDTensor(large[:2], [2]))
        with allocating_less_than(large.nbytes // 2):
            results = dense(large), gru(sk.LoDTensor(large, [len(large)]))
    for y in results:
        np.from_dlpack(y)[:] = 1
        y.numpy()[:] += 1
        assert (y * 1).numpy().min() == 2


def test_training_does_not_copy_what_ops_made(large):
    dense, x = nn.Dense(1), sk.LoDTensor(large) + 1
    ops.sum(dense(large[:2])).backward()
    with allocating_less_than(large.nbytes // 2):
        ops.sum(dense(x)).backward()


def test_an_array_that_many_ops_use_is_copied_once(large):
    dense = nn.Dense(1)
    dense(large[:2])
    with allocating_less_than(large.nbytes * 1.5):
        results = [dense(large) for _ in range(4)]
    assert all(y.requires_grad for y in results)


def test_a_result_is_copied_once_however_often_it_is_read():
    y = nn.Parameter([1.0]) * 2
    assert np.shares_memory(y.numpy(), y.numpy())


def test_editing_the_array_of_a_parameter_changes_nothing(array_of):
    weight, x = nn.Parameter([[1.0, 2.0]]), sk.LoDTensor([[1.0]], requires_grad=True)
    loss = ops.sum((x @ weight) * weight)
    overwrite(array_of(weight))
    loss.backward()
    assert x.grad.item() == 5
    for same in (weight * 1, x @ weight, copy.deepcopy(weight), nn.Parameter(weight), np.array(weight)):
        assert np.array(same).tolist() == [[1, 2]]


def test_a_model_is_saved_and_checked_without_a_copy_that_stays(large, tmp_path):
    dense = nn.Dense(large.shape[1]).setup([len(large)])
    with allocating_less_than(large.nbytes // 2):
        sk.save(tmp_path / "dense.safetensors", dense)
    with allocating_less_than(large.nbytes * 1.5):
        dense.state_dict()


@pytest.mark.parametrize("setting", [contextlib.nullcontext, sk.no_grad])
@pytest.mark.parametrize("one_tensor", [False, True], ids=["array", "tensor"])
def test_a_block_uses_a_buffer_as_it_is_at_each_op(one_tensor, setting, path):
    weight, buffer, first, value = nn.Parameter([1.0]), np.float32([0]), np.float32([[3]]), np.float32([4])
    given, rnn = sk.LoDTensor(buffer) if one_tensor else buffer, sk.DynamicRNN(path=path)
    with setting():
        with rnn.block():
            x, h, c = rnn.step_input(sk.LoDTensor([[1.0]], [1])), rnn.memory(first), rnn.memory(shape=1, value=value)
            first[:], value[:], y = 0, 0, h + c
            for buffer[0] in (10, 200, 200):
                y = y + x * weight * given
            rnn.update_memory(h, y), rnn.update_memory(c, c)
            rnn.output(y)
        buffer[:] = 0
        assert rnn().item() == 417
    if rnn().requires_grad:
        rnn().backward()
        assert weight.grad.item() == 410


def test_a_cell_uses_a_buffer_as_it_is_at_each_op():
    class Cell(nn.Layer):
        state_size = 1

        def forward(self, x, h):
            buffer = np.float32([2])
            y = h + x * buffer
            buffer[:] = 10
            return y * buffer

    assert nn.Recurrent(Cell)(sk.LoDTensor([[1.0], [1.0]], [2])).numpy().tolist() == [[20], [220]]


def test_in_training_all_that_a_block_uses_may_be_refilled_before_it_runs(path):
    weight, x, static, table = nn.Parameter([1.0]), np.float32([[2]]), np.float32([[3]]), np.float32([[5]])
    scale = sk.LoDTensor([6.0]) + 1
    with (rnn := sk.DynamicRNN(path=path)).block():
        row = rnn.step_input(sk.LoDTensor(x, [1]))
        rnn.output(row * rnn.static_input(static) * ops.embedding(rnn.step_idx, table) * scale * weight)
    for array in (x, static, table, scale.numpy()):
        overwrite(array)
    rnn().backward()
    assert weight.grad.item() == 210


def test_inference_in_a_block_copies_no_input_or_table(large):
    def run(x):
        with (rnn := sk.DynamicRNN()).block():
            row, static = rnn.step_input(sk.LoDTensor(x, [1] * len(x))), rnn.static_input(x)
            rnn.output(row[:, :1] + static[:, :1] + ops.embedding(rnn.step_idx, large.reshape(-1, 1)))
        return rnn()

    with sk.no_grad():
        run(large[:2])
        with allocating_less_than(large.nbytes // 2):
            run(large)
