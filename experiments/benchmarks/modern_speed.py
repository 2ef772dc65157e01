"""How fast the current decoder, its mixers and Muon are. Run it on a quiet machine.

python -m parsearch.experiments.benchmarks.modern_speed --out FILE
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from ... import nas
from ...evaluate.measure.latency import TensorBytes
from ...evaluate.streams import Stream
from ...evaluate.training.dataloader import TextBatches
from ...evaluate.training.muon import Float32Muon
from ...evaluate.training.trainer import Trainer
from ...nas.config.schema import Config
from ...search_spaces import Span
from ...supernet import Model, ModelConfig, for_inference
from .harness import Calls, Record, main, side_by_side
from .qwen3 import Qwen3Step

LENGTHS = 1024, 2048, 5120, 10240
_VOCABULARY = 65
_TEXT = np.random.default_rng(0).integers(_VOCABULARY, size=200_000)


def _modern(width: int, head_width: int = 32) -> Config:
    # At full rates and on random text, transformers' model gets subnormal numbers, which are slow.
    train = {"lr": 1e-4, "muon_lr": 1e-4}
    model = {"d_model": width, "n_heads": width // head_width}
    return nas.load_config("modern", {"model": model, "train": train})


def step(arguments: Namespace, width: int, rounds: int) -> Record:
    """A training step of `(sf)x6` on 16 × 64 tokens."""
    config, device = _modern(width), arguments.device

    def build(seed: int) -> Calls:
        batches = TextBatches(_TEXT, config.train, seed)
        theirs = partial(Qwen3Step, config.model, 6, _VOCABULARY, batches, device)

        def ours(compile: bool) -> Callable[[], object]:
            recipe = config.train.model_copy(update={"compile": compile})
            model = Model("(sf)x6", config.model, _VOCABULARY).to(device)
            return Trainer(model, TextBatches(_TEXT, recipe, seed)).step

        return {
            "transformers": theirs(fused=True),
            "transformers, Muon on its own matrices": theirs(fused=False),
            "parsearch": ours(False),
            "parsearch, compiled": ours(True),
        }

    return side_by_side(build, rounds, device)


def muon(arguments: Namespace) -> Record:
    """The optimizer's step alone, on the matrices of one `sf`."""

    def stepping(kind: type[torch.optim.Muon], width: int) -> Callable[[], None]:
        model = Model("sf", _modern(width).model, _VOCABULARY).to(arguments.device)
        matrices = [matrix for block in model.each_block() for matrix in block.matrices()]
        optimizer, gradients = kind(matrices), list(map(torch.randn_like, matrices))

        def call() -> None:
            for matrix, gradient in zip(matrices, gradients, strict=True):
                matrix.grad = gradient.clone()
            optimizer.step()

        return call

    def build(width: int, seed: int) -> Calls:
        kinds = {"PyTorch's": torch.optim.Muon, "float32": Float32Muon}
        return {name: stepping(kind, width) for name, kind in kinds.items()}

    return {str(w): side_by_side(partial(build, w), 3, arguments.device) for w in (64, 256)}


def _backward(layer: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], None]:
    x = x.detach().requires_grad_()
    return lambda: layer(x).backward(x.detach())


def _block(block: str, shape: ModelConfig, device: torch.device) -> Model:
    """With its norm and residual connection."""
    return Model(block, shape.model_copy(update={"final_norm": False}), _VOCABULARY).to(device)


def delta_net(arguments: Namespace) -> Record:
    """Forward and backward on one row of 1,024 tokens. Ours has a norm and a residual too."""
    device = arguments.device

    def build(shape: ModelConfig, seed: int) -> Calls:
        config = Qwen3_5TextConfig(
            hidden_size=shape.d_model,
            linear_num_value_heads=shape.n_heads,
            linear_num_key_heads=shape.n_heads,
            linear_key_head_dim=shape.head_width,
            linear_value_head_dim=shape.head_width,
        )
        theirs, ours = Qwen3_5GatedDeltaNet(config, 0).to(device), _block("d", shape, device)
        # With equal rates of decay. Its own are so fast that they make slow, subnormal numbers.
        theirs.dt_bias, theirs.A_log = ours.blocks[0].step_bias, ours.blocks[0].log_rate
        x = torch.randn(1, 1024, shape.d_model, device=device)
        return {"transformers": _backward(theirs, x), "parsearch": _backward(ours.transform, x)}

    return {
        f"width {width}, heads of {head}": side_by_side(
            partial(build, _modern(width, head).model), 8, device
        )
        for width, head in ((64, 32), (256, 64), (512, 128))
    }


def scaling(arguments: Namespace) -> Record:
    """One block of width 128 on one row. An exponent is that of the length."""
    device, shape = arguments.device, _modern(128).model
    cases = {f"{block} {length}": (block, length) for block, length in product("cds", LENGTHS)}

    def training(block: str, length: int) -> Callable[[], None]:
        x = torch.randn(1, length, shape.d_model, device=device)
        return _backward(_block(block, shape, device).transform, x)

    def decoding(block: str, length: int) -> Callable[[], object]:
        stream = Stream(for_inference(_block(block, shape, device)), Span(length, same_length=True))
        tokens = torch.randint(_VOCABULARY, (1, length))
        for segment in tokens.split(256, 1):
            stream.hidden(segment)
        return partial(stream.hidden, tokens[:, :1])

    def times(make: Callable[[str, int], Callable[[], object]], rounds: int) -> list[float]:
        timings = side_by_side(lambda _: {k: make(*cases[k]) for k in cases}, rounds, device)
        return [row["median_ms"] for row in timings["rows"].values()]

    def peak(block: str, length: int) -> int:
        call = training(block, length)
        with TensorBytes() as tensors:
            call()
        return tensors.peak

    figures: Record = {
        "training_ms": times(training, 2),
        "decoding_ms": times(decoding, 30),
        "training_bytes": [peak(*case) for case in cases.values()],
    }
    rows: Record = {block: {} for block in "cds"}
    for name, values in figures.items():
        for row, by_length in zip(rows.values(), np.reshape(values, (3, -1)), strict=True):
            row[name] = by_length.tolist()
            row[f"{name}_exponent"] = np.polyfit(np.log(LENGTHS), np.log(by_length), 1)[0]
    return {"lengths": LENGTHS, "rows": rows}


if __name__ == "__main__":
    parts: dict[str, Callable[[Namespace], Record]] = {
        "narrow": partial(step, width=64, rounds=40),
        "wide": partial(step, width=256, rounds=12),
        "muon": muon,
        "delta-net": delta_net,
        "scaling": scaling,
    }
    main(parts, __doc__)
