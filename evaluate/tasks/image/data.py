"""Images from folders, archives and MNIST's idx files, as RGB squares with their classes."""

import io
import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ....search_spaces.errors import InputError
from ...config import FinetuneConfig
from ...data.config import DataConfig
from ...data.example_corpus import ExampleFormat
from ...data.files import Input, list_inputs, locate
from ...data.notes import Notes
from ...data.sources import Source, show_source
from ...data.splits import SPLIT_WORDS, split_of
from ...data.tokenization.palette import Palette
from ...data.tokenization.tokenizer import Tokenizer
from ..examples import ExampleReader

if TYPE_CHECKING:
    from PIL.Image import Image

ENDINGS = ".png", ".jpg", ".jpeg", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
# Only these decoders run. Pillow's for EPS would start Ghostscript.
_DECODERS = "PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM"
_LARGEST_FILE = 2**30
_IDX_IMAGES = re.compile(r"images[-.]idx3-ubyte$")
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
        beside = path.parent.glob("*ubyte*") if _is_idx(Input(path.name, path)) else []
        listed = list_inputs(path, notes, media=True)
        self.label_files = {
            str(file.plain_name): file
            for file in [*listed, *(Input(other.name, other) for other in beside)]
            if _IDX_LABELS.search(file.plain_name.name)
        }
        files = []
        for file in listed:
            if file.plain_name.suffix in ENDINGS or _is_idx(file):
                files.append(file)
            elif str(file.plain_name) not in self.label_files:
                notes.add("Left out, as no image", file.name)
        if not files:
            problem = f"{path} has no images: files that end in {', '.join(ENDINGS)}, or idx files."
            raise InputError(" ".join([problem, *notes.lines()]))
        splits = _assign(files, notes) if data.splits != "cut" else {"train": files}
        self.in_splits = len(splits) > 1
        self.source = Source(str(path), splits, None, notes.lines(), path)

    @staticmethod
    def row_length(data: DataConfig) -> int:
        return data.image_size**2

    @property
    def key(self) -> object:
        labels = [file.digest for file in self.label_files.values()]
        return self.data.image_size, self.classes, labels

    @cached_property
    def classes(self) -> list[str]:
        """Of all splits, by the files' names alone. One folder is no class."""
        files = self.source.all_files
        if any(map(_is_idx, files)):
            numbers = [str(number) for number in range(256)]
            return [*numbers, *sorted({*filter(None, map(self._folder, files))} - {*numbers})]
        folders = sorted({*filter(None, map(self._folder, files))})
        return folders if len(folders) > 1 else []

    def read(self, files: Sequence[Input], notes: Notes) -> list[Picture]:
        pictures, faults = [], []
        for file in files:
            try:
                pictures += self.read_file(file)
            except InputError as error:
                if _is_idx(file):
                    raise
                faults.append(str(error))
                notes.tell(f"Left out: {error}")
        if len(faults) > len(pictures):
            raise InputError(f"{len(faults):,} of the images cannot be read. {faults[0]}")
        return pictures

    def read_file(self, file: Input) -> list[Picture]:
        side = self.data.image_size
        if not _is_idx(file):
            label = self._folder(file) if self.classes else None
            return [Picture(file.name, read_image(file, side), label)]
        from PIL.Image import fromarray

        images = _read_idx(file, 3)
        name = _IDX_IMAGES.sub(lambda end: end[0].replace("images", "labels"), str(file.plain_name))
        labels: Any = [None] * len(images)
        if other := self.label_files.get(name.replace("idx3", "idx1")):
            labels = list(map(str, _read_idx(other, 1)))
            if len(labels) != len(images):
                raise InputError(
                    f"{file.name} has {len(images):,} images, and {other.name} {len(labels):,} "
                    "labels."
                )
        return [
            Picture(f"{file.name}:{k}", _square(fromarray(image), side), label)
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
        name = PurePosixPath(file.name).parent.name
        is_split = self.in_splits and _split_folder(file) == len(file.plain_name.parts) - 2
        return None if is_split or _is_idx(file) else name or None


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

    def read_file(self, file: Input, labelled: bool, notes: Notes) -> list[LabelledImage]:
        return self._read([file], labelled, notes)

    def _read(self, files: Sequence[Input], labelled: bool, notes: Notes) -> list[LabelledImage]:
        examples = []
        for name, pixels, label in self.form.read(files, notes):
            if labelled and label is None:
                notes.add("Left out, as in no class's folder", name)
            else:
                examples.append(LabelledImage(name, (name,), label, pixels.tobytes().hex()))
        return examples

    def own_files(self, files: list[Input]) -> list[Input]:
        return files

    @staticmethod
    def from_texts(name: str, texts: tuple[str, ...]) -> LabelledImage:
        raise InputError("This model classifies images: give a file or a folder with --data.")

    @staticmethod
    def texts(example: LabelledImage) -> tuple[str, ...]:
        return example.texts

    @classmethod
    def group(cls, example: LabelledImage) -> str:
        return example.pixels


def read_image(file: Input, side: int) -> np.ndarray:
    """(side, side, 3): upright by its EXIF tag, and on white where it is transparent."""
    from PIL import Image, ImageOps

    content = io.BytesIO(_content(file))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(content, formats=_DECODERS) as image:
                image.draft(None, (8 * side, 8 * side))  # JPEG decodes faster at a smaller size.
                return _square(ImageOps.exif_transpose(image), side)
    except Image.UnidentifiedImageError:
        raise InputError(f"{file.name} is not a readable image.") from None
    except Exception as error:  # Each decoder has exceptions of its own.
        raise InputError(f"{file.name} is not a readable image ({error}).") from None


def _square(image: "Image", side: int) -> np.ndarray:
    from PIL import Image, ImageOps

    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.HAMMING))


def _content(file: Input) -> bytes:
    with file.open() as stream:
        content = stream.read(_LARGEST_FILE + 1) if file.size <= _LARGEST_FILE else None
    if content is None or len(content) > _LARGEST_FILE:
        raise InputError(f"{file.name} is larger than the limit of 1 GiB.")
    return content


def _read_idx(file: Input, axes: int) -> np.ndarray:
    content, start = _content(file), 4 + 4 * axes
    try:
        magic, *shape = struct.unpack(f">{1 + axes}I", content[:start])
        if magic == 0x800 + axes and all(shape):
            return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
    except (struct.error, ValueError):
        pass
    raise InputError(f"{file.name} is not a whole idx file of bytes. Copy it again.")


def _is_idx(file: Input) -> bool:
    return bool(_IDX_IMAGES.search(file.plain_name.name))


def _split_folder(file: Input) -> int | None:
    """How far down the first folder with a split's name is."""
    return next(
        (k for k, name in enumerate(file.plain_name.parts[:-1]) if name in SPLIT_WORDS), None
    )


def _assign(files: Sequence[Input], notes: Notes) -> dict[str, list[Input]]:
    """By folders alone: a picture may well be called test.png. MNIST's t10k is its test set."""
    named: dict[str | None, list[Input]] = defaultdict(list)
    for file in files:
        if _is_idx(file):
            named["test" if "t10k" in file.plain_name.name else split_of(file)].append(file)
        else:
            depth = _split_folder(file)
            named[None if depth is None else SPLIT_WORDS[file.plain_name.parts[depth]]].append(file)
    if "train" not in named or not named.keys() & {"valid", "test"}:
        return {"train": list(files)}
    for file in named.pop(None, []):
        notes.add("Left out, as in the folder of no split", file.name)
    return {str(split): own for split, own in named.items()}
