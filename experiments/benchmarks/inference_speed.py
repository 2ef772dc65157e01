"""How fast inference is, and what lower precision costs. Run it on a quiet machine.

python -m parsearch.experiments.benchmarks.inference_speed --data CORPUS --out FILE
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from x_transformers import AutoregressiveWrapper

from ... import nas
from ...evaluate.measure.latency import Segments
from ...evaluate.measure.memory import measure_size
from ...evaluate.streams import Inference, continue_tokens
from ...search_spaces import Architecture, Span
from ...supernet import Memory, Model, ModelConfig, for_inference
from ...supernet.inference import Replay
from .harness import SEEDS, Calls, Record, main, side_by_side
from .rival import VOCABULARY, x_transformer

PAPER = {"baseline": "(sf)x16", "sandwich": "(s)x6(sf)x10(f)x6", "PAR": "(sfff)x6(f)x8"}
_DECODED = 256


def _sublayers(model: Model, span: Span, x: torch.Tensor, cached: bool) -> Callable[[], object]:
    """One segment behind a full memory, without embedding and head."""
    memory = Memory(span, cached)
    step = torch.inference_mode()(partial(model.transform, x.to(model.embedding.tables[0]), memory))
    while memory.seen < span.memory:
        step()
    return step


def base(arguments: Namespace, variants: bool = False) -> Record:
    config, device = nas.load_config("wt103-base"), arguments.device
    lengths, shape = config.profile_lengths, config.model
    architecture, span = Architecture(PAPER["baseline"]), lengths.span

    def build(seed: int) -> Calls:
        model = Model(architecture, shape, 2).to(device).eval()
        x = torch.randn(1, lengths.segment, shape.d_model)
        calls = {
            "no cache": _sublayers(model, span, x, cached=False),
            "default": _sublayers(model, span, x, cached=True),
        }
        if not variants:
            return calls
        calls["bfloat16"] = _sublayers(for_inference(model, "bfloat16"), span, x, cached=True)
        if device.type == "cpu":
            calls["int8"] = _sublayers(for_inference(model, "int8"), span, x, cached=True)
        return calls | {"compiled": _compiled(model, span, x.to(device))}

    cached = lengths.segment * measure_size(architecture, shape, 2, lengths).flops
    again = 16 * 2 * shape.d_model**2 * (2 * lengths.memory + lengths.keys)
    flops = {"default": cached, "no cache": cached + again}
    return side_by_side(build, 10 if variants else 20, device, flops, SEEDS[: 1 if variants else 3])


def _compiled(model: Model, span: Span, x: torch.Tensor) -> Callable[[], object]:
    """The compiler needs fixed shapes and addresses, as a CUDA graph does."""
    memory = Memory(span, cached=True)
    with torch.no_grad():
        while memory.seen < span.memory:
            model.transform(x, memory)
    replay = Replay(model, memory, model.default_route(), x)
    return torch.no_grad()(torch.compile(replay.step, dynamic=False))


def decoding(arguments: Namespace) -> Record:
    config, device = ModelConfig(d_model=256, n_heads=4), arguments.device
    architecture, prompt = Architecture("(sf)x6"), torch.tensor([1])

    def build(seed: int) -> Calls:
        model = Model(architecture, config, VOCABULARY).to(device)
        rival = AutoregressiveWrapper(x_transformer(architecture, config)).to(device).eval()

        def ours(prepared: Model) -> object:
            stream = Inference().stream(prepared, Span(_DECODED, same_length=True))
            return list(
                islice(continue_tokens(stream.next_token, prompt, seed, temperature=0), _DECODED)
            )

        start = prompt[None].to(device)
        return {
            "x-transformers": lambda: rival.generate(
                start, _DECODED, temperature=0.0, cache_kv=True
            ),
            "parsearch": partial(ours, for_inference(model)),
        }

    halfway = nas.Config().eval_lengths.model_copy(update={"segment": _DECODED // 2})
    flops = _DECODED * measure_size(architecture, config, VOCABULARY, halfway).flops
    return side_by_side(build, 3, device, dict.fromkeys(["x-transformers", "parsearch"], flops))


def paper(arguments: Namespace) -> Record:
    """The whole Base model with its loss, as the paper times it."""
    config, device = nas.load_config("wt103-base"), arguments.device
    architectures, vocabulary = [Architecture(a) for a in PAPER.values()], config.model.vocabulary
    untrained = (Model(each, config.model, vocabulary or 0).worst_case() for each in architectures)
    models = [Inference().prepare(model.to(device)) for model in untrained]
    paths = {"no cache": Inference(cached=False), "cache": Inference()}

    def build(memory: int, seed: int) -> Calls:
        lengths, calls = config.profile_lengths.model_copy(update={"memory": memory}), {}
        for path, inference in paths.items():
            for name, model in zip(PAPER, models, strict=True):
                calls[f"{name}, {path}"] = Segments(model, lengths, inference)
        return calls

    return {
        f"memory {memory}": side_by_side(partial(build, memory), rounds, device, seeds=(0,))
        for memory, rounds in ((640, 20), (4096, 8))
    }


def precision(arguments: Namespace) -> Record:
    """The change in the validation loss of trained `tiny` models, in nats a token."""
    changes: dict[str, list[float]] = {"float32 loss": [], "bfloat16": [], "int8": []}
    settings = {"data.source": arguments.data, "device": str(arguments.device)}
    for seed in SEEDS:
        with TemporaryDirectory() as folder:
            trained = nas.train("(sf)x6", "tiny", settings | {"seed": seed}, out=Path(folder))
            changes["float32 loss"].append(trained["loss"])
            for name in "bfloat16", "int8":
                lower = {"eval.precision": name} | ({"device": "cpu"} if name == "int8" else {})
                changes[name].append(nas.evaluate(folder, lower)["loss_change"])
    return {name: {"mean": np.mean(values), "by_seed": values} for name, values in changes.items()}


if __name__ == "__main__":
    variants = partial(base, variants=True)
    main(
        {
            "base": base,
            "variants": variants,
            "decoding": decoding,
            "paper": paper,
            "precision": precision,
        },
        __doc__,
    )
