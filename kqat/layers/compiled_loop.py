"""A loop's layers as one function of plain tensors, which XLA can compile whole.

`recurrence.Recurrence` rounds the weights and works out the grids before the loop. They come in as
the "fixed" tensors, so that a step only computes and rounds. The loop over time and its gradient
are in `numerics.recurrence`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import tensorflow as tf

from kqat.core.numerics import recurrence
from kqat.core.numerics.dynamic import round_rows_plainly
from kqat.core.numerics.grid import Grid, clamped
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.recurrence import as_rows, by_time, snap_in_loop
from kqat.core.numerics.xla import Tensors, reals, run_traced, with_gradient, xla_available
from kqat.ir import apply
from kqat.layers.linear_weights import BIAS
from kqat.layers.site import Site


@dataclass(frozen=True)
class Stage:
    """One call of a layer in the loop.

    Attributes:
        site: What the call computes.
        inputs: The slots that it reads.
        prepared: For each operand that is worked out before the loop, its index among the fixed
            tensors.
        grid: The index there of the grid that its result is rounded to, or None.
        input_grid: The index there of its first operand's grid, or None if the operator ignores it.
        rounds_input: The index there of the flag that a dynamic product rounds its input, or None.
    """

    site: Site
    inputs: Sequence[int]
    prepared: dict[int, int]
    grid: int | None
    input_grid: int | None
    rounds_input: int | None = None


@dataclass(frozen=True, eq=False)
class CompiledLoop:
    """All that a loop is compiled from. Equal loops share one trace.

    Attributes:
        stages: The calls, in the order in which they run. Their results fill the slots after the
            states.
        sequences: The slot of each sequence.
        first_state: The slot of the first previous state.
        feedbacks: For each state, the slot of its next value.
        shapes: The shapes of the states, the sequences and the fixed tensors. The number of rows is
            left open.
    """

    stages: Sequence[Stage]
    sequences: Sequence[int]
    first_state: int
    feedbacks: Sequence[int]
    shapes: Sequence[Sequence[int | None]] = ()

    @cached_property
    def key(self) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompiledLoop) and self.key == other.key

    def states(
        self, count: tf.Tensor, starts: Tensors, sequences: Tensors, fixed: Tensors, jit: bool
    ) -> list[tf.Tensor]:
        """Run the loop, with its gradient.

        Args:
            count: The number of steps.
            starts: Each state's value before the first step, as [example, ...].
            sequences: The inputs that have a frame for each step, as rows.
            fixed: The tensors that the stages refer to by index.
            jit: Whether to compile with XLA, if that is available.

        Returns:
            Each state as [count + 1, example, ...], from its start to its end.
        """
        rows = [(None, *x.shape[1:]) for x in (*starts, *sequences)]
        loop = replace(self, shapes=[*rows, *(tuple(x.shape) for x in fixed)])
        jit = jit and xla_available()
        # XLA needs the number of steps as a size, and not as a value.
        operands = [tf.zeros([count, 0]), *starts, *sequences, *fixed]

        def forward() -> list[tf.Tensor]:
            results = run_traced(_forward, [loop, *operands], jit)
            return [tf.ensure_shape(y, (None, *row)) for y, row in zip(results, rows, strict=False)]

        def backward(results: Tensors, gradients: Tensors) -> Tensors:
            return run_traced(_backward, [loop, *operands, *results, *gradients], jit)

        return with_gradient(forward, backward, reals(operands[1:]))

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        """Split flat operands into the states, the sequences and the fixed tensors, with shapes."""
        shaped = [tf.ensure_shape(x, shape) for x, shape in zip(tensors, self.shapes, strict=False)]
        states, others = len(self.feedbacks), len(self.feedbacks) + len(self.sequences)
        return shaped[:states], shaped[states:others], shaped[others:]

    def step(self, states: Tensors, frames: Tensors, fixed: Tensors) -> Tensors:
        """Compute the next states from the previous ones and one frame of each sequence."""
        slots = dict(zip(self.sequences, frames, strict=True))
        slots.update(enumerate(states, self.first_state))
        for slot, stage in enumerate(self.stages, self.first_state + len(states)):
            if slot not in slots:
                slots.update(self._split_gates(stage, slots))
            if slot not in slots:
                inputs = [slots.get(source) for source in stage.inputs]
                slots[slot] = _run_stage(stage, inputs, fixed)
        return [slots[slot] for slot in self.feedbacks]

    def _split_gates(self, first: Stage, slots: dict[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        """Run all the stages that slice `first`'s input as one split, if together they cover it.

        The gradient of a split is one concatenation, where that of each slice is a padded copy.
        Returns the results by slot, or nothing if the stages are no such split.
        """
        if first.site.op != "StridedSlice" or len(first.inputs) > 1:
            return {}
        whole = slots[first.inputs[0]]
        spans = {
            slot: span
            for slot, stage in enumerate(self.stages, self.first_state + len(self.feedbacks))
            if stage.inputs == first.inputs and (span := _sliced_columns(stage, whole.shape))
        }
        order = sorted(spans, key=spans.__getitem__)
        if [column for slot in order for column in spans[slot]] != list(range(whole.shape[-1])):
            return {}
        parts = tf.split(whole, [len(spans[slot]) for slot in order], -1)
        return dict(zip(order, parts, strict=True))


def _forward(loop: CompiledLoop, clock: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    """Run the loop on flat operands. The length of `clock` is the number of steps."""
    count, (starts, rows, fixed) = tf.shape(clock)[0], loop.split(tensors)
    sequences = [by_time(x, count) for x in rows]
    return recurrence.all_states(loop.step, count, starts, sequences, fixed)


def _backward(loop: CompiledLoop, clock: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    """Compute the loop's gradients. `tensors` are its operands, its results and their gradients."""
    count, (starts, rows, fixed) = tf.shape(clock)[0], loop.split(tensors)
    pairs = zip(tensors[len(loop.shapes) :], [*starts, *starts], strict=True)
    later = [tf.ensure_shape(x, (None, *start.shape)) for x, start in pairs]
    history, gradients = later[: len(starts)], later[len(starts) :]
    sequences = [by_time(x, count) for x in rows]
    found = recurrence.gradients_through_time(loop.step, history, gradients, sequences, fixed)
    in_time = slice(len(starts), len(starts) + len(reals(rows)))
    found[in_time] = map(as_rows, found[in_time])
    return found


def _run_stage(stage: Stage, inputs: Sequence[tf.Tensor | None], fixed: Tensors) -> tf.Tensor:
    """Compute one stage on one frame: its operator, its clamp and its rounding."""
    site, op = stage.site, stage.site.record
    operands = [
        fixed[stage.prepared[index]]
        if index in stage.prepared
        else site.program.only(index)(inputs, [])[0]
        for index in range(len(site.program.results))
    ]
    step = 0.0
    if stage.input_grid is not None:
        step = Grid.unpack(tf.stop_gradient(fixed[stage.input_grid])).active_scale
    if op.inverts_variance:
        operands[0] = tf.maximum(operands[0], step / 2)
    if stage.rounds_input is not None:
        rounding = tf.stop_gradient(fixed[stage.rounds_input]) > 0
        operands[0] = round_rows_plainly(operands[0], site.row_axes, rounding)
    if site.op == "Linear":
        z = Linear(**site.attrs)(*operands[:2]) + fixed[stage.prepared[BIAS]]
    else:
        z = apply(site.op, operands, site.attrs)
    if op.bounded:
        z = op.bounded(z, operands[0], step, False, **site.attrs)
    z = tf.ensure_shape(clamped(z, site.clamp), site.shape)
    if stage.grid is None:
        return z
    return snap_in_loop(z, Grid.unpack(tf.stop_gradient(fixed[stage.grid])))


def _sliced_columns(stage: Stage, shape: tf.TensorShape) -> list[int]:
    """List the positions on the last axis that a stage picks, or none if it does anything else."""
    site = stage.site
    has_weights = any(step.op == "Weight" for step in site.program.instructions)
    if site.op != "StridedSlice" or stage.grid is not None or has_weights:
        return []
    probe = np.arange(2 * shape[1:].num_elements(), dtype=np.float32).reshape(2, *shape[1:])
    with tf.init_scope():
        picked = apply(site.op, site.program([tf.constant(probe)], []), site.attrs).numpy()
    if picked.shape[:-1] != probe.shape[:-1]:
        return []
    columns = np.int64(picked).reshape(-1, picked.shape[-1])[0] % shape[-1]
    return columns.tolist() if np.array_equal(picked, probe[..., columns]) else []
