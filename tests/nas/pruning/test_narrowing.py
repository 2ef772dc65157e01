import numpy as np
import torch

from parsearch import nas
from parsearch.evaluate.tasks import writing
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.pruning.calibration import Calibration
from parsearch.nas.pruning.narrowing import Narrowing, shrunk_means
from parsearch.nas.pruning.pricing import make_table
from parsearch.nas.pruning.size_spaces import AnySizes
from parsearch.supernet.pretrained.sizes import allowed_sizes
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import text_windows, tiny, tokenizer


def test_the_search_finds_planted_spare_channels(tmp_path):
    slots = PretrainedSupernet(tiny("llama"), allowed_sizes)
    slots.sublayers[3].matrices[-1].weight[:, 4:] = 0  # Twenty channels add nothing,
    for layer in slots.sublayers[5].matrices[:2]:  # and twelve repeat the others.
        layer.weight[12:] = layer.weight[:12]
    given = {"prune.method": "narrow", "prune.calibration": 64, "prune.steps": 2}
    given["prune.window"] = 12
    given |= {
        "search.cost": "parameters",
        "search.budget": 1 - (32 * 3 * 16 - 0.5) / slots.model.num_parameters(),
    }
    config = nas.load_config(None, given)
    calibration = Calibration(
        slots, tokenizer(), text_windows(), config.prune, Checkpointer(tmp_path), "test"
    )
    space = AnySizes(slots, make_table(slots, config), config.search)
    path = Narrowing(calibration, space, 0).run()
    assert slots.units(path) == [2, 24, 2, 4, 2, 12, 2, 24]
    blocks = [slots.candidates[choice] for choice in path]
    tokens = text_windows(seed=1).get(range(8)).tokens
    found, whole = calibration.refitted(blocks).model(tokens).logits, slots.model(tokens).logits
    assert torch.dist(found, whole) < 0.02 * whole.norm()


def test_a_weight_on_attention_moves_the_cuts_to_the_feed_forwards(tmp_path):
    given = {"prune": {"method": "narrow", "calibration": 16, "steps": 1, "window": 12}}
    given |= {"search.cost": "parameters", "search.budget": 0.8}
    heads = []
    for weight in 0.01, 100:
        slots = PretrainedSupernet(tiny("llama"), allowed_sizes)
        config = nas.load_config(None, given | {"prune.attention_weight": weight})
        calibration = Calibration(
            slots, tokenizer(), text_windows(), config.prune, Checkpointer(tmp_path), "test"
        )
        space = AnySizes(slots, make_table(slots, config), config.search)
        heads.append(sum(slots.units(Narrowing(calibration, space, 0).run())[::2]))
    assert heads[0] < heads[1] == 8


def test_its_share_of_the_models_own_text_opens_as_a_story(monkeypatch):
    monkeypatch.setattr(writing, "_STORIES", ["a b c d", "x y z"])
    words = tokenizer()
    tokens = writing.sample_text(tiny("llama"), words, text_windows(), 20, 0, story_share=0.5)
    openings = [words.decode(row[:3]) for row in np.reshape(tokens[:-1], (20, -1))]
    assert openings.count("a b c") == openings.count("x y z") == 5


def test_shrinking_beats_plain_means_and_keeps_clear_differences():
    random = np.random.default_rng(0)
    truth, noise = random.normal(1, 0.3, 200), random.normal(0, 1, (8, 200))
    errors = [
        np.square(f(truth + noise) - truth).mean() for f in (shrunk_means, lambda x: x.mean(0))
    ]
    assert errors[0] < 0.6 * errors[1]
    np.testing.assert_allclose(shrunk_means(truth + noise / 1000), truth, atol=2e-3)
