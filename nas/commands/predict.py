"""The predict command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...evaluate.data.notes import Notes
from ...evaluate.tasks.examples import ExampleReader
from ...evaluate.tasks.translate.data import read_sources, sentence
from ...search_spaces import InputError
from ..config.loading import Overrides, flatten
from ..config.schema import Config
from ..models import TrainedModel, model_of
from ..reporting.predictions import require_format, write_predictions
from ..runs.outputs import input_files, require_output
from ..runs.run import Result, Run

Texts = Sequence[str | Sequence[str]]


def predict(
    run: str | Path,
    texts: Texts = (),
    overrides: Overrides = None,
    *,
    as_queries: bool = False,
    out: str | Path | None = None,
) -> Result:
    """Predictions for `texts`, or else for `data.source`.

    The run is a fine-tuned model, a translator, or a pruned model with a task.
    Each of `texts` is a string, a pair of them, or a question and its context. `out` is a
    .jsonl, .json or .csv file, or for an embedder's vectors also a .npy file. An embedder takes
    single texts as passages, unless they are given `as_queries`.
    """
    opened = Run.open(run, "finetune", "train", "prune")
    if opened.kind == "train" and not opened.config().model.encoder_decoder:
        raise InputError(
            f"{run} is a run of 'train', and this needs one of 'finetune', or a translator."
        )
    if opened.kind == "prune" and not opened.result.task:
        raise InputError(f"{run} is a language model, which has no answers. Try eval or generate.")
    embeds = opened.kind == "prune" and opened.result.task == "embed"
    if as_queries and not embeds:
        raise InputError(f"--as-queries is for an embedder, and {run} is none.")
    model, texts = model_of(opened), [texts] if isinstance(texts, str) and texts else texts
    config = model.settings("predict", overrides)
    if bool(texts) == ("data.source" in flatten(overrides or {})):
        raise InputError("Give either texts (--text, or --question and --context) or --data.")
    if out is not None:
        require_format(Path(out), embeds)
        require_output(Path(out), input_files(config) + input_files(opened.config()))

    if reader := model.reader(config):
        examples, notes = _read_examples(reader, texts, config)
        predictions, warnings = model.predict(examples, config, as_queries)
    else:
        (predictions, notes), warnings = _translate(TrainedModel(opened), texts, config), []
    result: Result = {"predictions": predictions, "warnings": warnings, "data": {"notes": notes}}
    if out is not None:
        write_predictions(Path(out), predictions)
        result["files"] = [str(out)]
    return result


def _read_examples(
    reader_class: type[ExampleReader], texts: Texts, config: Config
) -> tuple[list[Any], list[str]]:
    """The examples without their labels, and the reader's notes on them."""
    if texts:
        rows = [(row,) if isinstance(row, str) else tuple(row) for row in texts]
        return [reader_class.from_texts(str(k), row) for k, row in enumerate(rows, 1)], []
    reader = reader_class(config.data, config.finetune)
    dataset = reader.split("test" if "test" in reader.source.files else "all", labelled=False)
    [examples] = dataset.splits.values()
    return examples, dataset.notes


def _translate(model: TrainedModel, texts: Texts, config: Config) -> tuple[list[Result], list[str]]:
    if not all(isinstance(text, str) for text in texts):
        raise InputError("A translator takes single sentences: leave --pair out.")
    notes = Notes()
    typed = [(None, sentence(str(text), f"Text {k}")) for k, text in enumerate(texts, 1)]
    rows = typed or read_sources(config.data, notes)
    sentences, network = [text for _, text in rows], model.load(config)
    translated = model.task(config).predict(network, sentences, config.eval.batch_size)
    predictions = [
        {"id": name or str(k), "text": text, "prediction": translation}
        for k, ((name, text), translation) in enumerate(zip(rows, translated, strict=True), 1)
    ]
    return predictions, notes.lines()
