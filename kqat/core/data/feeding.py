"""Whatever `model.predict` takes, as checked batches of arrays in the order of a model's inputs."""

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
    """An input or output of a model."""

    name: str  # its key if the model takes or gives a dict, else its layer's name
    shape: compat.Shape
    dtype: str
    layer_name: str = ""

    @property
    def is_float(self) -> bool:
        return tf.as_dtype(self.dtype).is_floating


def ports(structure: Any) -> list[Port]:
    """The ports of a model's nested symbolic inputs or outputs, in the flat order."""
    tensors = tf.nest.flatten(structure)
    layers = [compat.producer(tensor).name for tensor in tensors]
    is_flat_dict = isinstance(structure, dict) and len(structure) == len(tensors)
    names = sorted(map(str, structure)) if is_flat_dict else layers
    return [
        Port(name, tuple(tensor.shape), tf.as_dtype(tensor.dtype).name, layer)
        for name, tensor, layer in zip(names, tensors, layers, strict=True)
    ]


def model_ports(model: compat.Model) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of a functional model."""
    ends = compat.ends(model)
    assert ends is not None
    return ports(ends.inputs), ports(ends.outputs)


def in_order(value: Any, wanted: Sequence[Port], what: str) -> list[Any]:
    """One item for each port, from a single item, a list or a dict."""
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
    """Nested arrays as (inputs, labels or None). It raises if there are none.

    Of a stream that does not state its length, it takes at `most` so many batches.
    """
    stream = _stream(data)
    batches = _slices(data, labels, size, what) if stream is None else map(_split, stream)
    is_open = stream is not None and batch_count(data) is None
    filled = _filled(batches, what)
    return bounded(filled, what, most) if most and is_open else filled


def _filled(batches: Iterable[tuple[Any, Any]], what: str) -> Iterator[tuple[Any, Any]]:
    is_empty = True
    for x, y in batches:
        x = as_arrays(x, what)
        if all(array.size for array in tf.nest.flatten(x)):
            is_empty = False
            yield x, None if y is None else as_arrays(y, "The labels")
    if is_empty:
        raise KqatError(f"{what} is empty. Give at least one example.")


def batch_count(data: Any) -> int | None:
    """How many batches the data has, if that is known."""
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
    """Batches with an array for each input. `what` names the data in errors."""
    for x, _ in raw_batches(data, what, size=size, most=most):
        yield conformed(x, inputs, what)


def conformed(x: Any, inputs: Sequence[Port], what: str) -> list[np.ndarray]:
    """One batch as an array for each input, checked and in that input's type."""
    pairs = zip(in_order(x, inputs, what), inputs, strict=True)
    return [_checked(array, port, what) for array, port in pairs]


def _checked(array: np.ndarray, port: Port, what: str) -> np.ndarray:
    if array.ndim == len(port.shape) - 1 and port.shape[-1] == 1:
        array = array[..., None]  # as Keras does
    if not fits(array.shape[1:], port.shape[1:]):
        raise KqatError(
            f"{what} has batches of shape {array.shape}, but input '{port.name}' takes "
            f"{(None, *port.shape[1:])}. Put the examples on the first axis, and batch a data set."
        )
    if not np.isfinite(array).all():
        raise KqatError(
            f"{what} holds NaN or infinite values for input '{port.name}'. Remove them."
        )
    converted = array.astype("float32" if port.is_float else port.dtype)
    if not port.is_float and not np.array_equal(converted, array):
        raise KqatError(f"{what} has values that input '{port.name}' ({port.dtype}) cannot hold.")
    return converted


def fits(shape: Sequence[int | None], pattern: Sequence[int | None]) -> bool:
    """Whether a shape is one of those that a pattern with open sizes allows."""
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(
        size == other or other is None for size, other in pairs
    )


def is_stream(data: Any) -> bool:
    """Whether the data comes in batches, and not as arrays."""
    return _has_epochs(data) or isinstance(data, (tf.data.Dataset, Iterator))


def is_read_once(data: Any) -> bool:
    """Whether reading the data uses it up."""
    return isinstance(data, Iterator) and not _has_epochs(data)


def _has_epochs(data: Any) -> bool:
    """True of a PyDataset, a Sequence, and the endless iterators of `ImageDataGenerator`."""
    return hasattr(data, "on_epoch_end")


def _stream(data: Any) -> Iterable[Any] | None:
    if _has_epochs(data):
        count = batch_count(data)
        return (data[index] for index in (itertools.count() if count is None else range(count)))
    return data if isinstance(data, (tf.data.Dataset, Iterator)) else None


def _split(batch: Any) -> tuple[Any, Any]:
    x, y, *_ = (*batch, None) if isinstance(batch, tuple) else (batch, None)
    return x, y


def _slices(data: Any, labels: Any, size: int, what: str) -> Iterator[tuple[Any, Any]]:
    both = (as_arrays(data, what), () if labels is None else as_arrays(labels, "The labels"))
    lengths = {len(array) for array in tf.nest.flatten(both)}
    if len(lengths) > 1:
        raise KqatError(f"{what} has arrays of different lengths: {sorted(lengths)}.")
    for start in range(0, max(lengths, default=0), size):
        x, y = tf.nest.map_structure(lambda array: array[start : start + size], both)  # noqa: B023
        yield x, None if labels is None else y


def as_arrays(value: Any, what: str) -> Any:
    """The same nesting, with a NumPy array of numbers at each leaf."""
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


def is_shape(value: Any) -> bool:
    def is_size(size: Any) -> bool:
        return size is None or (isinstance(size, Integral) and int(size) > 0)

    return isinstance(value, (tuple, list, tf.TensorShape)) and all(map(is_size, value))


def shapes_for(input_shape: Any, inputs: Sequence[Port]) -> list[compat.Shape]:
    """The inputs' shapes without the batch axis, made more definite by `input_shape`."""
    if input_shape is None:
        return [port.shape[1:] for port in inputs]
    given = in_order(wrapped_shapes(input_shape), inputs, "input_shape")
    shapes = []
    for spec, port in zip(given, inputs, strict=True):
        shapes.append(tuple(spec.shape[1:]))
        if not fits(shapes[-1], port.shape[1:]):
            raise KqatError(
                f"input_shape={shapes[-1]} does not fit input '{port.name}', whose shape without "
                f"the batch axis is {port.shape[1:]}."
            )
    return shapes


def wrapped_shapes(input_shape: Any) -> Any:
    """`input_shape` with each shape as a float TensorSpec that has a free batch axis."""
    if is_shape(input_shape):
        return tf.TensorSpec([None, *input_shape])
    if isinstance(input_shape, Mapping):
        return {key: wrapped_shapes(shape) for key, shape in input_shape.items()}
    if isinstance(input_shape, (list, tuple)) and not any(map(np.isscalar, input_shape)):
        return [wrapped_shapes(shape) for shape in input_shape]
    raise KqatError(
        f"input_shape={input_shape!r} is not valid. Give sizes without the batch axis, such as "
        "(32, 32, 3), or a list or dict of such shapes."
    )


def made_up_batch(
    inputs: Sequence[Port], shapes: Sequence[Sequence[int]], size: int
) -> list[np.ndarray]:
    """Values from 0 to 1, which suit reals, ids and masks alike."""
    random = np.random.default_rng(0)
    arrays = [random.uniform(0, 1, (size, *shape)) for shape in shapes]
    return [
        array.astype("float32") if port.is_float else array.round().astype(port.dtype)
        for array, port in zip(arrays, inputs, strict=True)
    ]


def trial_batches(
    inputs: Sequence[Port], input_shape: Any, size: int
) -> Iterator[list[np.ndarray]]:
    """Made-up batches to try in turn: a model with open sizes may need large ones."""
    shapes = shapes_for(input_shape, inputs)
    for guess in (32, 64, 128, 256) if any(None in shape for shape in shapes) else (0,):
        yield made_up_batch(inputs, [[n or guess for n in shape] for shape in shapes], size)
