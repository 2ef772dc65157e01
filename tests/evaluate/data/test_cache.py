import sys

import pytest

from parsearch.evaluate.data.cache import cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other defaults")
def test_the_cache_folder_follows_xdg_unless_one_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PARSEARCH_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_folder() == tmp_path / ".cache" / "parsearch"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg" / "parsearch"
    monkeypatch.setenv("PARSEARCH_CACHE", "~/chosen")
    assert cache_folder() == tmp_path / "chosen"
