"""Running a quantized model a layer at a time, to see what passes between the layers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.errors import KqatError
from kqat.core.numerics.grid import no_grid
from kqat.ir.names import Names
from kqat.ir.node import post_order
from kqat.ir.ops import Op
from kqat.layers.activation_grid import ActivationGrid, finish
from kqat.layers.base import Mode, QuantizedLayer, Signal, Site, values_of
from kqat.layers.decided_input import DecidedInput
from kqat.layers.float_operator import FloatOperator
from kqat.layers.float_recurrence import FloatRecurrence
from kqat.layers.kept import FloatLayer, QuantizedPart, fill
from kqat.layers.recurrence import Recurrence

Key = int  # stands for one of the model's symbolic tensors


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a layer, together with the shared grid that follows it, if one does."""

    layer: Any
    site_index: int
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    shared_grid: Any = None
    prefix: str = ""  # the path of the part that holds the layer, in a model of several
    loop: Any = None  # the `Recurrence` that runs it a step at a time

    @property
    def site(self) -> Site:
        return self.layer.sites[self.site_index]

    @property
    def op(self) -> Op:
        return self.site.record

    @property
    def name(self) -> str:
        return (
            self.prefix + self.layer.name + (f"#{self.site_index + 1}" if self.site_index else "")
        )

    @property
    def origin(self) -> str:
        """The name of the float model's layer, as a `Rule` gives it."""
        return next(iter(self.site.origins), self.layer.name)

    @property
    def grid(self) -> Any:
        """The `ActivationGrid` that rounds its result, if it does not just inherit a grid."""
        return self.shared_grid or self.layer.grid_at(self.site_index)

    @property
    def reads(self) -> Sequence[Key]:
        """The inputs that the result depends on."""
        program = self.site.program
        results = program.results[:1] if self.op.passes_on else program.results
        return [self.inputs[index] for index in program.inputs_of(results)]

    def run(self, signals: Sequence[Signal], mode: Mode) -> list[Signal]:
        results = self.layer.forward_all(signals, self.site_index, mode)
        if self.shared_grid is None:
            return results
        return [finish(self.shared_grid, results[0].values, mode)[0]]


def is_quantized(model: Any) -> bool:
    """Whether a model came from `quantize_model`, or holds a model that did.

    Args:
        model: Any object.

    Returns:
        False for a float model, and for anything that is no Keras model.
    """
    return compat.is_model(model) and any(map(_is_quantized_layer, compat.parts(model)))


def is_flat_quantized(model: Any) -> bool:
    """Whether `model` is made of quantized layers, and does not just hold a model that is."""
    return compat.is_model(model) and any(map(_is_quantized_layer, model.layers))


def _is_quantized_layer(layer: compat.Layer) -> bool:
    return isinstance(layer, QuantizedLayer) and not isinstance(
        layer, FloatOperator | FloatRecurrence
    )


def check_finite(model: compat.Model) -> None:
    """Refuse a model with NaN or infinite weights."""
    for facts in compat.weight_facts(model):
        values = facts.variable.numpy()
        is_range = isinstance(facts.owner, ActivationGrid)
        if values.dtype.kind == "f" and not is_range and not np.isfinite(values).all():
            holders = (x for x in model.layers if any(p is facts.owner for p in compat.parts(x)))
            raise KqatError(
                f"The weight '{facts.name}' of layer '{next(holders, model).name}' holds NaN or "
                "infinite values. Load a checkpoint from before training diverged."
            )


class Replay:
    """A quantized model as a list of calls, which can be run one at a time and in any mode.

    Attributes:
        model: The Keras model.
        inputs: A key for each of its inputs, in the flat order.
        outputs: Likewise for its outputs.
        calls: Those of its layers and of the parts inside it, in an order in which they can run.
    """

    def __init__(self, model: Any) -> None:
        if not compat.is_model(model):
            raise KqatError(f"Expected a quantized Keras model, but got {type(model).__name__}.")
        if not is_quantized(model):
            raise KqatError(
                f"Model '{model.name}' is not quantized. Pass what kqat.quantize_model returns."
            )
        self.model = model
        flattener = _Flattener(model)
        self.inputs, self.outputs = flattener.inputs, flattener.outputs
        # The calls that round the inputs go first, as they give a file's inputs their types.
        self.calls = sorted(flattener.calls, key=lambda call: not self._rounds_input(call))

    def _rounds_input(self, call: LayerCall) -> bool:
        return call.site.op == "Quantize" and set(call.inputs) <= set(self.inputs)

    def deployed_calls(self) -> list[LayerCall]:
        """The calls that the outputs depend on. Others serve only a loss."""
        makers = {key: call for call in self.calls for key in call.outputs}

        def made(keys: Sequence[Key]) -> list[LayerCall]:
            return [makers[key] for key in keys if key in makers]

        needed = set(post_order(made(self.outputs), lambda call: made(call.reads)))
        return [call for call in self.calls if call in needed]

    def inner_calls(self, loop: LayerCall) -> list[LayerCall]:
        """Those that a loop's first call is followed by."""
        start = self.calls.index(loop) + 1
        return self.calls[start : start + len(loop.layer.wiring.calls)]

    def slots_of(self, loop: LayerCall) -> list[Key]:
        """The key of each slot of a loop's wiring."""
        return [*loop.inputs, *loop.outputs, *(call.outputs[0] for call in self.inner_calls(loop))]

    def check_deployable(self) -> None:
        """Refuse a model that has diverged, or whose ranges have not seen data."""
        check_finite(self.model)
        grids = [(call.name, call.grid) for call in self.deployed_calls() if call.grid is not None]
        unseen = [name for name, grid in grids if not grid.has_seen_data()]
        if unseen:
            others = f" and {len(unseen) - 1} more" if len(unseen) > 1 else ""
            raise KqatError(
                f"The ranges of layer '{unseen[0]}'{others} have never seen data. Train the model, "
                "call kqat.calibrate(q, data), or pass calibration_data to quantize_model."
            )

    def walk(
        self,
        inputs: Sequence[Any],
        mode: Mode,
        before: Callable[[LayerCall, list[Signal]], None] | None = None,
        exact_kernels: bool = False,
    ) -> Iterator[tuple[LayerCall, list[Signal], list[Signal]]]:
        """Each call with what it read and what it gave. A value is dropped after its last use.

        With `exact_kernels`, the layers that have one round nothing, whatever the mode.
        """
        values = {
            key: Signal(tf.convert_to_tensor(x), no_grid())
            for key, x in zip(self.inputs, inputs, strict=True)
        }
        uses = Counter(key for call in self.calls for key in call.inputs)
        for call in self.calls:
            signals = [values[key] for key in call.inputs]
            if before is not None:
                before(call, signals)
            is_exact = exact_kernels and call.site.op == "Linear"
            results = call.run(signals, Mode.FLOAT if is_exact else mode)
            yield call, signals, results
            values.update(zip(call.outputs, results, strict=True))
            uses.subtract(call.inputs)
            for key in call.inputs:
                if not uses[key]:
                    values.pop(key, None)

    def run(
        self,
        inputs: Sequence[Any],
        mode: Mode,
        before: Callable[[LayerCall, list[Signal]], None] | None = None,
    ) -> list[tf.Tensor]:
        """The model's outputs, in the flat order."""
        found = dict(zip(self.inputs, inputs, strict=True))
        for call, _, results in self.walk(inputs, mode, before):
            pairs = zip(call.outputs, results, strict=True)
            found.update({key: result.values for key, result in pairs if key in self.outputs})
        return [found[key] for key in self.outputs]

    def sample_walk(self, mode: Mode) -> list[tuple[LayerCall, list[Signal], list[Signal]]]:
        """A walk on made-up inputs, for its weights and grids."""
        ports = feeding.model_ports(self.model)[0]
        for batch in feeding.trial_batches(ports, None, ports[0].shape[0] or 1):
            try:
                return list(self.walk(batch, mode))
            except tf.errors.InvalidArgumentError as error:
                failure = error
        raise KqatError(f"Model '{self.model.name}' runs on no usual size: {failure.message}")

    @property
    def stateful_layers(self) -> list[Recurrence]:
        return [c.layer for c in self.calls if c.layer is c.loop and c.layer.stateful]

    @contextmanager
    def carrying_states(self) -> Iterator[None]:
        """Let each walk go on from the last one's states. The model's own stay as they are."""
        try:
            for layer in self.stateful_layers:
                layer.carried.value = {}
            yield
        finally:
            for layer in self.stateful_layers:
                layer.carried.value = None

    @contextmanager
    def keeping_weights(self, kept: dict[Any, Any]) -> Iterator[None]:
        """Fold each kernel once for all the walks that share `kept`. No weight may change."""
        layers = [call.layer for call in self.calls if call.site.op == "Linear" and not call.loop]
        try:
            for layer in layers:
                layer.kept_weights.value = kept.setdefault(layer, {})
            yield
        finally:
            for layer in layers:
                layer.kept_weights.value = None

    @property
    def float_inputs(self) -> list[str]:
        """The names of the real-valued inputs that a float layer reads as they are."""
        origins = dict(zip(self.inputs, self.inputs, strict=True))
        rounded, read = set(), set()
        for call in self.deployed_calls():
            sources = [origins[key] for key in call.reads if key in origins]
            if sources and (call.site.only_observes or call.op.passes_on):
                origins[call.outputs[0]] = sources[0]
            if call.site.op == "Quantize":
                rounded.update(sources)
            if isinstance(call.layer, FloatLayer):
                read.update(sources)
        ports = zip(self.inputs, feeding.model_ports(self.model)[0], strict=True)
        return [port.name for key, port in ports if port.is_float and key in read & rounded]

    @property
    def needs_float_ports(self) -> bool:
        """Whether integer inputs or outputs would lose the answers, or change a decision."""
        return any(
            call.site.attrs.get("needs_floats")
            or (isinstance(call.layer, DecidedInput) and call.layer.changes_decisions(call.grid))
            for call in self.calls
        )

    @property
    def target(self) -> str | None:
        """The device that the model was quantized for."""
        return next((call.site.target for call in self.calls if call.site.target), None)

    @property
    def float_layers(self) -> list[str]:
        return [call.name for call in self.deployed_calls() if isinstance(call.layer, FloatLayer)]


class _Flattener:
    """The calls of a quantized model, or of several that were joined, as one list."""

    def __init__(self, model: compat.Model) -> None:
        self.calls: list[LayerCall] = []
        self._keys = itertools.count()
        self._prefixes = Names()
        self._check_has_graph(model)
        self.inputs = [next(self._keys) for _ in model.inputs]
        self.outputs = self._add_model(model, self.inputs, "")

    def _add_model(self, model: compat.Model, inputs: Sequence[Key], prefix: str) -> list[Key]:
        keys = dict(zip(map(id, model.inputs), inputs, strict=True))
        nodes = list(compat.layer_calls(model))
        shared = {id(c.inputs[0]): c for c in nodes if isinstance(c.layer, ActivationGrid)}
        outputs: Sequence[Any]
        for node in nodes:
            if isinstance(node.layer, ActivationGrid):
                continue  # it is part of the call before it
            if compat.is_model(node.layer):
                argument = tf.nest.map_structure(lambda x: keys[id(x)], node.argument)
                outputs, results = node.outputs, self._add_part(node.layer, argument, prefix)
            elif isinstance(node.layer, Recurrence):
                outputs = values_of(node.outputs)
                results = self._add_loop(
                    node.layer, [keys[id(x)] for x in values_of(node.inputs)], prefix
                )
            elif _is_quantized_layer(node.layer):
                grid_node = shared.get(id(node.outputs[0]))
                outputs = values_of((grid_node or node).outputs)
                call = LayerCall(
                    node.layer,
                    node.kwargs.get("site", 0),
                    [keys[id(x)] for x in values_of(node.inputs)],
                    [next(self._keys) for _ in outputs],
                    grid_node and grid_node.layer,
                    prefix,
                )
                results = self._add_call(call)
            else:
                raise self._refusal(model, f"holds the float layer '{node.layer.name}'")
            keys.update(zip(map(id, outputs), results, strict=True))
        return [keys[id(y)] for y in model.outputs]

    def _add_loop(self, loop: Recurrence, inputs: list[Key], prefix: str) -> list[Key]:
        """One call gives the previous states, and the loop's layers then run on all the frames."""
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
        (argument,) = fill(
            call.site.attrs["args"], [call.inputs[i] for i in sources if i is not None]
        )
        return self._add_part(call.layer.layer, argument, call.prefix)

    def _add_part(self, part: compat.Model, argument: Any, prefix: str) -> list[Key]:
        self._check_has_graph(part)
        inputs = feeding.in_order(
            argument, feeding.model_ports(part)[0], f"The call of '{part.name}'"
        )
        return self._add_model(part, inputs, self._prefixes.claim(prefix + part.name) + "/")

    def _check_has_graph(self, model: compat.Model) -> None:
        if compat.ends(model) is None:
            raise self._refusal(model, "runs Python code around what is quantized")

    def _refusal(self, model: compat.Model, fault: str) -> KqatError:
        remedy = (
            "Quantize the rest with kqat.quantize_model(model, calibration_data=...), which keeps "
            "the quantized parts as they are. Or pass one of the parts alone."
        )
        if is_flat_quantized(model):
            remedy = "Call the quantized model as a whole, or add the layer to kqat.to_float(q)."
        return KqatError(f"Model '{model.name}' {fault}. {remedy}")
