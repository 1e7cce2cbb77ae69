"""Finding, from the weights alone, the inputs and outputs whose columns cannot share an 8-bit grid.

An age beside an income is such a pair: one grid for both rounds the age away. `quantize_model`
looks for them when it has no data to measure on, or an untrained network. A normalization at an
input holds each column's mean and deviation, and so does one that is undone at an output. A last
kernel's columns show how large each of its results is.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from kqat.analysis.judging.columns import FEW_COLUMNS
from kqat.analysis.judging.figures import LEAST_DECIBELS
from kqat.core.data.sampling import Batch
from kqat.core.numerics.grid import NARROW, NO_CLAMP, WIDE
from kqat.layers import LayerCall, Mode, QuantizedLinear, Signal
from kqat.search.dataflow import Dataflow, Link
from kqat.search.planning import Plan

_DEVIATIONS = 3.0  # how far from its mean a column's values are taken to reach
_ROOM = 6.0  # decibels, for longer tails and for the errors of the other layers
_DEAD = 1e-6  # Keras gives a constant column this deviation or less
_MOVING = ("Quantize", "ConcatV2", "Pack")  # these only round or join the inputs


def plan_from_weights(flow: Dataflow, first_batch: Batch) -> tuple[Plan, list[str]]:
    """Choose what keeps every column of a model's inputs and outputs.

    Args:
        flow: The model.
        first_batch: Examples for an untrained batch normalization, which holds no statistics yet.
            It may be empty.

    Returns:
        The plan that gives 16 bits where those are enough, and the names of the layers to keep in
        float because they are not.
    """
    widened: set[LayerCall] = set()
    outputs, floats = set(), list[str]()
    for calls, link, mean, deviation in _known_columns(flow, first_batch):
        is_open = all(flow.may_widen(call) or flow.is_wide(call) for call in calls)
        is_open &= link.reader is not None or flow.may_widen_output(link)
        choices = (flow.choices[flow.nodes[call]] for call in calls if call in flow.nodes)
        if any(x.has_chosen_output for x in choices) or _is_kept(mean, deviation, NARROW):
            continue
        if not (is_open and _is_kept(mean, deviation, WIDE)) and flow.target.has_floats:
            computing = (call for call in calls if call.site.op != "Quantize")
            floats += [name for call in computing for name in call.site.origins]
        elif is_open:
            widened.update(filter(flow.may_widen, calls))
            outputs.update([link.key] if link.reader is None else [])
    return Plan(frozenset(widened), frozenset(outputs)), list(dict.fromkeys(floats))


def _is_kept(mean: np.ndarray, deviation: np.ndarray, bits: int) -> bool:
    """Whether one grid of this width leaves enough signal in the column that varies least."""
    low = min((mean - _DEVIATIONS * deviation).min(), 0)
    high = max((mean + _DEVIATIONS * deviation).max(), 0)
    step = (2 * max(-low, high) if bits == WIDE else high - low) / 2**bits
    least = deviation[deviation > _DEAD].min(initial=np.inf)
    return bool(least >= step / 12**0.5 * 10 ** ((LEAST_DECIBELS + _ROOM) / 20))


def _known_columns(
    flow: Dataflow, first_batch: Batch
) -> Iterator[tuple[list[LayerCall], Link, np.ndarray, np.ndarray]]:
    """Yield each input and output whose statistics the weights show.

    Each comes as the calls that share its width, its link, and its columns' means and deviations.
    """
    scaled = (link for link in flow.links if _is_scaling(link.reader))
    inputs = [(link, path) for link in scaled if (path := _from_inputs(flow, link))]
    outputs = [x for x in flow.links_to(None) if _is_affine(x.producer)]
    if not inputs and not outputs:
        return
    replay = flow.replay
    walk = replay.walk(first_batch, Mode.FLOAT) if first_batch else replay.sample_walk(Mode.FLOAT)
    wanted = {link.reader for link, _ in inputs} | {link.producer for link in outputs}
    read = {call: signals for call, signals, _ in walk if call in wanted}
    for link, path in inputs:
        assert link.reader is not None
        statistics = _input_statistics(link.reader.layer, read[link.reader], bool(first_batch))
        yield [*path, link.reader], link, *statistics
    for link in outputs:
        layer, signals = link.producer.layer, read[link.producer]
        deviation = np.linalg.norm(layer.folded_matrix(signals)[0], axis=0)
        if _is_scaling(link.producer):
            yield [link.producer], link, _bias(link.producer.layer, signals), deviation
        elif len(deviation) <= FEW_COLUMNS:  # its input's size is unknown, so only ratios tell
            yield [link.producer], link, np.zeros_like(deviation), deviation


def _is_scaling(call: LayerCall | None) -> bool:
    """Whether the call multiplies each channel by a factor, as a normalization does."""
    return call is not None and call.site.op == "Linear" and call.site.attrs["kind"] == "scale"


def _is_affine(call: LayerCall) -> bool:
    """Whether a layer's weights say how large its results are. A learned gain need not."""
    is_plain = call.site.op == "Linear" and call.site.clamp == NO_CLAMP
    is_learned_gain = _is_scaling(call) and bool(call.layer.trainable_weights)
    return is_plain and call.layer.norm is None and not is_learned_gain


def _from_inputs(flow: Dataflow, link: Link) -> list[LayerCall]:
    """The calls that round and join the model's inputs into a link's tensor.

    The list is empty if any other call has a part in that tensor.
    """
    producer, earlier = link.producer, flow.links_to(link.producer)
    paths = [_from_inputs(flow, x) for x in earlier] if producer.site.op in _MOVING else [[]]
    is_input = set(producer.reads) <= set(flow.replay.inputs)
    return [*itertools.chain(*paths), producer] if all(paths) and (paths or is_input) else []


def _bias(layer: QuantizedLinear, signals: list[Signal]) -> np.ndarray:
    return np.asarray(layer.rounded_weights(signals, 0, Mode.FLOAT)[1])


def _input_statistics(
    layer: QuantizedLinear, signals: list[Signal], is_data: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each column that a per-channel scaling reads."""
    if layer.norm is not None:
        mean, variance = layer.norm.moving_mean.numpy(), layer.norm.moving_variance.numpy()
        if is_data and not mean.any():
            rows = np.reshape(signals[0].values, (-1, len(mean)))
            mean, variance = rows.mean(0), rows.var(0)
        return mean, np.sqrt(variance)
    gain = np.ravel(layer.folded_matrix(signals)[0])
    inverse = np.divide(1, gain, out=np.zeros_like(gain), where=gain != 0)
    return -_bias(layer, signals) * inverse, np.abs(inverse)
