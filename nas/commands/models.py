"""Commands on one model: eval, generate and import."""

import math
from pathlib import Path

from ...evaluate.data import load_corpus, load_tokenizer
from ...search_spaces import InputError
from ..loading import ConfigSource, Overrides, flatten, load_config
from ..new_runs import new_run
from ..runs import Result, Run, model_config


def evaluate(run: str | Path, overrides: Overrides = None, *, split: str | None = None) -> Result:
    """Score a trained model on "train", "valid", "test" or "all" of its own or other data.

    The default is "valid", but "all" for other data that does not come in splits. With another
    `eval.precision` than float32, `loss_change` is what that costs on this text.
    """
    opened = Run.open(run, "train", "import")
    settings, own = model_config(opened, overrides), opened.result.get("data")
    if settings.data.source is None:
        raise InputError(f"{run} was imported without data. Name the text to score with --data.")
    corpus = load_corpus(settings.data, load_tokenizer(opened.folder))
    is_own = own is not None and own["source"] == corpus.source
    split = split or ("valid" if is_own or corpus.comes_in_splits else "all")
    tokens = corpus.whole() if split == "all" else corpus.tokens(split)
    warnings = []
    stored = own["fingerprints"].get(split) if own and is_own else None
    if stored and stored != corpus.fingerprint(split):
        warnings.append(f"The {split} text is no longer the one that {run} was made with.")
    from ..jobs import models

    data = {"source": corpus.source, "notes": corpus.notes}
    return models.evaluate(opened, tokens, settings) | {
        "split": split,
        "data": data,
        "warnings": warnings,
    }


def generate(
    run: str | Path,
    prompt: str,
    overrides: Overrides = None,
    *,
    tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Result:
    """Continue `prompt`. A temperature of 0 always takes the likeliest token."""
    if tokens < 1 or (top_k is not None and top_k < 1):
        raise InputError("The number of tokens and top-k must be 1 or more.")
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise InputError("The temperature must be 0 or more, and top-p above 0 and at most 1.")
    opened = Run.open(run, "train", "import")
    settings, tokenizer = model_config(opened, overrides), load_tokenizer(opened.folder)
    given = tokenizer.encode(prompt)
    if not len(given):
        raise InputError("The prompt has no tokens. Give a character or word to start from.")
    from ..jobs import models

    sampled = models.generate(opened, given, settings, tokens, temperature, top_k, top_p)
    unknown = int((given == tokenizer.unknown).sum())
    return {
        "text": tokenizer.decode([*given, *sampled]),
        "warnings": [f"The model does not know {unknown} of the prompt's tokens."] * (unknown > 0),
    }


def import_checkpoint(
    checkpoint: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    vocabulary: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Result:
    """Turn a Transformer-XL state dict into a run folder.

    Its words come from `vocabulary` (one a line), the checkpoint, or the training text in
    `data.source`. Without any, texts are token ids.
    """
    given = flatten(overrides or {})
    asked = load_config(config, {"model.positions": "relative", "model.d_head": 2} | given)
    if not Path(checkpoint).is_file():
        raise InputError(f"There is no checkpoint file {checkpoint}.")
    with new_run("import", out, overwrite) as run:
        from ..jobs import importing

        return importing.import_checkpoint(run, Path(checkpoint), asked, config, given, vocabulary)
