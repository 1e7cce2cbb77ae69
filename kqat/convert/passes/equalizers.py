"""Rewrites that multiply each channel by a factor, where no kernel can take that factor.

Equalization rescales channels so that one grid suits them all. A factor usually goes into the
weights next to the tensor. Where it cannot, `search/applying.py` adds these nodes to the graph.
"""

import numpy as np

from kqat.convert.passes.choices import INT16
from kqat.convert.passes.fuse import SCALE
from kqat.convert.passes.overrides import Override, Overrides
from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.ir import Node, constant

# From these values upward, each of these activations returns its input, to 1 part in 30,000.
LINEAR_FROM = {"Gelu": 4.0, "HardSwish": 3.0}
_EXACT_FACTORS = TensorFormat(granularity=Granularity.CHANNEL)  # each factor has its own scale


def storable(factors: np.ndarray) -> np.ndarray:
    """Round positive factors to the nearest that an int16 constant holds exactly.

    The weights that undo the factors then undo them exactly.
    """
    scale = factors.max() / INT16.highest
    return (np.maximum(np.round(factors / scale), 1) * scale).astype(np.float32)


def equalizer(x: Node, factors: np.ndarray, reader: Node, overrides: Overrides) -> Node:
    """Make a node that multiplies `x` by a factor for each channel, in 16 bits.

    Args:
        x: The tensor, with channels last.
        factors: Shape (channels,), as `storable` returns them.
        reader: The node whose layer the new one is named after.
        overrides: Gains the new node's entry.
    """
    node = Node("Mul", [x, constant(factors)], x.shape, scope=reader.scope)
    overrides[node] = Override(result_format=INT16, role="equalizer", notes=("equalized",))
    return node


def split_activation(
    node: Node, before: np.ndarray, after: np.ndarray, overrides: Overrides
) -> None:
    """Rewrite `f(x)` in place as `f(x * before) / after`, in 8-bit operators that lose no channel.

    Only the bend of `f` needs the true values, and all channels span that alike. So one path clamps
    the values to the bend. Another takes the straight part above it, already equalized.

    Args:
        node: An activation that `LINEAR_FROM` lists. It becomes the sum of the two paths.
        before: Shape (channels,). The factors that restore the true values of the operand.
        after: Shape (channels,). What the result is divided by.
        overrides: Must have an entry for `node`. It gains those of the new nodes.
    """
    x, knee = node.inputs[0], LINEAR_FROM[node.op]

    def scaled(role: str, source: Node, *weights: np.ndarray, clamp: Clamp = NO_CLAMP) -> Node:
        operands, attrs = [source, *map(constant, weights)], dict(SCALE)
        scale = Node("Linear", operands, x.shape, attrs=attrs, scope=node.scope, clamp=clamp)
        overrides[scale] = Override(_EXACT_FACTORS, role=role)
        return scale

    bend = node.but(inputs=[scaled("bend", x, before, clamp=(None, knee))])
    overrides[bend] = Override(result_format=overrides[node].result_format)
    node.op, node.attrs, overrides[node].role = "AddV2", {}, "whole"
    node.inputs = [
        scaled("bent", bend, 1 / after),
        scaled("straight", x, before / after, -knee / after, clamp=(0.0, None)),
    ]
