"""`search.cost=decode` at the batch that a server runs."""

import pytest

from parsearch import nas
from parsearch.evaluate.streams import Stream

from ...tiny_models import WORDS, prune, tiny, tokenizer

DECODING = {"search.cost": "decode", "search.blocks": "sfi", "search.slots": 2}
DECODING |= {"model.d_model": 16, "profile.repeats": 3, "train.segment": 8}


@pytest.mark.parametrize(("given", "rows"), [({}, 1), ({"profile.batch_size": 5}, 5)])
def test_a_table_times_and_counts_that_many_sequences(monkeypatch, tmp_path, given, rows):
    shapes, real = set(), Stream.next_token
    monkeypatch.setattr(Stream, "next_token", lambda s, x: shapes.add(x.shape) or real(s, x))
    table = nas.measure_costs(tmp_path / "costs.json", "tiny", DECODING | given)
    assert shapes == {(rows, 1)} and table["shapes"]["batch_size"] == rows
    assert table["cache"]["s"] == rows * 8 * 2 * 16 * 4  # tokens, K and V, width, bytes
    other = DECODING | {"profile.batch_size": 3}
    with pytest.raises(ValueError, match=f"batch_size is {rows} there and 3 here"):
        nas.search("tiny", other, costs=tmp_path / "costs.json", out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.usefixtures("empty_pictures")
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_a_pruning_and_another_runtime_take_the_batch_too(tmp_path, runtime):
    given = {"profile.batch_size": 3, "runtime": runtime}
    table = nas.measure_costs(tmp_path / "costs.json", "tiny", DECODING | given)
    assert table["shapes"]["batch_size"] == 3
    tiny("llama").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(WORDS[5:] * 99))
    prune(tmp_path, "model", tmp_path / "run", search__budget=0.99, search__cost="decode", **given)
    assert '"batch_size": 3' in (tmp_path / "run" / "costs.json").read_text()
