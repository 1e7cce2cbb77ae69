"""Measuring a model once: the values in each channel, and how much the outputs depend on them.

The model runs with nothing rounded. From these figures, `equalization.py` and `planning.py` predict
the noise of any choice to first order, without running the model again.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.judging.answers import Answers
from kqat.analysis.sensitivity import ErrorShare, Probe
from kqat.core import KqatError
from kqat.core.data.sampling import Batch
from kqat.core.numerics.grid import NARROW
from kqat.ir import Placement
from kqat.layers import Key, LayerCall, Mode
from kqat.search.dataflow import Dataflow, Link
from kqat.search.examples import Examples
from kqat.tuning.progress import Progress

_SLOPE_VALUES = 2**29  # how many values a stage's backward passes may go through
_FEWEST_EXAMPLES = 4
_ROWS_A_BLOCK = 2**12


@dataclass
class ChannelValues:
    """Running statistics of a tensor, with an entry for each channel.

    Attributes:
        low: The least value, or 0 if that is less.
        high: The greatest value, or 0 if that is greater.
        squares: The sum of the squared values.
        rows: How many values each channel has had.
    """

    low: Any = 0.0
    high: Any = 0.0
    squares: Any = 0.0
    rows: int = 0

    def add(self, rows: tf.Tensor) -> None:
        """Count in values of shape [rows, channels]."""
        self.low = np.minimum(self.low, tf.reduce_min(rows, 0).numpy())
        self.high = np.maximum(self.high, tf.reduce_max(rows, 0).numpy())
        self.squares = self.squares + _column_squares(np.asarray(rows))
        self.rows += rows.shape[0]

    @property
    def extremes(self) -> np.ndarray:
        """Each channel's greatest absolute value."""
        return np.maximum(-self.low, self.high)

    @property
    def mean_squares(self) -> np.ndarray:
        return self.squares / self.rows

    def step(self, factors: Any = 1.0, symmetric: bool = False) -> float:
        """The scale of an 8-bit grid that spans the channels, each divided by its factor."""
        low, high = float(np.min(self.low / factors)), float(np.max(self.high / factors))
        return (2 * max(-low, high) if symmetric else high - low) / (2**NARROW - 1)


class Measurements:
    """Measures a model, by one forward pass over a sample and one backward pass over a part of it.

    A sensitivity is the fraction of the outputs' signal that noise of variance 1 would destroy. It
    has an entry for each channel, or is the scalar 0 if no gradient gets there.

    Args:
        flow: The model.
        examples: The data. The rare examples count for the channels' values, but not for how much
            the outputs vary.
        progress: Shows the passes.

    Attributes:
        probe: The model with the sample.
        answers: How much each output varies.
        channels: The values of each tensor that a link starts or ends with.
        link_sensitivity: The sensitivity to noise on each link.
        result_sensitivity: The sensitivity to noise on the result of each call with a kernel, and
            of each lookup in a dynamic table.
        rounding: The harm that a plain 8-bit grid on each link does.

    Raises:
        KqatError: If a layer gives NaN or infinite values.
    """

    def __init__(self, flow: Dataflow, examples: Examples, progress: Progress) -> None:
        probe = Probe(flow.replay, examples.sample)
        self.flow, self.probe, self.answers = flow, probe, Answers()
        self.channels: dict[Key, ChannelValues] = defaultdict(ChannelValues)
        self.link_sensitivity: dict[Link, Any] = defaultdict(float)
        self.result_sensitivity: dict[LayerCall, Any] = defaultdict(float)
        self.rounding: dict[Link, ErrorShare] = defaultdict(ErrorShare)
        # With no ranges to set, only the outputs' variation is measured, and on fewer examples.
        stop = None if flow.links else 2 * slope_examples(probe)
        with flow.replay.caching_weights({}):
            for batch in progress.stage(probe.large_batches(stop=stop), "Measuring the values"):
                exact = self._measure_values(batch)
                self.answers.add(probe.layouts, batch, exact, exact)
            for batch in examples.rare.batches(probe.large_batch_size):
                self._measure_values(batch)
        self._measure_sensitivities(progress)

    def _measure_values(self, batch: Batch) -> list[Any]:
        """Add a batch to `channels`, and return the model's outputs for it."""
        flow, replay = self.flow, self.flow.replay
        wanted = {key for link in flow.links for key in (link.key, link.producer.outputs[0])}
        outputs: dict[Key, Any] = dict(zip(replay.inputs, batch, strict=True))
        for call, _, results in replay.walk(batch, Mode.FLOAT):
            if (key := call.outputs[0]) in wanted:
                self.channels[key].add(tf.reshape(results[0].values, [-1, flow.channels(key) or 1]))
                _check_finite(call, self.channels[key].extremes)
            elif call.site.row_axes:
                _check_finite(call, tf.reduce_sum(results[0].values))
            pairs = zip(call.outputs, results, strict=True)
            outputs.update({k: x.values for k, x in pairs if k in replay.outputs})
        return [outputs[key] for key in replay.outputs]

    def _measure_sensitivities(self, progress: Progress) -> None:
        leaving = {link.key: link for link in self.flow.links_to(None)}
        examples = slope_examples(self.probe)

        def sensitivity(key: Key, values: tf.Tensor, gradient: tf.Tensor) -> np.ndarray:
            # Every grid holds zero, and a ReLU's zeros hide what happens before it.
            passed = np.asarray(gradient) * (np.asarray(values) != 0)
            return _column_squares(passed.reshape(-1, self.flow.channels(key) or 1)) / examples

        def add(link: Link, values: tf.Tensor, gradient: tf.Tensor | None, count: int) -> None:
            if gradient is not None:
                self.link_sensitivity[link] += sensitivity(link.key, values, gradient)
                if step := self._plain_step(link.producer):
                    error = np.atleast_1d(values) * (1 / step)
                    error = np.multiply(np.rint(error, out=error), step, out=error)
                    error -= np.asarray(values)
                    self.rounding[link].add(gradient, error, count)

        slopes = self.probe.slopes(self.answers, examples)
        for count, calls in progress.stage(slopes, "Measuring their effect"):
            for at in calls:
                key = at.call.outputs[0]
                for link in self.flow.links_to(at.call):
                    index = at.call.inputs.index(link.key)
                    add(link, at.signals[index].values, at.input_gradients[index], count)
                if key in leaving:
                    add(leaving[key], at.values, at.gradient, count)
                has_weights = at.call.site.op == "Linear" or at.call.site.table_format
                if has_weights and at.gradient is not None:
                    self.result_sensitivity[at.call] += sensitivity(key, at.values, at.gradient)

    def _plain_step(self, call: LayerCall) -> float:
        """The scale that the call's grid would have in 8 bits. 0 if its values need no rounding."""
        site = call.site
        if site.placement is Placement.DERIVED or site.format is None:
            return 0.0
        if site.placement is Placement.FIXED and call.op.limits:
            return (call.op.limits[1] - call.op.limits[0]) / (2**NARROW - 1)
        symmetric = site.format.symmetric and site.format.bits == NARROW
        return self.channels[call.outputs[0]].step(symmetric=symmetric)


def _check_finite(call: LayerCall, values: Any) -> None:
    if not np.isfinite(values).all():
        raise KqatError(
            f"Layer '{call.name}' gives NaN or infinite values on the data. Check its weights, and "
            "that the data is scaled as in training."
        )


def slope_examples(probe: Probe) -> int:
    """How many of the probe's examples a stage of the search takes its gradients on."""
    return min(max(probe.examples_within(_SLOPE_VALUES), _FEWEST_EXAMPLES), len(probe.sample))


def _column_squares(rows: np.ndarray) -> np.ndarray:
    """Sum each column's squares with no copy. A block's sums stay exact enough in float32."""
    blocks = (rows[start : start + _ROWS_A_BLOCK] for start in range(0, len(rows), _ROWS_A_BLOCK))
    return np.array([np.einsum("ij,ij->j", x, x) for x in blocks], np.float64).sum(0)
