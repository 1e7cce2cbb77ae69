"""The layer that holds an activation's range, and rounds the activation to it.

Each quantized operator ends in `apply_epilogue`, which adds the bias or batch normalization (BN),
clamps, and rounds on an `ActivationGrid`. The arithmetic is in `numerics.activations`, and the way
that a range follows the data is in `numerics.ranges`.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.numerics import grid as grids
from kqat.core.numerics.activations import activate
from kqat.core.numerics.batch_norm import LiveNorm
from kqat.core.numerics.grid import Clamp, Grid
from kqat.core.numerics.ranges import HORIZON, PROVISIONAL, RangeState
from kqat.core.numerics.xla import run_inline, shaped_like
from kqat.core.quantizers import ActivationQuantizer, CustomQuantizer
from kqat.core.tensor_format import TensorFormat
from kqat.layers.base import Mode, Signal, mode_of
from kqat.layers.versioned import Untracked, VersionedLayer


class Epilogue(NamedTuple):
    """What comes between an operator's raw result and its rounding.

    Attributes:
        clamp: The limits of the fused activation function.
        floor: The least scale to which the operator's integer kernel can rescale its result.
        bias: A value to add to each channel, or None.
        norm: BN on the batch's own statistics, or None. It replaces the bias while it is live.
    """

    clamp: Clamp = grids.NO_CLAMP
    floor: tf.Tensor | float = 0.0
    bias: tf.Tensor | None = None
    norm: LiveNorm | None = None


class ActivationGrid(VersionedLayer):
    """An activation's range, and the rounding to it.

    A grid with a single producer sits inside that layer, which fuses it with its bias and clamp. A
    shared grid, such as that of a concatenation's inputs, is a layer of the model. It is called
    after each of its producers.

    Args:
        quantizer: An `ActivationQuantizer` or another tfmot quantizer, or the configuration of one.
        shape: The activation's shape.
        calls_per_step: How many producers call it in each training step.

    Attributes:
        quantizer: The quantizer as it was given. It is saved with the layer.
        custom: The `CustomQuantizer` that wraps `quantizer`, or None if that is kqat's own.
    """

    def __init__(
        self, quantizer: Any, shape: compat.Shape, calls_per_step: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.quantizer = self.deserialize(quantizer)
        self.calls_per_step = calls_per_step
        self._shape = Untracked(tuple(shape))
        view = compat.TfmotView(self)
        self.custom = None
        if isinstance(self.quantizer, ActivationQuantizer):
            self._state = Untracked(self.quantizer.build(shape, "range", view))
        else:
            self.custom = CustomQuantizer(self.quantizer, shape, view)
            self.seen = compat.add_variable(self, "seen", float(not self.custom.weights), False)

    def arguments(self) -> dict[str, Any]:
        quantizer, shape = self.serialize(self.quantizer), self._shape.value
        return {"quantizer": quantizer, "shape": shape, "calls_per_step": self.calls_per_step}

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(tensor.shape) for tensor in inputs]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None) -> list[tf.Tensor]:
        """As a shared grid, round one producer's values. They come with an inactive grid."""
        values, request = inputs
        least = Grid.unpack(request).scale
        return list(self.apply(values, mode_of(training), Epilogue(), least)[0])

    @property
    def format(self) -> TensorFormat:
        """How the activation is held."""
        return (self.custom and self.custom.format) or self.quantizer.format

    def widen_for(self, request: tf.Tensor) -> bool:
        """Grow a shared grid's range until it has the least scale that a producer needs.

        Args:
            request: The packed, inactive grid that the producer returned with its values.

        Returns:
            Whether the range changed. A pinned or custom one never does.
        """
        scale = float(Grid.unpack(request).scale)
        if self.custom or self.is_pinned:
            return False
        if float(self.quantizer.grid(self._state.value, 0.0, False)[0]) >= 0.99 * scale:
            return False
        self._write_range(self._read_range()._replace(high=self._span(scale)))
        return True

    def _span(self, scale: Any) -> Any:
        """The greatest value of a range from zero whose grid has this scale."""
        return scale * (self.format.highest - (0 if self.format.symmetric else self.format.lowest))

    def _read_range(self) -> RangeState:
        return RangeState(*self._state.value["state"].numpy())

    def _write_range(self, state: RangeState) -> None:
        self._state.value["state"].assign(np.array(state, np.float32))

    def has_seen_data(self) -> bool:
        """Whether the range is set: by calibration, by training, or because it is pinned."""
        return bool(self.seen.numpy() if self.custom else self._read_range().batches > 0)

    def has_trained(self) -> bool:
        """Whether the range has counted a training step. A custom quantizer counts none."""
        return not self.custom and bool(self._read_range().steps > 0)

    def has_started(self) -> tf.Tensor | float:
        """Return 1 once training rounds to this grid, and 0 during its delay."""
        if self.custom or not self.quantizer.delay:
            return 1.0
        return Grid.unpack(self.quantizer.grid(self._state.value, 0.0, True)).active

    @property
    def is_pinned(self) -> bool:
        """Whether the range is the same whatever the data."""
        return not self.custom.weights if self.custom else self.quantizer.range is not None

    @property
    def can_restart(self) -> bool:
        """Whether a training batch can replace a calibrated range."""
        return not self.custom and self.quantizer.follows_data

    def set_range(self, limits: np.ndarray, kept: np.ndarray, provisional: bool = False) -> None:
        """Take a range from calibration. A pinned range keeps its limits.

        Args:
            limits: The lower and the upper limit.
            kept: Each limit's ratio to a typical batch's extreme. Training goes on keeping that
                ratio.
            provisional: Whether the first training batch replaces the range, if it `can_restart`.
        """
        if self.custom:
            self._set_custom_range(self.custom, limits)
            return
        if not self.is_pinned:
            evidence = PROVISIONAL if provisional and self.can_restart else HORIZON
            steps = self._read_range().steps
            self._write_range(RangeState(limits[0], limits[1], evidence, steps, kept[0], kept[1]))
        if self.quantizer.learned:
            self._state.value["log_stretch"].assign(tf.zeros(2))

    def _set_custom_range(self, custom: CustomQuantizer, limits: np.ndarray) -> None:
        custom(tf.constant(limits, tf.float32), True)
        # tfmot's own moving averages start at -6 and 6, and would take thousands of batches.
        for name, limit in zip(("min_var", "max_var"), limits, strict=True):
            if name in custom.weights:
                symmetric = getattr(self.quantizer, "symmetric", False)
                widest = np.abs(limits).max() * (1 if name == "max_var" else -1)
                custom.weights[name].assign(widest if symmetric else limit)
        self.seen.assign(1.0)

    def apply(
        self, z: tf.Tensor, mode: Mode, epilogue: Epilogue, least: tf.Tensor | None = None
    ) -> tuple[Signal, tf.Tensor | None]:
        """Apply the epilogue to `z`, and round the result. In training, this also moves the range.

        Args:
            z: The operator's raw result.
            mode: TRAINING, TUNING or DEPLOYED.
            epilogue: What comes before the rounding.
            least: For a shared grid, the scale that this producer needs. The range grows toward it,
                as `epilogue.floor` would change the grid for this one call only.

        Returns:
            The rounded signal, and live BN's mean and variance or else None.
        """
        if mode is Mode.DEPLOYED and not tf.executing_eagerly() and compat.is_exporting():
            self._warn_if_unseen()
        if self.custom:
            unrounded, moments = apply_epilogue(None, z, mode, epilogue)
            return self._apply_custom(self.custom, unrounded.values, mode), moments
        clamp, floor, bias, norm = epilogue
        quantizer, state = self.quantizer, self._state.value
        grid = quantizer.grid(state, floor, mode is Mode.TRAINING)
        if mode is Mode.DEPLOYED:
            values = _fake_quant(biased_and_clamped(z, bias, clamp), grid, self.format)
            return Signal(values, grid), None
        if mode is Mode.TUNING:
            grid = tf.stop_gradient(grid)
            return Signal(activate(z, grid, clamp, bias).values, grid), None
        self._check_not_frozen_unseen()
        observe, learn = quantizer.follows_data, quantizer.learned
        result = activate(z, grid, clamp, bias, norm, observe=observe, learn=learn)
        extremes = result.extremes
        if least is not None and extremes is not None:
            extremes = tf.stack([extremes[0], tf.maximum(extremes[1], self._span(least))])
        quantizer.observe(state, extremes, self.calls_per_step)
        return Signal(result.values, tf.stop_gradient(grid)), result.moments

    def _apply_custom(self, custom: CustomQuantizer, x: tf.Tensor, mode: Mode) -> Signal:
        """Let the user's quantizer round `x`. Until that has seen data, `x` passes as it is."""
        training = mode is Mode.TRAINING
        rounded = tf.cast(custom(tf.cast(x, tf.float32), training), x.dtype)
        if training:
            self.seen.assign(1.0)
        seen = tf.convert_to_tensor(self.seen)
        values = grids.choose(seen > 0, rounded, x)
        return Signal(values, custom.grid()._replace(active=seen).packed())

    def _warn_if_unseen(self) -> None:
        with tf.init_scope():
            if not self.has_seen_data():
                warnings.warn(
                    "The quantized model has ranges that have never seen data, so a file that is "
                    "converted from it computes in float. First train it, or call kqat.calibrate.",
                    stacklevel=1,
                )

    def _check_not_frozen_unseen(self) -> None:
        if self.quantizer.freeze_at != 0:
            return
        with tf.init_scope():
            if not self.has_seen_data():
                raise KqatError(
                    f"freeze_ranges=0 would freeze the range '{self.name}' before it has seen "
                    "data. Pass calibration_data to quantize_model, or call kqat.calibrate first."
                )


def apply_epilogue(
    grid: ActivationGrid | None, z: tf.Tensor, mode: Mode, epilogue: Epilogue | None = None
) -> tuple[Signal, tf.Tensor | None]:
    """Turn an operator's raw result into its layer's output.

    Args:
        grid: The grid to round to. With None, or in a mode that rounds no activations, the values
            stay unrounded.
        z: The raw result, with its channels on the last axis.
        mode: What is rounded, and whether the range moves.
        epilogue: The bias or BN and the clamp. None stands for neither.

    Returns:
        The signal, and live BN's mean and variance with shape [2, channels] or else None.
    """
    clamp, floor, bias, norm = epilogue = epilogue or Epilogue()
    if grid is not None and (mode.learns or mode is Mode.DEPLOYED):
        return grid.apply(z, mode, epilogue)
    # An inactive grid, whose scale tells a shared grid how fine it may be.
    request = Grid(tf.maximum(floor, grids.MIN_ACTIVATION_SCALE), 0.0, 0.0, 0.0).packed()
    if norm is None:
        return Signal(biased_and_clamped(z, bias, clamp), request), None
    result = activate(z, grids.no_grid(), clamp, bias, norm)
    return Signal(result.values, request), result.moments


def biased_and_clamped(z: tf.Tensor, bias: tf.Tensor | None, clamp: Clamp) -> tf.Tensor:
    """Add the bias, if any, and clamp, in the operators that converters fuse into a kernel."""
    return grids.clamped(z if bias is None else tf.nn.bias_add(z, tf.cast(bias, z.dtype)), clamp)


def is_evaluation_graph() -> bool:
    """Whether the graph being traced is for `evaluate`.

    Such a graph may take shortcuts. Any other may yet be converted or differentiated.
    """
    return not tf.executing_eagerly() and not compat.is_taping() and compat.is_evaluating()


def _fake_quant(x: tf.Tensor, grid: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    if is_evaluation_graph():
        return shaped_like(run_inline(grids.fake_quant_by_branch, x, grid, form), x)
    return grids.fake_quant(x, Grid.unpack(grid), form)
