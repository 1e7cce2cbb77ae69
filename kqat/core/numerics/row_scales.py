"""Rounding an embedding table with a scale for each row."""

from typing import NamedTuple

import tensorflow as tf

from kqat.core.numerics.grid import MIN_ACTIVATION_SCALE, round_half_up
from kqat.core.tensor_format import TensorFormat

_MOST_MULTIPLES = 255  # so that a row's scale takes one byte


class RowScaled(NamedTuple):
    """A table's codes. Each row's scale is its own whole multiple of one unit."""

    codes: tf.Tensor
    multiples: tf.Tensor
    unit: tf.Tensor

    @property
    def scales(self) -> tf.Tensor:
        return self.multiples * self.unit

    @property
    def values(self) -> tf.Tensor:
        return self.codes * self.scales


def round_rows(table: tf.Tensor, bits: int) -> RowScaled:
    """Symmetric codes of this width, on the finest scales that clip nothing."""
    table, form = tf.stop_gradient(tf.cast(table, tf.float32)), TensorFormat(bits)
    multiples, unit = row_scales(tf.reduce_max(tf.abs(table), 1, keepdims=True), form)
    return RowScaled(round_half_up(table / (multiples * unit)), multiples, unit)


def row_scales(extremes: tf.Tensor, form: TensorFormat) -> tuple[tf.Tensor, tf.Tensor]:
    """For rows with these greatest magnitudes: each one's multiple, and the unit of them all."""
    needed = extremes / form.highest
    unit = tf.maximum(tf.reduce_max(needed) / _MOST_MULTIPLES, MIN_ACTIVATION_SCALE)
    return tf.clip_by_value(tf.math.ceil(needed / unit), 1, _MOST_MULTIPLES), unit
