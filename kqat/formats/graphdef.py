"""The deployed form of a quantized model as a frozen GraphDef."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat.analysis.freezing import deployed_function
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.errors import KqatError
from kqat.ir.names import Names
from kqat.ir.node import post_order
from kqat.layers.replay import Replay

GraphDef: Any = tf.compat.v1.GraphDef


def pb_bytes(replay: Replay, shapes: Sequence[compat.Shape], batch_size: int | None) -> bytes:
    """The file's content. `shapes` are those of the inputs, without the batch axis."""
    inputs, outputs = feeding.model_ports(replay.model)
    specs = [
        tf.TensorSpec([batch_size, *shape], port.dtype)
        for port, shape in zip(inputs, shapes, strict=True)
    ]
    try:
        frozen = compat.frozen_function(deployed_function(replay), specs)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise _not_frozen(replay, compat.reason_of(error)) from error
    for op in frozen.graph.get_operations():
        if "PyFunc" in op.type or any(x.dtype == tf.resource for x in op.inputs):
            raise _not_frozen(replay, f"Its {op.type} needs more than a graph holds.")
    ends = [tensor.op.name for tensor in (*frozen.inputs, *frozen.outputs)]
    graph = _folded(frozen.graph, ends)
    names = Names()
    wanted = [names.claim(_node_name(port.name)) for port in (*inputs, *outputs)]
    _rename(graph, dict(zip(ends, wanted, strict=True)), names)
    return graph.SerializeToString(deterministic=True)


def _not_frozen(replay: Replay, reason: str) -> KqatError:
    return KqatError(
        f"Model '{replay.model.name}' cannot be frozen into a .pb file. {reason} One of its float "
        f"layers ({', '.join(replay.float_layers)}) keeps state or calls Python. Replace it."
    )


def _node_name(name: str) -> str:
    return re.sub(r"^_", "x_", re.sub(r"[^A-Za-z0-9_./]", "_", name))


def _folded(graph: tf.Graph, ends: Sequence[str]) -> GraphDef:
    """Compute all that is constant, except the FakeQuant nodes, which tell converters the grids."""
    fixed: set[tf.Operation] = set()
    for op in _in_order(graph):
        is_pure = (
            op.type != "Placeholder" and not op.op_def.is_stateful and "TensorList" not in op.type
        )
        if (
            is_pure
            and not op.type.startswith("FakeQuant")
            and all(x.op in fixed for x in op.inputs)
        ):
            fixed.add(op)
    varying = [op for op in graph.get_operations() if op not in fixed]
    frontier = list({x.name: x for op in varying for x in op.inputs if x.op in fixed}.values())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph.as_graph_def(), name="")
        values = dict(
            zip([x.name for x in frontier], session.run([x.name for x in frontier]), strict=True)
        )

    result = GraphDef()
    for tensor in frontier:
        node = result.node.add(name=_constant_name(tensor), op="Const")
        node.attr["dtype"].type = tensor.dtype.as_datatype_enum
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values[tensor.name], tensor.dtype))
    for op in varying:
        node, operands = result.node.add(), list(op.inputs)
        node.CopyFrom(op.node_def)
        node.ClearField("experimental_debug_info")
        flag = values.get(operands[0].name) if op.type == "SelectV2" else None
        if (
            flag is not None
            and flag.ndim == 0
            and operands[1].shape.is_compatible_with(operands[2].shape)
        ):
            node.op, operands = "Identity", [operands[1 if flag else 2]]
        node.input[:] = [
            _constant_name(x) if x.op in fixed else x.name.removesuffix(":0") for x in operands
        ]
    nodes = {node.name: node for node in result.node}
    used = post_order(
        [nodes[end] for end in ends], lambda n: [nodes[x.split(":")[0]] for x in n.input]
    )
    return GraphDef(
        node=used, library=graph.as_graph_def().library, versions=graph.graph_def_versions
    )


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    return post_order(graph.get_operations(), lambda op: [x.op for x in op.inputs])


def _constant_name(tensor: tf.Tensor) -> str:
    return tensor.name.removesuffix(":0").replace(":", "_")


def _rename(graph: GraphDef, ends: dict[str, str], names: Names) -> None:
    new = {node.name: ends.get(node.name) or names.claim(node.name) for node in graph.node}
    for node in graph.node:
        node.name = new[node.name]
        sources = (source.partition(":") for source in node.input)
        node.input[:] = [new[name] + colon + index for name, colon, index in sources]
