"""Building the quantized model that a plan describes."""

import numpy as np

from kqat.convert.conversion import Conversion, Sites
from kqat.convert.passes.equalizers import equalizer, split_activation, storable
from kqat.core.numerics.grid import WIDE
from kqat.ir.node import Node
from kqat.layers.replay import Key
from kqat.search.equalization import repeated
from kqat.search.flow import Flow, Link
from kqat.search.formats import Formats
from kqat.search.planning import Plan
from kqat.tuning.kernel_edits import scale_inputs, scale_outputs


def apply_plan(conversion: Conversion, flow: Flow, plan: Plan, formats: Formats) -> Conversion:
    """A new conversion with the plan's widths and factors, these formats, and the same function."""
    graph, copies = conversion.graph.copy()
    nodes = {call: copies[node] for call, node in flow.nodes.items()}
    for call, node in nodes.items():
        form, own = formats.get(call.layer), flow.choices[flow.nodes[call]].kernel_quantizer
        if form is not None and (form.bits, form.per_channel) != (own.bits, own.per_channel):
            node.weight_format = form
            node.notes += (f"{form.bits}-bit weights per {form.granularity.value}",)
    for call in plan.widened:
        nodes[call].bits = WIDE
        nodes[call].notes += ("16 bits",)
    for key, node in zip(flow.replay.outputs, graph.outputs, strict=True):
        node.stays_wide = key in plan.wide_outputs

    # By node, what its kernel's rows are multiplied by, and what its result is divided by.
    on_inputs: dict[Node, np.ndarray] = {}
    on_outputs = {nodes[call]: storable(factors) for call, factors in plan.folded.items()}
    added: dict[Key, Node] = {}

    def multiply(link: Link, factors: np.ndarray) -> None:
        assert link.reader is not None
        reader, program = nodes[link.reader], link.reader.site.program
        source = link.reader.inputs.index(link.key)
        for position in (i for i in range(len(reader.inputs)) if program.source(i) == source):
            if link.key not in added:
                added[link.key] = equalizer(reader.inputs[position], factors, reader)
            reader.inputs[position] = added[link.key]

    for link in flow.links:
        if link.reader is None:
            continue
        if link.maker in plan.folded:
            factors = repeated(on_outputs[nodes[link.maker]], flow, link)
            if flow.takes_factors(link.reader):
                on_inputs[nodes[link.reader]] = factors
            else:
                multiply(link, factors)
        elif link.key in plan.scaled and flow.takes_factors(link.reader):
            inverses = storable(1 / plan.scaled[link.key])
            multiply(link, inverses)
            on_inputs[nodes[link.reader]] = 1 / inverses
        elif link.maker in plan.split:
            on_inputs[nodes[link.reader]] = repeated(plan.split[link.maker][1], flow, link)
        elif link.reader in plan.split:
            on_outputs[nodes[link.maker]] = plan.split[link.reader][0]
    for call, (before, after) in plan.split.items():
        split_activation(nodes[call], before, after)
    for node in (*on_outputs, *added.values(), *(nodes[call] for call in plan.split)):
        node.notes += ("equalized",)

    def move_factors_into_weights(sites: Sites) -> None:
        for node, factors in on_inputs.items():
            scale_inputs(sites[node][0], factors)
        for node, factors in on_outputs.items():
            scale_outputs(sites[node][0], 1 / factors)

    return conversion.rebuilt(graph, move_factors_into_weights)
