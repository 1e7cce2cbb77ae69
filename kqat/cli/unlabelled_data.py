"""Unlabelled inputs for any model, from a NumPy, CSV or text file, or a folder of images.

`kqat quantize` calibrates on them, and `kqat verify --inputs` runs them. Images and `.npy` files
are read a batch at a time, so the data may be larger than memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.cli import tables
from kqat.convert import tasks
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.training import pixel_scale
from kqat.training.data import folders, image_files, numpy_files, splits
from kqat.training.preprocessing import Preprocessing, input_shape_of
from kqat.training.record import Record
from kqat.training.settings import Settings, flag

# A sample aims at this many values (8 MB of float32), within these bounds on its examples.
_SAMPLE_VALUES, _FEWEST_SAMPLED, _MOST_SAMPLED = 2**21, 16, 1024


@dataclass(frozen=True)
class Inputs:
    """Examples that are read when they are needed.

    Attributes:
        count: The number of examples.
        read: Takes the indices of some examples, and returns them as one batch for the model.
        description: What the examples are, in a few words for the user.
        arrays: All the examples, if the model takes them as they are stored. Otherwise None.
        takes_flags: Whether they are pixels in 0..255, which `--white`, `--mean` and `--std` can
            scale.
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
    """Shuffled batches, with the methods of `keras.utils.PyDataset`."""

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
    """Up to `most` random indices below `count`. Every call gives the same ones."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False).tolist()


def sample_of(read: Callable[[Sequence[int]], Any], count: int) -> Any:
    """Read enough examples to show how the data is scaled, and few enough to run as one batch."""
    values = sum(np.size(x) for x in tf.nest.flatten(read([0])))
    size = np.clip(_SAMPLE_VALUES // max(values, 1), _FEWEST_SAMPLED, _MOST_SAMPLED)
    return read(random_rows(count, int(size)))


def open_inputs(
    path: Path,
    model: compat.Model,
    flags: dict[str, Any],
    record: Record | None,
    label: str | None = None,
) -> Inputs:
    """Open the examples in a file or a folder of images.

    Args:
        path: The file or the folder.
        model: The float model that is to take the examples.
        flags: Those of `image_size`, `white`, `mean` and `std` that the user gave.
        record: The record of the run that trained the model, if there is one.
        label: The column of a CSV file that holds labels, if the user named one.
    """
    if path.is_dir():
        _check_is_table(path, label)
        return _open_images(path, model, Settings(**flags), record)
    named = _read_arrays(path, model, label)
    arrays = list(named.values())
    count, *others = lengths = sorted({len(array) for array in arrays})
    if others:
        raise KqatError(f"'{path}' has arrays of different lengths: {lengths}.")
    if not count:
        raise KqatError(f"'{path}' holds no examples. Give a few hundred.")
    source = f"{path} ({', '.join(named)})" if path.suffix.lower() == ".npz" else path
    ports = _input_ports(model)

    def read(rows: Sequence[int]) -> Any:
        batch = [array[list(rows)] for array in arrays]
        if ports:
            batch = feeding.conform_batch(_nest_like_inputs(model, batch), ports, f"'{path}'")
        return _nest_like_inputs(model, batch)

    are_pixels = len(arrays) == 1 and arrays[0].dtype == np.uint8
    if not flags:
        whole = _nest_like_inputs(model, arrays)
        return Inputs(count, read, f"examples from {source}", whole, are_pixels)
    if not are_pixels or "image_size" in flags:
        raise KqatError(
            f"{flag('image_size' if are_pixels else next(iter(flags)))} is for a folder of images, "
            "and only arrays of uint8 can be scaled. Leave it out, and save the arrays as the "
            "model takes them."
        )
    channels = tf.nest.flatten(read([0]))[0].shape[-1]
    scaling = Preprocessing((1, 1, channels)).with_flags(Settings(**flags))

    def read_scaled(rows: Sequence[int]) -> Any:
        return tf.nest.map_structure(lambda x: np.float32(scaling.scaled(x)), read(rows))

    return Inputs(count, read_scaled, f"examples from {source}, scaled by {scaling.flags}")


def first_examples(path: Path, model: compat.Model, limit: int, label: str | None) -> Any:
    """The first `limit` examples in a file, nested as the model's inputs are."""
    arrays = _read_arrays(path, model, label).values()
    return _nest_like_inputs(model, [array[:limit] for array in arrays])


def is_table(path: Path | str) -> bool:
    """Whether a file's name says that it is a CSV file."""
    return Path(path).suffix.lower() in (".csv", ".tsv")


def table_inputs(table: tables.Table, model: Any, label: str | None) -> list[np.ndarray]:
    """Take an array for each input of a Keras model or a file from a table, in the flat order."""
    if not compat.is_model(model):
        return table.inputs_for(model.inputs, label)
    ends, ports = compat.graph_io(model), _input_ports(model)
    listed = ports
    if ends and isinstance(ends.inputs, dict) and len(ends.inputs) == len(ports):
        listed = [next(x for x in ports if x.name == str(key)) for key in ends.inputs]
    arrays = table.inputs_for(listed, label)
    return [arrays[listed.index(port)] for port in ports] or arrays


def _check_is_table(path: Path, label: str | None) -> None:
    if label is not None and not is_table(path):
        raise KqatError(f"--label is for a .csv file, and '{path}' is none. Leave it out.")


def _read_arrays(path: Path, model: compat.Model, label: str | None) -> dict[str, np.ndarray]:
    """Read an array for each of the model's inputs, in their order, from a file of any kind."""
    _check_is_table(path, label)
    suffix, names = path.suffix.lower(), [port.name for port in _input_ports(model)] or ["input"]
    if is_table(path):
        return dict(zip(names, table_inputs(tables.Table(path), model, label), strict=True))
    if suffix == ".txt":
        if tasks.tokenizer_of(model) is None:
            raise KqatError(
                f"'{path}' is text, and the model has no tokenizer. Give its token ids as an .npz "
                "file, or a table as a .csv file."
            )
        if not (lines := tables.read_lines(path)):
            raise KqatError(f"'{path}' holds no text. Give a few hundred lines.")
        tokens = feeding.in_order(tasks.tokenized(model, lines), _input_ports(model), f"'{path}'")
        return dict(zip(names, map(np.asarray, tokens), strict=True))
    if suffix not in (".npy", ".npz"):
        raise KqatError(
            f"'{path}' is not an .npy, .npz, .csv or .txt file, nor a folder of images. Give one."
        )
    return _match_arrays(path, model)


def _input_ports(model: compat.Model) -> list[feeding.Port]:
    """The name, shape and type of each input. A subclassed model declares none."""
    ends = compat.graph_io(model)
    return [] if ends is None else feeding.ports(ends.inputs)


def _nest_like_inputs(model: compat.Model, arrays: list[np.ndarray]) -> Any:
    """Pack one array for each input into the list or dict that the model takes."""
    ends = compat.graph_io(model)
    return arrays[0] if ends is None else tf.nest.pack_sequence_as(ends.inputs, arrays)


def _match_arrays(path: Path, model: compat.Model) -> dict[str, np.ndarray]:
    """Choose an array of a NumPy file for each of the model's inputs, in the inputs' order.

    Arrays are matched by name, else in the order that `np.savez` was given them. A model with one
    input also takes the only array, or the only one of its shape.
    """
    arrays = {name: np.atleast_1d(array) for name, array in numpy_files.read_arrays(path).items()}
    ports = _input_ports(model)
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
    """Whether the array has the input's shape, allowing for a missing last axis of size 1."""
    shapes = (array.shape[1:], (*array.shape[1:], 1))
    return any(feeding.fits(shape, port.shape[1:]) for shape in shapes)


def _open_images(
    folder: Path, model: compat.Model, settings: Settings, record: Record | None
) -> Inputs:
    """Open every image under a folder, at any depth.

    Pixels are scaled as the flags say, else as in the model's run, else as the model itself shows.
    """
    skipped: list[Path] = []
    files = folders.images_under(folder, skipped)
    if not files:
        suffixes = ", ".join(image_files.SUFFIXES)
        raise KqatError(f"'{folder}' has no images ({suffixes}). Give a folder with some.")
    shape = input_shape_of(model)
    if len(shape) != 3 or shape[2] not in (None, 1, 3):
        raise KqatError(
            f"The model takes inputs of shape {shape}, not grey or RGB images. Give its inputs as "
            "an .npy or .npz file."
        )
    image_files.check_bit_depth(files)
    channels = shape[2] or 3
    sides = settings.image_size or image_files.read_image(files[0], channels).shape[:2]
    size = (shape[0] or sides[0], shape[1] or sides[-1])
    if settings.image_size and size != (sides[0], sides[-1]):
        raise KqatError(f"The model takes images of {size[0]}x{size[1]}. Leave out --image-size.")

    def pixels(rows: Sequence[int]) -> tf.Tensor:
        images = (tf.constant(image_files.read_image(files[row], channels)) for row in rows)
        return tf.stack([splits.resize(image, size) for image in images])

    preprocessing, reason = Preprocessing((*size, channels)).with_flags(settings), ""
    if record and record.preprocessing.shape[2] == channels:
        recorded = replace(record.preprocessing, shape=preprocessing.shape)
        preprocessing, reason = recorded.with_flags(settings), f" (from {record.path})"
    elif tasks.preprocessor_of(getattr(model, "task", None)) and not settings.scales_pixels:
        preprocessing, reason = Preprocessing(preprocessing.shape, 255.0), " (for its preprocessor)"
    elif not settings.scales_pixels:
        inferred = pixel_scale.scale_of_float_model(model, sample_of(pixels, len(files)))
        if inferred is None:
            raise KqatError(f"The model {pixel_scale.SCALE_UNKNOWN}")
        preprocessing, reason = inferred.preprocessing, f" ({inferred.reason})"
    takes_floats = all(port.is_float for port in _input_ports(model))

    def read(rows: Sequence[int]) -> np.ndarray:
        images = preprocessing(pixels(rows)).numpy()
        return images if takes_floats else images.round()

    others = f"; skipped {len(skipped)} other files" if skipped else ""
    return Inputs(len(files), read, f"{preprocessing}{reason}{others}")
