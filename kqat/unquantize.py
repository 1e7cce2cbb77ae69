"""`to_float`: a quantized model's trained weights in a model that rounds nothing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat import compat, feeding
from kqat.graph import stock_forms
from kqat.graph.naming import Names
from kqat.graph.replay import Replay, Step
from kqat.layers.base import Site, Weights
from kqat.layers.linear import QuantizedLinear
from kqat.layers.passive import KeptLayer, call_from_template
from kqat.layers.plain import FloatOperator
from kqat.numerics.grid import NO_CLAMP
from kqat.numerics.program import Instruction, Program


def to_float(q: compat.Model) -> compat.Model:
    """A flat functional float model with copies of `q`'s trained weights and its layers' names.

    It is made of Keras's own layers, and of `kqat.layers.FloatOperator` where Keras has none.
    """
    replay = Replay(q)
    inputs = compat.fresh_inputs(q)
    builder = _FloatBuilder(q)
    tensors = dict(zip(replay.inputs, tf.nest.flatten(inputs), strict=True))
    for step in replay.steps:
        results = builder.add(step, [tensors[key] for key in step.inputs])
        tensors.update(zip(step.outputs, results, strict=True))
    ports = feeding.model_ports(q)[1]
    outputs = [
        builder.named(tensors[key], port) for key, port in zip(replay.outputs, ports, strict=True)
    ]
    structure = compat.ends(q).outputs  # type: ignore[union-attr]
    return compat.functional_like(q, inputs, tf.nest.pack_sequence_as(structure, outputs))


class _FloatBuilder:
    def __init__(self, q: compat.Model) -> None:
        self.keras = compat.keras_of(q)
        self._names = Names(port.layer_name for port in feeding.model_ports(q)[0])
        self._stages: dict[Any, list[Any]] = {}

    def named(self, tensor: Any, port: feeding.Port) -> Any:
        if compat.producer(tensor).name == port.layer_name:
            return tensor
        return self.keras.layers.Identity(name=self._names.claim(port.layer_name))(tensor)

    def add(self, step: Step, inputs: list[Any]) -> list[Any]:
        site, count = step.site, len(step.site.program.results)
        sources = [site.program.source(index) for index in range(count)]
        direct = [inputs[source] for source in sources if source is not None]
        is_idle = site.op == "Passthrough" or (
            site.op == "Quantize" and direct and "float" in str(direct[0].dtype)
        )
        # A head's other inputs serve only its unrounded twin.
        if is_idle and count == len(direct) == 1 and (len(inputs) == 1 or site.unrounded):
            return direct
        if isinstance(step.layer, KeptLayer):
            return self._kept(step, [self._operand(step, inputs, index) for index in range(count)])
        if isinstance(step.layer, QuantizedLinear):
            return [self._linear(step, inputs, direct)]
        name = self._claim(step)
        stock = stock_forms.operator_layer(self.keras, site, [tuple(x.shape) for x in direct], name)
        y = (
            stock(direct if len(direct) > 1 else direct[0])
            if stock
            else self._generic(step, inputs, name)
        )
        return [self._clamped(step, y)]

    def _claim(self, step: Step) -> str:
        return self._names.claim(step.layer.name)

    def _generic(self, step: Step, inputs: list[Any], name: str) -> Any:
        if step.layer not in self._stages:
            self._stages[step.layer] = [self._operator(step.layer.sites, step.layer.own, name)]
        return self._stages[step.layer][0](inputs, site=step.site_index)[0]

    def _operator(self, sites: Sequence[Site], own: Any, name: str) -> Any:
        if own is not None:
            specs, variables = zip(*own.entries, strict=True)
            values = [variable.numpy() for variable in variables]
            own = Weights.of(self.keras)(specs, values, name=own.name, trainable=own.trainable)
        return FloatOperator.of(self.keras)(sites, own=own, name=name, dtype="float32")

    def _operand(self, step: Step, inputs: list[Any], index: int) -> Any:
        program = step.site.program
        source = program.source(index)
        if source is not None:
            return inputs[source]
        shape, dtype = step.site.attrs["specs"][index - (step.site.op == "TrainingOnly")]
        site = Site(
            "Passthrough",
            dataclasses.replace(program, results=[program.results[index]]),
            tuple(shape),
            dtype,
        )
        name = self._names.claim(f"{step.layer.name}_operand")
        return self._operator([site], step.layer.own, name)(inputs)[0]

    def _kept(self, step: Step, operands: list[Any]) -> list[Any]:
        original, site = step.layer.layer, step.site
        is_new = step.layer not in self._stages
        if is_new:
            self._stages[step.layer] = [compat.unbuilt_copy(original, self._claim(step))]
        copy = self._stages[step.layer][0]
        training = None if site.follows_training else False
        results = call_from_template(
            copy, site.attrs, operands[site.op == "TrainingOnly" :], training
        )
        if is_new:
            compat.copy_state(original, copy)
        return tf.nest.flatten(results)

    def _linear(self, step: Step, inputs: list[Any], direct: list[Any]) -> Any:
        layer, site = step.layer, step.site
        has_own_relu = len(site.origins) == 1 and layer.norm is None and site.clamp == (0, None)
        y = direct[0] if direct else None
        if layer not in self._stages:
            self._stages[layer] = self._linear_stages(step, y, "relu" if has_own_relu else None)
        for stage in self._stages[layer]:
            if isinstance(stage, FloatOperator):
                y, has_own_relu = stage(inputs, site=step.site_index)[0], False
            else:
                is_norm = isinstance(stage, self.keras.layers.BatchNormalization)
                y = stage(y, training=False) if is_norm and not site.follows_training else stage(y)
        return y if has_own_relu else self._clamped(step, y)

    def _linear_stages(self, step: Step, x: Any, activation: str | None) -> list[Any]:
        layer, program = step.layer, step.site.program
        name, stages = self._claim(step), []
        is_only_norm = layer.norm and program.instructions[program.results[1]].op == "Fill"
        if not is_only_norm:
            stock = x is not None and stock_forms.linear_layer(
                layer, tuple(x.shape), name, activation
            )
            stages.append(stock or self._operator(layer.sites, layer.own, name))
        if layer.norm is not None:
            norm_name = name if is_only_norm else self._names.claim(layer.norm.name)
            stages.append(compat.last_axis_copy(layer.norm, norm_name))
            stages[-1].build(step.site.shape)
            compat.copy_state(layer.norm, stages[-1])
        return stages

    def _clamped(self, step: Step, x: Any) -> Any:
        site = step.site
        if site.clamp == NO_CLAMP:
            return x
        is_free = site.origins and self._names.is_free(site.origins[-1])
        name = self._names.claim(site.origins[-1] if is_free else f"{step.layer.name}_clamp")
        if stock := stock_forms.clamp_layer(self.keras, site.clamp, name):
            return stock(x)
        program = Program([Instruction("Input", attrs={"index": 0})], [0])
        limits = dict(zip(("low", "high"), site.clamp, strict=True))
        clamp = self._operator([Site("Clamp", program, site.shape, attrs=limits)], None, name)
        return clamp([x])[0]
