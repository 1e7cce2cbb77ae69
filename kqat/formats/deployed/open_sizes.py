"""What a file needs that takes any image size or sequence length.

The model runs at two sizes, and whatever differs between the runs is open. An operand that follows
the sizes, such as a reshape's target or a causal mask, is computed by the file: `size_program` says
how. To be sure that no size is left in a constant, an export is made twice, with the two runs in
either order, and must come out the same.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import KqatError
from kqat.core.data import feeding
from kqat.formats.deployed.content import Tensor
from kqat.ir import Instruction, Program, op_named
from kqat.layers import LayerCall, Mode, Replay, Signal

Shapes = list[tuple[int, ...]]  # one for each input, without the batch axis
# How to get a second size from the first, as (factor, offset). An odd step shows what depends on
# parity, and a long one changes the size behind any strides. Few models take every size.
_CHANGES = ((1, 65), (1, 64), (2, 0), (1, -1), (0.5, 0))
REMEDY = "Give that size in input_shape"


def probe_shapes(replay: Replay, shapes: Sequence[Sequence[int | None]]) -> list[Shapes]:
    """Find two sets of sizes that the model takes, which differ wherever `shapes` has None.

    Raises:
        KqatError: If it takes only one of those that were tried.
    """
    ports = replay.input_ports

    def runs(sized: Shapes) -> bool:
        try:
            replay.run(feeding.random_batch(ports, sized, ports[0].shape[0] or 1), Mode.FLOAT)
        except tf.errors.InvalidArgumentError:
            return False
        return True

    def filled(usual: Sequence[Sequence[Any]], factor: float = 1, offset: int = 0) -> Shapes:
        return [
            tuple(size or max(int(n * factor) + offset, 1) for size, n in zip(*pair, strict=True))
            for pair in zip(shapes, usual, strict=True)
        ]

    guesses = ([x.shape[1:] for x in batch] for batch in feeding.random_batches(ports, shapes, 1))
    tried = [replay.sample_shapes] if replay.sample_shapes else guesses
    first = next(filter(runs, map(filled, tried)), None)
    others = (filled(first, *change) for change in _CHANGES) if first else ()
    second = next((x for x in others if x != first and runs(x)), None)
    if first is None or second is None:
        raise KqatError(
            f"Model '{replay.model.name}' runs on no two sizes of {list(shapes)} that kqat tried. "
            "Give every size in input_shape."
        )
    return [first, second]


def size_is_fixed(layer: str) -> KqatError:
    """Make the error for a layer whose operators differ with the size that they are written for."""
    return KqatError(
        f"Layer '{layer}' has constants or ranges that depend on an open size, so no one file can "
        f"take every size. {REMEDY}. For a table of positions, quantize with target='cpu'."
    )


class SizeProgram(NamedTuple):
    """The computation of one operand from the shapes of some tensors.

    Attributes:
        program: Its inputs are those shapes, as vectors of int32.
        tensors: The file's tensor for each of its inputs.
        constants: Its weights.
        samples: For each probed size, the value of each of its instructions.
    """

    program: Program
    tensors: list[Tensor]
    constants: list[np.ndarray]
    samples: list[list[np.ndarray]]


def size_program(
    call: LayerCall, index: int, inputs: Sequence[Tensor | None], probes: Sequence[Sequence[Signal]]
) -> SizeProgram:
    """Restate a call's operand `index`, which reads only the shapes of the call's `inputs`.

    `probes` has the signals that the call read at each probed size.
    """
    own = call.site.program.only(index)
    weights = call.layer.own.tensors() if call.layer.own else []
    values = _every_value(own, [signal.values for signal in probes[0]], weights)
    steps: list[Instruction] = []
    sources: list[int] = []
    constants: list[np.ndarray] = []
    places: dict[int, int] = {}  # in `steps`, of each instruction of `own` that follows the sizes

    def add(op: str, operands: Sequence[int] = (), **attrs: Any) -> int:
        steps.append(Instruction(op, list(operands), attrs))
        return len(steps) - 1

    def constant(value: Any) -> int:
        constants.append(np.asarray(value))
        return add("Weight", index=len(constants) - 1)

    def shape_of(position: int) -> int | None:
        step = own.instructions[position]
        if step.op != "Input":
            return add("Shape", [places[position]]) if position in places else None
        if not ((x := inputs[step.attrs["index"]]) and x.signature):
            return None
        sources.append(step.attrs["index"])
        return add("Input", index=len(sources) - 1)

    for position, (step, value) in enumerate(zip(own.instructions, values, strict=True)):
        if not op_named(step.op).reads_shape_only:
            if any(operand in places for operand in step.operands):
                operands = [
                    places[i] if i in places else constant(values[i]) for i in step.operands
                ]
                places[position] = add(step.op, operands, **step.attrs)
        elif step.op != "Rank" and (shape := shape_of(step.operands[0])) is not None:
            if step.op in ("ZerosLike", "OnesLike"):
                filling = np.array(step.op == "OnesLike", value.dtype)
                places[position] = add("Fill", [shape, constant(filling)])
            else:
                sizes = shape if step.op == "Shape" else add("Prod", [shape, constant(np.int32(0))])
                places[position] = add("Cast", [sizes], DstT=value.dtype.name)
    program = Program(steps, [places[own.results[0]]])
    shapes = ([tf.shape(signals[source].values) for source in sources] for signals in probes)
    samples = [_every_value(program, each, constants) for each in shapes]
    return SizeProgram(program, [x for i in sources if (x := inputs[i])], constants, samples)


def slice_flags(attrs: Mapping[str, int], count: int) -> dict[str, np.ndarray]:
    """Spell out each mask of a StridedSlice, as a flag for each of its `count` entries."""
    names = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    return {name: attrs.get(name, 0) >> np.arange(count) & 1 == 1 for name in names}


def new_axes(flags: Mapping[str, np.ndarray], rank: int) -> np.ndarray:
    """The positions, in its result, of the axes that a StridedSlice adds to a tensor of `rank`."""
    is_new, is_ellipsis = flags["new_axis_mask"], flags["ellipsis_mask"]
    is_slice = ~(is_new | is_ellipsis)
    spanned = is_ellipsis * (rank - is_slice.sum())
    return np.cumsum(is_new + (is_slice & ~flags["shrink_axis_mask"]) + spanned)[is_new] - 1


def _every_value(program: Program, inputs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    every = replace(program, results=range(len(program.instructions)))
    return list(map(np.asarray, every(inputs, weights)))
