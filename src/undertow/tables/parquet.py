"""Parquet files as they were written: each column under its own name, in a type that NumPy has.

Parquet has no type for time zones, durations and pandas' periods. pandas, polars and Arrow note these in the file's
metadata, as an Arrow schema in the FlatBuffers format. DuckDB passes it over, and reading three of its fields does
not warrant a dependency on Arrow.
"""

import glob
import json
import re
import struct
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo
from pathlib import Path
from typing import NamedTuple

from undertow.data.times import zone_named
from undertow.errors import UndertowError
from undertow.tables.database import Database, literal

# The numbers of types and of fields, from Arrow's Schema.fbs and Message.fbs.
_TIMESTAMP, _DURATION = 10, 18
_MESSAGE_HEADER, _SCHEMA_FIELDS = 2, 1
_NAME, _TYPE_NUMBER, _TYPE, _METADATA = 0, 2, 3, 6
_UNIT, _ZONE = 0, 1
_KEY, _VALUE = 0, 1
_UNITS = ("s", "ms", "us", "ns")

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("FRI", "SAT", "SUN", "MON", "TUE", "WED", "THU")  # 1970 began on a Thursday
_MICROSECONDS = {"D": 86_400 * 10**6, "h": 3_600 * 10**6, "min": 60 * 10**6, "s": 10**6, "ms": 1000, "us": 1}
_OLD_UNITS = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # before pandas 2.2
_PLAIN = {"timestamp with time zone": "TIMESTAMP", "timestamptz_ns": "TIMESTAMP_NS", "enum": "VARCHAR"}


class TimeType(NamedTuple):
    zone: str | None = None
    duration: str | None = None  # the unit of the integers
    period: str | None = None  # pandas' name for the frequency, such as "Q-DEC"


class _Record(NamedTuple):
    """A FlatBuffers table: it points to a list that says where each of its fields is."""

    buffer: bytes
    start: int

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.buffer, at)[0])

    def _place(self, field: int) -> int | None:
        places, entry = self.start - self._read("i", self.start), 4 + 2 * field
        offset = self._read("H", places + entry) if entry < self._read("H", places) else 0
        return self.start + offset if offset else None

    def follow(self, at: int) -> "_Record":
        return _Record(self.buffer, at + self._read("I", at))

    def number(self, field: int, default: int) -> int:
        """A small number, which fits in its first byte."""
        at = self._place(field)
        return default if at is None else self._read("B", at)

    def record(self, field: int) -> "_Record":
        if (at := self._place(field)) is None:
            raise ValueError("a field is absent")
        return self.follow(at)

    def _items(self, field: int) -> tuple[int, int]:
        """Where a list or a text starts, and its length."""
        if self._place(field) is None:
            return 0, 0
        start = self.record(field).start
        return start + 4, self._read("I", start)

    def text(self, field: int) -> str:
        start, length = self._items(field)
        return self.buffer[start : start + length].decode()

    def records(self, field: int) -> list["_Record"]:
        start, length = self._items(field)
        return [self.follow(start + 4 * i) for i in range(length)]


def _time_types(schema: bytes) -> dict[str, TimeType]:
    """The type of each such column, from the value of the key "ARROW:schema"."""
    try:
        message = b64decode(schema).removeprefix(b"\xff" * 4)[4:]  # a marker and a length come first
        fields = _Record(message, 0).follow(0).record(_MESSAGE_HEADER).records(_SCHEMA_FIELDS)
        return {field.text(_NAME): found for field in fields if any(found := _time_type(field))}
    except (ValueError, KeyError, struct.error):
        raise UndertowError("Its description of the columns is damaged. Write the file again.") from None


def _time_type(field: _Record) -> TimeType:
    notes = {note.text(_KEY): note for note in field.records(_METADATA)}
    if "ARROW:extension:name" in notes and notes["ARROW:extension:name"].text(_VALUE) == "pandas.period":
        return TimeType(period=json.loads(notes["ARROW:extension:metadata"].text(_VALUE))["freq"])
    kind = field.number(_TYPE_NUMBER, 0)
    if kind == _TIMESTAMP:
        return TimeType(zone=field.record(_TYPE).text(_ZONE) or None)
    if kind == _DURATION:
        return TimeType(duration=_UNITS[field.record(_TYPE).number(_UNIT, 1) % len(_UNITS)])
    return TimeType()


class Schema(NamedTuple):
    """What a file says of its columns. Files that agree in it can be read as one."""

    names: tuple[str, ...]
    times: tuple[tuple[str, TimeType], ...]
    types: tuple[str, ...]
    counter: tuple[str, range] | None  # a named RangeIndex, for which pandas stores no column

    @property
    def zones(self) -> dict[str, tzinfo]:
        return {name: zone_named(kind.zone) for name, kind in self.times if kind.zone}


class Scan(NamedTuple):
    source: str  # SQL for the files' rows
    columns: dict[str, str]  # SQL for each column's values
    long_integers: list[str]  # the columns that come as text, because 64 bits cannot hold them


def _paths(files: Sequence[Path | str]) -> str:
    return f"[{', '.join(literal(glob.escape(str(file))) for file in files)}]"


def schemas(db: Database, files: Sequence[Path]) -> list[Schema]:
    """One for each file. The names come from here, because DuckDB would rename "t" after "T"."""
    paths = _paths(files)
    notes = db.execute(f"SELECT key, file_name, value FROM parquet_kv_metadata({paths})").fetchall()
    arrow = {file: note for key, file, note in notes if key == b"ARROW:schema"}
    times = {note: tuple(_time_types(note).items()) for note in set(arrow.values())}
    counters = {file: _counter(db, file, note) for key, file, note in notes if key == b"pandas"}
    names: dict[str, list[str]] = {}
    types: dict[str, list[str]] = {}
    nested = 0  # the schema is a tree, listed depth first from its root
    kind = "concat_ws(' ', name, type, converted_type, logical_type, precision, scale)"
    query = f"SELECT file_name, name, coalesce(num_children, 0), {kind} FROM parquet_schema({paths})"
    for file, name, children, kind in db.execute(query).fetchall():
        types.setdefault(file, []).append(kind)
        if file not in names:
            names[file] = []
        elif nested:
            nested += children - 1
        else:
            names[file].append(name)
            nested = children
    return [
        Schema(tuple(names[file]), times.get(arrow.get(file), ()), tuple(types[file]), counters.get(file))
        for file in map(str, files)
    ]


def _counter(db: Database, file: str, note: bytes) -> tuple[str, range] | None:
    """The name and values of a RangeIndex. A file that holds only some of a frame's rows still describes them all."""
    with suppress(ValueError, LookupError, TypeError):
        (index,) = json.loads(note)["index_columns"]
        values = range(index["start"], index["stop"], index["step"])
        if index["name"] is not None and len(values) == len(db.sql(f"FROM read_parquet({_paths([file])})")):
            return str(index["name"]), values
    return None


def scan(db: Database, files: Sequence[Path], schema: Schema) -> Scan:
    """How to read files that share a schema."""
    found = Scan(f"read_parquet({_paths(files)}, hive_partitioning=false)", {}, [])
    times = dict(schema.times)
    for at, (name, kind) in enumerate(zip(schema.names, db.sql(f"FROM {found.source}").types, strict=True), 1):
        cell, time = f"#{at}", times.get(name, TimeType())
        if name in found.columns:
            raise UndertowError(f"It has two columns named {name!r}. Rename one.")
        if time.period:
            cell = _period_start(name, cell, time.period)
        elif time.duration and kind.id == "bigint":
            micro = f"{cell} // 1000" if time.duration == "ns" else f"{cell} * {_MICROSECONDS[time.duration]}"
            cell = f"to_microseconds({micro})"
        elif kind.id == "decimal":
            cell = _exact(db, found, name, cell)
        elif kind.id in _PLAIN:
            cell += f"::{_PLAIN[kind.id]}"
        elif kind.id == "bigint" and re.fullmatch(r"__(index_level_\d+|null_dask_index)__", name):
            continue  # pandas' row numbers
        found.columns[name] = cell
    if schema.counter:
        name, values = schema.counter
        found.columns.setdefault(name, f"{values.start} + {values.step} * file_row_number")
    return found


def _exact(db: Database, found: Scan, name: str, cell: str) -> str:
    """Whole decimals may be ids, which a float would merge."""
    tests = f"bool_and({cell} = trunc({cell})), bool_and(abs({cell}) < {2**63})"
    whole, fits = db.execute(f"SELECT {tests} FROM {found.source}").fetchall()[0]
    if not whole:
        return f"{cell}::DOUBLE"
    if fits:
        return f"{cell}::BIGINT"
    found.long_integers.append(name)
    return f"{cell}::HUGEINT::VARCHAR"


def _period_start(name: str, cell: str, frequency: str) -> str:
    """SQL for the time at which a period begins. pandas counts periods from the one that holds 1 January 1970."""
    unit, _, end = frequency.lstrip("0123456789").partition("-")
    unit, epoch = _OLD_UNITS.get(unit, unit), "TIMESTAMP '1970-01-01'"
    if months := {"Y": 12, "Q": 3, "M": 1}.get(unit):
        early = 11 - _MONTHS.index(end) if end in _MONTHS else 0  # a fiscal year is named for its end
        return f"{epoch} + to_months(({cell} * {months} - {early})::INT)"
    if unit == "W" and end in _WEEKDAYS:
        return f"{epoch} + to_days(({cell} * 7 + {_WEEKDAYS.index(end) - 12})::INT)"
    if unit == "B":
        return f"{epoch} + to_days(({cell} + 2 * floor(({cell} + 3) / 5))::INT)"
    if unit == "ns":
        return f"make_timestamp_ns({cell})"
    if unit in _MICROSECONDS:
        return f"{epoch} + to_microseconds({cell} * {_MICROSECONDS[unit]})"
    raise UndertowError(f"Column {name!r} holds periods of {frequency!r}. Save them as timestamps.")
