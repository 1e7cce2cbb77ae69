"""The entry point of capture: a Keras model as one flat graph.

`conversion.py` calls `capture`, and hands the graph to `passes/`. The model is traced once for
inference and once for training. A single graph must serve both, so this module checks that the
traces agree and merges them.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.capture.reader import TraceReader
from kqat.convert.capture.trace import Plan, Trace
from kqat.core import KqatError, NoIntegerForm, compat
from kqat.ir import Call, Graph, Node, constant, post_order

# Recorded layers keep their operands as real tensors, even if only a loss reads their result.
_WHOLE_LAYERS = ("Linear", "BatchNorm", "TrainingOnly", "FloatLayer", "Item", "Refused", "Previous")


def capture(model: compat.Model, inputs: Any, plan: Plan) -> Graph:
    """Trace a float model into a graph of nodes.

    Comparing the inference and the training trace shows which batch normalization (BN) and dropout
    layers follow the training flag. The result is in each node's `follows_training`.

    Args:
        model: The float model, which must have run once. It is left as it was.
        inputs: Symbolic Keras inputs for it, nested as it takes them.
        plan: The user's rules and annotations.

    Returns:
        The graph. Code with no integer form is still in it, for `passes/support.py` to report.

    Raises:
        KqatError: If the model cannot be traced, does not return tensors, or computes something
            else in training than in inference.
    """
    variables = {
        id(handle): weight.variable
        for weight in compat.describe_weights(model)
        for handle in compat.handles(weight.variable)
    }
    readers = [TraceReader(trace, variables) for trace in _traces(model, inputs, plan)]
    deployed, training = (reader.graph(model) for reader in readers)
    _check_weights_found(model, deployed, readers[0].untracked)
    deployed = _merge(deployed, training, model)
    _inline_losses(deployed)
    for node, tensor in zip(deployed.inputs, tf.nest.flatten(inputs), strict=True):
        node.scope = (Call(compat.producer(tensor)),)
    return deployed


def _check_weights_found(model: compat.Model, graph: Graph, untracked: list[Node]) -> None:
    """Refuse a graph that reads a trainable weight, but took it for a constant.

    Weights are recognized through private names of Keras, which a new release may change. This
    check compares values, so it does not depend on those names. A weight that `call` never reads is
    fine.
    """
    found = {id(node.payload) for node in graph.nodes() if node.op == "Variable"}
    for weight in compat.describe_weights(model) if untracked else ():
        if weight.learnable and id(weight.variable) not in found:
            values = constant(weight.variable.numpy()).payload
            if any(np.array_equal(values, node.payload) for node in untracked):
                raise KqatError(
                    f"The weight '{weight.name}' of layer '{weight.owner.name}' was not recognized "
                    "in the model's graph, and would never train. kqat does not know how this "
                    f"release of {compat.keras_of(model).__name__} holds its variables: upgrade "
                    "kqat, or install an earlier release."
                )


def _traces(model: compat.Model, inputs: Any, plan: Plan) -> list[Trace]:
    """Trace for inference and for training, with an open batch size if the model allows it."""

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


def _merge(deployed: Graph, training: Graph, model: compat.Model) -> Graph:
    """Return one graph for both traces, which may differ only in the metrics that they update.

    If they do differ so, the graph gets the updates of both, each marked with its `training` flag.
    """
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
    """Check that two graphs match node for node, and set `follows_training` in `deployed`.

    If the training graph holds a refused node, the comparison is skipped, and its refused side
    effects are copied over for the later report.
    """
    ours, theirs = deployed.nodes(), training.nodes()
    if any(node.op == "Refused" for node in theirs):
        deployed.losses.extend(node for node in training.losses if node.op == "Refused")
        return
    twins = dict(zip(ours, theirs, strict=False))
    for node, twin in twins.items():
        if not _nodes_match(node, twin, twins):
            raise _branch_error(model, node, twin)
        if node.op in ("BatchNorm", "TrainingOnly") and node.follows_training:
            if node.payload.trainable or node.op == "TrainingOnly":
                node.op, node.attrs = "Refused", {"reason": "is always called with training=True"}
        else:
            node.follows_training = twin.follows_training
    roots = [twins[node] for node in (*deployed.outputs, *deployed.losses) if node in twins]
    if len(ours) != len(theirs) or roots != [*training.outputs, *training.losses]:
        raise _branch_error(model, ours[-1], theirs[-1])


def _nodes_match(node: Node, twin: Node, twins: dict[Node, Node]) -> bool:
    """Tell whether two nodes compute the same thing, given which earlier nodes correspond."""
    if (node.op, node.attrs) != (twin.op, twin.attrs):
        return False
    if [twins.get(source) for source in node.inputs] != twin.inputs:
        return False
    if node.op == "Const":
        return np.array_equal(node.payload, twin.payload, equal_nan=node.is_float)
    return node.payload is twin.payload


def _branch_error(model: compat.Model, node: Node, twin: Node) -> KqatError:
    """Make the error for traces that differ. It names the innermost layer of the user's own."""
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
    """Mark as inline the arithmetic that only a loss reads. It is not deployed, so stays float."""
    layers = [node for node in graph.nodes() if node.op in _WHOLE_LAYERS]
    deployed = set(post_order([*graph.inputs, *graph.outputs, *layers], lambda node: node.inputs))
    for node in graph.nodes():
        if node not in deployed and node.record.in_programs:
            node.inline = True
