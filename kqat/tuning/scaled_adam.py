"""The optimizer of `fine_tuning.py`: Keras's Adam, with a natural unit for each variable.

One learning rate cannot suit both a 2-bit kernel and an 8-bit one, nor a model whose channels were
equalized. So Adam (Kingma and Ba 2015, arXiv:1412.6980) only proposes a direction, whose entries
are at most about 1. A kernel's weight then moves by a fraction of its quantization step, and any
other variable by a fraction of its own size.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import NARROW, Grid
from kqat.layers import Mode, QuantizedLinear, Replay, Signal
from kqat.tuning.kernel_edits import as_matrix, as_stored, stored_matrix

_KERNEL_RATE = 0.008  # in quantization steps
_GREATEST_FACTOR = 20.0  # on that rate, for a kernel whose codes matter less than the others'
_CAUTIOUS_FACTOR = 0.25  # on that rate, for kernels of 8 bits that could learn their data by heart
_OTHER_RATE = 0.005  # in units of a variable's size, times the relative error of the outputs
_BLOCK_FACTOR = 3.0  # on that rate for a block's scale, whose gradient is noisier than a channel's
_WARM_UP = 0.02  # as a fraction of the training steps
# Keras's default epsilon, 1e-7, would swamp a gradient that is measured per quantization step.
_ADAM_OPTIONS = {"learning_rate": 1.0, "beta_2": 0.995, "epsilon": 1e-16}
# A weight whose best value lies between two codes flips to and fro, and would end on either by
# chance. Late in the run, a pull toward the nearer code settles it.
_PULL, _PULL_LATENESS = 3.0, 6
_INSIDE = 0.999  # of the range: beyond it a weight would get no gradient, and never come back


class _Adam:
    """Keras's Adam for one gradient. It updates a scratch variable, and so shows its step.

    Attributes:
        direction: The latest step at a learning rate of 1. It points downhill.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.direction = tf.Variable(tf.zeros(shape))
        # The scratch variable belongs to no model, so Keras 3's Adam serves tf_keras models too.
        self._optimizer = compat.KERASES[0].optimizers.Adam(**_ADAM_OPTIONS)
        self._optimizer.build([self.direction])

    def observe(self, gradient: tf.Tensor) -> None:
        """Update `direction`. Entries of the gradient that are not finite count as 0."""
        gradient = tf.where(tf.math.is_finite(gradient), gradient, 0.0)
        self.direction.assign(tf.zeros_like(gradient))
        self._optimizer.apply_gradients([(gradient, self.direction)])

    @property
    def state(self) -> list[Any]:
        """The variables that hold its moments and its count of steps."""
        return list(self._optimizer.variables)

    @property
    def gradient_size(self) -> tf.Tensor:
        """The mean size of the recent gradients' entries, without Adam's bias correction."""
        return tf.reduce_mean(tf.sqrt(self._optimizer.variables[-1]))  # the second moment


class _Plain:
    """A variable that moves at a fixed rate, which is a scalar or has the variable's shape."""

    def __init__(self, variable: compat.Variable, rate: Any) -> None:
        self.variable, self._rate = variable, np.float32(rate)
        self._adam = _Adam(variable.shape)
        self.state = self._adam.state

    def observe(self, gradient: tf.Tensor) -> None:
        self._adam.observe(gradient)

    def new_values(self, schedule: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return tf.convert_to_tensor(self.variable) + schedule * self._rate * self._adam.direction


class _Kernel:
    """A kernel on one of kqat's grids. Its weights move in quantization steps.

    The size of a step is learned too, by scaling the weights that share it together, at
    `gain_rate`. For a channel that a batch normalization follows, its gamma does that instead.
    Scales alone win back much at 4 bits: see Chen et al., 2024, "EfficientQAT" (arXiv:2407.11062).
    """

    def __init__(
        self, layer: Any, signals: list[Signal], gain_rate: float, is_cautious: bool
    ) -> None:
        self._layer, self._signals, form = layer, signals, layer.kernel_format
        self._rate = _KERNEL_RATE * (_CAUTIOUS_FACTOR if is_cautious and form.bits >= NARROW else 1)
        self._gain_rate = gain_rate * (_BLOCK_FACTOR if form.block_size else 1)
        self.variable = layer.stored_kernel
        matrix = np.abs(stored_matrix(layer))
        # A grid follows its extreme weight, and must not shift from under the others.
        blocks = matrix.reshape(-1, form.block_size or len(matrix), matrix.shape[1])
        self._is_anchor = (blocks == blocks.max(1, keepdims=True)).reshape(matrix.shape)
        self._blocks, self._axis = blocks.shape, 1 if form.per_channel else None
        has_gamma = layer.norm is not None and layer.norm.scale and form.per_channel
        has_gains = form.block_size or not has_gamma
        self.adam = _Adam(matrix.shape)
        self._gain_adam = _Adam(blocks.max(self._axis, keepdims=True).shape) if has_gains else None
        self.state = self.adam.state + (self._gain_adam.state if self._gain_adam else [])

    def _on_grid(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The quantization steps, the weights in units of those, and their nearest codes."""
        steps, form = self._layer.kernel_steps(self._signals), self._layer.kernel_format
        units = tf.math.divide_no_nan(as_matrix(self._layer, self.variable), steps)
        return steps, units, tf.clip_by_value(tf.round(units), form.lowest, form.highest)

    def observe(self, gradient: tf.Tensor) -> None:
        steps, _, codes = self._on_grid()
        per_code = as_matrix(self._layer, gradient) * steps
        self.adam.observe(per_code)
        if self._gain_adam is not None:
            by_block = tf.reshape(per_code * codes, self._blocks)
            self._gain_adam.observe(tf.reduce_sum(by_block, self._axis, keepdims=True))

    def new_values(self, schedule: tf.Tensor, pull: tf.Tensor, usual_size: tf.Tensor) -> tf.Tensor:
        """The kernel after this step. `usual_size` is `gradient_size` over all the kernels."""
        layer, (steps, units, codes) = self._layer, self._on_grid()
        # Where one code matters more than elsewhere, a chance change does more harm.
        factor = tf.math.divide_no_nan(usual_size, self.adam.gradient_size)
        rate = schedule * self._rate * tf.minimum(factor, _GREATEST_FACTOR)
        units += rate * (self.adam.direction + pull * (codes - units))
        limits = _INSIDE * layer.kernel_format.lowest, _INSIDE * layer.kernel_format.highest
        moved = tf.clip_by_value(units, *limits) * steps
        moved = tf.where(self._is_anchor | (steps == 0), as_matrix(layer, self.variable), moved)
        if self._gain_adam is not None:
            gains = 1 + schedule * self._gain_rate * self._gain_adam.direction
            moved = tf.reshape(tf.reshape(moved, self._blocks) * gains, moved.shape)
        return as_stored(layer, moved)


class ScaledAdam:
    """Updates the weights of a calibrated model, with a warm-up and then a cosine decay.

    Args:
        replay: The model. Only the layers that its outputs depend on are trained.
        error: The size of the outputs' error, relative to their variation. It sets the rate of
            all variables but the kernels.
        steps: How many training steps there will be.
        is_cautious: Whether the model has far more weights than its data can set.

    Attributes:
        variables: The TensorFlow variables that it updates.
        state: Its own variables, which a run must restore to resume.
    """

    def __init__(self, replay: Replay, error: float, steps: int, is_cautious: bool = False) -> None:
        rules: dict[int, _Plain | _Kernel] = {}
        deployed, rate = set(replay.deployed_calls()), _OTHER_RATE * error
        # A dynamic table's rows would move only for the words that training happens to see.
        lookups = [call for call in deployed if call.site.table_format]
        tied = {replay.producers.get(key) for call in lookups for key in call.inputs}
        fixed = {*lookups, *(call for call in tied if call and not call.reads)}
        for call, signals, results in replay.sample_walk(Mode.DEPLOYED):
            if call in deployed and call not in fixed:
                for rule in _update_rules(call.layer, signals, results[0], rate, is_cautious):
                    rules.setdefault(id(rule.variable), rule)
        self._rules, self._steps = list(rules.values()), steps
        self.variables = [compat.as_tf_variable(rule.variable) for rule in self._rules]
        self.state = [variable for rule in self._rules for variable in rule.state]

    def apply(self, gradients: Sequence[tf.Tensor | None], step: tf.Tensor) -> None:
        """Take training step number `step`, a float that counts from 1.

        `gradients` has an entry for each of `variables`. One whose entry is None stays as it is.
        """
        done = (step - 1) / self._steps
        warmth = tf.minimum(step / (_WARM_UP * self._steps), 1.0)
        schedule, pull = warmth * (1 + tf.cos(math.pi * done)) / 2, _PULL * done**_PULL_LATENESS
        pairs = zip(self._rules, gradients, strict=True)
        active = {rule: gradient for rule, gradient in pairs if gradient is not None}
        for rule, gradient in active.items():
            rule.observe(tf.convert_to_tensor(gradient))
        sizes = {x: math.prod(x.variable.shape) for x in active if isinstance(x, _Kernel)}
        usual = sum(x.adam.gradient_size * size / sum(sizes.values()) for x, size in sizes.items())
        # A kernel's grid depends on other variables, so none changes until all values are known.
        updates = [(rule.variable, rule.new_values(schedule, pull, usual)) for rule in active]
        for variable, values in updates:
            variable.assign(values if variable.constraint is None else variable.constraint(values))


def _update_rules(
    layer: Any, signals: list[Signal], result: Signal, rate: float, is_cautious: bool
) -> Iterator[_Plain | _Kernel]:
    """Yield a rule for each variable of a layer. If a variable has two, the first one counts."""
    if isinstance(layer, QuantizedLinear):
        grid, norm = Grid.unpack(result.grid), layer.norm
        deviation = float(grid.high - grid.low) / 8  # a range spans about 4 on each side
        if layer.sites[0].is_float:
            deviation = float(np.std(result.values))
        has_own_grid = (
            not layer.custom and layer.kernel_format.symmetric and layer.linear.kind != "scale"
        )
        if layer.stored_kernel is not None and has_own_grid:
            yield _Kernel(layer, signals, rate, is_cautious)
        if norm is not None and norm.scale:
            yield _Plain(norm.gamma, rate * np.abs(norm.gamma.numpy()))
        if norm is not None and norm.center:
            yield _Plain(norm.beta, rate * deviation)
        if layer.stored_bias is not None:
            yield _Plain(layer.stored_bias, rate * deviation * (norm is None))
    for spec, variable in layer.own.entries if layer.own else ():
        if spec.trainable:
            yield _Plain(variable, rate * np.sqrt(np.mean(variable.numpy() ** 2)))
