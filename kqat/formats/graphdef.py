"""Writing a quantized model as a frozen TensorFlow GraphDef, for a `.pb` file.

The graph computes in floats, and its FakeQuant nodes tell other converters the grids. It is traced
from the model, and does not use the description in `deployed/`. `kqat.export` calls this.
"""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat.analysis.freezing import deployed_function
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.ir import Names, post_order
from kqat.layers import Replay

GraphDef: Any = tf.compat.v1.GraphDef


def pb_bytes(replay: Replay, shapes: Sequence[compat.Shape], batch_size: int | None) -> bytes:
    """Freeze a quantized model into a GraphDef, whose inputs and outputs keep their names.

    Args:
        replay: The quantized model.
        shapes: The shape of each input, without the batch axis. A size of None stays open.
        batch_size: None allows any number of examples.

    Returns:
        The content of the `.pb` file.

    Raises:
        KqatError: If a layer that is kept in float has state, or calls Python.
    """
    inputs, outputs = feeding.model_ports(replay.model)
    pairs = zip(inputs, shapes, strict=True)
    specs = [tf.TensorSpec([batch_size, *shape], port.dtype) for port, shape in pairs]
    try:
        frozen = compat.frozen_function(deployed_function(replay), specs)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise _freezing_error(replay, compat.reason_of(error)) from error
    for op in frozen.graph.get_operations():
        if "PyFunc" in op.type or any(x.dtype == tf.resource for x in op.inputs):
            raise _freezing_error(replay, f"Its {op.type} needs more than a graph holds.")
    ports = [tensor.op.name for tensor in (*frozen.inputs, *frozen.outputs)]
    graph = _fold_constants(frozen.graph, ports)
    names = Names()
    wanted = [names.claim(_node_name(port.name)) for port in (*inputs, *outputs)]
    _rename(graph, dict(zip(ports, wanted, strict=True)), names)
    return graph.SerializeToString(deterministic=True)


def _freezing_error(replay: Replay, reason: str) -> KqatError:
    return KqatError(
        f"Model '{replay.model.name}' cannot be frozen into a .pb file. {reason} One of its float "
        f"layers ({', '.join(replay.float_layers)}) keeps state or calls Python. Replace it."
    )


def _node_name(name: str) -> str:
    """Replace what TensorFlow does not allow in the name of a node."""
    return re.sub(r"^_", "x_", re.sub(r"[^A-Za-z0-9_./]", "_", name))


def _fold_constants(graph: tf.Graph, ports: Sequence[str]) -> GraphDef:
    """Precompute all that is constant, and drop the nodes that the `ports` do not need.

    FakeQuant nodes stay even on constants, because they tell converters the grids of the weights.
    """
    constant: set[tf.Operation] = set()
    for op in post_order(graph.get_operations(), lambda op: [x.op for x in op.inputs]):
        has_state = op.op_def.is_stateful or "TensorList" in op.type
        must_stay = has_state or op.type == "Placeholder" or op.type.startswith("FakeQuant")
        if not must_stay and all(x.op in constant for x in op.inputs):
            constant.add(op)
    varying = [op for op in graph.get_operations() if op not in constant]
    frontier = {x.name: x for op in varying for x in op.inputs if x.op in constant}
    original = graph.as_graph_def()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(original, name="")
        values = session.run({name: name for name in frontier})

    result = GraphDef()
    for tensor in frontier.values():
        node = result.node.add(name=_constant_name(tensor), op="Const")
        node.attr["dtype"].type = tensor.dtype.as_datatype_enum
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values[tensor.name], tensor.dtype))
    for op in varying:
        node, operands = result.node.add(), list(op.inputs)
        node.CopyFrom(op.node_def)
        node.ClearField("experimental_debug_info")
        # A choice by a constant flag becomes its chosen branch, so that the other is dropped.
        flag = values.get(operands[0].name) if op.type == "SelectV2" else None
        is_decided = flag is not None and flag.ndim == 0
        if is_decided and operands[1].shape.is_compatible_with(operands[2].shape):
            node.op, operands = "Identity", [operands[1 if flag else 2]]
        node.input[:] = [
            _constant_name(x) if x.op in constant else x.name.removesuffix(":0") for x in operands
        ]
    nodes = {node.name: node for node in result.node}
    roots = [nodes[port] for port in ports]
    used = post_order(roots, lambda node: [nodes[x.split(":")[0]] for x in node.input])
    return GraphDef(node=used, library=original.library, versions=graph.graph_def_versions)


def _constant_name(tensor: tf.Tensor) -> str:
    return tensor.name.removesuffix(":0").replace(":", "_")


def _rename(graph: GraphDef, ports: dict[str, str], names: Names) -> None:
    """Give the input and output nodes the names in `ports`, and rename any node in their way."""
    new = {node.name: ports.get(node.name) or names.claim(node.name) for node in graph.node}
    for node in graph.node:
        node.name = new[node.name]
        sources = (source.partition(":") for source in node.input)
        node.input[:] = [new[name] + colon + index for name, colon, index in sources]
