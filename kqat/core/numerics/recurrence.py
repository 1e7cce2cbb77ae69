"""The arithmetic of a recurrent layer: a loop over time, its gradient, and its dropout.

`layers.compiled_loop` compiles these loops around a cell's quantized step. A batch of sequences has
three layouts:

- A sequence is [time, example, ...]. The loops work on these.
- Clips are [example, time, ...], as Keras has them.
- Rows are clips with the first two axes merged. Layers work on these, all frames at once.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from kqat.core.numerics.grid import Grid, round_half_up
from kqat.core.numerics.xla import Tensors, reals

GATE_SCALE = 2.0**-12  # LiteRT's fused integer LSTM holds its gates' inputs at this scale

# From the states, one frame of each sequence, and what is the same at all times: the next states.
Step = Callable[[Tensors, Tensors, Tensors], Tensors]
# A whole loop: from the number of steps, the initial states and the sequences, the states.
Scan = Callable[[tf.Tensor, Tensors, Tensors], Tensors]


def all_states(
    step: Step, count: tf.Tensor, initial: Tensors, sequences: Tensors, fixed: Tensors
) -> list[tf.Tensor]:
    """Run a step over time, and collect every state.

    Args:
        step: Computes the next states.
        count: The number of steps.
        initial: The states before the first step, each [example, ...].
        sequences: The inputs that have a frame for each step, each [count, example, ...].
        fixed: The inputs that are the same for all the steps, such as weights.

    Returns:
        For each state, [count + 1, example, ...]: its start, and then its value after each step.
    """

    def advance(time: tf.Tensor, states: Tensors, history: list[tf.TensorArray]) -> tuple:
        history = [past.write(time, state) for past, state in zip(history, states, strict=True)]
        following = step(states, [tf.gather(x, time) for x in sequences], fixed)
        return time + 1, _shaped_as(following, states), history

    start = (0, list(initial), [_array(state, count + 1) for state in initial])
    _, last, history = tf.while_loop(lambda time, *_: time < count, advance, start)
    return [past.write(count, state).stack() for past, state in zip(history, last, strict=True)]


def gradients_through_time(
    step: Step, history: Tensors, gradients: Tensors, sequences: Tensors, fixed: Tensors
) -> list[tf.Tensor]:
    """Backpropagate through `all_states`. This works only while a graph is being traced.

    Each step is computed again from `history`, so nothing else of the forward pass is kept.

    Args:
        step, sequences, fixed: As for `all_states`.
        history: The results of `all_states`.
        gradients: The gradient of each of those results.

    Returns:
        The gradients of the initial states, then of the floating-point sequences, and then of the
        floating-point fixed inputs.
    """
    count = tf.shape(history[0])[0] - 1

    def step_back(time: tf.Tensor, later: Tensors, by_time: list, sums: Tensors) -> tuple:
        states, frames = ([tf.gather(x, time) for x in each] for each in (history, sequences))
        local = [tf.identity(x) for x in fixed]
        sources = [*states, *reals(frames), *reals(local)]
        following = step(states, frames, local)
        found = tf.gradients(following, sources, list(later), unconnected_gradients="zero")
        each = map(tf.convert_to_tensor, found)
        own = [next(each) + tf.gather(gradient, time) for gradient in gradients]
        by_time = [array.write(time, next(each)) for array in by_time]
        totals = [total + next(each) for total in sums]
        return time - 1, _shaped_as(own, later), by_time, _shaped_as(totals, sums)

    start = (
        count - 1,
        [tf.gather(gradient, count) for gradient in gradients],
        [_array(x[0], count) for x in reals(sequences)],
        [tf.zeros_like(x) for x in reals(fixed)],
    )
    _, initial, by_time, sums = tf.while_loop(lambda time, *_: time >= 0, step_back, start)
    return [*initial, *(array.stack() for array in by_time), *sums]


def snap_in_loop(z: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Round to the grid if it is active. The gradient passes straight through where nothing clips.

    This uses no `tf.where`: on a CPU, XLA reads the grid anew for each element in its branches.
    """
    idle = 1 - grid.active
    low, high = grid.low - idle * tf.float32.max, grid.high + idle * tf.float32.max
    units, half = grid.active / grid.scale, grid.scale / 2

    @tf.custom_gradient
    def rounded(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            # A state that is on its grid may lie on that grid's end, and must keep its gradient.
            return upstream * tf.cast((x > low - half) & (x < high + half), tf.float32)

        clipped = tf.minimum(tf.maximum(x, low), high)
        return round_half_up(clipped * units) * grid.scale + clipped * idle, gradient

    return rounded(z)


def in_streams(
    scan: Scan, count: tf.Tensor, starts: Tensors, rows: Tensors, streams: int
) -> list[tf.Tensor]:
    """Run a stateful loop on several of its batches, which arrive joined into one.

    Each example goes on from the final state of the example that is `streams` before it.

    Args:
        scan: The loop. It takes and returns rows.
        count: The number of frames in each example.
        starts: Each state's start. Only the first `streams` examples' are used.
        rows: The loop's sequences, as rows.
        streams: The stateful layer's own batch size.

    Returns:
        The results of `scan`, as rows in the order of the given examples.
    """
    examples = starts[0].shape[0]
    pieces = -(-examples // streams)
    order = np.arange(pieces * streams).reshape(pieces, streams).T.ravel()

    def picked(x: tf.Tensor, indices: np.ndarray) -> tf.Tensor:
        return tf.reshape(tf.gather(as_clips(x, count), indices), [-1, *x.shape[1:]])

    joined = [picked(x, np.minimum(order, examples - 1)) for x in rows]
    results = scan(count * pieces, [start[:streams] for start in starts], joined)
    return [picked(y, np.argsort(order)[:examples]) for y in results]


def _array(frame: tf.Tensor, count: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(frame.dtype, count, element_shape=frame.shape)


def _shaped_as(tensors: Tensors, models: Tensors) -> list[tf.Tensor]:
    return [tf.ensure_shape(x, model.shape) for x, model in zip(tensors, models, strict=True)]


def by_time(rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Turn rows that hold each example's `count` frames in turn into [time, example, ...]."""
    clips = as_clips(rows, count)
    return tf.transpose(clips, [1, 0, *range(2, clips.shape.rank)])


def as_clips(rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Turn rows that hold each example's `count` frames in turn into [example, time, ...]."""
    return tf.reshape(rows, [-1, count, *_frame_shape(rows, 1)])


def as_rows(sequence: tf.Tensor) -> tf.Tensor:
    """Turn [time, example, ...] into rows that hold each example's frames in turn."""
    clips = tf.transpose(sequence, [1, 0, *range(2, sequence.shape.rank)])
    return tf.reshape(clips, [-1, *_frame_shape(clips, 2)])


def _frame_shape(x: tf.Tensor, first: int) -> list:
    return [x.shape[axis] or tf.shape(x)[axis] for axis in range(first, x.shape.rank)]


# A dropout factor is a whole number of these, so that it needs no grid.
_FACTOR_UNIT = 2.0**-16


def dropout_factors(
    sizes: tf.Tensor, rate: float, shape: Sequence[int], draws: bool = False
) -> tf.Tensor:
    """Make the mask of a recurrent layer's dropout, which is the same for all an example's frames.

    Args:
        sizes: The number of examples, and the number of frames in each.
        rate: The share of the values to drop.
        shape: The shape of one frame.
        draws: Whether to draw a random mask, as in training. Otherwise every factor is 1.

    Returns:
        Rows of int32 factors, in units of 2^-16.
    """
    each = [sizes[0], *shape]
    if draws:
        factors = tf.cast(tf.random.uniform(each) >= rate, tf.float32) / (1 - rate)
    else:
        factors = tf.ones(each)
    return tf.repeat(tf.cast(factors / _FACTOR_UNIT, tf.int32), sizes[1], 0)


def dropped(x: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Multiply rows by the result of `dropout_factors`."""
    return x * tf.cast(tf.cast(factors, tf.float32) * _FACTOR_UNIT, x.dtype)
