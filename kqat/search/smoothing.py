"""Smoothing the inputs of dynamic products: dividing their large channels by factors.

A dynamic product rounds each row on one grid, so a few huge channels coarsen all the others. Each
such channel is divided by a factor, and the kernel's matching row is multiplied by it. The function
stays the same, and part of the difficulty moves from the activations to the weights.

The method is that of Xiao et al., 2023, "SmoothQuant: Accurate and Efficient Post-Training
Quantization for Large Language Models" (arXiv:2211.10438). Its strength is chosen for each tensor,
by the predicted noise at the model's outputs. `applying.py` builds the result.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kqat.core.cost_model import dynamic_product_time
from kqat.core.numerics.grid import NO_CLAMP
from kqat.core.tensor_format import DYNAMIC_ROWS, TensorFormat
from kqat.layers import Key, LayerCall, Mode
from kqat.search.costs import OPERATOR_BYTES
from kqat.search.dataflow import Dataflow
from kqat.search.measuring import Measurements
from kqat.search.planning import PLENTY
from kqat.search.weight_formats import WeightFormats
from kqat.tuning.kernel_edits import can_scale_outputs

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8, 1.0)  # the powers of the ideal factors that are tried
_NORM, _ITERATIONS = 6, 4
_ROWS, _COLUMNS = 2048, 256  # of an input and of a kernel: enough to estimate their noise
_HELD_VALUES = 2**22  # of the largest input, for all the examples that are measured
_KEPT_VALUES, _FEWEST_ROWS = 2**26, 512  # of all the inputs together, which may have fewer rows
_QUIETEST = 1e-2  # a channel counts as at least this share of a typical one, or it would blow up
# Optimized rounding leaves about this share of the noise that the nearest codes would make.
_LEFT_BY_ROUNDING = 0.5
# Factors that no layer can take need an operator of their own. For each share of the model's time
# and bytes that this adds, it must save these many such shares of the noise.
_NOISE_FOR_TIME, _NOISE_FOR_BYTES = 3.0, 6.0
_OPERATOR_TIME, _TIME_A_VALUE = 100.0, 0.25  # in nanoseconds, as in `cost_model.py`


class Smoothing(NamedTuple):
    """The factors for one tensor.

    Attributes:
        readers: The dynamic Dense calls that read it, and whose kernels take the factors.
        producer: The call whose weights divide by them. None if a product of its own must.
        factors: One for each channel.
        lookups: How many lookups read a kernel as their table, and so must divide by the factors.
    """

    readers: list[LayerCall]
    producer: LayerCall | None
    factors: np.ndarray
    lookups: int

    @property
    def operators(self) -> int:
        """How many products it adds to the model."""
        return self.lookups + (self.producer is None)

    @property
    def bytes(self) -> int:
        """What it adds to a file, which may have each operator in two signatures."""
        return self.operators * (self.factors.nbytes + 2 * OPERATOR_BYTES)


@dataclass
class _Input:
    """A tensor that dynamic Dense calls read, as the data shows it.

    Attributes:
        rows: A sample of its vectors, of shape [rows, channels].
        energies: The mean square of each channel, or its variance if a bias will take up the mean.
        kernels: By reader: some columns of its kernel, and how much noise in each of those harms
            the model's outputs.
        lookups: By a reader whose kernel is a table: for each lookup in that, how much noise in
            each channel of its result harms the outputs.
    """

    rows: np.ndarray
    energies: np.ndarray
    kernels: dict[LayerCall, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    lookups: dict[LayerCall, list[np.ndarray]] = field(default_factory=dict)


class Smoother:
    """Measures the inputs of a model's dynamic products, and chooses their factors.

    Args:
        measured: The model, and the sensitivity of its outputs to each layer's result.
        is_optimized: Whether the rounding of the weights will be optimized afterwards.
    """

    def __init__(self, measured: Measurements, is_optimized: bool) -> None:
        self._flow, self._left = measured.flow, _LEFT_BY_ROUNDING if is_optimized else 1.0
        self._inputs: dict[Key, _Input] = {}
        self._chosen: dict[tuple[Any, ...], tuple[np.ndarray, float, float]] = {}
        readers = dynamic_readers(self._flow)
        random, probe = np.random.default_rng(0), measured.probe
        calls = sorted(itertools.chain(*readers.values()), key=probe.replay.calls.index)
        self._rows = {call: probe.rows_of(call) for call in calls}
        self._weights = {call: call.layer.kernel_shape.num_elements() for call in calls}
        largest = max(probe.sizes[key] for key in readers)
        batch = next(probe.sample.batches(max(int(_HELD_VALUES // largest), 1)))
        channels = sum(first.layer.kernel_shape[0] for first, *_ in readers.values())
        rows = np.clip(_KEPT_VALUES // channels, _FEWEST_ROWS, _ROWS)
        for call, signals, _ in self._flow.replay.walk(batch, Mode.FLOAT, until=calls[-1]):
            if call not in self._rows:
                continue
            if (key := call.inputs[0]) not in self._inputs:
                x = np.asarray(signals[0].values).reshape(-1, call.layer.kernel_shape[0])
                is_centred = is_optimized and not call.layer.kernel_format.is_table
                energies = x.var(0) if is_centred else np.square(x).mean(0)
                self._inputs[key] = _Input(x[random.permutation(len(x))[:rows]], energies)
            if table := self._flow.tied_table(call):
                harms = [measured.result_sensitivity[lookup] for lookup in table.lookups]
                self._inputs[key].lookups[call] = harms
            matrix = call.layer.folded_matrix(signals)[0]
            columns = random.permutation(matrix.shape[1])[:_COLUMNS]
            harm = np.broadcast_to(measured.result_sensitivity[call], matrix.shape[1:])
            share = len(columns) / matrix.shape[1]
            self._inputs[key].kernels[call] = (
                matrix[:, columns],
                harm[columns].astype(np.float32) / share,
            )

    def plan(self, formats: WeightFormats) -> list[Smoothing]:
        """Choose the factors that are worth their cost, when the kernels have these formats."""
        found = {key: self._best(key, formats) for key in self._inputs}
        options = {
            key: Smoothing(
                list(x.kernels),
                self._folding_producer(key),
                found[key][0],
                sum(map(len, x.lookups.values())),
            )
            for key, x in self._inputs.items()
        }
        plans, noise = [], sum(before for _, before, _ in found.values())
        least = sum(after for _, _, after in found.values())

        def priority(key: Key) -> tuple[bool, float]:
            return not options[key].operators, found[key][1] - found[key][2]

        for key in sorted(found, key=priority, reverse=True):
            (is_free, gain), plan = priority(key), options[key]
            pays = gain > self._price(plan) * least and noise > 10 ** (-PLENTY / 10)
            if pays or (is_free and gain > 0):
                plans.append(plan)
                noise -= gain
        return plans

    def _price(self, plan: Smoothing) -> float:
        """The share of the model's noise that the operators for these factors must save."""
        rows, weights = self._rows[plan.readers[0]], self._weights
        time = plan.operators * (_OPERATOR_TIME + _TIME_A_VALUE * rows * plan.factors.size)
        whole = sum(dynamic_product_time(8, None, self._rows[x]) * weights[x] for x in weights)
        return _NOISE_FOR_TIME * time / whole + _NOISE_FOR_BYTES * plan.bytes / sum(
            weights.values()
        )

    def _best(self, key: Key, formats: WeightFormats) -> tuple[np.ndarray, float, float]:
        """Find a tensor's best factors, with the noise before and after them."""
        x = self._inputs[key]
        forms = [formats.get(call.layer, call.layer.kernel_format) for call in x.kernels]
        if (key, *forms) not in self._chosen:
            candidates = list(_candidates(x))
            noise = [self._noise(x, factors, forms) for factors in candidates]
            self._chosen[key, *forms] = candidates[int(np.argmin(noise))], noise[0], min(noise)
        return self._chosen[key, *forms]

    def _noise(self, x: _Input, factors: np.ndarray, forms: list[TensorFormat]) -> float:
        """Predict the outputs' noise from rounding this input and its readers' kernels."""
        rows = x.rows / factors
        spans = np.maximum(rows.max(1), 0) - np.minimum(rows.min(1), 0)
        input_step = np.mean(np.square(spans / (DYNAMIC_ROWS.highest - DYNAMIC_ROWS.lowest)))
        noise = 0.0
        for (call, (matrix, harm)), form in zip(x.kernels.items(), forms, strict=True):
            size = form.block_size or len(matrix)
            groups = (matrix * factors[:, None]).reshape(-1, size, len(harm))
            steps = np.square(abs(groups).max(1) / form.highest)
            from_weights = (x.energies / factors**2).reshape(-1, size).sum(1) @ steps
            from_input = input_step * np.square(groups).sum((0, 1))
            left = 1.0 if call in x.lookups else self._left  # a table keeps its nearest codes
            noise += float((from_input + left * from_weights) @ harm)
            for by_channel in x.lookups.get(call, ()):
                noise += float((by_channel / factors**2).reshape(-1, size).sum(1) @ steps.mean(1))
        return noise / 12  # uniform rounding noise has the variance step^2 / 12

    def _folding_producer(self, key: Key) -> LayerCall | None:
        """The call whose own weights can divide the tensor, if nothing else reads it."""
        replay, readers = self._flow.replay, list(self._inputs[key].kernels)
        producer = next((call for call in self._flow.nodes if call.outputs[0] == key), None)
        if producer is None or producer.site.op != "Linear" or not producer.site.is_float:
            return None
        users = [call for call in replay.calls if key in call.inputs]
        is_private = users == readers and key not in replay.outputs
        is_homogeneous = producer.site.clamp in (NO_CLAMP, (0, None)) and not producer.loop
        is_free = producer.layer.kernel_format.per_channel and can_scale_outputs(producer.layer)
        return producer if is_private and is_homogeneous and is_free else None


def dynamic_readers(flow: Dataflow) -> dict[Key, list[LayerCall]]:
    """By tensor, the dynamic Dense calls that read it, and whose kernels may take factors."""
    readers = defaultdict(list)
    for call in flow.nodes:
        reads_directly = call.site.program.source(0) == 0
        is_dense = call.site.row_axes == 1 and reads_directly
        if is_dense and (flow.takes_factors(call) or flow.tied_table(call)):
            readers[call.inputs[0]].append(call)
    return dict(readers)


def _candidates(x: _Input) -> Iterator[np.ndarray]:
    """Yield the factors to try, the first of them all ones.

    Those that suit the input's rounding best are tried at several strengths. So are those that
    protect the weights of the strongest channels, which matter more for narrow kernels.
    """
    yield np.ones_like(x.energies)
    for ideal in (_least_input_noise(x), _relative(np.sqrt(x.energies))):
        yield from (ideal**strength for strength in _STRENGTHS)


def _least_input_noise(x: _Input) -> np.ndarray:
    """Find the factors for which rounding the input harms the outputs least.

    That harm is the mean squared span of a row, times the energy of the kernel's rows. With a high
    norm in place of the span, its derivative is zero at the fixed point that this iterates to.
    """
    weights = _relative(sum(np.square(matrix) @ harm for matrix, harm in x.kernels.values()))
    sizes, factors = np.abs(np.float64(x.rows)), np.ones(len(weights))
    for _ in range(_ITERATIONS):
        powers = (sizes / factors) ** _NORM
        norms = powers.sum(1, keepdims=True) + 1e-300
        shares = (powers / norms * norms ** (2 / _NORM)).mean(0)
        factors = _relative(factors * (shares / (weights * factors**2)) ** (1 / (_NORM + 2)))
    return factors


def _relative(sizes: Any) -> np.ndarray:
    """Divide sizes by a typical one."""
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.maximum(np.where(sizes > 0, sizes / typical, 1), _QUIETEST).astype(np.float32)
