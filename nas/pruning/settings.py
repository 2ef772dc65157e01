"""Completes and checks a pruning's settings, before any weights are fetched."""

from ...evaluate.data.sources import find_source
from ...evaluate.runtime.launch import launched_rank
from ...search_spaces import InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import PARSEARCH, Family, own_window, read_foreign_config
from ...supernet.pretrained.hub import describe, model_file
from ...supernet.pretrained.windowed import require_windowable, windowed_config
from ..config.loading import ConfigSource, load_config, read_settings
from ..config.schema import Config
from ..config.search import TIMED
from ..runs.run import Result
from .task_metrics import default_window

# For a model with a task. A window is a batch of 512 tokens there, so fewer are needed.
_TASK_DEFAULTS = {
    "prune.calibration": 48,
    "prune.refit": 128,
    "prune.heal.rank": 32,
    "prune.heal.lr": 5e-4,
    "prune.heal.hidden": 5,  # A label says little of a text.
    "profile.batch_size": 1,  # as in `pipeline`
    "data.valid_fraction": 0.2,
    "finetune.max_examples": 50_000,
    "finetune.max_scored": 2000,
}
_EMBEDDER_DEFAULTS = {
    "prune.attention_weight": 4,  # At one distance from the original, lost heads cost more ranks.
    "prune.refit": 384,
    "profile.batch_size": 32,  # as in `encode`
    "prune.repeats": 5,  # A round is four whole batches.
}
# For narrowing a decoder. The divergence on plain text hardly sees what copying a name needs.
DECODER_DEFAULTS = {
    "prune.own_text": 0.75,
    "prune.stories": 0.6,
    "prune.attention_weight": 4,
    "prune.refit": 320,
}
_SCORED_TOKENS = 2**14  # for sliding windows, where a window of text is a whole context


def with_method(config: Config, began_with: ConfigSource) -> Config:
    """`auto` resolved. A resumed run keeps the method that it began with."""
    method = config.prune.method
    if method == "auto" and isinstance(began_with, Config):
        method = began_with.prune.method
    elif method == "auto" and config.prune.context:
        method = "sliding"
    elif method == "auto":
        method = "narrow" if config.prune.drop_attention is None else "gates"
    return load_config(config, {"prune.method": method})


def require_settings(config: Config, only_heals: bool) -> None:
    """The checks that hold for any model."""
    settings, method = config.prune, config.prune.method
    if method == "sliding" and not settings.context:
        raise InputError("The method sliding needs --context, the tokens that the model must hold.")
    if settings.context and method not in ("sliding", "narrow"):
        raise InputError(f"The method {method} takes no --context. Leave --method out.")
    if settings.context and method == "narrow" and config.search.budget is None:
        raise InputError("With --context, narrowing serves a --budget on a token's time. Give one.")
    if settings.sliding_window and not settings.context:
        raise InputError("--sliding-window needs --context, the tokens that the model must hold.")
    if method in ("narrow", "sliding") and settings.drop_attention is not None:
        raise InputError("--drop-attention removes whole sublayers. Add --method gates.")
    if method != "narrow" and settings.keep:
        raise InputError(f"--keep needs --method narrow, not the method {method}.")
    if method not in ("narrow", "sliding") and settings.stock:
        raise InputError(f"--stock needs --method narrow and a --budget, not the method {method}.")
    if method not in ("narrow", "sliding") and config.search.cache_budget is not None:
        raise InputError(
            f"The method {method} takes one budget. Use --method narrow, or for the cache alone "
            "--set search.cost=cache."
        )
    if config.task_kind.encoder:
        raise InputError("prune takes its loss from the model: leave task out.")
    if settings.context:
        if config.search.budget is None and config.search.cache_budget is None:
            raise InputError("Say how much may go: give --cache-budget, or --budget on a token.")
    elif [settings.drop_attention, settings.keep, config.search.budget].count(None) != 2:
        raise InputError(
            "Say how much may go: give either --budget or --drop-attention, or for a classifier or "
            "an embedder --keep. --cache-budget alone needs --context."
        )
    if config.data.tokenizer != "auto" or config.data.max_vocabulary:
        raise InputError("A pretrained model keeps its tokenizer: leave the data's own out.")
    if launched_rank() is not None and not only_heals:
        raise InputError(
            "Only healing runs under torchrun. Prune in one process first, then start "
            "'prune RUN --heal STEPS' under torchrun."
        )
    find_source(config.data.source)


def fit_to_model(config: Config, name: str, model: str) -> tuple[Config, Family]:
    """With what follows from the model in `name`, which the user calls `model`. And its family."""
    content = read_foreign_config(model_file(name, "config.json"))
    family, layers = describe(name, content, model)
    if "windows_version" in content:
        raise InputError(f"{model} has sliding windows already. Give its run, or its original.")
    _require_possible(config, content["model_type"], layers, family.masked, model)
    if context := config.prune.context:
        _require_for_windows(config, name, model)
        config = load_config(config, {"prune.window": context, "search.cost": "decode"})
    return load_config(config, {"search.slots": 2 * layers, "search.blocks": "sfi"}), family


def _require_possible(config: Config, kind: str, layers: int, is_encoder: bool, model: str) -> None:
    settings, cost = config.prune, config.search.cost
    if (settings.drop_attention or 0) >= layers:
        raise InputError(f"{model} has {layers} attention sublayers, and one of them must stay.")
    if is_encoder and cost == "cache":
        raise InputError(f"{model} is an encoder, which has no cache. Choose another search.cost.")
    if is_encoder and cost == "decode":
        raise InputError(
            f"{model} is an encoder, which generates no tokens. Choose another budget."
        )
    if is_encoder and config.search.cache_budget is not None:
        raise InputError(f"{model} is an encoder, which has no cache. Leave its budget out.")
    if kind == "lfm2" and settings.method != "narrow":
        raise InputError(f"{model} has convolutions, which only --method narrow can prune.")
    if kind == "modernbert" and settings.method not in ("narrow", "last"):
        raise InputError(f"The first attention of {model} must stay. Use --method narrow.")
    if kind == PARSEARCH and settings.stock:
        raise InputError(f"No stock class holds {model}, even whole. Leave --stock out.")


def _require_for_windows(config: Config, name: str, model: str) -> None:
    model_config, context = loading.load_config(name), config.prune.context or 0
    require_windowable(model_config, context, model)
    if (own := own_window(model_config)) and (config.prune.sliding_window or 0) > own:
        raise InputError(
            f"{model} has learned a window of {own:,}. --sliding-window cannot widen it."
        )
    if 2 * (config.prune.sliding_window or 0) > context:
        raise InputError(f"--sliding-window may be half of --context at most: {context // 2:,}.")
    if config.search.cost not in TIMED:
        raise InputError(
            "With --context, --budget is on the time of a generated token, and --cache-budget on "
            "the KV cache. Leave search.cost out."
        )
    slides = [True] * model_config.num_hidden_layers
    config.timer().pretrained_fillers(windowed_config(model_config, slides, 2))  # It may refuse it.


def sliding_defaults(context: int) -> Result:
    """A model with new windows needs healing."""
    return {
        "prune.scored_windows": min(8, max(4, _SCORED_TOKENS // context)),
        "prune.heal.steps": 48,
        "prune.heal.rounds": 4,
        "prune.heal.batch_size": 1,
        "prune.heal.rank": 32,
        "prune.heal.lr": 5e-4,
    }


def task_defaults(name: str, task: str) -> Result:
    own = {"prune.window": default_window(name), "prune.heal.augment": task == "classify"}
    return _TASK_DEFAULTS | own | (_EMBEDDER_DEFAULTS if task == "embed" else {})


def with_defaults(config: Config, defaults: Result, stated: Result) -> Config:
    """Each applies where the user has said nothing, and no earlier default has applied."""
    if "prune.heal.steps" in stated:  # They are then all the steps.
        stated = stated | {"prune.heal.rounds": 1}
    schema, current = read_settings(Config()), read_settings(config)
    free = (key for key in defaults if key not in stated and current[key] == schema[key])
    return load_config(config, {key: defaults[key] for key in free})


def require_for_family(config: Config, family: Family, model: str) -> None:
    if family.task != "embed" and (config.prune.query_prefix or config.prune.passage_prefix):
        raise InputError(f"The prefixes are for an embedder, and {model} is none.")
    (_require_for_task if family.task else _require_for_language)(config, model)


def _require_for_task(config: Config, model: str) -> None:
    if config.data.source is None:
        raise InputError(
            f"Give texts like those that {model} will get with --data. Labels are optional."
        )
    if config.runtime == "torch" and config.eval.precision == "float16":
        raise InputError("prune computes in float32, bfloat16 or int8, not in float16.")
    if config.prune.heal.cross_entropy:
        raise InputError("Labels only score here: prune.heal.cross_entropy is for language models.")
    config.timer().require_for_tasks()


def _require_for_language(config: Config, model: str) -> None:
    others: Result = {"--keep": config.prune.keep, "prune.lengths": config.prune.lengths}
    others |= {"--valid": config.finetune.valid, "prune.heal.augment": config.prune.heal.augment}
    for name in filter(others.get, others):
        raise InputError(
            f"{name} is for classifiers and embedders, and {model} is a language model."
        )
    precision = config.eval.precision
    if config.runtime == "torch" and precision not in ("float32", "bfloat16"):
        raise InputError(f"prune computes in float32 or bfloat16, not in {precision}.")
    config.timer().require()
