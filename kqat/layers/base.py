"""What the layers of a quantized model have in common.

Each takes a flat list `[values, grid, values, grid, ...]` and returns `[values, grid]`.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.core.numerics.grid import NO_CLAMP, Clamp, Grid, no_grid
from kqat.core.numerics.structure import Structure
from kqat.core.numerics.xla import with_gradient
from kqat.core.tensor_format import TensorFormat
from kqat.ir.ops import Op, Placement, op_named
from kqat.ir.program import Program
from kqat.layers.resetting import ResetsStates

FORMAT_VERSION = 6


class Mode(Enum):
    """How much of the rounding a layer applies."""

    TRAINING = auto()  # fused arithmetic; ranges and BN move
    TUNING = auto()  # the same arithmetic on the deployed model: no dropout, and nothing moves
    DEPLOYED = auto()  # what the file computes, in standard operators
    CALIBRATING = auto()  # as deployed, but activations are not rounded
    FLOAT = auto()  # nothing is rounded

    @property
    def learns(self) -> bool:
        """Whether a backward pass follows."""
        return self in (Mode.TRAINING, Mode.TUNING)


class Signal(NamedTuple):
    """What passes between two layers: real values, and the grid that they lie on."""

    values: tf.Tensor
    grid: tf.Tensor  # a packed Grid


_SAVED_FORMAT_FIELDS = ("bits", "symmetric", "narrow")  # an activation has no others


@dataclass(frozen=True)
class Site:
    """One call of a layer. A layer that the model uses twice has two, each with its own grid."""

    op: str
    program: Program  # gives the operands
    shape: compat.Shape
    dtype: str = "float32"
    attrs: dict[str, Any] = field(default_factory=dict)
    clamp: Clamp = NO_CLAMP
    placement: Placement = Placement.NONE
    format: TensorFormat | None = None  # of the result
    constants: Sequence[int] = ()  # the operands that do not depend on the data
    delay: int = 0  # training steps before they are rounded
    follows_training: bool = True  # False if the model calls it with training=False
    origins: Sequence[str] = ()  # the names of the float model's layers that it stands for
    notes: Sequence[str] = ()  # what `auto_quantize` chose for it
    target: str | None = None  # the device that the model was quantized for
    table_bits: int | None = None  # for an embedding with a scale a row: the width of its codes
    unrounded: Program | None = None  # for a head's output: gives the values that a loss needs

    @property
    def record(self) -> Op:
        """What is known of its operator."""
        return op_named(self.op)

    @property
    def only_observes(self) -> bool:
        """Whether it leaves a float layer's values whole, and keeps a range for integer ports."""
        return self.op == "Quantize" and "only_observes" in self.attrs

    def get_config(self) -> dict[str, Any]:
        config = {**dataclasses.asdict(self), "placement": self.placement.value}
        held = config.pop("format")
        return {**config, "codes": held and {key: held[key] for key in _SAVED_FORMAT_FIELDS}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Site":
        parsed: dict[str, Any] = {
            "program": Program.from_config(config["program"]),
            "shape": tuple(config["shape"]),
            "clamp": tuple(config["clamp"]),
            "placement": Placement(config["placement"]),
            "format": config["codes"] and TensorFormat(**config["codes"]),
            "unrounded": config.get("unrounded") and Program.from_config(config["unrounded"]),
        }
        return cls(**{key: value for key, value in (config | parsed).items() if key != "codes"})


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
        specs = [self._restored_spec(s) if isinstance(s, dict) else s for s in specs]
        values = values or [np.zeros(spec.shape, spec.dtype) for spec in specs]
        variables = [
            compat.add_variable(
                self,
                spec.name,
                value,
                spec.trainable,
                regularizer=spec.regularizer,
                constraint=spec.constraint,
            )
            for spec, value in zip(specs, values, strict=True)
        ]
        self._held = Untracked(list(zip(specs, variables, strict=True)))
        for spec, variable in self.entries:
            if spec.structure is not None:
                compat.add_constraint(variable, spec.structure)

    @property
    def entries(self) -> list[tuple[WeightSpec, compat.Variable]]:
        """Each variable with its description."""
        return self._held.value

    def tensors(self) -> list[Any]:
        """The weights. A pruned or clustered one gets only gradients that keep it so."""
        return [
            variable
            if spec.structure is None
            else _with_projected_gradient(variable, spec.structure)
            for spec, variable in self.entries
        ]

    def _restored_spec(self, config: dict[str, Any]) -> WeightSpec:
        objects = {key: self.restored(config[key]) for key in ("regularizer", "constraint")}
        objects["structure"] = config.get("structure") and Structure.from_config(
            config["structure"]
        )
        return WeightSpec(**{**config, **objects})

    def arguments(self) -> dict[str, Any]:
        specs = [
            {
                **vars(s),
                "regularizer": self.saved(s.regularizer),
                "constraint": self.saved(s.constraint),
                "structure": s.structure and s.structure.get_config(),
            }
            for s, _ in self.entries
        ]
        return {"specs": specs}


def _with_projected_gradient(variable: compat.Variable, structure: Structure) -> tf.Tensor:
    weights = tf.convert_to_tensor(variable)
    return with_gradient(lambda: [weights], lambda _, g: [structure(g[0])], [weights])[0]


class QuantizedLayer(VersionedLayer, ResetsStates):
    """One operator of the deployed model.

    Args:
        sites: One for each call of the layer.
        grids: For each site, the `ActivationGrid` that the layer applies itself, or None.
        own: Its `Weights`, if its programs read any.
        counts_steps: Whether something switches at a given training step. The variable `calls`
            then counts its calls in training.
        metrics: The metrics that it updates.
    """

    _has_warned = False

    def __init__(
        self,
        sites: Sequence[Any],
        grids: Sequence[Any] = (),
        own: Any = None,
        counts_steps: bool = False,
        metrics: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._sites = Untracked([Site.from_config(s) if isinstance(s, dict) else s for s in sites])
        self.own = self.restored(own)
        for index, grid in enumerate(grids):
            setattr(self, f"grid_{index}", self.restored(grid))
        self.calls = compat.add_variable(self, "calls", 0.0, False) if counts_steps else None
        compat.held_metrics(self).extend(map(self.restored, metrics))

    @property
    def sites(self) -> list[Site]:
        return self._sites.value

    def grid_at(self, site: int) -> Any:
        """The grid that the layer applies itself. None where it is shared, derived or absent."""
        return getattr(self, f"grid_{site}", None)

    def arguments(self) -> dict[str, Any]:
        return {
            "sites": [site.get_config() for site in self.sites],
            "grids": [self.saved(self.grid_at(site)) for site in range(len(self.sites))],
            "own": self.saved(self.own),
            "counts_steps": self.calls is not None,
            "metrics": list(map(self.saved, compat.held_metrics(self))),
        }

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        values = tf.TensorSpec(self.sites[site].shape, self.sites[site].dtype)
        return [values, tf.TensorSpec([len(Grid._fields)])]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        specs = self.output_specs(inputs, site)
        if compat.wants_only_shapes() and all(spec.shape[1:].is_fully_defined() for spec in specs):
            return [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        signals = paired(tf.nest.flatten(inputs))  # tf_keras unwraps a list of one on loading
        if training is None and compat.is_taping() and not compat.is_in_quantized_model():
            self._warn_of_missing_flag()
        results = self.forward_all(signals, site, mode_of(training))
        for result, spec in zip(results, values_of(specs), strict=True):
            result.values.set_shape(spec.shape)
        if self.sites[site].unrounded:
            results = [self._as_head(results[0], signals, site, training)]
        self.report(results[0].values, signals, site, mode_of(training))
        return [tensor for result in results for tensor in result]

    def _warn_of_missing_flag(self) -> None:
        if self.trainable_weights and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Quantized layers run under a GradientTape without training=True, in a model that "
                "was cut from a quantized one, or opened from an older or an .h5 file. Their "
                "ranges stand still there. Pass training=True to train them, or else False.",
                stacklevel=1,
            )

    def _as_head(
        self, result: Signal, signals: Sequence[Signal], site: int, training: Any
    ) -> Signal:
        """Probabilities on the file's grid, or unrounded where a loss may read them."""
        is_for_loss = training or compat.is_taping() or compat.is_evaluating()
        if not is_for_loss and tf.executing_eagerly():
            return result
        program = self.sites[site].unrounded
        assert program is not None
        (exact,) = program([signal.values for signal in signals], [])
        # Without the second term, a learned range in the head would have no gradient at all.
        # The sum is in float32, as half precision flushes small probabilities to zero.
        values = tf.cast(exact, tf.float32) + 0 * tf.cast(result.values, tf.float32)
        logits = compat.logits_of(result.values)
        logits = compat.logits_of(exact) if logits is None else logits
        values = compat.with_logits(tf.ensure_shape(values, result.values.shape), logits)
        if not is_for_loss:
            values = compat.unless_scored(tf.cast(result.values, tf.float32), values)
        return result._replace(values=values)

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        """The result of one call. Each kind of layer defines this, or `forward_all`."""
        raise NotImplementedError

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        """The results of one call. Only a layer that is kept whole has several."""
        return [self.forward(signals, site, mode)]

    def report(self, result: tf.Tensor, signals: Sequence[Signal], site: int, mode: Mode) -> None:
        """Give Keras the losses, the metrics and the mask of one call. A replay leaves this out."""

    def operands(self, signals: Sequence[Signal], site: int) -> list[tf.Tensor]:
        """Run the site's program on the call's inputs and the layer's weights."""
        weights = self.own.tensors() if self.own else []
        return self.sites[site].program([signal.values for signal in signals], weights)

    def count_step(self) -> tf.Tensor | None:
        """The number of training steps before this one, if the scheme has a switch."""
        if self.calls is None:
            return None
        calls = tf.convert_to_tensor(self.calls)
        self.calls.assign(calls + 1)
        return tf.floor((calls + 0.5) / len(self.sites))  # the half guards against round-off

    def working_dtype(self, mode: Mode) -> str:
        """Mixed precision applies in training only."""
        return self.compute_dtype if mode is Mode.TRAINING else "float32"


def values_of(flat: Sequence[Any]) -> Sequence[Any]:
    """From a layer's flat inputs or outputs, those that are not grids."""
    return flat[::2]


def paired(tensors: Sequence[tf.Tensor]) -> list[Signal]:
    """Values with their grids. An input of the model comes alone."""
    if len(tensors) == 1:
        return [Signal(tensors[0], no_grid())]
    return [Signal(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]


def mode_of(training: Any) -> Mode:
    """The mode for Keras's `training` flag."""
    if tf.is_tensor(training):
        training = tf.get_static_value(training)
        if training is None:
            raise KqatError("A quantized model needs `training` as True or False, not a tensor.")
    return Mode.TRAINING if training else Mode.DEPLOYED
