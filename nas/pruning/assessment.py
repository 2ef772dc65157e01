"""The texts of a pruning, and what is reported of a model on them."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor

from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.text_windows import ChatWindows, Windows, require_rows
from ...evaluate.training.checkpointer import Checkpointer
from ...supernet.pretrained.families import family_of
from ..config.loading import load_config
from ..config.schema import Config
from ..runs.run import Result
from . import scoring
from .texts import general_windows, open_texts

_ROUNDING = 0.005  # by which a perplexity in bfloat16 may move when units change their order
_MOST_JUDGED = 64  # windows


class Assessment(ABC):
    config: Config  # with the settings that follow from the texts
    choosing: Windows  # what the search, the refit and healing see
    judging: Windows  # more of the first split, which decide whether a healing is kept
    data: Result  # as a result describes it
    length: int  # of the usual input, for which costs are counted
    longest: int  # tokens in any input
    sample: Tensor  # tokens, on which the saved model is checked

    @abstractmethod
    def before_healing(self, original: Any, pruned: Any, store: Checkpointer) -> Result:
        """The first scores. `store` keeps them for a resumed run."""

    @abstractmethod
    def healed_before(self, earlier: Result, now: Result) -> Result:
        """Of a model that is healed further, the scores from before all healing, if they hold."""

    @abstractmethod
    def at_the_end(self, original: Any, pruned: Any, healed: bool) -> Result:
        """The rest, and the scores again if it has been `healed`."""

    def require_as_its_library(self, original: Any) -> None:
        """Refuse a model, on the CPU, for which its users' library gives other outputs."""
        return

    def require_saved(self, folder: Path, saved: Any) -> None:
        """The same for the pruned model, as it was read back from `folder`."""
        return

    def score_original(self, original: Any, checks_labels: bool) -> None:
        """Before the work, for a task whose labels may not fit the model."""
        return

    @property
    def files(self) -> dict[str, Path]:
        """Those of the original that the saved model needs too, by their names."""
        return {}

    def _set_windows(self, windows: Windows) -> None:
        """They are held out even without healing, which a later run may add."""
        wanted = math.ceil(self.config.prune.heal.held_out * windows.count)
        self.choosing, self.judging = windows.split(min(wanted, _MOST_JUDGED, windows.count - 1))


class Perplexities(Assessment):
    def __init__(self, config: Config, tokenizer: Any, model_config: Any) -> None:
        self.tokenizer = tokenizer
        self.length = self.longest = config.prune.window
        family = family_of(model_config)
        first, self.scored, self.data = open_texts(config, tokenizer, family)
        for windows in first, self.scored, general_windows(tokenizer, self.length, family):
            require_rows(windows.text, tokenizer, model_config.vocab_size)
        self.config = load_config(config, {"data.source": self.data["source"]})
        self._set_windows(first)
        self.sample = self.scored.get([0]).tokens
        self.is_chat = isinstance(self.scored, ChatWindows)

    def before_healing(self, original: Any, pruned: Any, store: Checkpointer) -> Result:
        name = "prune-scores-chat" if self.is_chat else "prune-scores"
        before, after = store.once(name, lambda: [self._score(m) for m in (original, pruned)])
        return {
            "perplexity_before": before,
            "perplexity_unhealed": after,
            "perplexity_after": after,
        }

    def healed_before(self, earlier: Result, now: Result) -> Result:
        same = math.isclose(
            earlier["perplexity_before"], now["perplexity_before"], rel_tol=_ROUNDING
        )
        return {"perplexity_unhealed": earlier["perplexity_unhealed"]} if same else {}

    def at_the_end(self, original: Any, pruned: Any, healed: bool) -> Result:
        windows = min(self.config.prune.scored_windows, self.scored.count)
        found: Result = {"perplexity_after": self._score(pruned)} if healed else {}
        found["scored"] = {"windows": windows, "window": self.scored.length, "chat": self.is_chat}
        return found | self._guards({"before": original, "after": pruned})

    def _score(self, model: Any) -> float:
        return scoring.perplexity(model, self.scored, self.config.prune.scored_windows)

    def _guards(self, models: dict[str, Any]) -> Result:
        """What the user's text does not measure."""
        tokenizer, settings = self.tokenizer, self.config.prune
        general = {
            f"perplexity_{when}": scoring.general_perplexity(
                model, tokenizer, settings.window, settings.scored_windows
            )
            for when, model in models.items()
        }
        with Bar("answers", None):
            written = [scoring.answers(model, tokenizer) for model in models.values()]
        answers = [
            {"prompt": before["prompt"], "before": before["text"], "after": after["text"]}
            | {"looped_before": before["loops"], "loops": after["loops"]}
            for before, after in zip(*written, strict=True)
        ]
        return {"general": general, "answers": answers}
