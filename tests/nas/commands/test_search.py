import json
import re
import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import yaml

from parsearch import nas
from parsearch.search_spaces import Architecture, Block, InputError, register
from parsearch.search_spaces.blocks import base

FLOPS = {"search.cost": "flops"}
TEXT = "".join(f"line {k} of the text\n" for k in range(200))


def flops(architecture):
    return nas.show(architecture, "smoke")["flops"]


def test_the_run_folder(searched):
    folder, result = searched
    stored = json.loads((folder / "result.json").read_text())
    assert stored == {"format_version": 1} | {k: v for k, v in result.items() if k != "out"}
    assert stored["versions"]["torch"] and stored["data"]["fingerprints"]["train"]
    assert (folder / "architecture.txt").read_text() == result["architecture"] + "\n"
    assert result["cost"] == flops(result["architecture"]) / flops("(sf)x3") <= 0.65
    table = pd.read_csv(folder / "probabilities.csv", index_col="slot")
    assert (list(table), list(table.index)) == (list("sfir"), [1, 2, 3, 4, 5, 6])
    np.testing.assert_allclose(table.sum(axis=1), 1)
    assert str(Architecture("".join(table.idxmax(axis=1)))) == result["argmax"]
    assert not list(folder.rglob(".*"))
    assert len({path.stat().st_mode for path in folder.rglob("*.*")}) == 1


def test_a_finished_run_is_replaced_only_on_request_and_only_by_a_finished_one(searched, tmp_path):
    folder = shutil.copytree(searched[0], tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        nas.train("sf", "smoke", out=folder)
    with pytest.raises(InputError, match="too small"):
        nas.train("sf", "smoke", {"train.batch_size": 10**6}, out=folder, overwrite=True)
    assert nas.export(folder)["architecture"] == searched[1]["architecture"]
    nas.train("sf", "smoke", out=folder, overwrite=True)
    assert (folder / "notes.txt").exists()
    assert not (folder / "heatmap.png").exists()


def test_search_reads_the_training_file_alone_and_names_stay_text(tmp_path):
    data = tmp_path / "<script>alert(1) & $x$"
    data.mkdir()
    (data / "train.txt").write_text(TEXT)
    for name in "valid.txt", "test.txt":
        (data / name).write_bytes(b"\x00\x01\xff" * 99)  # Reading it would be an error.
    nas.search(
        "smoke", FLOPS | {"data.source": str(data), "search.race.entrants": 2}, out=tmp_path / "run"
    )
    page, tags = (tmp_path / "run" / "report.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert "&lt;script&gt;alert(1)" in page
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [found["src"][:14] for _, found in tags if "src" in found] == ["data:image/png"] * 3


@pytest.mark.usefixtures("empty_pictures")
@pytest.mark.slow
def test_by_default_the_result_costs_no_more_than_the_baseline(tmp_path):
    result = nas.search("smoke", FLOPS, out=tmp_path / "run")
    assert result["budget"] == 1
    assert min(entry["cost"] for entry in result["race"] if entry["origin"] == "supernet") > 0.8
    assert max(entry["cost"] for entry in result["race"]) <= 1


def test_an_impossible_budget_names_the_least_possible_one(searched, tmp_path):
    with pytest.raises(InputError, match="least possible") as caught:
        nas.search("smoke", FLOPS | {"search.budget": 0.01}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    fraction, amount = re.search(r"one is ([\d.]+), or (\d+)flops", str(caught.value)).groups()
    for least in fraction, f"{amount}flops":
        assert len(nas.export(searched[0], budget=least)["blocks"]) == 1
    with pytest.raises(InputError, match="least possible"):
        nas.export(searched[0], budget=f"{int(amount) - 1}flops")


@pytest.mark.parametrize("budget", [0.4, 0.5, 0.8, 2])
def test_export_solves_for_another_budget(searched, budget):
    result = nas.export(searched[0], budget=budget)
    assert result["cost"] == flops(result["architecture"]) / flops("(sf)x3") <= budget
    assert "Not yet verified" in result["warnings"][0]


def test_export_formats(searched, tmp_path):
    folder, result = searched
    assert nas.export(folder, budget="65%")["text"] == result["architecture"]
    nas.export(folder, format="yaml", out=tmp_path / "found.yaml")
    as_json = json.loads(nas.export(folder, format="json")["text"])
    assert yaml.safe_load((tmp_path / "found.yaml").read_text()) == as_json
    assert as_json["cost"] == result["cost"]


def test_samples_follow_the_heatmap(searched):
    samples = nas.export(searched[0], samples=2000)["samples"]
    first = Counter(Architecture(text).blocks[0].letter for text in samples)
    shares = [first[letter] / 2000 for letter in "sfir"]
    assert shares == pytest.approx(searched[1]["probabilities"][0], abs=0.04)


@pytest.mark.parametrize(("kind", "magic"), [("png", b"PNG"), ("svg", b"<svg"), ("PDF", b"%PDF")])
@pytest.mark.slow
def test_plot_formats(searched, tmp_path, kind, magic):
    files = nas.plot(searched[0], out=tmp_path / f"map.{kind}")["files"]
    assert files == [str(tmp_path / f"map{end}.{kind}") for end in ("", "-evolution", "-curves")]
    assert all(magic in (tmp_path / file).read_bytes()[:400] for file in files)


@pytest.mark.usefixtures("empty_pictures")
def test_par_says_when_it_is_undecided_or_has_no_attention(tmp_path):
    settings = {"search.method": "par", "search.blocks": "fi", "search.par.lr": 1e-9}
    result = nas.search("smoke", FLOPS | settings, out=tmp_path / "run")
    assert result["architecture"] == result["argmax"]
    assert result["undecided"] == [1, 2, 3, 4, 5, 6]
    assert set(result["supernet_loss"]) == {"soft", "discrete"}
    assert "no attention" in result["warnings"][0]
    assert "undecided in slots 1, 2" in result["warnings"][1]


@pytest.mark.usefixtures("empty_pictures")
@pytest.mark.slow
def test_seeds_report_their_agreement(searched, tmp_path):
    result = nas.search(searched[0], seeds=3, out=tmp_path / "run")
    found = [run["architecture"] for run in result["agreement"]["runs"]]
    assert found[0] == searched[1]["architecture"]
    assert found.count(result["architecture"]) == max(map(found.count, found))
    rows = ["".join(map(str, Architecture(text))).ljust(6, "i") for text in found]
    expected = [max(map(column.count, column)) / 3 for column in zip(*rows, strict=True)]
    assert result["agreement"]["slots"] == expected


@pytest.mark.slow
def test_a_block_from_outside_can_be_searched_and_trained(tmp_path):
    class Shrink(Block):
        letter, name = "q", "shrink $1"

        def forward(self, x, context):
            return 0.5 * x

    register(Shrink)
    try:
        with pytest.raises(ValueError, match="already"):
            register(Shrink)
        result = nas.search(
            "smoke", {"search.blocks": "sqi", "search.race.entrants": 2}, out=tmp_path / "search"
        )
        assert result["candidates"][1] == {"block": "q", "name": "shrink $1"}
        assert nas.train("sqq", "smoke", out=tmp_path / "train")["loss"] < 5
    finally:
        del base._blocks["q"]


def test_export_carries_the_string_to_a_deeper_model(searched):
    blocks = nas.export(searched[0])["blocks"]
    assert nas.export(searched[0], slots=3 * len(blocks))["blocks"] == 3 * blocks
    doubled = nas.export(searched[0], slots=2 * len(blocks), stretch=True)
    assert doubled["blocks"][::2] == doubled["blocks"][1::2] == blocks and doubled["cost"] is None
    for slots in 0, len(blocks) - 1, 10**9:
        with pytest.raises(InputError, match="cannot grow"):
            nas.export(searched[0], slots=slots)
