"""The LOOP operator, which stands for a recurrent layer while a file is written.

`loop_lowering.py` makes it. No runtime knows it, so a back end replaces it: by a loop of its
format, by a fused LSTM kernel, or by unrolling it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kqat.formats.deployed.builder import Builder
from kqat.formats.deployed.content import Operator, Subgraph, Tensor
from kqat.layers import IntegerWeights

LOOP = "LOOP"


class PlainLstm(NamedTuple):
    """The weights of an LSTM that a fused kernel can compute. The gates are in Keras's order."""

    input: IntegerWeights
    recurrent: IntegerWeights


@dataclass
class Loop:
    """The options of a LOOP.

    The operator's inputs are each state's initial value, or None for zero, and then the sequences.
    Its outputs are the results. Sequences and results have the axes [example, time, value].

    Attributes:
        body: One step. It takes the states and a frame of each sequence. It gives the next states
            and a frame of each result. A frame has the axes [example, 1, value].
        states: The number of states.
        steps: The number of frames in a sequence.
        kept_examples: The batch size of a stateful layer, which keeps its states between calls. It
            is 0 for any other layer.
        lstm: The weights, if the layer is a plain LSTM.
        copies: Once the loop is unrolled, each step's copies of the body's tensors.
    """

    body: Subgraph
    states: int
    steps: int
    kept_examples: int = 0
    lstm: PlainLstm | None = None
    copies: list[dict[Tensor, Tensor]] = field(default_factory=list)


def unroll_loop(
    b: Builder, loop: Loop, states: Sequence[Tensor], sequences: Sequence[Tensor]
) -> tuple[Sequence[Tensor], list[list[Tensor]]]:
    """Unroll a loop: add a copy of its body for each frame, and record them in `loop.copies`.

    Args:
        b: Adds to the file.
        loop: The loop.
        states: The states before the first step.
        sequences: Tensors of shape [example, time, value], whose length gives the number of steps.

    Returns:
        The states after the last step, and for each result a list of its frames.
    """
    steps, results = sequences[0].shape[1], []
    for step in range(steps):
        frames = [slice_frames(b, x, 1, step, 1) for x in sequences]
        known = dict(zip(loop.body.inputs, [*states, *frames], strict=True))
        for op in loop.body.operators:
            for y in op.outputs:
                known[y] = replace(y, name=b.names.claim(f"{y.name}@{step}") if step else y.name)
            inputs = [x and known.get(x, x) for x in op.inputs]
            outputs = [known[y] for y in op.outputs]
            b.graph.operators.append(replace(op, inputs=inputs, outputs=outputs))
        made = [known.get(y, y) for y in loop.body.outputs]
        states = made[: loop.states]
        results.append(made[loop.states :])
        loop.copies.append(known)
    return states, [list(frames) for frames in zip(*results, strict=True)]


def slice_frames(b: Builder, x: Tensor, axis: int, first: int, count: int) -> Tensor:
    """Return `count` positions of `x` along an axis, from `first`. All of them need no operator."""
    if count == x.shape[axis]:
        return x
    begin = [first if other == axis else 0 for other in range(len(x.shape))]
    return b.slice(x, begin, b.resized(x, "frames", {axis: count}))


def loop_operands(op: Operator) -> tuple[list[Tensor | None], list[Tensor]]:
    """Split a LOOP's inputs into the initial states, with None for zero, and the sequences."""
    count = op.options.states
    return op.inputs[:count], [x for x in op.inputs[count:] if x is not None]
