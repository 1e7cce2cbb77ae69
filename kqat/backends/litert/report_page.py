"""The findings of `verify` as a web page."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from kqat.errors import KqatError
from kqat.files import PathLike, atomic_path

if TYPE_CHECKING:
    from kqat.backends.litert.report import LayerFindings, Report

_WORST = 6
_NAMED_TICKS = 40
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  color: #1d2430; background: #fff }
h1 { font-size: 1.25rem; padding: .8rem 1rem; border-radius: 6px; overflow-wrap: anywhere }
h1.ok { background: #e3f4e6; color: #14532d } h1.failed { background: #fde7e7; color: #7f1d1d }
h2 { font-size: 1.05rem; margin-top: 1.8rem } img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px;
  font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid #dde1e7 }
"""


def write_page(report: Report, path: PathLike) -> None:
    measured = [layer for layer in report.layers if layer.own_sqnr is not None]
    worst = sorted(measured, key=lambda layer: layer.own_sqnr or 0)[:_WORST]
    parts = [
        f'<h1 class="{"ok" if report.ok else "failed"}">{escape(report.verdict)}</h1>',
        f"<p>{escape(report.overall)}</p>",
    ]
    if report.failed:
        rows = ([layer.name, "; ".join(layer.problems)] for layer in report.failed)
        parts.append(_table(["Layer", "Problem"], rows))
    if worst:
        advice = ([x.name, f"{x.own_sqnr:.1f}", f"{x.share_clipped:.3%}", x.advice] for x in worst)
        parts += [
            "<h2>Signal kept, against the model with nothing rounded</h2>",
            _sqnr_plot(measured),
            "<h2>The layers that lose most</h2>",
            _table(["Layer", "Own SQNR, dB", "Clipped", "What would help"], advice),
            "<h2>Their activations, and the ranges that hold them</h2>",
            _histograms([layer for layer in worst if layer.histogram and layer.limits]),
        ]
    parts += ["<h2>Every layer</h2>", _table(*report.columns())]
    page = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>kqat verify: {escape(report.path)}</title><style>{_STYLE}</style>\n"
    )
    with atomic_path(path) as temporary:
        temporary.write_text(page + "\n".join(parts) + "\n</html>\n", "utf-8", "xmlcharrefreplace")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return (
        f"<div><table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table></div>"
    )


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
