"""Images from folders, archives and MNIST's idx files, as RGB squares with their classes."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import fromarray

from ....search_spaces.errors import InputError
from ...config import FinetuneConfig
from ...data.config import DataConfig
from ...data.example_corpus import ExampleFormat
from ...data.files import Input, list_inputs, locate
from ...data.notes import Notes
from ...data.sources import Source, show_source
from ...data.splits import split_in
from ...data.tokenization.palette import Palette
from ...data.tokenization.tokenizer import Tokenizer
from ..examples import ExampleReader
from .folders import IDX_IMAGES, is_idx, sort_images
from .pixels import UnreadableError, find_white, read_idx, read_image, square

ENDINGS = ".png", ".jpg", ".jpeg", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
_IDX_LABELS = re.compile(r"labels[-.]idx1-ubyte$")


class Picture(NamedTuple):
    name: str
    pixels: np.ndarray  # (side, side, 3), in bytes
    label: str | None


class Images(ExampleFormat):
    """An image is stored as a marker, which also tells its class, and then its pixels' ids.

    The marker is the palette's size for an image without a class, and above that for the others.
    """

    examples = "images"
    markers = 1  # the start

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(data)
        if data.tokenizer != "auto":
            raise InputError("Images have a palette of their own: leave data.tokenizer out.")
        if isinstance(tokenizer, Palette) and tokenizer.side != data.image_size:
            raise InputError(f"The model was trained with data.image_size={tokenizer.side}.")
        if (path := locate(str(data.source))) is None:
            raise InputError(f"There is no file or folder '{data.source}'.")
        notes = Notes()
        beside = path.parent.glob("*ubyte*") if is_idx(Input(path.name, path)) else []
        listed = list_inputs(path, notes, media=True)
        self.label_files = {
            str(file.plain_name): file
            for file in [*listed, *(Input(other.name, other) for other in beside)]
            if _IDX_LABELS.search(file.plain_name.name)
        }
        files = []
        for file in listed:
            if file.plain_name.suffix in ENDINGS or is_idx(file):
                files.append(file)
            elif str(file.plain_name) not in self.label_files:
                notes.add("Left out, as no image", file.name)
        if not files:
            problem = f"{path} has no images: files that end in {', '.join(ENDINGS)}, or idx files."
            raise InputError(" ".join([problem, *notes.lines()]))
        splits, self.folders = sort_images(files, data.splits, notes)
        self.source = Source(str(path), splits, None, notes.lines(), path)

    @staticmethod
    def row_length(data: DataConfig) -> int:
        return data.image_size**2

    @property
    def key(self) -> object:
        labels = [file.digest for file in self.label_files.values()]
        return self.data.image_size, self.white, self.classes, labels

    @property
    def settings(self) -> dict[str, Any]:
        return {"data.image_white": self.white}

    @cached_property
    def white(self) -> float | None:
        """The value of white in the training images. It holds for all others too, however dark."""
        files = self.source.files.get("train", self.source.all_files)
        top = self.data.image_white or find_white([f for f in files if not is_idx(f)])
        return top and float(top)

    @cached_property
    def classes(self) -> list[str]:
        """Of all splits, by the files' names alone. One folder is no class."""
        files = self.source.all_files
        folders = sorted({*filter(None, map(self._folder, files))})
        if any(map(is_idx, files)):
            return list(dict.fromkeys([*map(str, range(256)), *folders]))
        return folders if len(folders) > 1 else []

    def read(self, files: Sequence[Input], notes: Notes) -> list[Picture]:
        @cache
        def white() -> float:
            top = self.white or find_white([f for f in files if not is_idx(f)])
            assert top is not None  # It is asked for an image that has one.
            notes.tell(f"Images of more than 8 bits are read with {top:g} as white.")
            return top

        pictures, faults = [], []
        for file in files:
            try:
                pictures += self._read_file(file, white, notes)
            except UnreadableError as error:
                if is_idx(file):
                    raise
                faults.append(str(error))
                notes.tell(f"Left out: {error}")
        if len(faults) > len(pictures):
            raise InputError(f"{len(faults):,} of the images cannot be read. {faults[0]}")
        return pictures

    def _read_file(self, file: Input, white: Callable[[], float], notes: Notes) -> list[Picture]:
        side = self.data.image_size
        if not is_idx(file):
            label = self._folder(file) if self.classes else None
            return [Picture(file.name, read_image(file, side, white, notes), label)]
        images = read_idx(file, 3)
        name = IDX_IMAGES.sub(lambda end: end[0].replace("images", "labels"), str(file.plain_name))
        labels: Any = [None] * len(images)
        if other := self.label_files.get(name.replace("idx3", "idx1")):
            labels = list(map(str, read_idx(other, 1)))
            if len(labels) != len(images):
                raise InputError(
                    f"{file.name} has {len(images):,} images, and {other.name} {len(labels):,} "
                    "labels."
                )
        return [
            Picture(f"{file.name}:{k}", square(fromarray(image), side), label)
            for k, (image, label) in enumerate(zip(images, labels, strict=True))
        ]

    def learn(self, examples: Sequence[Picture]) -> Palette:
        return Palette.learn([example.pixels for example in examples], self.data.max_vocabulary)

    def encode(self, examples: Sequence[Picture], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        assert isinstance(tokenizer, Palette)
        numbers: dict[str | None, int] = {name: k for k, name in enumerate(self.classes, 1)}
        for example in examples:
            marker = tokenizer.size + numbers.get(example.label, 0)
            yield np.append(marker, tokenizer.quantise(example.pixels))

    def id_count(self, tokenizer: Tokenizer) -> int:
        return tokenizer.size + 1 + len(self.classes)

    def _folder(self, file: Input) -> str | None:
        return None if is_idx(file) else self.folders[file.name]


class LabelledImage(NamedTuple):
    """As a classifier's `Example`, with the image's name as its one text."""

    id: str
    texts: tuple[str, ...]
    label: str | None
    pixels: str  # in hexadecimal, so that the examples have a fingerprint


class ImageReader(ExampleReader):
    batch_size, segment = 16, 1  # The segment follows the image's size.

    def __init__(self, data: DataConfig, settings: FinetuneConfig) -> None:
        if settings.valid is not None:
            raise InputError("Put the images to score on into a folder valid, beside train.")
        self.form = Images(data)
        self.data, self.settings, self.notes, self.warnings = data, settings, Notes(), []
        self.source = self.form.source
        show_source(self.source)

    @property
    def detected_settings(self) -> dict[str, Any]:
        return self.form.settings

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[LabelledImage]:
        return self._read([file], labelled, notes)

    def _read(self, files: Sequence[Input], labelled: bool, notes: Notes) -> list[LabelledImage]:
        examples = []
        for name, pixels, label in self.form.read(files, notes):
            if labelled and not self.form.classes:
                label = self._only_class(name)
            if labelled and label is None:
                notes.add("Left out, as in no class's folder", name)
            else:
                examples.append(LabelledImage(name, (name,), label, pixels.tobytes().hex()))
        return examples

    def _only_class(self, name: str) -> str | None:
        """For scoring the images of one class: the folder that holds them, even the source."""
        assert self.source.path is not None
        path = self.source.path
        folder = self.form.folders[name] or (path.parent if path.is_file() else path).name
        return None if split_in(folder) else folder

    def files_to_read(self, files: list[Input]) -> list[Input]:
        return files

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> LabelledImage:
        raise InputError("This model classifies images: give a file or a folder with --data.")

    @classmethod
    def group(cls, example: LabelledImage) -> str:
        return example.pixels
