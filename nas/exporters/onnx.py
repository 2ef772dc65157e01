"""`export --format onnx`."""

from pathlib import Path

from ...evaluate.data.tokenization.definitions import as_definition
from ...evaluate.data.tokenization.palette import Palette
from ...evaluate.measure.runtimes.onnx_runtime import OnnxRuntime
from ...evaluate.tasks.translate.task import longest_translation
from ...search_spaces import Architecture, InputError
from ...supernet.convert.onnx import longest_call, write_model, write_onnx
from ...supernet.convert.onnx_tasks import encoder_file, write_translator, write_whole_images
from ..config.loading import load_config
from ..config.schema import Config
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
    for graph in [path, encoder_file(path)][: 1 + config.model.encoder_decoder]:
        # Large weights go into a second file, which is ours if the graph beside it is.
        require_output(
            graph.with_name(f"{graph.name}.data"), input_files(config), named=is_marked(graph)
        )
        require_output(graph, input_files(config), named=out is not None and graph == path)
    architecture = Architecture(run.result.architecture)
    reason = OnnxRuntime(config.eval, "cpu").objection(architecture, config.model)
    if reason and not config.task_kind.tuned_as:
        how = " A search with --runtime onnxruntime leaves such blocks out."
        raise InputError(f"{reason}.{how if config.task_kind.portable else ''}")

    with drafting(path.parent) as draft:
        if run.kind == "prune":
            from .onnx_pruned import write_pruned  # This needs transformers.

            facts = write_pruned(run, config, draft / path.name, in_int8)
        else:
            facts = _write_trained(TrainedModel(run), config, draft / path.name, not reason)
        files = [str(path.with_name(file.name)) for file in draft.iterdir()]
    files.sort(key=lambda file: (file != str(path), file))
    return facts | {"files": files, "text": "\n".join(files), "warnings": []}


def _write_trained(saved: TrainedModel, config: Config, path: Path, has_cache: bool) -> Result:
    """`has_cache` says whether a graph can hold the caches of all its blocks."""
    model, lengths, tokenizer = saved.read(), config.eval_lengths, saved.tokenizer
    facts: Result = {"architecture": str(model.architecture)}
    longest = longest_call(lengths.segment)
    if config.model.encoder_decoder:
        task = saved.task(config)
        facts |= {"start": task.start, "end": task.end, "tokenizer": as_definition(tokenizer)}
        facts |= {"longest": longest, "window": longest_translation(longest) + 1}
        return write_translator(model, facts, path) | {"tokenizer": tokenizer.kind}
    if not isinstance(tokenizer, Palette):
        return write_model(model, lengths.window, lengths.segment, path)
    facts |= {"palette": tokenizer.colours.tolist(), "side": tokenizer.side}
    if config.task_kind.finetunes:
        return write_whole_images(model, facts | {"labels": [*saved.task(config).labels]}, path)
    if has_cache:
        return write_onnx(model, lengths.window, longest, path, **facts, start=tokenizer.size)
    return write_whole_images(model, facts, path)
