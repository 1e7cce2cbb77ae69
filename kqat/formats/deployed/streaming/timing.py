"""Following time through a graph for whole clips, to plan its streaming form.

`Timeline` finds each tensor's axis of time, and the earlier frames that each operator reads. It
asks the back end's `TimeRules` about each operator. `rewrite.py` then carries out the plan.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from kqat.formats.deployed.content import Operator, Subgraph, Tensor

# Remedies, for the end of an error.
CAUSAL = "Use padding='causal', or pad only the start."
_WHOLE_CLIP = "Export without streaming, or replace the layer."


@dataclass(frozen=True)
class Timing:
    """How a tensor of a clip is produced in a stream. A frame is one position on its axis of time.

    Attributes:
        axis: The axis of time.
        stride: How many of the input's frames pass for each of its own.
        lag: How many frames the stream gives before the clip's first. If that is negative, the clip
            begins with as many frames of zeros, which the stream does not give.
        cause: The layer that made the lag positive, for errors.
    """

    axis: int
    stride: Fraction = Fraction(1)
    lag: int = 0
    cause: str = ""

    def check_no_lag(self) -> None:
        """Refuse a tensor whose frames come later than the input frames that they belong to."""
        if self.lag > 0:
            raise Unstreamable(self.cause, "needs frames from the future", CAUSAL)


@dataclass(frozen=True)
class ReceptiveField:
    """Which frames an operator reads of its streamed operands, and when its results come.

    Attributes:
        result: The timing of its results. None if it needs the whole clip of its operands.
        lag: The lag with which it must get its operands. States keep the frames that this delays.
        overhang: How many frames it reads beyond those that one call brings. For a sliding window,
            that is the window's size less its stride.
    """

    result: Timing | None
    lag: int = 0
    overhang: int = 0


class Timeline:
    """The timings in a graph for whole clips.

    Args:
        graph: The graph.
        streamed: The inputs whose axis 1 is time.
        rules: The back end's rules for its operators.

    Attributes:
        timings: The timing of each tensor that changes from frame to frame.
        fields: The receptive field of each operator that reads such a tensor.
        summaries: For each tensor that sums up the whole clip, the layer that made it so.

    Raises:
        Unstreamable: If an operator cannot work a frame at a time, or an output would come late.
    """

    def __init__(self, graph: Subgraph, streamed: Sequence[Tensor], rules: "TimeRules") -> None:
        self._rules = rules.fields
        self.timings = {x: Timing(1) for x in streamed}
        self.fields: dict[Operator, ReceptiveField] = {}
        self.summaries: dict[Tensor, str] = {}
        for op in graph.operators:
            self._add(op)
        for y in graph.outputs:
            if y in self.timings:
                self.timings[y].check_no_lag()

    @property
    def frames_a_call(self) -> int:
        """The fewest input frames for one call with which every tensor gets whole frames."""
        results = (field.result for field in self.fields.values() if field.result)
        return math.lcm(*(timing.stride.numerator for timing in results))

    def _add(self, op: Operator) -> None:
        """Mark the operator's results as streamed, as summaries, or as independent of time."""
        read = {x: self.timings[x] for x in op.inputs if x is not None and x in self.timings}
        summary = next((self.summaries[x] for x in op.inputs if x in self.summaries), None)
        if read and summary is not None:
            raise Unstreamable(summary, f"needs the whole clip before '{op.layer}' can start on it")
        if read:
            if op.kind not in self._rules:
                reason = f"needs {op.kind}, which kqat cannot apply frame by frame"
                raise Unstreamable(op.layer, reason)
            field = self.fields[op] = self._rules[op.kind](op, read)
            if field.result is not None and op.outputs[0].shape[field.result.axis] > 1:
                self.timings.update(dict.fromkeys(op.outputs, field.result))
                return
        if read or summary is not None:
            self.summaries.update(dict.fromkeys(op.outputs, summary or op.layer))


class Unstreamable(Exception):
    """A layer cannot run a frame at a time. `lower_model` turns this into a `KqatError`.

    Args:
        layer: Its name in the quantized model.
        reason: A phrase that continues from "it", such as "needs frames from the future".
        remedy: A sentence that says what the user can do.
    """

    def __init__(self, layer: str, reason: str, remedy: str = _WHOLE_CLIP) -> None:
        super().__init__(f"it {reason}. {remedy}")
        self.layer = layer


# Finds an operator's receptive field, from the timings of its streamed operands.
FieldRule = Callable[[Operator, dict[Tensor, Timing]], ReceptiveField]


class TimeRules(NamedTuple):
    """How a back end's operators work on a stream.

    Attributes:
        fields: For each kind that can work frame by frame, the function that finds its receptive
            field. `receptive_fields.py` has the usual ones.
        on_frames: Takes an operator whose tensors now hold one call's frames, and its result's axis
            of time. It returns the operator without any trace of the clip's length, or None if a
            reshape can take its place.
    """

    fields: Mapping[str, FieldRule]
    on_frames: Callable[[Operator, int], Operator | None]
