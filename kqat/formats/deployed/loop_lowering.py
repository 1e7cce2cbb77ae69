"""A recurrent layer's calls as one LOOP, whose body computes a single step."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kqat.core.numerics.grid import Grid
from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.core.targets import Storage
from kqat.formats.deployed.builder import Builder, Fixed
from kqat.formats.deployed.content import FREE, Operator, Subgraph, Tensor
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.deployed.loops import LOOP, Loop, PlainLstm
from kqat.layers.base import Signal
from kqat.layers.replay import Key, LayerCall, Replay

_ROW_BY_ROW = ("Linear", "Quantize", "Dropped", "StridedSlice")


@dataclass
class Cell:
    """The deployed calls that go into one loop.

    Attributes:
        first: The one that gives the previous states.
        lead: Those before it that only the loop reads, such as the product with the input. Inside
            the loop, their wide results take the memory of one frame and not of all.
        inner: Those after it.
        slots: The key of each slot of the layer's wiring.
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
        return [self.slots[slot] for slot in self.first.layer.wiring.feedbacks]

    @property
    def sequences(self) -> list[Key]:
        """The rows that it reads from outside."""
        made = {key for call in self.calls for key in call.outputs}
        rows = {self.slots[slot] for slot in self.first.layer.wiring.sequences}
        read = [key for call in self.lead for key in call.reads[:1]]
        read += [key for call in self.inner for key in call.reads if key in rows]
        return [key for key in dict.fromkeys(read) if key not in made]


def cells_of(replay: Replay) -> list[Cell]:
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
        for call in reversed(deployed[:position]):
            is_own = call.origin == first.origin and call.site.op in _ROW_BY_ROW and not call.loop
            others = readers[call.outputs[0]]
            if is_own and others <= set(cell.calls) and others - {first}:
                cell.lead.insert(0, call)
        cells.append(cell)
    return cells


def lower_loop(
    cell: Cell,
    views: Mapping[LayerCall, LayerView],
    tensors: dict[Key, Tensor],
    lower_call: Callable[[LayerView], Sequence[Tensor]],
) -> tuple[Loop, dict[Key, Tensor]]:
    """Add the LOOP, and its results to `tensors`. Also returns the tensors of one step.

    `views` are those of the cell's calls on all the frames.
    """
    first = views[cell.first]
    b, wiring, b.layer = first.builder, cell.first.layer.wiring, cell.first.name
    examples, steps = np.array(first.fixed(0).samples).T
    if steps[0] != steps[-1] or (len(examples) > 1 and examples[0] != 1):
        raise b.batch_refusal("its loop does not run over the model's examples")

    def on_one_step(call: LayerCall) -> LayerView:
        def cut(probes: Sequence[Sequence[Signal]], keys: Sequence[Key]) -> list[list[Signal]]:
            return [
                [
                    x._replace(values=x.values[:count]) if key in step or key in made else x
                    for key, x in zip(keys, signals, strict=True)
                ]
                for signals, count in zip(probes, examples, strict=True)
            ]

        b.layer, view = call.name, views[call]
        signals, results = cut(view.signals, call.inputs), cut(view.results, call.outputs)
        return LayerView(b, call, [step.get(key) for key in call.inputs], signals, results)

    made = {key for call in cell.calls for key in call.outputs}
    sequences = [b.reshaped(tensors[key], _clip(tensors[key], steps[0])) for key in cell.sequences]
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
        body.outputs += [b.reshaped(step[key], _clip(step[key], 1)) for key in keys]
    body.inputs = [*previous, *frames]

    starts = [
        None if given is None else _start(first, 1 + given, state)
        for given, state in zip(wiring.initial, previous, strict=True)
    ]
    loop = Loop(body, len(previous), int(steps[0]), wiring.kept_examples, _plain_lstm(cell, views))
    results = [b.resized(y, "steps", {1: loop.steps}) for y in body.outputs[len(previous) :]]
    b.graph.operators.append(Operator(LOOP, [*starts, *sequences], results, loop, layer=b.layer))
    for key, clips in zip(keys, results, strict=True):
        tensors[key] = b.reshaped(clips, (FREE, *step[key].shape[1:]))
    return loop, step


def _clip(rows: Tensor, steps: int) -> tuple[int, int, int]:
    return FREE, int(steps), math.prod(rows.shape[1:])


def _as_state(b: Builder, x: Tensor, state: Tensor) -> Tensor:
    """A tensor of its own, on the grid of `state`."""
    is_alike = (x.dtype, x.scale, x.zero_point) == (state.dtype, state.scale, state.zero_point)
    if is_alike and x.data is None and x not in b.graph.inputs:
        return b.reshape(x, b.like(state, "state"))
    return b.requantized(x, b.like(state, "state"))


def _start(view: LayerView, operand: int, state: Tensor) -> Tensor:
    b = view.builder
    if (given := view.computed(operand)) is not None:
        return _as_state(b, given, state)
    codes = Fixed([state.codes(values) for values in view.fixed(operand).samples])
    return b.repeated(b.codes_like(state, "start", codes.value), codes)


def _plain_lstm(cell: Cell, views: Mapping[LayerCall, LayerView]) -> PlainLstm | None:
    if not cell.first.site.attrs["is_plain_lstm"]:
        return None
    found = []
    for view in (views[call] for call in cell.calls if call.site.op == "Linear"):
        call = view.call
        weights = view.weights()
        facts = call.layer.kernel_facts(None, call.layer.kernel_format, True)
        is_whole = view.builder.device.storage(facts) == Storage(8)
        has_gate_scale = Grid.unpack(view.results[0][0].grid).scale == GATE_SCALE
        if facts.format.per_channel or not is_whole or not has_gate_scale:
            return None
        found.append(weights)
    return PlainLstm(*found) if len(found) == 2 else None
