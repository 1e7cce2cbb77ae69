"""A grid for every tensor that the file will hold as integers, and for no other."""

from dataclasses import dataclass, field, replace
from typing import Any

from kqat.convert.choices import Choice
from kqat.convert.simplify import Alone
from kqat.convert.support import holds_ids
from kqat.ir.node import Graph, Node
from kqat.ir.ops import Placement
from kqat.numerics.grid import Codes
from kqat.quantizers import ActivationQuantizer, CustomQuantizer

# A masked logit takes the lowest code, which must then vanish in the softmax: exp(-12) does.
_MASK_MARGIN = 12.0


@dataclass(eq=False)
class GridGroup:
    """One grid. Each of its `producers` is rounded to it; other tensors only inherit it."""

    quantizer: Any  # None for a looked-up table's grid, which follows the table
    codes: Codes
    producers: list[Node] = field(default_factory=list)
    merged_into: "GridGroup | None" = None

    @property
    def root(self) -> "GridGroup":
        """The group that this one has become part of."""
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    @property
    def is_wide(self) -> bool:
        return self.codes.bits > 8


@dataclass(frozen=True)
class Placed:
    """A graph whose nodes all have their choices, and whose real-valued tensors have grids."""

    graph: Graph
    choices: dict[Node, Choice]
    placements: dict[Node, Placement]
    groups: dict[Node, GridGroup]


def place_grids(graph: Graph, choices: dict[Node, Choice]) -> Placed:
    """Give each real-valued tensor a grid that is free, fixed, shared or derived."""
    placer = _Placer(graph, dict(choices))
    graph = graph.rewrite(placer.place)
    graph = replace(graph, outputs=[placer.as_output(node) for node in graph.outputs])
    groups = {node: group.root for node, group in placer.groups.items()}
    return Placed(graph, placer.choices, placer.placements, groups)


def _at_width(quantizer: Any, bits: int) -> Any:
    is_wide = bits > 8
    return replace(quantizer, bits=bits, symmetric=is_wide, narrow_range=False)


class _Placer:
    """Gives the nodes their grids, operands first, and adds "Quantize" nodes between unlike ones.

    Attributes:
        choices: Those of each node, the new ones included.
        placements: Where each node's grid comes from.
        groups: The grid of each node with real values. It may since have been merged into another.
    """

    def __init__(self, graph: Graph, choices: dict[Node, Choice]) -> None:
        self.choices = choices
        self.placements: dict[Node, Placement] = {}
        self.groups: dict[Node, GridGroup] = {}
        self._readers = graph.readers()
        # By source and whether the result is 16 bits wide, so that readers share a conversion.
        self._conversions: dict[tuple[Node, bool], Node] = {}

    def place(self, node: Node, alone: Alone) -> Node:
        choice = self.choices[node]
        if node.op in ("Input", "Item") and self._is_left_to_parts(node):
            return node
        if node.op == "Input":
            has_reals = node.is_float and not holds_ids(node, self._readers[node])
            return self._requantized(node, choice.output_quantizer, node) if has_reals else node
        if node.op == "FloatLayer" or not node.is_float:
            return node
        if node.op == "Item":
            return self._requantized(node, choice.output_quantizer, node)

        quantizer = self._quantizer(node, choice)
        data = node.data_positions
        if node.op == "GatherV2" and node.inputs[0].inline:
            self.placements[node] = Placement.DERIVED
            self.groups[node] = GridGroup(None, ActivationQuantizer.of(choice.scheme).codes)
        elif node.record.placement is Placement.SHARED:
            self._share(node, data, ActivationQuantizer.of(choice.scheme))
        else:
            fixed = self._fixed(node, choice)
            self._produce(node, fixed or quantizer)
            self.placements[node] = Placement.FIXED if fixed else Placement.FREE
            for index in data if node.op != "Quantize" else ():
                node.inputs[index] = self._stored_as(
                    node.inputs[index], self.groups[node].is_wide, node
                )
        if choice.is_explicit and self.placements[node] is not Placement.FREE:
            return self._requantized(node, quantizer, node)
        return node

    def _is_left_to_parts(self, node: Node) -> bool:
        """A model that was quantized apart rounds its own inputs and outputs."""

        def is_part(other: Node | None) -> bool:
            return other is not None and other.op == "FloatLayer" and "is_part" in other.attrs

        readers = self._readers[node]
        if node.op == "Item" and is_part(node.inputs[0]):
            readers = [reader for reader in readers if reader is not None]
        elif not readers:
            return False
        return all(map(is_part, readers))

    def as_output(self, node: Node) -> Node:
        """The node in the integer type that its scheme gives the model's outputs."""
        if node.inline:
            return node
        return self._stored_as(node, self.choices[node].scheme.bits[1] > 8, node)

    def _quantizer(self, node: Node, choice: Choice) -> Any:
        quantizer = choice.output_quantizer
        if choice.is_explicit:
            return quantizer
        if node.op == "Quantize" and node.inputs[0].dtype in ("uint8", "int8", "bool"):
            limits = {"uint8": (0, 255), "int8": (-128, 127), "bool": (0, 1)}[node.inputs[0].dtype]
            return replace(quantizer, range=limits, learned=False)
        if quantizer.bits > 8 and not node.record.has_16_bits:
            return _at_width(quantizer, 8)
        if node.bits and quantizer.bits == 8:
            return replace(_at_width(quantizer, node.bits), learned=False)
        return quantizer

    def _fixed(self, node: Node, choice: Choice) -> ActivationQuantizer | None:
        op, (_, bits) = node.record, choice.scheme.bits
        if op.limits is None or bits not in (8, 16):
            return None
        delay = choice.scheme.quant_delay[1]
        if bits == 16 and op.has_16_bits:
            return ActivationQuantizer(16, range=(-1, 1 - 2**-15), delay=delay)
        return ActivationQuantizer(8, range=op.limits, delay=delay)

    def _produce(self, node: Node, quantizer: Any) -> None:
        is_own = isinstance(quantizer, ActivationQuantizer)
        codes = quantizer.codes if is_own else CustomQuantizer(quantizer, node.shape).codes
        assert codes is not None  # a quantizer without a grid was traced as a function
        self.groups[node] = GridGroup(quantizer, codes, [node])

    def _requantized(self, source: Node, quantizer: Any, beside: Node) -> Node:
        """`source` on a grid of its own, in a node that belongs to the layer of `beside`."""
        node = Node("Quantize", [source], source.shape, scope=beside.scope)
        self.choices[node] = self.choices[beside]
        self.placements[node] = Placement.FREE
        self._produce(node, quantizer)
        return node

    def _stored_as(self, source: Node, wide: bool, reader: Node) -> Node:
        """An integer operator's operands and result are all int8 or all int16."""
        if source not in self.groups or self.groups[source].root.is_wide == wide:
            return source
        if (source, wide) not in self._conversions:
            quantizer = ActivationQuantizer.of(self.choices[reader].scheme)
            if (quantizer.bits > 8) != wide:
                quantizer = _at_width(quantizer, 16 if wide else 8)
            self._conversions[source, wide] = self._requantized(source, quantizer, reader)
        return self._conversions[source, wide]

    def _share(self, node: Node, data: range, quantizer: ActivationQuantizer) -> None:
        self.placements[node] = Placement.SHARED
        if node.op == "Mask":
            roomy = replace(quantizer, margin=_MASK_MARGIN)
            node.inputs[0] = self._requantized(node.inputs[0], roomy, node)
        if not node.record.has_16_bits:
            node.inputs[0] = self._stored_as(node.inputs[0], False, node)
        members = [self.groups.get(node.inputs[index]) for index in data]
        if members[0] and all(m and _same_grid(m.root, members[0].root) for m in members):
            self.groups[node] = members[0]
            return
        shared = GridGroup(quantizer, quantizer.codes)
        for index, member in zip(data, members, strict=True):
            # A member whose grid is fixed, pinned or of another scheme keeps it, and is converted.
            if member is None or member.root.quantizer != quantizer:
                node.inputs[index] = self._requantized(node.inputs[index], quantizer, node)
            group = self.groups[node.inputs[index]].root
            if group is not shared:
                group.merged_into = shared
                shared.producers += group.producers
        self.groups[node] = shared


def _same_grid(a: GridGroup, b: GridGroup) -> bool:
    is_pinned = getattr(a.quantizer, "range", None) is not None
    return a is b or (is_pinned and a.quantizer == b.quantizer)
