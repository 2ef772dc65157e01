"""Conversations in tables: `messages`, ShareGPT, Alpaca and TRL's forms.

`find_schema` finds the columns that make a conversation, `conversations_in` reads their messages,
and `render` turns those into text.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...search_spaces.errors import InputError
from .notes import Notes, holds_data
from .tables.base import HALF_CHARACTER, LINE_END, Cells, Record, Table
from .tables.columns import has_letters, holds_identifiers, listed, named_columns, plain
from .tables.literals import unpack

_NOT_IN_TEXT = "Columns and fields that are no part of the conversations' text"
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
_LIST_NAMES = "messages", "conversations", "conversation"
_SYSTEM_NAMES = "system", "system_prompt", "system_message"
# Alpaca and similar formats: the columns that make up the user's message, and that of the reply.
_REQUESTS = "instruction", "prompt", "query", "question", "input", "inputs"
_CONTEXTS = "input", "context"
_REPLIES = "output", "response", "completion", "targets", "chosen"
_PAIR = "user", "assistant"  # in a `history` of plain texts


class ToolCall(NamedTuple):
    name: str
    arguments: str  # as JSON


class Message(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"; any other stays, in lower case
    content: str
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def text(self) -> str:
        """The content, and a line of JSON for each call of a tool."""
        lines = [
            f'{{"name": {_json(name)}, "arguments": {args}}}' for name, args in self.tool_calls
        ]
        return "\n".join(filter(None, [self.content, *lines]))


class Turn(NamedTuple):
    """A message, with what else a chat template may read of it."""

    message: Message
    fields: Cells = {}  # noqa: RUF012  # It is never changed.
    call_ids: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    fields: Cells = field(default_factory=dict)  # other columns, such as `tools`, for a template
    place: str = "A conversation"  # for errors

    @classmethod
    def of(cls, *messages: Message) -> "Conversation":
        return cls(list(map(Turn, messages)))

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    def only(self, indices: Iterable[int]) -> "Conversation":
        return replace(self, turns=[self.turns[k] for k in indices])


@dataclass(frozen=True)
class Schema:
    """The columns that make a conversation, in the order in which they are read.

    `request` and `reply` hold plain text. Each completes the `lists` of messages where those lack
    that side, since many data sets repeat the first or the last message in a column of its own.
    """

    system: str | None
    history: str | None = None
    request: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    reply: str | None = None

    @property
    def columns(self) -> list[str]:
        names = self.system, self.history, *self.request, *self.lists, self.reply
        return [name for name in names if name]

    def turns(self, record: Record, notes: Notes) -> list[Turn]:
        """The non-empty messages of one row. A system message alone is no conversation."""
        turns: list[Turn] = []
        for name in self.lists:
            column_turns = _listed_turns(record, name, notes)
            repeats_prompt = column_turns[: len(turns)] == turns
            turns = column_turns if repeats_prompt else turns + column_turns
        roles = [turn.message.role for turn in turns]
        start = int(roles[:1] == ["system"])

        def add(at: int, role: str, text: str, names: Iterable[str], lacks: bool) -> None:
            if lacks and text.strip():
                turns.insert(at, Turn(Message(role, text)))
            elif not any(text.strip() in turn.message.content for turn in turns):
                notes.account_for(dict.fromkeys(names, text), (), _NOT_IN_TEXT)

        if self.reply:
            text = _clean(record.text(plain(self.reply)))
            add(len(turns), "assistant", text, [self.reply], roles[-1:] != ["assistant"])
        if self.request:
            asked = filter(str.strip, (record.text(plain(name)) for name in self.request))
            text = _clean("\n\n".join(asked))
            add(start, "user", text, self.request, roles[start : start + 1] != ["user"])
        if self.history:
            turns[start:start] = _listed_turns(record, self.history, notes)
        if turns and self.system:
            text = _read_content(record.cells.get(plain(self.system)), record.place, notes, [])
            add(0, "system", text, [self.system], turns[0].message.role != "system")
        return turns


def find_schema(table: Table, column: str | None = None) -> Schema | None:
    """How the table holds conversations, if it does. `column` is the setting `data.column`."""
    keys = {plain(key): key for key in table.keys}
    cells = dict(zip(table.keys, table.columns(), strict=True))
    lists = [key for key in table.keys if _holds_messages(cells[key])]

    def first(names: Iterable[str], *taken: str | None) -> str | None:
        present = (keys[name] for name in names if name in keys)
        return next((key for key in present if key not in taken), None)

    system, history = first(_SYSTEM_NAMES), first(["history"])
    named = named_columns(column, table.keys)
    if len(named) > 1:
        return _named_schema(table, named, lists, system)
    if column is not None and first(map(plain, named)) not in lists:
        return None
    request, reply = first(_REQUESTS), first(_REPLIES)
    main = first(map(plain, named) if named else (n for n in _LIST_NAMES if keys.get(n) in lists))
    if not main:
        others = [key for key in lists if key not in (request, reply, history)]
        if others and len(lists) > 1:
            raise InputError(
                f"Several columns of {table.file.name} hold conversations. {listed(table.names)} "
                "Name one with data.column."
            )
        if not (lists or (request and reply)):
            return None
        main = next(iter(others), None)
    if main and reply in lists and reply != main and _roles_in(cells[main]) >= {"assistant"}:
        reply = None  # such as `chosen`, beside `messages` or `rejected`
    context = first(_CONTEXTS, request) if request else None
    parts = [key for key in dict.fromkeys([request, context, main, reply]) if key]
    schema = Schema(
        system,
        history if history not in parts else None,
        tuple(key for key in parts if key not in (*lists, reply)),
        tuple(key for key in parts if key in lists),
        reply if reply not in lists else None,
    )
    if column is None:
        _require_both_sides(table, schema, cells)
    return schema


def _named_schema(table: Table, named: list[str], lists: list[str], system: str | None) -> Schema:
    """The schema for several named columns: the last is the reply, and the others the request."""
    keys = {plain(key): key for key in table.keys}
    for name in named:
        if plain(name) not in keys:
            raise InputError(f"{table.file.name} has no column '{name}'. {listed(table.names)}")
    *request, reply = (keys[plain(name)] for name in named)
    return Schema(
        system if system not in request else None,
        request=tuple(key for key in request if key not in lists),
        lists=tuple(key for key in (*request, reply) if key in lists),
        reply=reply if reply not in lists else None,
    )


def _require_both_sides(table: Table, schema: Schema, cells: dict[str, list[Any]]) -> None:
    """Refuse conversations that lack one side, while a column that is not read holds text."""
    sides = {side for key in schema.lists for side in _roles_in(cells[key])}
    sides |= {"user"} if schema.request else set()
    sides |= {"assistant"} if schema.reply else set()
    if len(sides) > 1 or not schema.lists:
        return
    for key, column in cells.items():
        holds_text = any(map(has_letters, column)) and not holds_identifiers(key, column)
        if holds_text and key not in schema.columns:
            listed_in = schema.lists[0]
            both = f"{key},{listed_in}" if "assistant" in sides else f"{listed_in},{key}"
            raise InputError(
                f"The conversations in '{listed_in}' of {table.file.name} have only one side, and "
                f"'{key}' holds text too. If that is the other side, set data.column={both}. If "
                f"not, set data.column={listed_in}."
            )


def conversations_in(
    table: Table, schema: Schema, notes: Notes, fields: Collection[str] = ()
) -> Iterator[Conversation]:
    """Each row's conversation, even an empty one. `fields` are further columns to keep."""
    needed = schema.lists[-1] if schema.lists else schema.columns[-1]
    kept = [key for key in table.keys if key in fields]
    for record in table.read([*schema.columns, *kept], _NOT_IN_TEXT):
        table.require_key(record, needed)
        others = {name: unpack(record.cells.get(plain(name))) for name in fields}
        filled = {name: cell for name, cell in others.items() if cell not in (None, "")}
        yield Conversation(schema.turns(record, notes), filled, record.place)


def _holds_messages(cells: list[Any]) -> bool:
    """Whether most non-empty cells hold a list of messages, so that no stray cell decides."""
    values = [value for cell in cells[:20] if (value := _as_list(cell))]
    return 2 * sum(isinstance(v, list) and _is_message(v[0]) for v in values) > len(values)


def _roles_in(cells: list[Any]) -> set[str]:
    """The roles that occur in a column of message lists, except "system"."""
    items = (
        item for cell in cells if isinstance(messages := _as_list(cell), list) for item in messages
    )
    roles = {_read_role(item) for item in items if _is_message(item)}
    return roles - {"system"}


def _as_list(cell: Any) -> Any:
    value = unpack(cell)
    if isinstance(value, dict) and _is_message(value):
        return [value]
    # Hugging Face turns a sequence of objects into an object of lists.
    if isinstance(value, dict) and all(isinstance(part, list) for part in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return value


def _listed_turns(record: Record, name: str, notes: Notes) -> list[Turn]:
    items, turns = _as_list(record.cells.get(plain(name))) or [], []
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, list) and [type(part) for part in item] == [str, str]:  # Alpaca's
            turns += [Turn(Message(*said)) for said in zip(_PAIR, map(_clean, item), strict=True)]
        else:
            turns.append(_read_turn(item, record.place, notes))
    return [turn for turn in turns if turn.message.content.strip() or turn.message.tool_calls]


class Rendered(NamedTuple):
    text: str
    assistant: list[tuple[int, int]]  # the slices of `text` that the assistant wrote


def render(messages: Iterable[Message]) -> Rendered:
    """A line such as "User: ..." for each message, and one of JSON for each call of a tool."""
    pieces, spans, length = [], [], 0
    for message in messages:
        role, body = message.role, message.text
        pieces.append(f"{role.capitalize()}: {body}\n")
        length += len(pieces[-1])
        if role == "assistant":
            spans.append((length - 1 - len(body), length - 1))
    return Rendered("".join(pieces), spans)


def _is_message(item: Any) -> bool:
    has_role = isinstance(item, dict) and isinstance(item.get(_key(item, _ROLE_KEYS)), str)
    return has_role and any(key in item for key in (*_TEXT_KEYS, *_CALL_KEYS))


def _read_role(item: Cells) -> str:
    role = _clean(plain(item[_key(item, _ROLE_KEYS) or ""]))
    return _ROLES.get(role, role)


def _read_turn(item: Any, place: str, notes: Notes) -> Turn:
    """One item of a list of messages. `place` names the row, for errors."""
    role_key = _key(item, _ROLE_KEYS) if isinstance(item, dict) else None
    if not role_key or not isinstance(item[role_key], str):
        raise InputError(
            f"{place} holds {item!r:.40}, which is no message. Each needs a role, as in "
            '{"role": "user", "content": "..."}.'
        )
    role = _read_role(item)
    if role not in ("system", "user", "assistant", "tool"):
        notes.add("Roles that are kept as written, as neither user nor assistant", role[:40])
    text_key, call_key = _key(item, _TEXT_KEYS), _key(item, _CALL_KEYS)
    calls = unpack(item.get(call_key) or [])
    calls = list(calls) if isinstance(calls, list) else [calls]
    content = _read_content(item.get(text_key), place, notes, calls)
    used = role_key, text_key, call_key
    fields = {key: cell for key, cell in item.items() if key not in used and holds_data(cell)}
    if fields and not calls and item.keys().isdisjoint(_TEXT_KEYS):
        raise InputError(
            f"{place} has a message with {', '.join(map(repr, fields))}, but no 'content'. Put "
            "its text there."
        )
    notes.account_for(fields, (), _NOT_IN_TEXT)
    read = [_tool_call(call, notes) for call in calls]
    message = Message(role, content, tuple(call for call, _ in read))
    return Turn(message, fields, tuple(call_id for _, call_id in read))


def _read_content(content: Any, place: str, notes: Notes, calls: list[Any]) -> str:
    """The text of a string or of typed parts. Parts that call a tool are added to `calls`."""
    if isinstance(content, list):
        return "\n".join(filter(None, (_read_content(p, place, notes, calls) for p in content)))
    if not isinstance(content, dict):
        return "" if content is None else _clean(str(content))
    kind = content.get("type")
    if kind in ("tool_use", "tool_call"):
        calls.append(content)
        return ""
    if any(word in str(kind) for word in _MEDIA) and not holds_data(content.get("text")):
        notes.add("Parts of messages that are not text, such as images, left out", str(kind)[:40])
        return ""
    if key := _key(content, _TEXT_KEYS):
        notes.account_for(content, (key, "type"), _NOT_IN_TEXT)
        return _read_content(content[key], place, notes, calls)
    if kind is None:  # A tool's result
        return _json(content)
    others = [key for key, cell in content.items() if key != "type" and holds_data(cell)]
    if others and "text" in str(kind):
        raise InputError(
            f"{place} has a part of the type {kind!r:.40} with {others!r:.80}, but no 'text'. Put "
            "its text there."
        )
    notes.account_for(content, ("type",), _NOT_IN_TEXT)
    return ""


def _tool_call(call: Any, notes: Notes) -> tuple[ToolCall, str | None]:
    """A message's call of a tool, and the call's id."""
    function = (call.get("function") or call) if isinstance(call, dict) else call
    if not isinstance(function, dict):
        return ToolCall("", _json(function)), None
    key = _key(function, _ARGUMENT_KEYS)
    notes.account_for(call | function, ("type", "function", "name", key), _NOT_IN_TEXT)
    arguments = function.get(key) or {}
    as_json = _clean(arguments) if isinstance(arguments, str) else _json(arguments)
    return ToolCall(_clean(str(function.get("name") or "")), as_json), call.get("id")


def _key(cells: Cells, keys: Iterable[str]) -> str | None:
    """The first of `keys` whose value is not None, which Parquet fills in for a missing key."""
    return next((key for key in keys if cells.get(key) is not None), None)


def _json(value: Any) -> str:
    return _clean(json.dumps(value, ensure_ascii=False, default=str))


def _clean(text: str) -> str:
    """Fix line ends and lone surrogates now, so that offsets into the rendered text stay valid."""
    text = LINE_END.sub("\n", text) if "\r" in text else text
    return text if text.isascii() else HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
