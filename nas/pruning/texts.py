"""The texts of a pruning: the user's, to choose and to score on, and one unlike theirs."""

from importlib.resources import files
from typing import Any

import numpy as np

from ...evaluate.data import Corpus, load_corpus
from ...evaluate.data.notes import listing
from ...evaluate.data.tokenization.subwords import SubwordTokenizer
from ...evaluate.runtime.progress import show_note
from ...evaluate.tasks.chat_templates import template_fields
from ...evaluate.tasks.text_windows import ChatWindows, EvenWindows, TextWindows
from ...search_spaces import InputError
from ...supernet.pretrained.families import Family
from ..config.schema import Config
from ..runs.run import Result

SCORING_SEED = 0  # so that all seeds and methods are scored on the same windows
GENERAL_WINDOW = 128  # tokens at most
_MOST_CONVERSATIONS = 10_000  # of a split


def open_corpus(config: Config, tokenizer: Any) -> Corpus:
    return load_corpus(config.data, SubwordTokenizer(tokenizer.backend_tokenizer.to_str()))


def open_texts(
    config: Config, tokenizer: Any, family: Family
) -> tuple[EvenWindows, EvenWindows, Result]:
    """Windows of the first split, for choosing and healing, and of the next, for scoring."""
    corpus = open_corpus(config, tokenizer)
    if len(splits := corpus.splits[:2]) < 2:
        raise InputError(
            f"{corpus.source} has only a {splits[0]} split, and another is needed to score on. "
            "Give a single file, which is then cut, or a folder with two splits."
        )
    data = corpus.describe(splits) | {"chosen_on": splits[0], "scored_on": splits[1]}
    choosing, scoring = (
        windows_of(corpus, split, tokenizer, config.prune.window, family, seed)
        for split, seed in zip(splits, (config.seed, SCORING_SEED), strict=True)
    )
    return choosing, scoring, data


def windows_of(
    corpus: Corpus,
    split: str,
    tokenizer: Any,
    length: int,
    family: Family,
    seed: int = SCORING_SEED,
) -> EvenWindows:
    """Conversations stay conversations if the model has a chat template."""
    if tokenizer.chat_template and not family.masked:
        chats = corpus.conversations(split, _MOST_CONVERSATIONS, template_fields(tokenizer))
        if chats is not None:
            if given := sorted({name for chat in chats for name in chat.fields}):
                show_note(f"The model's chat template gets {listing(map(repr, given))} too.")
            return ChatWindows(chats, tokenizer, length, seed, split)
    tokens = corpus.whole() if split == "all" else corpus.tokens(split)
    return TextWindows(tokens, tokenizer, length, family.masked, seed, split)


def general_windows(tokenizer: Any, length: int, family: Family) -> EvenWindows:
    """Short passages of many kinds, which come with parsearch. Nothing is ever fitted to them."""
    text = (files("parsearch.evaluate.data") / "general.txt").read_text(encoding="utf-8")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    length = min(length, GENERAL_WINDOW)
    return TextWindows(np.array(tokens), tokenizer, length, family.masked, SCORING_SEED, "general")
