"""Loads Hugging Face models: only from safetensors, with every weight, and running no remote code.

`from_pretrained` gets a config and tensors, never a name or a folder. Given one, it would follow
what the files there name (hub kernels, adapters, pickles), and for a hub model without safetensors
it would take those of a pull request, or have one opened.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from ...search_spaces import InputError
from . import modeling_pruned, parsearch_models
from .families import PARSEARCH, Family, family_of, model_type, read_foreign_config, read_sublayers
from .hub import HUB_PREFIX, describe, model_file, optional_file, reason, weight_files
from .modeling_parsearch import ParsearchConfig

# Keys of a config.json that name code or files, or change what a forward pass returns.
_IGNORED = {
    "architectures",
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "distributed_config",
    "experts_implementation",
    "fusion_config",
    "model_type",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "sublayer_widths",
    "sublayers",
    "sublayers_version",
    "transformers_weights",
}
_WITH_POOLER = "bert", "roberta", "xlm-roberta", "mpnet"


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers. What it would warn of is checked here, and is then an error."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Raise any error as an InputError. Several libraries read the files, each with its own."""
    try:
        with quietly():
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {reason(error)}.") from None


def load_config(name: str) -> Any:
    """The config of a model that transformers defines. Only its model_type selects the class."""
    content = read_foreign_config(model_file(name, "config.json"))
    config = _stock_config(content, describe(name, content)[0], name)
    with refusing(f"Cannot build {name} from its config"):
        parsearch_models.require_layers(config, name)
    return config


def outline(config: Any, name: str) -> Any:
    """The model on the meta device, where its weights take no memory."""
    with refusing(f"Cannot build {name} from its config"), torch.device("meta"):
        return _model_class(config, family_of(config))(config)


def load_whole(kind: Any, config: Any, state: dict[str, Tensor], name: str, dtype: Any) -> Any:
    """A model that shares the tensors of `state`. It is an error if any weight is missing."""
    # An embedder has no use for BERT's pooler, and may be stored without.
    is_bare = (
        kind.__name__.endswith("Model")
        and config.model_type.removeprefix("pruned_") in _WITH_POOLER
    )
    lacks_pooler = is_bare and not any("pooler." in key for key in state)
    with refusing(f"Cannot load the model {name}"):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
            **({"add_pooling_layer": False} if lacks_pooler else {}),
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} weights of a {type(model).__name__}, such as "
            f"{missing[0]}. Pruning needs a model with its head, or an embedder with the "
            "modules.json of sentence-transformers."
        )
    return model.eval().requires_grad_(False)


def load_original(name: str, mapped: bool = True) -> Any:
    """The unpruned model, in its stored dtype. See `_read_weights` for `mapped`."""
    config = load_config(name)
    return _load(_model_class(config, family_of(config)), config, name, mapped)


def config_before_pruning(folder: Path) -> Any:
    """A pruned model's config, as the stock class reads it."""
    name = str(folder.resolve())
    content = read_foreign_config(model_file(name, "config.json"))
    stock = content | {"model_type": str(content.get("model_type")).removeprefix("pruned_")}
    return _stock_config(stock, describe(name, stock)[0], name)


def load_pruned(folder: Path, mapped: bool = True) -> Any:
    """A pruned model, run by this package's `modeling_pruned` and never by the folder's copy."""
    name = str(folder.resolve())
    content = read_foreign_config(model_file(name, "config.json"))
    config = config_before_pruning(folder)
    family, layers = describe(name, content | {"model_type": config.model_type})
    if not content["model_type"].startswith("pruned_"):
        return _load(_model_class(config, family), config, name, mapped)
    pruned = modeling_pruned.pruned_class(_model_class(config, family).__name__)
    config = _build_config(pruned.config_class, content, name)
    config.update(read_sublayers(content, layers, name) | {"architectures": [pruned.__name__]})
    return _load(pruned, config, name, mapped)


def cast(model: Any, dtype: torch.dtype) -> Any:
    """Cast the weights alone. `model.to` would also round RoPE's frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def load_tokenizer(name: str | Path, config: Any = None) -> Any:
    name = str(name)
    config = load_config(name) if config is None else config
    # Fetched here, because transformers takes a failed fetch for a file that does not exist.
    optional_file(name, "tokenizer.json")
    file = optional_file(name, "tokenizer_config.json")
    settings = read_foreign_config(file) if file else {}
    with refusing(f"Cannot load the tokenizer of {name}"):
        for named in settings.get("tokenizer_class"), getattr(config, "tokenizer_class", None):
            # transformers would call any class of that name, and an Auto class offers to run code.
            kind = getattr(transformers, named or "", None)
            if kind is not None and not issubclass(kind, transformers.PreTrainedTokenizerBase):
                raise ValueError(f"its tokenizer_class, {named}, is no tokenizer")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name.removeprefix(HUB_PREFIX), trust_remote_code=False, config=config
        )
    # Where the files are missing, transformers makes one that knows the special tokens alone.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer.json. Save its tokenizer beside it.")
    return tokenizer


def _stock_config(content: dict[str, Any], family: Family, name: str) -> Any:
    """Its `architectures` is the class that will be built, from which `family_of` has the task."""
    kind = model_type(content)
    config_class = ParsearchConfig if kind == PARSEARCH else transformers.CONFIG_MAPPING[kind]
    config = _build_config(config_class, content, name)
    config.architectures = [_model_class(config, family).__name__]
    return config


def _build_config(kind: Any, content: dict[str, Any], name: str) -> Any:
    # Each key becomes an attribute, so none may take the place of a private one or a method.
    settings = {
        key: value
        for key, value in content.items()
        if not (key in _IGNORED or key.startswith("_") or callable(getattr(kind, key, None)))
    }
    with refusing(f"Cannot build {name} from its config"):
        config = kind(**settings)
        config.name_or_path = name.removeprefix(HUB_PREFIX)
        if getattr(config, "head_dim", 0) is None:  # Mistral fills it in, and Ministral does not.
            config.head_dim = config.hidden_size // config.num_attention_heads
        if config.dtype is not None and not getattr(config.dtype, "is_floating_point", False):
            raise ValueError("its dtype is no floating-point type")
    return config


def _model_class(config: Any, family: Family) -> Any:
    if config.model_type == PARSEARCH:
        return parsearch_models.model_class(family.task)
    return getattr(transformers, family.auto_class)._model_mapping[type(config)]


def _load(kind: Any, config: Any, name: str, mapped: bool) -> Any:
    with refusing(f"Cannot load the model {name}"):
        state = _read_weights(weight_files(name), config.dtype, mapped)
        with torch.device("meta"):
            needed = kind(config).num_parameters()
        # transformers would allocate and fill all that is missing, before it says so.
        if needed > 2 * (stored := sum(tensor.numel() for tensor in state.values())):
            raise ValueError(f"its config needs {needed:,} weights, and its files have {stored:,}")
        model = load_whole(kind, config, state, name, "auto")
        model.name_or_path = model.config.name_or_path = config.name_or_path
        if model.can_generate():
            model.generation_config = _generation_config(name)
    return model


def _read_weights(files: list[Path], dtype: Any, mapped: bool) -> dict[str, Tensor]:
    """With `mapped`, tensors are memory-mapped: a file stays resident until its last one is freed.

    Weights that will be cast or reordered are better copied: each is freed as it is replaced.
    """
    state = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118 (it is no dict)
                state[key] = stored.get_tensor(key) if mapped else _copy(file, key, dtype)
    return state


def _copy(file: Path, key: str, dtype: Any) -> Tensor:
    with safe_open(file, "pt") as stored:  # A memory map of its own, freed with the view.
        view = stored.get_tensor(key)
    return view.to(dtype if dtype and view.is_floating_point() else view.dtype, copy=True)


def _generation_config(name: str) -> Any:
    if file := optional_file(name, "generation_config.json"):
        return transformers.GenerationConfig.from_dict(read_foreign_config(file))
    # Older models keep these settings in their config.json.
    content = read_foreign_config(model_file(name, "config.json"))
    return transformers.GenerationConfig.from_model_config(content)
