"""Which part of which files makes each split, and the text of such a part."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from ...search_spaces.errors import InputError
from ..runtime.progress import Bar
from . import cache
from .config import SPLITS, DataConfig
from .files import Input
from .notes import Notes, listing
from .sources import Source
from .text import TextReader, slice_text, whole_words
from .tokenization.tokenizer import Unit

_MOST_COMPRESSION = 100  # characters for each byte of a file


@dataclass(frozen=True)
class SplitRange:
    """The text of `files` from the fraction `start` of its length to the fraction `stop`."""

    files: Sequence[Input]
    start: float = 0
    stop: float = 1

    @property
    def is_cut(self) -> bool:
        return (self.start, self.stop) != (0, 1)

    @property
    def share(self) -> str:
        return f"{self.start * 100:g}% to {self.stop * 100:g}%"

    def __str__(self) -> str:
        names = listing(file.name for file in self.files)
        return f"{self.share} of {names}" if self.is_cut else names

    def key(self, config: DataConfig, unit: Unit) -> list[object]:
        """The cache key: all that the text depends on."""
        return [self._content(_reader(config, unit)), self.start, self.stop, unit]

    def read(self, config: DataConfig, unit: Unit, remarks: list[str]) -> Iterator[str]:
        """Stream the text in whole units, then add to `remarks` how the files were read."""
        reader = _reader(config, unit)
        notes = Notes()
        chunks = reader.read(self.files, notes)
        if unit == "word":
            chunks = whole_words(chunks)
        if not self.is_cut:
            yield from chunks
            remarks += notes.lines()
            return
        # Cut by decoded characters, so that the splits do not depend on how the file was saved.
        measured = self._measure(reader)
        if not measured["length"]:
            raise SplitRange(self.files).lacks_text()
        start, stop = (round(share * measured["length"]) for share in (self.start, self.stop))
        yield from slice_text(chunks, start, stop, keep_words=unit == "word")
        remarks += measured["notes"]

    def length_over(self, least: float, config: DataConfig, unit: Unit) -> float:
        """Its characters, or 0 if the files are too small to hold `least`: that spares a pass."""
        if _MOST_COMPRESSION * sum(file.size for file in self.files) < least:
            return 0
        return (self.stop - self.start) * self._measure(_reader(config, unit))["length"]

    def lacks_text(self) -> InputError:
        if self.is_cut:
            return InputError(
                f"The corpus is too small to split: there is no text in {self}. Give more text."
            )
        return InputError(f"{self} is empty: it has no text. Add text, or give another file.")

    def _content(self, reader: TextReader) -> list[object]:
        return [[(file.name, file.digest) for file in self.files], asdict(reader)]

    def _measure(self, reader: TextReader) -> cache.Record:
        def read() -> cache.Record:
            notes = Notes()
            with Bar("measure", None) as bar:
                length = sum(map(len, bar.reading(reader.read(self.files, notes))))
            return {"length": length, "notes": notes.lines()}

        return cache.remember("lengths", self._content(reader), read)


def _reader(config: DataConfig, unit: Unit) -> TextReader:
    marks = config.end_of_document, config.chat
    return TextReader(unit == "byte", config.encoding, config.column, *marks)


def plan_text_splits(source: Source, config: DataConfig, unit: Unit) -> dict[str, SplitRange]:
    """As `plan_splits`, within `data.max_held_out`."""
    ranges = plan_splits(source, config)
    if not (config.max_held_out and any(part.is_cut for part in ranges.values())):
        return ranges
    capped_from = config.max_held_out / max(config.valid_fraction, config.test_fraction)
    length = SplitRange(source.files["train"]).length_over(capped_from, config, unit)
    return plan_splits(source, config, length)


def plan_splits(source: Source, config: DataConfig, length: float = 0) -> dict[str, SplitRange]:
    """The text of each split. One without files is cut from the end of the training text.

    If the `length` of that text is given, no cut takes more than `data.max_held_out` of it.
    """
    most = config.max_held_out / length if config.max_held_out and length else 1
    ranges = {split: SplitRange(files) for split, files in source.files.items()}
    if training := source.files.get("train"):
        stop = 1.0
        for split, share in (("test", config.test_fraction), ("valid", config.valid_fraction)):
            if split not in ranges and (share := min(share, most)):
                ranges[split] = SplitRange(training, stop - share, stop)
                stop -= share
        ranges["train"] = SplitRange(training, 0, stop)
    return {split: ranges[split] for split in SPLITS if split in ranges}
