"""The lowering of an embedding table that is narrower than the activations, with a scale a row.

No integer kernel looks up rows that have scales of their own, and none unpacks 4 bits. So the codes
and the scales are each looked up, and then multiplied. For a 4-bit table, a second lookup turns
each byte into its two codes.
"""

import numpy as np

from kqat.formats.deployed.builder import with_shapes
from kqat.formats.deployed.content import Tensor, packed, unpacked
from kqat.formats.litert.lowerings.builder import UNIT_GRID, centred_grid
from kqat.formats.litert.lowerings.layer_view import LayerView

_LOWEST = np.iinfo(np.int8).min


def scaled_rows(view: LayerView) -> Tensor:
    """Lower a lookup in such a table. Rows of 4 bits are packed only if their length is even."""
    b, call, ids = view.builder, view.call, view.tensor(1)
    table = call.layer.table(view.signals[0], call.site_index)
    codes, width = table.codes.numpy(), table.codes.shape[1]

    def result(role: str, like: Tensor, *last: int) -> Tensor:
        shapes = [(*results[0].values.shape[:-1], *last) for results in view.results]
        return with_shapes(b.like(like, role), shapes)

    def rows_of(role: str, stored: Tensor) -> Tensor:
        return b.add("GATHER", [stored, ids], result(role, stored, stored.shape[1]))

    if call.site.table_bits == 4 and width % 2 == 0:
        pairs = np.frombuffer(packed(codes, "int4"), np.int8).reshape(len(codes), -1)
        rows = rows_of("pairs", b.constant("table", pairs, "int8"))
        signed = b.add("CAST", [rows], b.like(rows, "bytes", dtype="int32"))
        offset = b.constant("offset", [-_LOWEST])
        index = b.add("ADD", [signed, offset], b.like(signed, "index"))
        every_byte = np.arange(_LOWEST, -_LOWEST, dtype=np.int8).tobytes()
        halves = unpacked(every_byte, "int4").reshape(-1, 2)
        stored = b.constant("halves", halves, "int8", **UNIT_GRID)
        split = b.add("GATHER", [stored, index], result("split", stored, width // 2, 2))
        rows = b.reshape(split, result("rows", stored, width))
    else:
        rows = rows_of("rows", b.constant("table", codes, "int8", **UNIT_GRID))

    # Each row's scale is a whole multiple of `table.unit`, which is stored in one byte.
    grid = centred_grid(table.unit) | {"zero_point": np.array([_LOWEST], np.int64)}
    stored = b.constant("scales", table.multiples.numpy() + _LOWEST, "int8", **grid)
    operands = [rows, rows_of("row_scales", stored)]
    if view.output.dtype == "int16":
        wide = {"dtype": "int16", "zero_point": np.zeros(1, np.int64)}
        operands = [b.requantized(x, b.like(x, "wide", **wide)) for x in operands]
    return b.add("MUL", operands, view.output)
