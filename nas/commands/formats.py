"""The formats of `export`. A new one is a function and an entry in `FORMATS`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import yaml

from ...evaluate.measure.runtimes.onnx_runtime import OnnxRuntime, require_libraries
from ...evaluate.runtime.extras import require_installed
from ...search_spaces import Architecture
from ...search_spaces.errors import InputError
from ...supernet.convert import x_transformers
from ...supernet.convert.gguf_layouts import objection
from ...supernet.convert.layers import is_portable
from ..config.loading import load_config
from ..config.schema import Config
from ..reporting.model_card import loading_lines
from ..runs.derived import EXPORT_RECORD
from ..runs.outputs import (
    input_files,
    is_marked,
    pruned_files,
    require_model_folder,
    require_output,
)
from ..runs.run import Result, Run

Destination = str | Path | None
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "modeling_parsearch.py"),
    *("tokenizer.json", "tokenizer_config.json"),
)


class TextFormat(NamedTuple):
    """An architecture as text. `render` returns `text`, and any further keys of the result."""

    render: Callable[[Result, Config], Result]
    holds_samples: bool = True


class ModelFormat(NamedTuple):
    """A trained model as files. `write` checks its arguments, and then calls a job."""

    title: str
    write: Callable[[Run, Config, Destination, str | None], Result]  # the last: a precision


def describe_architecture(architecture: Architecture) -> Result:
    """The cost is None here, since only a search has a cost table."""
    blocks = [str(spec) for spec in architecture]
    return {"architecture": str(architecture), "blocks": blocks, "cost": None}


def _as_string(result: Result, config: Config) -> Result:
    return {"text": "\n".join(result.get("samples", [result["string"]]))}


def _as_json(result: Result, config: Config) -> Result:
    return {"text": json.dumps(result, indent=2)}


def _as_yaml(result: Result, config: Config) -> Result:
    return {"text": yaml.safe_dump(result, sort_keys=False).rstrip()}


def _as_x_transformers(result: Result, config: Config) -> Result:
    arguments = x_transformers.decoder_arguments(Architecture(result["architecture"]), config.model)
    return {
        "arguments": arguments,
        "activation": config.model.activation,
        "text": x_transformers.as_python(arguments, config.model),
        "warnings": x_transformers.differences(config.model),
    }


def _export_onnx(found: Run, config: Config, out: Destination, precision: str | None) -> Result:
    chosen = "float32"
    if found.result["kind"] == "prune" and "task" in found.result:
        asked = load_config(config, {"eval.precision": precision} if precision else {})
        chosen = "int8" if asked.eval.precision == "int8" else chosen
    if chosen == "float32":
        _require_float32("ONNX", precision)
    path = _file(found, config, out, "ONNX", ".onnx")
    # Large weights go into a second file, which is ours if the graph beside it is.
    require_output(path.with_name(f"{path.name}.data"), input_files(config), named=is_marked(path))
    architecture = Architecture(found.result["architecture"])
    if reason := OnnxRuntime(config.eval, "cpu").objection(architecture, config.model):
        raise InputError(f"{reason}. A search with --runtime onnxruntime leaves such blocks out.")
    require_libraries("The format onnx")
    from ..jobs.export.onnx import export_onnx

    result = export_onnx(found, config, path, chosen)
    return result | {"text": "\n".join(result["files"])}


def _export_gguf(found: Run, config: Config, out: Destination, precision: str | None) -> Result:
    chosen = load_config(None, {"eval.precision": precision or config.eval.precision})
    path = _file(found, config, out, "GGUF", ".gguf")
    architecture = Architecture(found.result["architecture"])
    if found.result["kind"] != "prune" and (reason := objection(architecture, config.model)):
        raise InputError(
            f"llama.cpp cannot hold {architecture}: {reason}. A search with --runtime llama.cpp "
            "considers only what it can. --format transformers takes more."
        )
    require_installed("gguf", "export", "The format gguf")
    from ..jobs.export.gguf import export_gguf

    result = export_gguf(found, config, path, chosen.eval.precision)
    return result | {"text": str(path)}


def _export_transformers(
    found: Run, config: Config, out: Destination, precision: str | None
) -> Result:
    _require_float32("transformers", precision)
    folder = Path(out or found.folder / "transformers")
    is_pruned = found.result["kind"] == "prune"
    names = pruned_files(found.folder, found.result["files"]) if is_pruned else _MODEL_FILES
    require_model_folder(folder, [*names, EXPORT_RECORD], input_files(config))
    for spec in Architecture(found.result["architecture"]):
        if not is_portable(spec, config.model):
            raise InputError(
                f"'{spec}' ({spec.kind.name}) cannot be exported to transformers. The blocks that "
                "can are s, r, f, c, d, and w without global tokens."
            )
    require_installed("transformers", "export", "The format transformers")
    from ..jobs.export.transformers import export_transformers

    result = export_transformers(found, config, folder)
    note = "" if result["stock"] else "# No stock class computes it, so the folder has its code.\n"
    lines = loading_lines(result["auto_class"], result["stock"], str(folder))
    return result | {"text": note + lines}


def _file(found: Run, config: Config, out: Destination, title: str, ending: str) -> Path:
    path = Path(out or found.folder / f"model{ending}")
    if path.suffix.lower() != ending:
        raise InputError(f"Cannot write {title} to {path}: its name must end in {ending}.")
    require_output(path, input_files(config), named=out is not None)
    return path


def _require_float32(title: str, precision: str | None) -> None:
    if precision not in (None, "float32"):
        raise InputError(
            f"For {title} the weights stay as they are. Only GGUF takes --precision, and the ONNX "
            "of a pruned classifier or embedder takes int8."
        )


FORMATS: dict[str, TextFormat | ModelFormat] = {
    "string": TextFormat(_as_string),
    "json": TextFormat(_as_json),
    "yaml": TextFormat(_as_yaml),
    "x-transformers": TextFormat(_as_x_transformers, holds_samples=False),
    "onnx": ModelFormat("ONNX", _export_onnx),
    "gguf": ModelFormat("GGUF", _export_gguf),
    "transformers": ModelFormat("transformers", _export_transformers),
}
