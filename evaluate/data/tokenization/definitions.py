"""Any tokenizer as the content of a tokenizer.json, with which other libraries give its ids."""

import json
from typing import Any

from .bpe import byte_level_definition, spell
from .special import ENCODER_NAMES, ExtendedTokenizer, SpecialTokens, without_extension
from .subwords import SubwordTokenizer
from .tokenizer import END_OF_LINE, UNKNOWN_CHARACTER, CharTokenizer, Tokenizer, WordTokenizer

Definition = dict[str, Any]


def as_definition(tokenizer: Tokenizer, marks: SpecialTokens | None = None) -> Definition:
    """The tokenizer.json. It adds no tokens to a text, or with `marks` [CLS] and [SEP]."""
    inner = without_extension(tokenizer)
    definition: Definition = {"version": "1.0", "added_tokens": []} | _base_definition(inner)
    definition |= {"truncation": None, "padding": None, "post_processor": None}
    added = dict(tokenizer.added) if isinstance(tokenizer, ExtendedTokenizer) else {}
    splitting = definition.get("pre_tokenizer") or {}
    for step in splitting.get("pretokenizers", [splitting]) if tokenizer.chat else ():
        if step.get("prepend_scheme") == "first":  # In training, each message got that space.
            step["prepend_scheme"] = "always"
    if marks:
        numbers = {getattr(marks, role): names[0] for role, names in ENCODER_NAMES.items()}
        added |= {number: text for number, text in numbers.items() if number >= tokenizer.size}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition["added_tokens"] += [
        {"id": number, "content": text, "special": True} | flags for number, text in added.items()
    ]
    if marks:
        texts = spellings(definition)
        start, separator = ([texts[number], number] for number in (marks.start, marks.separator))
        definition["post_processor"] = {"type": "BertProcessing", "cls": start, "sep": separator}
    return definition


def in_bytes(characters: Definition) -> Definition:
    """A character tokenizer as byte-level BPE, in which merges put each character together."""
    tokens = [spell(character.encode()) for character in characters["model"]["vocab"]]
    merges = {(token[:k], token[k]): None for token in tokens for k in range(1, len(token))}
    definition = byte_level_definition(tokens, list(merges))
    definition["model"]["unk_token"] = spell(UNKNOWN_CHARACTER.encode())
    return definition | {"added_tokens": characters["added_tokens"]}


def spellings(definition: Definition) -> dict[int, str]:
    """Each id's token."""
    listed = definition["model"]["vocab"]  # A unigram model has a list of tokens and scores.
    ids = listed if isinstance(listed, dict) else {pair[0]: k for k, pair in enumerate(listed)}
    added = {token["id"]: token["content"] for token in definition["added_tokens"]}
    return {number: text for text, number in ids.items()} | added


def _base_definition(tokenizer: Tokenizer) -> Definition:
    if isinstance(tokenizer, SubwordTokenizer):
        return json.loads(tokenizer.state()["definition"])
    if isinstance(tokenizer, WordTokenizer):
        return _words(tokenizer.words, tokenizer.unknown, tokenizer.lowercase)
    if isinstance(tokenizer, CharTokenizer):
        ids = {character: number for number, character in enumerate(tokenizer.characters)}
        model = {"type": "BPE", "vocab": ids, "merges": [], "unk_token": UNKNOWN_CHARACTER}
        return {"model": model, "decoder": {"type": "Fuse"}}
    if tokenizer.unit == "byte":
        return byte_level_definition(spell(bytes(range(256))), [])
    return _words(list(map(str, range(tokenizer.size))), None, lowercase=False)


def _words(words: list[str], unknown: int | None, lowercase: bool) -> Definition:
    def replace(pattern: str, content: str) -> Definition:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}

    # Python also splits at these four control characters, and has a rule for a word's last sigma.
    steps = [replace(r"[\x1c-\x1f]", " ")]
    if lowercase:
        sigma = replace(
            r"\p{Cased}\p{CI}*\K\x{3a3}(?!\p{CI}*\p{Cased})", "\N{GREEK SMALL LETTER FINAL SIGMA}"
        )
        steps += [sigma, {"type": "Lowercase"}]
    if END_OF_LINE in words:
        steps.append(replace(r"\n", f" {END_OF_LINE} "))
    decoders = [
        replace(rf"\A{END_OF_LINE}\z", "\n"),
        {"type": "WordPiece", "prefix": " ", "cleanup": False},  # It joins them with spaces.
        {"type": "Fuse"},
        replace(r" ?\n ?", "\n"),
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(words)},
            "unk_token": "" if unknown is None else words[unknown],
        },
    }
