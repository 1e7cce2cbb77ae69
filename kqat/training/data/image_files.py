"""Reading one image file as a viewer would show it. Pillow does all the decoding.

The format comes from a file's content, so a wrong suffix does no harm. `folders.py` and
`kqat quantize` read their images here.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kqat.core import KqatError
from kqat.training.data.limits import MAX_PIXELS

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# Without this list, Pillow would hand a PostScript file named .jpg to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16L", "I;16B")
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap the height and the width


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """An image's upright (height, width) and its channels, 1 or 3. No pixels are decoded."""
    with _open(path) as image:
        exif = image.getexif() if "exif" in image.info else Image.Exif()
        is_turned = exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return image.size if is_turned else image.size[::-1], 1 if image.mode in _GREY_MODES else 3


def read_image(path: Path, channels: int) -> np.ndarray:
    """Decode an image, turn it upright by its EXIF tag, and lay any transparency on white.

    Args:
        path: The file. If it has over 8 bits a channel, its white is 65535.
        channels: 1 for grey or 3 for RGB. The image is converted if need be.

    Returns:
        uint8 pixels of shape (height, width, channels).

    Raises:
        KqatError: The file is damaged or too large, or its pixels have no known range.
    """
    with _open(path) as image:
        if "exif" in image.info:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 255, not scale it
            pixels = np.asarray(image)
            if pixels.min() < 0 or pixels.max() >= 2**16:
                raise KqatError(f"'{path}' has pixels beyond 0..65535. Save it with 8 or 16 bits.")
            image = Image.fromarray((pixels >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def check_bit_depth(paths: Iterable[Path]) -> None:
    """Refuse a data set that holds 8-bit values in 16-bit files, which would all read as black.

    One image cannot tell, as it may just be dark. So the files of each format and mode are judged
    together, and one pixel above 255 clears them all.

    Args:
        paths: All the image files of the data set.

    Raises:
        KqatError: Some kind of file has over 8 bits, and no such file uses them.
    """
    first_of_kind: dict[tuple[str | None, str], Path] = {}
    cleared = set()
    for path in paths:
        # This is the first look at each file. Pillow warns of sizes that `_open` goes on to refuse.
        quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with quiet, _open(path) as image:
            kind, is_deep_grey = (image.format, image.mode), image.mode.startswith("I")
            # Pillow opens 16-bit colour as 8-bit RGB. Only its decoder's arguments show the depth.
            if kind not in cleared and (is_deep_grey or re.search(";16[BLN]", str(image.tile))):
                first_of_kind.setdefault(kind, path)
                pixels = np.asarray(image)
                if (pixels >> 8 if is_deep_grey else pixels[..., :3]).any():
                    cleared.add(kind)
    for kind, path in first_of_kind.items():
        if kind not in cleared:
            raise KqatError(
                f"'{path}' and all images like it have over 8 bits but no pixel above 255, so "
                "they would be black. Save them with 8 bits, or scale them to 0..65535."
            )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Open an image within the size limit. Pillow's errors in the block become a KqatError."""
    too_large = f"'{path}' is past the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise KqatError(too_large)
            if image.mode == "F":
                raise KqatError(
                    f"'{path}' has float pixels of unknown range. Save it with 8 or 16 bits."
                )
            yield image
    except KqatError:
        raise
    except Image.DecompressionBombError as error:
        raise KqatError(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is truncated, damaged or not an image"
        raise KqatError(f"Cannot read '{path}': {cause}. Replace or remove it.") from error
