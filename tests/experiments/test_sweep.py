import pandas as pd
import pytest
from matplotlib.figure import Figure

from parsearch import nas
from parsearch.experiments import sweep
from parsearch.search_spaces import Architecture


def test_the_sweep_has_the_papers_strings():
    found = list(map(Architecture, sweep.PUBLISHED))
    assert list(map(len, found)) == [32] * 10
    assert [a.attention_count for a in found] == [16, 0, 1, 3, 4, 5, 6, 6, 7, 7]


@pytest.mark.slow
def test_the_sweep_scores_the_test_split(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweep, "PUBLISHED", dict(list(sweep.PUBLISHED.items())[:2]))
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    (data := tmp_path / "data").mkdir()
    (data / "train.txt").write_text("one two three\n" * 200)
    (data / "valid.txt").write_text("one two three\n" * 9)
    words = ["--config=smoke", "--set=train.steps=1", f"--data={data}", f"--out={tmp_path}"]
    with pytest.raises(SystemExit):
        sweep.main([*words, "--set=data.test_fraction=0"])
    assert "has none" in capsys.readouterr().err
    (data / "test.txt").write_text("other tenor\n" * 9)
    sweep.main([*words, "--set=profile.repeats=3"])
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["architecture"].tolist() == ["(sf)x16", "(f)x32"]
    assert "252.9" in capsys.readouterr().out
    scored = nas.evaluate(tmp_path / "string-2-seed-0", {"data.source": str(data / "test.txt")})
    assert table.loc[1, "test perplexity"] == pytest.approx(scored["perplexity"])
