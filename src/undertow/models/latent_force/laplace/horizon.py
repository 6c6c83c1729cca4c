"""The filter, as moving-horizon estimation: the last few rows are smoothed afresh whenever one arrives.

Older rows are summed up in a normal law of the state at the window's first node. Rival paths are carried from row
to row, and the window stays open behind them until later rows have decided, or can no longer decide, between them.
"""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.errors import TooLarge
from undertow.models.latent_force.laplace import outliers
from undertow.models.latent_force.laplace.iteration import Found
from undertow.models.latent_force.laplace.joint import MOST_STATES, JointSmoother
from undertow.models.latent_force.laplace.layout import fits_jointly, grid
from undertow.models.latent_force.laplace.marginals import Tabulated
from undertow.models.latent_force.laplace.posterior import Mixture
from undertow.models.latent_force.laplace.search import explore, nearest
from undertow.models.latent_force.laplace.solve import checked
from undertow.models.latent_force.ode import rotations
from undertow.models.latent_force.ode.magnus import exponentials
from undertow.models.latent_force.ode.problem import Path, Problem, System, log_density_offset
from undertow.models.latent_force.ode.simulation import recur

_KEPT, _DROPPED = 8, 8  # times that always stay in the window, and that leave it together
_PATIENCE = 40  # further times for which rivals may hold it open


@dataclass(frozen=True, eq=False)
class Horizon:
    """All that the filter knows. It never changes: `after` gives the next."""

    system: System
    lag: int
    begins: Floats  # the time of each sequence's first row, or infinity
    tally: Ints  # as `Problem.tally`, for the rows that have left the window
    times: tuple[float, ...] = ()  # of the rows in it
    smoother: JointSmoother | None = None
    found: Found | None = None
    absorbed: float = 0.0  # the log-likelihood of the rows that have left, without its offset
    first_size: float = 0.0  # that of the data when the first of them left, which set the prior of the starting states

    @classmethod
    def opening(cls, system: System, sequences: int, lag: int = 0) -> "Horizon":
        if not fits_jointly(sequences, system):
            raise TooLarge(
                f"To filter {sequences:,} sequences that share forces takes a state of over {MOST_STATES} numbers. "
                "Use smooth or, if they do not share the same forces, pass them one at a time."
            )
        return cls(system, lag, np.full(sequences, math.inf), np.zeros((3, sequences), np.int64))

    @cached_property
    def _mixture(self) -> Mixture:
        assert self.smoother is not None and self.found is not None
        return Mixture(self.smoother, self.found)

    @property
    def log_likelihood(self) -> float:
        if self.smoother is None:
            return 0.0
        problem, system = self.smoother.problem, self.system
        tally = self.tally + problem.tally
        total = self.absorbed + self._mixture.evidence - self.smoother.offset
        if self.first_size:  # the smoother's prior would have grown with the data
            total -= np.count_nonzero(tally[0]) * problem.values.shape[2] * math.log(problem.size / self.first_size)
        return total + log_density_offset(system, tally, problem.size)

    def rejects(self, sequence: int) -> bool:
        """Whether a sequence's row at the last time is taken for an outlier, so far."""
        return bool(self._mixture.smoother.problem.outlying[-1, sequence])

    def answer(self, waiting: int, count: int, sequence: int = 0, observe: bool = False) -> dict[str, Tabulated]:
        """The first `count` of the last `waiting` times."""
        problem = self._mixture.smoother.problem
        nodes, wanted = problem.times.searchsorted(self.times[-waiting:][:count]), np.zeros_like(problem.alive)
        wanted[nodes, sequence] = True
        return self._mixture.marginals(wanted, observe).take(nodes, np.full(count, sequence))

    @np.errstate(all="ignore")
    def after(self, time: float, sequence: int, row: Floats) -> "Horizon":
        """With one more row, which may be blank, and is no earlier than the last."""
        system, begins, is_seen = self.system, self.begins.copy(), not np.isnan(row).all()
        begins[sequence] = min(begins[sequence], time)
        past = self._shortened()
        problem, (path, *rivals) = past._extended(time, begins)
        values, outlying = problem.given.copy(), problem.outlying.copy()
        if system.manifold == "quaternion" and is_seen:
            row = rotations.facing(row, path.states[-1, sequence])
        values[-1, sequence] = row
        problem = replace(problem, values=values, rejected=None)
        if system.outliers:  # a row is let in only once the others have been asked
            outlying[-1, sequence] = is_seen and (past.tally + problem.tally)[0, sequence] > 1
            problem = problem.rejecting(outlying)
        smoother = JointSmoother(problem, system)
        found = smoother.settle(path)
        if not found.settled and (again := nearest(smoother)).settled:
            found = again
        if system.outliers:
            smoother, found = outliers.reject(smoother, found)
        found = checked(explore(smoother, found, rivals, time if is_seen else math.inf))
        if not found.settled:
            warnings.warn(
                "The filter did not settle on some rows. Check the noise and beta.", RuntimeWarning, stacklevel=2
            )
        times = past.times if past.times[-1:] == (time,) else (*past.times, time)
        return replace(past, begins=begins, times=times, smoother=smoother, found=found)

    def _extended(self, time: float, begins: Floats) -> tuple[Problem, list[Path]]:
        """The window with blank nodes up to `time`, and the best path and its rivals carried on through them."""
        system, spans = self.system, np.column_stack([begins.clip(max=time), np.full(len(begins), time)])
        shape = len(begins), system.basis.shape[1]
        if self.smoother is None or self.found is None:
            problem = Problem(np.array([time]), np.full((1, *shape), np.nan), spans)
            return problem, [problem.path(np.zeros((1, *shape)), np.zeros((1, len(system.kernels))))]
        problem, best = self.smoother.problem, self.found.path
        size = problem.size if len(problem.rows) else problem.earlier_size
        ends = np.unique([problem.times[-1], time])
        step = grid(Problem(ends, np.zeros((len(ends), *shape)), spans, earlier_size=size), system)
        moving = (step.alive[1:] & step.alive[:-1])[..., None]

        def carried(path: Path) -> Path:
            states = np.zeros(step.values.shape)
            new = step.path(states, path.forces[-1] * np.exp((ends[0] - step.times[:, None]) / system.time_scales))
            states[0] = path.states[-1]
            recur(exponentials(system.generators, step.gaps, new.integrals, np.diff(new.forces, axis=0))[:, 0], states)
            more = np.where(moving, states[1:], states[0]), new.forces[1:], new.integrals
            return Path(*map(np.concatenate, zip(path, more, strict=True)))

        paths = [best, *(rival.within(best) for rival in self.found.rivals)]
        return replace(problem.followed_by(step.times[1:]), spans=spans, earlier_size=size), list(map(carried, paths))

    def _shortened(self) -> "Horizon":
        """Without its oldest rows, if the window is long enough and no rival needs them."""
        spare = len(self.times) - max(_KEPT, self.lag + 1)
        if spare < _DROPPED or self.smoother is None or self.found is None:
            return self
        problem, path = self.smoother.problem, self.found.path
        node = int(problem.times.searchsorted(self.times[spare]))
        if spare < _PATIENCE and any(each.place.start <= node < each.place.stop for each in self.found.rivals):
            return self
        old, nodes = problem.part(slice(0, node + 1)), slice(node, len(problem.times))
        rest, shorter = replace(problem.part(nodes), earlier_size=problem.size), self
        if len(old.rows) or problem.start is not None:
            evidence, start = self.smoother.on(old).filtered(path.part(slice(0, node + 1)))
            values = rest.given.copy()
            values[0] = np.nan
            rest = replace(rest, values=values, rejected=None, start=start).rejecting(rest.outlying)
            first_size = self.first_size or problem.size
            shorter = replace(
                self, absorbed=self.absorbed + evidence, tally=self.tally + old.tally, first_size=first_size
            )
        elif not len(problem.rows):
            rest = replace(rest, earlier_size=0.0)
        whole = slice(0, len(rest.times))
        kept = (rival for rival in self.found.rivals if rival.place.start > node)
        rivals = tuple(each._replace(nodes=whole, stretch=whole, path=each.within(path).part(nodes)) for each in kept)
        found = self.found._replace(path=path.part(nodes), rivals=rivals)
        return replace(shorter, times=self.times[spare:], smoother=self.smoother.on(rest), found=found)
