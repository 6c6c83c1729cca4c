"""Filtering and fixed-lag smoothing of rows as they arrive."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.data import Index, as_sequences
from undertow.discrete.engine.observations import Observations
from undertow.discrete.engine.run import impossible_at
from undertow.discrete.engine.sweep import Block, Problem, Sweep
from undertow.discrete.kernels.ring import LOG
from undertow.discrete.model import DiscreteModel
from undertow.errors import UndertowError
from undertow.results import Discrete, Posterior

_ONE_ROW = Index.of_lengths([1])
_LANES = np.array([[0], [0], [1], [0], [1]])
_NO_MARKS = np.empty(0, dtype=np.int64)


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
        row = self._row = Observations(_ONE_ROW)
        for name in inputs:
            if name in network.labels:
                row.codes[name] = np.full(1, -1)
            else:
                row.values[name] = np.empty((1, network.nodes[name].distribution.dims or 1))
        row.soft = {name: np.empty((1, len(network.labels[name]))) for name in soft}
        self._positions = {name: {x: at for at, x in enumerate(network.labels[name])} for name in row.codes}
        self._inputs = tuple(inputs)
        statics = [name for name in network.structure.static if name not in nodes]
        problem: Problem = model._problem(row, method, [*nodes, *statics])
        template = problem.plan.template
        floats = (lag + 2) * (2 * template.belief_size + 16 * (3 + max(template.evidence_sizes)))
        checks.fits_in_memory(f"A stream with lag {lag:,}", floats, "Use a shorter lag.")
        self._sweep = Sweep(problem, "smooth" if lag else "filter", LOG, _LANES, _NO_MARKS, np.empty)
        self._window: deque[Block] = deque(maxlen=lag + 1)
        self._spare: Block | None = None

    def update(self, row: Any) -> Posterior | None:
        """Take the next row: a value, a vector or a dict, with None or NaN for what is missing.

        Returns the posterior of the row `lag` steps ago, or None while there is no such row. A row that is
        refused leaves the stream as it was.
        """
        if not self._read_plain(row):
            self._read_any(row)
        sweep, block = self._sweep, self._spare
        sweep.age = phase = min(self.rows, sweep.template.lags)
        if block is None or block.phase != phase:
            block = sweep.allocate(0, 1)
        self._row.memo.clear()
        sweep.advance(sweep.load(block))
        term = block.scale.item(0) + block.log_likelihoods.item(0)
        if term == -math.inf:
            sweep.belief[:] = block.beliefs[0]
            raise impossible_at(f"row {self.rows} of the stream")
        self.rows += 1
        self.log_likelihood += term
        self._spare = self._window[0] if len(self._window) > self.lag else None
        self._window.append(block)
        return self._posterior(self._look_back(self.lag + 1)[-1], _ONE_ROW) if self.rows > self.lag else None

    def flush(self) -> Posterior | None:
        """The posterior of the last `lag` rows, which `update` has yet to answer for; None if there are none."""
        count = min(self.lag, self.rows)
        return (
            self._posterior(np.concatenate(self._look_back(count)[::-1]), Index.of_lengths([count]))
            if count
            else None
        )

    def _look_back(self, count: int) -> list[Floats]:
        """The answers for the last `count` rows, latest first."""
        sweep, answers = self._sweep, []
        sweep.future[:] = 0.0
        for back in range(1, count + 1):
            block = self._window[-back]
            sweep.age = block.phase
            answers.append(sweep.backward(block)[:, :1].T.copy())
        sweep.belief[:] = self._window[-1].beliefs[1]
        return answers

    def _posterior(self, probs: Floats, index: Index) -> Posterior:
        labels, variables, start = self.model._network.labels, {}, 0
        for name in self._nodes:
            variables[name] = Discrete(probs[:, start : (start := start + len(labels[name]))], labels[name])
        return Posterior(variables, index, self.log_likelihood)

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
            found = Observations(_ONE_ROW)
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
        return Stream, self._arguments, (self.rows, self.log_likelihood, self._window)

    def __setstate__(self, state: tuple[int, float, deque[Block]]) -> None:
        self.rows, self.log_likelihood, window = state
        self._window = deepcopy(window)  # a shallow copy of the stream must not share the blocks
        if window:
            self._sweep.belief[:] = window[-1].beliefs[1]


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
