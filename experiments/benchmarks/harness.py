"""What the speed and scale benchmarks share: ratios over seeds, and their command line."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...evaluate.measure.latency import Timing, time_in_turn
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.device import hardware, pick_device
from ...evaluate.runtime.files import write_text

SEEDS = 0, 1, 2
_SIDE = 1536  # of the square product that gives the machine's rate

Record = dict[str, Any]
Calls = Mapping[str, Callable[[], object]]


def side_by_side(
    build: Callable[[int], Calls],
    rounds: int,
    device: torch.device,
    flops: Mapping[str, float] | None = None,
    seeds: tuple[int, ...] = SEEDS,
) -> Record:
    """Times the calls that `build` makes from each seed in turn, against the first of them.

    A large matrix product runs in every round too. `rate_share` is how much of its rate a call
    reaches, given that call's `flops`.
    """
    square, samples = torch.randn(_SIDE, _SIDE, device=device), []
    for seed in seeds:
        torch.manual_seed(seed)
        calls = build(seed)
        timings = time_in_turn([*calls.values(), lambda: square @ square], rounds, device)
        samples.append([timing.samples_ms for timing in timings])
        names = list(calls)
        del calls
    *times, product = np.swapaxes(samples, 0, 1)  # each (seeds, rounds)
    rate, rows = 2 * _SIDE**3 / product, {}
    for name, own in zip(names, times, strict=True):
        ratios, timing = times[0] / own, Timing(own.ravel())
        rows[name] = {
            "median_ms": timing.median_ms,
            "spread": timing.spread,
            "speed_up": float(np.median(ratios)),
            "speed_up_by_seed": np.median(ratios, 1).tolist(),
            "speed_up_quartiles": np.percentile(ratios, [25, 75]).tolist(),
        }
        if flops and name in flops:
            rows[name]["rate_share"] = float(np.median(flops[name] / own / rate))
    return {"product_gflops": float(np.median(rate)) / 1e6, "rows": rows}


def main(
    parts: Mapping[str, Callable[[argparse.Namespace], Record]], description: str | None
) -> None:
    """Runs the parts that are asked for, and puts each into the JSON file as it ends."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--data", help="the corpus, for the parts that train; default: built in")
    parser.add_argument("--device", type=pick_device, default="cpu")
    parser.add_argument(
        "--default-allocator", action="store_true", help="as in a script, not as in the commands"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    if not arguments.default_allocator:
        keep_freed_memory()
    for name in arguments.parts or parts:
        found = parts[name](arguments)
        found.setdefault("hardware", hardware(arguments.device))
        key = f"{name}, default allocator" if arguments.default_allocator else name
        add_result(arguments.out, key, found)
        print(name, json.dumps(found), flush=True)


def add_result(path: Path, name: str, found: Record) -> None:
    """Add `found` to the results in the file, with five significant digits."""
    results = json.loads(path.read_text()) if path.exists() else {}
    text = json.dumps(results | {name: found})
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
    write_text(path, json.dumps(rounded, indent=1) + "\n")
