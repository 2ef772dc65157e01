"""From bytes to text: the same text however the file was saved, or a message that says why not."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ...search_spaces.errors import InputError
from .files import BLOCK, Input
from .notes import Notes

LONGEST_ROW = 1 << 26
_HEAD = 1 << 13
_LINE_ENDS = "CRLF or CR line ends read as LF"
# No legacy encoding is guessed: most bytes are valid in all of them, so a wrong guess is silent.
_WITH_BOM = "utf-8-sig", "utf-16", "utf-32"
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
BINARY_ENDINGS = {".bin", ".npy", ".npz", ".pt", ".pth", ".pkl", ".safetensors", ".arrow", ".pyc"}


class BinaryError(InputError):
    """A file is not text in any encoding."""


def find_encoding(file: Input, declared: str | None) -> str:
    """The encoding by the byte-order mark, else as declared, else by its zero bytes, or UTF-8."""
    with file.open() as stream:
        head = stream.read(_HEAD)
    if (marked := json.detect_encoding(head)) in _WITH_BOM:
        return marked
    # It tells UTF-16 and UTF-32 by an ASCII character at the start, so it is given the first one.
    encoding = declared or json.detect_encoding(head[max(0, head.find(0)) // 2 * 2 :])
    if not _is_text(file, head, encoding, declared=bool(declared)):
        raise _binary(file)
    return encoding


def _is_text(file: Input, head: bytes, encoding: str, declared: bool) -> bool:
    """Whether `head` can be the start of a corpus. A few control characters are allowed."""
    # Most byte pairs are valid UTF-16, so a file that may hold token ids is checked byte by byte.
    by_bytes = encoding == "utf-8" or file.plain_name.suffix in BINARY_ENDINGS
    text = head.decode("latin-1" if by_bytes else encoding, "replace")
    if head.startswith(b"%PDF-") or len(_CONTROLS.findall(text)) > 1 + len(text) // 20:
        return False
    if declared:  # If the user named the encoding, a stray NUL is allowed.
        return True
    in_ascii = sum(map(str.isascii, text))  # Spaces and line ends are among them.
    return "\0" not in text and (by_bytes or 16 * in_ascii > len(text))


def _binary(file: Input) -> BinaryError:
    text = (
        f"{file.name} is a binary file: it holds zero or control bytes, or is a PDF. Export it as "
        "UTF-8 text without such bytes, or unpack it. Token ids are read from unpacked "
        "files with llm.c's header, or with names like nanoGPT's train.bin and val.bin."
    )
    if file.plain_name.suffix not in BINARY_ENDINGS:
        text += " If it is UTF-16 without a byte-order mark, set data.encoding=utf-16-le or -be."
    return BinaryError(text)


@contextmanager
def open_text(
    file: Input, declared: str | None, notes: Notes, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """Open `file` as text without a byte-order mark. `newline` is as for `open`."""
    encoding = find_encoding(file, declared)
    if encoding == "utf-8-sig":
        notes.add("Byte-order mark removed", file.name)
    elif encoding != "utf-8":
        notes.add(f"Read as {encoding}", file.name)
    with file.open() as stream, io.TextIOWrapper(stream, encoding, newline=newline) as text:
        try:
            yield text
        except UnicodeError:
            raise InputError(
                f"Cannot tell the encoding of {file.name}: line {_bad_line(file, encoding):,} is "
                f"not valid {encoding.removesuffix('-sig')}. Save the file as UTF-8, or name its "
                "encoding, such as data.encoding=cp1252 for Western European Windows."
            ) from None
        if text.newlines not in (None, "\n"):
            notes.add(_LINE_ENDS, file.name)


def _bad_line(file: Input, encoding: str) -> int:
    """Read again to find the first undecodable line, so that good files pay nothing for it."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for block in file.blocks():
        state = decoder.getstate()
        try:
            line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            decoder.setstate(state)
            decoder.errors = "ignore"
            return line + decoder.decode(block[: error.start]).count("\n")
        except UnicodeError:  # "utf-16" was declared, and there is no byte-order mark.
            break
    return line


def read_lines(file: Input, declared: str | None, notes: Notes) -> Iterator[str]:
    """The lines as `wc -l` counts them, so that a stray CR in one is a space.

    A CR ends lines too where most lines end so, and in CSV, whose standard has it that way. A line
    that is too long is refused before it fills the memory.
    """
    with open_text(file, declared, Notes(), newline="") as text:
        start = text.read(BLOCK).replace("\r\n", "\n")
    ends_with_cr = start.count("\r") > start.count("\n") or file.plain_name.suffix == ".csv"
    with open_text(file, declared, notes, None if ends_with_cr else "\n") as text:
        while line := text.readline(LONGEST_ROW + 1):
            if len(line) > LONGEST_ROW:
                raise InputError(
                    f"{file.name} has a line of more than {LONGEST_ROW:,} characters. "
                    "Split it into several rows, or save the text as a .txt file."
                )
            if "\r" in line:
                body = line.rstrip("\r\n")
                stray = "\r" in body
                notes.add("A CR within a line read as a space" if stray else _LINE_ENDS, file.name)
                line = body.replace("\r", " ") + "\n"
            yield line
