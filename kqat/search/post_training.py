"""Post-training tuning, the search's last stage: ranges, rounding and any training for a candidate.

A candidate arrives with its widths and factors, but no ranges. Each range is clipped where the
outputs' gradient says that this pays. The rounding of the weights is then optimized, and the model
is distilled if the user asked for steps. Each of the three is checked against the user's float
model, and undone if it does harm.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

from kqat.analysis.judging.answers import Answers
from kqat.analysis.reference import Reference
from kqat.analysis.sensitivity import Probe
from kqat.convert.conversion import Conversion
from kqat.core import compat
from kqat.core.data.sampling import Sample
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.histogram import GradientProfile
from kqat.ir import Placement
from kqat.layers import LayerCall, Mode, Replay
from kqat.search.examples import Examples, with_rare
from kqat.search.measuring import Measurements, slope_examples
from kqat.tuning.calibration import set_ranges
from kqat.tuning.fine_tuning import fine_tune
from kqat.tuning.progress import Progress
from kqat.tuning.rounding import count_examples, round_kernels, rounding_chunks

_HEADROOM_16_BIT = 2.0  # one bit of sixteen is a small price for never clipping new data
_MANY_EXAMPLES = 200
CHEAP_VALUES = 2**24  # a pass through so many values takes next to no time


@dataclass(frozen=True)
class PostTrainingTuner:
    """Tunes the candidates that are built from one conversion.

    Attributes:
        measured: That conversion's model, which keeps the float weights, and its measurements.
        examples: The data, and the number of training steps.
        optimizes_rounding: Whether `tune` optimizes the rounding of the weights.
        progress: Shows the stages.
    """

    measured: Measurements
    examples: Examples
    optimizes_rounding: bool
    progress: Progress

    def tune(self, built: Conversion) -> Answers:
        """Tune a newly built model in place, and return what it then keeps of the answers."""
        examples = self.examples
        probe = Probe(Replay(built.q), examples.sample)
        examples.share_threshold_gaps(probe.replay)
        answers = self._set_ranges(probe)
        if self.optimizes_rounding:
            answers = self.optimize_rounding(probe.replay, answers)
        if not examples.steps:
            return answers
        evaluate = functools.partial(self._evaluate, probe.replay, examples.held_out)
        teacher, batches = self.measured.probe, examples.for_training()
        return fine_tune(
            probe.replay,
            teacher,
            batches,
            examples.steps,
            evaluate,
            self.progress,
            examples.checkpoints,
        )

    @property
    def _evaluation_sample(self) -> Sample:
        """The examples that check the rounding, and as many more as cost next to nothing."""
        examples, cheap = self.examples, self.measured.probe.examples_within(CHEAP_VALUES)
        return examples.sample.part(0, max(examples.checks or len(examples.sample), cheap))

    def _set_ranges(self, probe: Probe) -> Answers:
        """Calibrate with clipping where the gradients say it pays, unless rare examples suffer."""
        replay, progress = probe.replay, self.progress
        rare, sample = self.examples.rare, self._evaluation_sample
        if not replay.has_ranges:
            return self._evaluate(replay, sample)
        clear_ranges = compat.keep_weights(replay.model)
        slopes = _steepnesses(probe, self.measured.answers, progress)

        def calibrate(method: str) -> Answers:
            clear_ranges()
            batches = progress.stage(probe.large_batches(), "Setting the ranges")
            set_ranges(
                replay,
                ((batch,) for batch in batches),
                method,
                verbose=False,
                only_unseen=True,
                steepnesses=slopes,
                headroom_16_bit=_HEADROOM_16_BIT,
                exact_kernels=self.optimizes_rounding,
                rare=rare.batches(probe.large_batch_size),
            )
            return self._evaluate(replay, sample)

        clipped, back_to_clipped = calibrate("percentile"), compat.keep_weights(replay.model)
        # A saturated sigmoid has no slope at a rare event, however much depends on that.
        if clipped.ok or not clipped.has_rare:
            return clipped
        whole = calibrate("minmax")
        if whole.worst.margin > clipped.worst.margin:
            return whole
        back_to_clipped()
        return clipped

    def optimize_rounding(self, replay: Replay, nearest: Answers) -> Answers:
        """Optimize a calibrated model's rounding, unless it does worse on held-out examples.

        `nearest` is what the model keeps of the answers now, and the result what it keeps then.
        """
        examples, progress, sample = self.examples, self.progress, self._evaluation_sample
        if not examples.checks:
            self._say_rounding_stays(replay, len(examples.sample))
            return nearest
        checks, undo = examples.sample.part(0, examples.checks), compat.keep_weights(replay.model)
        has_others = len(sample) > len(checks)
        before = self._evaluate(replay, checks) if has_others else nearest
        chunks = rounding_chunks(examples.for_rounding, self.measured.probe, examples.trained_on)
        shown = functools.partial(progress.stage, title="Rounding the weights")
        round_kernels(replay, chunks, shown, frozen_too=True)
        after = self._evaluate(replay, checks)
        if after.worst.margin >= before.worst.margin:
            return self._evaluate(replay, sample) if has_others else after
        undo()
        self._say_rounding_stays(replay, count_examples(chunks))
        return nearest

    def _say_rounding_stays(self, replay: Replay, count: int) -> None:
        """Say that optimized rounding did not help. Below 8 bits, that is a loss to warn of."""
        text = (
            f"Optimized rounding did not help on {count} examples, so the weights of model "
            f"'{replay.model.name}' keep their nearest codes."
        )
        kernels = (call.layer for call in replay.calls if call.site.op == "Linear")
        if count < _MANY_EXAMPLES and any(x.kernel_format.bits < NARROW for x in kernels):
            warnings.warn(f"{text} Give some hundreds of examples.", stacklevel=2)
        else:
            self.progress.say(text)

    def _evaluate(self, replay: Replay, sample: Sample) -> Answers:
        """Compare a candidate with the user's float model, on `sample` and the rare examples."""
        original, probe = self.measured.flow.conversion.original, Probe(replay, sample)
        reference = Reference(original.model, original.inputs, len(replay.outputs))
        rare = self.examples.rare.batches(probe.large_batch_size)
        answers = with_rare(
            reference.answers(probe, probe.large_batches(), Mode.DEPLOYED),
            lambda usual: reference.answers(probe, rare, Mode.DEPLOYED, usual),
        )
        self.progress.say(f"On {answers.examples} examples, {answers.worst}.")
        return answers


def _steepnesses(probe: Probe, answers: Answers, progress: Progress) -> dict[Any, GradientProfile]:
    """For each free grid of up to 8 bits, measure the outputs' gradient at each of its values."""
    found: dict[Any, GradientProfile] = {}
    deployed = probe.replay.deployed_calls()
    slopes = probe.slopes(answers, slope_examples(probe))
    for _, calls in progress.stage(slopes, "Weighing the ranges"):
        for at in calls:
            grid = at.call.grid
            if grid is None or at.gradient is None or grid.is_pinned or grid.format.bits > NARROW:
                continue
            if grid not in found:
                found[grid] = GradientProfile(*_may_saturate(at.call, deployed))
            found[grid].add(at.values.numpy(), at.gradient.numpy())
    return found


def _may_saturate(call: LayerCall, deployed: list[LayerCall]) -> tuple[bool, bool]:
    """Whether the result may be clipped where it has no gradient: at the low end, and the high.

    That holds before an activation, and for the low scores of a softmax. Elsewhere a huge value may
    have no gradient and still matter, as it does to a normalization.
    """
    following = [x for x in deployed for key in x.reads if key == call.outputs[0]]
    if len(following) != 1 or call.shared_grid is not None:
        return False, False
    (reader,) = following
    if reader.site.op in ("Quantize", "Mask") or reader.op.only_reshapes:
        return _may_saturate(reader, deployed)
    is_function = reader.op.pointwise or reader.site.op == "Table"
    is_activation = is_function and len(reader.reads) == 1 and not reader.site.constants
    is_activation &= reader.site.placement is not Placement.SHARED
    return is_activation or reader.site.op == "Softmax", is_activation
