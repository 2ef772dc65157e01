"""The runtimes in which models are timed. A new one is a module here and an entry in `RUNTIMES`."""

from .base import Runtime, Workload
from .llama_cpp import LlamaCpp
from .onnx_runtime import OnnxRuntime
from .pytorch import PyTorch

RUNTIMES: dict[str, type[Runtime]] = {kind.name: kind for kind in (PyTorch, OnnxRuntime, LlamaCpp)}

__all__ = ["RUNTIMES", "Runtime", "Workload"]
