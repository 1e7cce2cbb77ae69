"""The lowerings of a dynamic layer's operators, where they differ from the integer ones.

Most operators are the same in float, and `operators.py` serves them. Those here avoid what XNNPACK
lacks, above all a selection. One operator that it does not take splits the graph into two
partitions, each with its own copies and its own plan of memory.
"""

from dataclasses import replace

import numpy as np

from kqat.formats.deployed.builder import StaticValue
from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.litert.lowerings import dynamic, general
from kqat.formats.litert.lowerings.builder import NO_GRID, Builder
from kqat.formats.litert.lowerings.float_layers import lower_float_layer
from kqat.formats.litert.lowerings.layer_view import LayerView
from kqat.formats.litert.lowerings.places import squeezed_constant
from kqat.ir import MASKED_LOGIT

_GREATEST = float(np.finfo(np.float32).max)


def with_float_inputs(view: LayerView) -> LayerView:
    """Dequantize those of a dynamic call's inputs that a static layer has made."""

    def in_float(x: Tensor | None, is_real: bool) -> Tensor | None:
        if x is None or x.scale is None or not is_real:
            return x
        return view.builder.converted(x, view.builder.like(x, "input", dtype="float32", **NO_GRID))

    reals = (signal.values.dtype.is_floating for signal in view.signals[0])
    return replace(view, inputs=list(map(in_float, view.inputs, reals)))


def _as_float(view: LayerView) -> Tensor:
    x = view.tensor(0)
    return x if x.is_float else view.builder.add("CAST", [x], view.output)


def _clamp(view: LayerView) -> Tensor:
    b, x, low, high = view.builder, view.tensor(0), view.attrs["low"], view.attrs["high"]
    if low == 0:
        return view.clamped(lambda y, _: b.add("RELU", [x], y), (None, high), can_fuse=False)
    return view.clamped(lambda y, _: b.reshape(x, y), (low, high), can_fuse=False)


def _inverse_root(view: LayerView) -> Tensor:
    return view.builder.add("RSQRT", [view.tensor(0)], view.output)


def _inverse_deviation(view: LayerView) -> Tensor:
    """Lower a normalization's factor, `rsqrt(max(gain * sum(x**2) + epsilon, least))`."""
    b, x, y, attrs = view.builder, view.tensor(0), view.output, view.attrs
    squares = b.add("SQUARE", [x], b.like(x, "squares"))
    operands = [squares, b.constant("axes", attrs["axes"])]
    variance = b.add("MEAN", operands, b.like(y, "variance"), keepDims=attrs["keep_dims"])
    gain = np.float32(attrs["gain"] * np.prod([x.shape[axis] for axis in attrs["axes"]]))
    steps = (("MUL", gain, 1), ("ADD", attrs["epsilon"], 0), ("MAXIMUM", attrs["least"], 0))
    for kind, value, neutral in steps:
        if value != neutral:
            constant = b.constant(kind.lower(), [value], "float32")
            variance = b.add(kind, [variance, constant], b.like(y, "variance"))
    return b.add("RSQRT", [variance], y)


def _by_flag(view: LayerView, index: int, if_true: float, if_false: float) -> Tensor:
    """Turn the booleans at operand `index` into two numbers.

    They seldom depend on a real value, so this runs before XNNPACK's partition and not within it.
    """
    b, flags = view.builder, view.computed(index)
    may_broadcast = view.tensor(1 - index).shape == view.output.shape
    if flags is None:
        samples = view.fixed(index).samples
        samples = list(map(squeezed_constant, samples)) if may_broadcast else samples
        chosen = StaticValue([np.where(x, if_true, if_false) for x in samples])
        return b.repeated(b.constant("mask", chosen.value, "float32"), chosen)
    flags = _narrowed(b, flags) if may_broadcast else flags
    first, second = (b.constant("choice", [value], "float32") for value in (if_true, if_false))
    return b.select(flags, first, second, b.like(flags, "mask", dtype="float32"))


def _narrowed(b: Builder, flags: Tensor) -> Tensor:
    """Undo the broadcasting of a mask by a constant, as Keras's attention does for each head."""
    op = _producer(b, flags)
    if op is None or op.kind != "LOGICAL_AND" or sum(x.data is None for x in op.tensors) != 2:
        return flags
    fixed, computed = sorted(op.tensors[:2], key=lambda x: x.data is None)
    values = squeezed_constant(fixed.array())
    if values.all():
        return _narrowed(b, computed)
    shape = np.broadcast_shapes(values.shape, computed.shape)
    result = b.resized(flags, "flags", dict(enumerate(shape)))
    return (
        flags if flags.signature else b.add_like(op, [fixed.with_values(values), computed], result)
    )


def _producer(b: Builder, x: Tensor | None) -> Operator | None:
    return next((op for op in reversed(b.graph.operators) if x in op.outputs), None)


def _mask(view: LayerView) -> Tensor:
    limits = _by_flag(view, 1, _GREATEST, MASKED_LOGIT)
    return view.builder.add("MINIMUM", [view.tensor(0), limits], view.output)


def _select(view: LayerView) -> Tensor:
    """Lower a selection. One between probabilities and 0 is a product, as those are finite."""
    b, x = view.builder, view.computed(1)
    is_softmax = getattr(_producer(b, x), "kind", None) == "SOFTMAX"
    if is_softmax and view.computed(2) is None and not view.fixed(2).value.any():
        return b.add("MUL", [x, _by_flag(view, 0, 1.0, 0.0)], view.output)
    return general.select(view)


def _gather(view: LayerView) -> Tensor:
    return dynamic.embedding(view) if view.call.site.table_format else general.gather(view)


def function(view: LayerView) -> Tensor:
    """Lower what would be a lookup table on a grid. TensorFlow's converter writes its operators."""
    return lower_float_layer(view)[0]


LOWERINGS: dict[str, general.Lowering] = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Elu", "HardSwish"), general.direct()),
    "Gelu": general.direct(approximate="approximate"),
    "Quantize": _as_float,
    "Clamp": _clamp,
    "Rsqrt": _inverse_root,
    "InverseDeviation": _inverse_deviation,
    "Mask": _mask,
    "SelectV2": _select,
    "GatherV2": _gather,
    "Table": function,
}
