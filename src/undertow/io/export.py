"""Writing the columns of a result as CSV, TSV or Parquet."""

import csv
import re
import shutil
from collections.abc import Mapping
from io import StringIO
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from undertow.errors import UndertowError
from undertow.io.database import literal, scratch_database

# What a spreadsheet would run. A lone sign, or a signed number, is harmless.
FORMULA = re.compile(r"(?![-+][\d.]*\Z)\s*[-+=@]|[\t\r]")


def write_table(columns: Mapping[str, NDArray[Any]], stream: BinaryIO, suffix: str = ".csv") -> None:
    """Write the format that `suffix` names: ".csv", ".tsv" or ".parquet"."""
    parquet = suffix == ".parquet"
    if parquet and len({name.lower() for name in columns}) < len(columns):
        raise UndertowError("Some column names differ only in case, so they must be written as CSV or TSV.")
    arrays, selection = {}, []
    for i, (name, column) in enumerate(columns.items()):
        arrays[f"c{i}"], cast = _storable(column, guard=not parquet)
        selection.append(f'c{i}{cast} AS "' + name.replace('"', '""') + '"')
    separator = "\t" if suffix == ".tsv" else ","
    options = "FORMAT parquet" if parquet else f"FORMAT csv, HEADER false, DELIMITER '{separator}'"
    with scratch_database() as (db, file):
        db.register("result", arrays)
        db.execute(f"COPY (SELECT {', '.join(selection)} FROM result) TO {literal(file)} ({options})")
        if not parquet:  # DuckDB would rename "state=A" after "state=a"
            header = StringIO()
            csv.writer(header, delimiter=separator).writerow(map(as_text, columns))
            stream.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
        with file.open("rb") as body:
            shutil.copyfileobj(body, stream, 1 << 20)


def as_text(label: object) -> str:
    text = str(label)
    return "'" + text if FORMULA.match(text) else text


def _storable(column: NDArray[Any], *, guard: bool) -> tuple[NDArray[Any], str]:
    """The column in a type that DuckDB takes, and a cast for it."""
    if column.dtype.kind == "M":
        whole_days = (column.astype("M8[D]") == column).all()
        fine = np.datetime_data(column.dtype)[0] == "ns"
        return column if fine else column.astype("M8[us]"), "::DATE" if whole_days else ""
    if column.dtype.kind in "biuf":
        return np.ascontiguousarray(column), ""
    values = column.tolist()
    spell = as_text if guard else str
    spelled = {value: None if value is None else spell(value) for value in set(values)}
    return np.fromiter(map(spelled.get, values), object, len(values)), "::VARCHAR"
