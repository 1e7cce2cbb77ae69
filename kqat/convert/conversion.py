"""The stages of a conversion, in order.

1. Capture traces the float model into a graph.
2. Passes simplify and fuse the graph, mark its loops, and check that it has an integer form.
3. Each node is given its quantizers, and each tensor its grid.
4. The graph is built into a Keras model, which is checked against the float one.

`search/converter.py` calls `convert`. The search repeats only stages 3 and 4, by
`Conversion.rebuild`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from kqat.convert.build.kept_structures import warn_of_structures
from kqat.convert.build.rebuild import ModelBuilder
from kqat.convert.capture.flatten import capture
from kqat.convert.original import Disagreement, Original
from kqat.convert.passes import fuse, gate_terms, heads, loops, placement, rule_checks, simplify
from kqat.convert.passes.choices import Annotator
from kqat.convert.passes.front import keep_front_exact
from kqat.convert.passes.grids import PlacedGraph
from kqat.convert.passes.masks import is_penalty
from kqat.convert.passes.overrides import Overrides
from kqat.convert.passes.support import check_supported
from kqat.core import compat
from kqat.ir import Graph, Node
from kqat.layers.quantized_model import CLASSES

Variables = dict[int, compat.Variable]  # by the id of a float variable or metric, its copy
Sites = dict[Node, tuple[compat.Layer, int]]  # by node, its layer and which call of that it is
Rescale = Callable[[Sites, Variables], None]  # multiplies newly built weights in place


@dataclass(frozen=True)
class Conversion:
    """A quantized model that is not yet calibrated, and what it can be built from again.

    Attributes:
        original: The float model.
        annotator: What the user asked for, and the search's overrides for the nodes of `graph`.
        graph: The model's fused graph, before any grid is placed.
        placed: A copy of `graph` with its grids.
        q: The quantized model.
        variables: By the id of each variable or metric of the float model, its copy in `q`.
        sites: For each node of `graph` that is a call in `q`, the layer and which call of it.
        parts: The conversions of the layers that were quantized on their own.
        rescale: The function that has multiplied the weights of `q` by factors, if any has.
    """

    original: Original
    annotator: Annotator
    graph: Graph
    placed: PlacedGraph
    q: compat.Model
    variables: Variables
    sites: Sites
    parts: Sequence["Conversion"] = ()
    rescale: Rescale | None = None

    def rebuild(self, graph: Graph, overrides: Overrides, rescale: Rescale) -> "Conversion":
        """Build the model again from a changed copy of its graph, without another capture.

        Args:
            graph: The copy.
            overrides: What the search has decided, by the node of `graph`.
            rescale: Multiplies the new layers' weights, so that the model is the same function.

        Raises:
            Disagreement: If it is not the same function after all.
        """
        annotator = self.annotator.with_overrides(overrides)
        again = _build(self.original, annotator, graph, rescale)
        return _with_parts(again, self.parts)

    def weight_factors(self) -> dict[int, np.ndarray]:
        """Find what `rescale` multiplied the weights by, by running it on weights of 1.

        Returns:
            By the id of each rescaled variable of `q`, an array of that variable's shape.
        """
        if self.rescale is None:
            return {}
        variables, values = self.q.weights, self.q.get_weights()
        self.q.set_weights([np.ones_like(value) for value in values])
        self.rescale(self.sites, self.variables)
        found = zip(variables, self.q.get_weights(), strict=True)
        self.q.set_weights(values)
        return {id(variable): factors for variable, factors in found if np.any(factors != 1)}


def convert(original: Original, apart: Sequence[compat.Layer], annotator: Annotator) -> Conversion:
    """Convert a float model to a quantized one without activation ranges.

    Args:
        original: The float model.
        apart: The layers to quantize on their own, as parts, before the model around them. One that
            shares a weight with the rest of the model is not made a part.
        annotator: What the user asked for.

    Raises:
        NoIntegerForm: If layers have no integer form, and a rule could keep them in float.
        KqatError: If the model cannot be converted otherwise, or a rule cannot take effect.
    """
    annotator.parts = {}
    parts = {layer: _convert(part, annotator) for layer, part in original.parts(apart).items()}
    annotator.parts = {layer: part.q for layer, part in parts.items()}
    whole = _convert(original, annotator, is_whole=True)

    conversions = [whole, *parts.values()]
    uses = Counter(key for each in conversions for key in each.variables)
    untied = [x for x, part in parts.items() if all(uses[key] == 1 for key in part.variables)]
    if len(untied) < len(parts):  # in a part, a weight that is tied to the rest would become two
        return convert(original, untied, annotator)
    graphs = [each.placed for each in conversions]
    rule_checks.check_effects(annotator, graphs)
    rule_checks.warn_of_partial_annotation(annotator, original.model)
    warn_of_structures(original.model, graphs)
    return _with_parts(whole, list(parts.values()))


def _with_parts(whole: Conversion, parts: Sequence[Conversion]) -> Conversion:
    """Add the parts to a conversion, and map their float variables to the final copies."""
    variables = dict(whole.variables)
    for inner in (part.variables for part in parts):
        # The whole model copied each part's variables once more.
        variables |= {key: variables[id(x)] for key, x in inner.items() if id(x) in variables}
    return replace(whole, variables=variables, parts=parts)


def _convert(original: Original, annotator: Annotator, is_whole: bool = False) -> Conversion:
    """Run all stages on one model: the whole one, or else a part."""
    captured = capture(original.model, original.inputs, annotator)
    if is_whole:
        rule_checks.check_rules_matched(annotator, captured, original.model)

    def attempt(finds_masks: bool) -> Conversion:
        keras = compat.keras_of(original.model)
        graph = keep_front_exact(captured.copy()[0], keras, annotator.device.has_floats)
        pairs = zip(graph.inputs, original.first_batch, strict=False)
        penalties = [node for node, values in pairs if node.is_float and is_penalty(values)]
        graph = simplify.simplify(graph, penalties if finds_masks else None)
        graph = loops.mark_loops(fuse.fuse(graph, annotator.may_fold))
        check_supported(graph, original.model)
        built = _build(original, annotator, graph)
        batch = original.first_batch or original.sample
        freed = gate_terms.with_free_gate_terms(graph, annotator, built.q, built.sites, batch)
        return built if freed is None else _build(original, annotator, freed)

    try:
        return attempt(finds_masks=True)
    except Disagreement:
        # Only data can tell a mask from an offset that cancels values just as large.
        return attempt(finds_masks=False)


def _build(
    original: Original, annotator: Annotator, graph: Graph, rescale: Rescale | None = None
) -> Conversion:
    """Place the grids on a copy of a fused graph, build the model, and check its outputs."""
    model, (working, copies) = original.model, graph.copy()
    choices = {copies[node]: choice for node, choice in annotator.choices(graph).items()}
    placed = heads.unround_heads(placement.place_grids(working, choices))
    # An input knows its readers, so a shared one would keep every discarded model in memory.
    inputs, names = compat.fresh_inputs(original.inputs), original.output_names(len(graph.outputs))
    builder = ModelBuilder(placed, model, tf.nest.flatten(inputs), names, original.sample)
    outputs = tf.nest.pack_sequence_as(graph.nesting, builder.build_outputs())
    q = compat.functional_like(model, inputs, outputs, CLASSES[compat.keras_of(model)])
    builder.weights.copy_paths(q)
    sites = {node: builder.sites[copy] for node, copy in copies.items() if copy in builder.sites}
    variables = builder.weights.copies
    if rescale is not None:
        rescale(sites, variables)
    original.check_and_prepare(q, annotator.appended)
    return Conversion(original, annotator, graph, placed, q, variables, sites, (), rescale)
