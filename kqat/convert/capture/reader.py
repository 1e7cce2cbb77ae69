"""Turning the TensorFlow operators of a trace into kqat's nodes.

`flatten.py` reads each of its two traces with a `TraceReader`. Only what the outputs, losses, masks
and metric updates depend on is read. A node that depends only on weights, constants and shapes is
marked `inline`: it will be computed inside the layer that reads it, and gets no layer or grid.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.capture.custom_gradients import refuse_gradient, with_custom_gradient
from kqat.convert.capture.expansions import CALLS, EXPANSIONS
from kqat.convert.capture.recording import placeholder
from kqat.convert.capture.trace import Trace
from kqat.core import KqatError, compat
from kqat.core.compat import tracing
from kqat.ir import Graph, Node, Scope, constant, dtype_name, op_named, post_order, program

# Operators that pass their operands on unchanged, and so get no node.
_COPIES = ("Identity", "IdentityN", "Snapshot", "ReadVariableOp")
_CHECKS = ("EnsureShape", "CheckNumerics", "PreventGradient")


class TraceReader:
    """Turns a trace's operators into nodes, and folds constants on the way.

    Args:
        trace: The trace to read. Its `nodes` are filled in, and expansions add to its graph.
        variables: The model's weights, by the id of each resource handle that they are read
            through.

    Attributes:
        untracked: The constants that stand for variables which are not among the model's weights.
    """

    def __init__(self, trace: Trace, variables: dict[int, compat.Variable]) -> None:
        self.trace = trace
        self._variables = variables
        trace.nodes = {x.name: _node_for(x, "Input", []) for x in trace.inputs}
        self._variable_nodes: dict[int, Node] = {}
        self._captured: dict[str, tf.Tensor] = {}  # eager tensors, by their placeholders' names
        self._in_backward_pass = False
        self.untracked: list[Node] = []

    def graph(self, model: compat.Model) -> Graph:
        """Read the whole trace of `model`. All side outputs go into the graph's `losses`."""
        outputs = tf.nest.flatten(self.trace.outputs)
        if not outputs or not all(isinstance(y, tf.Tensor) for y in outputs):
            raise KqatError(f"Model '{model.name}' must return tensors, or a list or dict of them.")
        reports = [*self.trace.losses, *self.trace.masks, *self.trace.updates]
        groups = [self.trace.inputs, outputs, reports]
        side_effects = list(self._side_effects())
        self._read([tensor for group in groups for tensor in group], None)
        inputs, results, losses = (list(map(self.trace.node, group)) for group in groups)
        return Graph(inputs, results, losses + side_effects, self.trace.outputs)

    def _side_effects(self) -> Iterator[Node]:
        """Yield a refused node for each update of a variable, which no output would lead to."""
        for op in self.trace.graph.get_operations():
            if op.type.startswith(("Assign", "ResourceScatter", "ResourceStridedSliceAssign")):
                scope = self.trace.scope_of(op)
                if not self.trace.training_only.intersection(scope):
                    attrs = {"reason": "updates a variable"}
                    yield Node("Refused", [], (), attrs=attrs, scope=scope)

    def _read(self, tensors: list[tf.Tensor], scope: Scope | None) -> None:
        """Make nodes for `tensors` and for all that they depend on, operands first.

        With a `scope`, every new node gets it. That is for operators that were added after the
        trace. With None, each has the scope in which it was traced.
        """

        def unread(candidates: Any) -> list[tf.Operation]:
            symbolic = [x for x in candidates if tf.is_symbolic_tensor(x)]
            return [x.op for x in symbolic if x.name not in self.trace.nodes]

        def sources(op: tf.Operation) -> list[tf.Operation]:
            leaf = self.trace.leaves.get(op.name)
            return unread(leaf.inputs if leaf else op.inputs)

        for op in post_order(unread(tensors), sources):
            where = self.trace.scope_of(op) if scope is None else scope
            for tensor, node in zip(op.outputs, self._convert(op, where), strict=True):
                self.trace.nodes[tensor.name] = node

    def _convert(self, op: tf.Operation, scope: Scope) -> list[Node]:
        """Return a node for each result of an operator whose operands have been read."""
        result = op.outputs[0]
        if leaf := self.trace.leaves.get(op.name):
            inputs = [self.trace.node(x) for x in leaf.inputs]
            return [_node_for(result, leaf.op, inputs, scope=scope, **leaf.fields)]
        if op.type == "Const":
            return [constant(tf.get_static_value(result))]
        if op.type == "Placeholder":
            return [self._captured_value(result)]
        inputs = [self.trace.node(x) for x in op.inputs]
        if tracing.has_custom_gradient(op):
            return self._custom_gradient(op, inputs, scope)
        if op.type in (*_COPIES, *_CHECKS):
            return inputs
        if op.type == "Cast" and inputs[0].dtype == dtype_name(result.dtype):
            return inputs
        if op.type == "VariableShape":
            return [constant(inputs[0].shape, result.dtype.name)]

        inline = op_named(op.type).reads_shape_only or all(node.inline for node in inputs)
        # Arithmetic on weights and backward passes stay as TensorFlow wrote them.
        may_expand = (not inline or op.type in CALLS) and not self._in_backward_pass
        if may_expand and op.type in EXPANSIONS:
            with self.trace.graph.as_default():
                replacement = EXPANSIONS[op.type](self.trace, op)
            if replacement is not None:
                self._read(tf.nest.flatten(replacement), scope)
                return [self.trace.node(x) for x in tf.nest.flatten(replacement)]

        is_constant = all(node.op == "Const" for node in inputs) and not op.op_def.is_stateful
        if is_constant and not op_named(op.type).in_programs:
            return _evaluate(op, inputs)

        kind, attrs = op.type, _attrs(op) if op_named(op.type).in_programs else {}
        if kind == "ResourceGather":
            kind, inputs = "GatherV2", [*inputs, constant(0, "int32")]
        nodes = []
        for index, tensor in enumerate(op.outputs):
            picked = {**attrs, "output": index} if op_named(kind).several_results else attrs
            node = _node_for(tensor, kind, inputs, attrs=picked, scope=scope)
            nodes.append(_fold_constants(node.but(inline=inline and op_named(kind).in_programs)))
        return nodes

    def _custom_gradient(self, op: tf.Operation, inputs: list[Node], scope: Scope) -> list[Node]:
        """Convert the operator that ends a `tf.custom_gradient` function.

        Its inputs are the function's results and then its arguments, and it passes all of them on.
        """
        count = tracing.custom_result_count(op)
        results, arguments, like = inputs[:count], inputs[count:], inputs[0].but(scope=scope)
        try:
            with self.trace.graph.as_default(), tracing.functions_inlined():
                stand_ins = [placeholder(y.shape, y.dtype) for y in op.outputs[:count]]
                gradients = tracing.custom_gradients(op, stand_ins)
        except Exception as error:  # the function is the user's, and may raise anything
            fault = f"it cannot be traced ({compat.reason_of(error)})"
            return [*(refuse_gradient(x, fault, like) for x in results), *arguments]
        upstreams = [Node("Upstream", [], x.shape, x.dtype) for x in results]
        self.trace.nodes |= {x.name: node for x, node in zip(stand_ins, upstreams, strict=True)}
        wanted = [
            (argument, gradient)
            for argument, gradient in zip(arguments, gradients, strict=True)
            if gradient is not None and argument.is_float and argument.op != "Const"
        ]
        before, self._in_backward_pass = self._in_backward_pass, True
        self._read([gradient for _, gradient in wanted], scope)
        self._in_backward_pass = before
        pairs = [(argument, self.trace.node(gradient)) for argument, gradient in wanted]
        return [*with_custom_gradient(results, upstreams, pairs, like), *arguments]

    def _captured_value(self, tensor: tf.Tensor) -> Node:
        """Return the node for a placeholder that stands for an eager tensor or a variable."""
        if tensor.name not in self._captured:  # expansions and backward passes may capture more
            self._captured = {inner.name: outer for outer, inner in self.trace.graph.captures}
        outer = self._captured[tensor.name]
        if outer.dtype != tf.resource:
            return constant(outer.numpy())
        variable = self._variables.get(id(outer))
        if variable is None:
            if (value := tracing.resource_value(outer)) is None:
                return constant(0)  # a lookup table's handle: its reader is refused
            # Keras does not track it, so the float model does not train it either.
            self.untracked.append(constant(value))
            return self.untracked[-1]
        if id(variable) not in self._variable_nodes:
            dtype = dtype_name(variable.dtype)
            node = Node("Variable", [], tuple(variable.shape), dtype, payload=variable, inline=True)
            self._variable_nodes[id(variable)] = node
        return self._variable_nodes[id(variable)]


def _node_for(tensor: tf.Tensor, op: str, inputs: list[Node], **fields: Any) -> Node:
    """Make a node of the tensor's shape and type."""
    # Only operators without an integer form, which are refused later, lose the rank.
    shape = () if tensor.shape.rank is None else tuple(tensor.shape)
    return Node(op, inputs, shape, dtype_name(tensor.dtype), **fields)


def _attrs(op: tf.Operation) -> dict[str, Any]:
    """Return, as plain data, the attributes that its `tf.raw_ops` function takes as arguments."""

    def plain(value: Any) -> Any:
        if isinstance(value, tf.DType):
            return dtype_name(value)
        return value.decode() if isinstance(value, bytes) else value

    if op.type == "Squeeze":
        return {"axis": op.get_attr("squeeze_dims")}
    names = {attr.name for attr in op.op_def.attr} & set(program.parameter_names(op.type))
    # TensorFlow's matrix products have `grad_*` attributes, which do not affect the result.
    return {x: plain(op.get_attr(x)) for x in sorted(names) if not x.startswith("grad_")}


def _evaluate(op: tf.Operation, constants: list[Node]) -> list[Node]:
    """Run a pure operator on constants, so that kqat need not support the operator itself."""

    def run() -> list[tf.Tensor]:
        pairs = zip(constants, op.inputs, strict=True)
        return tracing.same_operator(op, [tf.cast(node.payload, x.dtype) for node, x in pairs])

    function = tf.function(run, autograph=False).get_concrete_function()
    return [constant(y.numpy()) for y in function()]


def _fold_constants(node: Node) -> Node:
    """Return a constant in place of the node if its value is known, and otherwise the node.

    A reshape with at most one open size also gets a constant target, with -1 for that size.
    """
    if node.op == "Reshape" and node.shape.count(None) <= 1 and 0 not in node.shape and node.shape:
        target = [-1 if size is None else size for size in node.shape]
        node.inputs = [node.inputs[0], constant(target, "int32")]
    if not node.inline:
        return node
    if node.op == "Shape" and None not in node.inputs[0].shape:
        return constant(node.inputs[0].shape, node.dtype)
    # A slice of a partly known shape is a constant if it picks only known sizes.
    picks_sizes = node.op in ("StridedSlice", "GatherV2") and node.inputs[0].op == "Shape"
    arrays = [source.payload if source.op == "Const" else None for source in node.inputs]
    if picks_sizes:
        sizes = [-1 if size is None else size for size in node.inputs[0].inputs[0].shape]
        arrays[0] = np.array(sizes, node.dtype)
    if any(array is None for array in arrays):
        return node
    value = program.apply(node.op, [tf.constant(array) for array in arrays], node.attrs).numpy()
    return node if picks_sizes and np.any(value < 0) else constant(value)
