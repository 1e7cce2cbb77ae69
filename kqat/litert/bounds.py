"""How far LiteRT's kernels may be from exact arithmetic. `benchmarks/kernel_error.py` shows it."""

import math

import numpy as np

from kqat.litert.graph import Operator

_COORDINATE_STEPS = 1024  # the integer resize holds its scale factors in ten binary places


def allowed_steps(operator: Operator) -> int:
    """One, for the last rounding, unless the kernel is itself an approximation."""
    x, y = operator.tensors[0], operator.outputs[0]
    if operator.kind == "SOFTMAX" and y.dtype == "int16":
        # Its table of exponentials ends at exp(-10), which every class then adds to the sum.
        return 2 * y.shape[-1] + 16
    if operator.kind == "TANH" and y.dtype == "int16":
        return 4
    if operator.kind == "RESIZE_BILINEAR" and not y.is_float:
        sizes = zip(x.shape[1:3], y.shape[1:3], strict=True)
        drifting = sum(new for old, new in sizes if old * _COORDINATE_STEPS % (2 * new))
        return 1 + math.ceil(np.iinfo(y.dtype).max * drifting / _COORDINATE_STEPS)
    return 1
