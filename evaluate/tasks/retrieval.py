"""Measures retrieval: codes are stated once within a text, and asked for at its end.

The questions follow one another with their true answers, so one forward pass scores a row. A code
is found if each of its tokens is the model's likeliest, as greedy decoding would give it.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch

from ...supernet.pretrained.network import PretrainedNetwork
from ..runtime.progress import Bar
from .text_windows import EvenWindows

_STATEMENT = " The secret code of the {} is"
_THINGS = "harbour", "garden", "library", "tower", "kitchen", "bridge", "museum", "station"
_DEPTHS = 4  # equal parts of a row, by which the facts are counted


class Fact(NamedTuple):
    depth: float  # where it is stated, as a share of its row
    answer: range  # the positions of its code among the questions


class Haystack(NamedTuple):
    tokens: np.ndarray
    facts: list[Fact]


class _Sentence(NamedTuple):
    tokens: list[int]
    answer: range  # the positions of its code


def haystacks(
    text: EvenWindows, tokenizer: Any, vocabulary: int, length: int, count: int
) -> list[Haystack]:
    """`count` rows of `length` tokens. None if no fact fits, or the model lacks its tokens."""
    rows = []
    for number in range(count):
        random = np.random.default_rng([length, number])
        things, codes = random.permutation(_THINGS), random.integers(10_000, 100_000, len(_THINGS))
        sentences = [_sentence(tokenizer, *pair) for pair in zip(things, codes, strict=True)]
        used = {token for sentence in sentences for token in sentence.tokens}
        # Statements and questions together take half of the row at most.
        fitting = length // (4 * max(len(sentence.tokens) for sentence in sentences))
        if not fitting or tokenizer.unk_token_id in used or max(used) >= vocabulary:
            return []
        rows.append(_plant(sentences[:fitting], text.window(number)[0][:length], random))
    return rows


def _sentence(tokenizer: Any, thing: str, code: int) -> _Sentence:
    lead = _STATEMENT.format(thing)
    texts = [lead, f"{lead} {code}", f"{lead} {code}."]
    before, through, whole = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return _Sentence(whole, range(len(commonprefix([before, whole])), len(through)))


def _plant(sentences: list[_Sentence], row: np.ndarray, random: np.random.Generator) -> Haystack:
    """The statements go one into each equal part of the text, and the questions in any order."""
    room = len(row) - 2 * sum(len(sentence.tokens) for sentence in sentences)
    shares = (np.arange(len(sentences)) + random.random(len(sentences))) / len(sentences)
    first, *parts = np.split(row[:room], 1 + (shares * (room - 1)).astype(int))
    tokens, depths, facts = list(first), [], []
    for sentence, part in zip(sentences, parts, strict=True):
        depths.append(len(tokens) / len(row))
        tokens += [*sentence.tokens, *part]
    for k in random.permutation(len(sentences)):
        answer, start = sentences[k].answer, len(tokens)
        facts.append(Fact(depths[k], range(start + answer.start, start + answer.stop)))
        tokens += sentences[k].tokens
    return Haystack(np.array(tokens), facts)


@torch.inference_mode()
def found_facts(network: PretrainedNetwork, rows: Sequence[Haystack]) -> list[bool]:
    """For each fact of each row, whether the model gives its code."""
    found = []
    with Bar("retrieval", len(rows)) as bar:
        for row in rows:
            hidden = network.hidden(torch.from_numpy(row.tokens)[None])[0]
            for _, answer in row.facts:
                likeliest = network.head.logits(hidden[answer.start - 1 : answer.stop - 1])
                found.append(likeliest.argmax(-1).tolist() == row.tokens[answer].tolist())
            bar.advance()
    return found


def summarise(
    rows: Sequence[Haystack], before: Sequence[bool], after: Sequence[bool]
) -> dict[str, Any]:
    """The shares found in the longest rows, and in `cells` those by length and depth."""
    lengths = np.array([len(row.tokens) for row in rows for _ in row.facts])
    depths = np.array([int(_DEPTHS * fact.depth) for row in rows for fact in row.facts])

    def shares(length: int, among: np.ndarray) -> dict[str, Any]:
        means = np.array([before, after])[:, among].mean(1).tolist()
        counts = {"length": length, "facts": int(among.sum())}
        return counts | {"before": means[0], "after": means[1]}

    cells = [
        shares(length, (lengths == length) & (depths == depth)) | {"depth": depth / _DEPTHS}
        for length, depth in sorted(set(zip(lengths.tolist(), depths.tolist(), strict=True)))
    ]
    longest = int(lengths.max())
    return shares(longest, lengths == longest) | {"cells": cells}
