"""How an activation's range follows the data in training, with one update a step.

The range is a running mean of each batch's extremes, much like the moving average of Jacob et al.,
2018 (arXiv:1712.05877). It differs in how it meets a batch that lies far outside:

- A lone outlier moves it only a little.
- Several such batches in a row make it forget its past, so that it catches up quickly.
- Large values that are rare but recur ("events") are kept inside it.

`quantizers.ActivationQuantizer` holds the state in one variable, and runs these functions on it.
"""

from typing import NamedTuple

import tensorflow as tf

from kqat.core.numerics.grid import MIN_ACTIVATION_SCALE, Grid, grid_over
from kqat.core.tensor_format import TensorFormat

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
# A batch that needs a range so many times as wide holds an event, if the range has settled. One
# that needs far more is a glitch however often it comes, as no grid holds it beside the rest.
_EVENT, _GLITCH, _SETTLED = 1.5, 64.0, 8.0
# Each event adds this to the range's memory, which forgets one in a thousand steps. While it
# remembers more than one, events are data: the range takes them in, and shrinks far more slowly.
_AN_EVENT, _FORGOTTEN, _FULL = 0.3, 0.0003, 0.99
_LARGEST_LEAP, _SLOWER = 4.0, 30.0
_FILLING = 0.6  # a batch that fills this share of such a range renews the memory
_LEAST_FILLING = 1 / 12  # and one that fills less has too few codes left, so it shrinks as ever


class RangeState(NamedTuple):
    """The fields of the one variable that a range keeps. Their order is part of the file format.

    `low` and `high` are the range, and `steps` counts the training steps so far.
    """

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
    # The whole part counts the calls since the last step whose batch was no surprise. The fraction
    # is the memory of rare events. It has no field of its own, so that every weights file fits.
    calls: tf.Tensor = 0.0

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "RangeState":
        """Split the variable's value into its fields."""
        return cls(*tf.unstack(packed, len(cls._fields)))


def current_grid(
    packed: tf.Tensor,
    floor: tf.Tensor | float,
    log_stretch: tf.Tensor | None,
    form: TensorFormat,
    margin: float,
    delay: int | None,
) -> tf.Tensor:
    """Compute the packed grid of a range. The grid is active once the range has seen data.

    Args:
        packed: The packed `RangeState`.
        floor: The least scale that the grid may have.
        log_stretch: For a learned range, the logarithms of the factors on its two limits.
        form: The codes that the grid has.
        margin: Extra room below the range.
        delay: None in inference. In training, the grid also waits for this many steps, and for a
            range that is more than provisional.
    """
    state = RangeState.unpack(packed)
    low, high = state.low, state.high
    if log_stretch is not None:
        low, high = tf.unstack(tf.stack([low, high]) * tf.exp(log_stretch))
    grid = grid_over(low - margin, high, form, tf.maximum(floor, MIN_ACTIVATION_SCALE))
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
    keeps_events: bool,
) -> tf.Tensor:
    """Compute a range's packed state after one call in training.

    A step that holds NaN or infinity is counted, but leaves the range as it is.

    Args:
        packed: The packed `RangeState` before the call.
        extremes: The batch's least and greatest value, with a row for each replica if there are
            several.
        calls_per_step: How many calls make one training step. The range moves after the last.
        freeze_at: The step from which the range stands still, or None for never.
        first_batch_only: Whether only an unset range moves. Gradients move a learned one later.
        keeps_events: Whether the range holds rare extremes that recur, and not only the usual ones.
    """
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
    updated = _after_batch(gathering, calls_per_step, keeps_events)
    kept = state._replace(calls=state.calls % 1)
    committed = RangeState.unpack(tf.where(moves, tf.stack(list(updated)), tf.stack(list(kept))))
    committed = committed._replace(steps=state.steps + 1, pending_low=0.0, pending_high=0.0)
    is_last = tf.equal(tf.floor(gathering.calls) % calls_per_step, 0)
    return tf.where(is_last, tf.stack(list(committed)), tf.stack(list(gathering)))


def _after_batch(state: RangeState, calls_per_step: int, keeps_events: bool) -> RangeState:
    """Take the pending extremes into the range, its evidence and its count of calls."""
    limits, kept = tf.stack([state.low, state.high]), tf.stack([state.kept_low, state.kept_high])
    # What calibration chose to clip is no surprise. Nor is the room it left for its rarest batch.
    needed = tf.stack([state.pending_low, state.pending_high]) * tf.minimum(kept, 1.0)
    width, needed_width = state.high - state.low, needed[1] - needed[0]

    joint_width = tf.maximum(needed[1], state.high) - tf.minimum(needed[0], state.low)
    is_surprising = joint_width > _SURPRISING * width
    calls, memory = tf.floor(state.calls), state.calls % 1
    doubts = tf.nn.relu(calls / calls_per_step - _OUTLIERS)
    evidence = tf.where(is_surprising, state.batches / _DOUBT**doubts, state.batches)
    is_far_wider = (needed_width > 0) & (needed_width * _FAR_WIDER < width)
    held_outliers = (evidence <= _OUTLIERS) & is_far_wider
    restarts = (evidence < 1) | held_outliers | (is_surprising & tf.equal(width, 0))

    # However far out a batch lies, it counts as if it lay one width beyond the range.
    tamed = tf.clip_by_value(needed, state.low - width, state.high + width)
    target = tf.where(restarts, needed, tamed) * tf.maximum(kept, 1.0)
    batches = tf.where(restarts, 1.0, tf.minimum(evidence + 1, HORIZON))
    moved = limits * (1 - 1 / batches) + target / batches

    if keeps_events:
        may_count = ~restarts & (joint_width < _GLITCH * width)
        is_recurring = (memory > _AN_EVENT) & ~restarts
        holds = is_recurring & (needed_width > _LEAST_FILLING * width)
        moved = tf.where(holds, _widest(moved, limits + (moved - limits) / _SLOWER), moved)
        leap = (_LARGEST_LEAP - 1) * width
        taken_in = tf.clip_by_value(needed, state.low - leap, state.high + leap)
        moved = tf.where(holds & may_count, _widest(moved, taken_in), moved)
        is_event = (joint_width > _EVENT * width) & (state.batches >= _SETTLED)
        is_event |= is_recurring & (needed_width > _FILLING * width)
        change = tf.where(is_event & may_count, _AN_EVENT, 0.0) - _FORGOTTEN
        memory = tf.where(restarts, 0.0, tf.clip_by_value(memory + change, 0.0, _FULL))
    calls = tf.where(is_surprising & ~restarts, calls, 0.0) + memory
    return state._replace(low=moved[0], high=moved[1], batches=batches, calls=calls)


def _widest(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.minimum(first[0], second[0]), tf.maximum(first[1], second[1])])
