"""Gives a language model sliding windows, and sets the search's layers beside those of two rules.

    python -m parsearch.experiments.benchmarks.sliding CORPUS [STAGE...] --model MODEL \\
        --seeds 3 --other TEXT --work DIR --out FILE

All is chosen and healed on the corpus's first split, and scored on the other text. `runs` and
`llama_cpp` need a quiet machine.
"""

import json
from argparse import Namespace
from collections.abc import Collection
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch

from ... import nas
from ...evaluate.runtime.device import hardware
from ...evaluate.tasks.planted import PlantedWindows
from ...evaluate.tasks.retrieval import found_facts, haystacks
from ...nas.exporters.gguf import pretrained_source
from ...nas.pruning import texts
from ...nas.pruning.evaluator import path_damage
from ...nas.pruning.scoring import window_losses
from ...supernet.convert.gguf import write_gguf
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.supernet import PretrainedSupernet
from ...supernet.pretrained.windowed import build_windowed
from .harness import Record
from .shipping import llama_bench
from .stages import Experiment, run_stages

_CONTEXT, _CACHE = 2048, 0.4
_ROWS = 6  # of the other text, each with eight facts
_RANKING_LENGTH, _RANKING_WINDOW, _RANKING_ROWS = 512, 64, 4  # The rows are as in the search.
_DECODED = 32  # tokens
_KEPT = (
    *("full_attention", "sliding_window", "cache", "cache_bytes_before", "cache_bytes_after"),
    *("perplexity_before", "perplexity_unhealed", "perplexity_after", "general", "retrieval"),
    *("answers", "timing", "search_seconds", "healing", "seconds", "hardware", "warnings"),
)


class Sliding(Experiment):
    preset = "tiny"
    settings: ClassVar[Record] = {"prune.context": _CONTEXT, "search.cache_budget": _CACHE}
    stages = "runs", "rivals", "llama_cpp"
    options: ClassVar[dict[str, str]] = {
        "--model": "a Hugging Face model's name or folder",
        "--seeds": "how many, for `runs`",
        "--other": "a text unlike the corpus",
    }

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.name, self.searches = arguments.model, range(int(arguments.seeds))
        self.tokenizer = loading.load_tokenizer(self.name)
        family = family_of(loading.load_config(self.name))
        self.config = nas.load_config(self.config, {"prune.window": _CONTEXT})
        self.text = texts.open_texts(self.config, self.tokenizer, family)[0]
        other = nas.load_config(None, {"data.source": arguments.other})
        corpus = texts.open_corpus(other, self.tokenizer)
        self.other = texts.windows_of(corpus, "all", self.tokenizer, _CONTEXT, family)

    @cached_property
    def original(self) -> PretrainedSupernet:
        model = loading.cast(loading.load_original(self.name), torch.float32)
        return PretrainedSupernet(model, windows=[_RANKING_WINDOW, self._run(0)["sliding_window"]])

    def runs(self) -> Record:
        """With the default settings. The saved model is what is scored."""
        rows = []
        for run in map(self._run, self.searches):
            model = loading.cast(nas.load_pruned(run["out"])[0], torch.float32)
            other = self._scores(PretrainedNetwork(model))
            rows.append({key: run[key] for key in _KEPT} | {"other": other})
        return {"whole": self._scores(self.original), "runs": rows}

    def rivals(self) -> Record:
        """With the first seed's window and number of full layers, and sinks, but not healed."""
        run, supernet = self._run(0), self.original
        layers, count = len(supernet.blocks) // 2, len(run["full_attention"])
        alone = [
            supernet.sliding_path(set(range(layers)) - {layer}, _RANKING_WINDOW)
            for layer in range(layers)
        ]
        rows = PlantedWindows(self.text, _RANKING_LENGTH)
        damage = np.array(path_damage(supernet, rows, range(_RANKING_ROWS), alone))[:, 1]
        choices = {
            "search": run["full_attention"],
            "evenly spaced": ((np.arange(count) + 0.5) * layers / count).astype(int).tolist(),
            "ranked alone": sorted(np.argsort(-damage)[:count].tolist()),
        }
        return {
            name: {"full_attention": full} | self._unhealed(full, run["sliding_window"])
            for name, full in choices.items()
        }

    def llama_cpp(self) -> Record:
        """The milliseconds of a token at the end of the context, in float32 on one thread."""
        files = {name: self.work / f"{name}.gguf" for name in ("whole", "windows")}
        whole = pretrained_source(self.original.model, self.tokenizer)
        write_gguf(whole.decoder, whole.vocabulary, "float32", files["whole"])
        check = nas.export(self._run(0)["out"], format="gguf", out=files["windows"])
        times = {name: llama_bench(f, _CONTEXT - _DECODED, _DECODED) for name, f in files.items()}
        return {"ms": times, "divergence": check["divergence"], "hardware": self._hardware()}

    def _run(self, seed: int) -> Record:
        if (out := self.work / f"{_CACHE}-{seed}").joinpath("result.json").exists():
            return json.loads((out / "result.json").read_text()) | {"out": str(out)}
        given = {"data.source": self.config.data.source, "device": self.config.device, "seed": seed}
        return nas.prune(self.name, None, self.settings | given, out=out, resume=True)

    def _unhealed(self, full: Collection[int], window: int) -> Record:
        supernet = self.original
        blocks = supernet.architecture_of(supernet.sliding_path(full, window)).blocks
        return self._scores(build_windowed(supernet, blocks, [self.text.get(range(2)).tokens]))

    def _scores(self, network: PretrainedNetwork) -> Record:
        rows = haystacks(self.other, self.tokenizer, network.vocabulary, _CONTEXT, _ROWS)
        found = found_facts(network, rows)
        perplexity = window_losses(network, self.other, _ROWS).perplexity
        return {"perplexity": perplexity, "found": sum(found), "facts": len(found)}

    def _hardware(self) -> Record:
        return hardware(self.original.device)


if __name__ == "__main__":
    run_stages(Sliding, __doc__)
