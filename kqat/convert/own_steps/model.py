"""A quantized model that is also an instance of the user's model class.

`carry_over` runs last in a conversion. It makes a new class for the quantized model, with three
bases: `ModelWithOwnSteps`, the user's class, and the functional model. The user's class supplies
the steps. Everything that runs or saves the graph is still the functional model's, so `self(x)`
inside a step runs the quantized graph.
"""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import tensorflow as tf

from kqat.convert import tasks
from kqat.convert.conversion import Conversion
from kqat.convert.own_steps import saving
from kqat.convert.own_steps.attributes import Counterparts
from kqat.convert.own_steps.overrides import STEPS, OwnSteps
from kqat.core import KqatError, compat
from kqat.core.compat import subclassing
from kqat.layers import QuantizedPart, Replay
from kqat.layers.quantized_model import CLASSES, ModelCall, flat_inputs, recording_calls
from kqat.layers.range_tracking import calls_with_ranges, follow
from kqat.layers.versioned import Untracked

# Two attributes that kqat adds. One stands for the float model's `layers`. The other holds the
# layers, variables and metrics outside the graph, so that Keras trains and saves them.
_LAYERS, _EXTRAS = "step_layers", "step_extras"
_RELOAD = "Quantize the float model again, and call load_weights with the saved file."
# While a step runs: its model, and the calls that it has made.
_STEP: ContextVar[tuple[Any, list[ModelCall]]] = ContextVar("step", default=(None, []))


class _NotSaved(KqatError, AttributeError):
    """A step needs an attribute that the saved model could not hold. The user may set it again."""


@dataclass
class _Inheritance:
    """What a quantized model has taken over from the user's model.

    Attributes:
        class_name: The registered name by which a saved model finds the user's class.
        steps: The names of the steps that the user's model overrides.
        names: The names of the user's attributes. After loading, some of those may be missing.
        readers: See `DryRun.readers`.
        can_be_saved: False if the steps depend on more than the class, so a file cannot restore
            them.
        tied: See `Counterparts.tied`.
        in_graph: The attributes that hold layers or variables of the graph. They are kept here,
            where Keras does not track them a second time.
    """

    class_name: str
    steps: Sequence[str]
    names: Sequence[str] = ()
    readers: Mapping[str, Sequence[int]] = field(default_factory=dict)
    can_be_saved: bool = True
    tied: list[compat.Layer] = field(default_factory=list)
    in_graph: dict[str, Any] = field(default_factory=dict)


class ModelWithOwnSteps:
    """The first base class of such a model, which adds attribute lookup, losses and saving.

    Its name and the keys of its config are in saved files.
    """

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
        """The model's losses, with those that tied copies of layers have added in this step."""
        model, calls = _STEP.get()
        called = [call.layer for call in calls if model is self]
        layers = dict.fromkeys(x for layer in called for x in compat.layers_in(layer))
        ours = set(compat.layer_tree(self)) if layers else set()
        added = [loss for x in layers if x not in ours for loss in compat.added_losses(x)]
        return [*super().losses, *added]  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        own = self._inheritance.value
        config = {"network": subclassing.graph_config(self), "class": own.class_name}
        config |= {"steps": list(own.steps), "names": list(own.names), "readers": own.readers}
        held = {**own.in_graph, **vars(self)}
        attributes = {name: held[name] for name in own.names if name in held}
        config["attributes"] = saving.encode(self, attributes, own.tied)
        return {**config, "has_steps": own.can_be_saved}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> compat.Model:
        """Rebuild a saved model.

        If its steps cannot be restored, this warns. The model can then be called and exported, but
        those steps raise.
        """
        q = CLASSES[cls.keras].from_config(config["network"], custom_objects=custom_objects)
        if config["class"].startswith("keras_hub>"):
            with suppress(ImportError):
                importlib.import_module("keras_hub")  # which registers its classes
        user_class = cls.keras.saving.get_registered_object(config["class"], custom_objects)
        attributes = saving.decode(q, config.get("attributes", {}))
        # Up to format 5, a file has at most the class and the attributes.
        own = _Inheritance(
            config["class"],
            config.get("steps", ["train_step"]),
            config.get("names", list(attributes)),
            config.get("readers", {}),
            config.get("has_steps", "attributes" in config),
        )
        if user_class is not None and own.can_be_saved:
            _set_class(q, user_class, {}, attributes, own)
            return q
        cause = "is not registered" if own.can_be_saved else "cannot bring them back"
        fault = (
            f"Model '{q.name}' was opened without its own steps ({', '.join(own.steps)}), as its "
            f"class '{own.class_name}' {cause}. It can be called and exported. {_RELOAD}"
        )
        warnings.warn(fault, stacklevel=1)
        _set_class(q, type(q), _refusals(own.steps, fault), attributes, own)
        return q


def carry_over(steps: OwnSteps, conversion: Conversion) -> None:
    """Give a quantized model the class and the attributes of its float model, in place.

    If a step reaches a float layer by a global name, it would silently train that layer. The steps
    are then replaced by methods that raise an error saying so.

    Args:
        steps: The float model's own steps.
        conversion: The conversion of that model. Its model `q` is changed.
    """
    if steps.is_stock_task:
        _carry_over_task(steps, conversion.q)
        return
    model, q, counterparts = steps.model, conversion.q, Counterparts(conversion)
    dry_run = steps.dry_run(conversion.original.inputs)
    held = {**subclassing.own_attributes(model), _LAYERS: list(model.layers)}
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
        dry_run.readers,
        can_be_saved=not set(changed) - set(subclassing.graph_members(q)) - {"__init__"},
        tied=counterparts.tied,
    )
    if dry_run.global_layers:
        fault = (
            f"The steps of model '{q.name}' reach layer '{dry_run.global_layers[0]}' of the float "
            "model by a global name, so they would run and train that in place of its quantized "
            "form. Let them reach it through `self`, and quantize again."
        )
        changed |= _refusals(steps.names, fault)
    _set_class(q, type(model), changed, attributes, own)


def _carry_over_task(steps: OwnSteps, q: compat.Model) -> None:
    """Make `q` a task of keras-hub's, with all the float task's attributes that hold no weights."""
    task = steps.model

    def is_in_network(value: Any) -> bool:
        layers = (x for x in tf.nest.flatten(value) if compat.is_layer(x))
        return any(x.weights and x is not tasks.preprocessor_of(task) for x in layers)

    held = {name: compat.untracked(x) for name, x in subclassing.own_attributes(task).items()}
    attributes = {name: x for name, x in held.items() if not (name in vars(q) or is_in_network(x))}
    name = compat.keras_of(q).saving.get_registered_name(type(task))
    _set_class(q, type(task), {}, attributes, _Inheritance(name, steps.names, list(attributes)))


def _refusals(steps: Sequence[str], message: str) -> dict[str, Callable[..., NoReturn]]:
    """Make methods that raise `message`, to replace these steps and the loops that run them."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise KqatError(message)

    loops = [step.removesuffix("_step") for step in steps if step.endswith("_step")]
    if len(loops) < len(steps):  # `compute_loss` and `compute_metrics` run in both of these
        loops += ["train", "test"]
    return dict.fromkeys([*steps, *(f"make_{loop}_function" for loop in loops)], refuse)


def _is_in(q: compat.Model, value: Any) -> bool:
    """Tell whether a value is or holds `q`, or a part, a variable or a metric of its graph."""
    flat = tf.nest.flatten(value)
    held = [*flat, *(w for x in flat if compat.is_layer(x) for w in x.weights)]
    parts = (layer.layer for layer in q.layers if isinstance(layer, QuantizedPart))
    metrics = (x for part in compat.layer_tree(q) for x in compat.held_metrics(part))
    return not {id(x) for x in (q, *q.weights, *parts, *metrics)}.isdisjoint(map(id, held))


def _set_class(
    q: compat.Model,
    user_class: type,
    methods: dict[str, Any],
    attributes: dict[str, Any],
    own: _Inheritance,
) -> None:
    """Make `q` an instance of a new subclass of `user_class`, and set its attributes.

    `methods` override those of the user's class.
    """
    module, functional = compat.keras_of(q), type(q)
    own.in_graph = {n: x for n, x in attributes.items() if n == _LAYERS or _is_in(q, x)}
    if issubclass(functional, user_class):  # a stock model, with methods that were bound to it
        user_class = functional
    bases = (user_class,) if issubclass(user_class, functional) else (user_class, functional)
    graph = {name: x for name, x in subclassing.graph_members(q).items() if name not in STEPS}
    saves = {name: vars(ModelWithOwnSteps)[name] for name in ("get_config", "from_config")}
    if hasattr(user_class, "preprocess_samples"):
        methods = methods | tasks.methods_for(user_class)
    body = {**methods, **graph, **saves, "keras": module, "__module__": __name__}
    body["layers"] = property(lambda self: _layers(self, functional))
    cls = _register_class(module, (ModelWithOwnSteps, *bases), body)
    for name in ("train_step", "test_step", "predict_step"):
        setattr(cls, name, _wrap_step(name, getattr(cls, name)))
    for name, value in attributes.items():
        if name not in own.in_graph:
            subclassing.set_attribute(q, name, value)
    subclassing.set_attribute(q, "_inheritance", Untracked(own))
    subclassing.change_class(q, cls)


def _layers(q: compat.Model, functional: Any) -> list[compat.Layer]:
    """Return `q.layers`: the float model's list inside a step, and the graph's everywhere else."""
    own = vars(q)["_inheritance"].value
    is_for_step = _STEP.get()[0] is q and not compat.is_in_quantized_model()
    if is_for_step and _LAYERS in own.in_graph:
        return list(own.in_graph[_LAYERS])
    return functional.layers.fget(q)


def _wrap_step(name: str, step: Callable) -> Callable:
    """Wrap a step, so that the layers know when they are evaluated and every range gets updated."""

    def wrapped(q: compat.Model, data: Any, *args: Any, **kwargs: Any) -> Any:
        purpose = compat.evaluating() if name == "test_step" else nullcontext()
        with purpose, recording_calls() as calls, compat.holding(_STEP, (q, calls)):
            logs = step.__get__(q, type(q))(data, *args, **kwargs)
        if name == "train_step":
            _update_missed_ranges(q, calls, data)
        return logs

    return wrapped


@tf.autograph.experimental.do_not_convert
def _update_missed_ranges(q: compat.Model, calls: list[ModelCall], data: Any) -> None:
    """Update the activation ranges of the layers that a training step did not call.

    A step that calls inner layers directly changes the weights without running the whole graph. The
    other ranges would then fall behind those weights.
    """
    moved = {id(x) for call in calls if call.moves_ranges for x in compat.layer_tree(call.layer)}
    if not calls or id(q) in moved:
        return
    replay = Replay(q)
    if behind := calls_with_ranges(replay, but=moved):
        follow(replay, _model_inputs(q, calls, data), behind)


def _model_inputs(q: compat.Model, calls: list[ModelCall], data: Any) -> list[tf.Tensor]:
    """Find inputs for the whole model: those that the step gave its layers, or else its data's."""
    readers, graph = vars(q)["_inheritance"].value.readers, tf.compat.v1.get_default_graph()
    found: dict[int, Any] = {}
    for call in calls:
        positions = range(len(q.inputs)) if call.layer is q else readers.get(call.layer.name, ())
        for position, x in zip(positions, tf.nest.flatten(call.inputs), strict=False):
            if tf.is_tensor(x) and (not tf.is_symbolic_tensor(x) or x.graph is graph):
                found.setdefault(position, x)
    structure = compat.graph_io(q).inputs  # type: ignore[union-attr]
    if len(found) == len(q.inputs):
        in_order = [found[position] for position in sorted(found)]
        return flat_inputs(q, tf.nest.pack_sequence_as(structure, in_order))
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


def _register_class(module: compat.Keras, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Make and register a class. All have one name in saved files, and any can open such a file."""
    cls = type(ModelWithOwnSteps.__name__, bases, body)
    return module.saving.register_keras_serializable("kqat")(cls)


for _module in compat.KERASES:
    _register_class(_module, (ModelWithOwnSteps, _module.Model), {"keras": _module})
