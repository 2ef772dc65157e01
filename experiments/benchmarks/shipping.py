"""What a budget in the deployed runtime is worth, and how fast an exported model decodes.

    python -m parsearch.experiments.benchmarks.shipping CORPUS [STAGE...] --work DIR --out FILE

It needs llama.cpp on PATH. All stages but `search` measure time, and so need a quiet machine.
Everything runs on one thread.
"""

import json
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnxruntime
import torch

from ... import nas
from ...nas.costs.table import CostTable
from ...nas.reporting.tables import with_width
from ...search_spaces import InputError
from .harness import SEEDS, Record
from .stages import Experiment, run_stages

_LONG = 2048  # tokens of context
_DECODE = {"search.cost": "decode"}
_COST_SETTINGS: dict[str, Record] = {
    "torch segment": {},
    "torch token": _DECODE,
    "onnxruntime token": _DECODE | {"runtime": "onnxruntime"},
    "llama.cpp segment": {"runtime": "llama.cpp"},
    "llama.cpp token": _DECODE | {"runtime": "llama.cpp"},
    "llama.cpp long": _DECODE | {"runtime": "llama.cpp", "eval.memory": _LONG - 64},
}
_SEARCHED = "torch segment", "onnxruntime token", "llama.cpp token", "llama.cpp long"
_TOKENS, _ROUNDS = 128, 7


class Shipping(Experiment):
    preset = "modern"
    settings: ClassVar[Record] = {"workers": 1, "search.budget": 0.5}
    seeds = 0, 1
    stages = "costs", "search", "report", "speed"

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        torch.set_num_threads(1)
        self.work = self.work.resolve()

    def costs(self) -> Record:
        """Each table's error on unseen strings, at the baseline's width."""
        tables = {}
        for name, settings in _COST_SETTINGS.items():
            if not (path := self.work / f"{name}.json").exists():
                widths: Record = {} if name in _SEARCHED else {"search.widths": []}
                nas.measure_costs(path, self.config, settings | widths)
            tables[name] = CostTable.load(path).model_dump(mode="json")
        return tables

    def search(self) -> None:
        self.retrain({model: (model, {}) for model in self._models().values()})

    def report(self) -> Record:
        """Each winner's test loss, and its time in every runtime, relative to the full model's."""
        models = self._models()
        runs = self.retrain({model: (model, {}) for model in models.values()})
        rows = {name: {"model": model} | self.losses(runs[model]) for name, model in models.items()}
        folders = {name: runs[model][0] for name, model in models.items()}
        segments = nas.profile(list(models.values()), self.config)["results"]
        for row, timing in zip(rows.values(), segments, strict=True):
            row["torch segment"] = {"share": timing["relative"], "ms": timing["median_ms"]}
        for measure in _SEARCHED[1:]:
            calls = {name: self._timer(measure, name, folder) for name, folder in folders.items()}
            for name, timing in in_turn({n: call for n, call in calls.items() if call}).items():
                rows[name][measure] = timing
        for name in _SEARCHED:
            table = CostTable.load(self.work / f"{name}.json")
            whole = table.ticks(self.config.search.baseline) * table.tick
            rows[name] |= {"cost": self._search(name)["cost"], "budget_ms": whole / 2}
        return rows

    def speed(self) -> Record:
        """Generating with `(sf)x6` at the width 256, with random weights."""
        sizes = {"model": {"d_model": 256, "n_heads": 4}, "eval.max_tokens": 9}
        sizes |= {"train": {"steps": 1, "batch_size": 1, "segment": 256}}
        run = self.work / "wide"
        nas.train("(sf)x6", self.config, sizes, out=run, resume=True)
        calls: dict[str, Callable[[], float]] = {
            "generate": partial(_generate_ms, run),
            "onnxruntime": _onnx_loop(_exported(run, "onnx"), 0),
        }
        for precision in "float32", "float16", "q8_0":
            file = self.work / f"wide-{precision}.gguf"
            nas.export(run, format="gguf", precision=precision, out=file)
            calls[f"llama.cpp, {precision}"] = partial(llama_bench, file, 0, 256)
        return in_turn(calls)

    def _search(self, name: str) -> Record:
        table, out = self.work / f"{name}.json", self.work / f"search {name}"
        return nas.search(self.config, _COST_SETTINGS[name], costs=table, out=out, resume=True)

    def _models(self) -> dict[str, str]:
        results = self.each([partial(self._search, name) for name in _SEARCHED])
        full = f"{self.config.search.baseline}@{self.config.model.d_model}"
        return {"full": full} | dict(zip(_SEARCHED, map(with_width, results), strict=True))

    def _timer(self, measure: str, name: str, run: Path) -> Callable[[], float] | None:
        """A function that times one token in the runtime. None if that cannot load the model."""
        if measure == "onnxruntime token":
            return _onnx_loop(_exported(run, "onnx"), self.config.eval_lengths.keys)
        lengths = nas.load_config(self.config, _COST_SETTINGS[measure]).eval_lengths
        # The window is the run's, so the long context needs a run that has it.
        model = with_width(nas.export(run))
        settings = {"train.steps": 1, "eval.max_tokens": 9, "eval.memory": lengths.memory}
        copy = nas.train(
            model, self.config, settings, out=self.work / f"{measure} {name}", resume=True
        )
        try:
            return partial(llama_bench, _exported(Path(copy["out"]), "gguf"), lengths.keys, _TOKENS)
        except InputError:
            return None


def in_turn(calls: Mapping[str, Callable[[], float]]) -> Record:
    """Interleave calls that return milliseconds. `share` is relative to the first, per round."""
    random, names = np.random.default_rng(SEEDS[0]), list(calls)
    samples = np.empty((_ROUNDS + 1, len(names)))
    for row in samples:
        for k in random.permutation(len(names)):
            row[k] = calls[names[k]]()
    shares = samples[1:] / samples[1:, :1]
    return {
        name: {
            "ms": np.median(samples[1:, k]),
            "share": np.median(shares[:, k]),
            "share_quartiles": np.percentile(shares[:, k], [25, 75]).tolist(),
        }
        for k, name in enumerate(names)
    }


def _exported(run: Path, form: str) -> Path:
    if not (file := run / f"model.{form}").exists():
        nas.export(run, format=form)
    return file


def _generate_ms(run: Path) -> float:
    """The milliseconds per generated token. A short call is subtracted, to leave out loading."""

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        nas.generate(run, "a", tokens=tokens, temperature=0)
        return time.perf_counter() - start

    short, long = seconds(8), seconds(8 + 256)
    return 1000 * (long - min(short, seconds(8))) / 256


def llama_bench(file: Path, context: int, tokens: int, threads: int = 1) -> float:
    flags = ["-m", file, "-p", 0, "-n", tokens, "-d", context, "-t", threads, "-r", 3, "-o", "json"]
    printed = subprocess.run(["llama-bench", *map(str, flags)], capture_output=True, check=True)
    return 1000 / json.loads(printed.stdout)[0]["avg_ts"]


def _onnx_loop(file: Path, context: int) -> Callable[[], float]:
    """Greedy decoding as the docs show it, after `context` tokens."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [node.name for node in session.get_inputs()]
    shapes = [node.shape for node in session.get_inputs()[2:]]
    empty = [np.array(0), *(np.zeros((1, s[1], 0, s[3]), np.float32) for s in shapes)]
    prompt = np.ones((1, max(1, context)), np.int64)

    def decode() -> float:
        scores, *state = session.run(None, dict(zip(names, [prompt, *empty], strict=True)))
        start = time.perf_counter()
        for _ in range(2 * _TOKENS):
            tokens = scores[:, -1:].argmax(-1)
            scores, *state = session.run(None, dict(zip(names, [tokens, *state], strict=True)))
        return 1000 * (time.perf_counter() - start) / (2 * _TOKENS)

    return decode


if __name__ == "__main__":
    run_stages(Shipping, __doc__)
