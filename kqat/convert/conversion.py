"""The stages of a conversion, in order."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.build.kept_structures import warn_of_structures
from kqat.convert.build.rebuild import rebuild
from kqat.convert.capture.flatten import capture
from kqat.convert.original import Disagreement, Original
from kqat.convert.passes.choices import Annotator
from kqat.convert.passes.effects import check_effects
from kqat.convert.passes.fuse import fuse
from kqat.convert.passes.gate_terms import with_free_gate_terms
from kqat.convert.passes.heads import unround_heads
from kqat.convert.passes.loops import mark_loops
from kqat.convert.passes.masks import is_penalty
from kqat.convert.passes.placement import Placed, place_grids
from kqat.convert.passes.simplify import simplify
from kqat.convert.passes.support import check_supported
from kqat.core import compat
from kqat.ir.node import Graph, Node
from kqat.layers.base import name_variables
from kqat.layers.quantized_model import CLASSES

Variables = dict[int, compat.Variable]  # by the id of a float variable or metric, its copy
Sites = dict[Node, tuple[compat.Layer, int]]


@dataclass(frozen=True)
class Conversion:
    """A quantized model that is not yet calibrated, and what it can be built from again.

    Attributes:
        original: The float model.
        annotator: What the user asked for.
        graph: The model's fused graph, before any grid is placed.
        results: The nesting of its outputs.
        placed: A copy of that graph with its grids.
        q: The quantized model.
        variables: Its copies of the float model's.
        sites: For each node of `graph` that is a call in `q`, the layer and which call of it.
        parts: The conversions of the layers that were quantized apart from the rest.
        adjust: What has rescaled the weights of `q`, if anything has.
    """

    original: Original
    annotator: Annotator
    graph: Graph
    results: Any
    placed: Placed
    q: compat.Model
    variables: Variables
    sites: Sites
    parts: Sequence["Conversion"] = field(default=())
    adjust: Callable[[Sites], None] | None = None

    def rebuilt(self, graph: Graph, adjust: Callable[[Sites], None]) -> "Conversion":
        """The same model from a changed copy of its graph, without another capture.

        `adjust` multiplies the new layers' weights, so that they compute the same function again.
        """
        again = _build(self.original, self.annotator, graph, self.results, adjust)
        return _with_parts(replace(again, adjust=adjust), self.parts)

    def factors(self) -> dict[int, np.ndarray]:
        """By the id of each rescaled variable of `q`, what its entries were multiplied by."""
        if self.adjust is None:
            return {}
        variables, values = self.q.weights, self.q.get_weights()
        self.q.set_weights([np.ones_like(value) for value in values])
        self.adjust(self.sites)
        found = zip(variables, self.q.get_weights(), strict=True)
        self.q.set_weights(values)
        return {id(variable): factors for variable, factors in found if np.any(factors != 1)}


def convert(original: Original, apart: Sequence[compat.Layer], annotator: Annotator) -> Conversion:
    """Convert each layer of `apart` on its own, and then the model around them."""
    annotator.parts = {}
    parts = {layer: _convert(part, annotator) for layer, part in original.parts(apart).items()}
    annotator.parts = {layer: part.q for layer, part in parts.items()}
    whole = _convert(original, annotator, annotator.check_rules_matched)

    uses = Counter(key for each in (whole, *parts.values()) for key in each.variables)
    untied = [x for x, part in parts.items() if all(uses[key] == 1 for key in part.variables)]
    if len(untied) < len(parts):  # apart, a tied weight would become two
        return convert(original, untied, annotator)
    check_effects(annotator, [each.placed for each in (whole, *parts.values())])
    annotator.warn_of_partial_annotation(original.model)
    warn_of_structures(original.model, [each.placed for each in (whole, *parts.values())])
    return _with_parts(whole, list(parts.values()))


def _with_parts(whole: Conversion, parts: Sequence[Conversion]) -> Conversion:
    variables = dict(whole.variables)
    for inner in (part.variables for part in parts):
        # The whole model copied each part's variables once more.
        variables |= {key: variables[id(x)] for key, x in inner.items() if id(x) in variables}
    return replace(whole, variables=variables, parts=parts)


def _convert(
    original: Original,
    annotator: Annotator,
    check: Callable[[Graph, compat.Model], None] | None = None,
) -> Conversion:
    captured, results = capture(original.model, original.inputs, annotator)
    if check is not None:
        check(captured, original.model)

    def attempt(finds_masks: bool) -> Conversion:
        graph, _ = captured.copy()
        pairs = zip(graph.inputs, original.first_batch, strict=False)
        penalties = [node for node, values in pairs if node.is_float and is_penalty(values)]
        graph = fuse(simplify(graph, penalties if finds_masks else None), annotator.may_fold)
        graph = mark_loops(graph)
        check_supported(graph, original.model)
        built = _build(original, annotator, graph, results)
        batch = original.first_batch or original.sample
        freed = with_free_gate_terms(graph, annotator, built.q, built.sites, batch)
        return built if freed is None else _build(original, annotator, freed, results)

    try:
        return attempt(finds_masks=True)
    except Disagreement:
        # Only data can tell a mask from an offset that cancels values just as large.
        return attempt(finds_masks=False)


def _name_as_in(model: compat.Model, q: compat.Model, copies: Variables) -> None:
    """Give each copy its original's path, so that an optimizer's rules find it."""
    originals = (facts.variable for facts in compat.weight_facts(model))
    paths = {id(copies[id(x)]): compat.path_of(x) for x in originals if id(x) in copies}
    name_variables(q.layers, paths)


def _build(
    original: Original,
    annotator: Annotator,
    graph: Graph,
    results: Any,
    adjust: Callable[[Sites], None] | None = None,
) -> Conversion:
    model, (working, copies) = original.model, graph.copy()
    placed = unround_heads(place_grids(working, annotator.choices(working)))
    built = rebuild(placed, model, tf.nest.flatten(original.inputs), original.output_names(results))
    outputs = tf.nest.pack_sequence_as(results, built.outputs)
    q = compat.functional_like(model, original.inputs, outputs, CLASSES[compat.keras_of(model)])
    _name_as_in(model, q, built.variables)
    sites = {node: built.sites[copy] for node, copy in copies.items() if copy in built.sites}
    if adjust is not None:
        adjust(sites)
    original.check_and_prepare(q, annotator.appended)
    return Conversion(original, annotator, graph, results, placed, q, built.variables, sites)
