"""Loads Hugging Face models: from safetensors alone, whole, and without running their code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ...search_spaces import InputError
from . import modeling_pruned
from .families import Family


@contextmanager
def quietly() -> Iterator[None]:
    """What transformers would warn of is checked here, and is then an error."""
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


def auto_class(family: Family) -> Any:
    return transformers.AutoModelForMaskedLM if family.masked else transformers.AutoModelForCausalLM


def load_whole(kind: Any, source: str | Path | None, **options: Any) -> Any:
    """With `kind.from_pretrained`, and only if no weight stays random."""
    try:
        with quietly():
            model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the model {source}: {_first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source} lacks {len(missing)} weights of a {type(model).__name__}, such as "
            f"{missing[0]}. Pruning needs a whole language model, with its head."
        )
    return model.eval().requires_grad_(False)


def load_original(name: str, family: Family) -> Any:
    """In the type in which it is stored."""
    options = {"use_safetensors": True, "trust_remote_code": False, "dtype": "auto"}
    return load_whole(auto_class(family), name, **options)


def cast(model: Any, dtype: torch.dtype) -> Any:
    """The weights alone. `model.to` would also round the rotary frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def count_parameters(name: str, family: Family) -> int:
    """Without fetching or allocating them."""
    try:
        with quietly(), torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            return auto_class(family).from_config(config, trust_remote_code=False).num_parameters()
    except Exception as error:  # A config is checked by many hands, each with errors of its own.
        raise InputError(f"Cannot build {name} from its config: {_first_line(error)}") from None


def load_tokenizer(name: str | Path, config: Any = None) -> Any:
    try:
        with quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, config=config
            )
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise InputError(f"Cannot load the tokenizer of {name}: {_first_line(error)}") from None
    # Where the files are missing, transformers makes one that knows the special tokens alone.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer.json. Save its tokenizer beside it.")
    return tokenizer


def load_pruned(folder: Path) -> Any:
    """With this package's copy of the code, never the folder's."""
    stored = json.loads((folder / "config.json").read_bytes())
    name = stored["architectures"][0]
    kind = getattr(modeling_pruned if "sublayers" in stored else transformers, name)
    return load_whole(kind, folder, use_safetensors=True, dtype="auto")


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
