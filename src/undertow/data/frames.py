"""Data frames in and out. This is the only file that imports narwhals, and it is imported on first use."""

from collections.abc import Callable, Mapping
from datetime import datetime, timezone, tzinfo
from importlib.util import find_spec
from typing import Any
from zoneinfo import ZoneInfo

import narwhals as nw
import numpy as np

from undertow.data.columns import Coded, Column, decode, from_array, from_list
from undertow.data.index import Index
from undertow.errors import UndertowError


def wrap(data: Any) -> Any:
    """A narwhals frame or series, or None if `data` is neither."""
    if nw.dependencies.is_pandas_index(data):
        data = data.to_series()
    elif type(data).__module__.startswith("pyarrow") and hasattr(data, "buffers"):
        import pyarrow

        data = pyarrow.chunked_array([data])
    try:
        wrapped = nw.from_native(data, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise UndertowError(f"Two columns have the same name; rename one. {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped.collect()
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def is_series(wrapped: Any) -> bool:
    return isinstance(wrapped, nw.Series)


def row_labels(wrapped: Any) -> Any:
    """The index of a pandas frame or series."""
    return wrapped.to_native().index if wrapped.implementation.is_pandas() else None


def column_of(series: Any) -> Column:
    """The column for a narwhals series. Labels are factorised by the library that holds them."""
    native, library = series.to_native(), series.implementation
    if library.is_pandas():
        if isinstance(native.dtype, np.dtype) and native.dtype.kind != "O":
            return from_array(native.to_numpy())
        if str(native.dtype).startswith("period"):
            return from_array(native.dt.to_timestamp().to_numpy())
    dtype = series.dtype
    if dtype == nw.Datetime and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype == nw.Decimal or (dtype.is_numeric() and series.null_count()):
        series = series.cast(nw.Float64)
    if dtype.is_numeric() or dtype in (nw.Datetime, nw.Date, nw.Duration):
        return from_array(series.to_numpy())
    if dtype == nw.Boolean and not series.null_count():
        return np.asarray(series.to_numpy(), bool)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return from_list(series.to_list())
    if library.is_polars():
        import polars

        if dtype != nw.Enum:
            native = native.cast(polars.Enum(native.unique().drop_nulls().cast(polars.String)))
        codes, values = native.to_physical().cast(polars.Int64).fill_null(-1), native.dtype.categories
        return Coded(codes.to_numpy(), values.to_list())
    if library.is_pyarrow():
        encoded = native.dictionary_encode().unify_dictionaries().combine_chunks()
        codes = encoded.indices.cast("int64").fill_null(-1)
        return Coded(codes.to_numpy(), encoded.dictionary.to_pylist())
    codes, values = native.factorize()
    return Coded(codes.astype(np.int64, copy=False), values.tolist())


def zone_of(series: Any) -> tzinfo | None:
    """The time zone of a narwhals series, if it has one."""
    zone: tzinfo | None = (
        getattr(series.to_native().dtype, "tz", None) if row_labels(series) is not None else None
    )
    name = getattr(series.dtype, "time_zone", None)
    if zone or not name:
        return zone
    if name[0] in "+-":
        return timezone(datetime.strptime(name, "%z").utcoffset(), name)  # type: ignore[arg-type]
    return ZoneInfo(name)


def to_frame(index: Index, columns: Mapping[str, Column]) -> Any:
    """A frame of the caller's kind. `columns` starts with those of `index`."""
    backend: Any = index.backend or next(filter(find_spec, ("pandas", "polars")), None)
    if backend is None:
        raise UndertowError("A frame needs pandas or polars: run `pip install pandas`, or use .columns().")
    series: Callable[[Any], Any] = lambda values: nw.new_series("", values, backend=backend)  # noqa: E731
    data, time = {}, None
    for name, column in columns.items():
        if isinstance(column, Coded) and set(map(type, column.values)) == {str} and _complete(column):
            data[name] = series(list(column.values))[column.codes].to_native()
            data[name] = data[name].array if backend == "pandas" else data[name]
            continue
        array = decode(column)
        if backend != "pandas" and array.dtype == object:
            cells = array.tolist()
            mixed = len(set(map(type, cells)) - {type(None)}) > 1
            data[name] = [cell if cell is None else str(cell) for cell in cells] if mixed else cells
        elif backend == "polars" and array.dtype in ("M8[s]", "m8[s]", "m8[D]"):
            data[name] = array.astype(f"{array.dtype.kind}8[ms]")
        else:
            data[name] = array
        time = name if column is index.times else time
    frame = nw.from_dict(data, backend=backend)
    if backend != "pandas":
        if time and index.zone:
            in_utc = nw.col(time).dt.replace_time_zone("UTC")
            frame = frame.with_columns(in_utc.dt.convert_time_zone(str(index.zone)))
        return frame.to_native()
    native = frame.to_native()
    if time and index.zone:
        native[time] = native[time].dt.tz_localize("UTC").dt.tz_convert(index.zone)
    if time and index.times_label_rows:
        native = native.set_index(time).rename_axis(index.time)
    if index.row_labels is not None:
        native.index = index.row_labels
    return native


def _complete(column: Coded) -> bool:
    return bool(column.codes.min(initial=0) >= 0)
