"""Slopes for a function that has no gradient, from its values on either side of a point."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from kqat.numerics.xla import with_gradient

Function = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]

_MOST_DIRECTIONS = 16
_STEP = 1 / 64  # of an operand's root mean square, so about one quantization step


def has_gradient(function: Function, operands: Sequence[tf.Tensor]) -> bool:
    """Whether TensorFlow can differentiate the function by each of its real operands."""
    operands = [tf.stop_gradient(x) for x in operands]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(_reals(operands))
        results = _reals(function(operands))
    if not results or not _reals(operands):
        return True
    try:
        return all(x is not None for x in tape.gradient(results, _reals(operands)))
    except (LookupError, NotImplementedError):
        return False


def with_secants(function: Function, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The function's results, whose gradient is estimated by central differences.

    The estimate is exact for a linear function of at most 16 values an example. Larger operands
    are moved in 16 groups with random signs. Each value then gets an equal share of its group's
    slope, which is noisy, but as large in the mean square as the true one.
    """
    results = function([tf.stop_gradient(x) for x in operands])
    moved = [i for i, x in enumerate(operands) if x.dtype.is_floating]

    def backward(_: object, upstream: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [_slopes(function, operands, index, upstream) for index in moved]

    sources = [operands[index] for index in moved]
    reals = iter(with_gradient(lambda: _reals(results), backward, sources))
    return [next(reals) if y.dtype.is_floating else y for y in results]


def _slopes(
    function: Function, operands: Sequence[tf.Tensor], index: int, upstream: Sequence[tf.Tensor]
) -> tf.Tensor:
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
    step = _STEP * tf.sqrt(tf.reduce_mean(tf.square(rows))) + np.finfo(np.float32).tiny

    def loss(change: tf.Tensor) -> tf.Tensor:
        changed = tf.reshape(rows + change, tf.shape(x))
        changed.set_shape(x.shape)
        results = _reals(function([*operands[:index], changed, *operands[index + 1 :]]))
        terms = (tf.reshape(y * g, [examples, -1]) for y, g in zip(results, upstream, strict=True))
        return tf.concat(list(terms), 1)

    slopes = tf.zeros_like(rows)
    for group in tf.unstack(groups, count):
        direction = signs * group
        rise = tf.reduce_sum(loss(step * direction) - loss(-step * direction), 1, keepdims=True)
        share = tf.math.rsqrt(tf.maximum(tf.reduce_sum(group), 1))
        slopes += direction * share * rise / (2 * step)
    return tf.reshape(slopes, tf.shape(x))


def _reals(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [x for x in tensors if x.dtype.is_floating]
