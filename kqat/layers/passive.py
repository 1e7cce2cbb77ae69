"""Layers that round nothing: the user's own layers kept as they are, losses and plumbing."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.layers.base import Mode, QuantizedLayer, Signal
from kqat.numerics.grid import Grid, no_grid

TENSOR = "__tensor__"


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    """Call arguments from a template in which `{TENSOR: index}` marks each tensor."""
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
    """With `training=None`, the layer follows whatever calls the model."""
    kwargs = fill(template["kwargs"], tensors)
    if template["takes_training"] and training is not None:
        kwargs["training"] = training
    return layer(*fill(template["args"], tensors), **kwargs)


class KeptLayer(QuantizedLayer):
    """Base of the layers that run a copy of one of the float model's layers."""

    def __init__(self, sites: Sequence[Any], layer: Any, **kwargs: Any) -> None:
        super().__init__(sites, **kwargs)
        self.layer = self.restored(layer)
        if not getattr(self.layer, "built", True):
            specs = self.sites[0].attrs["specs"]
            inputs = [self.keras.Input(batch_shape=shape, dtype=dtype) for shape, dtype in specs]
            self.run(inputs, 0, False)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "layer": self.saved(self.layer)}

    def run(self, tensors: Sequence[Any], site: int, training: bool) -> Any:
        spec = self.sites[site]
        return call_from_template(
            self.layer, spec.attrs, tensors, training and spec.follows_training
        )


class TrainingOnly(KeptLayer):
    """Dropout, noise or augmentation. Its first input is what it stands for outside training."""

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        if mode is not Mode.TRAINING or not self.sites[site].follows_training:
            return signals[0]
        values = self.run(self.operands(signals, site)[1:], site, True)
        return Signal(values, signals[0].grid)


class FloatLayer(KeptLayer):
    """A layer that stays in float, at the user's request. It returns a pair for each result."""

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        grid = tf.TensorSpec([len(Grid._fields)])
        results = self.sites[site].attrs["results"]
        return [spec for result in results for spec in (tf.TensorSpec(*result), grid)]

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        training = mode is Mode.TRAINING
        with nullcontext() if training else compat.in_float32(self.layer):
            results = self.run(self.operands(signals, site), site, training)
        dtypes = [dtype for _, dtype in self.sites[site].attrs["results"]]
        pairs = zip(tf.nest.flatten(results), dtypes, strict=True)
        return [Signal(tf.cast(values, dtype), no_grid()) for values, dtype in pairs]


class Passthrough(QuantizedLayer):
    """Names an output, takes in an input that has no grid, or lends a tied weight.

    Its first operand is its result. Any others are losses, which it adds to the model's.
    """

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        source = self.sites[site].program.source(0)
        if source is None:
            return Signal(self.operands(signals, site)[0], no_grid())
        return Signal(tf.identity(signals[source].values), signals[source].grid)

    def losses_at(self, signals: Sequence[Signal], site: int) -> list[tf.Tensor]:
        return self.operands(signals, site)[1:]
