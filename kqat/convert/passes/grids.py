"""The records of which tensors lie on which grid.

`placement.py` fills them in, and `convert/build/` makes layers from them.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from kqat.convert.passes.choices import Choice
from kqat.core.numerics.grid import NARROW
from kqat.core.quantizers import ActivationQuantizer
from kqat.core.tensor_format import TensorFormat
from kqat.ir import Graph, Node, Placement


@dataclass(eq=False)
class GridGroup:
    """One grid, which one or more tensors lie on.

    Attributes:
        quantizer: Finds the range and rounds. None for a derived grid, which follows its table.
        format: The width and symmetry of the codes.
        producers: The nodes whose results are rounded to the grid. Other tensors only inherit it.
        merged_into: The shared grid that this one became part of, as in a union-find structure.
        loop: The recurrence that holds the grid, if any. A grid belongs to one layer, and a whole
            recurrence becomes one layer.
    """

    quantizer: Any
    format: TensorFormat
    producers: list[Node] = field(default_factory=list)
    merged_into: "GridGroup | None" = None
    loop: int | None = None

    @property
    def root(self) -> "GridGroup":
        """The group that this one has finally become part of, or else itself."""
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    @property
    def is_wide(self) -> bool:
        """Whether the codes take more than 8 bits, and so are stored as int16."""
        return self.format.bits > NARROW

    @property
    def is_free(self) -> bool:
        """Whether the range comes from the data, by kqat's own quantizer."""
        return isinstance(self.quantizer, ActivationQuantizer) and self.quantizer.range is None

    def equals(self, other: "GridGroup") -> bool:
        """Whether the two are one group, or have the same fixed or pinned range."""
        is_pinned = getattr(self.quantizer, "range", None) is not None
        return self is other or (is_pinned and self.quantizer == other.quantizer)

    def make_symmetric(self) -> None:
        """Give the grid the zero point 0. A quantizer of the user's own stays as it is."""
        if isinstance(self.quantizer, ActivationQuantizer):
            self.quantizer = replace(self.quantizer, symmetric=True)
        if isinstance(self.quantizer, ActivationQuantizer | None):
            self.format = replace(self.format, symmetric=True)


@dataclass(frozen=True)
class PlacedGraph:
    """A graph in which every tensor that the file will hold as codes has a grid.

    Attributes:
        graph: The graph, with "Quantize" nodes wherever a tensor changes its grid.
        choices: The quantizers of each node.
        placements: For each node with a grid, whether that is free, fixed, shared or derived.
        groups: For each node with a grid, that grid.
    """

    graph: Graph
    choices: dict[Node, Choice]
    placements: dict[Node, Placement]
    groups: dict[Node, GridGroup]

    def has_grid_layer(self, node: Node) -> bool:
        """Whether the node is one of several producers of a grid, which then is its own layer."""
        group = self.groups.get(node)
        return group is not None and len(group.producers) > 1 and node in group.producers
