"""Building the quantized model that a plan describes."""

import numpy as np

from kqat.convert.conversion import Conversion
from kqat.convert.fuse import equalizer
from kqat.ir.node import Node
from kqat.model.replay import Key
from kqat.numerics.grid import WIDE
from kqat.tuning.search.equalization import repeated
from kqat.tuning.search.flow import Flow, Link
from kqat.tuning.search.planning import Plan


def apply_plan(conversion: Conversion, flow: Flow, plan: Plan) -> Conversion:
    """A new conversion with the plan's widths and factors, and the same function."""
    graph, copies = conversion.graph.copy()
    nodes = {call: copies[node] for call, node in flow.nodes.items()}
    for call in plan.widened:
        nodes[call].bits = WIDE
        nodes[call].notes += ("16 bits",)
    outputs = dict(zip(flow.replay.outputs, graph.outputs, strict=True))
    # By node, what its kernel's rows are multiplied by, and what its result is divided by.
    on_inputs: dict[Node, np.ndarray] = {}
    on_outputs = {nodes[call]: factors for call, factors in plan.folded.items()}
    added: dict[tuple[Key, bool], Node] = {}

    def through_equalizer(link: Link, undoes: bool) -> Node:
        assert link.reader is not None
        reader, program = nodes[link.reader], link.reader.site.program
        source = link.reader.inputs.index(link.key)
        for position in (i for i in range(len(reader.inputs)) if program.source(i) == source):
            if (link.key, undoes) not in added:
                added[link.key, undoes] = equalizer(reader.inputs[position], reader)
            reader.inputs[position] = added[link.key, undoes]
        return added[link.key, undoes]

    for link in flow.links:
        if link.reader is None:
            outputs[link.key].stays_wide = link.key in plan.wide_outputs
        elif link.maker in plan.folded:
            takes = flow.takes_factors(link.reader)
            reader = nodes[link.reader] if takes else through_equalizer(link, undoes=True)
            on_inputs[reader] = repeated(plan.folded[link.maker], flow, link)
        elif link.key in plan.scaled and flow.takes_factors(link.reader):
            on_outputs[through_equalizer(link, undoes=False)] = plan.scaled[link.key]
            on_inputs[nodes[link.reader]] = plan.scaled[link.key]
    for node in on_outputs:
        node.notes += ("equalized",)

    result = conversion.rebuilt(graph)
    for node, factors in on_inputs.items():
        result.sites[node][0].scale_inputs(factors)
    for node, factors in on_outputs.items():
        result.sites[node][0].scale_outputs(1 / factors)
    return result
