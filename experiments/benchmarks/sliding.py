"""Gives a language model sliding windows, and sets the search's layers beside those of two rules.

    python -m parsearch.experiments.benchmarks.sliding CORPUS [STAGE...] --model MODEL \\
        --seeds 3 --other TEXT --tasks lambada_openai,piqa --work DIR --out FILE

All is chosen and healed on the corpus's first split, and scored on the other text. The first seed
of `runs` and `llama_cpp` need a quiet machine. `tasks` needs lm-eval.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ... import nas
from ...evaluate.config import Lengths
from ...evaluate.measure.memory import size_of
from ...evaluate.tasks.planted import PlantedWindows
from ...evaluate.tasks.retrieval import found_facts, haystacks
from ...evaluate.training.checkpointer import Checkpointer
from ...nas.pruning import pricing, texts
from ...nas.pruning.assessment import Perplexities
from ...nas.pruning.calibration import Calibration
from ...nas.pruning.evaluator import path_damage
from ...nas.pruning.healing import Healer, Pruned
from ...nas.pruning.scoring import window_losses
from ...search_spaces import Architecture
from ...supernet.convert.decoders import of_pretrained
from ...supernet.convert.gguf import write_gguf
from ...supernet.pretrained import loading
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.supernet import PretrainedSupernet
from ...supernet.pretrained.windowed import build_windowed
from .harness import Record
from .shipping import llama_bench
from .stages import Experiment, finished, run_stages

_CONTEXT, _CACHE = 2048, 0.4
_FRONT, _RIVAL_CACHE = (0.2, 0.3, 0.6), 0.3
_ROWS, _HAYSTACKS = 4, 10  # of the other text. A haystack has eight facts.
_RANKING_LENGTH, _RANKING_WINDOW, _RANKING_ROWS = 512, 64, 6  # The rows are as in the search.
_DEPTH, _DECODED = 8000, 32  # tokens
_UNSCORED = {"prune.scored_windows": 1, "prune.repeats": 3}  # These leave the model as it is.
_ONE_ROUND = {"prune.heal.rounds": 1}
_KEPT = (
    *("full_attention", "sliding_window", "cache", "cache_bytes_before", "cache_bytes_after"),
    *("perplexity_before", "perplexity_unhealed", "perplexity_after", "general", "retrieval"),
    *("answers", "timing", "search_seconds", "healing", "seconds", "hardware", "warnings"),
)


class Sliding(Experiment):
    preset = "tiny"
    stages = "runs", "tasks", "rivals", "front", "llama_cpp"
    options: ClassVar[dict[str, str]] = {
        "--model": "a Hugging Face model's name or folder",
        "--seeds": "how many, for `runs` and `tasks`",
        "--other": "a text unlike the corpus",
        "--tasks": "those of lm-evaluation-harness, as in lambada_openai,piqa",
    }

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.name, self.searches = arguments.model, range(int(arguments.seeds))
        self.other, self.task_names = arguments.other, arguments.tasks
        self.tokenizer = loading.load_tokenizer(self.name)
        self.work.mkdir(parents=True, exist_ok=True)

    @cached_property
    def model(self) -> torch.nn.Module:
        return loading.cast(loading.load_original(self.name), torch.float32)

    def runs(self) -> Record:
        """With the default settings."""
        whole = self._kept("whole", lambda: self._scores(PretrainedNetwork(self.model)))
        return {"whole": whole, "runs": [self._row(self._run(seed)) for seed in self.searches]}

    def tasks(self) -> Record:
        return self.on_tasks({str(k): self._run(k) for k in self.searches}, self.task_names)

    def rivals(self) -> Record:
        """With the first seed's window, number of full layers and settings for healing."""
        run = self._run(0)
        layers, count = len(run["path"]) // 2, len(run["full_attention"])
        even = ((np.arange(count) + 0.5) * layers / count).astype(int).tolist()
        return {"evenly spaced": self._rival(run, even), "ranked alone": self._ranked(run)}

    def front(self) -> Record:
        """With the first seed, and one round of healing. One budget has the rival too."""
        rows = {}
        for cache in _FRONT:
            run = self._run(0, cache)
            rival = {"ranked alone": self._ranked(run)} if cache == _RIVAL_CACHE else {}
            rows[str(cache)] = self._row(run) | rival
        return rows

    def llama_cpp(self) -> Record:
        """A token in Q8_0: what a cost table says of the first seed's model, and what it takes."""
        run = self._run(0)
        settings: Record = {"runtime": "llama.cpp", "eval.precision": "int8"}
        settings |= {"search.budget": 0.9, "search.cost": "decode", "prune.repeats": 3}
        config = nas.load_config(
            "tiny", settings | {"prune": {"context": _DEPTH, "window": _DEPTH}}
        )
        original = PretrainedSupernet(self.model, windows=[run["sliding_window"]])
        table, whole = pricing.make_table(original, config), original.architecture
        windowed = self._saved(run)
        row: Record = {"hardware": table.hardware}
        for name, network in ("whole", original), ("windows", windowed):
            write_gguf(of_pretrained(network.model), None, "int8", file := self.work / "timed.gguf")
            cache = size_of(network, Lengths(batch_size=1, segment=_DEPTH), "float16").cache_bytes
            row[name] = {
                "said_ms": table.tick * table.ticks(network.architecture),
                "ms": llama_bench(file, _DEPTH, _DECODED, torch.get_num_threads()),
                "cache_bytes": cache,
            }
        check = nas.export(run["out"], format="gguf", out=self.work / "windows.gguf")
        said = table.fraction(Architecture(run["architecture"]), whole)
        return row | {"said": said, "divergence": check["divergence"]}

    def _run(self, seed: int, cache: float = _CACHE) -> Record:
        given: Record = {"data.source": self.config.data.source, "device": self.config.device}
        given |= {"seed": seed, "prune.context": _CONTEXT, "search.cache_budget": cache}
        given |= {} if (seed, cache) == (0, _CACHE) else _UNSCORED
        given |= {} if cache == _CACHE else _ONE_ROUND
        out = self.work / f"{cache}-{seed}"
        return finished(out) or nas.prune(self.name, None, given, out=out, resume=True)

    def _row(self, run: Record) -> Record:
        other = self._kept(Path(run["out"]).name, lambda: self._scores(self._saved(run)))
        return {key: run[key] for key in _KEPT} | {"other": other}

    def _saved(self, run: Record) -> PretrainedNetwork:
        return PretrainedNetwork(loading.cast(nas.load_pruned(run["out"])[0], torch.float32))

    def _ranked(self, run: Record) -> Record:
        """The layers whose window does the most damage when no other has one."""

        def damage() -> list[float]:
            supernet = PretrainedSupernet(self.model, windows=[_RANKING_WINDOW])
            layers = set(supernet.full_layers)
            alone = [supernet.sliding_path(layers - {k}, _RANKING_WINDOW) for k in sorted(layers)]
            text: Any = self._assessment(run).choosing
            rows = PlantedWindows(text, _RANKING_LENGTH)
            return [pair[1] for pair in path_damage(supernet, rows, range(_RANKING_ROWS), alone)]

        worst_first = np.argsort(self._kept("ranking", damage))[::-1]
        return self._rival(run, sorted(worst_first[: len(run["full_attention"])].tolist()))

    def _rival(self, run: Record, full: list[int]) -> Record:
        """`run` with other full layers. Where a seed has chosen just those, its model serves."""
        is_main = run["out"] == self._run(0)["out"]
        for twin in map(self._run, self.searches) if is_main else [run]:
            if (twin["full_attention"], twin["sliding_window"]) == (full, run["sliding_window"]):
                same = {"same_as": Path(twin["out"]).name}
                return same | {"full_attention": full, "other": self._row(twin)["other"]}
        name = f"{Path(run['out']).name}-with-{'-'.join(map(str, full))}"
        return {"full_attention": full} | self._kept(name, partial(self._healed, run, full, name))

    def _healed(self, run: Record, full: list[int], name: str) -> Record:
        assessment, window = self._assessment(run), run["sliding_window"]
        original, text = PretrainedSupernet(self.model, windows=[window]), assessment.choosing
        blocks = original.architecture_of(original.sliding_path(full, window)).blocks
        windowed = build_windowed(original, blocks, (text.get([k]).tokens for k in range(2)))
        stored, settings = Checkpointer(self.work / name), assessment.config.prune
        calibration = Calibration(original, self.tokenizer, text, settings, stored, "")
        healer = Healer(calibration, assessment.held_out, "healing", lambda network: network)
        pruned = healer.heal(Pruned(windowed, {"sliding_window": window}, []))
        return {"healing": pruned.fields["healing"], "other": self._scores(pruned.network)}

    def _assessment(self, run: Record) -> Perplexities:
        config = nas.load_config(run["out"], {"data.source": self.config.data.source})
        return Perplexities(config, self.tokenizer, self.model.config)

    def _scores(self, network: PretrainedNetwork) -> Record:
        corpus = texts.open_corpus(
            nas.load_config("tiny", {"data.source": self.other}), self.tokenizer
        )
        text = texts.windows_of(corpus, "all", self.tokenizer, _CONTEXT, network.family)
        rows = haystacks(text, self.tokenizer, network.vocabulary, _CONTEXT, _HAYSTACKS)
        found = "".join(str(int(fact)) for fact in found_facts(network, rows))
        perplexity = window_losses(network, text, _ROWS).perplexity
        return {"perplexity": perplexity, "found": found.count("1"), "each": found}

    def _kept(self, name: str, measure: Callable[[], object]) -> Any:
        return Checkpointer(self.work / f"scores-{name}").once("value", measure)


if __name__ == "__main__":
    run_stages(Sliding, __doc__)
