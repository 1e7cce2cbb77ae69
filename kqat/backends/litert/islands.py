"""The layers kept in float: TensorFlow's converter writes each, and it is set into the file."""

from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.backends.litert import flatbuffer
from kqat.backends.litert.builder import with_shapes
from kqat.backends.litert.content import FREE, File, Tensor
from kqat.backends.litert.layer_view import LayerView
from kqat.layers.base import Mode, Signal

_SUBGRAPH_FIELDS = ("cond", "body", "then", "else", "init")


def lower_island(view: LayerView) -> list[Tensor]:
    """Add a float layer's operators to the file, and return the tensors of its results."""
    b = view.builder
    inputs = [
        x and _as_float(view, x, s) for x, s in zip(view.inputs, view.signals[0], strict=True)
    ]
    island = _convert(view, inputs)
    known = dict(zip(island.main.inputs, filter(None, inputs), strict=True))
    for tensor in island.main.tensors():
        if tensor not in known:
            tensor.name = b.name(tensor.name.rsplit("/", 1)[-1])
    for operator in island.operators():
        operator.layer, operator.in_island = b.layer, True
        operator.inputs = [known.get(x, x) for x in operator.inputs]  # type: ignore[arg-type]
        for field in (f"{role}SubgraphIndex" for role in _SUBGRAPH_FIELDS):
            if hasattr(operator.options, field):
                index = getattr(operator.options, field) + len(b.file.subgraphs) - 1
                setattr(operator.options, field, index)
    b.file.main.operators += island.main.operators
    b.file.subgraphs += island.subgraphs[1:]
    outputs = [known.get(y, y) for y in island.main.outputs]
    for position, y in enumerate(outputs):
        vars(y).update(vars(with_shapes(y, [r[position].values.shape for r in view.results])))
        y.name = b.name("result") if y not in inputs else y.name
    return outputs


def _as_float(view: LayerView, x: Tensor, signal: Signal) -> Tensor:
    if x.is_float or not signal.values.dtype.is_floating:
        return x
    real = view.builder.like(x, "input", dtype="float32", scale=None, zero_point=None)
    view.builder.add("CAST" if x.scale is None else "DEQUANTIZE", [x], real)
    view.builder.file.main.operators[-1].in_island = True
    return real


def _convert(view: LayerView, inputs: list[Tensor | None]) -> File:
    call, examples = view.call, view.signals[0]

    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(tensors)
        signals = [
            s._replace(values=next(remaining)) if x else s
            for x, s in zip(inputs, examples, strict=True)
        ]
        return [result.values for result in call.run(signals, Mode.DEPLOYED)]

    specs = [
        tf.TensorSpec([None if size == FREE else size for size in x.open_shape], x.dtype)
        for x in filter(None, inputs)
    ]
    try:
        function = compat.frozen_function(run, specs)
        converter: Any = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
        island = flatbuffer.decode(converter.convert())
    except Exception as error:  # the converter's own error class is private
        free = " Try a fixed batch_size." if any(x.signature for x in filter(None, inputs)) else ""
        raise view.builder.refusal(
            f"it is kept in float, but TensorFlow's converter cannot write it with LiteRT's own "
            f"operators ({compat.reason_of(error)[-300:]}).{free} Export to .pb, or replace "
            "the layer."
        ) from error
    return island
