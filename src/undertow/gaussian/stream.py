"""Filtering and fixed-lag smoothing of rows as they arrive."""

import math
from collections import deque
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.data import Index, as_sequences
from undertow.data.tables import one_row
from undertow.errors import UndertowError
from undertow.gaussian.engine import ALONE, NO_FLOATS, NOTHING, impossible_at, overflow_at, plan_for, workspace
from undertow.gaussian.inference import STATE, read_columns
from undertow.gaussian.kernels.layout import FILTER, SMOOTH
from undertow.gaussian.kernels.sweep import sweep
from undertow.gaussian.system import NO_CLOCK
from undertow.results import Continuous, Posterior

if TYPE_CHECKING:
    from undertow.gaussian.model import LinearGaussian

_ONE_ROW = Index.of_lengths([1])
_NO_INPUTS = np.empty((1, 0))


class Stream:
    """Takes one row at a time, in constant time and memory.

    `rows` counts the rows taken, and `log_likelihood` is theirs.
    """

    def __init__(self, model: "LinearGaussian", lag: int) -> None:
        self.model, self.lag = model, (lag := checks.count("lag", lag))
        self.rows, self.log_likelihood = 0, 0.0
        self._system, (self._states, p, m, _) = model._system, (model._sizes[axis] for axis in "npmT")
        self._plan = plan = plan_for(self._states, p, self._system.correlated)
        self._filter, self._floats = plan.settings(FILTER, self._system.start, 1, 1)
        checks.fits_in_memory(f"A stream with lag {lag:,}", (lag + 1) * self._floats, "Use a shorter lag.")
        self._timed = model.continuous or model._sizes["T"] > 0
        self._outputs, self._inputs, self._names = p, m, model.columns
        self._belief, self._time, self._term = np.zeros((1, plan.belief)), None, np.empty(1)
        self._window: deque[tuple[Any, ...]] = deque(maxlen=lag + 1)  # rows, each with the belief before it

    def update(self, row: Any, time: Any = None) -> Posterior | None:
        """Take the next row: a value, a vector or a dict, with None or NaN for what is missing.

        Returns the posterior of the row `lag` steps ago, or None while there is no such row. A row that is
        refused leaves the stream as it was. In continuous time, `time` is that of the row.
        """
        values, inputs = self._read(row)
        system, n, moves, clock = self._system, self._states, self._system.moves, NO_CLOCK
        which = clock
        if self._timed or time is not None:
            clock, time = self._clock(time)
            moves, which = system.on(clock)
        belief, mean, cov = self._belief.copy(), np.empty((1, n)), np.empty((1, n * n))
        impossible = sweep(
            self._filter, moves, system.sensors, which, values, inputs, _ONE_ROW.offsets, ALONE, belief,
            NO_FLOATS, self._term, mean, cov, NOTHING, NO_FLOATS, *workspace(self._floats, 1),
        )  # fmt: skip
        term = self._term.item()
        if not math.isfinite(term + sum(mean.tolist()[0])):
            raise (impossible_at if impossible >= 0 else overflow_at)(f"row {self.rows} of the stream")
        if self.lag:
            self._window.append((self._belief, values.copy(), inputs.copy(), clock))
        self._belief, self._time = belief, time
        self.rows += 1
        self.log_likelihood += term
        if self.rows <= self.lag:
            return None
        if self.lag:
            mean, cov = (each[:1] for each in self._smooth(self.lag + 1))
        state = Continuous(mean, cov.reshape(1, n, n), names=self.model.labels)
        return Posterior({STATE: state}, _ONE_ROW, self.log_likelihood)

    def flush(self) -> Posterior | None:
        """The posterior of the last `lag` rows, which `update` has yet to answer for; None if there are none."""
        if not (count := min(self.lag, self.rows)):
            return None
        mean, cov = self._smooth(count)
        state = Continuous(mean, cov.reshape(count, self._states, -1), names=self.model.labels)
        return Posterior({STATE: state}, Index.of_lengths([count]), self.log_likelihood)

    def _smooth(self, count: int) -> tuple[Floats, Floats]:
        beliefs, *columns = zip(*list(self._window)[-count:], strict=True)
        values, inputs, clock = map(np.concatenate, columns)
        system, mean, cov = self._system, np.empty((count, self._states)), np.empty((count, self._states**2))
        (moves, which), (settings, floats) = (system.on(clock), self._plan.settings(SMOOTH, system.start, count, 1))
        sweep(
            settings, moves, system.sensors, which, values, inputs, np.array([0, count]), ALONE, beliefs[0].copy(),
            NO_FLOATS, self._term, mean, cov, NOTHING, NO_FLOATS, *workspace(floats, count),
        )  # fmt: skip
        if not np.isfinite(mean).all():
            raise overflow_at(f"row {self.rows - 1} of the stream")
        return mean, cov

    def _read(self, row: Any) -> tuple[Floats, Floats]:
        """Plain floats go straight in; all else follows the rules for a table of one row."""
        p, m, names, inputs = self._outputs, self._inputs, self._names, self.model.inputs or ()
        if type(row) is np.ndarray and row.ndim:
            cells = row.tolist()
        elif isinstance(row, Mapping) and names and row.keys() <= {*names, *inputs}:
            row = {name: row.get(name) for name in (*names, *inputs)}
            cells = list(row.values())
        else:
            cells = row if type(row) in (list, tuple) else [row]
        if len(cells) == p + m:
            for at, cell in enumerate(cells):
                if not (isinstance(cell, float) and (math.isfinite(cell) or (cell != cell and at < p))):
                    break
            else:
                return np.array([cells[:p]]), np.array([cells[p:]]) if m else _NO_INPUTS
        if not m and (row is None or (isinstance(row, Mapping) and not row)):
            return np.full((1, p), np.nan), _NO_INPUTS
        try:
            data = as_sequences(one_row(row))
            found = read_columns(data, names, self.model.inputs, self.model._sizes)
        except UndertowError as error:
            raise UndertowError(f"Row {self.rows} of the stream: {error}") from None
        if len(data.index) != 1:
            raise UndertowError(f"update takes one row, not {len(data.index)}. Call it once for each.")
        if not names and data.names and data.width == len(data.names) == p + len(inputs):
            self._names = tuple(name for name in data.names if name not in map(data.find, inputs))  # fixes their order
        return found

    def _clock(self, time: Any) -> tuple[Any, Any]:
        if (time is not None) != self.model.continuous:
            raise UndertowError("Give each row's time= to a continuous-time model, and to no other.")
        if time is None:
            return self.model._clock(_ONE_ROW, self.rows), None
        try:
            gap = time - (time if self._time is None else self._time)
            seconds = float(gap if isinstance(gap, Real) else np.timedelta64(gap) / np.timedelta64(1, "s"))
        except (TypeError, ValueError):
            seconds = math.nan
        if not (0 < seconds < math.inf or (seconds == 0 and self._time is None)):
            raise UndertowError(
                f"Row {self.rows} of the stream has the time {time!r}. Times must be numbers or datetimes that rise."
            )
        return np.array([seconds]), time

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in ("rows", "log_likelihood", "_belief", "_time", "_names")}
        return Stream, (self.model, self.lag), state | {"_window": self._window.copy()}
