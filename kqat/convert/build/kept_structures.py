"""Finding the pruned and the clustered kernels of a graph, and telling the user of them.

A kernel's structure is its pattern of zeros, or of equal weights. Plain training would destroy it,
so the copy of such a kernel is told to keep it. `core/numerics/structure.py` recognizes the
patterns.
"""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from kqat.convert.passes.grids import PlacedGraph
from kqat.core import compat
from kqat.core.numerics.structure import Structure, find_structure
from kqat.ir import Node, variables

_READ_KERNELS = ("Linear", "BatchMatMulV2", "GatherV2")
_MOST_NAMED = 5  # layers that the warning lists


def find_structures(placed: PlacedGraph) -> dict[int, Structure]:
    """Find the structures that training is to keep, by the id of the float variable."""
    found: dict[int, Structure | None] = {}
    for node, choice in placed.choices.items():
        for variable, is_table in _kernels(node) if choice.scheme.keep_structure else ():
            if id(variable) not in found and not _is_kept_nonnegative(variable):
                found[id(variable)] = find_structure(variable.numpy(), is_table)
    return {key: structure for key, structure in found.items() if structure is not None}


def warn_of_structures(model: compat.Model, graphs: Sequence[PlacedGraph]) -> None:
    """Name the kernels whose pattern training will keep, since kqat only guessed it from values.

    `graphs` are the graphs of the float `model` and of its parts.
    """
    structures = {key: x for placed in graphs for key, x in find_structures(placed).items()}
    # A rule finds the layer that the model calls, which may hold the kernel in a cell.
    names = {
        id(variable): node.owner_name or model.name
        for placed in graphs
        for node in placed.choices
        for variable, _ in _kernels(node)
    }
    found = [(names[key], structure) for key, structure in structures.items()]
    if not found:
        return
    # Whole rows of zeros are the likeliest not to be pruning, so they come first and are named.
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
    """Yield the variables that may be the node's kernels, each with whether it is an embedding."""
    if node.op in _READ_KERNELS and not node.inline:
        operands = node.inputs[:2]  # a third is a bias, which in a GRU is a matrix too
        for source in variables(operands):
            if source.is_float:
                yield source.payload, node.op == "GatherV2"
    elif node.op == "FloatLayer" and not node.is_part:
        for facts in compat.describe_weights(node.payload):
            if facts.learnable:
                yield facts.variable, facts.name == "embeddings"


def _is_kept_nonnegative(variable: compat.Variable) -> bool:
    """Whether a constraint sets negative weights to zero. Such zeros come and go in float too."""
    constraint = variable.constraint
    return constraint is not None and not np.any(
        constraint(-tf.ones(variable.shape, variable.dtype))
    )
