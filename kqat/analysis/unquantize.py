"""`kqat.to_float`: copies a quantized model's trained weights into a model that rounds nothing.

It goes through the model a call at a time. A call becomes a stock Keras layer if
`keras_equivalents.py` has one, and otherwise one of kqat's float layers, which run the same
operator without grids.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat.analysis import keras_equivalents
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.numerics.grid import NO_CLAMP
from kqat.ir import Instruction, Names, Program
from kqat.layers import (
    FloatOperator,
    FloatRecurrence,
    LayerCall,
    QuantizedLayer,
    QuantizedLinear,
    Replay,
    Site,
)
from kqat.layers.kept import KeptLayer, call_from_template
from kqat.layers.loop_wiring import InnerCall
from kqat.layers.versioned import Weights, name_variables


def to_float(q: compat.Model) -> compat.Model:
    """Copy a quantized model's trained weights into a model that rounds nothing.

    Args:
        q: A quantized model, or several that were joined.

    Returns:
        A flat functional model with the same names for its layers. It is made of Keras's own
        layers, and of `kqat.layers.FloatOperator` where Keras has none.
    """
    replay = Replay(q)
    inputs = compat.fresh_inputs(compat.graph_io(q).inputs)  # type: ignore[union-attr]
    builder = _FloatBuilder(q)
    tensors = dict(zip(replay.inputs, tf.nest.flatten(inputs), strict=True))
    for call in replay.calls:
        if call.loop is None:
            results = builder.add(call, [tensors[key] for key in call.inputs])
            tensors.update(zip(call.outputs, results, strict=True))
        elif call.loop is call.layer:
            results = builder.loop(call, [tensors[key] for key in call.inputs])
            slots = replay.slots_of(call)
            keys = (slots[slot] for slot in call.layer.wiring.results)
            tensors.update(zip(keys, results, strict=True))
    ports = feeding.model_ports(q)[1]
    outputs = list(map(builder.named, (tensors[key] for key in replay.outputs), ports))
    structure = compat.graph_io(q).outputs  # type: ignore[union-attr]
    model = compat.functional_like(q, inputs, tf.nest.pack_sequence_as(structure, outputs))
    name_variables([layer for layer in model.layers if isinstance(layer, QuantizedLayer)], {})
    return model


class _FloatBuilder:
    """Makes the float layers for each call. A layer that is called again reuses its own."""

    def __init__(self, q: compat.Model) -> None:
        self.keras = compat.keras_of(q)
        self._names = Names(port.layer_name for port in feeding.model_ports(q)[0])
        self._stages: dict[Any, list[Any]] = {}

    def named(self, tensor: Any, port: feeding.Port) -> Any:
        """Give an output the name of its port, with an Identity layer if it has another."""
        if compat.producer(tensor).name == port.layer_name:
            return tensor
        return self.keras.layers.Identity(name=self._names.claim(port.layer_name))(tensor)

    def add(self, call: LayerCall, inputs: list[Any]) -> list[Any]:
        """Add the float form of a call on these Keras tensors, and return its results."""
        site, count = call.site, len(call.site.program.results)
        sources = [site.program.source(index) for index in range(count)]
        direct = [inputs[source] for source in sources if source is not None]
        only_rounds = site.op == "Quantize" and direct and "float" in str(direct[0].dtype)
        is_idle = site.op == "Passthrough" or only_rounds
        # A head's other inputs serve only its unrounded twin.
        if is_idle and count == len(direct) == 1 and (len(inputs) == 1 or site.unrounded):
            return direct
        if isinstance(call.layer, KeptLayer):
            return self._kept(call, [self._operand(call, inputs, index) for index in range(count)])
        if isinstance(call.layer, QuantizedLinear):
            return [self._linear(call, inputs, direct)]
        name, shapes = self._claim(call), [tuple(x.shape) for x in direct]
        if stock := keras_equivalents.operator_layer(self.keras, site, shapes, name):
            return [self._clamped(call, stock(direct if len(direct) > 1 else direct[0]))]
        return [self._clamped(call, self._generic(call, inputs, name))]

    def loop(self, call: LayerCall, inputs: list[Any]) -> list[Any]:
        """Add the float form of a recurrent layer and its inner calls, and return its results."""
        original = call.layer
        used = list(dict.fromkeys(inner.layer for inner in original.wiring.calls))
        layers = [original.inner[index] for index in used]
        calls = [InnerCall(used.index(x.layer), x.site, x.inputs) for x in original.wiring.calls]
        return FloatRecurrence.of(self.keras)(
            original.sites,
            [self._operator(x.sites, x.own, self._names.claim(x.name)) for x in layers],
            dataclasses.replace(original.wiring, calls=calls),
            own=self._copied(original.own),
            name=self._claim(call),
            dtype="float32",
        )(inputs)

    def _claim(self, call: LayerCall) -> str:
        return self._names.claim(call.layer.name)

    def _generic(self, call: LayerCall, inputs: list[Any], name: str) -> Any:
        """Run a call as a `FloatOperator`, which also takes over copies of the layer's metrics."""
        if call.layer not in self._stages:
            layer = self._operator(call.layer.sites, call.layer.own, name)
            metrics = compat.Copier(call.layer)(compat.held_metrics(call.layer))
            compat.held_metrics(layer).extend(metrics)
            self._stages[call.layer] = [layer]
        return self._stages[call.layer][0](inputs, site=call.site_index)[0]

    def _operator(self, sites: Sequence[Site], own: Any, name: str) -> Any:
        """A `FloatOperator` for these sites, with a copy of the weights `own` if there are any."""
        own = self._copied(own)
        return FloatOperator.of(self.keras)(sites, own=own, name=name, dtype="float32")

    def _copied(self, own: Any) -> Any:
        if own is None:
            return None
        specs, variables = zip(*own.entries, strict=True)
        values = [variable.numpy() for variable in variables]
        return Weights.of(self.keras)(specs, values, name=own.name, trainable=own.trainable)

    def _operand(self, call: LayerCall, inputs: list[Any], index: int) -> Any:
        """One operand of a kept layer: an input, or else a new layer that computes it."""
        program = call.site.program
        source = program.source(index)
        if source is not None:
            return inputs[source]
        shape, dtype = call.site.attrs["specs"][index - call.layer.first_argument]
        only_this = dataclasses.replace(program, results=[program.results[index]])
        site = Site("Passthrough", only_this, tuple(shape), dtype)
        name = self._names.claim(f"{call.layer.name}_operand")
        return self._operator([site], call.layer.own, name)(inputs)[0]

    def _kept(self, call: LayerCall, operands: list[Any]) -> list[Any]:
        """Call a copy of a Keras layer that the quantized model keeps as it was."""
        original, site = call.layer.layer, call.site
        is_new = call.layer not in self._stages
        if is_new:
            self._stages[call.layer] = [compat.unbuilt_copy(original, self._claim(call))]
        copy = self._stages[call.layer][0]
        training = None if site.follows_training else False
        arguments = operands[call.layer.first_argument :]
        results = call_from_template(copy, site.attrs, arguments, training)
        if is_new:
            compat.copy_state(original, copy)
        return tf.nest.flatten(results)

    def _linear(self, call: LayerCall, inputs: list[Any], direct: list[Any]) -> Any:
        """Undo a fusion: add the layer with the kernel, its batch normalization and its clamp.

        `direct` has the operands that are other layers' results.
        """
        layer, site = call.layer, call.site
        has_own_relu = len(site.origins) == 1 and layer.norm is None and site.clamp == (0, None)
        y = direct[0] if direct else None
        if layer not in self._stages:
            self._stages[layer] = self._linear_stages(call, y, "relu" if has_own_relu else None)
        for stage in self._stages[layer]:
            if isinstance(stage, FloatOperator):
                y, has_own_relu = stage(inputs, site=call.site_index)[0], False
            else:
                is_norm = isinstance(stage, self.keras.layers.BatchNormalization)
                y = stage(y, training=False) if is_norm and not site.follows_training else stage(y)
        return y if has_own_relu else self._clamped(call, y)

    def _linear_stages(self, call: LayerCall, x: Any, activation: str | None) -> list[Any]:
        """Make the layers that `_linear` calls in turn. A lone normalization gets no kernel."""
        layer, program = call.layer, call.site.program
        name, stages = self._claim(call), []
        is_only_norm = layer.norm and program.instructions[program.results[1]].op == "Fill"
        if not is_only_norm:
            shape = None if x is None else tuple(x.shape)
            stock = shape and keras_equivalents.linear_layer(layer, shape, name, activation)
            stages.append(stock or self._operator(layer.sites, layer.own, name))
        if layer.norm is not None:
            norm_name = name if is_only_norm else self._names.claim(layer.norm.name)
            stages.append(compat.last_axis_copy(layer.norm, norm_name))
            stages[-1].build(call.site.shape)
            compat.copy_state(layer.norm, stages[-1])
        return stages

    def _clamped(self, call: LayerCall, x: Any) -> Any:
        """Apply the call's fused clamp to `x`, under its name in the float model if possible."""
        site = call.site
        if site.clamp == NO_CLAMP:
            return x
        is_free = site.origins and self._names.is_free(site.origins[-1])
        name = self._names.claim(site.origins[-1] if is_free else f"{call.layer.name}_clamp")
        if stock := keras_equivalents.clamp_layer(self.keras, site.clamp, name):
            return stock(x)
        program = Program([Instruction("Input", attrs={"index": 0})], [0])
        limits = dict(zip(("low", "high"), site.clamp, strict=True))
        clamp = self._operator([Site("Clamp", program, site.shape, attrs=limits)], None, name)
        return clamp([x])[0]
