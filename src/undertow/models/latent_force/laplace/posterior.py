"""What follows from an optimum and its rivals: marginals within and beyond the data, and draws."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from undertow.arrays import Bools, Floats
from undertow.errors import UndertowError
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother, Rival
from undertow.models.latent_force.laplace.marginals import Marginals, Other, moved
from undertow.models.latent_force.ode import rotations, simulation
from undertow.models.latent_force.ode.problem import End, Moments, Path

Cell = TypeVar("Cell", bound=np.generic)
_LEAST_ODDS = 1e-3  # of a rival that a prediction follows
_NOTHING = np.empty(0)


class Mixture:
    """The Laplace posterior about the best path and about each rival, weighted by their evidence."""

    def __init__(self, smoother: LaplaceSmoother, found: Found) -> None:
        self.smoother, self.found, self.system = smoother, found, smoother.system
        self.evidence, self.moments, ends = smoother.posterior(found.path)
        self.ends, self.others = [[(1.0, end)] for end in ends], list[Other]()  # first and last, after their odds
        for rival in found.rivals:
            _, moments, ends = smoother.on(smoother.problem.part(rival.nodes)).posterior(rival.path)
            # At a shallow optimum one more pass overshoots, and the covariances belong to the path that it left.
            moments = moments._replace(states=rival.path.states, forces=rival.path.forces)
            nodes = np.arange(rival.place.start, rival.place.stop)
            self.others.append(Other(nodes, rival.odds, Moments(*(part[rival.stretch] for part in moments))))
            for side, node in enumerate([0, len(smoother.problem.times) - 1]):
                if node in nodes and rival.odds > _LEAST_ODDS:
                    self.ends[side].append((rival.odds, ends[side]))
        if self.system.manifold == "quaternion":
            states = self.continuous(self.moments.states)
            self.moments = self.moments._replace(states=states)
            self.ends = [[(odds, _facing(end, states[-side])) for odds, end in self.ends[side]] for side in (0, 1)]

    def marginals(self, wanted: Bools, observe: bool, before: Floats = _NOTHING, after: Floats = _NOTHING) -> Marginals:
        """On the times `before`, on the nodes, of which only the `wanted` (N, S) rows are needed, and `after`."""
        problem, ends = self.smoother.problem, (len(before), len(after))

        def padded(values: NDArray[Cell]) -> NDArray[Cell]:
            return np.pad(values, [ends] + [(0, 0)] * (values.ndim - 1)) if any(ends) else values

        found = Marginals(self.system, Moments(*map(padded, self.moments)), observe)
        found.mix([other._replace(nodes=other.nodes + len(before)) for other in self.others], padded(wanted))
        self._beyond(found, 0, before[::-1] - problem.times[0], range(len(before))[::-1])
        self._beyond(found, 1, after - problem.times[-1], range(len(found.moments.states))[len(before) + len(wanted) :])
        return found

    def _beyond(self, found: Marginals, side: int, lags: Floats, nodes: range) -> None:
        if not len(lags):
            return
        tolerance, odds = self.smoother.problem.tolerance(self.system), np.array([odds for odds, _ in self.ends[side]])
        paths = [simulation.extrapolate(self.system, end, lags, tolerance) for _, end in self.ends[side]]
        for node, *each in zip(nodes, *paths, strict=True):
            states, _, means, covs = zip(*each, strict=True)
            if not np.abs(points := np.concatenate(states).swapaxes(0, 1)).max() < 1e150:
                raise UndertowError("The predicted state grows past the largest number. Ask for nearer times.")
            found.mix_forces(np.array([node]), np.array([means]), np.array([covs]), odds)
            found.set_states(node * len(points) + np.arange(len(points)), points, odds)

    def draws(self, count: int, rng: np.random.Generator) -> Iterator[Path]:
        """Each takes one of the ways through every stretch that has rivals."""
        groups: list[list[Rival]] = []
        for rival in sorted(self.found.rivals, key=lambda each: each.place.start):
            if not groups or all(rival.place.start >= each.place.stop for each in groups[-1]):
                groups.append([])
            groups[-1].append(rival)
        size = self.moments.states.shape[2]
        for _ in range(count if groups else 1):
            centre = self.found.path
            for group in groups:
                odds = np.array([1, *(rival.odds for rival in group)])
                if chosen := rng.choice(len(odds), p=odds / odds.sum()):
                    centre = group[chosen - 1].within(centre)
            for path in self.smoother.draws(centre, 1 if groups else count, rng):
                means, covs = centre.states.reshape(-1, size), self.moments.state_cov.reshape(-1, size, size)
                states = moved(self.system, means, covs, (path.states - centre.states).reshape(-1, 1, size))
                yield path._replace(states=self.continuous(states.reshape(path.states.shape)))

    def continuous(self, states: Floats) -> Floats:
        """Quaternions with the signs that make their path unbroken."""
        return states * rotations.continuous_signs(states) if self.system.manifold == "quaternion" else states


def _facing(end: End, states: Floats) -> End:
    signs = np.where(np.vecdot(end.states, states) < 0, -1.0, 1.0)[:, None]
    return end._replace(states=end.states * signs, crossed=end.crossed * signs[..., None])
