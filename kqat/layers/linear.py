"""The layer for every operator with a kernel, and its forward pass.

It fuses what an integer runtime does in one operator: the linear map, the bias or batch
normalization (BN), the clamp and the rounding of the result. `numerics.weights` explains how BN is
folded in training. A dynamic layer rounds its input in place of its result. The layer's variables
are in its base class, in `linear_weights`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.numerics import batch_norm, convolution, dynamic
from kqat.core.numerics.convolution import convolve, convolve_fixed, convolve_forward
from kqat.core.numerics.grid import Flag, no_grid
from kqat.core.numerics.weights import Parameters, fold, least_output_scale, unfold
from kqat.core.numerics.xla import Tensors, run_small, shaped_like
from kqat.layers.activation_grid import Epilogue, apply_epilogue, is_evaluation_graph
from kqat.layers.base import Mode, Signal
from kqat.layers.linear_weights import LinearWeights


class QuantizedLinear(LinearWeights):
    """A convolution, Dense or per-channel scaling, with the BN and the clamp that follow it.

    See `LinearWeights` for its arguments and attributes.
    """

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        # Scoring skips FakeQuant, which on a large kernel takes longer than the convolution.
        may_fuse = mode.learns or (mode is Mode.DEPLOYED and is_evaluation_graph())
        if (rounding := self.rounds_input(site, mode)) is not False:
            round_rows = dynamic.round_rows_fused if may_fuse else dynamic.round_rows_plainly
            signals, index = list(signals), self.sites[site].program.source(0) or 0
            x = round_rows(signals[index].values, self.sites[site].row_axes, rounding)
            signals[index] = signals[index]._replace(values=x)
        if mode is not Mode.TRAINING and (self.custom or not may_fuse):
            x, kernel, bias, floor = self._inference_operands(signals, site, mode)
            is_kept = (site, mode) in (self.cached_weights.value or ())
            z = convolve_fixed(self.linear, x, kernel) if is_kept else self.linear(x, kernel)
        else:
            x, *weights = self.operands(signals, site)
            x = tf.cast(x, self.working_dtype(mode))
            p, input_grid = self._parameters(*weights), self._input_grid(signals)
            if mode is Mode.TRAINING:
                return self._train(x, p, input_grid, site)
            matrix, bias, floor = self._rounding.for_training(p, input_grid)
            function = convolve if mode.learns else convolve_forward
            z = function(self.linear, x, self._rounding.as_kernel(matrix))
        epilogue = Epilogue(self.sites[site].clamp, floor, bias)
        return apply_epilogue(self.grid_at(site), z, mode, epilogue)[0]

    def rounds_input(self, site: int, mode: Mode) -> Flag:
        """Whether this call is a dynamic product that rounds its input in this mode and step."""
        spec, calls = self.sites[site], self.calls
        if not spec.row_axes or mode in (Mode.FLOAT, Mode.CALIBRATING):
            return False
        is_delayed = mode is Mode.TRAINING and spec.delay and calls is not None
        return tf.convert_to_tensor(calls) >= spec.delay * len(self.sites) if is_delayed else True

    def _inference_operands(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Any]:
        """Return the input, the folded kernel, the bias, and the least scale of the result."""
        kept, program = self.cached_weights.value, self.sites[site].program
        if kept and (site, mode) in kept:
            return [tf.cast(signals[program.source(0) or 0].values, tf.float32), *kept[site, mode]]
        x, *weights = self.operands(signals, site)
        p, input_grid = self._parameters(*weights), self._input_grid(signals)
        if mode is Mode.FLOAT:
            gain, bias = fold(p)
            folded = p.matrix if self.norm is None else p.matrix * gain  # which saves a copy
            found = [self._rounding.as_kernel(folded), bias, 0.0]
        else:
            kernel, grid, _, bias = self._rounding.deployed_weights(p, input_grid)
            found = [kernel, bias, least_output_scale(input_grid, grid.scale)]
        if kept is not None and not mode.learns and self.is_fixed_at(site):
            kept[site, mode] = found
        return [tf.cast(x, tf.float32), *found]

    def is_fixed_at(self, site: int) -> bool:
        """Whether the weights at this site depend on no input, and apply to an input as it is."""
        program = self.sites[site].program
        return program.source(0) is not None and not program.inputs_of(program.results[1:])

    def rounded_weights(self, signals: Sequence[Signal], site: int, mode: Mode) -> Tensors:
        """Compute the kernel and the bias that `forward` would apply, as a loop needs them.

        The arguments are those of `forward`. The kernel is right only for a layer without BN.
        """
        p, input_grid = self._parameters_at(signals, site), self._input_grid(signals)
        if mode is Mode.FLOAT:
            return self._rounding.as_kernel(p.matrix), fold(p)[1]
        if self.custom or not mode.learns:
            kernel, _, _, bias = self._rounding.deployed_weights(p, input_grid)
            return kernel, bias
        calls: Any = self.calls
        is_delayed = mode is Mode.TRAINING and self.builtin_quantizer.delay
        rounding = calls >= self.builtin_quantizer.delay * len(self.sites) if is_delayed else True
        matrix, bias, _ = self._rounding.for_training(p, input_grid, rounding=rounding)
        return self._rounding.as_kernel(matrix), bias

    def batch_moments(
        self, signals: Sequence[Signal], site: int
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Measure what BN reads on one batch, when the kernel is rounded as it is deployed.

        Args:
            signals: The call's inputs.
            site: The index of the call.

        Returns:
            The number of values in each channel, and each channel's mean and variance in float64.
        """
        p = self._parameters_at(signals, site)
        bare = [signal._replace(grid=no_grid()) for signal in signals]
        x, rounded, *_ = self._inference_operands(bare, site, Mode.CALIBRATING)
        unfolded = unfold(self.linear.as_matrix(rounded), p.matrix, fold(p)[0])
        z = convolve_fixed(self.linear, x, self._rounding.as_kernel(unfolded))
        rows = tf.reshape(z if p.bias is None else z + p.bias, [-1, z.shape[-1]])
        mean, variance = np.array(tf.nn.moments(rows, [0]), np.float64)
        return rows.shape[0], mean, variance

    def _train(self, x: tf.Tensor, p: Parameters, input_grid: tf.Tensor, site: int) -> Signal:
        """Run one call in training. It counts the step, and moves the range and BN's statistics."""
        step, delay = self.count_step(), self.builtin_quantizer.delay
        live = self._is_live(site, step)
        rounding = step is None or not delay or step >= delay
        matrix, bias, floor = self._rounding.for_training(p, input_grid, live, rounding)
        z = convolution.convolve_matrix(self.linear, x, tf.cast(matrix, x.dtype), self.kernel_shape)
        grid, epilogue = self.grid_at(site), Epilogue(self.sites[site].clamp, floor)
        if live is False:
            return apply_epilogue(grid, z, Mode.TRAINING, epilogue._replace(bias=bias))[0]

        if live is True and p.bias is None:
            bias = None  # it is only BN's own offset, folded, and live BN adds that itself
        norm = batch_norm.LiveNorm(p.gamma, p.beta, p.epsilon, live)
        replicas = tf.distribute.get_replica_context()
        is_replicated = replicas is not None and replicas.num_replicas_in_sync > 1
        if self.norm.synchronized and is_replicated:
            z, moments = batch_norm.normalize_across_replicas(z, bias, norm, replicas)
            signal = apply_epilogue(grid, z, Mode.TRAINING, epilogue)[0]
        else:
            epilogue = epilogue._replace(bias=bias, norm=norm)
            signal, moments = apply_epilogue(grid, z, Mode.TRAINING, epilogue)
            if is_replicated:  # or each replica would go on to fold statistics of its own
                moments = replicas.all_reduce("MEAN", tf.stop_gradient(moments))
        self._move_statistics(p, moments, live)
        return signal

    def has_live_norm(self, site: int) -> bool:
        """Whether training starts with a BN that uses each batch's own statistics at this site."""
        if self.norm is None or self.freeze_bn == 0:
            return False
        return self.norm.trainable and self.sites[site].follows_training

    def _is_live(self, site: int, step: tf.Tensor | None) -> Flag:
        """Whether BN uses the batch's own statistics at this training step."""
        if not self.has_live_norm(site):
            return False
        return self.freeze_bn is None or step is None or step < self.freeze_bn

    def _move_statistics(self, p: Parameters, moments: tf.Tensor, live: Flag) -> None:
        arguments = ((p.mean, p.variance), moments, p.bias, float(self.norm.momentum), live)
        mean, variance = run_small(batch_norm.moved_statistics, *arguments)
        self.norm.moving_mean.assign(shaped_like(mean, p.mean))
        self.norm.moving_variance.assign(shaped_like(variance, p.mean))
