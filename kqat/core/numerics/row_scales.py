"""Rounding an embedding table with a scale for each row.

Each row's scale is a whole multiple of one unit. A file can therefore look up a row's codes and its
multiple, and multiply the two in integers.
"""

from typing import NamedTuple

import tensorflow as tf

from kqat.core.numerics.grid import MIN_ACTIVATION_SCALE, round_half_up
from kqat.core.tensor_format import TensorFormat

_MOST_MULTIPLES = 255  # so that a row's scale takes one byte


class RowScaled(NamedTuple):
    """A rounded table.

    Attributes:
        codes: Symmetric codes, held as floats, of shape [rows, width].
        multiples: Each row's scale in units, from 1 to 255, of shape [rows, 1].
        unit: The scalar unit of all the scales.
    """

    codes: tf.Tensor
    multiples: tf.Tensor
    unit: tf.Tensor

    @property
    def scales(self) -> tf.Tensor:
        """Each row's scale, of shape [rows, 1]."""
        return self.multiples * self.unit

    @property
    def values(self) -> tf.Tensor:
        """The real values that the codes stand for."""
        return self.codes * self.scales


def round_rows(table: tf.Tensor, bits: int) -> RowScaled:
    """Round a table [rows, width] to symmetric codes, on the finest scales that clip nothing.

    The codes have `bits` bits. No gradient passes.
    """
    table, form = tf.stop_gradient(tf.cast(table, tf.float32)), TensorFormat(bits)
    multiples, unit = row_scales(tf.reduce_max(tf.abs(table), 1, keepdims=True), form)
    return RowScaled(round_half_up(table / (multiples * unit)), multiples, unit)


def row_scales(extremes: tf.Tensor, form: TensorFormat) -> tuple[tf.Tensor, tf.Tensor]:
    """Choose the scales of rows with these greatest magnitudes.

    Returns:
        Each row's multiple, in the shape of `extremes`, and the unit of them all.
    """
    needed = extremes / form.highest
    unit = tf.maximum(tf.reduce_max(needed) / _MOST_MULTIPLES, MIN_ACTIVATION_SCALE)
    return tf.clip_by_value(tf.math.ceil(needed / unit), 1, _MOST_MULTIPLES), unit
