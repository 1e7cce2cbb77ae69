"""Keeping the backward pass of a `tf.custom_gradient` function.

The quantized model does not run the user's Python code, but must still train with the gradient that
its author wrote. `reader.py` therefore traces the gradient function into nodes. This module
compiles them to a `Program`, which is plain data and can be saved. A "CustomGradient" node passes a
result on unchanged, and runs that program in the backward pass.
"""

import dataclasses
from collections.abc import Sequence

from kqat.ir import Node, compile_program, computed, post_order

# Operators through which the gradients of several results stay separate terms of a sum.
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
    """Put each result of a function behind a node that applies the function's own gradient.

    Each result gets a separate node, which takes the other results' gradients as zero. That is
    right only if the backward pass adds up their contributions. If it does not, or if a program
    cannot hold its operators, the nodes refuse to be trained through.

    Args:
        results: What the function returns.
        upstreams: The stand-in for each result's gradient.
        gradients: Each argument that gets a gradient, paired with that gradient.
        like: A node with the scope that the new ones belong to.

    Returns:
        A node for each result. Results that are not float are returned as they are.
    """
    arguments = [argument for argument, _ in gradients]
    known = {*results, *arguments, *upstreams}
    order = post_order([g for _, g in gradients], lambda n: [] if n in known else n.inputs)
    fault = _find_fault(upstreams, order)

    def attach(result: Node, upstream: Node) -> Node:
        if not result.is_float:
            return result
        if fault is not None:
            return refuse_gradient(result, fault, like)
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
        return _gradient_node(sources[1:], attrs, like)

    return [attach(*pair) for pair in zip(results, upstreams, strict=True)]


def refuse_gradient(result: Node, fault: str, like: Node) -> Node:
    """Put `result` behind a node that can be deployed, but raises if it is trained through.

    `fault` is the reason that the error gives, and `like` has the scope of the layer that it names.
    """
    where, remedy = "The model's call()", "Move it into a layer, and keep that in float with a Rule"
    if (name := like.owner_name) is not None:
        where = f"Layer '{name}'"
        remedy = f'Keep it in float with rules=[kqat.Rule("{name}", skip=True)]'
    message = f"{where} has a custom gradient that kqat cannot keep: {fault}. {remedy}."
    return _gradient_node([result], {"refusal": message}, like)


def _gradient_node(inputs: list[Node], attrs: dict[str, object], like: Node) -> Node:
    inline = all(source.inline for source in inputs)
    shape = inputs[0].shape
    return Node("CustomGradient", inputs, shape, attrs=attrs, scope=like.scope, inline=inline)


def _find_fault(upstreams: Sequence[Node], order: list[Node]) -> str | None:
    """Return the reason why the backward pass cannot be kept, or None if it can."""
    reached = {x: {x} for x in upstreams}  # for each node, the results' gradients that it needs
    for node in order:
        carriers = [x for x in node.inputs if reached.get(x)]
        reached.setdefault(node, set()).update(*(reached[x] for x in carriers))
        is_random = node.op.startswith(("Random", "StatelessRandom"))
        if (carriers or is_random) and not node.record.in_programs:
            return f"it uses the operator {node.op}"
        is_linear = node.op in _LINEAR_IN_EACH_OPERAND and len(carriers) == 1
        is_additive = node.op in _SUMS or is_linear
        if len(reached[node]) > 1 and not is_additive:
            return "it mixes the gradients of several results, other than by adding them"
    return None
