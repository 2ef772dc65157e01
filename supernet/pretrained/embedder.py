"""What sentence-transformers' files say of an embedder. They are only read as data."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from ...search_spaces import InputError
from .families import read_foreign_config
from .hub import MODULES, model_file, optional_file

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# In the order in which several are joined, by the names that older versions give them.
_FLAGS: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
_KINDS = re.compile(r"Transformer Pooling( Dense| Normalize)*")


class _Module(BaseModel):
    path: str = Field(pattern=r"^([0-9]+_\w+)?$")
    type: str = Field(pattern=r"^sentence_transformers\.[\w.]+$")

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class Dense(BaseModel):
    weights: Path
    activation_function: str = Field("torch.Tanh", pattern=r"^torch\.[\w.]*(Tanh|Identity)$")


class Embedder(BaseModel):
    files: dict[str, Path]  # by their names in its folder
    pooling_mode: list[Mode] = Field(min_length=1)
    include_prompt: bool = True
    behind: list[Dense | None]  # the pooling; None normalises
    max_seq_length: int | None = Field(None, ge=4)
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", None] = None

    @classmethod
    def read(cls, name: str) -> "Embedder":
        try:
            return cls(**_gather(name))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or MODULES
            raise InputError(
                f"Cannot follow the pooling of {name}: {key} is {str(first['input'])[:80]!r}."
            ) from None

    def prompt(self, is_query: bool) -> str:
        """The default one, as `encode` takes it, or else that for queries or for documents."""
        names = ["query"] if is_query else ["document", "passage", "corpus"]
        found = (self.prompts.get(name or "") for name in (self.default_prompt_name, *names))
        return next(filter(None, found), "")


def _gather(name: str) -> dict[str, Any]:
    files = {MODULES: model_file(name, MODULES)}
    modules = TypeAdapter(list[_Module]).validate_json(files[MODULES].read_bytes())
    kinds = " ".join(module.kind for module in modules)
    if not _KINDS.fullmatch(kinds) or modules[0].path:
        raise InputError(
            f"{name} has the modules {json.dumps(kinds)}. An embedder to prune has a Transformer "
            "in its own folder and a Pooling, and then only Dense and Normalize."
        )

    def file(own: str) -> Path:
        return files.setdefault(own, model_file(name, own))

    files |= {own: path for own in _SETTINGS if (path := optional_file(name, own))}
    settings = {k: v for own in files.keys() - {MODULES} for k, v in _read(files[own]).items()}
    pooling = _read(file(f"{modules[1].path}/config.json"))
    flagged = [mode for flag, mode in _FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.pop("pooling_mode", None) or flagged
    behind = [
        _read(file(f"{module.path}/config.json"))
        | {"weights": file(f"{module.path}/model.safetensors")}
        if module.kind == "Dense"
        else None
        for module in modules[2:]
    ]
    found = {"pooling_mode": [modes] if isinstance(modes, str) else modes}
    return settings | pooling | found | {"behind": behind, "files": files}


def _read(path: Path) -> dict[str, Any]:
    return {key: value for key, value in read_foreign_config(path).items() if value is not None}
