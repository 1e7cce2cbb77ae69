"""TensorFlow's two slices as one plain range an axis, which every format can state."""

from collections.abc import Sequence
from typing import Any

from kqat.formats.deployed.builder import CHECKED_SIZES, Builder, Fixed

_HUGE_BATCH = 2**20


def kept_spans(
    builder: Builder, shape: Fixed, limits: Sequence[Fixed], attrs: dict[str, Any]
) -> list[range | None]:
    """The positions kept on each axis, or None for all. A plain Slice has two `limits`."""
    found = []
    for batch_size in (1, *CHECKED_SIZES, _HUGE_BATCH):
        values, sizes = [limit.at(batch_size) for limit in limits], shape.at(batch_size)
        if len(limits) == 2:
            triples = zip(*values, sizes, strict=True)
            spans = [
                range(first, end if count < 0 else first + count) for first, count, end in triples
            ]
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
    """The positions that a StridedSlice keeps along each axis of its operand."""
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
