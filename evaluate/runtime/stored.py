"""Upgrades what earlier releases stored, as it is read. No other file knows of their layouts.

Most of it infers which files a run wrote when it has no ownership record, as in parsearch 0.1.0.
A file counts if the folder's kind of run always writes it, or if its content shows whose it is.
"""

import json
import re
from base64 import b64encode
from collections.abc import Container
from pathlib import Path
from typing import Any

ANALYSIS_HEADER = b"block,kind,head,mean,"
CHECKPOINT_FILE = re.compile(
    r"checkpoint/(replacement/)?(run|supernet|setup-[a-z]+|train|search-\d+|training-\d+-\d+"
    r"|race-\d+-\d+(-start|-to-\d+)?|prune-([0-9a-f]{16}|choice|scores|healing))"
    r"(\.json|(\.\d+)?\.safetensors)"
)

_EVERY_RUN = "config.yaml", "metrics.jsonl"
_MODEL = "model.safetensors", "vocabulary.json"
_CHOICE = "architecture.txt", "probabilities.csv", "costs.json", "heatmap.png", "report.html"
# What a finished run of each kind always holds, beside `_EVERY_RUN` and result.json.
RESULT_FILES = {
    "search": (*_CHOICE, "evolution.png", "curves.png", "checkpoint/supernet.safetensors"),
    "compare": ("results.csv", "tradeoff.png", "report.html"),
    "train": _MODEL,
    "import": _MODEL,
    "finetune": (*_MODEL, "task.json", "predictions.jsonl"),
    "prune": (*_CHOICE, "README.md", "config.json", "tokenizer.json", "tokenizer_config.json"),
}
_LARGEST_READ = 2**26

# What `export` and `generate` wrote by default, before there was a record of such files.
UNRECORDED_EXPORTS = "model.gguf", "model.onnx", "samples.png"
# What a run had if it was stored before the setting was there, where that is not the default.
_BEFORE_THE_SETTING = {
    "data.keep_groups": False,
    "data.image_white": 65535,
    "data.max_held_out": None,
    "data.bpe_sample": None,
    "data.chat": False,
    "finetune.by_query": False,
    "prune.heal.held_out": 0,
}


def missing_settings(stored: Container[str]) -> dict[str, Any]:
    """The settings that are newer than a run with the keys `stored`, as that run had them."""
    return {key: value for key, value in _BEFORE_THE_SETTING.items() if key not in stored}


def upgrade_settings(values: dict[str, Any]) -> dict[str, Any]:
    """A run without `train.shard` timed decoding at batch 1, whatever its `profile.batch_size`."""
    is_whole = all(isinstance(values.get(name), dict) for name in ("train", "profile", "search"))
    if not is_whole or "shard" in values["train"]:
        return values
    if values["profile"].get("batch_size") == 16:  # the default, which now follows the cost
        return values | {"profile": values["profile"] | {"batch_size": None}}
    if values["search"].get("cost") == "decode":
        return values | {"profile": values["profile"] | {"batch_size": 1}}
    return values


def upgrade_result(result: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add `original_weights`, the hash that an older pruning has only in its manifest."""
    if result["kind"] != "prune" or "original_weights" in result:
        return result
    arguments = _read_run_json(folder / "checkpoint" / "run.json").get("arguments")
    if isinstance(arguments, dict) and "weights" in arguments:
        return result | {"original_weights": arguments["weights"]}
    return result


def upgrade_choice(choice: Any) -> Any:
    """A pruning's stored choice: its fields and its log. An older one has its sizes in front."""
    return choice[-2:]


def infer_files(folder: Path) -> set[str]:
    result = _read_run_json(folder / "result.json")
    manifest = _read_run_json(folder / "checkpoint" / "run.json")
    names = _results(folder, result) if result else set()
    if "fingerprints" not in manifest:
        return names
    if not manifest.get("finished"):
        names |= {*_EVERY_RUN} | _work_in_progress(folder)
    elif not result:  # Its result.json is damaged.
        names = _results(folder, manifest)
    if manifest["kind"] == "train":
        train = manifest.get("config", {}).get("train", {})
        names.add(f"checkpoint/train.{train.get('steps')}.safetensors")
    return names | {"checkpoint/run.json"}


def _results(folder: Path, result: dict[str, Any]) -> set[str]:
    names = {"result.json", *_EVERY_RUN, *RESULT_FILES[result["kind"]]}
    if result["kind"] == "finetune" and result.get("task") == "span":
        names.add("predictions.json")
    if result["kind"] == "prune" and isinstance(result.get("files"), list):
        names.update(map(str, result["files"]))
    if "additional_chat_templates" in names:
        templates = folder.glob("additional_chat_templates/*.jinja")
        names.update(path.relative_to(folder).as_posix() for path in templates)
    if "report.html" in names:  # It embeds the pictures that only some runs have.
        report = _read(folder / "report.html")
        for name in "heatmap.png", "evolution.png", "healing.png":
            if (picture := _read(folder / name)) and b64encode(picture) in report:
                names.add(name)
    for table in "analysis/entropy", "analysis/divergence":
        if _read(folder / f"{table}.csv", 100).startswith(ANALYSIS_HEADER):
            names |= {f"{table}.csv", f"{table}.png"}
    return {name for name in names if _has_our_signature(folder / name)}


def _has_our_signature(path: Path) -> bool:
    """Whether a plot or report is ours. A user may have deleted it and reused its name."""
    signature = {".png": b"Matplotlib", ".html": b"<title>parsearch: "}.get(path.suffix)
    return signature is None or signature in _read(path, 1000)


def _work_in_progress(folder: Path) -> set[str]:
    names = (f"checkpoint/{path.name}" for path in folder.glob("checkpoint/*"))
    starts = {
        name: _read(folder / name, 2**16) for name in filter(CHECKPOINT_FILE.fullmatch, names)
    }
    signatures = b'"format_version": 1,\n  "value"', b'{"__metadata__":{'
    return {
        name
        for name, start in starts.items()
        if not start or any(signature in start for signature in signatures)
    }


def _read_run_json(path: Path) -> dict[str, Any]:
    """A run's result or manifest, or nothing if the file is neither."""
    try:
        content = json.loads(_read(path))
        return content if "format_version" in content and content["kind"] in RESULT_FILES else {}
    except (ValueError, RecursionError, TypeError, KeyError):
        return {}


def _read(path: Path, most: int = _LARGEST_READ) -> bytes:
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(most)
    except OSError:
        return b""
