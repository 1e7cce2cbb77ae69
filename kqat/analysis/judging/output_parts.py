"""Finds the parts of a model's output, and tells which of them are probabilities.

A detector may concatenate boxes in pixels with scores from 0 to 1. One figure for the whole would
hide the loss of the scores, so `Answers` judges each part apart. The parts are found by following
an output back through the operators that only move values about. `layouts` does that for a
quantized model, and each file format has a counterpart for its own operators.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.language import Language, causal_language
from kqat.core.data import feeding
from kqat.core.numerics.grid import no_grid
from kqat.ir import Placement, post_order
from kqat.layers import Key, Mode, Replay, Signal

# Besides reshapes, these operators move values about and change none.
_MOVING = ("ConcatV2", "Transpose", "StridedSlice", "Slice", "ReverseV2")


class ValueKind(Enum):
    """Whether values are probabilities, and of which sort."""

    ANY = 0
    SIGMOID = 1
    SOFTMAX = 2


_PROBABILITIES = {"Sigmoid": ValueKind.SIGMOID, "Softmax": ValueKind.SOFTMAX}


@dataclass(frozen=True)
class TensorOrigin:
    """How one tensor is made, as far as that says where its values come from.

    Attributes:
        name: The name of the layer that makes it.
        shape: Its shape in a run on one batch.
        sources: The tensors whose values it passes on, each in some place. Empty if it mixes them.
        arrange: Given an array in the shape of each source, moves the values as the operator does.
        scores_classes: Whether it is a softmax or a Dense layer, whose greatest value is a choice.
        gives: What sort its values are. None if it passes them on unchanged.
    """

    name: str
    shape: tuple[int, ...]
    sources: Sequence[Any] = ()
    arrange: Callable[[list[np.ndarray]], np.ndarray] = lambda arrays: arrays[0]
    scores_classes: bool = False
    gives: ValueKind | None = None


@dataclass(frozen=True)
class Layout:
    """What one output of a model is made of.

    Attributes:
        name: The output's name.
        parts: For each layer that made a part, a mask of its values in the shape of one example.
            Empty unless there are several parts.
        has_classes: Whether the greatest value on the last axis is the model's answer.
        values: The sort of each part's values. The key None stands for the whole output. A part
            that mixes sorts has no entry.
        language: How to read the output, if it is a causal language model's scores. Else None.
    """

    name: str
    parts: dict[str, np.ndarray]
    has_classes: bool = False
    values: dict[str | None, ValueKind] = field(default_factory=dict)
    language: Language | None = None


def trace_layout(name: str, output: Hashable, step_for: Callable[[Any], TensorOrigin]) -> Layout:
    """Follow an output back through the operators that only move values about.

    Each tensor where that ends is filled with a label. The labels are then moved forward as the
    values would be, which shows where each part lies.

    Args:
        name: The output's name.
        output: Its tensor, in whatever form `step_for` takes.
        step_for: Tells how a tensor is made.

    Returns:
        The output's parts, and what their values are.
    """
    steps: dict[Any, TensorOrigin] = {}

    def sources(tensor: Any) -> Sequence[Any]:
        return steps.setdefault(tensor, step_for(tensor)).sources

    labels: dict[Any, np.ndarray] = {}
    sorts: dict[Any, np.ndarray] = {}
    names: dict[str, int] = {}
    for tensor in post_order([output], sources):
        step = steps[tensor]
        if step.sources:
            labels[tensor] = step.arrange([labels[source] for source in step.sources])
        else:
            labels[tensor] = np.full(step.shape, names.setdefault(step.name, len(names)), "float32")
        if step.sources and step.gives is None:
            sorts[tensor] = step.arrange([sorts[source] for source in step.sources])
        else:
            sorts[tensor] = np.full(step.shape, (step.gives or ValueKind.ANY).value, "float32")
    first: Any = labels[output][0] if labels[output].ndim > 1 else np.zeros(())
    parts = {layer: first == label for layer, label in names.items() if np.any(first == label)}
    leaves = [step for step in steps.values() if not step.sources]
    has_classes = len(leaves) == 1 and leaves[0].scores_classes and first.ndim > 0
    parts = parts if len(parts) > 1 else {}
    found: dict[str | None, np.ndarray] = {None: sorts[output]}
    found |= {layer: sorts[output][0][where] for layer, where in parts.items()}
    values = {part: ValueKind(x.flat[0]) for part, x in found.items() if len(np.unique(x)) == 1}
    return Layout(name, parts, has_classes and first.shape[-1] > 1, values)


def layouts(replay: Replay, shapes: dict[Key, tf.TensorSpec]) -> list[Layout]:
    """Describe each output of a quantized model. `shapes` has each tensor's spec for one batch."""
    if language := causal_language(replay):
        return [Layout(feeding.model_ports(replay.model)[1][0].name, {}, language=language)]

    def step_for(key: Key) -> TensorOrigin:
        call, shape = replay.producers.get(key), tuple(shapes[key].shape)
        if call is None:
            return TensorOrigin("input", shape)
        op, site = call.op, call.site
        reals = [x for x in dict.fromkeys(call.reads) if shapes[x].dtype.is_floating]
        if site.op in _MOVING or op.only_reshapes:
            program = site.program
            data = [program.source(index) for index in op.data.among(program.results)]
            if None not in data and site.placement is Placement.SHARED:
                moved = list(dict.fromkeys(call.inputs[i] for i in data if i is not None))

                def arrange(arrays: list[np.ndarray]) -> np.ndarray:
                    given = dict(zip(moved, arrays, strict=True))
                    values = [given.get(x, tf.zeros(shapes[x].shape)) for x in call.inputs]
                    signals = [Signal(tf.convert_to_tensor(x), no_grid()) for x in values]
                    return call.run(signals, Mode.FLOAT)[0].values.numpy()

                return TensorOrigin(call.origin, shape, moved, arrange)
        keeps_values = op.only_trains or site.op in ("Quantize", "TrainingOnly")
        keeps_places = keeps_values or op.pointwise or site.attrs.get("kind") == "scale"
        gives = None if keeps_values else _PROBABILITIES.get(site.op, ValueKind.ANY)
        if keeps_places and len(reals) == 1 and shapes[reals[0]] == shapes[key]:
            return TensorOrigin(call.origin, shape, reals, gives=gives)
        is_dense = site.attrs.get("kind") == "dense" and len(shape) == 2
        scores_classes = is_dense or site.op.endswith("Softmax")
        return TensorOrigin(call.origin, shape, scores_classes=scores_classes, gives=gives)

    outputs = zip(feeding.model_ports(replay.model)[1], replay.outputs, strict=True)
    return [trace_layout(port.name, key, step_for) for port, key in outputs]
