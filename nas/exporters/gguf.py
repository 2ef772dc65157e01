"""`export --format gguf`."""

import json
import unicodedata
from collections.abc import Callable
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...evaluate.data.conversations import Conversation, Message
from ...evaluate.data.tokenization.definitions import as_definition
from ...evaluate.measure.runtimes import llama_cpp
from ...evaluate.tasks.chat_templates import templated
from ...search_spaces import InputError
from ...supernet.config import Precision
from ...supernet.convert.decoders import Decoder, of_model, of_pretrained
from ...supernet.convert.gguf import write_gguf
from ...supernet.convert.gguf_layouts import objection
from ...supernet.convert.gguf_vocabulary import CONTROL, END_ROLES, Vocabulary, read_vocabulary
from ..config.loading import load_config
from ..config.schema import Config
from ..models import TrainedModel
from ..runs.run import Result, Run
from .common import (
    SAMPLE,
    context_notes,
    drafting,
    load_in_float32,
    output_file,
    sample_chat,
    sample_text,
)

_CHUNK, _CHUNKS = 32, 4  # of the text on which a file is checked: the tokens of each, and how many
# The mean KL divergence in nats, above which a file is wrong and not merely rounded.
_TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 2e-2, "int8": 1e-1}
# What normalisers change: case, accents, compatibility forms and white space. It is in NFC.
_UNNORMALISED = "The ÉCOLE's ﬁrst \uff34est²…\tof  Straße\u00a0№ 1\r\nends. "
_CHAT = [("user", "When is high water?"), ("assistant", "At six."), ("user", "And low water?")]


class _Source(NamedTuple):
    """A trained or pruned model, with what its GGUF file is checked against."""

    decoder: Decoder
    vocabulary: Vocabulary
    text: str
    encode: Callable[[str], list[int]]
    logits: Callable[[Tensor], Tensor]  # (B, n) to (B, n, vocabulary)
    # Further texts to tokenize, by their description, each with the ids that it must give.
    probes: dict[str, tuple[str, list[int]]]
    ends: list[int]  # the tokens at which generation stops
    notes: list[str]


def write(run: Run, out: str | Path | None, asked: str | None) -> Result:
    config, is_pruned = run.config(), run.kind == "prune"
    precision = load_config(None, {"eval.precision": asked or config.eval.precision}).eval.precision
    path = output_file(run, out, "GGUF", ".gguf")
    source = pretrained_source(*load_in_float32(run.folder)) if is_pruned else _trained(run, config)
    decoder, notes, warnings = source.decoder, source.notes, []
    check: Result = {"checked": False, "largest_difference": None, "divergence": None}
    with drafting(path.parent) as draft:
        layout = write_gguf(decoder, source.vocabulary, precision, draft / path.name)
        if llama_cpp.can_check():
            _check_tokens(draft / path.name, source)
            check = _check(draft / path.name, source, precision)
        else:
            warnings.append(
                f"The file is unchecked, because llama.cpp is absent. {llama_cpp.HOW_TO_INSTALL}"
            )
    if zeros := sum(part.source is None for part in layout.parts):
        notes.append(
            f"llama.cpp needs {zeros} zero sublayers to hold {decoder.architecture}, and they take "
            "time. With --runtime llama.cpp, the budget counts it."
        )
    if not (is_pruned or layout.family.slides):
        notes += context_notes(decoder.architecture, decoder.context, "llama.cpp")
    return check | {
        "files": [str(path)],
        "text": str(path),
        "precision": precision,
        "stored_as": layout.family.name,
        "zero_sublayers": zeros,
        "context": decoder.context,
        "notes": notes,
        "warnings": warnings,
    }


@torch.no_grad()
def _trained(run: Run, config: Config) -> _Source:
    saved = TrainedModel(run)
    if reason := objection(saved.architecture, config.model):
        raise InputError(
            f"llama.cpp cannot hold {saved.architecture}: {reason}. A search with --runtime "
            "llama.cpp considers only what it can. --format transformers takes more."
        )
    model, tokenizer = saved.read(), saved.tokenizer
    vocabulary = llama_cpp.vocabulary_of(tokenizer, model.vocabulary)
    decoder = of_model(model, config.eval_lengths.window.memory)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text).tolist()

    # Only a published tokenizer has a normaliser.
    probes, notes = {}, []
    if as_definition(tokenizer).get("normalizer"):
        probes["a text that is not normalised"] = _UNNORMALISED, encode(_UNNORMALISED)
        notes = _composition_notes(encode)
    if chat := sample_chat(tokenizer):
        probes["a chat"] = chat.text, chat.ids
    ends = tokenizer.end_tokens
    return _Source(decoder, vocabulary, sample_text(tokenizer), encode, model, probes, ends, notes)


def pretrained_source(model: Any, tokenizer: Any) -> _Source:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    decoder = of_pretrained(model)
    size, stated = model.config.vocab_size, model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    ends = [end for end in dict.fromkeys(ends) if end is not None and end < size]
    ids = {"bos": tokenizer.bos_token_id, "padding": tokenizer.pad_token_id}
    special = {role: k for role, k in ids.items() if k is not None and k < size}
    special |= dict(zip(END_ROLES, ends, strict=False))  # llama.cpp knows usual ones by name too.
    vocabulary = read_vocabulary(json.loads(tokenizer.backend_tokenizer.to_str()), size, special)
    vocabulary.adds_bos = tokenizer("a").input_ids[:-1][:1] == [ids["bos"]]

    notes, probes, lead = _composition_notes(encode), {}, ""
    if tokenizer.chat_template:
        chat = templated(Conversation.of(*(Message(*turn) for turn in _CHAT)), tokenizer, True)
        lead, chat_lead = _make_chats_exact(vocabulary, encode(chat))
        vocabulary.chat_template = _templates(tokenizer.chat_template, chat_lead)
        probes["a chat"] = chat_lead + chat, encode(chat)
        notes += ["In llama.cpp, begin a prompt that is no chat with a space."] if lead else []
    probes["a text that is not normalised"] = lead + _UNNORMALISED, encode(_UNNORMALISED)
    return _Source(
        decoder,
        vocabulary,
        lead + SAMPLE,
        lambda text: tokenizer(text, verbose=False).input_ids,
        lambda tokens: model(tokens).logits,
        probes,
        ends,
        notes,
    )


def _make_chats_exact(vocabulary: Vocabulary, chat: list[int]) -> tuple[str, str]:
    """Make llama.cpp tokenize chats as the tokenizer does. Returns a text's and a chat's prefix.

    llama.cpp puts SentencePiece's space behind every special token, or nowhere. Where the tokenizer
    puts it at the start alone, the file has none, and its template writes that one.
    """
    is_special = [vocabulary.types[token] == CONTROL for token in chat]
    if not (vocabulary.space_only_first and any(is_special)):
        return "", ""
    vocabulary.space_prefix = False
    return " ", "" if is_special[0] else " "


def _templates(given: str | dict[str, str], lead: str) -> Any:
    start = f"{{{{ {lead!r} }}}}" if lead else ""
    if isinstance(given, str):
        return start + given
    return [{"name": name, "template": start + text} for name, text in given.items()]


def _composition_notes(encode: Callable[[str], list[int]]) -> list[str]:
    """Qwen's tokenizer composes accents, as no GGUF can. Nearly all text is composed already."""
    if encode(unicodedata.normalize("NFD", SAMPLE)) != encode(SAMPLE):
        return []
    return [
        "The tokenizer composes accents, and llama.cpp does not. Give it text in Unicode's NFC."
    ]


def _check_tokens(file: Path, source: _Source) -> None:
    for what, (text, wanted) in source.probes.items():
        if (tokens := llama_cpp.tokenize(file, text)[0]) != wanted:
            same = len(commonprefix([tokens, wanted]))
            theirs, ours = (
                [source.vocabulary.tokens[k] for k in ids[same : same + 3]]
                for ids in (tokens, wanted)
            )
            raise InputError(
                f"llama.cpp cuts {what} into other tokens, {theirs} for {ours}, so the file was "
                "not kept. It cannot follow this tokenizer."
            )
    if missed := {*source.ends} - llama_cpp.tokenize(file, "a")[1]:
        names = ", ".join(repr(source.vocabulary.tokens[end]) for end in sorted(missed))
        raise InputError(
            f"llama.cpp would write on past the end token {names}, so the file was not kept. It "
            f"holds {len(END_ROLES)}: name fewer in generation_config.json."
        )


@torch.no_grad()
def _check(file: Path, source: _Source, precision: Precision) -> Result:
    """Have llama.cpp read a text, and compare its tokens and its predictions with the model's."""
    length = max(4, min(_CHUNK, source.decoder.context) // 2 * 2)
    chunks = _CHUNKS
    if window := max(source.decoder.windows, default=0):  # A chunk's second half is compared.
        length, chunks = min(2 * window + _CHUNK, source.decoder.context) // 2 * 2, 1
    text = source.text * (1 + 2 * _CHUNKS * length // len(source.encode(source.text)))
    tokens, logits = map(torch.tensor, llama_cpp.read_text(file, text, length, chunks))
    if tokens.flatten().tolist() != source.encode(text)[: tokens.numel()]:
        raise InputError("llama.cpp cuts a text into other tokens, so the file was not kept.")
    if source.vocabulary.adds_bos:
        tokens[:, 0] = source.vocabulary.special["bos"]
    ours = source.logits(tokens.long())[:, length // 2 : -1].double()
    ours = ours.maximum(ours.amax(-1, keepdim=True) - llama_cpp.RECORDED_NATS).log_softmax(-1)
    differences = ours - logits.double().log_softmax(-1)
    divergence = float((ours.exp() * differences).sum(-1).mean())
    if not divergence < _TOLERANCES[precision]:
        remedy = "" if precision == "float32" else " Try --precision float32."
        raise InputError(
            f"In llama.cpp the predictions are off by a KL divergence of {divergence:.2g}, so the "
            f"file was not kept.{remedy}"
        )
    largest = float(differences.abs().max())
    return {"checked": True, "largest_difference": largest, "divergence": divergence}
