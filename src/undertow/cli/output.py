"""Where results go: a file, a pipe, or a summary on the terminal."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from undertow.errors import UndertowError
from undertow.files import local_path, naming, replacing

OutputFile = Annotated[
    Path | None,
    Parameter(
        alias="-o", help="Write a .csv, .tsv or .parquet file; - is CSV on standard output.", allow_leading_hyphen=True
    ),
]
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


def check_output(output: Path | None, *inputs: Path | None, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
    """Refuse a bad destination before any work is done."""
    if output is None or str(output) == "-":
        return
    target = local_path(output)
    with naming(output):
        if target.exists() and any(_is_input(target, source) for source in inputs if source):
            raise UndertowError("It is an input, and would be overwritten. Choose another name.")
        if target.suffix.lower() not in suffixes:
            raise UndertowError(f"The name must end in one of {', '.join(suffixes)}.")
        if not target.parent.is_dir():
            raise UndertowError("Its folder does not exist.")


def _is_input(target: Path, source: Path) -> bool:
    file = Path("/dev/stdin") if str(source) == "-" else local_path(source)
    return file.exists() and file.samefile(target)


def emit(columns: Mapping[str, Any], output: Path | None, title: str, keys: int = 0) -> None:
    """Deliver a table whose first `keys` columns are ids and times. Only a terminal gets the `title`."""
    if output is None and sys.stdout.isatty():
        from undertow.cli.summary import show

        show(columns, title, keys)
    else:
        _write([columns], output)


def _write(blocks: Iterable[Mapping[str, Any]], output: Path | None) -> None:
    from undertow.io.export import write_table

    if output is None or str(output) == "-":
        with naming("Standard output"):
            write_table(blocks, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    else:
        with replacing(output) as draft, draft.open("wb") as stream:
            write_table(blocks, stream, output.suffix.lower())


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
