"""Subword tokenizers, applied by Hugging Face's `tokenizers`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ....search_spaces.errors import InputError
from .tokenizer import Tokenizer, on_all_cores

_LARGEST_FILE = 1 << 28


class SubwordTokenizer(Tokenizer):
    """An existing tokenizer, given as the content of its tokenizer.json."""

    kind = "huggingface"
    unit = "word"

    def __init__(self, definition: str) -> None:
        self._definition = definition
        try:
            # A stored truncation length would silently drop most of a corpus.
            settings = json.loads(definition) | {"truncation": None, "padding": None}
            inner = tokenizers.Tokenizer.from_str(json.dumps(settings))
            self._inner = inner.compile() if hasattr(inner, "compile") else inner  # From 1.0 on.
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(str(error)) from None
        vocabulary = self._inner.get_vocab()
        model = settings["model"]
        self.size = max(vocabulary.values()) + 1
        self.unknown = vocabulary.get(model.get("unk_token"), model.get("unk_id"))
        self._specials = {
            token["content"]: token["id"] for token in settings.get("added_tokens") or []
        }

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._encoding(text).ids, np.int64)

    def encode_corpus(self, chunks: Iterable[str], *, ends: bool) -> Iterator[np.ndarray]:
        return on_all_cores(lambda chunk: self.encode_pieces([chunk], [ends])[0], chunks)

    def encode_pieces(self, texts: Sequence[str], ended: Sequence[bool]) -> list[np.ndarray]:
        with _encoding_errors():  # Only the library's batches release the GIL.
            batch = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(each.ids, np.int64) for each in batch]

    def locate(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoded = self._encoding(text)
        return np.array(encoded.ids, np.int64), np.array(encoded.offsets, np.int64).reshape(-1, 2)

    def special(self, name: str) -> int | None:
        return self._specials.get(name)

    def _encoding(self, text: str) -> Any:
        with _encoding_errors():
            return self._inner.encode(text, add_special_tokens=False)

    def state(self) -> dict[str, Any]:
        return {"definition": self._definition}

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=False)


@contextmanager
def _encoding_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The tokenizer cannot encode this text ({error}). Check that the text is "
            "valid Unicode and that the tokenizer has an unknown token."
        ) from None


class BpeTokenizer(SubwordTokenizer):
    """Byte-level BPE as in GPT-2, learned from the corpus. No text is unknown to it."""

    kind = "bpe"


def read_word_pieces(
    path: Path, lowercase: bool, strip_accents: bool | None = None, split_chinese: bool = True
) -> SubwordTokenizer:
    """BERT's tokenizer from its vocab.txt, which is all that older models have."""
    try:
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the vocabulary {path}: {error}.") from None
    ids = {piece: number for number, piece in enumerate(lines)}
    if "[UNK]" not in ids:
        raise InputError(f"{path} is no vocabulary of BERT: it lacks [UNK].")
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    inner.normalizer = tokenizers.normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents, handle_chinese_chars=split_chinese
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    inner.decoder = tokenizers.decoders.WordPiece()
    inner.add_special_tokens(sorted(ids.keys() & {"[CLS]", "[SEP]", "[MASK]", "[PAD]", "[UNK]"}))
    return SubwordTokenizer(inner.to_str())


def read_subwords(path: Path) -> SubwordTokenizer:
    """Read a tokenizer.json, or the one in a folder."""
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        if file.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        return SubwordTokenizer(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"Cannot read {file} as a Hugging Face tokenizer ({reason}). "
            "Give the tokenizer.json that a fast tokenizer's save_pretrained writes."
        ) from None
