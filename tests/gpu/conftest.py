import pytest

from seqkit_kernels.cuda.recurrent import step


@pytest.fixture
def layouts(monkeypatch):
    """Those of the loop kernels that are generated."""
    seen, source = [], step.source
    monkeypatch.setattr(step, "source", lambda layout: seen.append(layout) or source(layout))
    return seen
