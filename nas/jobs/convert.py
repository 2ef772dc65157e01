"""Imports a Transformer-XL or a BERT as a run."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...evaluate.data import Tokenizer, id_tokenizer, load_corpus, word_tokenizer
from ...evaluate.data.decoding import open_text
from ...evaluate.data.files import Input
from ...evaluate.data.notes import Notes
from ...evaluate.data.sources import find_source
from ...search_spaces import InputError
from ...supernet import Model
from ...supernet.convert.transformer_xl import Checkpoint, convert, read_checkpoint
from ...supernet.weights import assemble
from ..config.loading import ConfigSource, flatten, load_config
from ..config.schema import Config
from ..runs.new_run import NewRun
from ..runs.pretrained import PretrainedEncoder
from ..runs.run import Result
from .common import provenance, save_model

# Where the lengths of an imported model's own config go.
_IMPORTED = {
    "tgt_len": "train.segment",
    "mem_len": "train.memory",
    "clamp_len": "eval.clamp_len",
    "same_length": "eval.same_length",
}


def import_checkpoint(
    run: NewRun,
    checkpoint: Path,
    asked: Config,
    config: ConfigSource,
    given: dict[str, Any],
    vocabulary: str | Path | None,
) -> Result:
    """`asked` is `config` with the overrides `given`, without the checkpoint's own settings."""
    stored = read_checkpoint(checkpoint)
    names = {key.removeprefix("model.") for key in given if key.startswith("model.")}
    try:
        model = convert(stored, asked.model.model_dump(include=names), asked.model.cutoffs)
    except ValidationError as error:
        raise InputError(f"{checkpoint}: {error.errors()[0]['msg']}.") from None
    found = flatten({"model": model.config.model_dump()})
    if config is None:
        lengths = {ours: stored.settings.get(theirs) for theirs, ours in _IMPORTED.items()}
        found |= {key: max(0, value) for key, value in lengths.items() if value is not None}
    settings = load_config(config, found | given)
    tokenizer, settings = _imported_tokenizer(stored, vocabulary, settings, model.vocabulary)
    warnings = []
    if not stored.settings and "model.norm" not in given:
        warnings.append(
            "The file holds no config, so post-norm is assumed, as in the published models. "
            "Otherwise import it with --set model.norm=pre."
        )
    return _publish(run, model, tokenizer, settings, warnings)


def import_bert(
    run: NewRun, pretrained: PretrainedEncoder, config: ConfigSource, given: dict[str, Any]
) -> Result:
    weights = pretrained.weights()
    if "head.transform.0.weight" not in weights:
        raise InputError(
            f"{pretrained.name} has no masked-LM head, so it is no whole language model. "
            "'parsearch finetune' takes it as it is."
        )
    shape = pretrained.config.model_copy(update={"pooler": "head.pooler.weight" in weights})
    model = assemble(str(pretrained.architecture), shape, shape.vocabulary or 0, weights)
    found: dict[str, Any] = {
        "task": "mlm",
        "model": shape.model_dump(),
        "data.tokenizer": str(run.folder.resolve()),
    }
    if config is None:
        found |= {"train.segment": min(128, shape.max_length), "search.slots": len(model.blocks)}
    settings = load_config(config, flatten(found) | given)
    if settings.model != shape:
        raise InputError(f"{pretrained.name} has its own sizes: leave the keys under 'model' out.")
    if settings.data.source is not None:
        settings = load_config(settings, {"data.source": find_source(settings.data.source).name})
    return _publish(run, model, pretrained.tokenizer, settings, [])


def _publish(
    run: NewRun, model: Model, tokenizer: Tokenizer, settings: Config, warnings: list[str]
) -> Result:
    save_model(run.publishing(settings), model, tokenizer)
    result = {
        "architecture": str(model.architecture),
        "parameters": sum(p.numel() for p in model.parameters()),
        "tokenizer": tokenizer.kind,
        "warnings": warnings,
    }
    return run.finish(result | provenance(run, settings, model.device))


def _imported_tokenizer(
    stored: Checkpoint, vocabulary: str | Path | None, config: Config, size: int
) -> tuple[Tokenizer, Config]:
    words = stored.words if vocabulary is None else _read_words(Path(vocabulary))
    tokenizer = word_tokenizer(words) if words else None
    if config.data.source is not None:
        if config.data.tokenizer == "auto":
            config = load_config(config, {"data.tokenizer": "word"})
        corpus = load_corpus(config.data, tokenizer)
        tokenizer, config = corpus.tokenizer, load_config(config, {"data.source": corpus.source})
    if tokenizer is not None and tokenizer.size != size:
        raise InputError(
            f"The checkpoint has {size:,} tokens, but the vocabulary has {tokenizer.size:,}. "
            "Give the text that it was trained on with --data, or its words with --vocabulary."
        )
    return tokenizer or id_tokenizer(size), config


def _read_words(path: Path) -> list[str]:
    """The first field of each line, so that counts may follow the words."""
    with open_text(Input(str(path), path), None, Notes()) as file:
        text = file.read()
    if not text.strip():
        raise InputError(f"The vocabulary {path} is empty.")
    return [line.split()[0] for line in text.splitlines() if line.strip()]
