"""Gathering the nodes of each recurrent loop, and wiring their layers into one `Recurrence`.

`passes/loops.py` has marked the nodes that run one time step at a time. Each gets an ordinary
layer, but the model does not call those. `rebuild.py` puts them inside a layer that runs the loop.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kqat.convert.passes.loops import previous_of
from kqat.core import KqatError
from kqat.ir import Graph, Node, compile_program, dependencies, post_order
from kqat.layers import Site
from kqat.layers.loop_wiring import InnerCall, Wiring


@dataclass
class Body:
    """The nodes of one loop.

    Attributes:
        feedbacks: The node that gives the next value of each state, in the cell's order.
        nodes: The nodes that become layers, in an order in which they can run.
        results: The subset of `nodes` that is read outside the loop.
    """

    feedbacks: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)

    @property
    def previous(self) -> list[Node]:
        """The "Previous" node of each state: its value as a time step finds it."""
        return list(map(previous_of, self.feedbacks))


def _sources(node: Node) -> list[Node]:
    """The layers' results that the node reads, directly or through inline nodes."""
    return [source for source in dependencies(node.inputs) if not source.inline]


def loop_bodies(graph: Graph) -> dict[int, Body]:
    """Gather the nodes of each loop, by the loop's number."""
    bodies: dict[int, Body] = defaultdict(Body)
    for node in graph.nodes():
        if node.op in ("EveryStep", "LastStep"):  # they list the states in the cell's order
            bodies[previous_of(node.inputs[2]).attrs["loop"]].feedbacks = node.inputs[2:]
        if node.loop is not None and not node.inline and node.op != "Previous":
            bodies[node.loop].nodes.append(node)
        for source in () if node.inline else _sources(node):
            if source.loop not in (None, node.loop) and source not in bodies[source.loop].results:
                bodies[source.loop].results.append(source)
    return dict(bodies)


def in_order(graph: Graph, bodies: dict[int, Body]) -> list[Node]:
    """List every node after its operands, with each loop whole before anything that reads it."""

    def before(node: Node) -> list[Node]:
        operands = _sources(node) if bodies and not node.inline else node.inputs
        loops = dict.fromkeys(x.loop for x in operands if x.loop not in (None, node.loop))
        return [*(x for loop in loops for x in bodies[loop].nodes), *node.inputs]

    return post_order([*graph.inputs, *graph.outputs], before)


class LoopCall(NamedTuple):
    """One call inside a loop: its layer and site, the nodes it reads, and any shared grid."""

    layer: Any
    site: int
    sources: Sequence[Node]
    shared_grid: Any


def wire(
    body: Body,
    calls: Sequence[LoopCall],
    weight_index: Callable[[Node], int | None],
    batch_size: int | None,
) -> tuple[Site, list[Any], Wiring, list[Node]]:
    """Describe how the layers of a loop feed each other.

    Args:
        body: The loop.
        calls: The call that each of `body.nodes` has become.
        weight_index: Numbers the loop's own weights, as for `compile_program`.
        batch_size: The model's batch size, or None if that is free.

    Returns:
        The site, the inner layers and the wiring of a `Recurrence`, and the nodes that it reads.

    Raises:
        KqatError: If the layer is stateful and the batch size is free.
    """
    previous, inside = body.previous, {*body.previous, *body.nodes}
    given = [node.inputs[1] for node in previous if len(node.inputs) > 1]
    outside = [x for call in calls for x in call.sources if x not in inside]
    # The program also names all that the deployed loop reads, which leaves out dropout's factors.
    deployed = [x for x in dict.fromkeys(outside) if x.op != "DropoutFactors" and not x.inline]
    program, sources = compile_program([previous[0].inputs[0], *given, *deployed], weight_index)
    sources = list(dict.fromkeys([*sources, *outside]))
    slots = {node: slot for slot, node in enumerate([*sources, *previous, *body.nodes])}
    layers = list(dict.fromkeys(x for call in calls for x in (call.layer, call.shared_grid) if x))
    kept = [index for index, node in enumerate(previous) if node.attrs["is_stateful"]]
    if kept and batch_size is None:
        raise KqatError(
            "A stateful layer needs a fixed batch. Give the model's Input a batch_size."
        )
    wiring = Wiring(
        [
            InnerCall(
                layers.index(call.layer),
                call.site,
                [slots[source] for source in call.sources],
                layers.index(call.shared_grid) if call.shared_grid else None,
            )
            for call in calls
        ],
        sequences=[slots[x] for x in dict.fromkeys(outside) if not x.inline],
        state_shapes=[list(node.shape[1:]) for node in previous],  # type: ignore[arg-type]
        initial=[given.index(x.inputs[1]) if len(x.inputs) > 1 else None for x in previous],
        feedbacks=[slots[node] for node in body.feedbacks],
        results=[slots[node] for node in body.results],
        kept_examples=(batch_size or 0) if kept else 0,
        kept=kept,
        first_kept=[first for index in kept if (first := previous[index].attrs["first"])],
        resumes=True,
    )
    state = previous[0]
    attrs = {"inputs": len(sources), "is_plain_lstm": state.attrs["is_plain_lstm"]}
    site = Site("Previous", program, state.shape, attrs=attrs, origins=state.origins)
    return site, layers, wiring, sources
