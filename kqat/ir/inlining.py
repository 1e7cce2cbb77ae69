"""Compiling inline nodes into the `Program` by which a layer computes its own operands.

Arithmetic on weights and shapes gets no layer of its own. When `convert/build/` makes a layer, it
compiles the inline nodes behind the layer's operands into a program, which is saved with the layer.
"""

from collections.abc import Callable, Sequence

from kqat.ir.node import Node, post_order
from kqat.ir.program import Instruction, Program

# A larger constant is saved as a weight, which keeps the model's configuration small.
_MOST_FLOATS, _MOST_INTEGERS = 64, 4096


def is_stored(node: Node) -> bool:
    """Whether the node is held in a Keras weight: it is a variable, or a large constant."""
    if node.op == "Const":
        return node.payload.size > (_MOST_FLOATS if node.is_float else _MOST_INTEGERS)
    return node.op == "Variable"


def dependencies(operands: Sequence[Node]) -> list[Node]:
    """List the operands and all that they are computed from, up to other layers' results.

    The result includes those results. Each node comes after its own operands.
    """
    return post_order(operands, lambda node: node.inputs if node.inline else [])


def variables(operands: Sequence[Node]) -> list[Node]:
    """List the "Variable" nodes that the operands are, or are computed from inline."""
    return [node for node in dependencies(operands) if node.op == "Variable"]


def compile_program(
    operands: Sequence[Node], weight_index: Callable[[Node], int | None], given: Sequence[Node] = ()
) -> tuple[Program, list[Node]]:
    """Compile the computation of some operands into a program.

    Args:
        operands: The nodes that the program returns, in order.
        weight_index: Gives a stored node's index among the layer's weights. If it gives None, the
            program takes that node as an input instead.
        given: Nodes that are the program's first inputs, whether it reads them or not.

    Returns:
        The program, and the nodes whose values it takes as inputs, in order.
    """
    sources = list(given)
    positions: dict[Node, int] = {}
    instructions: list[Instruction] = []
    for node in post_order(operands, lambda n: n.inputs if n.inline and n not in given else []):
        index = weight_index(node) if is_stored(node) else None
        if node in given:
            instruction = Instruction("Input", attrs={"index": sources.index(node)})
        elif index is not None:
            instruction = Instruction("Weight", attrs={"index": index})
        elif is_stored(node) or not node.inline:
            instruction = Instruction("Input", attrs={"index": len(sources)})
            sources.append(node)
        elif node.op == "Const":
            value = {"value": node.payload.ravel().tolist(), "shape": list(node.shape)}
            instruction = Instruction("Const", attrs={**value, "dtype": node.dtype})
        else:
            instruction = Instruction(node.op, [positions[x] for x in node.inputs], node.attrs)
        positions[node] = len(instructions)
        instructions.append(instruction)
    return Program(instructions, [positions[node] for node in operands]), sources
