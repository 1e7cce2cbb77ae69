"""The tf.data pipelines that turn a `Split` of stored images into batches of model inputs.

`BatchStream` shuffles, shards and augments. `plain_batches` does none of that, and serves
evaluation and calibration.
"""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kqat.core import KqatError
from kqat.training.data.splits import Split
from kqat.training.preprocessing import Preprocessing
from kqat.training.settings import Settings

# Float sums depend on the batch size, so a fixed one makes an evaluation repeatable.
EVALUATION_BATCH = 32


@dataclass(frozen=True)
class BatchStream:
    """The endless stream of training batches.

    A batch depends only on the seed and the step. So a resumed run, or one with another number of
    workers, sees the same examples and crops.

    Attributes:
        split: The training images.
        preprocessing: Applied after augmentation.
        settings: Give the size of a batch over all workers, the seed and the augmentation.
    """

    split: Split
    preprocessing: Preprocessing
    settings: Settings

    def __post_init__(self) -> None:
        if self.settings.batch_size > self.split.count:
            raise KqatError(
                f"A batch of {self.settings.batch_size} is more than the {self.split.count} "
                "training images. Lower --batch-size."
            )

    @property
    def steps_per_epoch(self) -> int:
        return self.split.count // self.settings.batch_size

    def batches(self, first_step: int = 0, shard: int = 0, shards: int = 1) -> tf.data.Dataset:
        """The stream of (inputs, labels) from step `first_step` on, for worker `shard` of `shards`.

        Each worker gets an equal part of every batch, and decodes only that part.
        """

        def epoch_records(epoch: tf.Tensor) -> tf.data.Dataset:
            shuffled = _shuffled(self.split, self.settings.seed, epoch)
            return shuffled.batch(self.settings.batch_size, drop_remainder=True)

        def load(step: tf.Tensor, records: Any) -> tuple[tf.Tensor, tf.Tensor]:
            draws = tf.random.stateless_uniform((self.settings.batch_size, 3), self._key(-1 - step))
            keys, labels, draws = (values[shard::shards] for values in (*records, draws))
            pixels = self.split.decode(keys, self.preprocessing.shape[:2])
            return self.preprocessing(self._augment(pixels, draws)), labels

        first_epoch, done = divmod(first_step, self.steps_per_epoch)
        records = tf.data.Dataset.counter(first_epoch).flat_map(epoch_records).skip(done)
        loaded = records.enumerate(first_step).map(load, num_parallel_calls=tf.data.AUTOTUNE)
        return loaded.prefetch(1)

    def _key(self, index: tf.Tensor) -> tf.Tensor:
        """The seed of a stateless random operation, which differs for each `index`."""
        return tf.stack([tf.constant(self.settings.seed, tf.int64), index])

    def _augment(self, pixels: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        """Crop and flip. For each image, `draws` has three values in 0..1: top, left and flip."""
        if pad := self.settings.crop_padding:
            _, height, width, _ = pixels.shape
            corners = tf.cast(draws[:, :2] * (2 * pad + 1), tf.int32)
            pixels = tf.pad(pixels, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
            pixels = tf.gather(pixels, corners[:, :1] + tf.range(height), axis=1, batch_dims=1)
            pixels = tf.gather(pixels, corners[:, 1:] + tf.range(width), axis=2, batch_dims=1)
        if self.settings.flip:
            pixels = tf.where(draws[:, 2, None, None, None] < 0.5, pixels[:, :, ::-1], pixels)
        return pixels


def _shuffled(split: Split, seed: int, epoch: tf.Tensor) -> tf.data.Dataset:
    """The split's records in an order that only the seed and the epoch decide.

    This calls the raw operation, because `Dataset.shuffle` takes no tensor for a seed, and mixes in
    the global one.
    """
    specs = split.records.element_spec
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(split.records),
        buffer_size=split.shuffle_buffer,
        seed=seed,
        seed2=epoch + 1,  # two zeros would ask for a random order
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(variant, specs)


def plain_batches(
    split: Split, preprocessing: Preprocessing, limit: int | None = None
) -> tf.data.Dataset:
    """Batches in a fixed order, with no augmentation.

    Args:
        split: The images.
        preprocessing: Turns them into model inputs.
        limit: Take only this many, chosen at random but the same each time. None takes all.

    Returns:
        Pairs of float32 inputs, of shape (batch, *preprocessing.shape), and int64 labels.
    """
    if limit is not None and limit < split.count:
        # Data is often sorted by class, so the first examples would be no fair sample.
        split, _ = split.sample(limit)

    def load(keys: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return preprocessing(split.decode(keys, preprocessing.shape[:2])), labels

    return split.records.batch(EVALUATION_BATCH).map(load, tf.data.AUTOTUNE).prefetch(1)
