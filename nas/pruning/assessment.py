"""The texts of a pruning, and what is reported of a model on them."""

import math
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.retrieval import Haystack, found_facts, haystacks, summarise
from ...evaluate.tasks.text_windows import ChatWindows, Windows, require_rows
from ...evaluate.tasks.writing import sample_answers
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import InputError
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.network import PretrainedNetwork, PretrainedStream
from ..config.loading import load_config
from ..config.schema import Config
from ..runs.results import PruneResult
from ..runs.run import Result
from .quantizing import in_8_bits
from .scoring import general_perplexity, window_losses
from .sliding import window_sizes
from .texts import general_windows, open_texts

_ROUNDING = 0.005  # by which a perplexity in bfloat16 may move when units change their order
_MOST_HELD_OUT, _MOST_HELD_OUT_CONTEXTS = 64, 2  # windows
_BEYOND_THE_WINDOW = 32  # tokens, on which a model with sliding windows is checked
_CACHE_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}  # KL divergences


class Assessment(ABC):
    config: Config  # with the settings that follow from the texts
    choosing: Windows  # what the search, the refit and healing see
    held_out: Windows  # more of the first split, which decide whether a healing is kept
    data: Result  # as a result describes it
    longest: int  # tokens in any input
    sample: Tensor  # tokens, on which the saved model is checked

    @abstractmethod
    def before_healing(
        self, original: PretrainedNetwork, pruned: PretrainedNetwork, checkpointer: Checkpointer
    ) -> Result:
        """The scores of both models, which are stored for a resumed run."""

    @abstractmethod
    def before_any_healing(self, earlier: PruneResult, now: Result) -> Result:
        """Of a model that is healed further, the scores from before all healing, if they hold."""

    @abstractmethod
    def at_the_end(
        self, original: PretrainedNetwork, pruned: PretrainedNetwork, healed: bool
    ) -> Result:
        """The result's other fields, and the scores again if the model has been `healed`."""

    def require_same_as_library(self, original: PretrainedNetwork) -> None:
        """Refuse a model, on the CPU, for which its users' library gives other outputs."""
        return

    def require_saved(self, folder: Path, saved: PretrainedNetwork) -> None:
        """The same for the pruned model, as it was read back from `folder`."""
        return

    def score_original(self, original: PretrainedNetwork, checks_labels: bool) -> None:
        """Before the work, for a task whose labels may not fit the model."""
        return

    def check_retrieval(self, original: PretrainedNetwork, checkpointer: Checkpointer) -> None:
        """Before the work, warn of a model that retrieves nothing."""
        return

    def save_files(self, folder: Path) -> None:
        """Add those of the original that the saved model needs too."""
        return

    def _set_windows(self, windows: Windows) -> None:
        """They are held out even without healing, which a later run may add."""
        wanted = math.ceil(self.config.prune.heal.held_out * windows.count)
        most = _MOST_HELD_OUT_CONTEXTS if self.config.prune.context else _MOST_HELD_OUT
        self.choosing, self.held_out = windows.split(min(wanted, most, windows.count - 1))


class Perplexities(Assessment):
    def __init__(self, config: Config, tokenizer: Any, model_config: Any) -> None:
        self.tokenizer = tokenizer
        self.longest = config.prune.window
        family = family_of(model_config)
        first, self.scored, self.data = open_texts(config, tokenizer, family)
        for windows in first, self.scored, general_windows(tokenizer, self.longest, family):
            require_rows(windows.text, tokenizer, model_config.vocab_size)
        self.config = load_config(config, {"data.source": self.data["source"]})
        self._set_windows(first)
        self.sample = self.scored.get([0]).tokens
        self.is_chat = isinstance(self.scored, ChatWindows)
        if window := max(window_sizes(config.prune, model_config), default=0):
            self.sample = self.sample[:, : window + _BEYOND_THE_WINDOW]
        self.haystacks = [] if family.masked else self._plant_facts(model_config.vocab_size)
        self._found_before: list[bool] | None = None

    def _plant_facts(self, vocabulary: int) -> list[Haystack]:
        """Rows of the scored text. For a context, also half as many of two shorter lengths."""
        count = self.config.prune.scored_windows
        counts = {self.longest: count}
        if self.config.prune.context:
            counts |= {self.longest // part: math.ceil(count / 2) for part in (2, 4)}
        return [
            row
            for length, wanted in counts.items()
            for row in haystacks(self.scored, self.tokenizer, vocabulary, length, wanted)
        ]

    def check_retrieval(self, original: PretrainedNetwork, checkpointer: Checkpointer) -> None:
        if not self.haystacks:
            return
        measure = partial(found_facts, original, self.haystacks)
        self._found_before = found = checkpointer.once("setup-retrieval", measure)
        if not summarise(self.haystacks, found, found)["before"]:
            checkpointer.warn(
                f"Even whole, the model finds none of the facts planted in {self.longest:,} "
                "tokens. So it may not use such a context, and nothing shows what windows cost "
                "it. Try a lower --context."
            )

    @torch.inference_mode()
    def require_saved(self, folder: Path, saved: PretrainedNetwork) -> None:
        """A model with windows must predict the same from its KV cache, which has fewer keys."""
        if not self.config.prune.context:
            return
        stream = PretrainedStream(saved)
        stream.next_token(self.sample[:, :-1])
        wanted = saved.head(saved.hidden(self.sample)[:, -1])
        divergence = self.scored.objective.divergence(
            stream.next_token(self.sample[:, -1:]), wanted
        )
        if not divergence < _CACHE_TOLERANCES[saved.dtype]:
            raise InputError(
                "With its KV cache the model predicts otherwise, so nothing was kept. This version "
                "of transformers may not be supported."
            )

    def before_healing(
        self, original: PretrainedNetwork, pruned: PretrainedNetwork, checkpointer: Checkpointer
    ) -> Result:
        name = "prune-scores-chat" if self.is_chat else "prune-scores"
        before, after = checkpointer.once(
            name, lambda: [self._score(m) for m in (original, pruned)]
        )
        return {
            "perplexity_before": before,
            "perplexity_unhealed": after,
            "perplexity_after": after,
        }

    def before_any_healing(self, earlier: PruneResult, now: Result) -> Result:
        same = math.isclose(earlier.perplexity_before, now["perplexity_before"], rel_tol=_ROUNDING)
        unhealed = {"perplexity_unhealed": earlier.perplexity_unhealed} if same else {}
        return unhealed | {"perplexity_at_start": now["perplexity_after"]}

    def at_the_end(
        self, original: PretrainedNetwork, pruned: PretrainedNetwork, healed: bool
    ) -> Result:
        windows = min(self.config.prune.scored_windows, self.scored.count)
        fields: Result = {"perplexity_after": self._score(pruned)} if healed else {}
        fields["scored"] = {"windows": windows, "window": self.scored.length, "chat": self.is_chat}
        fields["scored"]["tokens"] = sum(
            len(b.targets) for b in self.scored.batches(range(windows))
        )
        # The rest is what the user's text does not measure.
        fields["general"] = {
            f"perplexity_{when}": general_perplexity(network, self.tokenizer, self.config.prune)
            for when, network in (("before", original), ("after", pruned))
        }
        if self.config.prune.method == "narrow" and not original.family.masked:
            rounded, size = in_8_bits(original)
            fields["quantized"] = {"perplexity": self._score(rounded), "bytes": size}
        fields["retrieval"] = None
        if rows := self.haystacks:
            found = self._found_before or found_facts(original, rows)
            fields["retrieval"] = summarise(rows, found, found_facts(pruned, rows))
        with Bar("answers", None):
            written = [sample_answers(network, self.tokenizer) for network in (original, pruned)]
        fields["answers"] = [
            {"prompt": before["prompt"], "before": before["text"], "after": after["text"]}
            | {"looped_before": before["loops"], "loops": after["loops"]}
            for before, after in zip(*written, strict=True)
        ]
        return fields

    def _score(self, network: PretrainedNetwork) -> float:
        return window_losses(network, self.scored, self.config.prune.scored_windows).perplexity
