"""The layer that only hands a tensor on."""

from collections.abc import Sequence

import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import no_grid
from kqat.layers import reports
from kqat.layers.base import Mode, QuantizedLayer, Signal


class Passthrough(QuantizedLayer):
    """Names an output, takes in an input that has no grid, or lends a tied weight.

    Its first operand is its result. Any others are for Keras: see `reports.py`.
    """

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        source = self.sites[site].program.source(0)
        if source is None:
            return Signal(self.operands(signals, site)[0], no_grid())
        values, grid = signals[source]
        return Signal(compat.with_logits(tf.identity(values), compat.logits_of(values)), grid)

    def report(self, result: tf.Tensor, signals: Sequence[Signal], site: int, mode: Mode) -> None:
        operands = self.operands(signals, site)
        reports.report(self, self.sites[site].attrs, result, operands, mode is Mode.TRAINING)
