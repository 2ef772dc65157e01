"""The formats of `export`. A new one is a function and an entry in `FORMATS`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import yaml

from ...evaluate.runtime.extras import require_installed
from ...search_spaces import Architecture
from ...search_spaces.errors import InputError
from ...supernet.convert import x_transformers
from ..config.schema import Config
from ..runs.outputs import input_files, is_marked, require_output
from ..runs.run import Result, Run


class TextFormat(NamedTuple):
    """An architecture as text. `render` returns `text`, and any further keys of the result."""

    render: Callable[[Result, Config], Result]
    holds_samples: bool = True


class ModelFormat(NamedTuple):
    """A trained model as files. `write` checks its arguments, and then calls a job."""

    title: str
    write: Callable[[Run, Config, str | Path | None], Result]


def describe_architecture(architecture: Architecture) -> Result:
    """The cost is None here, since only a search has a cost table."""
    blocks = [str(spec) for spec in architecture]
    return {"architecture": str(architecture), "blocks": blocks, "cost": None}


def _as_string(result: Result, config: Config) -> Result:
    return {"text": "\n".join(result.get("samples", [result.get("kept", result["architecture"])]))}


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


def _export_onnx(found: Run, config: Config, out: str | Path | None) -> Result:
    path = Path(out or found.folder / "model.onnx")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"Cannot write ONNX to {path}: its name must end in .onnx.")
    inputs = input_files(config)
    require_output(path, inputs, named=out is not None)
    # Large weights go into a second file, which is ours if the graph beside it is.
    require_output(path.with_name(f"{path.name}.data"), inputs, named=is_marked(path))
    for spec in Architecture(found.result["architecture"]):
        if not spec.kind.exportable(config.model):
            raise InputError(
                f"'{spec}' ({spec.kind.name}) of this model cannot be exported to ONNX."
            )
    for library in "onnx", "onnxscript", "onnxruntime":
        require_installed(library, "onnx", "The format onnx")
    from ..jobs.convert import export_onnx

    result = export_onnx(found, config, path)
    named = describe_architecture(Architecture(found.result["architecture"]))
    return named | result | {"text": "\n".join(result["files"]), "warnings": []}


FORMATS: dict[str, TextFormat | ModelFormat] = {
    "string": TextFormat(_as_string),
    "json": TextFormat(_as_json),
    "yaml": TextFormat(_as_yaml),
    "x-transformers": TextFormat(_as_x_transformers, holds_samples=False),
    "onnx": ModelFormat("ONNX", _export_onnx),
}
