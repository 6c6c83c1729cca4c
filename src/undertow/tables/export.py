"""Writing the columns of a result as CSV, TSV or Parquet."""

import csv
import re
import shutil
from collections.abc import Iterable, Mapping
from io import StringIO
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from undertow import checks
from undertow.errors import UndertowError
from undertow.tables.database import literal, scratch_database

# What a spreadsheet would run. A lone sign, or a signed number, is harmless.
FORMULA = re.compile(r"(?![-+][\d.]*\Z)\s*[-+=@]|[\t\r]")
_HELD_BYTES, _QUICKLY = 2**28, "FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"


def write_table(blocks: Iterable[Mapping[str, NDArray[Any]]], stream: BinaryIO, suffix: str = ".csv") -> None:
    """Write blocks of rows, with the same columns, in the format that `suffix` names: ".csv", ".tsv" or ".parquet"."""
    parquet, separator = suffix == ".parquet", "\t" if suffix == ".tsv" else ","
    options = "FORMAT parquet" if parquet else f"FORMAT csv, HEADER false, DELIMITER '{separator}'"
    with scratch_database(spill=True) as (db, file):
        # Blocks are written together, so that a column has one type throughout. Later ones wait on disk.
        held, files, room = list[str](), list[str](), min(_HELD_BYTES, checks.memory_limit() // 16)
        for columns in blocks:
            if parquet and len({name.lower() for name in columns}) < len(columns):
                raise UndertowError("Some column names differ only in case, so they must be written as CSV or TSV.")
            arrays, casts = zip(*(_storable(column, guard=not parquet) for column in columns.values()), strict=True)
            db.register(block := f"block{len(held)}", {f"c{i}": array for i, array in enumerate(arrays)})
            rows = f"SELECT {', '.join(f'c{i}{cast} AS c{i}' for i, cast in enumerate(casts))} FROM {block}"
            if room > 0 and len(held) < 100:
                held.append(rows)
                room -= sum(array.nbytes for array in arrays)
            else:
                files.append(literal(f"{file}{len(files)}"))
                db.execute(f"COPY ({rows}) TO {files[-1]} ({_QUICKLY})")
        if files:
            held.append(f"FROM read_parquet([{', '.join(files)}], union_by_name=true, hive_partitioning=false)")
        rows = " UNION ALL ".join(held)
        selection = ", ".join(f'c{i} AS "' + name.replace('"', '""') + '"' for i, name in enumerate(columns))
        if len(columns) == 1 and not parquet:  # readers skip an empty line, but not a line that holds ""
            selection = "coalesce(c0::VARCHAR, '')"
        db.execute(f"COPY (SELECT {selection} FROM ({rows})) TO {literal(file)} ({options})")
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
