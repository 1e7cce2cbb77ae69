"""The layer for a recurrent loop, in a model from `to_float`.

It is the float counterpart of `recurrence.Recurrence`, and has the same wiring.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat.core.numerics.grid import clamped
from kqat.core.numerics.recurrence import all_states, as_rows, by_time
from kqat.layers.loop_wiring import LoopLayer


class FloatRecurrence(LoopLayer):
    """Runs `FloatOperator`s a step at a time. It takes and returns plain tensors, with no grids."""

    def output_specs(self, inputs: list[tf.Tensor], site: int) -> list[tf.TensorSpec]:
        return self.result_specs(site)

    def step(self, slots: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Run the inner layers once on the inputs and previous states, and return all slots."""
        slots = list(slots)
        for call in self.wiring.calls:
            layer = self.inner[call.layer]
            (result,) = layer.call([slots[slot] for slot in call.inputs], site=call.site)
            slots.append(clamped(result, layer.sites[call.site].clamp))
        return slots

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        inputs, wiring = tf.nest.flatten(inputs), self.wiring
        count, starts = self.starts(inputs, self.kept_states(inputs))

        def advance(states: Sequence[tf.Tensor], frames: Sequence[tf.Tensor], _: object) -> list:
            now = dict(zip(wiring.sequences, frames, strict=True))
            slots = self.step([*(now.get(i, x) for i, x in enumerate(inputs)), *states])
            return [slots[slot] for slot in wiring.feedbacks]

        sequences = [by_time(inputs[index], count) for index in wiring.sequences]
        history = all_states(advance, count, starts, sequences, ())
        slots = self.step([*inputs, *(as_rows(states[:-1]) for states in history)])
        self.keep(slots, count)
        return [slots[slot] for slot in wiring.results]
