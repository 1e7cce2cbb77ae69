"""Runs the user's float model, as the reference that a quantized model or a file is judged by.

`kqat.compare`, `kqat.verify` and post-training tuning use it. Without a float model, a quantized
model is instead judged against itself with nothing rounded.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.judging.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.convert.tasks import as_predicted
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.layers import Mode, is_flat_quantized

_ENOUGH = 32  # examples to tell whether two models differ in more than rounding


class Reference:
    """A float model that takes a list of arrays, and gives a list of arrays.

    Args:
        model: The float Keras model.
        nesting: A structure to nest the inputs in, for a model that does not state its own.
        outputs: How many outputs it must have.

    Raises:
        KqatError: If `model` is no Keras model, or is quantized.
    """

    def __init__(self, model: Any, nesting: Any, outputs: int) -> None:
        check_is_reference(model)
        model = as_predicted(model)
        ends = compat.graph_io(model)
        self._model, self._outputs = model, outputs
        self._nesting = nesting if ends is None else ends.inputs
        self._ports = None if ends is None else feeding.ports(ends.inputs)

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        """Run the model for inference on an array for each input. Real outputs come as float32.

        A stateful model starts from zero states, and gets its own back afterwards.
        """
        if self._ports is not None:
            batch = feeding.conform_batch(batch, self._ports, "The data")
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
        """Judge a quantized model against this float model.

        Args:
            probe: Holds the quantized model.
            batches: The examples to run.
            mode: How to run the quantized model: DEPLOYED, or FLOAT to round nothing.
            so_far: Earlier figures to add these batches to, in place. None starts afresh.

        Returns:
            The figures of all the outputs.
        """
        answers = so_far or Answers()
        with probe.replay.caching_weights({}):
            for batch in batches:
                ours = probe.replay.run(batch, mode)
                answers.add(probe.layouts, batch, self(batch), ours)
        return answers

    def differs_from(self, probe: Probe) -> bool:
        """Whether the probe's model gives other answers even with nothing rounded.

        That happens if it was trained further, or made from another model.
        """
        return not self.answers(probe, probe.large_batches(stop=_ENOUGH), Mode.FLOAT).ok


def check_is_reference(model: Any) -> None:
    """Raise a KqatError unless `model` is a Keras model that is not a quantized one."""
    if not compat.is_model(model):
        raise KqatError(f"Expected the float Keras model, but got {type(model).__name__}.")
    if is_flat_quantized(model):
        raise KqatError(
            f"Model '{model.name}' is quantized, and stands where the float model belongs. Pass "
            "the model that it was made from, or kqat.to_float(q)."
        )
