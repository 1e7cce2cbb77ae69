"""Unlabelled inputs for any model, from NumPy files or a folder of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.errors import KqatError
from kqat.training.data.folders import images_under
from kqat.training.data.image_files import SUFFIXES, full_range_kinds, read_image
from kqat.training.data.numpy_files import read_arrays
from kqat.training.data.splits import resize
from kqat.training.networks import input_shape_of, with_flags
from kqat.training.pipeline import Preprocessing
from kqat.training.pixel_scale import ASK_FOR_WHITE, stated_scale
from kqat.training.record import Record
from kqat.training.settings import Settings, flag

_SAMPLE_VALUES, _FEWEST_SAMPLED, _MOST_SAMPLED = 2**21, 16, 1024


@dataclass(frozen=True)
class Inputs:
    """Examples that are read when they are needed.

    Attributes:
        count: How many there are.
        read: From their numbers, the examples as the model takes them.
        description: What they are, in a few words.
        arrays: All of them, if the model takes them as they are stored.
        takes_flags: Whether they are pixels in 0..255, which `--white` and the like can scale.
    """

    count: int
    read: Callable[[Sequence[int]], Any]
    description: str
    arrays: Any = None
    takes_flags: bool = True

    def whole(self) -> Any:
        """All the examples, as `model.predict` takes them."""
        return _Batches(self.read, self.count) if self.arrays is None else self.arrays


class _Batches:
    """Keras's protocol for data that is read a batch at a time."""

    def __init__(self, read: Callable[[Sequence[int]], Any], count: int) -> None:
        self._read, self._random = read, np.random.default_rng(0)
        self._rows = self._random.permutation(count)

    def __len__(self) -> int:
        return -(-len(self._rows) // feeding.BATCH_SIZE)

    def __getitem__(self, index: int) -> Any:
        return self._read(self._rows[index * feeding.BATCH_SIZE :][: feeding.BATCH_SIZE].tolist())

    def on_epoch_end(self) -> None:
        self._rows = self._random.permutation(self._rows)


def random_rows(count: int, most: int) -> list[int]:
    """The same few of these examples each time."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False).tolist()


def sample_of(read: Callable[[Sequence[int]], Any], count: int) -> Any:
    """Enough examples to show how the data is scaled, and few enough to run as one batch."""
    values = sum(np.size(x) for x in tf.nest.flatten(read([0])))
    size = np.clip(_SAMPLE_VALUES // max(values, 1), _FEWEST_SAMPLED, _MOST_SAMPLED)
    return read(random_rows(count, int(size)))


def open_inputs(
    path: Path, model: compat.Model, flags: dict[str, Any], record: Record | None
) -> Inputs:
    """The examples in a NumPy file or a folder of images.

    Args:
        path: That file or folder.
        model: The float model that is to take them.
        flags: The given ones of those that say how to read images.
        record: That of the run which trained the model, if there is one.
    """
    if path.is_dir():
        return _images(path, model, Settings(**flags), record)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise KqatError(f"'{path}' is not an .npy or .npz file, nor a folder of images. Give one.")
    named = arrays_for(path, model)
    arrays = list(named.values())
    count, *others = lengths = sorted({len(array) for array in arrays})
    if others:
        raise KqatError(f"'{path}' has arrays of different lengths: {lengths}.")
    if not count:
        raise KqatError(f"'{path}' holds no examples. Give a few hundred.")
    source = f"{path} ({', '.join(named)})" if path.suffix.lower() == ".npz" else path
    ends = compat.ends(model)
    ports = None if ends is None else feeding.ports(ends.inputs)

    def read(rows: Sequence[int]) -> Any:
        batch = [array[list(rows)] for array in arrays]
        if ports is not None:
            batch = feeding.conformed(nested_for(model, batch), ports, f"'{path}'")
        return nested_for(model, batch)

    are_pixels = len(arrays) == 1 and arrays[0].dtype == np.uint8
    if not flags:
        return Inputs(count, read, f"examples from {source}", nested_for(model, arrays), are_pixels)
    if not are_pixels or "image_size" in flags:
        raise KqatError(
            f"{flag('image_size' if are_pixels else next(iter(flags)))} is for a folder of images, "
            "and only arrays of uint8 can be scaled. Leave it out, and save the arrays as the "
            "model takes them."
        )
    channels = tf.nest.flatten(read([0]))[0].shape[-1]
    scaling = with_flags(Preprocessing((1, 1, channels)), Settings(**flags))

    def read_scaled(rows: Sequence[int]) -> Any:
        return tf.nest.map_structure(lambda x: np.float32(scaling.scaled(x)), read(rows))

    return Inputs(count, read_scaled, f"examples from {source}, scaled by {scaling.flags}")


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


def _images(folder: Path, model: compat.Model, settings: Settings, record: Record | None) -> Inputs:
    skipped: list[Path] = []
    files = images_under(folder, skipped)
    if not files:
        raise KqatError(
            f"'{folder}' has no images ({', '.join(SUFFIXES)}). Give a folder with some."
        )
    shape = input_shape_of(model)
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
    if record and record.preprocessing.shape[2] == channels:
        recorded = replace(record.preprocessing, shape=preprocessing.shape)
        preprocessing, reason = with_flags(recorded, settings), f" (from {record.path})"
    elif not settings.scales_pixels:
        if (stated := stated_scale(model, sample_of(pixels, len(files)))) is None:
            raise KqatError(f"The model does not show how its pixels are scaled. {ASK_FOR_WHITE}")
        preprocessing, reason = stated.preprocessing, f" ({stated.reason})"
    ends = compat.ends(model)
    takes_reals = ends is None or feeding.ports(ends.inputs)[0].is_float

    def read(rows: Sequence[int]) -> np.ndarray:
        images = preprocessing(pixels(rows)).numpy()
        return images if takes_reals else images.round()

    others = f"; skipped {len(skipped)} other files" if skipped else ""
    return Inputs(len(files), read, f"{preprocessing}{reason}{others}")
