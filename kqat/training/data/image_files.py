"""Reading one image file as a viewer would show it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from kqat.errors import KqatError
from kqat.files import PathLike
from kqat.training.data.limits import MAX_PIXELS

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow goes by content, and would hand a PostScript file named .jpg to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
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


def read_image(path: PathLike, channels: int) -> np.ndarray:
    """Upright uint8 pixels of shape (height, width, channels), with transparency on white."""
    with _opened(path) as image:
        if "exif" in image.info:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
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
