"""Pairs of sentences: from one line file for each language, or from a table."""

import locale
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from os.path import commonprefix
from statistics import mode
from typing import Any

import numpy as np

from ....search_spaces.errors import InputError
from ...data.config import DataConfig
from ...data.decoding import read_lines
from ...data.example_corpus import ExampleFormat
from ...data.files import Input
from ...data.notes import Notes, listing
from ...data.sources import find_source
from ...data.tables.base import Record
from ...data.tables.columns import ID_COLUMNS, SAMPLE_ROWS, has_letters, holds_identifiers, plain
from ...data.tables.literals import unpack
from ...data.tables.reader import is_table, open_table
from ...data.tables.sheets import extent
from ...data.tokenization.tokenizer import ByteTokenizer, Tokenizer
from ...data.tokenization.vocabulary import learn
from ...runtime.extras import require_installed

Pair = tuple[str, str]

LONGEST_SENTENCE = 4096  # in characters
_ROLES = (
    *(("source", "target"), ("src", "tgt"), ("src", "trg"), ("src", "ref"), ("input", "output")),
    ("source_text", "target_text"),
)
# Codes and names, such as "de" and "german", and the other words that only a header has.
_LANGUAGES = {re.split(r"[_.@-]", name)[0] for name in locale.locale_alias} | {"zh", "hindi"}
_HEADER_WORDS = {"id", "translation", "text", "sentence", *(r for pair in _ROLES for r in pair)}
_COLUMN_NAME = re.compile(r"([^\W\d][\w-]*( \w+)?)?")
_QUOTED = re.compile(r'"([^"]|"")*"')
_COMPANIONS = re.compile(r"readme|licen[cs]e")
_MOST_LANGUAGES = 16  # that a message lists


class Pairs(ExampleFormat):
    """A pair is stored as: start, the source's tokens, end, the target's tokens, end."""

    examples = "pairs of sentences"
    markers = 2  # start and end, in that order

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(data)
        if data.tokenizer not in ("auto", "bpe", "byte"):
            raise InputError(
                "A translator must be able to spell its references: set data.tokenizer to bpe or "
                "byte."
            )
        require_installed("sacrebleu", "translate", "Translation")
        source, notes = find_source(data.source), Notes()
        first = source.files.get("train", source.all_files)
        self.languages = direction(languages_of(first, data), data, source.name)
        files = {split: self._files_to_read(part, notes) for split, part in source.files.items()}
        way = "Translating from '{}' to '{}'. For the reverse, set data.languages={},{}."
        remarks = [*source.notes, way.format(*self.languages, *self.languages[::-1])]
        kept = {split: part for split, part in files.items() if part}
        self.source = replace(source, files=kept, layout=None, notes=remarks + notes.lines())

    @property
    def settings(self) -> dict[str, Any]:
        return {"data.languages": self.languages}

    @property
    def key(self) -> object:
        return self.languages, self.data.encoding

    def read(self, files: Sequence[Input], notes: Notes) -> list[Pair]:
        pairs = []
        for place, texts in self._rows(files, notes):
            source, target = (sentence(text, place) for text in texts)
            if source and target:
                pairs.append((source, target))
            elif source or target:
                notes.add("Left out, as empty in one language", place)
        return pairs

    def group(self, example: Pair) -> str:
        return example[0]

    def learn(self, examples: Sequence[Pair]) -> Tokenizer:
        """One vocabulary for both languages."""
        if self.data.tokenizer == "byte":
            return ByteTokenizer()
        texts = (f" {text}" for pair in examples for text in pair)
        return learn("bpe", texts, self.data.max_vocabulary, lowercase=False)

    def encode(self, examples: Sequence[Pair], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        start, end = [tokenizer.size], [tokenizer.size + 1]
        for pair in examples:
            source, target = (encode_sentence(text, tokenizer) for text in pair)
            yield np.concatenate([start, source, end, target, end])

    def _files_to_read(self, files: Sequence[Input], notes: Notes) -> list[Input]:
        """The tables, and each pair of line files with its source first."""
        kept = [file for file in files if is_table(file)]
        for group in line_files(files, self.languages).values():
            present = [group[name] for name in self.languages if name in group]
            if len(present) == 1:
                [missing] = set(self.languages) - group.keys()
                raise InputError(f"{present[0].name} has no file for '{missing}' beside it.")
            kept += present
        names = {file.name for file in kept}
        for file in files:
            if file.name not in names:
                notes.add("Left out, as neither a table nor in one of the languages", file.name)
        return kept

    def _rows(self, files: Sequence[Input], notes: Notes) -> Iterator[tuple[str, Pair]]:
        """Each pair with its place, for messages."""
        for file in filter(is_table, files):
            for record in records(file, self.data, notes):
                notes.account_for(record.cells, self.languages)
                source, target = (_cell(record, name) for name in self.languages)
                yield record.place, (source, target)
        for group in line_files(files, self.languages).values():
            sides = [group[name] for name in self.languages]
            sources, targets = (lines_of(file, self.data, notes) for file in sides)
            if len(sources) != len(targets):
                raise InputError(
                    f"{sides[0].name} has {len(sources):,} lines, and {sides[1].name} has "
                    f"{len(targets):,}. Each line must translate the same line of the other."
                )
            for number, pair in enumerate(zip(sources, targets, strict=True), 1):
                yield f"Line {number:,} of {sides[0].name}", pair


def read_sources(data: DataConfig, notes: Notes) -> list[tuple[str | None, str]]:
    """The sentences to translate: a file's lines, a table's column, or a folder's test split.

    Each is a pair of its id, if it has one, and its text.
    """
    source = find_source(data.source)
    files = source.files.get("test", source.all_files)
    language = data.languages[0] if data.languages else ""
    if len(files) > 1:
        groups = line_files(files, data.languages).values()
        files = [*filter(is_table, files), *(g[language] for g in groups if language in g)]
    if not files:
        raise InputError(f"{source.name} has no table, and no file for '{language}'.")
    for remark in source.notes:
        notes.tell(remark)
    for name in sorted({f.name for f in source.all_files} - {f.name for f in files}):
        notes.add("Not translated", name)
    sources: list[tuple[str | None, str]] = []
    for file in files:
        if is_table(file):
            sources += _column_of(file, data, notes)
        else:
            lines = enumerate(lines_of(file, data, notes), 1)
            sources += [(None, sentence(line, f"Line {k:,} of {file.name}")) for k, line in lines]
    return sources


def _column_of(file: Input, data: DataConfig, notes: Notes) -> Iterator[tuple[str | None, str]]:
    if data.column:
        data = data.model_copy(update={"languages": (plain(data.column), "")})
    rows = list(records(file, data, notes))
    names = text_columns(rows)
    if data.languages and (data.column or data.languages[0] in names):
        column = data.languages[0]
    else:
        column = names[0] if len(names) == 1 else direction(names, data, file.name)[0]
    for row in rows:
        id_column = next((name for name in ID_COLUMNS if name in row.cells), "id")
        notes.account_for(row.cells, (column, id_column))
        yield row.text(id_column).strip() or None, sentence(_cell(row, column), row.place)


def sentence(text: str, place: str) -> str:
    """`text` with single spaces for all white space. One that is too long is refused."""
    if len(text) > LONGEST_SENTENCE:
        raise InputError(
            f"{place} has {len(text):,} characters, and the limit for a sentence is "
            f"{LONGEST_SENTENCE:,}. Split it."
        )
    return " ".join(text.split())


def encode_sentence(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """The space gives its first word the tokens that it has elsewhere."""
    return tokenizer.encode(f" {text}")


def _cell(record: Record, name: str) -> str:
    if name not in record.cells:
        raise InputError(
            f"{record.place} has no '{name}', only {listing(map(repr, record.cells))}."
        )
    return record.text(name)


def line_files(files: Sequence[Input], named: Pair | None) -> dict[str, dict[str, Input]]:
    """The files with a sentence on each line, by their name without the language, then by language.

    A language that is `named` may be anywhere in a name. Any other is the name's last word, as in
    `val.de`, `val_de.txt` and `de.txt`, or else the part in which the only two names differ.
    """
    names = {
        file: str(file.plain_name).removesuffix(".txt")
        for file in files
        if not is_table(file) and not _COMPANIONS.match(file.plain_name.name)
    }
    languages = "|".join(map(re.escape, sorted(named or (), key=len, reverse=True)))
    patterns = [rf"(.*)(?<![a-z0-9])({languages})(?![a-z0-9])(.*)"] if named else []
    groups: dict[str, dict[str, Input]] = defaultdict(dict)
    for file, name in names.items():
        matches = (re.fullmatch(pattern, name) for pattern in [*patterns, "(.*?)([a-z]+)()"])
        if match := next(filter(None, matches), None):
            other = groups[f"{match[1]}*{match[3]}"].setdefault(match[2], file)
            if other is not file:
                raise InputError(f"{other.name} and {file.name} seem to be copies. Remove one.")
    if len(names) != 2 or any(len(group) == 2 for group in groups.values()):
        return groups
    by_language = {name: file for group in groups.values() for name, file in group.items()}
    if named and by_language.keys() == set(named):  # as in x-src.eng.txt and x-ref.deu.txt
        return {"*": by_language}
    return groups if named else {"*": dict(zip(_differences(*names.values()), names, strict=True))}


def _differences(first: str, second: str) -> list[str]:
    """The two names without the words that both begin and end with."""
    words = [re.split(r"([./_-])", name) for name in (first, second)]
    start, end = (len(commonprefix([parts[::step] for parts in words])) for step in (1, -1))
    return ["".join(parts[start : len(parts) - end]) or parts[-1] for parts in words]


def languages_of(files: Sequence[Input], data: DataConfig) -> list[str]:
    """The languages of the line files that have a partner, or else of the first table."""
    groups = [group for group in line_files(files, data.languages).values() if len(group) > 1]
    if groups:
        names = {name for group in groups for name in group}
        return sorted(names, key=lambda name: (not re.search(r"\b(src|source)\b", name), name))
    for file in filter(is_table, files):
        return text_columns(list(islice(records(file, data, Notes()), SAMPLE_ROWS)))
    return []


def direction(present: list[str], data: DataConfig, name: str) -> Pair:
    for pair in data.languages or (), *_ROLES:
        if pair and set(pair) <= set(present):
            return pair[0], pair[1]
    if len(present) < 2:
        raise InputError(
            f"{name} has no pairs of sentences. Give a folder with a file for each language, such "
            "as train.de and train.en, or a table with a column for each. For other names, give "
            "the part that tells the language, as in data.languages=zh-CN,en."
        )
    if len(present) > 2 or data.languages:
        wanted = f", and not {' and '.join(data.languages)}" if data.languages else ""
        raise InputError(
            f"{name} has {listing(map(repr, present), _MOST_LANGUAGES)}{wanted}. Name the source "
            f"and the target, as in data.languages={present[0]},{present[1]}."
        )
    return present[0], present[1]


def lines_of(file: Input, data: DataConfig, notes: Notes) -> list[str]:
    lines = list(read_lines(file, data.encoding, notes))
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def records(file: Input, data: DataConfig, notes: Notes) -> Iterator[Record]:
    """With Hugging Face's `translation` unfolded. A TSV without a header has columns 1, 2, …"""
    if file.plain_name.suffix == ".tsv" and (first := _first_pair(file, data)):
        yield from _without_header(file, data, all(map(_QUOTED.fullmatch, first)), notes)
        return
    table = open_table(file, data.encoding, ",".join(data.languages or ()) or None, notes)
    is_grid = file.plain_name.suffix in (".csv", ".xlsx")
    if is_grid and table.names and not _is_header(table.names, data):
        raise InputError(
            f"Cannot tell whether the first row of {file.name} is a header or an example: "
            f"{listing(map(repr, table.names))}. If those are names, give the source's and the "
            "target's in data.languages. If not, add a header row, such as source,target."
        )
    for record in table.records():
        if isinstance(nested := unpack(record.cells.get("translation")), dict):
            others = {name: cell for name, cell in record.cells.items() if name != "translation"}
            record = Record(record.place, others | {plain(str(k)): v for k, v in nested.items()})
        yield record


def _is_header(cells: Sequence[str], data: DataConfig) -> bool:
    """Whether a row names a column for sure: as the user did, or by a language or a role."""

    def is_known(name: str) -> bool:
        code = re.split("[_-]", name)[0]
        # "No" and "Hi" are sentences, and "no", "HI" and "German" are languages.
        is_language = plain(code) in _LANGUAGES and (len(code) > 3 or not code.istitle())
        return is_language or plain(name) in _HEADER_WORDS or "_" in name

    names = [cell.strip(' "') for cell in cells]
    named = set(data.languages or ()) & set(map(plain, names))
    return bool(named) or any(is_known(name) for name in names if " " not in name)


def _first_pair(file: Input, data: DataConfig) -> list[str]:
    """A TSV's first cells, unless they are a header or a title."""
    line = next(filter(str.strip, read_lines(file, data.encoding, Notes())), "")
    cells = [cell for cell in map(str.strip, line.split("\t")) if cell]
    if data.languages and all(map(str.isdecimal, data.languages)) and len(cells) > 1:
        return [] if set(data.languages) <= set(cells) else cells
    if len(cells) < 2 or not all(_COLUMN_NAME.fullmatch(cell.strip('"')) for cell in cells):
        return cells if len(cells) > 1 else []
    if not _is_header(cells, data):
        raise InputError(
            f"Cannot tell whether the first line of {file.name} is a header or an example: "
            f"{listing(map(repr, cells))}. If those are names, give the source's and the target's "
            "in data.languages. If not, set data.languages=1,2."
        )
    return []


def _without_header(
    file: Input, data: DataConfig, all_quoted: bool, notes: Notes
) -> Iterator[Record]:
    notes.add("Read without a header", file.name)
    start = islice(read_lines(file, data.encoding, Notes()), SAMPLE_ROWS)
    width = mode(extent(line.split("\t")) for line in start if line.strip())
    for number, line in enumerate(read_lines(file, data.encoding, notes), 1):
        cells, place = line.split("\t"), f"Line {number:,} of {file.name}"
        if extent(cells) > width:
            raise InputError(
                f"{place} has {extent(cells)} cells, and the others have {width}. Remove the tab "
                "within its sentence."
            )
        if line.strip():
            texts = (_unquoted(cell.strip(), all_quoted) for cell in cells)
            yield Record(place, {str(k): text for k, text in enumerate(texts, 1)})


def _unquoted(cell: str, all_quoted: bool) -> str:
    """A sentence may stand in quotation marks of its own, but then has no doubled ones."""
    quoted = _QUOTED.fullmatch(cell) and (all_quoted or '""' in cell)
    return cell[1:-1].replace('""', '"') if quoted else cell


def text_columns(rows: Sequence[Record]) -> list[str]:
    names = dict.fromkeys(name for record in rows for name in record.cells)
    columns = {name: [record.cells.get(name) for record in rows] for name in names}
    return [
        name
        for name, cells in columns.items()
        if any(map(has_letters, cells)) and not holds_identifiers(name, cells)
    ]
