"""Self-contained web pages. Every text that goes into one is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape

from kqat.core.files import PathLike, atomic_path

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


def banner(verdict: str, ok: bool) -> str:
    return f'<h1 class="{"ok" if ok else "failed"}">{escape(verdict)}</h1>'


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f"<div><table>{line('th', header)}{body}</table></div>"


def write(path: PathLike, title: str, parts: Iterable[str]) -> None:
    """`parts` are pieces of markup, as the functions above make them."""
    head = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
    )
    with atomic_path(path) as temporary:
        temporary.write_text(head + "\n".join(parts) + "\n</html>\n", "utf-8", "xmlcharrefreplace")
