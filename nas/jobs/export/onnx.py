"""`export --format onnx`."""

from pathlib import Path
from typing import Any

from ....supernet.convert.onnx import write_model
from ...config.schema import Config
from ...runs.run import Result, Run
from .common import drafting, load_pruned


def export_onnx(run: Run, config: Config, path: Path, precision: str = "float32") -> Result:
    with drafting(path.parent) as draft:
        if run.result["kind"] == "prune":
            from ....supernet.convert.onnx_pretrained import write_pretrained_onnx

            model, name = load_pruned(run.folder)[0], run.result["architecture"]
            facts = write_pretrained_onnx(model, name, draft / path.name, precision, _pooling(run))
        else:
            lengths = config.eval_lengths
            facts = write_model(run.model(), lengths.window, lengths.segment, draft / path.name)
        files = sorted(str(path.with_name(file.name)) for file in draft.iterdir())
    return facts | {"files": files, "warnings": []}


def _pooling(run: Run) -> Any:
    """An embedder's, unless it leaves out the prompt, whose length a graph is not given."""
    from ....supernet.pretrained.embedder import Embedder
    from ....supernet.pretrained.pooling import Pooling

    embedder = Embedder.read(str(run.folder)) if run.result.get("task") == "embed" else None
    return Pooling(embedder) if embedder and embedder.include_prompt else None
