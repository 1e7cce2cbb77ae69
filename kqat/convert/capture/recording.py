"""The TensorFlow graph that a trace builds, and the kqat operators that are recorded in it.

A TensorFlow graph cannot hold kqat's own operators, such as "Linear" or "BatchNorm". Each is
therefore represented by a placeholder, and described in a `Leaf` beside the graph. Recorders and
expansions write leaves, and `reader.py` turns each into a node.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.linear import Linear
from kqat.ir import Node, constant


class Leaf(NamedTuple):
    """A kqat operator that a placeholder of the graph stands for.

    Attributes:
        op: The operator's name, as in `ir/ops.py`.
        inputs: The tensors that it reads.
        fields: Values for the other fields of its `ir.Node`, such as `attrs` and `payload`.
    """

    op: str
    inputs: list[tf.Tensor]
    fields: dict[str, Any]


class Recording:
    """A TensorFlow graph that never runs, together with its leaves.

    Attributes:
        graph: The graph. It must be the default graph while anything is recorded.
        leaves: The leaves, by the name of the placeholder that stands for each.
        nodes: By name, each tensor that `reader.py` has read.
        loop_numbers: A counter that gives each recurrence a number of its own.
    """

    def __init__(self) -> None:
        self.graph = compat.ScratchGraph("capture")
        self.leaves: dict[str, Leaf] = {}
        self.nodes: dict[str, Node] = {}
        self.loop_numbers = itertools.count()

    def node(self, tensor: tf.Tensor) -> Node:
        """Return the node of a tensor that has been read, or that is eager."""
        if not tf.is_symbolic_tensor(tensor):
            return constant(tensor.numpy())
        return self.nodes[tensor.name]

    def value(self, tensor: tf.Tensor) -> np.ndarray | None:
        """Return the value of a tensor that has been read, or None if it is not a constant."""
        node = self.node(tensor)
        return node.payload if node.op == "Const" else None

    def record(
        self, op: str, inputs: Sequence[Any], shape: Any, dtype: Any = None, **fields: Any
    ) -> tf.Tensor:
        """Record one of kqat's operators as a leaf.

        Args:
            op: The operator's name.
            inputs: Its operands, as tensors, variables or arrays.
            shape: The shape of its result, with None for open sizes.
            dtype: The type of its result. None means that of the first operand.
            **fields: Further fields of the node. `follows_training` takes the `training` flag of
                the recorded call. `flatten.py` compares that between the two traces.

        Returns:
            A placeholder for the result, which the model's code can use like any other tensor.
        """
        tensors = [tf.convert_to_tensor(value) for value in inputs]
        result = placeholder(shape, dtype or tensors[0].dtype)
        self.leaves[result.op.name] = Leaf(op, tensors, {"follows_training": False, **fields})
        return result

    def linear(self, linear: Linear, operands: list[Any], shape: Any, **fields: Any) -> tf.Tensor:
        """Record a matrix product or a channels-last convolution, whose result has `shape`.

        The operands are the input, the kernel, and perhaps a bias. `fields` are as for `record`.
        """
        return self.record("Linear", operands, shape, attrs=dataclasses.asdict(linear), **fields)

    def refuse(self, reason: str, inputs: list[Any], shape: Any, dtype: Any = None) -> tf.Tensor:
        """Record something that has no integer form, and return a placeholder for its result.

        The trace goes on, so that one error can later name every such layer. `reason` completes a
        sentence whose subject is the layer.
        """
        return self.record("Refused", inputs, shape, dtype, attrs={"reason": reason})


def placeholder(shape: Any, dtype: Any) -> tf.Tensor:
    """Add a placeholder to the default graph."""
    return tf.raw_ops.Placeholder(dtype=dtype, shape=tf.TensorShape(shape))
