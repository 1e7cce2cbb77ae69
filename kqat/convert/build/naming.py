"""Names for the quantized model's layers: the user's own, wherever one is free.

One float layer may become several quantized ones. Users look layers up by name, so the one that
matters most keeps the name, and the others add a suffix to it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kqat.ir.names import Names
from kqat.ir.node import Node


def owner_name(node: Node) -> str | None:
    """The name of the float layer that the node belongs to, or None outside all layers."""
    return node.owner.layer.name if node.owner else None


def name_nodes(nodes: Sequence[Node], roles: Mapping[Node, str], names: Names) -> dict[Node, str]:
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
        name = owner_name(main)
        if name and names.is_free(name) and len(kernels) <= 2:
            result[main] = names.claim(name)
    for node in nodes:
        if node not in result:
            suffix = roles.get(node) or _suffix(node)
            result[node] = names.claim("_".join(filter(None, [owner_name(node), suffix])))
    return result


def _suffix(node: Node) -> str:
    """Say what a node is: its sublayer, its kind of kernel, or its operator in snake case."""
    if node.op == "Previous":
        return "loop"
    if node.op == "Linear":
        inner = node.scope[-1].layer.name.strip("_") if len(node.scope) > 1 else None
        return inner if inner and node.scope[-1] is not node.owner else node.attrs["kind"]
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op.removesuffix("V2")).lower()


def origins(node: Node) -> list[str]:
    """List the names of the float model's layers that the node stands for, fused ones included."""
    owners = (node.but(scope=scope).owner for scope in node.scopes)
    return list(dict.fromkeys(call.layer.name for call in owners if call))
