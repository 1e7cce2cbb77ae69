"""The findings of `verify` as a web page."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kqat.core import pages
from kqat.core.errors import KqatError
from kqat.core.files import PathLike

if TYPE_CHECKING:
    from kqat.formats.deployed.report import LayerFindings, Report

_WORST = 6
_NAMED_TICKS = 40


def write_page(report: Report, path: PathLike) -> None:
    parts = [
        pages.banner(report.verdict, report.is_the_model and report.answers.ok),
        pages.banner(report.answers_verdict, report.answers.ok),
        pages.paragraph(report.overall),
    ]
    if report.failed:
        rows = ([layer.name, "; ".join(layer.problems)] for layer in report.failed)
        parts.append(pages.table(["Layer", "Problem"], rows))
    parts += report.answers.markup()
    drawable = {x.name: x for x in report.layers if x.histogram and x.limits}
    names = dict.fromkeys(layer.faults[0].call.name for layer in report.answers.layers)
    if costliest := [drawable[name] for name in names if name in drawable][:_WORST]:
        title = "Their activations, and the ranges that hold them"
        parts += [pages.heading(title), _histograms(costliest)]
    if measured := [layer for layer in report.layers if layer.own_sqnr is not None]:
        title = "Signal kept, against the model with nothing rounded"
        parts += [pages.heading(title), _sqnr_plot(measured)]
    parts += [pages.heading("Every layer"), pages.table(*report.columns())]
    pages.write(path, f"kqat verify: {report.path}", parts)


def _figure(height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise KqatError(
            "The HTML report needs matplotlib: pip install matplotlib, or kqat's extra 'report'."
        ) from error
    return Figure((10, height), layout="constrained")


def _image(figure: Any, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'


def _short(name: str) -> str:
    return name if len(name) <= 30 else "…" + name[-29:]


def _sqnr_plot(layers: Sequence[LayerFindings]) -> str:
    figure = _figure(3.8)
    axes = figure.subplots()
    axes.plot(
        [x.own_sqnr for x in layers], ".", color="#c2410c", label="This layer's rounding alone"
    )
    axes.plot(
        [x.total.decibels or np.nan for x in layers], color="#1d4ed8", label="All rounding so far"
    )
    ticks = range(0, len(layers), -(-len(layers) // _NAMED_TICKS))
    labels = [_short(layers[tick].name) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=50, ha="right", fontsize=7, parse_math=False)
    axes.set_ylabel("SQNR, dB")
    axes.grid(alpha=0.3)
    axes.legend()
    return _image(figure, "SQNR by layer")


def _histograms(layers: Sequence[LayerFindings]) -> str:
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
