"""Layers that run a layer of the float model as it is.

Conversion keeps three sorts whole: layers that act only in training, layers that the user leaves in
float, and models that are quantized already.

A site's attributes hold a template of the kept layer's call: its `args` and `kwargs` with a marker
in place of each tensor, and whether it `takes_training`.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import no_grid
from kqat.core.numerics.structure import Structure
from kqat.layers.base import Mode, QuantizedLayer, Signal
from kqat.layers.finite_differences import has_gradient, with_estimated_gradient
from kqat.layers.versioned import Untracked

TENSOR = "__tensor__"  # marks a tensor in a saved template of call arguments
_CALLED_BY_KERAS = ContextVar("called_by_keras", default=False)


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    """Build call arguments from a template, with `tensors[index]` for each `{TENSOR: index}`."""
    if isinstance(template, dict):
        if TENSOR in template:
            return tensors[template[TENSOR]]
        return {key: fill(value, tensors) for key, value in template.items()}
    if isinstance(template, (list, tuple)):
        return [fill(value, tensors) for value in template]
    return template


def call_from_template(
    layer: Any, template: dict[str, Any], tensors: Sequence[Any], training: bool | None
) -> Any:
    """Call a layer with the arguments that a template describes, and return its result.

    Args:
        layer: The Keras layer.
        template: Its `args`, its `kwargs`, and whether it `takes_training`.
        tensors: The values for the template's markers.
        training: The flag to pass. With None, the layer follows whatever calls the model.
    """
    kwargs = fill(template["kwargs"], tensors)
    if template["takes_training"] and training is not None:
        kwargs["training"] = training
    return layer(*fill(template["args"], tensors), **kwargs)


def activity_regularizers_of(layer: compat.Layer) -> list[Any]:
    """List the activity regularizer, or None, of the layer and of each layer inside it.

    The list is empty if none of them has one.
    """
    parts = compat.layer_tree(layer)
    found = [x.activity_regularizer if compat.is_layer(x) else None for x in parts]
    return found if any(found) else []


class KeptLayer(QuantizedLayer):
    """The base class of the layers that run a copy of one of the float model's layers.

    Args:
        sites: As for `QuantizedLayer`.
        layer: The copy, or its configuration.
        structures: For each of its variables, the zeros or clusters to keep, or None.
        activity_regularizers: What `activity_regularizers_of` gave for the original.
    """

    first_argument = 0  # the position of the first operand that `layer` is called with

    def __init__(
        self,
        sites: Sequence[Any],
        layer: Any,
        structures: Sequence[Any] = (),
        activity_regularizers: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(sites, **kwargs)
        self.layer = self.deserialize(layer)
        if compat.is_layer(self.layer) and not self.layer.built:
            specs = self.sites[0].attrs["specs"]
            inputs = [self.keras.Input(batch_shape=shape, dtype=dtype) for shape, dtype in specs]
            self.run(inputs, 0, False)
        found = [Structure.from_config(s) if isinstance(s, dict) else s for s in structures]
        self._structures = Untracked(found)
        for structure, facts in zip(found, compat.describe_weights(self.layer), strict=False):
            if structure is not None:
                compat.add_constraint(facts.variable, structure)
        # Most of tf_keras's layers leave the activity regularizer out of their configuration.
        parts = compat.layer_tree(self.layer)
        for regularizer, part in zip(activity_regularizers, parts, strict=False):
            if regularizer is not None and part.activity_regularizer is None:
                part.activity_regularizer = self.deserialize(regularizer)

    def arguments(self) -> dict[str, Any]:
        structures = [s and s.get_config() for s in self._structures.value]
        regularizers = [self.serialize(x) for x in activity_regularizers_of(self.layer)]
        return {
            **super().arguments(),
            "layer": self.serialize(self.layer),
            "structures": structures,
            "activity_regularizers": regularizers,
        }

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        with compat.holding(_CALLED_BY_KERAS, True):
            return super().call(inputs, training, site)

    def _arguments(self, signals: Sequence[Signal], site: int) -> list[tf.Tensor]:
        return self.operands(signals, site)[self.first_argument :]

    def run(self, tensors: Sequence[Any], site: int, training: bool) -> Any:
        """Call the kept layer on these tensors, in the way that this site's template describes."""
        spec = self.sites[site]
        metrics = [x for part in compat.layer_tree(self.layer) for x in compat.held_metrics(part)]
        muted = [(metric, "update_state", lambda *_, **__: None) for metric in metrics]
        # A replay or an export counts for no metric, and no file could hold the update.
        is_muted = muted and not _CALLED_BY_KERAS.get()
        with compat.patch_attributes(muted) if is_muted else nullcontext():
            training = training and spec.follows_training
            return call_from_template(self.layer, spec.attrs, tensors, training)


class TrainingOnly(KeptLayer):
    """Dropout, noise or augmentation. Outside training, it returns its first input unchanged."""

    first_argument = 1

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        if mode is not Mode.TRAINING or not self.sites[site].follows_training:
            return signals[0]
        values = self.run(self._arguments(signals, site), site, True)
        return Signal(values, signals[0].grid)

    def report(self, result: tf.Tensor, signals: Sequence[Signal], site: int, mode: Mode) -> None:
        spec = self.sites[site]
        if spec.attrs.get("adds_losses") and not (mode is Mode.TRAINING and spec.follows_training):
            self.run(self._arguments(signals, site), site, False)  # it adds them itself


class FloatLayer(KeptLayer):
    """A layer that stays in float. Each of its results comes with an inactive grid."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_gradient = Untracked({})  # by site, once a backward pass has asked

    def result_specs(self, site: int) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(*result) for result in self.sites[site].attrs["results"]]

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        operands = self._arguments(signals, site)
        function = functools.partial(self._results, site, mode is Mode.TRAINING)
        # kqat's own backward passes can do with an estimate. The user's get the layer as it is.
        if mode not in (Mode.TRAINING, Mode.DEPLOYED) and compat.is_taping():
            known = self._has_gradient.value
            if site not in known:
                known[site] = has_gradient(function, operands)
            if not known[site]:
                function = functools.partial(with_estimated_gradient, function)
        return [Signal(values, no_grid()) for values in function(operands)]

    def _results(self, site: int, training: bool, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with nullcontext() if training else compat.in_float32(self.layer):
            results = self.run(operands, site, training)
        dtypes = [dtype for _, dtype in self.sites[site].attrs["results"]]
        pairs = zip(tf.nest.flatten(results), dtypes, strict=True)
        return [tf.cast(values, dtype) for values, dtype in pairs]


class QuantizedPart(FloatLayer):
    """A model that was quantized on its own, and runs as it is inside a larger one."""

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        results = self.run(self._arguments(signals, site), site, mode is Mode.TRAINING)
        return [Signal(values, no_grid()) for values in tf.nest.flatten(results)]
