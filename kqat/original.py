"""The float model as `quantize_model` receives it: its inputs, a sample, and checks against it."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kqat import compat, feeding
from kqat.errors import KqatError
from kqat.graph.replay import Replay, check_finite, is_quantized
from kqat.graph.trace import shadowed
from kqat.layers.base import Mode
from kqat.layers.linear import QuantizedLinear

_DATA = "The calibration data"
_OWN_STEPS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


class Original:
    def __init__(self, model: Any, data: Any, input_shape: Any) -> None:
        if not compat.is_model(model):
            raise KqatError(
                f"quantize_model takes a Keras model, but got {type(model).__name__}. Wrap a "
                "single layer in keras.Sequential, and open a file with keras.models.load_model."
            )
        if is_quantized(model):
            raise KqatError(
                f"Model '{model.name}' is already quantized. To change its scheme, quantize "
                "kqat.to_float(model)."
            )
        self.model, self.data = model, data
        first = None if data is None else self._first_batch()
        self._ends = compat.ends(model)
        self.inputs = self._new_inputs(first, input_shape)
        self._sample, self._expected = self._run_sample(first, input_shape)
        check_finite(model)
        self._warn_of_differences()

    def _first_batch(self) -> Any:
        if isinstance(self.data, Iterator):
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

    def _samples(self, first: Any, input_shape: Any) -> Iterator[list[np.ndarray]]:
        ports = feeding.ports(self.inputs)
        size = ports[0].shape[0] or 2
        if first is None:
            return feeding.trial_batches(ports, input_shape, size)
        feeding.shapes_for(input_shape, ports)
        arrays = feeding.conformed(first, ports, _DATA)
        return iter([[array[np.arange(size) % len(array)] for array in arrays]])

    def _run_sample(
        self, first: Any, input_shape: Any
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        for sample in self._samples(first, input_shape):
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
        outputs = tf.nest.flatten(self.model(inputs, training=False))
        self._is_masked = any(getattr(y, "_keras_mask", None) is not None for y in outputs)
        return [np.asarray(y) for y in outputs]

    def _warn_of_differences(self) -> None:
        if self._is_masked:
            warnings.warn(
                f"The outputs of '{self.model.name}' carry a Keras mask, and the quantized "
                "model's do not. To leave padding out of the loss, pass it as sample_weight.",
                stacklevel=4,
            )
        own = [name for name in _OWN_STEPS if compat.overrides(self.model, name)]
        if own:
            warnings.warn(
                f"The quantized model is a plain Model without the custom {' and '.join(own)} of "
                f"'{self.model.name}'. Call it from your own training step or loop.",
                stacklevel=4,
            )

    def output_names(self, results: Any) -> list[str]:
        count = len(tf.nest.flatten(results))
        if self._ends is not None:
            return compat.output_names(self.model)
        return ["output"] if count == 1 else [f"output_{i + 1}" for i in range(count)]

    def check_and_prepare(self, q: compat.Model, appended: dict[compat.Layer, Callable]) -> None:
        """Refuse a `q` that is another network, and fit the weight ranges that need it.

        `appended` holds the functions that the user asked for after single layers.
        """
        if appended:
            with shadowed((x, "call", _then(x.call, after)) for x, after in appended.items()):
                self._expected = self._predict(self._sample)
        replay, found = Replay(q), {}
        for step, signals, results in replay.walk(self._sample, Mode.FLOAT):
            if isinstance(step.layer, QuantizedLinear) and step.site_index == 0:
                step.layer.fit_weight_range(signals)
            if step.outputs[0] in replay.outputs:
                found[step.outputs[0]] = np.asarray(results[0].values)
        dtypes = {getattr(part, "compute_dtype", None) for part in compat.parts(self.model)}
        tolerance = 0.1 if dtypes & {"float16", "bfloat16"} else 5e-3
        if _agree(self._expected, [found[key] for key in replay.outputs], tolerance):
            return
        # A random layer that is kept in float never gives the same twice.
        if not replay.float_layers or _agree(self._expected, self._predict(self._sample), 1e-6):
            raise KqatError(
                f"The graph captured from model '{self.model.name}' gives other outputs than the "
                "model does, so its call() depends on Python state or on how it is run. Keep that "
                "layer in float with kqat.Rule(name, skip=True), or make it a pure function."
            )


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
