"""Tiny models that have a task, their texts, and a quick pruning of them."""

import json

import numpy as np

from parsearch import nas

from .tiny_models import WORDS, tiny, tokenizer, write_embedder

QUICK = {"prune": {"calibration": 4, "refit": 8, "steps": 1, "windows": 2, "repeats": 3}}
QUICK |= {"search.cost": "flops", "search.budget": 0.6}
NAMES = {"classify": ["no", "maybe", "yes"], "tag": ["O", "B-X", "I-X", "B-Y"]}


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[5:], random.integers(5, 9))) for _ in range(count)]


def save(folder, kind="bert", task="classify", **settings):
    named = {"id2label": dict(enumerate(NAMES[task]))} if task in NAMES else {}
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "layer_types": None}
    if kind == "modernbert":
        sizes["layer_types"] = ["full_attention", "sliding_attention"]
    else:
        del sizes["layer_types"]
    tiny(kind, task, **sizes | named | settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if task == "embed":
        write_embedder(folder)
    return folder


def table(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def prune(model, data, out, **settings):
    given = {key.replace("__", "."): value for key, value in settings.items()}
    return nas.prune(model, None, QUICK | {"data.source": data} | given, out=out)
