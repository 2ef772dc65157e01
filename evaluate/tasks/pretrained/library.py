"""Checks a task's outputs against those of the library that its users run.

That is `SentenceTransformer` for an embedder, `CrossEncoder` for a reranker, and transformers'
`pipeline` for the others. An answerer has no pipeline, so its tokenizer and model are called.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ....search_spaces import InputError
from ....supernet.pretrained.loading import refusing
from ....supernet.pretrained.network import PretrainedNetwork
from ...data.notes import excerpt
from ..rows import Row
from .base import EncoderTask

_CHECKED = 4  # examples, beside the longest
_TOLERANCE, _IN_16_BITS = 1e-3, 0.05  # of the largest output


@torch.inference_mode()
def require_same_outputs(
    task: EncoderTask,
    theirs: EncoderTask,
    network: PretrainedNetwork,
    examples: Sequence[Any],
    what: str,
    outputs: Callable[[list[Row]], list[np.ndarray]] | None = None,
) -> None:
    """Refuse unless the library gives for `network`, on the CPU, what `task` does.

    The library gets the tokenizer and the settings of `theirs`, which may be of a saved copy.
    `outputs` computes the task's for some rows, by default with `network`.
    """
    longest = max(examples, key=lambda example: len(str(example)))
    chosen = [*examples[:_CHECKED], longest]
    rows = task.encode(chosen)
    ours = outputs(rows) if outputs else task.run(network.library_output, rows, shown=False)
    tolerance = _TOLERANCE if network.dtype == torch.float32 else _IN_16_BITS
    with refusing(f"Cannot run {what} in its library"):
        for example, actual, wanted in theirs.beside_library(network.model, chosen, rows, ours):
            wanted = np.asarray(wanted, np.float32)
            limit = tolerance * max(float(np.abs(wanted).max(initial=0)), 1)
            if actual.shape != wanted.shape or not np.allclose(actual, wanted, 0, limit):
                library = "sentence-transformers" if theirs.sentence_model else "transformers"
                raise InputError(
                    f"For {excerpt(str(example[1]), 60)}, {what} gives another output in {library} "
                    "than here. It has a setting that parsearch does not follow."
                )
