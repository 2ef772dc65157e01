"""The predict command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...evaluate.data.notes import Notes
from ...evaluate.tasks.examples import ExampleReader
from ...evaluate.tasks.pretrained.data import READERS
from ...evaluate.tasks.translate.data import read_sources, sentence
from ...search_spaces import InputError
from ..config.loading import Overrides, flatten
from ..config.schema import Config
from ..reporting.predictions import require_format, write_predictions
from ..runs.outputs import input_files, require_output
from ..runs.pruned import Listed
from ..runs.run import Result, Run, model_config
from . import pruned

Texts = Sequence[str | Sequence[str]]


def predict(
    run: str | Path,
    texts: Texts = (),
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
) -> Result:
    """Predictions for `texts`, or else for `data.source`.

    The run is a fine-tuned model, a translator, or a pruned classifier, tagger or answerer.
    Each of `texts` is a string, a pair of them, or a question and its context. `out` is a
    .jsonl, .json or .csv file.
    """
    opened = Run.open(run, "finetune", "train", "prune")
    kind, given = opened.result["kind"], flatten(overrides or {})
    if kind == "train" and not opened.config().model.encoder_decoder:
        raise InputError(
            f"{run} is a run of 'train', and this needs one of 'finetune', or a translator."
        )
    settings = pruned.to_predict(opened, given) if kind == "prune" else model_config(opened, given)
    if bool(texts) == ("data.source" in given):
        raise InputError("Give either texts (--text, or --question and --context) or --data.")
    if out is not None:
        require_format(Path(out))
        require_output(Path(out), input_files(settings) + input_files(opened.config()))
    answer = {"finetune": _with_finetuned, "train": _translate, "prune": _with_pruned}[kind]
    result = answer(opened, [texts] if isinstance(texts, str) else texts, settings)
    if out is not None:
        write_predictions(Path(out), result["predictions"])
        result["files"] = [str(out)]
    return result


def _with_finetuned(run: Run, texts: Texts, config: Config) -> Result:
    assert config.task_kind.reader is not None
    examples, notes = _unlabelled(config.task_kind.reader, texts, config)
    from ..jobs import finetune as job

    return job.predict(run, examples, config) | {"data": {"notes": notes}}


def _with_pruned(run: Run, texts: Texts, config: Config) -> Result:
    examples, notes = _unlabelled(READERS[run.result["task"]], texts, config)
    from ..jobs import pruned_tasks

    return pruned_tasks.predict(Listed(run), examples, config) | {"data": {"notes": notes}}


def _unlabelled(
    kind: type[ExampleReader], texts: Texts, config: Config
) -> tuple[list[Any], list[str]]:
    """The examples, and the reader's notes on them."""
    if texts:
        rows = [(row,) if isinstance(row, str) else tuple(row) for row in texts]
        return [kind.from_texts(str(number), row) for number, row in enumerate(rows, 1)], []
    reader = kind(config.data, config.finetune)
    found = reader.split("test" if "test" in reader.source.files else "all", labelled=False)
    [examples] = found.splits.values()
    return examples, found.notes


def _translate(run: Run, texts: Texts, config: Config) -> Result:
    if not all(isinstance(text, str) for text in texts):
        raise InputError("A translator takes single sentences: leave --pair out.")
    notes = Notes()
    given = [(None, sentence(str(text), f"Text {k}")) for k, text in enumerate(texts, 1)]
    rows = given or read_sources(config.data, notes)
    from ..jobs.evaluate import translate

    pairs = zip(rows, translate(run, [text for _, text in rows], config), strict=True)
    answers = [
        {"id": own_id or str(k), "text": text, "prediction": found}
        for k, ((own_id, text), found) in enumerate(pairs, 1)
    ]
    return {"predictions": answers, "warnings": [], "data": {"notes": notes.lines()}}
