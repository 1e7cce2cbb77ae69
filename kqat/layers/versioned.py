"""How kqat's layers hold and save their variables.

`VersionedLayer` is the base of every layer of a quantized model. It stamps the configuration with
the format's version, and keeps each variable's path across saving. `Weights` holds the variables
that a layer took over from the float model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.numerics.structure import Structure
from kqat.core.numerics.xla import with_gradient

FORMAT_VERSION = 7  # rises with each change to a layer's configuration or variables
_KERAS_OBJECTS = ("regularizer", "constraint")  # the fields of a `WeightSpec` that Keras serializes


class Untracked:
    """A box that hides its `value` from Keras.

    Keras would otherwise wrap a list or a dict, and save the variables in it a second time.
    """

    def __init__(self, value: Any) -> None:
        self.value = value


class VersionedLayer(compat.DeclaredLayer):
    """A layer that saves the format's version, its variables' paths, and its `arguments`."""

    def arguments(self) -> dict[str, Any]:
        """List the constructor's arguments for the configuration. Subclasses add their own."""
        return {}

    def get_config(self) -> dict[str, Any]:
        paths = [compat.path_of(facts.variable) for facts in compat.describe_weights(self)]
        own = {"format": FORMAT_VERSION, "paths": paths}
        return {**super().get_config(), **own, **self.arguments()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Rebuild the layer from a configuration of this format or an older one.

        Raises:
            KqatError: A newer kqat saved it.
        """
        compat.check_backend(cls.keras)
        arguments = dict(config)
        version, paths = arguments.pop("format"), arguments.pop("paths", None)
        if version > FORMAT_VERSION:
            raise KqatError(
                f"Layer '{config['name']}' was saved in kqat's format {version}, and this kqat "
                f"reads up to format {FORMAT_VERSION}. Upgrade kqat."
            )
        layer = cls(**arguments)
        if paths is None:  # up to format 5
            name_variables([layer], {})
        for facts, path in zip(compat.describe_weights(layer), paths or (), strict=False):
            compat.set_path(facts.variable, path)
        return layer

    def deserialize(self, value: Any) -> Any:
        """Deserialize a Keras object's configuration. Any other value is returned as it is."""
        return compat.deserialize(self.keras, value)

    def serialize(self, value: Any) -> Any:
        """Serialize a Keras object, such as an inner layer or a quantizer. None stays None."""
        return compat.serialize(self.keras, value)


def name_variables(layers: Sequence[compat.Layer], wanted: Mapping[int, str]) -> None:
    """Give each variable of these layers a unique path, such as "conv/kernel".

    Args:
        layers: The layers of one model.
        wanted: By the `id` of a variable, the path of the float model's variable that it copies. A
            layer's other variables, such as its ranges, go beside its first such variable. If it
            has none, they go under the layer's name.
    """
    taken: set[str] = set()
    for layer in layers:
        held = {id(facts.variable): facts for facts in compat.describe_weights(layer)}
        folders = (wanted[key].rpartition("/")[0] for key in held if key in wanted)
        home = next(folders, "") or layer.name
        for key, facts in held.items():
            is_inner = facts.owner is not layer and not isinstance(facts.owner, Weights)
            path = wanted.get(key) or "/".join([home, *[facts.owner.name] * is_inner, facts.name])
            while path in taken:
                path = f"{layer.name}/{path}"
            taken.add(path)
            compat.set_path(facts.variable, path)


@dataclass(frozen=True)
class WeightSpec:
    """All that is saved of a variable but its value.

    `structure` is the pattern of zeros or clusters that the variable keeps, if any. The other
    fields are the arguments of Keras's `add_weight`.
    """

    name: str
    shape: Any
    dtype: str = "float32"
    trainable: bool = False
    regularizer: Any = None
    constraint: Any = None
    structure: Structure | None = None


class Weights(VersionedLayer):
    """A quantized layer's own variables.

    They are a layer of their own, so that they can be frozen apart from a batch normalization that
    is folded into the same quantized layer.

    Args:
        specs: A `WeightSpec`, or its configuration, for each variable.
        values: The initial value of each. If there are none, all start at zero.
    """

    def __init__(self, specs: Sequence[Any], values: Sequence[Any] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        specs = [self._restore_spec(s) if isinstance(s, dict) else s for s in specs]
        values = values or [np.zeros(spec.shape, spec.dtype) for spec in specs]
        self._held = Untracked([])
        for spec, value in zip(specs, values, strict=True):
            options = {"regularizer": spec.regularizer, "constraint": spec.constraint}
            variable = compat.add_variable(self, spec.name, value, spec.trainable, **options)
            self.entries.append((spec, variable))
            if spec.structure is not None:
                compat.add_constraint(variable, spec.structure)

    @property
    def entries(self) -> list[tuple[WeightSpec, compat.Variable]]:
        """Each variable with its description, in the order in which programs index them."""
        return self._held.value

    def tensors(self) -> list[Any]:
        """Read the weights. A pruned or clustered one gets only gradients that keep it so."""
        return [_with_projected_gradient(x, spec.structure) for spec, x in self.entries]

    def _restore_spec(self, config: dict[str, Any]) -> WeightSpec:
        objects = {key: self.deserialize(config[key]) for key in _KERAS_OBJECTS}
        structure = config.get("structure") and Structure.from_config(config["structure"])
        return WeightSpec(**{**config, **objects, "structure": structure})

    def _save_spec(self, spec: WeightSpec) -> dict[str, Any]:
        objects = {key: self.serialize(getattr(spec, key)) for key in _KERAS_OBJECTS}
        structure = spec.structure and spec.structure.get_config()
        return {**vars(spec), **objects, "structure": structure}

    def arguments(self) -> dict[str, Any]:
        return {"specs": [self._save_spec(spec) for spec, _ in self.entries]}


def _with_projected_gradient(variable: compat.Variable, structure: Structure | None) -> Any:
    if structure is None:
        return variable
    weights = tf.convert_to_tensor(variable)
    return with_gradient(lambda: [weights], lambda _, g: [structure(g[0])], [weights])[0]
