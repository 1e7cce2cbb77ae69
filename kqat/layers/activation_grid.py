"""The layer that holds an activation's range."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.core.numerics.activations import LiveNorm, activate
from kqat.core.numerics.grid import (
    MIN_ACTIVATION_SCALE,
    NO_CLAMP,
    Clamp,
    Grid,
    choose,
    clamped,
    fake_quant,
    fake_quant_by_branch,
    no_grid,
)
from kqat.core.numerics.xla import run_inline, shaped_like
from kqat.core.quantizers import ActivationQuantizer, CustomQuantizer
from kqat.core.tensor_format import TensorFormat
from kqat.layers.base import Mode, Signal, Untracked, VersionedLayer, mode_of


class ActivationGrid(VersionedLayer):
    """A range and its rounding.

    One with a single producer sits inside that layer, which fuses it with its bias and clamp. One
    with several, such as a concatenation's, stands in the model and is called after each.
    """

    def __init__(
        self, quantizer: Any, shape: compat.Shape, calls_per_step: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.quantizer = self.restored(quantizer)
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
        return {
            "quantizer": self.saved(self.quantizer),
            "shape": self._shape.value,
            "calls_per_step": self.calls_per_step,
        }

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(tensor.shape) for tensor in inputs]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None) -> list[tf.Tensor]:
        values, request = inputs
        return list(self.apply(values, mode_of(training), least=Grid.unpack(request).scale)[0])

    @property
    def format(self) -> TensorFormat:
        return (self.custom and self.custom.format) or self.quantizer.format

    def widen_for(self, request: tf.Tensor) -> bool:
        """Give a shared grid at least the scale that a producer asks for. True if it changed."""
        scale = float(Grid.unpack(request).scale)
        return not self.custom and self.quantizer.widen(self._state.value, scale)

    def has_seen_data(self) -> bool:
        if self.custom:
            return bool(self.seen.numpy())
        return self.quantizer.has_seen_data(self._state.value)

    def has_trained(self) -> bool:
        """Whether it has counted a training step."""
        return not self.custom and self.quantizer.has_trained(self._state.value)

    def has_started(self) -> tf.Tensor | float:
        """1 once training rounds to it, and 0 during its delay."""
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
        if not self.custom:
            provisional = provisional and self.can_restart
            self.quantizer.set_range(self._state.value, limits, kept, provisional)
            return
        self.custom(tf.constant(limits, tf.float32), True)
        # tfmot's own moving averages start at -6 and 6, and would take thousands of batches.
        for name, limit in zip(("min_var", "max_var"), limits, strict=True):
            if name in self.custom.weights:
                symmetric = getattr(self.quantizer, "symmetric", False)
                widest = np.abs(limits).max() * (1 if name == "max_var" else -1)
                self.custom.weights[name].assign(widest if symmetric else limit)
        self.seen.assign(1.0)

    def apply(
        self,
        z: tf.Tensor,
        mode: Mode,
        floor: tf.Tensor | float = 0.0,
        clamp: Clamp = NO_CLAMP,
        bias: tf.Tensor | None = None,
        norm: LiveNorm | None = None,
        least: tf.Tensor | None = None,
    ) -> tuple[Signal, tf.Tensor | None]:
        """`floor` bounds this call's scale. A shared grid's range grows toward `least` instead."""
        if mode is Mode.DEPLOYED and not tf.executing_eagerly() and compat.is_converting():
            self._warn_if_unseen()
        if self.custom:
            unrounded, moments = finish(None, z, mode, floor, clamp, bias, norm)
            return self._apply_custom(self.custom, unrounded.values, mode), moments
        quantizer, state = self.quantizer, self._state.value
        grid = quantizer.grid(state, floor, mode is Mode.TRAINING)
        if mode is Mode.DEPLOYED:
            return Signal(
                _deployed(biased_and_clamped(z, bias, clamp), grid, quantizer.format), grid
            ), None
        if mode is Mode.TUNING:
            grid = tf.stop_gradient(grid)
            return Signal(activate(z, grid, clamp, bias).values, grid), None
        self._refuse_frozen_guess()
        result = activate(
            z, grid, clamp, bias, norm, observe=quantizer.follows_data, learn=quantizer.learned
        )
        extremes = result.extremes
        if least is not None and extremes is not None:
            extremes = tf.stack([extremes[0], tf.maximum(extremes[1], quantizer.span(least))])
        quantizer.observe(state, extremes, self.calls_per_step)
        return Signal(result.values, tf.stop_gradient(grid)), result.moments

    def _apply_custom(self, custom: CustomQuantizer, x: tf.Tensor, mode: Mode) -> Signal:
        training = mode is Mode.TRAINING
        rounded = tf.cast(custom(tf.cast(x, tf.float32), training), x.dtype)
        if training:
            self.seen.assign(1.0)
        seen = tf.convert_to_tensor(self.seen)
        return Signal(choose(seen > 0, rounded, x), custom.grid()._replace(active=seen).packed())

    def _warn_if_unseen(self) -> None:
        with tf.init_scope():
            if not self.has_seen_data():
                warnings.warn(
                    "The quantized model has ranges that have never seen data, so a file that is "
                    "converted from it computes in float. First train it, or call kqat.calibrate.",
                    stacklevel=1,
                )

    def _refuse_frozen_guess(self) -> None:
        if self.quantizer.freeze_at != 0:
            return
        with tf.init_scope():
            if not self.has_seen_data():
                raise KqatError(
                    f"freeze_ranges=0 would freeze the range '{self.name}' before it has seen "
                    "data. Pass calibration_data to quantize_model, or call kqat.calibrate first."
                )


def finish(
    grid: ActivationGrid | None,
    z: tf.Tensor,
    mode: Mode,
    floor: tf.Tensor | float = 0.0,
    clamp: Clamp = NO_CLAMP,
    bias: tf.Tensor | None = None,
    norm: LiveNorm | None = None,
) -> tuple[Signal, tf.Tensor | None]:
    """Apply bias or live BN, the clamp and the grid, if any. Also returns live BN's moments."""
    if grid is not None and (mode.learns or mode is Mode.DEPLOYED):
        return grid.apply(z, mode, floor, clamp, bias, norm)
    # An idle grid, whose scale tells a shared grid how fine it may be.
    request = Grid(tf.maximum(floor, MIN_ACTIVATION_SCALE), 0.0, 0.0, 0.0).packed()
    if norm is None:
        return Signal(biased_and_clamped(z, bias, clamp), request), None
    result = activate(z, no_grid(), clamp, bias, norm)
    return Signal(result.values, request), result.moments


def biased_and_clamped(z: tf.Tensor, bias: tf.Tensor | None, clamp: Clamp) -> tf.Tensor:
    """What comes before the grid, in the operators that converters fuse."""
    return clamped(z if bias is None else tf.nn.bias_add(z, tf.cast(bias, z.dtype)), clamp)


def is_only_scored() -> bool:
    """Whether a graph is for `evaluate`. Any other may yet be converted or differentiated."""
    return not tf.executing_eagerly() and not compat.is_taping() and compat.is_evaluating()


def _deployed(x: tf.Tensor, grid: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    if is_only_scored():
        return shaped_like(run_inline(fake_quant_by_branch, x, grid, form), x)
    return fake_quant(x, Grid.unpack(grid), form)
