"""Finding the pruned and the clustered kernels of a graph, and telling the user of them."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from kqat.convert.build.naming import owner_name
from kqat.convert.passes.placement import Placed
from kqat.core import compat
from kqat.core.numerics.structure import Structure, find_structure
from kqat.ir.inlining import reach
from kqat.ir.node import Node

_READ_KERNELS = ("Linear", "BatchMatMulV2", "GatherV2")
_MOST_NAMED = 5


def find_structures(placed: Placed) -> dict[int, Structure]:
    """By the variable's id, the structures that training is to keep."""
    found: dict[int, Structure | None] = {}
    for node, choice in placed.choices.items():
        for variable, is_table in _kernels(node) if choice.scheme.keep_structure else ():
            if id(variable) not in found and not _is_kept_nonnegative(variable):
                found[id(variable)] = find_structure(variable.numpy(), is_table)
    return {key: structure for key, structure in found.items() if structure is not None}


def warn_of_structures(model: compat.Model, graphs: Sequence[Placed]) -> None:
    """Name the kernels whose pattern training will keep, as only their values speak for that."""
    structures = {key: x for placed in graphs for key, x in find_structures(placed).items()}
    # A rule finds the layer that the model calls, which may hold the kernel in a cell.
    names = {
        id(variable): owner_name(node) or model.name
        for placed in graphs
        for node in placed.choices
        for variable, _ in _kernels(node)
    }
    found = [(names[key], structure) for key, structure in structures.items()]
    if not found:
        return
    # Those that are likeliest to be something else come first, so that they are named.
    found.sort(key=lambda pair: not pair[1].has_zero_rows)
    listed = ", ".join(f"'{name}' ({structure})" for name, structure in found[:_MOST_NAMED])
    more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
    doubt = (
        f" Layer '{found[0][0]}' has whole rows of zeros, which may be new inputs."
        if found[0][1].has_zero_rows
        else ""
    )
    warnings.warn(
        f"kqat takes the kernels of these layers as pruned or clustered: {listed}{more}. Training "
        f"keeps their zeros at zero, and their equal weights equal.{doubt} To let all weights "
        "learn, pass keep_structure=False, or a kqat.Rule with it for one layer.",
        stacklevel=2,
    )


def _kernels(node: Node) -> Iterator[tuple[compat.Variable, bool]]:
    """The variables that may be the node's kernels, each with whether it is a table."""
    if node.op in _READ_KERNELS and not node.inline:
        operands = node.inputs[:2]  # a third is a bias, which in a GRU is a matrix too
        for source in reach([x for x in operands if x.inline]):
            if source.op == "Variable" and source.is_float:
                yield source.payload, node.op == "GatherV2"
    elif node.op == "FloatLayer" and not node.attrs.get("is_part"):
        for facts in compat.weight_facts(node.payload):
            if facts.learnable:
                yield facts.variable, facts.name == "embeddings"


def _is_kept_nonnegative(variable: compat.Variable) -> bool:
    """The zeros of such a kernel are its constraint's, and come and go in float too."""
    constraint = variable.constraint
    return constraint is not None and not np.any(
        constraint(-tf.ones(variable.shape, variable.dtype))
    )
