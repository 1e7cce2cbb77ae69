"""How pixels in 0..255 become a model's input: resizing, converting channels and normalizing.

A run stores its `Preprocessing` in `run.json`, so that later commands feed the model alike.
`pixel_scale.py` infers one for a model that has no such record.
"""

from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from kqat.core import KqatError
from kqat.training.data.splits import Split, resize
from kqat.training.settings import Settings

Shape = tuple[int | None, ...]  # of a model's input, without the batch axis
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `shape`, scale pixels to 0..`white`, subtract `mean`, and divide by `std`.

    Attributes:
        shape: The model's height, width and channels (1 or 3).
        white: The value of a white pixel before normalization, usually 1 or 255.
        mean: One value, or one for each channel.
        std: The standard deviation: one value, or one for each channel.
    """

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
        """The command-line flags that scale pixels in this way, such as "--white 1 --mean 0.5"."""
        text = f"--white {self.white:g}"
        for flag, values, neutral in (("--mean", self.mean, 0), ("--std", self.std, 1)):
            if set(values) != {neutral}:
                text += f" {flag} " + " ".join(f"{value:g}" for value in values)
        return text

    def __call__(self, pixels: tf.Tensor) -> tf.Tensor:
        """Turn pixels in 0..255, of shape (batch, height, width, 1 or 3), into model inputs."""
        images = resize(pixels, self.shape[:2])
        if images.shape[-1] != self.shape[2]:
            convert = tf.image.rgb_to_grayscale if self.shape[2] == 1 else tf.image.grayscale_to_rgb
            images = convert(images)
        return self.scaled(images)

    def scaled(self, pixels: Any) -> Any:
        """Apply `white`, `mean` and `std` to pixels in 0..255, whose last axis is the channels."""
        return (pixels * (self.white / 255) - self.mean) / self.std

    def with_flags(self, settings: Settings) -> "Preprocessing":
        """A copy, with any `--image-size`, `--white`, `--mean` and `--std` that were given."""
        changes = {name: getattr(settings, name) for name in ("white", "mean", "std")}
        if size := settings.image_size:
            changes["shape"] = (size[0], size[-1], self.shape[2])
        return replace(self, **{name: v for name, v in changes.items() if v is not None})

    @classmethod
    def for_model(
        cls, input_shape: Shape, known: "Preprocessing | None", settings: Settings, images: Split
    ) -> "Preprocessing":
        """Choose a saved model's preprocessing: the flags, else its run's, else pixels in 0..1.

        Args:
            input_shape: The model's height, width and channels. None marks an open size.
            known: The preprocessing of the run that made the model, or None.
            settings: The flags, which override `known`.
            images: The data. Without `known`, its size fills in what the model leaves open. Images
                of mixed sizes then become 224x224.

        Returns:
            A preprocessing whose shape the model takes.

        Raises:
            KqatError: The model takes no grey or RGB image, or `--image-size` contradicts it.
        """
        if len(input_shape) != 3 or input_shape[2] not in (None, 1, 3):
            raise KqatError(
                f"The model takes inputs of shape {input_shape}, not one grey or RGB image of "
                "shape (height, width, channels). Use it from Python."
            )
        fallback = known.shape if known else (*(images.size or (224, 224)), images.channels)
        height, width, channels = (a or b for a, b in zip(input_shape, fallback, strict=True))
        shape = (height, width, channels)
        preprocessing = replace(known or cls(shape), shape=shape).with_flags(settings)
        if any(a and a != b for a, b in zip(input_shape, preprocessing.shape, strict=True)):
            raise KqatError(
                f"The model takes images of {height}x{width}, which --image-size cannot change. "
                "Leave it out, or set it to that size."
            )
        return preprocessing


def input_shape_of(model: Any) -> Shape:
    """The shape of a Keras model's one input.

    Args:
        model: A model of either Keras.

    Returns:
        The shape without the batch axis, with None for an open size. A subclassed model declares no
        input, and gets (None, None, None).

    Raises:
        KqatError: The model has several inputs.
    """
    inputs = getattr(model, "inputs", None)
    if inputs and len(inputs) > 1:
        raise KqatError(f"The model takes {len(inputs)} inputs, not one image. Use it from Python.")
    return tuple(inputs[0].shape[1:]) if inputs else (None, None, None)
