"""Training toward the float model, with checks on held-out data that keep the best weights."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from kqat.analysis.answers import Answers
from kqat.analysis.figures import LEAST_DECIBELS
from kqat.analysis.sensitivity import Probe
from kqat.core.data.sampling import Batch
from kqat.layers.replay import Replay
from kqat.tuning.progress import Stages
from kqat.tuning.recipe.descent import Descent
from kqat.tuning.recipe.objective import Objective

# The shares of the steps after which it checks. Weights settle only as the rate falls, but with
# few examples an earlier model can be the better one.
_CHECKS = (0.25, 0.5, 0.75, 0.9, 1.0)


def train(
    student: Replay,
    teacher: Probe,
    batches: Iterator[Batch],
    steps: int,
    judge: Callable[[], Answers],
    stages: Stages,
) -> Answers:
    """Leave `student` with the weights that `judge` finds best, and return that verdict."""
    q, best = student.model, judge()
    weights, best_step = q.get_weights(), 0
    error = min(10 ** (-(best.worst.margin + LEAST_DECIBELS) / 20), 1.0)
    objective, descent = Objective(student, teacher, best), Descent(student, error)
    if not descent.variables:
        stages.say("The model has no weights to train.")
        return best

    def learn(batch: list[tf.Tensor], step: tf.Tensor) -> None:
        targets = objective.targets(batch)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(descent.variables)
            loss, reads = objective(batch, targets)
        descent.apply(tape.gradient(loss, descent.variables), reads, step, steps)

    # Concrete, or TensorFlow would take the runs of one process for a function that retraces.
    traced, step = tf.function(learn, autograph=False).get_concrete_function, 0
    for stop in sorted({max(round(share * steps), 1) for share in _CHECKS}):
        for step in stages(range(step + 1, stop + 1), f"Training, to step {stop} of {steps}"):  # noqa: B020
            arguments = list(map(tf.constant, next(batches))), tf.constant(np.float32(step))
            traced(*arguments)(*arguments)
        answers = judge()
        if answers.worst.margin > best.worst.margin:
            best, weights, best_step = answers, q.get_weights(), step
    q.set_weights(weights)
    stages.say(f"The weights after {best_step} steps are the best, and stay.")
    return best
