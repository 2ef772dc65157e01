"""The tokenizer that the settings describe for a source, with the special tokens that it needs."""

import math
from contextlib import suppress
from itertools import chain, islice

from ...search_spaces.errors import InputError
from ..runtime.progress import Bar
from . import cache
from .config import DataConfig
from .files import locate
from .ranges import plan_text_splits
from .sources import Source
from .tokenization.chat import NAMES
from .tokenization.special import (
    ANY_MARK,
    BOUNDARY,
    ExtendedTokenizer,
    find_end_token,
    without_extension,
)
from .tokenization.tokenizer import Tokenizer
from .tokenization.vocabulary import LEARNED, existing_tokenizer, learn, load_tokenizer


def with_end_token(tokenizer: Tokenizer, config: DataConfig, *, may_grow: bool) -> Tokenizer:
    """`tokenizer` with an end-of-document token: an existing one, or with `may_grow` a new id."""
    if tokenizer.end_of_document is not None:
        return tokenizer
    path = locate(config.tokenizer)
    end = find_end_token(tokenizer, path.parent if path and path.is_file() else path)
    if end is not None:
        return ExtendedTokenizer(without_extension(tokenizer), end, tokenizer.chat)
    if not may_grow:
        raise InputError(
            "This model's tokenizer has no end-of-document token. Set data.end_of_document=false."
        )
    if config.max_vocabulary and tokenizer.size >= config.max_vocabulary:
        raise InputError(
            f"data.max_vocabulary={config.max_vocabulary} leaves no id for the end of a document. "
            "Raise it by one."
        )
    return ExtendedTokenizer(without_extension(tokenizer), tokenizer.size, tokenizer.chat)


def tokenizer_for(source: Source, config: DataConfig) -> Tokenizer:
    kind = config.tokenizer
    limit = config.max_vocabulary
    layout = source.layout
    if kind == "auto":
        kind = layout.tokenizer if layout else "char"
    if "train" not in source.files:
        raise source.lacks("train")
    if kind not in LEARNED:
        tokenizer = existing_tokenizer(kind)
        if limit is not None and tokenizer.size > limit:
            raise InputError(
                f"The tokenizer {kind} has a fixed {tokenizer.size:,} ids, more than "
                f"data.max_vocabulary={limit}. Unset that, or use char, word or bpe."
            )
        return tokenizer
    unit = LEARNED[kind]
    training = plan_text_splits(source, config, unit)["train"]
    lowercase = bool(layout and layout.lowercase)
    least, special = 256 if kind == "bpe" else 2, config.end_of_document + len(NAMES) * config.chat
    if limit and limit > least:
        limit = max(least, limit - special)
    key = [training.key(config, unit), kind, limit, lowercase]
    every = 1  # Of so many chunks, one is learned from.
    if kind == "bpe" and (sample := config.bpe_sample):
        every = max(1, math.ceil(training.length_over(sample, config, unit) / sample))
    folder = cache.entry("tokenizers", [*key, every] if every > 1 else key)
    with suppress(InputError):  # Missing or damaged: learn it again.
        return load_tokenizer(folder)
    gap = " " if unit == "word" else ""
    text = training.read(config, unit, [])
    chunks = (ANY_MARK.sub("\n", chunk.replace(BOUNDARY, gap)) for chunk in text)
    # Read the start here, so that an empty corpus is refused before anything is learned.
    first = next(chunks, None)
    if first is None:
        raise training.lacks_text()
    with Bar("vocabulary", None) as bar:
        chosen = islice(bar.reading(chain([first], chunks)), 0, None, every)
        tokenizer = learn(kind, chosen, limit, lowercase)
    with cache.writing():
        tokenizer.save(folder)
    return tokenizer
