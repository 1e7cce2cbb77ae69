"""The layer for everything with a kernel: linear map, BN, clamp and grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.activations import LiveNorm, moved_statistics, normalize_across_replicas
from kqat.core.numerics.convolution import (
    convolve,
    convolve_fixed,
    convolve_forward,
    convolve_matrix,
)
from kqat.core.numerics.grid import (
    NARROW,
    Grid,
    choose,
    no_grid,
    round_half_up,
    snap,
    straight_through,
    to_codes,
    zero_point,
)
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.structure import Structure
from kqat.core.numerics.weights import (
    Parameters,
    fold,
    least_error_stretch,
    least_output_scale,
    round_bias,
    training_weights,
    unfold,
    weight_grid,
)
from kqat.core.numerics.xla import run_small, shaped_like
from kqat.core.quantizers import CustomQuantizer, WeightQuantizer, read
from kqat.core.targets import Kernel
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.layers.activation_grid import finish, is_only_scored
from kqat.layers.base import Mode, QuantizedLayer, Signal, Untracked

_HIGHEST_CODE = TensorFormat(NARROW).highest


class Deployed(NamedTuple):
    """A layer's folded and rounded weights, as real values."""

    kernel: tf.Tensor
    grid: Grid
    format: TensorFormat
    bias: tf.Tensor


class IntegerWeights(NamedTuple):
    """A layer's weights as a file holds them. The real ones are `(kernel - zero_point) * scale`.

    Attributes:
        kernel: The codes, in Keras's layout.
        scale: One for each output channel, a column with one for each row of a table, or just one.
        zero_point: Likewise.
        bits: The width that the codes fit in.
        bias: Its codes. Their zero point is 0.
        bias_scale: The input's scale times `scale`.
    """

    kernel: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    bits: int
    bias: np.ndarray
    bias_scale: np.ndarray


class QuantizedLinear(QuantizedLayer):
    """A convolution, Dense or per-channel scaling, with the BN and the clamp that follow it.

    Attributes:
        linear: The map that applies the kernel.
        norm: The Keras BN layer that is folded into it, or None.
        freeze_bn: The training step from which that stands still, or None.
        quantizer: kqat's or tfmot's quantizer for the kernel.
        custom: The wrapper around that, if it is not kqat's own.
        shows_matrix: Whether that gets the kernel with a column for each output channel. tfmot's
            per-axis quantizers take the last axis for those, which in some kernels it is not.
        rounder: The `WeightQuantizer` that rounds the kernel, unless `custom` names a grid.
        kept_weights: While its value is a dict, replays keep their folded weights there, and
            the kernel gets no gradient.
    """

    def __init__(
        self,
        sites: Sequence[Any],
        quantizer: Any,
        kernel_shape: Sequence[int],
        norm: Any = None,
        freeze_bn: int | None = None,
        shows_matrix: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sites, **kwargs)
        self.linear = Linear(**self.sites[0].attrs)
        self.kernel_shape = tf.TensorShape(kernel_shape)
        self.kept_weights = Untracked(None)
        self.freeze_bn = freeze_bn
        self.shows_matrix = shows_matrix
        channels = self.sites[0].shape[-1]
        self.norm = self.restored(norm)
        if self.norm is not None and not self.norm.built:
            self.norm.build(self.sites[0].shape)

        self.quantizer = self.restored(quantizer)
        self.custom = None
        view = compat.TfmotView(self)
        if not isinstance(self.quantizer, WeightQuantizer):
            matrix = (self.kernel_shape.num_elements() // (channels or 1), channels)
            shape = matrix if shows_matrix else tuple(kernel_shape)
            self.custom = CustomQuantizer(self.quantizer, shape, view)
        # A custom quantizer that names no grid only reshapes the kernel, and the default rounds it.
        self.rounder = WeightQuantizer() if self.custom else self.quantizer
        self._range = Untracked(self.rounder.build((channels,), "kernel", view))

    def arguments(self) -> dict[str, Any]:
        return {
            **super().arguments(),
            "quantizer": self.saved(self.quantizer),
            "kernel_shape": self.kernel_shape.as_list(),
            "norm": self.saved(self.norm),
            "freeze_bn": self.freeze_bn,
            "shows_matrix": self.shows_matrix,
        }

    @property
    def kernel(self) -> compat.Variable | None:
        """The float kernel, unless it is computed or tied to another layer's."""
        return self._own_operand(1)

    @property
    def bias(self) -> compat.Variable | None:
        return self._own_operand(2)

    @property
    def structure(self) -> Structure | None:
        """The zeros or clusters that `kernel` keeps, if it was pruned or clustered."""
        entries, kernel = self.own.entries if self.own else [], self.stored_kernel
        return next((spec.structure for spec, variable in entries if variable is kernel), None)

    @property
    def stored_kernel(self) -> compat.Variable | None:
        """The variable whose values are the kernel's, in their order, whatever its shape."""
        return self._stored_operand(1, self.kernel_shape.num_elements())

    @property
    def stored_bias(self) -> compat.Variable | None:
        return self._stored_operand(2, self.sites[0].shape[-1])

    def _stored_operand(self, index: int, size: int | None) -> compat.Variable | None:
        program = self.sites[0].program
        source = program.reshaped_weight(index) if index < len(program.results) else None
        variable = None if source is None else self.own.entries[source][1]
        return variable if variable is not None and np.prod(variable.shape) == size else None

    def _own_operand(self, index: int) -> compat.Variable | None:
        program = self.sites[0].program
        source = program.source(index, "Weight") if index < len(program.results) else None
        return None if source is None else self.own.entries[source][1]

    @property
    def _epsilon(self) -> float:
        return 0.0 if self.norm is None else float(self.norm.epsilon)

    def _parameters(self, kernel: tf.Tensor, bias: tf.Tensor | None = None) -> Parameters:
        stretch = read(self._range.value.get("log_stretch"))
        p = Parameters(self.linear.as_matrix(kernel), bias, log_stretch=stretch)
        if self.norm is None:
            return p
        mean = read(self.norm.moving_mean)
        return p._replace(
            gamma=read(self.norm.gamma) if self.norm.scale else tf.ones_like(mean),
            beta=read(self.norm.beta) if self.norm.center else tf.zeros_like(mean),
            mean=mean,
            variance=read(self.norm.moving_variance),
        )

    def fit_weight_range(
        self, signals: Sequence[Signal], widest: float = 1.0, may_clip: bool = True
    ) -> None:
        """Set the kernel's range from its values, where it does not simply follow them.

        The range then spans at most the share `widest` of the kernel's extremes, and just that
        unless it `may_clip`.
        """
        p = self._parameters(*self.operands(signals, 0)[1:])
        if self.custom:
            self.custom(self._as_shown(p.matrix * fold(p, self._epsilon)[0]), True)
        elif self.rounder.bits < 8:
            stretch = least_error_stretch(p, self.rounder.format, self._epsilon) * may_clip
            self._range.value["log_stretch"].assign(np.minimum(stretch, np.float32(np.log(widest))))

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        ending = self.sites[site].clamp
        # The FakeQuant of a large kernel takes longer than its convolution.
        may_fuse = mode.learns or (mode is Mode.DEPLOYED and is_only_scored())
        if mode is not Mode.TRAINING and (self.custom or not may_fuse):
            x, kernel, bias, floor = self._standing_operands(signals, site, mode)
            is_kept = (site, mode) in (self.kept_weights.value or ())
            z = convolve_fixed(self.linear, x, kernel) if is_kept else self.linear(x, kernel)
            return finish(self.grid_at(site), z, mode, floor, ending, bias)[0]
        x, *weights = self.operands(signals, site)
        x = tf.cast(x, self.working_dtype(mode))
        p, input_grid = self._parameters(*weights), signals[0].grid
        if mode is Mode.TRAINING:
            return self._train(x, p, input_grid, site)
        form = self.rounder.format
        matrix, bias, floor = training_weights(p, input_grid, form, self._epsilon, False, True)
        z = (convolve if mode.learns else convolve_forward)(self.linear, x, self._as_kernel(matrix))
        return finish(self.grid_at(site), z, mode, floor, ending, bias)[0]

    def _standing_operands(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Any]:
        """The input, the kernel, the bias, and the least scale of the result."""
        kept, program = self.kept_weights.value, self.sites[site].program
        if kept and (site, mode) in kept:
            return [tf.cast(signals[program.source(0) or 0].values, tf.float32), *kept[site, mode]]
        x, *weights = self.operands(signals, site)
        p, input_grid = self._parameters(*weights), signals[0].grid
        if mode is Mode.FLOAT:
            gain, bias = fold(p, self._epsilon)
            found = [self._as_kernel(p.matrix * gain), bias, 0.0]
        else:
            kernel, grid, _, bias = self._deployed(p, input_grid)
            found = [kernel, bias, least_output_scale(input_grid, grid.scale)]
        if kept is not None and not mode.learns and self.is_fixed_at(site):
            kept[site, mode] = found
        return [tf.cast(x, tf.float32), *found]

    def is_fixed_at(self, site: int) -> bool:
        """Whether the call applies weights that follow no input, to one of its inputs as it is."""
        program = self.sites[site].program
        return program.source(0) is not None and not program.inputs_of(program.results[1:])

    def rounded_weights(
        self, signals: Sequence[Signal], site: int, mode: Mode
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The kernel and the bias that `forward` would apply, in a layer without BN."""
        p, input_grid = self._parameters(*self.operands(signals, site)[1:]), signals[0].grid
        if mode is Mode.FLOAT:
            return self._as_kernel(p.matrix), fold(p, self._epsilon)[1]
        if self.custom or not mode.learns:
            kernel, _, _, bias = self._deployed(p, input_grid)
            return kernel, bias
        calls: Any = self.calls
        is_delayed = mode is Mode.TRAINING and self.rounder.delay
        rounding = calls >= self.rounder.delay * len(self.sites) if is_delayed else True
        matrix, bias, _ = training_weights(p, input_grid, self.rounder.format, 0.0, False, rounding)
        return self._as_kernel(matrix), bias

    def rounded_kernel(self) -> tf.Tensor:
        """`stored_kernel` in its own shape, rounded as in training but with no BN folded in."""
        stored = tf.convert_to_tensor(self.stored_kernel)
        matrix = self.linear.as_matrix(tf.reshape(stored, self.kernel_shape))
        rounded = self.rounder(matrix, True, self._range.value)
        return tf.reshape(self._as_kernel(rounded), stored.shape)

    def folded(self, signals: Sequence[Signal]) -> tuple[np.ndarray, np.ndarray]:
        """The unrounded matrix with BN folded in, and the gain on each column that does so."""
        p = self._parameters(*self.operands(signals, 0)[1:])
        gain = fold(p, self._epsilon)[0]
        return (p.matrix * gain).numpy(), gain.numpy()

    @property
    def kernel_format(self) -> TensorFormat:
        """How the kernel is held, whether by kqat's quantizer or by the user's own."""
        return (self.custom and self.custom.format) or self.rounder.format

    def kernel_facts(self, channels: int | None, form: TensorFormat, is_wide: bool) -> Kernel:
        """What a target must know of the kernel in this format. `channels` are its input's."""
        linear, shape = self.linear, self.kernel_shape
        kind: Any = "depthwise" if linear.kind == "scale" else linear.kind
        is_single = shape[:-2].num_elements() == 1 and set(linear.strides) == {1}
        if linear.kind == "conv" and is_single and channels == shape[-2]:
            kind = "pointwise"
        elif linear.kind == "conv" and shape[-2] * shape[:-4].num_elements() == 1 != channels:
            kind = "depthwise"
        if self.sites[0].shape[-1] == 1:
            form = form.resized(form.bits, Granularity.TENSOR)
        return Kernel(kind, shape.num_elements(), form, is_wide)

    def kernel_steps(self, signals: Sequence[Signal]) -> tf.Tensor:
        """For each output channel, the change that moves a weight by one code."""
        p = self._parameters(*self.operands(signals, 0)[1:])
        gain, bias = fold(p, self._epsilon)
        grid = weight_grid(p, gain, bias, Grid.unpack(signals[0].grid), self.rounder.format)
        return tf.math.divide_no_nan(grid.scale, tf.abs(gain))

    def deployed(self, signals: Sequence[Signal], site: int = 0) -> Deployed:
        """The kernel and the bias as the file holds them, in real values."""
        return self._deployed(self._parameters(*self.operands(signals, site)[1:]), signals[0].grid)

    def integers(self, signals: Sequence[Signal], site: int) -> IntegerWeights:
        """The same, as integers."""
        kernel, grid, codes, bias = self.deployed(signals, site)
        scale, zero = (np.atleast_1d(x) for x in (grid.scale, zero_point(grid, codes)))
        matrix = to_codes(self.linear.as_matrix(kernel), scale, zero)
        bias_scale = scale * Grid.unpack(signals[0].grid).scale.numpy()
        has_wide_input = (self.sites[site].format or TensorFormat()).bits > 8
        stored = np.iinfo(np.int64 if has_wide_input else np.int32)
        return IntegerWeights(
            self._as_kernel(matrix).numpy().astype(np.int8 if codes.bits <= 8 else np.int16),
            scale,
            zero,
            codes.bits,
            np.clip(to_codes(bias, bias_scale, 0), stored.min, stored.max).astype(stored.dtype),
            bias_scale,
        )

    def batch_moments(
        self, signals: Sequence[Signal], site: int
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """The count, mean and variance of what BN reads, under the deployed kernel."""
        p = self._parameters(*self.operands(signals, site)[1:])
        bare = [signal._replace(grid=no_grid()) for signal in signals]
        x, rounded, *_ = self._standing_operands(bare, site, Mode.CALIBRATING)
        unfolded = unfold(self.linear.as_matrix(rounded), p.matrix, fold(p, self._epsilon)[0])
        z = convolve_fixed(self.linear, x, self._as_kernel(unfolded))
        rows = tf.reshape(z if p.bias is None else z + p.bias, [-1, z.shape[-1]])
        mean, variance = np.array(tf.nn.moments(rows, [0]), np.float64)
        return rows.shape[0], mean, variance

    def _as_kernel(self, matrix: tf.Tensor) -> tf.Tensor:
        return self.linear.as_kernel(matrix, self.kernel_shape)

    def _as_shown(self, matrix: tf.Tensor) -> tf.Tensor:
        return matrix if self.shows_matrix else self._as_kernel(matrix)

    def _deployed(self, p: Parameters, packed: tf.Tensor) -> Deployed:
        input_grid = Grid.unpack(packed)
        gain, bias = fold(p, self._epsilon)
        if self.custom:
            kernel, grid, codes = self._round_custom(self.custom, p.matrix * gain, False)
        else:
            codes = self.rounder.format
            grid = weight_grid(p, gain, bias, input_grid, self.rounder.format)
            kernel = self._round(p.matrix if self.norm is None else p.matrix * gain, grid)
        return Deployed(kernel, grid, codes, round_bias(bias, input_grid, grid.scale))

    def _round(self, matrix: tf.Tensor, grid: Grid) -> tf.Tensor:
        if self.rounder.format.is_table:  # by a division, so that ties fall as in its embedding
            matrix = straight_through(round_half_up(matrix / grid.scale) * grid.scale, matrix)
        if self._has_marker:
            return self.marked(self._as_kernel(matrix), grid)
        return self._as_kernel(straight_through(snap(matrix, grid), matrix))

    @property
    def _has_marker(self) -> bool:
        # The converter refuses a per-channel FakeQuant elsewhere, and finds the grid without one.
        return not self.rounder.per_channel or self.linear.kind in ("conv", "depthwise")

    def marked(self, kernel: tf.Tensor, grid: Grid) -> tf.Tensor:
        """The kernel after the FakeQuant from which TensorFlow's converter takes its scales."""
        options = {"num_bits": self.rounder.bits, "narrow_range": self.rounder.narrow_range}
        if not self._has_marker:
            return kernel
        if not self.rounder.per_channel:
            fake_quant = tf.quantization.fake_quant_with_min_max_vars
            return fake_quant(kernel, grid.low, grid.high, **options)
        fake_quant = tf.quantization.fake_quant_with_min_max_vars_per_channel
        if self.linear.kind == "conv":
            return fake_quant(kernel, grid.low, grid.high, **options)
        spread = tf.reshape(kernel, [*self.kernel_shape[:-2], 1, -1])
        return tf.reshape(fake_quant(spread, grid.low, grid.high, **options), self.kernel_shape)

    def _round_custom(
        self, custom: CustomQuantizer, matrix: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, Grid, TensorFormat]:
        folded = self._as_shown(matrix)
        kernel = custom(folded, training)
        kernel = self._as_kernel(kernel) if self.shows_matrix else kernel
        if custom.format is None:
            p = Parameters(self.linear.as_matrix(kernel))
            grid = weight_grid(p, 1.0, 0.0, Grid.unpack(no_grid()), self.rounder.format)
            return self._round(p.matrix, grid), grid, self.rounder.format
        grid = custom.grid(folded)
        if custom.format.per_channel and not self.shows_matrix:
            by_column = [
                self.linear.as_matrix(tf.broadcast_to(limit, self.kernel_shape))[0]
                for limit in grid[:3]
            ]
            grid = Grid(*by_column)
        if custom.format.lowest < -_HIGHEST_CODE and custom.format.bits == NARROW:
            # Arm's kernels would overflow on the code -128. Only a symmetric grid is exported.
            is_centred = tf.equal(zero_point(grid, custom.format), 0)
            lowest = tf.where(is_centred, -_HIGHEST_CODE * grid.scale, grid.low)
            rounded = self.linear.as_matrix(kernel)
            kernel = self._as_kernel(straight_through(tf.maximum(rounded, lowest), rounded))
        return kernel, grid, custom.format

    def _train(self, x: tf.Tensor, p: Parameters, input_grid: tf.Tensor, site: int) -> Signal:
        step = self.count_step()
        live = self._is_live(site, step)
        if self.custom:
            matrix, bias, floor = self._train_custom(self.custom, p, input_grid, live)
        else:
            rounding = step is None or not self.rounder.delay or step >= self.rounder.delay
            matrix, bias, floor = training_weights(
                p, input_grid, self.rounder.format, self._epsilon, live, rounding
            )
        z = convolve_matrix(self.linear, x, tf.cast(matrix, x.dtype), self.kernel_shape)
        ending = (Mode.TRAINING, floor, self.sites[site].clamp)
        if live is False:
            return finish(self.grid_at(site), z, *ending, bias)[0]

        if live is True and p.bias is None:
            bias = None  # it is only BN's, folded
        norm = LiveNorm(p.gamma, p.beta, self._epsilon, live)
        replicas = tf.distribute.get_replica_context()
        is_replicated = replicas is not None and replicas.num_replicas_in_sync > 1
        if self.norm.synchronized and is_replicated:
            z, moments = normalize_across_replicas(
                z, bias, norm, lambda part: replicas.all_reduce("SUM", part)
            )
            signal = finish(self.grid_at(site), z, *ending)[0]
        else:
            signal, moments = finish(self.grid_at(site), z, *ending, bias, norm)
            if is_replicated:  # or each replica would go on to fold statistics of its own
                moments = replicas.all_reduce("MEAN", tf.stop_gradient(moments))
        self._move_statistics(p, moments, live)
        return signal

    def _train_custom(
        self, custom: CustomQuantizer, p: Parameters, input_grid: tf.Tensor, live: tf.Tensor | bool
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        gain, bias = fold(p, self._epsilon)
        gain = choose(live, tf.stop_gradient(gain), gain)
        kernel, grid, _ = self._round_custom(custom, p.matrix * gain, True)
        matrix = self.linear.as_matrix(kernel)
        matrix = choose(live, unfold(matrix, p.matrix, gain), matrix)
        bias = round_bias(bias, Grid.unpack(input_grid), grid.scale)
        return matrix, bias, least_output_scale(input_grid, grid.scale)

    def has_live_norm(self, site: int) -> bool:
        """Whether training starts with a BN on each batch's own statistics."""
        if self.norm is None or self.freeze_bn == 0:
            return False
        return self.norm.trainable and self.sites[site].follows_training

    def _is_live(self, site: int, step: tf.Tensor | None) -> tf.Tensor | bool:
        if not self.has_live_norm(site):
            return False
        return self.freeze_bn is None or step is None or step < self.freeze_bn

    def _move_statistics(self, p: Parameters, moments: tf.Tensor, live: tf.Tensor | bool) -> None:
        arguments = (p.mean, p.variance, moments, p.bias, float(self.norm.momentum), live)
        moved = run_small(moved_statistics, *arguments)
        for variable, new in zip(
            (self.norm.moving_mean, self.norm.moving_variance), moved, strict=True
        ):
            variable.assign(shaped_like(new, p.mean))
