"""Unlabelled inputs for any model, from NumPy files or a folder of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat import compat
from kqat.cli.pixel_scale import usual_preprocessing
from kqat.errors import KqatError
from kqat.model import feeding
from kqat.training.data.folders import images_under
from kqat.training.data.image_files import SUFFIXES, full_range_kinds, read_image
from kqat.training.data.numpy_files import read_arrays
from kqat.training.data.splits import resize
from kqat.training.networks import input_shape_of, with_flags
from kqat.training.pipeline import Preprocessing
from kqat.training.settings import Settings, flag


@dataclass(frozen=True)
class Inputs:
    """Examples that are read when they are needed.

    Attributes:
        count: How many there are.
        read: From their numbers, the examples as the model takes them.
        description: What they are, in a few words.
        is_on_disk: Whether reading them all could exhaust the memory.
    """

    count: int
    read: Callable[[Sequence[int]], Any]
    description: str
    is_on_disk: bool = False

    def data(self, rows: np.ndarray) -> Any:
        """These examples, as `model.predict` takes them."""
        return _Batches(self.read, rows) if self.is_on_disk else self.read(rows.tolist())


class _Batches:
    """Keras's protocol for data that is read a batch at a time."""

    def __init__(self, read: Callable[[Sequence[int]], Any], rows: np.ndarray) -> None:
        self._read, self._rows, self._random = read, rows, np.random.default_rng(0)

    def __len__(self) -> int:
        return -(-len(self._rows) // feeding.BATCH_SIZE)

    def __getitem__(self, index: int) -> Any:
        return self._read(self._rows[index * feeding.BATCH_SIZE :][: feeding.BATCH_SIZE].tolist())

    def on_epoch_end(self) -> None:
        self._rows = self._random.permutation(self._rows)


def open_inputs(path: Path, model: compat.Model, flags: dict[str, Any]) -> Inputs:
    """`flags` are the given ones of those that say how to read images."""
    if path.is_dir():
        return _images(path, model, flags)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise KqatError(f"'{path}' is not an .npy or .npz file, nor a folder of images. Give one.")
    if given := list(map(flag, flags)):
        raise KqatError(
            f"{given[0]} is for a folder of images, and arrays go into the model as they are. "
            "Leave it out, and save them as the model takes them."
        )
    arrays = arrays_for(path, model)
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        raise KqatError(f"'{path}' has arrays of different lengths: {sorted(lengths)}.")

    def read(rows: Sequence[int]) -> Any:
        return nested_for(model, [array[list(rows)] for array in arrays.values()])

    named = f" ({', '.join(arrays)})" if path.suffix.lower() == ".npz" else ""
    return Inputs(lengths.pop(), read, f"examples from {path}{named}")


def nested_for(model: compat.Model, arrays: list[np.ndarray]) -> Any:
    ends = compat.ends(model)
    return arrays[0] if ends is None else tf.nest.pack_sequence_as(ends.inputs, arrays)


def arrays_for(path: Path, model: compat.Model) -> dict[str, np.ndarray]:
    """An array for each input, in their order: by name, in `np.savez`'s order, or by its shape."""
    arrays = {name: np.atleast_1d(array) for name, array in read_arrays(path).items()}
    ends = compat.ends(model)
    ports = [] if ends is None else feeding.ports(ends.inputs)
    names = [port.name for port in ports]
    choices = [names, [port.layer_name for port in ports]]
    choices += [[f"arr_{index}" for index in range(len(ports))]]
    if len(arrays) == 1 and len(ports) <= 1:
        choices.append(list(arrays))
    if len(ports) == 1:  # labels, or a test set, may lie beside the inputs
        fitting = [name for name, array in arrays.items() if _fits(array, ports[0])]
        for_training = [name for name in fitting if "train" in name.lower()]
        choices += [keys for keys in (fitting, for_training) if len(keys) == 1]
    for keys in choices:
        if keys and all(key in arrays for key in keys):
            return {key: arrays[key] for key in keys}
    raise KqatError(
        f"'{path}' holds {list(arrays)}, but the model's inputs are {names}. Save the arrays "
        "under those names, or without names in that order."
    )


def _fits(array: np.ndarray, port: feeding.Port) -> bool:
    shapes = (array.shape[1:], (*array.shape[1:], 1))
    return any(feeding.fits(shape, port.shape[1:]) for shape in shapes)


def _images(folder: Path, model: compat.Model, flags: dict[str, Any]) -> Inputs:
    skipped: list[Path] = []
    files = images_under(folder, skipped)
    if not files:
        raise KqatError(
            f"'{folder}' has no images ({', '.join(SUFFIXES)}). Give a folder with some."
        )
    shape, settings = input_shape_of(model), Settings(**flags)
    if len(shape) != 3 or shape[2] not in (None, 1, 3):
        raise KqatError(
            f"The model takes inputs of shape {shape}, not grey or RGB images. Give its inputs as "
            "an .npy or .npz file."
        )
    channels, full_range = shape[2] or 3, full_range_kinds(files)
    sides = settings.image_size or read_image(files[0], channels).shape[:2]
    size = (shape[0] or sides[0], shape[1] or sides[-1])
    if settings.image_size and size != (sides[0], sides[-1]):
        raise KqatError(f"The model takes images of {size[0]}x{size[1]}. Leave out --image-size.")

    def pixels(rows: Sequence[int]) -> tf.Tensor:
        images = (tf.constant(read_image(files[row], channels, full_range)) for row in rows)
        return tf.stack([resize(image, size) for image in images])

    preprocessing, reason = with_flags(Preprocessing((*size, channels)), settings), ""
    if not flags.keys() & {"white", "mean", "std"}:
        some = np.random.default_rng(0).permutation(len(files))[:16].tolist()
        preprocessing, reason = usual_preprocessing(model, pixels(some))
        reason = f" ({reason}; --white, --mean and --std change that)"
    others = f"; skipped {len(skipped)} other files" if skipped else ""
    return Inputs(
        len(files),
        lambda rows: preprocessing(pixels(rows)).numpy(),
        f"{preprocessing}{reason}{others}",
        is_on_disk=True,
    )
