"""Reading labelled images from an `.npz` file, for `open_data`.

The format has no convention for names, layout or scale. This reader takes the common forms, and
refuses what is ambiguous.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kqat.core import KqatError
from kqat.training.data.numpy_files import read_arrays
from kqat.training.data.splits import ImageData, from_arrays, split_named

_KINDS = {
    **dict.fromkeys(("x", "image", "images", "data"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
}
# Resizing in float leaves pixels a hair outside their range.
_SLACK = 1e-3


def read_npz(path: Path, known_names: Sequence[str] | None = None) -> ImageData:
    """Read the images and labels of each split into memory.

    Labels may be numbers, a column of numbers, one-hot rows or class names. Names are numbered as
    in `known_names`, or else in sorted order.
    """
    pairs = _pair_up(path, read_arrays(path))
    images = _as_pixels(path, {name: _as_nhwc(path, x) for name, (x, _) in pairs.items()})
    labels = {name: y[:, 0] if y.shape[1:] == (1,) else y for name, (_, y) in pairs.items()}
    one_hot_width = max(y.shape[1] if y.ndim == 2 else 0 for y in labels.values())

    names = None
    if all(y.dtype.kind in "US" and y.ndim == 1 for y in labels.values()):
        words = {name: _as_words(path, y) for name, y in labels.items()}
        present = {word for split in words.values() for word in split}
        names = tuple(known_names or sorted(present))
        for word in sorted(present - set(names)):
            raise KqatError(f"'{path}' has the label '{word}', which the model wasn't trained on.")
        number = {word: index for index, word in enumerate(names)}
        labels = {name: np.array([number[word] for word in words[name]]) for name in words}
    arrays = {name: (images[name], _as_integers(path, labels[name])) for name in pairs}
    return from_arrays(path, arrays, names, one_hot_width)


def _as_words(path: Path, labels: np.ndarray) -> list[str]:
    """Labels of text or of UTF-8 bytes, as strings."""
    try:
        return [x.decode("utf-8") if isinstance(x, bytes) else x for x in labels.tolist()]
    except UnicodeDecodeError as error:
        raise KqatError(
            f"'{path}' has the label {error.object!r}, which is not UTF-8. Save the labels as text."
        ) from None


def _pair_up(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The (images, labels) of each split, by the words in names such as "x_train" or "trainY"."""
    keys: dict[str, dict[str, str]] = {}
    for key in arrays:
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", key)]
        split = next(filter(None, map(split_named, words)), "train")
        others = [word for word in words if not split_named(word)]
        if len(others) == 1 and others[0] in _KINDS:
            first = keys.setdefault(split, {}).setdefault(_KINDS[others[0]], key)
            if first != key:
                raise KqatError(f"'{path}' holds both '{first}' and '{key}'. Keep one of them.")
    if not keys or any(len(pair) != 2 for pair in keys.values()):
        raise KqatError(
            f"Cannot tell images from labels in '{path}', which holds {list(arrays)}. Name them "
            "x and y, or x_train, y_train, x_test and y_test."
        )
    return {split: (arrays[k["images"]], arrays[k["labels"]]) for split, k in keys.items()}


def _as_nhwc(path: Path, images: np.ndarray) -> np.ndarray:
    """Images as (count, height, width, channels), from channels last, first or absent."""
    if images.dtype.kind in "buif" and images.size:
        if images.ndim == 3:
            return images[..., None]
        if images.ndim == 4 and images.shape[3] in (1, 3, 4):
            return images
        if images.ndim == 4 and images.shape[1] in (1, 3, 4):
            return images.transpose(0, 2, 3, 1)
    raise KqatError(
        f"'{path}' has images of shape {images.shape} and type {images.dtype}. Save numbers of "
        "shape (count, height, width), or (count, height, width, channels) with 1, 3 or 4 channels."
    )


def _as_pixels(path: Path, splits: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each split's images as grey or RGB in 0..255. The largest value tells 0..1 from 0..255."""
    whites = set()
    for name, images in splits.items():
        low, high = float(images.min()), float(images.max())
        if not (low >= -_SLACK and high <= 255 + _SLACK):  # true of NaN too
            raise KqatError(
                f"The {name} pixels of '{path}' run from {low:g} to {high:g}. Save finite pixels "
                "in 0..1 or 0..255, and normalize them with --mean and --std."
            )
        whites.add(1 if high <= 1 + _SLACK else 255)
    if len(whites) > 1:
        raise KqatError(
            f"'{path}' has pixels in 0..1 in one split and in 0..255 in another. Scale them alike."
        )
    factor = np.float32(255 / whites.pop())
    scaled = {
        name: x if x.dtype == np.uint8 and factor == 1 else x.astype(np.float32) * factor
        for name, x in splits.items()
    }
    return {name: _on_white(x) if x.shape[3] == 4 else x for name, x in scaled.items()}


def _on_white(rgba: np.ndarray) -> np.ndarray:
    """Lay RGBA pixels in 0..255 on a white background, which gives RGB."""
    opacity = rgba[..., 3:] / np.float32(255)
    return rgba[..., :3] * opacity + 255 * (1 - opacity)


def _as_integers(path: Path, labels: np.ndarray) -> np.ndarray:
    """Class numbers, from whole numbers of any type or from one-hot rows."""
    if labels.dtype.kind in "buif":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
        if labels.ndim == 1 and np.isfinite(labels).all() and (labels % 1 == 0).all():
            return labels.astype(np.int64)
    raise KqatError(
        f"The labels of '{path}' (shape {labels.shape}, type {labels.dtype}) do not give one "
        "class for each image. Save whole numbers, class names or one-hot rows."
    )
