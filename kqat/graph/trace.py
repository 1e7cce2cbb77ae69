"""Running a model symbolically, to see its operators and which layer each belongs to.

While the trace runs, each layer of the model has its `call` shadowed by a hook. That is what makes
functional, nested and subclassed models, of either Keras, look alike afterwards.
"""

import bisect
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from kqat import compat
from kqat.errors import KqatError
from kqat.graph import stock
from kqat.graph.node import Call, Scope
from kqat.layers.passive import TENSOR

FuncGraph: Any = tf.__internal__.FuncGraph


class Plan(Protocol):
    """What the user asked for, as far as it changes the trace."""

    def skips(self, scope: Scope) -> bool: ...

    def traced_quantizer(self, scope: Scope) -> Callable[[tf.Tensor], tf.Tensor] | None: ...


@dataclass
class Leaf:
    """A step that the trace records whole. A placeholder stands for its result."""

    op: str
    inputs: Sequence[tf.Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)
    payload: Any = None
    training: bool = False


class Trace:
    def __init__(self, model: compat.Model, specs: Any, training: bool, plan: Plan) -> None:
        self.graph = FuncGraph("capture")
        self.leaves: dict[str, Leaf] = {}
        self.losses: list[tf.Tensor] = []
        self.training_only: set[Call] = set()
        self._plan = plan
        self._scope: Scope = ()
        self._starts = [0]
        self._scopes: list[Scope] = [()]
        self._passive = False
        with self.graph.as_default(), _functions_inlined(), shadowed(self._hooks(model)):
            inputs = tf.nest.map_structure(lambda s: _placeholder(s.shape, s.dtype), specs)
            self.inputs = tf.nest.flatten(inputs)
            try:
                self.outputs = model(inputs, training=training)
                self.losses += [loss() for loss in compat.deferred_losses(model)]
            except Exception as error:
                raise self._failure(model, error) from error
        self._positions = {op.name: i for i, op in enumerate(self.graph.get_operations())}

    def scope_of(self, op: tf.Operation) -> Scope:
        return self._scopes[bisect.bisect_right(self._starts, self._positions[op.name]) - 1]

    def emit(self, leaf: Leaf, shape: Sequence[int | None], dtype: Any) -> tf.Tensor:
        result = _placeholder(shape, dtype)
        self.leaves[result.op.name] = leaf
        return result

    def record(self, op: str, inputs: Sequence[Any], shape: Any, **fields: Any) -> tf.Tensor:
        tensors = [tf.convert_to_tensor(value) for value in inputs]
        return self.emit(Leaf(op, tensors, **fields), shape, tensors[0].dtype)

    def _enter(self, scope: Scope) -> None:
        self._scope = scope
        self._starts.append(self.graph.num_operations())
        self._scopes.append(scope)

    def _hooks(self, model: compat.Model) -> Iterator[tuple[compat.Layer, str, Callable]]:
        for part in compat.parts(model):
            yield part, "add_loss", self._add_loss
            yield part, "add_metric", _drop_metric
            if part is not model:
                yield part, "call", self._hook(part)

    def _add_loss(self, loss: Any, **_: Any) -> None:
        if not self._passive:
            losses = [item() if callable(item) else item for item in tf.nest.flatten(loss)]
            self.losses += [tf.convert_to_tensor(item) for item in losses if item is not None]

    def _hook(self, layer: compat.Layer) -> Callable[..., Any]:
        original = layer.call
        signature = inspect.signature(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._passive or tf.compat.v1.get_default_graph() is not self.graph:
                return original(*args, **kwargs)
            outer = self._scope
            self._enter((*outer, Call(layer)))
            result = self._run(layer, original, signature.bind(*args, **kwargs))
            quantizer = self._plan.traced_quantizer(self._scope)
            result = result if quantizer is None else quantizer(result)
            self._enter(outer)  # not after an error, whose message names the layer
            return result

        unconverted = tf.autograph.experimental.do_not_convert(hook)
        unconverted.__signature__ = signature
        return unconverted

    def _run(self, layer: compat.Layer, call: Callable, bound: inspect.BoundArguments) -> Any:
        if self._plan.skips(self._scope):
            return self._keep_in_float(layer, call, bound)
        recorder = stock.recorder_for(layer)
        if recorder is not None:
            (_, inputs), *options = bound.arguments.items()
            return recorder(self, layer, inputs, **dict(options))
        if self._differs_in_training(layer, call, bound):
            self.training_only.add(self._scope[-1])
            attrs, tensors, training = _template(layer, bound)
            deployed = _with_training(call, bound, False)
            leaf = Leaf("TrainingOnly", [deployed, *tensors], attrs, layer, training)
            return self.emit(leaf, deployed.shape, deployed.dtype)
        return call(*bound.args, **bound.kwargs)

    def _keep_in_float(self, layer: compat.Layer, call: Callable, bound: Any) -> Any:
        attrs, tensors, training = _template(layer, bound)
        with self._aside():
            results = _with_training(call, bound, False)
        flat = tf.nest.flatten(results)
        attrs["results"] = [_spec(result) for result in flat]
        island = self.emit(Leaf("FloatLayer", tensors, attrs, layer, training), (), tf.float32)
        items = [
            self.emit(Leaf("Item", [island], {"index": index}), result.shape, result.dtype)
            for index, result in enumerate(flat)
        ]
        return tf.nest.pack_sequence_as(results, items)

    def _differs_in_training(self, layer: compat.Layer, call: Callable, bound: Any) -> bool:
        """Whether this is dropout, noise or augmentation, of Keras's making or the user's."""
        if "training" not in bound.signature.parameters or getattr(layer, "weights", True):
            return False
        if len(compat.parts(layer)) > 1 or compat.is_model(layer):
            return False
        operators = []
        for training in (False, True):
            with self._aside() as graph:
                result = _with_training(call, bound, training)
            operators.append([op.type for op in graph.get_operations() if op.type != "Identity"])
        return tf.is_tensor(result) and operators[0] != operators[1]

    @contextmanager
    def _aside(self) -> Iterator[Any]:
        """Trace into a graph that is thrown away."""
        self._passive = True
        with FuncGraph("aside").as_default() as graph:
            yield graph
        self._passive = False

    def _failure(self, model: compat.Model, error: Exception) -> KqatError:
        reason = compat.reason_of(error)
        if not self._scope:
            return KqatError(
                f"Model '{model.name}' cannot be captured as a graph: {reason} Its call() must "
                "not branch on a tensor's value or leave TensorFlow. Move that code into a layer "
                "of its own."
            )
        layer = self._scope[-1].layer
        return KqatError(
            f"Layer '{layer.name}' ({type(layer).__name__}) cannot be captured as a graph: "
            f'{reason} Keep it in float with rules=[kqat.Rule("{layer.name}", skip=True)].'
        )


@contextmanager
def shadowed(hooks: Iterable[tuple[compat.Layer, str, Callable]]) -> Iterator[None]:
    """Hide methods of single layers behind hooks, for a while. Their classes are not touched."""
    restore = []
    try:
        for layer, name, hook in hooks:
            attributes: Any = vars(layer)
            restore.append((attributes, name, attributes.get(name)))
            attributes[name] = hook
        yield
    finally:
        for attributes, name, before in restore:
            del attributes[name]
            if before is not None:
                attributes[name] = before


def _placeholder(shape: Any, dtype: Any) -> tf.Tensor:
    return tf.raw_ops.Placeholder(dtype=dtype, shape=tf.TensorShape(shape))


def _spec(tensor: tf.Tensor) -> list[Any]:
    return [tensor.shape.as_list(), "float32" if tensor.dtype.is_floating else tensor.dtype.name]


def _drop_metric(value: Any, name: str | None = None, **_: Any) -> None:
    warnings.warn(
        f"The quantized model does not report the metric '{name}' that add_metric adds. "
        "Pass metrics to compile().",
        stacklevel=2,
    )


@contextmanager
def _functions_inlined() -> Iterator[None]:
    """Let a `call` that is decorated with `tf.function` show its operators."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _with_training(call: Callable, bound: inspect.BoundArguments, training: bool) -> Any:
    changed = bound.signature.bind(*bound.args, **bound.kwargs)
    if "training" in bound.signature.parameters:
        changed.arguments["training"] = training
    # AutoGraph lets a kept layer branch on tensors, as it may in `fit`.
    converted = tf.__internal__.autograph.tf_convert(call, _autograph_on())
    return converted(*changed.args, **changed.kwargs)


@functools.cache
def _autograph_on() -> Any:
    context = tf.__internal__.autograph.control_status_ctx()
    return type(context)(status=type(context.status).ENABLED)


def _template(layer: compat.Layer, bound: inspect.BoundArguments) -> tuple[dict, list, bool]:
    """A call's arguments as data with slots, the tensors for the slots, and its training flag."""
    tensors: list[tf.Tensor] = []

    def slotted(value: Any) -> Any:
        if tf.is_tensor(value) or isinstance(value, np.ndarray):
            tensors.append(tf.convert_to_tensor(value))
            return {TENSOR: len(tensors) - 1}
        if isinstance(value, dict):
            return {key: slotted(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [slotted(item) for item in value]
        return value

    flag = bound.arguments.get("training", bound.kwargs.get("training"))
    others = bound.signature.bind_partial()
    others.arguments.update({k: v for k, v in bound.arguments.items() if k != "training"})
    kwargs = {k: v for k, v in others.kwargs.items() if k != "training" and v is not None}
    attrs = {"args": slotted(others.args), "kwargs": slotted(kwargs)}
    attrs["takes_training"] = flag is not None or "training" in bound.signature.parameters
    attrs["specs"] = [_spec(tensor) for tensor in tensors]
    return attrs, tensors, bool(flag)
