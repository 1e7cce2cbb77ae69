"""What a model tells Keras beside its outputs: losses, metrics, and each output's mask.

The layer at each output does so. Its first operand is the output, and its site's attributes say
what the others are:

    losses   The positions of the losses.
    updates  The calls of its metrics' `update_state`: which metric, the arguments as a template,
             and under "training" the only value of that flag for which it is made, if any.
    mask     The position of the output's mask.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from kqat.core import compat
from kqat.layers.kept import fill


def report(
    layer: compat.Layer,
    attrs: Mapping[str, Any],
    output: tf.Tensor,
    operands: Sequence[tf.Tensor],
    training: bool,
) -> None:
    """Add the losses to `layer`, update its metrics, and attach the mask to `output`."""
    # Up to format 5, there were only losses.
    for position in attrs.get("losses", range(1, len(operands))):
        layer.add_loss(operands[position])
    for update in attrs.get("updates", ()):
        if update.get("training", training) == training:
            metric = compat.held_metrics(layer)[update["metric"]]
            metric.update_state(*fill(update["args"], operands), **fill(update["kwargs"], operands))
    if "mask" in attrs:
        compat.set_mask(output, operands[attrs["mask"]])
