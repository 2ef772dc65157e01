"""What `prune` checks and reads for a classifier, tagger, answerer or embedder."""

from pathlib import Path
from typing import Any

from ...evaluate.data.files import locate
from ...evaluate.runtime.progress import show_note
from ...evaluate.tasks.examples import Dataset
from ...evaluate.tasks.pretrained.data import READERS
from ...search_spaces import InputError
from ...supernet.pretrained.families import Family
from ..config.loading import ConfigSource, Overrides, flatten, load_config, read_settings
from ..config.schema import Config
from ..runs.run import TRAINED, Run
from .convert import export

# A window is a batch of 512 tokens here, so fewer are needed.
_DEFAULTS = {
    "prune.calibration": 48,
    "prune.refit": 128,
    "prune.heal.rank": 32,
    "prune.heal.lr": 5e-4,
    "prune.heal.hidden": 5,  # A label says little of a text.
    "data.valid_fraction": 0.2,
    "finetune.max_examples": 50_000,
    "finetune.max_scored": 2000,
}


def task_defaults(name: str, family: Family) -> dict[str, Any]:
    from ..pruning.task_metrics import usual_window  # This loads PyTorch.

    # As `SentenceTransformer.encode` and `pipeline` have it.
    batch_size = 32 if family.task == "embed" else 1
    own = {"prune.window": usual_window(name), "profile.batch_size": batch_size}
    return _DEFAULTS | own | {"prune.heal.augment": family.task == "classify"}


def with_defaults(
    settings: Config, defaults: dict[str, Any], config: ConfigSource, overrides: Overrides
) -> Config:
    """Each applies where the user has said nothing, and no earlier default has applied."""
    stated = flatten(overrides or {}) | (
        {} if isinstance(config, Config) else read_settings(config)
    )
    usual, ours = read_settings(Config()), read_settings(settings)
    free = (key for key in defaults if key not in stated and ours[key] == usual[key])
    return load_config(settings, {key: defaults[key] for key in free})


def open_examples(task: str, settings: Config) -> tuple[Config, Dataset]:
    if settings.data.source is None:
        raise InputError(
            "Give texts like those that the model will get with --data. Labels are optional."
        )
    if settings.runtime == "torch" and settings.eval.precision == "float16":
        raise InputError("prune computes in float32, bfloat16 or int8, not in float16.")
    if settings.prune.heal.cross_entropy:
        raise InputError("Labels only score here: prune.heal.cross_entropy is for language models.")
    settings.timer().require_for_tasks()
    if valid := locate(settings.finetune.valid or ""):
        settings = load_config(settings, {"finetune.valid": str(valid)})
    return settings, READERS[task](settings.data, settings.finetune).dataset()


def is_finetuned_run(name: str) -> bool:
    has_result = Path(name, "result.json").is_file() and not Path(name, "config.json").exists()
    if not has_result:
        return False
    run = Run.open(name, "search", "compare", *TRAINED)
    if run.result["kind"] != "finetune":
        trained = run.result["kind"] in TRAINED
        what = f"a model for the task {run.config().task}" if trained else "no model"
        raise InputError(
            f"{name} is a run of '{run.result['kind']}', with {what}. prune takes a Hugging Face "
            "model, such as the folder of 'export --format transformers', or a run of 'finetune'."
        )
    return True


def as_transformers(name: str) -> tuple[str, dict[str, Any]]:
    """A fine-tuned run's export, which is the original from here on, and settings that follow."""
    folder = export(name, format="transformers")["out"]
    show_note(f"The original is the run's model as transformers has it, in {folder}.")
    own = Run.open(name, "finetune").config()
    columns = {f"finetune.{k}": v for k, v in own.finetune if k.endswith("_column")}
    return folder, columns | {
        "prune.window": own.eval_lengths.segment,
        "data.column": own.data.column,
    }
