"""The layer for every operator without a kernel."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.activations import activate
from kqat.core.numerics.grid import (
    MAX_MULTIPLIER,
    MIN_ACTIVATION_SCALE,
    Grid,
    choose,
    fake_quant,
    grid_over,
    no_grid,
    snap,
    straight_through,
)
from kqat.core.numerics.row_scales import RowScaled, round_rows
from kqat.core.numerics.xla import run_pointwise
from kqat.core.tensor_format import TensorFormat
from kqat.ir.ops import Placement
from kqat.ir.program import apply
from kqat.layers.activation_grid import finish
from kqat.layers.base import Mode, QuantizedLayer, Signal, Site


class QuantizedOperator(QuantizedLayer):
    """An operator of `ir/ops.py`, with the clamp that follows it."""

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        spec, op = self.sites[site], self.sites[site].record
        if spec.placement is Placement.NONE:
            signals = [_exactly_on_grid(x) for x in signals] if mode is Mode.DEPLOYED else signals
            draws = op.draws and mode is Mode.TRAINING and spec.follows_training
            attrs = {**spec.attrs, "draws": True} if draws else spec.attrs
            return Signal(apply(spec.op, self.operands(signals, site), attrs), no_grid())
        may_hit_poles = op.has_poles and mode.learns
        if may_hit_poles:
            signals = [s._replace(values=_finite_gradient(s.values)) for s in signals]
        operands = self.rounded_operands(signals, site, mode)
        z = self.compute(operands, site, mode)
        z = _within_finite_values(z) if may_hit_poles else z
        data = [operands[position] for position in op.data.among(operands)]
        if op.bounded and mode is not Mode.FLOAT:
            grid = Grid.unpack(data[0].grid)
            step, sets_range = grid.scale * grid.active, mode in (Mode.TRAINING, Mode.CALIBRATING)
            z = op.bounded(z, tf.cast(data[0].values, z.dtype), step, sets_range, **spec.attrs)
        if spec.only_observes and mode is not Mode.FLOAT:
            observed = Grid.unpack(finish(self.grid_at(site), z, mode)[0].grid)
            return Signal(z, observed._replace(active=0.0).packed())
        if spec.placement in (Placement.FREE, Placement.FIXED):
            result = finish(self.grid_at(site), z, mode, _floor(spec, data), spec.clamp)[0]
            if op.notes_logits:
                compat.with_logits(result.values, tf.cast(data[0].values, tf.float32))
            return result
        grid = data[0].grid
        if op.rounds and mode.learns:
            z = activate(z, grid).values
        elif op.rounds and mode is Mode.DEPLOYED:
            z = fake_quant(z, Grid.unpack(grid), _format(spec))
        return Signal(z, grid)

    def rounded_operands(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        """Every operand with its grid. Weights and constants among the data are rounded here."""
        spec = self.sites[site]
        operands = self.operands(signals, site)
        has_data = spec.placement is not Placement.NONE
        data = spec.record.data.among(operands) if has_data else ()
        step = self.count_step() if mode is Mode.TRAINING else None
        rounding = (mode is not Mode.FLOAT) if step is None else (step >= spec.delay)
        result = []
        for index, values in enumerate(operands):
            if index == 0 and spec.table_bits:
                result.append(_round_table(values, spec.table_bits, rounding, mode))
            elif index in spec.constants and index in data:
                result.append(_round_constant(values, constant_format(spec), rounding, mode))
            else:
                source = spec.program.source(index)
                result.append(Signal(values, no_grid() if source is None else signals[source].grid))
        return result

    def table(self, signals: Sequence[Signal], site: int) -> RowScaled:
        """The codes and the scales of an embedding that has `table_bits`."""
        return round_rows(self.operands(signals, site)[0], constant_format(self.sites[site]).bits)

    def compute(self, operands: Sequence[Signal], site: int, mode: Mode) -> tf.Tensor:
        """The operator's result, before its clamp and its grid."""
        spec, dtype = self.sites[site], self.working_dtype(mode)
        values = [x.values for x in operands]
        if spec.record.inverts_variance:
            # Rounding loses the epsilon that kept a variance from zero.
            grid = Grid.unpack(operands[0].grid)
            values = [tf.maximum(tf.cast(values[0], tf.float32), grid.scale * grid.active / 2)]
        values = [tf.cast(x, dtype) if x.dtype.is_floating else x for x in values]
        if mode.learns and spec.record.is_compound and spec.record.evaluate:
            return run_pointwise(spec.record.evaluate, *values, **spec.attrs)

        def evaluate(*tensors: tf.Tensor) -> tf.Tensor:
            return apply(spec.op, tensors, spec.attrs)

        respelled = spec.record.in_training if mode.learns else None
        return tf.cast(respelled(evaluate, *values) if respelled else evaluate(*values), dtype)


def _exactly_on_grid(signal: Signal) -> Signal:
    """FakeQuant may be off in the last place, which a threshold or a cast would make a whole 1."""
    if signal.values.dtype != tf.float32:
        return signal
    grid = Grid.unpack(signal.grid)
    return signal._replace(values=choose(grid.active > 0, snap(signal.values, grid), signal.values))


# Rounding puts values on exactly 0, where a root has no slope and a logarithm no value.
@tf.custom_gradient
def _finite_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    return tf.identity(x), _finite_part


def _within_finite_values(z: tf.Tensor) -> tf.Tensor:
    finite = tf.stop_gradient(_finite_part(z))
    return tf.clip_by_value(z, tf.reduce_min(finite), tf.reduce_max(finite))


def _finite_part(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), x, tf.zeros_like(x))


def _format(spec: Site) -> TensorFormat:
    assert spec.format is not None
    return spec.format


def constant_format(spec: Site) -> TensorFormat:
    """A constant is stored in the type of the activations that it meets."""
    if spec.table_bits:
        return TensorFormat(spec.table_bits, symmetric=True, narrow=True)
    if spec.placement is Placement.DERIVED:
        return _format(spec)
    return TensorFormat(16, symmetric=True) if _format(spec).bits > 8 else TensorFormat(8)


def _round_constant(
    x: tf.Tensor, form: TensorFormat, rounding: tf.Tensor | bool, mode: Mode
) -> Signal:
    fixed = tf.stop_gradient(x)
    floor = MIN_ACTIVATION_SCALE / 2 ** max(form.bits - 8, 0)
    grid = grid_over(tf.reduce_min(fixed), tf.reduce_max(fixed), form, floor)
    if mode is Mode.DEPLOYED:
        return Signal(fake_quant(x, grid, form), grid.packed())
    values = choose(rounding, straight_through(snap(fixed, grid), x), x)
    is_active = tf.cast(rounding, tf.float32) if mode.learns else 0.0
    return Signal(values, grid._replace(active=is_active).packed())


def _round_table(table: tf.Tensor, bits: int, rounding: tf.Tensor | bool, mode: Mode) -> Signal:
    """Its grid is that of the products of a code and a row's scale."""
    if mode is Mode.FLOAT:
        return Signal(table, no_grid())
    rows = round_rows(table, bits)
    values = choose(rounding, straight_through(rows.values, table), table)
    return Signal(values, Grid(rows.unit, 0.0, 0.0).packed())


def _floor(spec: Site, data: Sequence[Signal]) -> tf.Tensor | float:
    """The least scale to which the integer kernel can rescale these operands."""
    multiplier = "first" if spec.table_bits else spec.record.multiplier
    if multiplier is None:
        return 0.0
    grids = [Grid.unpack(operand.grid) for operand in data]
    scales = [grid.scale * grid.active for grid in grids]
    if multiplier == "first":
        return scales[0] / MAX_MULTIPLIER
    combine = tf.multiply if multiplier == "product" else tf.maximum
    return functools.reduce(combine, scales) / MAX_MULTIPLIER
