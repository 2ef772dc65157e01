"""From an image file to a square of RGB bytes."""

import io
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps

from ....search_spaces.errors import InputError
from ...data.files import Input
from ...data.notes import Notes

# Only these decoders run. Pillow's for EPS would start Ghostscript.
_DECODERS = "PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM"
_LARGEST_FILE = 2**30
_USUAL_WHITES = 1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1


class UnreadableError(InputError):
    """A file is no image that can be decoded."""


def read_image(file: Input, side: int, white: Callable[[], float], notes: Notes) -> np.ndarray:
    """(side, side, 3): upright by its EXIF tag, and on white where it is transparent.

    `white` gives the value of white, and is asked only for an image of more than 8 bits.
    """
    with _opened(file) as image:
        if getattr(image, "is_animated", False):
            notes.add("Only the first frame is read", file.name)
        image.draft(None, (8 * side, 8 * side))  # JPEG decodes faster at a smaller size.
        is_deep = _is_deep(image)
        upright = ImageOps.exif_transpose(image)
        if is_deep:  # Pillow would clip them to 8 bits.
            top = white()
            scale = 255 / top if top <= 1 else 256 / (top + 1)
            upright = Image.fromarray((_values(upright) * scale).clip(0, 255).astype(np.uint8))
        return square(upright, side)


def find_white(files: Sequence[Input]) -> float | None:
    """The top of the smallest usual range that holds every image of more than 8 bits, if any.

    A file does not say how many of its bits are used: a camera's 12 are saved as 16.
    """
    peaks = []
    for file in files:
        with suppress(UnreadableError), _opened(file) as image:  # It is named when it is read.
            if _is_deep(image):
                values = _values(image)
                if not 0 <= values.min() <= values.max() <= _USUAL_WHITES[-1]:
                    raise InputError(
                        f"{file.name} has values from {values.min():g} to {values.max():g}, so "
                        "its black and white are unknown. Set data.image_white, and all below 0 "
                        "is black."
                    )
                peaks.append(values.max())
    return next(white for white in _USUAL_WHITES if max(peaks) <= white) if peaks else None


def square(image: Image.Image, side: int) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.HAMMING))


def _is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits. Ask before it is decoded."""
    stored = [tile.args for tile in getattr(image, "tile", ()) if hasattr(tile, "args")]
    return image.mode.startswith(("I", "F")) or "RGB;16" in str(stored[:1])


def _values(image: Image.Image) -> np.ndarray:
    """Of colours in 16 bits, Pillow keeps the upper 8."""
    return np.nan_to_num(np.asarray(image, np.float64)) * (256 if image.mode == "RGB" else 1)


@contextmanager
def _opened(file: Input) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(io.BytesIO(_content(file)), formats=_DECODERS) as image:
                yield image
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableError(f"{file.name} is not a readable image.") from None
    except Exception as error:  # Each decoder has exceptions of its own.
        raise UnreadableError(f"{file.name} is not a readable image ({error}).") from None


def _content(file: Input) -> bytes:
    try:
        with file.open() as stream:
            content = stream.read(_LARGEST_FILE + 1) if file.size <= _LARGEST_FILE else None
    except InputError as error:
        raise UnreadableError(str(error)) from None
    if content is None or len(content) > _LARGEST_FILE:
        raise UnreadableError(f"{file.name} is larger than the limit of 1 GiB.")
    return content


def read_idx(file: Input, axes: int) -> np.ndarray:
    content, start = _content(file), 4 + 4 * axes
    with suppress(struct.error, ValueError):
        magic, *shape = struct.unpack(f">{1 + axes}I", content[:start])
        if magic == 0x800 + axes and all(shape):
            return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
    raise InputError(f"{file.name} is not a whole idx file of bytes. Copy it again.")
