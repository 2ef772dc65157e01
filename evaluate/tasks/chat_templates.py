"""Conversations as a pretrained model's chat template writes them."""

import json
import re
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import Environment, TemplateError, meta

from ...search_spaces import InputError
from ..data.conversations import Conversation, Turn
from ..data.tables.base import HALF_CHARACTER

# What transformers itself gives a template, or takes as an argument of its own.
_GIVEN = re.compile(
    r"messages|conversation|chat_template|add_generation_prompt|continue_final_message|tokenize\w*"
    r"|\w+_token|return_\w+|padding|truncation|max_length|raise_exception|strftime_now"
)
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")
_SHORT = 8  # turns, up to which a conversation's start is rendered again for each answer
_ANCHOR = 16  # characters before an answer, by which it is found in the whole text


def template_fields(tokenizer: Any) -> set[str]:
    """The variables that its templates read beside the messages, such as `tools`."""
    templates = tokenizer.chat_template
    sources = templates.values() if isinstance(templates, dict) else [templates]
    return {name for source in sources for name in _variables(source) if not _GIVEN.fullmatch(name)}


@lru_cache(maxsize=8)
def _variables(source: str) -> set[str]:
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        return meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))
    except TemplateError as error:
        raise InputError(f"The model's chat template is damaged: {error}.") from None


def templated(chat: Conversation, tokenizer: Any, prompting: bool = False) -> str:
    """With `prompting`, up to where the assistant's next answer would begin."""
    turns = [_as_dict(turn, chat.place) for turn in chat.turns]
    try:
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=prompting, **chat.fields
        )
    except Exception as error:  # A template can raise anything.
        roles = ", ".join(message.role for message in chat.messages[:8])
        raise InputError(
            f"{chat.place} has the roles {roles}, and the model's chat template refuses it: "
            f"{error}."
        ) from None
    return HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


def _as_dict(turn: Turn, place: str) -> dict[str, Any]:
    role, content, calls = turn.message
    message: dict[str, Any] = turn.fields | {"role": role, "content": content}
    for k, (name, given) in enumerate(calls):
        try:
            function = {"name": name, "arguments": json.loads(given)}
        except (ValueError, RecursionError):
            raise InputError(
                f"{place} calls the tool {name!r:.40} with arguments that are not JSON: "
                f"{given!r:.60}. Mend the row, or remove it."
            ) from None
        call_id = {"id": turn.call_ids[k]} if turn.call_ids and turn.call_ids[k] else {}
        call = {"type": "function", "function": function} | call_id
        message.setdefault("tool_calls", []).append(call)
    return message


def chat_prompt(chat: Conversation, tokenizer: Any) -> list[int]:
    text = templated(chat, tokenizer, prompting=True)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def encode_chat(chat: Conversation, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and which of them the assistant wrote, with the token that ends its turn."""
    text = templated(chat, tokenizer)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
    written = np.zeros(len(text) + 1, int)
    for begin, end in answer_spans(chat, text, tokenizer):
        written[begin + 1 : end + 1] = 1
    # A token that trims its spaces may have no character of its own.
    before = written.cumsum()
    inside = (starts == stops) & (written[starts] + written[(starts + 1).clip(max=len(text))] == 2)
    return np.array(encoded["input_ids"], np.int64), (before[stops] > before[starts]) | inside


def answer_spans(chat: Conversation, text: str, tokenizer: Any) -> list[tuple[int, int]]:
    """Where each of the assistant's turns is in `text`, the whole conversation.

    Rendering all that comes before each answer would take quadratic time. So an answer is cut
    from a rendering of its neighbours alone, and then looked up behind the last one.
    """
    roles = [message.role for message in chat.messages]
    opening = range(next((k for k, role in enumerate(roles) if role != "system"), 0))
    spans: list[tuple[int, int]] = []
    asked = 0  # the user's latest turn
    last_asked = last_answer = 0  # as they were at the answer before
    for k, role in enumerate(roles):
        asked = k if role == "user" else asked
        if not k or role != "assistant":
            continue
        at = -1
        if k > _SHORT:
            near = sorted({*opening, last_asked, *range(last_answer, min(k + 3, len(roles)))})
            local = templated(chat.only(near), tokenizer)
            begin, end = _answer_in(local, chat.only(near), near.index(k), tokenizer)
            lead, after = min(_ANCHOR, begin), spans[-1][1] if spans else 0
            at = text.find(local[begin - lead : end], max(0, after - lead))
        if at >= 0:
            spans.append((at + lead, at + lead + end - begin))
        else:  # Near the start, or with a template in which a turn depends on distant ones.
            spans.append(_answer_in(text, chat, k, tokenizer))
        last_asked, last_answer = asked, k
    return spans


def _answer_in(text: str, chat: Conversation, k: int, tokenizer: Any) -> tuple[int, int]:
    """The span of turn `k` in `text`, which is all of `chat`."""
    begin = len(commonprefix([text, templated(chat.only(range(k)), tokenizer, prompting=True)]))
    end = len(commonprefix([text, templated(chat.only(range(k + 1)), tokenizer).rstrip()]))
    # Some templates write a turn in another way when it is the last.
    if (at := text.find(content := chat.turns[k].message.content.strip(), begin)) >= 0:
        end = max(end, at + len(content))
    return begin, end
