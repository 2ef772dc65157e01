"""A whole training step as one CUDA graph, for models whose kernels take less than their launches.

The graph holds both passes, the clipping and the optimizer. It reads its batch and its learning
rates from tensors that stay in place. Each graph has a stream of its own, so that the steps of
several models run on the card at once.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...search_spaces.kernels import first_error, has_triton
from ...search_spaces.transfer import to_device
from ...supernet.network import Network
from ..runtime.progress import warn
from .compile import step_flops
from .dataloader import Batches, MicroBatch, TextBatches

Update = Callable[[list[MicroBatch]], Tensor]  # one step on a batch, which returns its loss

_WARM_UP = 2  # ordinary steps, in which kernels are compiled and the optimizer makes its state
_MOST_FLOPS = 1e13  # of a step. That is 25 ms or more of an H100, in which the host keeps ahead.


def is_worth_capturing(network: Network, batches: Batches) -> bool:
    """Whether the step is small, and the same kernels every time, with nothing from the host."""
    if not has_triton(network.device):
        return False
    recipe, config = batches.recipe, network.config
    plain_text = type(batches) is TextBatches and len(recipe.phases) == 1 and not recipe.memory
    # Dropout is seeded on the host, and activation checkpointing reads that state.
    random = config.dropout or config.attention_dropout or recipe.activation_checkpointing
    # float16's scaler decides on the host whether to skip a step.
    fixed_update = recipe.optimizer in ("adamw", "adam", "muon") and recipe.precision != "float16"
    fixed_route = not network.routes_vary and all(b.static for b in network.each_block())
    is_fixed = plain_text and fixed_route and fixed_update and not (random or config.cutoffs)
    return is_fixed and step_flops(network, recipe) <= _MOST_FLOPS


class GraphedStep:
    """Runs a few ordinary steps, then captures one. If that fails, the rest are ordinary too."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer, self.device = optimizer, device
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[MicroBatch] = []
        self.loss = torch.empty(0)
        self.calls = 0
        self.is_running = False  # from `launch` until `join`

    def __call__(self, update: Update, micro_batches: list[MicroBatch]) -> Tensor:
        if self.calls == _WARM_UP:
            self._capture(update, micro_batches)
        self.calls += 1
        if self.graph:
            self.launch(micro_batches)
            return self.join()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # cuBLAS sets itself up for each stream.
            self.loss = update(micro_batches)
        return self.join()

    def launch(self, micro_batches: list[MicroBatch]) -> None:
        """Start the captured step. Work on other streams does not wait for it until `join`."""
        assert self.graph
        for (fixed, *_), (batch, *_) in zip(self.inputs, micro_batches, strict=True):
            fixed.tokens.copy_(to_device(batch.tokens, self.device))
            fixed.targets.copy_(to_device(batch.targets, self.device))
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.graph.replay()
        self.is_running = True

    def join(self) -> Tensor:
        """The step's loss. The device orders later work behind the step, and the host goes on."""
        torch.cuda.current_stream().wait_stream(self.stream)
        self.is_running = False
        return self.loss.clone()

    def _capture(self, update: Update, micro_batches: list[MicroBatch]) -> None:
        self.inputs = [self._in_place(micro_batch) for micro_batch in micro_batches]
        for group in self.optimizer.param_groups:
            group["lr"] = torch.tensor(float(group["lr"]), device=self.device)
            group["capturable"] = True
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):
                self.loss = update(self.inputs)  # Nothing runs during the capture.
            self.graph = graph
        except RuntimeError as error:
            self.optimizer.zero_grad()
            warn(f"A CUDA graph failed, so the training goes on without: {first_error(error)}.")
        finally:
            for group in self.optimizer.param_groups:
                group["capturable"] = False  # It warns of every step outside a graph.

    def _in_place(self, micro_batch: MicroBatch) -> MicroBatch:
        batch = micro_batch.batch
        tokens, targets = (
            part.to(self.device, copy=True).contiguous() for part in (batch.tokens, batch.targets)
        )
        return micro_batch._replace(batch=replace(batch, tokens=tokens, targets=targets))
