"""The commands finetune and predict."""

from collections.abc import Sequence
from pathlib import Path

from ...evaluate.data.notes import Notes
from ...evaluate.tasks.examples import Dataset
from ...evaluate.tasks.translate.data import read_sources, sentence
from ...search_spaces import InputError
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..reporting.predictions import require_format, write_predictions
from ..runs.finetune_config import FinetuneSetup, kept_blocks
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.outputs import input_files, require_output
from ..runs.run import TRAINED, Result, Run, model_config, run_config
from .common import join_world


def finetune(
    run: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Fine-tune an encoder's run, or a Hugging Face BERT, on `data.source` for `task`.

    After a search on a downstream task, it fine-tunes the blocks that the search has kept.
    """
    config = config_to_resume(config, out, resume)
    origin = {"pretrained": str(run)}
    if Path(run, "result.json").is_file():
        opened = Run.open(run, "search", *TRAINED, "prune")
        if opened.result["kind"] == "search":
            searched = run_config(run)
            if searched.pretrained is None:
                raise InputError(
                    f"{run} has no weights to tune. First run 'parsearch train {run}'."
                )
            config = config or searched
            origin = {"pretrained": searched.pretrained, "finetune.keep": kept_blocks(opened)}
    setup = FinetuneSetup.open(config, origin | flatten(overrides or {}))
    settings, pretrained = setup.config, setup.pretrained
    if out is not None and Path(out).resolve() in (Path(pretrained.name), Path(run).resolve()):
        raise InputError(f"{out} is the folder that it starts from. Choose another --out.")
    kept = pretrained.kept(settings.finetune.keep or str(setup.architecture))
    settings.require_fit(kept.values())
    dataset = settings.example_reader().dataset()
    with new_run("finetune", out, overwrite, resume, join_world()) as new:
        from ..jobs import finetune as job

        return job.finetune(new, setup, dataset, kept)


def predict(
    run: str | Path,
    texts: Sequence[str | Sequence[str]] = (),
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
) -> Result:
    """A fine-tuned model's predictions, or a translator's, for `texts` or else `data.source`.

    Each of `texts` is a string, a pair of them, or a question and its context. `out` is a
    .jsonl, .json or .csv file.
    """
    opened = Run.open(run, "finetune", "train")
    if opened.result["kind"] == "train" and not opened.config().model.encoder_decoder:
        raise InputError(
            f"{run} is a run of 'train', and this needs one of 'finetune', or a translator."
        )
    given = flatten(overrides or {})
    settings = model_config(opened, given)
    if bool(texts) == ("data.source" in given):
        raise InputError("Give either texts (--text, or --question and --context) or --data.")
    if out is not None:
        require_format(Path(out))
        require_output(Path(out), input_files(settings) + input_files(opened.config()))
    rows = [texts] if isinstance(texts, str) else texts
    if settings.model.encoder_decoder:
        return _translate(opened, rows, settings, out)
    notes: list[str] = []
    if texts:
        kind = settings.task_kind.reader
        assert kind is not None
        examples = [
            kind.from_texts(str(number), (row,) if isinstance(row, str) else tuple(row))
            for number, row in enumerate(rows, 1)
        ]
    else:
        reader = settings.example_reader()
        found = reader.split("test" if "test" in reader.source.files else "all", labelled=False)
        [examples] = found.splits.values()
        notes = found.notes
    from ..jobs import finetune as job

    return job.predict(opened, examples, settings, out) | {"data": {"notes": notes}}


def _translate(
    run: Run, texts: Sequence[str | Sequence[str]], config: Config, out: str | Path | None
) -> Result:
    if not all(isinstance(text, str) for text in texts):
        raise InputError("A translator takes single sentences: leave --pair out.")
    notes = Notes()
    sentences = [sentence(str(text), f"Text {k}") for k, text in enumerate(texts, 1)]
    sentences = sentences or read_sources(config.data, notes)
    from ..jobs.evaluate import translate

    pairs = zip(sentences, translate(run, sentences, config), strict=True)
    answers = [
        {"id": str(k), "text": text, "prediction": found}
        for k, (text, found) in enumerate(pairs, 1)
    ]
    result: Result = {"predictions": answers, "warnings": [], "data": {"notes": notes.lines()}}
    if out is not None:
        write_predictions(Path(out), answers)
        result["files"] = [str(out)]
    return result


def scored_examples(run: Run, config: Config, given: Overrides, split: str | None) -> Dataset:
    """One split of a fine-tuned model's own or other data."""
    keys = flatten(given or {})
    if other := "data.source" in keys:
        own = dict.fromkeys(["finetune.valid", "finetune.max_scored"])
        config = load_config(config, own | keys)
    reader = config.example_reader()
    other &= reader.source.name != run.result["data"]["source"]
    return reader.split(
        split or ("all" if other and "valid" not in reader.source.files else "valid")
    )
