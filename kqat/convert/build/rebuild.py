"""The graph as a functional model of kqat's layers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kqat.convert.build.kept_structures import find_structures
from kqat.convert.build.loop_layers import Body, LoopCall, in_order, loop_bodies, wire
from kqat.convert.build.naming import name_nodes, origins, owner_name
from kqat.convert.passes.fuse import kernel_identity
from kqat.convert.passes.placement import GridGroup, Placed, table_bits
from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.ir.inlining import compile_program, reach
from kqat.ir.names import Names
from kqat.ir.node import Node
from kqat.ir.ops import Placement
from kqat.layers.activation_grid import ActivationGrid
from kqat.layers.base import Site, Weights, WeightSpec
from kqat.layers.decided_input import DecidedInput
from kqat.layers.kept import (
    TENSOR,
    FloatLayer,
    QuantizedPart,
    TrainingOnly,
    activity_regularizers_of,
    fill,
)
from kqat.layers.linear import QuantizedLinear
from kqat.layers.operator import QuantizedOperator
from kqat.layers.passthrough import Passthrough
from kqat.layers.recurrence import Recurrence

_KEPT = {"FloatLayer": FloatLayer, "TrainingOnly": TrainingOnly}
Pair = list[Any]  # symbolic values, and their grid


class Rebuilt(NamedTuple):
    """The new layers, by what they stand for."""

    outputs: list[Any]  # symbolic
    variables: dict[int, compat.Variable]  # the copy of each, by the original's id
    sites: dict[Node, tuple[compat.Layer, int]]  # each node's layer, and which call of it


def rebuild(
    placed: Placed, model: compat.Model, inputs: Sequence[Any], output_names: Sequence[str]
) -> Rebuilt:
    """New layers that start from `inputs`, and copy `model`'s weights."""
    builder = _Builder(placed, model, inputs, output_names)
    return Rebuilt(builder.outputs(), builder.copies, builder.sites)


def _identity(node: Node) -> Hashable:
    """Equal for the nodes that are calls of one layer."""
    variables = [x for x in reach(node.inputs) if x.op == "Variable"]
    if node.op in _KEPT or (node.op == "Linear" and node.payload is not None):
        return node.op, id(node.payload)
    if node.op == "Linear":
        return kernel_identity(node), node.loop, node.role
    layer = node.owner and id(node.owner.layer)
    return (node.op, layer, node.loop, *variables) if variables and node.op != "Previous" else node


def _frozen_as_a_whole(layer: Any) -> Any:
    """Freeze a layer whose weights were all frozen, so that its flag says so and can be changed."""
    holders = [layer.own, getattr(layer, "norm", None), getattr(layer, "layer", None)]
    weights = [facts for holder in holders for facts in compat.weight_facts(holder)]
    learnable = [facts for facts in weights if facts.learnable]
    if learnable and all(facts.frozen for facts in learnable):
        layer.trainable = False
    return layer


def _reporter(node: Node) -> int:
    """The output whose layer hands Keras this loss, update of a metric, or mask."""
    return node.attrs["output"] if node.op == "OutputMask" else 0


class _Reports:
    """Losses, updates of metrics and a mask, in the form that `layers/reports.py` reads.

    Attributes:
        count: How many there are.
        operands: The layer's operands after its first.
        attrs: Its site's attributes.
        metrics: The float model's metrics that are updated.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.count = len(nodes)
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


class _Builder:
    """Makes a layer for each node, or for each group of nodes that are calls of one layer.

    Attributes:
        placed: What it builds from.
        keras: The float model's Keras.
        copies: By the id of each float variable or metric, the new one that stands for it.
        sites: For each node, its layer and which call of that it is.
    """

    def __init__(
        self, placed: Placed, model: compat.Model, inputs: Sequence[Any], outputs: Sequence[str]
    ) -> None:
        self.placed = placed
        self.keras = compat.keras_of(model)
        self._facts = {id(facts.variable): facts for facts in compat.weight_facts(model)}
        self._copier = compat.Copier(model)
        self._structures = find_structures(placed)
        self.copies: dict[int, compat.Variable] = {}
        self.sites: dict[Node, tuple[compat.Layer, int]] = {}
        self._inputs = dict(zip(placed.graph.inputs, inputs, strict=True))
        self._examples = inputs[0].shape[0]
        self._names = Names(compat.producer(x).name for x in inputs)
        self._reports: dict[Node, _Reports] = defaultdict(lambda: _Reports([]))  # by output
        # The nodes of the outputs, with the names that their layers must have.
        self._ends = self._end_nodes([self._names.claim(name) for name in outputs])

        graph = replace(placed.graph, outputs=list(self._ends), losses=[])
        self._loops = loop_bodies(graph)
        self._order = [
            n
            for n in in_order(graph, self._loops)
            if not n.inline and n.op not in ("Input", "Item")
        ]
        calls: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self._order:
            calls[node if node.op == "Passthrough" else _identity(node)].append(node)
        # For each node, all that are calls of the same layer, itself included.
        self._calls = {node: nodes for nodes in calls.values() for node in nodes}
        # A loop's layer is named after its first state.
        unnamed = {node for body in self._loops.values() for node in body.previous[1:]}
        firsts = [nodes[0] for nodes in calls.values() if nodes[0] not in unnamed]
        self._name_of = name_nodes([n for n in firsts if n not in self._ends], self._names)
        self._name_of.update(self._ends)
        # The variables that several layers read. Each gets a layer of its own, which lends it.
        self._tied = self._tied_weights(list(calls.values()))

        # These fill up as the layers are made.
        self._layers: dict[Node, Any] = {}  # by the first call of each
        self._sources: dict[Node, list[Node]] = {}  # the nodes that a call takes as inputs
        self._results: dict[Node, list[Any]] = {}  # its symbolic values and grids
        self._shared_grids: dict[GridGroup, Any] = {}
        self._policies: dict[Node, str] = {}  # the dtype policy of its layer

    def outputs(self) -> list[Any]:
        for node in self._order:
            if node.op != "Previous":
                self._make_layer(node)
            if node.loop is None:
                layer, site = self.sites[node]
                result = layer(
                    self._arguments(self._sources[node]), **({"site": site} if site else {})
                )
                grid = self._shared_grid(node)
                self._results[node] = result if grid is None else grid(result)
            elif node in self.sites and all(x in self.sites for x in self._loops[node.loop].nodes):
                self._add_loop(self._loops[node.loop])
        return [self._results[node][0] for node in self._ends]

    def _make_layer(self, node: Node) -> None:
        self._policies[node] = self._policy(node)
        first = self._calls[node][0]
        if node is first:
            self._layers[node] = _frozen_as_a_whole(self._layer(self._calls[node]))
        self.sites[node] = self._layers[first], self._calls[node].index(node)

    def _add_loop(self, body: Body) -> None:
        own: dict[Node, int] = {}
        calls = [
            LoopCall(*self.sites[node], self._sources[node], self._shared_grid(node))
            for node in body.nodes
        ]
        wired = wire(body, calls, self._weight_index(own), self._examples)
        first = body.previous[0]
        site = Site(
            "Previous",
            wired.program,
            first.shape,
            attrs={"inputs": len(wired.sources), "is_plain_lstm": first.attrs["is_plain_lstm"]},
            origins=origins(first),
        )
        layer = Recurrence.of(self.keras)(
            [site],
            wired.layers,
            wired.wiring,
            own=self._weights(list(own)) if own else None,
            name=self._name_of[first],
            dtype="float32",
        )
        results = layer([tensor for source in wired.sources for tensor in self._pair(source)])
        for index, node in enumerate(body.results):
            self._results[node] = results[2 * index : 2 * index + 2]

    def _weight_index(self, own: dict[Node, int]) -> Callable[[Node], int | None]:
        """Numbers a layer's own weights, and collects them in `own`."""
        return lambda node: None if node in self._tied else own.setdefault(node, len(own))

    def _end_nodes(self, names: Sequence[str]) -> dict[Node, str]:
        """The outputs under their names, each with its mask.

        The first also carries the losses, the metrics and the unused inputs.
        """
        graph, readers = self.placed.graph, self.placed.graph.readers()
        unused = [node for node in graph.inputs if not readers[node]]
        ends: dict[Node, str] = {}
        for index, (node, name) in enumerate(zip(graph.outputs, names, strict=True)):
            mine = [x for x in graph.losses if _reporter(x) == index]
            extras = [*mine, *([] if ends else unused)]
            can_be_named = node.op not in ("Input", "Item") and not self._shares_grid(node)
            is_only_call = _identity(node) is node or not any(
                other.op == node.op and other is not node and _identity(other) == _identity(node)
                for other in readers
            )
            is_new = node.op == "Passthrough"  # it holds a head's unrounded twin
            if (
                extras
                or node in ends
                or not (is_new or (can_be_named and is_only_call and owner_name(node) == name))
            ):
                node = Node("Passthrough", [node, *extras], node.shape, node.dtype)
                self._reports[node] = _Reports(mine)
            ends[node] = name
        return ends

    def _tied_weights(self, layers: list[list[Node]]) -> set[Node]:
        users: dict[Node, int] = defaultdict(int)
        for nodes in layers:
            for source in dict.fromkeys(reach([x for node in nodes for x in node.inputs])):
                if source.op == "Variable":
                    users[source] += 1
        owners = {id(node.payload) for node in users}
        for first in (nodes[0] for nodes in layers if nodes[0].payload is not None):
            for variable in (facts.variable for facts in compat.weight_facts(first.payload)):
                if id(variable) in owners:
                    raise KqatError(
                        f"Layer '{first.payload.name}' is kept whole, but shares its weight "
                        f"'{variable.name}' with another part of the model. Skip both in one layer "
                        "that holds them, or neither."
                    )
                owners.add(id(variable))
        return {node for node, count in users.items() if count > 1}

    def _arguments(self, sources: Sequence[Node]) -> list[Any]:
        # Keras needs an input to place a layer in the graph, even one that reads only weights.
        sources = sources or self.placed.graph.inputs[:1]
        if len(sources) == 1 and sources[0].op == "Input":
            return [self._inputs[sources[0]]]
        return [tensor for source in sources for tensor in self._pair(source)]

    def _pair(self, node: Node) -> Pair:
        if node.op == "Item":
            start = 2 * node.attrs["index"]
            return self._results[node.inputs[0]][start : start + 2]
        if node not in self._results:  # an input without a grid, or a tied weight
            name = owner_name(node) or self._facts[id(node.payload)].owner.name
            name += "_values" if node.op == "Input" else f"_{self._facts[id(node.payload)].name}"
            program, _ = compile_program([node], lambda _: 0)
            layer = Passthrough.of(self.keras)(
                [Site("Passthrough", program, node.shape, node.dtype)],
                own=self._weights([node]) if node.inline else None,
                name=self._names.claim(name),
                dtype="float32",
            )
            self._results[node] = _frozen_as_a_whole(layer)(
                self._arguments([] if node.inline else [node])
            )
        return self._results[node]

    def _policy(self, node: Node) -> str:
        group = self.placed.groups.get(node)
        if (
            (group and group.is_wide)
            or node.loop is not None
            or node.op in ("Table", "Passthrough")
        ):
            return "float32"  # half precision cannot hold their values
        layer: Any = node.scope[-1].layer if node.scope else None
        if compat.is_layer(layer) and not isinstance(layer, self.keras.layers.InputLayer):
            name = layer.dtype_policy.name
            return name if name.startswith("mixed_") else "float32"
        return next((self._policies[x] for x in node.inputs if x in self._policies), "float32")

    def _layer(self, nodes: list[Node]) -> Any:
        first = nodes[0]
        own: dict[Node, int] = {}
        sites = [self._site(node, self._weight_index(own)) for node in nodes]
        name = self._name_of[first]
        options = {
            "grids": [self._own_grid(node, name) for node in nodes],
            "own": self._weights(list(own)) if own else None,
            "name": name,
            "dtype": self._policies[first],
        }
        if first.op == "Passthrough":
            metrics = [self._metric(metric) for metric in self._reports[first].metrics]
            return Passthrough.of(self.keras)(sites, metrics=metrics, **options)
        if first.op in _KEPT:
            return self._kept(first, sites, options)
        if first.op != "Linear":
            counts = any(site.delay and site.constants for site in sites)
            kind = DecidedInput if "tests" in first.attrs else QuantizedOperator
            return kind.of(self.keras)(sites, counts_steps=counts, **options)
        return self._linear(first, sites, options)

    def _metric(self, metric: Any) -> Any:
        copy = self.copies[id(metric)] = self._copier(metric)
        copy.reset_state()
        return copy

    def _kept(self, node: Node, sites: list[Site], options: dict[str, Any]) -> Any:
        kind = QuantizedPart if "is_part" in node.attrs else _KEPT[node.op]
        variables = [facts.variable for facts in compat.weight_facts(node.payload)]
        structures = [self._structures.get(id(variable)) for variable in variables]
        layer = kind.of(self.keras)(
            sites,
            compat.unbuilt_copy(node.payload),
            structures if any(structures) else (),
            activity_regularizers_of(node.payload),
            **options,
        )
        self._copy_state(node.payload, layer.layer)
        return layer

    def _copy_state(self, source: compat.Layer, copy: compat.Layer) -> None:
        compat.copy_state(source, copy)
        pairs = zip(compat.weight_facts(source), compat.weight_facts(copy), strict=True)
        self.copies.update({id(old.variable): new.variable for old, new in pairs})
        for ours, theirs in zip(compat.parts(source), compat.parts(copy), strict=False):
            metrics = zip(compat.held_metrics(ours), compat.held_metrics(theirs), strict=False)
            self.copies.update({id(old): new for old, new in metrics if old.name == new.name})

    def _linear(self, node: Node, sites: list[Site], options: dict[str, Any]) -> Any:
        choice, norm = self.placed.choices[node], node.payload
        freeze_bn = choice.scheme.freeze_bn if norm is not None else None
        layer = QuantizedLinear.of(self.keras)(
            sites,
            choice.kernel_quantizer,
            node.inputs[1].shape,
            norm=None if norm is None else compat.last_axis_copy(norm),
            freeze_bn=freeze_bn,
            shows_matrix=bool(getattr(choice.kernel_quantizer, "per_axis", False)),
            counts_steps=bool(freeze_bn or getattr(choice.kernel_quantizer, "delay", 0)),
            **options,
        )
        if norm is not None:
            self._copy_state(norm, layer.norm)
        return layer

    def _site(self, node: Node, weight_index: Any) -> Site:
        operands, unused = node.inputs, []
        if node.op == "Passthrough":
            reports = self._reports[node]
            operands, unused = [node.inputs[0], *reports.operands], node.inputs[1 + reports.count :]
        program, sources = compile_program(operands, weight_index)
        unrounded = None
        if node.unrounded is not None:
            unrounded, sources = compile_program([node.unrounded], weight_index, sources)
        self._sources[node] = sources + unused
        if node.op == "Passthrough":
            return Site(
                node.op, program, node.shape, node.dtype, reports.attrs, unrounded=unrounded
            )
        placement = self.placed.placements.get(node, Placement.NONE)
        has_data = placement is not Placement.NONE and node.op not in ("Linear", "Quantize")
        data = node.data_positions if has_data else ()
        return Site(
            node.op,
            program,
            node.shape,
            node.dtype,
            node.attrs,
            node.clamp,
            placement,
            format=self.placed.groups[node].format if node in self.placed.groups else None,
            constants=[index for index in data if node.inputs[index].inline],
            delay=self.placed.choices[node].scheme.quant_delay[0],
            follows_training=node.follows_training,
            origins=origins(node),
            notes=node.notes,
            target=self.placed.choices[node].target,
            table_bits=table_bits(node, self.placed.choices[node]),
            unrounded=unrounded,
        )

    def _weights(self, nodes: Sequence[Node]) -> Any:
        known = [self._facts[id(n.payload)] if n.op == "Variable" else None for n in nodes]
        learnable = [facts for facts in known if facts and facts.learnable]
        # A layer that is frozen as a whole can be thawed again; a single weight of one cannot.
        is_frozen = bool(learnable) and all(facts.frozen for facts in learnable)
        names, specs = Names(), []
        for node, facts in zip(nodes, known, strict=True):
            spec = WeightSpec(
                names.claim(facts.name if facts else "constant"), node.shape, node.dtype
            )
            if facts:
                trainable = facts.learnable and (is_frozen or not facts.frozen)
                spec = replace(
                    spec,
                    trainable=trainable,
                    regularizer=facts.regularizer,
                    constraint=facts.constraint,
                    structure=self._structures.get(id(facts.variable)),
                )
            specs.append(spec)
        values = [n.payload if n.op == "Const" else n.payload.numpy() for n in nodes]
        layer = Weights.of(self.keras)(specs, values, name="weights", dtype="float32")
        layer.trainable = not is_frozen
        for node, (_, variable) in zip(nodes, layer.entries, strict=True):
            if node.op == "Variable":
                self.copies[id(node.payload)] = variable
        return layer

    def _shares_grid(self, node: Node) -> bool:
        group = self.placed.groups.get(node)
        return group is not None and len(group.producers) > 1 and node in group.producers

    def _grid(self, group: GridGroup, name: str) -> Any:
        return ActivationGrid.of(self.keras)(
            group.quantizer,
            group.producers[0].shape,
            len(group.producers),
            name=name,
            dtype="float32",
        )

    def _own_grid(self, node: Node, name: str) -> Any:
        group = self.placed.groups.get(node)
        site = self._calls[node].index(node)
        is_own = group is not None and group.producers == [node]
        return self._grid(group, f"{name}_grid{site or ''}") if group and is_own else None

    def _shared_grid(self, node: Node) -> Any:
        if not self._shares_grid(node):
            return None
        group = self.placed.groups[node]
        if group not in self._shared_grids:
            name = self._names.claim(f"{self._name_of[self._calls[node][0]]}_shared_grid")
            self._shared_grids[group] = self._grid(group, name)
        return self._shared_grids[group]
