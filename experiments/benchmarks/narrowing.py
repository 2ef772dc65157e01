"""Narrows one pretrained model, and sets the result beside other ways to make it cheaper.

    python -m parsearch.experiments.benchmarks.narrowing CORPUS [STAGE...] --model MODEL \\
        --seeds 3 --other TEXT --tasks lambada_openai,piqa --work DIR --out FILE

Choices are made on the corpus's first split, and scored on 32 windows of its second, and of the
other text. `costs`, `times` and `llama_cpp` need a quiet machine. `default` and `tasks` need
lm-eval. All stages but `default` calibrate without stories, and weigh all sublayers alike.
"""

import subprocess
from argparse import Namespace
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import torch

from ... import nas
from ...evaluate.measure.latency import time_in_turn
from ...evaluate.runtime.device import hardware
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import Healing
from ...evaluate.tasks.text_windows import Windows
from ...evaluate.training.checkpointer import Checkpointer
from ...nas.config.schema import PruneConfig
from ...nas.costs.table import CostTable
from ...nas.exporters.gguf import pretrained_source
from ...nas.pruning import pricing, texts
from ...nas.pruning.calibration import PREFIX, Calibration
from ...nas.pruning.scoring import window_losses
from ...supernet.config import Precision
from ...supernet.convert.gguf import write_gguf
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.onednn import fast_products
from ...supernet.pretrained.saving import build_pruned, save_pruned
from ...supernet.pretrained.sizes import allowed_sizes
from ...supernet.pretrained.supernet import PretrainedSupernet
from . import other_prunings
from .harness import Record
from .shipping import in_turn, llama_bench
from .stages import Experiment, finished, run_stages

_SHARES = 0.88, 0.75  # of the weights
_TIME = 0.8  # of the whole model's
_PRECISIONS: tuple[Precision, ...] = "float32", "int8"
_HEALING = {"prune.heal.steps": 900}
_ADAPTING = {"prune.heal.steps": 400, "prune.heal.cross_entropy": 0.25}
_PLAIN = {"prune": {"own_text": 0.5, "stories": 0, "attention_weight": 1, "refit": 512}}
_KEPT = "architecture", "cost", "search_seconds", "healing", "answers", "warnings"


class Narrowing(Experiment):
    preset = "tiny"
    settings: ClassVar[Record] = {"prune": {"scored_windows": 32, "repeats": 3}}
    stages = (
        *("costs", "default", "weights", "heal", "adapt", "adapt_whole", "stock"),
        *("rivals", "times", "llama_cpp", "tasks"),
    )
    options: ClassVar[dict[str, str]] = {
        "--model": "a Hugging Face model's name or folder",
        "--seeds": "how many, for `default`, `weights`, `heal` and `adapt`",
        "--other": "a text unlike the corpus",
        "--tasks": "those of lm-evaluation-harness, as in lambada_openai,piqa",
    }

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.name, self.other, self.task_names = arguments.model, arguments.other, arguments.tasks
        self.work, self.searches = self.work.resolve(), range(int(arguments.seeds))
        self.family = family_of(loading.load_config(self.name))
        self.tokenizer = loading.load_tokenizer(self.name)
        self.config = nas.load_config(self.config, {"prune.method": "narrow"})

    @cached_property
    def original(self) -> PretrainedSupernet:
        model = loading.cast(loading.load_original(self.name), torch.float32)
        return PretrainedSupernet(model, allowed_sizes)

    def costs(self) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        if not self.table.exists():
            config = nas.load_config(self.config, {"prune.repeats": 10})
            pricing.make_table(self.original, config).save(self.table)

    def default(self) -> Record:
        runs = {}
        for seed in self.searches:
            given = {"search.budget": _SHARES[0], "search.cost": "parameters", "seed": seed}
            out = self.work / f"default-{seed}"
            run = finished(out) or nas.prune(self.name, self.config, given, out=out, resume=True)
            runs[str(seed)] = run
        tasks = self.on_tasks(runs, self.task_names)
        rows = [
            self._row(r) | {"tasks": tasks[k], "seconds": r["seconds"]} for k, r in runs.items()
        ]
        return {"runs": rows, "whole": tasks["whole"]}

    def weights(self) -> Record:
        rows = {
            str(b): [self._row(self._by_weights(b, seed)) for seed in self.searches]
            for b in _SHARES
        }
        return rows | {"whole": self._scores(self.original), "hardware": self._hardware()}

    def heal(self) -> Record:
        return {"runs": [self._row(self._healed(seed)) for seed in self.searches]}

    def adapt(self) -> Record:
        return {"runs": [self._row(self._adapted(seed)) for seed in self.searches]}

    def adapt_whole(self) -> Record:
        """What the same training gives a model that has lost nothing, with the first seed."""
        settings, whole = nas.load_config(self.config, _ADAPTING).prune, self.original
        own = self._calibration(self._adapted(0), settings)

        def scores() -> Record:
            healing = Healing(whole, whole, own.healing_text(), settings.heal)
            with Bar("healing", settings.heal.steps) as bar, fast_products(whole.model.device):
                own.checkpointer.run_loop("rival-healing", healing, bar)
            return self._scores(healing.model.merged())

        return own.checkpointer.once("rival-whole", scores)

    def stock(self) -> Record:
        given = {"search.budget": _SHARES[0], "prune.stock": True}
        return self._row(self._from(self._by_weights(_SHARES[0], 0), "stock", given))

    def rivals(self) -> Record:
        """At one budget of time, with the first seed."""
        given = {"search.budget": _TIME, "search.cost": "latency"}
        first = self._by_weights(_SHARES[0], 0)
        rows = {
            method: self._row(self._from(first, method, given | {"prune.method": method}, True))
            for method in ("narrow", "gates")
        }
        own = self._calibration(first, self.config.prune)
        fits = other_prunings.within(self.original.sublayers, CostTable.load(self.table), _TIME)
        for name, make in {
            "even": partial(other_prunings.even, own, fits),
            "flap": partial(other_prunings.flap, self.original, own.refit_batches(), fits),
        }.items():
            rows[name] = own.checkpointer.once(f"rival-{name}", partial(self._rival, name, make))
        return rows | {"whole": self._scores(self.original), "hardware": self._hardware()}

    def times(self) -> Record:
        """Of those rivals, as shares of the whole model's."""
        names = "narrow", "gates", "even", "flap"
        pruned = [loading.cast(loading.load_pruned(self.work / n), torch.float32) for n in names]
        tokens = self._scoring["test"].get([0]).tokens
        calls = [partial(model, tokens) for model in (self.original.model, *pruned)]
        with torch.inference_mode():
            whole, *timings = time_in_turn(calls, 20, self.original.model.device)
        return {
            name: timing.with_baseline(whole) for name, timing in zip(names, timings, strict=True)
        }

    def llama_cpp(self) -> Record:
        """Under a budget for decoding there, in float32 and then also in Q8_0."""
        given = {"search.budget": _TIME, "search.cost": "decode", "runtime": "llama.cpp"}
        first = self._by_weights(_SHARES[0], 0)
        run = self._from(first, "llama.cpp", given | {"prune.repeats": 12})
        files, whole = {}, pretrained_source(self.original.model, self.tokenizer)
        for precision in _PRECISIONS:
            files[f"whole, {precision}"] = file = self.work / f"whole-{precision}.gguf"
            write_gguf(whole.decoder, whole.vocabulary, precision, file)
            files[f"pruned, {precision}"] = file = self.work / f"pruned-{precision}.gguf"
            if not file.exists():
                nas.export(run["out"], format="gguf", precision=precision, out=file)
        window = self.config.prune.window
        rows = in_turn({name: partial(llama_bench, f, window, 16) for name, f in files.items()})
        for name, file in files.items():
            rows[name] |= {"bytes": file.stat().st_size, "perplexity": self._llama_perplexity(file)}
        return {"run": self._row(run), "rows": rows}

    def tasks(self) -> Record:
        """With the first seed."""
        runs = {str(b): self._by_weights(b, 0) for b in _SHARES}
        runs |= {"healed": self._healed(0), "adapted": self._adapted(0)}
        return self.on_tasks(runs, self.task_names)

    def _rival(self, name: str, make: Callable[[], PretrainedNetwork]) -> Record:
        with fast_products(self.original.model.device):
            student = make()
        row = self._scores(student) | {"units": [own.units for own in student.sublayers]}
        # For `times`. Where the class has no biases, FLAP's are left out, which is in its favour.
        for own, whole in zip(student.sublayers, self.original.sublayers, strict=True):
            if whole.matrices[-1].bias is None:
                own.matrices[-1].bias = None
        pruned = build_pruned(student, self.original.architecture.blocks)
        save_pruned(pruned.model, self.tokenizer, self.work / name)
        return row

    def _by_weights(self, share: float, seed: int) -> Record:
        given = {"search.budget": share, "search.cost": "parameters", "seed": seed}
        if share != _SHARES[0]:
            return self._from(self._by_weights(_SHARES[0], seed), f"{share}-{seed}", given)
        out, given = self.work / f"{share}-{seed}", given | _PLAIN
        return finished(out) or nas.prune(self.name, self.config, given, out=out, resume=True)

    def _healed(self, seed: int) -> Record:
        return self._from(self._by_weights(_SHARES[-1], seed), f"healed-{seed}", _HEALING)

    def _adapted(self, seed: int) -> Record:
        return self._from(self._by_weights(_SHARES[-1], seed), f"adapted-{seed}", _ADAPTING)

    def _calibration(self, run: Record, settings: PruneConfig) -> Calibration:
        """With the measurements that the run has stored."""
        text = texts.open_texts(self.config, self.tokenizer, self.family)[0]
        stored = Checkpointer(Path(run["out"]))
        identity = next(stored.path(".").glob(f"{PREFIX}*")).name.split("-")[1]
        return Calibration(self.original, self.tokenizer, text, settings, stored, identity)

    def _from(self, earlier: Record, name: str, given: Record, priced: bool = False) -> Record:
        costs, out = self.table if priced else None, self.work / name
        return finished(out) or nas.prune(
            earlier["out"], None, given, costs=costs, out=out, resume=True
        )

    def _row(self, run: Record) -> Record:
        scores = {"test": run["perplexity_after"], "general": run["general"]["perplexity_after"]}
        scores["other"] = nas.evaluate(run["out"], {"data.source": self.other})["perplexity"]
        return {key: run[key] for key in _KEPT if key in run} | scores

    @cached_property
    def _scoring(self) -> dict[str, Windows]:
        window, words, family = self.config.prune.window, self.tokenizer, self.family
        other = texts.open_corpus(nas.load_config("tiny", {"data.source": self.other}), words)
        return {
            "test": texts.open_texts(self.config, words, family)[1],
            "other": texts.windows_of(other, "all", words, window, family),
            "general": texts.general_windows(words, window, family),
        }

    def _scores(self, network: PretrainedNetwork) -> Record:
        most = self.config.prune.scored_windows
        with fast_products(network.device):
            return {
                name: window_losses(network, windows, most).perplexity
                for name, windows in self._scoring.items()
            }

    def _hardware(self) -> Record:
        return hardware(self.original.model.device)

    def _llama_perplexity(self, file: Path) -> float:
        """By llama.cpp's own rule, which scores only the second half of each window."""
        tokens = self._scoring["test"].get(range(self.config.prune.scored_windows)).tokens
        (text := self.work / "test.txt").write_text(self.tokenizer.decode(tokens.flatten()))
        given = ["-m", file, "-f", text, "-c", self.config.prune.window, "--chunks", 16, "-t", 1]
        done = subprocess.run(
            ["llama-perplexity", *map(str, given)], capture_output=True, check=True
        )
        return float((done.stdout + done.stderr).partition(b"PPL = ")[2].split()[0])


if __name__ == "__main__":
    run_stages(Narrowing, __doc__)
