"""The float model as `quantize_model` receives it: its inputs, a sample, and checks against it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.errors import KqatError
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import LayerCall, Replay, check_finite, is_flat_quantized

_DATA = "The calibration data"


class Disagreement(KqatError):
    """The quantized model, with nothing rounded, is another function than the float model."""


def check_is_float_model(model: Any) -> None:
    """Refuse what `quantize_model` cannot start from."""
    if not compat.is_model(model):
        raise KqatError(
            f"quantize_model takes a Keras model, but got {type(model).__name__}. Wrap a "
            "single layer in keras.Sequential, and open a file with keras.models.load_model."
        )
    if is_flat_quantized(model):
        raise KqatError(
            f"Model '{model.name}' is already quantized. To change its scheme, quantize "
            "kqat.to_float(model)."
        )
    if type(model).call is compat.keras_of(model).Model.call and "call" not in vars(model):
        raise KqatError(
            f"Model '{model.name}' has no call(), so it is not one network. Quantize each of the "
            "models that it trains, and build it anew from the quantized ones."
        )


class Original:
    """A float model, with symbolic inputs for its quantized twin and a sample that it has run on.

    Args:
        model: The model.
        data: The calibration data, or None.
        input_shape: As for `quantize_model`.
        inputs: The symbolic inputs, if they are known already.
    """

    def __init__(self, model: Any, data: Any, input_shape: Any, inputs: Any = None) -> None:
        self.model, self.data = model, data
        self.quantized_parts = [x for x in compat.parts(model) if is_flat_quantized(x)]
        first = None if data is None else self._first_batch()
        self._ends = compat.ends(model)
        self.inputs = self._new_inputs(first, input_shape) if inputs is None else inputs
        ports = feeding.ports(self.inputs)
        self.first_batch = [] if first is None else feeding.conformed(first, ports, _DATA)
        self._sample, self._expected = self._run_sample(input_shape)
        check_finite(model)

    @property
    def sample(self) -> list[np.ndarray]:
        """A batch that the model has run on, made up if there is no data."""
        return self._sample

    def parts(self, layers: Sequence[compat.Layer]) -> dict[compat.Layer, "Original"]:
        """Those of `layers` that the model calls on plain tensors, each as a model of its own."""
        layers = [layer for layer in layers if not is_flat_quantized(layer)]
        if not layers:
            return {}
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), self.inputs)
        trace = tf.function(lambda x: self.model(x, training=False)).get_concrete_function
        symbolic = _first_arguments(layers, lambda: trace(specs))
        samples = _first_arguments(layers, lambda: self._predict(self._sample))
        inside = {id(x) for layer in symbolic for x in compat.parts(layer)[1:]}
        keras = compat.keras_of(self.model)

        def new_input(x: tf.Tensor) -> Any:
            dtype = "float32" if x.dtype.is_floating else x.dtype.name
            return keras.Input(batch_shape=tuple(x.shape), dtype=dtype)

        return {
            layer: Original(
                _as_model(layer),
                iter([(samples[layer],)]),
                None,
                tf.nest.map_structure(new_input, argument),
            )
            for layer, argument in symbolic.items()
            if id(layer) not in inside
        }

    def _first_batch(self) -> Any:
        if feeding.is_read_once(self.data):
            self.data, copy = itertools.tee(self.data)
            return next(feeding.raw_batches(copy, _DATA))[0]
        return next(feeding.raw_batches(self.data, _DATA))[0]

    def _new_inputs(self, first: Any, input_shape: Any) -> Any:
        new = compat.keras_of(self.model).Input
        if self._ends is not None:
            return compat.fresh_inputs(self.model)
        if input_shape is not None:
            examples = feeding.wrapped_shapes(input_shape)
            dtypes = [] if first is None else [x.dtype for x in tf.nest.flatten(first)]
        elif first is not None:
            examples, dtypes = first, [x.dtype for x in tf.nest.flatten(first)]
        else:
            raise KqatError(
                f"Model '{self.model.name}' does not state its inputs. Pass input_shape=(...) "
                "without the batch axis, or calibration_data."
            )
        flat = tf.nest.flatten(examples)
        names = ["input"] if len(flat) == 1 else [f"input_{i + 1}" for i in range(len(flat))]
        if isinstance(examples, dict) and len(examples) == len(flat):
            names = [str(key).replace("/", "_") for key in sorted(examples)]
        types = ["float32" if dtype.kind == "f" else dtype.name for dtype in dtypes]
        inputs = [
            new(tuple(x.shape[1:]), dtype=dtype, name=name)
            for x, name, dtype in zip(flat, names, [*types, *["float32"] * len(flat)], strict=False)
        ]
        return tf.nest.pack_sequence_as(examples, inputs)

    def _samples(self, input_shape: Any) -> Iterator[list[np.ndarray]]:
        ports = feeding.ports(self.inputs)
        size = ports[0].shape[0] or 2
        if not self.first_batch:
            return feeding.trial_batches(ports, input_shape, size)
        feeding.shapes_for(input_shape, ports)
        return iter([[array[np.arange(size) % len(array)] for array in self.first_batch]])

    def _run_sample(self, input_shape: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        for sample in self._samples(input_shape):
            try:
                return sample, self._predict(sample)
            except (ValueError, TypeError, NotImplementedError, tf.errors.OpError) as error:
                failure = error
        raise KqatError(
            f"Model '{self.model.name}' does not run on inputs of shape "
            f"{', '.join(str(x.shape) for x in sample)}: {compat.reason_of(failure)} Pass "
            "calibration_data, or an input_shape without the batch axis, that it takes."
        ) from failure

    def _predict(self, sample: list[np.ndarray]) -> list[np.ndarray]:
        inputs = tf.nest.pack_sequence_as(self.inputs, [tf.constant(x) for x in sample])
        unrounded = ((part, "call", _unrounded(part)) for part in self.quantized_parts)
        with compat.shadowed(unrounded), compat.from_zero_states(self.model):
            outputs = tf.nest.flatten(compat.run_for_inference(self.model, inputs))
        return [np.asarray(y) for y in outputs]

    def output_names(self, results: Any) -> list[str]:
        count = len(tf.nest.flatten(results))
        if self._ends is not None:
            return compat.output_names(self.model)
        return ["output"] if count == 1 else [f"output_{i + 1}" for i in range(count)]

    def check_and_prepare(self, q: compat.Model, appended: dict[compat.Layer, Callable]) -> None:
        """Refuse a `q` that is another network, and fit the weight ranges that need it.

        `appended` holds the functions that the user asked for after single layers.
        """
        replay = Replay(q)
        # Made-up values between 0 and 1 would be no mask, and a threshold may stand for one.
        needs_flags = not self.first_batch and any(call.op.is_threshold for call in replay.calls)
        if needs_flags:
            self._sample = [x.round() if x.dtype.kind == "f" else x for x in self._sample]
        if appended or needs_flags:
            with compat.shadowed(
                (x, "call", _then(x.call, after)) for x, after in appended.items()
            ):
                self._expected = self._predict(self._sample)
        found = [np.asarray(y) for y in replay.run(self._sample, Mode.FLOAT, _fit_weight_range)]
        dtypes = {x.compute_dtype for x in compat.parts(self.model) if compat.is_layer(x)}
        tolerance = 0.1 if dtypes & {"float16", "bfloat16"} else 5e-3
        if _agree(self._expected, found, tolerance):
            return
        # A random layer that is kept in float never gives the same twice.
        if not replay.float_layers or _agree(self._expected, self._predict(self._sample), 1e-6):
            raise Disagreement(
                f"The graph captured from model '{self.model.name}' gives other outputs than the "
                "model does, so its call() depends on Python state or on how it is run. Make it a "
                "pure function of its inputs and weights."
            )


def _fit_weight_range(call: LayerCall, signals: list[Signal]) -> None:
    # A part that was quantized before has its ranges already.
    if isinstance(call.layer, QuantizedLinear) and call.site_index == 0 and not call.prefix:
        call.layer.fit_weight_range(signals)


def _unrounded(part: compat.Model) -> Callable:
    """A `call` for a quantized model that rounds nothing."""

    def call(inputs: Any, *_: Any, **__: Any) -> Any:
        tensors = feeding.in_order(
            inputs, feeding.model_ports(part)[0], f"The call of '{part.name}'"
        )
        outputs = Replay(part).run(tensors, Mode.FLOAT)
        nesting = compat.ends(part).outputs  # type: ignore[union-attr]
        is_single = len(outputs) == 1 and not isinstance(nesting, dict)
        return outputs[0] if is_single else tf.nest.pack_sequence_as(nesting, outputs)

    return call


def _first_arguments(layers: Sequence[compat.Layer], run: Callable[[], Any]) -> dict[Any, Any]:
    """What `run` first calls each layer on. It leaves out a layer that is given more than that."""
    found: dict[Any, Any] = {}
    given_more = set()

    def spying(layer: compat.Layer, call: Callable) -> Callable:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(call)
        def spy(*args: Any, **kwargs: Any) -> Any:
            others = [*args[1:], *(value for key, value in kwargs.items() if key != "training")]
            is_plain = args and all(map(tf.is_tensor, tf.nest.flatten(args[0])))
            if is_plain and all(value is None for value in tf.nest.flatten(others)):
                found.setdefault(layer, compat.untracked(args[0]))
            else:
                given_more.add(layer)
            return call(*args, **kwargs)

        return spy

    with compat.shadowed((layer, "call", spying(layer, layer.call)) for layer in layers):
        run()
    return {layer: argument for layer, argument in found.items() if layer not in given_more}


def _as_model(layer: compat.Layer) -> compat.Model:
    """A model that calls `layer`, and leaves no trace of that in it as a functional one would."""
    base: Any = compat.keras_of(layer).Model

    class Holder(base):
        """Calls the one layer that it holds."""

        def __init__(self) -> None:
            super().__init__(name=layer.name, dtype=layer.dtype_policy.name)
            self.held = layer

        def call(self, inputs: Any) -> Any:
            return self.held(inputs)

    return Holder()


def _then(call: Callable, after: Callable) -> Callable:
    return functools.wraps(call)(lambda *args, **kwargs: after(call(*args, **kwargs)))


def _agree(expected: list[np.ndarray], actual: list[np.ndarray], tolerance: float) -> bool:
    for a, b in zip(expected, actual, strict=True):
        if a.shape != b.shape:
            return False
        if tf.as_dtype(b.dtype).is_floating:
            a, b = a.astype(np.float64), b.astype(np.float64)
            finite = np.isfinite(a) & (np.abs(a) < 1e8)
            # The absolute part is for half precision, which flushes tiny values to zero.
            if not np.linalg.norm((a - b)[finite]) <= tolerance * (
                np.linalg.norm(a[finite]) + 1e-3
            ):
                return False
    return True
