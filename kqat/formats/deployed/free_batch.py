"""Refusing a layer that would be right at the probed sizes of a free batch, but not at all."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from kqat.formats.deployed.builder import CHECKED_SIZES, Fixed
from kqat.formats.deployed.content import FREE
from kqat.formats.deployed.layer_view import LayerView
from kqat.ir.ops import op_named
from kqat.ir.program import Instruction, apply


def check_any_batch(view: LayerView) -> None:
    b, call = view.builder, view.call
    slides = call.site.op in ("MaxPool", "AvgPool") or (
        call.site.op == "Linear" and call.layer.linear.kind != "dense"
    )
    if slides and FREE in view.tensor(0).open_shape[1:]:
        raise b.batch_refusal("its window moves along the batch")
    if call.site.op == "Linear" and any(view.fixed(i).follows_batch for i in range(1, view.count)):
        raise b.batch_refusal("its weights depend on the batch size")
    if not _grows_evenly(view):
        raise b.batch_refusal()


def _grows_evenly(view: LayerView) -> bool:
    """Whether each number that the layer's program takes from the batch size is linear in that."""
    program, own = view.call.site.program, view.call.layer.own
    if not any(op_named(step.op).reads_shape_only for step in program.instructions):
        return True
    every = replace(program, results=range(len(program.instructions)))
    weights = own.tensors() if own else []
    probes = (every([signal.values for signal in signals], weights) for signals in view.signals)
    values = [Fixed(list(map(np.asarray, samples))) for samples in zip(*probes, strict=True)]
    follows: list[bool] = []
    for step, value in zip(program.instructions, values, strict=True):
        operands = [values[position] for position in step.operands]
        reads_batch = any(follows[position] for position in step.operands)
        is_size = op_named(step.op).reads_shape_only or reads_batch
        follows.append(is_size and _keeps_shape(value) and value.follows_batch)
        if reads_batch and not _is_linear(step, operands, value):
            return False
    return True


def _keeps_shape(value: Fixed) -> bool:
    return value.samples[0].shape == value.samples[-1].shape


def _is_linear(step: Instruction, operands: list[Fixed], result: Fixed) -> bool:
    if not _keeps_shape(result) or not all(map(_keeps_shape, operands)):
        # A constant with a row for each example, which `Builder.repeated` checks.
        return step.op in ("Fill", "Tile", "BroadcastTo", "Reshape")
    for size in CHECKED_SIZES:
        found = apply(step.op, [tf.constant(x.at(size)) for x in operands], step.attrs)
        if not np.array_equal(found, result.at(size)):
            return False
    return True
