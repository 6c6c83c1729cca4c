"""`fit --each`: a fit for each sequence, and the tables that come of them."""

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

import undertow as ut
from undertow.cli import printable, reworded, tell
from undertow.cli.inputs import InputsFile, Reading, input_columns
from undertow.cli.output import Intervals, check_output, emit, emit_result, save
from undertow.errors import UndertowError
from undertow.files import destination

if TYPE_CHECKING:
    from undertow.core.model import Model
    from undertow.data import Sequences

TableFile = Annotated[Path | None, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", group=Group("A fit for each sequence", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Each(Intervals):
    """Whether each sequence gets a model of its own, and what is written of those."""

    each: bool = False
    "Fit each sequence of --by alone. The result, which -o writes, is then a table of statuses and estimates."
    forecast: TableFile = None
    "Also write each sequence's forecast to this .csv, .tsv or .parquet file."
    steps: Annotated[int | None, Parameter(alias="-n")] = None
    "How far that forecast looks ahead."
    inputs: InputsFile = None
    smooth: TableFile = None
    "Also write each sequence's smoothed states to this file."

    def check(self, output: Path | None, reading: Reading, *sources: Path | None, **unusable: object) -> None:
        """Refuse a mistake in the options before any work is done. `unusable` are those that need a single fit."""
        given = [each.name for each in fields(self) if getattr(self, each.name) is not each.default]
        for name in given:
            if not self.each:
                raise UndertowError(f"--{name.replace('_', '-')} applies only with --each.")
            if name in ("steps", "inputs") and not self.forecast:
                raise UndertowError(f"--{name} applies only with --forecast, which names the file for the forecasts.")
            if name != "each" and not (self.forecast or self.smooth):
                raise UndertowError(f"--{name.replace('_', '-')} applies only with --forecast or --smooth.")
        if not self.each:
            return
        for name in filter(unusable.get, unusable):
            raise UndertowError(f"--{name} does not apply with --each. Leave it out.")
        if not reading.by:
            raise UndertowError("--each needs --by, the column that tells the sequences apart.")
        if self.forecast and (self.steps or 0) < 1:
            raise UndertowError("--forecast needs --steps, the number of rows to look ahead: 1 or more.")
        if not all(0 < share < 1 for share in [*(self.quantiles or ()), 0.5 if self.level is None else self.level]):
            raise UndertowError("--level and --quantiles take probabilities between 0 and 1, such as 0.95.")
        outputs = [path for path in (output, self.forecast, self.smooth) if path]
        for path in (output, self.forecast, self.smooth):
            check_output(path, *sources, self.inputs)
        if len({path if str(path) == "-" else destination(path) for path in outputs}) < len(outputs):
            raise UndertowError("-o, --forecast and --smooth must be different files.")

    def run(
        self,
        subject: "Model | Callable[..., ut.Fit]",
        data: "Sequences",
        options: Mapping[str, object],
        output: Path | None,
        reading: Reading,
    ) -> None:
        """Fit, and write the estimates before the other tables, so that a refused forecast does not cost them."""
        import numpy as np

        from undertow.cli.new_rows import inputs_after

        takes_inputs = input_columns(subject) or options.get("covariates") or options.get("inputs")
        if self.forecast and takes_inputs and not self.inputs:
            raise UndertowError("The model has covariates, so --forecast needs --inputs with their new rows.")
        fits = ut.fit_each(subject, data, client=None, progress=None, **options)
        finished, columns, report = not fits.interrupted, fits.columns(), reworded(repr(fits))
        heading, messages = columns.popitem()
        if output is not None or not sys.stdout.isatty():  # on a terminal, the report gives the messages
            columns[heading] = np.array([reworded(text) if text else None for text in messages.tolist()], object)
        write = partial(emit, columns, title="Estimates", keys=len(data.index.keys()))
        if output is not None:
            save(write, output, "table", finished)
        elif "-" not in (str(self.forecast), str(self.smooth)):
            write(None)
        sys.stdout.flush()
        if sys.stdout.isatty():
            print(*map(printable, report.split("\n")), sep="\n")
        elif any(messages):
            tell(report)
        if not finished:
            raise KeyboardInterrupt
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tell(reworded(str(message)))
            if self.smooth:
                emit_result(fits.smooth(), self.smooth, "Smoothed", self)
            if self.forecast and self.steps:
                inputs = inputs_after(self.inputs, reading, fits[next(iter(fits))].model) if self.inputs else None
                emit_result(fits.forecast(self.steps, inputs=inputs), self.forecast, "Forecast", self)


ALL_TOGETHER = Each()
