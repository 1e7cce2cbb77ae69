"""How far a quantized model's answers are from those of its unrounded twin, as a loss."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kqat.analysis.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.core.errors import KqatError
from kqat.layers.base import Mode, Signal
from kqat.layers.replay import Key, LayerCall, Replay
from kqat.tuning.distillation import softened_divergence

_TEMPERATURE = 4.0
_SQUASHING = ("Softmax", "Sigmoid")

End = tuple[Key, str]  # a real-valued tensor, and the operator that makes an output of it, if any


class Objective:
    """The loss for one batch.

    Each output counts by the share of its variation that is lost, whatever its scale. A final
    softmax or sigmoid hides most of what a model knows, and a choice has no slope, so for those
    the scores before them are matched.

    Args:
        student: The model that learns.
        teacher: One with the same outputs, which is run with nothing rounded.
        answers: How much each output varies.
    """

    def __init__(self, student: Replay, teacher: Probe, answers: Answers) -> None:
        self._student, self._teacher, self._answers = student, teacher, answers
        self._ours, self._theirs = _ends(student), _ends(teacher.replay)
        if not any(self._ours):
            raise KqatError(
                f"No output of model '{student.model.name}' depends smoothly on its weights, so "
                "it cannot be trained. Leave out steps."
            )

    def targets(self, batch: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
        """What the teacher gives at each end."""
        return _run(self._teacher.replay, self._theirs, batch, Mode.FLOAT)[0]

    def __call__(
        self, batch: Sequence[tf.Tensor], targets: Sequence[tf.Tensor | None]
    ) -> tuple[tf.Tensor, dict[LayerCall, list[Signal]]]:
        """The loss, and what each of the student's calls read."""
        found, reads = _run(self._student, self._ours, batch, Mode.TUNING)
        terms = [
            self._loss(index, ours, theirs)
            for index, (ours, theirs) in enumerate(zip(found, targets, strict=True))
            if ours is not None and theirs is not None
        ]
        return tf.add_n(terms), reads

    def _loss(self, index: int, ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
        end = self._ours[index]
        assert end is not None
        if end[1] in ("Softmax", "ArgMax"):
            return softened_divergence(ours, theirs, _TEMPERATURE)
        if end[1] == "Sigmoid":
            ours, theirs = (tf.stack([x, tf.zeros_like(x)], -1) for x in (ours, theirs))
            return softened_divergence(ours, theirs, _TEMPERATURE)
        if end[1]:
            variance = tf.math.reduce_variance(theirs) + 1e-12
            return tf.reduce_mean(tf.square(ours - theirs)) / variance
        emphasis = self._answers.emphasis(index, self._teacher.layouts[index], theirs)
        # A masked logit stands for "never", and no grid reaches it.
        errors = tf.where(tf.abs(theirs) < 1e8, ours - theirs, 0.0) * np.float32(emphasis)
        return tf.reduce_sum(tf.square(errors)) / (theirs.shape[:1].num_elements() or 1)


def _ends(replay: Replay) -> list[End | None]:
    makers = {key: call for call in replay.calls for key in call.outputs}

    def is_real(key: Key) -> bool:
        return key in makers and makers[key].site.dtype == "float32"

    def end_for(output: Key) -> End | None:
        key, op = output, ""
        while (call := makers.get(key)) and call.reads:
            is_last = call.site.op in _SQUASHING or not is_real(key)
            only_moves = call.op.passes_on or call.site.op == "Quantize"
            if not (is_last or only_moves):
                break
            if is_last and not only_moves:
                op = call.site.op
            key = call.reads[0]
            if op in _SQUASHING:
                break
        if op:
            return (key, op) if is_real(key) else None
        return (output, "") if is_real(output) else None

    return list(map(end_for, replay.outputs))


def _run(
    replay: Replay, ends: Sequence[End | None], batch: Sequence[tf.Tensor], mode: Mode
) -> tuple[list[tf.Tensor | None], dict[LayerCall, list[Signal]]]:
    values: dict[Key, tf.Tensor] = {}
    reads = {}
    for call, signals, results in replay.walk(batch, mode):
        reads[call] = signals
        values.update(zip(call.outputs, (x.values for x in results), strict=True))
    return [end and values[end[0]] for end in ends], reads
