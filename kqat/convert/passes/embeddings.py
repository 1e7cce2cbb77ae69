"""Embedding tables: which have a scale for each row, and which are also a Dense layer's kernel.

An ordinary table has one scale, and the rows that are looked up lie on a grid derived from it. A
table with a scale for each row can be narrower, and its result has a free grid. `placement.py` uses
this module before and while it places grids.
"""

from dataclasses import replace

from kqat.convert.passes.choices import Choice
from kqat.core.numerics.grid import NARROW
from kqat.core.quantizers import WeightQuantizer
from kqat.core.tensor_format import TensorFormat
from kqat.ir import Node, variables

_NARROWEST = 4  # a row's range is not clipped, so fewer bits would round most weights to 0
_KEEP_VALUES = ("Identity", "Cast", "Reshape", "StopGradient", "Transpose")


def is_embedding(node: Node) -> bool:
    """Whether the node looks up whole rows of a matrix that is computed from variables."""
    if node.op != "GatherV2" or not node.is_float or not node.inputs[0].inline:
        return False
    picks_rows = node.inputs[2].scalar == 0 and not node.attrs.get("batch_dims")
    return picks_rows and len(node.inputs[0].shape) == 2 and bool(variables(node.inputs[:1]))


def table_bits(node: Node, choice: Choice) -> int | None:
    """The width of an embedding table's codes, if the table has a scale for each row.

    A table has those scales if it is tied to a Dense layer, or is narrower than the lookup's
    result. For any other table or node, the result is None.
    """
    weights = choice.kernel_quantizer
    if not is_embedding(node) or not weights.per_channel or weights.bits > NARROW:
        return None
    if choice.is_dynamic:
        return None
    bits = _table_width(weights.bits)
    return bits if weights.is_table or bits < choice.scheme.bits[1] else None


def float_table_format(node: Node, choice: Choice) -> TensorFormat | None:
    """How a dynamic embedding's table is held. None for any other node, or a table of floats.

    It has symmetric codes and a float scale for each row or block, whatever a kernel would have.
    """
    weights = choice.kernel_quantizer
    if not (choice.is_dynamic and is_embedding(node)) or weights.bits > NARROW:
        return None
    return replace(weights, bits=_table_width(weights.bits), symmetric=True, is_table=True).format


def _table_width(bits: int) -> int:
    """The width of a table with a scale for each row, in a scheme whose weights have `bits`."""
    return _NARROWEST if bits <= _NARROWEST else NARROW


def with_tied_tables(choices: dict[Node, Choice], lookups: list[Node]) -> dict[Node, Choice]:
    """Copy the choices, and give a table and each Dense layer that reuses it one quantizer.

    A language model's head is often its embedding, transposed (Press and Wolf, 2017, "Using the
    Output Embedding to Improve Language Models"). With the same codes for both, a file holds them
    once. `lookups` are the nodes that read rows of a table.
    """
    tied = dict(choices)
    for head, choice in choices.items():
        for lookup in (x for x in lookups if _is_head_of(head, x)):
            if _may_share(choice, choices[lookup]):
                own = choice.kernel_quantizer
                shared = replace(own, bits=_table_width(own.bits), learned=False, is_table=True)
                for node in (head, lookup):
                    tied[node] = replace(choices[node], kernel_quantizer=shared)
    return tied


def _is_head_of(node: Node, lookup: Node) -> bool:
    """Whether the node's kernel is the lookup's table, transposed, with nothing folded into it."""
    if node.op != "Linear" or node.attrs["kind"] != "dense" or node.payload is not None:
        return False
    kernel, table = node.inputs[1], lookup.inputs[0]
    return tuple(kernel.shape) == tuple(table.shape)[::-1] and _source(kernel) is _source(table)


def _source(node: Node) -> Node:
    """The weight behind a node, through inline operators that only move its values."""
    return _source(node.inputs[0]) if node.inline and node.op in _KEEP_VALUES else node


def _may_share(head: Choice, lookup: Choice) -> bool:
    """Whether the user's options leave both with symmetric rows of one width."""
    is_plain = all(
        isinstance(x, WeightQuantizer)
        and x.per_channel
        and x.symmetric
        and (x.narrow_range or head.is_dynamic)
        and x.bits <= NARROW
        for x in (head.kernel_quantizer, lookup.kernel_quantizer)
    )
    is_alike = _table_width(head.scheme.bits[0]) == _table_width(lookup.scheme.bits[0])
    is_alike &= head.is_dynamic == lookup.is_dynamic
    return is_plain and is_alike and not head.has_dictated_kernel_quantizer
