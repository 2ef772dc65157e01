"""An embedder's or a reranker's settings and pooling, by sentence-transformers' own loader.

The library would import what a folder's files name. So it gets a copy of the files that have been
checked here, around a stand-in for the Transformer, in whose place the caller's model runs.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification, BertModel

from ...search_spaces import InputError
from .families import family_of, read_foreign_config
from .hub import MODULES, model_file, optional_file
from .loading import refusing

_TRANSFORMER, _SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
_EMBEDDER = re.compile(r"Transformer Pooling( Dense| Normalize| LayerNorm| Dropout)*")
_WITH_WEIGHTS = "Dense", "LayerNorm"
# Where a reranker's config.json holds its activation, if it has none of the library's own files.
_IN_THE_CONFIG = "sentence_transformers", "sbert_ce_default_activation_function"
_ACTIVATION = re.compile(r"torch\.nn\.(modules\.(activation|linear)\.)?[A-Z]\w*")
_NAMES_FILES = re.compile(r"(model|config)_(kw)?args|\w*_(path|file|class)|subfolder|auto_map")


class _Module(BaseModel):
    path: str = Field(pattern=r"^([0-9]+_\w+)?$")
    type: str = Field(pattern=r"^sentence_transformers\.[\w.]+$")

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class SentenceModel:
    """`library` is a `SentenceTransformer` or a `CrossEncoder`, and `files` what it came from."""

    def __init__(self, name: str, config: Any, tokenizer: Any) -> None:
        self.embeds = family_of(config).task == "embed"
        self.files = sentence_files(name, self.embeds)
        self.changed_prompts: dict[str, str] = {}
        settings = {key: getattr(config, key) for key in _IN_THE_CONFIG if hasattr(config, key)}
        _require_no_code(settings, name)
        with TemporaryDirectory() as folder, refusing(f"Cannot load {name} as its library does"):
            self.save(Path(folder))
            _stand_in(config, self.embeds, settings).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            self.library = _load(folder, self.embeds)
        if self.embeds and self.library.similarity_fn_name not in ("cosine", "dot"):
            raise InputError(
                f"{name} compares vectors by {self.library.similarity_fn_name}, and only cosine "
                "and dot are supported."
            )

    @classmethod
    def open(cls, name: str, config: Any, tokenizer: Any) -> "SentenceModel | None":
        """None for a model that is not one of sentence-transformers."""
        task = family_of(config).task
        is_reranker = task == "classify" and (
            any(hasattr(config, key) for key in _IN_THE_CONFIG) or optional_file(name, MODULES)
        )
        return cls(name, config, tokenizer) if task == "embed" or is_reranker else None

    @property
    def default_prompt(self) -> str:
        return self.library.prompts.get(self.library.default_prompt_name) or ""

    def prompt(self, is_query: bool) -> str:
        """The default prompt, as in `encode`, or else the one for queries or for documents."""
        names = ["query"] if is_query else ["document", "passage", "corpus"]
        own = next(filter(None, map(self.library.prompts.get, names)), "")
        return self.changed_prompts.get(names[0], self.default_prompt or own)

    def set_prompts(self, query: str | None, document: str | None) -> None:
        """Each that is given replaces the model's own."""
        if query is not None or document is not None:
            self.changed_prompts = {
                "query": self.prompt(True) if query is None else query,
                "document": self.prompt(False) if document is None else document,
            }
            self.library.prompts |= self.changed_prompts
            self.library.default_prompt_name = None

    def save(self, folder: Path) -> None:
        """The library's files, beside a Transformer that is in `folder`."""
        for relative, source in self.files.items():
            (folder / relative).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / relative)
        if self.changed_prompts:
            settings = read_foreign_config(self.files[_SETTINGS]) if _SETTINGS in self.files else {}
            settings |= {"prompts": self.library.prompts, "default_prompt_name": None}
            (folder / _SETTINGS).write_text(json.dumps(settings, indent=2), encoding="utf-8")

    @property
    def includes_prompt(self) -> bool:
        """Whether the pooling counts the prompt's tokens."""
        return self.library[1].include_prompt

    def pooling(self) -> "Pooling":
        return Pooling(list(self.library)[1:], self.library.truncate_dim)

    @contextmanager
    def running(self, model: Any, longest: int) -> Iterator[Any]:
        """The library's object, with `model` as its Transformer and texts cut to `longest`."""
        first = self.library[0]
        stand_in, limit = first.model, first.max_seq_length
        first.model, first.max_seq_length = model, longest
        try:
            yield self.library
        finally:
            first.model, first.max_seq_length = stand_in, limit


class Pooling(nn.Module):
    """The library's modules behind the Transformer."""

    def __init__(self, modules: list[nn.Module], size: int | None) -> None:
        super().__init__()
        self.behind, self.size = nn.Sequential(*modules).eval().requires_grad_(False), size

    def forward(self, hidden: Tensor, counted: Tensor) -> Tensor:
        """`hidden` (B, n, d) to the texts' vectors. `counted` (B, n) is zero at padding."""
        if not torch.compiler.is_compiling():
            self.behind.to(hidden.device)
        features = {"token_embeddings": hidden, "attention_mask": counted.long()}
        return self.behind(features)["sentence_embedding"][:, : self.size]


def sentence_files(name: str, embeds: bool) -> dict[str, Path]:
    """The library's files of the model `name`, by their names in its folder. None may name code."""
    paths = {file: optional_file(name, file) for file in (MODULES, _TRANSFORMER, _SETTINGS)}
    modules = _read_modules(listed, name, embeds) if (listed := paths[MODULES]) else []
    for module in modules[1:]:
        settings, weights = f"{module.path}/config.json", f"{module.path}/model.safetensors"
        paths[settings] = optional_file(name, settings) if module.path else None
        if module.kind in _WITH_WEIGHTS:  # Without it, the library would unpickle another file.
            paths[weights] = model_file(name, weights)
    files = {file: path for file, path in paths.items() if path}
    for file, path in files.items():
        if file != MODULES and file.endswith(".json"):
            _require_no_code(read_foreign_config(path), name)
    return files


def _read_modules(path: Path, name: str, embeds: bool) -> list[_Module]:
    try:
        modules = TypeAdapter(list[_Module]).validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or MODULES
        raise InputError(
            f"Cannot follow the modules of {name}: {key} is {str(first['input'])[:80]!r}."
        ) from None
    kinds = " ".join(module.kind for module in modules)
    if not (_EMBEDDER.fullmatch(kinds) if embeds else kinds == "Transformer") or modules[0].path:
        raise InputError(
            f"{name} has the modules {kinds!r}. A model to prune has a Transformer in its own "
            "folder. Only an embedder has more: a Pooling, then Dense, LayerNorm and Normalize."
        )
    return modules


def _require_no_code(settings: dict[str, Any], name: str) -> None:
    """Refuse a setting that would have the library import, call or open anything."""
    for key, value in settings.items():
        if "activation" in key and isinstance(value, str):
            is_safe = bool(_ACTIVATION.fullmatch(value))
        else:
            is_safe = value == "forward" if key == "method" else not _NAMES_FILES.fullmatch(key)
        if value and not is_safe:
            raise InputError(f"{name} sets {key} to {value!r:.80}, which is not followed here.")
        if isinstance(value, dict) and key != "prompts":
            _require_no_code(value, name)


def _stand_in(config: Any, embeds: bool, settings: dict[str, Any]) -> Any:
    """A BERT without layers, which has what the library reads of the true config."""
    sizes = {"hidden_size": 1, "num_attention_heads": 1, "num_hidden_layers": 0, "vocab_size": 1}
    limits = {"max_position_embeddings": config.max_position_embeddings}
    tiny = BertConfig(**sizes, **limits, num_labels=config.num_labels, **settings)
    with torch.random.fork_rng([]):
        return (BertModel if embeds else BertForSequenceClassification)(tiny)


def _load(folder: str, embeds: bool) -> Any:
    from sentence_transformers import CrossEncoder, SentenceTransformer  # It takes seconds.

    kind = SentenceTransformer if embeds else CrossEncoder
    log = logging.getLogger("sentence_transformers")
    level = log.level
    log.setLevel(logging.ERROR)  # It remarks on every default prompt.
    try:
        with torch.random.fork_rng([]):
            return kind(folder, device="cpu", local_files_only=True, trust_remote_code=False)
    finally:
        log.setLevel(level)
