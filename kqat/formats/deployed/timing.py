"""Where time lies in each tensor of a file, and which earlier frames each operator reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from kqat.formats.deployed.content import Operator, Subgraph, Tensor

CAUSAL = "Use padding='causal', or pad only the start."
_WHOLE_CLIP = "Export without streaming, or replace the layer."


@dataclass(frozen=True)
class Timing:
    """How a tensor of a clip comes about in a stream. A frame is one position on its axis.

    Attributes:
        axis: That of time.
        stride: How many of the input's frames pass for each of its own.
        lag: How many frames the stream gives before the clip's first. If that is negative, the
            clip begins with as many frames of zeros, which the stream does not give.
        cause: The layer that made the lag positive.
    """

    axis: int
    stride: Fraction = Fraction(1)
    lag: int = 0
    cause: str = ""


@dataclass(frozen=True)
class Reach:
    """What an operator makes of operands that are streamed.

    Attributes:
        result: The timing of its results. None if it needs its operands' whole clip.
        lag: It gets its operands with this lag, for which their earlier frames are kept.
        overhang: And with this many frames more than a call brings.
    """

    result: Timing | None
    lag: int = 0
    overhang: int = 0


class Timeline:
    """The timings in a graph for whole clips.

    Attributes:
        timings: For each tensor that changes from frame to frame.
        reaches: For each operator that reads one.
        summaries: For each tensor that stands for the whole clip, the layer that made it so.
    """

    def __init__(self, graph: Subgraph, streamed: Sequence[Tensor], rules: "TimeRules") -> None:
        self._rules = rules.reaches
        self.timings = {x: Timing(1) for x in streamed}
        self.reaches: dict[Operator, Reach] = {}
        self.summaries: dict[Tensor, str] = {}
        for op in graph.operators:
            self._add(op)
        for y in graph.outputs:
            if y in self.timings:
                check_no_lag(self.timings[y])

    @property
    def frames_a_call(self) -> int:
        """The fewest with which every tensor gets whole frames."""
        results = (reach.result for reach in self.reaches.values() if reach.result)
        return math.lcm(*(timing.stride.numerator for timing in results))

    def _add(self, op: Operator) -> None:
        read = {x: self.timings[x] for x in op.inputs if x is not None and x in self.timings}
        summary = next((self.summaries[x] for x in op.inputs if x in self.summaries), None)
        if read and summary is not None:
            raise Unstreamable(summary, f"needs the whole clip before '{op.layer}' can start on it")
        if read:
            if op.kind not in self._rules:
                raise Unstreamable(
                    op.layer, f"needs {op.kind}, which kqat cannot apply frame by frame"
                )
            reach = self.reaches[op] = self._rules[op.kind](op, read)
            if reach.result is not None and op.outputs[0].shape[reach.result.axis] > 1:
                self.timings.update(dict.fromkeys(op.outputs, reach.result))
                return
        if read or summary is not None:
            self.summaries.update(dict.fromkeys(op.outputs, summary or op.layer))


class Unstreamable(Exception):
    """`layer` is one of the quantized model's, and `reason` goes on from "it"."""

    def __init__(self, layer: str, reason: str, remedy: str = _WHOLE_CLIP) -> None:
        super().__init__(f"it {reason}. {remedy}")
        self.layer = layer


def check_no_lag(timing: Timing) -> None:
    if timing.lag > 0:
        raise Unstreamable(timing.cause, "needs frames from the future", CAUSAL)


Read = dict[Tensor, Timing]


class TimeRules(NamedTuple):
    """What a back end knows of its operators over time.

    Attributes:
        reaches: By kind, for those that can work frame by frame. `reaches.py` has the usual ones.
        on_frames: Takes an operator whose tensors are now a call's frames, and its result's axis
            of time. It gives the operator without any trace of the clip's length, or None if it
            only reshapes.
    """

    reaches: Mapping[str, Callable[[Operator, Read], Reach]]
    on_frames: Callable[[Operator, int], Operator | None]
