"""Self-contained HTML pages, for the reports of `verify` and `compare`.

Each function but `write` takes plain text, escapes it, and returns a piece of markup. Layer names
come from files that may not be trusted, so all text must pass through these functions.
"""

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
    """Return the page's headline, in green if `ok` and otherwise in red."""
    return f'<h1 class="{"ok" if ok else "failed"}">{escape(verdict)}</h1>'


def heading(text: str) -> str:
    """Return the heading of a section."""
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    """Return a paragraph of plain text."""
    return f"<p>{escape(text)}</p>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table with the column titles `header`, and a line for each row of cells."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f"<div><table>{line('th', header)}{body}</table></div>"


def write(path: PathLike, title: str, parts: Iterable[str]) -> None:
    """Write a page atomically.

    Args:
        path: The file to write.
        title: The page's title, as plain text.
        parts: The pieces of markup, in order. They are not escaped again.

    Raises:
        KqatError: If the file cannot be made.
    """
    head = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
    )
    with atomic_path(path) as temporary:
        temporary.write_text(head + "\n".join(parts) + "\n</html>\n", "utf-8", "xmlcharrefreplace")
