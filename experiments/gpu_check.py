"""`make gpu-check`: try the CUDA paths, offline and within ten minutes, and write one JSON file.

A step is a function under `@step`. It notes its figures, and raises to fail. Its work runs in
child processes, so that a crash or a hang in the driver costs that step alone.
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import psutil
import torch

from ..evaluate.runtime.device import hardware, pick_device, versions
from ..evaluate.runtime.files import write_json
from ..search_spaces import InputError
from .toy_data import write_toy_data

FORMAT_VERSION = 1
TOTAL_SECONDS = 560  # of all steps, which leaves time to start and to write the file
_TAIL = 4000  # characters of a step's output that are kept
_CHECKOUT = Path(__file__).resolve().parents[1]
_CUDA_TESTS = "tests/test_cuda.py"
_TESTS_BY_DEVICE = (
    "tests/evaluate/training/test_large_models.py",
    "tests/supernet/test_fast_paths.py",
)
# At this size the head is a large part of the time, and must leave the blocks their share.
_LARGE_VOCABULARY = {
    "data.source": "stdlib",
    "data.tokenizer": "bpe",
    "model.d_model": 256,
    "train.segment": 1024,
    "train.precision": "bfloat16",
    "eval.precision": "bfloat16",
    "search.slots": 16,
    "search.widths": "1x",
    "search.budget": 0.65,
}

Record = dict[str, Any]


class StepError(Exception):
    pass


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise StepError(otherwise)


@dataclass
class Check:
    """What one step works with. What it puts into `figures` is kept even if it fails."""

    device: torch.device
    folder: Path
    deadline: float  # on the monotonic clock
    figures: Record = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def log(self) -> Path:
        return self.folder / "output.txt"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @contextmanager
    def start(self, *words: str, stdout: Any = None) -> Iterator[psutil.Popen]:
        """Runs Python with these arguments. At the end it is killed, with all that it started."""
        offline = {"HF_HUB_OFFLINE": "1", "PARSEARCH_CACHE": str(self.folder / "cache")}
        with self.log.open("a", encoding="utf-8") as log:
            print("$ python", shlex.join(words), file=log, flush=True)
            process = psutil.Popen(
                [sys.executable, "-u", *words],
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | offline,
            )
            try:
                yield process
            finally:
                _kill(process)

    def python(self, *words: str, stdout: Any = None) -> int | None:
        with self.start(*words, stdout=stdout) as process:
            return process.wait(max(0, self.seconds_left))

    def command(self, words: list[str], settings: Record) -> list[str]:
        sets = [f"--set={key}={value}" for key, value in settings.items()]
        return ["-m", "parsearch.nas", *words, *sets, "--device", str(self.device), "--json"]

    def parsearch(self, words: list[str], settings: Record) -> Record:
        """The result of a command, which must have run on the device."""
        answer = self.folder / "answer.json"
        with answer.open("wb") as file:
            status = self.python(*self.command(words, settings), stdout=file)
        text = answer.read_text("utf-8")
        expect(status == 0, f"`{words[0]}` exited with {status}. {text}".strip())
        result = json.loads(text)
        ran_on = result["hardware"]["device"]
        expect(ran_on == self.device.type, f"`{words[0]}` ran on {ran_on}.")
        return result


def _kill(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family[:1], timeout=5)


Step = Callable[[Check], None]
STEPS: dict[str, tuple[Step, float]] = {}
_UNTIMED = "tests", "resume", "tasks"  # On a GPU they run at once, since they measure no speed.


def step(seconds: float) -> Callable[[Step], Step]:
    """Adds a step, which is stopped after `seconds` or when the time of the whole is spent."""

    def add(function: Step) -> Step:
        STEPS[function.__name__] = function, seconds
        return function

    return add


@step(seconds=240)
def tests(check: Check) -> None:
    """The tests that need CUDA. On the CPU, those of them that take either device."""
    files = [_CUDA_TESTS, *_TESTS_BY_DEVICE] if check.on_gpu else _TESTS_BY_DEVICE
    paths, report = [_CHECKOUT / name for name in files], check.folder / "tests.xml"
    expect(all(map(Path.exists, paths)), "The tests are missing: run this from a checkout.")
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"
    status = check.python("-m", "pytest", *options, "-k", check.device.type, *map(str, paths))
    expect(report.exists(), f"pytest exited with {status}, and left no report.")
    check.figures |= read_test_report(report)
    require_all_passed(check.figures)
    expect(status == 0, f"pytest exited with {status}.")


def read_test_report(path: Path) -> Record:
    """Counts the outcomes in a JUnit file, with the cause of each that is no pass."""
    counts, causes = Counter(passed=0, failed=0, skipped=0), {}
    outcomes = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    for case in ElementTree.parse(path).iter("testcase"):
        note = next((child for child in case if child.tag in outcomes), None)
        counts["passed" if note is None else outcomes[note.tag]] += 1
        if note is not None:
            causes[case.get("name")] = (note.text or note.get("message", ""))[-_TAIL // 2 :]
    return {**counts, "causes": causes}


def require_all_passed(counts: Record) -> None:
    """A skipped test has shown nothing about the device."""
    whole = counts["passed"] and not counts["failed"] and not counts["skipped"]
    expect(whole, "{passed} tests passed, {failed} failed, {skipped} skipped.".format(**counts))


@step(seconds=210)
def search(check: Check) -> None:
    """Each method, under a budget on the latency that it measures on the device."""
    preset, steps = ("tiny", 100) if check.on_gpu else ("smoke", 12)
    recipe = {"train.steps": steps, "train.warmup": steps // 10, "train.compile": False}
    searches: dict[str, tuple[str, Record]] = {
        method: (preset, {"search.method": method, "search.budget": 0.8})
        for method in ("race", "par")
    }
    if check.on_gpu:
        searches["large-vocabulary"] = "modern", _LARGE_VOCABULARY
    for name, (preset, settings) in searches.items():
        words = ["search", "--config", preset, "--out", name]
        result = check.parsearch(words, settings | recipe)
        keys = "architecture", "cost", "supernet_loss", "table_check", "timing", "warnings"
        check.figures[name] = {key: result[key] for key in (*keys, "seconds")}
        within = result["cost"] <= settings["search.budget"] + 1e-6
        expect(within, f"The result of `{name}` is over its budget.")


@step(seconds=150)
def resume(check: Check) -> None:
    """A bfloat16 training gets SIGKILL after a checkpoint, and must end as an unbroken one does."""
    preset, steps = ("modern", 400) if check.on_gpu else ("smoke", 150)
    settings = {
        "train.optimizer": "muon",
        "train.steps": steps,
        "train.precision": "bfloat16",
        "train.memory": 16,
        "train.compile": False,
        "model.dropout": 0.1,
        "checkpoint.every": steps // 10,
    }
    words = ["train", "cs[kv_heads=1]df", "--config", preset, "--resume"]
    killed = check.folder / "killed"

    def checkpoints() -> list[int]:
        return [int(path.suffixes[0][1:]) for path in killed.glob("checkpoint/train.*.safetensors")]

    with check.start(*check.command([*words, "--out", "killed"], settings)) as process:
        while not checkpoints():
            expect(process.poll() is None, "The training ended before its first checkpoint.")
            expect(check.seconds_left > 0, "No checkpoint came in time.")
            time.sleep(0.01)
    check.figures |= {"steps": steps, "resumed_from": max(checkpoints())}
    expect(max(checkpoints()) < steps, "The training was over before it could be killed.")
    resumed = check.parsearch([*words, "--out", "killed"], settings)
    whole = check.parsearch([*words, "--out", "whole"], settings)
    check.figures |= {"loss": resumed["loss"], "unbroken_loss": whole["loss"]}
    expect(resumed["resumed"], "The training began again.")
    expect(whole["loss"] < math.log(whole["data"]["vocabulary"]), "The training learnt nothing.")
    # Some CUDA kernels sum in no fixed order, so two trainings drift apart there.
    tolerance = 0.03 if check.on_gpu else 0.0
    expect(abs(resumed["loss"] - whole["loss"]) <= tolerance, "The two losses differ.")


@step(seconds=120)
def profile(check: Check) -> None:
    """The paper's baseline and PAR model at batch 1, with and without CUDA graphs."""
    if check.on_gpu:
        words = ["profile", "(sf)x16", "(sfff)x6(f)x8", "--config", "wt103-base"]
    else:
        words = ["profile", "(sf)x2", "sfff", "--config", "smoke"]
    for name, graphs in ("graphs", True), ("eager", False):
        result = check.parsearch(words, {"eval.cuda_graphs": graphs, "profile.batch_size": 1})
        check.figures["settings"] = result["settings"]
        check.figures[name] = {
            row["architecture"]: {
                "segment_ms": row["median_ms"],
                "token_ms": row["decoding"]["median_ms"],
                "spread": row["spread"],
                "peak_bytes": row["peak_bytes"],
            }
            for row in result["results"]
        }


@step(seconds=120)
def tasks(check: Check) -> None:
    """A translator, an image model and an ETC encoder learn on the device, and are scored there."""
    data = write_toy_data(check.folder)
    check.parsearch(["train", "sf", "--config", "smoke", "--task", "mlm", "--out", "mlm"], {})
    commands = {
        "translate": ["train", "sf|sx[residual]f"],
        "image": ["train", "sw[size=5]cf", "--set", "data.image_size=4"],
        "wikihop": ["finetune", "mlm", "--set", "finetune.attention=g[radius=4,residual]"],
        "hotpotqa": ["finetune", "mlm"],
    }
    settings = {"train.steps": 20, "train.warmup": 2, "train.batch_size": 8, "train.compile": False}
    for task, words in commands.items():
        words += ["--task", task, "--data", str(data[task]), "--out", task]
        result = check.parsearch(words, settings | {"train.precision": "bfloat16"})
        log = (check.folder / task / "metrics.jsonl").read_text("utf-8").splitlines()
        first, last = (json.loads(line)["loss"] for line in (log[0], log[-1]))
        scores = {key: result[key] for key in result.keys() & {"bleu", "probe_accuracy", "metrics"}}
        check.figures[task] = {"first_loss": first, "last_loss": last} | scores
        expect(last < first, f"The training for `{task}` learnt nothing.")


@step(seconds=TOTAL_SECONDS)
def speed(check: Check) -> None:
    """The benchmark `gpu_speed`: training by default, checked and timed against eager steps."""
    out = check.folder / "speed.json"
    words = "-m", "parsearch.experiments.benchmarks.gpu_speed", "--out", str(out)
    try:
        status = check.python(*words, "--device", str(check.device))
    finally:  # The parts that are done count, also if the time is up.
        check.figures |= json.loads(out.read_text("utf-8")) if out.exists() else {}
    expect(status == 0, f"The benchmark exited with {status}.")
    faults = [
        f"{name}: {fault}" for name, part in check.figures.items() for fault in part["faults"]
    ]
    expect(not faults, " ".join(faults))


def run_step(function: Step, device: torch.device, seconds: float) -> Record:
    start, status, error = time.monotonic(), "passed", None
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        check = Check(device, Path(folder), start + seconds)
        check.log.touch()
        try:
            expect(seconds > 0, "No time was left for it.")
            function(check)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            status, error = "timed out", f"It was stopped after {seconds:.0f} s."
        except StepError as cause:
            status, error = "failed", str(cause)
        except Exception:
            status, error = "failed", traceback.format_exc()
        output = check.log.read_text("utf-8", errors="replace")[-_TAIL:]
    took = round(time.monotonic() - start, 1)
    outcome = {"status": status, "error": error, "seconds": took}
    return outcome | {"figures": check.figures, "output": output}


def run(device: torch.device, out: Path, names: list[str]) -> Record:
    """Runs the named steps. The file is written after each, so that a stopped check leaves one."""
    deadline = time.monotonic() + TOTAL_SECONDS
    steps: Record = {name: {"status": "not run"} for name in names}
    machine = {"hardware": hardware(device), "versions": versions() | _cuda_versions(device)}
    report = {"passed": False, **machine, "steps": steps}
    write_json(out, report, FORMAT_VERSION)

    def perform(name: str) -> Record:
        function, seconds = STEPS[name]
        return run_step(function, device, min(seconds, deadline - time.monotonic()))

    def outcomes() -> Iterator[tuple[str, Record]]:
        together = [name for name in names if name in _UNTIMED and device.type == "cuda"]
        with ThreadPoolExecutor() as pool:
            yield from zip(together, pool.map(perform, together), strict=True)
        yield from ((name, perform(name)) for name in names if name not in together)

    for name, found in outcomes():
        steps[name] = found
        report["passed"] = all(each["status"] == "passed" for each in steps.values())
        write_json(out, report, FORMAT_VERSION)
        print(f"{name}: {found['status']} in {found['seconds']} s", flush=True)
        if found["error"]:
            print(found["output"], found["error"], sep="\n", flush=True)
    return report


def _cuda_versions(device: torch.device) -> Record:
    if device.type != "cuda":
        return {}
    gpu, driver = torch.cuda.get_device_properties(device), None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        with suppress(subprocess.SubprocessError):
            driver = subprocess.check_output(query, text=True, timeout=10).partition("\n")[0]
    return {
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "driver": driver,
        "compute_capability": f"{gpu.major}.{gpu.minor}",
        "gpu_bytes": gpu.total_memory,
        "gpus": torch.cuda.device_count(),
    }


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Try parsearch on a GPU, within ten minutes.")
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs", "gpu-check.json"))
    arguments = parser.parse_args(words)
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}")
    try:
        report = run(pick_device(arguments.device), arguments.out, arguments.steps or list(STEPS))
    except InputError as error:
        parser.error(str(error))
    print(f"The results are in {arguments.out}.")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
