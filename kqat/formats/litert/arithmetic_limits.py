"""Checks for numbers that LiteRT's integer kernels cannot hold: huge sums and steep rescalings.

A kernel whose accumulator overflows gives wrong results without any error. So `writing.py` checks
the worst case of every sum. A kernel does refuse a steep rescaling, but does not say why.
`smoke_tests.py` then looks for the cause here.
"""

import math
from collections.abc import Sequence

import numpy as np

from kqat.core import KqatError
from kqat.core.numerics.grid import MAX_MULTIPLIER
from kqat.formats.deployed.content import File, Operator, Tensor

_COARSEST_WIDE_LOGITS = 5.0  # the kernel multiplies 16-bit differences by 6,553.5 times this
# For each operator with weights, the axis of its kernel that holds the output channels.
_KERNEL_CHANNELS = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0, "DEPTHWISE_CONV_2D": 3}


def check_rescaling(operators: Sequence[Operator]) -> None:
    """Raise a KqatError if an operator's output scale is far too fine for its inputs' scales."""
    for op in (op for op in operators if not op.outputs[0].is_float):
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
    """Raise a KqatError that names the layer, if an accumulator could overflow on some input."""
    for op in file.operators():
        if op.in_float_layer or op.outputs[0].scale is None:
            continue
        if op.kind in _KERNEL_CHANNELS and _could_overflow(op):
            raise KqatError(
                f"The sums of layer '{op.layer}' could overflow, as its kernel's quantizer is too "
                "fine for its bias or its size. Use kqat's own quantizer there, or export to .pb."
            )
        x = op.tensors[0]
        if op.kind == "SOFTMAX" and x.dtype == "int16" and x.scale[0] >= _COARSEST_WIDE_LOGITS:
            greatest = _greatest_offset(x) * x.scale[0]
            raise KqatError(
                f"The logits of layer '{op.layer}' reach {greatest:.2g}, which "
                "overflows a 16-bit softmax. Give it 8 bits with a Rule. If training has diverged, "
                "load a checkpoint from before that."
            )
        if _greatest_sum(op) >= 2**31:
            raise KqatError(
                f"Layer '{op.layer}' adds up so many values that 32 bits could overflow. Do it in "
                "two steps over fewer values each, or export to .pb."
            )


def _greatest_offset(x: Tensor) -> int:
    """The greatest distance of a code from the zero point."""
    stored, zero = np.iinfo(x.dtype), int(x.zero_point[0])
    return max(stored.max - zero, zero - stored.min)


def _could_overflow(op: Operator) -> bool:
    """Whether some input would overflow the accumulator of a convolution or a Dense layer."""
    kernel, bias = np.moveaxis(op.tensors[1].array(), _KERNEL_CHANNELS[op.kind], 0), op.inputs[-1]
    weights = np.abs(kernel.reshape(len(kernel), -1)).sum(1, dtype=np.int64)
    biases = np.abs(np.float64(bias.array())) if bias else 0
    # With a 64-bit bias the kernels rescale from 48 bits.
    limit = 2**47 if op.tensors[-2].dtype == "int64" else 2**31
    return np.max(weights * _greatest_offset(_input_of(op)) + biases) >= limit


def _input_of(op: Operator) -> Tensor:
    """The activations that an operator with a kernel reads."""
    return op.tensors[2 if op.kind == "TRANSPOSE_CONV" else 0]


def _greatest_sum(op: Operator) -> int:
    """The most that a reduction, a pool or a matrix product can add up in 32 bits. 0 for others."""
    x, y = op.tensors[0], op.outputs[0]
    if op.kind in ("MEAN", "SUM"):
        return _greatest_offset(x) * math.prod(x.shape) // math.prod(y.shape)
    if op.kind == "AVERAGE_POOL_2D":
        window = np.minimum((op.options.filterHeight, op.options.filterWidth), x.shape[1:3])
        return _greatest_offset(x) * int(window.prod())
    if op.kind == "BATCH_MATMUL" and x.dtype == "int8":
        terms = x.shape[-2 if op.options.adjX else -1]
        return _greatest_offset(x) * _greatest_offset(op.tensors[1]) * terms
    return 0
