"""What a float model knows of its training data, set beside the data that it is given now.

A `Normalization` layer and a trained batch normalization (BN) each hold the mean and the variance
that their input had.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat

_MOST_VALUES = 2**21  # of one layer's input
_LEAST_SHARE = 0.05  # of a moving average that has left its start: five steps at Keras's momentum
# Factors on a deviation. Other data of the same kind stays well within them.
_MOST_TOO_WIDE, _MOST_TOO_NARROW, _MOST_FOR_ONE_CHANNEL = 8.0, 10.0, 30.0
_ROWS_FOR_ONE_CHANNEL = 16
_NORMAL_90TH = 1.645  # the deviations within which nine in ten normal values lie


@dataclass(frozen=True)
class Evidence:
    """The values that a layer gets, and the statistics that it holds for them.

    Attributes:
        layer: Its name.
        values: A column for each channel.
        mean: One for each channel.
        variance: Likewise.
        epsilon: The variance below which a channel counts as constant.
        least_share: A BN's statistics are moving averages that start at 0 and 1. This much of
            them, at least, is from the data. None for statistics that are exact.
    """

    layer: str
    values: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    epsilon: float
    least_share: float | None

    @property
    def misfit(self) -> float:
        """0 for the training data. Data that is twice or half as large has 1.4 or more."""
        return min(map(self._misfit_at, self._shares))

    def contradiction(self) -> str | None:
        """How the values are far from any that the layer was trained on, if they are."""
        share = min(self._shares, key=self._misfit_at)
        mean, variance = self._as_averaged(share)
        known = np.sqrt(self.variance + self.epsilon)
        # By quantiles, so that rare events and long tails raise no alarm.
        distances = np.abs(self.values - self.mean / share) / known * np.sqrt(share)
        usual, high = np.quantile(distances, [0.5, 0.9], axis=0)
        wide, narrow = high / _NORMAL_90TH, known / np.sqrt(variance + self.epsilon)
        varies = self.values.min(0) < self.values.max(0)
        if not varies.any():
            return None
        if (factor := np.median(wide[varies])) > _MOST_TOO_WIDE:
            return f"lie {factor:,.0f} times as far out as in training"
        if (factor := np.median(narrow[varies])) > _MOST_TOO_NARROW:
            return f"vary {factor:,.0f} times less than in training"
        if self.least_share is not None or len(self.values) < _ROWS_FOR_ONE_CHANNEL:
            return None
        # A column in larger units than in training has lost as much of its mean as of its spread.
        shrunk = (narrow > _MOST_FOR_ONE_CHANNEL) & (np.abs(self.mean) > known)
        shrunk &= varies & np.isclose(mean * narrow, self.mean, rtol=0.5, atol=0)
        for column in np.flatnonzero((usual > _MOST_FOR_ONE_CHANNEL) | shrunk)[:1]:
            now, then = np.median(self.values[:, column]), self.mean[column]
            return f"are about {now:.3g} in column {column}, and were about {then:.3g} in training"
        return None

    @property
    def _shares(self) -> np.ndarray:
        return np.geomspace(self.least_share, 1, 12) if self.least_share else np.ones(1)

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values.mean(0), self.values.var(0)

    def _as_averaged(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The statistics that the layer would hold after so much training on these values."""
        mean, variance = self._moments
        return share * mean, 1 - share + share * variance

    def _misfit_at(self, share: float) -> float:
        (mean, variance), known = self._as_averaged(share), self.variance + self.epsilon
        ratios, shifts = (variance + self.epsilon) / known, (mean - self.mean) ** 2 / known
        return float(np.mean(np.abs(np.log(ratios)) + np.log1p(shifts)))


class _Enough(Exception):
    """Ends a run of the model whose later layers are of no interest."""


def evidence_for(model: compat.Model, inputs: Any) -> list[Evidence]:
    """That of each `Normalization` layer and of the first trained BN, in the order of their calls.

    Args:
        model: A float model.
        inputs: A batch of its inputs, nested as it takes them.
    """
    known = {layer: found for layer in compat.parts(model) if (found := _statistics(layer))}
    exact = {layer for layer in known if not _is_batch_norm(layer)}
    seen = first_inputs(model, inputs, list(known), lambda layers: exact < set(layers))
    norms = [layer for layer in seen if layer not in exact]
    return [_evidence(x, seen[x], *known[x]) for x in seen if x not in norms[1:]]


def first_inputs(
    model: compat.Model,
    inputs: Any,
    layers: Sequence[compat.Layer],
    is_enough: Callable[[list[compat.Layer]], bool],
) -> dict[compat.Layer, np.ndarray]:
    """The tensor that each layer is first called on. The run ends once those called are enough."""
    found: dict[compat.Layer, np.ndarray] = {}

    def spying(layer: compat.Layer, call: Callable) -> Callable:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(call)
        def spy(x: Any, *args: Any, **kwargs: Any) -> Any:
            if tf.is_tensor(x) and not tf.is_symbolic_tensor(x) and layer not in found:
                found[layer] = tf.cast(x, tf.float32).numpy()
                if is_enough(list(found)):
                    raise _Enough
            return call(x, *args, **kwargs)

        return spy

    if not layers:
        return found
    ends = compat.ends(model)
    if size := ends and tf.nest.flatten(ends.inputs)[0].shape[0]:  # a fixed batch
        inputs = tf.nest.map_structure(lambda x: np.asarray(x)[np.arange(size) % len(x)], inputs)
    hooks = ((layer, "call", spying(layer, layer.call)) for layer in layers)
    with compat.shadowed(hooks), compat.from_zero_states(model), contextlib.suppress(_Enough):
        compat.run_for_inference(model, tf.nest.map_structure(tf.convert_to_tensor, inputs))
    return found


def _is_batch_norm(layer: compat.Layer) -> bool:
    return isinstance(layer, compat.keras_of(layer).layers.BatchNormalization)


def _statistics(layer: compat.Layer) -> tuple[np.ndarray, np.ndarray] | None:
    """The layer's mean and variance, if it has some that have left their start."""
    if not compat.is_layer(layer) or not layer.built:
        return None
    if _is_batch_norm(layer):
        held = layer.moving_mean, layer.moving_variance
    elif isinstance(layer, compat.keras_of(layer).layers.Normalization) and not layer.invert:
        held = layer.mean, layer.variance
    else:
        return None
    mean, variance = (np.asarray(tf.cast(x, tf.float64)) for x in held)
    return None if not mean.any() and np.all(variance == 1) else (mean, variance)


def _evidence(
    layer: compat.Layer, x: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> Evidence:
    axes = sorted(axis % x.ndim for axis in tf.nest.flatten(layer.axis) if axis is not None)
    values = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, mean.size)
    rows = np.random.default_rng(0).permutation(len(values))[: max(_MOST_VALUES // mean.size, 64)]
    mean, variance, values = mean.ravel(), variance.ravel(), values[rows].astype(np.float64)
    if not _is_batch_norm(layer):
        return Evidence(layer.name, values, mean, variance, 1e-12, None)
    # What is left of the start is at most the least variance.
    share = max(1 - layer.momentum, 1 - variance.min(), _LEAST_SHARE)
    return Evidence(layer.name, values, mean, variance, layer.epsilon, min(share, 1.0))
