"""Which file belongs to which split: by a published corpus's layout, or by the words in names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...search_spaces.errors import InputError
from .files import BLOCK, Input
from .notes import Notes, listing

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}
_SPLIT = "(train|valid|test)"
# Files that usually come with a published corpus, and so do not count as text that is left out.
_COMPANIONS = re.compile(
    r"(^|/)(readme|licen[cs]e|copying)[^/]*$|(^|/)simple-examples/|(^|/)ptb\.char\."
    r"|(^|/)(enwik8|text8)/(train|valid|test)\.txt$"
)
_USUAL_COMPRESSION = 3  # the ratio that is assumed for text
_TRUST_NAMES = "If that is meant, set data.splits=names."
_IGNORE_NAMES = "To read every file and cut the splits from the whole, set data.splits=cut."


@dataclass(frozen=True)
class Layout:
    """A published corpus: the paths of its files, and how its papers tokenize it."""

    title: str
    pattern: str
    tokenizer: str
    lowercase: bool = False

    def holds(self, file: Input) -> bool:
        return re.search(rf"/(?:{self.pattern})$", f"/{_place(file)}") is not None


def _place(file: Input) -> str:
    return f"{file.path.parent.name.lower()}/{file.plain_name}"


# The second forms are the folders that Transformer-XL's getdata.sh leaves.
LAYOUTS = (
    Layout("WikiText", rf"wiki\.{_SPLIT}\.tokens|wikitext-(2|103)/{_SPLIT}\.txt", "word"),
    Layout("raw WikiText", rf"wiki\.{_SPLIT}\.raw", "char"),
    Layout("Penn Treebank", rf"ptb\.{_SPLIT}\.txt|penn/{_SPLIT}\.txt", "word", lowercase=True),
    Layout("enwik8", "enwik8", "byte"),
    Layout("text8", "text8", "char"),
    Layout("enwik8", rf"enwik8/{_SPLIT}\.txt\.raw", "byte"),
    Layout("text8", rf"text8/{_SPLIT}\.txt\.raw", "char"),
)


def recognise(files: Sequence[Input], notes: Notes) -> tuple[Layout | None, list[Input]]:
    """The published corpus among `files`, with its files. If there is none: None, and all files."""
    for layout in LAYOUTS:
        # An archive often lies beside what was unpacked from it: take each file name once.
        by_name: dict[str, Input] = {}
        for file in sorted(filter(layout.holds, files), key=lambda file: file.archive is None):
            duplicate = by_name.get(file.plain_name.name)
            if (
                duplicate
                and duplicate.plain_name != file.plain_name
                and bool(duplicate.archive) == bool(file.archive)
            ):
                raise InputError(
                    f"There are two {layout.title} corpora here, with {duplicate.name} and "
                    f"{file.name}. Give the folder of one."
                )
            by_name[file.plain_name.name] = file
        if by_name:
            for file in files:
                if file not in by_name.values():
                    notes.add(f"Left out, as a copy or no part of {layout.title}", file.name)
            return layout, list(by_name.values())
    return None, list(files)


def split_of(file: Input) -> str | None:
    """The split that the file's name tells, or else the nearest folder's; None if none does."""
    return next(filter(None, map(split_in, reversed(file.plain_name.parts))), None)


def split_in(name: str) -> str | None:
    """The one split that is a word of a file's or a folder's name."""
    splits = {SPLIT_WORDS.get(word) for word in re.findall(r"[^\W\d_]+", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def assign_splits(files: Sequence[Input], notes: Notes) -> dict[str, list[Input]]:
    """The files of each split that has any. Without held-out files, all are training text."""
    named: dict[str | None, list[Input]] = {}
    for file in files:
        named.setdefault(split_of(file), []).append(file)
    if len(named) == 1 or not named.keys() & {"valid", "test"}:
        return {"train": list(files)}
    unnamed = named.pop(None, [])
    # A few other files are a README and the like; a great many are the corpus itself.
    if unnamed and ("train" not in named or len(unnamed) > 0.75 * len(files)):
        named["train"] = [*named.get("train", []), *unnamed]
        remark = "Taken as training text, though named for no split"
    else:
        remark = "Left out, as named for no split"
    for file in unnamed:
        notes.add(remark, file.name)
    return {split: files for split, files in named.items() if split}


def require_most_used(
    files: Sequence[Input], splits: dict[str, list[Input]], layout: Layout | None, labelled: bool
) -> None:
    """Refuse `splits` if most of the text is not trained on, perhaps by an accident of naming."""
    if len(splits.get("train", [])) == len(files):
        return
    used = {file.name for members in splits.values() for file in members}
    copies = {file.plain_name.name for file in files if layout and file.name in used}
    unused = [
        file
        for file in files
        if file.name not in used
        and file.plain_name.name not in copies
        and not _COMPANIONS.search(_place(file))
    ]
    sizes = {split: sum(map(_text_size, members)) for split, members in splits.items()}
    lost = sum(map(_text_size, unused))
    total = lost + sum(sizes.values())
    if 2 * lost > total:
        reason = f"are no part of {layout.title}" if layout else "are named for no split"
        raise InputError(
            f"Most of the text ({lost / total:.0%}) would be left out, in files that {reason}: "
            f"{_largest(unused)}. Only {_largest([f for f in files if f.name in used])} would be "
            f"read. {_IGNORE_NAMES} {_TRUST_NAMES}"
        )
    if layout or "train" not in splits:
        return
    held = [file for split in ("valid", "test") for file in splits.get(split, [])]
    named = any(map(split_of, splits["train"]))
    if named and labelled:  # Learning from a few examples is usual.
        return
    largest = max(sizes.get("valid", 0), sizes.get("test", 0))
    by_chance = not named or not all(map(_named_for_split_alone, held))
    if 4 * sizes["train"] < total or (by_chance and 2 * largest > total):
        raise InputError(
            f"Only {sizes['train'] / total:.0%} of the text would be trained on, because these "
            f"files are held out by their names: {_largest(held)}. {_IGNORE_NAMES} {_TRUST_NAMES}"
        )


def _named_for_split_alone(file: Input) -> bool:
    """As in test.txt, dev/a.txt or test-00001.parquet, but not in `driving test.txt`."""
    return any(re.split(r"[.\d]|[-_]\d", part)[0] in SPLIT_WORDS for part in file.plain_name.parts)


def _text_size(file: Input) -> int:
    """The uncompressed size in bytes; an estimate for a large file or one of the test split."""
    if not file.compression:
        return file.size
    start = b""
    if split_of(file) != "test":
        with file.open() as stream:
            start = stream.read(BLOCK)
        if len(start) < BLOCK:
            return len(start)
    return max(len(start), _USUAL_COMPRESSION * file.size)


def _largest(files: Sequence[Input]) -> str:
    return listing(file.name for file in sorted(files, key=lambda file: -file.size))
