"""Reading a quantized Keras model as one flat list of layer calls.

The list looks through nested quantized models and recurrent loops, and joins each shared grid to
the call before it. `replay.Replay` runs it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.ir import Names, Op
from kqat.layers.activation_grid import ActivationGrid, apply_epilogue
from kqat.layers.base import Mode, QuantizedLayer, Signal, values_of
from kqat.layers.float_operator import FloatOperator
from kqat.layers.float_recurrence import FloatRecurrence
from kqat.layers.kept import QuantizedPart, fill
from kqat.layers.recurrence import Recurrence
from kqat.layers.site import Site

Key = int  # stands for one of the model's symbolic tensors


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a layer, together with the shared grid that follows it, if one does.

    Attributes:
        layer: The `QuantizedLayer`.
        site_index: Which of the layer's sites this call is.
        inputs: The key of each tensor that it takes.
        outputs: The key of each of its results.
        shared_grid: The `ActivationGrid` that rounds its result as a layer of its own, or None.
        prefix: The path of the part that holds the layer, in a model of several parts.
        loop: The `Recurrence` that runs it a step at a time, or None. A loop's own call has itself.
    """

    layer: Any
    site_index: int
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    shared_grid: Any = None
    prefix: str = ""
    loop: Any = None

    @property
    def site(self) -> Site:
        """The description of what this call computes."""
        return self.layer.sites[self.site_index]

    @property
    def op(self) -> Op:
        """The operator's entry in `ir.ops`."""
        return self.site.record

    @property
    def name(self) -> str:
        """The call's name in reports, such as "encoder/dense#2" for a layer's second call."""
        suffix = f"#{self.site_index + 1}" if self.site_index else ""
        return self.prefix + self.layer.name + suffix

    @property
    def origin(self) -> str:
        """The name of the float model's layer, as a `Rule` gives it."""
        return next(iter(self.site.origins), self.layer.name)

    @property
    def grid(self) -> Any:
        """The `ActivationGrid` that rounds the result. None if it inherits a grid, or has none."""
        return self.shared_grid or self.layer.grid_at(self.site_index)

    @cached_property
    def reads(self) -> Sequence[Key]:
        """The keys of the inputs that the result depends on."""
        program = self.site.program
        results = program.results[:1] if self.op.only_trains else program.results
        return [self.inputs[index] for index in program.inputs_of(results)]

    def run(self, signals: Sequence[Signal], mode: Mode) -> list[Signal]:
        """Run the layer and its shared grid, from a signal for each input to one for each output.

        `mode` says what is rounded.
        """
        results = self.layer.forward_all(signals, self.site_index, mode)
        if self.shared_grid is None:
            return results
        return [apply_epilogue(self.shared_grid, results[0].values, mode)[0]]


def is_quantized(model: Any) -> bool:
    """Whether a model came from `quantize_model`, or holds a model that did.

    Args:
        model: Any object.

    Returns:
        False for a float model, and for anything that is no Keras model.
    """
    return compat.is_model(model) and any(map(_is_quantized_layer, compat.layer_tree(model)))


def is_flat_quantized(model: Any) -> bool:
    """Whether `model` is made of quantized layers, and does not just hold a model that is."""
    return compat.is_model(model) and any(map(_is_quantized_layer, model.layers))


def _is_quantized_layer(layer: compat.Layer) -> bool:
    is_float = isinstance(layer, FloatOperator | FloatRecurrence)
    return isinstance(layer, QuantizedLayer) and not is_float


class CallGraph:
    """The calls of a quantized model, or of several that were joined, as one list.

    Attributes:
        calls: The calls, in an order in which they can run.
        inputs: A key for each of the model's flat inputs.
        outputs: A key for each of its flat outputs.

    Raises:
        KqatError: The model holds a float layer or Python code around what is quantized.
    """

    def __init__(self, model: compat.Model) -> None:
        self.calls: list[LayerCall] = []
        self._keys = itertools.count()
        self._prefixes = Names()
        self._check_has_graph(model)
        self.inputs = [next(self._keys) for _ in model.inputs]
        self.outputs = self._add_model(model, self.inputs, "")

    def _add_model(self, model: compat.Model, inputs: Sequence[Key], prefix: str) -> list[Key]:
        """Append a model's calls, given its inputs' keys. Returns its outputs' keys."""
        keys = dict(zip(map(id, model.inputs), inputs, strict=True))
        nodes = list(compat.layer_calls(model))
        shared = {id(c.inputs[0]): c for c in nodes if isinstance(c.layer, ActivationGrid)}

        def keys_of(flat: Sequence[Any]) -> list[Key]:
            return [keys[id(x)] for x in values_of(flat)]

        outputs: Sequence[Any]
        for node in nodes:
            if isinstance(node.layer, ActivationGrid):
                continue  # it is part of the call before it
            if compat.is_model(node.layer):
                argument = tf.nest.map_structure(lambda x: keys[id(x)], node.argument)
                outputs, results = node.outputs, self._add_part(node.layer, argument, prefix)
            elif isinstance(node.layer, Recurrence):
                sources, outputs = keys_of(node.inputs), values_of(node.outputs)
                results = self._add_loop(node.layer, sources, prefix)
            elif _is_quantized_layer(node.layer):
                grid_node = shared.get(id(node.outputs[0]))
                sources, outputs = keys_of(node.inputs), values_of((grid_node or node).outputs)
                site, grid = node.kwargs.get("site", 0), grid_node and grid_node.layer
                new = [next(self._keys) for _ in outputs]
                results = self._add_call(LayerCall(node.layer, site, sources, new, grid, prefix))
            else:
                raise self._refusal(model, f"holds the float layer '{node.layer.name}'")
            keys.update(zip(map(id, outputs), results, strict=True))
        return [keys[id(y)] for y in model.outputs]

    def _add_loop(self, loop: Recurrence, inputs: list[Key], prefix: str) -> list[Key]:
        """Append a call that gives the previous states, and then the calls of the loop's layers."""
        previous = [next(self._keys) for _ in loop.wiring.state_shapes]
        self.calls.append(LayerCall(loop, 0, inputs, previous, prefix=prefix, loop=loop))
        slots = [*inputs, *previous]
        for inner in loop.wiring.calls:
            grid = None if inner.shared_grid is None else loop.inner[inner.shared_grid]
            sources, result = [slots[slot] for slot in inner.inputs], next(self._keys)
            layer = loop.inner[inner.layer]
            self.calls.append(LayerCall(layer, inner.site, sources, [result], grid, prefix, loop))
            slots.append(result)
        return [slots[slot] for slot in loop.wiring.results]

    def _add_call(self, call: LayerCall) -> list[Key]:
        """Append a call, or the calls inside a `QuantizedPart`. Returns the results' keys."""
        if not isinstance(call.layer, QuantizedPart):
            self.calls.append(call)
            return list(call.outputs)
        program = call.site.program
        sources = [program.source(index) for index in range(len(program.results))]
        if None in sources:
            raise KqatError(
                f"The quantized part '{call.layer.name}' is called on a constant. Quantize the "
                "model whole, from its float parts."
            )
        keys = [call.inputs[index] for index in sources if index is not None]
        (argument,) = fill(call.site.attrs["args"], keys)
        return self._add_part(call.layer.layer, argument, call.prefix)

    def _add_part(self, part: compat.Model, argument: Any, prefix: str) -> list[Key]:
        """Append the calls of a nested model. `argument` is what it is called on, as keys."""
        self._check_has_graph(part)
        ports = feeding.model_ports(part)[0]
        inputs = feeding.in_order(argument, ports, f"The call of '{part.name}'")
        return self._add_model(part, inputs, self._prefixes.claim(prefix + part.name) + "/")

    def _check_has_graph(self, model: compat.Model) -> None:
        if compat.graph_io(model) is None:
            raise self._refusal(model, "runs Python code around what is quantized")

    def _refusal(self, model: compat.Model, fault: str) -> KqatError:
        remedy = (
            "Quantize the rest with kqat.quantize_model(model, calibration_data=...), which keeps "
            "the quantized parts as they are. Or pass one of the parts alone."
        )
        if is_flat_quantized(model):
            remedy = "Call the quantized model as a whole, or add the layer to kqat.to_float(q)."
        return KqatError(f"Model '{model.name}' {fault}. {remedy}")
