"""Lowering the calls of a recurrent layer to one LOOP, whose body computes a single step.

In the quantized model, the layers of a recurrent cell run on all frames at once, with a row for
each frame of each example. A file has to run them a step at a time. `lowering.py` collects a cell's
calls, and this module lowers them again on the rows of one step.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kqat.core.numerics.grid import Grid
from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.core.targets import Storage
from kqat.formats.deployed.builder import Builder, StaticValue, with_shapes
from kqat.formats.deployed.content import FREE, Operator, Subgraph, Tensor
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.deployed.loops import LOOP, Loop, PlainLstm
from kqat.layers import Key, LayerCall, Replay, Signal

# The operators before a loop that treat each frame on its own, and so can move into its body.
_ROW_BY_ROW = ("Linear", "Quantize", "Dropped", "StridedSlice")

# A back end's function that adds the operators of one call, and returns its results.
LowerCall = Callable[[LayerView], Sequence[Tensor]]


@dataclass
class Cell:
    """The deployed calls that go into one loop.

    Attributes:
        first: The call of the loop layer itself, which gives the previous states.
        lead: The calls before it whose results only the loop reads, such as the product with the
            input. Inside the loop, their wide results take the memory of one frame and not of all.
        inner: The calls after it, which compute the next states.
        slots: The key of the model's tensor for each slot of the layer's wiring.
    """

    first: LayerCall
    lead: list[LayerCall]
    inner: list[LayerCall]
    slots: list[Key]

    @property
    def calls(self) -> list[LayerCall]:
        return [*self.lead, self.first, *self.inner]

    @property
    def feedbacks(self) -> list[Key]:
        """The tensors that become the next states."""
        return [self.slots[slot] for slot in self.first.layer.wiring.feedbacks]

    @property
    def sequences(self) -> list[Key]:
        """The tensors with a row for each frame that the loop reads from outside."""
        made = {key for call in self.calls for key in call.outputs}
        rows = {self.slots[slot] for slot in self.first.layer.wiring.sequences}
        read = [key for call in self.lead for key in call.reads[:1]]
        read += [key for call in self.inner for key in call.reads if key in rows]
        return [key for key in dict.fromkeys(read) if key not in made]


def find_cells(replay: Replay) -> list[Cell]:
    """Group the deployed calls of each recurrent layer into a `Cell`."""
    deployed = replay.deployed_calls()
    readers: dict[Key, set[LayerCall]] = defaultdict(set)
    for call in deployed:
        for key in call.reads:
            readers[key].add(call)
    cells = []
    for position, first in enumerate(deployed):
        if first.layer is not first.loop:
            continue
        inner = [call for call in replay.inner_calls(first) if call in deployed]
        cell = Cell(first, [], inner, replay.slots_of(first))
        # In float, memory is no concern, and one product for all the frames is much faster.
        for call in () if any(x.site.is_float for x in inner) else reversed(deployed[:position]):
            is_own = call.origin == first.origin and call.site.op in _ROW_BY_ROW and not call.loop
            others = readers[call.outputs[0]]
            if is_own and others <= set(cell.calls) and others - {first}:
                cell.lead.insert(0, call)
        cells.append(cell)
    return cells


def lower_loop(
    cell: Cell, views: dict[LayerCall, LayerView], tensors: dict[Key, Tensor], lower_call: LowerCall
) -> tuple[Loop, dict[Key, Tensor]]:
    """Add the LOOP operator for one cell.

    Args:
        cell: The calls that go into the loop.
        views: Each of those calls, as it ran on all frames.
        tensors: The file's tensor for each of the model's. The loop's results are added to it.
        lower_call: The back end's lowering of one call.

    Returns:
        The LOOP's options, and for each of the model's tensors in the cell, the body's.

    Raises:
        KqatError: If the batch is free, and the loop's examples are not those of the batch.
    """
    first = views[cell.first]
    b, wiring, b.layer = first.builder, cell.first.layer.wiring, cell.first.name
    examples, steps = np.array(first.fixed(0).samples).T
    is_open = b.has_open_sizes and steps[0] != steps[-1]
    has_free_batch = examples[0] != examples[-1]
    if b.has_open_sizes and has_free_batch:
        raise b.batch_refusal()
    if (steps[0] != steps[-1] and not is_open) or (has_free_batch and examples[0] != 1):
        raise b.batch_refusal("its loop does not run over the model's examples")

    made = {key for call in cell.calls for key in call.outputs}

    def one_step_of(key: Key, x: Signal, rows: int) -> Signal:
        """Cut a tensor that has a row for each frame down to one row for each example."""
        return x._replace(values=x.values[:rows]) if key in step or key in made else x

    def on_one_step(call: LayerCall) -> LayerView:
        b.layer, view = call.name, views[call]
        signals, results = [], []
        for read, given, rows in zip(view.signals, view.results, examples, strict=True):
            signals.append([one_step_of(*x, rows) for x in zip(call.inputs, read, strict=True)])
            results.append([one_step_of(*y, rows) for y in zip(call.outputs, given, strict=True)])
        return LayerView(b, call, [step.get(key) for key in call.inputs], signals, results)

    sizes = (int(examples[0]), FREE) if is_open else (FREE, int(steps[0]))
    sequences = [_as_clips(b, tensors[key], sizes) for key in cell.sequences]
    frames = [b.resized(x, "frame", {1: 1}) for x in sequences]
    body, step = Subgraph(frames), dict[Key, Tensor]()
    states: dict[Key, Tensor] = {}
    with b.inside(body):
        for key, frame in zip(cell.sequences, frames, strict=True):
            step[key] = b.reshaped(frame, (FREE, *tensors[key].shape[1:]))
        for call in (*cell.lead, *cell.inner):
            view = on_one_step(call)
            if call.reads[0] in cell.first.outputs:  # it rounds a state, which is on that grid
                step[call.outputs[0]] = states[call.reads[0]] = view.output
            else:
                (step[call.outputs[0]],) = lower_call(view)
        b.layer = cell.first.name
        previous = [states[key] for key in cell.first.outputs]
        pairs = zip(cell.feedbacks, previous, strict=True)
        body.outputs = [_as_state(b, step[key], state) for key, state in pairs]
        keys = [key for key in (cell.slots[slot] for slot in wiring.results) if key in step]
        body.outputs += [_as_clips(b, step[key], (FREE, 1)) for key in keys]
    body.inputs = [*previous, *frames]

    starts = [
        None if given is None else _initial_state(first, 1 + given, state)
        for given, state in zip(wiring.initial, previous, strict=True)
    ]
    loop = Loop(body, len(previous), int(steps[0]), wiring.kept_examples, _plain_lstm(cell, views))
    results = [
        with_shapes(b.like(y, "steps"), [(*n, y.shape[2]) for n in np.c_[examples, steps].tolist()])
        for y in body.outputs[len(previous) :]
    ]
    b.graph.operators.append(Operator(LOOP, [*starts, *sequences], results, loop, layer=b.layer))
    for key, clips in zip(keys, results, strict=True):
        tensors[key] = b.reshaped(clips, (FREE, *step[key].shape[1:]))
    return loop, step


def _as_clips(b: Builder, rows: Tensor, sizes: tuple[int, int]) -> Tensor:
    """Reshape a tensor with a row for each frame to [example, time, value], with `sizes` first."""
    return b.reshaped(rows, (*sizes, math.prod(rows.shape[1:])))


def _as_state(b: Builder, x: Tensor, state: Tensor) -> Tensor:
    """Copy `x` into a tensor of its own, on the grid of `state`."""
    is_alike = (x.dtype, x.scale, x.zero_point) == (state.dtype, state.scale, state.zero_point)
    if is_alike and x.data is None and x not in b.graph.inputs:
        return b.reshape(x, b.like(state, "state"))
    copy = b.reshape if x.is_float and state.is_float else b.requantized
    return copy(x, b.like(state, "state"))


def _initial_state(view: LayerView, operand: int, state: Tensor) -> Tensor:
    """Return an operand that holds a state's first value, on the grid of that state."""
    b = view.builder
    if (given := view.computed(operand)) is not None:
        return _as_state(b, given, state)
    codes = StaticValue([state.codes(values) for values in view.fixed(operand).samples])
    return b.repeated(b.codes_like(state, "start", codes.value), codes)


def _plain_lstm(cell: Cell, views: dict[LayerCall, LayerView]) -> PlainLstm | None:
    """Return the cell's weights if a fused LSTM kernel can compute it, or else None.

    That takes two per-tensor kernels that are stored in 8 bits, with results on the gates' grid.
    """
    if not cell.first.site.attrs["is_plain_lstm"] or any(x.site.is_float for x in cell.inner):
        return None
    found = []
    for view in (views[call] for call in cell.calls if call.site.op == "Linear"):
        call = view.call
        kernel = call.layer.describe_kernel(None, call.layer.kernel_format, True)
        is_whole = view.builder.device.storage(kernel) == Storage(8)
        has_gate_scale = Grid.unpack(view.results[0][0].grid).scale == GATE_SCALE
        if kernel.format.per_channel or not is_whole or not has_gate_scale:
            return None
        found.append(view.weights())
    return PlainLstm(*found) if len(found) == 2 else None
