"""Where a tokenizer comes from: learned from training text, or read from a folder."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ....search_spaces.errors import InputError, suggest
from ....supernet.pretrained.hub import HUB_PREFIX, download_file
from ...runtime.files import read_json
from ..files import locate
from .bpe import learn_bpe
from .chat import ChatTokens
from .palette import Palette
from .special import ExtendedTokenizer
from .subwords import BpeTokenizer, SubwordTokenizer, read_subwords
from .tokenizer import (
    FILE,
    VERSION,
    ByteTokenizer,
    CharTokenizer,
    IdTokenizer,
    Tokenizer,
    Unit,
    WordTokenizer,
)

# The tokenizers that are learned from the training split, and what each must see whole.
LEARNED: dict[str, Unit] = {"char": "character", "word": "word", "bpe": "word"}
_KINDS: dict[str, Callable[..., Tokenizer]] = {
    "byte": ByteTokenizer,
    "char": CharTokenizer,
    "word": WordTokenizer,
    "id": IdTokenizer,
    "bpe": BpeTokenizer,
    "huggingface": SubwordTokenizer,
    "palette": Palette,
}


def learn(kind: str, chunks: Iterable[str], limit: int | None, lowercase: bool) -> Tokenizer:
    """A tokenizer of a kind in `LEARNED`, with at most `limit` ids."""
    if kind == "bpe":
        return BpeTokenizer(learn_bpe(chunks, limit))
    if kind == "char":
        return CharTokenizer.learn(chunks, limit)
    return WordTokenizer.learn(chunks, limit, lowercase)


def load_tokenizer(folder: Path | str) -> Tokenizer:
    """Read what `Tokenizer.save(folder)` wrote."""
    path = Path(folder) / FILE
    content = read_json(path, VERSION)
    try:
        return restore_tokenizer(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} does not describe a tokenizer ({error!r}). Copy it again from its run."
        ) from None


def restore_tokenizer(content: dict[str, Any]) -> Tokenizer:
    tokenizer = _KINDS[content["kind"]](**content["state"])
    end = content.get("end_of_document")
    chat = ChatTokens(**content["chat"]) if "chat" in content else None
    return tokenizer if end is None and not chat else ExtendedTokenizer(tokenizer, end, chat)


def existing_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names, when it needs no training text."""
    if name == "byte":
        return ByteTokenizer()
    if name.startswith(HUB_PREFIX):
        remedy = "Check the name, or set data.tokenizer to the path of a copy of that file."
        return read_subwords(download_file(name, "tokenizer.json", remedy))
    path = locate(name)
    if path is None:
        raise InputError(
            f"data.tokenizer={name} is not a kind of tokenizer, a file or a folder. "
            + suggest(name.lower(), ["auto", "byte", *LEARNED, "hf:NAME"])
        )
    return load_tokenizer(path) if (path / FILE).exists() else read_subwords(path)
