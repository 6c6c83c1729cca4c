"""What `fit_each` returns."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.core.batch import Batch, Single
from undertow.core.new_rows import inputs_by_sequence
from undertow.data import Data, Index, Sequences
from undertow.data.columns import Array, Column, decode, from_list, plain
from undertow.data.index import unused_name
from undertow.data.names import listing
from undertow.errors import TooLarge, UndertowError
from undertow.learning import Fit
from undertow.learning.stop_reason import StopReason
from undertow.results import Posterior
from undertow.results.joining import joined
from undertow.results.report import Report, Table

FAILED, NOT_REACHED = "failed", "not_reached"
_SOUND = (StopReason.CONVERGED, StopReason.NOTHING_FREE)
_NOT_REACHED = "Ctrl-C came before this series was fitted."


class Part(NamedTuple):
    """Some series, by their positions in the panel, and their fits; or one series, and why it has none."""

    positions: Ints
    batch: Batch | None
    failure: str = ""


class NoFit(UndertowError, KeyError):
    """There is no such series, or it has no fit."""

    __str__ = UndertowError.__str__


def ids_of(panel: Sequences) -> list[Hashable]:
    """What each series is asked for by."""
    ids: list[Hashable] = list(map(plain, range(panel.index.count) if panel.index.ids is None else panel.index.ids))
    if len(set(ids)) < len(ids):
        raise UndertowError(f"Several series have the id {Counter(ids).most_common(1)[0][0]!r}. Give each its own.")
    return ids


class Fits(Mapping[Hashable, Fit]):
    """The `Fit` of each series by its id, or by its position if the series have no ids.

    A loop over it leaves out the series that have no fit. Its tables and posteriors hold every series, in order.

    Attributes
    ----------
    failures : dict
        For each series that has no fit, the reason.
    interrupted : bool
        Whether Ctrl-C ended the work.

    Examples
    --------
    >>> sales = {"shop": [*"aaaaaabbbbbb"], "sold": [3, 2, 4, 4, 5, 6, 9, 7, 8, 5, 6, 4]}
    >>> fits = ut.fit_each(ut.local_level(), ut.Sequences(sales, by="shop"))
    >>> fits["b"].converged, fits.forecast(3).index
    (True, 6 rows in 2 sequences)
    """

    __eq__ = object.__eq__  # a Mapping would build every fit to compare them
    __hash__ = object.__hash__

    def __init__(self, panel: Sequences, parts: Sequence[Part]) -> None:
        self._panel, self._ids = panel, ids_of(panel)
        ordered = sorted(parts, key=lambda part: part.positions[0])
        self._batches = [(part.positions, part.batch) for part in ordered if part.batch is not None]
        self._statuses, self._messages = [NOT_REACHED] * len(self._ids), [_NOT_REACHED] * len(self._ids)
        self._places: dict[Hashable, tuple[Batch, int]] = {}
        for positions, batch, failure in ordered:
            if batch is None:
                self._statuses[positions[0]], self._messages[positions[0]] = FAILED, failure
                continue
            for at, (position, reason) in enumerate(zip(positions.tolist(), batch.stop_reasons, strict=True)):
                self._places[self._ids[position]] = batch, at
                self._statuses[position] = reason.name.lower()
                self._messages[position] = "" if reason in _SOUND else reason.value
        self.failures = {key: self._messages[at] for at, key in enumerate(self._ids) if key not in self._places}
        self.interrupted = not {NOT_REACHED, StopReason.INTERRUPTED.name.lower()}.isdisjoint(self._statuses)

    def __getitem__(self, key: Hashable) -> Fit:
        if key in self.failures:
            raise NoFit(f"Series {key!r} has no fit. {self.failures[key]}")
        if key not in self._places:
            raise NoFit(f"There is no series {key!r}; the ids are {listing(self._ids)}.")
        batch, at = self._places[key]
        return batch.fit(at)

    def __iter__(self) -> Iterator[Hashable]:
        return (key for key in self._ids if key in self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def _table(self) -> dict[str, Column]:
        count = len(self._ids)
        log_likelihoods, parameters = np.full(count, np.nan), dict[str, Floats]()
        for positions, batch in self._batches:
            log_likelihoods[positions] = batch.log_likelihoods
            for name, values in batch.parameters().items():
                if name not in parameters:
                    parameters[name] = np.full(count, np.nan)
                parameters[name][positions] = values
        table: dict[str, Column] = dict(self._panel.index.keys())
        first = [("status", from_list(self._statuses)), ("log_likelihood", log_likelihoods)]
        for heading, column in (*first, *parameters.items(), ("message", from_list(self._messages))):
            table[unused_name(heading, table)] = column
        return table

    def columns(self) -> dict[str, Array]:
        """1-D arrays with an entry for each series: its id, status, log-likelihood, free parameters and any message."""
        return {heading: decode(column) for heading, column in self._table().items()}

    def to_frame(self) -> Any:
        """The same columns as a data frame of the kind that the data came in."""
        from undertow.data.frames import to_frame

        return to_frame(Index(np.array([0, len(self._ids)]), backend=self._panel.index.backend), self._table())

    def smooth(self) -> Posterior:
        """The hidden variables on each row of each series, under its own model. A series without a fit has NaN."""
        return self._joined(lambda positions, batch: batch.smooth(), None)

    def forecast(self, steps: int, *, inputs: Data | None = None) -> Posterior:
        """The rows after each series, under its own model. A series without a fit has NaN.

        Parameters
        ----------
        steps : int
        inputs : table of shape (steps, inputs) or (series * steps, inputs)
            Those of the new rows, if the models have inputs. If it has the panel's column of ids, rows match by id.
        """
        steps = checks.count("steps", steps, 1)
        checks.fits_in_memory(f"A forecast of {steps:,} steps", 16 * steps * len(self._ids), "Ask for fewer.")
        if inputs is not None and not any(batch.takes_inputs for _, batch in self._batches):
            raise UndertowError("The models have no inputs. Leave out inputs=.")
        if inputs is None and any(batch.takes_inputs for _, batch in self._batches):
            raise UndertowError(f"Give inputs= for the new rows, as {steps} row(s) for each series.")
        inputs_of = None if inputs is None else inputs_by_sequence(self._panel.index, inputs, steps)

        def forecast(positions: Ints, batch: Batch) -> Posterior:
            return batch.forecast(steps, inputs_of(positions) if inputs_of and batch.takes_inputs else None)

        return self._joined(forecast, steps)

    def _answers(self, verb: Callable[[Ints, Batch], Posterior]) -> list[tuple[Ints, Posterior]]:
        """Those of the series that can give one. If none can, the mistake is in the call."""
        waiting, answers, errors = list(self._batches), [], {}
        for positions, batch in waiting:  # grows, as a batch that is refused is taken apart
            try:
                answers.append((positions, verb(positions, batch)))
            except TooLarge:
                raise
            except UndertowError as error:
                if len(positions) > 1:
                    waiting += [(positions[at : at + 1], Single(batch.fit(at))) for at in range(len(positions))]
                else:
                    errors[self._ids[positions[0]]] = error
        first = next(iter(errors.values()), UndertowError("No series has a fit. Let fit_each run for longer."))
        if not answers:
            raise first
        if errors:
            warnings.warn(f"Series {listing(errors)} could give only NaN. The first: {first}", stacklevel=4)
        return answers

    def _joined(self, verb: Callable[[Ints, Batch], Posterior], steps: int | None) -> Posterior:
        pieces = self._answers(verb)
        lacking = np.setdiff1d(np.arange(len(self._ids)), np.concatenate([positions for positions, _ in pieces]))
        if len(lacking):
            rest = self._panel.select(lacking)
            rest = rest._with_rows(rest.index, np.full(len(rest.index), -1))  # their cells may not even be numbers
            index = rest.index if steps is None else replace(rest.index, times=None).future(steps)
            pieces.append((lacking, Posterior({}, index, np.zeros(index.count), data=rest)))
        if steps is not None:
            _lend_step([piece for _, piece in pieces], steps)
        return joined(pieces, self._panel.index)

    def _report(self) -> Report:
        rows, notes = [["status", "series", "first"]], []
        for status, count in Counter(self._statuses).most_common():
            first = self._statuses.index(status)
            rows.append([status, f"{count:,}", repr(self._ids[first])])
            if self._messages[first]:
                notes.append(f"{self._ids[first]!r}: {self._messages[first]}")
        title = f"Fits of {len(self):,} of {len(self._ids):,} series"
        return Report.of([Table(rows, title), *["\n".join(notes)] * bool(notes)])

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def _lend_step(forecasts: Sequence[Posterior], steps: int) -> None:
    """A series of one row, or one without a fit, is dated by the step of the others."""
    step = next((each.index.step for each in forecasts if each.index.times is not None), None)
    for each in forecasts if step is not None else ():
        if each.index.times is None and each.data is not None and (not each or len(each.data.index) == 1):
            each.index = replace(each.data.index, step=step).future(steps)
