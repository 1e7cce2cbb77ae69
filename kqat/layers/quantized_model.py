"""The class of a quantized model: Keras's functional model, aware of what it is called for.

It tells its layers when they run for `evaluate`, and keeps the ranges moving in a training loop
that passes no `training=True`. Conversion takes the class for its Keras from `CLASSES`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.layers.range_tracking import RangeFollower
from kqat.layers.recurrence import Recurrence
from kqat.layers.versioned import Untracked


class ModelCall(NamedTuple):
    """A call of a quantized model, or of a layer that stands for a piece of one.

    Attributes:
        layer: The model or the layer.
        inputs: What it was called on.
        moves_ranges: Whether the call itself moves the ranges that it uses.
    """

    layer: compat.Layer
    inputs: Any
    moves_ranges: bool


_CALLS: ContextVar[list[ModelCall] | None] = ContextVar("calls", default=None)


@contextmanager
def recording_calls() -> Iterator[list[ModelCall]]:
    """Collect each outermost `ModelCall` inside the `with` block, in the list that it gives."""
    calls: list[ModelCall] = []
    with compat.holding(_CALLS, calls):
        yield calls


def note(call: ModelCall) -> None:
    """Add a call to the list of `recording_calls`. Outside such a block, this does nothing."""
    if (calls := _CALLS.get()) is not None:
        calls.append(call)


class QuantizedModel:
    """The mixin that comes before Keras's functional model in a quantized model's class."""

    keras: compat.Keras

    @compat.without_autograph
    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        model: Any = self
        self._check_masks([*tf.nest.flatten(mask), *map(compat.mask_of, tf.nest.flatten(inputs))])
        is_taped = not training and compat.is_taping() and bool(model.trainable_weights)
        if not compat.is_in_quantized_model():
            note(ModelCall(self, inputs, bool(training) or is_taped))
            if is_taped:
                # Learning would stall once the values outgrew their ranges.
                if "_follower" not in vars(self):
                    vars(self)["_follower"] = Untracked(RangeFollower(self))
                vars(self)["_follower"].value(flat_inputs(self, inputs))
        with compat.in_quantized_model(self.keras):
            return super().call(inputs, training=training, mask=mask)  # type: ignore[misc]

    def _check_masks(self, masks: list[Any]) -> None:
        """Refuse an input's mask if a recurrent layer would need it."""
        model: Any = self
        has_mask = any(mask is not None for mask in masks)
        if has_mask and any(isinstance(layer, Recurrence) for layer in compat.layer_tree(model)):
            raise KqatError(
                f"Model '{model.name}' got an input with a mask, which its quantized recurrent "
                "layer would ignore. Quantize one model that also holds the Embedding or Masking "
                "layer that makes the mask."
            )

    def test_step(self, data: Any) -> Any:
        with compat.evaluating():
            return super().test_step(data)  # type: ignore[misc]

    def stand_for(self, layer: compat.Layer) -> None:
        """Forward to `layer` the public attributes that a model lacks, such as `kernel`."""
        vars(self)["_stands_for"] = Untracked(layer)

    def __getattr__(self, name: str) -> Any:
        layer = vars(self).get("_stands_for")
        if layer is None or name.startswith("_"):
            return object.__getattribute__(self, name)
        return getattr(layer.value, name)


def flat_inputs(q: compat.Model, inputs: Any) -> list[tf.Tensor]:
    """Flatten what `q` was called on, into the order, the types and the ranks of its inputs."""
    ports = feeding.model_ports(q)[0]
    given = map(tf.convert_to_tensor, feeding.in_order(inputs, ports, f"The call of '{q.name}'"))
    tensors = []
    for x, wanted in zip(given, q.inputs, strict=True):
        # Keras adds or drops a last axis of size 1.
        spare = (x.shape.rank or len(wanted.shape)) - len(wanted.shape)
        fitted = x[..., 0] if spare == 1 else x[..., None] if spare == -1 else x
        tensors.append(tf.cast(fitted, wanted.dtype))
    return tensors


def _registered(module: compat.Keras) -> type:
    """Make the quantized model's class for one Keras, and register it there for loading."""
    # A weights file knows a model inside another by its class's name, so that stays Keras's.
    bases = (QuantizedModel, compat.functional_class(module))
    cls = type("Functional", bases, {"keras": module, "__module__": __name__})
    return module.saving.register_keras_serializable("kqat")(cls)


CLASSES: dict[compat.Keras, Any] = {module: _registered(module) for module in compat.KERASES}
