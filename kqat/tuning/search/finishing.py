"""From a model that a plan has built to a finished one: ranges, rounding, and any training."""

from kqat.convert.conversion import Conversion
from kqat.layers.base import Mode
from kqat.model.answers import Answers
from kqat.model.reference import Reference
from kqat.model.replay import Replay
from kqat.model.sampling import Sample
from kqat.model.sensitivity import Probe
from kqat.tuning.calibration import set_ranges
from kqat.tuning.progress import Stages
from kqat.tuning.recipe.training import train
from kqat.tuning.rounding import round_for_inputs
from kqat.tuning.search.effect_ranges import steepnesses
from kqat.tuning.search.examples import Examples

_WIDE_ROOM = 2.0  # one bit of sixteen is a small price for never clipping new data


class Finisher:
    """Finishes the models that are built from one conversion.

    Args:
        unrounded: That conversion's model, which keeps the float weights.
        variation: How much each of its outputs varies.
        examples: The data.
        steps: How many training steps each model gets.
        stages: Shows the progress.
    """

    def __init__(
        self, unrounded: Probe, variation: Answers, examples: Examples, steps: int, stages: Stages
    ) -> None:
        self._unrounded, self._variation = unrounded, variation
        self._examples, self._steps, self._stages = examples, steps, stages

    def finish(self, built: Conversion) -> Answers:
        """Change the model in place, and return what it then keeps of the answers."""
        examples, stages = self._examples, self._stages
        probe = Probe(Replay(built.q), examples.sample)
        slopes = steepnesses(probe, self._variation, stages)
        batches = ((batch,) for batch in stages(probe.large_batches(), "Setting the ranges"))
        set_ranges(
            probe.replay,
            batches,
            verbose=False,
            only_unseen=True,
            steepnesses=slopes,
            wide_room=_WIDE_ROOM,
            exact_kernels=True,
        )
        answers = self._round_if_it_helps(built, probe)
        if not self._steps:
            return answers
        return train(
            probe.replay,
            self._unrounded,
            examples.for_training(),
            self._steps,
            lambda: self._judged(built, probe.replay, examples.held_out),
            stages,
        )

    def _round_if_it_helps(self, built: Conversion, probe: Probe) -> Answers:
        """Optimize the rounding, and undo that if it only suits the examples that it saw."""
        examples, stages, replay = self._examples, self._stages, probe.replay
        if not examples.checks:
            return self._judged(built, replay, examples.sample)
        checks = examples.sample.part(0, examples.checks)
        nearest, weights = self._judged(built, replay, checks), built.q.get_weights()
        inputs = examples.for_rounding(probe)
        round_for_inputs(replay, inputs, lambda x: stages(x, "Rounding the weights"), True)
        optimized = self._judged(built, replay, checks)
        if optimized.worst.margin >= nearest.worst.margin:
            return optimized
        stages.say("Nearest rounding does better, and stays.")
        built.q.set_weights(weights)
        return nearest

    def _judged(self, built: Conversion, replay: Replay, sample: Sample) -> Answers:
        original, probe = built.original, Probe(replay, sample)
        reference = Reference(original.model, original.inputs, len(replay.outputs))
        answers = reference.answers(probe, probe.large_batches(), Mode.DEPLOYED)
        self._stages.say(f"On {answers.examples} examples, {answers.worst}.")
        return answers
