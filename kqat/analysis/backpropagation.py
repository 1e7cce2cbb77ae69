"""The gradients around each call of a quantized model, computed one call at a time.

One tape for a whole model would return all its gradients at once, and those take twice the memory
of the values. Here each call has its own tape, which is released with its values and gradients as
the backward pass moves on. `sensitivity.py` says what the gradients are of.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core.data.sampling import Batch
from kqat.core.numerics.grid import no_grid
from kqat.core.numerics.xla import reals
from kqat.layers import Key, LayerCall, Mode, Replay, Signal

# These operators count as the identity, since the gradient that they state is not their slope.
_TRANSPARENT = ("StopGradient", "CustomGradient")


@dataclass(frozen=True)
class CallGradients:
    """One call in a run with nothing rounded, and the gradients around it.

    Attributes:
        call: The call.
        signals: The inputs that it read, without grids.
        values: Its result.
        gradient: The gradient at its result, or None if the outputs do not depend on that smoothly.
        input_gradients: The gradient at each of its inputs through this call alone, or None.
    """

    call: LayerCall
    signals: list[Signal]
    values: tf.Tensor
    gradient: tf.Tensor | None
    input_gradients: list[tf.Tensor | None]


class Operand(NamedTuple):
    """The input of a `call` at a `position`, as that call alone reads it."""

    call: LayerCall
    position: int


class _Recording(NamedTuple):
    tape: tf.GradientTape
    operands: list[tf.Tensor]
    results: list[tf.Tensor]


class RecordedRun:
    """A run of a model on one batch with nothing rounded, from which to take gradients once."""

    def __init__(self, replay: Replay, batch: Batch) -> None:
        self._replay, self._recordings = replay, dict[LayerCall, _Recording]()
        self._gradients: dict[Key | Operand, Any] = {}
        self._values = dict(zip(replay.inputs, map(tf.convert_to_tensor, batch), strict=True))
        for call in replay.calls:
            # Copies, to tell the gradients apart if a call reads one tensor twice.
            operands = [tf.identity(self._values[key]) for key in call.inputs]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(reals(operands))
                # A tape never frees a gradient that it gives for two sources, as for a sum's terms.
                # The gradient of a reshape is a new tensor, and costs no copy.
                views = [tf.reshape(x, x.shape) for x in operands] if operands[1:] else operands
                results = [x.values for x in call.run(_bare(views), Mode.FLOAT)]
            source = call.site.program.source(0) if call.site.op in _TRANSPARENT else None
            results = results if source is None else [operands[source]]
            self._recordings[call] = _Recording(tape, operands, results)
            self._values.update(zip(call.outputs, results, strict=True))

    def values(self, place: Key | Operand) -> tf.Tensor:
        """A tensor's values. They are gone once `backward` has begun."""
        key = place.call.inputs[place.position] if isinstance(place, Operand) else place
        return self._values[key]

    def reals_behind(self, key: Key) -> list[Operand]:
        """The nearest real-valued tensors that an integer tensor is computed from."""
        found, pending = [], {key}
        for call in reversed(self._replay.calls):
            if pending.intersection(call.outputs):
                for position, source in enumerate(call.inputs):
                    if not self._values[source].dtype.is_floating:
                        pending.add(source)
                    elif source in call.reads:
                        found.append(Operand(call, position))
        return found

    def add_gradient(self, place: Key | Operand, gradient: Any) -> None:
        """Add to the gradient at a tensor. The caller starts the backward pass off with this."""
        if gradient is not None:
            gradient, earlier = tf.convert_to_tensor(gradient), self._gradients.get(place)
            self._gradients[place] = gradient if earlier is None else earlier + gradient

    def backward(self) -> Iterator[CallGradients]:
        """Yield the gradients around each call that the outputs depend on, the last call first."""
        self._values.clear()
        for call in reversed(self._replay.deployed_calls()):
            tape, operands, results = self._recordings.pop(call)
            at_results = [self._gradients.pop(key, None) for key in call.outputs]
            known = [(y, g) for y, g in zip(results, at_results, strict=True) if g is not None]
            places = [Operand(call, position) for position in range(len(operands))]
            sources = {p: x for p, x in zip(places, operands, strict=True) if x.dtype.is_floating}
            if known and sources:
                targets, seeds = map(list, zip(*known, strict=True))
                found = tape.gradient(targets, list(sources.values()), seeds)
                for place, gradient in zip(sources, found, strict=True):
                    self.add_gradient(place, gradient)
            at_inputs = [self._gradients.pop(place, None) for place in places]
            for key, gradient in zip(call.inputs, at_inputs, strict=True):
                self.add_gradient(key, gradient)
            at_result, *at_inputs = map(_finite, (at_results[0], *at_inputs))
            yield CallGradients(call, _bare(operands), results[0], at_result, at_inputs)


def _finite(gradient: tf.Tensor | None) -> tf.Tensor | None:
    if gradient is None or np.isfinite(tf.reduce_sum(gradient)):
        return gradient
    return tf.where(tf.math.is_finite(gradient), gradient, 0.0)


def _bare(tensors: Iterable[tf.Tensor]) -> list[Signal]:
    """Wrap tensors as signals that have no grid."""
    return [Signal(x, no_grid()) for x in tensors]
