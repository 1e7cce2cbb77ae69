"""A recurrent layer while a file is written, before it has a spelling that a runtime knows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kqat.formats.deployed.builder import Builder
from kqat.formats.deployed.content import Operator, Subgraph, Tensor
from kqat.layers.linear import IntegerWeights

LOOP = "LOOP"


class PlainLstm(NamedTuple):
    """The numbers of an LSTM that the fused kernel can compute. Gates are in Keras's order."""

    input: IntegerWeights
    recurrent: IntegerWeights


@dataclass
class Loop:
    """The options of a LOOP.

    Its inputs are each state's start, or None for zero, and then the sequences. Its outputs are
    the results. Sequences and results have the axes [example, time, value].

    Attributes:
        body: One step. It takes the states and a frame of each sequence, and gives the next states
            and a frame of each result. A frame has the axes [example, 1, value].
        states: How many there are.
        steps: How many a clip has.
        kept_examples: For how many examples a stateful layer keeps them between calls.
        lstm: Its numbers, if it is a plain LSTM.
        copies: Once it is written out, for each step, what stands for the body's tensors.
    """

    body: Subgraph
    states: int
    steps: int
    kept_examples: int = 0
    lstm: PlainLstm | None = None
    copies: list[dict[Tensor, Tensor]] = field(default_factory=list)


def written_out(
    b: Builder, loop: Loop, states: Sequence[Tensor], sequences: Sequence[Tensor]
) -> tuple[Sequence[Tensor], list[list[Tensor]]]:
    """Add the body once for each frame. Returns the last states, and each result's frames."""
    steps, results = sequences[0].shape[1], []
    for step in range(steps):
        frames = [frames_of(b, x, 1, step, 1) for x in sequences]
        known = dict(zip(loop.body.inputs, [*states, *frames], strict=True))
        for op in loop.body.operators:
            for y in op.outputs:
                known[y] = replace(y, name=b.names.claim(f"{y.name}@{step}") if step else y.name)
            inputs = [x and known.get(x, x) for x in op.inputs]
            b.graph.operators.append(
                replace(op, inputs=inputs, outputs=[known[y] for y in op.outputs])
            )
        made = [known.get(y, y) for y in loop.body.outputs]
        states = made[: loop.states]
        results.append(made[loop.states :])
        loop.copies.append(known)
    return states, [list(frames) for frames in zip(*results, strict=True)]


def frames_of(b: Builder, x: Tensor, axis: int, first: int, count: int) -> Tensor:
    if count == x.shape[axis]:
        return x
    begin = [first if other == axis else 0 for other in range(len(x.shape))]
    return b.slice(x, begin, b.resized(x, "frames", {axis: count}))


def ends_of(op: Operator) -> tuple[list[Tensor | None], list[Tensor]]:
    """A LOOP's starts and its sequences."""
    count = op.options.states
    return op.inputs[:count], [x for x in op.inputs[count:] if x is not None]
