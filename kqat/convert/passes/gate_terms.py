"""Taking an LSTM out of the fused kernel's format, where that would change its gates.

Each gate is a function of the sum of an input term and a recurrent term. LiteRT's fused kernel
clips each term to -8..8 before it adds them. In most trained models that only touches gates that
are saturated anyway. It is wrong where large terms cancel.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kqat.convert.passes.choices import Annotator
from kqat.core.numerics.grid import NARROW, WIDE
from kqat.ir.node import Graph, Node
from kqat.layers.base import Mode
from kqat.layers.replay import Replay

_MOST_ERROR = 2.0**-7  # of any one gate: a quantization step of the kernel's 8-bit state


def with_free_gate_terms(
    graph: Graph,
    annotator: Annotator,
    q: Any,
    sites: Mapping[Node, tuple[Any, int]],
    batch: Sequence[np.ndarray],
) -> Graph | None:
    """A copy of the graph in which the LSTMs whose terms cancel have ranges from the data.

    Those also get a scale for each channel and a 16-bit state, as large terms magnify both errors.

    Args:
        graph: A fused graph, before any grid is placed.
        annotator: What the user asked for. A layer whose `bits` the user gave stays as it is.
        q: The model that was built from it.
        sites: For each of its nodes, the layer of `q` and which call of that it is.
        batch: The inputs to measure on.

    Returns:
        None if clipping harms no layer.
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
            harmed += [node] if clipping_error(terms, node.limits) > _MOST_ERROR else []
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


def clipping_error(terms: Sequence[np.ndarray], limits: Any) -> float:
    """What clipping each term does to the gate that it harms most, as a root mean square.

    Each term has a row for each frame, and the gates in Keras's order as its columns.
    """
    sums = np.array([sum(terms), sum(np.clip(term, *limits) for term in terms)])
    admit, keep, news, show = np.split(sums, 4, -1)
    sigmoids = [np.tanh(x / 2) / 2 for x in (admit, keep, show)]  # but for a constant
    exact, clipped = np.concatenate([*sigmoids, np.tanh(news)], -1)
    return float(np.sqrt(np.mean((exact - clipped) ** 2, 0).max()))
