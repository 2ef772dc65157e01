"""Scaling over ranks, and the memory that training takes. For Linux, on a quiet machine.

python -m parsearch.experiments.benchmarks.scale --out FILE
"""

import json
import os
import resource
import subprocess
import sys
import time
from argparse import Namespace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch

from ... import nas
from ...evaluate.measure.memory import model_footprint
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.trainer import Trainer
from ...search_spaces import Architecture
from ...supernet import Model
from .harness import SEEDS, Record, main
from .ledger import CPU, language_searcher, scratch_workspace

_VOCABULARY = 256
_TEXT = np.random.default_rng(0).integers(_VOCABULARY, size=400_000)
_SHARDED_JOB = """
import json, os, resource, sys
from parsearch import nas
from parsearch.evaluate.runtime.allocator import return_freed_memory
if "RANK" not in os.environ:
    return_freed_memory()
nas.train("(sf)x24", "modern", json.loads(sys.argv[1]), out="run")
with open(f"peak-{os.getenv('RANK', 0)}", "w") as file:
    print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=file)
"""


def ranks(arguments: Namespace) -> Record:
    """Seconds in the steps of `train`, on one global batch, with one thread in each process."""

    def seconds(processes: int, settings: list[str]) -> float:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        if processes == 1:
            launcher = []
        with TemporaryDirectory() as folder:
            words = ["-m", "parsearch.nas", "train", "(sf)x6", "--json", "--out", folder]
            words += [f"--set={pair}" for pair in [*settings, "eval.max_tokens=1000", "device=cpu"]]
            printed = subprocess.run(
                [sys.executable, *launcher, *words],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                check=True,
            )
        return json.loads(printed.stdout)["seconds"]

    wide = ["model.d_model=256", "model.n_heads=4", "train.batch_size=8", "train.segment=256"]
    found = {}
    for name, settings in {
        "narrow": ["train.steps=150"],
        "wide": ["train.steps=12", *wide],
    }.items():
        pairs = np.array([[seconds(n, [*settings, f"seed={s}"]) for n in (1, 2)] for s in SEEDS])
        ratios = pairs[:, 0] / pairs[:, 1]
        found[name] = {
            "seconds": pairs.tolist(),
            "speed_up": np.median(ratios),
            "by_seed": ratios.tolist(),
        }
    return found


def shards(_: Namespace) -> Record:
    """The command `train` on 301M weights: in one process, and sharded on two ranks.

    The memory is each process's peak, from its start to the saved model. The single process gets
    the setting of the allocator that sharding makes for itself, which lowers its peak too.
    """
    settings = {
        "model": {"d_model": 1024, "n_heads": 16},
        "train": {"steps": 3, "warmup": 1, "batch_size": 2, "lr": 1e-4, "muon_lr": 1e-3},
        "data.tokenizer": "byte",
        "eval": {"max_tokens": 128, "batch_size": 2},
        "device": "cpu",
    }

    def run(processes: int, optimizer: str) -> Record:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        given = settings | {"train.optimizer": optimizer, "train.shard": processes > 1}
        with TemporaryDirectory() as folder:
            Path(folder, "job.py").write_text(_SHARDED_JOB)
            words = [*(launcher if processes > 1 else []), "job.py", json.dumps(given)]
            threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes))}
            subprocess.run(
                [sys.executable, *words], cwd=folder, env=os.environ | threads, check=True
            )
            result = json.loads(Path(folder, "run", "result.json").read_text())
            log = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
            peaks = [int(path.read_text()) for path in sorted(Path(folder).glob("peak-*"))]
        losses = [json.loads(line)["loss"] for line in log] + [result["loss"]]
        return {"parameters": result["parameters"], "losses": losses, "peak_bytes": peaks}

    found = {}
    for optimizer in "muon", "adamw":
        one, two = run(1, optimizer), run(2, optimizer)
        found[optimizer] = {
            "one": one,
            "two": two,
            "loss_difference": np.abs(np.subtract(one["losses"], two["losses"])).max(),
            "memory_share": max(two["peak_bytes"]) / one["peak_bytes"][0],
        }
    return found


def _train(preset: str, architecture: str, settings: Record) -> Record:
    """In a new process: how far two steps raise its peak resident memory, and the second's time."""
    config = nas.load_config(preset, settings)
    shape, recipe = config.model, config.train
    vocabulary = shape.vocabulary or _VOCABULARY
    tiny = nas.load_config("smoke")  # It loads all that PyTorch loads on first use.
    Trainer(Model("sf", tiny.model, _VOCABULARY), TextBatches(_TEXT, tiny.train, 0)).step()
    before = psutil.Process().memory_info().rss
    trainer = Trainer(Model(architecture, shape, vocabulary), TextBatches(_TEXT, recipe, 0))
    trainer.step()
    started = time.perf_counter()
    trainer.step()
    return {
        "step_seconds": time.perf_counter() - started,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
        "estimate_bytes": model_footprint(
            Architecture(architecture), shape, vocabulary, recipe, 1
        ).total,
    }


def memory(_: Namespace) -> Record:
    wide = {"model": {"d_model": 256, "n_heads": 4}, "train.segment": 256}
    cases = {
        "plain": ("tiny", "(sf)x16", wide),
        "activation checkpointing": (
            "tiny",
            "(sf)x16",
            wide | {"train.activation_checkpointing": True},
        ),
        "accumulation of 4": ("tiny", "(sf)x16", wide | {"train.accumulation": 4}),
        "wt103-base at batch 4": ("wt103-base", "(sf)x16", {"train.batch_size": 4}),
    }
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed is no longer counted
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(_train, case) for name, case in cases.items()}


def flat(_: Namespace) -> Record:
    """Resident bytes after each tenth of a long search's supernet, with its checkpoints."""

    def measure(method: str) -> list[int]:
        torch.set_num_threads(1)
        search = {"method": method, "cost": "flops", "steps": 4000, "par": {"stable": None}}
        config = nas.load_config("smoke", {"search": search, "train.memory": 16})
        with scratch_workspace() as checkpointer:
            checkpointer.every, sizes = 100, []
            searcher = language_searcher(config, _TEXT, _VOCABULARY, CPU, checkpointer)
            loop, step = searcher.alternation, searcher.alternation.step

            def step_and_measure() -> None:
                step()
                if loop.steps_done % (loop.steps // 10) == 0:
                    sizes.append(psutil.Process().memory_info().rss)

            loop.step = step_and_measure  # type: ignore[method-assign]
            searcher.train_supernet()
        return sizes

    return {method: measure(method) for method in ("race", "par")}


if __name__ == "__main__":
    main({"ranks": ranks, "shards": shards, "memory": memory, "flat": flat}, __doc__)
