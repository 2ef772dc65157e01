"""A tokenizer.json as llama.cpp's vocabulary. llama.cpp has its own code for each kind."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...search_spaces import InputError

NORMAL, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 3, 4, 5, 6  # the types of tokens
END_ROLES = "eos", "eot", "eom"  # Generation ends at a token in any of these.
# The bytes 0xFE and 0xFF, as byte-level BPE spells them. No UTF-8 text holds either.
_NEVER = ["\xfe", "\xff"]
# llama.cpp knows pre-tokenizers by name. Each is recognised by a part of its regex.
_PATTERNS = {r"\p{Lu}": "tekken", r"|\p{N}{1,3}|": "llama-bpe", r"\p{L}+|\p{N}|": "qwen2"}
# llama.cpp strips behind special tokens only in a model named as Phi-3, which must have these.
_OF_PHI3 = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


@dataclass
class Vocabulary:
    model: str
    tokens: list[str]
    types: list[int]
    special: dict[str, int]  # by role: bos, unknown, padding, or one of END_ROLES
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    space_prefix: bool = False
    adds_bos: bool = False
    chat_template: Any = None
    strips: bool = False  # whether special tokens swallow the spaces behind them
    space_only_first: bool = False  # whether the space prefix is left out behind a special token


def read_vocabulary(
    definition: Mapping[str, Any], size: int, special: dict[str, int]
) -> Vocabulary:
    """`definition` is the content of a tokenizer.json, and `size` the model's vocabulary."""
    model = definition["model"]
    if model["type"] != "BPE":
        raise _refusal("words" if model["type"] == "WordLevel" else f"the kind {model['type']}")
    tokens, types = [f"[PAD{number}]" for number in range(size)], [UNUSED] * size
    # A tokenizer may have tokens that its model has no rows for, as Gemma 3's does.
    added = [token for token in definition.get("added_tokens") or [] if token["id"] < size]
    for text, number in model["vocab"].items():
        if number < size:
            tokens[number], types[number] = text, NORMAL
    for token in added:
        tokens[token["id"]] = token["content"]
        types[token["id"]] = CONTROL if token["special"] else USER_DEFINED
    strips = any(token.get("rstrip") for token in added) and {*tokens} >= _OF_PHI3
    pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
        special = {"unknown": unknown} | special
    steps = _steps(definition.get("pre_tokenizer"), "pretokenizers")
    kind = "gpt2" if "ByteLevel" in steps else "llama"
    vocab = Vocabulary(kind, tokens, types, special, strips=strips)
    if "ByteLevel" in steps:
        return _byte_level(vocab, pairs, steps)
    if model.get("byte_fallback"):
        steps |= _steps(definition.get("normalizer"), "normalizers")
        return _sentencepiece(vocab, pairs, steps)
    raise _refusal("BPE without bytes")


def _byte_level(vocab: Vocabulary, pairs: list[list[str]], steps: dict[str, Any]) -> Vocabulary:
    pattern = steps.get("Split", {}).get("pattern", {}).get("Regex", "")
    if steps["ByteLevel"].get("add_prefix_space"):
        raise _refusal("a space before each text")
    if steps.keys() == {"ByteLevel"}:
        vocab.pre = "gpt-2"
    elif steps.keys() == {"ByteLevel", "Digits"}:
        vocab.pre = "smollm"
    elif names := [name for part, name in _PATTERNS.items() if part in pattern]:
        vocab.pre = names[0]
    else:
        raise _refusal("this way of splitting words")
    vocab.merges = [" ".join(pair) for pair in pairs or [_NEVER]]  # It needs one at least.
    # Without an end token, llama.cpp would stop at the id 11. So it gets one that is not written.
    unused = vocab.tokens.index(_NEVER[1]) if _NEVER[1] in vocab.tokens else None
    if (end := vocab.special.get("unknown", unused)) is not None:
        vocab.special = {"bos": end, "eos": end} | vocab.special
    return vocab


def _sentencepiece(vocab: Vocabulary, pairs: list[list[str]], steps: dict[str, Any]) -> Vocabulary:
    """It merges the pair whose token has the highest score, so scores follow the merges' order."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
    vocab.scores = [-float(ranks.get(token, len(pairs))) for token in vocab.tokens]
    for number, token in enumerate(vocab.tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            vocab.types[number] = BYTE
    scheme = steps.get("Metaspace", {}).get("prepend_scheme", "never")
    vocab.space_prefix = "Prepend" in steps or scheme != "never"
    vocab.space_only_first = "Prepend" not in steps and scheme == "first"
    return vocab


def _steps(part: Mapping[str, Any] | None, key: str) -> dict[str, Any]:
    """A pre-tokenizer's or normalizer's steps, by type."""
    return {step["type"]: step for step in part.get(key, [part])} if part else {}


def _refusal(what: str) -> InputError:
    return InputError(
        f"llama.cpp has no tokenizer for {what}. Use data.tokenizer=char, byte or bpe."
    )
