"""A pruned model's ONNX graph. With a task, it is checked against the model's own library."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ...evaluate.tasks.classify.data import Example
from ...evaluate.tasks.embed import Embeddings
from ...evaluate.tasks.pretrained.base import EncoderTask, Row, stacked
from ...evaluate.tasks.pretrained.library import require_same_outputs
from ...evaluate.tasks.span.data import Question
from ...evaluate.tasks.tag.data import Sentence
from ...supernet.convert.onnx_pretrained import quantize, run_session, write_pretrained_onnx
from ...supernet.pretrained.network import PretrainedNetwork
from ..config.schema import Config
from ..pruning.task_metrics import open_task
from ..runs.run import Result, Run
from .common import SAMPLE, load_in_float32


def write_pruned(run: Run, config: Config, path: Path, in_int8: bool) -> Result:
    (model, tokenizer), name = load_in_float32(run.folder), run.result.architecture
    if not run.result.task:
        return write_pretrained_onnx(model, name, path)
    task = open_task(str(run.folder), model.config, tokenizer, config)
    # A graph is not told the prompt's length, so it cannot leave the prompt out of its pooling.
    pooled = task if isinstance(task, Embeddings) and task.sentence_model.includes_prompt else None
    facts = write_pretrained_onnx(model, name, path, pooling=pooled.pooling if pooled else None)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = partial(_vectors, session) if pooled else partial(_outputs, task, session)
    examples = _examples(run.result.task, tokenizer)
    require_same_outputs(task, task, PretrainedNetwork(model), examples, "the graph", outputs)
    if in_int8:
        quantize(path)
    return facts | {"precision": "int8" if in_int8 else "float32"}


def _outputs(task: EncoderTask, session: Any, rows: list[Row]) -> list[np.ndarray]:
    return task.run(partial(run_session, session), rows, shown=False)


def _vectors(session: Any, rows: list[Row]) -> list[np.ndarray]:
    vectors = (run_session(session, stacked(rows, [k])[0], pooled=True) for k in range(len(rows)))
    return [vector[0].numpy() for vector in vectors]


def _examples(task: str, tokenizer: Any) -> list[Any]:
    """Sample inputs for the check, since a run stores none of the user's texts."""
    known = tokenizer.decode(np.setdiff1d(range(len(tokenizer)), tokenizer.all_special_ids)[:4])
    lines = [f"{line.strip()} {known}".strip() for line in SAMPLE.splitlines() if line.strip()]
    pairs = list(pairwise(lines))
    if task == "tag":
        return [Sentence(str(k), tuple(line.split())) for k, line in enumerate(lines)]
    if task == "span":
        return [Question(str(k), *pair) for k, pair in enumerate(pairs)]
    return [Example(str(k), pair) for k, pair in enumerate(pairs)]
