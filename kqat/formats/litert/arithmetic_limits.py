"""Refusing numbers that the integer kernels cannot hold: steep rescalings, and huge sums."""

import math
from collections.abc import Sequence

import numpy as np

from kqat.core.errors import KqatError
from kqat.core.numerics.grid import MAX_MULTIPLIER
from kqat.formats.deployed.content import File, Operator, Tensor

_COARSEST_WIDE_LOGITS = 5.0  # the kernel multiplies 16-bit differences by 6,553.5 times this
_KERNEL_CHANNELS = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0, "DEPTHWISE_CONV_2D": 3}


def check_rescaling(operators: Sequence[Operator]) -> None:
    """Explain a kernel's refusal, if the cause is an output range far too fine for the inputs."""
    for op in operators:
        *scales, own = (0.0 if x.scale is None else float(x.scale.max()) for x in op.tensors)
        if op.kind in _KERNEL_CHANNELS:
            scales = [float(_input_of(op).scale[0] * op.tensors[1].scale.max())] if own else [0.0]
        read = math.prod(scales) if op.kind in ("MUL", "BATCH_MATMUL") else max(scales)
        if own and read > 1.1 * MAX_MULTIPLIER * own:
            raise KqatError(
                f"Layer '{op.layer}' has a range {read / own:.3g} times as fine as its inputs, "
                "which no integer kernel can rescale to. If you gave it that range, widen it. "
                "Otherwise training has diverged: load a checkpoint from before that, and train "
                "with a lower learning rate."
            )


def check_sums(file: File) -> None:
    """Refuse an operator whose accumulator could overflow on some input."""
    for op in file.operators():
        if op.in_island or op.outputs[0].scale is None:
            continue
        if op.kind in _KERNEL_CHANNELS and _greatest_product(op) >= _room(op):
            raise KqatError(
                f"The sums of layer '{op.layer}' could overflow, as its kernel's quantizer is too "
                "fine for its bias or its size. Use kqat's own quantizer there, or export to .pb."
            )
        x = op.tensors[0]
        if op.kind == "SOFTMAX" and x.dtype == "int16" and x.scale[0] >= _COARSEST_WIDE_LOGITS:
            raise KqatError(
                f"The logits of layer '{op.layer}' reach {_reach(x) * x.scale[0]:.2g}, which "
                "overflows a 16-bit softmax. Give it 8 bits with a Rule. If training has diverged, "
                "load a checkpoint from before that."
            )
        if _greatest_sum(op) >= 2**31:
            raise KqatError(
                f"Layer '{op.layer}' adds up so many values that 32 bits could overflow. Do it in "
                "two steps over fewer values each, or export to .pb."
            )


def _reach(x: Tensor) -> int:
    """The greatest distance of a code from the zero point."""
    stored, zero = np.iinfo(x.dtype), int(x.zero_point[0])
    return max(stored.max - zero, zero - stored.min)


def _room(op: Operator) -> int:
    # With a 64-bit bias the kernels rescale from 48 bits.
    return 2**47 if op.tensors[-2].dtype == "int64" else 2**31


def _greatest_product(op: Operator) -> int:
    kernel, bias = np.moveaxis(op.tensors[1].array(), _KERNEL_CHANNELS[op.kind], 0), op.inputs[-1]
    sums = np.abs(kernel.reshape(len(kernel), -1)).sum(1, dtype=np.int64) * _reach(_input_of(op))
    return int(np.max(sums + (np.abs(np.float64(bias.array())) if bias else 0)))


def _input_of(op: Operator) -> Tensor:
    """The activations that an operator with a kernel reads."""
    return op.tensors[2 if op.kind == "TRANSPOSE_CONV" else 0]


def _greatest_sum(op: Operator) -> int:
    x, y = op.tensors[0], op.outputs[0]
    if op.kind in ("MEAN", "SUM"):
        return _reach(x) * math.prod(x.shape) // math.prod(y.shape)
    if op.kind == "AVERAGE_POOL_2D":
        window = np.minimum((op.options.filterHeight, op.options.filterWidth), x.shape[1:3])
        return _reach(x) * int(window.prod())
    if op.kind == "BATCH_MATMUL" and x.dtype == "int8":
        return _reach(x) * _reach(op.tensors[1]) * x.shape[-2 if op.options.adjX else -1]
    return 0
