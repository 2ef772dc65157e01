"""The settings under `data`."""

import codecs
from typing import Literal

from pydantic import Field, field_validator, model_validator

from ...search_spaces.config import Settings

SPLITS = ("train", "valid", "test")


class DataConfig(Settings):
    """Which text to read, and how to turn it into tokens."""

    # A file or folder, pydoc (the default), stdlib, a published corpus's name or hf:NAME[:CONFIG].
    source: str | None = None
    # auto, byte, char, word, bpe, or a Hugging Face tokenizer: a file, a folder or hf:NAME.
    tokenizer: str = "auto"
    # The column of a table that holds the text, or two as in query,passage; detected if obvious.
    column: str | None = None
    # The encoding of files without a byte-order mark; UTF-8 and UTF-16 are detected.
    encoding: str | None = None
    # The most ids that char, word or bpe may use; unset, bpe takes 8,192 and the others all.
    max_vocabulary: int | None = Field(default=None, ge=2, le=2**24)
    # The share of the training text cut off for validation when no file is named for it.
    valid_fraction: float = Field(default=0.05, gt=0, lt=1)
    # The share cut off its very end for the test when no file is named for it.
    test_fraction: float = Field(default=0.05, ge=0, lt=1)
    # The most characters, or ids of token files, that each of those two cuts takes.
    max_held_out: int | None = Field(default=10_000_000, ge=2)
    # About the most characters that bpe is learned from, in parts spread over the training text.
    bpe_sample: int | None = Field(default=200_000_000, ge=1)
    # auto goes by file names unless that loses most of the text; names always does; cut never.
    splits: Literal["auto", "names", "cut"] = "auto"
    # Whether an end-of-document token follows each row of a table and each other file.
    end_of_document: bool = False
    # Whether a decoder learns conversations as chats: their answers alone, in a chat format.
    chat: bool = True
    # The labels that mean "no label"; unset, the other labels decide whether -1, NA and so on do.
    unlabelled: tuple[str, ...] | None = None
    # For translation: the source's and the target's file ending or column.
    languages: tuple[str, str] | None = None
    # For images: the pixels on each side of the square that they are scaled and cropped to.
    image_size: int = Field(default=32, ge=2, le=256)
    # For images of more than 8 bits: the value of white; unset, the top of their usual range.
    image_white: float | None = Field(default=None, gt=0)
    # For translation: whether a cut keeps the pairs of one source sentence in one split.
    keep_groups: bool = True

    @field_validator("languages", mode="before")
    @classmethod
    def _read_languages(cls, given: object) -> object:
        """Also takes "de,en" and "de-en"."""
        if isinstance(given, str):
            given = given.split("," if "," in given else "-")
        if not isinstance(given, list | tuple):
            return given
        names = [str(name).strip().casefold() for name in given]
        if len(names) != 2 or names[0] == names[1]:
            raise ValueError("name the source and the target, as in de,en")
        return names

    @field_validator("unlabelled", mode="before")
    @classmethod
    def _labels_as_text(cls, labels: object) -> object:
        """YAML reads -1 as a number and null as nothing, and one label needs no brackets."""
        if labels is None:
            return None
        given = labels if isinstance(labels, list | tuple) else [labels]
        texts = (str(label) if isinstance(label, int | float) else label for label in given)
        return ["null" if text is None else text for text in texts]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # Unlike the look-up, this refuses codecs such as base64.
        except (LookupError, UnicodeError):
            raise ValueError(f"'{name}' is not a text encoding; try utf-8 or cp1252") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _leaves_training_text(self) -> "DataConfig":
        if self.valid_fraction + self.test_fraction >= 1:
            raise ValueError("valid_fraction and test_fraction must add up to less than 1")
        return self
