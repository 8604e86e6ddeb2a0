"""Resuming goes on at the saved learning rate, or at one that the call names."""

import json

import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import seqkit as sk
from seqkit import nn, optim

STEPS = 3
COSINE = optim.cosine_decay(0.1, 20)


@pytest.fixture
def resume(tmp_path):
    """Saves a run with one rate, and gives the optimiser that loads it, which was made with another."""

    def run(saved, given, version=2, **options):
        optimizer = optim.SGD(weight := nn.Parameter([1.0]), saved)
        for _ in range(STEPS):
            optimizer.step()
        sk.save(file := tmp_path / "run", weight, optimizer)
        if version == 1:
            with safe_open(file, "numpy") as stored:
                header, arrays = json.loads(stored.metadata()["header"]), stored.get_tensors()
            del header["architecture"], header["optimizer"]["schedule"]
            save_file(arrays, file, {"seqkit": "checkpoint", "format_version": "1", "header": json.dumps(header)})
        optimizer = optim.SGD(weight := nn.Parameter([2.0]), given)
        try:
            sk.load(file, weight, optimizer, **options)
        except ValueError:
            assert weight.item() == 2
            raise
        return optimizer

    return run


CHANGES = {
    "forgotten": (COSINE, 0.1),
    "forgotten, at the rate that it has now": (optim.step_decay(0.1, 100), 0.1),
    "new": (0.1, COSINE),
    "longer": (COSINE, optim.cosine_decay(0.1, 40)),
    "different only later": (optim.step_decay(0.1, 100), optim.step_decay(0.1, 1000)),
    "the user's own": (lambda step: 0.1, lambda step: 0.1 if step < STEPS else 0.2),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_refused(case, strict, resume):
    with pytest.raises(ValueError, match=r"schedule.*lr="):
        resume(*CHANGES[case], strict=strict)


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_may_be_asked_for(case, resume):
    assert resume(*CHANGES[case], lr=0.5).lr == 0.5
    assert resume(*CHANGES[case], lr=lambda step: step * 2.0).lr == 2 * STEPS


@pytest.mark.parametrize("given", [optim.cosine_decay(0.1, 20), lambda step: COSINE(step)], ids=["new", "wrapped"])
def test_the_same_schedule_goes_on(given, resume):
    assert resume(COSINE, given).lr == COSINE(STEPS)


def test_a_schedule_may_end_with_the_run(resume):
    assert resume(([0.1] * STEPS).__getitem__, ([0.1] * STEPS + [0.2]).__getitem__).lr == 0.2


def test_version_1_knows_only_that_there_was_a_schedule(resume):
    assert resume(COSINE, COSINE, version=1).lr == COSINE(STEPS)
    with pytest.raises(ValueError, match="saved with a learning-rate schedule"):
        resume(COSINE, 0.1, version=1)


def test_a_bad_rate(resume, tmp_path):
    with pytest.raises(ValueError, match="lr must be"):
        resume(0.1, 0.1, lr=-1)
    with pytest.raises(TypeError, match="pass the optimiser"):
        sk.load(tmp_path / "run", nn.Parameter([1.0]), lr=0.1)
