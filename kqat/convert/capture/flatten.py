"""A Keras model as one flat graph."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.capture.custom_gradients import refusing_gradient, with_custom_gradient
from kqat.convert.capture.expansions import CALLS, EXPANSIONS
from kqat.convert.capture.trace import Plan, Trace
from kqat.core import compat
from kqat.core.errors import KqatError, NoIntegerForm
from kqat.ir import program
from kqat.ir.node import Call, Graph, Node, Scope, constant, post_order
from kqat.ir.ops import op_named

_NO_EFFECT = (
    "Identity",
    "IdentityN",
    "EnsureShape",
    "CheckNumerics",
    "Snapshot",
    "PreventGradient",
)
_WHOLE_LAYERS = ("Linear", "BatchNorm", "TrainingOnly", "FloatLayer", "Item", "Refused", "Previous")


def capture(model: compat.Model, inputs: Any, plan: Plan) -> tuple[Graph, Any]:
    """The model's graph, and the nesting of its outputs.

    The model is traced in and out of training. The two traces must agree, and between them they
    show which BN and dropout layers follow the training flag.
    """
    variables = {
        id(handle): facts.variable
        for facts in compat.weight_facts(model)
        for handle in compat.handles(facts.variable)
    }
    traces = _traces(model, inputs, plan)
    readers = [_Reader(trace, variables) for trace in traces]
    deployed, training = (reader.graph(model) for reader in readers)
    _check_weights_found(model, deployed, readers[0].untracked)
    deployed = _merged(deployed, training, model)
    _inline_losses(deployed)
    for node, tensor in zip(deployed.inputs, tf.nest.flatten(inputs), strict=True):
        node.scope = (Call(compat.producer(tensor)),)
    return deployed, traces[0].outputs


def _check_weights_found(model: compat.Model, graph: Graph, untracked: list[Node]) -> None:
    """Refuse a graph that reads a trainable weight, but took it for a constant.

    It goes by values, so that it does not rest on the means by which the weights were recognized.
    A weight that `call` does not read at all is no fault.
    """
    found = {id(node.payload) for node in graph.nodes() if node.op == "Variable"}
    for facts in compat.weight_facts(model) if untracked else ():
        if facts.learnable and id(facts.variable) not in found:
            values = constant(facts.variable.numpy()).payload
            if any(np.array_equal(values, node.payload) for node in untracked):
                raise KqatError(
                    f"The weight '{facts.name}' of layer '{facts.owner.name}' was not recognized "
                    "in the model's graph, and would never train. kqat does not know how this "
                    f"release of {compat.keras_of(model).__name__} holds its variables: upgrade "
                    "kqat, or install an earlier release."
                )


def _traces(model: compat.Model, inputs: Any, plan: Plan) -> list[Trace]:
    """With a free batch axis, unless the model fixes one and cannot do without."""

    def with_batch(size: int | None) -> list[Trace]:
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec([size, *x.shape[1:]], x.dtype), inputs
        )
        return [Trace(model, specs, training, plan) for training in (False, True)]

    fixed = tf.nest.flatten(inputs)[0].shape[0]
    try:
        return with_batch(None)
    except KqatError:
        if fixed is None:
            raise
        return with_batch(fixed)


class _Reader:
    """Turns a trace's operators into nodes, and folds constants on the way.

    Attributes:
        trace: What it reads.
        untracked: The constants that stand for variables which are none of the model's weights.
    """

    def __init__(self, trace: Trace, variables: dict[int, compat.Variable]) -> None:
        self.trace = trace
        self._variables = variables  # the model's weights, by the id of a resource of theirs
        # By name, each tensor that has been read.
        self._nodes: dict[str, Node] = {
            x.name: Node("Input", [], _shape(x), _dtype(x.dtype)) for x in trace.inputs
        }
        self._variable_nodes: dict[int, Node] = {}
        self._in_backward_pass = False
        self.untracked: list[Node] = []

    def graph(self, model: compat.Model) -> Graph:
        outputs = tf.nest.flatten(self.trace.outputs)
        if not outputs or not all(isinstance(y, tf.Tensor) for y in outputs):
            raise KqatError(f"Model '{model.name}' must return tensors, or a list or dict of them.")
        reports = [*self.trace.losses, *self.trace.masks, *self.trace.updates]
        ends = [self.trace.inputs, outputs, reports]
        self._captured = {inner.name: outer for outer, inner in self.trace.graph.captures}
        side_effects = list(self._side_effects())
        self._read([tensor for group in ends for tensor in group], None)
        inputs, results, losses = ([self._node(tensor) for tensor in group] for group in ends)
        return Graph(inputs, results, losses + side_effects)

    def is_fixed(self, tensor: tf.Tensor) -> bool:
        return self._node(tensor).inline

    def value(self, tensor: tf.Tensor) -> np.ndarray | None:
        node = self._node(tensor)
        return node.payload if node.op == "Const" else None

    def _node(self, tensor: tf.Tensor) -> Node:
        if not tf.is_symbolic_tensor(tensor):
            return constant(tensor.numpy())
        return self._nodes[tensor.name]

    def _side_effects(self) -> Any:
        for op in self.trace.graph.get_operations():
            if op.type.startswith(("Assign", "ResourceScatter", "ResourceStridedSliceAssign")):
                scope = self.trace.scope_of(op)
                if not self.trace.training_only.intersection(scope):
                    yield Node(
                        "Refused", [], (), attrs={"reason": "updates a variable"}, scope=scope
                    )

    def _read(self, tensors: list[tf.Tensor], scope: Scope | None) -> None:
        def unread(candidates: Any) -> list[tf.Operation]:
            symbolic = [x for x in candidates if tf.is_symbolic_tensor(x)]
            return [x.op for x in symbolic if x.name not in self._nodes]

        def sources(op: tf.Operation) -> list[tf.Operation]:
            leaf = self.trace.leaves.get(op.name)
            return unread(leaf.inputs if leaf else op.inputs)

        for op in post_order(unread(tensors), sources):
            where = self.trace.scope_of(op) if scope is None else scope
            for tensor, node in zip(op.outputs, self._convert(op, where), strict=True):
                self._nodes[tensor.name] = node

    def _convert(self, op: tf.Operation, scope: Scope) -> list[Node]:
        result = op.outputs[0]
        if leaf := self.trace.leaves.get(op.name):
            inputs = [self._node(x) for x in leaf.inputs]
            node = Node(leaf.op, inputs, _shape(result), _dtype(result.dtype), leaf.attrs, scope)
            return [node.but(payload=leaf.payload, follows_training=leaf.training, **leaf.fields)]
        if op.type == "Const":
            return [constant(tf.get_static_value(result))]
        if op.type == "Placeholder":
            return [self._capture(result)]
        inputs = [self._node(x) for x in op.inputs]
        if compat.has_custom_gradient(op):
            return self._custom_gradient(op, inputs, scope)
        if op.type in (*_NO_EFFECT, "ReadVariableOp"):
            return inputs
        if op.type == "Cast" and inputs[0].dtype == _dtype(result.dtype):
            return inputs
        if op.type == "VariableShape":
            return [constant(inputs[0].shape, result.dtype.name)]

        inline = op_named(op.type).reads_shape_only or all(node.inline for node in inputs)
        if (
            (not inline or op.type in CALLS)
            and op.type in EXPANSIONS
            and not self._in_backward_pass
        ):
            with self.trace.graph.as_default():
                replacement = EXPANSIONS[op.type](self, op)
            if replacement is not None:
                self._read(tf.nest.flatten(replacement), scope)
                return [self._node(x) for x in tf.nest.flatten(replacement)]

        is_constant = all(node.op == "Const" for node in inputs) and not op.op_def.is_stateful
        if is_constant and not op_named(op.type).in_programs:
            return _evaluated(op, inputs)

        kind, attrs = op.type, _attrs(op) if op_named(op.type).in_programs else {}
        if kind == "ResourceGather":
            kind, inputs = "GatherV2", [*inputs, constant(0, "int32")]
        nodes = []
        for index, tensor in enumerate(op.outputs):
            picked = {**attrs, "output": index} if op_named(kind).several_results else attrs
            node = Node(kind, inputs, _shape(tensor), _dtype(tensor.dtype), picked, scope)
            nodes.append(_folded(node.but(inline=inline and op_named(kind).in_programs)))
        return nodes

    def _custom_gradient(self, op: tf.Operation, inputs: list[Node], scope: Scope) -> list[Node]:
        """The operator's inputs are a function's results, and then its arguments."""
        count = compat.custom_result_count(op)
        results, arguments, like = inputs[:count], inputs[count:], inputs[0].but(scope=scope)
        upstreams = [Node("Upstream", [], x.shape, x.dtype) for x in results]
        try:
            stand_ins, gradients = self.trace.backward_pass(op, count)
        except Exception as error:  # the function is the user's, and may raise anything
            fault = f"it cannot be traced ({compat.reason_of(error)})"
            return [*(refusing_gradient(x, fault, like) for x in results), *arguments]
        self._nodes.update({x.name: node for x, node in zip(stand_ins, upstreams, strict=True)})
        wanted = [
            (argument, gradient)
            for argument, gradient in zip(arguments, gradients, strict=True)
            if gradient is not None and argument.is_float and argument.op != "Const"
        ]
        before, self._in_backward_pass = self._in_backward_pass, True
        self._read([gradient for _, gradient in wanted], scope)
        self._in_backward_pass = before
        pairs = [(argument, self._node(gradient)) for argument, gradient in wanted]
        return [*with_custom_gradient(results, upstreams, pairs, like), *arguments]

    def _capture(self, tensor: tf.Tensor) -> Node:
        outer = self._captured.get(tensor.name)
        if outer is None:
            self._captured = {inner.name: value for value, inner in self.trace.graph.captures}
            outer = self._captured[tensor.name]
        if outer.dtype != tf.resource:
            return constant(outer.numpy())
        if not compat.is_variable_handle(outer):
            return constant(0)  # a lookup table's, whose reader has no integer form
        variable = self._variables.get(id(outer))
        if variable is None:
            # Keras does not track it, so the float model does not train it either.
            self.untracked.append(constant(compat.resource_value(outer)))
            return self.untracked[-1]
        if id(variable) not in self._variable_nodes:
            dtype = _dtype(tf.as_dtype(variable.dtype))
            node = Node("Variable", [], tuple(variable.shape), dtype, payload=variable, inline=True)
            self._variable_nodes[id(variable)] = node
        return self._variable_nodes[id(variable)]


def _shape(tensor: tf.Tensor) -> compat.Shape:
    # Only operators without an integer form, which are refused later, lose the rank.
    return () if tensor.shape.rank is None else tuple(tensor.shape)


def _dtype(dtype: tf.DType) -> str:
    """The quantized model computes in its layers' own precision, so all floats are alike."""
    return "float32" if dtype.is_floating else dtype.name


def _attrs(op: tf.Operation) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tf.DType):
            return _dtype(value)
        return value.decode() if isinstance(value, bytes) else value

    if op.type == "Squeeze":
        return {"axis": op.get_attr("squeeze_dims")}
    names = {attr.name for attr in op.op_def.attr} & set(program.parameter_names(op.type))
    return {
        name: plain(op.get_attr(name)) for name in sorted(names) if not name.startswith("grad_")
    }


def _evaluated(op: tf.Operation, constants: list[Node]) -> list[Node]:
    """The results of any pure operator on constants, of which no trace need stay."""

    def run() -> list[tf.Tensor]:
        pairs = zip(constants, op.inputs, strict=True)
        return compat.same_operator(op, [tf.cast(node.payload, x.dtype) for node, x in pairs])

    return [
        constant(y.numpy()) for y in tf.function(run, autograph=False).get_concrete_function()()
    ]


def _folded(node: Node) -> Node:
    """The node as a constant, if it is one; a reshape with its target as a constant, likewise."""
    if node.op == "Reshape" and node.shape.count(None) <= 1 and 0 not in node.shape and node.shape:
        target = [-1 if size is None else size for size in node.shape]
        node.inputs = [node.inputs[0], constant(target, "int32")]
    if not node.inline:
        return node
    if node.op == "Shape" and None not in node.inputs[0].shape:
        return constant(node.inputs[0].shape, node.dtype)
    picks_sizes = node.op in ("StridedSlice", "GatherV2") and node.inputs[0].op == "Shape"
    arrays = [source.payload if source.op == "Const" else None for source in node.inputs]
    if picks_sizes:
        sizes = [-1 if size is None else size for size in node.inputs[0].inputs[0].shape]
        arrays[0] = np.array(sizes, node.dtype)
    if any(array is None for array in arrays):
        return node
    value = program.apply(node.op, [tf.constant(array) for array in arrays], node.attrs).numpy()
    return node if picks_sizes and np.any(value < 0) else constant(value)


def _merged(deployed: Graph, training: Graph, model: compat.Model) -> Graph:
    """One graph for both traces. Only the metrics that they update may differ."""
    ours, theirs = ([x for x in g.losses if x.op == "MetricUpdate"] for g in (deployed, training))
    if [x.payload for x in ours] == [x.payload for x in theirs]:
        _merge_training(deployed, training, model)
        return deployed
    common = [
        replace(graph, losses=[x for x in graph.losses if x.op != "MetricUpdate"])
        for graph in (deployed, training)
    ]
    _merge_training(common[0], common[1], model)
    known = dict(zip(common[1].nodes(), common[0].nodes(), strict=False))
    variables = {id(x.payload): x for x in deployed.nodes() if x.op == "Variable"}
    for node in post_order(theirs, lambda x: [] if x in known else x.inputs):
        if node not in known:
            node.inputs = [known[source] for source in node.inputs]
            known[node] = variables.get(id(node.payload), node)
    for flag, updates in ((False, ours), (True, theirs)):
        for node in updates:
            node.attrs["training"] = flag
    return replace(deployed, losses=deployed.losses + theirs)


def _merge_training(deployed: Graph, training: Graph, model: compat.Model) -> None:
    ours, theirs = deployed.nodes(), training.nodes()
    if any(node.op == "Refused" for node in theirs):
        deployed.losses.extend(node for node in training.losses if node.op == "Refused")
        return
    twins = dict(zip(ours, theirs, strict=False))
    for node, twin in twins.items():
        if not _same(node, twin, twins):
            raise _branch_error(model, node, twin)
        if node.op in ("BatchNorm", "TrainingOnly") and node.follows_training:
            if node.payload.trainable or node.op == "TrainingOnly":
                node.op, node.attrs = "Refused", {"reason": "is always called with training=True"}
        else:
            node.follows_training = twin.follows_training
    ends = [twins[node] for node in (*deployed.outputs, *deployed.losses) if node in twins]
    if len(ours) != len(theirs) or ends != [*training.outputs, *training.losses]:
        raise _branch_error(model, ours[-1], theirs[-1])


def _same(node: Node, twin: Node, twins: dict[Node, Node]) -> bool:
    if (node.op, node.attrs) != (twin.op, twin.attrs):
        return False
    if [twins.get(source) for source in node.inputs] != twin.inputs:
        return False
    if node.op == "Const":
        return np.array_equal(node.payload, twin.payload, equal_nan=node.is_float)
    return node.payload is twin.payload


def _branch_error(model: compat.Model, node: Node, twin: Node) -> KqatError:
    composites = [c.layer for c in node.scope or twin.scope if not compat.is_stock(c.layer)]
    fault = (
        "computes something else in training than in inference: Python code branches on "
        "`training`, or keeps state between calls. One graph cannot stand for both. "
    )
    remedy = "Move the branch into a layer without weights, as Dropout does."
    culprit = composites[-1] if composites else model
    if compat.is_model(culprit):
        return KqatError(f"Model '{culprit.name}' {fault}{remedy}")
    where = f"Layer '{culprit.name}' ({type(culprit).__name__})"
    return NoIntegerForm(f"{where} {fault}", [culprit.name], remedy)


def _inline_losses(graph: Graph) -> None:
    """Arithmetic that only a loss reads is never deployed, so it stays in float."""
    layers = [node for node in graph.nodes() if node.op in _WHOLE_LAYERS]
    deployed = set(post_order([*graph.inputs, *graph.outputs, *layers], lambda node: node.inputs))
    for node in graph.nodes():
        if node not in deployed and node.record.in_programs:
            node.inline = True
