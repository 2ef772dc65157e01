"""A corpus: the token ids of each split, prepared when first asked for and then kept on disk."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...search_spaces.errors import InputError, suggest
from ..runtime.progress import Bar, show_note
from . import cache
from .config import SPLITS, DataConfig
from .conversations import Conversation, Message, conversations_in, find_schema
from .notes import Notes, listing
from .ranges import SplitRange, plan_splits, plan_text_splits
from .sources import Source, open_source, show_files, show_start, sift_corpus
from .tables.reader import FORMATS, is_table, open_table
from .text import holds_chats
from .token_files import TokenFiles, largest_id
from .tokenization.special import ANY_MARK, with_chat_tokens
from .tokenization.tokenizer import IdTokenizer, Tokenizer
from .tokenization.vocabulary import LEARNED, existing_tokenizer
from .tokenizer_choice import tokenizer_for, with_end_token


@dataclass(frozen=True)
class _Prepared:
    tokens: np.ndarray
    fingerprint: str
    notes: list[str]
    unknown: int = 0  # tokens


class _NoConversationsError(Exception):
    pass


class Corpus:
    """A source and its tokenizer. A split's files stay unopened until its tokens are asked for."""

    def __init__(self, config: DataConfig, source: Source, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.source = source.name
        self._config = config
        self._source = source
        self._ranges = self._plan()
        self._prepared: dict[str, _Prepared] = {}

    @property
    def vocabulary(self) -> int:
        """The vocabulary size of a decoder for this corpus."""
        return self.tokenizer.size

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that were detected while reading, for a run's config."""
        return {}

    def tokens(self, split: str) -> np.ndarray:
        """The ids of "train", "valid" or "test": a read-only memory map of the narrowest type."""
        return self._split(split).tokens

    def whole(self) -> np.ndarray:
        """The ids of all the source's text, uncut and in the order of the splits."""
        return self._prepare("whole", SplitRange(self._source.all_files)).tokens

    def conversations(
        self, split: str, most: int, fields: Collection[str] = ()
    ) -> list[Conversation] | None:
        """Up to `most` conversations, spread evenly over the split, with the columns `fields`.

        None if any file of the split holds no conversations.
        """
        if split != "all":
            self._split(split)  # Raises if there is no such split.
        part = SplitRange(self._source.all_files) if split == "all" else self._ranges[split]
        config, notes = self._config, Notes()

        def read() -> Iterator[Conversation]:
            for file in part.files:
                table = open_table(file, config.encoding, config.column, notes)
                if not (schema := find_schema(table, config.column)):
                    raise _NoConversationsError
                rows = conversations_in(table, schema, notes, fields)
                yield from (chat for chat in rows if chat.turns)

        if not all(map(is_table, part.files)):
            return None
        try:
            count = sum(1 for _ in read())
        except _NoConversationsError:
            return None
        start, stop = round(part.start * count), round(part.stop * count)
        return list(islice(read(), start, stop, max(1, math.ceil((stop - start) / most))))

    @property
    def comes_in_splits(self) -> bool:
        """Whether the source itself says what is held out, by file names or a published layout."""
        return "valid" in self._source.files or self._source.layout is not None

    @property
    def splits(self) -> list[str]:
        """The names of the splits that this corpus has."""
        return list(self._ranges)

    def fingerprint(self, split: str) -> str:
        """A hash of the split's ids and of the tokenizer."""
        return self._split(split).fingerprint

    def unknown(self, split: str, most: int = 8) -> tuple[float, list[str]]:
        """The share of the split's tokens that are unknown, and the commonest in its first text."""
        prepared, tokenizer = self._split(split), self.tokenizer
        if not prepared.unknown or tokenizer.unknown is None:
            return 0.0, []
        counts: Counter[str] = Counter()
        for chunk in self._ranges[split].read(self._config, tokenizer.unit, []):
            ids, spans = tokenizer.locate(text := ANY_MARK.sub(" ", chunk))
            counts.update(text[start:stop] for start, stop in spans[ids == tokenizer.unknown])
            del counts[tokenizer.decode([tokenizer.unknown])]  # WikiText spells it out itself.
            if len(counts) >= most:
                break
        return prepared.unknown / len(prepared.tokens), [
            piece for piece, _ in counts.most_common(most)
        ]

    @property
    def notes(self) -> list[str]:
        """Notes on how the source and the splits prepared so far were read."""
        notes = self._source_notes()
        for name in (*SPLITS, "whole"):
            if name in self._prepared:
                notes += self._prepared[name].notes
        return list(dict.fromkeys(notes))

    def describe(self, splits: Sequence[str] = SPLITS) -> dict[str, Any]:
        """Prepare `splits` and report on them. One that the source lacks has 0 tokens."""
        present = [split for split in splits if split in self._ranges or split not in SPLITS]
        return {
            "source": self.source,
            "tokenizer": self.tokenizer.kind,
            "vocabulary": self.tokenizer.size,
            "tokens": {
                split: len(self.tokens(split)) if split in present else 0 for split in splits
            },
            "splits": {split: str(self._ranges[split]) for split in present},
            "fingerprints": {split: self.fingerprint(split) for split in present},
            "notes": self.notes,
        }

    def _split(self, split: str) -> _Prepared:
        if split not in SPLITS:
            raise InputError(f"There is no split '{split}'. {suggest(split, SPLITS)}")
        if split not in self._ranges:
            raise self._source.lacks(split)
        return self._prepare(split, self._ranges[split])

    def _prepare(self, name: str, part: SplitRange) -> _Prepared:
        if name in self._prepared:
            return self._prepared[name]
        tokenizer = self.tokenizer
        left_out = Notes()
        if any(file.name in self._source.unchecked for file in part.files):
            files = {file.name for file in sift_corpus(part.files, self._config, left_out)}
            # If none holds text, reading them says why.
            kept = [file for file in part.files if file.name in files] or part.files
            part = replace(part, files=kept)
        if name == "test" and not part.is_cut:
            self._preview(part)
        key = [self._content(part), tokenizer.fingerprint]
        path = cache.entry("tokens", key).with_suffix(".bin")
        dtype = _smallest_dtype(self._id_count())
        record = cache.remember(
            "tokens",
            key,
            lambda: self._encode(part, path, dtype),
            intact=lambda record: path.stat().st_size == record["count"] * dtype.itemsize,
        )
        count = record["count"]
        notes = record["notes"] + left_out.lines()
        if not count:
            raise part.lacks_text()
        if unknown := record["unknown"]:
            notes.append(f"Unknown tokens in {name}: {unknown:,} of {count:,}.")
        self._show(notes)
        fingerprint = cache.digest([record["hash"], tokenizer.fingerprint])
        self._prepared[name] = _Prepared(np.memmap(path, dtype, "r"), fingerprint, notes, unknown)
        return self._prepared[name]

    def _plan(self) -> dict[str, SplitRange]:
        return plan_text_splits(self._source, self._config, self.tokenizer.unit)

    def _content(self, part: SplitRange) -> list[object]:
        return part.key(self._config, self.tokenizer.unit)

    def _id_count(self) -> int:
        return self.tokenizer.size

    def _preview(self, part: SplitRange) -> None:
        show_start(part.files, self._config)

    def _source_notes(self) -> list[str]:
        return [*_source_notes(self._source, self._config), *_cut_note(self._ranges)]

    def _show(self, notes: list[str]) -> None:
        for note in notes:
            show_note(note)

    def _encode(self, part: SplitRange, path: Path, dtype: np.dtype) -> cache.Record:
        tokenizer = self.tokenizer
        record: cache.Record = {"unknown": 0, "notes": []}

        def arrays(chunks: Iterator[str]) -> Iterator[np.ndarray]:
            for ids in tokenizer.encode_corpus(chunks, ends=part.stop == 1):
                if tokenizer.unknown is not None:
                    record["unknown"] += int(np.count_nonzero(ids == tokenizer.unknown))
                yield ids

        with Bar("tokenize", None) as bar:
            chunks = bar.reading(part.read(self._config, tokenizer.unit, record["notes"]))
            return cache.write_tokens(path, arrays(chunks), dtype) | record


class TokenCorpus(Corpus):
    """Files of token ids, which are read where they lie. Nothing is copied to the cache."""

    def __init__(self, config: DataConfig, source: Source, tokenizer: Tokenizer | None) -> None:
        show_files(source.files)
        self._remarks = list(source.notes)
        if tokenizer is None and config.tokenizer in ("auto", *LEARNED):
            if "train" not in source.files:
                raise source.lacks("train")
            seen = [*source.files["train"], *source.files.get("valid", [])]
            tokenizer = IdTokenizer(largest_id(seen) + 1)
            self._remarks.append(
                f"These files hold ids up to {tokenizer.size - 1:,}, and no vocabulary, so the "
                "model will read and write ids. For text, name the tokenizer that made them, as in "
                "data.tokenizer=hf:openai-community/gpt2."
            )
        if config.end_of_document:
            self._remarks.append("data.end_of_document is not used: ids are read as they are.")
        super().__init__(config, source, tokenizer or existing_tokenizer(config.tokenizer))
        self._show(self.notes)

    def _plan(self) -> dict[str, SplitRange]:
        length = len(TokenFiles.of(self._source.files.get("train", [])))
        return plan_splits(self._source, self._config, length)

    def _source_notes(self) -> list[str]:
        return [*self._remarks, *_cut_note(self._ranges)]

    def _prepare(self, name: str, part: SplitRange) -> _Prepared:
        if name in self._prepared:
            return self._prepared[name]
        whole = TokenFiles.of(part.files)
        start, stop = (round(share * len(whole)) for share in (part.start, part.stop))
        if start == stop:
            raise part.lacks_text()
        if (largest := largest_id(part.files)) >= self.tokenizer.size:
            raise InputError(
                f"There is the id {largest:,} in {SplitRange(part.files)}, and the vocabulary has "
                f"{self.tokenizer.size:,} ids. Set data.tokenizer to the one that made the files."
            )
        content = [file.digest for file in part.files], start, stop, self.tokenizer.fingerprint
        tokens: Any = whole.between(start, stop)
        self._prepared[name] = _Prepared(tokens, cache.digest(content), [])
        return self._prepared[name]


def load_corpus(
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    *,
    chats: bool = False,
    may_grow: bool = False,
) -> Corpus:
    """Find `config.source`, and use `tokenizer` or else the one that `config` describes.

    With `chats`, conversations are in the chat format if the tokenizer has its tokens. A new
    tokenizer gains those if it needs them, and with `may_grow` so does a given one.
    """
    source = open_source(config.source, config)
    if source.holds_ids:
        return TokenCorpus(config, source, tokenizer)
    _announce(source, config)
    may_grow, training = may_grow or tokenizer is None, source.files.get("train", [])
    chats &= config.chat
    gains_chat = chats and may_grow and holds_chats(training, config.encoding, config.column)
    tokenizer = tokenizer or tokenizer_for(source, config.model_copy(update={"chat": gains_chat}))
    if config.end_of_document:
        tokenizer = with_end_token(tokenizer, config, may_grow=may_grow)
    if gains_chat:
        show_note("The model learns to chat: only the assistant's tokens are trained and scored.")
        tokenizer = tokenizer if tokenizer.chat else with_chat_tokens(tokenizer)
    config = config.model_copy(update={"chat": chats and tokenizer.chat is not None})
    corpus = Corpus(config, source, tokenizer)
    for note in corpus.notes:
        show_note(note)
    return corpus


def read_conversations(config: DataConfig, split: str | None = None) -> Iterator[list[Message]]:
    """Each row's messages, from all of `config.source` or from the files named for `split`."""
    source = open_source(config.source, config)
    notes = Notes()
    if split is not None and split not in source.files:
        names = listing(file.name for file in source.all_files)
        raise InputError(f"{source.name} has no files for the split '{split}', only {names}.")
    files = source.all_files if split is None else source.files[split]
    for file in [file for file in files if is_table(file)] or files:
        table = open_table(file, config.encoding, config.column, notes)
        if schema := find_schema(table, config.column):
            rows = conversations_in(table, schema, notes)
            yield from (chat.messages for chat in rows if chat.turns)
        elif table.sample:
            raise InputError(
                f"{file.name} holds no conversations. They need a column such as 'messages', "
                "or two such as 'instruction' and 'output'."
            )


def _announce(source: Source, config: DataConfig) -> None:
    """Say how the source is read, before any long work. The test split stays unopened."""
    if source.path:
        show_files(source.files)
    for note in _source_notes(source, config):
        show_note(note)
    for split in "train", "valid":
        show_start(source.files.get(split, []), config)


def _source_notes(source: Source, config: DataConfig) -> list[str]:
    notes = list(source.notes)
    if config.column is not None and not any(map(is_table, source.all_files)):
        notes.append(f"data.column is not used: no file ends in {', '.join(FORMATS)}.")
    return notes


def _cut_note(ranges: Mapping[str, SplitRange]) -> list[str]:
    cuts = [f"{split} {part.share}" for split, part in ranges.items() if part.is_cut]
    return [f"Cut from one text, by its length: {', '.join(cuts)}."] if cuts else []


def _smallest_dtype(size: int) -> np.dtype:
    return np.dtype("u1" if size <= 2**8 else "<u2" if size <= 2**16 else "<i4")
