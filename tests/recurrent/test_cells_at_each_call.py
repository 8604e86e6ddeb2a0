"""A cell computes what its Python says at this call, whatever it said at the last."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import seqkit as sk
from op_table import CASES, several
from recurrent.harness import LENGTHS, assert_close, assert_matches_numpy, flatten, normal, numpy_scan, scan, softmax
from recurrent.test_block import Cube
from recurrent.test_layers import HIDDEN, WIDTH, gru_step, lstm_step, parameters_of, relu, rnn_step
from seqkit import nn, ops, testing
from seqkit._recurrent.builder import Builder
from support import assert_same_bits

SCALE = 1.0


class Cell(nn.Layer):
    """Its step is `step(cell, x, h)`."""

    state_size, scale = WIDTH, 1.0

    def __init__(self, step):
        self.step = step

    def build(self, *shapes):
        self.add_parameter("w", (WIDTH, WIDTH))

    def forward(self, x, h):
        return self.step(self, x, h)


def layer_of(step, **options):
    layer = nn.Recurrent(lambda: Cell(step), **options)
    return layer, layer.cells[0]


def running_sums(x):
    return np.concatenate([rows.cumsum(0) for rows in x.to_sequences()])


def unrolled(step, x, states=1, size=HIDDEN):
    zeros = [np.zeros(size)] * states
    return np.array([row for rows in x.to_sequences() for row in numpy_scan(step, rows, *zeros)[0]])


def values_of(cell):
    return {name: parameter.numpy() for name, parameter in parameters_of(cell).items()}


@pytest.fixture
def x(rng):
    return normal(rng, [WIDTH], LENGTHS)


@pytest.fixture
def traces(monkeypatch):
    """The plan of each trace from here on."""
    plans, finish = [], Builder.finish

    def noted(builder, outputs):
        plans.append((traced := finish(builder, outputs)).planned)
        return traced

    monkeypatch.setattr(Builder, "finish", noted)
    return plans


@pytest.mark.parametrize("place", ["dict", "list", "array", "namespace", "global", "class", "closure", "sublayer"])
def test_a_setting_is_read_wherever_it_lives(place, x, monkeypatch):
    scale, table, row, array, config = 1.0, {"scale": 1.0}, [1.0], np.ones(WIDTH), SimpleNamespace(scale=1.0)
    scaled, change = {
        "dict": (lambda cell, x: x * table["scale"], lambda: table.update(scale=3.0)),
        "list": (lambda cell, x: x * sum(row), lambda: row.append(2.0)),
        "array": (lambda cell, x: x * (array + 0), lambda: array.fill(3.0)),
        "namespace": (lambda cell, x: x * config.scale, lambda: setattr(config, "scale", 3.0)),
        "global": (lambda cell, x: x * SCALE, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)),
        "class": (lambda cell, x: x * cell.scale, lambda: monkeypatch.setattr(Cell, "scale", 3.0)),
        "closure": (lambda cell, x: x * scale, lambda: None),
        "sublayer": (lambda cell, x: cell.inner(x), lambda: cell.inner.layers.append(lambda x: x * 3)),
    }[place]
    layer, cell = layer_of(lambda cell, x, h: h + scaled(cell, x))
    cell.inner = nn.Sequential()
    assert_close(layer(x), running_sums(x))
    change()
    scale = 3.0
    assert_close(layer(x), 3 * running_sums(x))


def test_another_number_or_batch_needs_no_new_plan(rng, traces):
    layer, cell = layer_of(lambda cell, x, h: h * cell.scale + x @ nn.Dropout(cell.scale)(cell.w))
    for cell.scale, lengths in [(0.5, LENGTHS), (0.25, [7])]:
        layer(normal(rng, [WIDTH], lengths))
    with sk.no_grad():
        assert not layer(normal(rng, [WIDTH], [1, 1])).requires_grad
    assert len(traces) == 3 and len(set(traces)) == 1


@pytest.mark.parametrize("case", [case for case in CASES if case.reads == "row"], ids=str)
def test_no_op_needs_a_new_plan_when_it_is_traced_again(case, rng, traces):
    arrays = case.draw(rng, [2], np.float64)
    for _ in range(2):
        rnn = sk.DynamicRNN()
        with rnn.block():
            rnn.step_input(sk.LoDTensor(np.zeros(2), [2]))
            inputs = [
                sk.LoDTensor(array) if each.per == "shared" else rnn.step_input(sk.LoDTensor(array, [2]))
                for each, array in zip(case.inputs, arrays, strict=True)
            ]
            rnn.output(*several(case.op(*inputs)))
    assert traces[0] is traces[1]


ON_A_WEIGHT = {
    "sum over two axes": (lambda w: ops.sum(ops.reshape(w, (1, 3, 3)), (0, 2)), lambda w: w.sum(1)),
    "norm": (lambda w: w / ops.sqrt(ops.sum(w * w)), lambda w: w / np.linalg.norm(w)),
    "mean": (ops.mean, np.mean),
    "max": (ops.max, np.max),
    "softmax": (partial(ops.softmax, axis=0), softmax),
    "rows by index": (lambda w: w[[2, 0, 0]], lambda w: w[[2, 0, 0]]),
    "top_k": (lambda w: ops.top_k(w, 3)[0], lambda w: -np.sort(-w)),
    "product": (lambda w: w @ ops.transpose(w), lambda w: w @ w.T),
    "sequence op": (lambda w: ops.sequence_reverse(w.with_lengths([3])).with_lengths(None), lambda w: w[::-1]),
    "number": (lambda w: w * float(w.shape[0] + np.sign(w.numpy()[0, 0])), lambda w: w * (3 + np.sign(w[0, 0]))),
    "function": (Cube.apply, lambda w: w**3),
}


@pytest.mark.parametrize(("ours", "theirs"), ON_A_WEIGHT.values(), ids=ON_A_WEIGHT)
def test_any_op_on_a_weight_follows_it_and_gives_it_a_gradient(ours, theirs, path, x, rng):
    layer, cell = layer_of(lambda cell, x, h: ops.tanh(x + h @ (np.ones((WIDTH, WIDTH)) * ours(cell.w))), path=path)

    def one_sequence(rows, w):
        step = lambda x, h: np.tanh(x + h @ (np.ones((WIDTH, WIDTH)) * theirs(w)))  # noqa: E731
        return numpy_scan(step, rows, np.zeros(WIDTH))[:1]

    layer(x)
    for sign in (1, -1):
        cell.w.assign(sign * rng.uniform(0.1, 0.5, (WIDTH, WIDTH)))
        assert_matches_numpy(layer(x), one_sequence, [x], {"w": cell.w})


def test_dropout_on_a_weight_is_drawn_at_each_call_and_masks_its_gradient(path, device):
    drop, masks = nn.Dropout(0.5), set()
    layer, cell = layer_of(lambda cell, x, h: 0 * h + x @ drop(cell.w), path=path)
    x = sk.LoDTensor(np.tile(np.eye(WIDTH), (2, 1)), [4, 2], device=device)
    for _ in range(6):
        layer.zero_grad()
        ops.sum(y := layer(x)).backward()
        masks.add((mask := y.numpy()[:WIDTH] != 0).tobytes())
        assert_close(y, np.tile(cell.w.numpy() * mask * 2, (2, 1)))
        assert_close(cell.w.grad, mask * 4.0)
    assert len(masks) > 3


def test_a_penalty_that_a_cell_keeps_is_that_of_this_call(x):
    def step(cell, x, h):
        penalties.append(ops.sum(cell.w * cell.w))
        return h + x

    (layer, cell), penalties = layer_of(step), []
    layer(x)
    cell.w.assign(np.full((WIDTH, WIDTH), 2.0))
    layer(x)
    penalties[-1].backward()
    assert penalties[-1].item() == 36 and (cell.w.grad.numpy() == 4).all()
    sk.no_grad()(layer)(x)
    assert not penalties[-1].requires_grad


def test_a_weight_may_be_assigned_before_its_use_but_not_after(x):
    def before(cell, x, h):
        cell.w.assign(2 * np.eye(WIDTH))
        return h + x @ cell.w

    def after(cell, x, h):
        new = h + x @ cell.w
        cell.w.assign(2 * np.eye(WIDTH))
        return new

    layer, cell = layer_of(before)
    assert_close(layer(x), 2 * running_sums(x))
    cell.step = after
    for call in (lambda: layer(x), lambda: scan(cell, x, WIDTH)):
        with pytest.raises(ValueError, match="Assign before its first use"):
            call()


def test_the_state_size_is_read_at_each_call(x):
    layer, cell = layer_of(lambda cell, x, h: h + x[:, :1])
    assert layer(x).shape == x.shape
    cell.state_size = 2
    assert_close(layer.run(x, np.ones((len(LENGTHS), 2)))[0], 1 + running_sums(x)[:, [0, 0]])


def test_no_grad_changes_no_bit_of_a_cell_that_uses_it_too(x):
    def step(cell, x, h):
        with sk.no_grad():
            gate = h @ cell.w + x @ cell.w + x
        return ops.tanh(gate + x)

    layer, _ = layer_of(step)
    assert_same_bits(sk.no_grad()(layer)(x), layer(x))


def test_a_cell_may_run_another_layer_on_a_tensor_from_outside(x, rng):
    encoder, context = nn.GRU(WIDTH), normal(rng, [2], [4])
    layer, _ = layer_of(lambda cell, x, h: h + x * encoder.run(context)[1])
    for context in (context, normal(rng, [2], [3])):  # noqa: B020
        assert_close(layer(x), running_sums(x) * encoder.run(context)[1].numpy())
    testing.check_gradients(layer, x, parameters=encoder)


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_replaced_cells_are_those_that_run_and_are_saved(kind, x):
    layer, other, third = kind(HIDDEN), kind(HIDDEN + 1), nn.LSTM(2, num_layers=2)
    layer(x)
    layer.cells[0] = other.cells[0]
    assert_same_bits(layer(x), other(x))
    assert list(map(id, layer.parameters())) == list(map(id, other.parameters()))
    layer.cells = tuple(third.cells)
    state = third.run(x)[1]
    for got, expected in zip(flatten(layer.run(x, state)), flatten(third.run(x, state)), strict=True):
        assert_same_bits(got, expected)
    assert layer.explain() == third.explain()


def test_cells_of_two_kinds_run_but_share_no_state(x):
    layer, gru = nn.LSTM(HIDDEN), nn.GRU(HIDDEN)
    expected = gru(layer(x))
    layer.cells += gru.cells
    assert_same_bits(layer(x), expected)
    for call in (lambda: layer.run(x), lambda: layer(x, np.zeros((len(LENGTHS), 2 * HIDDEN)))):
        with pytest.raises(ValueError, match=r"states have \[2, 1\] tensors"):
            call()


@pytest.mark.parametrize(
    ("cells", "error", "words"),
    [
        ([], ValueError, "2 for each layer, but holds 0"),
        ([nn.GRUCell(2)], ValueError, "2 for each layer, but holds 1"),
        ([ops.tanh] * 2, TypeError, "nn.Layer, not function"),
        ([nn.Dense(2)] * 2, TypeError, "state_size"),
    ],
)
def test_bad_cells_are_refused_at_the_call(cells, error, words, x):
    layer = nn.GRU(2, bidirectional=True)
    layer.cells = cells
    with pytest.raises(error, match=words):
        layer(x)


STANDARD = {"RNN": (rnn_step, 1), "LSTM": (lstm_step, 2), "GRU": (gru_step, 1)}


@pytest.mark.parametrize("kind", STANDARD)
def test_a_standard_cell_is_not_traced_again_yet_reads_everything_afresh(kind, x, rng, traces):
    layer, (step, states) = getattr(nn, kind)(HIDDEN), STANDARD[kind]
    (cell,), _ = layer.cells, layer(x)
    traces.clear()
    cell.weight_h = nn.Parameter(rng.standard_normal(cell.weight_h.shape))
    cell.weight_x.assign(rng.standard_normal(cell.weight_x.shape))
    assert_close(layer(x), unrolled(partial(step, **values_of(cell)), x, states))
    assert not traces

    setattr(cell, "activation" if kind == "RNN" else "candidate_activation", "relu")
    cell.bias = None
    step = partial(step, bias=0, **{"activation" if kind == "RNN" else "candidate": relu})
    assert_close(layer(x), unrolled(partial(step, **values_of(cell)), x, states))


def test_a_standard_cell_may_tie_its_weights(x):
    layer = nn.RNN(WIDTH).setup(x)
    (cell,) = layer.cells
    cell.weight_h = cell.weight_x

    def one_sequence(rows, w, bias):
        return numpy_scan(partial(rnn_step, weight_x=w, weight_h=w, bias=bias), rows, np.zeros(WIDTH))[:1]

    assert_matches_numpy(layer(x), one_sequence, [x], {"w": cell.weight_x, "bias": cell.bias})


def test_a_standard_cell_refuses_what_no_longer_fits(x, rng):
    layer = nn.GRU(HIDDEN).setup(x)
    with pytest.raises(ValueError, match="was set up for rows of shape"):
        layer(normal(rng, [WIDTH + 1], LENGTHS))
    layer.cells[0].weight_h = nn.Parameter(np.ones((HIDDEN, HIDDEN * 6)))
    with pytest.raises(ValueError, match="broadcasting"):
        layer(x)


@pytest.mark.parametrize("how", ["subclass", "instance", "class", "base class", "property"])
def test_a_standard_cell_with_a_users_code_is_traced_at_each_call(how, x, monkeypatch):
    layer, forward, call = nn.RNN(HIDDEN).setup(x), nn.RNNCell.forward, nn.Layer.__call__
    (cell,), settings = layer.cells, SimpleNamespace()
    w = values_of(cell)

    def scaled(cell, x, h):
        return forward(cell, x * settings.scale, h)

    if how == "subclass":
        cell.__class__ = type("Scaled", (nn.RNNCell,), {"forward": scaled})
    elif how == "instance":
        cell.forward = partial(scaled, cell)
    elif how == "class":
        monkeypatch.setattr(nn.RNNCell, "forward", scaled)
    elif how == "base class":
        monkeypatch.setattr(nn.Layer, "__call__", lambda f, x, *h: call(f, x * settings.scale if h else x, *h))
    else:
        weight = property(lambda cell: vars(cell)["weight_x"] * settings.scale)
        monkeypatch.setattr(nn.RNNCell, "weight_x", weight, raising=False)
    for settings.scale in (2.0, -0.5):
        assert_close(layer(x), unrolled(lambda x, h: rnn_step(x * settings.scale, h, **w), x))


@pytest.mark.parametrize("kind", STANDARD)
def test_a_subclass_gives_the_bits_of_the_standard_cell(kind, x):
    layer = getattr(nn, kind)(HIDDEN).setup(x)
    expected, (cell,) = layer(x), layer.cells
    cell.__class__ = type("Subclass", (type(cell),), {})
    assert_same_bits(layer(x), expected)


def test_a_cell_in_a_block_sees_each_change(rng):
    layer, cell = layer_of(lambda cell, x, h: h + x * ops.mean(cell.w) * cell.scale)
    x = normal(rng, [WIDTH], [[2, 0, 3], LENGTHS])
    for cell.scale in (1.0, 3.0):
        y, _ = scan(lambda rows, h: ops.sequence_pool(layer(rows), "sum"), x, WIDTH)
        sums = [rows.cumsum(0).sum(0) for rows in x.with_lengths(LENGTHS).to_sequences()]
        assert_close(y, np.array(sums) * cell.w.numpy().mean() * cell.scale)


def test_threads_that_share_a_layer_each_run_their_own_trace(x):
    local, interval = threading.local(), sys.getswitchinterval()
    layer, _ = layer_of(lambda cell, x, h: h + (x * local.scale if local.scale % 2 else -x * -local.scale))
    standard = nn.LSTM(HIDDEN).setup(x)
    expected, local.scale = standard(x), 1
    layer(x)

    def work(scale):
        local.scale = scale
        for _ in range(20):
            assert_close(layer(x), scale * running_sums(x))
            assert_same_bits(standard(x), expected)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(1, 5)))
    finally:
        sys.setswitchinterval(interval)


def test_an_exception_in_a_cell_leaves_no_state_behind(x):
    layer, cell = layer_of(lambda cell, x, h: 1 / 0)
    with sk.no_grad():
        with pytest.raises(ZeroDivisionError):
            layer(x)
        assert not (x * 2).requires_grad
    cell.step = lambda cell, x, h: h + x
    assert_close(layer(x), running_sums(x))


def test_explain_describes_the_last_call(x):
    layer, cell = layer_of(lambda cell, x, h: ops.tanh(h + x))
    with pytest.raises(ValueError, match="call the layer"):
        layer.explain()
    layer(x)
    cell.step = lambda cell, x, h: ops.sigmoid(h + x)
    assert "tanh" in layer.explain()
    layer(x)
    assert "sigmoid" in layer.explain() and "tanh" not in layer.explain()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"])
def test_a_copy_runs_its_own_cells(duplicate, x):
    layer = nn.GRU(HIDDEN)
    expected, twin = layer(x), duplicate(layer)
    layer.cells[0].weight_x.assign(np.zeros((WIDTH, 3 * HIDDEN)))
    assert_same_bits(twin(x), expected)
