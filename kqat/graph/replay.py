"""Running a quantized model a layer at a time, to see what passes between the layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat import compat, feeding
from kqat.errors import KqatError
from kqat.graph.node import post_order
from kqat.layers.base import Mode, QuantizedLayer, Signal, Site
from kqat.layers.grid import ActivationGrid, finish
from kqat.layers.passive import FloatLayer, Passthrough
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

    @property
    def site(self) -> Site:
        return self.layer.sites[self.site_index]

    @property
    def name(self) -> str:
        return self.layer.name + (f"#{self.site_index + 1}" if self.site_index else "")

    @property
    def grid(self) -> Any:
        return self.shared_grid or self.layer.grid_at(self.site_index)

    @property
    def reads(self) -> Sequence[Key]:
        """The inputs that the result depends on."""
        program = self.site.program
        results = program.results[:1] if isinstance(self.layer, Passthrough) else program.results
        return [self.inputs[index] for index in program.inputs_of(results)]

    def run(self, signals: Sequence[Signal], mode: Mode) -> list[Signal]:
        results = self.layer.forward_all(signals, self.site_index, mode)
        if self.shared_grid is None:
            return results
        return [finish(self.shared_grid, results[0].values, mode)[0]]


def is_quantized(model: Any) -> bool:
    """Whether `model` came from `quantize_model`, or holds a model that did."""
    return compat.is_model(model) and any(
        isinstance(part, QuantizedLayer) and not isinstance(part, FloatOperator)
        for part in compat.parts(model)
    )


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
        foreign = [
            layer.name
            for layer in model.layers
            if not isinstance(
                layer, (QuantizedLayer, ActivationGrid, compat.keras_of(model).layers.InputLayer)
            )
        ]
        if foreign or compat.ends(model) is None:
            raise KqatError(
                f"Model '{model.name}' wraps a quantized model, or adds the layers {foreign}. Pass "
                "the quantized model itself, or build the whole model in float and quantize that."
            )
        self.model = model
        self.inputs = [id(x) for x in model.inputs]
        self.outputs = [id(y) for y in model.outputs]
        self.steps = _steps(model)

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


def _steps(model: compat.Model) -> list[Step]:
    calls = list(compat.layer_calls(model))
    shared = {id(c.inputs[0]): c for c in calls if isinstance(c.layer, ActivationGrid)}
    steps = []
    for call in calls:
        if isinstance(call.layer, QuantizedLayer):
            grid_call = shared.get(id(call.outputs[0]))
            keys = ([id(x) for x in xs[::2]] for xs in (call.inputs, (grid_call or call).outputs))
            site = call.kwargs.get("site", 0)
            steps.append(Step(call.layer, site, *keys, grid_call and grid_call.layer))  # type: ignore[call-arg]
    return steps
