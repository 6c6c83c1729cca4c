"""Finds the columns that a model reads, and the time between its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.data import Index, Sequences
from undertow.data.names import listing
from undertow.data.sequences import Key
from undertow.errors import UndertowError
from undertow.results.marginals import headings

OBSERVATION, INPUT = "observation", "input"
Columns = Mapping[str, Sequence[Key]]  # for each role that the data fill: names, or positions in unnamed data


class Role(NamedTuple):
    """Something that a model reads from each row.

    In a table, it is in its `columns` if it has them, or else under its own `name`. In unnamed data, the roles take
    the columns in order. The role named `INPUT` holds what is given to the model, and not described by it.
    """

    name: str
    width: int = 1
    columns: tuple[str, ...] | None = None
    takes_rest: bool = False  # if it is not found by name, it reads every column that no other role does
    optional: bool = False  # if it is not found by name, it is hidden
    opening: tuple[str, ...] = ()  # those of its columns that are read only on a sequence's first row
    described: tuple[str, ...] = ()  # of `INPUT`: covariates that are not given, as another role describes them

    def after_opening(self) -> "Role | None":
        """What it reads on later rows, if anything."""
        if not self.opening:
            return self
        columns = tuple(name for name in self.columns or () if name not in self.opening)
        return self._replace(width=len(columns), columns=columns, opening=()) if columns else None


@dataclass(slots=True)
class Bound:
    """Rows, and where the roles of a model are among them."""

    data: Sequences
    columns: Columns
    intervals: Floats | None = None  # in continuous time: since the row before, and 0 if there is none
    before: Ints | int = 0  # the rows that each sequence has had before these

    @property
    def index(self) -> Index:
        return self.data.index

    def numbers(self, role: Role) -> Floats:
        """A role's (rows, width) values, which are all missing if it has no column."""
        if (keys := self.columns.get(role.name)) is None:
            return np.full((len(self.data.index), role.width), np.nan)
        values = self.data.numbers(keys)
        if values.shape[1] != role.width:
            raise UndertowError(f"{role.name!r} takes {role.width} values a row, but the data give {values.shape[1]}.")
        return values

    def observed(self) -> Columns:
        """The columns that the model describes."""
        if INPUT not in self.columns:
            return self.columns
        return {name: keys for name, keys in self.columns.items() if name != INPUT}

    def ages(self) -> Ints:
        """How many rows of its sequence come before each row."""
        index = self.data.index
        return np.arange(len(index)) + np.repeat(self.before - index.offsets[:-1], index.lengths)

    def block(self, index: Index, rows: slice) -> "Bound":
        """Some consecutive rows of one sequence."""
        data = self.data._with_rows(index, np.arange(rows.start, rows.stop))
        intervals = None if self.intervals is None else self.intervals[rows]
        return Bound(data, self.columns, intervals, self.before + rows.start)


def bind(data: Sequences, roles: Sequence[Role], continuous: bool, seconds: float = 1.0) -> Bound:
    """The data in even steps or, for a model in `continuous` time, at their own times. Dates count in `seconds`."""
    if not continuous:
        data = data.in_steps()
        return Bound(data, find_columns(data, roles))
    named = [_by_name(data, role, ()) for role in roles] if data.names else [None]
    reads_all = any(keys is None and role.takes_rest for keys, role in zip(named, roles, strict=False))
    data = data.in_time(None if reads_all or not data.names else [key for keys in named for key in keys or ()])
    intervals = np.diff(data.index.elapsed(), prepend=0.0)
    intervals[data.index.offsets[:-1]] = 0
    if data.index.times is not None and data.index.times.dtype.kind in "Mm":
        intervals /= seconds
    return Bound(data, find_columns(data, roles), intervals)


def find_columns(data: Sequences, roles: Sequence[Role]) -> Columns:
    if data.names is None and not roles[0].optional:
        positions, end = {}, 0
        for role in roles:
            positions[role.name] = range(end, end + role.width)
            end += role.width
        if end != data.width:
            raise _wrong_width(data, roles)
        return positions
    wanted = [name for role in roles for name in role.columns or [role.name]]
    found = {role.name: keys for role in roles if (keys := _by_name(data, role, wanted)) is not None}
    taken = [key for keys in found.values() for key in keys]
    if any(role.optional for role in roles):
        absent = [name for role in roles if role.name not in found for name in role.columns or [role.name]]
        data.check_names(taken, absent)
    for role in roles:
        if role.name in found or role.optional:
            continue
        found[role.name] = role.columns or (role.name,)  # reading it will say what is lacking
        if role.takes_rest and role.columns is None:
            used = set(map(data.find, taken))
            found[role.name] = tuple(name for name in data.names or () if name not in used)
            if sum(data.column_width(name) or 1 for name in found[role.name]) != role.width:
                for other in roles:  # a column that is lacking is the better clue
                    if other.columns:
                        data.numbers(other.columns)
                raise _wrong_width(data, roles)
    return found


def _by_name(data: Sequences, role: Role, wanted: Sequence[str]) -> tuple[str, ...] | None:
    """A vector may also be in columns such as "observation_0", as a sample's frame has it."""
    for keys in (role.columns or (), (role.name,), tuple(headings(role.name, role.width)) if role.width > 1 else ()):
        if any(data.find(key, wanted) for key in keys):
            return keys
    return None


def _wrong_width(data: Sequences, roles: Sequence[Role]) -> UndertowError:
    observed = [role for role in roles if role.name != INPUT]
    takes = f"{sum(role.width for role in observed)} column(s)"
    takes += f" ({listing([role.name for role in observed])})" if len(observed) > 1 else ""
    takes += "".join(f" and {role.width} input(s)" for role in roles if role.name == INPUT)
    have = f"{data.width} ({listing(data.names)})" if data.names else data.width
    return UndertowError(
        f"The model takes {takes}, but the data have {have}. Name any column of times with time=. Pass only the "
        "model's columns, or name them in the model."
    )
