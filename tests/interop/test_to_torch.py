"""seqkit's layers and blocks inside PyTorch models."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from seqkit.interop import from_packed, from_torch, to_torch
from support import assert_same_bits

torch = pytest.importorskip("torch")
rnn = torch.nn.utils.rnn
close = torch.testing.assert_close

LENGTHS = [3, 1, 5, 3]


@pytest.fixture(autouse=True)
def _torch_seeded():
    torch.manual_seed(0)


def packed(rows):
    return rnn.pack_sequence(rows.split(LENGTHS), enforce_sorted=False)


def jagged(rows, lengths=LENGTHS):
    return torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, *np.cumsum(lengths)], device=rows.device))


def attending():
    layers = nn.GRUCell(2), nn.Attention(2)

    def block(x, source, *, boot):
        rnn = sk.DynamicRNN()
        with rnn.block():
            h = rnn.memory(init=boot)
            new = layers[0](ops.concat([rnn.step_input(x), layers[1](h, rnn.static_input(source))[0]]), h)
            rnn.update_memory(h, new)
            rnn.output(new)
        return {"y": rnn(), "last": rnn.final(h), "best": ops.argmax(rnn())}

    return block, layers


def test_a_block_passes_pytorchs_gradient_check():
    block, layers = attending()
    inputs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (3, 4, 3)]

    def samples(x, source):
        return jagged(x, [2, 0, 1]), jagged(source, [1, 1, 2])

    module = to_torch(
        lambda x, source, boot: block(x, source, boot=boot), *samples(*inputs[:2]), inputs[2], parameters=layers
    )
    names = [name for name, _ in module.named_parameters()]
    assert "model.1.key.weight" in names

    def function(x, source, boot, *weights):
        result = torch.func.functional_call(
            module, dict(zip(names, weights, strict=True)), samples(x, source), {"boot": boot}
        )
        assert result["best"].dtype == torch.int64
        return result["y"].values(), result["last"]

    assert torch.autograd.gradcheck(
        function, [*inputs, *(p.detach().clone().requires_grad_() for p in module.parameters())]
    )


def test_sequences_come_back_in_the_form_that_they_came_in():
    module, rows = to_torch(layer := nn.GRU(3), [3]), torch.randn(12, 3)
    expected = layer(sk.LoDTensor(rows, LENGTHS))
    assert_same_bits(from_packed(module(packed(rows))), expected)
    x = jagged(rows)
    assert_same_bits((module(x) + x).values().detach(), expected.numpy() + rows.numpy())
    assert module.run(x)[1].shape == (4, 3)
    twice = to_torch(lambda x: ops.sequence_concat([x, x]))
    assert (
        rnn.pad_packed_sequence(twice(packed(rows)))[1].tolist() == twice(x).offsets().diff().tolist() == [6, 2, 10, 6]
    )


CHANGES = {
    "optimiser": lambda module: torch.optim.SGD(module.parameters(), 1.0).step(),
    "data in place": lambda module: module.weight.data.mul_(2),
    "data replaced": lambda module: torch.nn.utils.vector_to_parameters(torch.arange(8.0), module.parameters()),
    "loaded": lambda module: module.load_state_dict({"weight": torch.ones(3, 2), "bias": torch.ones(2)}),
    "assigned": lambda module: module.load_state_dict({"weight": torch.ones(2, 3).T}, strict=False, assign=True),
    "by seqkit": lambda module: module.seqkit_layer.weight.assign(np.ones((3, 2))),
    "by seqkit's optimiser": lambda module: (
        ops.sum(module.seqkit_layer(np.ones((1, 3), "float32"))).backward(),
        sk.optim.SGD(module.seqkit_layer, 1.0).step(),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_both_sides_see_every_change_of_the_weights(change):
    module, x = to_torch(layer := nn.Dense(2), [3]), torch.randn(4, 3)
    (before := module(x)).sum().backward()
    layer(x.numpy())
    CHANGES[change](module)
    expected = x @ module.weight + module.bias
    assert not torch.allclose(expected, before)
    close(module(x), expected)
    close(torch.from_dlpack(layer(x.numpy())), expected.detach())


def test_what_pytorch_trained_is_saved_and_loaded_by_seqkit(tmp_path):
    module, x = to_torch(nn.LSTM(2), [3]), packed(torch.randn(12, 3))
    module(x).data.sum().backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    sk.save(tmp_path / "file", module.seqkit_layer)
    sk.load(tmp_path / "file", (other := to_torch(nn.LSTM(2), [3])).seqkit_layer)
    assert list(other.state_dict()) == ["cells.0.weight_x", "cells.0.weight_h", "cells.0.bias"]
    close(other.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("changed", ["weight", "input", "output"])
def test_a_change_in_place_before_backward_is_refused(changed):
    module, x = to_torch(nn.Dense(2, "tanh"), [3]), torch.randn(4, 3)
    loss = (y := module(x)).sum()
    {"weight": module.weight, "input": x, "output": y}[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_own_their_memory():
    a, b = nn.Parameter(np.zeros(3, "float32")), nn.Parameter(np.zeros(3, "float32"))
    module, x = to_torch(lambda x: x + a + b, parameters=[a, b]), torch.zeros(3, requires_grad=True)
    cotangent = torch.ones(3)
    for _ in range(3):
        module(x).backward(cotangent)
    assert [each.tolist() for each in (x.grad, *(p.grad for p in module.parameters()), cotangent)] == [[3] * 3] * 3 + [
        [1] * 3
    ]


def test_two_calls_a_retained_graph_frozen_weights_and_ties():
    original, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    first, second = to_torch(layer := from_torch(original)), to_torch(nn.Sequential(layer))
    assert len(list(torch.nn.ModuleList([first, second]).parameters())) == 2
    first.bias.requires_grad_(False)
    for loss in (original(original(original(x))).sum(), first(second(first(x))).sum()):
        loss.backward(retain_graph=True)
        loss.backward()
    close(first.weight.grad, original.weight.grad.T)
    assert first.bias.grad is None and layer.weight.grad is None


@pytest.mark.parametrize("called", [False, True])
def test_dtype_follows_the_module(called):
    original, x = torch.nn.LSTMCell(3, 4), torch.randn(5, 3)
    module = to_torch(from_torch(original))
    if called:
        module(x)
    close(module.double()(x.double()), original.double()(x.double()))
    with pytest.raises(ValueError, match=r"float32.*float64|float64.*float32"):
        module(x)


def test_mode_seed_statistics_and_recomputation():
    module, x = to_torch(nn.Sequential(nn.BatchNorm(), nn.Dropout(0.5)), [3]), torch.randn(40, 3, requires_grad=True)
    reference = torch.nn.BatchNorm1d(3)
    gradients = []
    for call in (module, lambda x: torch.utils.checkpoint.checkpoint(module, x, use_reentrant=True)):
        torch.manual_seed(1)
        call(x).square().sum().backward()
        gradients.append(x.grad)
        x.grad = None
    close(*gradients, rtol=0, atol=0)
    assert not torch.equal(module(x), module(x))
    for _ in range(5):
        reference(x)
    close(module.state_dict()["layers.0.running_var"], reference.running_var)
    assert len(list(module.parameters())) == 2
    close(torch.nn.Sequential(module).eval()(x), reference.eval()(x))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_in_inference(context):
    module, x = to_torch(nn.GRU(2), [3]), torch.randn(12, 3)
    with context():
        y = module(packed(x))
    assert not y.data.requires_grad
    close(y.data, module(packed(x)).data, rtol=0, atol=0)


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_independent(duplicate):
    module, x = to_torch(nn.GRU(2), [3]), packed(torch.randn(12, 3))
    expected, other = module(x)[0].detach(), duplicate(module)
    other(x)[0].sum().backward()
    torch.optim.SGD(other.parameters(), 1.0).step()
    close(module(x)[0], expected)
    assert not torch.allclose(other(x)[0], expected)
    with pytest.raises(TypeError, match="made from a function"):
        duplicate(to_torch(ops.tanh))


def test_a_compiled_model_steps_around_it():
    model, x = torch.nn.Sequential(torch.nn.Tanh(), to_torch(nn.Dense(2), [3])), torch.randn(4, 3)
    close(torch.compile(model, backend="eager")(x), model(x))


def test_a_graph_is_freed_without_the_cycle_collector():
    seen = []
    module = to_torch(lambda x: (seen.append(weakref.ref(y := ops.tanh(x))), y)[1])
    gc.disable()
    try:
        module(torch.ones(2, 3, requires_grad=True)).sum().backward()
        assert seen[0]() is None
    finally:
        gc.enable()


def test_parameters_that_pytorch_would_not_train_are_reported():
    with pytest.raises(ValueError, match=r"to_torch\(layer, \[64\]\)"):
        to_torch(nn.LSTM(2))
    forgotten = nn.Dense(2)
    with pytest.raises(ValueError, match="parameters="):
        to_torch(lambda x: forgotten(x))(torch.ones(1, 2, requires_grad=True)).sum().backward()
    with pytest.raises(TypeError, match="accelerate"):
        to_torch(torch.nn.LSTM(2, 2))


def test_kernels_run_on_pytorchs_threads_with_the_same_bits_also_after_a_fork_and_side_by_side(run_python):
    printed = run_python("""
        import multiprocessing, threading
        from concurrent.futures import ThreadPoolExecutor
        import torch, seqkit as sk

        module, inputs = sk.interop.accelerate(torch.nn.LSTM(256, 256)), [torch.randn(40, n, 256) for n in (1, 9)]

        def run(_=None):
            xs = [x.detach().requires_grad_() for x in inputs]
            ys = [module(x)[0] for x in xs]
            return b"".join(each.detach().numpy().tobytes() for each in (*ys, *torch.autograd.grad(ys, xs, ys)))

        results = set()
        for count in (1, 3, 2):
            torch.set_num_threads(count)
            results.add(run())
        print([thread.name for thread in threading.enumerate()])
        with ThreadPoolExecutor(3) as threads:
            results.update(threads.map(run, range(6)))
        (child := multiprocessing.get_context("fork").Process(target=module, args=inputs[1:])).start()
        child.join()
        print(len(results), child.exitcode)
        """)
    assert printed.splitlines() == ["['MainThread']", "1 0"]


@pytest.mark.parametrize("change", ["shared", "assigned", "flattened", "called with others"])
def test_the_layer_follows_its_module_into_other_memory(change):
    module, x = sk.interop.to_torch(layer := nn.Dense(300), [300]), torch.ones(1, 300)
    twos = {name: torch.full_like(tensor, 2) for name, tensor in module.state_dict().items()}
    if change == "shared":
        module.weight.share_memory_(), module.bias.share_memory_()
        module.load_state_dict(twos)
    elif change == "assigned":
        module.load_state_dict(twos, assign=True)
    elif change == "flattened":
        torch.nn.utils.vector_to_parameters(torch.full((301 * 300,), 2.0), module.parameters())
    else:
        module.load_state_dict(twos)
        torch.func.functional_call(module, {name: 0 * tensor for name, tensor in twos.items()}, x)
    assert all((values == 2).all() for values in layer.state_dict().values())
    assert (layer(x.numpy()).numpy() == 602).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_what_would_go_wrong_in_silence_is_refused():
    module, x = sk.interop.to_torch(nn.Dense(2), [3]), torch.ones(1, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="as a constant"), torch.no_grad():
        torch.jit.trace(module, x)


def test_setting_training_directly_sets_the_layers_mode():
    module, x = to_torch(nn.Sequential(nn.Dropout(0.5))), torch.ones(9, 9)
    assert not torch.equal(module(x), x)
    module.training = False
    assert torch.equal(module(x), x)


def test_ids_that_change_behind_pytorchs_back_change_no_gradient():
    module, ids = sk.interop.to_torch(nn.Embedding(3, 2).setup(sk.LoDTensor([0]))), torch.tensor([0, 2])
    y = module(ids)
    ids.numpy()[:] = 10**9
    y.sum().backward()
    assert next(module.parameters()).grad.tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize("recording", [False, True])
def test_a_forward_mode_tangent_is_refused_rather_than_dropped(recording):
    module, forward_ad = sk.interop.accelerate(torch.nn.GRU(2, 3)), torch.autograd.forward_ad
    with torch.set_grad_enabled(recording), forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        module(forward_ad.make_dual(torch.ones(4, 1, 2), torch.ones(4, 1, 2)))
