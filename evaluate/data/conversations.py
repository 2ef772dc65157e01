"""Which columns of a table make a conversation: `messages`, ShareGPT, Alpaca and TRL's forms."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...search_spaces.errors import InputError
from .messages import (
    NOT_IN_TEXT,
    Message,
    Turn,
    clean,
    is_message,
    read_content,
    read_role,
    read_turn,
)
from .notes import Notes
from .tables.base import Cells, Record, Table
from .tables.columns import has_letters, holds_identifiers, listed, named_columns, plain
from .tables.literals import unpack

_LIST_NAMES = "messages", "conversations", "conversation"
_SYSTEM_NAMES = "system", "system_prompt", "system_message"
# Alpaca and similar formats: the columns that make up the user's message, and that of the reply.
_REQUESTS = "instruction", "prompt", "query", "question", "input", "inputs"
_CONTEXTS = "input", "context"
_REPLIES = "output", "response", "completion", "targets", "chosen"
_PAIR = "user", "assistant"  # in a `history` of plain texts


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
                notes.account_for(dict.fromkeys(names, text), (), NOT_IN_TEXT)

        if self.reply:
            text = clean(record.text(plain(self.reply)))
            add(len(turns), "assistant", text, [self.reply], roles[-1:] != ["assistant"])
        if self.request:
            asked = filter(str.strip, (record.text(plain(name)) for name in self.request))
            text = clean("\n\n".join(asked))
            add(start, "user", text, self.request, roles[start : start + 1] != ["user"])
        if self.history:
            turns[start:start] = _listed_turns(record, self.history, notes)
        if turns and self.system:
            text = read_content(record.cells.get(plain(self.system)), record.place, notes, [])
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
    if main and reply in lists and reply != main and _sides(cells[main]) >= {"assistant"}:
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
    """Several columns: the last is the reply, and those before it the request."""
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
    sides = {side for key in schema.lists for side in _sides(cells[key])}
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
    for record in table.read([*schema.columns, *kept], NOT_IN_TEXT):
        if table.rows_have_keys and plain(needed) not in record.cells:
            raise table.lacks(record.place, needed)
        others = {name: unpack(record.cells.get(plain(name))) for name in fields}
        given = {name: cell for name, cell in others.items() if cell not in (None, "")}
        yield Conversation(schema.turns(record, notes), given, record.place)


def _holds_messages(cells: list[Any]) -> bool:
    """Whether most non-empty cells hold a list of messages, so that no stray cell decides."""
    values = [value for cell in cells[:20] if (value := _as_list(cell))]
    return 2 * sum(isinstance(v, list) and is_message(v[0]) for v in values) > len(values)


def _sides(cells: list[Any]) -> set[str]:
    """The roles that occur in a column of message lists, except "system"."""
    items = (
        item for cell in cells if isinstance(messages := _as_list(cell), list) for item in messages
    )
    roles = {read_role(item) for item in items if is_message(item)}
    return roles - {"system"}


def _as_list(cell: Any) -> Any:
    value = unpack(cell)
    if isinstance(value, dict) and is_message(value):
        return [value]
    # Hugging Face turns a sequence of objects into an object of lists.
    if isinstance(value, dict) and all(isinstance(part, list) for part in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return value


def _listed_turns(record: Record, name: str, notes: Notes) -> list[Turn]:
    items, turns = _as_list(record.cells.get(plain(name))) or [], []
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, list) and [type(part) for part in item] == [str, str]:  # Alpaca's
            turns += [Turn(Message(*said)) for said in zip(_PAIR, map(clean, item), strict=True)]
        else:
            turns.append(read_turn(item, record.place, notes))
    return [turn for turn in turns if turn.message.content.strip() or turn.message.tool_calls]
