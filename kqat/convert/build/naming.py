"""Names for the quantized model's layers: the user's own, wherever one is free."""

import re
from collections import defaultdict
from collections.abc import Sequence

from kqat.ir.names import Names
from kqat.ir.node import Node


def owner_name(node: Node) -> str | None:
    return node.owner.layer.name if node.owner else None


def name_nodes(nodes: Sequence[Node], names: Names) -> dict[Node, str]:
    """A layer's name goes to its kernel, or else to its last node. The rest add their operator."""
    owned: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        if not node.role:
            owned[node.owner].append(node)
    result = {}
    for group in owned.values():
        kernels = [node for node in group if node.op in ("Linear", "FloatLayer")]
        kernels = [node for node in group if node.op == "Previous"][:1] or kernels
        main = (kernels or group)[-1]
        name = owner_name(main)
        if name and names.is_free(name) and len(kernels) <= 2:
            result[main] = names.claim(name)
    for node in nodes:
        if node not in result:
            result[node] = names.claim("_".join(filter(None, [owner_name(node), _role(node)])))
    return result


def _role(node: Node) -> str:
    if node.role:
        return node.role
    if node.op == "Previous":
        return "loop"
    if node.op == "Linear":
        inner = node.scope[-1].layer.name.strip("_") if len(node.scope) > 1 else None
        return inner if inner and node.scope[-1] is not node.owner else node.attrs["kind"]
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op.removesuffix("V2")).lower()


def origins(node: Node) -> list[str]:
    """The names of the float model's layers that the node stands for."""
    owners = (node.but(scope=scope).owner for scope in node.scopes)
    return list(dict.fromkeys(call.layer.name for call in owners if call))
