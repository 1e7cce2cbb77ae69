"""The search's data: a sample to choose by, examples to check on, and batches to train on."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from kqat.analysis.answers import Answers
from kqat.analysis.extremes import Extremes
from kqat.analysis.sensitivity import Probe
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch, Sample
from kqat.core.errors import KqatError
from kqat.layers.base import Mode
from kqat.layers.decided_input import DecidedInput
from kqat.layers.replay import Replay
from kqat.tuning.progress import Stages
from kqat.tuning.recipe.lessons import lessons
from kqat.tuning.rounding import held_batch

SAMPLE_SIZE = 512
_MOST_ROUNDED_ON = 2048  # with the data for training at hand
_ONE_HELD_OUT_IN, _FEWEST_HELD_OUT = 5, 4
_MOST_HELD_OUT, _MOST_HELD_OUT_OF_TRAINING = 64, 512
_MOST_RARE, _FEWEST_RARE, _RARE_VALUES = 256, 8, 2**26


class Examples:
    """What is kept of the data, in bounded memory.

    Args:
        probe: A model of the search that has watched all the data.
        steps: How many training steps are to come.
        data: What to train on.

    Attributes:
        sample: What the search measures on. It starts with the examples that check the rounding.
        checks: How many those are. 0 if there are too few examples to spare any.
        held_out: Those, and with enough data more, which training never sees.
        rare: The examples with the data's extremes, which a random sample may well miss.
    """

    def __init__(self, probe: Probe, steps: int = 0, data: Any = None) -> None:
        kept, most = probe.sample, _MOST_HELD_OUT_OF_TRAINING if steps else _MOST_HELD_OUT
        count = min(max(len(kept) // _ONE_HELD_OUT_IN, _FEWEST_HELD_OUT), most)
        count = count if len(kept) >= 2 * count else 0
        if steps and not count:
            raise KqatError(
                f"The data has {len(kept)} examples, and training needs {2 * _FEWEST_HELD_OUT} to "
                "check itself on some. Give hundreds, or leave out steps."
            )
        self.checks = min(count, _MOST_HELD_OUT)
        self.sample = kept.part(count - self.checks, count - self.checks + SAMPLE_SIZE)
        self.held_out = kept.part(0, count)
        assert probe.extremes is not None
        affordable = max(probe.examples_within(_RARE_VALUES), _FEWEST_RARE)
        self.rare = probe.extremes.rarest(min(affordable, _MOST_RARE))
        self._for_rounding = kept.part(count, count + _MOST_ROUNDED_ON if steps else SAMPLE_SIZE)
        self._gaps = {name: layer.gaps.numpy() for name, layer in _decided(probe.replay).items()}
        self._data = kept if feeding.is_read_once(data) else data
        self._ports = feeding.model_ports(probe.replay.model)[0]

    @classmethod
    def read(cls, replay: Replay, data: Any, steps: int, stages: Stages) -> "Examples":
        """Run the model once on all of the data, with nothing rounded."""
        size = _MOST_HELD_OUT_OF_TRAINING * _ONE_HELD_OUT_IN if steps else SAMPLE_SIZE
        if feeding.is_read_once(data):  # so training has only what is kept of it now
            size = max(size, steps * feeding.BATCH_SIZE)
        probe = Probe(replay, Sample(size), Extremes(replay))
        batches = feeding.batches(data, feeding.model_ports(replay.model)[0], "The data")
        with replay.keeping_weights({}):
            for batch in stages(probe.joined(batches), "Reading the data"):
                for call, signals, _ in probe.watching(batch, replay.walk(batch, Mode.FLOAT)):
                    if isinstance(call.layer, DecidedInput):
                        call.layer.observe(signals[0].values)
        return cls(probe, steps, data)

    def tell_decisions(self, replay: Replay) -> None:
        """Tell a new model how near all the data came to the thresholds on its inputs."""
        for name, layer in _decided(replay).items():
            if name in self._gaps and self._gaps[name].shape == tuple(layer.gaps.shape):
                layer.gaps.assign(self._gaps[name])

    def for_rounding(self, probe: Probe) -> Batch:
        return held_batch(self._for_rounding, probe)

    def for_training(self) -> Iterator[Batch]:
        return lessons(self._data, self._ports, self.held_out)


def _decided(replay: Replay) -> dict[str, DecidedInput]:
    return {call.name: call.layer for call in replay.calls if isinstance(call.layer, DecidedInput)}


def with_rare(usual: Answers, add_rare: Callable[[Answers], Answers]) -> Answers:
    """The worse of the figures without the rare examples and with them.

    Their large values would hide what the usual examples lose, so both must pass.
    """
    both = add_rare(copy.deepcopy(usual))
    both.has_rare = True
    return min(usual, both, key=lambda answers: answers.worst.margin)
