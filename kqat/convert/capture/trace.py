"""Running a model symbolically, to see its operators and which layer each belongs to.

`flatten.py` makes a `Trace`, and `reader.py` then reads it. While the trace runs, a hook stands in
for the `call` of each layer. The hook keeps track of the scope, and treats the layer in the first
of these ways that applies:

1. A *part*, which is a model that is quantized already, is recorded as a single leaf.
2. A layer that the user keeps in float is recorded as a single leaf too.
3. A layer that has a recorder (see `stock_layers.py`) is described by that recorder.
4. A layer that acts differently in training, such as dropout, is traced as in inference. A
   "TrainingOnly" leaf follows, by which the quantized model calls the layer itself in training.
5. Any other layer's own `call` runs, and leaves its operators in the graph.

Further hooks catch `add_loss`, `add_metric` and the updates of metrics. These become side outputs
of the graph, and no symbolic tensor is left behind in the user's layers.
"""

import bisect
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from kqat.convert.capture import stock_layers
from kqat.convert.capture.recording import Recording, placeholder
from kqat.core import KqatError, NoIntegerForm, compat
from kqat.ir import Call, Scope, dtype_name, op_named
from kqat.layers.kept import TENSOR


class Plan(Protocol):
    """The user's rules and annotations, as far as they change the trace.

    `passes.choices.Annotator` implements this. Each question about a scope concerns its last layer.
    """

    def part_for(self, layer: compat.Layer) -> compat.Model | None:
        """Return the quantized model that the layer is, or that replaces it. Otherwise None."""

    def skips(self, scope: Scope) -> bool:
        """Tell whether the layer stays in float as a whole."""

    def rounds_output(self, scope: Scope) -> bool:
        """Tell whether the user chose a grid for the layer's output."""

    def traced_quantizer(self, scope: Scope) -> Callable[[tf.Tensor], tf.Tensor] | None:
        """Return the user's quantizer for the output, if it is a plain function with no grid."""


class Trace(Recording):
    """One symbolic run of a model. The constructor performs it.

    Args:
        model: The float model. Its layers are hooked during the run, and restored afterwards.
        specs: A `tf.TensorSpec` for each input, nested as the model takes them.
        training: The flag to call the model with.
        plan: What the user asked for.

    Attributes:
        inputs: The graph's placeholders for the model's inputs, in `tf.nest.flatten` order.
        outputs: What the model returned, with its nesting.
        losses: The tensors that its layers added as losses.
        updates: A leaf for each update of a metric.
        masks: A leaf for each output that has a Keras mask.
        training_only: The calls whose variable updates do not count as the graph's, as the
            quantized model runs those layers itself. Dropout, which updates a seed, is the usual
            case.

    Raises:
        KqatError: If the model's code fails on symbolic tensors. It is a `NoIntegerForm` if the
            failure is inside a layer.
    """

    def __init__(self, model: compat.Model, specs: Any, training: bool, plan: Plan) -> None:
        super().__init__()
        self.losses: list[tf.Tensor] = []
        self.updates: list[tf.Tensor] = []
        self.masks: list[tf.Tensor] = []
        self.training_only: set[Call] = set()
        self._plan = plan
        self._training = training
        self._scope: Scope = ()  # the calls that are under way
        # `_scopes[i]` is the scope of the graph's operators from position `_starts[i]` on.
        self._starts = [0]
        self._scopes: list[Scope] = [()]
        self._is_paused = False  # True while a layer runs only so that we can look at it
        # The ids of the layers that the quantized model will call unchanged. They add their own
        # losses and metrics there, so the trace must not record those.
        self._kept: set[int] = set()
        self._kept_with_losses: set[int] = set()  # kept layers that added a loss or a metric
        hooks = self._hooks(model)
        with self.graph.as_default(), compat.functions_inlined(), compat.patch_attributes(hooks):
            inputs = tf.nest.map_structure(lambda s: placeholder(s.shape, s.dtype), specs)
            self.inputs = tf.nest.flatten(inputs)
            try:
                self.outputs = model(inputs, training=training)
                for part in compat.layer_tree(model):
                    self._add_loss(part, compat.deferred_losses(part))
            except Exception as error:
                raise self._failure(model, error) from error
            for index, output in enumerate(tf.nest.flatten(self.outputs)):
                if (mask := compat.mask_of(output)) is not None:
                    self.masks.append(self._side_output("OutputMask", [mask], {"output": index}))
        self._positions = {op.name: i for i, op in enumerate(self.graph.get_operations())}

    def scope_of(self, op: tf.Operation) -> Scope:
        """Return the layer calls that were under way when `op` was made, outermost first."""
        return self._scopes[bisect.bisect_right(self._starts, self._positions[op.name]) - 1]

    def _enter(self, scope: Scope) -> None:
        """Attribute the operators that are made from now on to `scope`."""
        self._scope = scope
        self._starts.append(self.graph.num_operations())
        self._scopes.append(scope)

    def _hooks(self, model: compat.Model) -> Iterator[tuple[compat.Layer, str, Callable]]:
        """Yield (object, method name, replacement) for each method that the trace intercepts."""
        for part in compat.layer_tree(model):
            yield part, "add_loss", functools.partial(self._add_loss, part)
            yield part, "add_metric", functools.partial(self._add_metric, part)
            for metric in compat.held_metrics(part):
                yield metric, "update_state", functools.partial(self._update, part, metric)
                yield metric, "result", self._metric_result
            if part is not model:
                yield part, "call", self._hook(part)

    def _side_output(self, op: str, inputs: list, attrs: dict, payload: Any = None) -> tf.Tensor:
        """Record a leaf that reports something to Keras, and that is never deployed."""
        return self.record(op, inputs, (), tf.float32, attrs=attrs, payload=payload, inline=True)

    def _add_metric(self, layer: compat.Layer, value: Any, name: Any = None, **_: Any) -> None:
        """Stand in for `layer.add_metric`."""
        if not compat.is_metric_result(value):  # a metric that was called has had its update
            # The model has run before, which made the metric.
            known = (metric for metric in compat.held_metrics(layer) if metric.name == name)
            metric = next(known, None) or compat.keras_of(layer).metrics.Mean(name=name)
            self._update(layer, metric, value)

    @tf.autograph.experimental.do_not_convert
    def _update(self, layer: compat.Layer, metric: Any, /, *args: Any, **kwargs: Any) -> None:
        """Stand in for `metric.update_state`, where `layer` holds the metric."""
        if id(layer) in self._kept:
            self._kept_with_losses.add(id(layer))
        elif not self._is_paused:
            tensors: list[tf.Tensor] = []
            attrs = {"args": _with_slots(args, tensors), "kwargs": _with_slots(kwargs, tensors)}
            self.updates.append(self._side_output("MetricUpdate", tensors, attrs, metric))

    @tf.autograph.experimental.do_not_convert
    def _metric_result(self) -> tf.Tensor:
        """Stand in for `metric.result`. The leaf is refused only if the graph goes on to use it."""
        if self._is_paused:
            return tf.zeros(())
        return self.refuse("computes with a metric's result", [], (), tf.float32)

    def _add_loss(self, layer: compat.Layer, loss: Any, **_: Any) -> None:
        """Stand in for `layer.add_loss`, which takes tensors or functions that give them."""
        if id(layer) in self._kept:
            self._kept_with_losses.add(id(layer))
        elif not self._is_paused:
            losses = [item() if callable(item) else item for item in tf.nest.flatten(loss)]
            self.losses += [tf.convert_to_tensor(item) for item in losses if item is not None]

    def _hook(self, layer: compat.Layer) -> Callable[..., Any]:
        """Make the replacement for `layer.call`, which attributes its operators to the layer.

        Inside another graph, such as a branch of `tf.cond`, the hook only forwards the call.
        """
        original = layer.call
        signature = inspect.signature(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._is_paused or tf.compat.v1.get_default_graph() is not self.graph:
                return original(*args, **kwargs)
            outer = self._scope
            self._enter((*outer, Call(layer)))
            result = self._run(layer, original, signature.bind(*args, **kwargs))
            mask = compat.mask_of(result)
            if self._plan.rounds_output(self._scope) and _is_passed_through(result, (args, kwargs)):
                # The layer made no operator, so the grid that the user chose needs a node.
                result = self.record("Quantize", [result], result.shape)
            if (quantizer := self._plan.traced_quantizer(self._scope)) is not None:
                result = quantizer(result)
            if mask is not None:
                compat.set_mask(result, mask)
            # No `finally`: after an error, `_failure` finds the layer at fault in the scope.
            self._enter(outer)
            return result

        return compat.without_autograph(hook, original)

    def _run(self, layer: compat.Layer, call: Callable, bound: inspect.BoundArguments) -> Any:
        """Trace one call of a layer, in one of the five ways that the module's docstring lists."""
        if (part := self._plan.part_for(layer)) is not None:
            return self._keep_quantized(layer, part, bound)
        if self._plan.skips(self._scope):
            return self._keep_in_float(layer, call, bound)
        recorder = stock_layers.recorder_for(layer)
        if recorder is not None:
            (_, inputs), *options = bound.arguments.items()
            counts = len(self.losses), len(self.updates)
            result = recorder(self, layer, stock_layers.cast_inputs(layer, inputs), **dict(options))
            is_time_distributed = isinstance(layer, compat.keras_of(layer).layers.TimeDistributed)
            if not is_time_distributed or counts == (len(self.losses), len(self.updates)):
                return result
            # The inner layer added a loss or a metric. Its value depends on how often, and on what
            # shape, Keras calls that layer. So drop it, and trace Keras's own `call` instead.
            del self.losses[counts[0] :], self.updates[counts[1] :]
            return call(*bound.args, **bound.kwargs)
        if (shape := self._training_only_shape(layer, call, bound)) is not None:
            self.training_only.add(self._scope[-1])
            self._kept.add(id(layer))
            tensors, fields = _call_template(layer, bound)
            deployed = _call_with_flag(call, bound, False)
            adds_losses = id(layer) in self._kept_with_losses or layer.activity_regularizer
            fields["attrs"]["adds_losses"] = bool(adds_losses)
            return self.record("TrainingOnly", [deployed, *tensors], shape, **fields)
        return call(*bound.args, **bound.kwargs)

    def _keep_quantized(self, layer: compat.Layer, part: compat.Model, bound: Any) -> Any:
        """Record a call of `part`, the quantized model that `layer` is or that stands for it."""
        self._kept.update(map(id, compat.layer_tree(layer)))
        flag = bound.arguments.get("training")

        def call(inputs: Any, training: Any = None) -> Any:
            return part.call(inputs, training=training)

        first = next(iter(bound.arguments.values()))
        bound = inspect.signature(call).bind(first, self._training if flag is None else flag)
        return self._keep_in_float(part, call, bound, is_part=True)

    def _keep_in_float(self, layer: compat.Layer, call: Callable, bound: Any, **marks: bool) -> Any:
        """Record a call that the quantized model will make unchanged, and return its results.

        The call becomes a "FloatLayer" leaf, with an "Item" leaf for each result. The layer runs
        only in a scratch graph, to show its results' shapes. `marks` join the leaf's attributes.
        """
        tensors, fields = _call_template(layer, bound)
        self._kept.update(map(id, compat.layer_tree(layer)))
        with self._scratch_graph() as graph:
            results = _call_with_flag(call, bound, False)
        operators = [op_named(op.type) for op in graph.get_operations()]
        has_probabilities = any(op.gives_probabilities for op in operators)
        flat = tf.nest.flatten(results)
        fields["attrs"].update(marks, results=[_spec(result) for result in flat])
        whole = self.record("FloatLayer", tensors, (), tf.float32, **fields)
        items = []
        for index, result in enumerate(flat):
            attrs = {"index": index, "has_probabilities": has_probabilities}
            items.append(self.record("Item", [whole], result.shape, result.dtype, attrs=attrs))
        if any(compat.mask_of(result) is not None for result in flat):
            for item, mask in zip(items, self._masks_from(call, bound), strict=True):
                compat.set_mask(item, mask)
        return tf.nest.pack_sequence_as(results, items)

    def _masks_from(self, call: Callable, bound: Any) -> list[tf.Tensor | None]:
        """Return the Keras masks that a kept layer gives its results.

        A mask must be a tensor of the main graph, so the layer is traced there once more. Nothing
        else of that run is read.
        """
        self.training_only.add(self._scope[-1])  # its updates of variables are not the graph's
        self._is_paused = True
        results = _call_with_flag(call, bound, False)
        self._is_paused = False
        return [compat.mask_of(result) for result in tf.nest.flatten(results)]

    def _training_only_shape(self, layer: compat.Layer, call: Callable, bound: Any) -> Any:
        """Return the output shape of a dropout, noise or augmentation layer, and else None.

        Such a layer is recognized by behaviour, so that the user's own count too. It has no weights
        or inner layers, and makes other operators in training than in inference.
        """
        if "training" not in bound.signature.parameters or not compat.is_layer(layer):
            return None
        if layer.weights or len(compat.layer_tree(layer)) > 1 or compat.is_model(layer):
            return None
        operators, results = [], []
        for training in (False, True):
            with self._scratch_graph() as graph:
                results.append(_call_with_flag(call, bound, training))
            operators.append([op.type for op in graph.get_operations() if op.type != "Identity"])
        if not all(map(tf.is_tensor, results)) or operators[0] == operators[1]:
            return None
        # A random crop may leave images whole outside training.
        deployed, trained = (result.shape for result in results)
        if deployed.is_compatible_with(trained):
            return deployed
        return deployed.most_specific_compatible_shape(trained)

    @contextmanager
    def _scratch_graph(self) -> Iterator[Any]:
        """Trace into a graph that is thrown away, with the hooks paused."""
        self._is_paused = True
        with compat.ScratchGraph("aside").as_default() as graph:
            yield graph
        self._is_paused = False

    def _failure(self, model: compat.Model, error: Exception) -> KqatError:
        """Make the error for a failed trace. It names the innermost layer that was running."""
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


def _is_passed_through(result: Any, arguments: Any) -> bool:
    """Tell whether a layer's result is one of its real-valued arguments, unchanged."""
    if not tf.is_symbolic_tensor(result) or not result.dtype.is_floating:
        return False
    while not any(result is argument for argument in tf.nest.flatten(arguments)):
        if result.op.type != "Identity":
            return False
        result = result.op.inputs[0]
    return True


def _spec(tensor: tf.Tensor) -> list[Any]:
    """Describe a tensor as [shape, dtype] for a saved config. Every float counts as float32."""
    return [tensor.shape.as_list(), dtype_name(tensor.dtype)]


def _call_with_flag(call: Callable, bound: inspect.BoundArguments, training: bool) -> Any:
    """Run `call` in the default graph, with `training` replaced if it takes that argument."""
    graph = tf.compat.v1.get_default_graph()

    def local(value: Any) -> Any:
        """Capture an outer graph's tensor. `tf.custom_gradient` cannot return those of two."""
        if not tf.is_symbolic_tensor(value) or value.graph is graph:
            return value
        captured = graph.capture(value)
        compat.set_mask(captured, compat.mask_of(value))
        return captured

    changed = bound.signature.bind(*map(local, bound.args), **bound.kwargs)
    if "training" in bound.signature.parameters:
        changed.arguments["training"] = training
    # AutoGraph lets a kept layer branch on tensors, as it may in `fit`.
    return compat.with_autograph(call)(*changed.args, **changed.kwargs)


def _with_slots(value: Any, tensors: list[tf.Tensor]) -> Any:
    """Replace each tensor in a nested value by a numbered slot, and append it to `tensors`."""
    if tf.is_tensor(value) or isinstance(value, np.ndarray) or compat.is_variable(value):
        tensors.append(tf.convert_to_tensor(value))
        return {TENSOR: len(tensors) - 1}
    if isinstance(value, dict):
        return {key: _with_slots(item, tensors) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_slots(item, tensors) for item in value]
    return value


def _call_template(layer: compat.Layer, bound: inspect.BoundArguments) -> tuple[list, dict]:
    """Describe a call so that the quantized model can repeat it on other tensors.

    Returns:
        The call's tensor arguments, and the fields of its leaf. These hold the layer, its
        `training` flag, and all other arguments as plain data with a slot for each tensor.
    """
    tensors: list[tf.Tensor] = []
    flag = bound.arguments.get("training", bound.kwargs.get("training"))
    others = bound.signature.bind_partial()
    for name, value in bound.arguments.items():
        # Keras passes a mask of None again, by name.
        is_default = value is None and bound.signature.parameters[name].default is None
        if name != "training" and not is_default:
            others.arguments[name] = value
    kwargs = {k: v for k, v in others.kwargs.items() if k != "training" and v is not None}
    args, slots = others.args, list(bound.signature.parameters.values())[: len(others.args)]
    if all(slot.kind is slot.POSITIONAL_OR_KEYWORD for slot in slots):
        # Keras 3 takes only tensors by position.
        args, kwargs = args[:1], {x.name: others.arguments[x.name] for x in slots[1:]} | kwargs
    attrs = {"args": _with_slots(args, tensors), "kwargs": _with_slots(kwargs, tensors)}
    attrs["takes_training"] = flag is not None or "training" in bound.signature.parameters
    attrs["specs"] = [_spec(tensor) for tensor in tensors]
    return tensors, {"attrs": attrs, "payload": layer, "follows_training": bool(flag)}
