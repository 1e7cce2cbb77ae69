"""Running the user's float model as the measure of a quantized one."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.core.errors import KqatError
from kqat.layers.base import Mode
from kqat.layers.replay import is_flat_quantized

_ENOUGH = 32


class Reference:
    """A float model that takes a flat batch, and gives its outputs flat.

    Args:
        model: The float model.
        nesting: How to nest its inputs, if it does not state them.
        outputs: How many outputs it must have.
    """

    def __init__(self, model: Any, nesting: Any, outputs: int) -> None:
        check_is_reference(model)
        ends = compat.ends(model)
        self._model, self._outputs = model, outputs
        self._nesting = nesting if ends is None else ends.inputs
        self._ports = None if ends is None else feeding.ports(ends.inputs)

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        if self._ports is not None:
            batch = feeding.conformed(batch, self._ports, "The data")
        states, count = compat.kept_states(self._model), len(batch[0])
        if not states:
            return self._run(batch)
        # A stateful model takes only its own batch size, which the last example fills up.
        size = states[0].shape[0]
        picks = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
        with compat.from_zero_states(self._model):
            runs = [self._run([array[rows] for array in batch]) for rows in picks]
        return [np.concatenate(parts)[:count] for parts in zip(*runs, strict=True)]

    def _run(self, batch: Batch) -> list[np.ndarray]:
        inputs = tf.nest.pack_sequence_as(self._nesting, [tf.constant(x) for x in batch])
        outputs = tf.nest.flatten(compat.run_for_inference(self._model, inputs))
        if len(outputs) != self._outputs:
            raise KqatError(
                f"Model '{self._model.name}' has {len(outputs)} outputs, and the quantized one has "
                f"{self._outputs}. Pass the float model that it was made from."
            )
        return [np.asarray(tf.cast(y, tf.float32) if y.dtype.is_floating else y) for y in outputs]

    def answers(
        self, probe: Probe, batches: Iterable[Batch], mode: Mode, so_far: Answers | None = None
    ) -> Answers:
        """What the probe's model keeps of the answers on these batches, added to `so_far`."""
        answers = so_far or Answers()
        with probe.replay.keeping_weights({}):
            for batch in batches:
                ours = probe.replay.run(batch, mode)
                answers.add(probe.layouts, batch, self(batch), ours)
        return answers

    def differs_from(self, probe: Probe) -> bool:
        """Whether a quantized model gives other answers even with nothing rounded."""
        return not self.answers(probe, probe.large_batches(stop=_ENOUGH), Mode.FLOAT).ok


def check_is_reference(model: Any) -> None:
    """Refuse what cannot be the float model."""
    if not compat.is_model(model):
        raise KqatError(f"Expected the float Keras model, but got {type(model).__name__}.")
    if is_flat_quantized(model):
        raise KqatError(
            f"Model '{model.name}' is quantized, and stands where the float model belongs. Pass "
            "the model that it was made from, or kqat.to_float(q)."
        )
