"""Building the quantized model that a plan of the search describes.

`planning.py` chooses widths and equalization factors, and `weight_formats.py` the kernels' formats.
This module states them as overrides on a copy of the fused graph, and converts that graph again.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kqat.convert.conversion import Conversion, Sites, Variables
from kqat.convert.passes.choices import INT16
from kqat.convert.passes.equalizers import equalizer, split_activation, storable
from kqat.convert.passes.overrides import Override
from kqat.core import compat
from kqat.core.tensor_format import TensorFormat
from kqat.ir import Node
from kqat.layers import Key
from kqat.search.dataflow import Dataflow, Link
from kqat.search.planning import Plan
from kqat.search.smoothing import Smoothing
from kqat.search.weight_formats import WeightFormats
from kqat.tuning.kernel_edits import scale_inputs, scale_outputs


def apply_plan(
    flow: Dataflow, plan: Plan, formats: WeightFormats, smoothings: Sequence[Smoothing] = ()
) -> Conversion:
    """Build the model again with a plan's widths and factors. In float, it is the same function.

    Equalization divides each channel of a tensor by a factor, and multiplies the weights that read
    it by the same. See Nagel et al., 2019 (cross-layer equalization, arXiv:1906.04721), and Xiao et
    al., 2023 (SmoothQuant, arXiv:2211.10438).

    Args:
        flow: The model that the plan was made for. It is left unchanged.
        plan: The calls that get 16 bits, and the factors for each channel.
        formats: By layer of that model, the format of its weights.
        smoothings: The factors for the inputs of dynamic products.

    Returns:
        A new conversion, whose model has no activation ranges yet.
    """
    graph, copies = flow.conversion.graph.copy()
    nodes = {call: copies[node] for call, node in flow.nodes.items()}
    overrides: dict[Node, Override] = defaultdict(Override)
    for node, override in flow.conversion.annotator.overrides.items():
        overrides[copies[node]] = replace(override)
    for call, node in nodes.items():
        form, own = formats.get(call.layer), flow.choices[flow.nodes[call]].kernel_quantizer
        if form is not None and _chosen_fields(form) != _chosen_fields(own.format):
            overrides[node].kernel_format = form
            overrides[node].notes += (f"{form.bits}-bit weights per {form.scale_unit}",)
    for call in plan.widened:
        overrides[nodes[call]].result_format = INT16
        overrides[nodes[call]].notes += ("16 bits",)
    for key, node in zip(flow.replay.outputs, graph.outputs, strict=True):
        overrides[node].is_wide_output = key in plan.wide_outputs

    # By node: what its kernel's input channels are multiplied by, and its result is divided by.
    on_inputs: dict[Node, np.ndarray] = {}
    on_outputs = {nodes[call]: storable(factors) for call, factors in plan.folded.items()}
    equalizers: dict[Key, Node] = {}  # by tensor, so that its readers share one

    def insert_equalizer(link: Link, factors: np.ndarray) -> None:
        """Multiply the link's tensor by `factors` just before its reader."""
        assert link.reader is not None
        reader, program = nodes[link.reader], link.reader.site.program
        source = link.reader.inputs.index(link.key)
        for position in (i for i in range(len(reader.inputs)) if program.source(i) == source):
            if link.key not in equalizers:
                operand = reader.inputs[position]
                equalizers[link.key] = equalizer(operand, factors, reader, overrides)
            reader.inputs[position] = equalizers[link.key]

    for link in flow.links:
        if link.reader is None:
            continue
        if link.producer in plan.folded:
            factors = flow.tiled(on_outputs[nodes[link.producer]], link)
            if flow.takes_factors(link.reader):
                on_inputs[nodes[link.reader]] = factors
            else:
                insert_equalizer(link, factors)
        elif link.key in plan.scaled and flow.takes_factors(link.reader):
            inverses = storable(1 / plan.scaled[link.key])
            insert_equalizer(link, inverses)
            on_inputs[nodes[link.reader]] = 1 / inverses
        elif link.producer in plan.split:
            on_inputs[nodes[link.reader]] = flow.tiled(plan.split[link.producer][1], link)
        elif link.reader in plan.split:
            on_outputs[nodes[link.producer]] = plan.split[link.reader][0]

    def smoother(x: Node, factors: np.ndarray, reader: Node) -> Node:
        """Make a node that divides `x` by `factors`, in float."""
        node = equalizer(x, 1 / factors, reader, overrides)
        overrides[node].result_format = None
        return node

    on_tables: dict[int, np.ndarray] = {}  # by the id of a tied table, the factors of its columns
    restored: dict[Node, Node] = {}  # by a lookup in such a table, its result without the factors
    for readers, producer, factors, _ in smoothings:
        first = nodes[readers[0]]
        smoothed = first.inputs[0] if producer else smoother(first.inputs[0], factors, first)
        if producer is not None:
            on_outputs[nodes[producer]] = factors
        for reader in readers:
            nodes[reader].inputs[0] = smoothed
            if (table := flow.tied_table(reader)) is None:
                on_inputs[nodes[reader]] = factors
                continue
            on_tables[id(table.variable)] = factors
            restored |= {nodes[x]: smoother(nodes[x], factors, nodes[x]) for x in table.lookups}
    graph = graph.rewrite(lambda node, _: restored.get(node))
    for call, (before, after) in plan.split.items():
        split_activation(nodes[call], before, after, overrides)
    for node in (*on_outputs, *(nodes[call] for call in plan.split)):
        overrides[node].notes += ("equalized",)

    def move_factors_into_weights(sites: Sites, variables: Variables) -> None:
        for node, factors in on_inputs.items():
            scale_inputs(sites[node][0], factors)
        for table, factors in on_tables.items():
            variables[table].assign(variables[table].numpy() * factors)
        for node, factors in on_outputs.items():
            scale_outputs(sites[node][0], 1 / factors)

    with compat.PROCESS_LOCK, compat.tfmot_wrappers_bypassed(flow.conversion.original.model):
        return flow.conversion.rebuild(graph, dict(overrides), move_factors_into_weights)


def _chosen_fields(form: TensorFormat) -> tuple[int, bool, int | None]:
    return form.bits, form.per_channel, form.block_size
