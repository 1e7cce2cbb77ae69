"""Taking an LSTM out of the fused kernel's format, where that format would change its gates.

Each gate is a function of the sum of an input term and a recurrent term. LiteRT's fused kernel
clips each term to -8..8 before it adds them. In most trained models that only touches gates that
are saturated anyway. It is wrong where large terms cancel.

This can only be measured on a built model. `conversion.py` builds a second time if need be.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kqat.convert.passes.choices import Annotator
from kqat.core.numerics.grid import NARROW, WIDE
from kqat.ir import Graph, Node
from kqat.layers import Mode, Replay

_MOST_ERROR = 2.0**-7  # allowed in any one gate: a quantization step of the kernel's 8-bit state


def with_free_gate_terms(
    graph: Graph,
    annotator: Annotator,
    q: Any,
    sites: Mapping[Node, tuple[Any, int]],
    batch: Sequence[np.ndarray],
) -> Graph | None:
    """Give free grids to the gate terms of each LSTM that the fixed range would harm.

    Such an LSTM also gets a scale for each channel and a 16-bit state, because large terms magnify
    the errors of both the weights and the state.

    Args:
        graph: A fused graph, before any grid is placed.
        annotator: What the user asked for. A layer whose `bits` the user gave stays as it is.
        q: The model that was built from `graph`.
        sites: For each node of `graph`, the layer of `q` and which call of it.
        batch: The model's inputs to measure on, one array for each.

    Returns:
        A changed copy of the graph, or None if clipping harms no layer.
    """
    gates = [x for x in graph.nodes() if x.role == "gates" and x.limits and x in sites]
    choices = annotator.choices(graph) if gates else {}
    sums = {
        sites[node]: node
        for node in gates
        if choices[node].suits_fused_kernel and not choices[node].has_chosen_bits
    }
    harmed = []
    for call, signals, _ in Replay(q).walk(batch, Mode.FLOAT) if sums else ():
        if node := sums.get((call.layer, call.site_index)):
            terms = [np.asarray(signal.values) for signal in signals]
            harmed += [node] if _clipping_error(terms, node.limits) > _MOST_ERROR else []
    if not harmed:
        return None
    freed, copies = graph.copy()
    loops = {node.loop for node in harmed}
    for term in (copies[term] for node in harmed for term in node.inputs):
        term.limits = None
    for node in copies.values():
        if node.loop in loops and node.bits == NARROW:
            node.bits = WIDE
    return freed


def _clipping_error(terms: Sequence[np.ndarray], limits: Any) -> float:
    """The root-mean-square error that clipping each term causes, in the gate that it harms most.

    Each term has the shape (frames, 4 * units), with the gates in Keras's order.
    """
    sums = np.array([sum(terms), sum(np.clip(term, *limits) for term in terms)])
    input_gate, forget_gate, candidate, output_gate = np.split(sums, 4, -1)
    # This is the sigmoid but for a constant, which cancels in the difference.
    sigmoids = [np.tanh(x / 2) / 2 for x in (input_gate, forget_gate, output_gate)]
    exact, clipped = np.concatenate([*sigmoids, np.tanh(candidate)], -1)
    return float(np.sqrt(np.mean((exact - clipped) ** 2, 0).max()))
