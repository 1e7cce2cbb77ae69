"""The one place that tells Keras 3 from `tf_keras`, and that imports tfmot."""

import functools
import inspect
import json
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kqat._loading import register_layers
from kqat.errors import KqatError
from kqat.files import PathLike


@contextmanager
def _legacy_switch_contained() -> Iterator[None]:
    """Importing tfmot sets TF_USE_LEGACY_KERAS, which decides what `tf.keras` is on first use."""
    _ = tf.keras.layers
    before = os.environ.get("TF_USE_LEGACY_KERAS")
    try:
        yield
    finally:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        if before is not None:
            os.environ["TF_USE_LEGACY_KERAS"] = before


with _legacy_switch_contained():
    import tensorflow_model_optimization as tfmot
    import tf_keras
    from tensorflow_model_optimization.python.core.quantization.keras.quantize_annotate import (
        QuantizeAnnotate as TfmotAnnotation,
    )
    from tf_keras.src.engine.keras_tensor import KerasTensor as _LegacyKerasTensor

__all__ = ["TfmotAnnotation"]

KERASES = (keras, tf_keras)
TfmotQuantizeConfig: Any = tfmot.quantization.keras.QuantizeConfig
TfmotQuantizer: Any = tfmot.quantization.keras.quantizers.Quantizer
_TFMOT_QUANTIZERS = {
    name: value
    for name, value in vars(tfmot.quantization.keras.quantizers).items()
    if inspect.isclass(value)
}

Keras = ModuleType
Layer = Any
Model = Any
Variable = Any
Shape = tuple[int | None, ...]

# Keras 3 asks only for the hook methods; tf_keras also reads private attributes of its own class.
Callback: Any = tf_keras.callbacks.Callback


def is_keras3(module: Keras) -> bool:
    return module is keras


def keras_of(layer: Layer) -> Keras:
    if isinstance(layer, keras.Operation):
        return keras
    if isinstance(layer, tf_keras.layers.Layer):
        return tf_keras
    raise KqatError(f"Expected a Keras model or layer, but got {type(layer).__name__}.")


def is_model(value: object) -> bool:
    return isinstance(value, (keras.Model, tf_keras.Model))


def is_stock(layer: Layer) -> bool:
    return type(layer).__module__.split(".")[0] in ("keras", "tf_keras")


def load_model(path: PathLike) -> Model:
    """Open a `.keras` file with the Keras that wrote it, in safe mode and without compiling."""
    try:
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
    except OSError as error:
        raise KqatError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise KqatError(
            f"'{path}' is not a whole .keras file. Write one with model.save('NAME.keras')."
        ) from error
    module = tf_keras if version.startswith("2.") else keras
    register_layers()
    return module.models.load_model(os.fspath(path), compile=False, safe_mode=True)


# kqat's own layers


def register(cls: Any) -> Any:
    for module in KERASES:
        module.saving.register_keras_serializable("kqat")(cls)
    return cls


class _LayerBase:
    """The surface of a Keras layer, for type checkers. At run time it is an empty class."""


LayerBase: Any = _LayerBase


class PortableLayer(LayerBase):
    """A layer that is written once; `cls.of(keras)` is its registered class in that Keras."""

    keras: Keras
    _classes: dict[Keras, type]

    def __init_subclass__(cls) -> None:
        if "keras" in vars(cls):
            return
        cls._classes = {}
        for module in KERASES:
            body = {"keras": module, "__module__": cls.__module__, "__doc__": cls.__doc__}
            concrete = type(cls.__name__, (cls, module.layers.Layer), body)
            cls._classes[module] = module.saving.register_keras_serializable("kqat")(concrete)

    @classmethod
    def of(cls, module: Keras) -> Any:
        return cls._classes[module]


class DeclaredLayer(PortableLayer):
    """A layer that states its outputs, which spares Keras a trace of `call` to find them."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.built = True

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        raise NotImplementedError

    def compute_output_spec(self, inputs: list[Any], site: int = 0, **_: Any) -> list[Any]:
        specs = self.output_specs(inputs, site)
        return [keras.KerasTensor(tuple(spec.shape), spec.dtype.name) for spec in specs]

    def _infer_output_signature(self, inputs: Any, args: Any, kwargs: Any, masks: Any) -> Any:
        specs = self.output_specs(inputs, kwargs.get("site", 0))
        return [_LegacyKerasTensor(spec) for spec in specs]

    def get_config(self) -> dict[str, Any]:
        dtype = self.dtype_policy.name
        return {"name": self.name, "trainable": self.trainable, "dtype": dtype}

    def get_build_config(self) -> None:
        """The constructor makes every variable."""


def add_variable(layer: Layer, name: str, value: Any, trainable: bool, **options: Any) -> Variable:
    """A variable that reads as float32 under any dtype policy."""
    value = np.asarray(value)
    autocast = "autocast" if is_keras3(layer.keras) else "experimental_autocast"
    return layer.add_weight(
        name=name,
        shape=value.shape,
        dtype=value.dtype.name if value.dtype.kind in "iub" else "float32",
        initializer=lambda shape, dtype=None, **_: tf.constant(value, dtype),
        trainable=trainable,
        **{autocast: False},
        **options,
    )


def serialize(module: Keras, value: Any) -> Any:
    return None if value is None else module.saving.serialize_keras_object(value)


def deserialize(module: Keras, config: Any) -> Any:
    """Rebuild a serialized object. Anything else is returned as it is."""
    if not isinstance(config, dict):
        return config
    # A quantizer is no Keras object, so its owner may have registered it with either Keras.
    other = tf_keras if is_keras3(module) else keras
    name = config.get("registered_name") or config.get("class_name", "")
    known = _TFMOT_QUANTIZERS.get(name) or other.saving.get_registered_object(name)
    is_portable = inspect.isclass(known) and issubclass(
        known, (TfmotQuantizer, TfmotQuantizeConfig)
    )
    extra = {name: known} if is_portable and not module.saving.get_registered_object(name) else {}
    return module.saving.deserialize_keras_object(config, custom_objects=extra)


# Reading a model


def parts(layer: Layer) -> list[Layer]:
    """The layer and everything callable inside it, Keras 3's bare operations included."""
    if not hasattr(layer, "_flatten_layers"):
        return [layer]
    layers = list(layer._flatten_layers())
    operations = [op for owner in layers for op in getattr(owner, "_operations", ())]
    return list({id(part): part for part in layers + operations}.values())


class WeightFacts(NamedTuple):
    variable: Variable
    owner: Layer
    name: str
    learnable: bool  # trained whenever its layer is not frozen
    frozen: bool
    regularizer: Any
    constraint: Any


def _legacy_regularizer(loss: Callable[[], Any]) -> tuple[Variable, Any] | None:
    """tf_keras keeps a weight's regularizer only inside the closure that computes its loss."""
    inner = loss.args[0] if isinstance(loss, functools.partial) and loss.args else None
    if isinstance(inner, functools.partial) and inner.func.__name__ == "_loss_for_variable":
        return inner.args[0], inspect.getclosurevars(inner.func).nonlocals["regularizer"]
    return None


def weight_facts(model: Model) -> Iterator[WeightFacts]:
    trained = {id(variable) for variable in model.trainable_weights}
    for layer in model._flatten_layers():
        if is_keras3(keras_of(layer)):
            learnable, fixed = layer._trainable_variables, layer._non_trainable_variables
            regularizers = {id(v): getattr(v, "regularizer", None) for v in learnable}
        else:
            learnable, fixed = layer._trainable_weights, layer._non_trainable_weights
            found = filter(None, map(_legacy_regularizer, layer._callable_losses))
            regularizers = {id(variable): regularizer for variable, regularizer in found}
        for variable in (*learnable, *fixed):
            learns = any(variable is other for other in learnable)
            yield WeightFacts(
                variable,
                layer,
                name=variable.name.split("/")[-1].split(":")[0],
                learnable=id(variable) in trained or (learns and not layer.trainable),
                frozen=id(variable) not in trained,
                regularizer=regularizers.get(id(variable)),
                constraint=getattr(variable, "constraint", None),
            )


def handles(variable: Variable) -> list[tf.Tensor]:
    """The resources by which a traced graph may read the variable, one a replica."""
    backing = variable._value if isinstance(variable, keras.Variable) else variable
    return [copy.handle for copy in getattr(backing, "values", [backing])]


def deferred_losses(model: Model) -> list[Callable[[], Any]]:
    """What tf_keras's `add_loss(lambda: ...)` registered."""
    return [
        loss
        for layer in model._flatten_layers()
        for loss in getattr(layer, "_callable_losses", ())
        if not _legacy_regularizer(loss)
    ]


def depthwise_kernel(layer: Layer) -> Variable:
    return layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel


class Ends(NamedTuple):
    """A functional model's symbolic inputs and outputs, nested as its caller sees them."""

    inputs: Any
    outputs: Any


def ends(model: Model) -> Ends | None:
    """None for a model that has no graph: a subclassed one, or a Sequential with no input."""
    if is_keras3(keras_of(model)):
        graph = getattr(model, "_functional", None) or model
        if not hasattr(graph, "_inputs_struct"):
            return None
        return Ends(_plain(graph._inputs_struct), _plain(graph._outputs_struct))
    if not getattr(model, "_is_graph_network", False) and not model.inputs:
        return None
    return Ends(_plain(model._nested_inputs), _plain(model._nested_outputs))


def _plain(structure: Any) -> Any:
    """The same nesting, without Keras's tracking containers."""
    if isinstance(structure, dict):
        return {key: _plain(value) for key, value in structure.items()}
    if isinstance(structure, list):
        return [_plain(value) for value in structure]
    if isinstance(structure, tuple):
        return tuple(_plain(value) for value in structure)
    return structure


def producer(tensor: Any) -> Layer:
    return tensor._keras_history[0]


def output_names(model: Model) -> list[str]:
    names = None if is_keras3(keras_of(model)) else model.output_names
    return list(names or [producer(y).name for y in model.outputs])


def overrides(model: Model, method: str) -> bool:
    owner = next(base for base in type(model).__mro__ if method in vars(base))
    return owner.__module__.split(".")[0] not in ("keras", "tf_keras")


def objectives(model: Model) -> tuple[Any, Any]:
    """The loss and the metrics that the model was compiled with."""
    holder = model._compile_metrics if is_keras3(keras_of(model)) else model.compiled_metrics
    return _plain(model.loss), _plain(getattr(holder, "_user_metrics", None))


def reason_of(error: Exception) -> str:
    """The line of an error that says why, without the call context that Keras adds."""
    lines = (line.strip() for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines())
    reasons = (line for line in lines if line and not line.startswith("Exception encountered"))
    return next(reasons, repr(error))


def functional_like(model: Model, inputs: Any, outputs: Any) -> Model:
    """A functional model with the name and dtype policy of `model`."""
    module = keras_of(model)
    with _recursion_room():
        new = module.Model(inputs, _plain(outputs), name=model.name)
    # `compile` chooses loss scaling by the model's policy, which its constructor does not take.
    set_dtype_policy(new, model.dtype_policy.name)
    return new


def set_dtype_policy(layer: Layer, name: str) -> None:
    if layer.dtype_policy.name == name:
        return
    if is_keras3(keras_of(layer)):
        layer.dtype_policy = name
    else:
        layer._set_dtype_policy(name)


@contextmanager
def _recursion_room() -> Iterator[None]:
    """Keras walks a graph by recursion, a frame or two for each layer."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, 100_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


class LayerCall(NamedTuple):
    layer: Layer
    inputs: list[Any]
    outputs: list[Any]
    kwargs: dict[str, Any]


def layer_calls(model: Model) -> Iterator[LayerCall]:
    """A functional model's calls in an order in which they can run."""
    new = is_keras3(keras_of(model))
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            if not node.is_input:
                yield LayerCall(
                    node.operation if new else node.layer,
                    list(node.input_tensors if new else node.keras_inputs),
                    tf.nest.flatten(node.outputs),
                    node.arguments.kwargs if new else node.call_kwargs,
                )


def fresh_inputs(model: Model) -> Any:
    """New symbolic inputs with the names, shapes, types and nesting of a functional model's."""
    new = keras_of(model).Input
    return tf.nest.map_structure(
        lambda x: new(batch_shape=tuple(x.shape), dtype=x.dtype, name=producer(x).name),
        ends(model).inputs,  # type: ignore[union-attr]
    )


def unbuilt_copy(layer: Layer, name: str | None = None) -> Layer:
    """A fresh layer of the same configuration. One without state serves as its own copy."""
    if not getattr(layer, "variables", None) and name in (None, layer.name):
        return layer
    module = keras_of(layer)
    classes = {type(part).__name__: type(part) for part in parts(layer) if not is_stock(part)}
    with module.saving.custom_object_scope(classes):
        return type(layer).from_config({**layer.get_config(), "name": name or layer.name})


def last_axis_copy(norm: Layer, name: str | None = None) -> Layer:
    """A fresh BN with the same options, for tensors whose channels come last."""
    stock = keras_of(norm).layers.BatchNormalization
    config = {**stock.get_config(norm), "axis": -1, "dtype": "float32", "name": name or norm.name}
    config.pop("activity_regularizer", None)  # it is one of the graph's losses by now
    return stock.from_config(config)


def copy_state(source: Layer, target: Layer) -> None:
    """Give a built copy the weights of its original, and freeze the same parts."""
    if source is target:
        return
    layers = [
        [part for part in parts(layer) if hasattr(part, "weights")] for layer in (source, target)
    ]
    for original, copy in zip(*layers, strict=True):
        copy.trainable = original.trainable
    target.set_weights(source.get_weights())
    for copy in layers[1]:
        if hasattr(copy, "finalize_state"):
            copy.finalize_state()


@contextmanager
def in_float32(layer: Layer) -> Iterator[None]:
    """Suspend mixed precision in a layer and all inside it."""
    layers = [part for part in parts(layer) if hasattr(part, "dtype_policy")]
    before = [part.dtype_policy.name for part in layers]
    try:
        for part in layers:
            set_dtype_policy(part, "float32")
        yield
    finally:
        for part, name in zip(layers, before, strict=True):
            set_dtype_policy(part, name)


class TfmotView:
    """A layer as tfmot's configs and quantizers expect to find it, in either Keras."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        if name == "depthwise_kernel":
            return depthwise_kernel(self._layer)
        return getattr(self._layer, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._layer)

    def add_weight(self, name: str, shape: Any = None, **options: Any) -> Variable:
        initializer = options.pop("initializer", None) or "zeros"
        dtype = options.pop("dtype", None) or "float32"
        make = (
            tf_keras.initializers.get(initializer) if isinstance(initializer, str) else initializer
        )
        value = make(tuple(shape or ()), dtype=tf.as_dtype(dtype).name)
        return add_variable(self._layer, name, value, options.pop("trainable", True), **options)


def as_tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
