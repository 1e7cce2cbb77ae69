"""How an activation's range follows the data, one update a training step."""

from typing import NamedTuple

import tensorflow as tf

from kqat.numerics.grid import MIN_ACTIVATION_SCALE, Codes, Grid, grid_over

# A range is the mean of the batches seen, until it averages over about this many.
HORIZON = 100.0
# A batch this many times wider shows that the range belongs to another regime, as when a model
# that was calibrated untrained first runs with live BN.
_STALE = 16.0


class RangeState(NamedTuple):
    """The fields of the one variable that a range keeps. Their order is part of the file format."""

    low: tf.Tensor = 0.0
    high: tf.Tensor = 0.0
    batches: tf.Tensor = 0.0  # the weight of the evidence so far; 0 until data is seen
    steps: tf.Tensor = 0.0
    # The share of a batch's extremes that calibration kept. Training goes on keeping that share.
    kept_low: tf.Tensor = 1.0
    kept_high: tf.Tensor = 1.0
    # A shared grid gathers its calls here, and commits them after the last.
    pending_low: tf.Tensor = 0.0
    pending_high: tf.Tensor = 0.0
    pending_calls: tf.Tensor = 0.0

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "RangeState":
        return cls(*tf.unstack(packed, len(cls._fields)))


def current_grid(
    packed: tf.Tensor,
    floor: tf.Tensor | float,
    log_stretch: tf.Tensor | None,
    codes: Codes,
    margin: float,
    delay: int,
) -> tf.Tensor:
    """The packed grid of a range. It is active once it has seen data and `delay` steps."""
    state = RangeState.unpack(packed)
    low, high = state.low, state.high
    if log_stretch is not None:
        low, high = tf.unstack(tf.stack([low, high]) * tf.exp(log_stretch))
    grid = grid_over(low - margin, high, codes, tf.maximum(floor, MIN_ACTIVATION_SCALE))
    active = tf.cast((state.batches > 0) & (state.steps >= delay), tf.float32)
    return Grid(grid.scale, grid.low, grid.high, active).packed()


def advance(
    packed: tf.Tensor,
    extremes: tf.Tensor,
    calls_per_step: int,
    freeze_at: int | None,
    first_batch_only: bool,
) -> tf.Tensor:
    """The state after one call. `extremes` has a row of (least, greatest) for each replica."""
    state = RangeState.unpack(packed)
    # NaN marks the whole step as bad, whatever `minimum` makes of it on this device.
    is_clean = tf.reduce_all(tf.math.is_finite(extremes)) & tf.math.is_finite(state.pending_low)
    taint = tf.where(is_clean, 0.0, float("nan"))
    low = tf.minimum(state.pending_low, tf.reduce_min(extremes)) + taint
    high = tf.maximum(state.pending_high, tf.reduce_max(extremes)) + taint
    gathering = state._replace(
        pending_low=low, pending_high=high, pending_calls=state.pending_calls + 1
    )

    moves = tf.math.is_finite(high - low)
    if freeze_at is not None:
        moves &= (state.steps < freeze_at) | tf.equal(state.batches, 0)
    if first_batch_only:
        moves &= tf.equal(state.batches, 0)
    width, known = high * state.kept_high - low * state.kept_low, state.high - state.low
    was_outlier = tf.equal(state.batches, 1) & (width > 0) & (width * _STALE < known)
    restarts = moves & ((width > known * _STALE) | was_outlier)
    batches = tf.where(restarts, 1.0, tf.minimum(state.batches + 1, HORIZON))

    def moved(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        return tf.where(moves, old * (1 - 1 / batches) + new / batches, old)

    committed = state._replace(
        low=moved(state.low, low * state.kept_low),
        high=moved(state.high, high * state.kept_high),
        batches=tf.where(moves, batches, state.batches),
        steps=state.steps + 1,
        pending_low=0.0,
        pending_high=0.0,
        pending_calls=0.0,
    )
    is_last = gathering.pending_calls >= calls_per_step
    return tf.where(is_last, tf.stack(list(committed)), tf.stack(list(gathering)))
