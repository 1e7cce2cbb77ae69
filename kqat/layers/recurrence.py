"""The quantized recurrent layer, which runs other quantized layers a step at a time.

It runs its cell twice. First, a compiled loop finds the state before each step. With those states
known, the cell's layers run once more on all the frames together, as any layer does. That second
run moves the ranges, and gives the results that are not states. Calibration and `verify` can
therefore treat the cell's layers like all others.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import Grid, no_grid
from kqat.core.numerics.recurrence import Scan, as_rows, in_streams
from kqat.core.numerics.xla import Tensors
from kqat.layers.activation_grid import ActivationGrid, apply_epilogue
from kqat.layers.base import Mode, Signal, mode_of, paired
from kqat.layers.compiled_loop import CompiledLoop, Stage
from kqat.layers.linear import QuantizedLinear
from kqat.layers.linear_weights import BIAS, KERNEL
from kqat.layers.loop_wiring import InnerCall, LoopLayer
from kqat.layers.versioned import Untracked

_GIVEN = -1  # a slot that no call fills


class _PreparedLoop(NamedTuple):
    """A loop whose weights and grids are worked out, with its arguments and each slot's grid."""

    scan: Scan
    steps: tf.Tensor
    starts: Tensors
    sequences: Tensors
    grids: Tensors


class Recurrence(LoopLayer):
    """A recurrent cell's quantized layers, with one set of grids for all the steps.

    Attributes:
        carried: The states for `Replay.carrying_states`. While its value is a dict, each replay of
            a stateful layer goes on from the last one's states, which are kept there. Otherwise
            each replay starts from zero, and takes its examples for the layer's batches one after
            another.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.carried = Untracked(None)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        signals, mode = paired(tf.nest.flatten(inputs)), mode_of(training)
        wiring, run = self.wiring, self._prepare(signals, mode, self.kept_states(_values(signals)))
        states = run.scan(run.steps, run.starts, run.sequences)
        previous = [Signal(as_rows(x[:-1]), no_grid()) for x in states]
        slots = self.run_inner([*signals, *previous], mode)
        self.keep(_values(slots), run.steps)
        # A result that is a state comes from the loop, so that no gradient passes the second run.
        if self._has_whole_gradient:
            for slot, x in zip(wiring.feedbacks, states, strict=True):
                slots[slot] = Signal(as_rows(x[1:]), run.grids[slot])
        results = [slots[slot] for slot in wiring.results]
        for result, spec in zip(results, self.result_specs(site), strict=True):
            result.values.set_shape(spec.shape)
        return [tensor for result in results for tensor in result]

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        """Compute the state before each step, as rows. A replay runs the inner layers itself."""
        carried = self.carried.value
        examples = self.sizes_and_initial(_values(signals))[0][0]
        if carried is None or not self.stateful or examples != self.wiring.kept_examples:
            return self._previous_states(signals, mode, {})[1]
        count, previous = self._previous_states(signals, mode, carried)
        slots = self.run_inner([*signals, *previous], mode)
        carried.update(self.final_states(_values(slots), count))
        return previous

    def states_given(self, signals: Sequence[Signal], first: tf.Tensor) -> list[Signal]:
        """Compute the deployed state before each step, with the first state's values prescribed.

        `verify` prescribes a runtime's own values, so that differences do not build up over time.

        Args:
            signals: The loop's inputs.
            first: The first state's value after each step, as rows.

        Returns:
            Each state's value before each step, as rows.
        """
        return self._previous_states(signals, Mode.DEPLOYED, {}, first)[1]

    def run_inner(self, slots: Sequence[Signal], mode: Mode) -> list[Signal]:
        """Run the inner layers once, on all the rows that they are given.

        Args:
            slots: The loop's inputs, followed by the previous states.
            mode: What is rounded, and whether ranges move.

        Returns:
            All the slots: those given, and then each call's result.
        """
        slots = list(slots)
        for call in self.wiring.calls:
            signals = [slots[slot] for slot in call.inputs]
            result = self.inner[call.layer].forward(signals, call.site, mode)
            if call.shared_grid is not None:
                grid = self.inner[call.shared_grid]
                if mode is Mode.TRAINING:
                    result = Signal(*grid.call(list(result), training=True))
                else:
                    result = apply_epilogue(grid, result.values, mode)[0]
            slots.append(result)
        return slots

    def _first_step_slots(
        self, signals: Sequence[Signal], starts: Sequence[tf.Tensor]
    ) -> list[Signal]:
        """Cut the inputs down to as many rows as one step has, and append the states' starts."""
        examples = starts[0].shape[0] or tf.shape(starts[0])[0]
        frames = list(signals)
        for index in self.wiring.sequences:
            frames[index] = signals[index]._replace(values=signals[index].values[:examples])
        return [*frames, *(Signal(start, no_grid()) for start in starts)]

    @property
    def _has_whole_gradient(self) -> bool:
        """Whether the compiled loop's gradient is complete. It has none for learned ranges."""
        grids = (part for part in compat.layer_tree(self) if isinstance(part, ActivationGrid))
        return not any(grid.trainable_weights for grid in grids)

    def _previous_states(
        self, signals: Sequence[Signal], mode: Mode, kept: dict[int, Any], first: Any = None
    ) -> tuple[tf.Tensor, list[Signal]]:
        """Run the loop. Returns the number of frames, and each state before each step as rows."""
        run, streams = self._prepare(signals, mode, kept, first), self.wiring.kept_examples

        def scan(count: tf.Tensor, starts: Tensors, sequences: Tensors) -> Tensors:
            return [as_rows(x[:-1]) for x in run.scan(count, starts, sequences)]

        if 0 < streams < (run.starts[0].shape[0] or 0):
            previous: Tensors = in_streams(scan, run.steps, run.starts, run.sequences, streams)
        else:
            previous = scan(run.steps, run.starts, run.sequences)
        return run.steps, [Signal(rows, no_grid()) for rows in previous]

    def _prepare(
        self, signals: Sequence[Signal], mode: Mode, kept: dict[int, Any], first: Any = None
    ) -> _PreparedLoop:
        """Round the weights and work out the grids, once for all the steps."""
        wiring = self.wiring
        count, starts = self.starts(_values(signals), kept)
        # Only this run's grids are used, so a graph drops the rest.
        slots = self.run_inner(self._first_step_slots(signals, starts), _without_updates(mode))
        fixed: list[tf.Tensor] = []
        stages = [
            self._stage(call, slots, slots[slot], mode, fixed)
            for slot, call in enumerate(wiring.calls, self.first_result_slot)
        ]
        read, feedbacks = list(wiring.sequences), list(wiring.feedbacks)
        sequences = [_in_float32(signals[index].values) for index in read]
        if first is not None:
            read, sequences, feedbacks[0] = [*read, _GIVEN], [*sequences, first], _GIVEN
        loop = CompiledLoop(stages, read, len(signals), feedbacks)
        scan = functools.partial(loop.states, fixed=fixed, jit=mode.learns)
        return _PreparedLoop(scan, count, starts, sequences, [slot.grid for slot in slots])

    def _stage(
        self, call: InnerCall, slots: Sequence[Signal], result: Signal, mode: Mode, fixed: list
    ) -> Stage:
        """Describe one inner call for the compiled loop, and add the tensors it needs to `fixed`.

        The call's inputs are among `slots`, and `result` is what it gave on them.
        """

        def place(tensor: tf.Tensor) -> int:
            fixed.append(_in_float32(tensor))
            return len(fixed) - 1

        layer, signals = self.inner[call.layer], [slots[slot] for slot in call.inputs]
        site, rounds_input = layer.sites[call.site], None
        if isinstance(layer, QuantizedLinear):
            weights = layer.rounded_weights(signals, call.site, mode)
            prepared = dict(zip((KERNEL, BIAS), map(place, weights), strict=True))
            if (flag := layer.rounds_input(call.site, mode)) is not False:
                rounds_input = place(tf.cast(flag, tf.float32))
        else:
            operands = layer.rounded_operands(signals, call.site, _without_updates(mode))
            prepared = {
                index: place(operand.values)
                for index, operand in enumerate(operands)
                if index in site.constants or self._reads_weights(call, index)
            }
        shared = call.shared_grid
        owner = layer.grid_at(call.site) if shared is None else self.inner[shared]
        grid = Grid.unpack(result.grid)
        if owner is not None and mode is Mode.TRAINING:
            grid = grid._replace(active=grid.active * owner.has_started())
        has_grid = owner is not None or (site.record.rounds and not site.is_float)
        rounds = has_grid and mode not in (Mode.FLOAT, Mode.CALIBRATING)
        needs_step = site.record.bounded or site.record.inverts_variance
        own_grid = place(grid.packed()) if rounds else None
        input_grid = place(signals[0].grid) if needs_step else None
        return Stage(site, list(call.inputs), prepared, own_grid, input_grid, rounds_input)

    def _reads_weights(self, call: InnerCall, operand: int) -> bool:
        """Whether an operand is computed from weights, or from an input that all steps share."""
        program = self.inner[call.layer].sites[call.site].program.only(operand)
        sources = (call.inputs[index] for index in program.inputs_of(program.results))
        loop_inputs = range(self.sites[0].attrs["inputs"])
        is_lent = any(slot in loop_inputs and slot not in self.wiring.sequences for slot in sources)
        return is_lent or any(step.op == "Weight" for step in program.instructions)


def _without_updates(mode: Mode) -> Mode:
    """The mode that rounds as `mode` does, but moves no range and counts no step."""
    return Mode.TUNING if mode.learns else mode


def _values(signals: Sequence[Signal]) -> list[tf.Tensor]:
    return [signal.values for signal in signals]


def _in_float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x
