"""Reading a model's inputs from a CSV file, and its texts from a file of lines.

Spreadsheets write CSV in the user's language: with semicolons or tabs, decimal commas, a title
above the header, and empty rows. Each of those gives the same numbers as a plain file.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from kqat.core import KqatError
from kqat.core.data.feeding import Port
from kqat.training.data.limits import check_size

USUAL_LABEL = "label"
# A comma is last, as it is also inside the numbers of files that use the others.
_DELIMITERS = "\t;|,"
_WORDS = {"true": 1.0, "false": 0.0}
_WORDS |= dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), math.nan)
_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
# By decimal mark: the mark between thousands that goes with it, and the form of a number.
_NOTATIONS = {
    decimal: (
        group,
        re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{decimal}\d*)?(e[+-]?\d+)?"),
    )
    for decimal, group in (".,", ",.")
}


def read_text(path: Path) -> str:
    """Decode a text file in whichever encoding it has."""
    check_size(path, path.stat().st_size)
    if (decoded := charset_normalizer.from_path(path).best()) is None:
        raise KqatError(f"'{path}' is not a text file. Save it as text, in UTF-8.")
    return str(decoded)


def read_lines(path: Path) -> list[str]:
    """Read one text from each line of a file that is not blank."""
    lines = [line.strip() for line in io.StringIO(read_text(path), None)]
    return [line for line in lines if line]


class Column(NamedTuple):
    """One column of a table: its `name`, which is empty if there is no header, and its `cells`."""

    name: str
    cells: Sequence[str]


class Table:
    """The columns of a CSV file.

    Raises:
        KqatError: If it has no rows, or a row has more or fewer cells than the others.
    """

    def __init__(self, path: Path) -> None:
        self._path, text = path, read_text(path)
        declared = re.match(r"sep=(.)\r?\n", text)  # as Excel reads it
        for self._delimiter in declared[1] if declared else _DELIMITERS:
            rows = self._rows(text, first=1 + bool(declared))
            width = max(Counter(map(len, rows.values())).most_common(1), default=(0,))[0]
            if width > 1:
                break
        # A title has few cells, or few that are not empty.
        filled = {line: sum(map(bool, row)) for line, row in rows.items()}
        least = min(max(filled.values(), default=0), 2)
        start = next((x for x in rows if len(rows[x]) >= width and filled[x] >= least), None)
        rows = {line: row for line, row in rows.items() if start and line >= start}
        names, below = [*rows.values(), [], []][:2]
        pairs = zip(names, below, strict=False)
        has_header = any(not _is_number(name) and _is_number(cell) for name, cell in pairs)
        if has_header:
            del rows[start or 0]
        if not rows or not any(map(_is_number, next(iter(rows.values())))):
            raise KqatError(f"'{path}' has no rows of numbers. Give a few hundred.")
        for line, row in rows.items():
            if len(row) < len(names) - names[::-1].count("") or any(row[len(names) :]):
                raise KqatError(
                    f"Line {line} of '{path}' has {len(row)} cells, and line {start} has "
                    f"{len(names)}. Mend or remove that line."
                )
        self._lines = list(rows)
        columns = (
            Column(name * has_header, [(*row, *[""] * index, "")[index] for row in rows.values()])
            for index, name in enumerate(names)
        )
        # Under a header, a column with no name is an index, or is empty.
        self._columns = [x for x in columns if x.name or (not has_header and any(x.cells))]

    def _rows(self, text: str, first: int) -> dict[int, list[str]]:
        """Split the text into the rows that are not empty, by line number, from line `first`."""
        reader = csv.reader(
            io.StringIO(text, None), delimiter=self._delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise KqatError(
                f"Line {reader.line_num} of '{self._path}' is not CSV: {error}. Mend that line."
            ) from None
        return {line: row for line, row in rows if any(row) and line >= first}

    def inputs_for(self, ports: Sequence[Port], label: str | None) -> list[np.ndarray]:
        """Give an array for each of a model's inputs, from the columns of those names or in order.

        Args:
            ports: The inputs, in the order in which the model lists them. Empty if it states none.
            label: The name of a column to leave out. None leaves out `USUAL_LABEL`, if it is there.
        """
        found = [self._named(port.name) or self._named(port.layer_name) for port in ports]
        shapes = [port.shape[1:] for port in ports]
        left_out = self._label(label) if label else self._named(USUAL_LABEL)
        columns = [x for x in self._columns if x is not left_out or x in found]
        names = ", ".join(x.name for x in columns if x.name) or "with no names"
        if len(ports) <= 1 and all(None in shape for shape in shapes):
            shapes = [tuple(size or -1 for size in (*shapes, (None,))[0])]
            return [self._numbers(columns).reshape(len(self._lines), *shapes[0])]
        widths = [math.prod(size or 0 for size in shape) for shape in shapes]
        if all(found) and set(widths) == {1}:
            columns = list(filter(None, found))
        elif any(found) and len(ports) > 1 and set(widths) == {1}:
            missing = [port.name for port, x in zip(ports, found, strict=True) if not x]
            raise KqatError(
                f"'{self._path}' has no column for the input '{missing[0]}'. Its columns are "
                f"{names}. Name one after each of the model's inputs."
            )
        elif sum(widths) != len(columns):
            takes = ", ".join(f"'{x.name}' ({n})" for x, n in zip(ports, widths, strict=True))
            raise KqatError(
                f"'{self._path}' has {len(columns)} columns ({names}), and the model takes "
                f"{sum(widths)} values: {takes}. Give just those, in that order. --label NAME "
                "leaves out a column of labels."
            )
        parts = np.split(self._numbers(columns), np.cumsum(widths)[:-1], 1)
        return [part.reshape(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]

    def labels(self, label: str | None) -> np.ndarray:
        """Give the column of labels, which is `USUAL_LABEL` if `label` is None."""
        column = self._label(label or USUAL_LABEL)
        values = self._numbers([column])[:, 0]
        if np.isnan(values).any():
            line = self._lines[int(np.isnan(values).argmax())]
            raise KqatError(f"Line {line} of '{self._path}' has no label. Give one, or remove it.")
        return values

    def _label(self, name: str) -> Column:
        if (column := self._named(name)) is None:
            raise KqatError(f"'{self._path}' has no column '{name}'. Name its labels with --label.")
        return column

    def _named(self, name: str) -> Column | None:
        """Find a column by its name. Case and punctuation count only where they have to."""

        def plain(text: str) -> str:
            return re.sub(r"[\W_]+", "", text.casefold())

        found = [x for x in self._columns if x.name == name != ""]
        found = found or [x for x in self._columns if plain(x.name) == plain(name) != ""]
        if len(found) > 1:
            raise KqatError(
                f"'{self._path}' has {len(found)} columns '{name}'. Rename all but one."
            )
        return next(iter(found), None)

    def _numbers(self, columns: Sequence[Column]) -> np.ndarray:
        """Parse some columns as [rows, columns], with the one decimal mark that suits them all."""
        cells = list(zip(*(x.cells for x in columns), strict=True))
        parsed = {
            mark: np.array([[_number(cell, mark) for cell in row] for row in cells], object)
            for mark in _NOTATIONS
        }
        faults = {mark: np.argwhere(np.equal(x, None)) for mark, x in parsed.items()}  # type: ignore[call-overload]

        def place(row: int, column: int) -> str:
            name, cell = columns[column].name or column + 1, cells[row][column]
            return f"Line {self._lines[row]} of '{self._path}' has '{cell}' in column {name!r}"

        readings = [x.astype(np.float64) for mark, x in parsed.items() if not len(faults[mark])]
        if not readings:
            raise KqatError(
                f"{place(*min(faults.values(), key=len)[0])}, which is no number like the others. "
                "Give plain numbers, and leave a missing one empty."
            )
        differ = np.argwhere((readings[0] != readings[-1]) & ~np.isnan(readings[0]))
        if len(differ) and self._delimiter != ",":
            raise KqatError(
                f"{place(*differ[0])}, whose mark could be a decimal one or separate thousands. "
                "Save the file with commas between its cells, and with decimal points."
            )
        return readings[0]


def _number(cell: str, decimal: str) -> float | None:
    """Parse a cell with this decimal mark. A missing value is NaN, and any other text is None."""
    text = _BETWEEN_THOUSANDS.sub("", cell.lower().replace("\N{MINUS SIGN}", "-"))
    group, form = _NOTATIONS[decimal]
    if text in _WORDS or not (form.fullmatch(text) and re.match(r"[^e]*\d", text)):
        return _WORDS.get(text)
    return float(text.replace(group, "").replace(decimal, "."))


def _is_number(cell: str) -> bool:
    return any(_number(cell, mark) is not None for mark in _NOTATIONS)
