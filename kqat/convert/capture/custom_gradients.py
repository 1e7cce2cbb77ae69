"""A `tf.custom_gradient` function as nodes, with its backward pass as a `Program`."""

import dataclasses
from collections.abc import Sequence

from kqat.ir.inlining import compile_program
from kqat.ir.node import Node, computed, post_order

_SUMS = ("AddN", "AddV2", "Sub", "ConcatV2", "Pack")
_LINEAR_IN_EACH_OPERAND = (
    *("Mul", "MatMul", "BatchMatMulV2", "Einsum", "Neg", "Sum", "Mean", "Cast"),
    *("Reshape", "Transpose", "Squeeze", "ExpandDims", "Slice", "StridedSlice", "Split", "Tile"),
)


def with_custom_gradient(
    results: Sequence[Node],
    upstreams: Sequence[Node],
    gradients: Sequence[tuple[Node, Node]],
    like: Node,
) -> list[Node]:
    """The function's results, each behind a node that sends its gradient back the author's way.

    Args:
        results: What the function returns.
        upstreams: The stand-in for each result's gradient.
        gradients: Each argument that gets a gradient, with that gradient.
        like: A node with the scope that the new ones belong to.
    """
    arguments = [argument for argument, _ in gradients]
    known = {*results, *arguments, *upstreams}
    order = post_order([g for _, g in gradients], lambda n: [] if n in known else n.inputs)
    reached = _reached_by(upstreams, order)
    fault = _fault(order, reached)

    def attached(result: Node, upstream: Node) -> Node:
        if not result.is_float:
            return result
        if fault is not None:
            return refusing_gradient(result, fault, like)
        # The other results' gradients come through nodes of their own, and add up.
        copies = {
            other: computed("ZerosLike", [value], value.shape)
            for other, value in zip(upstreams, results, strict=True)
            if other is not upstream
        }
        for node in order:
            if node not in known and node.inputs and node.record.in_programs:
                # Computed anew in the backward pass, which leaves the forward pass free to fuse.
                copies[node] = node.but(inputs=[copies.get(x, x) for x in node.inputs], inline=True)
        given = [upstream, result, *arguments]
        backward = [copies.get(gradient, gradient) for _, gradient in gradients]
        program, sources = compile_program(backward, lambda _: None, given)
        attrs = {"backward": dataclasses.asdict(program), "arguments": len(arguments)}
        return _node(sources[1:], attrs, like)

    return [attached(*pair) for pair in zip(results, upstreams, strict=True)]


def refusing_gradient(result: Node, fault: str, like: Node) -> Node:
    """`result`, which can be deployed, behind a node that raises if it is trained through."""
    name = like.owner.layer.name if like.owner else None
    where, remedy = "The model's call()", "Move it into a layer, and keep that in float with a Rule"
    if name is not None:
        where = f"Layer '{name}'"
        remedy = f'Keep it in float with rules=[kqat.Rule("{name}", skip=True)]'
    message = f"{where} has a custom gradient that kqat cannot keep: {fault}. {remedy}."
    return _node([result], {"refusal": message}, like)


def _node(inputs: list[Node], attrs: dict[str, object], like: Node) -> Node:
    inline = all(source.inline for source in inputs)
    return Node(
        "CustomGradient", inputs, inputs[0].shape, attrs=attrs, scope=like.scope, inline=inline
    )


def _reached_by(upstreams: Sequence[Node], order: list[Node]) -> dict[Node, set[Node]]:
    """For each node of the backward pass, the results' gradients that it depends on."""
    reached = {upstream: {upstream} for upstream in upstreams}
    for node in order:
        reached.setdefault(node, set()).update(*(reached.get(x, ()) for x in node.inputs))
    return reached


def _fault(order: list[Node], reached: dict[Node, set[Node]]) -> str | None:
    for node in order:
        carriers = [x for x in node.inputs if reached.get(x)]
        is_random = node.op.startswith(("Random", "StatelessRandom"))
        if (carriers or is_random) and not node.record.in_programs:
            return f"it uses the operator {node.op}"
        is_additive = node.op in _SUMS or (
            node.op in _LINEAR_IN_EACH_OPERAND and len(carriers) == 1
        )
        if len(reached[node]) > 1 and not is_additive:
            return "it mixes the gradients of several results, other than by adding them"
    return None
