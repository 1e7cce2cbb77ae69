"""The part of a graph that one layer computes for itself, as a `Program`."""

from collections.abc import Callable, Sequence

from kqat.ir.node import Node, post_order
from kqat.ir.program import Instruction, Program

# A larger constant is saved as a weight, which keeps the model's configuration small.
_MOST_FLOATS, _MOST_INTEGERS = 64, 4096


def is_stored(node: Node) -> bool:
    """Whether the node is held in a variable."""
    if node.op == "Const":
        return node.payload.size > (_MOST_FLOATS if node.is_float else _MOST_INTEGERS)
    return node.op == "Variable"


def reach(operands: Sequence[Node]) -> list[Node]:
    """The operands and all that they are computed from, as far as other layers' results."""
    return post_order(operands, lambda node: node.inputs if node.inline else [])


def compile_program(
    operands: Sequence[Node], weight_index: Callable[[Node], int | None], given: Sequence[Node] = ()
) -> tuple[Program, list[Node]]:
    """The program, and the nodes that it takes as inputs.

    Those start with the `given` ones. A weight without an index is an input too.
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
