"""The layer that holds an activation's range."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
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
    clamp: Clamp = grids.NO_CLAMP
    floor: tf.Tensor | float = 0.0
    bias: tf.Tensor | None = None
    norm: LiveNorm | None = None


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
        quantizer, shape = self.saved(self.quantizer), self._shape.value
        return {"quantizer": quantizer, "shape": shape, "calls_per_step": self.calls_per_step}

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(tensor.shape) for tensor in inputs]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None) -> list[tf.Tensor]:
        values, request = inputs
        least = Grid.unpack(request).scale
        return list(self.apply(values, mode_of(training), Epilogue(), least)[0])

    @property
    def format(self) -> TensorFormat:
        return (self.custom and self.custom.format) or self.quantizer.format

    def widen_for(self, request: tf.Tensor) -> bool:
        """Give a shared grid at least the scale that a producer asks for. True if it changed."""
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
        return bool(self.seen.numpy() if self.custom else self._read_range().batches > 0)

    def has_trained(self) -> bool:
        return not self.custom and bool(self._read_range().steps > 0)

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
        if mode is Mode.DEPLOYED and not tf.executing_eagerly() and compat.is_converting():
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
    """What comes before the grid, in the operators that converters fuse."""
    return grids.clamped(z if bias is None else tf.nn.bias_add(z, tf.cast(bias, z.dtype)), clamp)


def is_evaluation_graph() -> bool:
    """Whether a graph is for `evaluate`. Any other may yet be converted or differentiated."""
    return not tf.executing_eagerly() and not compat.is_taping() and compat.is_evaluating()


def _fake_quant(x: tf.Tensor, grid: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    if is_evaluation_graph():
        return shaped_like(run_inline(grids.fake_quant_by_branch, x, grid, form), x)
    return grids.fake_quant(x, Grid.unpack(grid), form)
