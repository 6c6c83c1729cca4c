"""Tables for people: plain text at a prompt, and HTML in a notebook."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import islice
from typing import NamedTuple

MOST_ROWS, MOST_COLUMNS = 20, 20  # of one table
_WIDTH = 100  # characters, past which a table's columns go on in a block below


class Table(NamedTuple):
    """The first `heads` rows are the header, and the first `keys` columns say what each row is."""

    rows: Sequence[Sequence[str]]
    title: str = ""
    keys: int = 1
    heads: int = 1
    wraps: bool = False  # whether wide text is broken into blocks
    abridged: bool = False  # whether rows or columns were left out

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        keys = list(range(min(self.keys, len(widths))))
        blocks = [keys.copy()]
        for at in range(self.keys, len(widths)):
            if self.wraps and blocks[-1] != keys and sum(widths[i] + 2 for i in blocks[-1]) + widths[at] > _WIDTH:
                blocks.append(keys.copy())
            blocks[-1].append(at)

        def line(row: Sequence[str], block: list[int]) -> str:
            return "  ".join((str.ljust if at < self.keys else str.rjust)(row[at], widths[at]) for at in block).rstrip()

        body = "\n\n".join("\n".join(filter(None, (line(row, block) for row in self.rows))) for block in blocks)
        return "\n".join(filter(None, [self.title, body]))

    def html(self) -> str:
        lines = [f'<table><caption style="text-align:left">{_html(self.title)}</caption>']
        for number, row in enumerate(self.rows):
            tags = ["th" if number < self.heads or at < self.keys else "td" for at in range(len(row))]
            lines.append("<tr>" + "".join(f"<{t}>{_html(c)}</{t}>" for t, c in zip(tags, row, strict=True)) + "</tr>")
        return "\n".join([*lines, "</table>"])


def _html(text: str) -> str:
    """Notebooks typeset whatever lies between two dollar signs of one element, so each gets its own."""
    return escape(text).replace("\n", "<br>").replace("$", "<span>$</span>")


class Report(str):
    """Paragraphs and tables. It is their text, and shows without quotes."""

    parts: Sequence[str | Table]

    @classmethod
    def of(cls, parts: Sequence[str | Table]) -> "Report":
        report = cls("\n\n".join(part if isinstance(part, str) else part.text() for part in parts))
        report.parts = parts
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "\n".join(f"<p>{_html(part)}</p>" if isinstance(part, str) else part.html() for part in self.parts)


class Column(NamedTuple):
    """The cells of at most the first `MOST_ROWS` rows. `group` goes above the heading."""

    heading: str
    cells: Sequence[str]
    group: str = ""


def tabulate(
    title: str,
    keys: Sequence[str],
    labels: Iterable[Sequence[object]],
    columns: Iterable[Column],
    most_rows: int = MOST_ROWS,
    most_columns: int = MOST_COLUMNS,
) -> Table:
    """A table whose rows have these `labels` under the headings `keys`. It takes no more of either than it shows."""
    named, shown = list(islice(labels, most_rows + 1)), list(islice(columns, most_columns + 1))
    longer, wider = len(named) > most_rows, len(shown) > most_columns
    if wider:
        shown[-1] = Column("...", ["..."] * most_rows)
    rows = [[""] * len(keys) + [column.group for column in shown]] * any(column.group for column in shown)
    rows.append([*keys, *(column.heading for column in shown)])
    heads = len(rows)
    rows += [[*map(str, label), *(each.cells[at] for each in shown)] for at, label in enumerate(named[:most_rows])]
    return Table(rows + [["..."] * len(rows[0])] * longer, title, len(keys), heads, True, longer or wider)


def within(lines: int, parts: Iterator[str | Table]) -> tuple[list[str | Table], bool]:
    """The parts that fit in about this many lines, at least up to the first table; and whether anything is left out."""
    shown: list[str | Table] = []
    for part in parts:
        lines -= Report.of([part]).count("\n") + 2
        if lines < 0 and any(isinstance(each, Table) for each in shown):
            return shown, True
        shown.append(part)
    return shown, any(isinstance(part, Table) and part.abridged for part in shown)


def number(value: float, digits: int = 5) -> str:
    """To so many significant digits, with an exponent only if it is very large or very small."""
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value + 0.0:.{digits}g}"
    text = f"{value:.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def chance(value: float) -> str:
    """A probability to three decimals, or as many as show how far it is from 0 or 1, up to a millionth."""
    gap = min(value, 1 - value)
    return f"{value:.{1 - math.floor(math.log10(gap)) if 1e-6 <= gap < 1e-3 else 3}f}"
