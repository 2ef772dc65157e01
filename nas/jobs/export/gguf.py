"""`export --format gguf`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....evaluate.data import load_tokenizer
from ....evaluate.measure.runtimes import llama_cpp
from ....search_spaces import InputError
from ....supernet.config import Precision
from ....supernet.convert.decoders import Decoder, of_model, of_pretrained
from ....supernet.convert.gguf import write_gguf
from ....supernet.convert.gguf_vocabulary import Vocabulary, read_vocabulary
from ...config.schema import Config
from ...runs.run import Result, Run
from .common import SAMPLE, context_warnings, drafting, load_pruned, sample_text

_CHUNK, _CHUNKS = 32, 4  # of the text on which a file is checked: the tokens of each, and how many
# The mean KL divergence in nats, above which a file is wrong and not merely rounded.
_TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 2e-2, "int8": 1e-1}


class _Source(NamedTuple):
    decoder: Decoder
    vocabulary: Vocabulary
    text: str
    encode: Callable[[str], list[int]]
    logits: Callable[[Tensor], Tensor]  # (B, n) to (B, n, vocabulary)


def export_gguf(run: Run, config: Config, path: Path, precision: Precision) -> Result:
    is_pruned = run.result["kind"] == "prune"
    source = pretrained_source(*load_pruned(run.folder)) if is_pruned else _trained(run, config)
    decoder, warnings = source.decoder, []
    check: Result = {"checked": False, "largest_difference": None, "divergence": None}
    with drafting(path.parent) as draft:
        layout = write_gguf(decoder, source.vocabulary, precision, draft / path.name)
        if llama_cpp.can_check():
            check = _check(draft / path.name, source, precision)
        else:
            warnings.append(
                f"The file is unchecked, because llama.cpp is absent. {llama_cpp.HOW_TO_INSTALL}"
            )
    if zeros := sum(part.source is None for part in layout.parts):
        warnings.append(
            f"llama.cpp needs {zeros} zero sublayers to hold {decoder.architecture}, and they take "
            "time. With --runtime llama.cpp, the budget counts it."
        )
    if not (is_pruned or layout.family.slides):
        warnings += context_warnings(decoder.architecture, decoder.context, "llama.cpp")
    return check | {
        "files": [str(path)],
        "precision": precision,
        "stored_as": layout.family.name,
        "zero_sublayers": zeros,
        "context": decoder.context,
        "warnings": warnings,
    }


def _trained(run: Run, config: Config) -> _Source:
    model, tokenizer = run.model(), load_tokenizer(run.folder)
    vocabulary = llama_cpp.vocabulary_of(tokenizer, model.vocabulary)
    decoder = of_model(model, config.eval_lengths.window.memory)
    text = sample_text(tokenizer)
    return _Source(decoder, vocabulary, text, lambda text: tokenizer.encode(text).tolist(), model)


def pretrained_source(model: Any, tokenizer: Any) -> _Source:
    decoder = of_pretrained(model)
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    special = {role.replace("pad", "padding"): k for role, k in ids.items() if k is not None}
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = read_vocabulary(definition, model.config.vocab_size, special)
    vocabulary.adds_bos = tokenizer("a").input_ids[:-1][:1] == [ids["bos"]]
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    vocabulary.chat_template = template
    return _Source(
        decoder,
        vocabulary,
        SAMPLE,
        lambda text: tokenizer(text, verbose=False).input_ids,
        lambda tokens: model(tokens).logits,
    )


@torch.no_grad()
def _check(file: Path, source: _Source, precision: Precision) -> Result:
    """Have llama.cpp read a text, and compare its tokens and its predictions with the model's."""
    length = max(4, min(_CHUNK, source.decoder.context) // 2 * 2)
    text = source.text * (1 + 2 * _CHUNKS * length // len(source.encode(source.text)))
    tokens, found = map(torch.tensor, llama_cpp.read_text(file, text, length, _CHUNKS))
    if tokens.flatten().tolist() != source.encode(text)[: tokens.numel()]:
        raise InputError("llama.cpp cuts a text into other tokens, so the file was not kept.")
    if source.vocabulary.adds_bos:
        tokens[:, 0] = source.vocabulary.special["bos"]
    ours = source.logits(tokens.long())[:, length // 2 : -1].double()
    ours = ours.maximum(ours.amax(-1, keepdim=True) - llama_cpp.RECORDED_NATS).log_softmax(-1)
    differences = ours - found.double().log_softmax(-1)
    divergence = float((ours.exp() * differences).sum(-1).mean())
    if not divergence < _TOLERANCES[precision]:
        remedy = "" if precision == "float32" else " Try --precision float32."
        raise InputError(
            f"In llama.cpp the predictions are off by a KL divergence of {divergence:.2g}, so the "
            f"file was not kept.{remedy}"
        )
    largest = float(differences.abs().max())
    return {"checked": True, "largest_difference": largest, "divergence": divergence}
