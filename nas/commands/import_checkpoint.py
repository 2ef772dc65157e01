"""The import command: turns a Transformer-XL or a BERT into a run."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...evaluate.data import Tokenizer, load_corpus
from ...evaluate.data.decoding import open_text
from ...evaluate.data.files import Input
from ...evaluate.data.notes import Notes
from ...evaluate.data.sources import find_source
from ...evaluate.data.tokenization.tokenizer import IdTokenizer, WordTokenizer
from ...search_spaces import InputError
from ...supernet import Model
from ...supernet.convert.transformer_xl import convert, read_checkpoint
from ...supernet.weights import assemble
from ..config.loading import NO_SETTINGS, ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..models.trained import save_model
from ..runs.new_run import NewRun, new_run
from ..runs.pretrained import PretrainedEncoder
from ..runs.results import ImportResult
from ..runs.run import Result
from .common import provenance

_FILE_ENDINGS = ".pt", ".pth", ".bin", ".ckpt", ".safetensors"
# Where the lengths of a Transformer-XL's own config go.
_LENGTHS = {
    "tgt_len": "train.segment",
    "mem_len": "train.memory",
    "clamp_len": "eval.clamp_len",
    "same_length": "eval.same_length",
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
    """Turn a Transformer-XL state dict, or a Hugging Face BERT by name or folder, into a run.

    A Transformer-XL's words come from `vocabulary` (one a line), the checkpoint, or the training
    text in `data.source`. Without any, texts are token ids.
    """
    changes, path = flatten(overrides or {}), Path(checkpoint).expanduser()
    if path.is_dir() or not (path.exists() or path.suffix in _FILE_ENDINGS):
        if vocabulary is not None:
            raise InputError("A BERT brings its tokenizer: leave --vocabulary out.")
        if out is not None and Path(out).resolve() == path.resolve():
            raise InputError(f"{out} is the model's own folder. Choose another --out.")
        bert = PretrainedEncoder.of_bert(str(path) if path.is_dir() else str(checkpoint))
        with new_run("import", out, overwrite) as run:
            return _import_bert(run, bert, config, changes)
    if not Path(checkpoint).is_file():
        raise InputError(f"There is no checkpoint file {checkpoint}.")
    with new_run("import", out, overwrite, inputs=[checkpoint, vocabulary]) as run:
        return _import_transformer_xl(run, Path(checkpoint), config, changes, vocabulary)


def _import_bert(
    run: NewRun, bert: PretrainedEncoder, source: ConfigSource, changes: dict[str, Any]
) -> Result:
    weights = bert.weights()
    if "head.transform.0.weight" not in weights:
        raise InputError(
            f"{bert.name} has no masked-LM head, so it is no whole language model. "
            "'parsearch finetune' takes it as it is."
        )
    shape = bert.config.model_copy(update={"pooler": "head.pooler.weight" in weights})
    model = assemble(str(bert.architecture), shape, shape.vocabulary or 0, weights)
    settings = flatten({"task": "mlm", "model": shape.model_dump()})
    settings["data.tokenizer"] = str(run.folder.resolve())
    if source is None:
        settings |= {"train.segment": min(128, shape.max_length), "search.slots": len(model.blocks)}
    config = load_config(source, settings | changes)
    if config.model != shape:
        raise InputError(f"{bert.name} has its own sizes: leave the keys under 'model' out.")
    if config.data.source is not None:
        config = load_config(config, {"data.source": find_source(config.data.source).name})
    return _publish(run, model, bert.tokenizer, config, [])


def _import_transformer_xl(
    run: NewRun,
    path: Path,
    source: ConfigSource,
    changes: dict[str, Any],
    vocabulary: str | Path | None,
) -> Result:
    start = source or NO_SETTINGS
    asked = load_config(start, {"model.positions": "relative", "model.d_head": 2} | changes).model
    checkpoint = read_checkpoint(path)
    stated = {key.removeprefix("model.") for key in changes if key.startswith("model.")}
    try:
        model = convert(checkpoint, asked.model_dump(include=stated), asked.cutoffs)
    except ValidationError as error:
        raise InputError(f"{path}: {error.errors()[0]['msg']}.") from None
    settings = flatten({"model": model.config.model_dump()})
    if source is None:
        lengths = {ours: checkpoint.settings.get(theirs) for theirs, ours in _LENGTHS.items()}
        settings |= {key: max(0, value) for key, value in lengths.items() if value is not None}
    words = checkpoint.words if vocabulary is None else _read_words(Path(vocabulary))
    tokenizer, config = _tokenizer(words, load_config(start, settings | changes), model.vocabulary)
    warnings = []
    if not checkpoint.settings and "model.norm" not in changes:
        warnings.append(
            "The file holds no config, so post-norm is assumed, as in the published models. "
            "Otherwise import it with --set model.norm=pre."
        )
    return _publish(run, model, tokenizer, config, warnings)


def _tokenizer(words: list[str] | None, config: Config, size: int) -> tuple[Tokenizer, Config]:
    tokenizer: Tokenizer | None = WordTokenizer(words) if words else None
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
    return tokenizer or IdTokenizer(size), config


def _read_words(path: Path) -> list[str]:
    """The first field of each line, so that counts may follow the words."""
    with open_text(Input(str(path), path), None, Notes()) as file:
        text = file.read()
    if not text.strip():
        raise InputError(f"The vocabulary {path} is empty.")
    return [line.split()[0] for line in text.splitlines() if line.strip()]


def _publish(
    run: NewRun, model: Model, tokenizer: Tokenizer, config: Config, warnings: list[str]
) -> Result:
    save_model(run.publishing(config), model, tokenizer)
    result = ImportResult(
        architecture=str(model.architecture),
        parameters=sum(weight.numel() for weight in model.parameters()),
        tokenizer=tokenizer.kind,
        warnings=warnings,
        **provenance(run, config, model.device),
    )
    return run.finish(result)
