"""Refusing a layer call that no file could compute correctly, whatever its format.

`lowering.py` checks each call here before a back end sees it.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from kqat.core import KqatError
from kqat.core.numerics.grid import Grid
from kqat.formats.deployed.builder import CHECKED_SIZES, StaticValue
from kqat.formats.deployed.content import FREE
from kqat.formats.deployed.layer_view import LayerView
from kqat.ir import Instruction, apply, op_named

# Two such scales multiply to near the end of float32. No model that still works comes close.
_LARGEST_SCALE = 2.0**40


def check_call(view: LayerView, has_free_batch: bool) -> None:
    """Raise a `KqatError` if no file could compute the call correctly.

    Args:
        view: The call.
        has_free_batch: Whether it must be right at every batch size.
    """
    call = view.call
    if call.site.op == "Linear":
        kernel = call.layer.deployed_weights(view.signals[0], call.site_index)
        _check_scales(call.name, "weights", np.asarray(kernel.grid.scale))
    if call.site.format is not None:
        _check_scales(call.name, "output", np.asarray(Grid.unpack(view.results[0][0].grid).scale))
    if has_free_batch:
        _check_any_batch(view)
    if call.site.op in ("Cast", "Equal", "NotEqual"):
        _check_unrounded(view)


def _check_scales(layer: str, what: str, scales: np.ndarray) -> None:
    """Refuse a grid that only a diverged training leaves behind."""
    greatest = np.max(scales)
    if not (np.min(scales) > 0 and greatest < _LARGEST_SCALE):
        raise KqatError(
            f"Training has diverged at layer '{layer}': the scale of its {what} is {greatest:.2g}. "
            "Load a checkpoint from before that, and train with a lower learning rate."
        )


def _check_unrounded(view: LayerView) -> None:
    """Refuse a cast of real values, or a test for one value, that would get integer codes."""
    x = view.computed(0)
    if x is not None and x.scale is not None and view.signals[0][0].values.dtype.is_floating:
        raise view.builder.refusal(
            "it needs the exact values of an input, which integer codes do not hold. Export with "
            "io_dtype='float32', or give the model that column as an input of integers."
        )


def _check_any_batch(view: LayerView) -> None:
    """Refuse a call that would be right at the probed batch sizes, but not at every size."""
    b, call = view.builder, view.call
    is_convolution = call.site.op == "Linear" and call.layer.linear.kind != "dense"
    has_window = is_convolution or call.site.op in ("MaxPool", "AvgPool")
    if has_window and FREE in view.tensor(0).open_shape[1:]:
        raise b.batch_refusal("its window moves along the batch")
    if call.site.op == "Linear" and any(view.fixed(i).follows_batch for i in range(1, view.count)):
        raise b.batch_refusal("its weights depend on the batch size")
    if not _is_linear_in_batch(view):
        raise b.batch_refusal()


def _is_linear_in_batch(view: LayerView) -> bool:
    """Whether each number that the call's program derives from the batch size is linear in it.

    The program is the layer's arithmetic on weights and shapes. Two probes fit a line through any
    function, so each of its steps is run again at `CHECKED_SIZES`.
    """
    program, own = view.call.site.program, view.call.layer.own
    if not any(op_named(step.op).reads_shape_only for step in program.instructions):
        return True
    every = replace(program, results=range(len(program.instructions)))
    weights = own.tensors() if own else []
    probes = (every([signal.values for signal in signals], weights) for signals in view.signals)
    values = [StaticValue(list(map(np.asarray, samples))) for samples in zip(*probes, strict=True)]
    follows: list[bool] = []
    for step, value in zip(program.instructions, values, strict=True):
        operands = [values[position] for position in step.operands]
        reads_batch = any(follows[position] for position in step.operands)
        is_size = op_named(step.op).reads_shape_only or reads_batch
        follows.append(is_size and _keeps_shape(value) and value.follows_batch)
        if reads_batch and not _is_linear(step, operands, value):
            return False
    return True


def _keeps_shape(value: StaticValue) -> bool:
    return value.samples[0].shape == value.samples[-1].shape


def _is_linear(step: Instruction, operands: list[StaticValue], result: StaticValue) -> bool:
    """Whether one step of a program maps its extrapolated operands to its extrapolated result."""
    if not _keeps_shape(result) or not all(map(_keeps_shape, operands)):
        # A constant with a row for each example, which `Builder.repeated` checks.
        return step.op in ("Fill", "Tile", "BroadcastTo", "Reshape")
    for size in CHECKED_SIZES:
        found = apply(step.op, [tf.constant(x.at(size)) for x in operands], step.attrs)
        if not np.array_equal(found, result.at(size)):
            return False
    return True
