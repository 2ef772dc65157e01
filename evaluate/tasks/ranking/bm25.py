"""BM25, which finds a reranker's candidates where the data has only the relevant passages.

Robertson and Zaragoza, "The Probabilistic Relevance Framework: BM25 and Beyond", 2009.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

_K1, _B = 1.2, 0.75


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


class BM25:
    def __init__(self, passages: Sequence[str]) -> None:
        counts = [Counter(_words(passage)) for passage in passages]
        lengths = np.array([own.total() for own in counts])
        self.saturation = _K1 * (1 - _B + _B * lengths / max(1, lengths.mean()))
        postings = defaultdict(list)
        for number, own in enumerate(counts):
            for word, count in own.items():
                postings[word].append((number, count))
        self.postings = {word: np.array(pairs).T for word, pairs in postings.items()}

    def scores(self, query: str) -> np.ndarray:
        """One for each passage."""
        scores = np.zeros(len(self.saturation))
        for word in filter(self.postings.__contains__, _words(query)):
            found, counts = self.postings[word]
            idf = np.log(1 + (len(scores) - len(found) + 0.5) / (len(found) + 0.5))
            scores[found] += idf * counts * (_K1 + 1) / (counts + self.saturation[found])
        return scores
