"""TensorFlow's Slice and StridedSlice as one plain range for each axis.

Every format can state such ranges, so no back end has to interpret StridedSlice's five masks.
"""

from collections.abc import Sequence
from typing import Any

from kqat.formats.deployed.builder import CHECKED_SIZES, Builder, StaticValue

_HUGE_BATCH = 2**20  # larger than any limit that a slice of the batch axis is likely to have


def kept_spans(
    builder: Builder, shape: StaticValue, limits: Sequence[StaticValue], attrs: dict[str, Any]
) -> list[range | None]:
    """Work out which positions a slice keeps.

    Args:
        builder: Names the layer in an error.
        shape: The shape of the sliced tensor.
        limits: The begin and size of a Slice, or the begin, end and strides of a StridedSlice.
        attrs: The masks of a StridedSlice.

    Returns:
        For each axis of the sliced tensor, a range, or None if the whole axis is kept.

    Raises:
        KqatError: If the positions depend on the size of a free batch.
    """
    found = []
    for batch_size in (1, *CHECKED_SIZES, _HUGE_BATCH):
        values, sizes = [limit.at(batch_size) for limit in limits], shape.at(batch_size)
        if len(limits) == 2:
            triples = zip(*values, sizes, strict=True)
            spans = [range(first, size if n < 0 else first + n) for first, n, size in triples]
        else:
            spans = _strided_spans(values, sizes, attrs)
        found.append([(span, span == range(size)) for span, size in zip(spans, sizes, strict=True)])
    kept: list[range | None] = []
    for probes in zip(*found, strict=True):
        ranges, are_whole = zip(*probes, strict=True)
        if not all(are_whole) and len(set(ranges)) > 1:
            raise builder.batch_refusal("it slices the batch axis")
        kept.append(None if all(are_whole) else ranges[0])
    return kept


def _strided_spans(limits: Any, shape: Any, attrs: dict[str, Any]) -> list[range]:
    """List the positions that a StridedSlice keeps along each axis of its operand."""
    begin, end, strides = limits

    def has(flag: str, index: int) -> bool:
        return bool(attrs[f"{flag}_mask"] & (1 << index))

    used = [i for i in range(len(begin)) if has("ellipsis", i) or not has("new_axis", i)]
    slices: list[slice] = []
    for i in used:
        if has("ellipsis", i):
            slices += [slice(None)] * (len(shape) - len(used) + 1)
        elif has("shrink_axis", i):
            slices.append(slice(begin[i], begin[i] + 1 or None))
        else:
            start, stop = None if has("begin", i) else begin[i], None if has("end", i) else end[i]
            slices.append(slice(start, stop, strides[i]))
    slices += [slice(None)] * (len(shape) - len(slices))
    return [range(size)[part] for size, part in zip(shape, slices, strict=True)]
