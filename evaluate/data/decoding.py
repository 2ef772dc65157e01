"""From bytes to text: the same text however the file was saved, or a message that says why not."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ...search_spaces.errors import InputError
from .files import BLOCK, Input
from .notes import Notes

LONGEST_ROW = 1 << 26
_HEAD = 1 << 13
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
BINARY_ENDINGS = {".bin", ".npy", ".npz", ".pt", ".pth", ".pkl", ".safetensors", ".arrow", ".pyc"}


class BinaryError(InputError):
    """A file is not text in any encoding."""


def find_encoding(file: Input, declared: str | None) -> str:
    """The encoding by the byte-order mark, else as declared, else by the look of the start."""
    with file.open() as stream:
        head = stream.read(_HEAD)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if declared:
        if _is_binary(file, head, declared):
            raise _binary(file)
        return declared
    if _is_text(head.decode("latin-1")) and not head.startswith(b"%PDF-"):
        return "utf-8"
    # In UTF-16, spaces, line ends and Latin letters put zeros on one side of each pair of bytes.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(8 * min(even, odd), len(head) // 32):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if _is_text(head.decode(encoding, "replace")):
            return encoding
    raise _binary(file)


def _is_binary(file: Input, head: bytes, declared: str) -> bool:
    """A named encoding excuses a stray zero, but makes no text of numbers."""
    # Most pairs of bytes are some letter in UTF-16, so token ids must be told byte by byte.
    encoding = "latin-1" if file.plain_name.suffix in BINARY_ENDINGS else declared
    text = head.decode(encoding, "replace")
    return head.startswith(b"%PDF-") or not _is_text(text.replace("\0", "\1"))


def _binary(file: Input) -> BinaryError:
    return BinaryError(
        f"{file.name} is a binary file: it holds zero or control bytes, or is a PDF. Export it as "
        "UTF-8 text without such bytes, or unpack it. If it holds token ids, as nanoGPT's "
        "train.bin does, give the text that they were made from, such as input.txt."
    )


def _is_text(head: str) -> bool:
    return "\0" not in head and len(_CONTROLS.findall(head)) <= 1 + len(head) // 20


@contextmanager
def open_text(file: Input, declared: str | None, notes: Notes) -> Iterator[io.TextIOWrapper]:
    """Open `file` as text without a byte-order mark, in which every line ends with LF."""
    encoding = find_encoding(file, declared)
    if encoding == "utf-8-sig":
        notes.add("Byte-order mark removed", file.name)
    elif encoding != "utf-8":
        notes.add(f"Read as {encoding}", file.name)
    with file.open() as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            yield text
        except UnicodeError:
            raise InputError(
                f"Cannot tell the encoding of {file.name}: line {_bad_line(file, encoding):,} is "
                f"not valid {encoding.removesuffix('-sig')}. Save the file as UTF-8, or name its "
                "encoding, such as data.encoding=cp1252 for Western European Windows."
            ) from None
        if text.newlines not in (None, "\n"):
            notes.add("CRLF or CR line ends read as LF", file.name)


def _bad_line(file: Input, encoding: str) -> int:
    """Read again to find the first undecodable line, so that good files pay nothing for it."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with file.open() as stream:
        while block := stream.read(BLOCK):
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
    """The lines of a table. One that is too long is refused before it fills the memory."""
    with open_text(file, declared, notes) as text:
        while line := text.readline(LONGEST_ROW + 1):
            if len(line) > LONGEST_ROW:
                raise InputError(
                    f"{file.name} has a line of more than {LONGEST_ROW:,} characters. "
                    "Split it into several rows, or save the text as a .txt file."
                )
            yield line
