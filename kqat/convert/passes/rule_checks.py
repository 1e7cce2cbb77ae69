"""Checking that every rule and annotation takes effect, so that none is silently ignored.

`conversion.py` runs `check_rules_matched` right after capture, and the other checks once the grids
are placed.
"""

import difflib
import warnings
from collections.abc import Hashable, Iterable, Iterator

from kqat.annotate import activation_quantizer, weight_quantizer
from kqat.convert.passes.choices import Annotator
from kqat.convert.passes.embeddings import is_embedding
from kqat.convert.passes.grids import PlacedGraph
from kqat.convert.passes.requests import Request
from kqat.core import KqatError, compat
from kqat.ir import Graph, Node, Placement, dependencies
from kqat.layers import is_flat_quantized
from kqat.scheme import Scheme


def check_rules_matched(annotator: Annotator, graph: Graph, model: compat.Model) -> None:
    """Refuse a rule that names no layer of the captured model, as it is probably mistyped."""
    for node in graph.inputs:
        annotator.record_call(node.scope)
    paths = set(annotator.paths)
    layers = compat.layer_tree(model)[1:]
    done = {id(x) for layer in layers if is_flat_quantized(layer) for x in compat.layer_tree(layer)}
    paths |= {(layer.name,) for layer in layers if id(layer) not in done}
    for rule in annotator.rules:
        if not any(map(rule.matches, paths)):
            text = str(getattr(rule.pattern, "pattern", rule.pattern))
            close = difflib.get_close_matches(text, {path[-1] for path in paths}, n=3)
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            floats = " that is still in float" if done else ""
            raise KqatError(
                f"{rule.title} matches no layer of '{model.name}'{floats}.{hint} A "
                "pattern is a whole name with * and ? as wildcards, or re.compile(...)."
            )


def warn_of_partial_annotation(annotator: Annotator, model: compat.Model) -> None:
    """Warn if only some layers have tfmot's annotation. tfmot would leave the rest in float."""
    layers = compat.layer_tree(model)[1:]
    annotations = [x for x in layers if isinstance(x, compat.TfmotAnnotation)]
    chosen = [*annotations, *(request.layer for request in annotator.decided)]
    covered = {id(part) for layer in chosen for part in compat.layer_tree(layer)}
    others = [
        x.name
        for x in layers
        if annotations and id(x) not in covered and len(compat.layer_tree(x)) == 1 and x.weights
    ]
    if others:
        warnings.warn(
            f"Only some layers of '{model.name}' have tfmot's annotation, but kqat quantizes "
            f"the others too: {', '.join(others[:5])}{' and more' * (len(others) > 5)}. To "
            f'keep one in float, pass rules=[kqat.Rule("{others[0]}", skip=True)].',
            stacklevel=2,
        )


def check_effects(annotator: Annotator, graphs: Iterable[PlacedGraph]) -> None:
    """Refuse a rule or a config that changed nothing, and warn of a rule that others hide.

    Args:
        annotator: What the user asked for, after capture has met all layers.
        graphs: The graphs of the model and of its parts.
    """
    base = annotator.scheme
    met: set[tuple[Hashable, Hashable]] = set()
    for placed in graphs:
        for node in placed.choices:
            for request in filter(None, map(annotator.request_for, node.scopes)):
                for aspect in _fulfilled(request.settings.scheme, base, node, placed):
                    met.add(_demand_key(request, aspect))
    for request in annotator.decided:
        for aspect, fault in _demands(request, base):
            if _demand_key(request, aspect) not in met:
                raise KqatError(f"{request.title} cannot take effect: {fault}")
    deciding = {request.origin for request in annotator.decided}
    for index, rule in enumerate(annotator.rules):
        if index in deciding:
            continue
        if not any(map(rule.matches, annotator.paths)):
            raise KqatError(
                f"{rule.title} cannot take effect: the model never calls that layer, or keeps it "
                "whole inside a skipped one. Remove the rule."
            )
        warnings.warn(
            f"{rule.title} decides for no layer, as an annotation or an earlier rule comes first "
            "for each that it matches. Move it up, or remove it.",
            stacklevel=4,
        )


def _demand_key(request: Request, aspect: Hashable) -> tuple[Hashable, Hashable]:
    """Identify one demand of a request. It is enough that any node meets it.

    An aspect is "skip", "output", "options", or the id of a variable that has its own quantizer.
    """
    # The same options are often given to every layer of a block, with weights or without.
    return request.settings.scheme if aspect == "options" else request.origin, aspect


def _demands(request: Request, base: Scheme) -> Iterator[tuple[Hashable, str]]:
    """Yield each aspect that a request asks for, with the message for when no node meets it."""
    name, settings = request.layer.name, request.settings
    if settings.skip:
        yield (
            "skip",
            f"'{name}' is an input, not a layer that computes. Skip the layers that read it, and "
            "export with io_dtype='float32'.",
        )
    if settings.has_output_grid:
        yield (
            "output",
            f"'{name}' has no real-valued output of its own in the quantized model. Give the range "
            "or the quantizer to the layer that makes those values.",
        )
    for facts in compat.describe_weights(request.layer):
        if id(facts.variable) in settings.weights:
            yield (
                id(facts.variable),
                f"the weight '{facts.name}' of '{name}' is no kernel, and integer operators "
                "dictate its grid. Leave it out of get_weights_and_quantizers.",
            )
    if settings.scheme != base:
        yield (
            "options",
            f"'{name}' has no kernel or grid of its own that these options apply to. Give them to "
            "the layer that has, which kqat.summary names.",
        )


def _fulfilled(wanted: Scheme, base: Scheme, node: Node, placed: PlacedGraph) -> Iterator[Hashable]:
    """Yield the aspects that take effect at this node, for a request with the scheme `wanted`."""
    if node.op == "FloatLayer":
        yield "skip"
    if placed.choices[node].is_explicit and node in placed.placements:
        yield "output"
    if node.op == "Linear":
        yield from (id(source.payload) for source in dependencies(node.inputs[1:2]))
    if node in placed.placements and _has_options(wanted, base, node, placed):
        yield "options"


def _has_options(wanted: Scheme, base: Scheme, node: Node, placed: PlacedGraph) -> bool:
    """Whether the node differs from the base scheme in any of the ways that `wanted` does."""
    choice, placement = placed.choices[node], placed.placements[node]
    if wanted.block_size and wanted.block_size != base.block_size:
        return getattr(choice.kernel_quantizer, "block_size", None) == wanted.block_size
    if wanted.dynamic != base.dynamic:
        return choice.scheme == wanted
    if placement is Placement.FLOAT:
        return (node.op == "Linear" or is_embedding(node)) and choice.scheme == wanted
    group = placed.groups[node]
    is_table = placement is Placement.DERIVED or is_embedding(node)
    activations, weights = activation_quantizer(wanted), weight_quantizer(wanted)
    if activations != activation_quantizer(base):
        is_own = placement is not Placement.SHARED and choice.scheme == wanted
        return is_own or group.format.bits == activations.bits or node.op == "Linear"
    if weights != weight_quantizer(base):
        has_weights = node.op == "Linear" or is_embedding(node)
        return has_weights and weight_quantizer(choice.scheme) == weights
    return (node.op == "Linear" or is_table) and choice.scheme == wanted
