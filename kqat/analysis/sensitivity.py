"""Measures how much an error at each tensor of a quantized model would change its outputs.

The search and `error_attribution.py` both weigh errors by this measure.

Each output value gets a random sign, divided by the size of its part's signal. The gradient of the
signed sum is a vector g at every tensor. For a small error e there, the mean of (g . e)^2 is the
share of the outputs' signal that e destroys. So one backward pass weighs all the layers at once.
The random signs are the trace estimator of Hutchinson (1989), "A stochastic estimator of the trace
of the influence matrix for Laplacian smoothing splines".
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.backpropagation import CallGradients, Operand, RecordedRun
from kqat.analysis.judging.answers import Answers
from kqat.analysis.judging.output_parts import Layout, layouts
from kqat.analysis.language import causal_language, find_language
from kqat.analysis.rare_examples import RareExampleFinder
from kqat.core.data.sampling import Batch, Sample
from kqat.layers import Key, LayerCall, Mode, Replay, Visit

# Limits on a batch, for memory: the values of all its tensors in a backward pass, the values of
# its largest tensor in a forward pass, and its examples in either.
_VALUES_AT_ONCE = 2**26
_LARGEST_AT_ONCE = 2**22
_MOST_AT_ONCE = 128
# Small batches are joined until their largest tensor has so many values, or they so many examples.
_LARGEST_JOINED, _MOST_JOINED = 2**18, 1024
_MOST_TOKENS = (
    256  # of a causal model's text in a backward pass, whose memory grows as their square
)
# Errors that pull one way count as such only if they are this far above what chance would give.
_BEYOND_CHANCE = 3.0


@dataclass
class ErrorShare:
    """The share of the outputs' signal that one source of error destroys, over some batches."""

    scattered: float = 0.0  # if each value's error were independent of the others
    summed: float = 0.0  # as they really add up in each example, which is a noisier estimate
    examples: int = 0

    def add(self, gradient: Any, error: Any, examples: int) -> None:
        """Take in one batch of the error, with the gradient at the tensor that it is added to.

        Args:
            gradient: The gradient from `Probe.slopes`.
            error: The error, in a shape that broadcasts against the gradient.
            examples: The size of the batch.
        """
        effects = np.asarray(gradient) * np.asarray(error)
        effects = effects.reshape(examples if effects.shape[:1] == (examples,) else 1, -1)
        self.scattered += float(np.einsum("ij,ij->i", effects, effects).sum())
        self.summed += float(np.square(effects.sum(1)).sum())
        self.examples += examples

    @property
    def share(self) -> float:
        """The share of the signal that is destroyed, for a mean example. It is at most 1e12.

        It is the scattered estimate, unless the errors clearly pull one way.
        """
        is_one_sided = self.summed > _BEYOND_CHANCE * self.scattered
        total = self.summed if is_one_sided else self.scattered
        return min(total / max(self.examples, 1), 1e12) if total >= 0 else 1e12  # NaN is the worst


class Probe:
    """A quantized model with a sample of its data, to run experiments on.

    It learns the tensors' sizes from its first run, and chooses batch sizes that fit in memory.

    Attributes:
        replay: The model.
        sample: The data. It may start empty, and be filled through `watching`.
        extremes: If given, it looks for rare examples in the walks that `watching` sees.
    """

    def __init__(
        self, replay: Replay, sample: Sample, extremes: RareExampleFinder | None = None
    ) -> None:
        self.replay, self.sample, self.extremes = replay, sample, extremes
        # Each tensor's shape in a run on one batch, and the size of that batch.
        self._shapes: dict[Key, tf.TensorSpec] = {}
        self._batch_size = 0

    def watching(self, batch: Batch, walk: Iterable[Visit]) -> Iterator[Visit]:
        """Pass on a walk that the caller needs anyway, and take examples and shapes from it.

        Args:
            batch: The walk's inputs, which are offered to the sample.
            walk: The result of `Replay.walk` on that batch.

        Returns:
            The items of the walk. The caller must take them all.
        """
        self.sample.add(batch)
        walk = walk if self.extremes is None else self.extremes.watching(batch, walk)
        return iter(walk) if self._batch_size else self._noting_shapes(batch, walk)

    def joined(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Join batches into larger ones, if the model is so small that each call's overhead counts.

        The first batch is yielded as it is. The caller must add it to the sample before it asks for
        the second, as the tensors' sizes are learnt from it. A language model's batches are split
        first, as its scores are large.
        """
        language = find_language(self.replay)
        batches = language.in_small_batches(batches) if language else iter(batches)
        yield (first := next(batches))
        examples = min(_LARGEST_JOINED // self.largest_tensor, _MOST_JOINED)
        values = examples * sum(array[0].size for array in first)

        def group_of(numbered: tuple[int, Batch]) -> tuple[Any, ...]:
            index, batch = numbered
            count = max(values // sum(array.size for array in batch), 1)
            return index // count, *(array.shape for array in batch)

        for _, group in itertools.groupby(enumerate(batches), group_of):
            yield [np.concatenate(parts) for parts in zip(*(x for _, x in group), strict=True)]

    def _noting_shapes(self, batch: Batch, walk: Iterable[Visit]) -> Iterator[Visit]:
        self._batch_size = len(batch[0])
        for key, array in zip(self.replay.inputs, batch, strict=True):
            self._shapes[key] = tf.TensorSpec(array.shape, array.dtype)
        for call, signals, results in walk:
            specs = (tf.TensorSpec(x.values.shape, x.values.dtype) for x in results)
            self._shapes.update(zip(call.outputs, specs, strict=True))
            yield call, signals, results

    @cached_property
    def sizes(self) -> dict[Key, float]:
        """For each tensor of the model, how many values each further example adds to it.

        That is 0 for one that depends on no input, such as a tied table.
        """
        if not self._batch_size:
            example = next(self.sample.batches(1, stop=1))
            deque(self._noting_shapes(example, self.replay.walk(example, Mode.FLOAT)), maxlen=0)
        varying = set(self.replay.inputs)
        for call in self.replay.calls:
            varying.update(call.outputs if varying.intersection(call.reads) else ())
        return {
            key: (key in varying) * spec.shape.num_elements() / self._batch_size
            for key, spec in self._shapes.items()
        }

    @cached_property
    def layouts(self) -> list[Layout]:
        """What each of the model's outputs is made of."""
        return layouts(self.replay, {key: self._shapes[key] for key in self.sizes})

    @property
    def largest_tensor(self) -> int:
        """How many values the model's largest tensor has for one example."""
        return math.ceil(max(self.sizes.values()))

    def rows_of(self, call: LayerCall) -> float:
        """How many vectors a Dense reads in one run of a file, which may take just a token."""
        rows = self.sizes[call.outputs[0]] / call.layer.kernel_shape[-1]
        return 1 if causal_language(self.replay) else rows

    def examples_within(self, values: float) -> int:
        """For how many examples all the model's tensors together have at most `values` values."""
        return int(values // sum(self.sizes.values()))

    @property
    def large_batch_size(self) -> int:
        """The batch size for a forward pass, which holds only a few tensors at a time."""
        return int(np.clip(_LARGEST_AT_ONCE // self.largest_tensor, 1, _MOST_AT_ONCE))

    def large_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """The examples from `start` to `stop`, in batches of `large_batch_size`."""
        return self.sample.batches(self.large_batch_size, start, stop)

    @property
    def is_random(self) -> bool:
        """Whether a layer that is kept in float draws numbers, so that no two runs agree."""
        if not self.replay.float_layers:
            return False
        batch = next(self.large_batches())
        runs = (self.replay.run(batch, Mode.FLOAT) for _ in range(2))
        return not all(np.allclose(a, b, 1e-3, 1e-6) for a, b in zip(*runs, strict=True))

    def answers(self, batches: Iterable[Batch], so_far: Answers | None = None) -> Answers:
        """Judge the deployed model against itself with nothing rounded.

        Args:
            batches: The examples to run.
            so_far: Earlier figures to add these batches to, in place. None starts afresh.

        Returns:
            The figures of all the outputs.
        """
        answers = so_far or Answers()
        for batch in batches:
            exact, rounded = (self.replay.run(batch, mode) for mode in (Mode.FLOAT, Mode.DEPLOYED))
            answers.add(self.layouts, batch, exact, rounded)
        return answers

    def slopes(
        self, answers: Answers, stop: int, tokens: int = _MOST_TOKENS
    ) -> Iterator[tuple[int, Iterable[CallGradients]]]:
        """Run a backward pass on each batch, with nothing rounded.

        Args:
            answers: The model's figures, which say how much signal each output has.
            stop: How many of the sample's examples to use.
            tokens: How much of each text to use, for a causal language model that takes any length.

        Yields:
            The size of a batch, and the gradients around each call that the outputs depend on,
            the last call first. A batch's pass runs when its gradients are first read.
        """
        random, kept = np.random.default_rng(0), dict[Any, Any]()
        size = int(np.clip(self.examples_within(_VALUES_AT_ONCE), 1, _MOST_AT_ONCE))
        can_cut = causal_language(self.replay) and self.replay.input_ports[0].shape[1] is None
        for whole in self.sample.batches(size, stop=stop):
            batch = [array[:, :tokens] for array in whole] if can_cut else whole
            yield len(batch[0]), self._backward(batch, answers, random, kept)

    def _backward(
        self, batch: Batch, answers: Answers, random: np.random.Generator, kept: dict[Any, Any]
    ) -> Iterator[CallGradients]:
        """Run one batch forward and backward. `kept` caches the folded weights between batches."""
        with self.replay.caching_weights(kept):
            run = RecordedRun(self.replay, batch)
        for index in range(len(self.replay.outputs)):
            for place, signs in self._signs(index, run, batch, answers, random):
                run.add_gradient(place, np.asarray(signs, np.float32))
        yield from run.backward()

    def _signs(
        self, index: int, run: RecordedRun, batch: Batch, answers: Answers, random: Any
    ) -> Iterator[tuple[Key | Operand, np.ndarray]]:
        """Give the tensors that stand for one output, each with its scaled random signs."""

        def signs(x: tf.Tensor) -> np.ndarray:
            return random.choice([-1, 1], x.shape)

        output = run.values(key := self.replay.outputs[index])
        if answers.next_tokens:
            yield key, answers.next_tokens.signs(output, batch, random)
        elif not output.dtype.is_floating:
            # A choice has no slope, so the real values that it is made from stand for it.
            for operand in run.reals_behind(key):
                x = run.values(operand)
                yield operand, signs(x) * (1 / (np.linalg.norm(x) / np.sqrt(len(x)) or 1))
        elif (leading := answers.emphasis_on_leaders(index, output)) is not None:
            # Top scores are taken from their mean, so a shift of all the scores costs nothing.
            scaled = signs(output) * leading
            yield key, scaled - scaled.mean(-1, keepdims=True)
        else:
            yield key, signs(output) * answers.emphasis(index, self.layouts[index], output)
