"""A grid for every tensor that the file will hold as integers, and for no other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kqat.annotate import activation_quantizer
from kqat.convert.passes.choices import Choice
from kqat.convert.passes.decisions import port_needs
from kqat.convert.passes.support import holds_ids
from kqat.convert.passes.tied_tables import table_width, with_tied_tables
from kqat.core.numerics.grid import NARROW, WIDE
from kqat.core.quantizers import ActivationQuantizer, CustomQuantizer
from kqat.core.tensor_format import TensorFormat
from kqat.ir.inlining import reach
from kqat.ir.node import Alone, Graph, Node
from kqat.ir.ops import Placement

# A masked logit takes the lowest code, which must then vanish in the softmax: exp(-12) does.
_MASK_MARGIN = 12.0
_SIGNED = ("Linear", "AddV2", "Sub", "Mul", "Quantize")  # as a rule, unless a ReLU follows


@dataclass(eq=False)
class GridGroup:
    """One grid. Each of its `producers` is rounded to it; other tensors only inherit it."""

    quantizer: Any  # None for a looked-up table's grid, which follows the table
    format: TensorFormat
    producers: list[Node] = field(default_factory=list)
    merged_into: "GridGroup | None" = None
    loop: int | None = None  # a grid belongs to one layer, and a loop is one

    @property
    def root(self) -> "GridGroup":
        """The group that this one has become part of."""
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    @property
    def is_wide(self) -> bool:
        return self.format.bits > 8


@dataclass(frozen=True)
class Placed:
    """A graph whose nodes all have their choices, and whose real-valued tensors have grids."""

    graph: Graph
    choices: dict[Node, Choice]
    placements: dict[Node, Placement]
    groups: dict[Node, GridGroup]


def place_grids(graph: Graph, choices: dict[Node, Choice]) -> Placed:
    """Give each real-valued tensor a grid that is free, fixed, shared or derived."""
    placer = _Placer(graph, with_tied_tables(choices, list(filter(is_embedding, choices))))
    wide = [node.stays_wide for node in graph.outputs]
    graph = graph.rewrite(placer.place)
    graph = replace(graph, outputs=list(map(placer.as_output, graph.outputs, wide)))
    groups = {node: group.root for node, group in placer.groups.items()}
    for node in groups:
        if node.op == "BatchMatMulV2" and node.inputs[1] in groups:
            _centre(groups[node.inputs[1]], placer.choices)
    for node, group in groups.items():
        if placer.choices[node].device.is_symmetric:
            _make_symmetric(group)
    return Placed(graph, placer.choices, placer.placements, groups)


def is_embedding(node: Node) -> bool:
    """Whether the node looks up whole rows of a matrix of weights."""
    if node.op != "GatherV2" or not node.is_float or not node.inputs[0].inline:
        return False
    picks_rows = node.inputs[2].scalar == 0 and not node.attrs.get("batch_dims")
    return picks_rows and len(node.inputs[0].shape) == 2 and _is_learned(node)


def _is_learned(lookup: Node) -> bool:
    return any(source.op == "Variable" for source in reach(lookup.inputs[:1]))


def table_bits(node: Node, choice: Choice) -> int | None:
    """The width of an embedding with a scale a row: a tied one, or one narrower than its result."""
    weights = choice.kernel_quantizer
    if not is_embedding(node) or not weights.per_channel or weights.bits > NARROW:
        return None
    bits = table_width(weights.bits)
    return bits if weights.is_table or bits < choice.scheme.bits[1] else None


def _centre(group: GridGroup, choices: dict[Node, Choice]) -> None:
    """Give a product's right side the zero point 0, for which XNNPACK has a far faster kernel."""

    def is_signed(node: Node) -> bool:
        is_rectified = node.clamp[0] is not None and node.clamp[0] >= 0
        return node.op in _SIGNED and not is_rectified and not choices[node].is_explicit

    if _is_free(group) and all(map(is_signed, group.producers)):
        _make_symmetric(group)


def _make_symmetric(group: GridGroup) -> None:
    """A quantizer of the user's own stays as it is."""
    if isinstance(group.quantizer, ActivationQuantizer):
        group.quantizer = replace(group.quantizer, symmetric=True)
    if isinstance(group.quantizer, ActivationQuantizer | None):
        group.format = replace(group.format, symmetric=True)


def _follow_operand(node: Node, before: Node) -> None:
    """A table's function must read the operand in the table's width."""
    for part in reach(node.inputs[1:]) if node.op == "Table" else ():
        if part.inline:
            part.inputs = [node.inputs[0] if x is before else x for x in part.inputs]


def _needs_width(node: Node) -> bool:
    """A variance is lost in 8 bits, so a target that has no more refuses it."""
    return node.record.inverts_variance and node.bits is not None


def _is_float_layer(node: Node | None) -> bool:
    return node is not None and node.op == "FloatLayer" and "is_part" not in node.attrs


def _decides(node: Node | None) -> bool:
    return node is not None and node.reads_unrounded and not node.inline


def _reads_floats(node: Node | None) -> bool:
    """Whether it takes an input, or a float layer's result, before that is rounded."""
    return _is_float_layer(node) or _decides(node)


def _is_free(group: GridGroup) -> bool:
    return isinstance(group.quantizer, ActivationQuantizer) and group.quantizer.range is None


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
        # By source, whether the result has 16 bits, and loop, so that readers share a conversion.
        self._conversions: dict[tuple[Node, bool, int | None], Node] = {}
        # For each rounded input or result of a float layer, what other float layers read instead.
        self._unrounded: dict[Node, Node] = {}

    def place(self, node: Node, alone: Alone) -> Node:
        choice = self.choices[node]
        if node.op in ("Input", "Item") and self._is_left_to_parts(node):
            return node
        if node.op == "Input":
            has_reals = node.is_float and not holds_ids(node, self._readers[node])
            return self._taken_in(node) if has_reals else node
        if _reads_floats(node):
            node.inputs = [self._unrounded.get(source, source) for source in node.inputs]
        if not node.is_float and not choice.allows_16_bits(node):
            self._narrow_operand(node)
        if node.op in ("FloatLayer", "Previous") or not node.is_float:
            return node
        if node.op == "Item":
            return self._taken_in(node)

        quantizer = self._quantizer(node, choice)
        data = node.data_positions
        if table_bits(node, choice):
            self._produce(node, quantizer)
            self.placements[node] = Placement.FREE
        elif node.op == "GatherV2" and node.inputs[0].inline:
            codes = activation_quantizer(choice.scheme).format
            is_narrower = _is_learned(node) and choice.scheme.bits[0] <= NARROW < codes.bits
            is_narrower |= codes.bits > NARROW and not choice.allows_16_bits(node)
            self.placements[node] = Placement.DERIVED
            self.groups[node] = GridGroup(None, TensorFormat(NARROW) if is_narrower else codes)
        elif node.record.placement is Placement.SHARED:
            self._share(node, data, self._widened(node, activation_quantizer(choice.scheme)))
        else:
            fixed = self._fixed(node, choice)
            self._produce(node, fixed or quantizer)
            self.placements[node] = Placement.FIXED if fixed else Placement.FREE
            before = node.inputs[0]
            is_free_to_differ = node.reads_8_bits and self.groups[node].is_wide
            for index in () if node.op == "Quantize" or is_free_to_differ else data:
                node.inputs[index] = self._stored_as(
                    node.inputs[index], self.groups[node].is_wide, node
                )
            _follow_operand(node, before)
        if choice.is_explicit and self.placements[node] is not Placement.FREE:
            return self._requantized(node, quantizer, node)
        return node

    def _taken_in(self, node: Node) -> Node:
        """An input, or a float layer's result, on a grid. Float layers and decisions skip that."""
        choice, readers = self.choices[node], self._readers[node]
        rounded = self._requantized(node, self._quantizer(node, choice), node)
        rounded.notes = node.notes
        decisions = [x for x in readers if x and _decides(x)]
        if choice.is_explicit and not decisions:
            return rounded
        others = [x for x in readers if not _reads_floats(x) and not (x and x.inline)]
        is_at_float_layer = node.op == "Item" or any(map(_reads_floats, readers))
        if is_at_float_layer and not any(others):
            rounded.attrs = {"only_observes": True, "needs_floats": "needs_floats" in node.attrs}
        else:
            self._unrounded[rounded] = node
        if node.op == "Input":
            rounded.attrs = rounded.attrs | port_needs(decisions)
        return rounded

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

    def as_output(self, node: Node, is_wide: bool) -> Node:
        """The node in the integer type that its scheme gives the model's outputs."""
        if node.inline or node.attrs.get("only_observes"):
            return node
        return self._stored_as(node, is_wide or self.choices[node].scheme.bits[1] > NARROW, node)

    def _quantizer(self, node: Node, choice: Choice) -> Any:
        quantizer = choice.output_quantizer
        if choice.is_explicit:
            return quantizer
        if node.op == "Quantize" and node.inputs[0].dtype in ("uint8", "int8", "bool"):
            limits = {"uint8": (0, 255), "int8": (-128, 127), "bool": (0, 1)}[node.inputs[0].dtype]
            return replace(quantizer, range=limits, learned=False)
        if not choice.allows_16_bits(node) and not _needs_width(node):
            return _at_width(quantizer, 8) if quantizer.bits > 8 else quantizer
        return self._widened(node, quantizer)

    @staticmethod
    def _widened(node: Node, quantizer: Any) -> Any:
        if node.bits and quantizer.bits == NARROW:
            return replace(_at_width(quantizer, node.bits), learned=False)
        return quantizer

    def _fixed(self, node: Node, choice: Choice) -> ActivationQuantizer | None:
        op, (_, bits) = node.record, choice.scheme.bits
        delay = choice.scheme.quant_delay[1]
        if node.limits is not None and choice.suits_fused_kernel:
            return ActivationQuantizer(WIDE, range=node.limits, delay=delay)
        if op.limits is None or bits not in (8, 16):
            return None
        if WIDE in (bits, node.bits) and op.has_16_bits:
            return ActivationQuantizer(16, range=(-1, 1 - 2**-15), delay=delay)
        return ActivationQuantizer(8, range=op.limits, delay=delay)

    def _produce(self, node: Node, quantizer: Any) -> None:
        is_own = isinstance(quantizer, ActivationQuantizer)
        codes = quantizer.format if is_own else CustomQuantizer(quantizer, node.shape).format
        assert codes is not None  # a quantizer without a grid was traced as a function
        self.groups[node] = GridGroup(quantizer, codes, [node], loop=node.loop)

    def _requantized(self, source: Node, quantizer: Any, beside: Node) -> Node:
        """`source` on a grid of its own, in a node that belongs to the layer of `beside`."""
        node = Node("Quantize", [source], source.shape, scope=beside.scope, loop=beside.loop)
        self.choices[node] = self.choices[beside]
        self.placements[node] = Placement.FREE
        self._produce(node, quantizer)
        return node

    def _stored_as(self, source: Node, wide: bool, reader: Node) -> Node:
        """An integer operator's operands and result are all int8 or all int16."""
        if source not in self.groups or self.groups[source].root.is_wide == wide:
            return source
        # What is the same at every step is converted once, outside the loop.
        loop = reader.loop if reader.loop == source.loop else None
        if (source, wide, loop) not in self._conversions:
            quantizer = activation_quantizer(self.choices[reader].scheme)
            if (quantizer.bits > 8) != wide:
                quantizer = _at_width(quantizer, 16 if wide else 8)
            converted = self._requantized(source, quantizer, reader)
            converted.loop = self.groups[converted].loop = loop
            self._conversions[source, wide, loop] = converted
        return self._conversions[source, wide, loop]

    def _narrow_operand(self, node: Node) -> None:
        before = node.inputs[0]
        node.inputs[0] = self._stored_as(before, False, node)
        _follow_operand(node, before)

    def _make_room(self, mask: Node, quantizer: ActivationQuantizer) -> None:
        """Give the scores a grid whose lowest code is far below all of them."""
        scores = mask.inputs[0]
        group = self.groups[scores].root if scores in self.groups else None
        # It takes its reader's width, as no conversion after it would keep that room.
        reader = next((x for x in self._readers[mask] if x and not x.inline), None)
        if reader is not None and reader.record.placement is not Placement.SHARED:
            quantizer = self._widened(reader, activation_quantizer(self.choices[reader].scheme))
        roomy = replace(quantizer, margin=_MASK_MARGIN)
        if group and _is_free(group) and group.quantizer == roomy:
            return  # they have passed another mask
        is_own = group and group.producers == [self._made_only_for(mask)]
        if group and is_own and group.quantizer == quantizer:
            group.quantizer = roomy
        else:
            mask.inputs[0] = self._requantized(scores, roomy, mask)

    def _made_only_for(self, reader: Node) -> Node | None:
        """The node that rounds the reader's first operand, if nothing else reads its values."""
        source = reader.inputs[0]
        others = (x for x in self._readers.get(source, [None]) if x is not reader)
        if not all(x and x.inline for x in others):
            return None
        only_moves = source.record.only_reshapes or source.op == "Transpose"
        return self._made_only_for(source) if only_moves else source

    def _factors_among(self, groups: Sequence[GridGroup | None]) -> list[GridGroup]:
        """Those that hold both operands of a product which is in one of them too.

        On the product's grid they would be lost, and its least scale would be its own square.
        """
        found: list[GridGroup] = []
        for node in (x for group in groups if group for x in group.producers):
            factors = [self.groups[x].root for x in node.inputs if x in self.groups]
            if node.record.multiplier == "product" and len(factors) == 2:
                found += factors if all(factor in groups for factor in factors) else []
        return found

    def _share(self, node: Node, data: range, quantizer: ActivationQuantizer) -> None:
        self.placements[node] = Placement.SHARED
        if node.op == "Mask":
            self._make_room(node, quantizer)
        if not self.choices[node].allows_16_bits(node):
            self._narrow_operand(node)
        members = [self.groups.get(node.inputs[index]) for index in data]
        if members[0] and all(m and _same_grid(m.root, members[0].root) for m in members):
            self.groups[node] = members[0]
            return
        shared = GridGroup(quantizer, quantizer.format, loop=node.loop)
        factors = self._factors_among([member and member.root for member in members])
        for index, member in zip(data, members, strict=True):
            # A member whose grid is fixed, pinned or of another scheme keeps it, and is converted.
            root = member and member.root
            if not root or (root.quantizer, root.loop) != (quantizer, node.loop) or root in factors:
                node.inputs[index] = self._requantized(node.inputs[index], quantizer, node)
            group = self.groups[node.inputs[index]].root
            if group is not shared:
                group.merged_into = shared
                shared.producers += group.producers
        self.groups[node] = shared


def _same_grid(a: GridGroup, b: GridGroup) -> bool:
    is_pinned = getattr(a.quantizer, "range", None) is not None
    return a is b or (is_pinned and a.quantizer == b.quantizer)
