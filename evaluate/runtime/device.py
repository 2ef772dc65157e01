"""The device to run on, and a record of the machine for stored results."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ...search_spaces import InputError
from .launch import launched_rank


def pick_device(name: str) -> torch.device:
    """Under torchrun, "auto" and "cuda" give each rank of a node a GPU of its own."""
    launched = launched_rank() is not None
    if name == "auto":
        on_mps = torch.backends.mps.is_available() and not launched  # Gloo has no MPS tensors.
        name = "cuda" if torch.cuda.is_available() else "mps" if on_mps else "cpu"
    if name == "cuda" and launched:
        name = f"cuda:{os.getenv('LOCAL_RANK', '0')}"
    kind, _, index = name.partition(":")
    if kind == "mps":
        present = torch.backends.mps.is_available()
    else:
        present = kind == "cpu" or int(index or 0) < torch.cuda.device_count()
    if not present:
        raise InputError(f"PyTorch finds no device '{name}' on this machine. Use --device cpu.")
    if index:
        torch.cuda.set_device(int(index))  # Seeds, timers and NCCL all act on the current device.
    return torch.device(name)


def hardware(device: torch.device, precision: str = "float32") -> dict[str, Any]:
    """The hardware and library settings that a timing depends on."""
    return {
        "device": device.type,
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "dtype": precision,
        "torch": str(torch.__version__),
    }


def versions() -> dict[str, str]:
    libraries = "parsearch", "torch", "numpy", "tokenizers", "safetensors"
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
