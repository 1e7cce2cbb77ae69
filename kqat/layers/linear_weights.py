"""The weights of a `QuantizedLinear`: its variables, and the views that other packages read.

`linear.QuantizedLinear` adds the forward pass to this base class. `kernel_quantizer` does the
rounding.

Many methods take `signals`, the inputs of one call of the layer. The bias's grid depends on the
input's, and a tied or computed kernel arrives among the inputs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import Grid, no_grid
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.structure import Structure
from kqat.core.numerics.weights import Parameters, fold
from kqat.core.quantizers import read
from kqat.core.targets import KernelDescription
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.layers.base import QuantizedLayer, Signal
from kqat.layers.kernel_quantizer import DeployedWeights, IntegerWeights, KernelQuantizer
from kqat.layers.versioned import Untracked

KERNEL, BIAS = 1, 2  # their positions among a linear layer's operands, after the input


class LinearWeights(QuantizedLayer):
    """A kernel, a bias, and the batch normalization (BN) that is folded into them.

    Args:
        sites: As for `QuantizedLayer`. The first one's attributes describe the `Linear`.
        quantizer: A `WeightQuantizer` or another tfmot quantizer, or the configuration of one.
        kernel_shape: The kernel's shape, in Keras's layout.
        norm: The Keras BN layer to fold in, or None.
        freeze_bn: The training step from which BN uses its moving statistics, or None for never.
        shows_matrix: Whether the user's quantizer gets the kernel as a matrix with a column for
            each output channel. tfmot's per-axis quantizers take the last axis for the channels,
            which in some kernels it is not.

    Attributes:
        linear: The map that applies the kernel.
        kernel_format: How the kernel is held. Read this, and not a quantizer's options.
        quantizer: The quantizer as it was given. It is saved with the layer.
        custom: The `CustomQuantizer` that wraps `quantizer`, or None if that is kqat's own.
        builtin_quantizer: `quantizer` if that is kqat's own, and otherwise a default
            `WeightQuantizer`.
        cached_weights: A cache for `Replay.caching_weights`. While its value is a dict, inference
            folds and rounds the weights only once, and the kernel gets no gradient.
    """

    keras: Any = None  # so that only subclasses are registered with Keras, as no file names this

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
        self.cached_weights = Untracked(None)
        self.freeze_bn = freeze_bn
        self.shows_matrix = shows_matrix
        self.norm = self.deserialize(norm)
        if self.norm is not None and not self.norm.built:
            self.norm.build(self.sites[0].shape)

        self.quantizer = self.deserialize(quantizer)
        self._rounding = KernelQuantizer(self)
        self.custom, self.builtin_quantizer = self._rounding.custom, self._rounding.builtin
        self.kernel_format = self._rounding.format

    def arguments(self) -> dict[str, Any]:
        return {
            **super().arguments(),
            "quantizer": self.serialize(self.quantizer),
            "kernel_shape": self.kernel_shape.as_list(),
            "norm": self.serialize(self.norm),
            "freeze_bn": self.freeze_bn,
            "shows_matrix": self.shows_matrix,
        }

    @property
    def kernel(self) -> compat.Variable | None:
        """The float kernel's variable. None if the kernel is computed, reshaped or tied."""
        return self._own_operand(KERNEL)

    @property
    def bias(self) -> compat.Variable | None:
        """The float bias's variable. None if the bias is absent, computed or reshaped."""
        return self._own_operand(BIAS)

    @property
    def structure(self) -> Structure | None:
        """The zeros or clusters that `kernel` keeps, if it was pruned or clustered."""
        entries, kernel = self.own.entries if self.own else [], self.stored_kernel
        return next((spec.structure for spec, variable in entries if variable is kernel), None)

    @property
    def stored_kernel(self) -> compat.Variable | None:
        """The variable that holds the kernel's values in their order, in any shape, or None."""
        return self._stored_operand(KERNEL, self.kernel_shape.num_elements())

    @property
    def stored_bias(self) -> compat.Variable | None:
        """The variable that holds the bias's values in their order, in any shape, or None."""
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
        """Gather the operands, BN's variables and the kernel's range into one record."""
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

    def _input_grid(self, signals: Sequence[Signal]) -> tf.Tensor:
        """The packed grid on which the bias's depends. A dynamic layer has a float bias."""
        return no_grid() if self.sites[0].is_float else signals[0].grid

    def _parameters_at(self, signals: Sequence[Signal], site: int = 0) -> Parameters:
        return self._parameters(*self.operands(signals, site)[KERNEL:])

    def fit_weight_range(
        self,
        signals: Sequence[Signal],
        widest: float = 1.0,
        may_clip: bool = True,
        costs: np.ndarray | None = None,
    ) -> None:
        """Set the kernel's range from its present values.

        This affects a kernel of under 8 bits, or one with a custom quantizer. Any other range
        simply follows the kernel's extremes.

        Args:
            signals: The inputs of the layer's first call.
            widest: The greatest share of the kernel's extremes that the range may span.
            may_clip: Whether to narrow the range further, to where the squared error is least.
            costs: What a unit of that error costs in each row of the matrix. None weighs all alike.
        """
        self._rounding.fit_range(self._parameters_at(signals), widest, may_clip, costs)

    def rounded_kernel(self) -> tf.Tensor:
        """Round `stored_kernel` as training does, but with no BN folded in. It keeps its shape."""
        stored = tf.convert_to_tensor(self.stored_kernel)
        matrix = self.linear.as_matrix(tf.reshape(stored, self.kernel_shape))
        rounded = self.builtin_quantizer(matrix, True, self._rounding.variables)
        return tf.reshape(self._rounding.as_kernel(rounded), stored.shape)

    def folded_matrix(self, signals: Sequence[Signal]) -> tuple[np.ndarray, np.ndarray]:
        """Fold BN into the kernel without rounding, given the inputs of the layer's first call.

        Returns:
            The folded matrix [inputs, channels], and the gain that BN put on each channel.
        """
        p = self._parameters_at(signals)
        gain = fold(p)[0]
        return (p.matrix * gain).numpy(), gain.numpy()

    def describe_kernel(
        self, channels: int | None, form: TensorFormat, is_wide: bool
    ) -> KernelDescription:
        """Describe the kernel, so that a target can say whether and how it stores it.

        Args:
            channels: How many channels the input has, or None if that is unknown.
            form: The format to consider, which need not be the present one.
            is_wide: Whether the activations have 16 bits.
        """
        linear, shape = self.linear, self.kernel_shape
        kind: Any = "depthwise" if linear.kind == "scale" else linear.kind
        is_single = shape[:-2].num_elements() == 1 and set(linear.strides) == {1}
        if linear.kind == "conv" and is_single and channels == shape[-2]:
            kind = "pointwise"
        elif linear.kind == "conv" and shape[-2] * shape[:-4].num_elements() == 1 != channels:
            kind = "depthwise"
        site, size = self.sites[0], shape.num_elements()
        if site.shape[-1] == 1 and not form.block_size:
            form = form.resized(form.bits, Granularity.TENSOR)
        inputs = size // (site.shape[-1] or 1) if site.is_float else None
        return KernelDescription(kind, size, form, is_wide, inputs)

    def kernel_steps(self, signals: Sequence[Signal]) -> tf.Tensor:
        """Compute the change that moves a float weight by one code. It broadcasts to the matrix."""
        return self._rounding.steps(self._parameters_at(signals), self._input_grid(signals))

    def deployed_weights(self, signals: Sequence[Signal], site: int = 0) -> DeployedWeights:
        """Fold and round the weights as a file holds them, from the inputs at `site`."""
        return self._rounding.deployed_weights(
            self._parameters_at(signals, site), self._input_grid(signals)
        )

    def integer_weights(self, signals: Sequence[Signal], site: int) -> IntegerWeights:
        """Compute the codes and scales that a file holds, from the inputs at `site`."""
        is_wide = (self.sites[site].format or TensorFormat()).bits > 8
        p = self._parameters_at(signals, site)
        return self._rounding.integer_weights(p, self._input_grid(signals), is_wide)

    def with_fake_quant(self, kernel: tf.Tensor, grid: Grid) -> tf.Tensor:
        """Pass a kernel through the FakeQuant from which TensorFlow's converter takes its scales.

        The arguments are fields of `DeployedWeights`. The layer must have no custom quantizer.
        """
        return self._rounding.with_fake_quant(kernel, grid)
