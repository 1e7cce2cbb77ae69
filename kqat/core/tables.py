"""Text tables with aligned columns, for summaries and reports."""

from collections.abc import Sequence


class Text(str):
    """A string that a notebook or a prompt shows as it would print, with no quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table as text: the header, a line of dashes, and the rows, all left-aligned.

    Args:
        header: The title of each column.
        rows: The cells of each row, one for each column. Control characters in them are escaped.

    Returns:
        The lines, with no final newline.
    """
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
