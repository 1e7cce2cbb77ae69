"""Rows of text in aligned columns."""

from collections.abc import Sequence


class Text(str):
    """A string that a notebook or a prompt shows as it would print."""

    def __repr__(self) -> str:
        return str(self)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The header, a rule and the rows, as lines of text."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Names come from files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
