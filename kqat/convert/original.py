"""The user's float model during a conversion: its inputs, a sample batch, and checks against it.

`search/converter.py` wraps the model in an `Original` once. `conversion.py` takes from it the
symbolic inputs to build on, and has it check each quantized model that it builds. With rounding
turned off, that model must give the float model's outputs on the sample.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.splitting import check_takes_numbers
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.ir import dtype_name
from kqat.layers import (
    LayerCall,
    Mode,
    QuantizedLinear,
    Replay,
    Signal,
    check_finite,
    is_flat_quantized,
)

_DATA = "The calibration data"


class Disagreement(KqatError):
    """The quantized model, with rounding turned off, gives other outputs than the float model."""


def check_is_float_model(model: Any) -> None:
    """Check that `quantize_model` can start from `model`.

    Raises:
        KqatError: If it is not a Keras model, is already quantized, or has no `call`.
    """
    if not compat.is_model(model):
        raise KqatError(
            f"quantize_model takes a Keras model, but got {type(model).__name__}. Wrap a "
            "single layer in keras.Sequential, and open a file with keras.models.load_model."
        )
    compat.check_backend(compat.keras_of(model))
    if rounded := [x for x in compat.layer_tree(model) if getattr(x, "quantization_mode", None)]:
        raise KqatError(
            f"Keras has already quantized layer '{rounded[0].name}' to "
            f"{rounded[0].quantization_mode}, and dropped its float weights. Pass the model as it "
            "was before model.quantize()."
        )
    check_takes_numbers(model)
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
    """A float model, with symbolic inputs for its quantized form and a batch that it has run on.

    The constructor runs the model once, which also builds it if it was not yet built.

    Args:
        model: The float model.
        data: The calibration data, or None.
        input_shape: As for `quantize_model`: shapes without the batch axis, or None.
        inputs: The symbolic inputs. With None, they are made from the model's own, or else from
            `input_shape` or the data.

    Attributes:
        data: The calibration data. Read it from here: a generator has been replaced by one that
            still has its first batch.
        inputs: New symbolic Keras inputs, nested as the model takes them.
        first_batch: The data's first batch, as an array for each input. It is empty with no data.
        sample: A small batch that the model has run on. It is random if there is no data.
        quantized_parts: The models inside it that are quantized already.

    Raises:
        KqatError: If the model's inputs are unknown, it does not run on them, or its weights are
            not finite.
    """

    def __init__(self, model: Any, data: Any, input_shape: Any, inputs: Any = None) -> None:
        self.model, self.data = model, data
        self.quantized_parts = [x for x in compat.layer_tree(model) if is_flat_quantized(x)]
        first = None if data is None else self._first_batch()
        self._graph_io = compat.graph_io(model)
        self.inputs = self._new_inputs(first, input_shape) if inputs is None else inputs
        ports = feeding.ports(self.inputs)
        self.first_batch = [] if first is None else feeding.conform_batch(first, ports, _DATA)
        self.sample, self._expected = self._run_sample(input_shape)
        check_finite(model)

    def parts(self, layers: Sequence[compat.Layer]) -> dict[compat.Layer, "Original"]:
        """Wrap layers of the model as models of their own, so that each can be quantized apart.

        Args:
            layers: The candidates. One is left out if it is quantized already, lies inside another
                that is wrapped, or is not called on plain tensors alone.

        Returns:
            An `Original` for each remaining layer. Its data is what the layer receives when the
            whole model runs on `sample`.
        """
        layers = [layer for layer in layers if not is_flat_quantized(layer)]
        if not layers:
            return {}
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), self.inputs)
        trace = tf.function(lambda x: self.model(x, training=False)).get_concrete_function
        symbolic = _first_arguments(layers, lambda: trace(specs))
        samples = _first_arguments(layers, lambda: self._predict(self.sample))
        inside = {id(x) for layer in symbolic for x in compat.layer_tree(layer)[1:]}
        keras = compat.keras_of(self.model)

        def new_input(x: tf.Tensor) -> Any:
            return keras.Input(batch_shape=tuple(x.shape), dtype=dtype_name(x.dtype))

        parts = {}
        for layer, argument in symbolic.items():
            if id(layer) not in inside:
                inputs = tf.nest.map_structure(new_input, argument)
                parts[layer] = Original(_as_model(layer), iter([(samples[layer],)]), None, inputs)
        return parts

    def _first_batch(self) -> Any:
        """Return the inputs of the data's first batch, without using that batch up."""
        data = self.data
        if feeding.is_read_once(data):
            self.data, data = itertools.tee(data)
        return next(feeding.raw_batches(data, _DATA))[0]

    def _new_inputs(self, first: Any, input_shape: Any) -> Any:
        """Make symbolic inputs. A model with no graph takes their types from `first`, if given."""
        new = compat.keras_of(self.model).Input
        if self._graph_io is not None:
            return compat.fresh_inputs(self._graph_io.inputs)
        if input_shape is None and first is None:
            raise KqatError(
                f"Model '{self.model.name}' does not state its inputs. Pass input_shape=(...) "
                "without the batch axis, or calibration_data."
            )
        examples = first if input_shape is None else feeding.shapes_as_specs(input_shape)
        dtypes = [] if first is None else [x.dtype for x in tf.nest.flatten(first)]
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
        """Return the batches to try: one from the data, or random ones of rising size."""
        ports = feeding.ports(self.inputs)
        size = ports[0].shape[0] or 2
        if not self.first_batch:
            return feeding.random_batches(ports, input_shape, size)
        feeding.shapes_for(input_shape, ports)  # raises if input_shape contradicts the model
        return iter([[array[np.arange(size) % len(array)] for array in self.first_batch]])

    def _run_sample(self, input_shape: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the first sample that the model runs on, and its outputs on that sample."""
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
        """Run the float model for inference from its initial states, with no part rounding."""
        inputs = tf.nest.pack_sequence_as(self.inputs, [tf.constant(x) for x in sample])
        unrounded = ((part, "call", _unrounded_call(part)) for part in self.quantized_parts)
        with compat.patch_attributes(unrounded), compat.from_zero_states(self.model):
            outputs = tf.nest.flatten(compat.run_for_inference(self.model, inputs))
        return [np.asarray(y) for y in outputs]

    def output_names(self, count: int) -> list[str]:
        """Name each of the model's `count` outputs, as the model does if it has a graph."""
        if self._graph_io is not None:
            return compat.output_names(self.model)
        return ["output"] if count == 1 else [f"output_{i + 1}" for i in range(count)]

    def check_and_prepare(self, q: compat.Model, appended: dict[compat.Layer, Callable]) -> None:
        """Check that `q` computes the float model's function, and initialize its weight ranges.

        One run of `q` on the sample, with rounding turned off, does both.

        Args:
            q: A quantized model that was just built from this one.
            appended: For each layer, a function that the user asked to apply to its output. `q`
                includes these, so the float model gets them too for the comparison.

        Raises:
            Disagreement: If the outputs differ.
        """
        replay = Replay(q)
        if self.first_batch:  # only now is it known which inputs may be NaN
            feeding.conform_batch(self.first_batch, replay.input_ports, _DATA)
        # A threshold may stand for arithmetic on a mask, which is right only for inputs of 0 or 1.
        needs_flags = not self.first_batch and any(call.op.is_threshold for call in replay.calls)
        if needs_flags:
            self.sample = [x.round() if x.dtype.kind == "f" else x for x in self.sample]
        if appended or needs_flags:
            hooks = [(x, "call", _followed_by(x.call, after)) for x, after in appended.items()]
            with compat.patch_attributes(hooks):
                self._expected = self._predict(self.sample)
        found = [np.asarray(y) for y in replay.run(self.sample, Mode.FLOAT, _fit_weight_range)]
        dtypes = {x.compute_dtype for x in compat.layers_in(self.model)}
        # A float model in half precision differs from the float32 replay by its own rounding.
        tolerance = 0.1 if dtypes & {"float16", "bfloat16"} else 5e-3
        if _agree(self._expected, found, tolerance):
            return
        # A random layer that is kept in float never gives the same twice.
        if not replay.float_layers or _agree(self._expected, self._predict(self.sample), 1e-6):
            raise Disagreement(
                f"The graph captured from model '{self.model.name}' gives other outputs than the "
                "model does, so its call() depends on Python state or on how it is run. Make it a "
                "pure function of its inputs and weights."
            )


def _fit_weight_range(call: LayerCall, signals: list[Signal]) -> None:
    # A part that was quantized before has its ranges already.
    if isinstance(call.layer, QuantizedLinear) and call.site_index == 0 and not call.prefix:
        call.layer.fit_weight_range(signals)


def _unrounded_call(part: compat.Model) -> Callable:
    """Make a `call` for a quantized model that rounds nothing."""

    def call(inputs: Any, *_: Any, **__: Any) -> Any:
        ports = feeding.model_ports(part)[0]
        tensors = feeding.in_order(inputs, ports, f"The call of '{part.name}'")
        outputs = Replay(part).run(tensors, Mode.FLOAT)
        nesting = compat.graph_io(part).outputs  # type: ignore[union-attr]
        is_single = len(outputs) == 1 and not isinstance(nesting, dict)
        return outputs[0] if is_single else tf.nest.pack_sequence_as(nesting, outputs)

    return call


def _first_arguments(layers: Sequence[compat.Layer], run: Callable[[], Any]) -> dict[Any, Any]:
    """Call `run`, and return the argument of each layer's first call.

    A layer is left out if any call gives it more than one (nested) tensor argument and `training`.
    """
    found: dict[Any, Any] = {}
    given_more = set()

    def make_spy(layer: compat.Layer, call: Callable) -> Callable:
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

    with compat.patch_attributes((layer, "call", make_spy(layer, layer.call)) for layer in layers):
        run()
    return {layer: argument for layer, argument in found.items() if layer not in given_more}


def _as_model(layer: compat.Layer) -> compat.Model:
    """Make a model that only calls `layer`.

    It is subclassed, because building a functional model would add a Keras node to the user's
    layer.
    """
    base: Any = compat.keras_of(layer).Model

    class Holder(base):
        """Calls the one layer that it holds."""

        def __init__(self) -> None:
            super().__init__(name=layer.name, dtype=layer.dtype_policy.name)
            self.held = layer

        def call(self, inputs: Any) -> Any:
            return self.held(inputs)

    return Holder()


def _followed_by(call: Callable, after: Callable) -> Callable:
    return functools.wraps(call)(lambda *args, **kwargs: after(call(*args, **kwargs)))


def _agree(expected: list[np.ndarray], actual: list[np.ndarray], tolerance: float) -> bool:
    """Tell whether all shapes are equal, and all float outputs within a relative L2 `tolerance`.

    Expected values that are infinite or huge, such as masked logits, are left out.
    """
    for a, b in zip(expected, actual, strict=True):
        if a.shape != b.shape:
            return False
        if tf.as_dtype(b.dtype).is_floating:
            finite = np.abs(a) < 1e8  # which is false for NaN too
            errors = np.subtract(a, b, np.zeros(a.shape, "f"), where=finite, dtype=np.float32)
            # The absolute part is for half precision, which flushes tiny values to zero.
            allowed = tolerance * (np.linalg.norm(a[finite].astype("f", copy=False)) + 1e-3)
            if not np.linalg.norm(errors) <= allowed:  # "not <=" also catches NaN
                return False
    return True
