"""Where results go: a file, a pipe, or a summary on the terminal."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal, cast

from cyclopts import Group, Parameter

import undertow as ut
from undertow.cli import Output, printable, tell
from undertow.cli.inputs import Names
from undertow.errors import UndertowError
from undertow.files import check_writable, destination, local_path, naming, replacing

if TYPE_CHECKING:
    from undertow.data import Index
    from undertow.data.columns import Array

    Answer = ut.Posterior | ut.Path | ut.Sample

WRITING = Group("What to write", sort_key=0)
Extreme = Literal["largest", "lowest"] | None
_POINTED_OUT = 3
OutputFile = Annotated[
    Path | None,
    Parameter(
        alias="-o", help="Write a .csv, .tsv or .parquet file; - is CSV on standard output.", allow_leading_hyphen=True
    ),
]
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


@Parameter(name="*", group=WRITING)
@dataclass(frozen=True, kw_only=True)
class Choice:
    """Which of a result's variables and rows are written."""

    variables: Names = None
    "Write these variables, in place of the usual ones. A linear-Gaussian model also has observation and state."
    per_sequence: bool = False
    "Write one row for each sequence: its static nodes, or the --variables on its last row."

    def table(self, result: "Answer") -> "tuple[Index, dict[str, Array]]":
        names = variables_named(self.variables or (), result)
        if self.per_sequence:
            result = result.per_sequence(*names)
        return result.index, result.columns(*names)


@Parameter(name="*", group=WRITING)
@dataclass(frozen=True, kw_only=True)
class Intervals(Choice):
    """The same for a posterior, with what is written of each number."""

    level: float | None = None
    "Add each number's interval with this probability inside, such as 0.95."
    quantiles: Annotated[list[float] | None, Parameter(consume_multiple=True)] = None
    "Add each number's quantiles, such as 0.01 0.5."

    def table(self, result: "Answer") -> "tuple[Index, dict[str, Array]]":
        if self.level is not None or self.quantiles:
            assert isinstance(result, ut.Posterior)
            result = result.with_intervals(self.level, self.quantiles or ())
        return super().table(result)


DEFAULT = Intervals()


def variables_named(words: Sequence[str], result: "Answer") -> list[str]:
    """The name of a column also stands for the variable that describes it, so that one word serves every command."""

    def variable(word: str) -> str:
        holders = (name for name in result if word in (getattr(result[name], "names", None) or ()))
        return word if word in result else next(holders, word)

    return list(dict.fromkeys(map(variable, words)))


def check_output(output: Path | None, *inputs: Path | None, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
    """Refuse a bad destination before any work is done."""
    sources = [source for source in inputs if source is not None]
    if sum(str(source) == "-" for source in sources) > 1:
        raise UndertowError("Only one table can come from standard input. Name a file for the other.")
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


def save(write: Callable[[Path], object], output: Path, what: str, finished: bool) -> None:
    """An unfinished result replaces nothing: if the name is taken, it gets a free one in the same folder."""
    path, attempt = output, 0
    while not finished and str(path) != "-" and destination(path).is_file():
        attempt += 1
        path = output.with_stem(f"{output.stem}.unfinished" + (f"-{attempt}" if attempt > 1 else ""))
    write(path)
    if not finished and str(path) != "-":
        tell(f"The unfinished {what} is in {path}." + (f" {output} is unchanged." if path != output else ""))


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


def emit_result(result: "Answer", output: Path | None, what: str, choice: Choice = DEFAULT) -> None:
    """Deliver a `Posterior`, `Path` or `Sample`."""
    emit_results(iter([result]), output, what, choice)


def emit_results(
    results: Iterator["Answer"], output: Path | None, what: str, choice: Choice = DEFAULT, extreme: Extreme = None
) -> None:
    """Deliver a result that comes in blocks of rows. A terminal gets the summary of the first."""
    if output is not None or not sys.stdout.isatty():
        _write((choice.table(result)[1] for result in results), output)
        return
    result = next(results)
    title = f"{what}{' (only the first part of the data)' * (next(results, None) is not None)}: {result.index}"
    for name in ("log_likelihood", "log_probability"):
        if (value := getattr(result, name, None)) is not None:
            title += f", {name.replace('_', '-')} {value:,.3f}"
    if getattr(result, "approximate", False):
        title += " (approximate)"
    index, columns = choice.table(result)
    emit(columns, None, title, keys := len(index.columns()))
    if extreme:
        _point_out(extreme, dict(list(columns.items())[keys:]), index)


def _point_out(extreme: Extreme, columns: Mapping[str, "Array"], index: "Index") -> None:
    """Say where the cells that most deserve a look are, which the ends of a long table would not show."""
    import numpy as np

    for name, column in columns.items():
        order = np.argsort(column if extreme == "lowest" else -np.abs(column))[:_POINTED_OUT]
        if rows := order[~np.isnan(column[order])].tolist():
            places = (index.where(row).removeprefix("sequence 0, " * (index.count == 1)) for row in rows)
            found = "; ".join(f"{column[row]:.2f} at {place}" for row, place in zip(rows, places, strict=True))
            print(printable(f"The {extreme} in {name}: {found}."))
