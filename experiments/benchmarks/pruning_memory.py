"""The peak memory of `prune`, from loading to the check of what it saved. For Linux.

    python -m parsearch.experiments.benchmarks.pruning_memory --data CORPUS --out FILE

The models have random weights, stored in bfloat16. For `narrow` it has TinyLlama's sizes. For
`sliding` it is small, so that anything quadratic in the context would show.
"""

import json
import resource
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ... import nas
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.device import hardware
from ...nas.commands import prune as _  # noqa: F401 (Its libraries are no part of the peak.)
from ...nas.models.pruned import compute_dtype
from ...nas.pruning.memory import pruning_footprint
from ...supernet.pretrained import loading
from .harness import Record, main

_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000}
# Fewer windows and steps than by default, in batches of the usual size.
_SETTINGS: Record = {
    "search": {"budget": 0.75, "cost": "parameters"},
    "prune": {"method": "narrow", "calibration": 16, "refit": 16, "steps": 1, "windows": 2},
    "prune.scored_windows": 4,
    "prune.repeats": 3,
    "eval.precision": "bfloat16",
    "device": "cpu",
}
_SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": 256}
_SMALL |= {"num_attention_heads": 2, "max_position_embeddings": 16384}
_CONTEXTS = 4096, 8192, 16384
_SLIDING: Record = {
    "search.cache_budget": 0.5,
    "prune": {"steps": 2, "scored_windows": 1, "repeats": 3, "heal.steps": 2},
    "device": "cpu",
}


def narrow(arguments: Namespace) -> Record:
    return _in_a_process(_SIZES, _SETTINGS | {"data.source": arguments.data})


def sliding(arguments: Namespace) -> Record:
    given = _SLIDING | {"data.source": arguments.data}
    return {str(n): _in_a_process(_SMALL, given | {"prune.context": n}) for n in _CONTEXTS}


def _in_a_process(sizes: Record, settings: Record) -> Record:
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as first,
        ProcessPoolExecutor(1, get_context("spawn")) as second,
    ):
        first.submit(_write_model, Path(folder, "model"), sizes).result()
        first.shutdown()
        return second.submit(_measure, Path(folder, "model"), settings).result()


def _write_model(folder: Path, sizes: Record) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words.train_from_iterator([], trainers.BpeTrainer(initial_alphabet=alphabet))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def _measure(folder: Path, settings: Record) -> Record:
    keep_freed_memory()
    outline = loading.outline(loading.load_config(str(folder)), str(folder))
    before = psutil.Process().memory_info().rss
    with nas.show_progress():
        result = nas.prune(folder, None, settings, out=folder.with_name("pruned"))
    config = nas.load_config(result["out"])
    return {
        "stored_bytes": sum(file.stat().st_size for file in folder.glob("*.safetensors")),
        "bytes_at_start": before,
        "peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
        "estimate_bytes": pruning_footprint(outline, config.prune, compute_dtype(config)).total,
        "hardware": hardware(torch.device("cpu"), config.eval.precision),
        "settings": json.loads(config.prune.model_dump_json()),
    } | {key: result[key] for key in ("architecture", "parameters_before", "cost", "seconds")}


if __name__ == "__main__":
    main({"narrow": narrow, "sliding": sliding}, __doc__)
