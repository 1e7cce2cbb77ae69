"""Placing a grid on every tensor that the file will hold as integer codes, and on no other.

A grid is one of four kinds:

    free: It has a range of its own, from the data. Kernels, sums and products have these.
    fixed: The integer kernel dictates it, as for a softmax or a tanh.
    shared: It is the grid of the operands, as for a concatenation or a pool.
    derived: It follows from other grids, as the rows of an embedding follow their table.

The nodes of a dynamic layer get no grid, as their results stay in float.

This pass runs after `choices.py`. Where a tensor is not on the grid or in the integer type that its
reader needs, the pass inserts a "Quantize" node. Training thus rounds where the file will.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kqat.annotate import activation_quantizer
from kqat.convert.passes.choices import INT8, INT16, Choice
from kqat.convert.passes.decisions import port_needs
from kqat.convert.passes.embeddings import is_embedding, table_bits, with_tied_tables
from kqat.convert.passes.grids import GridGroup, PlacedGraph
from kqat.convert.passes.overrides import Override
from kqat.convert.passes.support import holds_ids
from kqat.core.numerics.grid import NARROW, WIDE
from kqat.core.quantizers import ActivationQuantizer, CustomQuantizer
from kqat.core.tensor_format import TensorFormat
from kqat.ir import Alone, Graph, Node, Placement, dependencies, variables

# A masked logit takes the lowest code, which must then vanish in the softmax: exp(-12) does.
_MASK_MARGIN = 12.0
# The results of these usually have both signs, unless a ReLU is fused into them.
_SIGNED = ("Linear", "AddV2", "Sub", "Mul", "Quantize")
# A cast from one of these types gets the type's own range, which loses nothing.
_CAST_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "bool": (0, 1)}


def place_grids(graph: Graph, choices: dict[Node, Choice]) -> PlacedGraph:
    """Give each real-valued tensor a grid that is free, fixed, shared or derived.

    Args:
        graph: A fused graph. Its nodes are changed in place.
        choices: The quantizers of each of its nodes.
    """
    placer = _Placer(graph, with_tied_tables(choices, list(filter(is_embedding, choices))))
    wide = [choices[node].override.is_wide_output for node in graph.outputs]
    graph = graph.rewrite(placer.place)
    graph = replace(graph, outputs=list(map(placer.as_output, graph.outputs, wide)))
    groups = {node: group.root for node, group in placer.groups.items()}
    for node, group in groups.items():
        if placer.choices[node].device.is_symmetric:
            group.make_symmetric()
        # XNNPACK has a far faster kernel for a product whose right side has the zero point 0.
        right = groups.get(node.inputs[1]) if node.op == "BatchMatMulV2" else None
        if right and right.is_free and all(map(placer.is_signed, right.producers)):
            right.make_symmetric()
    return PlacedGraph(graph, placer.choices, placer.placements, groups)


def _decides(node: Node | None) -> bool:
    """Whether the reader is a comparison or a cast that must see unrounded values."""
    return node is not None and node.reads_unrounded and not node.inline


def _reads_floats(node: Node | None) -> bool:
    """Whether the reader takes an input, or a float layer's result, before that is rounded."""
    is_float_layer = node is not None and node.op == "FloatLayer" and not node.is_part
    return is_float_layer or _decides(node)


def _in_format(quantizer: Any, form: TensorFormat) -> Any:
    """Copy an activation quantizer, with the width and symmetry of `form`."""
    return replace(quantizer, bits=form.bits, symmetric=form.symmetric, narrow_range=form.narrow)


def _as_required(quantizer: Any, choice: Choice) -> Any:
    """Give an 8-bit quantizer the format that the computation or the search requires, if any."""
    if choice.required_format and quantizer.bits == NARROW:
        return replace(_in_format(quantizer, choice.required_format), learned=False)
    return quantizer


def _default_quantizer(choice: Choice) -> Any:
    """The scheme's activation quantizer for a node, in the format that the node requires."""
    return _as_required(activation_quantizer(choice.scheme), choice)


class _Placer:
    """Gives the nodes their grids, operands first, and inserts conversions between unlike grids.

    Attributes:
        choices: The choice of each node, the inserted ones included.
        placements: Whether each node's grid is free, fixed, shared or derived.
        groups: The grid of each node with real values. It may since have been merged into another.
    """

    def __init__(self, graph: Graph, choices: dict[Node, Choice]) -> None:
        self.choices = choices
        self.placements: dict[Node, Placement] = {}
        self.groups: dict[Node, GridGroup] = {}
        self._readers = graph.readers()
        self._floats: set[Node] = set()  # the real results that dynamic layers leave unrounded
        # By source, whether the result has 16 bits, and loop, so that readers share a conversion.
        self._conversions: dict[tuple[Node, bool, int | None], Node] = {}
        # For each rounded input or result of a float layer, what other float layers read instead.
        self._unrounded: dict[Node, Node] = {}

    def place(self, node: Node, alone: Alone) -> Node:
        """Give one node its grid, and return the node that its readers are to read."""
        choice = self.choices[node]
        if node.op in ("Input", "Item") and self._is_left_to_parts(node):
            return node
        if node.op == "Input":
            has_reals = node.is_float and not holds_ids(node, self._readers[node])
            return self._round_float_source(node) if has_reals else node
        if _reads_floats(node):
            node.inputs = [self._unrounded.get(source, source) for source in node.inputs]
        if not (node.is_float or choice.allows_16_bits(node) or self._floats & set(node.inputs)):
            self._convert_operands(node, [0], wide=False)
        if node.op in ("FloatLayer", "Previous") or not node.is_float:
            return node
        if node.op == "Item":
            return self._round_float_source(node)

        quantizer = self._free_quantizer(node, choice)
        if choice.is_dynamic:
            self._leave_in_float(node)
            return self._requantize(node, quantizer, node) if choice.is_explicit else node
        from_floats = [index for index in node.data_positions if node.inputs[index] in self._floats]
        if node.op != "Quantize":
            self._convert_operands(node, from_floats, _default_quantizer(choice).bits > NARROW)
        if table_bits(node, choice):
            self._produce(node, quantizer, Placement.FREE)
        elif node.op == "GatherV2" and node.inputs[0].inline:
            self._derive(node, choice)
        elif node.record.placement is Placement.SHARED:
            self._share(node, _default_quantizer(choice))
        else:
            fixed = self._fixed_quantizer(node, choice)
            self._produce(node, fixed or quantizer, Placement.FIXED if fixed else Placement.FREE)
            is_wide = self.groups[node].is_wide
            if node.op != "Quantize" and not (node.reads_8_bits and is_wide):
                self._convert_operands(node, node.data_positions, is_wide)
        if choice.is_explicit and self.placements[node] is not Placement.FREE:
            return self._requantize(node, quantizer, node)
        return node

    def _leave_in_float(self, node: Node) -> Node:
        self.placements[node] = Placement.FLOAT
        self._floats.add(node)
        return node

    def is_signed(self, node: Node) -> bool:
        """Whether a symmetric grid would cost the node's result little, and is allowed."""
        is_rectified = node.clamp[0] is not None and node.clamp[0] >= 0
        return node.op in _SIGNED and not is_rectified and not self.choices[node].is_explicit

    def _derive(self, lookup: Node, choice: Choice) -> None:
        """Give the rows of a table with one scale the grid that follows from that table."""
        form = activation_quantizer(choice.scheme).format
        has_narrow_weights = choice.scheme.bits[0] <= NARROW and variables(lookup.inputs[:1])
        if form.bits > NARROW and (has_narrow_weights or not choice.allows_16_bits(lookup)):
            form = INT8
        self.placements[lookup] = Placement.DERIVED
        self.groups[lookup] = GridGroup(None, form)

    def _round_float_source(self, node: Node) -> Node:
        """Round an input or a float layer's result. Float layers and decisions bypass that."""
        choice, readers = self.choices[node], self._readers[node]
        if node.attrs.get("takes_nan") and all(
            x and (x.inline or _reads_floats(x)) for x in readers
        ):
            # It gets no range, as no integer port could take it. This node tells a file so.
            attrs = {"only_observes": True, "needs_floats": True, "takes_nan": True}
            marker = Node("Quantize", [node], node.shape, attrs=attrs, scope=node.scope)
            self.choices[marker] = choice
            return marker
        computing = [x for x in readers if x and x.is_float and not x.inline]
        is_read_in_float = any(self.choices[x].is_dynamic for x in (node, *computing))
        if is_read_in_float and not choice.is_explicit:
            # This node rounds nothing. It tells a file that the tensor holds real values, not ids.
            unrounded = Node("Quantize", [node], node.shape, scope=node.scope)
            self.choices[unrounded] = choice
            return self._leave_in_float(unrounded)
        rounded = self._requantize(node, self._free_quantizer(node, choice), node)
        self.choices[rounded] = choice  # the search's notes on the tensor go with its rounding
        decisions = [x for x in readers if x and _decides(x)]
        if choice.is_explicit and not decisions:
            return rounded
        others = [x for x in readers if not _reads_floats(x) and not (x and x.inline)]
        is_at_float_layer = node.op == "Item" or any(map(_reads_floats, readers))
        if is_at_float_layer and not any(others):
            # No layer reads the rounded values. The range is only kept for an integer port.
            rounded.attrs = {"only_observes": True, "needs_floats": choice.override.needs_floats}
        else:
            self._unrounded[rounded] = node
        if node.op == "Input":
            rounded.attrs = rounded.attrs | port_needs(decisions)
        return rounded

    def _is_left_to_parts(self, node: Node) -> bool:
        """Whether only parts meet this tensor. A part rounds its own inputs and outputs."""
        readers = self._readers[node]
        if node.op == "Item" and node.inputs[0].is_part:
            return all(reader is None or reader.is_part for reader in readers)
        return bool(readers) and all(reader and reader.is_part for reader in readers)

    def as_output(self, node: Node, is_wide: bool) -> Node:
        """Convert an output to the scheme's integer type, or to int16 if `is_wide`."""
        if node.inline or node.attrs.get("only_observes") or node in self._floats:
            return node
        is_wide = is_wide or self.choices[node].scheme.bits[1] > NARROW
        return self._at_storage_width(node, is_wide, node)

    def _free_quantizer(self, node: Node, choice: Choice) -> Any:
        """The quantizer for the node's result, should that get a free grid."""
        quantizer = choice.output_quantizer
        if choice.is_explicit:
            return quantizer
        if node.op == "Quantize" and node.inputs[0].dtype in _CAST_RANGES:
            return replace(quantizer, range=_CAST_RANGES[node.inputs[0].dtype], learned=False)
        # A variance is lost in 8 bits. It keeps its width, so that a target without it refuses it.
        needs_width = node.record.inverts_variance and choice.required_format is not None
        if not choice.allows_16_bits(node) and not needs_width:
            return _in_format(quantizer, INT8) if quantizer.bits > NARROW else quantizer
        return _as_required(quantizer, choice)

    def _fixed_quantizer(self, node: Node, choice: Choice) -> ActivationQuantizer | None:
        """The quantizer that the node's integer kernel dictates, or None if there is none."""
        op, (_, bits) = node.record, choice.scheme.bits
        delay = choice.scheme.quant_delay[1]
        if node.limits is not None and choice.suits_fused_kernel:
            return ActivationQuantizer(WIDE, range=node.limits, delay=delay)
        if op.limits is None or bits not in (NARROW, WIDE):
            return None
        if (bits == WIDE or choice.required_format == INT16) and op.has_16_bits:
            # At 16 bits, these kernels all have the scale 2**-15 and the zero point 0.
            return ActivationQuantizer(WIDE, range=(-1, 1 - 2**-15), delay=delay)
        return ActivationQuantizer(NARROW, range=op.limits, delay=delay)

    def _produce(self, node: Node, quantizer: Any, placement: Placement) -> None:
        """Give the node a new grid, of which it is the only producer."""
        is_own = isinstance(quantizer, ActivationQuantizer)
        codes = quantizer.format if is_own else CustomQuantizer(quantizer, node.shape).format
        assert codes is not None  # a quantizer without a grid was traced as a function
        self.groups[node] = GridGroup(quantizer, codes, [node], loop=node.loop)
        self.placements[node] = placement

    def _requantize(self, source: Node, quantizer: Any, beside: Node) -> Node:
        """Make a node that puts `source` on a new free grid, within the layer of `beside`."""
        node = Node("Quantize", [source], source.shape, scope=beside.scope, loop=beside.loop)
        self.choices[node] = replace(self.choices[beside], override=Override())
        self._produce(node, quantizer, Placement.FREE)
        return node

    def _at_storage_width(self, source: Node, wide: bool, reader: Node) -> Node:
        """Return `source` as int16 if `wide`, or else as int8, converting it if need be."""
        has_type = source not in self.groups or self.groups[source].root.is_wide == wide
        if has_type and source not in self._floats:
            return source
        # What is the same at every step is converted once, outside the loop.
        loop = reader.loop if reader.loop == source.loop else None
        if (source, wide, loop) not in self._conversions:
            quantizer = activation_quantizer(self.choices[reader].scheme)
            if (quantizer.bits > NARROW) != wide:
                quantizer = _in_format(quantizer, INT16 if wide else INT8)
            converted = self._requantize(source, quantizer, reader)
            converted.loop = self.groups[converted].loop = loop
            self._conversions[source, wide, loop] = converted
        return self._conversions[source, wide, loop]

    def _convert_operands(self, node: Node, positions: Sequence[int], wide: bool) -> None:
        """Bring these operands to int16 or to int8, as an integer kernel takes only one type."""
        before = node.inputs[0]
        for index in positions:
            node.inputs[index] = self._at_storage_width(node.inputs[index], wide, node)
        # A lookup table's function must read the converted operand too.
        for part in dependencies(node.inputs[1:]) if node.op == "Table" else ():
            if part.inline:
                part.inputs = [node.inputs[0] if x is before else x for x in part.inputs]

    def _make_room_for_mask(self, mask: Node, quantizer: ActivationQuantizer) -> None:
        """Give the scores a grid whose lowest code is far below all of them, for masked ones."""
        scores = mask.inputs[0]
        group = self.groups[scores].root if scores in self.groups else None
        # The mask takes its reader's width, as a conversion after it would not keep that room.
        reader = next((x for x in self._readers[mask] if x and not x.inline), None)
        if reader is not None and reader.record.placement is not Placement.SHARED:
            quantizer = _default_quantizer(self.choices[reader])
        roomy = replace(quantizer, margin=_MASK_MARGIN)
        if group and group.is_free and group.quantizer == roomy:
            return  # an earlier mask has made room already
        is_own = group and group.producers == [self._sole_producer(mask)]
        if group and is_own and group.quantizer == quantizer:
            group.quantizer = roomy
        else:
            mask.inputs[0] = self._requantize(scores, roomy, mask)

    def _sole_producer(self, reader: Node) -> Node | None:
        """The node that rounds the reader's first operand, or None if others read its values."""
        source = reader.inputs[0]
        others = (x for x in self._readers.get(source, [None]) if x is not reader)
        if not all(x and x.inline for x in others):
            return None
        only_moves = source.record.only_reshapes or source.op == "Transpose"
        return self._sole_producer(source) if only_moves else source

    def _factors_among(self, groups: Sequence[GridGroup | None]) -> list[GridGroup]:
        """Find the groups that hold the operands of a product which is among `groups` too.

        They must not be merged with the product's grid. The factors would be lost on it, and the
        grid's least scale would be its own square.
        """
        found: list[GridGroup] = []
        for node in (x for group in groups if group for x in group.producers):
            factors = [self.groups[x].root for x in node.inputs if x in self.groups]
            if node.record.multiplier == "product" and len(factors) == 2:
                found += factors if all(factor in groups for factor in factors) else []
        return found

    def _share(self, node: Node, quantizer: ActivationQuantizer) -> None:
        """Put the node and its real-valued operands on one grid, by merging their free grids."""
        self.placements[node] = Placement.SHARED
        if node.op == "Mask":
            self._make_room_for_mask(node, quantizer)
        if not self.choices[node].allows_16_bits(node):
            self._convert_operands(node, [0], wide=False)
        data = node.data_positions
        members = [self.groups.get(node.inputs[index]) for index in data]
        if members[0] and all(m and m.root.equals(members[0].root) for m in members):
            self.groups[node] = members[0]
            return
        shared = GridGroup(quantizer, quantizer.format, loop=node.loop)
        factors = self._factors_among([member and member.root for member in members])
        for index, member in zip(data, members, strict=True):
            # A member whose grid is fixed, pinned or of another scheme keeps it, and is converted.
            root = member and member.root
            if not root or (root.quantizer, root.loop) != (quantizer, node.loop) or root in factors:
                node.inputs[index] = self._requantize(node.inputs[index], quantizer, node)
            group = self.groups[node.inputs[index]].root
            if group is not shared:
                group.merged_into = shared
                shared.producers += group.producers
        self.groups[node] = shared
