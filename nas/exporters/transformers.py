"""`export --format transformers`."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ...evaluate.data import Tokenizer
from ...evaluate.data.conversations import Conversation, Message
from ...evaluate.data.tokenization.bpe import spell
from ...evaluate.data.tokenization.chat import TEMPLATE
from ...evaluate.data.tokenization.definitions import as_definition, spellings
from ...evaluate.data.tokenization.special import SpecialTokens
from ...evaluate.tasks.chat_templates import chat_prompt
from ...evaluate.tasks.registry import load_task
from ...search_spaces import Architecture, InputError
from ...supernet.convert import hugging_face
from ...supernet.convert.layers import is_portable
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import family_of, longest_input
from ...supernet.pretrained.heads import raw_output
from ...supernet.pretrained.saving import is_stock
from ..config.schema import Config
from ..models import TrainedModel
from ..reporting.model_card import loading_lines
from ..runs.derived import EXPORT_RECORD, write_record
from ..runs.outputs import exported_files, files_in, input_files, pruned_files, require_model_folder
from ..runs.run import Result, Run
from ..runs.start import ORIGIN, Start
from .common import (
    context_notes,
    drafting,
    load_in_float32,
    require_float32,
    sample_chat,
    sample_text,
)

_CHECKED_TOKENS = 16
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "modeling_parsearch.py"),
    *("tokenizer.json", "tokenizer_config.json", ORIGIN),
)


def write(run: Run, out: str | Path | None, precision: str | None) -> Result:
    require_float32("transformers", precision)
    config, folder = run.config(), Path(out or run.folder / "transformers")
    names = pruned_files(run.folder, run.result.files) if run.kind == "prune" else _MODEL_FILES
    require_model_folder(folder, [*names, EXPORT_RECORD], input_files(config))
    for spec in Architecture(run.result.architecture):
        if not is_portable(spec, config.model):
            raise InputError(
                f"'{spec}' ({spec.kind.name}) cannot be exported to transformers. The blocks that "
                "can are s, r, f, c, d, and w without global tokens."
            )

    with drafting(folder, exported_files(folder)) as draft:
        if run.kind == "prune":
            result = _copy_pruned(run, names, draft)
        else:
            result = _write_trained(run, config, draft)
        write_record(draft / EXPORT_RECORD, files_in(draft), {})
        files = [str(folder / name) for name in files_in(draft)]
    note = "" if result["stock"] else "# No stock class computes it, so the folder has its code.\n"
    text = note + loading_lines(result["auto_class"], result["stock"], str(folder))
    return result | {"out": str(folder), "files": files, "text": text, "warnings": []}


@torch.no_grad()
def _copy_pruned(run: Run, names: Iterable[str], draft: Path) -> Result:
    """Copy a pruned run's model, which is in transformers' format, without the search's files."""
    for name in names:
        (draft / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(run.folder / name, draft / name)
    outputs = []
    for folder in run.folder, draft:
        model, _ = load_in_float32(folder)
        length = min(_CHECKED_TOKENS, longest_input(model.config))
        outputs.append(raw_output(model(torch.arange(length)[None] % model.config.vocab_size)))
    ours, theirs = outputs
    return {
        "stock": is_stock(model),
        "class": type(model).__name__,
        "auto_class": family_of(model.config).auto_class,
        "largest_difference": hugging_face.require_close([(ours, theirs)], "The pruned model"),
    }


def _write_trained(run: Run, config: Config, draft: Path) -> Result:
    saved = TrainedModel(run)
    model, tokenizer, span = saved.read(), saved.tokenizer, config.eval_lengths.window
    marks = SpecialTokens.of(tokenizer) if model.config.encoder else None
    context = model.config.max_length if marks else span.memory
    special = _write_tokenizer(tokenizer, marks, context, draft)
    labels = _take_labels(run, config, model)
    written = hugging_face.write_folder(model, span, special | labels, draft)
    if not config.task_kind.finetunes:
        Start.of_run(run).save(draft)
    notes = []
    if not marks:
        hugging_face.write_generation_settings(context, special, draft)
        notes = context_notes(model.architecture, context, "transformers")
    loaded = hugging_face.read_folder(written, draft)
    difference = hugging_face.largest_difference(model, span, loaded)
    _require_same_ids(tokenizer, loading.load_tokenizer(draft, loaded.config))
    return {
        "stock": written.model_type != "parsearch",
        "class": written.architectures[0],
        "auto_class": hugging_face.auto_class(model.config),
        "largest_difference": difference,
        "notes": notes,
    }


def _write_tokenizer(
    tokenizer: Tokenizer, marks: SpecialTokens | None, context: int, folder: Path
) -> Result:
    """Write the tokenizer's files. Returns the special tokens' ids, for the model's config."""
    definition = as_definition(tokenizer, marks)
    texts = spellings(definition)
    ends = tokenizer.end_tokens
    roles = {"bos": None, "eos": ends[0] if ends else None, "pad": _padding(tokenizer, texts)}
    special: Result = {f"{role}_token_id": number for role, number in roles.items()}
    special |= {"eos_token_id": ends} if len(ends) > 1 else {}
    inputs = ["input_ids", "attention_mask"]
    if marks:
        roles = {"cls": marks.start, "sep": marks.separator, "mask": marks.mask}
        roles["pad"] = special["pad_token_id"] = marks.padding
        inputs.append("token_type_ids")
    settings = {f"{role}_token": texts[k] for role, k in roles.items() if k is not None} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": inputs,
        "model_max_length": context,
        "padding_side": "right" if marks else "left",
        "clean_up_tokenization_spaces": False,
        # Our own tokenizers take the spelling of a special token for ordinary text. A chat
        # template writes those spellings, and means the tokens.
        "split_special_tokens": not (marks or tokenizer.chat) and tokenizer.kind != "huggingface",
    }
    settings |= {"chat_template": TEMPLATE} if tokenizer.chat else {}
    for name, content in ("tokenizer.json", definition), ("tokenizer_config.json", settings):
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return special


def _padding(tokenizer: Tokenizer, texts: dict[int, str]) -> int | None:
    """A padding token for a decoder, which has none: one that decoding can safely drop."""
    null = next((k for k, text in texts.items() if text == spell(b"\0")), None)
    spare = null if tokenizer.kind in ("byte", "bpe") else None
    choices = *reversed(tokenizer.end_tokens), tokenizer.unknown, spare
    named = (tokenizer.special(name) for name in ("<pad>", "[PAD]", "<|endoftext|>", "</s>"))
    return next((number for number in (*choices, *named) if number is not None), None)


def _require_same_ids(ours: Tokenizer, theirs: Any) -> None:
    text = sample_text(ours)
    ids = theirs(text, add_special_tokens=False, verbose=False).input_ids
    is_same = ids == ours.encode(text).tolist()
    if chat := sample_chat(ours):
        asked = Conversation.of(Message("user", chat.question))
        is_same &= chat_prompt(asked, theirs) == chat.ids
    if not is_same:
        raise InputError(
            "In this version of transformers the tokenizer gives other ids, so the export was "
            "not kept."
        )


@torch.no_grad()
def _take_labels(run: Run, config: Config, model: Any) -> Result:
    """A classifier's settings. A regression's head is rescaled, to give the number itself."""
    if model.config.head != "label":
        return {}
    task: Any = load_task(config.task, run.folder)
    if not task.labels:
        model.head.output.weight.mul_(task.scale)
        model.head.output.bias.mul_(task.scale).add_(task.mean)
        return {"num_labels": 1, "problem_type": "regression"}
    ids = {label: number for number, label in enumerate(task.labels)}
    return {"id2label": dict(enumerate(task.labels)), "label2id": ids}
