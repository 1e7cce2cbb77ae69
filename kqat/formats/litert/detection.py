"""Adding a detector's decoding to its `.tflite` file, and taking it off again for the checks.

`verify` and `compare` judge the network's own outputs, as one box more or less would shift all the
decoded ones. `verify` then checks the decoding apart, on those outputs.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from kqat.core import PathLike, compat
from kqat.core.data import feeding
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.detection import blank_images, deployed_decoder, own_decoder
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.lowerings.builder import NO_GRID, Builder
from kqat.formats.litert.lowerings.float_layers import converted_function, splice
from kqat.formats.litert.running.interpreter import TFLiteModel

_LAYER = "decoding"
_TOLERANCE = 1e-3  # for a box or a score, relative to its size and absolute


def add_decoding(b: Builder, q: compat.Model) -> None:
    """Make the file's outputs those of `q.predict`. Its shapes must be fixed."""
    file, main, b.layer = b.file, b.file.main, _LAYER
    if main.inputs[0].signature:
        raise b.refusal(
            "a detector's anchors and its suppression need fixed sizes. Give them in input_shape, "
            "and give a batch_size."
        )
    heads = [
        y if y.is_float else b.converted(y, b.like(y, "input", dtype="float32", **NO_GRID))
        for y in main.outputs
    ]
    converted, results = _converted(q, main.inputs[0].shape, [y.shape for y in heads])
    file.usage = replace(file.usage, heads=[y.name for y in main.outputs])
    main.outputs = splice(b, converted, heads)
    file.output_names = [b.names.claim(name) for name in sorted(results)]
    for y, name, values in zip(
        main.outputs, file.output_names, tf.nest.flatten(results), strict=True
    ):
        y.name, y.shape, y.signature = name, tuple(values.shape), None


def decoding_bytes(model: compat.Model, shape: Sequence[int]) -> int:
    """At most how many bytes the decoding adds to a detector's file, for an image of this shape."""
    heads = tf.nest.flatten(model(blank_images(model, [1, *shape])))
    return len(flatbuffer.encode(_converted(model, [1, *shape], [y.shape for y in heads])[0]))


def _converted(
    model: compat.Model, shape: Sequence[int], heads: Sequence[Sequence[int]]
) -> tuple[File, dict[str, tf.Tensor]]:
    """The decoding as a file of its own, for the shapes of these `heads`, and a sample result."""
    decode, specs = deployed_decoder(model, shape), list(map(tf.TensorSpec, heads))
    converted = converted_function(lambda *ys: tf.nest.flatten(decode(*ys)), specs, _LAYER)
    return converted, decode(*map(tf.zeros, heads))


@contextmanager
def network_of(path: PathLike) -> Iterator[PathLike]:
    """Give the path of a file that ends before any decoding of boxes. Mostly that is `path`."""
    file = flatbuffer.read(path)[0]
    if not file.usage.heads:
        yield path
        return
    by_name: dict[str, Tensor] = {x.name: x for x in file.main.tensors()}
    file.output_names, file.usage = file.usage.heads, replace(file.usage, heads=())
    file.main.outputs = [by_name[name] for name in file.output_names]
    file.main.prune()
    with tempfile.TemporaryDirectory() as folder:
        (network := Path(folder, Path(path).name)).write_bytes(flatbuffer.encode(file))
        yield network


def decoding_problems(
    q: compat.Model, path: PathLike, network: PathLike, batch: Sequence[np.ndarray]
) -> list[str]:
    """Check that a file's boxes on a batch are what `q` decodes from its `network`'s outputs."""
    whole = TFLiteModel(path)
    found, heads = whole.predict(batch), TFLiteModel(network).predict(batch)
    expected = own_decoder(q, batch[0].shape)(*map(tf.constant, heads))
    ports = feeding.in_order(expected, whole.outputs, "The model's predictions")
    return [
        f"Its output '{name}' is not what the model decodes from the file's own scores."
        for (name, theirs), ours in zip(found.items(), ports, strict=True)
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, _TOLERANCE, _TOLERANCE)
    ]
