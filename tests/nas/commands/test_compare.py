import numpy as np
import pandas as pd
import pytest

from parsearch import nas


def test_compare(searched, tmp_path):
    folder, found = searched
    result = nas.compare([folder], seeds=2, add=["all"], random=2, out=tmp_path / "run")
    rows = result["results"]
    assert rows[0]["architecture"] == found["architecture"]
    assert (rows[1]["architecture"], rows[1]["role"]) == ("(sf)x3", "full interleaved")
    assert [row["role"] for row in rows].count("random") == 2
    assert all(row["flops"] <= 0.65 * rows[1]["flops"] for row in rows[2:])
    assert len({row["architecture"] for row in rows}) == len(rows)
    alone = nas.train("(sf)x3", "smoke", {"seed": result["seeds"][1]}, out=tmp_path / "alone")
    table = pd.read_csv(tmp_path / "run" / "results.csv")
    assert table.loc[1, "loss_1001"] == pytest.approx(alone["loss"])
    np.testing.assert_allclose(table["loss_sd"], table[["loss_1000", "loss_1001"]].std(axis=1))
    page = (tmp_path / "run" / "report.html").read_text()
    assert page.index(result["verdict"][0]) < page.index("<img") < page.index("<table")


@pytest.mark.usefixtures("empty_pictures")
def test_one_seed_claims_no_difference(tmp_path):
    result = nas.compare(["sf", "ff"], "smoke", seeds=1, out=tmp_path / "run")
    assert result["results"][1]["verdict"] == "noise unknown"
    assert "one seed" in result["verdict"][0]
