"""Writes a trained model for ONNX Runtime."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ...evaluate.runtime.files import PRIVATE
from ...supernet.convert.onnx import write_encoder_onnx, write_onnx
from ..config.schema import Config
from ..runs.run import Result, Run

_LONGEST = 256  # tokens in one call, unless the model's segments are longer


def export_onnx(run: Run, config: Config, path: Path) -> Result:
    lengths = config.eval_lengths
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a folder of its own until it is checked, because it names its data file.
    with TemporaryDirectory(prefix=PRIVATE, dir=path.parent) as folder:
        draft = Path(folder, path.name)
        if config.model.encoder:
            facts = write_encoder_onnx(run.model(), config.model.max_length, draft)
        else:
            facts = write_onnx(run.model(), lengths.window, max(_LONGEST, lengths.segment), draft)
        drafts = sorted(draft.parent.iterdir(), reverse=True)  # the graph last
        files = [str(file.replace(path.with_name(file.name))) for file in drafts]
    return facts | {"files": files[::-1]}
