"""Reading one image file as a viewer would show it."""

import os
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from kqat.core.errors import KqatError
from kqat.core.files import PathLike
from kqat.training.data.limits import MAX_PIXELS

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow goes by content, and would hand a PostScript file named .jpg to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16L", "I;16B")
_EXIF_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


def read_header(path: PathLike) -> tuple[tuple[int, int], int]:
    """The (height, width) and channels, 1 or 3, of an image. Decodes no pixels."""
    with warnings.catch_warnings():
        # Pillow warns of sizes that `_opened` goes on to refuse.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        with _opened(path) as image:
            turned = "exif" in image.info and _orientation(image) in _QUARTER_TURNS
            size = image.size if turned else image.size[::-1]
            return size, 1 if image.mode in _GREY_MODES else 3


def full_range_kinds(paths: Iterable[PathLike]) -> set[str]:
    """The kinds of image with over 8 bits that also use them, somewhere among these.

    One image cannot tell: it may be dark, or hold 8-bit values in a wider type.
    """
    kinds = set()
    for path in paths:
        if os.fspath(path).lower().endswith(_MAY_BE_DEEP):
            with _opened(path) as image:
                kind = _deep_kind(image)
                if kind and kind not in kinds and _exceeds_a_byte(image):
                    kinds.add(kind)
    return kinds


def _deep_kind(image: Image.Image) -> str | None:
    """The format and the type of an image with over 8 bits, that has not been decoded yet."""
    if image.mode.startswith("I"):
        return f"{image.format} {image.mode}"
    is_wide = re.fullmatch(r"RGBA?;16[BLN]", _raw_mode(image))
    return f"{image.format} {image.mode};16" if is_wide else None


def _raw_mode(image: Any) -> str:
    options = image.tile[0].args if image.tile else ""
    return str(options[0] if isinstance(options, tuple) else options)


def _exceeds_a_byte(image: Image.Image) -> bool:
    pixels = np.asarray(image)
    return bool(pixels.max() > 255 if image.mode.startswith("I") else pixels[..., :3].any())


def _use_low_bytes(image: Any) -> None:
    """Of 16-bit colour, Pillow keeps the high bytes. In the other byte order those are the low."""
    mode = _raw_mode(image)
    is_big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    swapped = mode[:-1] + ("L" if is_big else "B")
    image.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in image.tile
    ]


def read_image(
    path: PathLike, channels: int, full_range: Collection[str] | None = None
) -> np.ndarray:
    """Upright uint8 pixels of shape (height, width, channels), with transparency on white.

    `full_range` is the result of `full_range_kinds` for the data set, or else for this image.
    """
    full_range = full_range_kinds([path]) if full_range is None else full_range
    with _opened(path) as image:
        kind = _deep_kind(image)
        if kind and kind not in full_range and image.mode.startswith("RGB"):
            _use_low_bytes(image)
        if "exif" in image.info:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them
            pixels = np.asarray(image)
            if pixels.min() < 0 or pixels.max() >= 2**16:
                raise KqatError(
                    f"'{os.fspath(path)}' has pixels beyond 0..65535. Save it with 8 or 16 bits."
                )
            image = Image.fromarray(
                (pixels >> 8 if kind in full_range else pixels).astype(np.uint8)
            )
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def _orientation(image: Image.Image) -> int | None:
    return image.getexif().get(_EXIF_ORIENTATION)


@contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    too_large = KqatError(
        f"'{os.fspath(path)}' is past the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
    )
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.mode == "F":
                raise KqatError(
                    f"'{os.fspath(path)}' has float pixels of unknown range. Save it with 8 or "
                    "16 bits."
                )
            yield image
    except KqatError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is truncated, damaged or not an image"
        raise KqatError(
            f"Cannot read '{os.fspath(path)}': {cause}. Replace or remove it."
        ) from error
