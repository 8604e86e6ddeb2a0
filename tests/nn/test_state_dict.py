"""Moving parameters' values out of one model and into another."""

import numpy as np
import pytest

from seqkit import nn
from support import assert_same_bits, random_tensor


def make():
    return nn.Sequential(nn.Dense(4, "tanh"), nn.LayerNorm(), nn.Dense(2))


@pytest.mark.parametrize("called", [False, True])
def test_round_trip_copies_the_values(called, rng):
    x, source, target = random_tensor(rng, [2, 3], 3), make(), make()
    expected, state = source(x).numpy(), source.state_dict()
    if called:
        target(x)
    target.load_state_dict(state)
    np.testing.assert_equal(target.state_dict(), state)
    for values in state.values():
        values[...] = 0
    assert_same_bits(target(x).numpy(), expected)
    assert_same_bits(source(x).numpy(), expected)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"layers.2.bias": None}, ValueError, "missing.*layers.2.bias"),
        ({"layers.2.extra": np.ones(2)}, ValueError, "unexpected.*layers.2.extra"),
        ({"layers.2.bias": np.ones(3)}, ValueError, "layers.2.bias.*shape"),
        ({"layers.2.bias": np.array(["a", "b"])}, TypeError, "layers.2.bias"),
    ],
    ids=["missing", "unexpected", "shape", "type"],
)
def test_a_refused_state_leaves_the_model_unchanged(change, error, words):
    model = make().setup([3])
    before = model.state_dict()
    state = {name: values + 1 for name, values in before.items()} | change
    with pytest.raises(error, match=words):
        model.load_state_dict({name: values for name, values in state.items() if values is not None})
    np.testing.assert_equal(model.state_dict(), before)


def test_without_strict_only_the_common_names_are_taken():
    model = make().setup([3])
    expected = model.state_dict() | {"layers.2.bias": np.float32([1, 2])}
    model.load_state_dict({"layers.2.bias": np.float64([1, 2]), "other": np.ones(1)}, strict=False)
    np.testing.assert_equal(model.state_dict(), expected)


@pytest.mark.parametrize("name", ["layers.2.bias", "layers.2.extra"])
def test_a_wrong_state_for_a_model_not_yet_called_is_refused_at_set_up(name):
    model = make()
    model.load_state_dict(make().setup([3]).state_dict() | {name: np.ones(5)})
    with pytest.raises(ValueError, match=name.split(".")[-1]):
        model.setup([3])


@pytest.mark.parametrize("dropped", ["layers.2.bias", "layers.2."])
def test_an_incomplete_state_for_a_model_not_yet_called_is_refused_by_set_up(dropped):
    state = {name: values for name, values in make().setup([3]).state_dict().items() if dropped not in name}
    model = make()
    with pytest.raises(ValueError, match=r"bias|weight"):
        model.load_state_dict(state)
        model.setup([3])


def test_without_strict_a_model_not_yet_called_skips_unknown_names():
    model = nn.Dense(2, bias=False)
    model.load_state_dict({"weight": np.ones((3, 2)), "bias": np.ones(2)}, strict=False)
    np.testing.assert_equal(model.setup([3]).state_dict(), {"weight": np.ones((3, 2))})


def test_what_was_skipped_is_returned():
    model = nn.Sequential(nn.Dense(2).setup([3]), nn.Dense(2))
    skipped = model.load_state_dict({"layers.0.bias": np.ones(2), "other": np.ones(1)}, strict=False)
    assert (skipped.missing, skipped.unexpected) == (["layers.0.weight", "layers.1"], ["other"])
    assert not model[0].load_state_dict(model[0].state_dict())


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("make_model", [make, lambda: nn.Dense(2)])
def test_without_strict_some_name_must_match(make_model, built):
    model = make_model().setup([3]) if built else make_model()
    with pytest.raises(ValueError, match=r"no name matches.*module\.bias"):
        model.load_state_dict({"module.bias": np.ones(2)}, strict=False)
        model.setup([3])


class Initialising(nn.Layer):
    """Every way in which `build` gives first values."""

    def __init__(self):
        self.early, self.dense = nn.Parameter([0.0]), nn.Dense(1)

    def build(self, shape):
        self.early.assign([1])
        self.add_parameter("added", 1).assign([1])
        self.direct = nn.Parameter([1.0])
        self.dense.setup(shape).bias.assign([1])

    def forward(self, x):
        return x


@pytest.mark.parametrize("strict", [False, True])
def test_build_does_not_overwrite_values_that_were_loaded_before_it(strict):
    state = {name: values + 5 for name, values in Initialising().setup([2]).state_dict().items()}
    (model := Initialising()).load_state_dict(state, strict)
    np.testing.assert_equal(model.setup([2]).state_dict(), state)


def test_a_parameter_that_build_makes_directly_must_be_among_the_values():
    state, model = Initialising().setup([2]).state_dict(), Initialising()
    del state["direct"]
    model.load_state_dict(state)
    with pytest.raises(ValueError, match=r"direct.*missing"):
        model.setup([2])


def test_one_number_does_not_fill_a_parameter_that_is_made_later():
    (model := nn.Dense(2, bias=False)).load_state_dict({"weight": np.float32(1)})
    with pytest.raises(ValueError, match="shape"):
        model.setup([3])
