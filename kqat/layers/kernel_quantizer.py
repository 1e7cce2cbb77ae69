"""Rounding the kernel of a `QuantizedLinear`: for training, for inference, and to integers.

The layer hands over its float `Parameters` and its input's grid, and gets weights back. It need not
know whether kqat's quantizer or the user's own has rounded them.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics import blocks, weights
from kqat.core.numerics import grid as grids
from kqat.core.numerics.grid import Flag, Grid, straight_through
from kqat.core.numerics.weights import Parameters, fold
from kqat.core.numerics.xla import Tensors
from kqat.core.quantizers import CustomQuantizer, WeightQuantizer
from kqat.core.tensor_format import TensorFormat

_HIGHEST_CODE = TensorFormat(grids.NARROW).highest


class DeployedWeights(NamedTuple):
    """A layer's weights as its file will hold them, but as real values.

    Attributes:
        kernel: The rounded kernel with batch normalization (BN) folded in, in Keras's layout.
        grid: The kernel's grid. Its fields are scalars, or have a value for each channel or block.
        format: How the kernel is held.
        bias: The folded bias, rounded to the accumulator's grid.
    """

    kernel: tf.Tensor
    grid: Grid
    format: TensorFormat
    bias: tf.Tensor


class IntegerWeights(NamedTuple):
    """A layer's weights as a file holds them. The real ones are `(kernel - zero_point) * scale`.

    Attributes:
        kernel: The codes, in Keras's layout.
        scale: One for each output channel, a column with one for each row of a table, or just one.
            With blocks, it is [blocks, channels] for a kernel, and [rows, blocks] for a table.
        zero_point: The code that stands for 0, for each scale.
        bits: The width that the codes fit in.
        bias: The bias's codes. Their zero point is 0. A dynamic layer has float32 values here.
        bias_scale: The input's scale times `scale`, or ones in a dynamic layer.
    """

    kernel: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    bits: int
    bias: np.ndarray
    bias_scale: np.ndarray


class KernelQuantizer:
    """Rounds one layer's kernel with the quantizer that the layer was given.

    There are three cases:

    - The quantizer is kqat's `WeightQuantizer`. It is then `builtin`, and `custom` is None.
    - It is the user's own, and ends in a FakeQuant operator. `custom` then does all the rounding.
    - It is the user's own, and shows no grid. `custom` then only changes the kernel's values, and a
      default `builtin` rounds the result.

    Args:
        layer: The layer, with its `quantizer` set. It gets the quantizer's variables.

    Attributes:
        builtin: The `WeightQuantizer`.
        custom: The wrapper around the user's quantizer, or None.
        variables: The variables of `builtin`, by name.
        format: How the kernel is held, whichever of the two rounds it.
    """

    def __init__(self, layer: Any) -> None:
        self._linear, self._shape = layer.linear, layer.kernel_shape
        self._shows_matrix = layer.shows_matrix
        channels, view = layer.sites[0].shape[-1], compat.TfmotView(layer)
        matrix = (self._shape.num_elements() // (channels or 1), channels)
        self._is_dynamic, self.custom = layer.sites[0].is_float, None
        if not isinstance(layer.quantizer, WeightQuantizer):
            shape = matrix if self._shows_matrix else tuple(self._shape)
            self.custom = CustomQuantizer(layer.quantizer, shape, view)
        self.builtin = WeightQuantizer() if self.custom else layer.quantizer
        self.variables = self.builtin.build(matrix, "kernel", view)
        self.format: TensorFormat = (self.custom and self.custom.format) or self.builtin.format

    def fit_range(self, p: Parameters, widest: float, may_clip: bool, costs: Any) -> None:
        """Set the kernel's range from its values. See `LinearWeights.fit_weight_range`."""
        if self.custom:
            self.custom(self._as_shown(p.matrix * fold(p)[0]), True)
        elif self.format.bits < 8 and not self.format.is_table:
            form, by_row = self.format, tf.constant(1.0)
            if costs is not None:
                by_row = blocks.in_blocks(tf.constant(costs, tf.float32)[:, None], form)
            stretch = weights.least_error_stretch(self._in_blocks(p), form, by_row) * may_clip
            self.variables["log_stretch"].assign(np.minimum(stretch, np.float32(np.log(widest))))

    def for_training(
        self, p: Parameters, input_grid: tf.Tensor, live: Flag = False, rounding: Flag = True
    ) -> Tensors:
        """Round the weights with gradients. Arguments and results are `training_weights`'s."""
        if not self.custom:
            arguments = self._in_blocks(p), input_grid, self.format, live, rounding
            matrix, *others = weights.training_weights(*arguments)
            return [blocks.as_matrix(matrix), *others]
        gain, bias = fold(p)
        gain = grids.choose(live, tf.stop_gradient(gain), gain)
        kernel, grid = self._round_custom(self.custom, p.matrix * gain, True)
        matrix = self._linear.as_matrix(kernel)
        matrix = grids.choose(live, weights.unfold(matrix, p.matrix, gain), matrix)
        bias = weights.round_bias(bias, Grid.unpack(input_grid), grid.scale)
        return matrix, bias, weights.least_output_scale(input_grid, grid.scale)

    def deployed_weights(self, p: Parameters, packed: tf.Tensor) -> DeployedWeights:
        """Fold and round the weights as a file holds them. `packed` is the input's grid."""
        input_grid = Grid.unpack(packed)
        gain, bias = fold(p)
        if self.custom:
            kernel, grid = self._round_custom(self.custom, p.matrix * gain, False)
        else:
            p = self._in_blocks(p)
            grid = weights.weight_grid(p, gain, bias, input_grid, self.format)
            kernel = self._round(p.matrix if p.variance is None else p.matrix * gain, grid)
        bias = weights.round_bias(bias, input_grid, grid.scale)
        return DeployedWeights(kernel, grid, self.format, bias)

    def integer_weights(
        self, p: Parameters, packed: tf.Tensor, has_wide_input: bool
    ) -> IntegerWeights:
        """Convert the deployed weights to codes. An input of over 8 bits has an int64 bias."""
        kernel, grid, form, bias = self.deployed_weights(p, packed)
        scale, zero = (np.atleast_1d(x) for x in (grid.scale, grids.zero_point(grid, form)))
        reals = blocks.in_blocks(self._linear.as_matrix(kernel), form)
        matrix = grids.to_codes(reals, scale, zero, np.int8 if form.bits <= 8 else np.int16)
        codes = self.as_kernel(matrix.reshape(-1, matrix.shape[-1])).numpy()
        if self._is_dynamic:
            scale, zero = (x[:, 0] if form.block_size else x for x in (scale, zero))
            ones = np.ones(bias.shape, np.float32)
            return IntegerWeights(codes, scale, zero, form.bits, bias.numpy(), ones)
        bias_scale = scale * Grid.unpack(packed).scale.numpy()
        stored = np.iinfo(np.int64 if has_wide_input else np.int32)
        bias = np.clip(grids.to_codes(bias, bias_scale, 0), stored.min, stored.max)
        return IntegerWeights(codes, scale, zero, form.bits, bias.astype(stored.dtype), bias_scale)

    def steps(self, p: Parameters, packed: tf.Tensor) -> tf.Tensor:
        """Compute the change that moves a float weight by one code. It broadcasts to the matrix."""
        gain, bias = fold(p)
        grid = weights.weight_grid(self._in_blocks(p), gain, bias, Grid.unpack(packed), self.format)
        return tf.math.divide_no_nan(blocks.for_each_weight(grid.scale, self.format), tf.abs(gain))

    def _in_blocks(self, p: Parameters) -> Parameters:
        return p._replace(matrix=blocks.in_blocks(p.matrix, self.format))

    def as_kernel(self, matrix: tf.Tensor) -> tf.Tensor:
        """Turn a matrix with a column for each output channel into the kernel's own shape."""
        return self._linear.as_kernel(matrix, self._shape)

    def _as_shown(self, matrix: tf.Tensor) -> tf.Tensor:
        """Lay a matrix out as the user's quantizer expects it."""
        return matrix if self._shows_matrix else self.as_kernel(matrix)

    def _round(self, matrix: tf.Tensor, grid: Grid) -> tf.Tensor:
        """Round a folded matrix to a grid of `builtin`, and return it as a kernel."""
        if self.format.is_table:  # by a division, so that ties fall as in its embedding
            matrix = straight_through(grids.round_half_up(matrix / grid.scale) * grid.scale, matrix)
        if self._has_marker:
            return self.with_fake_quant(self.as_kernel(matrix), grid)
        return self.as_kernel(blocks.as_matrix(straight_through(grids.snap(matrix, grid), matrix)))

    @property
    def _has_marker(self) -> bool:
        # The converter refuses a per-channel FakeQuant elsewhere, and finds the grid without one.
        return not self.format.per_channel or self._linear.kind in ("conv", "depthwise")

    def with_fake_quant(self, kernel: tf.Tensor, grid: Grid) -> tf.Tensor:
        """Pass a kernel through the FakeQuant that shows TensorFlow's converter its scales."""
        options = {"num_bits": self.format.bits, "narrow_range": self.format.narrow}
        if not self._has_marker:
            return kernel
        if not self.format.per_channel:
            return grids.fake_quant(kernel, grid, self.format)
        fake_quant = tf.quantization.fake_quant_with_min_max_vars_per_channel
        if self._linear.kind == "conv":
            return fake_quant(kernel, grid.low, grid.high, **options)
        spread = tf.reshape(kernel, [*self._shape[:-2], 1, -1])
        return tf.reshape(fake_quant(spread, grid.low, grid.high, **options), self._shape)

    def _round_custom(
        self, custom: CustomQuantizer, matrix: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, Grid]:
        """Round a folded matrix with the user's quantizer. Returns the kernel and its grid."""
        folded, form, as_matrix = self._as_shown(matrix), self.format, self._linear.as_matrix
        kernel = custom(folded, training)
        kernel = self.as_kernel(kernel) if self._shows_matrix else kernel
        if custom.format is None:
            p = Parameters(as_matrix(kernel))
            grid = weights.weight_grid(p, 1.0, 0.0, Grid.unpack(grids.no_grid()), form)
            return self._round(p.matrix, grid), grid
        grid = custom.grid(folded)
        if form.per_channel and not self._shows_matrix:
            grid = Grid(*(as_matrix(tf.broadcast_to(field, self._shape))[0] for field in grid[:3]))
        if form.lowest < -_HIGHEST_CODE and form.bits == grids.NARROW:
            # Arm's kernels would overflow on the code -128. Only a symmetric grid is exported.
            is_centred = tf.equal(grids.zero_point(grid, form), 0)
            lowest = tf.where(is_centred, -_HIGHEST_CODE * grid.scale, grid.low)
            rounded = as_matrix(kernel)
            kernel = self.as_kernel(straight_through(tf.maximum(rounded, lowest), rounded))
        return kernel, grid
