"""The flat graph that every stage reads and writes."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.tensor_format import TensorFormat
from kqat.ir.ops import Op, op_named

T = TypeVar("T")
_BLOCKS = "kqat.layers.blocks"  # its layers count as one each, as Keras's own do


@dataclass(eq=False)
class Call:
    """One call of one of the float model's layers."""

    layer: compat.Layer


Scope = tuple[Call, ...]  # outermost first, without the model itself


@dataclass(eq=False)
class Node:
    """A tensor, and the operator that makes it.

    `op` names a record of `ops.py`, an operator of TensorFlow's that has none, or one of these:

        Input, Const, Variable  The leaves.
        BatchNorm               A call of the Keras layer in `payload`, until `fuse` takes it.
        FloatLayer, Item        A layer that runs as it is, and each of its results.
        Refused                 Something without an integer form. `attrs["reason"]` says why.
    """

    op: str
    inputs: list["Node"]
    shape: compat.Shape
    dtype: str = "float32"
    attrs: dict[str, Any] = field(default_factory=dict)
    scope: Scope = ()  # the calls of the float model's layers within which it was computed
    payload: Any = None  # a constant's array, a variable, or a Keras layer
    # Weights, constants, shapes and losses become part of their readers' programs, not layers.
    inline: bool = False
    follows_training: bool = True  # False if the model calls its layer with training=False
    absorbed: tuple[Scope, ...] = ()  # the scopes of the nodes that were fused into this one
    clamp: Clamp = NO_CLAMP  # a ReLU or the like that was fused into it
    bits: int | None = None  # a width that overrides the scheme's
    weight_format: TensorFormat | None = None  # likewise its weights' width and granularity
    limits: tuple[float, float] | None = None  # a 16-bit range that a fused kernel dictates
    reads_8_bits: bool = False  # for a 16-bit kernel: it takes an 8-bit operand as it is
    reads_unrounded: bool = False  # for a decision: it takes its operand before any rounding
    frame_axes: tuple[int, ...] = ()  # for a comparison: those over which any one result counts
    loop: int | None = None  # the recurrence in which it is computed a step at a time
    stays_wide: bool = False  # for an output: it has 16 bits, whatever the scheme gives outputs
    role: str = ""  # for a node that `auto_quantize` added: what its layer's name ends in
    notes: tuple[str, ...] = ()  # what `auto_quantize` chose for it
    unrounded: "Node | None" = None  # for an output: the inline twin that losses get in its place

    @property
    def record(self) -> Op:
        """What is known of its operator."""
        return op_named(self.op)

    @property
    def data_positions(self) -> range:
        """Those of its operands that hold real values."""
        return self.record.data.among(self.inputs)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def scopes(self) -> tuple[Scope, ...]:
        return (self.scope, *self.absorbed)

    @property
    def scalar(self) -> float | None:
        """The value of a constant that has one element, and no more axes than a vector."""
        is_scalar = self.op == "Const" and self.payload.size == 1 and len(self.shape) <= 1
        return float(self.payload.item()) if is_scalar else None

    def but(self, **changes: Any) -> "Node":
        """A copy with other values in these fields."""
        return dataclasses.replace(self, **changes)

    def becomes(self, op: str, inputs: list["Node"], **attrs: Any) -> "Node":
        """The same tensor, as another operator makes it."""
        return self.but(op=op, inputs=inputs, attrs=attrs)

    @property
    def owner(self) -> Call | None:
        """The layer that the user knows this node by: not a part of a library's layer."""
        for call in self.scope:
            is_library = compat.is_stock(call.layer) or type(call.layer).__module__ == _BLOCKS
            if is_library and not compat.is_model(call.layer) and not _is_annotation(call.layer):
                return call
        return self.scope[-1] if self.scope else None


def _is_annotation(layer: compat.Layer) -> bool:
    return hasattr(layer, "quantize_config")


def constant(value: Any, dtype: str | None = None) -> Node:
    """A node for an array. Floats of any width become float32."""
    array = np.asarray(value, dtype)
    if tf.as_dtype(array.dtype).is_floating:
        array = array.astype(np.float32)
    return Node("Const", [], array.shape, array.dtype.name, payload=array, inline=True)


def computed(op: str, inputs: list[Node], shape: compat.Shape, **attrs: Any) -> Node:
    """A node of arithmetic on weights and constants."""
    return Node(op, inputs, shape, attrs=attrs, inline=True)


def with_constant(node: Node) -> tuple[Node, Node] | None:
    """The operands of a commutative operator as (data, weight or constant), if they are such."""
    a, b = node.inputs
    return None if a.inline == b.inline else (b, a) if a.inline else (a, b)


def post_order(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Children before parents, without recursion, so that depth has no limit."""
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


Alone = Callable[[Node], bool]  # whether a node has just one reader


@dataclass(frozen=True)
class Graph:
    """A model, given by its ends: all other nodes are reached from these."""

    inputs: list[Node]
    outputs: list[Node]
    losses: list[Node]

    def nodes(self) -> list[Node]:
        """Every node, after its operands."""
        return post_order([*self.inputs, *self.outputs, *self.losses], lambda node: node.inputs)

    def copy(self) -> tuple["Graph", dict[Node, Node]]:
        """A graph of new nodes, and the new node for each of these."""
        copies: dict[Node, Node] = {}
        for node in self.nodes():
            copies[node] = node.but(inputs=[copies[source] for source in node.inputs])
        ends = (self.inputs, self.outputs, self.losses)
        return Graph(*([copies[node] for node in nodes] for nodes in ends)), copies

    def readers(self) -> dict[Node, list[Node | None]]:
        """Who reads each node. None stands for the model's caller."""
        readers: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for source in dict.fromkeys(node.inputs):
                readers[source].append(node)
        for node in (*self.outputs, *self.losses):
            readers[node].append(None)
        return readers

    def rewrite(self, rule: Callable[[Node, Alone], Node | None]) -> "Graph":
        """Replace each layer-to-be by `rule(node, has_one_reader)`, unless that gives None."""
        counts = {node: len(readers) for node, readers in self.readers().items()}
        replacements: dict[Node, Node] = {}
        for node in self.nodes():
            node.inputs = [replacements.get(source, source) for source in node.inputs]
            new = None if node.inline else rule(node, lambda other: counts.get(other, 1) == 1)
            if new is not None and new is not node:
                # A node that takes over its reader's place gains that reader's readers.
                counts[new] = counts.get(new, 1) - 1 + counts.get(node, 0)
                replacements[node] = new
        outputs, losses = (
            [replacements.get(n, n) for n in ns] for ns in (self.outputs, self.losses)
        )
        return Graph(self.inputs, outputs, losses)
