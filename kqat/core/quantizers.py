"""The quantizers that say how a kernel or an activation is rounded.

`WeightQuantizer` and `ActivationQuantizer` are kqat's own. They are frozen records of options,
which `annotate` makes from a scheme and each quantized layer saves in its configuration. They also
implement the `Quantizer` interface of the TensorFlow Model Optimization Toolkit (tfmot): `build`
makes variables on a layer, and a call rounds a tensor with them.

`CustomQuantizer` adapts any other tfmot quantizer, so that kqat can read its format and its grid.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.activations import activate
from kqat.core.numerics.blocks import in_blocks
from kqat.core.numerics.grid import NARROW, Grid, fake_quant, grid_over, no_grid
from kqat.core.numerics.ranges import HORIZON, RangeState, advance, current_grid
from kqat.core.numerics.weights import Parameters, training_weights
from kqat.core.numerics.xla import run_fused
from kqat.core.tensor_format import Granularity, TensorFormat

Weights = dict[str, Any]  # a quantizer's variables by name, as its `build` returns them


@dataclass(frozen=True)
class _Quantizer(compat.TfmotQuantizer):
    """The options that weights and activations have in common.

    Attributes:
        bits: The width of a code.
        symmetric: Whether the range is centred on zero.
        narrow_range: Whether the lowest code is left out.
        delay: How many training steps pass before rounding starts.
        learned: Whether the range is trained by gradient, as in Esser et al., 2020, "Learned Step
            Size Quantization" (LSQ, arXiv:1902.08153).
    """

    bits: int = 8
    symmetric: bool = False
    narrow_range: bool = False
    delay: int = 0
    learned: bool = False

    @property
    def format(self) -> TensorFormat:
        """How the rounded tensor is held. The fields above are only its saved form."""
        return TensorFormat(self.bits, self.symmetric, self.narrow_range)

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@compat.register
@dataclass(frozen=True)
class WeightQuantizer(_Quantizer):
    """Rounds a kernel, whose channels are on the last axis, on a range taken from its extremes.

    Attributes:
        per_channel: Whether each output channel has a scale of its own.
        is_table: Whether the channels are also the rows of a tied embedding table. They then take
            only the scales that such a table can hold.
        block_size: How many inputs of a channel share a scale, or None for all of them.
        dynamic: Whether the layer's results are floats. A table's scales are then floats too.
    """

    symmetric: bool = True
    narrow_range: bool = True
    per_channel: bool = True
    is_table: bool = False
    block_size: int | None = None
    dynamic: bool = False

    @property
    def format(self) -> TensorFormat:
        granularity = Granularity.of(self.per_channel)
        if self.block_size or (self.is_table and self.dynamic):
            granularity = Granularity.BLOCK if self.block_size else Granularity.ROW
        form = super().format.resized(self.bits, granularity, self.block_size)
        return dataclasses.replace(form, is_table=self.is_table)

    def build(self, tensor_shape: Any, name: str, layer: Any) -> Weights:
        """Add the quantizer's variables to `layer`, and return them by name.

        Below 8 bits, or with a learned range, there is one: `log_stretch`, the logarithm of the
        range's ratio to the kernel's extremes. Otherwise there is none.
        """
        if self.format.bits >= 8 and not self.learned:
            return {}
        shape: Any = (tensor_shape[-1],) if self.format.per_channel else ()
        if self.block_size:
            shape = (math.prod(tensor_shape[:-1]) // self.block_size, 1, *shape)
        # Weight decay pulls a logarithm to 0, so to the kernel's extremes, never to a zero scale.
        stretch = layer.add_weight(f"{name}_log_stretch", shape=shape, trainable=self.learned)
        return {"log_stretch": stretch}

    def __call__(self, inputs: tf.Tensor, training: Any, weights: Weights, **_: Any) -> tf.Tensor:
        """Round a kernel as a training step does, with no batch normalization folded in."""
        matrix = in_blocks(tf.reshape(inputs, [-1, inputs.shape[-1]]), self.format)
        parameters = Parameters(matrix, log_stretch=read(weights.get("log_stretch")))
        rounded = training_weights(parameters, no_grid(), self.format, False, True)[0]
        return tf.reshape(rounded, inputs.shape)


@compat.register
@dataclass(frozen=True)
class ActivationQuantizer(_Quantizer):
    """Rounds a tensor on one range, which is pinned by `range` or else taken from the data.

    Attributes:
        range: The least and the greatest value, or None to follow the data.
        freeze_at: The training step from which the range stands still, or None for never.
        margin: Extra room below the least value seen, in the tensor's own units.
    """

    range: tuple[float, float] | None = None
    freeze_at: int | None = None
    margin: float = 0.0

    def __post_init__(self) -> None:
        if self.range is not None:
            object.__setattr__(self, "range", tuple(map(float, self.range)))

    @property
    def follows_data(self) -> bool:
        """Whether training may move the range."""
        return self.range is None and self.freeze_at != 0

    def build(self, tensor_shape: Any, name: str, layer: Any) -> Weights:
        """Add the quantizer's variables to `layer`, and return them by name.

        `state` is a packed `RangeState`. A learned range also has `log_stretch`, the logarithms of
        the factors on its lower and its upper limit.
        """
        start = RangeState() if self.range is None else RangeState(*self.range, batches=HORIZON)
        options = {"initializer": lambda *_, **__: tf.constant(list(start)), "trainable": False}
        state = layer.add_weight(f"{name}_state", shape=(len(start),), **options)
        if not self.learned:
            return {"state": state}
        stretch = layer.add_weight(f"{name}_log_stretch", shape=(2,), trainable=True)
        return {"state": state, "log_stretch": stretch}

    def grid(self, weights: Weights, floor: tf.Tensor | float, training: bool) -> tf.Tensor:
        """Compute the packed grid of the range as it stands.

        Args:
            weights: What `build` returned.
            floor: The least scale that the grid may have. A pinned range ignores it.
            training: Whether a training step asks. The grid is then inactive during the delay, and
                while its range is provisional.
        """
        floor = floor if self.range is None else 0.0
        tensors = (read(weights["state"]), floor, read(weights.get("log_stretch")))
        arguments = (*tensors, self.format, self.margin, self.delay if training else None)
        if training and not self.learned:
            return run_fused(current_grid, *arguments)
        return current_grid(*arguments)

    def observe(
        self, weights: Weights, extremes: tf.Tensor | None, calls_per_step: int = 1
    ) -> None:
        """Count one call in training, and move the range toward the batch's extremes.

        Args:
            weights: What `build` returned.
            extremes: The batch's least and greatest value, of shape [2]. None if the range does not
                follow the data.
            calls_per_step: How many calls make one training step. The range moves after the last.
        """
        if not self.follows_data and not self.delay:
            return
        extremes = tf.zeros(2) if extremes is None else extremes  # the step still counts
        replicas = tf.distribute.get_replica_context()
        if replicas is not None and replicas.num_replicas_in_sync > 1:
            extremes = replicas.all_gather(tf.reshape(extremes, [1, 2]), axis=0)
        freeze_at = self.freeze_at if self.range is None else 0
        state = read(weights["state"])
        # With fewer bits, clipping the rare values gains more than it loses.
        options = (calls_per_step, freeze_at, self.learned, self.format.bits >= NARROW)
        weights["state"].assign(run_fused(advance, state, extremes, *options))

    def __call__(self, inputs: tf.Tensor, training: Any, weights: Weights, **_: Any) -> tf.Tensor:
        """Round a tensor. In training, this also moves the range."""
        grid = self.grid(weights, 0.0, bool(training))
        if not training:
            return fake_quant(inputs, Grid.unpack(grid), self.format)
        result = activate(inputs, grid, observe=self.follows_data, learn=self.learned)
        self.observe(weights, result.extremes)
        return result.values


class CustomQuantizer:
    """Wraps a tfmot `Quantizer` that is not kqat's own.

    The wrapped quantizer rounds for itself. kqat traces one call of it, and reads the format and
    the limits from the FakeQuant operator that gives its result.

    Args:
        inner: The user's quantizer.
        shape: The shape of the tensor that it rounds.
        layer: The layer that gets its variables. With None they belong to no layer, which is enough
            to find the format.

    Attributes:
        weights: The wrapped quantizer's variables, by name.
        format: How it holds the tensor, or None if its result comes from no FakeQuant operator.
    """

    def __init__(self, inner: Any, shape: compat.Shape, layer: Any = None) -> None:
        self.inner = inner
        built = inner.build(tf.TensorShape(shape), "custom", layer or _LooseVariables()) or {}
        self.weights = {name: compat.as_tf_variable(value) for name, value in built.items()}
        self.format: TensorFormat | None = None
        self._shape = [size or 1 for size in shape]
        self._limits = tf.function(self._trace_limits, autograph=False).get_concrete_function()

    def __call__(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        return self.inner(x, training, self.weights)

    def _trace_limits(self, x: tf.Tensor | None = None) -> tuple[tf.Tensor, ...]:
        """Trace the quantizer, set `format`, and return its FakeQuant's limits if it has one."""
        op = self(tf.zeros(self._shape) if x is None else x, False).op
        while op.type in ("Identity", "IdentityN"):
            op = op.inputs[0].op
        if not op.type.startswith("FakeQuantWithMinMax"):
            return ()
        granularity = Granularity.of(op.type.endswith("PerChannel"))
        bits, narrow = op.get_attr("num_bits"), op.get_attr("narrow_range")
        self.format = TensorFormat(bits, narrow=narrow, granularity=granularity)
        if op.type.endswith("Args"):
            return tf.constant(op.get_attr("min")), tf.constant(op.get_attr("max"))
        return op.inputs[1], op.inputs[2]

    def grid(self, x: tf.Tensor | None = None) -> Grid:
        """The grid that FakeQuant nudges its limits to. Pass `x` if the limits may depend on it."""
        assert self.format is not None
        with_values = tf.function(self._trace_limits, autograph=False)
        low, high = map(tf.stop_gradient, self._limits() if x is None else with_values(x))
        return grid_over(low, high, self.format, float(np.finfo(np.float32).tiny))


class _LooseVariables:
    """Stands in for a layer, to look at a quantizer before its layer exists."""

    def add_weight(self, name: str, shape: Any = None, **_: Any) -> tf.Variable:
        return tf.Variable(tf.zeros(shape or ()), name=name, trainable=False)


def read(variable: Any) -> tf.Tensor | None:
    """Read a variable of either Keras as a tensor. None stays None."""
    return None if variable is None else tf.convert_to_tensor(variable)
