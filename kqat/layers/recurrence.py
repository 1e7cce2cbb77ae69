"""The layer that runs other quantized layers a step at a time.

A loop finds the states that each step starts from. With those known, the layers run once more on
all the frames together, as any layer does. That pass moves the ranges, and gives the results
that are no states.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import Grid, no_grid
from kqat.core.numerics.recurrence import Tensors, as_rows, in_streams
from kqat.layers.activation_grid import ActivationGrid, finish
from kqat.layers.base import Mode, Signal, Untracked, mode_of, paired
from kqat.layers.linear import QuantizedLinear
from kqat.layers.loop_kernel import BIAS, KERNEL, LoopKernel, Stage
from kqat.layers.loop_wiring import InnerCall, LoopLayer

_GIVEN = -1  # a slot that no call fills


class _Run(NamedTuple):
    """A loop with its weights and grids, the arguments for it, and each slot's grid."""

    scan: Callable[[tf.Tensor, Tensors, Tensors], Tensors]
    steps: tf.Tensor
    starts: Tensors
    sequences: Tensors
    grids: Tensors


class Recurrence(LoopLayer):
    """A recurrent cell's layers, with one set of grids for all the steps.

    Attributes:
        carried: While its value is a dict, a stateful layer's replays go on from each other's
            states, which they keep there. Otherwise each starts from zero, and its examples are
            the layer's batches one after another.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.carried = Untracked(None)

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        grid = tf.TensorSpec([len(Grid._fields)])
        return [spec for result in self.result_specs() for spec in (result, grid)]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        signals, mode = paired(tf.nest.flatten(inputs)), mode_of(training)
        wiring, run = self.wiring, self._prepared(signals, mode, self.kept_states(_values(signals)))
        states = run.scan(run.steps, run.starts, run.sequences)
        previous = [Signal(as_rows(x[:-1]), no_grid()) for x in states]
        slots = self.run_inner([*signals, *previous], mode)
        self.keep(_values(slots), run.steps)
        # A result that is a state comes from the loop, so that no gradient passes the second run.
        for slot, x in zip(wiring.feedbacks, states, strict=True) if self._is_direct else ():
            slots[slot] = Signal(as_rows(x[1:]), run.grids[slot])
        results = [slots[slot] for slot in wiring.results]
        for result, spec in zip(results, self.result_specs(), strict=True):
            result.values.set_shape(spec.shape)
        return [tensor for result in results for tensor in result]

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        """For a replay, which runs the inner layers itself: the previous states."""
        carried = self.carried.value
        examples = self.sizes_and_initial(_values(signals))[0][0]
        if carried is None or not self.stateful or examples != self.wiring.kept_examples:
            return self._previous(signals, mode, {})[1]
        count, previous = self._previous(signals, mode, carried)
        carried.update(
            self.final_states(_values(self.run_inner([*signals, *previous], mode)), count)
        )
        return previous

    def previous_given(self, signals: Sequence[Signal], first: tf.Tensor) -> list[Signal]:
        """The deployed previous states, if each step made the next row of `first` its first."""
        return self._previous(signals, Mode.DEPLOYED, {}, first)[1]

    def run_inner(self, slots: Sequence[Signal], mode: Mode) -> list[Signal]:
        """All the slots, from the inputs and the previous states."""
        slots = list(slots)
        for call in self.wiring.calls:
            result = self.inner[call.layer].forward(
                [slots[i] for i in call.inputs], call.site, mode
            )
            if call.shared_grid is not None:
                grid = self.inner[call.shared_grid]
                if mode is Mode.TRAINING:
                    result = Signal(*grid.call(list(result), training=True))
                else:
                    result = finish(grid, result.values, mode)[0]
            slots.append(result)
        return slots

    def one_step(self, signals: Sequence[Signal], starts: Sequence[tf.Tensor]) -> list[Signal]:
        """The first slots, as one step has them."""
        examples = starts[0].shape[0] or tf.shape(starts[0])[0]
        frames = [
            signal._replace(values=signal.values[:examples])
            if index in self.wiring.sequences
            else signal
            for index, signal in enumerate(signals)
        ]
        return [*frames, *(Signal(start, no_grid()) for start in starts)]

    @property
    def _is_direct(self) -> bool:
        """Whether the loop's own gradient is whole. It has none for ranges that are learned."""
        grids = (part for part in compat.parts(self) if isinstance(part, ActivationGrid))
        return not any(grid.trainable_weights for grid in grids)

    def _previous(
        self, signals: Sequence[Signal], mode: Mode, kept: dict[int, Any], first: Any = None
    ) -> tuple[tf.Tensor, list[Signal]]:
        run, streams = self._prepared(signals, mode, kept, first), self.wiring.kept_examples

        def scan(count: tf.Tensor, starts: Tensors, sequences: Tensors) -> Tensors:
            return [as_rows(x[:-1]) for x in run.scan(count, starts, sequences)]

        if 0 < streams < (run.starts[0].shape[0] or 0):
            previous: Tensors = in_streams(scan, run.steps, run.starts, run.sequences, streams)
        else:
            previous = scan(run.steps, run.starts, run.sequences)
        return run.steps, [Signal(rows, no_grid()) for rows in previous]

    def _prepared(
        self, signals: Sequence[Signal], mode: Mode, kept: dict[int, Any], first: Any = None
    ) -> _Run:
        wiring = self.wiring
        count, starts = self.starts(_values(signals), kept)
        # Only this run's grids are used, so a graph drops the rest.
        slots = self.run_inner(self.one_step(signals, starts), Mode.TUNING if mode.learns else mode)
        fixed: list[tf.Tensor] = []
        stages = [
            self._stage(call, slots, slots[slot], mode, fixed)
            for slot, call in enumerate(wiring.calls, self.first_result_slot)
        ]
        read, feedbacks = list(wiring.sequences), list(wiring.feedbacks)
        sequences = [_in_float32(signals[index].values) for index in read]
        if first is not None:
            read, sequences, feedbacks[0] = [*read, _GIVEN], [*sequences, first], _GIVEN
        kernel = LoopKernel(stages, read, len(signals), feedbacks)
        scan = functools.partial(kernel.states, fixed=fixed, jit=mode.learns)
        return _Run(scan, count, starts, sequences, [slot.grid for slot in slots])

    def _stage(
        self, call: InnerCall, slots: Sequence[Signal], result: Signal, mode: Mode, fixed: list
    ) -> Stage:
        """It adds to `fixed` what the stage needs."""

        def place(tensor: tf.Tensor) -> int:
            fixed.append(_in_float32(tensor))
            return len(fixed) - 1

        layer, signals = self.inner[call.layer], [slots[slot] for slot in call.inputs]
        site = layer.sites[call.site]
        if isinstance(layer, QuantizedLinear):
            weights = layer.rounded_weights(signals, call.site, mode)
            prepared = dict(zip((KERNEL, BIAS), map(place, weights), strict=True))
        else:
            operands = layer.rounded_operands(
                signals, call.site, Mode.TUNING if mode.learns else mode
            )
            prepared = {
                index: place(operand.values)
                for index, operand in enumerate(operands)
                if index in site.constants or self._reads_weights(call, index)
            }
        owner = (
            layer.grid_at(call.site) if call.shared_grid is None else self.inner[call.shared_grid]
        )
        grid = Grid.unpack(result.grid)
        if owner is not None and mode is Mode.TRAINING:
            grid = grid._replace(active=grid.active * owner.has_started())
        rounds = mode not in (Mode.FLOAT, Mode.CALIBRATING) and (
            owner is not None or site.record.rounds
        )
        needs_step = site.record.bounded or site.record.inverts_variance
        return Stage(
            site,
            list(call.inputs),
            prepared,
            place(grid.packed()) if rounds else None,
            place(signals[0].grid) if needs_step else None,
        )

    def _reads_weights(self, call: InnerCall, operand: int) -> bool:
        program = self.inner[call.layer].sites[call.site].program.only(operand)
        sources = (call.inputs[index] for index in program.inputs_of(program.results))
        is_lent = any(
            s < self.sites[0].attrs["inputs"] and s not in self.wiring.sequences for s in sources
        )
        return is_lent or any(step.op == "Weight" for step in program.instructions)


def _values(signals: Sequence[Signal]) -> list[tf.Tensor]:
    return [signal.values for signal in signals]


def _in_float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x
