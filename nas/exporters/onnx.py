"""`export --format onnx`."""

from pathlib import Path

from ...evaluate.measure.runtimes.onnx_runtime import OnnxRuntime
from ...search_spaces import Architecture, InputError
from ...supernet.convert.onnx import write_model
from ..config.loading import load_config
from ..models import TrainedModel
from ..runs.outputs import input_files, is_marked, require_output
from ..runs.run import Result, Run
from .common import drafting, output_file, require_float32


def write(run: Run, out: str | Path | None, precision: str | None) -> Result:
    config, in_int8 = run.config(), False
    if run.kind == "prune" and run.result.task:
        asked = load_config(config, {"eval.precision": precision} if precision else {})
        in_int8 = asked.eval.precision == "int8"
    if not in_int8:
        require_float32("ONNX", precision)
    path = output_file(run, out, "ONNX", ".onnx")
    # Large weights go into a second file, which is ours if the graph beside it is.
    require_output(path.with_name(f"{path.name}.data"), input_files(config), named=is_marked(path))
    architecture = Architecture(run.result.architecture)
    if reason := OnnxRuntime(config.eval, "cpu").objection(architecture, config.model):
        raise InputError(f"{reason}. A search with --runtime onnxruntime leaves such blocks out.")

    with drafting(path.parent) as draft:
        if run.kind == "prune":
            from .onnx_pruned import write_pruned  # This needs transformers.

            facts = write_pruned(run, config, draft / path.name, in_int8)
        else:
            model, lengths = TrainedModel(run).read(), config.eval_lengths
            facts = write_model(model, lengths.window, lengths.segment, draft / path.name)
        files = sorted(str(path.with_name(file.name)) for file in draft.iterdir())
    return facts | {"files": files, "text": "\n".join(files), "warnings": []}
