"""Running a quantized model a layer at a time, to see what passes between the layers.

Calibration, analysis, the search and every export read a model through `Replay`. It calls the
layers directly and not through Keras, so it can use any `Mode`, and it adds no losses or metrics.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.core.numerics.grid import no_grid
from kqat.core.targets import CPU
from kqat.ir import post_order
from kqat.layers.activation_grid import ActivationGrid
from kqat.layers.base import Mode, Signal
from kqat.layers.decided_input import DecidedInput
from kqat.layers.kept import FloatLayer
from kqat.layers.layer_calls import CallGraph, Key, LayerCall, is_quantized
from kqat.layers.recurrence import Recurrence
from kqat.layers.versioned import Untracked

Hook = Callable[[LayerCall, list[Signal]], None]  # sees a call and its inputs before it runs
Visit = tuple[LayerCall, list[Signal], list[Signal]]  # a call, its inputs and its results


def check_finite(model: compat.Model) -> None:
    """Check that a Keras model, float or quantized, has not diverged.

    Raises:
        KqatError: A weight holds NaN or infinity. Ranges are not checked.
    """
    for facts in compat.describe_weights(model):
        values = facts.variable.numpy()
        is_range = isinstance(facts.owner, ActivationGrid)
        if values.dtype.kind == "f" and not is_range and not np.isfinite(values).all():
            holders = (x for x in model.layers if id(facts.owner) in map(id, compat.layer_tree(x)))
            raise KqatError(
                f"The weight '{facts.name}' of layer '{next(holders, model).name}' holds NaN or "
                "infinite values. Load a checkpoint from before training diverged."
            )


class Replay:
    """A quantized model as a list of calls, which can be run one at a time and in any mode.

    Attributes:
        model: The Keras model.
        inputs: A key for each of its inputs, in the flat order.
        outputs: A key for each of its outputs, in the flat order.
        calls: The calls of its layers and of the parts inside it, in an order in which they can
            run.
        producers: By key, the call that gives each tensor. The model's inputs have none.

    Raises:
        KqatError: The model is not quantized, or not all of it is.
    """

    def __init__(self, model: Any) -> None:
        if not compat.is_model(model):
            raise KqatError(f"Expected a quantized Keras model, but got {type(model).__name__}.")
        if not is_quantized(model):
            raise KqatError(
                f"Model '{model.name}' is not quantized. Pass what kqat.quantize_model returns."
            )
        self.model = model
        graph = CallGraph(model)
        self.inputs, self.outputs = graph.inputs, graph.outputs
        # The calls that round the inputs go first, as they give a file's inputs their types.
        self.calls = sorted(graph.calls, key=lambda call: not self.rounds_input(call))
        self.producers = {key: call for call in self.calls for key in call.outputs}

    @property
    def input_ports(self) -> list[feeding.Port]:
        """The name, the shape and the type of each input, in the flat order."""
        fills = {x.inputs[0] for x in self.calls if x.site.attrs.get("takes_nan")}
        pairs = zip(feeding.model_ports(self.model)[0], self.inputs, strict=True)
        return [replace(port, takes_nan=key in fills) for port, key in pairs]

    @property
    def sample_shapes(self) -> list[compat.Shape] | None:
        """The shape of each input that the model was converted on, if it leaves any size open."""
        found = (x.site.sample_shapes for x in self.calls if x.site.sample_shapes and not x.prefix)
        return [tuple(shape) for shape in next(found, ())] or None

    def rounds_input(self, call: LayerCall) -> bool:
        """Whether the call only rounds one of the model's inputs."""
        return call.site.op == "Quantize" and set(call.inputs) <= set(self.inputs)

    def deployed_calls(self) -> list[LayerCall]:
        """List the calls that the outputs depend on. The others serve only a loss or a metric."""

        def producers_of(keys: Sequence[Key]) -> list[LayerCall]:
            return [self.producers[key] for key in keys if key in self.producers]

        needed = set(post_order(producers_of(self.outputs), lambda call: producers_of(call.reads)))
        return [call for call in self.calls if call in needed]

    def inner_calls(self, loop: LayerCall) -> list[LayerCall]:
        """List the calls of the layers inside a loop, given the loop's own call."""
        start = self.calls.index(loop) + 1
        return self.calls[start : start + len(loop.layer.wiring.calls)]

    def slots_of(self, loop: LayerCall) -> list[Key]:
        """List the key of each slot of a loop's wiring, given the loop's own call."""
        return [*loop.inputs, *loop.outputs, *(call.outputs[0] for call in self.inner_calls(loop))]

    @property
    def has_ranges(self) -> bool:
        """Whether any activation has a range to calibrate. None has if all layers are dynamic."""
        return any(call.grid is not None for call in self.calls)

    def check_deployable(self) -> None:
        """Check that the model can be exported.

        Raises:
            KqatError: It has diverged, or one of its ranges has never seen data.
        """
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
        inputs: Sequence,
        mode: Mode,
        before: Hook | None = None,
        exact_kernels: bool = False,
        until: LayerCall | None = None,
    ) -> Iterator[Visit]:
        """Run the calls in turn on one batch. Each tensor is released after its last use.

        Args:
            inputs: An array or a tensor for each of the model's flat inputs.
            mode: What is rounded.
            before: Is called before each call runs, and may for example change its layer's weights.
            exact_kernels: Whether the layers that have a kernel round nothing, whatever the mode.
            until: The call at which the walk ends. It is yielded with no results, and is not run.

        Yields:
            Each call, the signals that it read, and the list of its results. Later calls read from
            that list, so the caller may replace a result in it.
        """
        live = _LiveTensors(self, inputs)
        for call in self.calls:
            signals = live.read(call)
            if before is not None:
                before(call, signals)
            if call is until:
                yield call, signals, []
                return
            is_exact = exact_kernels and call.site.op == "Linear"
            results = call.run(signals, Mode.FLOAT if is_exact else mode)
            yield call, signals, results
            live.write(call, results)

    def walk_with_stops(
        self, stops: Sequence[LayerCall], inputs: Sequence, mode: Mode
    ) -> Iterator[Mapping[Key, Signal]]:
        """Walk as `walk` does. Before each of `stops`, yield the tensors yet to be read."""
        live, wanted = _LiveTensors(self, inputs), set(stops)
        for call in self.calls:
            if call in wanted:
                yield live.values
            live.write(call, call.run(live.read(call), mode))

    def run(
        self,
        inputs: Sequence[Any],
        mode: Mode,
        before: Hook | None = None,
        wanted: Sequence[Key] = (),
    ) -> list[tf.Tensor]:
        """Compute the tensors `wanted` for one batch, or by default the model's flat outputs.

        The other arguments are those of `walk`.
        """
        found, wanted = dict(zip(self.inputs, inputs, strict=True)), wanted or self.outputs
        for call, _, results in self.walk(inputs, mode, before):
            pairs = zip(call.outputs, results, strict=True)
            found.update({key: result.values for key, result in pairs if key in wanted})
        return [found[key] for key in wanted]

    def sample_walk(self, mode: Mode) -> list[Visit]:
        """Do a whole `walk` on made-up inputs, for a caller that needs only weights and grids.

        Raises:
            KqatError: The model has open dimensions, and runs on none of the sizes that were tried.
        """
        ports = self.input_ports
        for batch in feeding.random_batches(ports, self.sample_shapes, ports[0].shape[0] or 1):
            try:
                return list(self.walk(batch, mode))
            except tf.errors.InvalidArgumentError as error:
                failure = error
        raise KqatError(f"Model '{self.model.name}' runs on no usual size: {failure.message}")

    @property
    def stateful_layers(self) -> list[Recurrence]:
        """The recurrent layers that keep their states from one batch to the next."""
        return [c.layer for c in self.calls if c.layer is c.loop and c.layer.stateful]

    def carrying_states(self) -> AbstractContextManager[None]:
        """Inside a `with` block, let each walk go on from the last one's recurrent states.

        The model's own state variables stay as they are.
        """
        return _with_caches({layer.carried: {} for layer in self.stateful_layers})

    def caching_weights(self, kept: dict[Any, Any]) -> AbstractContextManager[None]:
        """Inside a `with` block, fold and round each kernel only once for all the walks.

        Args:
            kept: The cache, which is empty at first. Several blocks may share it, as long as no
                weight changes.
        """
        layers = [call.layer for call in self.calls if call.site.op == "Linear" and not call.loop]
        return _with_caches({layer.cached_weights: kept.setdefault(layer, {}) for layer in layers})

    @property
    def float_inputs(self) -> list[str]:
        """The names of the real-valued inputs that a float layer reads as they are."""
        origins = dict(zip(self.inputs, self.inputs, strict=True))
        rounded, read = set(), set()
        for call in self.deployed_calls():
            sources = [origins[key] for key in call.reads if key in origins]
            if sources and (call.site.only_observes or call.op.only_trains):
                origins[call.outputs[0]] = sources[0]
            if call.site.op == "Quantize":
                rounded.update(sources)
            if isinstance(call.layer, FloatLayer):
                read.update(sources)
        ports = zip(self.inputs, self.input_ports, strict=True)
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
        """The device that the model was quantized for, or None if none was named."""
        implied = CPU if any(call.site.is_float for call in self.calls) else None
        return next((call.site.target for call in self.calls if call.site.target), implied)

    @property
    def float_layers(self) -> list[str]:
        """The names of the deployed calls that stay in float."""
        return [call.name for call in self.deployed_calls() if isinstance(call.layer, FloatLayer)]


class _LiveTensors:
    """The tensors of one walk that some call has still to read."""

    def __init__(self, replay: Replay, inputs: Sequence) -> None:
        pairs = zip(replay.inputs, inputs, strict=True)
        self.values = {key: Signal(tf.convert_to_tensor(x), no_grid()) for key, x in pairs}
        self._uses = Counter(key for call in replay.calls for key in call.inputs)

    def read(self, call: LayerCall) -> list[Signal]:
        return [self.values[key] for key in call.inputs]

    def write(self, call: LayerCall, results: Sequence[Signal]) -> None:
        """Keep a call's results, and release the inputs that no later call reads."""
        self.values.update(zip(call.outputs, results, strict=True))
        self._uses.subtract(call.inputs)
        for key in call.inputs:
            if not self._uses[key]:
                self.values.pop(key, None)


@contextmanager
def _with_caches(caches: dict[Untracked, dict]) -> Iterator[None]:
    """Put a dict into each of these attributes of layers, and take it out again afterwards."""
    try:
        for holder, cache in caches.items():
            holder.value = cache
        yield
    finally:
        for holder in caches:
            holder.value = None
