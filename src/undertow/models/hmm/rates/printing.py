"""The rates and hazard ratios of each jump, with intervals if a fit has given standard errors."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from undertow.data.covariates import unlagged
from undertow.models.hmm.rates.law import Rates
from undertow.results.estimates import FIXED, UNDECIDED, Estimate
from undertow.results.report import MOST_ROWS, Column, Table, number, tabulate

_Z = 1.959964  # standard errors to each side, for 95%
_VAGUE = 1.0  # standard errors of the log rates that show covariates of 0 to lie far outside the data


def tables(law: Rates, labels: Sequence[Hashable], fitted: Mapping[str, Estimate]) -> list[Table]:
    sources, targets = (each[:MOST_ROWS] for each in np.nonzero(law.jumps))
    rates = fitted.get("generator", Estimate(law.jumps))
    if not len(sources) or (rates.errors is None and law.coefficients is None):
        return []
    jumps = [(labels[i], labels[j]) for i, j in zip(sources, targets, strict=True)]
    with_intervals, found = "" if rates.errors is None else ", with 95% intervals", []

    def column(heading: str, logs: Estimate, *at: int) -> Column:
        cells = [(*jump, *at) for jump in zip(sources, targets, strict=True)]
        return Column(heading, [_cell(logs.values[x], None if logs.errors is None else logs.errors[x]) for x in cells])

    with np.errstate(all="ignore"):
        logs = Estimate(np.log(rates.values), None if rates.errors is None else rates.errors / rates.values)
    title = f"rates per {law.unit or 'unit of time'}" + " where every covariate is 0" * bool(law.inputs)
    if not law.inputs or logs.errors is None or np.median(logs.errors[sources, targets]) < _VAGUE:
        found.append(tabulate(title + with_intervals, ["from", "to"], jumps, [column("rate", logs)], 12))
    if law.coefficients is not None:
        effects = fitted.get("coefficients", Estimate(law.coefficients))
        columns = [column(name, effects, at) for at, name in enumerate(unlagged(law.inputs))]
        found.insert(0, tabulate(f"hazard ratios{with_intervals}", ["from", "to"], jumps, columns, 12))
    return found


def _cell(log: float, error: float | None) -> str:
    """A positive number, from its log and the standard error of that."""
    value, low, high = (
        number(math.exp(min(log + step, 700)), 3) for step in (0, -_Z * (error or 0), _Z * (error or 0))
    )
    if error is None:
        return value
    return f"{value} ({FIXED if error == 0 else UNDECIDED if math.isnan(error) else f'{low} to {high}'})"
