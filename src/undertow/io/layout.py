"""Where the table is in a text file: its separator and its header, judged from the first lines.

DuckDB's sniffer is not used, because it splits "1,5;2,5" at the commas and passes over ragged lines.
"""

import csv
import re
from collections import Counter
from io import StringIO
from typing import NamedTuple

from undertow.errors import UndertowError
from undertow.io.spellings import MISSING

HEAD_LINES = 200
ONE_COLUMN = "\x1f"  # a separator that text does not contain
VALUE = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eETZ]*")  # a number or a date, as opposed to a name


class Row(NamedTuple):
    line: int  # the last line that it covers, from 1
    number: int  # of the row, from 1; less than `line` after a quoted line break
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Layout(NamedTuple):
    separator: str
    names: list[str]  # "" for a column without one
    skip: int  # rows above the data


def find_layout(text: str, separator: str | None, header: int | None) -> Layout:
    """`header` is the line that holds the names, 0 if none does, or None to look for it."""
    head = text[: 1 << 22]
    lines = head.split("\n", HEAD_LINES + (header or 0))
    head = "\n".join(lines[:-1] if len(lines) > HEAD_LINES or len(head) < len(text) else lines)
    if declared := re.match(r"sep=(.)\n", head):  # Excel's hint
        separator, head = separator or declared[1], head[5:]
    separator = separator or _separator(head)
    rows = [row for row in _rows(head, separator) if row.filled]
    if not rows:
        raise UndertowError("It is empty, or its first lines are. Give the line of the names as header=N.")
    if header == 0:
        return Layout(separator, [f"column{i + 1}" for i in range(len(rows[0].cells))], bool(declared))
    found = _header(rows) if header is None else next((row for row in rows if row.line == header), None)
    if found is None:
        raise UndertowError(f"Line {header} holds no column names. Change header={header}.")
    return Layout(separator, [found.cells[0].removeprefix("# "), *found.cells[1:]], found.number)


def _rows(head: str, separator: str) -> list[Row]:
    reader = csv.reader(StringIO(head), delimiter=separator, skipinitialspace=separator != " ")
    try:
        return [Row(reader.line_num, i, [cell.strip() for cell in row]) for i, row in enumerate(reader, 1)]
    except csv.Error:
        raise UndertowError(f"A cell near line {reader.line_num} is too long. Is a quote left open?") from None


def _separator(head: str) -> str:
    """The one that splits the most lines alike. The comma loses ties, since it also turns up in numbers."""
    with_comma = [line.strip() for line in head.split("\n") if "," in line]
    decimals = "," not in head.lstrip().partition("\n")[0] and all(
        re.fullmatch(r"[-+]?[\d.]+,\d+", line) for line in with_comma
    )
    scores = {ONE_COLUMN: 0}
    for separator in "\t;|" if decimals else "\t;|,":
        widths = [len(row.cells) for row in _rows(head, separator) if row.filled] if separator in head else []
        split = [width for width in widths if width > 1]
        if split and (widths[-1] > 1 or 2 * len(split) >= len(widths)):
            scores[separator] = max(Counter(split).values())
    return max(scores, key=scores.__getitem__)


def _header(rows: list[Row]) -> Row:
    """The first row that spans the table; titles and export details above it are narrower."""
    width = max(len(row.filled) for row in rows)

    def worded(row: Row) -> bool:
        return not any(map(VALUE.fullmatch, row.filled))

    def spans(row: Row) -> bool:
        unnamed_index = not row.cells[0] and len(row.filled) == width - 1
        detail = re.fullmatch(r".+:|# .+: .+", row.cells[0]) and len(row.filled) < 3  # "Exported:", a date
        return (2 * len(row.filled) > width or unnamed_index) and not detail

    found = next(filter(spans, rows), rows[0])
    fullest = next(i for i, row in enumerate(rows) if len(row.filled) == width)
    if worded(rows[fullest]) and not all(map(worded, rows[fullest + 1 : fullest + 2])):
        found = max(found, rows[fullest])
    set_apart = len(rows) > 2 and rows[1].number > found.number + 1 and " " in found.filled[0]
    if width == 1 and set_apart and worded(rows[1]) and not worded(rows[2]):
        found = rows[1]  # a single column is no wider than its title
    if all(map(VALUE.fullmatch, found.filled)) or (found is not rows[0] and not worded(found)):
        raise UndertowError(
            f"Line {found.line} ({', '.join(found.filled):.60}) could be data or column names. "
            f"Say header=0 if the table has no names, or give their line, as in header={found.line}."
        )
    below = [row for row in rows if row.line > found.line]
    if len(below) > 1 and worded(below[0]) and _words_over_values(below[:4]):
        raise UndertowError(
            f"Line {below[0].line} ({', '.join(below[0].filled):.60}) has no numbers, unlike those below it. "
            f"Remove it if it holds units; or give the line of the names: header={below[0].line} if it is "
            f"this one, header={found.line} if this one is data."
        )
    return found


def _words_over_values(rows: list[Row]) -> bool:
    """Whether some column has a word in the first row and numbers or dates in the others."""
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(top not in ("", *MISSING) and all(map(VALUE.fullmatch, rest)) for top, *rest in columns)
