"""The figures of the web page that `Report.to_html` writes.

matplotlib is optional, so it is imported only when a figure is drawn.
"""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from kqat.core import KqatError
from kqat.formats.verification.findings import LayerFindings

_NAMED_TICKS = 40  # the most layer names that fit along an axis


def _figure(height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise KqatError(
            "The HTML report needs matplotlib: pip install matplotlib, or kqat's extra 'report'."
        ) from error
    return Figure((10, height), layout="constrained")


def _image(figure: Any, description: str) -> str:
    """Embed a figure in an HTML tag. It has no date, which would change at each run."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'


def _short(name: str) -> str:
    return name if len(name) <= 30 else "…" + name[-29:]


def draw_sqnr(layers: Sequence[LayerFindings]) -> str:
    """Plot each layer's signal-to-quantization-noise ratio, and return an HTML image."""
    figure = _figure(3.8)
    axes = figure.subplots()
    own, total = [x.own_sqnr for x in layers], [x.total.decibels or np.nan for x in layers]
    axes.plot(own, ".", color="#c2410c", label="This layer's rounding alone")
    axes.plot(total, color="#1d4ed8", label="All rounding so far")
    ticks = range(0, len(layers), -(-len(layers) // _NAMED_TICKS))
    labels = [_short(layers[tick].name) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=50, ha="right", fontsize=7, parse_math=False)
    axes.set_ylabel("SQNR, dB")
    axes.grid(alpha=0.3)
    axes.legend()
    return _image(figure, "SQNR by layer")


def draw_histograms(layers: Sequence[LayerFindings]) -> str:
    """Plot each layer's activations over the range of its grid, and return an HTML image."""
    rows = max(-(-len(layers) // 3), 1)
    figure = _figure(2.0 * rows)
    for position, layer in enumerate(layers, 1):
        assert layer.histogram is not None and layer.limits is not None
        axes = figure.add_subplot(rows, 3, position)
        centres, counts = layer.histogram.bins()
        axes.axvspan(*layer.limits, color="#dbeafe")
        axes.hist(centres, 48, weights=counts, log=bool(counts.size), color="#1d4ed8")
        axes.set_title(_short(layer.name), fontsize=9, parse_math=False)
        axes.tick_params(labelsize=7)
    return _image(figure, "Histograms of activations against their ranges")
