"""A table as a terminal shows it: its first and last rows, then each column at a glance."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Table

from undertow.cli import printable

EDGE = 5  # rows shown at each end
MAX_COLUMNS = 24
BARS = "▁▂▃▄▅▆▇█"


def show(columns: Mapping[str, NDArray[Any]], title: str, keys: int) -> None:
    """Print the summary of a table whose first `keys` columns are ids and times."""
    console = Console(markup=False, emoji=False, highlight=False)  # labels are text, whatever they hold
    console.print(printable(title), style="bold")
    length = len(next(iter(columns.values())))
    rows = range(length) if length <= 4 * EDGE else [*range(EDGE), None, *range(length - EDGE, length)]

    shown: list[list[str]] = []
    room = console.width - 1
    for name, column in columns.items():
        plain = _are_chances(name, column)
        cells = [printable(name), *("…" if row is None else _spell(column[row], plain) for row in rows)]
        if (room := room - max(map(len, cells)) - 3) < 0 and shown:
            break
        shown.append(cells)
    console.print(_table(*zip(*shown, strict=True), justify="right"))
    if len(rows) == length and len(shown) == len(columns):
        return

    names = list(columns)[keys:][:MAX_COLUMNS]
    width = min(40, max(8, console.width - max(map(len, names)) - 32))
    glances = ([printable(name), *_glance(name, columns[name], width)] for name in names if length)
    console.print(_table(["column", "overall", "first row to last"], *glances, justify="left"))
    console.print(f"For all {length:,} rows and {len(columns)} columns, add -o FILE.csv.", style="dim")


def _table(header: Iterable[str], *rows: Iterable[str], justify: Any) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _are_chances(name: str, column: NDArray[Any]) -> bool:
    """Their columns have names such as "state=calm"."""
    return "=" in name and column.dtype.kind == "f" and not ((column < 0) | (column > 1 + 1e-9)).any()


def _spell(value: Any, plain: bool = False) -> str:
    """A `plain` number has no exponent, however small it is."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, float):
        if np.isnan(value):
            return ""
        return f"{value:.4f}" if plain or value == 0 or 1e-4 <= abs(value) < 1e12 else f"{value:.1e}"
    return "" if value is None else printable(str(value))


def _glance(name: str, column: NDArray[Any], width: int) -> tuple[str, str]:
    """A column's mean and its course over the rows, or the shares of its commonest labels."""
    if column.dtype.kind == "f":
        if not len(finite := column[np.isfinite(column)]):
            return "", ""
        means = [part.mean() for part in np.array_split(finite, min(width, len(finite)))]
        heights = np.interp(means, [finite.min(), finite.max()], [0, len(BARS) - 1])
        return f"mean {_spell(finite.mean(), _are_chances(name, column))}", "".join(
            BARS[round(height)] for height in heights
        )
    common = Counter(column.tolist()).most_common(4)
    shares = [f"{_spell(label)} {count / len(column):.0%}" for label, count in common]
    changes = np.count_nonzero(column[1:] != column[:-1])
    return ", ".join(shares[:3] + ["…"] * (len(shares) > 3)), f"changes: {changes:,}"
