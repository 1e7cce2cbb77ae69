"""The layer that only hands a tensor on, and tells Keras of losses, metrics and masks.

A quantized model has one at each output. Its first operand is the output, and its site's attributes
say what the other operands are:

    losses: The positions of the losses.
    updates: The calls of its metrics' `update_state`. Each names the metric, and has the arguments
        as a template. If it has the key "training", it is made only for that value of the flag.
    mask: The position of the output's mask.
"""

from collections.abc import Sequence

import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import no_grid
from kqat.core.numerics.xla import Tensors
from kqat.layers.base import Mode, QuantizedLayer, Signal
from kqat.layers.kept import fill


class Passthrough(QuantizedLayer):
    """Names an output, takes in an input that has no grid, or lends a tied weight to other layers.

    Its result is its first operand.
    """

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        source = self.sites[site].program.source(0)
        if source is None:
            return Signal(self.operands(signals, site)[0], no_grid())
        values, grid = signals[source]
        return Signal(compat.with_logits(tf.identity(values), compat.logits_of(values)), grid)

    def report(self, result: tf.Tensor, signals: Sequence[Signal], site: int, mode: Mode) -> None:
        report_to_keras(self, site, result, self.operands(signals, site), mode is Mode.TRAINING)


def report_to_keras(
    layer: QuantizedLayer, site: int, output: tf.Tensor, operands: Tensors, training: bool
) -> None:
    """Add the site's losses to `layer`, update its metrics, and attach the mask to `output`."""
    attrs = layer.sites[site].attrs
    # Up to format 5, there were only losses.
    for position in attrs.get("losses", range(1, len(operands))):
        layer.add_loss(operands[position])
    for update in attrs.get("updates", ()):
        if update.get("training", training) == training:
            metric = compat.held_metrics(layer)[update["metric"]]
            metric.update_state(*fill(update["args"], operands), **fill(update["kwargs"], operands))
    if "mask" in attrs:
        compat.set_mask(output, operands[attrs["mask"]])
