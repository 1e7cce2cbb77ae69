"""Finding the Keras steps that a model overrides, and the layers that those steps call.

`search/converter.py` asks before each conversion which layers to quantize apart. Afterwards it
passes the same `OwnSteps` to `model.carry_over`.
"""

from types import MethodType
from typing import Any

from kqat.convert.own_steps.dry_run import DryRun
from kqat.convert.tasks import has_numeric_preprocessor
from kqat.core import KqatError, compat
from kqat.core.compat import subclassing

STEPS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


class OwnSteps:
    """The methods that a float model has beyond Keras's own.

    Attributes:
        model: The float model.
        members: By name, what its class defines, and any steps that were set on the instance.
        bound: The names of the steps that were set on the instance.
        names: The names in `STEPS` that it overrides. With none, it trains as any model does.
        is_stock_task: Whether it is one of keras-hub's tasks with no steps of the user's. Those
            steps call the whole model, and no layer with weights.
    """

    def __init__(self, model: compat.Model) -> None:
        self.model = model
        bound = {
            name: _as_method(value, model)
            for name, value in vars(model).items()
            if name in STEPS and callable(value)
        }
        self.members = {**subclassing.own_members(type(model)), **bound}
        self.bound = list(bound)
        self.names = [name for name in STEPS if name in self.members]
        modules = (getattr(self.members[name], "__module__", None) for name in self.names)
        packages = {(module or "").split(".")[0] for module in modules}
        self.is_stock_task = hasattr(model, "preprocess_samples") and packages <= {"keras_hub"}
        if has_numeric_preprocessor(model) and not self.is_stock_task:
            raise KqatError(
                f"Model '{model.name}' has its own {self.names[0]}, which expects inputs that are "
                "preprocessed already. Set model.preprocessor = None, and preprocess the data."
            )
        self._dry_run: DryRun | None = None

    def dry_run(self, inputs: Any) -> DryRun:
        """Return the dry run of the steps on the model's symbolic `inputs`, made only once."""
        if self._dry_run is None:
            self._dry_run = DryRun(self.model, self.members, self.names, inputs)
        return self._dry_run

    def called_layers(self, inputs: Any) -> list[compat.Layer]:
        """Return the layers that the steps call directly, and that can be quantized apart.

        Args:
            inputs: The model's symbolic inputs, nested as it takes them.
        """
        return self.dry_run(inputs).separable if self.names and not self.is_stock_task else []


def _as_method(step: Any, model: compat.Model) -> Any:
    """Turn a step that was set on one instance into a function that a class can hold."""
    if isinstance(step, MethodType) and step.__self__ is model:
        return step.__func__
    return lambda _, *args, **kwargs: step(*args, **kwargs)
