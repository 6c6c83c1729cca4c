"""The verbs of a `LatentForce`: from the caller's rows to a method's grid of times, and back."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.compiled.threads import one_blas_thread
from undertow.core import engine as core
from undertow.core.columns import OBSERVATION, Bound
from undertow.core.engine import Pass
from undertow.data import Index, Sequences
from undertow.errors import UndertowError
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother
from undertow.models.latent_force.laplace.joint import JointSmoother
from undertow.models.latent_force.laplace.layout import engine_for, fits_jointly, grid
from undertow.models.latent_force.laplace.search import search
from undertow.models.latent_force.ode import simulation
from undertow.models.latent_force.ode.problem import MOST_STRAIN, Moments, Problem, System
from undertow.results import Continuous, Sample
from undertow.results.marginals import headings

if TYPE_CHECKING:
    from undertow.models.latent_force.model import LatentForce

Columns = tuple[str | None, ...] | None
_BY_ROW = {"layers": 1, "weights": 0, "window": 0}  # diagnostics, and the first of their axes (N, S)


class Rows(NamedTuple):
    """The data as numbers."""

    data: Sequences
    times: Floats
    values: Floats
    names: Columns

    def problem(self, extra: Floats | None = None) -> Problem:
        """All sequences on the union of their times. `extra` holds more times, at which all states are wanted."""
        times, index = self.times, self.data.index
        spans = np.stack([times[index.offsets[:-1]], times[index.offsets[1:] - 1]], axis=1)
        if extra is not None:
            spans = np.stack([spans[:, 0].clip(max=extra.min()), spans[:, 1].clip(min=extra.max())], axis=1)
        nodes = np.unique(times if extra is None else np.concatenate([times, extra]))
        shape = len(nodes), index.count, self.values.shape[1]
        checks.fits_in_memory("Merging the sequences' times", math.prod(shape), "Use fewer sequences at once.")
        merged = np.full(shape, np.nan)
        merged[_places(nodes, times, index)] = self.values
        return Problem(nodes, merged, spans)

    def at(self, times: Any) -> Index:
        """The index of every sequence at `times`."""
        index, asked = self.data.index, _timed("at", times, 1)
        assert asked.times is not None
        kinds = [each.dtype.kind.replace("i", "f") for each in (asked.times, self.clock(index))]
        if kinds[0] != kinds[1] or (asked.zone is None) != (index.zone is None):
            raise UndertowError("at must be like the data's times: numbers, or dates with or without a zone.")
        offsets = np.arange(index.count + 1) * len(asked)
        return replace(index, offsets=offsets, times=np.tile(asked.times, index.count), row_labels=None)

    def clock(self, index: Index) -> Any:
        """An index's times; without any, its row numbers."""
        return index.elapsed().astype(np.int64) if index.times is None else index.times

    def elapsed(self, index: Index) -> Floats:
        """The times of another index, on the scale of `self.times`."""
        if index is self.data.index:
            return self.times
        times = self.clock(index)
        return self.data.index.seconds(times) if times.dtype.kind in "Mm" else np.asarray(times, np.float64)


def _places(nodes: Floats, times: Floats, index: Index) -> tuple[Ints, Ints]:
    """The node and the sequence of each row."""
    return nodes.searchsorted(times), np.repeat(np.arange(index.count), index.lengths)


def _timed(name: str, times: Any, count: int) -> Index:
    """The index of `count` sequences that share some times."""
    shape = checks.as_array(name, times).shape
    times = times if shape else np.atleast_1d(times)
    if len(shape) > 1 or not len(times):
        raise UndertowError(f"{name} must be a list of one or more times.")
    return Sequences(np.zeros((count, len(times), 1)), time=times).index


@dataclass
class ForceEngine(core.Engine[Rows]):
    """The options after `method` belong to `smooth`, and the last three to a simulation."""

    model: "LatentForce"
    method: str = "smoother"
    at: ArrayLike | None = None
    order: int | None = None
    windows: int | None = None
    times: ArrayLike | None = None
    start: Floats | None = None
    forces: Sequence[Callable[[Floats], ArrayLike]] | None = None
    approximate = True

    def read(self, bound: Bound) -> Rows:
        data, size, columns = bound.data, self.model.basis.shape[1], self.model.columns
        values, keys = bound.numbers(self.model._roles(data)[0]), bound.columns[OBSERVATION]
        if values.shape[1] < size:
            values, given = np.full((len(values), size), np.nan), values
            values[:, [name is not None for name in columns or ()]] = given
        if columns is None and data.names and len(keys) == size and list(keys) != list(headings(OBSERVATION, size)):
            columns = tuple(map(str, keys))
        largest = np.fmax.reduce(np.abs(values), axis=None)
        if largest > 1e100 or 0 < largest < 1e-100:
            raise UndertowError(f"The largest value is {largest:g}. Use units that put it within 1e±100.")
        return Rows(data, data.index.elapsed(), values, columns)

    @np.errstate(all="ignore")
    def score(self, data: Rows, per_sequence: bool) -> Floats:
        smoother, found, _ = _search(data.problem(), self.model._system)
        return np.asarray(smoother.evidence_by_sequence(found.path) if per_sequence else smoother.evidence(found.path))

    def smooth(self, data: Rows) -> Pass:
        return self._posterior(data, data.data.index if self.at is None else data.at(self.at))

    def forecast(self, past: Bound, future: Bound) -> Pass:
        return self._posterior(self.read(past), _numbered(future), observe=True)

    @np.errstate(all="ignore")
    def draw(self, data: Rows, draws: int, rng: np.random.Generator) -> Sample:
        """From the Laplace posterior."""
        index, forces = data.data.index, len(self.model.kernels)
        checks.fits_in_memory("These draws", 4 * draws * data.values.size, "Ask for fewer draws.")
        smoother, found, _ = _search(data.problem(), self.model._system)
        place, paths = _places(smoother.problem.times, data.times, index), smoother.draws(found.path, draws, rng)
        drawn = np.array([np.hstack([path.forces[place[0]], path.states[place]]) for path in paths])
        table = np.vstack([part.reshape(-1, drawn.shape[2]) for part in np.split(drawn, index.offsets[1:-1], axis=1)])
        return Sample({"force": table[:, :forces], "state": table[:, forces:]}, index.repeat(draws), observed=())

    @np.errstate(all="ignore")
    def futures(self, past: Bound, future: Bound, draws: int, rng: np.random.Generator) -> Sample:
        data, system = self.read(past), self.model._system
        if np.ptp(ends := data.times[past.index.offsets[1:] - 1]):
            raise UndertowError(
                "The sequences share their forces, so their futures must begin together. End them all at one time, "
                "with blank rows if need be."
            )
        smoother, found, _ = _search(problem := data.problem(), system)
        lags = data.elapsed(index := _numbered(future))[: index.offsets[1]] - ends[0]
        end, tolerance = smoother.posterior(found.path)[2][-1], problem.tolerance(system)
        return simulation.futures(system, end, lags, tolerance, index.repeat(draws), rng, data.names)

    def simulate(self, rows: Bound, draws: int, rng: np.random.Generator) -> Sample:
        starts, size = self.start, self.model.basis.shape[1]
        count = draws if starts is None else len(starts)
        checks.fits_in_memory("This sample", 8 * count * len(rows.index) * size, "Ask for fewer rows.")
        if starts is None:
            starts = rng.standard_normal((draws, size))
            starts /= np.linalg.norm(starts, axis=1, keepdims=True)
        index = _timed("times", rows.ages() if self.times is None else self.times, count)
        return simulation.sample(self.model._system, index, starts, self.forces, rng, self.model.columns)

    @np.errstate(all="ignore")
    def _posterior(self, rows: Rows, index: Index, observe: bool = False) -> Pass:
        """The posterior on the rows of `index`; with `observe`, that of their observations too."""
        wanted, system = rows.elapsed(index), self.model._system
        solve = self._by_smoother if self.method == "smoother" else self._by_classical
        nodes, moments, log_likelihood, diagnostics = solve(rows, wanted)
        place = _places(nodes, wanted, index)
        distinct, first = np.unique(place[0], return_index=True)
        mean, cov, names = (moments.states[place], moments.state_cov[place], headings("state", system.basis.shape[1]))
        variables = {
            "force": Continuous(moments.forces[distinct], moments.force_cov[distinct]),
            "state": Continuous(mean, cov, names=[a or b for a, b in zip(rows.names or names, names, strict=True)]),
        }
        if observe:
            variables["observation"] = Continuous(mean, cov + system.noise**2 * np.eye(len(names)))
        for name in _BY_ROW.keys() & diagnostics.keys():
            diagnostics[name] = diagnostics[name][(*[slice(None)] * _BY_ROW[name], *place)]
        indexes = {}
        if index.count > 1:  # a frame lines the shared forces up with each sequence by time
            index = index if index.times is not None else replace(index, times=rows.clock(index))
            offsets = np.array([0, len(first)])
            indexes["force"] = replace(
                index, offsets=offsets, times=rows.clock(index)[first], ids=None, by=None, row_labels=None
            )
        return Pass(variables, log_likelihood, diagnostics=diagnostics, index=index, indexes=indexes)

    def _by_smoother(self, rows: Rows, wanted: Floats) -> tuple[Floats, Moments, float, dict[str, Any]]:
        """The nodes, the moments on them, the evidence and the diagnostics."""
        system, first, last = self.model._system, rows.times.min(), rows.times.max()
        problem = rows.problem(None if wanted is rows.times else wanted.clip(first, last))
        engine, found, diagnostics = _search(problem, system)
        log_likelihood, within, ends = engine.posterior(found.path)
        parts: list[tuple[Floats, ...]] = [(engine.problem.times, *within)]
        for end, away, outside in [(0, -1, wanted < first), (-1, 1, wanted > last)]:
            if outside.any():
                times = np.unique(wanted[outside])[::away]
                lags, tolerance = times - problem.times[end], problem.tolerance(system)
                beyond = simulation.extrapolate(system, ends[end], lags, tolerance)
                parts.insert(len(parts) * (away > 0), tuple(part[::away] for part in (times, *beyond)))
        nodes, *moments = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return nodes, Moments(*moments), log_likelihood, diagnostics

    @one_blas_thread()
    def _by_classical(self, rows: Rows, wanted: Floats) -> tuple[Floats, Moments, float, dict[str, Any]]:
        from undertow.models.latent_force.classical import matching, successive

        system, method = self.model._system, self.method
        if wanted.min() < rows.times.min() or wanted.max() > rows.times.max():
            raise UndertowError(f'method="{method}" answers only within the times of the data. Leave method= out.')
        problem = rows.problem(None if wanted is rows.times else wanted)
        grid(problem, system)  # its limits hold here too
        try:
            if method == "gradient_matching":
                problem, moments, diagnostics = matching.solve(problem, system)
            else:
                problem, moments, diagnostics = successive.solve(
                    problem, system, self.order, self.windows, method == "mixture"
                )
            # The same Laplace evidence as the default method's, but taken at this method's answer.
            log_likelihood = engine_for(problem, system).evidence(problem.path(moments.states, moments.forces))
        except (np.linalg.LinAlgError, FloatingPointError):
            raise UndertowError(
                f'method="{method}" lost all precision on these data. Leave out order= and windows=, or method=.'
            ) from None
        return problem.times, moments, log_likelihood, _verdict(problem, system, moments.states, diagnostics)


def _numbered(rows: Bound) -> Index:
    """Rows without times lie at their row numbers."""
    return rows.index if rows.index.times is not None else replace(rows.index, times=rows.ages())


def _verdict(problem: Problem, system: System, states: Floats, found: dict[str, Any]) -> dict[str, Any]:
    """The diagnostics, after a warning if the answer is not to be trusted."""
    ratio, poor = problem.misfit(states, system.noise)
    advice = None if found["converged"] else "The search for the forces did not settle."
    if found.get("truncation", 0) > system.noise:
        advice = f"The expansion may be off by {found['truncation']:.2g}. Raise order= or windows=."
    elif poor:
        advice = (
            f"No start explains all of the data (the residuals' RMS is {ratio:.3g} times the noise). Check the "
            "noise, beta and the units of time, look for outliers, or sample more often."
        )
    elif found.get("strain", 0) > MOST_STRAIN:
        advice = (
            f"The forces are {found['strain']:.0f} standard deviations larger or rougher than their kernels "
            "allow. Raise beta, shorten the length scales, or sample more often."
        )
    sound = advice is None
    if sound and (times := found.get("ambiguous")):
        advice = (
            f"The state may have crossed the gap after time {times[0]:g} in more than one way. The bands "
            "there describe only the likeliest."
        )
    if advice:
        warnings.warn(advice, RuntimeWarning, stacklevel=2)
    return found | {"misfit": ratio, "converged": sound}


def _search(problem: Problem, system: System) -> tuple[LaplaceSmoother, Found, dict[str, Any]]:
    problem = grid(problem, system)
    found = search(engine := engine_for(problem, system))
    if not found.settled and not isinstance(engine, JointSmoother) and fits_jointly(problem, system):
        found = search(engine := JointSmoother(problem, system))  # slower, but it has more ways out of trouble
    if found.evidence == -np.inf:
        raise UndertowError(
            "The state overflows between rows, or rounding swamps the noise. Check that beta is in the units of the "
            "times (seconds, for dates)."
        )
    diagnostics = {"converged": found.settled, "strain": float(found.strain.max()), "ambiguous": found.ambiguous}
    return engine, found, _verdict(problem, system, found.path.states, diagnostics)
