"""The layer for every operator without a kernel, such as an addition, a pool or a softmax.

One class serves them all. It reads from the operator's entry in `ir.ops` how to compute it, and
from its site where the result's grid comes from.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics import grid as grids
from kqat.core.numerics.activations import activate
from kqat.core.numerics.blocks import round_table, snap_table
from kqat.core.numerics.grid import Flag, Grid, choose, fake_quant, no_grid, straight_through
from kqat.core.numerics.row_scales import RowScaled, round_rows
from kqat.core.numerics.xla import run_pointwise
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.ir import Placement, apply
from kqat.layers.activation_grid import Epilogue, apply_epilogue
from kqat.layers.base import Mode, QuantizedLayer, Signal
from kqat.layers.kernel_quantizer import IntegerWeights
from kqat.layers.site import Site


class QuantizedOperator(QuantizedLayer):
    """An operator of `ir.ops`, with the clamp and the rounding that follow it."""

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        spec, op = self.sites[site], self.sites[site].record
        if spec.placement is Placement.NONE:
            signals = [_exactly_on_grid(x) for x in signals] if mode is Mode.DEPLOYED else signals
            attrs = spec.attrs_for(mode is Mode.TRAINING)
            return Signal(apply(spec.op, self.operands(signals, site), attrs), no_grid())
        if spec.is_float:
            return Signal(self._in_float(signals, site, mode), no_grid())
        may_hit_poles = op.has_poles and mode.learns
        if may_hit_poles:
            signals = [s._replace(values=_finite_gradient(s.values)) for s in signals]
        operands = self.rounded_operands(signals, site, mode)
        z = self.compute(operands, site, mode)
        z = _within_finite_values(z) if may_hit_poles else z
        data = [operands[position] for position in op.data.among(operands)]
        if op.bounded and mode is not Mode.FLOAT:
            step = Grid.unpack(data[0].grid).active_scale
            sets_range = mode in (Mode.TRAINING, Mode.CALIBRATING)
            z = op.bounded(z, tf.cast(data[0].values, z.dtype), step, sets_range, **spec.attrs)
        if spec.only_observes and mode is not Mode.FLOAT:
            observed = Grid.unpack(apply_epilogue(self.grid_at(site), z, mode)[0].grid)
            return Signal(z, observed._replace(active=0.0).packed())
        if spec.placement in (Placement.FREE, Placement.FIXED):
            epilogue = Epilogue(spec.clamp, _least_scale(spec, data))
            result = apply_epilogue(self.grid_at(site), z, mode, epilogue)[0]
            if op.exposes_logits:
                compat.with_logits(result.values, tf.cast(data[0].values, tf.float32))
            return result
        grid = data[0].grid
        if op.rounds and mode.learns:
            z = activate(z, grid).values
        elif op.rounds and mode is Mode.DEPLOYED:
            z = fake_quant(z, Grid.unpack(grid), _result_format(spec))
        return Signal(z, grid)

    def _in_float(self, signals: Sequence[Signal], site: int, mode: Mode) -> tf.Tensor:
        """Compute an operator of a dynamic layer. Only an embedding table is rounded."""
        spec = self.sites[site]
        operands = [Signal(x, no_grid()) for x in self.operands(signals, site)]
        z = grids.clamped(self.compute(operands, site, mode), spec.clamp)
        if spec.table_format and mode is not Mode.FLOAT:
            z = choose(self._is_rounding(site, mode), snap_table(z, spec.table_format), z)
        if spec.record.exposes_logits:
            compat.with_logits(z, tf.cast(operands[0].values, tf.float32))
        return z

    def _is_rounding(self, site: int, mode: Mode) -> Flag:
        """Whether weights are rounded. In training, this counts a call toward the delay."""
        step = self.count_step() if mode is Mode.TRAINING else None
        return (mode is not Mode.FLOAT) if step is None else (step >= self.sites[site].delay)

    def rounded_operands(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        """Compute every operand with its grid, and round the weights and constants among the data.

        The arguments are those of `forward`. In training, this counts a call toward the delay. An
        operand that is not rounded, such as a shape, gets an inactive grid.
        """
        spec = self.sites[site]
        operands = self.operands(signals, site)
        has_data = spec.placement is not Placement.NONE
        data = spec.record.data.among(operands) if has_data else ()
        rounding = self._is_rounding(site, mode)
        result = []
        for index, values in enumerate(operands):
            if index == 0 and spec.table_bits:
                result.append(_round_table(values, constant_format(spec), rounding, mode))
            elif index == 0 and spec.table_format and mode is not Mode.FLOAT:
                result.append(Signal(snap_table(values, spec.table_format), no_grid()))
            elif index in spec.constants and index in data:
                result.append(_round_constant(values, constant_format(spec), rounding, mode))
            else:
                source = spec.program.source(index)
                result.append(Signal(values, no_grid() if source is None else signals[source].grid))
        return result

    def table(self, signals: Sequence[Signal], site: int) -> RowScaled:
        """Round the table of an embedding that has `table_bits`, given the call's inputs."""
        return round_rows(self.operands(signals, site)[0], constant_format(self.sites[site]).bits)

    def float_table(self, signals: Sequence[Signal], site: int) -> IntegerWeights:
        """Round the table of an embedding that has a `table_format`, given the call's inputs."""
        table, form = self.operands(signals, site)[0], constant_format(self.sites[site])
        codes, scales = round_table(table, form)
        integers, scale = codes.numpy().astype(np.int8).reshape(table.shape), scales.numpy()[..., 0]
        zeros, no_bias = np.zeros(scale.shape, np.int32), np.array([], np.float32)
        return IntegerWeights(integers, scale, zeros, form.bits, no_bias, no_bias)

    def compute(self, operands: Sequence[Signal], site: int, mode: Mode) -> tf.Tensor:
        """Compute the result from the `rounded_operands`, before the clamp and the grid."""
        spec, dtype = self.sites[site], self.working_dtype(mode)
        values = [x.values for x in operands]
        if spec.record.inverts_variance:
            # Rounding loses the epsilon that kept a variance from zero.
            step = Grid.unpack(operands[0].grid).active_scale
            values = [tf.maximum(tf.cast(values[0], tf.float32), step / 2)]
        values = [tf.cast(x, dtype) if x.dtype.is_floating else x for x in values]
        if mode.learns and spec.record.is_compound and spec.record.evaluate:
            return run_pointwise(spec.record.evaluate, *values, **spec.attrs)

        def evaluate(*tensors: tf.Tensor) -> tf.Tensor:
            return apply(spec.op, tensors, spec.attrs)

        rewrite = spec.record.in_training if mode.learns else None
        return tf.cast(rewrite(evaluate, *values) if rewrite else evaluate(*values), dtype)


def _exactly_on_grid(signal: Signal) -> Signal:
    """Put values exactly on their grid, for an operator whose result is not real.

    FakeQuant may be off in the last place, which a threshold or a cast would turn into a whole 1.
    """
    if signal.values.dtype != tf.float32:
        return signal
    grid = Grid.unpack(signal.grid)
    values = choose(grid.active > 0, grids.snap(signal.values, grid), signal.values)
    return signal._replace(values=values)


# Rounding puts values on exactly 0, where a root has no slope and a logarithm no value.
@tf.custom_gradient
def _finite_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    return tf.identity(x), _finite_part


def _within_finite_values(z: tf.Tensor) -> tf.Tensor:
    """Replace infinities by the tensor's finite extremes."""
    finite = tf.stop_gradient(_finite_part(z))
    return tf.clip_by_value(z, tf.reduce_min(finite), tf.reduce_max(finite))


def _finite_part(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), x, tf.zeros_like(x))


def _result_format(spec: Site) -> TensorFormat:
    assert spec.format is not None
    return spec.format


def constant_format(spec: Site) -> TensorFormat:
    """Say how the constant operands at this site are held.

    An embedding table has a width of its own. Any other constant is stored in the type of the
    activations that it meets.
    """
    if spec.table_format:
        return spec.table_format
    if spec.table_bits:
        return TensorFormat(spec.table_bits, True, True, Granularity.ROW)
    if spec.placement is Placement.DERIVED:
        return _result_format(spec)
    return TensorFormat(16, symmetric=True) if _result_format(spec).bits > 8 else TensorFormat(8)


def _round_constant(x: tf.Tensor, form: TensorFormat, rounding: Flag, mode: Mode) -> Signal:
    """Round a constant operand on a grid that spans its own extremes."""
    fixed = tf.stop_gradient(x)
    floor = grids.MIN_ACTIVATION_SCALE / 2 ** max(form.bits - 8, 0)
    grid = grids.grid_over(tf.reduce_min(fixed), tf.reduce_max(fixed), form, floor)
    if mode is Mode.DEPLOYED:
        return Signal(fake_quant(x, grid, form), grid.packed())
    values = choose(rounding, straight_through(grids.snap(fixed, grid), x), x)
    is_active = tf.cast(rounding, tf.float32) if mode.learns else 0.0
    return Signal(values, grid._replace(active=is_active).packed())


def _round_table(table: tf.Tensor, form: TensorFormat, rounding: Flag, mode: Mode) -> Signal:
    """Round an embedding table. Its grid is that of the products of a code and a row's scale."""
    if mode is Mode.FLOAT:
        return Signal(table, no_grid())
    rows = round_rows(table, form.bits)
    values = choose(rounding, straight_through(rows.values, table), table)
    return Signal(values, Grid(rows.unit, 0.0, 0.0).packed())


def _least_scale(spec: Site, data: Sequence[Signal]) -> tf.Tensor | float:
    """Compute the least scale to which the integer kernel can rescale these operands."""
    multiplier = "first" if spec.table_bits else spec.record.multiplier
    if multiplier is None:
        return 0.0
    scales = [Grid.unpack(operand.grid).active_scale for operand in data]
    if multiplier == "first":
        return scales[0] / grids.MAX_MULTIPLIER
    combine = tf.multiply if multiplier == "product" else tf.maximum
    return functools.reduce(combine, scales) / grids.MAX_MULTIPLIER
