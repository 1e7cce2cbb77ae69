"""How much an error at each place of a quantized model would change its outputs.

The outputs are given random signs, each over the size of its part's signal. The gradient of their
sum is then a vector g at every tensor, for which the mean of (g . e)^2 is the share of the signal
that a small error e there destroys. One backward pass thus weighs all the layers at once.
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

from kqat.analysis.answers import Answers
from kqat.analysis.extremes import Extremes, Visit
from kqat.analysis.output_parts import Layout, layouts
from kqat.core.data.sampling import Batch, Sample
from kqat.core.numerics.grid import no_grid
from kqat.layers.base import Mode, Signal
from kqat.layers.replay import Key, LayerCall, Replay

_VALUES_AT_ONCE = 2**26  # of all the tensors that a backward pass keeps
_LARGEST_AT_ONCE = 2**22
_MOST_AT_ONCE = 128
_LARGEST_JOINED, _MOST_JOINED = 2**18, 1024
# Their gradient is not their slope, or is no operator's at all.
_TRANSPARENT = ("StopGradient", "CustomGradient")
# Errors that pull one way count as such only if they are this far above what chance would give.
_BEYOND_CHANCE = 3.0


@dataclass(frozen=True)
class Slopes:
    """One call in a run with nothing rounded, and the gradients around it.

    Attributes:
        call: The call.
        signals: What it read.
        values: What it gave.
        gradient: At its result, or None if the outputs do not depend on that smoothly.
        input_gradients: At each of its inputs, through this call alone.
    """

    call: LayerCall
    signals: list[Signal]
    values: tf.Tensor
    gradient: tf.Tensor | None
    input_gradients: list[tf.Tensor | None]


@dataclass
class Damage:
    """The share of the outputs' signal that one source of error destroys, over some batches."""

    scattered: float = 0.0  # if each value's error were independent of the others
    summed: float = 0.0  # as they really add up in each example, which is a noisier estimate
    examples: int = 0

    def add(self, gradient: Any, error: Any, examples: int) -> None:
        effects = np.asarray(gradient) * np.asarray(error)
        effects = effects.reshape(examples if effects.shape[:1] == (examples,) else 1, -1)
        self.scattered += float(np.einsum("ij,ij->i", effects, effects).sum())
        self.summed += float(np.square(effects.sum(1)).sum())
        self.examples += examples

    @property
    def share(self) -> float:
        is_one_sided = self.summed > _BEYOND_CHANCE * self.scattered
        total = self.summed if is_one_sided else self.scattered
        return min(total / max(self.examples, 1), 1e12) if total >= 0 else 1e12  # NaN is the worst


class Probe:
    """A quantized model and a sample of its data, to run together.

    Attributes:
        replay: The model.
        sample: The data.
        extremes: If given, it sees the walks that the probe watches.
    """

    def __init__(self, replay: Replay, sample: Sample, extremes: Extremes | None = None) -> None:
        self.replay, self.sample, self.extremes = replay, sample, extremes
        # Each tensor's shape in a run on one batch, and the size of that batch.
        self._shapes: dict[Key, tf.TensorSpec] = {}
        self._batch_size = 0

    def watching(self, batch: Batch, walk: Iterable[Visit]) -> Iterator[Visit]:
        """A walk that the caller needs anyway, from which it takes examples and shapes."""
        self.sample.add(batch)
        walk = walk if self.extremes is None else self.extremes.watching(batch, walk)
        return iter(walk) if self._batch_size else self._noting_shapes(batch, walk)

    def joined(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same examples, in larger batches for a small model, where each call costs alike.

        The first batch comes as it is, and must go into the sample before the second is asked for.
        """
        batches = iter(batches)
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
        """How many values each tensor has for one example."""
        if not self._batch_size:
            example = next(self.sample.batches(1, stop=1))
            deque(self._noting_shapes(example, self.replay.walk(example, Mode.FLOAT)), maxlen=0)
        return {k: x.shape.num_elements() / self._batch_size for k, x in self._shapes.items()}

    @cached_property
    def layouts(self) -> list[Layout]:
        return layouts(self.replay, {key: self._shapes[key] for key in self.sizes})

    @property
    def largest_tensor(self) -> int:
        """How many values it has for one example."""
        return math.ceil(max(self.sizes.values()))

    def examples_within(self, values: float) -> int:
        """For how many examples all the model's tensors together have this many values."""
        return int(values // sum(self.sizes.values()))

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """These examples, in batches for which a backward pass fits in memory."""
        size = int(np.clip(self.examples_within(_VALUES_AT_ONCE), 1, _MOST_AT_ONCE))
        return self.sample.batches(size, start, stop)

    @property
    def large_batch_size(self) -> int:
        return int(np.clip(_LARGEST_AT_ONCE // self.largest_tensor, 1, _MOST_AT_ONCE))

    def large_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """The same for a forward pass, which holds only a few tensors at a time."""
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
        """What rounding leaves of the outputs on these batches, added to `so_far`."""
        answers = so_far or Answers()
        for batch in batches:
            exact, rounded = (self.replay.run(batch, mode) for mode in (Mode.FLOAT, Mode.DEPLOYED))
            answers.add(self.layouts, batch, exact, rounded)
        return answers

    def slopes(self, answers: Answers, stop: int) -> Iterator[tuple[int, Iterable[Slopes]]]:
        """For each batch up to `stop`, its size and the deployed calls with real results.

        `answers` says how much each output varies.
        """
        random, deployed = np.random.default_rng(0), self.replay.deployed_calls()
        kept: dict[Any, Any] = {}
        for batch in self.batches(stop=stop):
            yield len(batch[0]), self._backward(deployed, batch, answers, random, kept)

    def _backward(
        self,
        deployed: list[LayerCall],
        batch: Batch,
        answers: Answers,
        random: np.random.Generator,
        kept: dict[Any, Any],
    ) -> Iterator[Slopes]:
        values = dict(zip(self.replay.inputs, map(tf.convert_to_tensor, batch), strict=True))
        operands: dict[LayerCall, list[tf.Tensor]] = {}
        with (
            self.replay.keeping_weights(kept),
            tf.GradientTape(watch_accessed_variables=False) as tape,
        ):
            for call in self.replay.calls:
                # A copy for each reader, to tell their gradients apart.
                operands[call] = [tf.identity(values[key]) for key in call.inputs]
                tape.watch(_reals(operands[call]))
                results = [x.values for x in call.run(_bare(operands[call]), Mode.FLOAT)]
                source = call.site.program.source(0) if call.site.op in _TRANSPARENT else None
                results = list(
                    map(tf.identity, results if source is None else [operands[call][source]])
                )
                tape.watch(_reals(results))
                values.update(zip(call.outputs, results, strict=True))
        ends, signs = self._probes(values, operands, answers, random)
        sources = _reals([x for c in deployed for x in (values[c.outputs[0]], *operands[c])])
        found = tape.gradient(ends, sources, signs) if ends else [None] * len(sources)
        gradients = {id(x): g for x, g in zip(sources, found, strict=True) if g is not None}
        del found

        def gradient_at(x: tf.Tensor) -> tf.Tensor | None:
            if id(x) not in gradients:
                return None
            gradient = tf.convert_to_tensor(gradients.pop(id(x)))
            is_finite = np.isfinite(tf.reduce_sum(gradient))
            return gradient if is_finite else tf.where(tf.math.is_finite(gradient), gradient, 0.0)

        for call in deployed:
            result, inputs = values[call.outputs[0]], operands[call]
            at_inputs = [gradient_at(x) for x in inputs]
            yield Slopes(call, _bare(inputs), result, gradient_at(result), at_inputs)

    def _probes(
        self,
        values: dict[Key, tf.Tensor],
        operands: dict[LayerCall, list[tf.Tensor]],
        answers: Answers,
        random: np.random.Generator,
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The tensors that stand for the outputs, and the random gradient at each."""
        ends, signs = [], []
        found: list[tuple[tf.Tensor, Any]]
        for index, (key, layout) in enumerate(zip(self.replay.outputs, self.layouts, strict=True)):
            if values[key].dtype.is_floating:
                leading = answers.emphasis_on_leaders(index, values[key])
                if leading is not None:
                    # Those are taken from their mean, so a shift of all the scores costs nothing.
                    sign = random.choice([-1, 1], leading.shape) * leading
                    ends.append(values[key])
                    signs.append(tf.constant(sign - sign.mean(-1, keepdims=True), tf.float32))
                    continue
                found = [(values[key], answers.emphasis(index, layout, values[key]))]
            else:  # a choice has no slope, so the values that it is made from stand for it
                scores = self._reals_behind(key, operands)
                found = [(x, 1 / (np.linalg.norm(x) / np.sqrt(len(x)) or 1)) for x in scores]
            for end, emphasis in found:
                ends.append(end)
                signs.append(tf.constant(random.choice([-1, 1], end.shape) * emphasis, tf.float32))
        return ends, signs

    def _reals_behind(
        self, key: Key, operands: dict[LayerCall, list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        found, pending = [], {key}
        for call in reversed(self.replay.calls):
            if pending.intersection(call.outputs):
                pairs = list(zip(call.inputs, operands[call], strict=True))
                found += [x for key, x in pairs if x.dtype.is_floating and key in call.reads]
                pending.update(key for key, x in pairs if not x.dtype.is_floating)
        return found


def _reals(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return [x for x in tensors if x.dtype.is_floating]


def _bare(tensors: Iterable[tf.Tensor]) -> list[Signal]:
    return [Signal(x, no_grid()) for x in tensors]
