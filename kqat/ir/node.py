"""The flat graph that every stage of a conversion reads and writes.

`convert/capture/` makes it from a Keras model, `convert/passes/` rewrite it, and `convert/build/`
turns it into layers. A node describes a computation only. How the node is quantized is in a
separate record, the `Choice` of `convert/passes/choices.py`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.ir.ops import Op, op_named

T = TypeVar("T")
_BLOCKS = "kqat.layers.blocks"  # kqat's float blocks count as one layer each, like Keras's own


@dataclass(eq=False)
class Call:
    """One call of one of the float model's layers. Two calls of a layer are never equal."""

    layer: compat.Layer


Scope = tuple[Call, ...]  # nested layer calls, outermost first, without the model itself


@dataclass(eq=False)
class Node:
    """A tensor, and the operator that computes it. Nodes compare and hash by identity.

    `op` names a record of `ops.py`, a TensorFlow operator that has no record, or one of these:

        Input, Const, Variable  The leaves.
        BatchNorm               A call of the Keras layer in `payload`, until `fuse` folds it.
        FloatLayer, Item        A layer that runs unchanged, and each of its results.
        Refused                 Something without an integer form. `attrs["reason"]` says why.

    Attributes:
        op: The operator's name.
        inputs: The operands.
        shape: The result's shape, with the batch axis. None is a size that is not known.
        dtype: The result's type. All floating-point types count as "float32".
        attrs: The operator's attributes. They are saved with the layer, so they are plain data.
        scope: The calls of the float model's layers within which the tensor was computed.
        payload: A constant's array, a variable, or a Keras layer or metric. For "Linear", it is the
            batch normalization (BN) layer that was folded in, if any.
        inline: Whether the node is arithmetic on weights, constants, shapes or losses. Such a node
            becomes part of its readers' programs. Every other node becomes a layer's call.
        follows_training: False if the model always calls the node's layer with `training=False`.
        absorbed: The scopes of the nodes that were fused into this one.
        clamp: The limits of a ReLU or a similar activation that was fused into the node.
        bits: The width that the computation itself needs, as a normalization's statistics and a
            recurrent state do. None leaves the width to the scheme.
        limits: The fixed 16-bit range that LiteRT's fused LSTM kernel has for this tensor.
        reads_8_bits: Whether the node, at 16 bits, takes an 8-bit operand without a conversion.
        reads_unrounded: Whether a comparison or a cast takes its operand before any rounding.
        frame_axes: For a comparison whose results an `Any` reduces, the axes of that reduction.
        loop: The number of the recurrence that computes the node one time step at a time, if any.
        role: What the node is within a recurrent cell, such as "gates". It ends its layer's name.
        unrounded: For a model's output, an inline twin without rounding, which losses read.
    """

    op: str
    inputs: list["Node"]
    shape: compat.Shape
    dtype: str = "float32"
    attrs: dict[str, Any] = field(default_factory=dict)
    scope: Scope = ()
    payload: Any = None
    inline: bool = False
    follows_training: bool = True
    absorbed: tuple[Scope, ...] = ()
    clamp: Clamp = NO_CLAMP
    bits: int | None = None
    limits: tuple[float, float] | None = None
    reads_8_bits: bool = False
    reads_unrounded: bool = False
    frame_axes: tuple[int, ...] = ()
    loop: int | None = None
    role: str = ""
    unrounded: "Node | None" = None

    @property
    def record(self) -> Op:
        """The `Op` that describes the node's operator."""
        return op_named(self.op)

    @property
    def data_positions(self) -> range:
        """The positions in `inputs` of the operands that hold real values."""
        return self.record.data.among(self.inputs)

    @property
    def layer_inputs(self) -> list["Node"]:
        """The operands that other layers compute, as opposed to the inline ones."""
        return [source for source in self.inputs if not source.inline]

    @property
    def is_part(self) -> bool:
        """Whether the node calls a part: a model that was quantized on its own."""
        return self.op == "FloatLayer" and "is_part" in self.attrs

    @property
    def is_float(self) -> bool:
        """Whether the result holds real values, as opposed to integers or booleans."""
        return self.dtype == "float32"

    @property
    def scopes(self) -> tuple[Scope, ...]:
        """The node's own scope, and then those of the nodes that were fused into it."""
        return (self.scope, *self.absorbed)

    @property
    def scalar(self) -> float | None:
        """The value of a constant of shape () or (1,). None for any other node."""
        is_scalar = self.op == "Const" and self.payload.size == 1 and len(self.shape) <= 1
        return float(self.payload.item()) if is_scalar else None

    def but(self, **changes: Any) -> "Node":
        """Copy the node, with other values in the given fields."""
        return dataclasses.replace(self, **changes)

    def becomes(self, op: str, inputs: list["Node"], **attrs: Any) -> "Node":
        """Copy the node, with another operator, operands and attributes for the same tensor."""
        return self.but(op=op, inputs=inputs, attrs=attrs)

    @property
    def owner(self) -> Call | None:
        """The layer call by which the user knows this node, or None outside all layers.

        That is the outermost library layer in its scope, or else the innermost layer. A node within
        `MultiHeadAttention` thus belongs to that layer, and not to one of its private sublayers.
        """
        for call in self.scope:
            is_library = compat.is_stock(call.layer) or type(call.layer).__module__ == _BLOCKS
            is_annotation = hasattr(call.layer, "quantize_config")
            if is_library and not compat.is_model(call.layer) and not is_annotation:
                return call
        return self.scope[-1] if self.scope else None

    @property
    def owner_name(self) -> str | None:
        """The name of the float layer that the node belongs to, or None outside all layers."""
        return self.owner.layer.name if self.owner else None

    @property
    def origins(self) -> list[str]:
        """The names of the float model's layers that the node stands for, fused ones included."""
        owners = (self.but(scope=scope).owner for scope in self.scopes)
        return list(dict.fromkeys(call.layer.name for call in owners if call))


def dtype_name(dtype: Any) -> str:
    """Name a type as a node does. All floats are float32, as layers choose their own precision."""
    return "float32" if tf.as_dtype(dtype).is_floating else tf.as_dtype(dtype).name


def constant(value: Any, dtype: str | None = None) -> Node:
    """Make an inline node for an array. Floats of any width become float32."""
    array = np.asarray(value, dtype)
    if tf.as_dtype(array.dtype).is_floating:
        array = array.astype(np.float32)
    return Node("Const", [], array.shape, array.dtype.name, payload=array, inline=True)


def computed(op: str, inputs: list[Node], shape: compat.Shape, **attrs: Any) -> Node:
    """Make an inline float node: the operator `op` on weights and constants."""
    return Node(op, inputs, shape, attrs=attrs, inline=True)


def with_constant(node: Node) -> tuple[Node, Node] | None:
    """Order the two operands of a commutative operator as (data, weight or constant).

    Returns:
        None unless exactly one operand is inline.
    """
    a, b = node.inputs
    return None if a.inline == b.inline else (b, a) if a.inline else (a, b)


def post_order(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """List all that can be reached from `roots`, each item once and after its children.

    It does not recurse, so a graph may have any depth. Items are told apart by identity.

    Args:
        roots: Where to start. The result includes them.
        children: Gives the items that must come before an item.
    """
    order: list[T] = []
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(list(children(item))))
    return order


Alone = Callable[[Node], bool]  # tells a rewrite rule whether a node has exactly one reader


@dataclass(frozen=True)
class Graph:
    """A model's computation. It lists only the boundary, from which all nodes can be reached.

    Attributes:
        inputs: The "Input" nodes, in the order of the model's flattened inputs.
        outputs: The nodes of the model's flattened outputs.
        losses: What else Keras is handed: added losses, updates of metrics, and output masks.
        nesting: A structure with the nesting of the model's outputs. Its items do not matter.
    """

    inputs: list[Node]
    outputs: list[Node]
    losses: list[Node]
    nesting: Any = None

    def nodes(self) -> list[Node]:
        """List every node, each after its operands."""
        return post_order([*self.inputs, *self.outputs, *self.losses], lambda node: node.inputs)

    def copy(self) -> tuple["Graph", dict[Node, Node]]:
        """Copy every node. Return the new graph, and a map from each old node to its copy."""
        copies: dict[Node, Node] = {}
        for node in self.nodes():
            copies[node] = node.but(inputs=[copies[source] for source in node.inputs])
        ends = (self.inputs, self.outputs, self.losses)
        inputs, outputs, losses = ([copies[node] for node in nodes] for nodes in ends)
        return Graph(inputs, outputs, losses, self.nesting), copies

    def readers(self) -> dict[Node, list[Node | None]]:
        """Map each node to the nodes that read it. None stands for the model's caller."""
        readers: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for source in dict.fromkeys(node.inputs):
                readers[source].append(node)
        for node in (*self.outputs, *self.losses):
            readers[node].append(None)
        return readers

    def rewrite(self, rule: Callable[[Node, Alone], Node | None]) -> "Graph":
        """Apply a rule to each node that is not inline, operands first.

        Args:
            rule: Called as `rule(node, alone)`, where `alone(x)` says whether `x` has exactly one
                reader. It returns the node's replacement, or None to keep the node.

        Returns:
            The rewritten graph. Nodes are rewired in place, so the old graph must not be used
            again.
        """
        counts = {node: len(readers) for node, readers in self.readers().items()}
        replacements: dict[Node, Node] = {}
        for node in self.nodes():
            node.inputs = [replacements.get(source, source) for source in node.inputs]
            new = None if node.inline else rule(node, lambda other: counts.get(other, 1) == 1)
            if new is not None and new is not node:
                # A node that takes over its reader's place gains that reader's readers.
                counts[new] = counts.get(new, 1) - 1 + counts.get(node, 0)
                replacements[node] = new
        outputs = [replacements.get(node, node) for node in self.outputs]
        losses = [replacements.get(node, node) for node in self.losses]
        return Graph(self.inputs, outputs, losses, self.nesting)
