"""What compiling leaves of a step, in counts: graphs, operations, and waits for the device.

python -m parsearch.experiments.benchmarks.compiled_step --out FILE
"""

from argparse import Namespace
from collections import Counter
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.compilers import nop
from torch._inductor import config as inductor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ... import nas
from ...evaluate.training.compile import Compiled
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.trainer import Trainer
from ...search_spaces import Block, Context
from ...supernet import Model
from .harness import Record, main

_WAITS = "_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select"


def graphs(arguments: Namespace) -> Record:
    """A whole search with `modern`. Its graphs are traced as usual, and run without Inductor."""
    compiled: Counter[str] = Counter()
    blocks: set[tuple[str, int, str]] = set()
    real, run = torch.compile, Compiled.block

    def counting(kind: str) -> Any:
        def count(graph: Any, inputs: Any) -> Any:
            compiled[kind] += 1
            return nop(graph, inputs)

        return count

    def noting(self: Compiled, block: Block, x: torch.Tensor, context: Context) -> Any:
        reads = "reads" if block.reads_scores and context.carried is not None else ""
        writes = "writes" if block.writes_scores and context.scores_wanted else ""
        options = block.options.model_dump(exclude_defaults=True)
        if not block.skips:
            blocks.add((f"{block.letter}{options or ''}", x.shape[2], f"{reads} {writes}".strip()))
        return run(self, block, x, context)

    backend = aot_autograd(fw_compiler=counting("forward"), bw_compiler=counting("backward"))
    settings = {"train.compile": True, "workers": 1, "device": str(arguments.device)}
    counters.clear()
    with (
        patch("torch.compile", lambda f, **options: real(f, backend=backend, **options)),
        patch.object(Compiled, "block", noting),
        TemporaryDirectory() as folder,
    ):
        nas.search("modern", settings | {"data.source": arguments.data}, out=folder)
    return {
        **compiled,
        "graph_breaks": sum(counters["graph_break"].values()),
        "widths": sorted({width for _, width, _ in blocks}),
        "blocks_by_width": len({(name, width) for name, width, _ in blocks}),
        "blocks_by_width_and_scores": len(blocks),
        "with_scores": sorted(filter(lambda block: block[2], blocks)),
    }


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "aten":
            self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def operations(_: Namespace) -> Record:
    """A step of `modern-125m` on a CPU, in four micro-batches. Views and the optimizer count.

    The eager step has 16 rows of 1,024 in each, as fake tensors. The compiled one must really run,
    and so has one row of 128: its count does not depend on that.
    """

    def stepped(recipe: Record) -> Trainer:
        config = nas.load_config("modern-125m", {"train": recipe | {"accumulation": 4}})
        model = Model("(sf)x16", config.model, 32768)
        trainer = Trainer(model, TextBatches(np.zeros(10**5, int), config.train, 0))
        trainer.step()
        return trainer

    counters.clear()
    with inductor.patch({"cpp.enable_kernel_profile": True}):
        trainer = stepped({"batch_size": 4, "segment": 128, "compile": True})
        with _Counting() as compiled, torch.profiler.profile() as profile:
            trainer.step()
    kernels = sum("cpp_fused" in event.name for event in profile.events())
    assert trainer.compiled and trainer.compiled.whole and kernels
    with FakeTensorMode(allow_non_fake_inputs=True):
        trainer = stepped({"batch_size": 64, "compile": False})
        with _Counting() as eager:
            trainer.step()
    return {
        "eager": eager.calls.total(),
        "compiled": compiled.calls.total() + kernels,
        "generated_kernels": kernels,
        "share": (compiled.calls.total() + kernels) / eager.calls.total(),
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "waits": sum(compiled.calls[name] for name in _WAITS),
    }


if __name__ == "__main__":
    main({"graphs": graphs, "operations": operations}, __doc__)
