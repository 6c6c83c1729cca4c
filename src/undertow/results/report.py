"""Tables for people: plain text at a prompt, and HTML in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    """The first row is the header, and the first `keys` columns say what each row is."""

    rows: Sequence[Sequence[str]]
    title: str = ""
    keys: int = 1

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [self.title] if self.title else []
        for row in self.rows:
            cells = ((str.ljust if at < self.keys else str.rjust)(cell, widths[at]) for at, cell in enumerate(row))
            lines.append("  ".join(cells).rstrip())
        return "\n".join(filter(None, lines))

    def html(self) -> str:
        lines = [f'<table><caption style="text-align:left">{escape(self.title)}</caption>']
        for number, row in enumerate(self.rows):
            tags = ["th" if number == 0 or at < self.keys else "td" for at in range(len(row))]
            lines.append("<tr>" + "".join(f"<{t}>{escape(c)}</{t}>" for t, c in zip(tags, row, strict=True)) + "</tr>")
        return "\n".join([*lines, "</table>"])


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
        return "\n".join(
            f"<p>{escape(part).replace(chr(10), '<br>')}</p>" if isinstance(part, str) else part.html()
            for part in self.parts
        )
