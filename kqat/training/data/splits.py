"""What every reader returns: labelled images, decoded only once they are shuffled and sharded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.errors import KqatError
from kqat.training.data.limits import MAX_CLASSES

Size = tuple[int, int]
# In order of preference for evaluation: a test set is best kept for last.
EVALUATION_SPLITS = ("val", "test")
HOLDOUT_SHARE = 0.1
_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


@dataclass(frozen=True)
class Split:
    """`records` yields (key, label). `decode` turns a batch of keys into pixels in 0..255.

    `decode` is told the size that the model takes, and may return that size or the stored one.
    """

    count: int
    size: Size | None
    channels: int
    records: tf.data.Dataset
    decode: Callable[[tf.Tensor, Size], tf.Tensor]
    shuffle_buffer: int

    def sample(self, count: int) -> tuple["Split", "Split"]:
        """`count` examples at random, and the others. No seed changes which they are."""
        chosen = np.random.RandomState(0).permutation(self.count) < count
        return self._subset(chosen), self._subset(~chosen)

    def _subset(self, chosen: np.ndarray) -> "Split":
        flagged = tf.data.Dataset.zip(self.records, tf.data.Dataset.from_tensor_slices(chosen))
        records = flagged.filter(lambda _, keep: keep).map(lambda record, _: record)
        return replace(self, count=int(chosen.sum()), records=records)


@dataclass(frozen=True)
class ImageData:
    """Splits by name ("train", "val", "test"); data that is not split is all "train"."""

    source: str
    splits: dict[str, Split]
    classes: int
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()

    def for_training(self, wanted: str | None = None) -> tuple[Split, Split, str]:
        """The training split, the evaluation split, and the latter's name."""
        if "train" not in self.splits:
            raise KqatError(f"'{self.source}' has no training data, only {', '.join(self.splits)}.")
        if len(self.splits) == 1 and wanted in (None, "holdout"):
            return *self._hold_out(), "holdout"
        return self.splits["train"], *self.for_evaluation(wanted)

    def for_evaluation(self, wanted: str | None = None) -> tuple[Split, str]:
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
        """The same data, with its named classes numbered as in `names`."""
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
        whole = self.splits["train"]
        if whole.count < 2:
            raise KqatError(f"'{self.source}' has one image, too few to train and evaluate on.")
        held, rest = whole.sample(max(1, round(HOLDOUT_SHARE * whole.count)))
        return rest, held


def split_named(word: str) -> str | None:
    """The split ("train", "val" or "test") that `word` is a usual name of, if any."""
    return _SPLIT_NAMES.get(word.lower())


def from_arrays(
    source: Path,
    arrays: Mapping[str, tuple[np.ndarray, np.ndarray]],
    class_names: tuple[str, ...] | None = None,
    least_classes: int = 0,
) -> ImageData:
    """Data from NHWC images in 0..255 and integer labels, by split."""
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
    """Bilinear, to float32. All readers resize here, so a format never changes the pixels."""
    if tuple(images.shape[-3:-1]) == size:
        return tf.cast(images, tf.float32)
    return tf.image.resize(images, size, antialias=True)


def decode_each(
    decode_one: Callable[[Any], tf.Tensor], stored: Size | None, channels: int
) -> Callable[[tf.Tensor, Size], tf.Tensor]:
    """A `Split.decode` for images that are stored one by one, all of size `stored` or mixed."""

    def decode(keys: tf.Tensor, wanted: Size) -> tf.Tensor:
        # Small images are augmented before they are enlarged; large ones shrink first.
        size = stored if stored and stored[0] * stored[1] <= wanted[0] * wanted[1] else wanted

        def one(key: tf.Tensor) -> tf.Tensor:
            image = tf.ensure_shape(decode_one(key), (*(stored or (None, None)), channels))
            return resize(image, size)

        return tf.map_fn(one, keys, fn_output_signature=tf.TensorSpec((*size, channels)))

    return decode
