"""Connecting kqat's layers into a functional Keras model, by walking the graph.

This is the last stage of a conversion. Each layer takes and returns pairs of tensors: real values,
and the grid that they lie on. A layer thus learns its operands' scales without knowing other
layers.
"""

from collections.abc import Sequence
from typing import Any

from kqat.convert.build import kept_structures, loop_layers
from kqat.convert.build.layer_factory import LayerFactory
from kqat.convert.build.layer_plan import LayerPlan
from kqat.convert.build.weight_copies import OwnWeights, WeightCopier, freeze_if_weights_are
from kqat.convert.passes.grids import GridGroup, PlacedGraph
from kqat.core import compat
from kqat.ir import Names, Node, compile_program
from kqat.layers import Passthrough, Recurrence, Site


class ModelBuilder:
    """Makes the layers of a quantized model, and calls them on symbolic tensors.

    Args:
        placed: The graph, with its grids.
        model: The float model, whose weights are copied.
        inputs: A symbolic Keras tensor for each of the graph's inputs.
        output_names: The name for each of the graph's outputs.

    Attributes:
        weights: Knows the copy of each of the float model's variables.
        sites: For each node that has become a call, its layer and which call of that it is.
    """

    def __init__(
        self,
        placed: PlacedGraph,
        model: compat.Model,
        inputs: Sequence[Any],
        output_names: Sequence[str],
        sample: Sequence[Any],
    ) -> None:
        self._placed = placed
        self._inputs = dict(zip(placed.graph.inputs, inputs, strict=True))
        self._batch_size = inputs[0].shape[0]
        self._names = Names(compat.producer(x).name for x in inputs)
        self.weights = WeightCopier(model, kept_structures.find_structures(placed))
        self._plan = LayerPlan(placed, self._names, output_names)
        is_open = any(None in x.shape[1:] for x in inputs)
        shapes = [list(array.shape[1:]) for array in sample] if is_open else ()
        self._factory = LayerFactory(self._plan, self.weights, shapes)
        self.sites: dict[Node, tuple[compat.Layer, int]] = {}
        self._results: dict[Node, list[Any]] = {}  # symbolic values and grids, alternating
        self._shared_grids: dict[GridGroup, Any] = {}

    def build_outputs(self) -> list[Any]:
        """Make and connect all layers, once. Return the symbolic tensor of each output."""
        loops = self._plan.loops
        for node in self._plan.order:
            if node.op == "Previous":  # a loop's state, which gets no layer of its own
                continue
            calls = self._plan.calls[node]
            layer = self._factory.make_layer(calls) if node is calls[0] else self.sites[calls[0]][0]
            site = calls.index(node)
            self.sites[node] = layer, site
            if node.loop is None:
                arguments = self._arguments(self._factory.sources[node])
                result = layer(arguments, **({"site": site} if site else {}))
                grid = self._shared_grid(node)
                self._results[node] = result if grid is None else grid(result)
            elif all(x in self.sites for x in loops[node.loop].nodes):
                self._add_loop(loops[node.loop])
        return [self._results[node][0] for node in self._plan.outputs]

    def _add_loop(self, body: loop_layers.Body) -> None:
        """Wrap a loop's layers, which have all been made, in one `Recurrence`, and call that."""
        own, sources = OwnWeights(self._plan.tied), self._factory.sources
        calls = [
            loop_layers.LoopCall(*self.sites[node], sources[node], self._shared_grid(node))
            for node in body.nodes
        ]
        site, layers, wiring, inputs = loop_layers.wire(body, calls, own.index, self._batch_size)
        name, weights = self._plan.names[body.previous[0]], self.weights.copy_weights(own)
        kind = Recurrence.of(self.weights.keras)
        layer = kind([site], layers, wiring, own=weights, name=name, dtype="float32")
        results = layer([tensor for source in inputs for tensor in self._pair(source)])
        for index, node in enumerate(body.results):
            self._results[node] = results[2 * index : 2 * index + 2]

    def _arguments(self, sources: Sequence[Node]) -> list[Any]:
        """The tensors to call a layer on: a model's input alone, or a pair for each source."""
        # Keras needs an input to place a layer in the graph, even one that reads only weights.
        sources = sources or self._placed.graph.inputs[:1]
        if len(sources) == 1 and sources[0].op == "Input":
            return [self._inputs[sources[0]]]
        return [tensor for source in sources for tensor in self._pair(source)]

    def _pair(self, node: Node) -> list[Any]:
        """The node's symbolic values and grid. A node that has no layer yet gets a trivial one."""
        if node.op == "Item":
            start = 2 * node.attrs["index"]
            return self._results[node.inputs[0]][start : start + 2]
        if node not in self._results:  # an input without a grid, or a tied weight
            facts = self.weights.facts
            name = node.owner_name or facts[id(node.payload)].owner.name
            name += "_values" if node.op == "Input" else f"_{facts[id(node.payload)].name}"
            program, _ = compile_program([node], lambda _: 0)
            layer = Passthrough.of(self.weights.keras)(
                [Site("Passthrough", program, node.shape, node.dtype)],
                own=self.weights.copy_weights([node]) if node.inline else None,
                name=self._names.claim(name),
                dtype="float32",
            )
            arguments = self._arguments([] if node.inline else [node])
            self._results[node] = freeze_if_weights_are(layer)(arguments)
        return self._results[node]

    def _shared_grid(self, node: Node) -> Any:
        """The layer of the grid that the node produces with others, or None if there is none."""
        if not self._placed.has_grid_layer(node):
            return None
        group = self._placed.groups[node]
        if group not in self._shared_grids:
            name = self._names.claim(f"{self._plan.names[self._plan.calls[node][0]]}_shared_grid")
            self._shared_grids[group] = self._factory.make_grid(group, name)
        return self._shared_grids[group]
