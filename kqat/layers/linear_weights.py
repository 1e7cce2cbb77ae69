"""x"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import Grid
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.structure import Structure
from kqat.core.numerics.weights import Parameters, fold, weight_grid
from kqat.core.quantizers import read
from kqat.core.targets import Kernel
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.layers.base import QuantizedLayer, Signal
from kqat.layers.kernel_quantizer import DeployedWeights, IntegerWeights, KernelQuantizer
from kqat.layers.versioned import Untracked

KERNEL, BIAS = 1, 2  # their positions among a linear layer's operands, after the input


class LinearWeights(QuantizedLayer):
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
        self.norm = self.restored(norm)
        if self.norm is not None and not self.norm.built:
            self.norm.build(self.sites[0].shape)

        self.quantizer = self.restored(quantizer)
        self._rounding = KernelQuantizer(self)
        self.custom, self.rounder = self._rounding.custom, self._rounding.builtin
        self.kernel_format = self._rounding.format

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
        return self._own_operand(KERNEL)

    @property
    def bias(self) -> compat.Variable | None:
        return self._own_operand(BIAS)

    @property
    def structure(self) -> Structure | None:
        """The zeros or clusters that `kernel` keeps, if it was pruned or clustered."""
        entries, kernel = self.own.entries if self.own else [], self.stored_kernel
        return next((spec.structure for spec, variable in entries if variable is kernel), None)

    @property
    def stored_kernel(self) -> compat.Variable | None:
        """The variable whose values are the kernel's, in their order, whatever its shape."""
        return self._stored_operand(KERNEL, self.kernel_shape.num_elements())

    @property
    def stored_bias(self) -> compat.Variable | None:
        return self._stored_operand(BIAS, self.sites[0].shape[-1])

    def _stored_operand(self, index: int, size: int | None) -> compat.Variable | None:
        program = self.sites[0].program
        source = program.reshaped_weight(index) if index < len(program.results) else None
        variable = None if source is None else self.own.entries[source][1]
        return variable if variable is not None and np.prod(variable.shape) == size else None

    def _own_operand(self, index: int) -> compat.Variable | None:
        program = self.sites[0].program
        source = program.source(index, "Weight") if index < len(program.results) else None
        return None if source is None else self.own.entries[source][1]

    def _parameters(self, kernel: tf.Tensor, bias: tf.Tensor | None = None) -> Parameters:
        stretch = read(self._rounding.variables.get("log_stretch"))
        p = Parameters(self.linear.as_matrix(kernel), bias, log_stretch=stretch)
        if self.norm is None:
            return p
        mean = read(self.norm.moving_mean)
        return p._replace(
            gamma=read(self.norm.gamma) if self.norm.scale else tf.ones_like(mean),
            beta=read(self.norm.beta) if self.norm.center else tf.zeros_like(mean),
            mean=mean,
            variance=read(self.norm.moving_variance),
            epsilon=float(self.norm.epsilon),
        )

    def _parameters_at(self, signals: Sequence[Signal], site: int = 0) -> Parameters:
        return self._parameters(*self.operands(signals, site)[KERNEL:])

    def fit_weight_range(
        self, signals: Sequence[Signal], widest: float = 1.0, may_clip: bool = True
    ) -> None:
        self._rounding.fit_range(self._parameters_at(signals), widest, may_clip)

    def rounded_kernel(self) -> tf.Tensor:
        """`stored_kernel` in its own shape, rounded as in training but with no BN folded in."""
        stored = tf.convert_to_tensor(self.stored_kernel)
        matrix = self.linear.as_matrix(tf.reshape(stored, self.kernel_shape))
        rounded = self.rounder(matrix, True, self._rounding.variables)
        return tf.reshape(self._rounding.as_kernel(rounded), stored.shape)

    def folded(self, signals: Sequence[Signal]) -> tuple[np.ndarray, np.ndarray]:
        """The unrounded matrix with BN folded in, and the gain on each column that does so."""
        p = self._parameters_at(signals)
        gain = fold(p)[0]
        return (p.matrix * gain).numpy(), gain.numpy()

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
        p = self._parameters_at(signals)
        gain, bias = fold(p)
        grid = weight_grid(p, gain, bias, Grid.unpack(signals[0].grid), self.kernel_format)
        return tf.math.divide_no_nan(grid.scale, tf.abs(gain))

    def deployed(self, signals: Sequence[Signal], site: int = 0) -> DeployedWeights:
        return self._rounding.deployed(self._parameters_at(signals, site), signals[0].grid)

    def integers(self, signals: Sequence[Signal], site: int) -> IntegerWeights:
        is_wide = (self.sites[site].format or TensorFormat()).bits > 8
        p = self._parameters_at(signals, site)
        return self._rounding.integers(p, signals[0].grid, is_wide)

    def marked(self, kernel: tf.Tensor, grid: Grid) -> tf.Tensor:
        return self._rounding.marked(kernel, grid)
