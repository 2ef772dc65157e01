"""ETC's encoder: a planted two-hop task, a step's memory, and the scores on real records.

    python -m parsearch.experiments.benchmarks.multihop FOLDER [STAGE...] --model BERT \\
        --seeds 3 --work DIR --out FILE

FOLDER has wikihop/ and hotpotqa/, with their official files. Only `real` reads it, or the model.
"""

import json
import resource
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from ... import nas
from ...evaluate.config import TrainConfig
from ...evaluate.data.tokenization.special import SpecialTokens
from ...evaluate.data.tokenization.tokenizer import WordTokenizer
from ...evaluate.tasks.multihop.data import Hop, Paragraph
from ...evaluate.tasks.multihop.wikihop import WikiHop
from ...evaluate.training.trainer import Trainer
from ...supernet import Model
from .harness import Record
from .stages import Experiment, run_stages

_CHAINS, _NAMES, _FILLER = 3, 32, 4
_BLOCKS = {"links": "g[radius=2]", "RealFormer": "g[radius=2,residual]", "windows": "w[size=2]"}
_PLANTED: Record = {"train": {"steps": 1000, "batch_size": 32, "lr": 2e-3}, "eval.batch_size": 64}
_PLANTED["train"] |= {"optimizer": "muon", "muon_lr": 5e-3, "activation_checkpointing": False}
_UNTRAINED = {"n_heads": 4, "d_inner": 128, "init_std": 0.1, "qk_norm": True}
_REAL = {"train": {"batch_size": 4, "accumulation": 4, "lr": 1e-4}, "finetune.epochs": 2}
_LENGTHS = 1024, 2048, 4096


class MultiHop(Experiment):
    preset = "tiny"
    stages = "planted", "memory", "real"
    options: ClassVar[dict[str, str]] = {
        "--model": "a Hugging Face BERT's name or folder",
        "--seeds": "how many trainings of each model",
    }

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments)
        self.folder, self.name = Path(arguments.corpus), arguments.model
        self.trainings = range(int(arguments.seeds))

    def planted(self) -> Record:
        """From an untrained encoder of six layers: the answer is five attention steps away."""
        (data := self.work / "planted").mkdir(parents=True, exist_ok=True)
        # On two hops alone, a training may never get past guessing among the chains' ends.
        splits = {"train": planted_records(20_000, 0, one_hop=0.5), "dev": planted_records(1000, 1)}
        for split, records in splits.items():
            (data / f"{split}.json").write_text(json.dumps(records))
        words = " ".join(f"{r['query']} {' '.join(r['supports'])}" for r in records)
        (text := self.work / "words.txt").write_text(words)
        settings: Record = {"task": "mlm", "data": {"source": str(text), "tokenizer": "word"}}
        settings |= {"train": {"steps": 1, "lr": 1e-9}, "model": _UNTRAINED}
        start = nas.train("(sf)x6", None, settings, out=self.work / "untrained", resume=True)["out"]
        settings = _PLANTED | {"task": "wikihop", "data.source": str(data)}
        return {
            name: self._finetune(
                start, None, settings | {"finetune.attention": block}, f"planted-{name}"
            )
            for name, block in _BLOCKS.items()
        }

    def memory(self) -> Record:
        """The peak memory of a process that takes two steps at BERT Base's size, on one row."""
        cases = [("g", length) for length in _LENGTHS] + [("g[residual]", _LENGTHS[-1])]
        peaks = {}
        for block, length in cases:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                peaks[f"{block}, {length}"] = pool.submit(_peak_bytes, block, length).result()
        return peaks

    def real(self) -> Record:
        return {
            f"{task}, {block}": self._finetune(
                self.name,
                "etc",
                _REAL
                | {"task": task, "data.source": str(self.folder / task)}
                | {"finetune.attention": block},
                f"{task}-{k}",
            )
            for task in ("wikihop", "hotpotqa")
            for k, block in enumerate(["g", "g[residual]"])
        }

    def _finetune(self, start: str, preset: str | None, settings: Record, name: str) -> Record:
        runs = [
            nas.finetune(
                start, preset, settings | {"seed": k}, out=self.work / f"{name}-{k}", resume=True
            )
            for k in self.trainings
        ]
        shared = {key: runs[0][key] for key in ("architecture", "baseline", "examples", "steps")}
        return shared | {key: [run[key] for run in runs] for key in ("metrics", "seconds")}


def planted_records(count: int, seed: int, one_hop: float = 0.0) -> list[Record]:
    """WikiHop's records. One document says where the goal is, and another where that place is.

    The other chains of two documents begin with a decoy. Every place is a candidate, so the two
    mentions of the bridge are linked through its global token. In the share `one_hop` of the
    records, the goal's chain has no bridge.
    """
    random, records = np.random.default_rng(seed), []
    for number in range(count):
        places = [f"place{k}" for k in random.permutation(_NAMES)[: 2 * _CHAINS]]
        bridges, ends = places[:_CHAINS], places[_CHAINS:]
        starts = ["goal"] + ["decoy"] * (_CHAINS - 1)
        facts = [*zip(starts, bridges, strict=True), *zip(bridges, ends, strict=True)]
        if random.random() < one_hop:
            facts[0], facts[_CHAINS] = ("goal", ends[0]), ("decoy", bridges[0])
        supports = [f"{a} {b}" + " so" * random.integers(_FILLER) for a, b in facts]
        records.append(
            {"id": str(number), "query": "goal", "answer": ends[0]}
            | {"candidates": random.permutation(places).tolist()}
            | {"supports": random.permutation(supports).tolist()}
        )
    return records


def _peak_bytes(block: str, length: int) -> int:
    """The row has as many global tokens as WikiHop allows, whatever its length."""
    tokenizer = WordTokenizer(["<unk>", "a"])
    task = WikiHop(vocabulary=30522, marks=SpecialTokens.of(tokenizer), segments=2)
    sizes = [len(part) for part in np.array_split(range(length - 3), 17 * 24)]
    paragraphs = [Paragraph("", tuple("a " * n for n in sizes[k::17])) for k in range(17)]
    example = Hop("", "a", tuple(paragraphs), "b", ("b", "c"))
    model = nas.load_config("bert-base", {"task": "wikihop", "train.second_phase.share": 0}).model
    recipe = TrainConfig(steps=2, batch_size=1, lr=1e-5, activation_checkpointing=True)
    torch.manual_seed(0)
    batches = task.batches(task.encode([example], tokenizer, length), recipe, 0)
    trainer = Trainer(Model(f"({block}f)x12", model, task.vocabulary), batches)
    for _ in range(recipe.steps):  # The second has the optimizer's state.
        trainer.step()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    run_stages(MultiHop, __doc__)
