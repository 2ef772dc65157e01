import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch import nas
from parsearch.evaluate.config import Lengths
from parsearch.evaluate.measure import recall
from parsearch.evaluate.measure.perplexity import score
from parsearch.nas.reporting.comparison import comparison_verdict
from parsearch.search_spaces import InputError
from parsearch.supernet import Model, ModelConfig


def trigrams(text):
    return list(zip(text, text[1:], text[2:], strict=False))


@settings(max_examples=40)
@given(
    st.integers(1, 30), st.integers(0, 30), st.booleans(), st.integers(1, 3), st.integers(2, 300)
)
def test_recall_is_the_loss_on_rare_trigrams_that_the_context_holds(
    segment, memory, same_length, rows, length
):
    random = np.random.default_rng(length)
    training, text = (random.integers(3, size=size, dtype=np.uint8) for size in (550, length))
    same_length &= memory > 0
    lengths = Lengths(batch_size=rows, segment=segment, memory=memory, same_length=same_length)
    model = Model("f", ModelConfig(d_model=4), 3)  # Its loss does not depend on the context.
    found = score(model, text, lengths, common=recall.common_trigrams(training))

    streams = found.lengths.batch_size
    if streams > 1:  # The text is cut for as many streams as were planned, of whole segments.
        streams = min(rows, (length - 1) // (10 * memory or 1))
    stream = -(-(length - 1) // (streams * segment)) * segment
    counts, chosen = Counter(trigrams(training)), []
    for target in range(2, length):
        last = target - 1
        first = last - memory + 1 if same_length else last - last % segment - memory
        trigram = tuple(text[target - 2 : target + 1])
        context = text[max(first, last - last % stream) : target]
        chosen += [last] * (counts[trigram] <= 20 and trigram in trigrams(context))
    tokens = torch.tensor(text).long()[None]
    losses = model.loss(tokens[:, :-1], tokens[:, 1:])[0, chosen]
    loss = pytest.approx(losses.mean().item(), abs=1e-5) if chosen else None
    assert found.recall == {
        "loss": loss,
        "share": len(chosen) / (length - 1),
        "tokens": len(chosen),
    }


def test_a_long_training_text_is_counted_in_parts_from_its_start_to_its_end(monkeypatch):
    monkeypatch.setattr(recall, "_COUNTED", 2**14)
    text = np.repeat([1, 2, 3, 4], 10**5)
    wanted = recall.trigram_hashes(np.arange(1, 5).repeat(3).reshape(4, 3))
    assert sorted(wanted[:, 0]) == recall.common_trigrams(text).tolist()


@pytest.fixture(scope="module")
def echoes(tmp_path_factory):
    """Settings for a text in which each random word comes twice."""
    words = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (1500, 5))
    path = tmp_path_factory.mktemp("echoes") / "text.txt"
    path.write_text("".join(2 * f"{''.join(word)} " for word in words))
    return {"data.source": str(path), "train.steps": 3}


def test_train_and_eval_report_it_with_or_without_the_training_text(echoes, tmp_path):
    trained = nas.train("sf", "smoke", echoes, out=tmp_path / "run")
    run, other = tmp_path / "run", {"data.source": shutil.copy(echoes["data.source"], tmp_path)}
    assert 0.1 < trained["recall"]["share"] < 0.4
    assert nas.evaluate(run)["recall"] == trained["recall"]
    assert nas.evaluate(run, other, split="valid")["recall"] == trained["recall"]
    (run / recall.FILE).write_bytes((run / "model.safetensors").read_bytes())
    with pytest.raises(InputError, match=r"trigrams\.safetensors is damaged"):
        nas.evaluate(run)
    (run / recall.FILE).unlink()  # as in a run of version 0.1.0
    assert nas.evaluate(run)["recall"] == trained["recall"]
    assert nas.evaluate(run, other)["recall"] is None


@pytest.mark.usefixtures("empty_pictures")
def test_compare_reports_it(echoes, tmp_path):
    result = nas.compare(["sf", "cf"], "smoke", echoes, seeds=2, out=tmp_path / "run")
    alone = nas.train("cf", "smoke", echoes | {"seed": 1001}, out=tmp_path / "alone")["recall"]
    found = json.loads(json.dumps(result))["results"][1]["recall"]
    assert (found["losses"][1], found["share"]) == (pytest.approx(alone["loss"]), alone["share"])
    table = pd.read_csv(tmp_path / "run" / "results.csv")
    assert table.loc[1, "recall_loss"] == pytest.approx(np.mean(found["losses"]))
    assert "can only be copied" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("losses", "cost", "warns"),
    [([6.0, 6.1], 1, True), ([3.0, 3.2], 1, False), ([6.0, 6.1], 3, False), ([3.3], 1, True)],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_verdict_warns_when_the_cheaper_model_has_lost_recall(losses, cost, warns, order):
    def row(architecture, cost, losses):
        costs = dict.fromkeys(["median_ms", "flops", "parameters", "cache_bytes", "relative"], cost)
        lost = {"loss": np.mean(losses), "losses": losses, "share": 0.2, "tokens": 99}
        rest = {"role": "given", "loss": 2, "verdict": "within noise", "spread": 0}
        return {"architecture": architecture, "recall": lost} | costs | rest

    rows = [row("sf", 2, [3.0, 3.1][: len(losses)]), row("cf", cost, losses)][::order]
    assert ("cf is cheaper than sf, but has lost recall" in comparison_verdict(rows)[-1]) == warns
