"""Following one index, such as a token's position, through reshapes and transposes.

A reshape may merge that index with others into one axis. `shortcuts.py` follows the copies of an
attention head in this way, and `decoding/` the positions of a text.
"""

import math
from typing import NamedTuple

import numpy as np

from kqat.formats.deployed.content import Operator


class Place(NamedTuple):
    """Where an index lies in a tensor: on `axis`, whose entries it counts in runs of `inner`."""

    axis: int
    inner: int = 1


def moved(op: Operator, place: Place, count: int) -> Place | None:
    """Find an index in the result of a RESHAPE or a TRANSPOSE.

    Args:
        op: The operator.
        place: Where the index lies in its operand.
        count: How many values the index has.

    Returns:
        Where it lies in the result, or None if a reshape splits it between two axes.
    """
    x, y = op.tensors[0], op.outputs[0]
    if op.kind == "TRANSPOSE":
        order = (op.tensors[1].array() % len(x.shape)).tolist()
        return place._replace(axis=order.index(place.axis))
    stride = place.inner * math.prod(x.shape[place.axis + 1 :])
    for axis in range(len(y.shape)):
        after, including = math.prod(y.shape[axis + 1 :]), math.prod(y.shape[axis:])
        if stride % after == 0 and including % (stride * count) == 0:
            return Place(axis, stride // after)
    return None


def squeezed_constant(values: np.ndarray) -> np.ndarray:
    """Cut each axis along which an array does not vary to size 1. It broadcasts to the same."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if np.all(values == first) else values
    return values
