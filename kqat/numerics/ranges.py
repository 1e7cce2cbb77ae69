"""How an activation's range follows the data, one update a training step."""

from typing import NamedTuple

import tensorflow as tf

from kqat.numerics.grid import MIN_ACTIVATION_SCALE, Codes, Grid, grid_over

# A range is the mean of the batches seen, until it averages over about this many.
HORIZON = 100.0
# The evidence of a range that serves inference, but that the first training batch replaces.
PROVISIONAL = 0.5
# A batch that needs a range this many times as wide surprises it.
_SURPRISING = 1.25
# So many surprising batches in a row may be outliers. The next divides the range's evidence by
# _DOUBT, the one after that by its square, and so on. With no evidence left, a range starts again.
_OUTLIERS = 2
_DOUBT = 5.0
# A range that rests on a batch or two, and is this many times wider than the next, held outliers.
_FAR_WIDER = 16.0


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
    calls: tf.Tensor = 0.0  # since the last step whose batch was no surprise

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "RangeState":
        return cls(*tf.unstack(packed, len(cls._fields)))


def current_grid(
    packed: tf.Tensor,
    floor: tf.Tensor | float,
    log_stretch: tf.Tensor | None,
    codes: Codes,
    margin: float,
    delay: int | None,
) -> tf.Tensor:
    """The packed grid of a range. It is active once it has seen data.

    `delay` is None in inference. Training also waits for that many steps, and for a range that is
    more than provisional.
    """
    state = RangeState.unpack(packed)
    low, high = state.low, state.high
    if log_stretch is not None:
        low, high = tf.unstack(tf.stack([low, high]) * tf.exp(log_stretch))
    grid = grid_over(low - margin, high, codes, tf.maximum(floor, MIN_ACTIVATION_SCALE))
    active = state.batches > 0
    if delay is not None:
        active = (state.batches > PROVISIONAL) & (state.steps >= delay)
    return Grid(grid.scale, grid.low, grid.high, tf.cast(active, tf.float32)).packed()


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
    gathering = state._replace(pending_low=low, pending_high=high, calls=state.calls + 1)

    is_unset = state.batches <= PROVISIONAL
    moves = tf.math.is_finite(high - low)
    if freeze_at is not None:
        moves &= (state.steps < freeze_at) | is_unset
    if first_batch_only:
        moves &= is_unset
    updated = _after_batch(gathering, calls_per_step)
    kept = state._replace(calls=0.0)
    committed = RangeState.unpack(tf.where(moves, tf.stack(list(updated)), tf.stack(list(kept))))
    committed = committed._replace(steps=state.steps + 1, pending_low=0.0, pending_high=0.0)
    is_last = tf.equal(gathering.calls % calls_per_step, 0)
    return tf.where(is_last, tf.stack(list(committed)), tf.stack(list(gathering)))


def _after_batch(state: RangeState, calls_per_step: int) -> RangeState:
    """The range, its evidence and its count of calls, once the pending extremes are taken in."""
    limits, kept = tf.stack([state.low, state.high]), tf.stack([state.kept_low, state.kept_high])
    # What calibration chose to clip is no surprise. Nor is the room it left for its rarest batch.
    needed = tf.stack([state.pending_low, state.pending_high]) * tf.minimum(kept, 1.0)
    width, needed_width = state.high - state.low, needed[1] - needed[0]

    joint_width = tf.maximum(needed[1], state.high) - tf.minimum(needed[0], state.low)
    is_surprising = joint_width > _SURPRISING * width
    doubts = tf.nn.relu(state.calls / calls_per_step - _OUTLIERS)
    evidence = tf.where(is_surprising, state.batches / _DOUBT**doubts, state.batches)
    held_outliers = (
        (evidence <= _OUTLIERS) & (needed_width > 0) & (needed_width * _FAR_WIDER < width)
    )
    restarts = (evidence < 1) | held_outliers | (is_surprising & tf.equal(width, 0))

    # However far out a batch lies, it counts as if it lay one width beyond the range.
    tamed = tf.clip_by_value(needed, state.low - width, state.high + width)
    target = tf.where(restarts, needed, tamed) * tf.maximum(kept, 1.0)
    batches = tf.where(restarts, 1.0, tf.minimum(evidence + 1, HORIZON))
    low, high = tf.unstack(limits * (1 - 1 / batches) + target / batches)
    calls = tf.where(is_surprising & ~restarts, state.calls, 0.0)
    return state._replace(low=low, high=high, batches=batches, calls=calls)
