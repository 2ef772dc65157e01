"""One block's time and memory from 512 to 8,192 tokens, beside fused full attention.

python -m parsearch.experiments.benchmarks.block_scaling --out FILE
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ...evaluate.measure.latency import TensorBytes
from ...supernet import Model, ModelConfig, for_inference
from .harness import Calls, Record, main, side_by_side

LENGTHS = 512, 1024, 2048, 4096, 8192
_SHAPE: Record = {"d_model": 128, "n_heads": 2}
_ROUNDS = 3
_BOTH = ["s", "w[size=128]", "t[stride={root}]", "t[pattern=fixed,stride={root}]"]
_BOTH += ["h[buckets={buckets},chunk=32]"]
_ENCODERS = [*_BOTH, "w[size=128,globals=8]", "l[rank=128]", "e[radius=64,globals=32]"]


def _call(block: str, length: int, encoder: bool, device: torch.device) -> Callable[[], object]:
    """The block with its norm and projections, on one row."""
    config = ModelConfig(encoder=encoder, max_length=length, final_norm=False, **_SHAPE)
    spelled = block.format(root=round(math.sqrt(length)), buckets=length // 32)
    model = for_inference(Model(spelled, config, 1).to(device))
    x = torch.randn(1, length, config.d_model, device=device)
    return torch.inference_mode()(partial(model.transform, x))


def _peak_bytes(call: Callable[[], object]) -> int:
    with TensorBytes() as tensors:  # With the tiles, which a first call builds and keeps.
        call()
    return tensors.peak


def scaling(blocks: list[str], encoder: bool, arguments: argparse.Namespace) -> Record:
    """`exponent` is that of the length, fitted over the three longest."""
    rows: Record = {block: {"median_ms": [], "peak_bytes": []} for block in blocks}
    for length in LENGTHS:

        def build(seed: int, length: int = length) -> Calls:
            return {block: _call(block, length, encoder, arguments.device) for block in blocks}

        peaks = {block: _peak_bytes(call) for block, call in build(0).items()}
        for block, timed in side_by_side(build, _ROUNDS, arguments.device)["rows"].items():
            rows[block]["median_ms"].append(timed["median_ms"])
            rows[block]["peak_bytes"].append(peaks[block])
            rows[block]["speed_up_by_seed"] = timed["speed_up_by_seed"]  # The longest one's stays.
    for row in rows.values():
        for key in "median_ms", "peak_bytes":
            row[f"{key}_exponent"] = np.polyfit(np.log(LENGTHS[-3:]), np.log(row[key][-3:]), 1)[0]
    return {"lengths": LENGTHS, "rows": rows}


def experts(arguments: argparse.Namespace) -> Record:
    """Two experts of half the width do the arithmetic of `f`, however many there are."""
    blocks = ["f", *(f"m[experts={count}]" for count in (4, 16, 64))]
    return side_by_side(
        lambda seed: {
            block: _call(block, LENGTHS[-1], False, arguments.device) for block in blocks
        },
        _ROUNDS,
        arguments.device,
    )


if __name__ == "__main__":
    parts = {
        "decoder": partial(scaling, _BOTH, False),
        "encoder": partial(scaling, _ENCODERS, True),
    }
    main({**parts, "experts": experts}, __doc__)
