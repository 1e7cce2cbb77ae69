"""What every reader of data returns: `ImageData`, which holds a `Split` for each part of the data.

A split lists small keys, such as paths or indices, and decodes them on demand. So `pipeline.py` can
shuffle and shard before any pixels are read.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError
from kqat.training.data.limits import MAX_CLASSES

Size = tuple[int, int]  # height and width
# In order of preference for evaluation: a test set is best kept for last.
EVALUATION_SPLITS = ("val", "test")
HOLDOUT_SHARE = 0.1  # of data with no evaluation split, kept out of training to evaluate on
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "t10k"),
}


@dataclass(frozen=True)
class Split:
    """The labelled images of one part of a data set.

    Attributes:
        count: The number of images.
        size: Their height and width, or None if those vary.
        channels: 1 or 3.
        records: Yields (key, class number) for each image. Only `decode` knows what a key is.
        decode: Takes a batch of keys and the model's image size. Returns pixels in 0..255, of shape
            (batch, height, width, channels), at that size or at the stored one.
        shuffle_buffer: How many records to hold in memory while shuffling.
    """

    count: int
    size: Size | None
    channels: int
    records: tf.data.Dataset
    decode: Callable[[tf.Tensor, Size], tf.Tensor]
    shuffle_buffer: int

    def sample(self, count: int) -> tuple["Split", "Split"]:
        """Divide the split into `count` random examples and the rest, the same way in every run."""
        chosen = np.random.RandomState(0).permutation(self.count) < count
        return self._subset(chosen), self._subset(~chosen)

    def _subset(self, chosen: np.ndarray) -> "Split":
        flagged = tf.data.Dataset.zip(self.records, tf.data.Dataset.from_tensor_slices(chosen))
        records = flagged.filter(lambda _, keep: keep).map(lambda record, _: record)
        return replace(self, count=int(chosen.sum()), records=records)


@dataclass(frozen=True)
class ImageData:
    """A data set of labelled images.

    Attributes:
        source: Its path or name, for messages.
        splits: By name: "train", "val" or "test". Data that is not split is all "train".
        classes: The number of classes.
        class_names: The name of each class in order, or None if the labels are only numbers.
        notes: Lines to show the user, such as how many files were skipped.
    """

    source: str
    splits: dict[str, Split]
    classes: int
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()

    def for_training(self, wanted: str | None = None) -> tuple[Split, Split, str]:
        """The training split, the evaluation split, and the evaluation split's name.

        `wanted` is the value of `--split`. Data with only a training split has a tenth held out.
        """
        if "train" not in self.splits:
            raise KqatError(f"'{self.source}' has no training data, only {', '.join(self.splits)}.")
        if len(self.splits) == 1 and wanted in (None, "holdout"):
            return *self._hold_out(), "holdout"
        return self.splits["train"], *self.for_evaluation(wanted)

    def for_evaluation(self, wanted: str | None = None) -> tuple[Split, str]:
        """The split that `wanted` names, and its name. None takes "val", else "test", else "train".

        "holdout" is the tenth that `for_training` keeps out of data that is not split.
        """
        if wanted == "holdout" and list(self.splits) == ["train"]:
            return self._hold_out()[1], wanted
        name = wanted or next((n for n in EVALUATION_SPLITS if n in self.splits), "train")
        if name not in self.splits:
            raise KqatError(
                f"'{self.source}' has no split '{name}'. Give --split one of: "
                f"{', '.join(self.splits)}."
            )
        return self.splits[name], name

    def renumbered(self, names: Sequence[str]) -> "ImageData":
        """A copy whose classes are numbered as in `names`, which must include them all."""
        number = {name: index for index, name in enumerate(names)}
        for name in sorted(set(self.class_names or ()) - set(names)):
            raise KqatError(
                f"'{self.source}' has the class '{name}', which the model was not trained on. "
                "Give data with the model's own classes."
            )
        table = tf.constant([number[name] for name in self.class_names or ()], tf.int64)
        splits = {
            name: replace(split, records=split.records.map(lambda key, label: (key, table[label])))
            for name, split in self.splits.items()
        }
        return replace(self, splits=splits, classes=len(names), class_names=tuple(names))

    def _hold_out(self) -> tuple[Split, Split]:
        """Divide the training split into a part to train on and a part to evaluate on."""
        whole = self.splits["train"]
        if whole.count < 2:
            raise KqatError(f"'{self.source}' has one image, too few to train and evaluate on.")
        held, rest = whole.sample(max(1, round(HOLDOUT_SHARE * whole.count)))
        return rest, held


def split_named(word: str) -> str | None:
    """The split ("train", "val" or "test") that `word` is a usual name of, if any."""
    return next((split for split, names in _SPLIT_NAMES.items() if word.lower() in names), None)


def from_arrays(
    source: Path,
    arrays: Mapping[str, tuple[np.ndarray, np.ndarray]],
    class_names: tuple[str, ...] | None = None,
    least_classes: int = 0,
) -> ImageData:
    """Make a data set of arrays in memory.

    Args:
        source: The path that they came from, for messages.
        arrays: For each split, images in 0..255 of shape (count, height, width, channels), and
            integer labels of shape (count,).
        class_names: The classes' names, if they have any.
        least_classes: The number of classes, if the format knows of more than the labels show.
    """
    for name, (images, labels) in arrays.items():
        if len(images) != len(labels) or not images.size:
            raise KqatError(
                f"The {name} split of '{source}' has images of shape {images.shape} and "
                f"{len(labels)} labels. Give one label for each image, and at least one image."
            )
        if labels.min() < 0 or labels.max() >= MAX_CLASSES:
            raise KqatError(
                f"The {name} labels of '{source}' run from {labels.min()} to {labels.max()}. "
                f"Number the classes from 0, up to at most {MAX_CLASSES - 1}."
            )
    largest = max(int(labels.max()) for _, labels in arrays.values())
    splits = {name: _array_split(*pair) for name, pair in arrays.items()}
    classes = max(largest + 1, least_classes, len(class_names or ()))
    return ImageData(str(source), splits, classes, class_names)


def _array_split(images: np.ndarray, labels: np.ndarray) -> Split:
    count, height, width, channels = images.shape
    pixels = tf.convert_to_tensor(images)
    records = tf.data.Dataset.from_tensor_slices((np.arange(count), labels.astype(np.int64)))
    return Split(
        count, (height, width), channels, records, lambda keys, _: tf.gather(pixels, keys), count
    )


def resize(images: tf.Tensor, size: Size) -> tf.Tensor:
    """Resize bilinearly, with antialiasing.

    All readers resize here, so the format of a data set never changes its pixels.

    Args:
        images: Pixels of shape (height, width, channels), with or without a batch axis in front.
        size: The new height and width.

    Returns:
        float32 pixels on the same scale.
    """
    if tuple(images.shape[-3:-1]) == size:
        return tf.cast(images, tf.float32)
    return tf.image.resize(images, size, antialias=True)


def decode_each(
    decode_one: Callable[[Any], tf.Tensor], stored: Size | None, channels: int
) -> Callable[[tf.Tensor, Size], tf.Tensor]:
    """Make a `Split.decode` for images that are decoded one at a time.

    Args:
        decode_one: Takes one key, and returns pixels of shape (height, width, channels).
        stored: The size that all the images have, or None if it varies.
        channels: 1 or 3.
    """

    def decode(keys: tf.Tensor, wanted: Size) -> tf.Tensor:
        # Small images are augmented before they are enlarged; large ones shrink first.
        size = stored if stored and stored[0] * stored[1] <= wanted[0] * wanted[1] else wanted

        def one(key: tf.Tensor) -> tf.Tensor:
            image = tf.ensure_shape(decode_one(key), (*(stored or (None, None)), channels))
            return resize(image, size)

        return tf.map_fn(one, keys, fn_output_signature=tf.TensorSpec((*size, channels)))

    return decode
