"""Large float32 matrix products on the CPU, by oneDNN.

PyTorch gives them to MKL, which takes up to three times as long on AMD's processors with AVX-512.
Without AVX-512 it is as fast on large products, and looking at every operation only costs time.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_LEAST_SIDE, _LEAST_MATRIX = 16, 2**16
_aten = torch.ops.aten


def fast_products(device: torch.device) -> AbstractContextManager:
    """Use oneDNN, in backward passes too. Time nothing inside it: users' models run without."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    pays = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDnn() if has_both and pays else nullcontext()


def usual_products() -> AbstractContextManager:
    """Suspends `fast_products`, which slows every small operation, where it has nothing to gain."""
    return _disable_current_modes()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _OneDnn(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is _aten.linear.default and _pays(*args[:2]):
            return _product(*args, **kwargs)
        if function in (_aten.mm.default, _aten.matmul.default) and _pays(*args):
            return _product(args[0], args[1].T)
        if function is _aten.addmm.default and not kwargs and _pays(*args[1:]):
            return _product(args[1], args[2].T).add_(args[0])
        if function is _aten.addmm_.default and not kwargs and _pays(*args[1:]):
            return args[0].add_(_product(args[1], args[2].T))
        return function(*args, **kwargs)


def _pays(rows: Tensor, matrix: Tensor) -> bool:
    return (
        rows.dtype == matrix.dtype == torch.float32
        and rows.is_cpu
        and rows.ndim >= matrix.ndim == 2
        and matrix.numel() >= _LEAST_MATRIX
        and min(*matrix.shape, rows.numel() // rows.shape[-1]) >= _LEAST_SIDE
        and (matrix.is_contiguous() or matrix.T.is_contiguous())
    )
