"""One message of a conversation: its role, its text, its calls of tools and its other fields."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...search_spaces.errors import InputError
from .notes import Notes, holds_data
from .tables.base import HALF_CHARACTER, LINE_END, Cells
from .tables.columns import plain
from .tables.literals import unpack

NOT_IN_TEXT = "Columns and fields that are no part of the conversations' text"
_ROLES = {
    **dict.fromkeys(["developer", "system_prompt"], "system"),
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai"], "assistant"),
    **dict.fromkeys(["bard", "bing", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["observation", "ipython"], "tool"),
}
_ROLE_KEYS = "role", "from", "speaker"
_TEXT_KEYS = "content", "value", "text", "parts", "refusal"
_CALL_KEYS = "tool_calls", "function_call"
_ARGUMENT_KEYS = "arguments", "input", "parameters"
_MEDIA = "image", "audio", "video", "file", "document"  # words in the type of a part


class ToolCall(NamedTuple):
    name: str
    arguments: str  # as JSON


class Message(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"; any other stays, in lower case
    content: str
    tool_calls: tuple[ToolCall, ...] = ()


class Turn(NamedTuple):
    """A message, with what else a chat template may read of it."""

    message: Message
    fields: Cells = {}  # noqa: RUF012  # It is never changed.
    call_ids: tuple[str | None, ...] = ()


class Rendered(NamedTuple):
    text: str
    assistant: list[tuple[int, int]]  # the slices of `text` that the assistant wrote


def render(messages: Iterable[Message]) -> Rendered:
    """A line such as "User: ..." for each message, and one of JSON for each call of a tool."""
    pieces, spans, length = [], [], 0
    for role, content, calls in messages:
        lines = [f'{{"name": {_json(name)}, "arguments": {given}}}' for name, given in calls]
        body = "\n".join(filter(None, [content, *lines]))
        pieces.append(f"{role.capitalize()}: {body}\n")
        length += len(pieces[-1])
        if role == "assistant":
            spans.append((length - 1 - len(body), length - 1))
    return Rendered("".join(pieces), spans)


def is_message(item: Any) -> bool:
    has_role = isinstance(item, dict) and isinstance(item.get(_key(item, _ROLE_KEYS)), str)
    return has_role and any(key in item for key in (*_TEXT_KEYS, *_CALL_KEYS))


def read_role(item: Cells) -> str:
    role = clean(plain(item[_key(item, _ROLE_KEYS) or ""]))
    return _ROLES.get(role, role)


def read_turn(item: Any, place: str, notes: Notes) -> Turn:
    """`place` names the row, for errors."""
    role_key = _key(item, _ROLE_KEYS) if isinstance(item, dict) else None
    if not role_key or not isinstance(item[role_key], str):
        raise InputError(
            f"{place} holds {item!r:.40}, which is no message. Each needs a role, as in "
            '{"role": "user", "content": "..."}.'
        )
    role = read_role(item)
    if role not in ("system", "user", "assistant", "tool"):
        notes.add("Roles that are kept as written, as neither user nor assistant", role[:40])
    text_key, call_key = _key(item, _TEXT_KEYS), _key(item, _CALL_KEYS)
    calls = unpack(item.get(call_key) or [])
    calls = list(calls) if isinstance(calls, list) else [calls]
    content = read_content(item.get(text_key), place, notes, calls)
    used = role_key, text_key, call_key
    fields = {key: cell for key, cell in item.items() if key not in used and holds_data(cell)}
    if fields and not calls and item.keys().isdisjoint(_TEXT_KEYS):
        raise InputError(
            f"{place} has a message with {', '.join(map(repr, fields))}, but no 'content'. Put "
            "its text there."
        )
    notes.account_for(fields, (), NOT_IN_TEXT)
    read = [_tool_call(call, notes) for call in calls]
    message = Message(role, content, tuple(call for call, _ in read))
    return Turn(message, fields, tuple(call_id for _, call_id in read))


def read_content(content: Any, place: str, notes: Notes, calls: list[Any]) -> str:
    """The text of a string or of typed parts. Parts that call a tool are added to `calls`."""
    if isinstance(content, list):
        return "\n".join(filter(None, (read_content(p, place, notes, calls) for p in content)))
    if not isinstance(content, dict):
        return "" if content is None else clean(str(content))
    kind = content.get("type")
    if kind in ("tool_use", "tool_call"):
        calls.append(content)
        return ""
    if any(word in str(kind) for word in _MEDIA) and not holds_data(content.get("text")):
        notes.add("Parts of messages that are not text, such as images, left out", str(kind)[:40])
        return ""
    if key := _key(content, _TEXT_KEYS):
        notes.account_for(content, (key, "type"), NOT_IN_TEXT)
        return read_content(content[key], place, notes, calls)
    if kind is None:  # A tool's result
        return _json(content)
    others = [key for key, cell in content.items() if key != "type" and holds_data(cell)]
    if others and "text" in str(kind):
        raise InputError(
            f"{place} has a part of the type {kind!r:.40} with {others!r:.80}, but no 'text'. Put "
            "its text there."
        )
    notes.account_for(content, ("type",), NOT_IN_TEXT)
    return ""


def _tool_call(call: Any, notes: Notes) -> tuple[ToolCall, str | None]:
    """The call, and its id."""
    function = (call.get("function") or call) if isinstance(call, dict) else call
    if not isinstance(function, dict):
        return ToolCall("", _json(function)), None
    key = _key(function, _ARGUMENT_KEYS)
    notes.account_for(call | function, ("type", "function", "name", key), NOT_IN_TEXT)
    arguments = function.get(key) or {}
    given = clean(arguments) if isinstance(arguments, str) else _json(arguments)
    return ToolCall(clean(str(function.get("name") or "")), given), call.get("id")


def _key(cells: Cells, keys: Iterable[str]) -> str | None:
    """The first of `keys` whose value is not None, which Parquet fills in for a missing key."""
    return next((key for key in keys if cells.get(key) is not None), None)


def _json(value: Any) -> str:
    return clean(json.dumps(value, ensure_ascii=False, default=str))


def clean(text: str) -> str:
    """Fix line ends and lone surrogates now, so that offsets into the rendered text stay valid."""
    text = LINE_END.sub("\n", text) if "\r" in text else text
    return text if text.isascii() else HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
