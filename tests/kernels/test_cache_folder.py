"""Where compiled code is kept."""

import pytest

from seqkit_kernels import cache


@pytest.mark.parametrize(("variable", "folder"), [("SEQKIT_CACHE_DIR", "code"), ("XDG_CACHE_HOME", "code/seqkit")])
def test_a_tilde_is_the_home_folder(variable, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SEQKIT_CACHE_DIR", raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/code")
    cache.cached("key", lambda: b"code")
    assert [path.parent for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / "home" / folder]
