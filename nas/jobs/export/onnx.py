"""`export --format onnx`."""

from pathlib import Path

from ....supernet.convert.onnx import write_model
from ...config.schema import Config
from ...runs.run import Result, Run
from .common import drafting


def export_onnx(run: Run, config: Config, path: Path, precision: str = "float32") -> Result:
    with drafting(path.parent) as draft:
        if run.result["kind"] == "prune":
            from .onnx_pruned import write_pruned  # This needs transformers.

            facts = write_pruned(run, config, draft / path.name, precision)
        else:
            lengths = config.eval_lengths
            facts = write_model(run.model(), lengths.window, lengths.segment, draft / path.name)
        files = sorted(str(path.with_name(file.name)) for file in draft.iterdir())
    return facts | {"files": files, "warnings": []}
