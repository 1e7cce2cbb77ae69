"""A quantized model that is also an instance of the user's model class."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import tensorflow as tf

from kqat.convert.conversion import Conversion
from kqat.convert.own_steps import saving
from kqat.convert.own_steps.attributes import Counterparts
from kqat.convert.own_steps.reading import STEPS, OwnSteps
from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.layers.base import Untracked
from kqat.layers.kept import QuantizedPart
from kqat.layers.quantized_model import CLASSES, ModelCall, calls_noted, flat_inputs
from kqat.layers.range_tracking import calls_with_ranges, follow
from kqat.layers.replay import Replay

# Two attributes of kqat's: the float model's `layers`, and what trains beside the graph.
_LAYERS, _EXTRAS = "step_layers", "step_extras"
_RELOAD = "Quantize the float model again, and call load_weights with the saved file."
# While a step runs: its model, and the calls that it has made.
_STEP: ContextVar[tuple[Any, list[ModelCall]]] = ContextVar("step", default=(None, []))


class _NotSaved(KqatError, AttributeError):
    """A step needs an attribute that a saved model lacks. It can still be set again."""


@dataclass
class _Inheritance:
    """What a quantized model has from the user's.

    Attributes:
        class_name: The name by which a saved model finds the user's class.
        steps: The names of the own steps.
        names: Those of the user's attributes. After loading, some may be missing.
        readers: As `Rehearsal` has them.
        can_be_saved: False if a file cannot bring the steps back.
        tied: As `Counterparts` has them.
        in_graph: The attributes that hold pieces of the graph, which Keras must not find again.
    """

    class_name: str
    steps: Sequence[str]
    names: Sequence[str] = ()
    readers: Mapping[str, Sequence[int]] = field(default_factory=dict)
    can_be_saved: bool = True
    tied: list[compat.Layer] = field(default_factory=list)
    in_graph: dict[str, Any] = field(default_factory=dict)


class ModelWithOwnSteps:
    """The first base of such a model's class. The user's class and the functional model follow."""

    keras: compat.Keras
    _inheritance: Untracked

    def __getattr__(self, name: str) -> Any:
        held = vars(self).get("_inheritance")
        if held is None or name not in held.value.names:
            return object.__getattribute__(self, name)
        if name not in held.value.in_graph:
            raise _NotSaved(f"The saved model could not hold its attribute '{name}'. {_RELOAD}")
        return held.value.in_graph[name]

    @property
    def losses(self) -> list[tf.Tensor]:
        """Also those that tied copies of the layers have added in this step."""
        model, calls = _STEP.get()
        called = [call.layer for call in calls if model is self]
        layers = dict.fromkeys(x for layer in called for x in compat.parts(layer))
        ours = set(compat.parts(self)) if layers else set()
        added = [loss for x in layers if x not in ours for loss in compat.added_losses(x)]
        return [*super().losses, *added]  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        own = self._inheritance.value
        config = {"network": compat.graph_config(self), "class": own.class_name}
        config |= {"steps": list(own.steps), "names": list(own.names), "readers": own.readers}
        held = {**own.in_graph, **vars(self)}
        attributes = {name: held[name] for name in own.names if name in held}
        config["attributes"] = saving.saved(self, attributes, own.tied)
        return {**config, "has_steps": own.can_be_saved}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> compat.Model:
        q = CLASSES[cls.keras].from_config(config["network"], custom_objects=custom_objects)
        user_class = cls.keras.saving.get_registered_object(config["class"], custom_objects)
        attributes = saving.restored(q, config.get("attributes", {}))
        # Up to format 5, a file has at most the class and the attributes.
        own = _Inheritance(
            config["class"],
            config.get("steps", ["train_step"]),
            config.get("names", list(attributes)),
            config.get("readers", {}),
            config.get("has_steps", "attributes" in config),
        )
        if user_class is not None and own.can_be_saved:
            _adopt(q, user_class, {}, attributes, own)
            return q
        cause = "is not registered" if own.can_be_saved else "cannot bring them back"
        fault = (
            f"Model '{q.name}' was opened without its own steps ({', '.join(own.steps)}), as its "
            f"class '{own.class_name}' {cause}. It can be called and exported. {_RELOAD}"
        )
        warnings.warn(fault, stacklevel=1)
        _adopt(q, type(q), _refusals(own.steps, fault), attributes, own)
        return q


def carry_over(steps: OwnSteps, conversion: Conversion) -> None:
    """Give the quantized model the class and the attributes of the float one."""
    model, q, counterparts = steps.model, conversion.q, Counterparts(conversion)
    rehearsal = steps.rehearsal(conversion.original.inputs)
    held = {**compat.own_attributes(model), _LAYERS: list(model.layers)}
    attributes = {
        name: counterparts.copier(compat.untracked(value))
        for name, value in held.items()
        if name not in steps.bound and name not in vars(q)
    }
    named = set(map(id, tf.nest.flatten([x for x in attributes.values() if not _is_in(q, x)])))
    extras = [extra for extra in counterparts.extras if id(extra) not in named]
    attributes |= {_EXTRAS: extras} if extras else {}
    # A method may hold the float model's layers in its closure.
    methods = {name: counterparts.copier.method(member) for name, member in steps.members.items()}
    changed = {n: x for n, x in methods.items() if n in steps.bound or x is not steps.members[n]}
    own = _Inheritance(
        compat.keras_of(q).saving.get_registered_name(type(model)),
        steps.names,
        list(attributes),
        rehearsal.readers,
        can_be_saved=not set(changed) - set(compat.graph_members(q)) - {"__init__"},
        tied=counterparts.tied,
    )
    if rehearsal.outsiders:
        fault = (
            f"The steps of model '{q.name}' reach layer '{rehearsal.outsiders[0]}' of the float "
            "model by a global name, so they would run and train that in place of its quantized "
            "form. Let them reach it through `self`, and quantize again."
        )
        changed |= _refusals(steps.names, fault)
    _adopt(q, type(model), changed, attributes, own)


def _refusals(steps: Sequence[str], message: str) -> dict[str, Callable[..., NoReturn]]:
    """Methods that raise in place of these steps, and of the loops that would run them."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise KqatError(message)

    loops = [
        loop
        for step in steps
        for loop in ([step.removesuffix("_step")] if step.endswith("_step") else ["train", "test"])
    ]
    return dict.fromkeys([*steps, *(f"make_{loop}_function" for loop in loops)], refuse)


def _is_in(q: compat.Model, value: Any) -> bool:
    """Whether a value is `q`, or holds a layer or a variable of its graph."""
    flat = tf.nest.flatten(value)
    held = [*flat, *(w for x in flat if compat.is_layer(x) for w in x.weights)]
    parts = (layer.layer for layer in q.layers if isinstance(layer, QuantizedPart))
    metrics = (x for part in compat.parts(q) for x in compat.held_metrics(part))
    return not {id(x) for x in (q, *q.weights, *parts, *metrics)}.isdisjoint(map(id, held))


def _adopt(
    q: compat.Model,
    user_class: type,
    methods: dict[str, Any],
    attributes: dict[str, Any],
    own: _Inheritance,
) -> None:
    module, functional = compat.keras_of(q), type(q)
    own.in_graph = {n: x for n, x in attributes.items() if n == _LAYERS or _is_in(q, x)}
    if issubclass(functional, user_class):  # a stock model, with methods that were bound to it
        user_class = functional
    bases = (user_class,) if issubclass(user_class, functional) else (user_class, functional)
    graph = {name: member for name, member in compat.graph_members(q).items() if name not in STEPS}
    saves = {name: vars(ModelWithOwnSteps)[name] for name in ("get_config", "from_config")}
    body = {**methods, **graph, **saves, "keras": module, "__module__": __name__}
    body["layers"] = property(lambda self: _layers(self, functional))
    cls = _registered(module, (ModelWithOwnSteps, *bases), body)
    for name in ("train_step", "test_step", "predict_step"):
        setattr(cls, name, _observed(name, getattr(cls, name)))
    for name, value in attributes.items():
        if name not in own.in_graph:
            compat.set_attribute(q, name, value)
    compat.set_attribute(q, "_inheritance", Untracked(own))
    compat.change_class(q, cls)


def _layers(q: compat.Model, functional: Any) -> list[compat.Layer]:
    """A step was written for the float model's layers, and all other code for the graph's."""
    own = vars(q)["_inheritance"].value
    is_for_step = _STEP.get()[0] is q and not compat.is_in_quantized_model()
    if is_for_step and _LAYERS in own.in_graph:
        return list(own.in_graph[_LAYERS])
    return functional.layers.fget(q)


def _observed(name: str, step: Callable) -> Callable:
    """A step that tells the layers what it is for, and leaves no range behind the weights."""

    def observed(q: compat.Model, data: Any, *args: Any, **kwargs: Any) -> Any:
        purpose = compat.evaluating() if name == "test_step" else nullcontext()
        with purpose, calls_noted() as calls, compat.holding(_STEP, (q, calls)):
            logs = step.__get__(q, type(q))(data, *args, **kwargs)
        if name == "train_step":
            _catch_up(q, calls, data)
        return logs

    return observed


@tf.autograph.experimental.do_not_convert
def _catch_up(q: compat.Model, calls: list[ModelCall], data: Any) -> None:
    """Move the ranges that a training step has passed by, as it called only some layers."""
    moved = {id(x) for call in calls if call.moves_ranges for x in compat.parts(call.layer)}
    if not calls or id(q) in moved:
        return
    replay = Replay(q)
    if behind := calls_with_ranges(replay, but=moved):
        follow(replay, _model_inputs(q, calls, data), behind)


def _model_inputs(q: compat.Model, calls: list[ModelCall], data: Any) -> list[tf.Tensor]:
    """What the step gave the layers that read the model's inputs, or else its data's inputs."""
    readers, graph = vars(q)["_inheritance"].value.readers, tf.compat.v1.get_default_graph()
    found: dict[int, Any] = {}
    for call in calls:
        positions = range(len(q.inputs)) if call.layer is q else readers.get(call.layer.name, ())
        for position, x in zip(positions, tf.nest.flatten(call.inputs), strict=False):
            if tf.is_tensor(x) and (not tf.is_symbolic_tensor(x) or x.graph is graph):
                found.setdefault(position, x)
    structure = compat.ends(q).inputs  # type: ignore[union-attr]
    if len(found) == len(q.inputs):
        return flat_inputs(
            q, tf.nest.pack_sequence_as(structure, [found[i] for i in sorted(found)])
        )
    try:
        inputs = flat_inputs(q, data[0] if isinstance(data, tuple) else data)
        for x, wanted in zip(inputs, q.inputs, strict=True):
            x.shape[1:].assert_is_compatible_with(wanted.shape[1:])
    except (KqatError, TypeError, ValueError) as error:
        raise KqatError(
            f"The train_step of model '{q.name}' calls only some of its layers, and kqat finds no "
            "inputs of the model on which to move the other layers' ranges. Let the step call "
            "self(inputs, training=True) once."
        ) from error
    return inputs


def _registered(module: compat.Keras, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Each such class is saved under the one name, and any of them can open the file."""
    cls = type(ModelWithOwnSteps.__name__, bases, body)
    return module.saving.register_keras_serializable("kqat")(cls)


for _module in compat.KERASES:
    _registered(_module, (ModelWithOwnSteps, _module.Model), {"keras": _module})
