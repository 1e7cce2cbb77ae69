"""Measuring a model once: the values in each channel, and how much the outputs depend on them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.answers import Answers
from kqat.analysis.sensitivity import Damage, Probe
from kqat.core.data.sampling import Batch, Sample
from kqat.core.errors import KqatError
from kqat.core.numerics.grid import NARROW
from kqat.ir.ops import Placement
from kqat.layers.base import Mode
from kqat.layers.replay import Key, LayerCall
from kqat.search.flow import Flow, Link

SLOPE_VALUES = 2**29  # how many values a stage's backward passes may go through
_FEWEST = 4
_BLOCK = 2**12
Progress = Callable[[Iterable[Any], str], Iterable[Any]]


@dataclass
class Channels:
    """The values of a tensor, with an entry for each channel."""

    low: Any = 0.0
    high: Any = 0.0
    squares: Any = 0.0
    rows: int = 0

    def add(self, rows: tf.Tensor) -> None:
        self.low = np.minimum(self.low, tf.reduce_min(rows, 0).numpy())
        self.high = np.maximum(self.high, tf.reduce_max(rows, 0).numpy())
        self.squares = self.squares + _column_squares(np.asarray(rows))
        self.rows += rows.shape[0]

    @property
    def extremes(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def mean_squares(self) -> np.ndarray:
        return self.squares / self.rows

    def step(self, factors: Any = 1.0, symmetric: bool = False) -> float:
        """The scale of an 8-bit grid that spans the channels, each divided by its factor."""
        low, high = float(np.min(self.low / factors)), float(np.max(self.high / factors))
        return (2 * max(-low, high) if symmetric else high - low) / (2**NARROW - 1)


@dataclass
class Survey:
    """What was measured. A weight is the cost to the outputs of noise with variance 1.

    Attributes:
        answers: How much each output varies.
        channels: The values of each tensor that a link starts or ends with.
        link_weights: For each channel that arrives by a link, that link's weight.
        result_weights: The same for each call's result.
        rounding: What a plain 8-bit grid on each link costs.
    """

    answers: Answers = field(default_factory=Answers)
    channels: dict[Key, Channels] = field(default_factory=lambda: defaultdict(Channels))
    link_weights: dict[Link, Any] = field(default_factory=lambda: defaultdict(float))
    result_weights: dict[LayerCall, Any] = field(default_factory=lambda: defaultdict(float))
    rounding: dict[Link, Damage] = field(default_factory=lambda: defaultdict(Damage))


def slope_examples(probe: Probe) -> int:
    """How many examples a stage's backward passes take."""
    return min(max(probe.examples_within(SLOPE_VALUES), _FEWEST), len(probe.sample))


def survey(flow: Flow, probe: Probe, rare: Sample, progress: Progress) -> Survey:
    """One forward pass over the sample, and one backward pass over a part of it.

    The `rare` examples count for the channels' values, and not for how much the outputs vary.
    """
    found = Survey()
    with flow.replay.keeping_weights({}):
        for batch in progress(probe.large_batches(), "Measuring the values"):
            exact = _measure_values(found, flow, batch)
            found.answers.add(probe.layouts, batch, exact, exact)
        for batch in rare.batches(probe.large_batch_size):
            _measure_values(found, flow, batch)
    _measure_weights(found, flow, probe, progress)
    return found


def _column_squares(rows: np.ndarray) -> np.ndarray:
    """In one pass and with no copy. A block's sums stay exact enough in float32."""
    blocks = (rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK))
    return np.array([np.einsum("ij,ij->j", x, x) for x in blocks], np.float64).sum(0)


def _rows(flow: Flow, key: Key, values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, flow.channels(key) or 1])


def _measure_values(found: Survey, flow: Flow, batch: Batch) -> list[Any]:
    """Add the batch to the channels' figures, and return the model's outputs."""
    wanted = {key for link in flow.links for key in (link.key, link.maker.outputs[0])}
    outputs: dict[Key, Any] = dict(zip(flow.replay.inputs, batch, strict=True))
    for call, _, results in flow.replay.walk(batch, Mode.FLOAT):
        key, values = call.outputs[0], results[0].values
        if key in wanted:
            found.channels[key].add(_rows(flow, key, values))
            if not np.isfinite(found.channels[key].extremes).all():
                raise KqatError(
                    f"Layer '{call.name}' gives NaN or infinite values on the data. Check its "
                    "weights, and that the data is scaled as in training."
                )
        pairs = zip(call.outputs, results, strict=True)
        outputs.update({k: x.values for k, x in pairs if k in flow.replay.outputs})
    return [outputs[key] for key in flow.replay.outputs]


def _measure_weights(found: Survey, flow: Flow, probe: Probe, progress: Progress) -> None:
    by_reader: dict[LayerCall | None, list[Link]] = defaultdict(list)
    for link in flow.links:
        by_reader[link.reader].append(link)
    leaving = {link.key: link for link in by_reader[None]}
    examples = slope_examples(probe)

    def weights(key: Key, values: tf.Tensor, gradient: tf.Tensor) -> np.ndarray:
        # Every grid holds zero, and a ReLU's zeros hide what happens before it.
        passed = np.asarray(gradient) * (np.asarray(values) != 0)
        return _column_squares(passed.reshape(-1, flow.channels(key) or 1)) / examples

    def add(link: Link, values: tf.Tensor, gradient: tf.Tensor | None, count: int) -> None:
        if gradient is not None:
            found.link_weights[link] += weights(link.key, values, gradient)
            if step := _plain_step(found, link.maker):
                error = np.atleast_1d(values) * (1 / step)
                error = np.multiply(np.rint(error, out=error), step, out=error)
                error -= np.asarray(values)
                found.rounding[link].add(gradient, error, count)

    for count, calls in progress(probe.slopes(found.answers, examples), "Measuring their effect"):
        for at in calls:
            key = at.call.outputs[0]
            for link in by_reader[at.call]:
                index = at.call.inputs.index(link.key)
                add(link, at.signals[index].values, at.input_gradients[index], count)
            if key in leaving:
                add(leaving[key], at.values, at.gradient, count)
            if at.call.site.op == "Linear" and at.gradient is not None:
                found.result_weights[at.call] += weights(key, at.values, at.gradient)


def _plain_step(found: Survey, maker: LayerCall) -> float:
    """The scale that the call's grid would have in 8 bits. 0 if its values are on it already."""
    site = maker.site
    if site.placement is Placement.DERIVED or site.format is None:
        return 0.0
    if site.placement is Placement.FIXED and maker.op.limits:
        return (maker.op.limits[1] - maker.op.limits[0]) / (2**NARROW - 1)
    symmetric = site.format.symmetric and site.format.bits == NARROW
    return found.channels[maker.outputs[0]].step(symmetric=symmetric)
