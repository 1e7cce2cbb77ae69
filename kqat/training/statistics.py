"""Comparing new data with what a float model remembers of its training data.

A `Normalization` layer and a trained batch normalization (BN) each hold the mean and the variance
that their input had in training. If new data gives them very different inputs, it is scaled
wrongly. `pixel_scale.py` uses that to choose a scale, and `kqat quantize` to refuse data.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat

_MOST_VALUES = 2**21  # kept of one layer's input
# A trained BN is taken to owe at least this share of its moving averages to the data. That is
# five steps at Keras's momentum of 0.99.
_LEAST_SHARE = 0.05
# How many times wider or narrower than in training the values may spread. Other data of the same
# kind stays well within these factors.
_MOST_TOO_WIDE, _MOST_TOO_NARROW, _MOST_FOR_ONE_CHANNEL = 8.0, 10.0, 30.0
_ROWS_FOR_ONE_CHANNEL = 16  # with fewer rows, no single channel is judged
_NORMAL_90TH = 1.645  # the deviations within which nine in ten normal values lie


@dataclass(frozen=True)
class Comparison:
    """The values that a layer gets now, beside the statistics that it stored in training.

    Attributes:
        layer: The layer's name.
        values: Its input, of shape (rows, channels).
        mean: The stored mean, of shape (channels,).
        variance: The stored variance, of shape (channels,).
        epsilon: The variance below which a channel counts as constant.
        least_share: A BN's moving averages start at 0 and 1, and after short training are still
            partly those. This is a lower bound on the share that came from the data. None for a
            `Normalization` layer, whose statistics are exact.
    """

    layer: str
    values: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    epsilon: float
    least_share: float | None

    @property
    def misfit(self) -> float:
        """How badly the values fit the statistics, at the share that fits best.

        It is 0 for the training data, and 1.4 or more for data that is twice or half as large.
        """
        return min(map(self._misfit_at, self._shares))

    def contradiction(self) -> str | None:
        """Say how the values are far from any that the layer was trained on, or return None.

        The text completes a sentence that begins "the values at layer X".
        """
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
        """The shares to try, since it is not known how long the BN was trained."""
        return np.geomspace(self.least_share, 1, 12) if self.least_share else np.ones(1)

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values.mean(0), self.values.var(0)

    def _as_averaged(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance that the layer would store if `share` came from these values."""
        mean, variance = self._moments
        return share * mean, 1 - share + share * variance

    def _misfit_at(self, share: float) -> float:
        """The mean over channels of |log(variance ratio)| + log(1 + squared shift / variance)."""
        (mean, variance), known = self._as_averaged(share), self.variance + self.epsilon
        ratios, shifts = (variance + self.epsilon) / known, (mean - self.mean) ** 2 / known
        return float(np.mean(np.abs(np.log(ratios)) + np.log1p(shifts)))


class _StopForwardPass(Exception):
    """Ends a forward pass whose later layers are of no interest."""


def compare_with_training(model: compat.Model, inputs: Any) -> list[Comparison]:
    """Run a model on a batch, and pair its normalization layers' inputs with their statistics.

    Args:
        model: A float model.
        inputs: A batch of its inputs, nested as it takes them.

    Returns:
        A comparison for each adapted `Normalization` layer and for the first trained BN, in the
        order in which they are called.
    """
    known = {
        layer: found for layer in compat.layer_tree(model) if (found := _stored_statistics(layer))
    }
    exact = {layer for layer in known if not _is_batch_norm(layer)}
    seen = record_inputs(model, inputs, list(known), lambda layers: exact < set(layers))
    norms = [layer for layer in seen if layer not in exact]
    return [_compare(x, seen[x], *known[x]) for x in seen if x not in norms[1:]]


def record_inputs(
    model: compat.Model,
    inputs: Any,
    layers: Sequence[compat.Layer],
    is_enough: Callable[[list[compat.Layer]], bool],
) -> dict[compat.Layer, np.ndarray]:
    """Run a model, and record the tensor that each of some layers is first called on.

    Args:
        model: A float model.
        inputs: A batch of its inputs. It is cut or repeated if the model has a fixed batch size.
        layers: The layers to watch.
        is_enough: Takes the layers recorded so far, and returns True to end the run early.

    Returns:
        Each recorded layer's input as float32, in the order of the calls.
    """
    found: dict[compat.Layer, np.ndarray] = {}

    def recorder_for(layer: compat.Layer, call: Callable) -> Callable:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(call)
        def record(x: Any, *args: Any, **kwargs: Any) -> Any:
            if tf.is_tensor(x) and not tf.is_symbolic_tensor(x) and layer not in found:
                found[layer] = tf.cast(x, tf.float32).numpy()
                if is_enough(list(found)):
                    raise _StopForwardPass
            return call(x, *args, **kwargs)

        return record

    if not layers:
        return found
    ends = compat.graph_io(model)
    if size := ends and tf.nest.flatten(ends.inputs)[0].shape[0]:  # a fixed batch
        inputs = tf.nest.map_structure(lambda x: np.asarray(x)[np.arange(size) % len(x)], inputs)
    hooks = ((layer, "call", recorder_for(layer, layer.call)) for layer in layers)
    with (
        compat.patch_attributes(hooks),
        compat.from_zero_states(model),
        contextlib.suppress(_StopForwardPass),
    ):
        compat.run_for_inference(model, tf.nest.map_structure(tf.convert_to_tensor, inputs))
    return found


def _is_batch_norm(layer: compat.Layer) -> bool:
    return isinstance(layer, compat.keras_of(layer).layers.BatchNormalization)


def _stored_statistics(layer: compat.Layer) -> tuple[np.ndarray, np.ndarray] | None:
    """The layer's mean and variance, or None if it has none or they are still 0 and 1."""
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


def _compare(
    layer: compat.Layer, x: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> Comparison:
    """Arrange a layer's input `x` as rows of channels, and keep a random sample of the rows."""
    axes = sorted(axis % x.ndim for axis in tf.nest.flatten(layer.axis) if axis is not None)
    values = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, mean.size)
    rows = np.random.default_rng(0).permutation(len(values))[: max(_MOST_VALUES // mean.size, 64)]
    mean, variance, values = mean.ravel(), variance.ravel(), values[rows].astype(np.float64)
    if not _is_batch_norm(layer):
        return Comparison(layer.name, values, mean, variance, 1e-12, None)
    # The variance starts at 1, so the share that is left of that start is at most its least value.
    share = max(1 - layer.momentum, 1 - variance.min(), _LEAST_SHARE)
    return Comparison(layer.name, values, mean, variance, layer.epsilon, min(share, 1.0))
