"""The unit and the tolerance in which `verify` measures a dynamic product.

Its result is a float, and has no quantization step of its own. But round-off can tip an input to
the neighbouring code, so a step here is the most that one input code adds to a result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.numerics.dynamic import row_steps
from kqat.layers import LayerCall, Signal

# Two roundings of one input differ by 0.41 of a step, on the root-mean-square. A symmetric grid may
# be twice as coarse, which makes that 0.65. This allows six such deviations.
_STEPS_A_NORM = 4
_ROUND_OFF = 1e-4  # of a quotient of up to 255, in float32


def room_of(call: LayerCall, signals: Sequence[Signal]) -> tuple[float, Any]:
    """Compute how far a call's results may be off on these inputs. Both are 0 if it rounds none.

    Returns:
        The size of a step. And for each result, what the inputs add that lie halfway between two
        codes. A runtime may send those either way, and rows of a 4-bit table have many.
    """
    if not call.site.row_axes:
        return 0.0, 0.0
    x = tf.cast(call.layer.operands(signals, call.site_index)[0], tf.float32)
    sizes = tf.abs(call.layer.deployed_weights(signals, call.site_index).kernel)
    steps = row_steps(x, call.site.row_axes)
    is_tie = tf.abs(tf.math.divide_no_nan(x, steps) % 1 - 0.5) < _ROUND_OFF
    from_ties = call.layer.linear(tf.where(is_tie, steps, 0.0), sizes)
    return float(np.max(steps) * np.max(sizes)), from_ties.numpy()


def steps_of_other_rounding(call: LayerCall, signals: Sequence[Signal]) -> int:
    """Compute how many steps a result may move if the input is rounded on another 8-bit grid.

    The inputs' errors are independent, so their sum grows with the norm of a kernel's column.
    """
    kernel = call.layer.deployed_weights(signals, call.site_index).kernel
    matrix = call.layer.linear.as_matrix(kernel).numpy()
    norm = np.linalg.norm(matrix, axis=0).max() / np.abs(matrix).max(initial=1e-30)
    return math.ceil(_STEPS_A_NORM * norm)
