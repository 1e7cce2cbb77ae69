"""The ONNX nodes of the operators that move, copy or resize values.

`operators.ROWS` names these functions. Where it can, each works in the layout that its operand
already has, so that no Transpose is needed.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from kqat.core import KqatError
from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.deployed.open_sizes import size_is_fixed
from kqat.formats.onnx.writer import Stored, Writer, as_in_model, channels_first, working_type

# The end of a backward slice that includes position 0. In ONNX, -1 would mean the last position.
_BEFORE_THE_FIRST = np.iinfo(np.int32).min


def transpose(w: Writer, op: Operator) -> None:
    """Record a transpose without any node: the same stored value, with another layout."""
    x, y = op.tensors
    found = Stored(w.read(x), as_in_model(len(x.shape))) if x.data is not None else w.stored[x]
    w.stored[y] = replace(found, order=tuple(map(op.options["axes"].index, found.order)))


def reshape(w: Writer, op: Operator) -> None:
    """Write a reshape. If it keeps the batch and the channels, those may stay first."""
    x, target, y = op.tensors
    if target.data is None:
        w.put(y, w.node("Reshape", [w.read(x), w.read_as(target, "int64")]))
        return
    ranks = len(x.shape), len(y.shape)
    same_ends = (x.open_shape[i] == y.open_shape[i] and x.shape[i] == y.shape[i] for i in (0, -1))
    stays_first = min(ranks) > 2 and all(same_ends) and w.order_of(x) == channels_first(ranks[0])
    before, after = map(channels_first if stays_first else as_in_model, ranks)
    if x.open_shape == y.open_shape:
        w.stored[y] = Stored(w.read(x, w.order_of(x)), w.order_of(x))
    else:
        w.put(y, w.reshaped(w.read(x, before), [y.open_shape[axis] for axis in after]), after)


def concatenation(w: Writer, op: Operator) -> None:
    order = w.order_of(*op.tensors[:-1])
    parts = [w.read(x, order) for x in op.tensors[:-1]]
    w.finish(op, w.node("Concat", parts, axis=order.index(op.options["axis"])), order)


def sliced(w: Writer, op: Operator) -> None:
    x, y = op.tensors
    order, rows = w.order_of(x), []
    for axis, span in enumerate(op.options["spans"]):
        if span is not None:
            end = span.stop if span.stop >= 0 else _BEFORE_THE_FIRST
            rows.append((span.start, end, order.index(axis), span.step))
    limits = map(w.integers, ("starts", "ends", "axes", "steps"), np.array(rows).T)
    w.put(y, w.node("Slice", [w.read(x, order), *limits]), order)


def pad(w: Writer, op: Operator) -> None:
    """Write a padding. Zeros around an image are left to the reader, such as a convolution."""
    (x, *fill, y), paddings, mode = op.tensors, op.options["paddings"], op.options["mode"]
    is_around_image = len(x.shape) > 2 and not paddings[[0, -1]].any()
    order = w.order_of(x)
    if is_around_image and not fill and not mode:
        if x.scale is not None and op.options.get("feeds_window"):
            order = channels_first(len(x.shape))
        w.stored[y] = Stored(w.read(x, order), order, paddings[list(order)])
        return
    name = w.read(x, order)
    if mode == "SYMMETRIC":  # which ONNX lacks
        for axis in np.flatnonzero(paddings.any(1)):
            positions = np.pad(range(x.shape[axis]), paddings[axis], "symmetric")
            name = _gather_at(w, name, order.index(axis), positions)
    else:
        pads = w.integers("pads", paddings[list(order)].T.ravel())
        operands = [name, pads, *map(w.read, fill)]
        name = w.node("Pad", operands, mode="reflect" if mode else "constant")
    w.put(y, name, order)


def pad_by(w: Writer, op: Operator) -> None:
    """Write a padding whose widths follow open sizes."""
    (x, *fill, paddings, y), mode = op.tensors, op.options["mode"]
    if mode == "SYMMETRIC":
        raise size_is_fixed(op.layer)
    pads = w.reshaped(w.read_as(paddings, "int64", (1, 0)), [-1])
    operands = [w.read(x), pads, *map(w.read, fill)]
    w.put(y, w.node("Pad", operands, mode="reflect" if mode else "constant"))


def _gather_at(w: Writer, name: str, axis: int, positions: np.ndarray) -> str:
    return w.node("Gather", [name, w.integers("positions", positions)], axis=axis)


def repeated(w: Writer, op: Operator) -> None:
    """Write a Tile or a BroadcastTo."""
    x, sizes, y = op.tensors
    counts = w.read(sizes) if sizes.data is None else w.integers("sizes", sizes.array())
    w.put(y, w.node("Tile" if op.kind == "Tile" else "Expand", [w.read(x), counts]))


def from_batch_size(w: Writer, op: Operator) -> None:
    """Write the integers `slope * batch size + offset`, from the shape of an input."""
    x, y = op.tensors
    stored = w.stored[x]
    size = _gather_at(w, w.node("Shape", [stored.name]), 0, np.array(stored.order.index(0)))
    scaled = w.node("Mul", [size, w.integers("slope", op.options["slope"])])
    w.put(y, w.node("Add", [scaled, w.integers("offset", op.options["offset"])]))


def gather(w: Writer, op: Operator) -> None:
    """Write a gather, such as an embedding's lookup. One with batch axes needs GatherND."""
    (x, ids, _), axis = op.tensors, op.options["axis"]
    shared = op.options["batch_dims"] % len(ids.shape) if op.options["batch_dims"] else 0
    indices = w.read_as(ids, "int64" if shared else working_type(ids))
    if shared and shared != axis:
        raise KqatError(
            f"Layer '{op.layer}' cannot be written to an .onnx file: it gathers with batch_dims "
            "on a later axis. Transpose that axis to follow the batch axes."
        )
    if shared:
        columns = w.unsqueezed(indices, [-1])
        name = w.node("GatherND", [w.read(x), columns], batch_dims=shared)
    elif x.data is not None and x.scale is not None and not w.device.is_symmetric:
        name = _look_up_rows(w, x, indices, axis)
    else:
        name = w.node("Gather", [w.read(x), indices], axis=axis)
    w.finish(op, name)


def _look_up_rows(w: Writer, table: Tensor, indices: str, axis: int) -> str:
    """Gather a table's codes and then dequantize them, so that no run dequantizes it all."""
    codes = w.codes("table", table, table.array())
    if table.dtype == "int4":  # which Gather does not take
        codes = w.cast(codes, "int4", "int8")
    rows = w.node("Gather", [codes, indices], axis=axis)
    if len(table.scale) == 1 and table.dtype != "int4":
        return w.node("DequantizeLinear", [rows, *w.grid(table, role="table_")])
    scales = w.node("Gather", [w.scales("table_scale", table), indices])
    scales = w.unsqueezed(scales, [-1])
    return w.node("Mul", [w.signed_floats(rows, table), scales])


def blocks(w: Writer, op: Operator) -> None:
    """Write a DepthToSpace or a SpaceToDepth."""
    order = channels_first(4)
    name = w.node(op.kind, [w.read(op.tensors[0], order)], blocksize=op.options["block_size"])
    w.put(op.outputs[0], name, order)


def resize(w: Writer, op: Operator) -> None:
    """Write a nearest-neighbour or bilinear resize that samples where TensorFlow does."""
    (x, *sizes, y), order, options = op.tensors, channels_first(4), op.options
    name, factors = w.read(x, order), np.divide(y.shape[1:3], x.shape[1:3])
    is_whole, is_nearest = not np.any(factors % 1), op.kind == "ResizeNearestNeighbor"
    corners, centres = options["align_corners"], options["half_pixel_centers"]
    if is_nearest and (corners or not is_whole) and not sizes:
        # Runtimes break ties in their own ways, so TensorFlow's choices are written out.
        for axis, (old, new) in enumerate(zip(x.shape[1:3], y.shape[1:3], strict=True), 2):
            column = tf.reshape(tf.range(old), [1, old, 1, 1])
            picks = tf.raw_ops.ResizeNearestNeighbor(
                images=column, size=[new, 1], align_corners=corners, half_pixel_centers=centres
            )
            name = _gather_at(w, name, axis, np.ravel(picks))
        return w.put(y, name, order)
    if is_whole and not sizes:
        target = [w.array("scales", [1, 1, *factors])]
    else:
        leading = _gather_at(w, w.node("Shape", [name]), 0, np.arange(2))
        wanted = w.read_as(sizes[0], "int64") if sizes else w.integers("sizes", y.shape[1:3])
        target = ["", w.node("Concat", [leading, wanted], axis=0)]
    mapping = "half_pixel" if centres and (sizes or not is_nearest) else "asymmetric"
    how = {"coordinate_transformation_mode": "align_corners" if corners else mapping}
    rounding = "round_prefer_ceil" if corners or mapping == "half_pixel" else "floor"
    how |= {"mode": "nearest", "nearest_mode": rounding} if is_nearest else {"mode": "linear"}
    return w.put(y, w.node("Resize", [name, "", *target], (), **how), order)
