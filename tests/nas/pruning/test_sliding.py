import numpy as np
import pytest
import torch

from parsearch import nas
from parsearch.evaluate.config import HealConfig
from parsearch.evaluate.tasks.distill import Healing
from parsearch.evaluate.tasks.planted import PlantedWindows
from parsearch.evaluate.tasks.text_windows import TextWindows
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.config.schema import PruneConfig
from parsearch.nas.pruning.pricing import make_table
from parsearch.nas.pruning.sliding import Allocation, SlidingSearch
from parsearch.search_spaces.architecture import BlockSpec
from parsearch.supernet.pretrained.supernet import PretrainedSupernet
from parsearch.supernet.pretrained.windowed import build_windowed

from ...tiny_models import WORDS, tokenizer, without_windows


@pytest.mark.parametrize("needed", [(0, 3), (1, 2)])
def test_the_search_finds_the_layers_whose_attention_matters(needed, tmp_path):
    model = without_windows("llama", max_position_embeddings=64)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.mul_(1 if number in needed else 0.05)
    text = np.random.default_rng(0).integers(5, len(WORDS), size=3000)
    windows = TextWindows(text, tokenizer(), 64, False, 0, "test")
    supernet = PretrainedSupernet(model, windows=[4, 24])
    settings = PruneConfig(context=64, steps=16)
    fitting = [Allocation(2, window, BlockSpec("f")) for window in (4, 24)]
    fields = SlidingSearch(supernet, windows, fitting, settings, Checkpointer(tmp_path)).run()
    assert fields["path"][::2] == [int(layer not in needed) for layer in range(4)]
    assert fields["candidates"][1]["block"] == "w[size=24]"
    assert min(fields["probabilities"][2 * layer][0] for layer in needed) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["torch", "llama.cpp", "onnxruntime"])
def test_a_timed_table_prices_each_window(runtime, llama, monkeypatch):
    monkeypatch.setattr("parsearch.evaluate.measure.runtimes.llama_cpp._SECONDS_FOR_ROUNDS", 0)
    supernet = PretrainedSupernet(without_windows("llama"), windows=[4, 8])
    settings = {"runtime": runtime, "search": {"budget": 0.9, "cost": "decode"}}
    settings["prune"] = {"context": 32, "window": 32, "repeats": 3}
    table = make_table(supernet, nas.load_config(None, settings))
    assert (table.metric, table.runtime) == ("decode", runtime)
    assert table.blocks.keys() >= {"s", "f", "w[size=4]", "w[size=8]"}
    assert table.cache["s"] == 8 * table.cache["w[size=4]"]


def test_healing_of_long_rows_learns_the_same_with_activation_checkpointing(monkeypatch):
    original = PretrainedSupernet(without_windows("llama", max_position_embeddings=64), windows=[4])
    windowed = build_windowed(
        original, original.architecture_of(original.sliding_path([1], 4)).blocks
    )
    text = np.random.default_rng(0).integers(5, len(WORDS), size=300)
    rows = PlantedWindows(TextWindows(text, tokenizer(), 64, False, 0, "test"), 64, True)
    weights = []
    for longest in 64, 32:
        monkeypatch.setattr("parsearch.evaluate.tasks.distill.LONGEST_KEPT_ROW", longest)
        healing = Healing(original, windowed, rows, HealConfig(steps=3))
        while not healing.finished:
            healing.step()
        weights.append(healing.model.merged().model.state_dict())
    torch.testing.assert_close(*weights)
    name = "model.layers.0.self_attn.sinks"
    assert not weights[0][name].equal(windowed.model.state_dict()[name])
