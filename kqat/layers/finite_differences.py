"""Estimating the gradient of a function that has none, by finite differences.

kqat's own analyses need a backward pass through the whole model. `kept.FloatLayer` uses this module
where TensorFlow cannot differentiate a layer that stays in float.
"""

from collections.abc import Callable

import tensorflow as tf

from kqat.core.numerics.xla import Tensors, reals, with_gradient

Function = Callable[[Tensors], list[tf.Tensor]]

_MOST_DIRECTIONS = 16  # each one costs two calls of the function
_STEP = 1 / 64  # of an operand's root mean square, so about one quantization step


def has_gradient(function: Function, operands: Tensors) -> bool:
    """Whether TensorFlow can differentiate the function by each of its floating-point operands."""
    operands = [tf.stop_gradient(x) for x in operands]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(reals(operands))
        results = reals(function(operands))
    if not results or not reals(operands):
        return True
    try:
        return all(x is not None for x in tape.gradient(results, reals(operands)))
    except (LookupError, NotImplementedError):
        return False


def with_estimated_gradient(function: Function, operands: Tensors) -> list[tf.Tensor]:
    """Compute `function(operands)`, with a gradient that is estimated by central differences.

    The estimate is exact for a linear function of at most 16 values an example. Larger operands are
    moved in 16 groups with random signs. Each value then gets an equal share of its group's slope.
    That is noisy, but as large in the mean square as the true gradient.
    """
    results = function([tf.stop_gradient(x) for x in operands])
    moved = [i for i, x in enumerate(operands) if x.dtype.is_floating]

    def backward(_: object, upstream: Tensors) -> list[tf.Tensor]:
        return [_slopes(function, operands, index, upstream) for index in moved]

    sources = [operands[index] for index in moved]
    estimated = iter(with_gradient(lambda: reals(results), backward, sources))
    return [next(estimated) if y.dtype.is_floating else y for y in results]


def _slopes(function: Function, operands: Tensors, index: int, upstream: Tensors) -> tf.Tensor:
    """Estimate the gradient of the operand at `index`, from the gradients of the results."""
    x = operands[index]
    # Examples are moved together, and told apart in the results. A weight is one example.
    has_examples = x.shape.rank > 0 and all(
        y.shape.rank > 0 and y.shape[:1].is_compatible_with(x.shape[:1]) for y in upstream
    )
    examples = tf.shape(x)[0] if has_examples else 1
    rows = tf.reshape(x, [examples, -1])
    size = x.shape[int(has_examples) :].num_elements() or _MOST_DIRECTIONS
    count = min(size, _MOST_DIRECTIONS)
    groups = tf.one_hot(tf.range(tf.shape(rows)[1]) % count, count, axis=0, dtype=x.dtype)
    signs = tf.sign(tf.random.stateless_normal(tf.shape(rows), [index, 0], dtype=x.dtype))
    step = _STEP * tf.sqrt(tf.reduce_mean(tf.square(rows)))
    # The function may refuse values beyond those that it was given, as a table does its ids.
    low, high = tf.reduce_min(rows), tf.reduce_max(rows)

    def loss(moved: tf.Tensor) -> tf.Tensor:
        changed = tf.reshape(moved, tf.shape(x))
        changed.set_shape(x.shape)
        results = reals(function([*operands[:index], changed, *operands[index + 1 :]]))
        terms = (tf.reshape(y * g, [examples, -1]) for y, g in zip(results, upstream, strict=True))
        return tf.concat(list(terms), 1)

    slopes = tf.zeros_like(rows)
    for group in tf.unstack(groups, count):
        up, down = (tf.clip_by_value(rows + s * signs * group, low, high) for s in (step, -step))
        rise = tf.reduce_sum(loss(up) - loss(down), 1, keepdims=True)
        run = tf.reduce_sum(tf.square(up - down), 1, keepdims=True)
        slopes += tf.math.divide_no_nan((up - down) * rise, run) * tf.sqrt(tf.reduce_sum(group))
    return tf.reshape(slopes, tf.shape(x))
