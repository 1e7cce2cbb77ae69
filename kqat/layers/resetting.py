"""Resetting a stateful recurrent layer by the name that it had in the float model.

`base.QuantizedLayer` mixes this in, so that `q.get_layer(name).reset_states()` keeps working.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kqat.core import KqatError
from kqat.core.compat.states import connected_layers


class ResetsStates:
    """The reset methods of Keras's recurrent layers, for any layer of a quantized model.

    One recurrent layer may become several loops, as a `Bidirectional` or a stack of cells does. Its
    name may go to none of them, but to the operator that gives the model's output.
    """

    name: str
    sites: Any

    @property
    def own_states(self) -> list[Any]:
        """The variables in which this very layer keeps states from one call to the next."""
        return []

    def reset_states(self, states: Sequence[Any] | None = None) -> None:
        """Set all the states of the float layer that this layer came from.

        Args:
            states: An array for each state, in that layer's order. None sets them to zero.

        Raises:
            KqatError: The arrays do not have the states' shapes.
        """
        variables = self.origin_states()
        shapes = [tuple(variable.shape) for variable in variables]
        if states is None:
            states = [np.zeros(shape, np.float32) for shape in shapes]
        values = list(states) if isinstance(states, list | tuple) else [states]
        if (given := [tuple(np.shape(value)) for value in values]) != shapes:
            raise KqatError(
                f"Layer '{self.name}' keeps states of the shapes {shapes}, and got {given}. "
                "Give an array for each, or nothing to set them to zero."
            )
        for variable, value in zip(variables, values, strict=True):
            variable.assign(np.asarray(value, np.float32))

    reset_state = reset_states  # Keras 3's name

    def origin_states(self) -> list[Any]:
        """The states of all the loops that the same float layer became, in that layer's order."""
        origin = _origin(self)
        layers = (x for x in connected_layers(self) if isinstance(x, ResetsStates))
        loops = [x for x in layers if x.own_states and _origin(x) == origin]
        # Names were given in the order in which the loops run: "x", "x_loop", "x_loop_2".
        loops.sort(key=lambda loop: (len(loop.name), loop.name))
        return [state for loop in loops for state in loop.own_states]


def _origin(layer: ResetsStates) -> str:
    return next(iter(layer.sites[0].origins), layer.name)
