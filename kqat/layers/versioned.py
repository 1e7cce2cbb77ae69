"""x"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.core.numerics.structure import Structure
from kqat.core.numerics.xla import with_gradient

FORMAT_VERSION = 6  # rises with each change to a layer's configuration or variables
_KERAS_OBJECTS = ("regularizer", "constraint")  # the fields of a `WeightSpec` that Keras serializes


class Untracked:
    """Keeps Keras from wrapping a container, and from saving what is in it a second time."""

    def __init__(self, value: Any) -> None:
        self.value = value


class VersionedLayer(compat.DeclaredLayer):
    """Saves the format version, its variables' paths, and the arguments that `arguments` lists."""

    def arguments(self) -> dict[str, Any]:
        return {}

    def get_config(self) -> dict[str, Any]:
        paths = [compat.path_of(facts.variable) for facts in compat.weight_facts(self)]
        own = {"format": FORMAT_VERSION, "paths": paths}
        return {**super().get_config(), **own, **self.arguments()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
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
        for facts, path in zip(compat.weight_facts(layer), paths or (), strict=False):
            compat.set_path(facts.variable, path)
        return layer

    def restored(self, value: Any) -> Any:
        return compat.deserialize(self.keras, value)

    def saved(self, value: Any) -> Any:
        return compat.serialize(self.keras, value)


def name_variables(layers: Sequence[compat.Layer], wanted: Mapping[int, str]) -> None:
    """Give each variable of these layers a path of its own.

    Args:
        layers: Those of one model.
        wanted: By the id of a variable, the path of the one that it copies. A layer's other
            variables, such as its ranges, go beside its first such one, or else under its name.
    """
    taken: set[str] = set()
    for layer in layers:
        held = {id(facts.variable): facts for facts in compat.weight_facts(layer)}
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
    """All that is saved of a variable but its value."""

    name: str
    shape: Any
    dtype: str = "float32"
    trainable: bool = False
    regularizer: Any = None
    constraint: Any = None
    structure: Structure | None = None


class Weights(VersionedLayer):
    """A layer's own variables. They freeze apart from a BN that is folded into the same layer."""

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
        """Each variable with its description."""
        return self._held.value

    def tensors(self) -> list[Any]:
        """The weights. A pruned or clustered one gets only gradients that keep it so."""
        return [_with_projected_gradient(x, spec.structure) for spec, x in self.entries]

    def _restore_spec(self, config: dict[str, Any]) -> WeightSpec:
        objects = {key: self.restored(config[key]) for key in _KERAS_OBJECTS}
        structure = config.get("structure") and Structure.from_config(config["structure"])
        return WeightSpec(**{**config, **objects, "structure": structure})

    def _save_spec(self, spec: WeightSpec) -> dict[str, Any]:
        objects = {key: self.saved(getattr(spec, key)) for key in _KERAS_OBJECTS}
        structure = spec.structure and spec.structure.get_config()
        return {**vars(spec), **objects, "structure": structure}

    def arguments(self) -> dict[str, Any]:
        return {"specs": [self._save_spec(spec) for spec, _ in self.entries]}


def _with_projected_gradient(variable: compat.Variable, structure: Structure | None) -> Any:
    if structure is None:
        return variable
    weights = tf.convert_to_tensor(variable)
    return with_gradient(lambda: [weights], lambda _, g: [structure(g[0])], [weights])[0]
