"""The training that `auto_quantize(steps=)` does: distillation with no settings to choose.

The search calls `fine_tune` last, on a calibrated and rounded model. It drives the distiller of
`distillation.py`, and differs from a user's `distill(...).fit(...)` in four ways:

- The student runs as it will be deployed, with no dropout and with fixed ranges and statistics.
- Each output's loss is scaled by that output's variation, so no loss weights are needed.
- `ScaledAdam` sets the learning rates.
- The model is checked on held-out examples, and the best weights are kept.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.analysis.judging.answers import Answers
from kqat.analysis.judging.figures import LEAST_DECIBELS
from kqat.analysis.sensitivity import Probe
from kqat.core import KqatError, compat
from kqat.core.data.sampling import Batch
from kqat.layers import Key, Mode, Replay
from kqat.tuning.checkpoints import Checkpoint, State
from kqat.tuning.distillation import make_distiller, softened_divergence
from kqat.tuning.progress import Progress
from kqat.tuning.scaled_adam import ScaledAdam

# The fractions of the steps after which the model is checked. Weights settle only as the rate
# falls, but with few examples an earlier model can be the better one.
_CHECKS = (0.25, 0.5, 0.75, 0.9, 1.0)
_SQUASHING = ("Softmax", "Sigmoid")
# A language model's temperatures, each with its share of the loss. At 1, a position says something
# of only its few likely tokens, which is too little for so many weights.
_ON_TEXT = ((1.0, 0.3), (2.0, 0.7))


def fine_tune(
    student: Replay,
    teacher: Probe,
    batches: Iterator[Batch],
    steps: int,
    evaluate: Callable[[], Answers],
    progress: Progress,
    folder: Path | None = None,
) -> Answers:
    """Train a quantized model in place toward its float twin, and keep the best weights.

    Args:
        student: The calibrated model to train.
        teacher: A model with the same outputs and the float weights. It runs with nothing rounded.
        batches: At least `steps` batches of inputs.
        steps: How many training steps to take.
        evaluate: Measures the student as it now is, on examples that are not in `batches`.
        progress: Shows the steps.
        folder: Where to save the state of the training, and to resume it from. None for nowhere.

    Returns:
        What `evaluate` gave for the weights that are kept. Those may be the untrained ones.

    Raises:
        KqatError: If no output has a gradient.
    """
    q, best = student.model, evaluate()
    error = min(10 ** (-(best.worst.margin + LEAST_DECIBELS) / 20), 1.0)
    distiller = _distiller(student, teacher, best)
    optimizer = ScaledAdam(student, error, steps, is_cautious=bool(teacher.layouts[0].language))
    first, batches = _peek(batches)
    forms = [
        (call.name, getattr(call.layer, "kernel_format", call.site.format))
        for call in student.calls
    ]
    checkpoint = Checkpoint(folder, f"{steps} {forms}", [*first, *teacher.replay.model.weights])
    saved = checkpoint.load()
    done, best_step = map(int, saved.get("steps", (0, 0)))
    weights = list(saved.get("best") or q.get_weights())
    if saved:
        progress.say(f"Resuming at step {done}.")
        q.set_weights(weights)
        best = evaluate()
        q.set_weights(saved.pop("weights"))
    for variable, values in zip(optimizer.state, saved.pop("optimizer", ()), strict=False):
        variable.assign(values)
    if not optimizer.variables:
        progress.say("The model has no weights to train.")
        return best

    # Keras's `fit` would leave out frozen layers, and would trace without the batches' shapes.
    def train_step(batch: list[tf.Tensor], step: tf.Tensor) -> None:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(optimizer.variables)
            distiller(batch)
        optimizer.apply(tape.gradient(distiller.losses, optimizer.variables), step)

    # Concrete, or TensorFlow would take the runs of one process for a function that retraces.
    traced = tf.function(train_step, autograph=False).get_concrete_function
    stops = {max(round(fraction * steps), 1) for fraction in _CHECKS}

    def state() -> State:
        own = [variable.numpy() for variable in optimizer.state]
        counts = [np.array(done), np.array(best_step)]
        return {"steps": counts, "weights": q.get_weights(), "best": weights, "optimizer": own}

    batches = itertools.islice(batches, done, None)
    try:
        for step in progress.stage(range(done + 1, steps + 1), f"Training, to step {steps}"):
            arguments = list(map(tf.constant, next(batches))), tf.constant(float(step))
            traced(*arguments)(*arguments)
            if step in stops and (answers := evaluate()).worst.margin > best.worst.margin:
                best, weights, best_step = answers, q.get_weights(), step
            done = step
            if checkpoint.is_due:
                checkpoint.save(state())
    finally:
        if checkpoint.is_on:
            checkpoint.save(state())
    q.set_weights(weights)
    progress.say(f"The weights after {best_step} steps are the best, and stay.")
    return best


def _peek(batches: Iterator[Batch]) -> tuple[Batch, Iterator[Batch]]:
    first = next(batches)
    return first, itertools.chain([first], batches)


class _Scores(NamedTuple):
    """The real-valued tensor that is matched for one output of a model.

    A final softmax or sigmoid hides most of what a model knows, and an argmax or a comparison has
    no gradient. So for those it is the tensor before them, and `final_op` names the operator. For
    any other output it is the output itself, and `final_op` is empty.
    """

    key: Key
    final_op: str


def _distiller(student: Replay, teacher: Probe, answers: Answers) -> compat.Model:
    """The distiller that matches the two models' scores. `answers` has each output's variation."""
    ours, theirs = _find_scores(student), _find_scores(teacher.replay)
    matched = [index for index in ours if index in theirs]
    if not matched:
        raise KqatError(
            f"No output of model '{student.model.name}' depends smoothly on its weights, so "
            "it cannot be trained. Leave out steps."
        )

    language = teacher.layouts[0].language

    def run(replay: Replay, mode: Mode, keys: list[Key], batch: Batch, training: bool) -> Any:
        found = replay.run(batch, mode, wanted=keys)
        # Padding gets the same scores from both models, and so adds nothing to the loss.
        return (
            [found[0] * tf.cast(language.is_text(batch), tf.float32)[..., None]]
            if language
            else found
        )

    def loss(index: int, found: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        final_op = ours[index].final_op
        if language:
            return sum(share * softened_divergence(found, wanted, t) for t, share in _ON_TEXT)
        if final_op == "Sigmoid":  # which is a softmax of the score and 0
            found, wanted = (tf.stack([x, tf.zeros_like(x)], -1) for x in (found, wanted))
        if final_op in (*_SQUASHING, "ArgMax"):
            return softened_divergence(found, wanted)
        if final_op:
            variance = tf.math.reduce_variance(wanted) + 1e-12
            return tf.reduce_mean(tf.square(found - wanted)) / variance
        # The output counts by the fraction of its variation that is lost, whatever its scale.
        emphasis = answers.emphasis(index, teacher.layouts[index], wanted)
        # A masked logit stands for "never", and no grid reaches it.
        errors = tf.where(tf.abs(wanted) < 1e8, found - wanted, 0.0) * np.float32(emphasis)
        return tf.reduce_sum(tf.square(errors)) / (wanted.shape[:1].num_elements() or 1)

    our_keys, their_keys = ([scores[i].key for i in matched] for scores in (ours, theirs))
    return make_distiller(
        student.model,
        functools.partial(run, student, Mode.TUNING, our_keys),
        functools.partial(run, teacher.replay, Mode.FLOAT, their_keys),
        [functools.partial(loss, index) for index in matched],
        "float32",
    )


def _find_scores(replay: Replay) -> dict[int, _Scores]:
    """The scores of each output that has any, by the output's position."""

    def is_real(key: Key) -> bool:
        return key in replay.producers and replay.producers[key].site.dtype == "float32"

    def trace_back(output: Key) -> _Scores:
        key, op = output, ""
        while op not in _SQUASHING and (call := replay.producers.get(key)) and call.reads:
            if not (call.op.only_trains or call.site.op == "Quantize"):
                if call.site.op not in _SQUASHING and is_real(key):
                    break
                op = call.site.op
            key = call.reads[0]
        return _Scores(key if op else output, op)

    found = enumerate(map(trace_back, replay.outputs))
    return {index: scores for index, scores in found if is_real(scores.key)}
