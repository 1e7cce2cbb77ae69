"""The nodes that put a factor on each channel, where no kernel can take it."""

import dataclasses

import numpy as np

from kqat.core.numerics.grid import NO_CLAMP, WIDE, Clamp
from kqat.core.numerics.linear import Linear
from kqat.ir.node import Node, constant

# From these inputs on, each of these activations gives its input, to 1 part in 30,000.
LINEAR_FROM = {"Gelu": 4.0, "HardSwish": 3.0}
_HIGHEST = 2 ** (WIDE - 1) - 1


def storable(factors: np.ndarray) -> np.ndarray:
    """The nearest factors that a 16-bit constant holds exactly, so that they can be undone."""
    scale = factors.max() / _HIGHEST
    return (np.maximum(np.round(factors / scale), 1) * scale).astype(np.float32)


def equalizer(x: Node, factors: np.ndarray, reader: Node) -> Node:
    """`x` times `storable` factors, in 16 bits. It belongs to the layer of `reader`."""
    operands = [x, constant(factors)]
    return Node("Mul", operands, x.shape, scope=reader.scope, bits=WIDE, role="equalizer")


def split_activation(node: Node, before: np.ndarray, after: np.ndarray) -> None:
    """Respell `f(x)` as `f(x * before) / after`, with 8-bit operators that lose no channel.

    Only the bend of `f` needs the true values, and all channels span that alike. So one path
    clamps them to the bend, and another takes the straight part above it, already equalized.
    """
    x, knee = node.inputs[0], LINEAR_FROM[node.op]

    def scaled(role: str, source: Node, *weights: np.ndarray, clamp: Clamp = NO_CLAMP) -> Node:
        operands, attrs = [source, *map(constant, weights)], dataclasses.asdict(Linear("scale"))
        return Node(
            "Linear", operands, x.shape, attrs=attrs, scope=node.scope, clamp=clamp, role=role
        )

    bend = node.but(inputs=[scaled("bend", x, before, clamp=(None, knee))], notes=())
    node.op, node.attrs, node.role = "AddV2", {}, "whole"
    node.inputs = [
        scaled("bent", bend, 1 / after),
        scaled("straight", x, before / after, -knee / after, clamp=(0.0, None)),
    ]
