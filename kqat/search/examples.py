"""The search's data: a sample to choose by, examples to check on, and batches to train on.

This is the search's first stage. The data may be of any length and may be readable only once, so
what the later stages need of it is kept here, in bounded memory.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.judging.answers import Answers
from kqat.analysis.language import causal_language
from kqat.analysis.rare_examples import RareExampleFinder
from kqat.analysis.sensitivity import Probe
from kqat.core import KqatError
from kqat.core.data import feeding
from kqat.core.data.endless import fingerprints
from kqat.core.data.sampling import Batch, Sample
from kqat.layers import DecidedInput, Mode, Replay
from kqat.tuning.progress import Progress

SAMPLE_SIZE = 512  # the most examples that the search measures on
_MOST_ROUNDED_ON = 2048  # when the data for training is at hand
_ONE_HELD_OUT_IN, _FEWEST_HELD_OUT = 5, 4
_MOST_HELD_OUT, _MOST_HELD_OUT_OF_TRAINING = 64, 512
_MOST_RARE, _FEWEST_RARE = 256, 8
_RARE_VALUES = 2**26  # how many values a pass over the rare examples may go through
_HELD_OUT_VALUES = 2**32  # and one over the held-out examples
_TRAINED_VALUES = 2**30  # and a training step, which holds them all
_DATA = "The data"  # its name in an error


class Examples:
    """The examples that the search keeps, split by their uses.

    Args:
        probe: A probe that has watched all the data, and has its random sample and its extremes.
        steps: How many training steps are to come.
        data: The user's data, to train on. Only needed with `steps`.
        checkpoints: The folder in which training saves its state, or None.

    Attributes:
        sample: What the search measures on. It starts with the examples that check the rounding.
        checks: How many examples check the rounding. 0 if there are too few to spare any.
        for_rounding: What the rounding is fitted to. None of these is held out.
        held_out: What training never sees: the checks, and more if there is enough data.
        rare: The examples with the data's extremes, which a random sample may well miss.

    Raises:
        KqatError: If there are `steps`, and too few examples to hold any out.
    """

    def __init__(
        self, probe: Probe, steps: int = 0, data: Any = None, checkpoints: Path | None = None
    ) -> None:
        kept, most = probe.sample, _MOST_HELD_OUT_OF_TRAINING if steps else _MOST_HELD_OUT
        count = min(max(len(kept) // _ONE_HELD_OUT_IN, _FEWEST_HELD_OUT), most)
        count = min(count, max(probe.examples_within(_HELD_OUT_VALUES), _FEWEST_HELD_OUT))
        count = count if len(kept) >= 2 * count else 0
        if steps and not count:
            raise KqatError(
                f"The data has {len(kept)} examples, and training needs {2 * _FEWEST_HELD_OUT} to "
                "check itself on some. Give hundreds, or leave out steps."
            )
        self.steps, self.checks = steps, min(count, _MOST_HELD_OUT)
        self.sample = kept.part(count - self.checks, count - self.checks + SAMPLE_SIZE)
        self.held_out = kept.part(0, count)
        assert probe.extremes is not None
        affordable = max(probe.examples_within(_RARE_VALUES), _FEWEST_RARE)
        self.rare = probe.extremes.rarest(min(affordable, _MOST_RARE))
        self.for_rounding = kept.part(count, count + _MOST_ROUNDED_ON if steps else SAMPLE_SIZE)
        self._gaps = {name: x.gaps.numpy() for name, x in _decided_inputs(probe.replay).items()}
        self._data = kept if feeding.is_read_once(data) else data
        self._ports, self.checkpoints = probe.replay.input_ports, checkpoints
        self._most_in_a_step = 2 ** int(np.log2(max(probe.examples_within(_TRAINED_VALUES), 1)))

    @classmethod
    def read(
        cls,
        replay: Replay,
        data: Any,
        steps: int,
        progress: Progress,
        checkpoints: Path | None = None,
    ) -> "Examples":
        """Run a model once on all of `data`, with nothing rounded, and keep the examples to use."""
        size = _MOST_HELD_OUT_OF_TRAINING * _ONE_HELD_OUT_IN if steps else SAMPLE_SIZE
        if feeding.is_read_once(data):  # so training has only what is kept of it now
            size = max(size, steps * feeding.BATCH_SIZE)
        probe = Probe(replay, Sample(size), RareExampleFinder(replay))
        batches = feeding.batches(data, replay.input_ports, _DATA)
        with replay.caching_weights({}):
            for batch in progress.stage(probe.joined(batches), "Reading the data"):
                if not needs_extremes(replay):
                    probe.sample.add(batch)
                    continue
                for call, signals, _ in probe.watching(batch, replay.walk(batch, Mode.FLOAT)):
                    if isinstance(call.layer, DecidedInput):
                        call.layer.observe(signals[0].values)
        return cls(probe, steps, data, checkpoints)

    def share_threshold_gaps(self, replay: Replay) -> None:
        """Tell a newly built model how near all the data came to the thresholds on its inputs.

        That decides whether its file needs float inputs, and the sample alone may not show it.
        """
        for name, layer in _decided_inputs(replay).items():
            if name in self._gaps and self._gaps[name].shape == tuple(layer.gaps.shape):
                layer.gaps.assign(self._gaps[name])

    @property
    def trained_on(self) -> int:
        """About how many examples all the training steps read."""
        return self.steps * min(self._most_in_a_step, feeding.BATCH_SIZE)

    def for_training(self) -> Iterator[Batch]:
        """Endless batches of all the data but the held-out examples, split to fit in memory."""
        size = self._most_in_a_step
        for batch in training_batches(self._data, self._ports, self.held_out):
            for start in range(0, len(batch[0]), size):
                yield [array[start : start + size] for array in batch]


def needs_extremes(replay: Replay) -> bool:
    """Whether a model must see all the data. A dynamic language model has no ranges to set."""
    return replay.has_ranges or causal_language(replay) is None


def _decided_inputs(replay: Replay) -> dict[str, DecidedInput]:
    """The layers, by name, that watch an input which the model compares with a threshold."""
    return {call.name: call.layer for call in replay.calls if isinstance(call.layer, DecidedInput)}


def with_rare(usual: Answers, add_rare: Callable[[Answers], Answers]) -> Answers:
    """The worse of a model's figures without the rare examples and with them.

    The rare examples' large values would hide what the usual ones lose, so both must pass.

    Args:
        usual: The figures on the usual examples.
        add_rare: Adds the rare examples to a copy of those figures, and returns it.
    """
    both = add_rare(copy.deepcopy(usual))
    both.has_rare = True
    return min(usual, both, key=lambda answers: answers.worst.margin)


def training_batches(data: Any, ports: Sequence[feeding.Port], held_out: Sample) -> Iterator[Batch]:
    """Yield batches of `data` without end, leaving out the examples in `held_out`.

    Arrays are shuffled, and a data set keeps its own order and batches. An example is known by its
    content, as a data set may shuffle itself in each pass. `ports` are the model's inputs.
    """
    withheld = {x for batch in held_out.batches(1) for x in fingerprints(batch)}
    random = np.random.default_rng(0)
    while True:
        is_empty = True
        for batch in _one_pass(data, ports, random):
            keeps = np.array([fingerprint not in withheld for fingerprint in fingerprints(batch)])
            if keeps.any():
                is_empty = False
                # The others fill the gaps, as each new shape would be compiled anew.
                rows = np.resize(np.flatnonzero(keeps), len(keeps))
                yield [array[rows] for array in batch]
        if is_empty:
            raise KqatError(
                f"{_DATA} has no examples to train on besides the {len(held_out)} that check the "
                "training. Give more different ones, or leave out steps."
            )


def _one_pass(
    data: Any, ports: Sequence[feeding.Port], random: np.random.Generator
) -> Iterator[Batch]:
    """Yield one epoch. The last batch of arrays is filled up to the full size."""
    if isinstance(data, Sample):
        yield from data.shuffled(random).batches(feeding.BATCH_SIZE)
    elif feeding.is_stream(data):
        yield from feeding.batches(data, ports, _DATA, most=None)
        getattr(data, "on_epoch_end", lambda: None)()
    else:
        arrays = feeding.as_arrays(data, _DATA)
        order = random.permutation(len(tf.nest.flatten(arrays)[0]))
        filled = np.resize(order, (-(-len(order) // feeding.BATCH_SIZE), feeding.BATCH_SIZE))
        for rows in filled:
            picked = [array[rows] for array in tf.nest.flatten(arrays)]
            yield feeding.conform_batch(tf.nest.pack_sequence_as(arrays, picked), ports, _DATA)
