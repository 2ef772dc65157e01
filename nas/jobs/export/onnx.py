"""`export --format onnx`."""

from pathlib import Path

from ....supernet.convert.onnx import write_model
from ...config.schema import Config
from ...runs.run import Result, Run
from .common import drafting, load_pruned


def export_onnx(run: Run, config: Config, path: Path) -> Result:
    with drafting(path.parent) as draft:
        if run.result["kind"] == "prune":
            from ....supernet.convert.onnx_pretrained import write_pretrained_onnx

            model, name = load_pruned(run.folder)[0], run.result["architecture"]
            facts = write_pretrained_onnx(model, name, draft / path.name)
        else:
            lengths = config.eval_lengths
            facts = write_model(run.model(), lengths.window, lengths.segment, draft / path.name)
        files = sorted(str(path.with_name(file.name)) for file in draft.iterdir())
    return facts | {"files": files, "warnings": []}
