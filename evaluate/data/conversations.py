"""Reads conversations in the `messages`, ShareGPT and Alpaca formats, and renders them as text."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...search_spaces.errors import InputError
from .notes import Notes
from .tables.base import HALF_CHARACTER, LINE_END, Cells, Record, Table
from .tables.columns import listed, plain
from .tables.literals import unpack

_ROLES = {
    **dict.fromkeys(["developer", "system_prompt"], "system"),
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai"], "assistant"),
    **dict.fromkeys(["bard", "bing", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["observation", "ipython"], "tool"),
}
_ROLE_KEYS = "role", "from", "speaker"
_CONTENT_KEYS = "content", "value", "text", "parts", "tool_calls", "function_call"
_LIST_NAMES = "messages", "conversations", "conversation"
_SYSTEM_NAMES = "system", "system_prompt", "system_message"
# Alpaca and similar formats: the columns that make up the user's message, and that of the reply.
_REQUESTS = "instruction", "prompt", "query", "question", "input", "inputs"
_CONTEXTS = "input", "context"
_REPLIES = "output", "response", "completion", "targets"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # as JSON


class Message(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"; any other stays, in lower case
    content: str
    tool_calls: tuple[ToolCall, ...] = ()


class Rendered(NamedTuple):
    text: str
    assistant: list[tuple[int, int]]  # the slices of `text` that the assistant wrote


def render(messages: Iterable[Message]) -> Rendered:
    """A line such as "User: ..." for each message, and one of JSON for each call of a tool."""
    text = ""
    spans = []
    for role, content, calls in messages:
        lines = [f'{{"name": {_json(name)}, "arguments": {given}}}' for name, given in calls]
        body = "\n".join(filter(None, [content, *lines]))
        text += f"{role.capitalize()}: "
        if role == "assistant":
            spans.append((len(text), len(text) + len(body)))
        text += body + "\n"
    return Rendered(text, spans)


@dataclass(frozen=True)
class Schema:
    """The columns that make a conversation, in the order in which they are read."""

    system: str | None
    lists: tuple[str, ...] = ()  # the columns that hold lists of messages
    request: tuple[str, ...] = ()
    reply: str | None = None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.system, *self.lists, *self.request, self.reply) if name]

    def messages(self, record: Record, notes: Notes, file: str) -> list[Message]:
        """The non-empty messages of one row. A system message alone is no conversation."""
        found: list[Message] = []
        for name in map(plain, self.lists):
            found += _listed_messages(record, name, notes, file)
        if self.reply:
            asked = (record.text(plain(name)) for name in self.request)
            found.append(Message("user", _clean("\n\n".join(filter(str.strip, asked)))))
            found.append(Message("assistant", _clean(record.text(plain(self.reply)))))
        found = [message for message in found if message.content.strip() or message.tool_calls]
        if found and self.system and found[0].role != "system":
            system = _clean(_content(record.cells.get(plain(self.system)), [], []))
            return [Message("system", system), *found] if system.strip() else found
        return found


def find_schema(table: Table, column: str | None = None) -> Schema | None:
    """How the table holds conversations, if it does. With `column`, only that one is tried."""
    keys = {plain(key): key for key in table.keys}
    lists = [
        plain(key)
        for key, cells in zip(table.keys, table.columns(), strict=True)
        if _holds_messages(cells)
    ]

    def first(names: Iterable[str], *taken: str | None) -> str | None:
        present = (keys[name] for name in names if name in keys)
        return next((key for key in present if key not in taken), None)

    system = first(_SYSTEM_NAMES)
    if column is not None:
        return Schema(system, (keys[plain(column)],)) if plain(column) in lists else None
    if named := first(name for name in _LIST_NAMES if name in lists):
        return Schema(system, (named,))
    if {"prompt", "completion"} <= set(lists):  # TRL's conversational prompt and completion.
        return Schema(system, (keys["prompt"], keys["completion"]))
    request = first(name for name in _REQUESTS if name not in lists)
    reply = first(name for name in _REPLIES if name not in lists)
    if request and reply:
        context = first(_CONTEXTS, request)
        history = (keys["history"],) if "history" in keys else ()
        return Schema(system, history, (request, context) if context else (request,), reply)
    if len(lists) > 1:
        raise InputError(
            f"Several columns of {table.file.name} hold conversations. {listed(table.names)} "
            "Name one with data.column."
        )
    return Schema(system, (keys[lists[0]],)) if lists else None


def conversations_in(table: Table, schema: Schema, notes: Notes) -> Iterator[list[Message]]:
    """Each row's messages; an empty list for a row that has none."""
    last = schema.columns[-1]
    for number, cells in table.rows(schema.columns):
        record = Record(table.place(number), {plain(key): cell for key, cell in cells.items()})
        if table.has_own_keys and plain(last) not in record.cells:
            raise table.lacks(number, last)
        yield schema.messages(record, notes, table.file.name)


def _holds_messages(cells: list[Any]) -> bool:
    """Whether most non-empty cells hold a list of messages, so that no stray cell decides."""
    values = [value for cell in cells[:20] if (value := _as_list(cell))]
    return 2 * sum(isinstance(v, list) and _is_message(v[0]) for v in values) > len(values)


def _as_list(cell: Any) -> Any:
    value = unpack(cell)
    # Hugging Face turns a sequence of objects into an object of lists.
    if isinstance(value, dict) and all(isinstance(part, list) for part in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return value


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return isinstance(_first(item, _ROLE_KEYS), str) and any(key in item for key in _CONTENT_KEYS)


def _listed_messages(record: Record, name: str, notes: Notes, file: str) -> Iterator[Message]:
    items = _as_list(record.cells.get(name)) or []
    for item in items if isinstance(items, list) else [None]:
        if isinstance(item, list) and [type(part) for part in item] == [str, str]:
            yield from map(Message, ("user", "assistant"), map(_clean, item))  # Alpaca's history
            continue
        if not isinstance(item, dict) or not isinstance(role := _first(item, _ROLE_KEYS), str):
            raise InputError(
                f"{record.place} holds {repr(item or items)[:40]} in '{name}', which is no "
                'message. Each needs a role, as in {"role": "user", "content": "..."}.'
            )
        calls = unpack(item.get("tool_calls") or item.get("function_call") or [])
        calls = list(calls) if isinstance(calls, list) else [calls]
        others: list[str] = []
        content = _content(_first(item, _CONTENT_KEYS[:4]), calls, others)
        if others:
            notes.add("Parts of messages that are not text, such as images, left out", file)
        role = _clean(plain(role))
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant", "tool"):
            notes.add("Roles that are kept as written, as neither user nor assistant", role[:40])
        yield Message(role, _clean(content), tuple(map(_tool_call, calls)))


def _content(content: Any, calls: list[Any], others: list[str]) -> str:
    """The text of a string or of typed parts. Adds the other parts to `calls` and `others`."""
    if isinstance(content, list):
        return "\n".join(filter(None, (_content(part, calls, others) for part in content)))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    kind = content.get("type")
    if kind in ("tool_use", "tool_call"):
        calls.append(content)
    elif (inner := _first(content, ("text", "content", "parts", "refusal"))) is not None:
        return _content(inner, calls, others)
    elif kind is None:  # A tool's result
        return _json(content)
    else:
        others.append(kind)
    return ""


def _tool_call(call: Any) -> ToolCall:
    call = (call.get("function") or call) if isinstance(call, dict) else call
    if not isinstance(call, dict):
        return ToolCall("", _json(call))
    arguments = _first(call, ("arguments", "input", "parameters")) or {}
    given = _clean(arguments) if isinstance(arguments, str) else _json(arguments)
    return ToolCall(_clean(str(call.get("name") or "")), given)


def _first(cells: Cells, keys: Iterable[str]) -> Any:
    """The first value that is not None. Parquet fills in None for the keys that an object lacks."""
    return next((cells[key] for key in keys if cells.get(key) is not None), None)


def _json(value: Any) -> str:
    return _clean(json.dumps(value, ensure_ascii=False, default=str))


def _clean(text: str) -> str:
    """Fix line ends and lone surrogates now, so that offsets into the rendered text stay valid."""
    text = LINE_END.sub("\n", text) if "\r" in text else text
    return text if text.isascii() else HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
