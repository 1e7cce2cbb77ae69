"""Tracing and freezing graphs, for which TensorFlow has only private means."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

# Held while a setting of the whole process, or a layer of the user's, is changed for a while. Two
# threads would otherwise each put back what the other had set.
EXCLUSIVE = threading.RLock()


class _ScratchGraph(tf.__internal__.FuncGraph):
    """A graph that is only looked at."""


def new_graph(name: str) -> Any:
    """An empty graph that can capture eager tensors and variables. It never runs."""
    return _ScratchGraph(name)


def is_scratch_graph(graph: Any) -> bool:
    """Whether `new_graph` made this graph."""
    return isinstance(graph, _ScratchGraph)


def is_variable_handle(handle: tf.Tensor) -> bool:
    return bool(getattr(handle._handle_data, "shape_and_type", None))


def resource_value(handle: tf.Tensor) -> np.ndarray:
    """The value of the variable that an eager resource stands for."""
    dtype = handle._handle_data.shape_and_type[0].dtype
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()


def with_autograph(function: Callable) -> Callable:
    """The function as AutoGraph converts it, even where AutoGraph has been turned off."""
    return tf.__internal__.autograph.tf_convert(function, _autograph_on())


@functools.cache
def _autograph_on() -> Any:
    context = tf.__internal__.autograph.control_status_ctx()
    return type(context)(status=type(context.status).ENABLED)


def frozen_function(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
    """The function's trace, with each variable as a constant."""
    traced = tf.function(function).get_concrete_function(*specs)

    def matters(record: logging.LogRecord) -> bool:
        return "CollectionDef" not in str(record.msg)  # on Keras 3's variables, which it drops

    tf.get_logger().addFilter(matters)
    try:
        return convert_variables_to_constants_v2(traced, lower_control_flow=False)
    finally:
        tf.get_logger().removeFilter(matters)


def inlined_call(call: tf.Operation) -> list[tf.Tensor] | None:
    """Copy a called graph's operators into the caller's. None if it changes a variable."""
    definition = call.graph._get_function(call.get_attr("f").name).cached_definition
    if any(node.op.startswith(("Assign", "ResourceScatter")) for node in definition.node_def):
        return None
    body = function_def_to_graph(definition, input_shapes=[x.shape for x in call.inputs])
    copies = {x.name: given for x, given in zip(body.inputs, call.inputs, strict=True)}
    for op in body.get_operations():
        if op.outputs and op.outputs[0].name not in copies:
            results = same_operator(op, [copies[x.name] for x in op.inputs])
            copies.update(zip((y.name for y in op.outputs), results, strict=True))
    return [copies[y.name] for y in body.outputs]


def same_operator(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The results of an operator like `op`, on these inputs in the graph that is being built."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    dtypes, graph = [y.dtype for y in op.outputs], tf.compat.v1.get_default_graph()
    return list(graph.create_op(op.type, list(inputs), dtypes, attrs=attrs).outputs)


@contextmanager
def functions_inlined() -> Iterator[None]:
    """Let code that is decorated with `tf.function` show its operators in the graph around it."""
    with EXCLUSIVE:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)


@contextmanager
def in_full_precision() -> Iterator[None]:
    """Recent GPUs multiply in TF32 by default, whose 10 bits are too few for a 16-bit layer."""
    with EXCLUSIVE:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)


@contextmanager
def recursion_room() -> Iterator[None]:
    """Keras walks a graph by recursion, a frame or two for each layer."""
    with EXCLUSIVE:
        before = sys.getrecursionlimit()
        sys.setrecursionlimit(max(before, 100_000))
        try:
            yield
        finally:
            sys.setrecursionlimit(before)
