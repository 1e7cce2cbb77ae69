"""Choosing each node's quantizers, from annotations, rules, the scheme and the search.

This pass only annotates: it gives each node of the fused graph a `Choice`, and changes no node.
`placement.py` then turns the choices into grids, and inserts the conversions between them.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from kqat.annotate import Annotated, Rule, activation_quantizer, weight_quantizer
from kqat.convert.passes import forms, requests
from kqat.convert.passes.overrides import Override, Overrides
from kqat.convert.passes.requests import Request, Settings
from kqat.core import KqatError, compat
from kqat.core.numerics.grid import NARROW, WIDE
from kqat.core.quantizers import WeightQuantizer
from kqat.core.targets import LITERT, TARGETS, Target
from kqat.core.tensor_format import TensorFormat
from kqat.ir import Call, Graph, Node, Placement, Scope, dependencies
from kqat.layers import is_flat_quantized
from kqat.scheme import Scheme

# TFLite's kernels for more than 8 bits have no zero point.
INT8, INT16 = TensorFormat(NARROW), TensorFormat(WIDE, symmetric=True)
_FEWEST_UNITS_IN_BLOCKS = 4  # LiteRT refuses a narrower Dense


@dataclass(frozen=True)
class Choice:
    """How one node is to be quantized. It holds all that the later stages need to know of that.

    Attributes:
        scheme: The model's scheme, with the options of the node's annotation or rule.
        kernel_quantizer: Rounds its weights: a `WeightQuantizer`, or the user's own quantizer.
        output_quantizer: Rounds its result, if that gets a free grid.
        required_format: The format that the computation or the search asks for its result, where
            the scheme gives 8 bits. None if neither asks.
        is_dynamic: Whether its result stays in float. A product then rounds its input as it runs.
        is_explicit: Whether the user chose the range or the quantizer of this very result.
        has_chosen_bits: Whether the user gave `bits`, for the model or for this layer.
        has_chosen_granularity: Whether the user gave `per_channel` or `block_size`.
        has_dictated_kernel_quantizer: Whether the user or the kind of kernel dictates the kernel's
            quantizer, so that the search must leave it alone.
        target: The target's name as the user gave it, or None. It is saved with the layer.
        device: The target's record. It is LiteRT's if the user named no target.
        override: What the search has decided for the node.
    """

    scheme: Scheme
    kernel_quantizer: Any
    output_quantizer: Any
    required_format: TensorFormat | None
    is_dynamic: bool
    is_explicit: bool
    has_chosen_bits: bool
    has_chosen_granularity: bool
    has_dictated_kernel_quantizer: bool
    target: str | None
    device: Target
    override: Override

    @property
    def has_chosen_weights(self) -> bool:
        """Whether the kernel's format may lose more than the usual int8 per channel."""
        kernel = self.kernel_quantizer
        is_coarse = self.has_chosen_granularity and not self.scheme.per_channel[0]
        return is_coarse or not isinstance(kernel, WeightQuantizer) or kernel.bits < 8

    @property
    def has_chosen_output(self) -> bool:
        """Whether the user has settled the width or the range of the node's result."""
        return self.is_explicit or self.has_chosen_bits

    @property
    def suits_fused_kernel(self) -> bool:
        """Whether an LSTM takes the fixed grids of LiteRT's fused kernel: int8, per tensor."""
        wants_channels = self.has_chosen_granularity and self.scheme.per_channel[0]
        return self.scheme.bits == (8, 8) and not wants_channels and not self.is_dynamic

    def allows_16_bits(self, node: Node) -> bool:
        """Whether the node's operator has a 16-bit kernel on the target."""
        return node.record.has_16_bits and node.op not in self.device.only_8_bits


class Annotator:
    """Tells each stage of a conversion what the user asked for a layer or a node.

    An annotation comes first, then the first rule that matches, then the scheme. Capture asks about
    layers while it traces. The later stages ask for the `choices` of nodes.

    Args:
        scheme: The options for the whole model.
        rules: The rules, in their order.
        given: The names of the scheme's options that the user set.
        target: A valid target's name, or None.

    Attributes:
        device: The target's record. It is LiteRT's if the user named no target.
        made_dynamic: The names of the layers that the search makes dynamic on a CPU, though they
            would be faster in static int8.
        overrides: What the search has decided, by the node of the conversion's graph.
        appended: By layer, the function that `traced_quantizer` put after it.
        parts: By layer, the model that was quantized on its own to stand for it.
        paths: The path of names of each layer call that capture has met.
        decided: The request that came first for each of those calls, where there was one.
    """

    def __init__(
        self,
        scheme: Scheme,
        rules: Sequence[Rule],
        given: Collection[str] = (),
        target: str | None = None,
    ) -> None:
        self.scheme, self.rules = scheme, rules
        self._given = frozenset(given)
        self._target, self.device = target, TARGETS[target or LITERT]
        self.made_dynamic: frozenset[str] = frozenset()
        self.overrides: Overrides = {}
        self.appended: dict[compat.Layer, Callable[[tf.Tensor], tf.Tensor]] = {}
        self.parts: dict[compat.Layer, compat.Model] = {}
        self.paths: set[tuple[str, ...]] = set()
        self.decided: list[Request] = []
        self._settings: dict[tuple[int, int], Settings] = {}  # by the ids of a layer and a config

    def with_overrides(self, overrides: Overrides) -> "Annotator":
        """Copy the annotator, with these overrides in place of its own."""
        overridden = copy.copy(self)
        overridden.overrides = overrides
        return overridden

    def part_for(self, layer: compat.Layer) -> compat.Model | None:
        """The quantized model that the layer is, or that stands for it. None if there is none."""
        return layer if is_flat_quantized(layer) else self.parts.get(layer)

    def skips(self, scope: Scope) -> bool:
        """Whether the scope's last layer stays in float as a whole. This also records the call."""
        self.record_call(scope)
        call, settings = self._decide(scope)
        return settings.skip and call is scope[-1]

    def rounds_output(self, scope: Scope) -> bool:
        """Whether the user chose a grid for the output of the scope's last layer."""
        call, settings = self._decide(scope)
        return call is scope[-1] and settings.has_output_grid

    def traced_quantizer(self, scope: Scope) -> Callable[[tf.Tensor], tf.Tensor] | None:
        """Give the function that capture must apply to the output of the scope's last layer.

        A user's quantizer that has no integer grid is just a function, so it is traced as part of
        the model. The result is None for a layer without such a quantizer.

        Raises:
            KqatError: If that quantizer has variables.
        """
        call, settings = self._decide(scope)
        quantizer = settings.output or settings.activation
        if call is not scope[-1] or quantizer is None or requests.names_grid(quantizer):
            return None
        if requests.probe(quantizer).weights:
            raise KqatError(
                f"The {type(quantizer).__name__} of layer '{call.layer.name}' keeps variables but "
                "has no integer grid. End it with one of tf.quantization's fake_quant functions."
            )
        self.appended[call.layer] = lambda x: quantizer(x, False, {})
        return self.appended[call.layer]

    def record_call(self, scope: Scope) -> None:
        """Note that the model calls the scope's last layer, for the checks of `rule_checks.py`."""
        self.paths.add(requests.path_of(scope))
        request = self.request_for(scope)
        if request is not None and request.call is scope[-1]:
            self.decided.append(request)

    def has_request_for(self, name: str) -> bool:
        """Whether an annotation or a rule decides for a layer of this name."""
        return any(request.layer.name == name for request in self.decided)

    def request_for(self, *scopes: Scope) -> Request | None:
        """Find the annotation or rule that decides for a node with these scopes, or None.

        Annotations come first, from the innermost outward. The matching rules follow in order.
        """
        for scope in scopes:
            for depth in reversed(range(len(scope) - 1)):
                wrapper = scope[depth].layer
                is_annotation = isinstance(wrapper, (Annotated, compat.TfmotAnnotation))
                if is_annotation and wrapper.quantize_config is not None:
                    layer, config = wrapper.layer, wrapper.quantize_config
                    title = f"The {type(config).__name__} of layer '{layer.name}'"
                    settings = self._read_config(config, layer)
                    return Request(scope[depth + 1], layer, settings, id(wrapper), title)
        for index, rule in enumerate(self.rules):
            for scope in scopes:
                for depth, call in enumerate(scope):
                    if rule.matches(requests.path_of(scope[: depth + 1])):
                        settings = self._read_config(rule.config, call.layer)
                        return Request(call, call.layer, settings, index, rule.title)
        return None

    def _read_config(self, config: Any, layer: compat.Layer) -> Settings:
        """Read a config only once for each layer, as its methods may make new quantizers."""
        key = (id(layer), id(config))
        if key not in self._settings:
            self._settings[key] = requests.read_config(config, layer, self.scheme)
        return self._settings[key]

    def _decide(self, *scopes: Scope) -> tuple[Call | None, Settings]:
        """The call that the deciding request applies to, and its settings, or else the defaults."""
        request = self.request_for(*scopes)
        return (request.call, request.settings) if request else (None, Settings(self.scheme))

    def may_fold(self, linear: Node, norm: Node) -> bool:
        """Whether the user lets the batch normalization `norm` fold into the kernel of `linear`."""
        return self._decide(*linear.scopes, norm.scope)[1].scheme.bn_fold

    def choices(self, graph: Graph) -> dict[Node, Choice]:
        """Choose the quantizers for every node of a fused graph.

        Raises:
            KqatError: If the user asked for zero points on a target that has none, or for
                dynamic layers on an integer-only one.
        """
        readers, nodes = graph.readers(), graph.nodes()
        static = forms.static_nodes(graph, self.made_dynamic) if self.device.has_dynamic else ()
        dynamic = {node for node in nodes if self._is_dynamic(node, node not in static)}
        # A loop's states pass through all of it, so it is dynamic as a whole.
        loops = {node.loop for node in dynamic} - {None}
        dynamic.update(node for node in nodes if node.loop in loops)
        return {node: self._choose(node, readers[node], node in dynamic) for node in nodes}

    def _is_dynamic(self, node: Node, is_faster: bool) -> bool:
        """Whether the node is dynamic: as the user says, or else on a CPU if that `is_faster`."""
        _, settings = self._decide(*node.scopes)
        scheme, given = settings.scheme, self._given | settings.given
        if scheme.block_size and "dynamic" in given and not scheme.dynamic:
            if "dynamic" in settings.given and "block_size" not in settings.given:
                return False  # a rule takes this layer out of a blockwise model
            raise KqatError(
                "block_size needs a dynamic layer, as no static kernel reads blocks. Leave out "
                "dynamic=False, or block_size."
            )
        if not (scheme.dynamic or scheme.block_size):
            is_open = "dynamic" not in given and scheme.has_plain_activations
            return self.device.has_dynamic and is_open and is_faster
        if self._target is not None and not self.device.has_dynamic:
            raise KqatError(
                f"target='{self._target}' is integer-only, and a layer with dynamic=True or a "
                "block_size leaves its results in float. Use target='cpu', or leave those out."
            )
        return True

    def _choose(self, node: Node, readers: list[Node | None], is_dynamic: bool) -> Choice:
        _, settings = self._decide(*node.scopes)
        scheme, given = settings.scheme, self._given | settings.given
        if self.device.is_symmetric and "symmetric" in given and not all(scheme.symmetric):
            raise KqatError(
                f"symmetric={scheme.symmetric} asks for zero points, which {self.device.title} "
                "lacks. Leave out symmetric, or the target."
            )
        override = self.overrides.get(node, Override())
        usual = replace(weight_quantizer(scheme), dynamic=is_dynamic)
        if (form := override.kernel_format) is not None:
            usual = replace(usual, bits=form.bits, per_channel=form.per_channel)
            usual = replace(usual, narrow_range=form.narrow) if is_dynamic else usual
        if is_dynamic:
            size = scheme.block_size if form is None else form.block_size
            usual = replace(usual, block_size=size if can_have_blocks(node, size) else None)
        is_dense = node.op == "Linear" and node.attrs["kind"] == "dense"
        if is_dense and not self.device.has_per_channel_dense and "per_channel" not in given:
            usual = replace(usual, per_channel=False)
        may_coarsen = "per_channel" not in given and form is None and not is_dynamic
        kernel = _kernel_quantizer(node, usual, settings, may_coarsen)
        output = self._output_quantizer(node, readers)
        is_explicit = requests.names_grid(output)
        needed = TensorFormat(node.bits, symmetric=node.bits > NARROW) if node.bits else None
        return Choice(
            scheme,
            kernel,
            output if is_explicit else activation_quantizer(scheme),
            required_format=override.result_format or needed,
            is_dynamic=is_dynamic,
            is_explicit=is_explicit,
            has_chosen_bits="bits" in given,
            has_chosen_granularity="per_channel" in given or "block_size" in given,
            has_dictated_kernel_quantizer=kernel is not usual,
            target=self._target,
            device=self.device,
            override=override,
        )

    def _output_quantizer(self, node: Node, readers: list[Node | None]) -> Any:
        """The quantizer that the user gave for the node's result, or None.

        A quantizer is given to a layer. It applies to the nodes whose results leave that layer.
        """

        def is_output_of(call: Call | None) -> bool:
            return any(reader is None or call not in reader.scope for reader in readers)

        call, settings = self._decide(*node.scopes)
        output = None
        if is_output_of(call):
            output = settings.output or (None if _is_fixed(node) else settings.activation)
        elif readers and all(reader and _is_fixed(reader) for reader in readers):
            output = settings.activation  # tfmot quantizes before a softmax or a sigmoid
        # Among layers that were fused, the last one with a quantizer decides their joint output.
        for fused, theirs in map(self._decide, node.absorbed):
            if is_output_of(fused):
                output = theirs.output or output
        return output


def _kernel_quantizer(node: Node, usual: Any, settings: Settings, may_coarsen: bool) -> Any:
    """The quantizer for a node's kernel. It is `usual` itself unless something dictates another.

    `may_coarsen` says that neither the user nor the search has chosen the granularity.
    """
    if node.op != "Linear":
        return usual
    kernel = usual
    if node.limits is not None and kernel.bits == settings.scheme.bits[1] == 8 and may_coarsen:
        kernel = replace(kernel, per_channel=False)  # as LiteRT's fused LSTM kernel has it
    if node.attrs["kind"] == "scale":
        # One factor a channel is exact at any width, and takes no room worth saving.
        kernel = replace(kernel, bits=8, learned=False)
    for source in dependencies(node.inputs[1:2]):
        kernel = settings.weights.get(id(source.payload), kernel)
    return kernel


def can_have_blocks(node: Node, size: int | None) -> bool:
    """Whether the node reads a Dense kernel or a table whose inputs split into such blocks."""
    is_dense = node.op == "Linear" and node.attrs["kind"] == "dense"
    if size is None or not (is_dense or node.op == "GatherV2"):
        return False
    inputs = node.inputs[1].shape[0] if is_dense else node.inputs[0].shape[-1]
    is_wide_enough = not is_dense or (node.shape[-1] or 0) >= _FEWEST_UNITS_IN_BLOCKS
    return is_wide_enough and inputs is not None and inputs % size == 0


def _is_fixed(node: Node) -> bool:
    return node.record.placement is Placement.FIXED
