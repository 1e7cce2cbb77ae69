"""From a model that a plan has built to a finished one: ranges, rounding, and any training."""

from kqat.analysis.answers import Answers
from kqat.analysis.reference import Reference
from kqat.analysis.sensitivity import Probe
from kqat.convert.conversion import Conversion
from kqat.core.data.sampling import Sample
from kqat.layers.base import Mode
from kqat.layers.replay import Replay
from kqat.search.effect_ranges import steepnesses
from kqat.search.examples import Examples, with_rare
from kqat.tuning.calibration import set_ranges
from kqat.tuning.progress import Stages
from kqat.tuning.recipe.training import train
from kqat.tuning.rounding import round_for_inputs

_WIDE_ROOM = 2.0  # one bit of sixteen is a small price for never clipping new data
CHEAP_VALUES = 2**24  # a pass through so many values takes next to no time


class Finisher:
    """Finishes the models that are built from one conversion.

    Args:
        unrounded: That conversion's model, which keeps the float weights.
        variation: How much each of its outputs varies.
        examples: The data.
        rounds: Whether to optimize the rounding of the weights.
        steps: How many training steps each model gets.
        stages: Shows the progress.
    """

    def __init__(
        self,
        unrounded: Probe,
        variation: Answers,
        examples: Examples,
        rounds: bool,
        steps: int,
        stages: Stages,
    ) -> None:
        self._unrounded, self._variation, self._examples = unrounded, variation, examples
        self._rounds, self._steps, self._stages = rounds, steps, stages

    def finish(self, built: Conversion) -> Answers:
        """Change the model in place, and return what it then keeps of the answers."""
        examples, stages = self._examples, self._stages
        probe = Probe(Replay(built.q), examples.sample)
        examples.tell_decisions(probe.replay)
        answers = self._set_ranges(built, probe)
        answers = self.round(built, answers) if self._rounds else answers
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

    @property
    def _judged_on(self) -> Sample:
        """The first examples are enough to judge by, unless the others cost next to nothing."""
        examples, cheap = self._examples, self._unrounded.examples_within(CHEAP_VALUES)
        return examples.sample.part(0, max(examples.checks or len(examples.sample), cheap))

    def _set_ranges(self, built: Conversion, probe: Probe) -> Answers:
        """Clip where the outputs' slopes say that it pays, unless that loses the rare examples."""
        replay, stages, blank = probe.replay, self._stages, built.q.get_weights()
        slopes = steepnesses(probe, self._variation, stages)
        rare, judged = self._examples.rare, self._judged_on

        def attempt(method: str) -> Answers:
            built.q.set_weights(blank)
            set_ranges(
                replay,
                ((batch,) for batch in stages(probe.large_batches(), "Setting the ranges")),
                method,
                verbose=False,
                only_unseen=True,
                steepnesses=slopes,
                wide_room=_WIDE_ROOM,
                exact_kernels=self._rounds,
                rare=rare.batches(probe.large_batch_size),
            )
            return self._judged(built, replay, judged)

        clipped, weights = attempt("percentile"), built.q.get_weights()
        # A saturated sigmoid has no slope at a rare event, however much depends on that.
        if clipped.ok or not clipped.has_rare:
            return clipped
        whole = attempt("minmax")
        if whole.worst.margin > clipped.worst.margin:
            return whole
        built.q.set_weights(weights)
        return clipped

    def round(self, built: Conversion, nearest: Answers) -> Answers:
        """Optimize a calibrated model's rounding, unless that only suits the examples that it saw.

        `nearest` is what the model keeps now, and the result is what it keeps afterwards.
        """
        examples, stages, judged = self._examples, self._stages, self._judged_on
        if not examples.checks:
            return nearest
        replay = Replay(built.q)
        checks, weights = examples.sample.part(0, examples.checks), built.q.get_weights()
        has_others = len(judged) > len(checks)
        before = self._judged(built, replay, checks) if has_others else nearest
        inputs = examples.for_rounding(self._unrounded)
        round_for_inputs(replay, inputs, lambda x: stages(x, "Rounding the weights"), True)
        after = self._judged(built, replay, checks)
        if after.worst.margin >= before.worst.margin:
            return self._judged(built, replay, judged) if has_others else after
        stages.say("Nearest rounding does better, and stays.")
        built.q.set_weights(weights)
        return nearest

    def _judged(self, built: Conversion, replay: Replay, sample: Sample) -> Answers:
        original, probe = built.original, Probe(replay, sample)
        reference = Reference(original.model, original.inputs, len(replay.outputs))
        rare = self._examples.rare.batches(probe.large_batch_size)
        answers = with_rare(
            reference.answers(probe, probe.large_batches(), Mode.DEPLOYED),
            lambda usual: reference.answers(probe, rare, Mode.DEPLOYED, usual),
        )
        self._stages.say(f"On {answers.examples} examples, {answers.worst}.")
        return answers
