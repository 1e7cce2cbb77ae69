"""Choosing how each node is quantized, from annotations, rules and the scheme."""

import difflib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.annotate import Annotated, QuantizeConfig, Rule, activation_quantizer, weight_quantizer
from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.core.quantizers import ActivationQuantizer, CustomQuantizer, WeightQuantizer
from kqat.core.targets import DEVICES, LITERT, Device
from kqat.ir.node import Call, Graph, Node, Scope, post_order
from kqat.ir.ops import Placement
from kqat.layers.replay import is_flat_quantized
from kqat.scheme import Scheme


@dataclass(frozen=True)
class Choice:
    """How one node is quantized."""

    scheme: Scheme
    kernel_quantizer: Any
    output_quantizer: Any
    is_explicit: bool = False  # the user chose this very output's range or quantizer
    has_chosen_bits: bool = False  # the user gave `bits`, for all layers or for this one
    has_chosen_granularity: bool = False  # likewise `per_channel`
    has_own_kernel_quantizer: bool = False
    target: str | None = None

    @property
    def device(self) -> Device:
        return DEVICES[self.target or LITERT]

    @property
    def has_chosen_weights(self) -> bool:
        """Whether the user gave the kernel a format that may lose more than the usual one."""
        kernel = self.kernel_quantizer
        is_coarse = self.has_chosen_granularity and not self.scheme.per_channel[0]
        return is_coarse or not isinstance(kernel, WeightQuantizer) or kernel.bits < 8

    @property
    def has_chosen_output(self) -> bool:
        """Whether the user has settled the width or the range of its result."""
        return self.is_explicit or self.has_chosen_bits

    @property
    def suits_fused_kernel(self) -> bool:
        """Whether an LSTM takes the grids of the fused kernel, which has just this format."""
        wants_channels = self.has_chosen_granularity and self.scheme.per_channel[0]
        return self.scheme.bits == (8, 8) and not wants_channels

    def allows_16_bits(self, node: Node) -> bool:
        """Whether the node's operator has such a kernel on the target."""
        return node.record.has_16_bits and node.op not in self.device.only_8_bits


@dataclass(frozen=True)
class Wishes:
    """What one config asks of one layer."""

    scheme: Scheme
    skip: bool = False
    weights: dict[int, Any] = field(default_factory=dict)  # quantizers by the variable's id
    activation: Any = None
    output: Any = None
    given: frozenset[str] = frozenset()  # the scheme's options that it names


class Request(NamedTuple):
    """A rule or an annotation that applies to one call of a layer."""

    call: Call
    layer: compat.Layer
    config: Any
    origin: Hashable  # the rule's position, or the annotation's id
    title: str


class Annotator:
    """Answers, for each layer and node, what the user asked for.

    An annotation comes first, then the first rule that matches, then the scheme.

    Attributes:
        scheme: The options given to `quantize_model`.
        rules: The rules, in their order.
        paths: Those of the layers that the trace has met.
        decided: The requests that came first for one of them.
    """

    def __init__(
        self,
        scheme: Scheme,
        rules: Sequence[Rule],
        given: Collection[str] = (),
        target: str | None = None,
    ) -> None:
        check_rules(rules)
        self.scheme = scheme
        self._given = frozenset(given)  # the scheme's options that the user named
        self._target = target
        # By layer, the functions that `traced_quantizer` made part of the model.
        self.appended: dict[compat.Layer, Callable[[tf.Tensor], tf.Tensor]] = {}
        # By layer, the quantized model that stands for it.
        self.parts: dict[compat.Layer, compat.Model] = {}
        self.rules = list(rules)
        self.paths: set[tuple[str, ...]] = set()
        self.decided: list[Request] = []
        self._wishes: dict[tuple[int, int], Wishes] = {}  # by the ids of a layer and its config

    def part_for(self, layer: compat.Layer) -> compat.Model | None:
        """The model that was quantized apart from the rest, if the layer is or has one."""
        return layer if is_flat_quantized(layer) else self.parts.get(layer)

    def skips(self, scope: Scope) -> bool:
        """Whether the scope's last layer is to stay in float as a whole."""
        self._meet(scope)
        call, wishes = self._decide([scope])
        return wishes.skip and call is scope[-1]

    def rounds_output(self, scope: Scope) -> bool:
        """Whether the user chose a grid for the output of the scope's last layer."""
        call, wishes = self._decide([scope])
        return call is scope[-1] and wishes.output is not None and not lacks_grid(wishes.output)

    def has_request_for(self, name: str) -> bool:
        """Whether an annotation or a rule decides for a layer of this name."""
        return any(request.layer.name == name for request in self.decided)

    def _meet(self, scope: Scope) -> None:
        self.paths.add(_path(scope))
        request = self.request_for(scope)
        if request is not None and request.call is scope[-1]:
            self.decided.append(request)

    def traced_quantizer(self, scope: Scope) -> Callable[[tf.Tensor], tf.Tensor] | None:
        """A quantizer that names no grid is just a function, so it joins the model's own."""
        call, wishes = self._decide([scope])
        quantizer = wishes.output or wishes.activation
        if call is not scope[-1] or not lacks_grid(quantizer):
            return None
        if _probed(quantizer).weights:
            raise KqatError(
                f"The {type(quantizer).__name__} of layer '{call.layer.name}' keeps variables but "
                "has no integer grid. End it with one of tf.quantization's fake_quant functions."
            )
        self.appended[call.layer] = lambda x: quantizer(x, False, {})
        return self.appended[call.layer]

    def may_fold(self, linear: Node, norm: Node) -> bool:
        """Whether the scheme for these two lets the BN fold into the kernel."""
        return self._decide([*linear.scopes, norm.scope])[1].scheme.bn_fold

    def check_rules_matched(self, graph: Graph, model: compat.Model) -> None:
        """Refuse a rule that names no layer, as it is probably mistyped."""
        for node in graph.inputs:
            self._meet(node.scope)
        paths = set(self.paths)
        layers = compat.parts(model)[1:]
        done = {id(x) for layer in layers if is_flat_quantized(layer) for x in compat.parts(layer)}
        paths |= {(layer.name,) for layer in layers if id(layer) not in done}
        for rule in self.rules:
            if not any(map(rule.matches, paths)):
                text = str(getattr(rule.pattern, "pattern", rule.pattern))
                close = difflib.get_close_matches(text, {path[-1] for path in paths}, n=3)
                hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
                floats = " that is still in float" if done else ""
                raise KqatError(
                    f"{rule.title} matches no layer of '{model.name}'{floats}.{hint} A "
                    "pattern is a whole name with * and ? as wildcards, or re.compile(...)."
                )

    def warn_of_partial_annotation(self, model: compat.Model) -> None:
        """In tfmot, a layer without an annotation stays in float."""
        layers = compat.parts(model)[1:]
        annotations = [x for x in layers if isinstance(x, compat.TfmotAnnotation)]
        chosen = [*annotations, *(request.layer for request in self.decided)]
        covered = {id(part) for layer in chosen for part in compat.parts(layer)}
        others = [
            x.name
            for x in layers
            if annotations and id(x) not in covered and len(compat.parts(x)) == 1 and x.weights
        ]
        if others:
            warnings.warn(
                f"Only some layers of '{model.name}' have tfmot's annotation, but kqat quantizes "
                f"the others too: {', '.join(others[:5])}{' and more' * (len(others) > 5)}. To "
                f'keep one in float, pass rules=[kqat.Rule("{others[0]}", skip=True)].',
                stacklevel=2,
            )

    def choices(self, graph: Graph) -> dict[Node, Choice]:
        """The scheme and the quantizers of each node."""
        readers = graph.readers()
        return {node: self._choose(node, readers[node]) for node in graph.nodes()}

    def _choose(self, node: Node, readers: list[Node | None]) -> Choice:
        call, wishes = self._decide(node.scopes)
        scheme = wishes.scheme
        kernel = default = weight_quantizer(scheme)
        if (form := node.weight_format) is not None:
            kernel = default = replace(kernel, bits=form.bits, per_channel=form.per_channel)
        given = self._given | wishes.given
        device = DEVICES[self._target or LITERT]
        if device.is_symmetric and "symmetric" in given and not all(scheme.symmetric):
            raise KqatError(
                f"symmetric={scheme.symmetric} asks for zero points, which {device.title} lacks. "
                "Leave out symmetric, or the target."
            )
        if node.op == "Linear":
            may_differ = device.has_per_channel_dense
            has_choice = "per_channel" in given or node.weight_format is not None
            if node.attrs["kind"] == "dense" and not may_differ and "per_channel" not in given:
                kernel = default = replace(kernel, per_channel=False)
            if node.limits is not None and kernel.bits == scheme.bits[1] == 8 and not has_choice:
                kernel = replace(kernel, per_channel=False)  # as the fused kernel has it
            if node.attrs["kind"] == "scale":
                # One factor a channel is exact at any width, and takes no room worth saving.
                kernel = replace(kernel, bits=8, learned=False)
                kernel = replace(kernel, per_channel=kernel.per_channel or bool(node.role))
            for source in post_order(node.inputs[1:2], lambda n: n.inputs if n.inline else []):
                kernel = wishes.weights.get(id(source.payload), kernel)

        def stays_inside(reader: Node | None, owner: Call | None) -> bool:
            return reader is not None and owner in reader.scope

        output = None
        if not all(stays_inside(reader, call) for reader in readers):
            output = wishes.output or (None if _is_fixed(node) else wishes.activation)
        elif readers and all(reader and _is_fixed(reader) for reader in readers):
            output = wishes.activation  # tfmot quantizes before a softmax or a sigmoid
        # Of layers that were fused, the last one with a range has the say on their output.
        for fused, theirs in (self._decide([scope]) for scope in node.absorbed):
            if not all(stays_inside(reader, fused) for reader in readers):
                output = theirs.output or output
        is_explicit = not (output is None or lacks_grid(output))
        return Choice(
            scheme,
            kernel,
            output if is_explicit else activation_quantizer(scheme),
            is_explicit,
            has_chosen_bits="bits" in given,
            has_chosen_granularity="per_channel" in given,
            has_own_kernel_quantizer=kernel is not default,
            target=self._target,
        )

    def request_for(self, *scopes: Scope) -> Request | None:
        """The annotation or rule that decides for a node with these scopes."""
        return next(self._requests(scopes), None)

    def wishes_of(self, request: Request) -> Wishes:
        key = (id(request.layer), id(request.config))
        if key not in self._wishes:
            self._wishes[key] = _read_config(request.config, request.layer, self.scheme)
        return self._wishes[key]

    def _decide(self, scopes: Sequence[Scope]) -> tuple[Call | None, Wishes]:
        request = self.request_for(*scopes)
        return (request.call, self.wishes_of(request)) if request else (None, Wishes(self.scheme))

    def _requests(self, scopes: Sequence[Scope]) -> Iterator[Request]:
        """Annotations from the inside out, then the rules that match in their order."""
        for scope in scopes:
            for depth in reversed(range(len(scope) - 1)):
                wrapper = scope[depth].layer
                is_annotation = isinstance(wrapper, (Annotated, compat.TfmotAnnotation))
                if is_annotation and wrapper.quantize_config is not None:
                    layer, config = wrapper.layer, wrapper.quantize_config
                    title = f"The {type(config).__name__} of layer '{layer.name}'"
                    yield Request(scope[depth + 1], layer, config, id(wrapper), title)
        for index, rule in enumerate(self.rules):
            for scope in scopes:
                for depth, call in enumerate(scope):
                    if rule.matches(_path(scope[: depth + 1])):
                        yield Request(call, call.layer, rule.config, index, rule.title)


def check_rules(rules: Any) -> None:
    """Refuse anything but a list of rules."""
    if not isinstance(rules, (list, tuple)) or not all(isinstance(r, Rule) for r in rules):
        raise KqatError(f"rules={rules!r} is not valid. Give a list of kqat.Rule.")


def _path(scope: Scope) -> tuple[str, ...]:
    return tuple(call.layer.name for call in scope)


def _is_fixed(node: Node) -> bool:
    return node.record.placement is Placement.FIXED


def lacks_grid(quantizer: Any) -> bool:
    is_custom = quantizer is not None and not isinstance(quantizer, ActivationQuantizer)
    return is_custom and _probed(quantizer).format is None


def _probed(quantizer: Any) -> CustomQuantizer:
    with tf.init_scope():  # its variables cannot be made inside the model's trace
        return CustomQuantizer(quantizer, (1,))


def _read_config(config: Any, layer: compat.Layer, scheme: Scheme) -> Wishes:
    view = compat.TfmotView(layer)
    weights = config.get_weights_and_quantizers(view)

    def overrides(method: str) -> bool:
        return getattr(type(config), method) is not getattr(QuantizeConfig, method)

    wishes = Wishes(scheme)
    if isinstance(config, QuantizeConfig):
        scheme = scheme.updated(config.options)
        pinned = config.range and activation_quantizer(scheme, config.range)
        wishes = Wishes(scheme, config.skip, output=pinned, given=frozenset(config.options))
    if overrides("get_weights_and_quantizers"):
        wishes = replace(wishes, weights={id(variable): q for variable, q in weights})
    activations = [quantizer for _, quantizer in config.get_activations_and_quantizers(view)]
    outputs = config.get_output_quantizers(view) if overrides("get_output_quantizers") else []
    if not isinstance(config, QuantizeConfig) and not (weights or activations or outputs):
        # tfmot's way to keep a kernel in float. On other layers it only gets past tfmot's checks.
        return replace(wishes, skip=any(len(w.shape) > 1 for w in layer.weights))
    return replace(
        wishes,
        activation=activations[-1] if activations else None,
        output=outputs[-1] if outputs else wishes.output,
    )
