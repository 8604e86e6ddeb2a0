"""Saving a run, and going on with it."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import nn, ops, optim, testing
from support import assert_same_bits, random_tensor


class Grown(nn.Layer):
    """Makes sublayers, and a parameter in a list, when it is built."""

    def __init__(self):
        self.blocks = []

    def build(self, shape):
        self.blocks.append(nn.Dense(shape[-1]))
        self.blocks.append(nn.Parameter(np.ones(shape[-1], "float32")))

    def forward(self, x):
        return self.blocks[0](x) * self.blocks[1].astype(x.dtype)


def make(hidden=4):
    recurrent = nn.LSTM(hidden, num_layers=2, bidirectional=True, dropout=0.3)
    return nn.Sequential(nn.Embedding(9, 3), recurrent, nn.BatchNorm(), nn.Dropout(0.2), Grown(), nn.Dense(9))


IDS = sk.LoDTensor(np.arange(23) % 9, [3, 0, 5, 1, 4, 6, 2, 2])
OPTIMIZERS = {
    "sgd": lambda model: optim.SGD(model, 0.1, momentum=0.9),
    "adam": lambda model: optim.Adam(model, optim.one_cycle(0.05, 12)),
    "adamw": lambda model: optim.AdamW(model, 0.01, betas=(0.8, 0.9), weight_decay=0.1),
}


def train(model, optimizer, epochs):
    losses = []
    for batch in (batch for _ in range(epochs) for batch in sk.data.batches(IDS, 4)):
        optimizer.zero_grad()
        ids = IDS[batch]
        (loss := ops.mean(ops.cross_entropy(model(ids), ids))).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.safetensors"


def resumes(file, make_optimizer, dtype=None, called=False):
    optimizer = make_optimizer(model := make().to(dtype=dtype))
    train(model, optimizer, 2)
    sk.save(file, model, optimizer)
    expected = train(model, optimizer, 2)

    sk.seed(1)
    optimizer = make_optimizer(resumed := make().to(dtype=dtype if called else None))
    train(resumed, optimizer, int(called))
    sk.load(file, resumed, optimizer)
    assert train(resumed, optimizer, 2) == expected
    assert list(resumed.state_dict()) == list(model.state_dict())
    for name, values in model.state_dict().items():
        assert_same_bits(resumed.state_dict()[name], values)


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_continues_bit_for_bit(kind, called, file):
    resumes(file, OPTIMIZERS[kind], called=called)


def test_a_new_model_takes_the_files_dtype(file):
    resumes(file, OPTIMIZERS["adam"], np.float64)


def test_a_new_model_still_goes_to_the_device_of_its_first_input(cuda, file, rng):
    x = random_tensor(rng, [2, 1], 3).to(cuda)
    runs = [(model, optim.Adam(model)) for model in (nn.Dense(2), nn.Dense(2))]

    def step(model, optimizer):
        optimizer.zero_grad()
        ops.sum(model(x) ** 2).backward()
        optimizer.step()

    step(*runs[0])
    sk.save(file, *runs[0])
    sk.load(file, *runs[1])
    for run in runs:
        step(*run)
    assert runs[1][0].weight.device == cuda
    assert_same_bits(runs[1][0].weight.numpy(), runs[0][0].weight.numpy())


def test_to_and_the_first_input_decide_the_dtype(file, rng):
    sk.save(file, nn.GRU(2).to(dtype="float64").setup([3]))
    told, fed = nn.GRU(2).to(dtype="float32"), nn.GRU(2)
    sk.load(file, told)
    sk.load(file, fed)
    assert told.parameters()[0].dtype == np.float32 and fed.parameters()[0].dtype == np.float64
    x = random_tensor(rng, [2], 3)
    assert_same_bits(fed.run(x)[0], told(x))


def test_a_loaded_model_has_its_parameters_and_can_be_saved_again_before_any_call(file, tmp_path):
    train(model := make(), optimizer := optim.Adam(model), 1)
    sk.save(file, model, optimizer)
    for source in (file, tmp_path / "again"):
        sk.load(source, loaded := make(), other := optim.Adam(loaded))
        assert len(loaded.parameters()) == len(model.parameters())
        sk.save(tmp_path / "again", loaded, other)
    expected = train(model, optimizer, 1)
    sk.load(tmp_path / "again", loaded, other)
    assert train(loaded, other, 1) == expected


def test_a_loaded_model_passes_a_gradient_check_as_its_first_use(file, rng):
    sk.save(file, nn.GRU(2).setup([3]))
    sk.load(file, loaded := nn.GRU(2))
    assert "weight_h" in str(testing.check_gradients(loaded, random_tensor(rng, [2, 1], 3)))
    assert loaded.parameters()[0].dtype == np.float32


def test_a_rate_set_by_hand_and_the_other_settings_come_back(file):
    optimizer = optim.Adam(model := nn.Dense(1).setup([1]), 0.1, betas=(np.float32(0.5), 0.75), eps=1e-3)
    optimizer.lr *= 0.5
    sk.save(file, model, optimizer)
    sk.load(file, model, other := optim.Adam(model))
    assert (other.lr, other.betas, other.eps) == (0.05, (0.5, 0.75), 1e-3)


def test_a_layer_that_was_not_used_yet_is_built_later_as_it_would_have_been(file):
    model, resumed = [nn.Dense(2).setup([3]), nn.Dense(4)], [nn.Dense(2), nn.Dense(4)]
    sk.save(file, model, optim.SGD(model))
    model[1].setup([5])
    sk.load(file, resumed, optim.SGD(resumed))
    assert_same_bits(resumed[1].setup([5]).weight, model[1].weight)


def test_values_that_wait_for_a_first_call_are_saved_too(file):
    waiting = nn.Dense(2, bias=False)
    waiting.load_state_dict({"weight": np.arange(6.0).reshape(2, 3).T})
    sk.save(file, waiting)
    sk.load(file, loaded := nn.Dense(2, bias=False))
    assert loaded.setup([3]).weight.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_parameters_shared_frozen_empty_0d_and_oddly_named(file):
    def parts(value):
        shared = nn.Parameter(np.full(2, value))
        named = {"output_shapes": nn.Parameter(value), "é/ .": nn.Parameter(np.empty((0, 2)))}
        return [shared, named, shared, nn.Parameter([value], requires_grad=False)]

    sk.save(file, parts(3.0))
    sk.load(file, loaded := parts(0.0))
    assert [loaded[0].numpy().tolist(), loaded[1]["output_shapes"].item(), loaded[3].item()] == [[3, 3], 3, 3]
    assert not loaded[3].requires_grad


def test_two_parameters_of_one_name_are_refused(file):
    with pytest.raises(ValueError, match="two parameters named"):
        sk.save(file, [{1: nn.Parameter(1.0), "1": nn.Parameter(2.0)}])


def test_without_strict_an_encoder_is_taken_and_a_new_head_left(file):
    sk.save(file, saved := {"encoder": nn.GRU(4).setup([3]), "tags": nn.Dense(5).setup([4])})
    model = {"encoder": nn.GRU(4), "classes": nn.Dense(2)}
    skipped = sk.load(file, model, optim.Adam(model), strict=False)
    assert skipped == (["model.classes", "__optimizer__"], ["model.tags.bias", "model.tags.weight"], [])
    np.testing.assert_equal(model["encoder"].state_dict(), saved["encoder"].state_dict())
    assert model["classes"].setup([4]).weight.shape == (4, 2)


def test_a_layer_without_parameters_may_be_added_or_dropped(file):
    plain, with_dropout = ({"dense": nn.Dense(2), **more} for more in ({}, {"dropout": nn.Dropout(0.5)}))
    plain["dense"].setup([3])
    sk.save(file, plain)
    sk.load(file, with_dropout)
    sk.save(file, with_dropout)
    sk.load(file, plain)
    assert_same_bits(with_dropout["dense"].weight, plain["dense"].weight)


def changed(index, *layers):
    model = make()
    model.layers[index : index + 1] = layers
    return model


MISMATCHES = {
    "size": (lambda: make(5), optim.Adam, r"layers.1.cells.0.weight_x has shape \(3, 16\) there, but \(3, 20\)"),
    "late size": (lambda: changed(5, nn.Dense(10)), optim.Adam, "layers.5.weight has shape"),
    "no bias": (lambda: changed(5, nn.Dense(9, bias=False)), optim.Adam, "unexpected in it: .'layers.5.bias"),
    "shorter": (lambda: changed(5), optim.Adam, "unexpected in it: .*layers.5.weight"),
    "longer": (lambda: changed(6, nn.Dense(9)), optim.Adam, "Missing from the file: .'layers.6"),
    "parameters for none": (lambda: changed(3, nn.LayerNorm()), optim.Adam, "Missing from the file: .'layers.3"),
    "optimiser": (make, optim.AdamW, "optimiser Adam, not of AdamW"),
    "fewer trained": (make, lambda model: optim.Adam(model[0]), "also trained .*layers.1"),
}


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatched_file_is_refused_at_once_and_changes_nothing(case, called, file):
    make_other, make_optimizer, words = MISMATCHES[case]
    train(model := make(), optimizer := optim.Adam(model), 1)
    sk.save(file, model, optimizer)
    runs = []
    for attempt in (False, True):
        sk.seed(2)
        optimizer = make_optimizer(other := make_other())
        if called:
            ops.sum(other(IDS)).backward()
            optimizer.step()
        if attempt:
            with pytest.raises(ValueError, match=words):
                sk.load(file, other, optimizer)
        ops.sum(other(IDS)).backward()
        optimizer.step()
        runs.append(other.state_dict())
    np.testing.assert_equal(*runs)


def test_a_layer_of_another_kind_is_named(file):
    sk.save(file, nn.Sequential(nn.Dense(2)).setup([3]))
    with pytest.raises(ValueError, match=r"layer 'layers.0': Conv2D takes"):
        sk.load(file, nn.Sequential(nn.Conv2D(2, 1)))


def test_wrong_arguments(file):
    model = nn.Dense(2).setup([3])
    with pytest.raises(TypeError, match="path must be"):
        sk.save(model, file)
    with pytest.raises(TypeError, match="takes a layer"):
        sk.save(file, model.state_dict())
    with pytest.raises(TypeError, match="optimizer must be"):
        sk.save(file, model, model)
    with pytest.raises(ValueError, match="not in the model"):
        sk.save(file, model, optim.Adam(nn.Dense(1).setup([1])))
    assert not file.exists()
    sk.save(file, model)
    with pytest.raises(ValueError, match="without an optimiser"):
        sk.load(file, model, optim.Adam(model))
    with pytest.raises(ValueError, match="pass the model"):
        sk.load(file)


def test_a_strict_load_skips_nothing(file):
    sk.save(file, nn.Dense(2).setup([3]))
    assert not sk.load(file, nn.Dense(2))


def test_without_strict_the_moments_that_are_not_wanted_are_named(file):
    train(model := make(), optimizer := optim.Adam(model), 1)
    sk.save(file, model, optimizer)
    skipped = sk.load(file, model, optim.Adam(model.layers[:-1]), strict=False)
    assert skipped == ([], ["__optimizer__.layers.5.weight", "__optimizer__.layers.5.bias"], [])


@pytest.mark.parametrize("nothing", [lambda: nn.GRU(4), lambda: nn.GRU(4).parameters(), list, dict, nn.Flatten])
def test_there_must_be_something_to_save(nothing, file):
    with pytest.raises(ValueError, match="no parameters"):
        sk.save(file, nothing())
    assert not file.exists()


@pytest.mark.parametrize("other", [lambda: nn.Sequential(nn.GRU(4)), lambda: nn.Dense(4), Grown])
def test_without_strict_something_must_match(other, file):
    sk.save(file, nn.GRU(4).setup([4]))
    with pytest.raises(ValueError, match=r"no name matches.*cells\.0"):
        sk.load(file, model := other(), strict=False)
    assert model.parameters() == []


def test_a_list_of_parameters_that_has_grown_has_no_lasting_names(file):
    optim.SGD(parameters := (model := nn.Dense(2)).parameters())
    model.setup([3])
    with pytest.raises(ValueError, match="layer itself"):
        sk.save(file, parameters)


class SetsUp(nn.Layer):
    def __init__(self):
        self.given, self.deep = nn.Dense(3), nn.Sequential(nn.GRU(3), Grown())

    def build(self, shape):
        self.given.setup(shape).bias.assign(np.ones(3))
        self.made = nn.Dense(2).setup(*self.deep.setup(*self.given.output_shapes).output_shapes)

    def forward(self, x):
        return self.made(self.deep(self.given(x)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_whose_build_sets_up_its_sublayers(strict, dtype, file, rng):
    x = random_tensor(rng, [2, 1], 4).astype(dtype)
    saved = SetsUp().setup(x)
    for parameter in saved.parameters():
        parameter.assign(rng.standard_normal(parameter.shape))
    sk.save(file, saved)
    sk.load(file, loaded := SetsUp(), strict=strict)
    assert_same_bits(loaded(x), saved(x))


def test_sublayers_that_build_sets_up_still_follow_the_first_input(cuda, rng):
    class Sized(nn.Layer):
        def __init__(self):
            self.dense = nn.Dense(2)

        def build(self, shape):
            self.dense.setup(shape)

        def forward(self, x):
            return self.dense(x)

    (model := Sized())(random_tensor(rng, [2], 3).astype("float64").to(cuda))
    assert (model.dense.weight.device, model.dense.weight.dtype) == (cuda, np.float64)


def test_without_strict_a_later_build_does_not_initialise_what_was_loaded(file):
    (saved := SetsUp().setup([4])).given.bias.assign([4, 5, 6])
    saved.made, model = None, SetsUp()
    sk.save(file, saved)
    sk.load(file, model, strict=False)
    assert model.setup([4]).given.bias.numpy().tolist() == [4, 5, 6]


def draws():
    ones = sk.LoDTensor(np.ones(64, "float32"))
    weights, mask = nn.Dense(2).setup([2]).weight, nn.Dropout(0.5)(ones)
    return weights.numpy().tolist(), mask.numpy().tolist(), np.concatenate(sk.data.batches(IDS, 4)).tolist()


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_loading_weights_alone_leaves_the_random_state_alone(with_optimizer, file):
    train(model := make(), optimizer := optim.Adam(model), 1)
    sk.save(file, model, optimizer if with_optimizer else None)
    sk.seed(5)
    expected = draws()
    sk.seed(5)
    sk.load(file, make())
    assert draws() == expected


def test_no_draw_is_made_twice_after_a_load_that_left_new_weights(file):
    sk.save(file, nn.Dense(2).setup([2]))
    wider = nn.Dense(2)
    wider.build = lambda shape: (nn.Dense.build(wider, shape), wider.add_parameter("extra", (2, 2), "normal"))
    assert sk.load(file, wider, strict=False).missing == ["extra"]
    later = [nn.Layer().add_parameter("extra", (2, 2), "normal").numpy() for _ in range(3)]
    assert not np.isin(later, wider.extra.numpy()).any()
