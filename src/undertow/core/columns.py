"""Finds the columns that a model reads, and the time between its rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.data import Data, Index, Sequences, as_sequences
from undertow.data.columns import Array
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


def bind(data: Sequences, roles: Sequence[Role], continuous: bool) -> Bound:
    """The data in even steps or, for a model in `continuous` time, at their own times."""
    if not continuous:
        data = data.in_steps()
        return Bound(data, find_columns(data, roles))
    named = [_by_name(data, role, ()) for role in roles] if data.names else [None]
    reads_all = any(keys is None and role.takes_rest for keys, role in zip(named, roles, strict=False))
    data = data.in_time(None if reads_all or not data.names else [key for keys in named for key in keys or ()])
    intervals = np.diff(data.index.elapsed(), prepend=0.0)
    intervals[data.index.offsets[:-1]] = 0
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


def blank_rows(
    index: Index, roles: Sequence[Role], inputs: Data | None, intervals: Floats | None, before: Ints | int = 0
) -> Bound:
    """New rows with nothing observed. Their `inputs` are one set that every sequence shares, or one for each."""
    role, steps = next((role for role in roles if role.name == INPUT), None), len(index) // index.count
    if role is None:
        if inputs is not None:
            raise UndertowError("The model has no inputs. Leave out inputs=.")
        return Bound(_NOTHING._with_rows(index, np.broadcast_to(0, len(index))), {}, intervals, before)
    given = None if inputs is None else _in_order_of(index, as_sequences(inputs))
    shapes = [index.lengths.tolist()] + [[steps], [len(index)]] * (given is not None and not _by_id(index, given))
    if given is None or given.index.lengths.tolist() not in shapes:
        what = listing(role.columns) if role.columns else f"{role.width} column(s)"
        raise UndertowError(f"Give inputs= for the new rows, as {steps} row(s) of {what} for each sequence.")
    if given.names is None and role.columns and given.width == len(role.columns):
        given = Sequences(dict(zip(role.columns, given.numbers(range(given.width)).T, strict=True)))
    data = given._with_rows(index, np.arange(len(index)) % len(given.index))
    return Bound(data, find_columns(data, [role._replace(takes_rest=True)]), intervals, before)


def inputs_by_sequence(index: Index, inputs: Data, steps: int) -> Callable[[Ints], Sequences]:
    """From the `inputs` of a forecast of all these sequences, a function that gives those of some of them."""
    given = _with_ids(index, as_sequences(inputs))
    if _by_id(index, given):
        places, ids = _places_by_id(given), np.asarray(index.ids)
        return lambda positions: _with_these_ids(given, places, ids[positions])
    if given.index.lengths.tolist() == [steps]:
        return lambda positions: given
    if given.index.lengths.tolist() not in ([steps * index.count], [steps] * index.count):
        raise UndertowError(f"Give inputs= for the new rows, as {steps} row(s) for each sequence.")
    apart = given._with_rows(Index.of_lengths([steps] * index.count), np.arange(len(given.index)))
    return apart.select


def _by_id(index: Index, given: Sequences) -> bool:
    return index.ids is not None and given.index.by is not None


def _in_order_of(index: Index, given: Sequences) -> Sequences:
    """If inputs have ids, those of the sequences of `index`."""
    given = _with_ids(index, given)
    return _with_these_ids(given, _places_by_id(given), np.asarray(index.ids)) if _by_id(index, given) else given


def _with_ids(index: Index, given: Sequences) -> Sequences:
    """If inputs have the columns that tell the sequences of `index` apart, split by those."""
    if index.by is not None and given.index.by is None and all(map(given.find, index.keys())):
        return Sequences(given.table, by=index.by)
    return given


def _places_by_id(given: Sequences) -> dict[object, int]:
    return {key: at for at, key in enumerate(np.asarray(given.index.ids).tolist())}


def _with_these_ids(given: Sequences, places: Mapping[object, int], ids: Array) -> Sequences:
    try:
        return given.select([places[key] for key in ids.tolist()])
    except KeyError as error:
        raise UndertowError(f"inputs= has no rows for the sequence {error}. Add them.") from None


_NOTHING = Sequences(np.full(1, np.nan))
