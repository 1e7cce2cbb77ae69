"""What a model's own steps are, and which of its layers they need to call."""

from types import MethodType
from typing import Any

from kqat.convert.own_steps.rehearsal import Rehearsal
from kqat.core import compat

STEPS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


class OwnSteps:
    """The methods of a model that are not Keras's.

    Attributes:
        model: The float model.
        members: By name, what its class defines, and the methods that were bound to it later.
        bound: The names of the latter.
        names: Those of `STEPS` that it has. With none, it trains as any model does.
    """

    def __init__(self, model: compat.Model) -> None:
        self.model = model
        bound = {
            name: _as_method(value, model)
            for name, value in vars(model).items()
            if name in STEPS and callable(value)
        }
        self.members = {**compat.own_members(type(model)), **bound}
        self.bound = list(bound)
        self.names = [name for name in STEPS if name in self.members]
        self._rehearsal: Rehearsal | None = None

    def rehearsal(self, inputs: Any) -> Rehearsal:
        """What the steps do, for a model with these symbolic inputs."""
        if self._rehearsal is None:
            self._rehearsal = Rehearsal(self.model, self.members, self.names, inputs)
        return self._rehearsal

    def called_layers(self, inputs: Any) -> list[compat.Layer]:
        """The layers to quantize apart for the steps to call, given the model's symbolic inputs."""
        return self.rehearsal(inputs).separable if self.names else []


def _as_method(step: Any, model: compat.Model) -> Any:
    """A step that was set on one model, as its class would hold it."""
    if isinstance(step, MethodType) and step.__self__ is model:
        return step.__func__
    return lambda _, *args, **kwargs: step(*args, **kwargs)
