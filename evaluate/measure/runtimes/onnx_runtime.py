"""ONNX Runtime on the CPU, with the graphs that `export --format onnx` writes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ....search_spaces import Architecture, InputError
from ....supernet import Model
from ....supernet.config import ModelConfig
from ...config import Lengths
from ...runtime.extras import require_installed
from .base import Runtime, Workload, in_rotation

# Exporting is slow, so each network keeps the session of its latest lengths and precision.
_sessions: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


class _Joined(NamedTuple):
    """A network whose graph is joined from traced blocks."""

    architecture: Architecture
    joiner: Callable[[Lengths], Any]


def require_libraries(purpose: str) -> None:
    for library in "onnx", "onnxscript", "onnxruntime":
        require_installed(library, "onnx", purpose)


class OnnxRuntime(Runtime):
    name = "onnxruntime"

    def require(self) -> None:
        require_libraries("The runtime onnxruntime")
        if self.settings.precision != "float32":
            raise InputError(f"The ONNX export is in float32, not in {self.settings.precision}.")

    def require_for_tasks(self) -> None:
        if self.settings.precision == "int8":
            require_libraries("The runtime onnxruntime")
        else:
            self.require()

    def forward(self, network: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        from ....supernet.convert.onnx_pretrained import run_session

        return partial(run_session, self._session(network, Lengths(batch_size=1, segment=1)))

    def objection(self, architecture: Architecture, model: ModelConfig) -> str | None:
        for spec in architecture:
            if not spec.kind.exportable(model):
                return f"'{spec}' ({spec.kind.name}) of this model cannot be exported to ONNX"
        return None

    def build_many(
        self, architectures: Sequence[Architecture], model: ModelConfig, vocabulary: int
    ) -> Iterator[Any]:
        from ....supernet.convert.onnx import longest_call
        from ....supernet.convert.onnx_joined import Joiner

        if model.encoder:
            return super().build_many(architectures, model, vocabulary)
        joiner = cache(lambda at: Joiner(model, vocabulary, at.window, longest_call(at.segment)))
        return (_Joined(each, joiner) for each in architectures)

    def call(self, network: Any, workload: Workload) -> Callable[[], object]:
        session = self._session(network, workload.lengths)
        inputs = [_inputs(session, lengths, workload.decoding) for lengths in workload.each]
        return in_rotation([partial(session.run, None, each) for each in inputs])

    def hardware(self) -> dict[str, Any]:
        return super().hardware() | {"runtime": f"onnxruntime {version('onnxruntime')}"}

    def _session(self, network: Any, lengths: Lengths) -> Any:
        if isinstance(network, _Joined):
            return self._open(network.joiner(lengths).join(network.architecture))
        # The graph of a transformers model is the same for all lengths.
        key = lengths if isinstance(network, Model) else None, self.settings.precision
        if network not in _sessions or _sessions[network][0] != key:
            with TemporaryDirectory() as folder:
                _write(network, lengths, key[1], path := Path(folder, "model.onnx"))
                _sessions[network] = key, self._open(path)
        return _sessions[network][1]

    def _open(self, graph: bytes | Path) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.hardware()["threads"]
        options.log_severity_level = 3
        # Otherwise one session's threads would go on spinning while the next is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _write(network: Any, lengths: Lengths, precision: str, path: Path) -> None:
    from ....supernet.convert.onnx import write_model

    if isinstance(network, Model):
        write_model(network, lengths.window, lengths.segment, path)
    else:
        from ....supernet.convert.onnx_pretrained import write_pretrained_onnx

        write_pretrained_onnx(network.model, "the model", path, precision)


def _inputs(session: Any, lengths: Lengths, decoding: bool) -> dict[str, np.ndarray]:
    """The inputs of every timed call, with a KV cache that is already full."""
    kept = lengths.window.memory if decoding else lengths.memory
    length = 1 if decoding else lengths.segment
    sizes = {"batch": lengths.batch_size, "length": length, "kept": kept}
    random, inputs = np.random.default_rng(0), {}

    def size(axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        shorter = axis.removeprefix("kept_of_")  # A window or a recurrent state keeps less.
        return min(kept, int(shorter)) if shorter.isdecimal() else sizes[axis]

    for graph_input in session.get_inputs():
        shape = list(map(size, graph_input.shape))
        if graph_input.type == "tensor(float)":
            inputs[graph_input.name] = random.standard_normal(shape, np.float32)
        else:
            value = {"position": kept, "token_type_ids": 0}.get(graph_input.name, 1)
            inputs[graph_input.name] = np.full(shape, value, np.int64)
    return inputs
