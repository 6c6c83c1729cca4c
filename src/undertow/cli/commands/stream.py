import csv
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import undertow as ut
from undertow.cli.inputs import Method, ModelFile, call, words_of
from undertow.errors import UndertowError
from undertow.files import naming

Cells = dict[str, str]


def stream(
    model: ModelFile,
    /,
    *,
    lag: Annotated[int, Parameter(help="Answer each row this many rows later, with that much hindsight.")] = 0,
    by: Annotated[str | None, Parameter(help="The column that tells sequences apart; they may interleave.")] = None,
    time: Annotated[
        str | None, Parameter(help="A column to copy out. It times a continuous model; in others each row is a step.")
    ] = None,
    columns: Annotated[list[str] | None, Parameter(help="Use only these columns.", consume_multiple=True)] = None,
    separator: Annotated[Literal[",", ";", "tab"], Parameter(help="The character between cells.")] = ",",
    method: Method = None,
) -> None:
    """Read CSV rows from standard input, and answer each as it comes.

    ```
    tail -n +1 -f sensor.csv | undertow stream model.json --time when --lag 5
    ```
    """
    from undertow.data.tables import find
    from undertow.io.export import as_text
    from undertow.io.spellings import MISSING

    loaded = ut.load(model)
    call(loaded, "stream", lag=lag, method=method)  # a bad option is refused before any row is awaited
    words, keys = set(words_of(loaded)), [name for name in (by, time) if name]
    missing = {"", *MISSING} - words
    streams: dict[str, tuple[Any, deque[list[str]]]] = {}  # each with the keys of its unanswered rows
    writer, started = csv.writer(sys.stdout, lineterminator="\n"), False

    def cell(cells: Cells, name: str) -> str:
        if (found := find(name, tuple(cells))) is None:
            raise UndertowError(f"There is no column {name!r}. The header has {', '.join(map(repr, cells))}.")
        return cells[found]

    def write(answer: Any, waiting: deque[list[str]]) -> None:
        nonlocal started
        table = {} if answer is None else answer.columns()
        if table and not started:
            started = writer.writerow(map(as_text, [*keys, *table])) > 0
        for row in zip(*(column.tolist() for column in table.values()), strict=True):
            writer.writerow([*map(as_text, waiting.popleft()), *row])
        sys.stdout.flush()

    for line, cells in _rows("\t" if separator == "tab" else separator):
        with naming(f"Line {line}"):
            marks = [cell(cells, name) for name in keys]
            if (sequence := marks[0] if by else "") not in streams:
                streams[sequence] = call(loaded, "stream", lag=lag, method=method), deque()
            key_columns = {find(name, tuple(cells)) for name in keys}
            texts = {name: cell(cells, name) for name in columns or cells if name not in key_columns}
            row = {name: None if text in missing else _value(text, words) for name, text in texts.items()}
            timed = {"time": _moment(marks[-1])} if time and getattr(loaded, "continuous", False) else {}
            current, waiting = streams[sequence]
            waiting.append(marks)
            write(current.update(row, **timed), waiting)
    for current, waiting in streams.values():
        write(current.flush(), waiting)


def _rows(separator: str) -> Iterator[tuple[int, Cells]]:
    """Under one column an empty line is a missing value; under several it is no row at all."""
    reader, header = csv.reader(sys.stdin, delimiter=separator), list[str]()
    try:
        for cells in reader:
            cells = [cell.removeprefix("\ufeff").strip() for cell in cells]
            if not header:
                header = cells
                if len(set(header)) < len(header):
                    raise UndertowError(f"The header repeats a name: {header}. Make the names distinct.")
            elif len(cells) == len(header) or (len(header) == 1 and not cells):
                yield reader.line_num, dict(zip(header, cells or [""], strict=True))
            elif cells:
                raise UndertowError(
                    f"Line {reader.line_num} has {len(cells)} cells, but the header has {len(header)}. "
                    "Check the line, and --separator."
                )
    except (csv.Error, UnicodeError) as error:
        raise UndertowError(f"Line {reader.line_num + 1} is not CSV in this terminal's encoding: {error}.") from None


def _value(text: str, words: set[str]) -> Any:
    with suppress(ValueError):
        return text if text in words else float(text)
    return text


def _moment(text: str) -> Any:
    for read in (float, datetime.fromisoformat):
        with suppress(ValueError):
            return read(text)
    raise UndertowError(f"The time {text!r} is neither a number nor an ISO date such as 2024-03-01T09:30.")
