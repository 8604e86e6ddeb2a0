"""The base class: set-up, finding parameters, modes and dtypes."""

import contextlib
import copy
import pickle

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops
from support import assert_same_bits, random_tensor


class Scale(nn.Layer):
    def __init__(self, init="ones"):
        self.init, self.built_for = init, []

    def build(self, shape):
        self.built_for.append(shape)
        self.add_parameter("scale", shape, self.init)

    def forward(self, x):
        return x * self.scale


class Tree(nn.Layer):
    def __init__(self):
        self.first, self.listed, self.named = Scale(), [Scale(), [Scale()]], {"head": nn.Dense(2)}
        self.again, self.tied, self.first.parent = self.first, [nn.Parameter([2.0])] * 2, self

    def forward(self, x):
        x = self.listed[1][0](self.listed[0](self.again(self.first(x)))) * self.tied[0] * self.tied[1]
        return x, self.named["head"](x)


class Late(nn.Layer):
    """Its sublayers' sizes depend on its input's."""

    def build(self, shape):
        self.dropout, self.embedding = nn.Dropout(0.5), nn.Embedding(2, shape[0])

    def forward(self, x):
        return self.dropout(x) + self.embedding(sk.LoDTensor([1]))


@pytest.fixture
def x(rng):
    return random_tensor(rng, [2, 0, 3], 3)


@pytest.mark.parametrize(
    "sample", [[3], (3,), 3, np.ones((7, 3), np.float32), sk.LoDTensor([[1.0] * 3], [1])], ids=type
)
def test_setup_takes_a_shape_or_an_example_and_builds_once(sample, x):
    model = Tree()
    model.setup(sample)
    assert [tuple(shape) for shape in model.output_shapes] == [(3,), (2,)]
    parameters = model.parameters()
    model(x), model.setup(sample)
    assert model.first.built_for == [(3,)] and model.training
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_setup_and_a_first_call_give_the_same_model(x):
    def output(setup):
        sk.seed(1)
        model = nn.Sequential(nn.Dense(4), nn.Dropout(0.5), nn.Dense(2))
        return (model.setup(x) if setup else model)(x).numpy(), model.output_shapes

    np.testing.assert_equal(output(True), output(False))


def test_a_model_that_begins_with_an_embedding_is_set_up_from_a_shape():
    model = nn.Sequential(nn.Embedding(9, 4), lambda x: ops.sequence_pool(x, "max"), nn.Dense(2))
    assert model.setup([1]).output_shapes == [(2,)]


def test_a_first_call_in_a_block_or_without_gradients_makes_trainable_parameters(x):
    traced, quiet, rnn = Scale(), Scale(), sk.DynamicRNN()
    with sk.no_grad():
        quiet(x)
    with rnn.block():
        rnn.output(traced(rnn.step_input(x)))
    ops.sum(rnn() + quiet(x)).backward()
    for layer in (traced, quiet):
        np.testing.assert_allclose(layer.scale.grad.numpy(), x.numpy().sum(0), rtol=1e-6)


def test_a_failed_set_up_can_be_tried_again(x):
    layer = nn.Dense(2)
    with pytest.raises(ValueError, match="Dense"):
        layer(np.ones(3))
    assert layer.parameters() == [] and layer(x).shape == (5, 2)


def test_sublayers_are_found_everywhere_and_shared_ones_count_once(x):
    model = Tree()
    ops.sum(model(x)[1]).backward()
    names = {"first.scale", "listed.0.scale", "listed.1.0.scale", "named.head.weight", "named.head.bias", "tied.0"}
    assert set(model.state_dict()) == names
    assert [p.grad is not None for p in model.parameters()] == [True] * 6
    model.zero_grad()
    assert [p.grad for p in model.parameters()] == [None] * 6
    assert [model.eval().listed[1][0].training, model.train().listed[1][0].training] == [False, True]


@pytest.mark.parametrize("built", [False, True])
def test_a_frozen_layer_passes_gradients_on_but_takes_none(built, x):
    model = nn.Sequential(nn.Dense(3), nn.Sequential(nn.Dense(2)))
    (model.setup(x) if built else model)[1].freeze()
    ops.sum(model(x)).backward()
    assert [p.grad is not None for p in model.parameters()] == [True, True, False, False]
    ops.sum(model.unfreeze()(x)).backward()
    assert all(p.grad is not None for p in model.parameters())


def test_sublayers_made_in_build_take_the_modes_and_dtype_of_their_owner(x):
    model = Late().eval().freeze().to(dtype="float64")
    y = model(x.astype("float64"))
    assert_same_bits(y.numpy(), x.numpy() + model.embedding.weight.numpy()[1])
    assert not y.requires_grad


def test_sublayers_made_in_build_take_values_loaded_before(x):
    state, model = Late().setup(x).state_dict(), Late()
    model.load_state_dict(state)
    np.testing.assert_equal(model.setup(x).state_dict(), state)
    assert model.dropout.training


def test_dtype_comes_from_to_else_from_the_first_floating_input(x):
    double = x.astype("float64")
    assert nn.Dense(2).setup(double).weight.dtype == np.float64
    assert nn.Dense(2).setup(x > 0, double).weight.dtype == np.float64
    assert nn.Dense(2).setup(x > 0).weight.dtype == np.float32
    assert nn.Sequential(nn.Embedding(2, 2)).to(dtype="float64")(sk.LoDTensor([1])).dtype == np.float64
    with pytest.raises(ValueError, match="float64"):
        nn.Dense(2).to(dtype="float32")(double)


def test_to_converts_parameters_and_gradients_in_place(x):
    layer = nn.Dense(2)
    ops.sum(layer(x)).backward()
    weight, values = layer.weight, layer.weight.numpy().astype(np.float64)
    assert layer.to(dtype=np.float64).weight is weight and weight.grad.dtype == np.float64
    np.testing.assert_allclose(layer(x.astype("float64")).numpy(), x.numpy() @ values, rtol=1e-13)


def test_a_parameter_owns_its_storage_and_products_see_assignments(x):
    array = np.ones((3, 2), np.float32)
    weight = nn.Parameter(array)
    array[:] = 2
    once = (x @ weight).numpy()
    weight.assign(array)
    array[:] = 3
    assert_same_bits((x @ weight).numpy(), 2 * once)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    with pytest.raises(ValueError, match="shape"):
        weight.assign(array.T)


def test_a_parameter_cannot_be_changed_through_an_alias():
    weight = nn.Parameter([[1.0], [2.0]])
    for alias in (weight.detach(), ops.reshape(weight, [2]), weight.with_lengths([2])):
        with contextlib.suppress(ValueError):  # a read-only array is as good as a copy
            alias.numpy()[0] = 5
    assert weight.numpy().tolist() == [[1], [2]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"])
def test_a_copy_is_equal_and_independent(duplicate, x):
    model = Tree().setup(x)
    twin = duplicate(model)
    assert_same_bits(twin(x)[1].numpy(), model(x)[1].numpy())
    ops.sum(twin(x)[1]).backward()
    assert [p.grad for p in model.parameters()] == [None] * len(twin.parameters())


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)])
def test_orthogonal_initial_values(shape):
    values = Scale("orthogonal").setup(shape).scale.numpy()
    np.testing.assert_allclose(np.linalg.svd(values, compute_uv=False), 1, rtol=1e-6)


def test_summary_lists_shapes_and_parameter_counts():
    model = nn.Sequential(nn.Dense(7), nn.Dense(2))
    assert "Dense" in str(model.summary())
    table = str(model.setup([5]).summary())
    assert all(word in table for word in ("[7]", "42", "16", "58"))
