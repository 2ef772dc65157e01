"""Finds the tokens of a text that a model can only copy from its context.

Such a token ends a trigram that is rare in the training text, so the weights cannot know it, and
that has occurred before in the context. The loss on them measures associative recall, which is what
attention is for and what the mean loss hides.

Arora et al., "Zoology: Measuring and Improving Recall in Efficient Language Models", 2023,
arXiv:2312.04927.
"""

from pathlib import Path

import numpy as np
import torch

from ...search_spaces import InputError, Span
from ...supernet.weights import read_tensors, write_tensors
from ..runtime.files import atomic, require_version

FILE = "trigrams.safetensors"
FORMAT_VERSION = 1
RARE = 20  # occurrences in the training text, at most
_COUNTED = 2**23  # tokens: of a longer training text, evenly spaced parts of this length in all
_PART = 2**12
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd; it is part of the stored format


def trigram_hashes(tokens: np.ndarray) -> np.ndarray:
    """(..., n) to (..., n − 2). Products wrap round at 64 bits."""
    ids = np.asarray(tokens, np.int64)
    return (ids[..., :-2] * _MULTIPLIER + ids[..., 1:-1]) * _MULTIPLIER + ids[..., 2:]


def common_trigrams(training_text: np.ndarray) -> np.ndarray:
    """The sorted hashes of the trigrams that are not rare."""
    if len(training_text) > _COUNTED:
        starts = np.linspace(0, len(training_text) - _PART, _COUNTED // _PART).astype(np.int64)
        training_text = np.stack([training_text[start : start + _PART] for start in starts])
    hashes, counts = np.unique(trigram_hashes(training_text), return_counts=True)
    return hashes[counts > RARE]


def copyable(rows: np.ndarray, segment: int, span: Span, common: np.ndarray) -> np.ndarray:
    """(B, segment): which of the last `segment` tokens of each row can only be copied.

    `rows` (B, m + segment + 1) holds the memory's tokens, the segment's and the last target.
    """
    hashes = trigram_hashes(rows)
    order = hashes.argsort(axis=1, kind="stable")
    ranked = np.take_along_axis(hashes, order, 1)
    # Sorted stably, each trigram follows its latest earlier occurrence.
    repeats = ranked[:, 1:] == ranked[:, :-1]
    if span.same_length:  # All three tokens of that occurrence must be in the sliding window.
        repeats &= np.diff(order) + 2 <= span.memory
    repeated = ranked[:, 1:][repeats]
    repeats[repeats] = common.searchsorted(repeated) == common.searchsorted(repeated, "right")
    is_copyable = np.zeros(rows.shape, bool)
    np.put_along_axis(is_copyable, order[:, 1:] + 2, repeats, 1)
    return is_copyable[:, -segment:]


def write_trigrams(folder: Path, common: np.ndarray) -> None:
    """Store the common trigrams in a run's folder, so that `eval` needs no training text."""
    with atomic(folder / FILE) as temporary:
        metadata = {"format_version": str(FORMAT_VERSION)}
        write_tensors({"common": torch.from_numpy(common)}, temporary, metadata)


def read_trigrams(folder: Path) -> np.ndarray:
    path = folder / FILE
    tensors, metadata = read_tensors(path)
    version, common = metadata.get("format_version", ""), tensors.get("common")
    if version.isdecimal():
        require_version(int(version), FORMAT_VERSION, path)
    if not version.isdecimal() or common is None or (common.ndim, common.dtype) != (1, torch.int64):
        raise InputError(f"{path} is damaged. Restore it, or delete it and do without it.")
    return common.numpy()
