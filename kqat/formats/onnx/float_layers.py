"""A function of tensors, such as a layer kept in float, as operators without any grid.

It is traced into TensorFlow's operators, and whatever does not depend on the data is worked out.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.formats.deployed.builder import Fixed
from kqat.formats.deployed.content import Tensor
from kqat.formats.onnx.float_operators import FLOAT_LOWERINGS, Traced
from kqat.formats.onnx.lowerings import View, looked_up
from kqat.ir.node import post_order
from kqat.ir.ops import op_named
from kqat.layers.base import Mode, Signal

# These have no jumps and no poles, so a runtime's last places change next to nothing.
_SMOOTH = (
    "AddV2 Sub Mul Neg Abs Maximum Minimum Relu Relu6 Sigmoid Tanh Softplus Softsign Erf Square"
)
_LEAVES = ("Input", "Const", "Identity")


def lower_float_layer(view: View) -> list[Tensor]:
    def results(signals: Sequence[Signal]) -> list[tf.Tensor]:
        return [result.values for result in view.call.run(signals, Mode.DEPLOYED)]

    def fenced(x: Tensor | None) -> Tensor | None:
        """ONNX Runtime would round the weights of a node that reads a DequantizeLinear."""
        if x is None or x.scale is None:
            return x
        floats = view.builder.like(x, "floats", dtype="float32", scale=None, zero_point=None)
        return view.builder.add("Fence", [x], floats)

    return _expanded(replace(view, inputs=list(map(fenced, view.inputs))), results)


def lower_table(view: View) -> Tensor:
    """Runtimes compute a smooth function sooner than they look it up."""
    call = view.call
    kinds = {step.op for step in call.site.program.instructions}
    if call.site.format is None or not kinds <= {*_SMOOTH.split(), *_LEAVES}:
        return looked_up(view)
    return view.add(
        "Quantize", _expanded(view, lambda x: call.layer.operands(x, call.site_index)[1:])
    )


def _expanded(view: View, function: Callable[[Sequence[Signal]], list[tf.Tensor]]) -> list[Tensor]:
    b, given = view.builder, [index for index, x in enumerate(view.inputs) if x is not None]

    def on_given(*arguments: tf.Tensor) -> list[tf.Tensor]:
        found = dict(zip(given, arguments, strict=True))
        with compat.functions_inlined():
            return function(
                [x._replace(values=found.get(i, x.values)) for i, x in enumerate(view.signals[0])]
            )

    sources: Any = [view.inputs[index] for index in given]
    specs = [
        tf.TensorSpec(
            [None if size < 0 else size for size in x.open_shape], view.signals[0][i].values.dtype
        )
        for i, x in zip(given, sources, strict=True)
    ]
    frozen = compat.frozen_function(on_given, specs)
    tensors = {x.name: source for x, source in zip(frozen.inputs, sources, strict=True)}
    order = _on_data(frozen.outputs, tensors)
    for operation in order:
        if operation.type not in FLOAT_LOWERINGS:
            raise b.refusal(
                f"it is kept in float, and kqat has no ONNX form for {operation.type} in it. "
                "Replace the layer, or export to .tflite or .pb."
            )
    met = (x for operation in order for x in (*operation.inputs, *operation.outputs))
    wanted = list({x.name: x for x in (*met, *frozen.outputs)}.values())
    run = frozen.prune(frozen.inputs, wanted)
    probes = [run(*(signals[index].values for index in given)) for signals in view.signals]
    values = {
        x.name: Fixed(list(map(np.asarray, samples)))
        for x, *samples in zip(wanted, *probes, strict=True)
    }
    for operation in order:
        results = FLOAT_LOWERINGS[operation.type](Traced(b, operation, tensors, values))
        tensors.update(
            zip((y.name for y in operation.outputs), tf.nest.flatten(results), strict=False)
        )
    if any(y.name not in tensors for y in frozen.outputs):
        raise b.refusal(
            "it is kept in float, and one of its results is a constant. Leave that out."
        )
    return [tensors[y.name] for y in frozen.outputs]


def _on_data(outputs: Sequence[tf.Tensor], inputs: Collection[str]) -> list[tf.Operation]:
    """The operations that depend on the values of the inputs, in an order in which they can run."""
    reached, found = set(inputs), []
    for operation in post_order([y.op for y in outputs], lambda op: [x.op for x in op.inputs]):
        reads_data = any(x.name in reached for x in operation.inputs)
        if reads_data and not op_named(operation.type).reads_shape_only:
            found.append(operation)
            reached.update(y.name for y in operation.outputs)
    return found
