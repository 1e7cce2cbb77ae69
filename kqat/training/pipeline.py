"""From a split to batches of model inputs: shuffling, sharding, augmentation, normalization."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kqat.core.errors import KqatError
from kqat.training.data.splits import Split, resize

# Float sums depend on the batch size, so a fixed one makes an evaluation repeatable.
EVALUATION_BATCH = 32


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `shape`, scale pixels to 0..`white`, subtract `mean`, divide by `std`."""

    shape: tuple[int, int, int]
    white: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        channels = self.shape[2]
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, channels):
                raise KqatError(
                    f"{flag} has {len(values)} values, but the model takes {channels} channel(s). "
                    "Give one value, or one for each channel."
                )

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in part) for part in (self.mean, self.std))
        size = "x".join(map(str, self.shape))
        return f"images of {size}, pixels in 0..{self.white:g}, mean {mean}, deviation {std}"

    @property
    def flags(self) -> str:
        """Those of a command that scale pixels in this way."""
        text = f"--white {self.white:g}"
        for flag, values, neutral in (("--mean", self.mean, 0), ("--std", self.std, 1)):
            if set(values) != {neutral}:
                text += f" {flag} " + " ".join(f"{value:g}" for value in values)
        return text

    def __call__(self, pixels: tf.Tensor) -> tf.Tensor:
        images = resize(pixels, self.shape[:2])
        if images.shape[-1] != self.shape[2]:
            convert = tf.image.rgb_to_grayscale if self.shape[2] == 1 else tf.image.grayscale_to_rgb
            images = convert(images)
        return self.scaled(images)

    def scaled(self, pixels: Any) -> Any:
        """Pixels in 0..255, with their channels last, as the model's input has them."""
        return (pixels * (self.white / 255) - self.mean) / self.std


@dataclass(frozen=True)
class Feed:
    """The endless stream of training batches. It depends on the seed and the step alone, so a
    resumed run, or one with another number of workers, sees the same examples and crops."""

    split: Split
    preprocessing: Preprocessing
    batch_size: int
    seed: int
    crop_padding: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        if self.batch_size > self.split.count:
            raise KqatError(
                f"A batch of {self.batch_size} is more than the {self.split.count} training "
                "images. Lower --batch-size."
            )

    @property
    def steps_per_epoch(self) -> int:
        return self.split.count // self.batch_size

    def batches(self, first_step: int = 0, shard: int = 0, shards: int = 1) -> tf.data.Dataset:
        """One of `shards` equal parts of each batch, from step `first_step` on."""

        def epoch_records(epoch: tf.Tensor) -> tf.data.Dataset:
            shuffled = _shuffled(self.split, self.seed, epoch)
            return shuffled.batch(self.batch_size, drop_remainder=True)

        def load(step: tf.Tensor, records: Any) -> tuple[tf.Tensor, tf.Tensor]:
            draws = tf.random.stateless_uniform((self.batch_size, 3), self._key(-1 - step))
            keys, labels, draws = (values[shard::shards] for values in (*records, draws))
            pixels = self.split.decode(keys, self.preprocessing.shape[:2])
            return self.preprocessing(self._augment(pixels, draws)), labels

        first_epoch, done = divmod(first_step, self.steps_per_epoch)
        records = tf.data.Dataset.counter(first_epoch).flat_map(epoch_records).skip(done)
        loaded = records.enumerate(first_step).map(load, num_parallel_calls=tf.data.AUTOTUNE)
        return loaded.prefetch(1)

    def _key(self, index: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.constant(self.seed, tf.int64), index])

    def _augment(self, pixels: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        if pad := self.crop_padding:
            _, height, width, _ = pixels.shape
            corners = tf.cast(draws[:, :2] * (2 * pad + 1), tf.int32)
            pixels = tf.pad(pixels, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
            pixels = tf.gather(pixels, corners[:, :1] + tf.range(height), axis=1, batch_dims=1)
            pixels = tf.gather(pixels, corners[:, 1:] + tf.range(width), axis=2, batch_dims=1)
        if self.flip:
            pixels = tf.where(draws[:, 2, None, None, None] < 0.5, pixels[:, :, ::-1], pixels)
        return pixels


def _shuffled(split: Split, seed: int, epoch: tf.Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle` takes no tensor for a seed, and mixes in the global one."""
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
    """Every example once, not augmented; or `limit` of them, the same ones each time."""
    if limit is not None and limit < split.count:
        # Data is often sorted by class, so the first examples would be no fair sample.
        split, _ = split.sample(limit)

    def load(keys: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return preprocessing(split.decode(keys, preprocessing.shape[:2])), labels

    return split.records.batch(EVALUATION_BATCH).map(load, tf.data.AUTOTUNE).prefetch(1)
