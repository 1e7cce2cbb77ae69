"""Making the Keras layer for each group of nodes that `layer_plan.py` has found.

Each node becomes a `Site` of its layer: the record of one call, with the program that computes its
operands. `rebuild.py` asks for the layers, and connects them.
"""

from dataclasses import replace
from typing import Any

from kqat.convert.build.layer_plan import LayerPlan
from kqat.convert.build.weight_copies import OwnWeights, WeightCopier, freeze_if_weights_are
from kqat.convert.passes.embeddings import float_table_format, table_bits
from kqat.convert.passes.grids import GridGroup
from kqat.core import compat
from kqat.ir import Node, Placement, compile_program
from kqat.layers import (
    ActivationGrid,
    DecidedInput,
    Passthrough,
    QuantizedLinear,
    QuantizedOperator,
    Site,
    kept,
)

_KEPT_WHOLE = {"FloatLayer": kept.FloatLayer, "TrainingOnly": kept.TrainingOnly}


class LayerFactory:
    """Makes unconnected layers, of the classes in `kqat/layers/`.

    Args:
        plan: The layers to make.
        weights: Copies the variables.
        sample_shapes: What the first site keeps as its `sample_shapes`.

    Attributes:
        sources: For each node whose layer has been made, the nodes that its call takes as inputs.
    """

    def __init__(self, plan: LayerPlan, weights: WeightCopier, sample_shapes: Any) -> None:
        self._sample_shapes = sample_shapes
        self._plan, self._placed = plan, plan.placed
        self._weights, self._keras = weights, weights.keras
        self.sources: dict[Node, list[Node]] = {}
        self._policies: dict[Node, str] = {}
        for node in plan.order:
            if node.op != "Previous":
                self._policies[node] = self._dtype_policy(node)

    def make_layer(self, nodes: list[Node]) -> Any:
        """Make the layer whose calls are these nodes, with copies of their weights."""
        first, own = nodes[0], OwnWeights(self._plan.tied)
        sites = [self._site(node, own) for node in nodes]
        sites[0], self._sample_shapes = replace(sites[0], sample_shapes=self._sample_shapes), ()
        name = self._plan.names[first]
        options = {
            "grids": [self._own_grid(x, f"{name}_grid{i or ''}") for i, x in enumerate(nodes)],
            "own": self._weights.copy_weights(own),
            "name": name,
            "dtype": self._policies[first],
        }
        if first.op == "Passthrough":
            metrics = list(map(self._weights.copy_metric, self._plan.reports[first].metrics))
            layer = Passthrough.of(self._keras)(sites, metrics=metrics, **options)
        elif first.op in _KEPT_WHOLE:
            layer = self._kept_whole(first, sites, options)
        elif first.op == "Linear":
            layer = self._linear(first, sites, options)
        else:
            counts = any(site.delay and site.rounds_constants for site in sites)
            kind = DecidedInput if "tests" in first.attrs else QuantizedOperator
            layer = kind.of(self._keras)(sites, counts_steps=counts, **options)
        return freeze_if_weights_are(layer)

    def make_grid(self, group: GridGroup, name: str) -> Any:
        """Make the layer that keeps a grid's range, and rounds its producers' results."""
        shape, count = group.producers[0].shape, len(group.producers)
        kind = ActivationGrid.of(self._keras)
        return kind(group.quantizer, shape, count, name=name, dtype="float32")

    def _own_grid(self, node: Node, name: str) -> Any:
        """Make the node's grid if it is the only producer. Such a grid lives inside its layer."""
        group = self._placed.groups.get(node)
        return self.make_grid(group, name) if group and group.producers == [node] else None

    def _dtype_policy(self, node: Node) -> str:
        """The float layer's mixed-precision policy, if it has one and the node can bear it.

        A node outside all layers takes the policy of its first operand that has one.
        """
        group = self._placed.groups.get(node)
        is_wide = group is not None and group.is_wide
        if is_wide or node.loop is not None or node.op in ("Table", "Passthrough"):
            return "float32"  # half precision cannot hold their values
        layer: Any = node.scope[-1].layer if node.scope else None
        if compat.is_layer(layer) and not isinstance(layer, self._keras.layers.InputLayer):
            name = layer.dtype_policy.name
            return name if name.startswith("mixed_") else "float32"
        return next((self._policies[x] for x in node.inputs if x in self._policies), "float32")

    def _kept_whole(self, node: Node, sites: list[Site], options: dict[str, Any]) -> Any:
        """Wrap a copy of a layer that runs unchanged: a float layer, a part, or a dropout."""
        kind = kept.QuantizedPart if node.is_part else _KEPT_WHOLE[node.op]
        variables = [facts.variable for facts in compat.describe_weights(node.payload)]
        structures = [self._weights.structures.get(id(variable)) for variable in variables]
        copy = compat.unbuilt_copy(node.payload)
        regularizers = kept.activity_regularizers_of(node.payload)
        try:
            kept_structures = structures if any(structures) else ()
            layer = kind.of(self._keras)(sites, copy, kept_structures, regularizers, **options)
            self._weights.copy_state(node.payload, layer.layer)
        except ValueError as error:  # the copy has other weights, or takes other inputs
            raise compat.uncopyable(node.payload, error) from error
        return layer

    def _linear(self, node: Node, sites: list[Site], options: dict[str, Any]) -> Any:
        """Make a dense or convolutional layer, with a copy of its batch normalization if any."""
        choice, norm = self._placed.choices[node], node.payload
        freeze_bn = choice.scheme.freeze_bn if norm is not None else None
        delay = getattr(choice.kernel_quantizer, "delay", 0) or (
            sites[0].row_axes and sites[0].delay
        )
        layer = QuantizedLinear.of(self._keras)(
            sites,
            choice.kernel_quantizer,
            node.inputs[1].shape,
            norm=None if norm is None else compat.last_axis_copy(norm),
            freeze_bn=freeze_bn,
            shows_matrix=bool(getattr(choice.kernel_quantizer, "per_axis", False)),
            counts_steps=bool(freeze_bn or delay),
            **options,
        )
        if norm is not None:
            self._weights.copy_state(norm, layer.norm)
        return layer

    def _site(self, node: Node, own: OwnWeights) -> Site:
        """Describe one call, and add the weights that it reads to `own`."""
        reports = self._plan.reports[node]
        operands = [node.inputs[0], *reports.operands] if node.op == "Passthrough" else node.inputs
        program, sources = compile_program(operands, own.index)
        unrounded = None
        if node.unrounded is not None:
            unrounded, sources = compile_program([node.unrounded], own.index, sources)
        self.sources[node] = [*sources, *reports.unused]
        site = Site(node.op, program, node.shape, node.dtype, node.attrs, unrounded=unrounded)
        if node.op == "Passthrough":
            return replace(site, attrs=reports.attrs)
        choice, group = self._placed.choices[node], self._placed.groups.get(node)
        placement = self._placed.placements.get(node, Placement.NONE)
        has_data = group is not None and node.op not in ("Linear", "Quantize")
        data = node.data_positions if has_data else ()
        row_axes = _row_axes(node) if placement is Placement.FLOAT else 0
        return replace(
            site,
            clamp=node.clamp,
            placement=placement,
            format=group.format if group else None,
            constants=[index for index in data if node.inputs[index].inline],
            delay=choice.scheme.quant_delay[1 if row_axes else 0],
            row_axes=row_axes,
            table_format=float_table_format(node, choice),
            follows_training=node.follows_training,
            origins=node.origins,
            notes=choice.override.notes,
            target=choice.target,
            table_bits=table_bits(node, choice),
        )


def _row_axes(node: Node) -> int:
    """How many of the last axes of a dynamic node's input are rounded on one range.

    XNNPACK rounds each vector that a Dense reads, and each whole example that an ordinary
    convolution reads. Any other kernel has only its weights rounded, and the result is 0.
    """
    if node.op != "Linear":
        return 0
    x, kernel, kind = *node.inputs[:2], node.attrs["kind"]
    is_ordinary = kind == "conv" and len(x.shape) <= 4 and kernel.shape[-2] == x.shape[-1]
    return len(x.shape) - 1 if is_ordinary else int(kind == "dense")
