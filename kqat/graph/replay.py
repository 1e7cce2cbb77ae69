"""Running a quantized model a layer at a time, to see what passes between the layers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat import compat, feeding
from kqat.errors import KqatError
from kqat.graph.naming import Names
from kqat.graph.node import post_order
from kqat.layers.base import Mode, QuantizedLayer, Signal, Site
from kqat.layers.grid import ActivationGrid, finish
from kqat.layers.passive import FloatLayer, Passthrough, QuantizedPart, fill
from kqat.layers.plain import FloatOperator
from kqat.numerics.grid import no_grid

Key = int  # stands for one of the model's symbolic tensors


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a layer, together with the shared grid that follows it, if one does."""

    layer: Any
    site_index: int
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    shared_grid: Any = None
    prefix: str = ""  # the path of the part that holds the layer, in a model of several

    @property
    def site(self) -> Site:
        return self.layer.sites[self.site_index]

    @property
    def name(self) -> str:
        return (
            self.prefix + self.layer.name + (f"#{self.site_index + 1}" if self.site_index else "")
        )

    @property
    def grid(self) -> Any:
        return self.shared_grid or self.layer.grid_at(self.site_index)

    @property
    def reads(self) -> Sequence[Key]:
        """The inputs that the result depends on."""
        program = self.site.program
        passes_on = isinstance(self.layer, Passthrough) or self.site.op == "CustomGradient"
        results = program.results[:1] if passes_on else program.results
        return [self.inputs[index] for index in program.inputs_of(results)]

    def run(self, signals: Sequence[Signal], mode: Mode) -> list[Signal]:
        results = self.layer.forward_all(signals, self.site_index, mode)
        if self.shared_grid is None:
            return results
        return [finish(self.shared_grid, results[0].values, mode)[0]]


def is_quantized(model: Any) -> bool:
    """Whether `model` came from `quantize_model`, or holds a model that did."""
    return compat.is_model(model) and any(map(_is_quantized_layer, compat.parts(model)))


def is_flat_quantized(model: Any) -> bool:
    """Whether `model` is made of quantized layers, and does not just hold a model that is."""
    return compat.is_model(model) and any(map(_is_quantized_layer, model.layers))


def _is_quantized_layer(layer: compat.Layer) -> bool:
    return isinstance(layer, QuantizedLayer) and not isinstance(layer, FloatOperator)


def check_finite(model: compat.Model) -> None:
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
    def __init__(self, model: Any) -> None:
        if not compat.is_model(model):
            raise KqatError(f"Expected a quantized Keras model, but got {type(model).__name__}.")
        if not is_quantized(model):
            raise KqatError(
                f"Model '{model.name}' is not quantized. Pass what kqat.quantize_model returns."
            )
        self.model = model
        flattener = _Flattener(model)
        self.inputs, self.outputs, self.steps = flattener.inputs, flattener.outputs, flattener.steps

    def deployed_steps(self) -> list[Step]:
        """The steps that the outputs depend on. Others serve only a loss."""
        makers = {key: step for step in self.steps for key in step.outputs}

        def made(keys: Sequence[Key]) -> list[Step]:
            return [makers[key] for key in keys if key in makers]

        needed = set(post_order(made(self.outputs), lambda step: made(step.reads)))
        return [step for step in self.steps if step in needed]

    def check_deployable(self) -> None:
        check_finite(self.model)
        grids = [(step.name, step.grid) for step in self.deployed_steps() if step.grid is not None]
        unseen = [name for name, grid in grids if not grid.has_seen_data()]
        if unseen:
            others = f" and {len(unseen) - 1} more" * (len(unseen) > 1)
            raise KqatError(
                f"The ranges of layer '{unseen[0]}'{others} have never seen data. Train the model, "
                "call kqat.calibrate(q, data), or pass calibration_data to quantize_model."
            )

    def walk(
        self,
        inputs: Sequence[Any],
        mode: Mode,
        before: Callable[[Step, list[Signal]], None] | None = None,
    ) -> Iterator[tuple[Step, list[Signal], list[Signal]]]:
        """Each step with what it read and what it gave. A value is dropped after its last use."""
        values = {
            key: Signal(tf.convert_to_tensor(x), no_grid())
            for key, x in zip(self.inputs, inputs, strict=True)
        }
        uses = Counter(key for step in self.steps for key in step.inputs)
        for step in self.steps:
            signals = [values[key] for key in step.inputs]
            if before is not None:
                before(step, signals)
            results = step.run(signals, mode)
            yield step, signals, results
            values.update(zip(step.outputs, results, strict=True))
            uses.subtract(step.inputs)
            for key in step.inputs:
                if not uses[key]:
                    values.pop(key, None)

    def run(
        self,
        inputs: Sequence[Any],
        mode: Mode,
        before: Callable[[Step, list[Signal]], None] | None = None,
    ) -> list[tf.Tensor]:
        """The model's outputs, in the flat order."""
        found = dict(zip(self.inputs, inputs, strict=True))
        for step, _, results in self.walk(inputs, mode, before):
            pairs = zip(step.outputs, results, strict=True)
            found.update({key: result.values for key, result in pairs if key in self.outputs})
        return [found[key] for key in self.outputs]

    def sample_walk(self, mode: Mode) -> list[tuple[Step, list[Signal], list[Signal]]]:
        """A walk on made-up inputs, for its weights and grids."""
        ports = feeding.model_ports(self.model)[0]
        for batch in feeding.trial_batches(ports, None, ports[0].shape[0] or 1):
            try:
                return list(self.walk(batch, mode))
            except tf.errors.InvalidArgumentError as error:
                failure = error
        raise KqatError(f"Model '{self.model.name}' runs on no usual size: {failure.message}")

    @property
    def float_layers(self) -> list[str]:
        return [step.name for step in self.deployed_steps() if isinstance(step.layer, FloatLayer)]


class _Flattener:
    """The steps of a quantized model, or of several that were joined, as one list."""

    def __init__(self, model: compat.Model) -> None:
        self.steps: list[Step] = []
        self._keys = itertools.count()
        self._prefixes = Names()
        self._check_has_graph(model)
        self.inputs = [next(self._keys) for _ in model.inputs]
        self.outputs = self._add_model(model, self.inputs, "")

    def _add_model(self, model: compat.Model, inputs: Sequence[Key], prefix: str) -> list[Key]:
        keys = dict(zip(map(id, model.inputs), inputs, strict=True))
        calls = list(compat.layer_calls(model))
        shared = {id(c.inputs[0]): c for c in calls if isinstance(c.layer, ActivationGrid)}
        for call in calls:
            if isinstance(call.layer, ActivationGrid):
                continue  # it is part of the step before it
            if compat.is_model(call.layer):
                argument = tf.nest.map_structure(lambda x: keys[id(x)], call.argument)
                outputs, results = call.outputs, self._add_part(call.layer, argument, prefix)
            elif isinstance(call.layer, QuantizedLayer) and not isinstance(
                call.layer, FloatOperator
            ):
                grid_call = shared.get(id(call.outputs[0]))
                outputs = (grid_call or call).outputs[::2]
                step = Step(
                    call.layer,
                    call.kwargs.get("site", 0),
                    [keys[id(x)] for x in call.inputs[::2]],
                    [next(self._keys) for _ in outputs],
                    grid_call and grid_call.layer,
                    prefix,
                )
                results = self._add_step(step)
            else:
                raise self._refusal(model, f"holds the float layer '{call.layer.name}'")
            keys.update(zip(map(id, outputs), results, strict=True))
        return [keys[id(y)] for y in model.outputs]

    def _add_step(self, step: Step) -> list[Key]:
        if not isinstance(step.layer, QuantizedPart):
            self.steps.append(step)
            return list(step.outputs)
        program = step.site.program
        sources = [program.source(index) for index in range(len(program.results))]
        if None in sources:
            raise KqatError(
                f"The quantized part '{step.layer.name}' is called on a constant. Quantize the "
                "model whole, from its float parts."
            )
        (argument,) = fill(
            step.site.attrs["args"], [step.inputs[i] for i in sources if i is not None]
        )
        return self._add_part(step.layer.layer, argument, step.prefix)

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
