"""Factors that even out a tensor's channels, so that one grid suits them all.

Dividing a channel by a factor, and multiplying the weights that read it by the same, leaves the
function as it is. That makes the grid finer for the small channels and the kernel's rounding
coarser, so the factors are chosen by the sum of the two costs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from kqat.layers.base import Mode
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import LayerCall
from kqat.search.flow import Flow, Link
from kqat.search.formats import Formats
from kqat.search.survey import Channels, Survey

_STRENGTHS = (0.5, 0.7, 0.9)
_FLOORS = (1.0, 1 / 16)  # as shares of the median channel's extreme: smaller ones count as that
# Optimized rounding takes away most of what nearest rounding of a kernel would cost.
_LEFT_BY_ROUNDING = 0.3


@dataclass(frozen=True)
class Equalization:
    """Factors for some links, and what they would cost.

    Attributes:
        factors: What each channel is divided by.
        noise: For each link, the cost of its 8-bit grid with the factors.
        weight_noise: What they add to the cost of rounding the kernels.
        saving: The share of the links' cost that they save, with that counted.
    """

    factors: np.ndarray
    noise: dict[Link, float]
    weight_noise: float
    saving: float


class Kernels:
    """What rounding each kernel costs the outputs, to the nearest codes or `is_optimized`."""

    def __init__(self, flow: Flow, survey: Survey, formats: Formats, is_optimized: bool) -> None:
        self._left = _LEFT_BY_ROUNDING if is_optimized else 1.0
        self._survey, self._formats = survey, formats
        self._inputs = {link.reader: link.key for link in flow.links}
        self._magnitudes: dict[LayerCall, np.ndarray] = {}
        for call, signals, _ in flow.replay.sample_walk(Mode.FLOAT):
            is_known = call in self._inputs and np.ndim(survey.result_weights[call])
            is_known = is_known and flow.channels(self._inputs[call]) is not None
            if isinstance(call.layer, QuantizedLinear) and is_known:
                self._magnitudes[call] = np.abs(call.layer.folded(signals)[0])

    @property
    def total(self) -> float:
        return sum(map(self.noise, self._magnitudes))

    def noise(
        self,
        call: LayerCall,
        on_inputs: np.ndarray | None = None,
        on_outputs: np.ndarray | None = None,
    ) -> float:
        """With the call's input channels, or its output channels, divided by these factors."""
        layer = call.layer
        if call not in self._magnitudes:
            return 0.0
        form = self._formats.get(layer, layer.rounder.format)
        if layer.linear.kind == "scale" and form.per_channel:
            return 0.0
        magnitudes, weights = self._magnitudes[call], self._survey.result_weights[call]
        squares = self._survey.channels[self._inputs[call]].mean_squares
        rows = np.ones_like(squares) if on_inputs is None else on_inputs
        columns = np.ones_like(weights) if on_outputs is None else on_outputs

        def spread(by_channel: np.ndarray) -> np.ndarray:
            return layer.linear.by_input_channel(np.float32(by_channel), layer.kernel_shape)

        extremes = tf.reduce_max(magnitudes * spread(rows), 0).numpy() / columns
        steps = (extremes if form.per_channel else extremes.max()) / form.highest
        energies = spread(squares / rows**2).sum(0)
        return self._left * float(np.sum(weights * (columns * steps) ** 2 * energies)) / 12


def best_equalization(
    links: Sequence[Link],
    values: Channels,
    survey: Survey,
    kernels: Kernels,
    flow: Flow,
    maker: LayerCall | None,
) -> Equalization | None:
    """For links that carry `values`. `maker` is the call whose weights take the factors, if any."""
    weighed = [link for link in links if np.ndim(survey.link_weights[link])]
    if not weighed or values.extremes.size < 2 or not values.extremes.any():
        return None
    readers = [(x.reader, x) for x in links if x.reader and flow.takes_factors(x.reader)]

    def costs(factors: np.ndarray) -> tuple[dict[Link, float], float]:
        errors = _channel_errors(values, factors)
        noise = {x: float(survey.link_weights[x] @ repeated(errors, flow, x)) for x in weighed}
        in_kernels = sum(kernels.noise(call, repeated(factors, flow, x)) for call, x in readers)
        return noise, in_kernels + (kernels.noise(maker, on_outputs=factors) if maker else 0)

    plain, plain_kernels = costs(np.ones_like(values.extremes))
    before, options = sum(plain.values()), []
    for factors in _candidates(values.extremes) if before else ():
        noise, in_kernels = costs(factors)
        saving = 1 - (sum(noise.values()) + in_kernels - plain_kernels) / before
        options.append(Equalization(factors, noise, in_kernels - plain_kernels, saving))
    return max(options, key=lambda option: option.saving, default=None)


def repeated(by_channel: np.ndarray, flow: Flow, link: Link) -> np.ndarray:
    """One entry for each channel that arrives by the link, which flattening may have repeated."""
    return np.resize(by_channel, flow.channels(link.key) or 1)


def _candidates(extremes: np.ndarray) -> Iterator[np.ndarray]:
    median = np.median(extremes[extremes > 0])
    # A channel that the sample left at zero may still come to life.
    relative = np.where(extremes > 0, extremes / median, 1.0)
    for floor in _FLOORS:
        for strength in _STRENGTHS:
            yield (np.maximum(relative, floor) ** strength).astype(np.float32)


def _channel_errors(values: Channels, factors: np.ndarray) -> np.ndarray:
    """Each channel's squared error: from rounding, and from new data that exceeds the sample."""
    rounding = (values.step(factors) * factors) ** 2 / 12
    extremes = values.extremes
    room = np.max(extremes / factors) * factors - extremes
    # One value in `rows` exceeds the extreme so far, by an amount taken as exponential.
    excess = np.maximum(extremes / np.log(values.rows + 2), 1e-30)
    return rounding + 2 * excess**2 * np.exp(-np.maximum(room, 0) / excess) / values.rows
