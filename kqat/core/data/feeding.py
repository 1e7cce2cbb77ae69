"""Turning the user's data into checked batches of arrays, in the order of a model's inputs.

Every public call that takes data reads it through this module. Data is whatever `model.predict`
takes: nested arrays, a `tf.data.Dataset`, a generator, or a `PyDataset`. A *port* describes one
input or output of a model. *Flat order* is that of `tf.nest.flatten`, which sorts a dict by key.
The argument `what` is always the data's name in error messages, such as "The calibration data".

The last few functions check the `input_shape` argument, and make up batches when there is no data.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.data.endless import MOST_BATCHES, bounded
from kqat.core.errors import KqatError

BATCH_SIZE = 32


@dataclass(frozen=True)
class Port:
    """An input or output of a model.

    Attributes:
        name: Its key if the model takes or gives a flat dict, and otherwise its layer's name.
        shape: Its shape, including the batch axis, with None for open sizes.
        dtype: The name of its type.
        layer_name: The name of the layer that gives it, which a dict of data may also use as its
            key.
        takes_nan: Whether NaN and infinite values are allowed. Of a float model that is not known.
    """

    name: str  # its key if the model takes or gives a dict, else its layer's name
    shape: compat.Shape
    dtype: str
    layer_name: str = ""
    takes_nan: bool = True

    @property
    def is_float(self) -> bool:
        return tf.as_dtype(self.dtype).is_floating


def ports(structure: Any) -> list[Port]:
    """Return a port for each of a model's nested symbolic inputs or outputs, in flat order."""
    tensors = tf.nest.flatten(structure)
    layers = [compat.producer(tensor).name for tensor in tensors]
    is_flat_dict = isinstance(structure, dict) and len(structure) == len(tensors)
    names = sorted(map(str, structure)) if is_flat_dict else layers
    return [
        Port(name, tuple(tensor.shape), tf.as_dtype(tensor.dtype).name, layer)
        for name, tensor, layer in zip(names, tensors, layers, strict=True)
    ]


def model_ports(model: compat.Model) -> tuple[list[Port], list[Port]]:
    """Return the input ports and the output ports of a functional model, each in flat order."""
    ends = compat.graph_io(model)
    assert ends is not None
    return ports(ends.inputs), ports(ends.outputs)


def in_order(value: Any, wanted: Sequence[Port], what: str) -> list[Any]:
    """Match a single item, a list or a dict to a model's ports.

    Args:
        value: The items. A dict is matched by the ports' names or their layers' names, and may have
            further keys. Any other nesting is matched in flat order.
        wanted: The ports.
        what: The value's name in errors.

    Returns:
        An item for each port.

    Raises:
        KqatError: If the keys or the number of items do not match.
    """
    names = [port.name for port in wanted]
    if isinstance(value, Mapping):
        for keys in (names, [port.layer_name for port in wanted]):
            if all(key in value for key in keys):
                return [value[key] for key in keys]
        if len(tf.nest.flatten(value)) == len(value):
            raise KqatError(f"{what} has the keys {sorted(value)}, but the model's are {names}.")
    items = tf.nest.flatten(value)
    if len(items) != len(wanted):
        raise KqatError(
            f"{what} holds {len(items)} arrays, but the model has {len(wanted)}: {names}. "
            "Give one array for each, with the examples along its first axis, and no labels."
        )
    return items


def raw_batches(
    data: Any,
    what: str,
    labels: Any = None,
    size: int = BATCH_SIZE,
    most: int | None = MOST_BATCHES,
) -> Iterator[tuple[Any, Any]]:
    """Read data as batches, without matching it to any model's inputs.

    Args:
        data: Nested arrays, or a stream of batches. In a stream, a tuple is (inputs, labels, ...).
        what: The data's name in errors.
        labels: Labels to go with arrays, or None. A stream brings its own.
        size: The batch size for arrays. A stream keeps its own.
        most: The most batches to read from a stream of unknown length. None is no limit.

    Returns:
        An iterator of (inputs, labels or None), each as nested NumPy arrays.

    Raises:
        KqatError: During iteration, if the data is empty or not numeric, or its arrays' lengths
            differ.
    """
    stream = _stream(data)
    batches = _slices(data, labels, size, what) if stream is None else map(_split, stream)
    is_open = stream is not None and batch_count(data) is None
    filled = _nonempty(batches, what)
    return bounded(filled, what, most) if most and is_open else filled


def _nonempty(batches: Iterable[tuple[Any, Any]], what: str) -> Iterator[tuple[Any, Any]]:
    """Convert batches to arrays and drop the empty ones. Raise if none is left."""
    is_empty = True
    for x, y in batches:
        x = as_arrays(x, what)
        if all(array.size for array in tf.nest.flatten(x)):
            is_empty = False
            yield x, None if y is None else as_arrays(y, "The labels")
    if is_empty:
        raise KqatError(f"{what} is empty. Give at least one example.")


def batch_count(data: Any) -> int | None:
    """Return the number of batches, or None if it is unknown. Arrays are cut by `BATCH_SIZE`."""
    if not is_stream(data):
        arrays = tf.nest.flatten(data)
        return -(-len(arrays[0]) // BATCH_SIZE) if arrays and np.ndim(arrays[0]) else None
    try:
        return getattr(data, "num_batches", None) or len(data)
    except (TypeError, NotImplementedError):
        return None


def batches(
    data: Any,
    inputs: Sequence[Port],
    what: str,
    size: int = BATCH_SIZE,
    most: int | None = MOST_BATCHES,
) -> Iterator[list[np.ndarray]]:
    """Read data as batches that are ready for a model. Any labels are dropped.

    Args:
        data: Nested arrays, or a stream of batches.
        inputs: The model's input ports.
        what: The data's name in errors.
        size: The batch size for arrays. A stream keeps its own.
        most: The most batches to read from a stream of unknown length. None is no limit.

    Yields:
        For each batch, an array of shape [batch, ...] for each input.

    Raises:
        KqatError: If the data is empty or does not fit the inputs.
    """
    for x, _ in raw_batches(data, what, size=size, most=most):
        yield conform_batch(x, inputs, what)


def conform_batch(x: Any, inputs: Sequence[Port], what: str) -> list[np.ndarray]:
    """Match one batch to a model's inputs, check it, and convert it to their types.

    Args:
        x: The batch's inputs, as nested NumPy arrays.
        inputs: The model's input ports.
        what: The data's name in errors.

    Returns:
        An array for each input. Those for float inputs are float32.

    Raises:
        KqatError: If a shape does not fit, or a value is not finite or does not fit an integer
            input.
    """
    pairs = zip(in_order(x, inputs, what), inputs, strict=True)
    return [_check_array(array, port, what) for array, port in pairs]


def _check_array(array: np.ndarray, port: Port, what: str) -> np.ndarray:
    if array.ndim == len(port.shape) - 1 and port.shape[-1] == 1:
        array = array[..., None]  # as Keras does
    if not fits(array.shape[1:], port.shape[1:]):
        raise KqatError(
            f"{what} has batches of shape {array.shape}, but input '{port.name}' takes "
            f"{(None, *port.shape[1:])}. Put the examples on the first axis, and batch a data set."
        )
    if not (port.takes_nan and port.is_float) and not np.isfinite(array).all():
        raise KqatError(
            f"{what} holds NaN or infinite values for input '{port.name}'. Remove them, or let "
            "the model fill them in before its first kernel."
        )
    converted = array.astype("float32" if port.is_float else port.dtype)
    if not port.is_float and not np.array_equal(converted, array):
        raise KqatError(f"{what} has values that input '{port.name}' ({port.dtype}) cannot hold.")
    return converted


def fits(shape: Sequence[int | None], pattern: Sequence[int | None]) -> bool:
    """Tell whether `shape` matches `pattern`, in which None stands for any size."""
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in pairs)


def is_stream(data: Any) -> bool:
    """Tell whether the data comes in batches, and not as whole arrays."""
    return _has_epochs(data) or isinstance(data, (tf.data.Dataset, Iterator))


def is_read_once(data: Any) -> bool:
    """Tell whether reading the data uses it up, as with a generator."""
    return isinstance(data, Iterator) and not _has_epochs(data)


def _has_epochs(data: Any) -> bool:
    """Recognize a PyDataset, a Sequence, and the endless iterators of `ImageDataGenerator`."""
    return hasattr(data, "on_epoch_end")


def _stream(data: Any) -> Iterable[Any] | None:
    """Return one pass over the data's batches, or None if the data is arrays."""
    if _has_epochs(data):
        count = batch_count(data)
        return (data[index] for index in (itertools.count() if count is None else range(count)))
    return data if isinstance(data, (tf.data.Dataset, Iterator)) else None


def _split(batch: Any) -> tuple[Any, Any]:
    """Split a stream's batch into inputs and labels or None. Sample weights are dropped."""
    x, y, *_ = (*batch, None) if isinstance(batch, tuple) else (batch, None)
    return x, y


def _slices(data: Any, labels: Any, size: int, what: str) -> Iterator[tuple[Any, Any]]:
    """Cut nested arrays, and their labels if any, into batches of `size` examples."""
    both = (as_arrays(data, what), () if labels is None else as_arrays(labels, "The labels"))
    lengths = {len(array) for array in tf.nest.flatten(both)}
    if len(lengths) > 1:
        raise KqatError(f"{what} has arrays of different lengths: {sorted(lengths)}.")
    for start in range(0, max(lengths, default=0), size):
        x, y = tf.nest.map_structure(lambda array: array[start : start + size], both)  # noqa: B023
        yield x, None if labels is None else y


def as_arrays(value: Any, what: str) -> Any:
    """Convert each leaf of a nested value to a NumPy array. A list of numbers is one leaf.

    Raises:
        KqatError: If a leaf is a scalar or is not numeric. The message calls the value `what`.
    """
    if isinstance(value, Mapping):
        return {key: as_arrays(item, what) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and not all(map(np.isscalar, tf.nest.flatten(value))):
        items = [as_arrays(item, what) for item in value]
        return items if isinstance(value, list) else tuple(items)
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        array = array.astype("float32")
    if array.dtype.kind not in "fiub" or not array.ndim:
        raise KqatError(
            f"{what} holds {type(value).__name__} ({array.dtype}), not batches of numbers. Give "
            "arrays, a batched tf.data.Dataset or a generator, as for model.predict."
        )
    return array


def _is_shape(value: Any) -> bool:
    def is_size(size: Any) -> bool:
        return size is None or (isinstance(size, Integral) and int(size) > 0)

    return isinstance(value, (tuple, list, tf.TensorShape)) and all(map(is_size, value))


def shapes_for(input_shape: Any, inputs: Sequence[Port]) -> list[compat.Shape]:
    """Return each input's shape without the batch axis, with the sizes that `input_shape` gives.

    Args:
        input_shape: A shape without the batch axis, a list or dict of those, or None for the ports'
            own shapes.
        inputs: The model's input ports.

    Raises:
        KqatError: If `input_shape` is malformed, or contradicts a port.
    """
    if input_shape is None:
        return [port.shape[1:] for port in inputs]
    given = in_order(shapes_as_specs(input_shape), inputs, "input_shape")
    shapes = []
    for spec, port in zip(given, inputs, strict=True):
        shapes.append(tuple(spec.shape[1:]))
        if not fits(shapes[-1], port.shape[1:]):
            raise KqatError(
                f"input_shape={shapes[-1]} does not fit input '{port.name}', whose shape without "
                f"the batch axis is {port.shape[1:]}."
            )
    return shapes


def shapes_as_specs(input_shape: Any) -> Any:
    """Turn each shape in the user's `input_shape` into a float `TensorSpec` with a batch axis.

    `tf.nest` treats a spec as one leaf, whereas it would take a tuple of sizes apart.

    Raises:
        KqatError: If `input_shape` is not a shape, or a list or dict of shapes.
    """
    if _is_shape(input_shape):
        return tf.TensorSpec([None, *input_shape])
    if isinstance(input_shape, Mapping):
        return {key: shapes_as_specs(shape) for key, shape in input_shape.items()}
    if isinstance(input_shape, (list, tuple)) and not any(map(np.isscalar, input_shape)):
        return [shapes_as_specs(shape) for shape in input_shape]
    raise KqatError(
        f"input_shape={input_shape!r} is not valid. Give sizes without the batch axis, such as "
        "(32, 32, 3), or a list or dict of such shapes."
    )


def random_batch(
    inputs: Sequence[Port], shapes: Sequence[Sequence[int]], size: int
) -> list[np.ndarray]:
    """Make a repeatable random batch, with values from 0 to 1 that suit reals, ids and masks alike.

    Args:
        inputs: The model's input ports. An input that is not float gets only 0 and 1.
        shapes: The full shape of each input, without the batch axis.
        size: The batch size.

    Returns:
        An array for each input.
    """
    random = np.random.default_rng(0)
    arrays = [random.uniform(0, 1, (size, *shape)) for shape in shapes]
    return [
        array.astype("float32") if port.is_float else array.round().astype(port.dtype)
        for array, port in zip(arrays, inputs, strict=True)
    ]


def random_batches(
    inputs: Sequence[Port], input_shape: Any, size: int
) -> Iterator[list[np.ndarray]]:
    """Yield random batches for the caller to try in turn, until the model runs on one.

    Open sizes are filled with 32 and then larger ones, since strides and pooling may need a large
    input. Last comes 8, for a model with few positions. With no open size there is just one batch.

    Args:
        inputs: The model's input ports.
        input_shape: The user's `input_shape`, or None. See `shapes_for`.
        size: The batch size.
    """
    shapes = shapes_for(input_shape, inputs)
    for guess in (32, 64, 128, 256, 8) if any(None in shape for shape in shapes) else (0,):
        yield random_batch(inputs, [[n or guess for n in shape] for shape in shapes], size)
