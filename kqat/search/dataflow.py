"""The search's view of a converted model: the calls that have a bit width, and the links between.

Pools and reshapes keep their input's grid, so they have no width to choose. A link leads through
them, from the call that rounds a tensor to one that computes with it. Every later stage of the
search works on these calls and links, and asks here what the user and the target allow.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kqat.convert.conversion import Conversion
from kqat.core import compat
from kqat.core.numerics.grid import NARROW, NO_CLAMP
from kqat.core.targets import Target
from kqat.ir import Node, Placement, variables
from kqat.layers import Key, LayerCall, QuantizedLinear, Replay
from kqat.tuning.kernel_edits import can_scale_inputs, can_scale_outputs

# A factor on each channel passes through the first operators whatever their options, and through
# the second if they leave the last axis alone.
_BLIND_TO_FACTORS = ("MaxPool", "AvgPool", "ResizeNearestNeighbor", "ResizeBilinear", "Quantize")
_BLIND_IF_CHANNELS_STAY = ("Pad", "MirrorPad", "Max", "Min")


@dataclass(frozen=True)
class Link:
    """A tensor on its way from the call that rounds it to one that computes with it.

    Attributes:
        producer: The call that rounds it.
        key: The tensor as it arrives, after any pools and reshapes.
        reader: The call that computes with it, or None if it is an output of the model.
        keeps_channels: Whether factors on the producer's channels arrive on the last axis.
    """

    producer: LayerCall
    key: Key
    reader: LayerCall | None
    keeps_channels: bool


class TiedTable(NamedTuple):
    """An embedding table that is also a dynamic kernel: its float variable, and its lookups."""

    variable: compat.Variable
    lookups: list[LayerCall]


class Dataflow:
    """The links of a converted model, and what the search may change in it.

    Attributes:
        conversion: The model, with the graph that it was built from.
        replay: Its calls.
        target: Where it is to run.
        calls: The deployed calls that make a grid of their own.
        links: A link for each quantized tensor that a call computes with, and for each output.
        nodes: For each call, the node of the conversion's graph that decides its width.
        choices: What the user asked for each node.
    """

    def __init__(self, conversion: Conversion, target: Target) -> None:
        self.conversion, self.replay, self.target = conversion, Replay(conversion.q), target
        self.choices = conversion.annotator.choices(conversion.graph)
        deployed = self.replay.deployed_calls()
        self._producers = {key: call for call in deployed for key in call.outputs}
        by_site = {site: node for node, site in conversion.sites.items()}
        sites = {call: (call.layer, call.site_index) for call in deployed}
        self.nodes = {call: by_site[site] for call, site in sites.items() if site in by_site}
        self.nodes |= self._rounding_nodes(deployed)
        own = [call for call in deployed if self._passed_on(call) is None]
        self.calls = [call for call in own if call.site.format and not call.site.only_observes]
        arrivals = [(key, call) for call in own for key in call.reads]
        arrivals += [(key, None) for key in dict.fromkeys(self.replay.outputs)]  # type: ignore[misc]
        self.links = [link for arrival in arrivals if (link := self._link(*arrival))]
        self._deployed = set(deployed)

    def _rounding_nodes(self, deployed: list[LayerCall]) -> dict[LayerCall, Node]:
        """The nodes for the calls that round an input or a float layer's result.

        Those calls have no node of their own, so the node of the tensor that they round stands in.
        """
        graph = self.conversion.graph
        by_key = dict(zip(self.replay.inputs, graph.inputs, strict=True))
        calls = {node: call for call, node in self.nodes.items()}
        for node in graph.nodes():
            if node.op == "Item" and node.inputs[0] in calls:
                by_key[calls[node.inputs[0]].outputs[node.attrs["index"]]] = node
        rounding = (c for c in deployed if c.site.op == "Quantize" and c not in self.nodes)
        return {call: by_key[call.inputs[0]] for call in rounding if call.inputs[0] in by_key}

    def _passed_on(self, call: LayerCall) -> Key | None:
        """The one tensor whose grid the call keeps or only converts to another width, if any."""
        site, program = call.site, call.site.program
        sources = [program.source(index) for index in call.op.data.among(program.results)]
        converts = site.op == "Quantize" and call not in self.nodes and not site.is_float
        converts = converts and not call.grid.is_pinned
        keeps = site.placement is Placement.SHARED and self._has_16_bits(call)
        passes = converts or keeps or call.op.only_trains
        if not passes or len(sources) != 1 or sources[0] is None:
            return None
        key = call.inputs[sources[0]]
        producer = self._producers.get(key)
        return key if producer is not None and producer.site.format else None

    def _has_16_bits(self, call: LayerCall) -> bool:
        return call.op.has_16_bits and call.site.op not in self.target.only_8_bits

    def _link(self, key: Key, reader: LayerCall | None) -> Link | None:
        """Follow a tensor back to the call that rounded it. None if it is not quantized."""
        producer, keeps_channels = self._producers.get(key), True
        while producer is not None and (source := self._passed_on(producer)) is not None:
            keeps_channels &= _keeps_channels(producer, self._producers[source])
            producer = self._producers[source]
        if producer is None or producer.site.format is None or producer.site.only_observes:
            return None
        return Link(producer, key, reader, keeps_channels)

    def links_from(self, producer: LayerCall) -> list[Link]:
        """The links that carry a call's result."""
        return [link for link in self.links if link.producer is producer]

    def links_to(self, reader: LayerCall | None) -> list[Link]:
        """The links that a call reads. With None, those that are the model's outputs."""
        return [link for link in self.links if link.reader is reader]

    def channels(self, key: Key) -> int | None:
        """The size of a tensor's last axis, if it has a known one besides the batch."""
        shape = self._producers[key].site.shape
        if len(shape) < 2:
            return None
        # A reshape to computed sizes leaves it open, but a Dense that reads the result fixes it.
        readers = (x.reader.layer for x in self.links if x.key == key and x.reader)
        dense = (x for x in readers if isinstance(x, QuantizedLinear) and x.linear.kind == "dense")
        return shape[-1] or next((x.kernel_shape[0] for x in dense), None)

    def tiled(self, by_channel: np.ndarray, link: Link) -> np.ndarray:
        """Tile values of shape [producer's channels] to the channels that arrive by a link.

        Flattening an image repeats its channels, once for each position.
        """
        return np.resize(by_channel, self.channels(link.key) or 1)

    def is_wide(self, call: LayerCall) -> bool:
        """Whether the call's result has more than 8 bits already."""
        return call.site.format is not None and call.site.format.bits > NARROW

    def may_widen(self, call: LayerCall) -> bool:
        """Whether the call has 8 bits and could have 16, and the user has left that open."""
        node = self.nodes.get(call)
        if node is None or call.site.format is None or call.site.format.bits != NARROW:
            return False
        choice = self.choices[node]
        from_integers = node.op == "Quantize" and not node.inputs[0].is_float
        is_stuck = call.site.placement is Placement.DERIVED or not self._has_16_bits(call)
        is_stuck |= not self.target.has_16_bits or call.loop is not None
        return not (choice.is_explicit or choice.has_chosen_bits or from_integers or is_stuck)

    def may_widen_output(self, link: Link) -> bool:
        """Whether the user has left the width of this output open."""
        node = self.nodes.get(link.producer)
        return node is not None and not self.choices[node].has_chosen_bits

    def takes_factors(self, call: LayerCall | None) -> bool:
        """Whether a factor on each channel of the call's input can go into its kernel."""
        if call is None or call not in self.nodes or call.loop:
            return False
        return isinstance(call.layer, QuantizedLinear) and can_scale_inputs(call.layer)

    def tied_table(self, head: LayerCall) -> TiedTable | None:
        """The table that is a dynamic Dense's kernel, if its columns can take factors.

        They can if it is a plain variable that nothing else reads but lookups.
        """
        if not head.layer.kernel_format.is_table or head.loop or len(head.layer.sites) > 1:
            return None
        (source, *adapters) = variables(self.nodes[head].inputs[1:2])
        width, rows = head.layer.kernel_shape
        copy = self.conversion.variables[id(source.payload)]
        holder = next(x for x in self.replay.calls if any(w is copy for w in x.layer.weights))
        others = [x for x in self.replay.calls if holder.outputs[0] in x.inputs and x is not head]
        are_lookups = all(x in self.nodes and x.site.table_format and not x.loop for x in others)
        # A square table would not show which of its axes the kernel reads.
        is_plain = source.shape == (rows, width) and rows != width and not adapters
        is_free = not any(spec.constraint or spec.structure for spec, _ in holder.layer.own.entries)
        return TiedTable(source.payload, others) if are_lookups and is_plain and is_free else None

    def gives_factors(self, call: LayerCall) -> bool:
        """Whether a factor on each channel of the result can go into the weights, and be undone."""
        if call not in self.nodes or not isinstance(call.layer, QuantizedLinear):
            return False
        is_homogeneous = call.site.clamp in (NO_CLAMP, (0, None)) and not call.loop
        if not (is_homogeneous and can_scale_outputs(call.layer)) or self.is_chosen(call):
            return False
        is_undone = all(map(self._can_undo_factors, self.links_from(call)))
        return is_undone and not self.has_other_uses(call.outputs[0])

    def _can_undo_factors(self, link: Link) -> bool:
        """Whether factors on the producer's channels arrive at a reader that can divide by them."""
        reader = link.reader
        if reader is None or reader not in self.nodes:
            return False
        return link.keeps_channels and reader.site.format is not None and not reader.loop

    def is_chosen(self, call: LayerCall) -> bool:
        """Whether the user gave the call's output a range or a quantizer."""
        return call in self.nodes and self.choices[self.nodes[call]].is_explicit

    def has_other_uses(self, key: Key) -> bool:
        """Whether anything, such as a loss, reads a tensor but as a deployed call's plain operand.

        Such a reader would see the factors of an equalization, and could not undo them.
        """
        for call in (x for x in self.replay.calls if key in x.inputs):
            program = call.site.program
            direct = [program.source(index) for index in range(len(program.results))]
            is_computed_with = any(
                key == call.inputs[index]
                for result, source in zip(program.results, direct, strict=True)
                for index in (program.inputs_of([result]) if source is None else ())
            )
            is_extra = call.site.op == "Passthrough" or call.site.unrounded
            if call not in self._deployed or is_extra or is_computed_with:
                return True
            if self._passed_on(call) is not None and self.has_other_uses(call.outputs[0]):
                return True
        return False


def _keeps_channels(call: LayerCall, source: LayerCall) -> bool:
    """Whether factors on the last axis of `source`'s result are still there after `call`."""
    site, before = call.site, source.site.shape
    if len(before) < 2 or len(site.shape) < 2 or None in (before[-1], site.shape[-1]):
        return False
    if site.op == "TrainingOnly":
        kind = type(call.layer.layer).__name__
        return "Dropout" in kind and "Alpha" not in kind
    if call.op.only_reshapes:  # flattening repeats the channels
        return site.shape[-1] % before[-1] == 0  # type: ignore[operator]
    if site.op in _BLIND_IF_CHANNELS_STAY:
        axes = site.program.instructions[site.program.results[1]].attrs.get("value", [-1])
        is_reduced = site.op in ("Max", "Min") and {-1, len(before) - 1}.intersection(axes)
        return site.shape[-1] == before[-1] and not is_reduced
    return site.op in _BLIND_TO_FACTORS
