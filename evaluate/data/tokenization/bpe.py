"""Learning byte-level BPE. `tokenizers` applies the result, but from 1.0 on it has no trainer.

Sennrich et al., "Neural Machine Translation of Rare Words with Subword Units", 2016.
Radford et al., "Language Models are Unsupervised Multitask Learners", 2019, for the byte level.
"""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from ....search_spaces.errors import InputError

DEFAULT_SIZE = 8192
# Limits that keep learning fast: the distinct words it looks at, and the bytes of each.
MOST_WORDS = 200_000
LONGEST_WORD = 256

# GPT-2's pre-tokenization, as nearly as `re` can say it. It only decides what is counted.
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
# The format writes each byte as a visible character: itself, or else the next from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_STAND_INS = {byte: 0x100 + at for at, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}

Pair = tuple[str, str]


def learn_bpe(chunks: Iterable[str], size: int | None) -> str:
    """The tokenizer.json of a byte-level BPE with at most `size` ids, the frequent ones first."""
    size = size or DEFAULT_SIZE
    if size < 256:
        raise InputError(
            f"bpe starts from the 256 bytes, so data.max_vocabulary={size} is too small. "
            "Set it to 256 or more."
        )
    counts: Counter[str] = Counter()
    for chunk in chunks:
        counts.update(_WORD.findall(chunk))
    words: Counter[str] = Counter()
    for word, count in counts.most_common(MOST_WORDS):
        words[spell(word.encode()[:LONGEST_WORD])] += count
    merges, uses = learn_merges(words, size - 256)
    tokens = dict.fromkeys([*spell(bytes(range(256))), *map("".join, merges)])
    # Adaptive softmax expects the frequent tokens first.
    ranked = sorted(tokens, key=lambda token: -uses[token])
    return json.dumps(byte_level_definition(ranked, merges))


def byte_level_definition(tokens: Iterable[str], merges: list[Pair]) -> dict[str, Any]:
    """The content of a tokenizer.json."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {
        "type": "BPE",
        "vocab": {token: number for number, token in enumerate(tokens)},
        "merges": merges,
    }
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": model,
    }


def learn_merges(counts: Mapping[str, int], most: int) -> tuple[list[Pair], Counter[str]]:
    """Merge the most frequent adjacent pair, `most` times or until none occurs twice.

    Also returns how often each token is used in the end. A step visits only the words that hold
    its pair; the heap keeps outdated counts, which are corrected when they come to the top.
    """
    words = [list(word) for word in counts]
    weights = list(counts.values())
    totals: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, set[int]] = defaultdict(set)
    for at, word in enumerate(words):
        for pair in pairwise(word):
            totals[pair] += weights[at]
            holders[pair].add(at)
    heap = [(-total, pair) for pair, total in totals.items()]
    heapq.heapify(heap)

    merges: list[Pair] = []
    while heap and len(merges) < most:
        negated, best = heapq.heappop(heap)
        if totals[best] < 2:
            continue
        if totals[best] != -negated:
            heapq.heappush(heap, (-totals[best], best))
            continue
        merges.append(best)
        token = "".join(best)
        grown = set()
        for at in holders.pop(best):
            for pair in pairwise(words[at]):
                totals[pair] -= weights[at]
            words[at] = _merge(words[at], best, token)
            for pair in pairwise(words[at]):
                totals[pair] += weights[at]
                if token in pair:
                    holders[pair].add(at)
                    grown.add(pair)
        for pair in grown:
            heapq.heappush(heap, (-totals[pair], pair))

    uses: Counter[str] = Counter()
    for word, weight in zip(words, weights, strict=True):
        for token in word:
            uses[token] += weight
    return merges, uses


def _merge(word: list[str], pair: Pair, token: str) -> list[str]:
    left, right = pair
    merged: list[str] = []
    for part in word:
        if part == right and merged and merged[-1] == left:
            merged[-1] = token
        else:
            merged.append(part)
    return merged


def spell(word: bytes) -> str:
    """Bytes as the visible characters that byte-level BPE writes for them."""
    return word.decode("latin-1").translate(_STAND_INS)
