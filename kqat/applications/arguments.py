"""What the networks share: checking `input_shape`, `classes` and `weights`, and loading weights."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from kqat.core import KqatError, PathLike, expanded

ImageShape = Sequence[int | None]


def check_arguments(
    network: str, input_shape: ImageShape, classes: int, weights: PathLike | None, smallest: int
) -> None:
    """Raise a KqatError unless a network can be built with these arguments.

    Args:
        network: The network's name, for the messages.
        input_shape: Height, width and channels. The height and the width may be None.
        classes: The number of outputs.
        weights: None, "imagenet" or the path of a file.
        smallest: The least height and width that the network takes, in pixels.
    """
    if not isinstance(input_shape, Sequence) or len(input_shape) != 3 or not input_shape[2]:
        raise KqatError(
            f"{network} takes input_shape=(height, width, channels), not {input_shape!r}."
        )
    if any(side is not None and side < smallest for side in input_shape[:2]):
        raise KqatError(
            f"{network} needs images of at least {smallest}x{smallest}, not "
            f"{input_shape[0]}x{input_shape[1]}. Resize them."
        )
    if not isinstance(classes, Integral) or classes < 1:
        raise KqatError(f"{network} takes a positive whole number of classes, not {classes!r}.")
    if weights == "imagenet":
        if input_shape[2] != 3:
            raise KqatError(
                f"The ImageNet weights of {network} are for 3 channels, not {input_shape[2]}. "
                "Convert the images to RGB."
            )
    elif weights is not None and not expanded(weights).is_file():
        raise KqatError(
            f"There is no weights file '{weights}'. Give None, 'imagenet' or the path of a file."
        )


def load_keras_weights(model: Any, path: PathLike) -> None:
    """Load a `.weights.h5` or `.keras` file that was saved from the same network."""
    try:
        model.load_weights(str(expanded(path)))
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise KqatError(
            f"Cannot load '{path}' into {model.name}: {cause} Give a file saved from the same "
            "network, with the same input shape and classes."
        ) from error
