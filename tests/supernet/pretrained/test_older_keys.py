"""A config must mean the same to a runtime that knows only the keys of transformers 4."""

import json

import pytest
import transformers

from parsearch.supernet.pretrained.older_keys import PATTERNS
from parsearch.supernet.pretrained.saving import is_stock, save_pruned
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ... import tiny_models
from ...tiny_models import TOKENS, tiny, tokenizer

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 2.0] * 2, "long_factor": [3.0] * 4}
BY_LAYER = {
    "full_attention": {"rope_type": "default", "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
SIX = {"num_hidden_layers": 6, "rope_parameters": BY_LAYER}
SHORT = {"rope_theta": 50.0, "original_max_position_embeddings": 8}


def without(model, *layers):
    slots = [2 * layer + part for layer in layers for part in (0, 1)]
    return tiny_models.without(PretrainedSupernet(model), *slots).model


def patterned(kind):
    return tiny(kind, **SIX, layer_types=PATTERNS[kind].layer_types(3, 6))


@pytest.mark.parametrize(
    "make",
    [
        lambda: without(tiny("llama", rope_parameters={"rope_theta": 50.0}), 1),
        lambda: without(tiny("llama", rope_parameters=LLAMA3 | SHORT), 1),
        lambda: without(
            tiny("phi3", rope_parameters=LONG | SHORT, original_max_position_embeddings=8), 1
        ),
        lambda: without(patterned("modernbert"), 1, 4),
        lambda: without(patterned("gemma3_text"), 1, 4),
    ],
)
def test_the_older_keys_alone_give_the_same_model(make, tmp_path):
    save_pruned(model := make(), tokenizer(), tmp_path)
    wanted, kind = model(TOKENS).logits, getattr(transformers, type(model).__name__)
    assert kind.from_pretrained(tmp_path)(TOKENS).logits.allclose(wanted, atol=1e-5)
    content = json.loads((tmp_path / "config.json").read_text())
    older = {k: v for k, v in content.items() if k not in ("rope_parameters", "layer_types")}
    (tmp_path / "config.json").write_text(json.dumps(older))
    assert kind.from_pretrained(tmp_path)(TOKENS).logits.allclose(wanted, atol=1e-5)


@pytest.mark.parametrize("kind", PATTERNS)
def test_layers_that_follow_no_period_get_no_stock_class(kind):
    assert not is_stock(without(patterned(kind), 1))
