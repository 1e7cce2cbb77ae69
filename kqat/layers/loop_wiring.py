"""How the layers inside a recurrent loop are connected, and where its states start.

Conversion turns a recurrent cell into ordinary layers and a `Wiring`. `LoopLayer` holds both, and
is the base class of `Recurrence` and `FloatRecurrence`.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.numerics.recurrence import as_clips
from kqat.core.numerics.xla import Tensors
from kqat.layers.base import QuantizedLayer
from kqat.layers.versioned import Untracked


@dataclass(frozen=True)
class InnerCall:
    """One call of one of a loop's layers.

    Attributes:
        layer: The layer's index among the loop's `inner` layers.
        site: The index of the call among that layer's sites.
        inputs: The slots that it reads.
        shared_grid: The index in `inner` of the shared grid that rounds its result, or None.
    """

    layer: int
    site: int
    inputs: Sequence[int]
    shared_grid: int | None = None


@dataclass(frozen=True)
class Wiring:
    """The data flow of one step of a loop, through numbered slots.

    The slots hold the loop's inputs, then the previous states, and then each call's result.

    Attributes:
        calls: The inner layers' calls, in the order in which they run.
        sequences: The inputs that have a row for each frame, and that the calls read.
        state_shapes: The shape of each state, for one example.
        initial: For each state, which of the loop's operands after the first it starts from, or
            None.
        feedbacks: For each state, the slot of its next value.
        results: The slots that are read outside the loop.
        kept_examples: For how many examples a stateful layer keeps states between calls.
        kept: The indices of the states that it keeps.
        first_kept: The kept states' values in a new layer whose cell has an initial state, as
            nested lists. A call then never goes back to that state, not even after a reset.
        resumes: Whether kept states replace the initial ones, once any of their values is not zero.
    """

    calls: Sequence[InnerCall]
    sequences: Sequence[int]
    state_shapes: Sequence[Sequence[int]]
    initial: Sequence[int | None]
    feedbacks: Sequence[int]
    results: Sequence[int]
    kept_examples: int = 0
    kept: Sequence[int] = ()
    first_kept: Sequence[Any] = ()
    resumes: bool = False

    @property
    def is_stateful(self) -> bool:
        """Whether the loop keeps any state from one call to the next."""
        return bool(self.kept)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Wiring":
        return cls(**{**config, "calls": [InnerCall(**call) for call in config["calls"]]})


class LoopLayer(QuantizedLayer):
    """The base class of the layers that run other layers a step at a time.

    Its first operand holds the numbers of examples and of frames. Its sequences and results are
    rows: tensors whose first axis holds each example's frames in turn.

    Args:
        sites: As for `QuantizedLayer`. A loop has one.
        inner: The cell's layers and shared grids, or their configurations.
        wiring: A `Wiring`, or its configuration.
    """

    def __init__(
        self, sites: Sequence[Any], inner: Sequence[Any], wiring: Any, **kwargs: Any
    ) -> None:
        super().__init__(sites, **kwargs)
        self.wiring: Wiring = Wiring.from_config(wiring) if isinstance(wiring, dict) else wiring
        self._inner = Untracked([self.deserialize(layer) for layer in inner])
        for index, layer in enumerate(self.inner):
            setattr(self, f"inner_{index}", layer)
        self.stateful = self.wiring.is_stateful
        examples, shapes = self.wiring.kept_examples, self.wiring.state_shapes
        zeros = [np.zeros((examples, *shapes[index])) for index in self.wiring.kept]
        self._kept = Untracked({})
        for i, values in zip(self.wiring.kept, self.wiring.first_kept or zeros, strict=True):
            self._kept.value[i] = compat.add_variable(self, f"state_{i}", np.float32(values), False)

    @property
    def inner(self) -> list[Any]:
        """The cell's layers and shared grids, in the order in which the wiring indexes them."""
        return self._inner.value

    @property
    def own_states(self) -> list[compat.Variable]:
        return list(self._kept.value.values())

    @property
    def states(self) -> list[compat.Variable]:
        """The variables that a stateful layer keeps between calls, in all of its loops."""
        return self.origin_states() if self.stateful else []

    def arguments(self) -> dict[str, Any]:
        inner = [self.serialize(layer) for layer in self.inner]
        return {**super().arguments(), "inner": inner, "wiring": dataclasses.asdict(self.wiring)}

    def result_specs(self, site: int) -> list[tf.TensorSpec]:
        first = self.first_result_slot
        calls = (self.wiring.calls[slot - first] for slot in self.wiring.results)
        return [self.inner[call.layer].result_specs(call.site)[0] for call in calls]

    @property
    def first_result_slot(self) -> int:
        """The slot of the first call's result."""
        return self.sites[0].attrs["inputs"] + len(self.wiring.state_shapes)

    def sizes_and_initial(self, inputs: Tensors) -> tuple[tf.Tensor, list[Any]]:
        """Compute the loop's operands from its inputs, which come without grids.

        Returns:
            A tensor with the numbers of examples and of frames, and for each state its given
            initial value or None.
        """
        sizes, *given = self.run_program(inputs, 0)
        return sizes, [None if index is None else given[index] for index in self.wiring.initial]

    def starts(self, inputs: Tensors, kept: dict[int, Any]) -> tuple[tf.Tensor, Tensors]:
        """Work out the number of frames, and each state's value before the first step.

        A state starts from its given initial value, or else from `kept`, which holds states by
        their index, or else from zero. `Wiring.resumes` may put `kept` first.
        """
        sizes, initial = self.sizes_and_initial(inputs)
        if kept and self.wiring.resumes and any(given is not None for given in initial):
            has_run = tf.reduce_any([tf.reduce_any(tf.not_equal(x, 0)) for x in kept.values()])
            has_run |= bool(self.wiring.first_kept)
            for index, state in kept.items():
                if initial[index] is not None:
                    initial[index] = tf.where(has_run, state, tf.cast(initial[index], tf.float32))
        starts = []
        for index, (shape, given) in enumerate(zip(self.wiring.state_shapes, initial, strict=True)):
            start = kept.get(index, 0.0) if given is None else given
            start = tf.cast(tf.convert_to_tensor(start), tf.float32)
            starts.append(tf.broadcast_to(start, [sizes[0], *shape]))
        return sizes[1], starts

    def kept_states(self, inputs: Tensors) -> dict[int, Any]:
        """Get the variables of the kept states, by the state's index.

        Raises:
            KqatError: The layer is stateful, and `inputs` have another batch size than its states.
        """
        examples = self.sizes_and_initial(inputs)[0][0]
        known = tf.get_static_value(examples)
        if self.stateful and known is not None and known != self.wiring.kept_examples:
            raise KqatError(
                f"Layer '{self.name}' keeps the states of {self.wiring.kept_examples} examples, "
                f"and got {known}. Use that batch size."
            )
        return self._kept.value

    def final_states(self, slots: Tensors, count: tf.Tensor) -> dict[int, tf.Tensor]:
        """Pick each kept state's value after the last of `count` frames, from the slots' rows."""
        rows = {index: slots[self.wiring.feedbacks[index]] for index in self.wiring.kept}
        return {index: tf.cast(as_clips(x, count)[:, -1], tf.float32) for index, x in rows.items()}

    def keep(self, slots: Tensors, count: tf.Tensor) -> None:
        """Store the final states in the layer's variables, for its next call."""
        for index, state in self.final_states(slots, count).items():
            self._kept.value[index].assign(state)
