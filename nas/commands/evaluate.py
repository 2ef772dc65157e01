"""Commands on one model: eval, analyze and generate."""

import math
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ...evaluate.data import Corpus, load_tokenizer
from ...evaluate.runtime.ownership import RECORD, claim, owned_files, require_free
from ...search_spaces import InputError
from ..config.loading import Overrides
from ..config.schema import Config
from ..runs.derived import note_derived
from ..runs.outputs import input_files, require_output
from ..runs.run import TRAINED, Result, Run, model_config
from . import pruned
from .finetune import scored_examples

_MOST_ANALYZED = 2**20
_ANALYSIS = "entropy.png", "entropy.csv", "divergence.png", "divergence.csv"
_MOST_GENERATED = 1_000_000


def evaluate(run: str | Path, overrides: Overrides = None, *, split: str | None = None) -> Result:
    """Score a trained or pruned model on "train", "valid", "test" or "all" of some data.

    The default is "valid", but "all" for other data that does not come in splits. With another
    `eval.precision` than float32, `loss_change` is what that costs on this text.
    """
    opened = Run.open(run, *TRAINED, "prune")
    if opened.result["kind"] == "prune":
        return pruned.evaluate(opened, overrides, split)
    settings = model_config(opened, overrides)
    if settings.task_kind.finetunes:
        dataset = scored_examples(opened, settings, overrides, split)
        from ..jobs.finetune import evaluate as evaluate_examples

        return evaluate_examples(opened, dataset, settings)
    corpus = _open_corpus(opened, settings)
    tokens, described = _scored_text(opened, corpus, split)
    is_own = corpus.source == opened.config().data.source
    training_text = partial(corpus.tokens, "train") if is_own else None
    probes = settings.task_kind.form and described["split"] in ("valid", "test")
    fitted = corpus.tokens("train") if probes and "train" in corpus.splits else None
    from ..jobs import evaluate as job

    return job.evaluate(opened, tokens, settings, training_text, fitted) | described


def analyze(
    run: str | Path,
    overrides: Overrides = None,
    *,
    tokens: int = 4096,
    out: str | Path | None = None,
) -> Result:
    """Each head's entropy, and its divergence from the same head of the attention before it.

    They are taken on the first `tokens` of what `evaluate` would score, and written to the folder
    `out`, by default `analysis` in the run's.
    """
    if not 1 <= tokens <= _MOST_ANALYZED:
        raise InputError(f"Ask for 1 to {_MOST_ANALYZED:,} tokens.")
    opened = Run.open(run, *TRAINED)
    settings = model_config(opened, overrides)
    if settings.model.encoder_decoder:
        raise InputError(f"{run} is a translator, and 'analyze' looks into one stack only.")
    if settings.task_kind.links:
        raise InputError(f"{run} has global tokens, whose attention 'analyze' cannot draw.")
    usual = Path(run, "analysis")
    folder = Path(out or usual)
    inputs = input_files(settings)
    for name in _ANALYSIS:
        require_output(folder / name, inputs, named=False, renews=[usual / name])
    items: Any
    if settings.task_kind.finetunes:
        [items] = scored_examples(opened, settings, overrides, None).splits.values()
    else:
        items = _scored_text(opened, _open_corpus(opened, settings), None)[0]
    from ..jobs import analyze as job

    def destination(name: str) -> Path:
        if folder.resolve() != opened.folder.resolve() / "analysis" or (folder / name).exists():
            return folder / name
        # They describe this model, so they go when it is replaced.
        require_free(opened.folder, [RECORD], owned_files(opened.folder))
        return claim(opened.folder, f"analysis/{name}")

    return job.analyze(opened, items, settings, tokens, destination)


def _open_corpus(run: Run, config: Config) -> Corpus:
    if config.data.source is None:
        raise InputError(f"{run.folder} was imported without data. Name a text with --data.")
    return config.task_kind.corpus(config.data, load_tokenizer(run.folder))


def _scored_text(run: Run, corpus: Corpus, split: str | None) -> tuple[np.ndarray, Result]:
    """The tokens, and what a result says of them."""
    own = run.result.get("data")
    is_own = own is not None and own["source"] == corpus.source
    split = split or ("valid" if is_own or corpus.comes_in_splits else "all")
    tokens = corpus.whole() if split == "all" else corpus.tokens(split)
    warnings = []
    stored = own["fingerprints"].get(split) if own and is_own else None
    if stored and stored != corpus.fingerprint(split):
        warnings.append(f"The {split} text is no longer the one that {run.folder} was made with.")
    data = {"source": corpus.source, "notes": corpus.notes}
    return tokens, {"split": split, "data": data, "warnings": warnings}


def generate(
    run: str | Path,
    prompt: str = "",
    overrides: Overrides = None,
    *,
    tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: bool = True,
    chat: bool = False,
    out: str | Path | None = None,
) -> Result:
    """Continue `prompt`. A temperature of 0 always takes the likeliest token.

    With `stop`, a model that was trained with `data.end_of_document` ends at that token. With
    `chat`, a pruned model answers the prompt through its chat template.

    An image model takes no prompt. It draws a sheet into `out`, by default `samples.png` in its
    folder: samples, and completions of the images of `data.source`.
    """
    if not 1 <= tokens <= _MOST_GENERATED or (top_k is not None and top_k < 1):
        raise InputError(f"Ask for 1 to {_MOST_GENERATED:,} tokens, and a top-k of 1 or more.")
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise InputError("The temperature must be 0 or more, and top-p above 0 and at most 1.")
    opened = Run.open(run, *TRAINED, "prune")
    draws = opened.result["kind"] != "prune" and opened.config().task_kind.tuned_as
    if out is not None and not draws:
        raise InputError("Only an image model writes a file: leave --out out.")
    if not (prompt or draws):
        raise InputError("The prompt has no tokens. Give a character or word with --prompt.")
    if opened.result["kind"] == "prune":
        sampling = {"tokens": tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        return pruned.generate(opened, prompt, overrides, chat, stop, **sampling)
    if chat:
        raise InputError(f"{run} has no chat template. Leave --chat out.")
    settings = model_config(opened, overrides)
    if draws:
        return _draw(opened, settings, prompt, (temperature, top_k, top_p), out)
    tokenizer = load_tokenizer(opened.folder)
    if settings.model.encoder:
        raise InputError(f"{run} is an encoder, which cannot continue a text. Try 'finetune'.")
    if settings.model.encoder_decoder:
        raise InputError(f"{run} is a translator. Use 'parsearch predict {run} --text …'.")
    given = tokenizer.encode(prompt)
    if not len(given):
        raise InputError("The prompt has no tokens. Give a character or word to start from.")
    from ..jobs import evaluate as job

    endless = job.generate(opened, given, settings, temperature, top_k, top_p)
    end = tokenizer.end_of_document if stop else None
    sampled = list(takewhile(lambda token: token != end, islice(endless, tokens)))
    warnings = []
    if unknown := int((given == tokenizer.unknown).sum()):
        warnings.append(f"The model does not know {unknown} of the prompt's tokens.")
    return {
        "text": tokenizer.decode([*given, *sampled]),
        "stopped": len(sampled) < tokens,
        "warnings": warnings,
    }


def _draw(
    run: Run,
    config: Config,
    prompt: str,
    sampling: tuple[float, int | None, float],
    out: str | Path | None,
) -> Result:
    if config.task_kind.finetunes:
        raise InputError(f"{run.folder} classifies images. Draw with the run that it came from.")
    if prompt:
        raise InputError("An image model takes no prompt. Name images to complete with --data.")
    path = Path(out or run.folder / "samples.png")
    if path.suffix.lower() != ".png":
        raise InputError(f"Cannot draw into {path}: its name must end in .png.")
    require_output(path, input_files(config), named=out is not None)
    given, warnings = None, []
    if config.data.source != run.config().data.source or Path(str(config.data.source)).exists():
        given = _scored_text(run, _open_corpus(run, config), None)[0]
    else:
        warnings.append(f"{config.data.source} is gone, so there are no images to complete.")
    from ..jobs.draw import draw

    draw(run, config, given, sampling, path)
    note_derived(run.folder, [path])
    return {"text": str(path), "files": [str(path)], "warnings": warnings}
