"""The options with which a table is read, whether it comes whole, in batches or as a stream."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from undertow import checks
from undertow.data.panels import several
from undertow.errors import UndertowError


@dataclass
class Options:
    """The keywords of `read_table`, checked. `by` becomes a list, and so do `columns` and `missing` if given."""

    by: Any
    time: str | None
    step: Any
    columns: Any
    sheet: str | None
    header: int | None
    separator: str | None
    decimal: str | None
    dates: str | None
    missing: Any
    empty_rows: str | None
    weight: str | None = None
    lenient: bool = False  # whether a stream goes on past a bad cell
    borrowed: bool = False  # whether they were given for another file, which may be of another kind

    def __post_init__(self) -> None:
        self.by, self.columns, self.missing = several(self.by), _words(self.columns), _words(self.missing)
        if not isinstance(self.weight, str | None):
            raise UndertowError(f"weight must be the name of a column, not {self.weight!r:.60}.")
        if not isinstance(self.sheet, str | None):
            raise UndertowError(f"sheet must be the name of a sheet, not {self.sheet!r:.60}.")
        if self.header is not None:
            checks.count("header", self.header)
        separator = self.separator
        if separator is not None and (not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n'):
            raise UndertowError(f"separator must be one character, not {separator!r}.")
        if self.decimal is not None:
            checks.choice("decimal", self.decimal, [".", ","])
        if self.dates is not None and not (isinstance(self.dates, str) and "%" in self.dates):
            checks.choice("dates", self.dates, ["day-first", "month-first", "none", "%d/%m/%Y"])
        if self.empty_rows is not None:
            checks.choice("empty_rows", self.empty_rows, ["skip", "missing"])

    @property
    def keys(self) -> list[str]:
        """The columns of the ids, and then that of the times."""
        return [*self.by, *several(self.time)]

    def refuse(self, kind: str, *names: str) -> None:
        """Refuse the options that mean nothing for this kind of file."""
        for name in names:
            if getattr(self, name) is not None and not self.borrowed:
                raise UndertowError(f"{name}= does not apply to {kind}. Leave it out.")


def _words(value: Any) -> list[str] | None:
    words = value if np.iterable(value) and not isinstance(value, str) else [value]
    return None if value is None else [str(word) for word in words]
