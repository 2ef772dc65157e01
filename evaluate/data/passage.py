"""The stretch of a source's text that makes one split."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from ...search_spaces.errors import InputError
from . import cache
from .config import SPLITS, DataConfig
from .files import Input
from .notes import Notes, listing
from .sources import Source
from .text import Reader, whole_words, window
from .tokenization.tokenizer import Unit


@dataclass(frozen=True)
class Passage:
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
        """All that the text depends on."""
        return [self._content(_reader(config, unit)), self.start, self.stop, unit]

    def read(self, config: DataConfig, unit: Unit, remarks: list[str]) -> Iterator[str]:
        """Stream the text in whole units, then add to `remarks` how the files were read."""
        reader, notes = _reader(config, unit), Notes()
        chunks = reader.read(self.files, notes)
        if unit == "word":
            chunks = whole_words(chunks)
        if not self.is_cut:
            yield from chunks
            remarks += notes.lines()
            return
        # Cuts go by the decoded text, so that they fall alike however the file was saved.
        survey = cache.remember("lengths", self._content(reader), lambda: self._survey(reader))
        if not survey["length"]:
            raise Passage(self.files).lacks_text()
        start, stop = (round(share * survey["length"]) for share in (self.start, self.stop))
        yield from window(chunks, start, stop, keep_words=unit == "word")
        remarks += survey["notes"]

    def lacks_text(self) -> InputError:
        if self.is_cut:
            return InputError(
                f"The corpus is too small to split: there is no text in {self}. Give more text."
            )
        return InputError(f"{self} is empty: it has no text. Add text, or give another file.")

    def _content(self, reader: Reader) -> list[object]:
        return [[(file.name, file.digest) for file in self.files], asdict(reader)]

    def _survey(self, reader: Reader) -> cache.Record:
        notes = Notes()
        length = sum(map(len, reader.read(self.files, notes)))
        return {"length": length, "notes": notes.lines()}


def _reader(config: DataConfig, unit: Unit) -> Reader:
    return Reader(unit == "byte", config.encoding, config.column, config.end_of_document)


def plan_splits(source: Source, config: DataConfig) -> dict[str, Passage]:
    """Each split's own files; one that has none is cut from the end of the training text."""
    passages = {split: Passage(files) for split, files in source.files.items()}
    if training := source.files.get("train"):
        stop = 1.0
        for split, share in (("test", config.test_fraction), ("valid", config.valid_fraction)):
            if split not in passages and share:
                passages[split] = Passage(training, stop - share, stop)
                stop -= share
        passages["train"] = Passage(training, 0, stop)
    return {split: passages[split] for split in SPLITS if split in passages}
