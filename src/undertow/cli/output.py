"""Where results go: a file, a pipe, or a summary on the terminal."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, cast

from cyclopts import Parameter

from undertow.cli import Output
from undertow.errors import UndertowError
from undertow.files import check_writable, destination, local_path, naming, replacing

OutputFile = Annotated[
    Path | None,
    Parameter(
        alias="-o", help="Write a .csv, .tsv or .parquet file; - is CSV on standard output.", allow_leading_hyphen=True
    ),
]
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


def check_output(output: Path | None, *inputs: Path | None, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
    """Refuse a bad destination before any work is done."""
    sources = [source for source in inputs if source is not None]
    with suppress(OSError):  # standard output need not be a file
        if any(_is_input(os.fstat(sys.stdout.fileno()), source) for source in sources):
            raise UndertowError("Standard output goes to one of the inputs. Send it to another file.")
    if output is None or str(output) == "-":
        return
    with naming(output):
        target = destination(output)
        if target.exists() and any(_is_input(target.stat(), source) for source in sources):
            raise UndertowError("It is an input, and would be overwritten. Choose another name.")
        if output.suffix.lower() not in suffixes:
            raise UndertowError(f"The name must end in one of {', '.join(suffixes)}.")
    check_writable(output)


def _is_input(target: os.stat_result, source: Path) -> bool:
    """Files are compared, not names. A terminal or pipe may well be both input and output."""
    try:
        given = os.fstat(sys.stdin.fileno()) if str(source) == "-" else local_path(source).stat()
    except OSError:  # reading it will say what is wrong
        return False
    return stat.S_ISREG(target.st_mode) and os.path.samestat(given, target)


def emit(columns: Mapping[str, Any], output: Path | None, title: str, keys: int = 0) -> None:
    """Deliver a table whose first `keys` columns are ids and times. Only a terminal gets the `title`."""
    if output is None and sys.stdout.isatty():
        from undertow.cli.summary import show

        show(columns, title, keys)
    else:
        _write([columns], output)


def _write(blocks: Iterable[Mapping[str, Any]], output: Path | None) -> None:
    from undertow.tables.export import write_table

    if output is None or str(output) == "-":
        write_table(blocks, sys.stdout.buffer)
    else:
        with replacing(output) as draft, draft.open("wb") as stream:
            write_table(blocks, cast(BinaryIO, Output(stream, str(output))), output.suffix.lower())


def emit_result(result: Any, output: Path | None, what: str) -> None:
    """Deliver a `Posterior`, `Path` or `Sample`."""
    title = f"{what}: {result.index}"
    for name in ("log_likelihood", "log_probability"):
        if (value := getattr(result, name, None)) is not None:
            title += f", {name.replace('_', '-')} {value:,.3f}"
    if getattr(result, "approximate", False):
        title += " (approximate)"
    emit(result.columns(), output, title, keys=len(result.index.columns()))


def emit_results(results: Iterator[Any], output: Path | None, what: str) -> None:
    """Deliver a result that comes in blocks of rows. A terminal gets the summary of the first."""
    if output is None and sys.stdout.isatty():
        first = next(results)
        emit_result(first, None, what + " (only the first part of the data)" * (next(results, None) is not None))
    else:
        _write((result.columns() for result in results), output)
