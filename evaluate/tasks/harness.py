"""Scores a language model on the tasks of EleutherAI's lm-evaluation-harness."""

import io
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from torch import Tensor
from tqdm import tqdm

from ...search_spaces import InputError, Span
from ...supernet.network import Network
from ...supernet.pretrained.loading import refusing
from ..data import Tokenizer
from ..runtime.progress import Bar
from ..streams import PROMPT_SEGMENT, Inference, continue_tokens
from .base import Record
from .rows import chunks, longest_first, padded, run_in_batches

_BOOTSTRAP = 1000  # resamples, for the standard error of a metric that is no mean
_SEED = 1234  # the harness's own
_GENERATED = 256  # tokens, where a task does not say


class TrainedLM(TemplateLM):
    """A model of ours, for the harness. Its attention slides over `span`, as in `generate`."""

    def __init__(
        self, prepared: Network, tokenizer: Tokenizer, span: Span, inference: Inference, rows: int
    ) -> None:
        super().__init__()
        self.network, self.own, self.span = prepared, tokenizer, span
        self.inference, self.rows = inference, rows

    @property
    def eot_token_id(self) -> int:
        """What comes before a text that has no context."""
        ends = self.own.end_of_document, *self.own.encode("\n").tolist()
        return next((end for end in ends if end is not None), 0)

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self.own.encode(string).tolist()

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context or [self.eot_token_id], wanted) for _, context, wanted in requests]
        batches = longest_first([context + wanted for context, wanted in pairs], self.rows)
        return run_in_batches(self._score, pairs, batches, "tasks")

    @torch.inference_mode()
    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> Iterator[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding gives it."""
        network, tokens = self.network, padded((context + wanted for context, wanted in pairs), 0)
        stream = self.inference.stream(network, self.span)
        hidden = torch.cat(
            [stream.hidden(part).clone() for part in tokens.split(PROMPT_SEGMENT, 1)], 1
        )
        for states, (context, wanted) in zip(hidden, pairs, strict=True):
            total, is_greedy = 0.0, True
            for part in chunks(range(len(wanted)), PROMPT_SEGMENT):
                scores: Tensor = network.head(
                    states[len(context) - 1 :][part], network.embedding
                ).cpu()
                targets = torch.tensor(wanted[part.start : part.stop])
                total += float(scores[range(len(part)), targets].sum())
                is_greedy &= (
                    scores.argmax(1).equal(targets) and self.own.unknown not in targets.tolist()
                )
            yield total, is_greedy

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        texts: list[Any] = [(None, [], self.tok_encode(request.args[0])) for request in requests]
        return [total for total, _ in self._loglikelihood_tokens(texts)]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        each = [[number] for number in range(len(requests))]
        return run_in_batches(lambda one: [self._write(*one[0].args)], requests, each, "tasks")

    def _write(self, prompt: str, settings: Record) -> str:
        stream = self.inference.stream(self.network, self.span)
        tokens = torch.tensor(self.tok_encode(prompt) or [self.eot_token_id])
        temperature = float(settings.get("temperature", 1)) if settings.get("do_sample") else 0
        endless = continue_tokens(
            stream.next_token, tokens, int(torch.randint(2**31, ())), temperature
        )
        stops, written, text = settings.get("until") or [], [], ""
        stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
        limited = islice(endless, settings.get("max_gen_toks", _GENERATED))
        for token in takewhile(lambda token: token not in self.own.end_tokens, limited):
            written.append(token)
            text = self.own.decode(written)
            if found := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(found)]
        return text


def pretrained_lm(model: Any, tokenizer: Any, rows: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    if tokenizer.eos_token is None:  # The harness needs one, and a model of characters has none.
        tokenizer.eos_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
    with _quietly():
        return HFLM(model, tokenizer=tokenizer, batch_size=rows)


class Harness:
    """Some of its tasks, each by its name or as a YAML file. They are loaded here, and once."""

    def __init__(self, names: Sequence[str], limit: int | None, shots: int | None) -> None:
        self.limit, self.shots = limit, shots
        with Bar("loading the tasks", None), _quietly():
            named = [name for name in names if not Path(name).is_file()]
            manager = TaskManager(include_defaults=bool(named))  # That reads thousands of files.
            for name in sorted(set(named) - set(manager.all_tasks)):
                near = get_close_matches(name, manager.all_tasks, 1)
                raise InputError(
                    f"lm-evaluation-harness has no task '{name}', nor is there such a YAML file. "
                    + (f"Did you mean '{near[0]}'?" if near else "'lm-eval ls tasks' lists them.")
                )
            with refusing(f"Cannot load {', '.join(names)}, whose data may need the network"):
                self.loaded = manager.load(list(names))

    def score(self, model: Any) -> dict[str, Record]:
        """Each task's metrics, with their standard errors, and its number of examples."""
        for task in self.loaded["tasks"].values():
            own = task.get_config("num_fewshot")  # 0 says that the task cannot take any.
            task.set_config(
                "num_fewshot", (own or 0) if self.shots is None or own == 0 else self.shots
            )
            task.set_fewshot_seed(_SEED)
        torch.manual_seed(_SEED)
        with Bar("tasks", None), _quietly(), refusing("lm-evaluation-harness cannot score it"):
            found = lm_eval.evaluate(
                model, self.loaded, self.limit, bootstrap_iters=_BOOTSTRAP, log_samples=False
            )
        return {
            task: {
                key.removesuffix(",none"): float(value)
                for key, value in row.items()
                if "," in key and isinstance(value, int | float) and math.isfinite(value)
            }
            | (
                {"examples": found["n-samples"][task]["effective"]}
                if task in found["n-samples"]
                else {}
            )
            for task, row in found["results"].items()
        }


@contextmanager
def _quietly() -> Iterator[None]:
    """The harness prints, logs and draws bars, and has a switch only for its log."""
    before, start = logging.root.manager.disable, tqdm.__init__

    def hidden(bar: tqdm, *given: Any, **settings: Any) -> None:
        start(bar, *given, **settings | {"disable": True})

    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()), patch.object(tqdm, "__init__", hidden):
            yield
    finally:
        logging.disable(before)
