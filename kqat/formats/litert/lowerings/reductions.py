"""The lowering of means and sums, whose own kernels add in 32 bits and are slow on int16."""

import math
from collections.abc import Sequence

import numpy as np

from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.lowerings import general
from kqat.formats.litert.lowerings.builder import Builder, centred_grid
from kqat.formats.litert.lowerings.layer_view import LayerView

_MOST_INT16_TERMS = 2**16 - 1  # that cannot overflow 32 bits


def mean_or_sum(view: LayerView) -> Tensor:
    """Lower a mean or a sum. On int16 it mostly becomes a FULLY_CONNECTED with a kernel of ones.

    That product adds in 64 bits. Along the last axis it is also twenty times as fast as MEAN.
    """
    b, x = view.builder, view.tensor(0)
    if x.dtype != "int16":
        return general.reduction(view)
    axes = sorted(set(view.axes(1, len(x.shape))))
    if any(x.open_shape[axis] == FREE for axis in axes):
        raise b.batch_refusal("its 16-bit sum over the batch could overflow")
    count, is_mean = math.prod(x.shape[axis] for axis in axes), view.kind == "MEAN"
    is_along_rows = axes == [len(x.shape) - 1]
    if is_mean and count <= _MOST_INT16_TERMS and not is_along_rows:
        return general.reduction(view)

    weight = 1 / count if is_mean else 1
    ones = b.constant("ones", np.ones((1, count)), "int8", **centred_grid(weight))
    bias = b.constant("bias", [0], "int64", **centred_grid(x.scale[0] * np.float32(weight)))
    if is_along_rows and view.attrs["keep_dims"]:
        return b.add("FULLY_CONNECTED", [x, ones, bias], view.output, keepNumDims=True)
    rows = b.reshaped(with_axes_last(b, x, axes), (FREE, count))
    sums = b.like(view.output, "sums", open_shape=(FREE, 1))
    b.add("FULLY_CONNECTED", [rows, ones, bias], sums)
    return b.reshape(sums, view.output)


def with_axes_last(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Give a tensor whose values lie in memory as if `axes` were the last axes of `x`.

    No TRANSPOSE is added if only axes of size 1 would move, so the caller must reshape the result.
    """
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    moved = [axis for axis in order if x.open_shape[axis] != 1]
    return x if moved == sorted(moved) else b.transposed(x, order)
