"""Embedding tables that are also the kernel of a Dense layer."""

from collections.abc import Sequence
from dataclasses import replace

from kqat.convert.passes.choices import Choice
from kqat.core.numerics.grid import NARROW
from kqat.core.quantizers import WeightQuantizer
from kqat.ir.node import Node

_NARROWEST = 4  # a row's range is not clipped, so fewer bits would round most weights to 0
_KEEP_VALUES = ("Identity", "Cast", "Reshape", "StopGradient", "Transpose")


def table_width(bits: int) -> int:
    """That of an embedding with a scale for each row, in a scheme whose weights have `bits`."""
    return _NARROWEST if bits <= _NARROWEST else NARROW


def with_tied_tables(choices: dict[Node, Choice], lookups: Sequence[Node]) -> dict[Node, Choice]:
    """The choices, but that a table and the Dense layers that reuse it round it in the same way.

    A language model's head is often its embedding, transposed. With the same codes for both, a
    file holds them once. `lookups` are the nodes that read rows of a table.
    """
    tied = dict(choices)
    for head, choice in choices.items():
        for lookup in (x for x in lookups if _is_head_of(head, x)):
            if _may_share(choice, choices[lookup]):
                own = choice.kernel_quantizer
                shared = replace(own, bits=table_width(own.bits), learned=False, is_table=True)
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
    return _source(node.inputs[0]) if node.inline and node.op in _KEEP_VALUES else node


def _may_share(head: Choice, lookup: Choice) -> bool:
    """Whether the user's options leave both with symmetric rows of one width."""
    is_plain = all(
        isinstance(x, WeightQuantizer)
        and x.per_channel
        and x.bits <= NARROW
        and x.symmetric
        and x.narrow_range
        for x in (head.kernel_quantizer, lookup.kernel_quantizer)
    )
    is_alike = table_width(head.scheme.bits[0]) == table_width(lookup.scheme.bits[0])
    return is_plain and is_alike and not head.has_own_kernel_quantizer
