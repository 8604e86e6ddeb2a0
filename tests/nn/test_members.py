"""No parameter drops out of training or of a checkpoint: it is found, or the model is refused."""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import pickle
import types
import weakref

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, optim
from seqkit.nn import _members

X = sk.LoDTensor(np.ones((3, 4), "float32"), [2, 1])
GLOBAL = types.SimpleNamespace(dense=nn.Dense(4))


@dataclasses.dataclass
class Parts:
    head: object


@dataclasses.dataclass(frozen=True, slots=True)
class SlimParts:
    head: object


class Plain:
    def __init__(self, head):
        self.head = head

    def __call__(self, x):
        return self.head(x)


def holding(**attributes):
    model = nn.Layer()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    "value", [lambda w: w * 0.5, lambda w: w.detach(), np.array, lambda w: w.numpy().tolist(), lambda w: 0.0]
)
def test_only_a_parameter_replaces_a_parameter(value):
    weight = (dense := nn.Dense(4).setup([4])).weight
    with pytest.raises(TypeError, match=r"weight\.assign"):
        dense.weight = value(weight)
    assert dense.weight is weight


@pytest.mark.parametrize("value", [lambda w: w * 0.5, lambda w: w.detach(), np.array])
@pytest.mark.parametrize("kind", [dict, types.SimpleNamespace])
def test_one_that_was_replaced_in_a_container_is_refused_at_the_next_use(kind, value):
    optimizer = optim.SGD(model := holding(parts=kind(w=(weight := nn.Parameter([1.0])))))
    parts = model.parts if kind is dict else vars(model.parts)
    parts["w"] = value(weight)
    for use in (optimizer.step, model.state_dict):
        with pytest.raises(TypeError, match=r"'parts\.w'"):
            use()
    parts["w"] = nn.Parameter([2.0])
    assert list(model.state_dict()) == ["parts.w"]


def test_a_parameter_may_be_tied_or_removed():
    first, second = nn.Dense(4).setup([4]), nn.Dense(4).setup([4])
    second.weight, second.bias = first.weight, None
    assert len(nn.Sequential(first, second).parameters()) == 2


NAMED = {
    "parts.head": [
        lambda head: types.SimpleNamespace(head=head),
        Parts,
        SlimParts,
        lambda head: collections.UserDict(head=head),
        lambda head: types.MappingProxyType({"head": head}),
    ],
    "parts.0": [lambda head: collections.deque([head]), lambda head: collections.UserList([head])],
    "parts.0.head.1": [lambda head: [Parts([0, head])]],
    "parts.100": [lambda head: [*range(100), head]],
}


@pytest.mark.parametrize(("name", "hold"), [(name, hold) for name in NAMED for hold in NAMED[name]])
def test_a_layer_in_any_holder_with_names_is_found(name, hold, tmp_path):
    optimizer = optim.SGD(model := holding(parts=hold(head := nn.Dense(1))), 1)
    ops.sum(head(X)).backward()
    optimizer.step()
    sk.save(tmp_path / "file", model.eval())
    sk.load(tmp_path / "file", holding(parts=hold(loaded := nn.Dense(1))))
    assert list(model.state_dict()) == [f"{name}.weight", f"{name}.bias"]
    assert loaded.bias.item() == -3 and not head.training


def test_a_layer_behind_a_proxy_is_found():
    dense = nn.Dense(4).setup([4])
    assert list(holding(head=weakref.proxy(dense)).state_dict()) == ["head.weight", "head.bias"]


def test_a_layer_in_a_slot_is_found():
    class Slotted(nn.Layer):
        __slots__ = ("head",)

    (model := Slotted()).head = nn.Dense(1).setup([4])
    assert list(model.state_dict()) == ["head.weight", "head.bias"]


def test_an_attribute_names_a_layer_that_a_namespace_holds_too():
    head = nn.Dense(1, bias=False).setup([4])
    assert list(holding(parts=Parts(head), head=head).state_dict()) == ["head.weight"]


ITEMS = {
    "itself": lambda value: value,
    "pair": lambda value: ("word", value),
    "dataclass": Parts,
    "slots": SlimParts,
    "namespace of lists": lambda value: types.SimpleNamespace(tokens=[value]),
    "dict": lambda value: {"label": value},
}


@pytest.mark.parametrize("hold", [list, collections.deque, lambda items: dict(enumerate(items))])
@pytest.mark.parametrize("case", ITEMS)
def test_data_in_a_model_is_not_walked_item_by_item_yet_hides_no_parameter(case, hold, monkeypatch):
    data, walked, collect = [ITEMS[case](np.zeros(1) if i % 2 else i) for i in range(100)], [], _members._collect
    monkeypatch.setattr(_members, "_collect", lambda *arguments: walked.append(collect(*arguments)))
    assert holding(data=hold(data)).parameters() == [] and len(walked) == 1
    assert len(holding(data=hold([*data, ITEMS[case](nn.Parameter([1.0]))])).parameters()) == 1
    with pytest.raises(TypeError, match="reached only through"):
        holding(data=hold([*data, ITEMS[case](np.array([nn.Dense(1)]))])).parameters()


def through_helper(dense):
    def helper(x):
        return dense(x)

    return lambda x: helper(x)


def with_methods(dense):
    class Helpers:
        def __call__(self, x):
            return dense(x)

        @staticmethod
        def static(x):
            return dense(x)

        @classmethod
        def of_class(cls, x):
            return dense(x)

    return Helpers


def in_class(dense):
    return type("Shared", (nn.Layer,), {"dense": dense})()


HIDING = {
    "set": lambda dense: holding(parts={dense}),
    "frozenset in a list": lambda dense: holding(parts=[frozenset([dense])]),
    "object": lambda dense: holding(parts=Plain(dense)),
    "object array": lambda dense: holding(parts=np.array([dense])),
    "class attribute": in_class,
    "closure": lambda dense: nn.Sequential(lambda x: ops.tanh(dense(x))),
    "its weight": lambda dense: nn.Sequential(lambda x, w=dense.setup([4]).weight: x @ w),  # noqa: B008
    "default": lambda dense: nn.Sequential(lambda x, layer=dense: layer(x)),
    "comprehension": lambda dense: nn.Sequential(lambda x: sum(dense(x) for _ in range(2))),
    "loop": lambda dense: (lambda named: nn.Sequential(lambda x: [f(x) for f in named.values()]))({"a": dense}),
    "helper": lambda dense: nn.Sequential(through_helper(dense)),
    "decorated": lambda dense: nn.Sequential(sk.fast_math()(lambda x: dense(x))),
    "method": lambda dense: nn.Sequential(dense.__call__),
    "partial": lambda dense: nn.Sequential(functools.partial(dense)),
    "callable object": lambda dense: nn.Sequential(Plain(dense)),
    "__call__'s closure": lambda dense: nn.Sequential(with_methods(dense)()),
    "static method": lambda dense: (lambda kind: nn.Sequential(lambda x: kind.static(x)))(with_methods(dense)),
    "class method": lambda dense: (lambda kind: nn.Sequential(lambda x: kind.of_class(x)))(with_methods(dense)),
    "object's method": lambda dense: nn.Sequential(Plain(dense).__call__),
}
USES = {
    "parameters": lambda model, file: model.parameters(),
    "state_dict": lambda model, file: model.state_dict(),
    "optimiser": lambda model, file: optim.Adam([model]),
    "save": lambda model, file: sk.save(file, model),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", HIDING)
def test_a_layer_without_a_name_is_refused(case, use, tmp_path):
    with pytest.raises(TypeError, match="reached only through"):
        USES[use](HIDING[case](nn.Dense(4)), tmp_path / "file")


@pytest.mark.parametrize("case", HIDING)
def test_it_is_enough_to_hold_it_as_well(case):
    model = HIDING[case](dense := nn.Dense(4).setup([4]))
    assert len(holding(model=model, dense=dense).parameters()) == 2


def test_a_global_layer_behind_a_function_is_refused():
    with pytest.raises(TypeError, match=r"Dense is reached only through the function 'layers\.0'"):
        nn.Sequential(lambda x: GLOBAL.dense(x)).parameters()


def test_a_layer_that_is_hidden_later_is_refused_before_the_step():
    optimizer, dense = optim.SGD(model := nn.Sequential(nn.Dense(4))), nn.Dense(4)
    optimizer.step()
    model.layers.append(lambda x: dense(x))
    with pytest.raises(TypeError, match="reached only through"):
        optimizer.step()


def test_what_only_looks_at_the_model_or_its_settings_hides_nothing():
    class Model(nn.Layer):
        def __init__(self):
            self.scale, self.other, self.log = 2.0, nn.Dense(1), logging.getLogger("model")
            self.head = nn.Sequential(nn.Dense(4), lambda x: x * self.scale, self.scaled, ops.relu)
            self.optimizer, self.trainer = optim.SGD(self), Plain(self)
            self.trainer.teacher = nn.Dense(4)

        def scaled(self, x):
            return x * self.scale

    model = Model()
    model.last = model.head(X)
    assert len(model.parameters()) == len(model.head.parameters()) == 2
    assert not model.head.eval().training and model.other.training


def test_a_dropout_behind_a_function_follows_the_mode():
    dropout = nn.Dropout(0.5)
    model = nn.Sequential(lambda x: dropout(x)).setup([4])
    assert dropout.training and model.parameters() == []
    assert model.eval()(X).numpy().all()


@pytest.mark.parametrize("hold", [lambda w: w, lambda w: [w], Parts])
def test_a_trainable_tensor_is_refused(hold):
    with pytest.raises(TypeError, match=r"'w.*nn\.Parameter"):
        optim.SGD(holding(w=hold(sk.LoDTensor([1.0], requires_grad=True))))


@pytest.mark.parametrize("scale", [lambda w: w * 0.1, lambda w: (w - 0.5) / 3, lambda w: ops.reshape(w, (2, 1))])
def test_so_is_what_was_computed_from_a_parameter_that_the_model_does_not_hold(scale):
    weight = nn.Parameter([1.0, 2.0])
    with pytest.raises(TypeError, match=r"'w'.*after any scaling"):
        optim.SGD(holding(w=scale(weight)))
    assert list(holding(raw=weight, w=scale(weight)).state_dict()) == ["raw"]


def test_a_model_may_keep_the_results_of_another():
    embedded, rows = nn.Embedding(5, 4)(sk.LoDTensor([1, 2])), nn.Dense(4)(X)
    assert holding(embedded=embedded, rows=rows, pooled=ops.sum(rows)).parameters() == []


def partly_built():
    return nn.Embedding(5, 4).setup(sk.LoDTensor([1])), nn.Sequential(nn.GRU(4), nn.Dense(2))


def trains(first, second, optimizer):
    """Which parameters a step changes."""
    ops.sum((model := nn.Sequential(first, second))(sk.LoDTensor([1, 2], [2]))).backward()
    before = model.state_dict()
    optimizer.step()
    return {name for name, values in model.state_dict().items() if (values != before[name]).any()}


def extended(a, b):
    parameters = []
    parameters += a.parameters()
    parameters += b.parameters()
    return parameters


LISTS = {
    "whole": lambda a, b: nn.Sequential(a, b).parameters(),
    "sum": lambda a, b: a.parameters() + b.parameters(),
    "sum, unbuilt first": lambda a, b: b.parameters() + a.parameters(),
    "plain list first": lambda a, b: [a.weight] + b.parameters(),  # noqa: RUF005
    "extended": extended,
    "nested": lambda a, b: {"a": a.parameters(), "b": [b.parameters().copy()]},
}
COPIES = {
    "list": lambda a, b: list(nn.Sequential(a, b).parameters()),
    "filtered": lambda a, b: (p for p in nn.Sequential(a, b).parameters() if p.requires_grad),
    "slice": lambda a, b: nn.Sequential(a, b).parameters()[:],
    "chained": lambda a, b: itertools.chain(a.parameters(), b.parameters()),
    "sum of lists": lambda a, b: list(a.parameters()) + list(b.parameters()),
}


@pytest.mark.parametrize("case", LISTS)
def test_an_optimiser_of_a_partly_built_models_parameters_trains_all_of_it(case):
    layers = partly_built()
    assert len(trains(*layers, optim.Adam(LISTS[case](*layers)))) == 7


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"])
def test_so_does_its_copy(twin):
    layers = partly_built()
    assert len(trains(*twin((*layers, optim.Adam(nn.Sequential(*layers).parameters()))))) == 7


class MakesItsHeadInForward(nn.Layer):
    head = None

    def forward(self, x):
        self.head = self.head or nn.Dense(x.shape[1])
        return self.head(x)


def test_it_trains_a_layer_that_the_first_call_makes():
    first, second = partly_built()[0], MakesItsHeadInForward()
    assert len(trains(first, second, optim.Adam([first.weight] + second.parameters()))) == 3  # noqa: RUF005


def test_it_trains_a_cell_that_is_replaced_before_the_first_call():
    first, second = partly_built()
    optimizer = optim.Adam(first.parameters() + second.parameters())
    second[0].cells[0] = nn.RNNCell(4)
    assert len(trains(first, second, optimizer)) == 6


def test_a_parameter_that_is_taken_out_of_the_list_stays_out():
    layers = partly_built()
    (parameters := nn.Sequential(*layers).parameters()).pop()
    changed = trains(*layers, optim.Adam(parameters))
    assert len(changed) == 6 and "layers.0.weight" not in changed


@pytest.mark.parametrize("case", COPIES)
def test_a_copy_of_the_list_that_leaves_a_layer_untrained_is_refused(case):
    first, second = partly_built()
    optimizer = optim.Adam(COPIES[case](first, second))
    with pytest.raises(ValueError, match=r"copied from parameters\(\)"):
        trains(first, second, optimizer)
    assert trains(first, second.freeze(), optimizer) == {"layers.0.weight"}


@pytest.mark.parametrize("built", [False, True])
def test_another_optimiser_may_train_the_rest(built):
    first, second = partly_built()
    optimizer = optim.Adam(list(nn.Sequential(first, second).parameters()))
    optim.SGD(list(second.setup([4]).parameters()) if built else second)
    assert trains(first, second, optimizer) == {"layers.0.weight"}
