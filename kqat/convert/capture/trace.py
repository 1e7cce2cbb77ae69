"""Running a model symbolically, to see its operators and which layer each belongs to.

While the trace runs, each layer of the model has its `call` shadowed by a hook. That is what makes
functional, nested and subclassed models, of either Keras, look alike afterwards.
"""

import bisect
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from kqat.convert.capture import stock_layers
from kqat.core import compat
from kqat.core.errors import KqatError, NoIntegerForm
from kqat.ir.node import Call, Scope
from kqat.ir.ops import op_named
from kqat.layers.kept import TENSOR


class Plan(Protocol):
    """What the user asked for, as far as it changes the trace."""

    def part_for(self, layer: compat.Layer) -> compat.Model | None: ...

    def skips(self, scope: Scope) -> bool: ...

    def rounds_output(self, scope: Scope) -> bool: ...

    def traced_quantizer(self, scope: Scope) -> Callable[[tf.Tensor], tf.Tensor] | None: ...


@dataclass
class Leaf:
    """What the trace records whole, with a `Node`'s fields. A placeholder is its result."""

    op: str
    inputs: Sequence[tf.Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)
    payload: Any = None
    training: bool = False
    fields: dict[str, Any] = field(default_factory=dict)  # any others


class Trace:
    """One symbolic run of a model.

    Attributes:
        graph: TensorFlow's graph of it.
        inputs: The graph's placeholders for the model's inputs, in the flat order.
        outputs: What the model returned.
        losses: The tensors that its layers added as losses.
        updates: A leaf for each update of a metric.
        masks: A leaf for each output that has a Keras mask.
        leaves: By the name of the placeholder that stands for each.
        training_only: The calls of dropout and its like.
        loop_numbers: Gives each recurrence its own.
    """

    def __init__(self, model: compat.Model, specs: Any, training: bool, plan: Plan) -> None:
        self.graph = compat.new_graph("capture")
        self.leaves: dict[str, Leaf] = {}
        self.losses: list[tf.Tensor] = []
        self.updates: list[tf.Tensor] = []
        self.masks: list[tf.Tensor] = []
        self.training_only: set[Call] = set()
        self.loop_numbers = itertools.count()
        self._plan = plan
        self._training = training
        self._scope: Scope = ()  # the calls that are under way
        # From the operator at each of these positions on, the scope was the one in `_scopes`.
        self._starts = [0]
        self._scopes: list[Scope] = [()]
        self._is_aside = False  # while a layer runs into a graph that is thrown away
        # The layers that the quantized model runs as they are. They add their own losses there.
        self._kept: set[int] = set()
        self._reporting: set[int] = set()  # those of them that have added a loss or a metric
        with (
            self.graph.as_default(),
            compat.functions_inlined(),
            compat.shadowed(self._hooks(model)),
        ):
            inputs = tf.nest.map_structure(lambda s: _placeholder(s.shape, s.dtype), specs)
            self.inputs = tf.nest.flatten(inputs)
            try:
                self.outputs = model(inputs, training=training)
                for part in compat.parts(model):
                    self._add_loss(part, compat.deferred_losses(part))
            except Exception as error:
                raise self._failure(model, error) from error
            for index, output in enumerate(tf.nest.flatten(self.outputs)):
                if (mask := compat.mask_of(output)) is not None:
                    self.masks.append(self._report("OutputMask", [mask], {"output": index}))
        self._positions = {op.name: i for i, op in enumerate(self.graph.get_operations())}

    def scope_of(self, op: tf.Operation) -> Scope:
        """The calls of layers within which the operator was made."""
        return self._scopes[bisect.bisect_right(self._starts, self._positions[op.name]) - 1]

    def emit(self, leaf: Leaf, shape: Sequence[int | None], dtype: Any) -> tf.Tensor:
        """A placeholder that stands for the leaf's result."""
        result = _placeholder(shape, dtype)
        self.leaves[result.op.name] = leaf
        return result

    def record(
        self, op: str, inputs: Sequence[Any], shape: Any, dtype: Any = None, **fields: Any
    ) -> tf.Tensor:
        """Emit a leaf. Its result has the type of its first operand, unless `dtype` is given."""
        tensors = [tf.convert_to_tensor(value) for value in inputs]
        return self.emit(Leaf(op, tensors, **fields), shape, dtype or tensors[0].dtype)

    def backward_pass(
        self, op: tf.Operation, results: int
    ) -> tuple[list[tf.Tensor], list[tf.Tensor | None]]:
        """Trace a custom gradient: stand-ins for its results' gradients, and its arguments'."""
        with self.graph.as_default(), compat.functions_inlined():
            upstream = [_placeholder(y.shape, y.dtype) for y in op.outputs[:results]]
            gradients = compat.custom_gradients(op, upstream)
            return upstream, [g if g is None else tf.convert_to_tensor(g) for g in gradients]

    def _enter(self, scope: Scope) -> None:
        self._scope = scope
        self._starts.append(self.graph.num_operations())
        self._scopes.append(scope)

    def _hooks(self, model: compat.Model) -> Iterator[tuple[compat.Layer, str, Callable]]:
        for part in compat.parts(model):
            yield part, "add_loss", functools.partial(self._add_loss, part)
            yield part, "add_metric", functools.partial(self._add_metric, part)
            for metric in compat.held_metrics(part):
                yield metric, "update_state", functools.partial(self._update, part, metric)
                yield metric, "result", self._metric_result
            if part is not model:
                yield part, "call", self._hook(part)

    def _report(self, op: str, inputs: list[Any], attrs: dict, payload: Any = None) -> tf.Tensor:
        return self.emit(Leaf(op, inputs, attrs, payload, fields={"inline": True}), (), tf.float32)

    def _add_metric(self, layer: compat.Layer, value: Any, name: Any = None, **_: Any) -> None:
        if not compat.is_metric_result(value):  # or it has been updated already
            # The model has run before, which made the metric.
            known = (metric for metric in compat.held_metrics(layer) if metric.name == name)
            metric = next(known, None) or compat.keras_of(layer).metrics.Mean(name=name)
            self._update(layer, metric, value)

    @tf.autograph.experimental.do_not_convert
    def _update(self, layer: compat.Layer, metric: Any, /, *args: Any, **kwargs: Any) -> None:
        if id(layer) in self._kept:
            self._reporting.add(id(layer))
        elif not self._is_aside:
            tensors: list[tf.Tensor] = []
            attrs = {"args": _slotted(args, tensors), "kwargs": _slotted(kwargs, tensors)}
            self.updates.append(self._report("MetricUpdate", tensors, attrs, metric))

    @tf.autograph.experimental.do_not_convert
    def _metric_result(self) -> tf.Tensor:
        if self._is_aside:
            return tf.zeros(())
        leaf = Leaf("Refused", [], {"reason": "computes with a metric's result"})
        return self.emit(leaf, (), tf.float32)

    def _add_loss(self, layer: compat.Layer, loss: Any, **_: Any) -> None:
        if id(layer) in self._kept:
            self._reporting.add(id(layer))
        elif not self._is_aside:
            losses = [item() if callable(item) else item for item in tf.nest.flatten(loss)]
            self.losses += [tf.convert_to_tensor(item) for item in losses if item is not None]

    def _hook(self, layer: compat.Layer) -> Callable[..., Any]:
        original = layer.call
        signature = inspect.signature(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._is_aside or tf.compat.v1.get_default_graph() is not self.graph:
                return original(*args, **kwargs)
            outer = self._scope
            self._enter((*outer, Call(layer)))
            result = self._run(layer, original, signature.bind(*args, **kwargs))
            mask = compat.mask_of(result)
            if self._plan.rounds_output(self._scope) and _is_among(result, (args, kwargs)):
                result = self.record("Quantize", [result], result.shape)  # to carry that grid
            if (quantizer := self._plan.traced_quantizer(self._scope)) is not None:
                result = quantizer(result)
            if mask is not None:
                compat.set_mask(result, mask)
            self._enter(outer)  # not after an error, whose message names the layer
            return result

        return compat.unconverted(hook, original)

    def _run(self, layer: compat.Layer, call: Callable, bound: inspect.BoundArguments) -> Any:
        if (part := self._plan.part_for(layer)) is not None:
            return self._keep_quantized(layer, part, bound)
        if self._plan.skips(self._scope):
            return self._keep_in_float(layer, call, bound)
        recorder = stock_layers.recorder_for(layer)
        if recorder is not None:
            (_, inputs), *options = bound.arguments.items()
            counts = len(self.losses), len(self.updates)
            result = recorder(self, layer, stock_layers.as_computed(layer, inputs), **dict(options))
            is_repeater = isinstance(layer, compat.keras_of(layer).layers.TimeDistributed)
            if not is_repeater or counts == (len(self.losses), len(self.updates)):
                return result
            # What the inner layer adds depends on how often, and on what shape, Keras calls it.
            del self.losses[counts[0] :], self.updates[counts[1] :]
            return call(*bound.args, **bound.kwargs)
        if (shape := self._training_only_shape(layer, call, bound)) is not None:
            self.training_only.add(self._scope[-1])
            self._kept.add(id(layer))
            attrs, tensors, training = _template(layer, bound)
            deployed = _with_training(call, bound, False)
            attrs["adds_losses"] = bool(id(layer) in self._reporting or layer.activity_regularizer)
            leaf = Leaf("TrainingOnly", [deployed, *tensors], attrs, layer, training)
            return self.emit(leaf, shape, deployed.dtype)
        return call(*bound.args, **bound.kwargs)

    def _keep_quantized(self, layer: compat.Layer, part: compat.Model, bound: Any) -> Any:
        """Record a call of `part`, the quantized model that `layer` is or that stands for it."""
        self._kept.update(map(id, compat.parts(layer)))
        flag = bound.arguments.get("training")

        def call(inputs: Any, training: Any = None) -> Any:
            return part.call(inputs, training=training)

        first = next(iter(bound.arguments.values()))
        bound = inspect.signature(call).bind(first, self._training if flag is None else flag)
        return self._keep_in_float(part, call, bound, is_part=True)

    def _keep_in_float(self, layer: compat.Layer, call: Callable, bound: Any, **marks: bool) -> Any:
        attrs, tensors, training = _template(layer, bound)
        attrs.update(marks)
        self._kept.update(map(id, compat.parts(layer)))
        with self._aside() as graph:
            results = _with_training(call, bound, False)
        has_probabilities = any(
            op_named(op.type).gives_probabilities for op in graph.get_operations()
        )
        flat = tf.nest.flatten(results)
        attrs["results"] = [_spec(result) for result in flat]
        island = self.emit(Leaf("FloatLayer", tensors, attrs, layer, training), (), tf.float32)
        items = []
        for index, result in enumerate(flat):
            item = Leaf("Item", [island], {"index": index, "has_probabilities": has_probabilities})
            items.append(self.emit(item, result.shape, result.dtype))
        if any(compat.mask_of(result) is not None for result in flat):
            for item, mask in zip(items, self._masks_from(call, bound), strict=True):
                compat.set_mask(item, mask)
        return tf.nest.pack_sequence_as(results, items)

    def _masks_from(self, call: Callable, bound: Any) -> list[tf.Tensor | None]:
        """The masks that a kept layer's `call` gives its results. No more of that trace is read."""
        self.training_only.add(self._scope[-1])  # its updates of variables are not the graph's
        self._is_aside = True
        results = _with_training(call, bound, False)
        self._is_aside = False
        return [compat.mask_of(result) for result in tf.nest.flatten(results)]

    def _training_only_shape(self, layer: compat.Layer, call: Callable, bound: Any) -> Any:
        """The shape of the result of dropout, noise or augmentation. None for any other layer."""
        if "training" not in bound.signature.parameters or not compat.is_layer(layer):
            return None
        if layer.weights or len(compat.parts(layer)) > 1 or compat.is_model(layer):
            return None
        operators, results = [], []
        for training in (False, True):
            with self._aside() as graph:
                results.append(_with_training(call, bound, training))
            operators.append([op.type for op in graph.get_operations() if op.type != "Identity"])
        if not all(map(tf.is_tensor, results)) or operators[0] == operators[1]:
            return None
        # A random crop may leave images whole outside training.
        deployed, trained = (result.shape for result in results)
        if deployed.is_compatible_with(trained):
            return deployed
        return deployed.most_specific_compatible_shape(trained)

    @contextmanager
    def _aside(self) -> Iterator[Any]:
        """Trace into a graph that is thrown away."""
        self._is_aside = True
        with compat.new_graph("aside").as_default() as graph:
            yield graph
        self._is_aside = False

    def _failure(self, model: compat.Model, error: Exception) -> KqatError:
        reason = compat.reason_of(error)
        if not self._scope:
            return KqatError(
                f"Model '{model.name}' cannot be captured as a graph: {reason} Its call() must "
                "not branch on a tensor's value or leave TensorFlow. Move that code into a layer "
                "of its own."
            )
        layer = self._scope[-1].layer
        cause = f"Layer '{layer.name}' ({type(layer).__name__}) cannot be captured as a graph: "
        remedy = "Write it in TensorFlow's operators, with no branch on a tensor's value."
        return NoIntegerForm(f"{cause}{reason} ", [layer.name], remedy)


def _is_among(result: Any, arguments: Any) -> bool:
    """Whether a layer's result is one of its real-valued arguments, unchanged."""
    if not tf.is_symbolic_tensor(result) or not result.dtype.is_floating:
        return False
    while not any(result is argument for argument in tf.nest.flatten(arguments)):
        if result.op.type != "Identity":
            return False
        result = result.op.inputs[0]
    return True


def _placeholder(shape: Any, dtype: Any) -> tf.Tensor:
    return tf.raw_ops.Placeholder(dtype=dtype, shape=tf.TensorShape(shape))


def _spec(tensor: tf.Tensor) -> list[Any]:
    return [tensor.shape.as_list(), "float32" if tensor.dtype.is_floating else tensor.dtype.name]


def _with_training(call: Callable, bound: inspect.BoundArguments, training: bool) -> Any:
    graph = tf.compat.v1.get_default_graph()

    def local(value: Any) -> Any:
        """`tf.custom_gradient` refuses to return tensors of two graphs."""
        is_foreign = tf.is_symbolic_tensor(value) and value.graph is not graph
        if not is_foreign:
            return value
        captured = graph.capture(value)
        compat.set_mask(captured, compat.mask_of(value))
        return captured

    changed = bound.signature.bind(*map(local, bound.args), **bound.kwargs)
    if "training" in bound.signature.parameters:
        changed.arguments["training"] = training
    # AutoGraph lets a kept layer branch on tensors, as it may in `fit`.
    return compat.with_autograph(call)(*changed.args, **changed.kwargs)


def _slotted(value: Any, tensors: list[tf.Tensor]) -> Any:
    """The value with a slot in place of each tensor, which is appended to `tensors`."""
    if tf.is_tensor(value) or isinstance(value, np.ndarray) or compat.is_variable(value):
        tensors.append(tf.convert_to_tensor(value))
        return {TENSOR: len(tensors) - 1}
    if isinstance(value, dict):
        return {key: _slotted(item, tensors) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_slotted(item, tensors) for item in value]
    return value


def _template(layer: compat.Layer, bound: inspect.BoundArguments) -> tuple[dict, list, bool]:
    """A call's arguments as data with slots, the tensors for the slots, and its training flag."""
    tensors: list[tf.Tensor] = []
    flag = bound.arguments.get("training", bound.kwargs.get("training"))
    others = bound.signature.bind_partial()
    for name, value in bound.arguments.items():
        # Keras passes a mask of None again, by name.
        is_default = value is None and bound.signature.parameters[name].default is None
        if name != "training" and not is_default:
            others.arguments[name] = value
    kwargs = {k: v for k, v in others.kwargs.items() if k != "training" and v is not None}
    attrs = {"args": _slotted(others.args, tensors), "kwargs": _slotted(kwargs, tensors)}
    attrs["takes_training"] = flag is not None or "training" in bound.signature.parameters
    attrs["specs"] = [_spec(tensor) for tensor in tensors]
    return attrs, tensors, bool(flag)
