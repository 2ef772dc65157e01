"""Tiny random Hugging Face models of every family, for the tests of pruning."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from parsearch import nas
from parsearch.evaluate.tasks.text_windows import TextWindows
from parsearch.nas.costs.table import CostTable
from parsearch.nas.pruning.budget import PruningBudget
from parsearch.search_spaces.architecture import BlockSpec
from parsearch.supernet.pretrained.families import FAMILIES
from parsearch.supernet.pretrained.modeling_pruned import part_names
from parsearch.supernet.pretrained.saving import build_pruned

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
TOKENS = torch.randint(5, len(WORDS), (2, 12), generator=torch.Generator().manual_seed(0))
QUICK = {
    "prune": {"window": 12, "windows": 2, "scored_windows": 4, "repeats": 3},
    "prune.calibration": 16,
    "prune.refit": 32,
    "prune.steps": 2,
    "search.cost": "flops",
}
# A turn is its role's first letter, its text and [SEP].
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)
_SLIDING = {"use_sliding_window": True, "sliding_window": 4}
_MIXED = {"layer_types": ["full_attention", "sliding_attention"] * 2}
# Whatever makes a layer depend on its number is switched on.
SPECIAL = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 4},
    "ministral": _MIXED | {"sliding_window": 4, "head_dim": 8},
    "qwen2": _SLIDING | _MIXED,
    "qwen3": _SLIDING | _MIXED | {"head_dim": 4, "tie_word_embeddings": True},
    "smollm3": {"no_rope_layers": [1, 0, 1, 0]},
    "gemma3_text": _MIXED | {"sliding_window": 4, "head_dim": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "distilbert": {"hidden_dim": 24},
    "mpnet": {"pad_token_id": 1},
    "modernbert": _MIXED | {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3},
}
# The first attention, a whole layer, a feed-forward between two attentions, and the end.
REMOVALS = {"first": (0, 2), "layers": (0, 1, 4, 5), "mixed": (1, 4, 7), "joined": (3, 4)}


def tiny(kind, task=None, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "max_position_embeddings": 40, "initializer_range": 0.3}
    sizes |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24} | (
            {} if FAMILIES[kind].masked else {"num_key_value_heads": 1}
        )
    config = transformers.AutoConfig.for_model(kind, **sizes | SPECIAL.get(kind, {}) | settings)
    torch.manual_seed(0)
    model = getattr(transformers, FAMILIES[kind].for_task(task).auto_class).from_config(config)
    model.eval().requires_grad_(False).config.architectures = [type(model).__name__]
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)  # so that no two norms are alike
    return model


def without_windows(kind, **settings):
    """A decoder with full attention in every layer."""
    full = {"layer_types": ["full_attention"] * 4} if kind in SPECIAL and kind != "mistral" else {}
    full |= {"sliding_window": None} if kind == "mistral" else {}
    full |= {"use_sliding_window": False} if kind.startswith("qwen") else {}
    return tiny(kind, **full | settings)


def tokenizer(chat=False):
    inner = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    found = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, **dict(zip(names, WORDS, strict=False))
    )
    found.chat_template = _TEMPLATE if chat else None
    return found


def text_windows(masked=False, seed=0):
    text = np.random.default_rng(0).integers(5, len(WORDS), size=3000)
    return TextWindows(text, tokenizer(), 12, masked, seed, "test")


def prune(shelf, kind, out, resume=False, **settings):
    chosen = {key.replace("__", "."): value for key, value in settings.items()}
    return nas.prune(
        shelf / kind,
        None,
        QUICK | {"data.source": str(shelf / "text.txt")} | chosen,
        out=out,
        resume=resume,
    )


def silenced(kind, removed):
    """The stock model, with hooks that undo the removed sublayers."""
    model, family = tiny(kind), FAMILIES[kind]
    for slot in removed:
        layer = model.get_submodule(family.layers)[slot // 2]
        parts = [getattr(layer, name) for name in part_names(layer)[slot % 2]]
        if kind == "distilbert":
            parts[1].register_forward_hook(lambda m, x, y: x[0])
            parts = parts[::-1]
        if family.masked and kind not in ("distilbert", "modernbert"):
            parts[-1].register_forward_hook(
                lambda m, x, y: x[1] if torch.is_tensor(y) else (x[0], None)
            )
        else:
            parts[1].register_forward_hook(
                lambda m, x, y: 0 * y if torch.is_tensor(y) else (0 * y[0], None)
            )
    return model


def without(network, *slots):
    """The smaller network that lacks these slots."""
    blocks = enumerate(network.architecture)
    return build_pruned(network, [BlockSpec("i") if k in slots else spec for k, spec in blocks])


def budget(supernet, ticks, s=2, f=3):
    table = CostTable(metric="flops", tick=1, base=1, blocks={"s": s, "f": f})
    return PruningBudget(supernet, table, ticks)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_embedder(folder, pooling=None, kinds=("Normalize",), **settings):
    """The files of sentence-transformers, as its version 2 wrote them."""
    kinds = ["Transformer", "Pooling", *kinds]
    modules = [
        {"idx": k, "name": str(k), "path": f"{k}_{kind}" * (k > 0)}
        | {"type": f"sentence_transformers.models.{kind}"}
        for k, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": 16} | (pooling or {"pooling_mode_mean_tokens": True})
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules,
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 32, "do_lower_case": False},
        "config_sentence_transformers.json": settings,
    }.items():
        (folder / name).write_text(json.dumps(content))
