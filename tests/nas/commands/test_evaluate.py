import shutil

import pytest

from parsearch import nas
from parsearch.search_spaces import InputError


def test_a_model_that_is_not_the_runs_own_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "copy")
    result = folder / "result.json"
    result.write_text(result.read_text().replace("sfrf", "sfsf"))
    with pytest.raises(InputError, match="holds sfrf"):
        nas.load_model(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole"):
        nas.load_model(folder)


def test_a_new_file_is_scored_whole_at_other_lengths(trained, tmp_path):
    (tmp_path / "new.txt").write_text("def main(): pass\n" * 9)
    settings = {"data.source": str(tmp_path / "new.txt"), "eval.segment": 5, "eval.memory": 7}
    result = nas.evaluate(trained[0], settings)
    assert (result["split"], result["tokens"]) == ("all", 17 * 9 - 1)
    assert (result["settings"]["segment"], result["settings"]["memory"]) == (5, 7)


def test_generation_follows_its_seed(trained):
    texts = [nas.generate(trained[0], "The", {"seed": s}, tokens=40)["text"] for s in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert (texts[0][:3], len(texts[0])) == ("The", 43)
