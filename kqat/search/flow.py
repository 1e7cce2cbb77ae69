"""A quantized model as the calls that have a width of their own, and the tensors between them."""

from collections import defaultdict
from dataclasses import dataclass

from kqat.convert.conversion import Conversion
from kqat.core.numerics.grid import NARROW, NO_CLAMP
from kqat.core.targets import Device
from kqat.ir.node import Node
from kqat.ir.ops import Placement
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import Key, LayerCall, Replay
from kqat.tuning.kernel_edits import can_scale_inputs, can_scale_outputs

# A factor on each channel passes through these, whatever their options.
_BLIND_TO_FACTORS = ("MaxPool", "AvgPool", "ResizeNearestNeighbor", "ResizeBilinear", "Quantize")
_BLIND_IF_CHANNELS_STAY = ("Pad", "MirrorPad", "Max", "Min")


@dataclass(frozen=True)
class Link:
    """A tensor on its way from the call that rounds it to one that computes with it.

    Attributes:
        maker: The former.
        key: The tensor as it arrives, after any pools and reshapes.
        reader: The latter, or None for the model's caller.
        keeps_channels: Whether a factor on each of the maker's channels arrives on the last axis.
    """

    maker: LayerCall
    key: Key
    reader: LayerCall | None
    keeps_channels: bool


class Flow:
    """The links of a converted model, and what the search may change.

    Attributes:
        replay: The model.
        calls: The deployed calls that make a grid of their own.
        links: All of them.
        nodes: For each call, the node of the conversion's graph that decides its width.
        choices: What the user asked for each node.
    """

    def __init__(self, conversion: Conversion, device: Device) -> None:
        self.replay = Replay(conversion.q)
        self._conversion, self._device = conversion, device
        self.choices = conversion.annotator.choices(conversion.graph)
        deployed = self.replay.deployed_calls()
        self._makers = {key: call for call in deployed for key in call.outputs}
        by_site = {site: node for node, site in conversion.sites.items()}
        sites = {call: (call.layer, call.site_index) for call in deployed}
        self.nodes = {call: by_site[site] for call, site in sites.items() if site in by_site}
        self.nodes |= self._rounding_nodes(deployed)
        own = [call for call in deployed if self._passed_on(call) is None]
        self.calls = [call for call in own if call.site.format and not call.site.only_observes]
        arrivals = [(key, call) for call in own for key in call.reads]
        arrivals += [(key, None) for key in dict.fromkeys(self.replay.outputs)]  # type: ignore[misc]
        self.links = [link for arrival in arrivals if (link := self._link(*arrival))]
        self._uses: dict[Key, list[LayerCall]] = defaultdict(list)
        for call in self.replay.calls:
            for key in call.inputs:
                self._uses[key].append(call)
        self._deployed = set(deployed)

    def _rounding_nodes(self, deployed: list[LayerCall]) -> dict[LayerCall, Node]:
        """An input's node, or a float layer's result's, stands for the call that rounds it."""
        graph = self._conversion.graph
        by_key = dict(zip(self.replay.inputs, graph.inputs, strict=True))
        calls = {node: call for call, node in self.nodes.items()}
        for node in graph.nodes():
            if node.op == "Item" and node.inputs[0] in calls:
                by_key[calls[node.inputs[0]].outputs[node.attrs["index"]]] = node
        rounding = (c for c in deployed if c.site.op == "Quantize" and c not in self.nodes)
        return {call: by_key[call.inputs[0]] for call in rounding if call.inputs[0] in by_key}

    def _passed_on(self, call: LayerCall) -> Key | None:
        """The one tensor whose grid the call keeps, or only converts to another width."""
        site, program = call.site, call.site.program
        sources = [program.source(index) for index in call.op.data.among(program.results)]
        converts = site.op == "Quantize" and call not in self.nodes and not call.grid.is_pinned
        keeps = site.placement is Placement.SHARED and self._has_16_bits(call)
        if len(sources) != 1 or sources[0] is None or not (converts or keeps or call.op.passes_on):
            return None
        key = call.inputs[sources[0]]
        maker = self._makers.get(key)
        return key if maker is not None and maker.site.format else None

    def _has_16_bits(self, call: LayerCall) -> bool:
        return call.op.has_16_bits and call.site.op not in self._device.only_8_bits

    def _link(self, key: Key, reader: LayerCall | None) -> Link | None:
        source, keeps_channels = key, True
        while (maker := self._makers.get(source)) and (
            before := self._passed_on(maker)
        ) is not None:
            keeps_channels &= _keeps_channels(maker, self._makers[before])
            source = before
        if maker is None or maker.site.format is None or maker.site.only_observes:
            return None
        return Link(maker, key, reader, keeps_channels)

    def channels(self, key: Key) -> int | None:
        """The size of a tensor's last axis, if it has a known one besides the batch."""
        shape = self._makers[key].site.shape
        if len(shape) < 2:
            return None
        # A reshape to computed sizes leaves it open, but a Dense that reads the result fixes it.
        readers = (x.reader.layer for x in self.links if x.key == key and x.reader)
        dense = (x for x in readers if isinstance(x, QuantizedLinear) and x.linear.kind == "dense")
        return shape[-1] or next((x.kernel_shape[0] for x in dense), None)

    def is_wide(self, call: LayerCall) -> bool:
        assert call.site.format is not None
        return call.site.format.bits > NARROW

    def may_widen(self, call: LayerCall) -> bool:
        """Whether it has 8 bits, could have 16, and the user has not chosen."""
        node = self.nodes.get(call)
        if node is None or call.site.format is None or call.site.format.bits != NARROW:
            return False
        choice = self.choices[node]
        from_integers = node.op == "Quantize" and not node.inputs[0].is_float
        is_stuck = call.site.placement is Placement.DERIVED or not self._has_16_bits(call)
        is_stuck |= not self._device.has_16_bits or call.loop is not None
        return not (choice.is_explicit or choice.has_chosen_bits or from_integers or is_stuck)

    def may_widen_output(self, link: Link) -> bool:
        """Whether the user has left the width of this output open."""
        return link.maker in self.nodes and not self.choices[self.nodes[link.maker]].has_chosen_bits

    def takes_factors(self, call: LayerCall | None) -> bool:
        """Whether a factor on each channel of its input can go into its kernel."""
        is_linear = call is not None and isinstance(call.layer, QuantizedLinear)
        return is_linear and call in self.nodes and not call.loop and can_scale_inputs(call.layer)  # type: ignore[union-attr]

    def gives_factors(self, call: LayerCall) -> bool:
        """Whether a factor on each channel of its result can go into its weights, and be undone."""
        if call not in self.nodes or not isinstance(call.layer, QuantizedLinear):
            return False
        is_homogeneous = call.site.clamp in (NO_CLAMP, (0, None)) and not call.loop
        if not (is_homogeneous and can_scale_outputs(call.layer)) or self.is_chosen(call):
            return False
        links = [link for link in self.links if link.maker is call]
        undoable = (
            x.keeps_channels
            and x.reader in self.nodes
            and x.reader.site.format
            and not x.reader.loop
            for x in links
        )  # type: ignore[union-attr]
        return all(undoable) and not self.reaches_loss(call.outputs[0])

    def is_chosen(self, call: LayerCall) -> bool:
        """Whether the user gave its output a range or a quantizer."""
        return call in self.nodes and self.choices[self.nodes[call]].is_explicit

    def reaches_loss(self, key: Key) -> bool:
        """Whether anything reads it but as the plain operand of a deployed call."""
        for call in self._uses[key]:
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
            if self._passed_on(call) is not None and self.reaches_loss(call.outputs[0]):
                return True
        return False


def _keeps_channels(call: LayerCall, source: LayerCall) -> bool:
    site, before = call.site, source.site.shape
    if len(before) < 2 or len(site.shape) < 2 or None in (before[-1], site.shape[-1]):
        return False
    if site.op == "TrainingOnly":
        return (
            "Dropout" in type(call.layer.layer).__name__
            and "Alpha" not in type(call.layer.layer).__name__
        )
    if call.op.only_reshapes:  # flattening repeats the channels
        return site.shape[-1] % before[-1] == 0  # type: ignore[operator]
    if site.op in _BLIND_IF_CHANNELS_STAY:
        axes = site.program.instructions[site.program.results[1]].attrs.get("value", [-1])
        is_reduced = site.op in ("Max", "Min") and {-1, len(before) - 1}.intersection(axes)
        return site.shape[-1] == before[-1] and not is_reduced
    return site.op in _BLIND_TO_FACTORS
