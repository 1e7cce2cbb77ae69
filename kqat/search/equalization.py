"""Equalization: factors that even out a tensor's channels, so that one grid suits them all.

Dividing a channel by a factor, and multiplying the weights that read it by the same, leaves the
model's function as it is. That makes the grid finer for the small channels, but the kernel's
rounding coarser. So a few sets of factors are tried, and the one with the least total noise is
offered to `planning.py`. Noise is the fraction of the outputs' signal that is lost.

Sources: moving factors between two layers' weights is cross-layer equalization (Nagel et al. 2019,
"Data-Free Quantization Through Weight Equalization and Bias Correction", arXiv:1906.04721). Taking
them as a power of each channel's greatest activation follows SmoothQuant (Xiao et al. 2022,
arXiv:2211.10438).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from kqat.layers import Key, LayerCall, Mode, QuantizedLinear
from kqat.search.dataflow import Link
from kqat.search.measuring import ChannelValues, Measurements
from kqat.search.weight_formats import WeightFormats

_STRENGTHS = (0.5, 0.7, 0.9)  # exponents: 0 would change nothing, and 1 make all channels alike
_FLOORS = (1.0, 1 / 16)  # as shares of the median channel's extreme: smaller ones count as that
# Optimized rounding takes away most of what nearest rounding of a kernel would cost.
_LEFT_BY_ROUNDING = 0.3


@dataclass(frozen=True)
class Equalization:
    """Factors for some links, and the noise that they would leave.

    Attributes:
        factors: What each channel is divided by, of shape [channels].
        noise: For each link, the noise of its 8-bit grid with the factors.
        weight_noise: What the factors add to the noise of rounding the kernels.
        saving: The fraction of the links' noise that they save, net of `weight_noise`.
    """

    factors: np.ndarray
    noise: dict[Link, float]
    weight_noise: float
    saving: float


class FactorSearch:
    """Predicts the noise of rounding with given factors, and finds the best factors for a tensor.

    Args:
        measured: The model, with its values and sensitivities.
        formats: The formats that the kernels will have.
        is_optimized: Whether the kernels' rounding will be optimized, and not to the nearest codes.
    """

    def __init__(self, measured: Measurements, formats: WeightFormats, is_optimized: bool) -> None:
        self._left = _LEFT_BY_ROUNDING if is_optimized else 1.0
        self._measured, self._formats, flow = measured, formats, measured.flow
        self._inputs = {link.reader: link.key for link in flow.links}
        self._magnitudes: dict[LayerCall, np.ndarray] = {}
        for call, signals, _ in flow.replay.sample_walk(Mode.FLOAT):
            is_known = call in self._inputs and np.ndim(measured.result_sensitivity[call])
            is_known = is_known and flow.channels(self._inputs[call]) is not None
            if isinstance(call.layer, QuantizedLinear) and is_known:
                self._magnitudes[call] = np.abs(call.layer.folded_matrix(signals)[0])

    @property
    def plain_weight_noise(self) -> float:
        """The noise from rounding all the kernels, with no factors."""
        return sum(map(self._weight_noise, self._magnitudes))

    def _weight_noise(
        self,
        call: LayerCall,
        on_inputs: np.ndarray | None = None,
        on_outputs: np.ndarray | None = None,
    ) -> float:
        """The noise from rounding one kernel, if its input or output channels are divided so."""
        layer = call.layer
        if call not in self._magnitudes:
            return 0.0
        form = self._formats.get(layer, layer.kernel_format)
        if layer.linear.kind == "scale" and form.per_channel:  # each weight is its own grid's end
            return 0.0
        squares = self._measured.channels[self._inputs[call]].mean_squares
        sensitivity = self._measured.result_sensitivity[call]
        rows = np.ones_like(squares) if on_inputs is None else on_inputs
        columns = np.ones_like(sensitivity) if on_outputs is None else on_outputs

        def spread(by_channel: np.ndarray) -> np.ndarray:
            return layer.linear.by_input_channel(np.float32(by_channel), layer.kernel_shape)

        extremes = tf.reduce_max(self._magnitudes[call] * spread(rows), 0).numpy() / columns
        steps = (extremes if form.per_channel else extremes.max()) / form.highest
        energies = spread(squares / rows**2).sum(0)
        # A rounding error is uniform within one step, so its variance is step**2 / 12.
        return self._left * float(np.sum(sensitivity * (columns * steps) ** 2 * energies)) / 12

    def best(
        self, links: Sequence[Link], key: Key, producer: LayerCall | None = None
    ) -> Equalization | None:
        """Find the factors that save the most noise, or None if there is nothing to equalize.

        Args:
            links: The links that would carry the equalized values.
            key: The tensor whose channels the factors divide.
            producer: The call whose weights do the dividing. None if an operator of its own does.
        """
        flow, values = self._measured.flow, self._measured.channels[key]
        sensitivity = self._measured.link_sensitivity
        weighed = [link for link in links if np.ndim(sensitivity[link])]
        if not weighed or values.extremes.size < 2 or not values.extremes.any():
            return None
        readers = [(x.reader, x) for x in links if x.reader and flow.takes_factors(x.reader)]

        def noise_with(factors: np.ndarray) -> tuple[dict[Link, float], float]:
            errors = _channel_errors(values, factors)
            on_links = {x: float(sensitivity[x] @ flow.tiled(errors, x)) for x in weighed}
            in_kernels = sum(self._weight_noise(c, flow.tiled(factors, x)) for c, x in readers)
            in_kernels += self._weight_noise(producer, on_outputs=factors) if producer else 0
            return on_links, in_kernels

        plain, plain_kernels = noise_with(np.ones_like(values.extremes))
        before, options = sum(plain.values()), []
        for factors in _factors_to_try(values.extremes) if before else ():
            noise, in_kernels = noise_with(factors)
            saving = 1 - (sum(noise.values()) + in_kernels - plain_kernels) / before
            options.append(Equalization(factors, noise, in_kernels - plain_kernels, saving))
        return max(options, key=lambda option: option.saving, default=None)


def _factors_to_try(extremes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield factors for each floor and strength, from each channel's greatest absolute value."""
    median = np.median(extremes[extremes > 0])
    # A channel that the sample left at zero may still come to life.
    relative = np.where(extremes > 0, extremes / median, 1.0)
    for floor in _FLOORS:
        for strength in _STRENGTHS:
            yield (np.maximum(relative, floor) ** strength).astype(np.float32)


def _channel_errors(values: ChannelValues, factors: np.ndarray) -> np.ndarray:
    """Each channel's squared error: from rounding, and from new data that exceeds the sample."""
    rounding = (values.step(factors) * factors) ** 2 / 12
    extremes = values.extremes
    room = np.max(extremes / factors) * factors - extremes
    # One value in `rows` exceeds the extreme so far, by an amount taken as exponential.
    excess = np.maximum(extremes / np.log(values.rows + 2), 1e-30)
    return rounding + 2 * excess**2 * np.exp(-np.maximum(room, 0) / excess) / values.rows
