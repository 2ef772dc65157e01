import numpy as np
import pytest

from parsearch.evaluate.tasks.text_windows import TextWindows
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.config.schema import PruneConfig
from parsearch.nas.pruning.sliding import SlidingSearch
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import WORDS, tokenizer, without_windows


@pytest.mark.parametrize("needed", [(0, 3), (1, 2)])
def test_the_search_finds_the_layers_whose_attention_matters(needed, tmp_path):
    model = without_windows("llama", max_position_embeddings=64)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.mul_(1 if number in needed else 0.05)
    text = np.random.default_rng(0).integers(5, len(WORDS), size=3000)
    windows = TextWindows(text, tokenizer(), 64, False, 0, "test")
    supernet = PretrainedSupernet(model, windows=[4, 16])
    settings = PruneConfig(context=64, steps=16)
    fields = SlidingSearch(supernet, windows, {4: 2, 16: 2}, settings, Checkpointer(tmp_path)).run()
    # The race also counts the loss, which for a random model is noise.
    assert fields["path"][::2].count(0) == 2
    assert min(fields["probabilities"][2 * layer][0] for layer in needed) > 0.7
