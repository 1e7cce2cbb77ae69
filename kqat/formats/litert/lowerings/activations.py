"""The lowerings of activation functions.

Where LiteRT has no integer kernel for a function, it becomes a lookup table.
"""

import math

import numpy as np

from kqat.formats.deployed.content import Tensor
from kqat.formats.litert.lowerings.builder import centred_grid
from kqat.formats.litert.lowerings.general import Lowering
from kqat.formats.litert.lowerings.layer_view import LayerView

# The kernels abort on a scale near 2^-26. Logits so close together all give the same result.
_LEAST_LOGIT_SCALE = 2.0**-20
_SATURATED = 16.0  # from here on, a sigmoid and a tanh have their last code


def clamp(view: LayerView) -> Tensor:
    """Lower a clamp as a RELU or a QUANTIZE, which rescales, and then any limits that are left.

    It never writes RELU6, whose kernel in TFLite Micro does not rescale.
    """
    low, high = view.attrs["low"], view.attrs["high"]
    kind, rest = ("RELU", (None, high)) if low == 0 else ("QUANTIZE", (low, high))
    b = view.builder
    return view.clamped(lambda y, _: b.add(kind, [view.tensor(0)], y), rest, can_fuse=False)


def table(view: LayerView) -> Tensor:
    """Lower any function of one value as a GATHER from a table of its results.

    The layer is run here on every code that its input can take, so the table is exact.
    """
    b, x, call = view.builder, view.tensor(0), view.call
    grid = view.signals[0][0].grid
    lowest, highest = (int(code) for code in x.codes(np.asarray(grid)[1:3]))
    if call.op.inverts_variance and x.dtype == "int16":
        # No variance is negative, which halves the table.
        floor = b.codes_like(x, "limit", [0])
        index, lowest = b.plain_codes(b.add("MAXIMUM", [x, floor], b.like(x, "positive"))), 0
    else:
        codes, offset = b.plain_codes(x), b.constant("offset", [-lowest])
        index = b.add("ADD", [codes, offset], b.like(codes, "index"))
    results = view.results_for(x.real(np.arange(lowest, highest + 1)))
    entries = b.codes_like(view.output, "table", results)
    return b.add("GATHER", [entries, index], view.output)


def kernel_or_table(lowering: Lowering) -> Lowering:
    """Use `lowering` for int8 if the target has that kernel, and a lookup table otherwise."""

    def lower(view: LayerView) -> Tensor:
        is_missing = view.call.site.op in view.builder.device.looked_up
        return table(view) if is_missing or view.tensor(0).dtype != "int8" else lowering(view)

    return lower


def saturating(view: LayerView) -> Tensor:
    """Lower a sigmoid or a tanh. Their kernels overflow on a scale above 1, so that is refined."""
    b, x = view.builder, view.tensor(0)
    if x.scale[0] > 1:
        step = min(float(x.scale[0]), _SATURATED)
        finer = b.like(x, "subdivided", **centred_grid(step / math.ceil(step)))
        x = b.scaled(x, step / float(x.scale[0]), finer)
    return view.clamped(lambda y, _: b.add(view.kind, [x], y))


def softmax(view: LayerView) -> Tensor:
    """Lower a softmax or a log-softmax over the last axis."""
    b, x = view.builder, view.tensor(0)
    if x.dtype == "int8" and x.scale[0] < _LEAST_LOGIT_SCALE:
        coarser = b.like(x, "logits", scale=np.array([_LEAST_LOGIT_SCALE], np.float32))
        x = b.add("QUANTIZE", [x], coarser)
    if view.kind == "LOG_SOFTMAX":
        return b.add(view.kind, [x], view.output)
    return b.add(view.kind, [x], view.output, beta=1.0)
