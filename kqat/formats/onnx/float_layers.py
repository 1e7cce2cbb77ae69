"""Lowering a TensorFlow function, such as a layer that is kept in float, for an ONNX file.

The function is traced, and whatever does not depend on the data becomes a constant.
`float_operators.py` lowers each of the remaining operations, to operators without any grid.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.formats.deployed.builder import StaticValue
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.onnx.float_operators import FLOAT_LOWERINGS, Traced
from kqat.formats.onnx.lowerings import View, lookup_table
from kqat.ir import op_named, post_order
from kqat.layers import Mode, Signal

# These have no jumps and no poles, so a runtime's rounding errors change next to nothing.
_SMOOTH = {
    *("AddV2", "Sub", "Mul", "Neg", "Abs", "Maximum", "Minimum", "Relu", "Relu6", "Sigmoid"),
    *("Tanh", "Softplus", "Softsign", "Erf", "Square", "Input", "Const", "Identity"),
}


def lower_float_layer(view: View) -> list[Tensor]:
    """Add the operators of a layer that is kept in float, and return its results.

    Raises:
        KqatError: If the layer uses a TensorFlow operation that kqat has no ONNX form for.
    """

    def results(signals: Sequence[Signal]) -> list[tf.Tensor]:
        return [result.values for result in view.call.run(signals, Mode.DEPLOYED)]

    def fenced(x: Tensor | None) -> Tensor | None:
        """ONNX Runtime would round the weights of a node that reads a DequantizeLinear."""
        if x is None or x.scale is None:
            return x
        floats = view.builder.like(x, "floats", dtype="float32", scale=None, zero_point=None)
        return view.builder.add("Fence", [x], floats)

    return _trace_and_lower(replace(view, inputs=list(map(fenced, view.inputs))), results)


def lower_table(view: View) -> Tensor:
    """Lower an elementwise function that would be a lookup table in an integer-only file.

    A smooth one is written as its formula, which runtimes compute sooner than they look it up. So
    is any function of floats.
    """
    call = view.call
    kinds = {step.op for step in call.site.program.instructions}
    has_grid = view.input_grid.active and not view.is_dynamic
    if has_grid and (call.site.format is None or not kinds <= _SMOOTH):
        return lookup_table(view)
    results = _trace_and_lower(view, lambda x: call.layer.operands(x, call.site_index)[1:])
    return view.add("Quantize", results)


def _trace_and_lower(view: View, function: Callable[[list[Signal]], list[Any]]) -> list[Tensor]:
    """Trace a function of the call's inputs, add its operators, and return its results."""
    b, signals = view.builder, view.signals[0]
    sources = {index: x for index, x in enumerate(view.inputs) if x is not None}

    def on_sources(*arguments: tf.Tensor) -> list[tf.Tensor]:
        found = dict(zip(sources, arguments, strict=True))
        traced = [x._replace(values=found.get(i, x.values)) for i, x in enumerate(signals)]
        with compat.functions_inlined():
            return function(traced)

    specs = []
    for index, x in sources.items():
        shape = [None if size == FREE else size for size in x.open_shape]
        specs.append(tf.TensorSpec(shape, signals[index].values.dtype))
    frozen = compat.frozen_function(on_sources, specs)
    tensors = dict(zip((x.name for x in frozen.inputs), sources.values(), strict=True))
    order = _operations_on_data(frozen.outputs, tensors)
    for operation in order:
        if operation.type not in FLOAT_LOWERINGS:
            raise b.refusal(
                f"it is kept in float, and kqat has no ONNX form for {operation.type} in it. "
                "Replace the layer, or export to .tflite or .pb."
            )
    # Running the trace at each probed batch size gives every shape, and every constant's value.
    met = (x for operation in order for x in (*operation.inputs, *operation.outputs))
    wanted = list({x.name: x for x in (*met, *frozen.outputs)}.values())
    run = frozen.prune(frozen.inputs, wanted)
    probes = [run(*(probe[index].values for index in sources)) for probe in view.signals]
    samples = zip(wanted, *probes, strict=True)
    values = {x.name: StaticValue(list(map(np.asarray, found))) for x, *found in samples}
    for operation in order:
        op = Traced(b, operation, tensors, values)
        if not op.attrs.get("data_format", "NHWC").endswith("C"):
            raise op.refusal("with channels_first")
        results = tf.nest.flatten(FLOAT_LOWERINGS[op.kind](op))
        tensors.update(zip((y.name for y in operation.outputs), results, strict=False))
    if any(y.name not in tensors for y in frozen.outputs):
        raise b.refusal(
            "it is kept in float, and one of its results is a constant. Leave that out."
        )
    return [tensors[y.name] for y in frozen.outputs]


def _operations_on_data(
    outputs: Sequence[tf.Tensor], inputs: Collection[str]
) -> list[tf.Operation]:
    """List the operations that depend on the inputs' values, in an order in which they can run."""
    reached, found = set(inputs), []
    for operation in post_order([y.op for y in outputs], lambda op: [x.op for x in op.inputs]):
        reads_data = any(x.name in reached for x in operation.inputs)
        if reads_data and not op_named(operation.type).reads_shape_only:
            found.append(operation)
            reached.update(y.name for y in operation.outputs)
    return found
