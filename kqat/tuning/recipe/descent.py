"""Adam, with each variable's rate in its own natural unit.

One rate cannot suit a 2-bit kernel and an 8-bit one, nor a model whose channels were equalized.
So a weight moves by a share of its quantization step, and everything else by a share of its size.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import Grid
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import LayerCall, Replay
from kqat.tuning.kernel_edits import as_matrix, as_stored, stored_matrix

_KERNEL_RATE = 0.008  # in quantization steps
_GREATEST_FACTOR = 20.0  # on that, for a kernel whose codes matter less than the others'
_OTHER_RATE = 0.005  # in units of a variable's size, times the relative error of the outputs
_WARM_UP = 0.02  # of the steps
_MOMENTUM, _MEMORY = 0.9, 0.995
# A weight whose best value lies between two codes flips to and fro, and would end on either by
# chance. Late in the run, a pull toward the nearer one settles it.
_PULL, _PULL_LATENESS = 3.0, 6
_INSIDE = 0.999


class _Adam:
    """The running moments of one gradient."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._mean, self._square = (tf.Variable(tf.zeros(shape), trainable=False) for _ in range(2))

    def __call__(self, gradient: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The direction of ascent, whose entries are at most about 1, and the gradient's size."""
        gradient = tf.where(tf.math.is_finite(gradient), gradient, 0.0)
        mean = self._mean.assign_add((1 - _MOMENTUM) * (gradient - self._mean))
        square = self._square.assign_add((1 - _MEMORY) * (tf.square(gradient) - self._square))
        size = tf.sqrt(square / (1 - _MEMORY**step))
        return tf.math.divide_no_nan(mean / (1 - _MOMENTUM**step), size), size


class _Plain:
    """A variable that moves at a fixed rate."""

    def __init__(self, variable: compat.Variable, rate: Any) -> None:
        self.variable, self._rate, self._adam = variable, np.float32(rate), _Adam(variable.shape)

    def moved(self, gradient: tf.Tensor, step: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        change = share * self._rate * self._adam(gradient, step)[0]
        return tf.convert_to_tensor(self.variable) - change


class _Move(NamedTuple):
    """A kernel's step, before its rate is known."""

    effect: tf.Tensor  # what a change by one code typically does to the loss
    result: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]  # from rate, share and pull


class _Kernel:
    """A kernel on one of kqat's grids. Its weights move in quantization steps.

    The size of a step is learned too, by scaling a channel's weights together. Where a batch
    normalization follows, its scale does that.
    """

    def __init__(self, call: LayerCall, gain_rate: float) -> None:
        self.call, self._layer, self._gain_rate = call, call.layer, gain_rate
        self.variable = call.layer.stored_kernel
        matrix = np.abs(stored_matrix(self._layer))
        # A grid follows its channel's extreme weight, and must not shift from under the others.
        self._is_anchor = matrix == matrix.max(0)
        self._adam = _Adam(matrix.shape)
        self._axis = 0 if self._layer.rounder.per_channel else None
        has_gain = self._layer.norm is not None and self._layer.norm.scale and self._axis == 0
        self._gain_adam = None if has_gain else _Adam(matrix.max(self._axis).shape)

    def move(self, gradient: tf.Tensor, signals: list[Signal], step: tf.Tensor) -> _Move:
        layer, highest = self._layer, self._layer.rounder.format.highest
        steps = layer.kernel_steps(signals)
        weights, gradient = as_matrix(layer, self.variable), as_matrix(layer, gradient)
        units = tf.math.divide_no_nan(weights, steps)
        codes = tf.clip_by_value(tf.round(units), -highest, highest)
        ascent, size = self._adam(gradient * steps, step)
        gain_ascent = 0.0
        if self._gain_adam is not None:
            slope = tf.reduce_sum(gradient * codes * steps, self._axis)
            gain_ascent = self._gain_adam(slope, step)[0]

        def result(rate: tf.Tensor, share: tf.Tensor, pull: tf.Tensor) -> tf.Tensor:
            moved = units - share * rate * (ascent + pull * (units - codes))
            # Beyond the range a weight would get no gradient, and could never come back.
            moved = tf.clip_by_value(moved, -_INSIDE * highest, _INSIDE * highest) * steps
            moved = tf.where(self._is_anchor | (steps == 0), weights, moved)
            return as_stored(layer, moved * (1 - share * self._gain_rate * gain_ascent))

        return _Move(tf.reduce_mean(size), result)


class Descent:
    """The variables of a deployed model, and how each one moves.

    Args:
        replay: The model.
        error: The size of its outputs' error, over that of their variation.
    """

    def __init__(self, replay: Replay, error: float) -> None:
        learners: dict[int, _Plain | _Kernel] = {}
        deployed = set(replay.deployed_calls())
        for call, _, results in replay.sample_walk(Mode.DEPLOYED):
            if call in deployed:
                for learner in _learners(call, results[0], _OTHER_RATE * error):
                    learners.setdefault(id(learner.variable), learner)
        self._learners = list(learners.values())
        self.variables = [compat.as_tf_variable(x.variable) for x in self._learners]

    def apply(
        self,
        gradients: Sequence[tf.Tensor | None],
        reads: Mapping[LayerCall, list[Signal]],
        step: tf.Tensor,
        steps: int,
    ) -> None:
        """Take training step number `step` of `steps`, which counts from 1."""
        done = (step - 1) / steps
        share = tf.minimum(step / (_WARM_UP * steps), 1.0) * (1 + tf.cos(math.pi * done)) / 2
        moved: dict[_Plain | _Kernel, tf.Tensor] = {}
        moves: dict[_Kernel, _Move] = {}
        for learner, gradient in zip(self._learners, gradients, strict=True):
            if gradient is None:
                continue
            if isinstance(learner, _Kernel):
                moves[learner] = learner.move(gradient, reads[learner.call], step)
            else:
                moved[learner] = learner.moved(tf.convert_to_tensor(gradient), step, share)
        sizes = {kernel: math.prod(kernel.variable.shape) for kernel in moves}
        usual = sum(moves[x].effect * size / sum(sizes.values()) for x, size in sizes.items())
        for kernel, move in moves.items():
            # Where one code matters more than elsewhere, a chance change does more harm.
            factor = tf.minimum(tf.math.divide_no_nan(usual, move.effect), _GREATEST_FACTOR)
            moved[kernel] = move.result(_KERNEL_RATE * factor, share, _PULL * done**_PULL_LATENESS)
        # Each new value is computed from the old ones of all.
        with tf.control_dependencies(list(moved.values())):
            for learner, values in moved.items():
                constraint = learner.variable.constraint
                learner.variable.assign(values if constraint is None else constraint(values))


def _learners(call: LayerCall, result: Signal, rate: float) -> Iterator[_Plain | _Kernel]:
    """The first for each variable counts."""
    layer = call.layer
    if isinstance(layer, QuantizedLinear):
        grid, norm = Grid.unpack(result.grid), layer.norm
        deviation = float(grid.high - grid.low) / 8
        has_own_grid = not layer.custom and layer.rounder.symmetric and layer.linear.kind != "scale"
        if layer.stored_kernel is not None and has_own_grid:
            yield _Kernel(call, rate)
        if norm is not None and norm.scale:
            yield _Plain(norm.gamma, rate * np.abs(norm.gamma.numpy()))
        if norm is not None and norm.center:
            yield _Plain(norm.beta, rate * deviation)
        if layer.stored_bias is not None:
            yield _Plain(layer.stored_bias, rate * deviation * (norm is None))
    for spec, variable in layer.own.entries if layer.own else ():
        if spec.trainable:
            yield _Plain(variable, rate * np.sqrt(np.mean(variable.numpy() ** 2)))
