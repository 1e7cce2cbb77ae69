"""Tracing and freezing TensorFlow graphs, for which TensorFlow has only private means.

`convert/capture/` traces models with these functions, and the exporters freeze the layers that stay
in float. The last three change a setting of the whole process, under a lock, and restore it.
"""

import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

# Held while a setting of the whole process, or a layer of the user's, is changed for a while. Two
# threads would otherwise each put back what the other had set.
PROCESS_LOCK = threading.RLock()


class ScratchGraph(tf.__internal__.FuncGraph):
    """A graph to trace into. It can capture eager tensors and variables, but never runs."""


def resource_value(handle: tf.Tensor) -> np.ndarray | None:
    """Read the variable behind an eager resource handle. None for a lookup table's handle, say."""
    held = getattr(handle._handle_data, "shape_and_type", None)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=held[0].dtype).numpy() if held else None


def with_autograph(function: Callable) -> Callable:
    """Return the function as AutoGraph converts it, even where AutoGraph has been turned off."""
    current = tf.__internal__.autograph.control_status_ctx()
    enabled = type(current)(status=type(current.status).ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)


def frozen_function(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
    """Trace a function, and replace each variable that it reads by a constant.

    Args:
        function: A function of tensors.
        specs: The shape and type of each of its arguments.

    Returns:
        A concrete function. Its control flow stays in functional form (`If` and `While`).
    """
    traced = tf.function(function).get_concrete_function(*specs)

    def matters(record: logging.LogRecord) -> bool:
        # TensorFlow warns that it drops a collection of Keras 3's variables, which is harmless.
        return "CollectionDef" not in str(record.msg)

    tf.get_logger().addFilter(matters)
    try:
        return convert_variables_to_constants_v2(traced, lower_control_flow=False)
    finally:
        tf.get_logger().removeFilter(matters)


def inlined_call(call: tf.Operation, function: str = "f", first: int = 0) -> list[tf.Tensor] | None:
    """Copy the operators of a called function into the graph that is being built.

    Args:
        call: A `PartitionedCall` or `StatefulPartitionedCall`, such as a loaded SavedModel makes.
        function: The attribute that names the function. For an `If`, that of one branch.
        first: The index of the first operand that the function takes.

    Returns:
        The tensors that replace the call's results, or None if the function changes a variable.
    """
    definition = call.graph._get_function(call.get_attr(function).name).cached_definition
    if any(node.op.startswith(("Assign", "ResourceScatter")) for node in definition.node_def):
        return None
    operands = call.inputs[first:]
    body = function_def_to_graph(definition, input_shapes=[x.shape for x in operands])
    copies = {x.name: given for x, given in zip(body.inputs, operands, strict=True)}
    for op in body.get_operations():
        if op.outputs and op.outputs[0].name not in copies:
            results = same_operator(op, [copies[x.name] for x in op.inputs])
            copies.update(zip((y.name for y in op.outputs), results, strict=True))
    return [copies[y.name] for y in body.outputs]


def same_operator(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Add an operator like `op`, on `inputs`, to the default graph, and return its results."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    dtypes, graph = [y.dtype for y in op.outputs], tf.compat.v1.get_default_graph()
    return list(graph.create_op(op.type, list(inputs), dtypes, attrs=attrs).outputs)


def has_custom_gradient(op: tf.Operation) -> bool:
    """Tell whether `op` ends a `tf.custom_gradient` function whose gradient must be kept.

    TensorFlow's own uses, which only compute the true gradient in another way, do not count.
    """
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return False
    author = inspect.getclosurevars(_tape_gradient(op)).nonlocals["grad_fn"]
    # Those of `tf.nn.silu` and `tf.recompute_grad` are the true gradient, with less memory.
    module = author.__module__ if inspect.isfunction(author) else ""
    is_true = module.endswith(("ops.nn_impl", "ops.math_ops")) or "recompute_grad" in repr(author)
    return not (is_true and module.startswith("tensorflow."))


def custom_result_count(op: tf.Operation) -> int:
    """Return how many inputs of a custom gradient's `op` are results. Arguments follow."""
    return inspect.getclosurevars(_tape_gradient(op)).nonlocals["flat_result_len"]


def custom_gradients(op: tf.Operation, upstream: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
    """Run the gradient function of the `tf.custom_gradient` that ends in `op`.

    Args:
        op: An operator for which `has_custom_gradient` holds.
        upstream: The gradient of each of the function's results.

    Returns:
        A gradient, or None, for each of the function's arguments and variables.
    """
    gradients = _tape_gradient(op)(*upstream)[len(upstream) :]
    return [g if g is None else tf.convert_to_tensor(g) for g in gradients]


def _tape_gradient(op: tf.Operation) -> Callable[..., list[tf.Tensor | None]]:
    return inspect.getclosurevars(ops.get_gradient_function(op)).nonlocals["tape_grad_fn"]


@contextmanager
def _process_setting(read: Callable[[], Any], write: Callable, value: Any) -> Iterator[None]:
    """Set a process-wide setting to `value` for a `with` block, and hold the lock meanwhile."""
    with PROCESS_LOCK:
        before = read()
        write(value)
        try:
            yield
        finally:
            write(before)


def functions_inlined() -> AbstractContextManager[None]:
    """Return a context in which a `tf.function` leaves its operators in the graph around it."""
    return _process_setting(tf.config.functions_run_eagerly, tf.config.run_functions_eagerly, True)


def in_full_precision() -> AbstractContextManager[None]:
    """Return a context in which GPUs multiply in full float32.

    Recent GPUs use TF32 by default, whose 10 bits of mantissa are too few for a 16-bit layer.
    """
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    enable = tf.config.experimental.enable_tensor_float_32_execution
    return _process_setting(is_enabled, enable, False)


def recursion_room() -> AbstractContextManager[None]:
    """Return a context with a high recursion limit, since Keras walks a graph by recursion."""
    limit = max(sys.getrecursionlimit(), 100_000)
    return _process_setting(sys.getrecursionlimit, sys.setrecursionlimit, limit)
