"""Refusing the rules and configs that would change nothing, so that none is ignored."""

import warnings
from collections.abc import Hashable, Iterable, Iterator

from kqat.annotate import activation_quantizer, weight_quantizer
from kqat.convert.passes.choices import Annotator, Choice, Request, Wishes, lacks_grid
from kqat.convert.passes.placement import Placed, is_embedding
from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.ir.inlining import reach
from kqat.ir.node import Node
from kqat.ir.ops import Placement
from kqat.scheme import Scheme


def check_effects(annotator: Annotator, graphs: Iterable[Placed]) -> None:
    """`graphs` are those of the model, and of the layers that were converted apart from it."""
    base = annotator.scheme
    met: set[tuple[Hashable, Hashable]] = set()
    for placed in graphs:
        for node in placed.choices:
            for request in filter(None, map(annotator.request_for, node.scopes)):
                wishes = annotator.wishes_of(request)
                met.update(
                    _demand(request, wishes, aspect)
                    for aspect in _fulfilled(wishes, base, node, placed)
                )
    for request in annotator.decided:
        wishes = annotator.wishes_of(request)
        for aspect, fault in _asked(request, wishes, base):
            if _demand(request, wishes, aspect) not in met:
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


def _demand(request: Request, wishes: Wishes, aspect: Hashable) -> tuple[Hashable, Hashable]:
    # The same options are often given to every layer of a block, with weights or without.
    return wishes.scheme if aspect == "options" else request.origin, aspect


def _asked(request: Request, wishes: Wishes, base: Scheme) -> Iterator[tuple[Hashable, str]]:
    """What a request asks for, each with what to say if it gets nothing of that."""
    name = request.layer.name
    if wishes.skip:
        yield (
            "skip",
            f"'{name}' is an input, not a layer that computes. Skip the layers that read it, and "
            "export with io_dtype='float32'.",
        )
    if wishes.output is not None and not lacks_grid(wishes.output):
        yield (
            "output",
            f"'{name}' has no real-valued output of its own in the quantized model. Give the range "
            "or the quantizer to the layer that makes those values.",
        )
    for facts in compat.weight_facts(request.layer):
        if id(facts.variable) in wishes.weights:
            yield (
                id(facts.variable),
                f"the weight '{facts.name}' of '{name}' is no kernel, and integer operators "
                "dictate its grid. Leave it out of get_weights_and_quantizers.",
            )
    if wishes.scheme != base:
        yield (
            "options",
            f"'{name}' has no kernel or grid of its own that these options apply to. Give them to "
            "the layer that has, which kqat.summary names.",
        )


def _fulfilled(wishes: Wishes, base: Scheme, node: Node, placed: Placed) -> Iterator[Hashable]:
    choice = placed.choices[node]
    if node.op == "FloatLayer":
        yield "skip"
    if choice.is_explicit and node in placed.groups:
        yield "output"
    if node.op == "Linear":
        yield from (id(source.payload) for source in reach(node.inputs[1:2]))
    if node in placed.groups and _has_options(wishes.scheme, base, node, choice, placed):
        yield "options"


def _has_options(wanted: Scheme, base: Scheme, node: Node, choice: Choice, placed: Placed) -> bool:
    """Whether the node differs from the base scheme in any of the ways that `wanted` does."""
    group, is_table = (
        placed.groups[node],
        placed.placements[node] is Placement.DERIVED or is_embedding(node),
    )
    activations, weights = activation_quantizer(wanted), weight_quantizer(wanted)
    if activations != activation_quantizer(base):
        is_own = placed.placements[node] is not Placement.SHARED and choice.scheme == wanted
        return is_own or group.format.bits == activations.bits or node.op == "Linear"
    if weights != weight_quantizer(base):
        has_weights = node.op == "Linear" or is_embedding(node)
        return has_weights and weight_quantizer(choice.scheme) == weights
    return (node.op == "Linear" or is_table) and choice.scheme == wanted
