"""scikit-learn's X as `Sequences`."""

from collections.abc import Hashable, Mapping
from typing import Any

import narwhals as nw
import numpy as np

from undertow import checks
from undertow.arrays import Ints
from undertow.data import Sequences
from undertow.data.columns import Array
from undertow.data.index import unused_name
from undertow.data.names import listing
from undertow.errors import UndertowError

Columns = dict[str, Array]
Labels = Mapping[str, tuple[Hashable, ...]]  # those of each categorical column
INDEX = "(index)"  # the column that holds a pandas index of dates


def is_frame(table: object) -> bool:
    return hasattr(table, "columns")


def named_columns(table: object) -> Columns:
    """Those of a frame, or of an array of shape (T,) or (T, D). Without names they are x0, x1, ... by position."""
    dates = getattr(table, "index", None)
    if is_frame(table):
        frame = nw.from_native(table, eager_only=True)  # type: ignore[call-overload]
        names, values = frame.columns, list(map(_cells, frame.iter_columns()))
    else:
        array = np.array(list(table)) if isinstance(table, str) else checks.as_array("A sequence", table)
        if array.ndim not in (1, 2):
            raise UndertowError(f"A sequence must have shape (rows,) or (rows, columns), not {array.shape}.")
        names, values = [None], [array] if array.ndim == 1 else list(array.T)
    if not all(isinstance(name, str) for name in names):
        names = [f"x{at}" for at in range(len(values))]
    columns = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in zip(names, values, strict=True)}
    dates = getattr(dates, "to_timestamp", lambda: dates)()  # periods
    if getattr(getattr(dates, "dtype", None), "kind", None) == "M":
        columns[INDEX] = np.asarray(dates.tz_convert(None) if dates.tz else dates)  # type: ignore[union-attr]
    return columns


def _cells(column: nw.Series[Any]) -> Array:
    """Categories become text, or those that are numbers would be taken for amounts."""
    if not isinstance(column.dtype, nw.Categorical | nw.Enum):
        return column.to_numpy()
    cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return np.array([None if missing else str(cell) for cell, missing in cells], object)


def key_of(what: str, given: str | int | None, columns: Columns) -> str | None:
    """The column that `by` or `time` means."""
    names = [name for name in columns if name != INDEX]
    if isinstance(given, int | np.integer) and -len(names) <= given < len(names):
        return names[given]
    if given is not None and given not in names:
        raise UndertowError(f"{what}={given!r} must be the name or position of one of the columns {listing(names)}.")
    return None if given is None else str(given)


def in_order(columns: Columns, by: str | None, time: str | None) -> tuple[Sequences, Ints]:
    """The other columns as sequences in order of time, and the row of X that each of their rows came from."""
    time = time or (INDEX if INDEX in columns else None)
    features = {name: values for name, values in columns.items() if name not in (by, time, INDEX)}
    if not features:
        raise UndertowError("X has no columns but those of ids and times.")
    for name, values in features.items():
        if values.dtype.kind == "M":
            raise UndertowError(f"Column {name!r} holds dates. Give time={name!r}, or leave it out of X.")
    row = unused_name("row", columns)
    keys = {name: columns[name] for name in (by, time) if name is not None}
    table = keys | features | {row: np.arange(len(next(iter(features.values()))))}
    data = Sequences(table, by=by, time=time, step=None if time is None else "row")
    ordered = Sequences.of_columns(data.index, {name: data._load(name) for name in features})
    return ordered, data.numbers([row])[:, 0].astype(np.int64)


def without_new_labels(data: Sequences, known: Labels) -> Sequences:
    """A label that training never saw says nothing of the state, so it becomes a missing cell."""
    changed = {}
    for name, labels in known.items():
        if not set(found := data.labels(name)) <= set(labels):
            kept = np.array([*(label if label in labels else None for label in found), None], object)
            changed[name] = Sequences({name: kept[data.codes(name, found)]})._load(name)
    if not changed:
        return data
    return Sequences.of_columns(data.index, {name: data._load(name) for name in data.names or ()} | changed)
