"""Filtering and fixed-lag smoothing of rows as they arrive."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from undertow import checks
from undertow.data import Index, as_sequences
from undertow.discrete.engine.answers import Answers
from undertow.discrete.engine.observations import Observations
from undertow.discrete.engine.run import Outcome, Problem, Start, impossible_at, run
from undertow.discrete.kernels.ring import LOG
from undertow.discrete.model import DiscreteModel
from undertow.errors import ImpossibleEvidence, UndertowError
from undertow.results import Discrete, Posterior


class Stream:
    """Takes one row at a time, in constant time and memory. It works in logs, so nothing can underflow.

    `rows` counts the rows taken, and `log_likelihood` is theirs.
    """

    def __init__(
        self,
        model: DiscreteModel,
        lag: int,
        nodes: Sequence[str],
        inputs: Sequence[str],
        soft: Sequence[str],
        method: str,
    ) -> None:
        self.model, self.lag, self._nodes = model, checks.count("lag", lag), tuple(nodes)
        self._arguments = (model, lag, nodes, inputs, soft, method)
        self.rows, self.log_likelihood = 0, 0.0
        network = model._network
        # One plan serves every row, because it takes each input for sometimes missing.
        row = self._row = Observations(_index(1))
        for name in inputs:
            if name in network.labels:
                row.codes[name] = np.full(1, -1)
            else:
                row.values[name] = np.empty((1, network.nodes[name].distribution.dims or 1))
        row.soft = {name: np.empty((1, len(network.labels[name]))) for name in soft}
        self._positions = {name: {x: at for at, x in enumerate(network.labels[name])} for name in row.codes}
        self._inputs = tuple(inputs)
        row.partial = frozenset(name for name, values in row.values.items() if values.size > 1)
        self._problem: Problem = model._problem(row, method, nodes)
        self._cells = [*row.codes.values(), *row.values.values(), *row.soft.values()]
        checks.fits_in_memory(
            f"A stream with lag {lag:,}", (lag + 1) * sum(c.size for c in self._cells), "Use a shorter lag."
        )
        # The rows that `update` has yet to answer for, and the belief and the log-likelihood before them.
        self._pending = [cells[:0].copy() for cells in self._cells]
        self._belief, self._settled = np.zeros((1, self._problem.plan.template.belief_size)), 0.0

    def update(self, row: Any) -> Posterior | None:
        """Take the next row: a value, a vector or a dict, with None or NaN for what is missing.

        Returns the posterior of the row `lag` steps ago, or None while there is no such row. A row that is
        refused leaves the stream as it was.
        """
        if not self._read_plain(row):
            self._read_any(row)
        window = [np.concatenate(parts) for parts in zip(self._pending, self._cells, strict=True)]
        try:
            answers, outcome = self._smooth(window)
        except ImpossibleEvidence:
            raise impossible_at(f"row {self.rows} of the stream") from None
        self.log_likelihood = self._settled + outcome.log_likelihoods.item()
        if full := self.rows >= self.lag:
            outcome = self._smooth([column[:1] for column in window])[1] if self.lag else outcome
            self._belief, self._settled = outcome.last, self._settled + outcome.log_likelihoods.item()
        self._pending = [column[full:] for column in window]
        self.rows += 1
        return self._posterior(answers, 1) if full else None

    def flush(self) -> Posterior | None:
        """The posterior of the last `lag` rows, which `update` has yet to answer for; None if there are none."""
        count = min(self.lag, self.rows)
        return self._posterior(self._smooth(self._pending)[0], count) if count else None

    def _smooth(self, columns: list[Any]) -> tuple[Answers, Outcome]:
        window, remaining = Observations(_index(len(columns[0]))), iter(columns)
        for kind in ("codes", "values", "soft"):
            getattr(window, kind).update(zip(getattr(self._row, kind), remaining, strict=False))
        problem = Problem(self._problem.tables, self._problem.plan, window)
        answers, age = Answers(problem), min(max(self.rows - self.lag, 0), problem.plan.template.lags)
        return answers, run(
            problem, "smooth", answers.tables.values(), LOG, start=Start(self._belief, age), last=True
        )

    def _posterior(self, answers: Answers, rows: int) -> Posterior:
        labels = self.model._network.labels
        variables = {name: Discrete(answers.marginal(name)[:rows], labels[name]) for name in self._nodes}
        return Posterior(variables, _index(rows), self.log_likelihood)

    def _read_plain(self, row: Any) -> bool:
        """The quick way in, for exact labels and plain numbers under the nodes' own names."""
        if type(row) is not dict:
            row = {self._inputs[0]: row} if len(self._inputs) == 1 else {}
        if tuple(row) != self._inputs or self._row.soft:
            return False
        for name, value in row.items():
            if name in self._positions:
                if not isinstance(value, str | int | np.integer) or value not in self._positions[name]:
                    return False
                self._row.codes[name][0] = self._positions[name][value]
                continue
            cells, node = self._row.values[name], self.model._network.nodes[name]
            if isinstance(value, np.ndarray) and value.dtype == np.float64 and value.shape == cells.shape[1:]:
                size = abs(sum(value.tolist()))
            elif isinstance(value, float | int | np.integer) and cells.size == 1:
                size = abs(value)
            else:
                return False
            if not size < 1e300 or np.ma.isMaskedArray(value):
                return False
            cells[0] = value
            if any(law.invalid(cells) is not None for law in (node.distribution, *node.initials)):
                return False
        return True

    def _read_any(self, row: Any) -> None:
        """The same rules as for a table, applied to a table of one row."""
        if row is None or (isinstance(row, Mapping) and not row):
            found = Observations(_index(1))
        else:
            try:
                found = self.model._observe(as_sequences(_table_of(row)))[1]
            except UndertowError as error:
                raise UndertowError(f"Row {self.rows} of the stream: {error}") from None
        if len(found.index) != 1:
            raise UndertowError(f"update takes one row, not {len(found.index)}. Call it once for each.")
        for kind, blank in (("codes", -1), ("values", np.nan), ("soft", np.nan)):
            cells, given = getattr(self._row, kind), getattr(found, kind)
            if unplanned := given.keys() - cells.keys():
                raise UndertowError(f"To give a stream soft evidence, open it with soft={sorted(unplanned)}.")
            for name in cells:
                cells[name][:] = given.get(name, blank)

    def __reduce__(self) -> tuple[Any, ...]:
        state = ("rows", "log_likelihood", "_pending", "_belief", "_settled")
        return Stream, self._arguments, {name: getattr(self, name) for name in state}


@lru_cache(maxsize=64)
def _index(rows: int) -> Index:
    return Index.of_lengths([rows])


def _table_of(row: Any) -> Any:
    if isinstance(row, Mapping) or (hasattr(row, "to_dict") and not hasattr(row, "columns")):
        return {name: _table_of(value) for name, value in row.items()}
    if hasattr(row, "columns"):
        return row
    return (
        np.ma.array(row, dtype=None if isinstance(row, np.ndarray) else object)[None]
        if np.iterable(row) and not isinstance(row, str)
        else [row]
    )
