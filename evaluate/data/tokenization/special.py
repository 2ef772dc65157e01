"""Special tokens: the end of a document, and the four that an encoder needs."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from ....search_spaces.config import Settings
from .tokenizer import Tokenizer, on_all_cores

# Stands for the end of a document in a stream of text. No decoded text holds a lone surrogate.
BOUNDARY = "\udfff"
END_OF_DOCUMENT = "<|endoftext|>"
# As GPT-2, Llama 3, DeepSeek, Gemma, Llama 2 and T5, and BERT spell it.
_USUAL_NAMES = (
    *(END_OF_DOCUMENT, "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<eos>", "</s>", "[EOS]", "<|im_end|>", "[SEP]"),
)
# As BERT and as RoBERTa spell them.
ENCODER_NAMES = {
    "start": ("[CLS]", "<s>"),
    "separator": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "padding": ("[PAD]", "<pad>"),
}


class DocumentTokenizer(Tokenizer):
    """`inner` with an end-of-document token: one of its ids, or a new id after its last."""

    def __init__(self, inner: Tokenizer, end: int) -> None:
        if not isinstance(end, int) or not 0 <= end <= inner.size:
            raise ValueError(f"end_of_document must be an id from 0 to {inner.size}")
        self.inner = inner
        self.end_of_document = end
        self.kind = inner.kind
        self.unit = inner.unit
        self.unknown = inner.unknown
        self.size = max(inner.size, end + 1)

    def encode(self, text: str) -> np.ndarray:
        return self.inner.encode(text)

    def locate(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.locate(text)

    def special(self, name: str) -> int | None:
        return self.inner.special(name)

    def encode_corpus(self, chunks: Iterable[str], *, ends: bool) -> Iterator[np.ndarray]:
        end, last = np.array([self.end_of_document]), BOUNDARY

        def noting_the_last() -> Iterator[str]:
            nonlocal last
            for chunk in chunks:
                last = chunk
                yield chunk

        def encode(chunk: str) -> np.ndarray:
            *documents, rest = chunk.split(BOUNDARY)
            pieces = self.inner.encode_pieces(documents, rest)
            return np.concatenate([ids for piece in pieces for ids in (piece, end)][:-1])

        yield from on_all_cores(encode, noting_the_last())
        if ends and last[-1:] not in ("", "\n", BOUNDARY):  # What `inner` adds to an unended line.
            yield from self.inner.encode_corpus([""], ends=True)

    def state(self) -> dict[str, Any]:
        return self.inner.state()

    def _decode(self, ids: list[int]) -> str:
        runs = groupby(ids, key=lambda number: number == self.inner.size)
        return "".join(
            END_OF_DOCUMENT * len(list(run)) if added else self.inner.decode(list(run))
            for added, run in runs
        )


def find_end_token(tokenizer: Tokenizer, folder: Path | None = None) -> int | None:
    """The id of the `eos_token` in the folder's tokenizer_config.json, or else of a usual name."""
    names = list(_USUAL_NAMES)
    if folder:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stated = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
            names.insert(0, str(stated["content"] if isinstance(stated, dict) else stated))
    return _first_special(tokenizer, names)


def _first_special(tokenizer: Tokenizer, names: Iterable[str]) -> int | None:
    return next((token for token in map(tokenizer.special, names) if token is not None), None)


class SpecialTokens(Settings):
    """The ids of an encoder's [CLS], [SEP], [MASK] and [PAD]."""

    start: int
    separator: int
    mask: int
    padding: int
    ordinary: int  # the tokenizer's size; ids that were added start here

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "SpecialTokens":
        """The tokenizer's special tokens. Each that it lacks gets a new id after its last."""
        spare = count(tokenizer.size)
        ids = {}
        for role, names in ENCODER_NAMES.items():
            token = _first_special(tokenizer, names)
            ids[role] = next(spare) if token is None else token
        return cls(ordinary=tokenizer.size, **ids)

    @property
    def vocabulary(self) -> int:
        return max(self.ordinary - 1, self.start, self.separator, self.mask, self.padding) + 1
