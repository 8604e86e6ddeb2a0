import numpy as np
import pytest

import seqkit as sk


@pytest.fixture(autouse=True)
def _seeded():
    sk.seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["auto", "batch", "sequence", "reference"])
def path(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda-emulator"])
def device(request):
    return request.param
