"""Deciding which nodes become calls of which layer, in what order, and under what names.

Most nodes become a layer each. Nodes that come from several calls of one float layer become the
sites of one layer again, so that they keep sharing their weights. No layer is made here.

One float layer may become several quantized ones. Users look layers up by name, so the one that
matters most keeps the name, and the others add a suffix to it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kqat.convert.build import loop_layers
from kqat.convert.passes.fuse import kernel_identity
from kqat.convert.passes.grids import PlacedGraph
from kqat.core import KqatError, compat
from kqat.ir import Names, Node, variables
from kqat.layers.kept import TENSOR, fill


class Reports:
    """The losses, metric updates and mask that an output's layer hands to Keras.

    They are in the form that `layers/passthrough.py` reads.

    Attributes:
        unused: The model's inputs that nothing reads. The layer takes them, to keep them connected.
        operands: The layer's operands after its first.
        attrs: Its site's attributes, which give the position of each report among the operands.
        metrics: The float model's metrics that are updated.
    """

    def __init__(self, nodes: Sequence[Node] = (), unused: Sequence[Node] = ()) -> None:
        self.unused = unused
        self.operands: list[Node] = []
        self.attrs: dict[str, Any] = {"losses": [], "updates": []}
        self.metrics = list(dict.fromkeys(x.payload for x in nodes if x.op == "MetricUpdate"))
        for node in nodes:
            start = 1 + len(self.operands)
            self.operands += node.inputs if node.op in ("MetricUpdate", "OutputMask") else [node]
            if node.op == "MetricUpdate":
                slots = [{TENSOR: start + index} for index in range(len(node.inputs))]
                update = {**fill(node.attrs, slots), "metric": self.metrics.index(node.payload)}
                self.attrs["updates"].append(update)
            elif node.op == "OutputMask":
                self.attrs["mask"] = start
            else:
                self.attrs["losses"].append(start)


class LayerPlan:
    """The layers that a graph will become.

    Args:
        placed: The graph.
        names: The layer names that are taken. The plan claims its own there.
        output_names: What the layers of the model's outputs must be called.

    Attributes:
        reports: By "Passthrough" node, what its layer hands to Keras.
        outputs: The node of each output, with its layer's name.
        loops: The nodes of each recurrence, by its number.
        order: The nodes that become calls, in an order in which they can run.
        calls: For each of those, all nodes that are calls of the same layer, itself included.
        names: By the first call of each layer, the layer's name.
        tied: The variables that several layers read. Each gets a layer of its own, which passes it
            to the others.
    """

    def __init__(self, placed: PlacedGraph, names: Names, output_names: Sequence[str]) -> None:
        self.placed = placed
        self.reports: dict[Node, Reports] = defaultdict(Reports)
        self.outputs = self._output_nodes([names.claim(name) for name in output_names])
        graph = replace(placed.graph, outputs=list(self.outputs), losses=[])
        self.loops = loop_layers.loop_bodies(graph)
        order = loop_layers.in_order(graph, self.loops)
        self.order = [x for x in order if not x.inline and x.op not in ("Input", "Item")]

        layers: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.order:
            layers[node if node.op == "Passthrough" else _layer_key(node)].append(node)
        self.calls = {node: nodes for nodes in layers.values() for node in nodes}
        # A loop's layer is named after its first state, so its other states need no name.
        later_states = {node for body in self.loops.values() for node in body.previous[1:]}
        firsts = [nodes[0] for nodes in layers.values() if nodes[0] not in later_states]
        unnamed = [node for node in firsts if node not in self.outputs]
        roles = {node: x.override.role or node.role for node, x in placed.choices.items()}
        self.names = _name_nodes(unnamed, roles, names) | self.outputs
        self.tied = _tied_weights(list(layers.values()))

    def _output_nodes(self, names: Sequence[str]) -> dict[Node, str]:
        """Find the node for each output, and add a "Passthrough" where its own layer will not do.

        Keras names an output after its layer. Each output's layer also carries its mask, and the
        first carries the losses, the metrics and the unused inputs.
        """
        graph, readers = self.placed.graph, self.placed.graph.readers()
        outputs: dict[Node, str] = {}
        for index, (node, name) in enumerate(zip(graph.outputs, names, strict=True)):
            reported = [x for x in graph.losses if _reporting_output(x) == index]
            unused = [x for x in graph.inputs if index == 0 and not readers[x]]
            if reported or unused or node in outputs or not self._may_take_name(node, name):
                node = Node("Passthrough", [node, *reported, *unused], node.shape, node.dtype)
                self.reports[node] = Reports(reported, unused)
            outputs[node] = name
        return outputs

    def _may_take_name(self, node: Node, name: str) -> bool:
        """Whether the node's own layer can be the output of this name, and nothing else."""
        if node.op == "Passthrough":  # it was added only to hold a head's unrounded twin
            return True
        if node.op in ("Input", "Item") or self.placed.has_grid_layer(node):
            return False
        key = _layer_key(node)
        others = (x for x in self.placed.graph.nodes() if x.op == node.op and x is not node)
        is_only_call = key is node or key not in map(_layer_key, others)
        return is_only_call and node.owner_name == name


def _reporting_output(node: Node) -> int:
    """The index of the output whose layer hands Keras this loss, update of a metric, or mask."""
    return node.attrs["output"] if node.op == "OutputMask" else 0


def _layer_key(node: Node) -> Hashable:
    """A key that is equal for the nodes that are calls of one layer."""
    is_whole_layer = node.op in ("FloatLayer", "TrainingOnly")
    if is_whole_layer or (node.op == "Linear" and node.payload is not None):
        return node.op, id(node.payload)
    if node.op == "Linear":
        return kernel_identity(node), node.loop, node.role
    weights, layer = variables(node.inputs), node.owner and id(node.owner.layer)
    return (node.op, layer, node.loop, *weights) if weights and node.op != "Previous" else node


def _tied_weights(layers: list[list[Node]]) -> set[Node]:
    """Find the variables that several layers read. `layers` lists the calls of each layer.

    Raises:
        KqatError: If one of them is inside a layer that is copied whole, which would untie it.
    """
    operands = ([x for node in nodes for x in node.inputs] for nodes in layers)
    users = Counter(variable for each in operands for variable in variables(each))
    owners = {id(node.payload) for node in users}
    for first in (nodes[0] for nodes in layers if nodes[0].payload is not None):
        for variable in (facts.variable for facts in compat.describe_weights(first.payload)):
            if id(variable) in owners:
                raise KqatError(
                    f"Layer '{first.payload.name}' is kept whole, but shares its weight "
                    f"'{variable.name}' with another part of the model. Skip both in one layer "
                    "that holds them, or neither."
                )
            owners.add(id(variable))
    return {node for node, count in users.items() if count > 1}


def _name_nodes(nodes: Sequence[Node], roles: Mapping[Node, str], names: Names) -> dict[Node, str]:
    """Name the layer of each node.

    A float layer's name goes to its loop, or else to its kernel, or else to its last node. If it
    has more than two kernels, as attention does, none of them gets the plain name.

    Args:
        nodes: The first call of each layer, in the graph's order.
        roles: The suffix that a node must have, where that is not empty.
        names: The names that are taken. The new ones are claimed there.
    """
    owned: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        if not roles.get(node):
            owned[node.owner].append(node)
    result = {}
    for group in owned.values():
        kernels = [node for node in group if node.op in ("Linear", "FloatLayer")]
        kernels = [node for node in group if node.op == "Previous"][:1] or kernels
        main = (kernels or group)[-1]
        name = main.owner_name
        if name and names.is_free(name) and len(kernels) <= 2:
            result[main] = names.claim(name)
    for node in nodes:
        if node not in result:
            suffix = roles.get(node) or _suffix(node)
            result[node] = names.claim("_".join(filter(None, [node.owner_name, suffix])))
    return result


def _suffix(node: Node) -> str:
    """Say what a node is: its sublayer, its kind of kernel, or its operator in snake case."""
    if node.op == "Previous":
        return "loop"
    if node.op == "Linear":
        inner = node.scope[-1].layer.name.strip("_") if len(node.scope) > 1 else None
        return inner if inner and node.scope[-1] is not node.owner else node.attrs["kind"]
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op.removesuffix("V2")).lower()
