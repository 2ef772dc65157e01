import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy
from transformers import AutoModelForMaskedLM

from parsearch import nas
from parsearch.evaluate.data import load_corpus
from parsearch.evaluate.tasks.registry import pretraining


def test_the_analysis_agrees_with_transformers_attention(tmp_path, make_bert):
    folder, words = make_bert(), np.random.default_rng(0).choice(["good", "bad", "film"], 500)
    (tmp_path / "text.txt").write_text(" ".join(words))
    nas.import_checkpoint(folder, out=tmp_path / "run")
    given = {"data.source": str(tmp_path / "text.txt"), "eval": {"segment": 10, "batch_size": 5}}
    found = nas.analyze(tmp_path / "run", given, tokens=50)
    config, tokenizer = (
        nas.load_config(tmp_path / "run", given),
        nas.load_model(tmp_path / "run")[1],
    )
    text = load_corpus(config.data, tokenizer).whole()
    batch = next(pretraining("mlm", tokenizer, tokenizer.size).in_order(text, config.eval_lengths))
    theirs = AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager")
    maps = torch.stack(theirs(batch.tokens, output_attentions=True).attentions).detach().numpy()
    expected = entropy(maps, base=2, axis=-1), jensenshannon(maps[1:], maps[:-1], 2, axis=-1) ** 2
    for file, values in zip(found["files"][1::2], expected, strict=True):
        table = pd.read_csv(file)
        np.testing.assert_allclose(table["median"], np.median(values, (1, 3)).ravel(), atol=1e-4)
        assert table["block"].tolist() == [1, 1, 3, 3, 5, 5][-len(table) :]


def test_a_decoder_is_analyzed_too(trained, tmp_path):
    found = nas.analyze(trained[0], {"eval.memory": 16}, tokens=100, out=tmp_path)
    assert [(row["block"], row["kind"]) for row in found["divergence"]] == [(3, "r")] * 2
    assert all(0 < row["median"] <= 5 for row in found["entropy"]) and found["tokens"] == 100
