"""Trajectories from drawn or given forces, and predictions past the ends of the data."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.algorithms.kalman.system import root
from undertow.arrays import Floats, In3, Ints, IntsIn1, Out3
from undertow.compiled.jit import kernel
from undertow.data import Index
from undertow.data.index import unused_name
from undertow.errors import TooLarge, UndertowError
from undertow.models.latent_force.ode.forcing import Forcing
from undertow.models.latent_force.ode.magnus import chunks, exponentials
from undertow.models.latent_force.ode.problem import End, Problem, System
from undertow.models.latent_force.ode.rotations import to_matrices
from undertow.models.linear_gaussian.processes import MOST_STATES, RBF
from undertow.results import Sample

_DRAWS = 4000  # behind each prediction: its mean and sd are then within about 2% of a standard deviation
_HALVINGS = 16


class Simulation(Sample):
    """A `Sample` whose forces can be read between the rows too."""

    def __init__(
        self, values: dict[str, Floats], index: Index, observed: Sequence[str], fine: tuple[Floats, Floats]
    ) -> None:
        super().__init__(values, index, observed=observed)
        self._fine = fine

    def force(self, times: ArrayLike) -> Floats:
        """The forces at any times in the simulated span, with one more axis for the force."""
        from scipy.interpolate import make_interp_spline

        (nodes, forces), times = self._fine, checks.numbers("times", times)
        span = f"within the simulation, from {nodes[0]:g} to {nodes[-1]:g}"
        checks.require("times", times, (times >= nodes[0]) & (times <= nodes[-1]), span)
        return np.asarray(make_interp_spline(nodes, forces, k=min(3, len(nodes) - 1))(times))


@kernel
def _advance(matrices: In3, which: IntsIn1, states: Out3) -> None:
    for n in range(len(which)):
        for s in range(states.shape[1]):
            for i in range(states.shape[2]):
                total = 0.0
                for j in range(states.shape[2]):
                    total += matrices[which[n], i, j] * states[n, s, j]
                states[n + 1, s, i] += total


def recur(matrices: Floats, states: Floats, which: Ints | None = None) -> Floats:
    """Add to each row of `states`, (N, S, K), its step's matrix times the row before."""
    which = np.arange(len(matrices)) if which is None else which
    assert len(states) == len(which) + 1 and matrices.shape[1:] == (states.shape[2],) * 2
    for part in chunks(len(which), states[0].size * states.shape[2]):
        _advance(matrices, which[part], states[part.start : part.stop + 1])
    return states


def _grid(times: Floats, step: float, floats: int) -> Floats:
    """`times`, subdivided. Each node will need this many `floats`."""
    problem = Problem(times, np.empty((len(times), 0, 0)), np.empty((0, 2)))
    nodes = problem.pieces(step).sum()
    remedy = "Ask for a shorter span, and check that beta and the length scales are in the units of the times."
    checks.fits_in_memory(f"Following the forces through {nodes:.3g} steps", nodes * floats, remedy)
    return problem.subdivided(step).times


@np.errstate(all="ignore")
def sample(system: System, index: Index, starts: Floats, forces: Any, rng: Any, columns: Any) -> Simulation:
    """A sequence from each of `starts`, on the times that `index` gives them all."""
    times = index.elapsed()[: index.offsets[1]]
    nodes, fine, states = _simulate(system, times, starts, forces, rng)
    states = states.swapaxes(0, 1).reshape(len(index), -1)
    values, seen = _observed(system, np.tile(fine[nodes.searchsorted(times)], (len(starts), 1)), states, rng, columns)
    return Simulation(values, index, seen, (nodes, fine))


def _observed(
    system: System, forces: Floats, states: Floats, rng: Any, columns: Any
) -> tuple[dict[str, Floats], tuple[str, ...]]:
    """The variables of a sample, and the names of those that are seen."""
    noisy = states + system.noise * rng.standard_normal(states.shape)
    if system.outliers:
        wild = rng.random(len(noisy)) < system.outliers
        noisy[wild] = np.abs(states).max() * rng.uniform(-1, 1, noisy[wild].shape)
    if system.manifold:
        noisy /= np.linalg.norm(noisy, axis=1, keepdims=True)
    if columns is not None and len(columns) > noisy.shape[1]:
        noisy = to_matrices(noisy)
    seen = {"observation": noisy}
    if columns is not None:
        seen = {name: column for name, column in zip(columns, noisy.T, strict=True) if name is not None}
    hidden = {"force": forces, "coefficients": system.coefficients(forces), "state": states}
    return {unused_name(name, seen): values for name, values in hidden.items()} | seen, tuple(seen)


def _simulate(
    system: System, times: Floats, starts: Floats, forces: Sequence[Callable[..., Any]] | None, rng: Any
) -> tuple[Floats, Floats, Floats]:
    """A fine grid that holds `times`, the forces on it, and the states at `times`."""
    # Drawing is cheap, so an RBF force gets enough states to be as good as exact.
    kernels = [each.replace(states=MOST_STATES) if isinstance(each, RBF) else each for each in system.kernels]
    longest = float(np.diff(times).max(initial=0)) or 1.0
    tolerance = max(min(1e-6, 1e-2 * system.least_noise / (np.abs(starts).max() or 1.0)), 1e-11)
    step = min(system.longest_step(longest, tolerance), *(each.time_scale / 16 for each in system.kernels))
    floats = 2 * (starts.size + starts.shape[1] ** 2 + sum(each.states + 1 for each in kernels) ** 2)

    def follow(nodes: Floats, values: Floats, integrals: Floats) -> tuple[Floats, Floats, Floats]:
        states = np.zeros((len(nodes), *starts.shape))
        states[0] = starts
        recur(exponentials(system.generators, np.diff(nodes), integrals, np.diff(values, axis=0))[:, 0], states)
        if not np.isfinite(states).all():
            raise UndertowError("The state grows past the largest number. Simulate a shorter span.")
        return nodes, values, states[nodes.searchsorted(times)]

    if forces is None:
        nodes = _grid(times, step, floats)
        forcing = Forcing(kernels, np.diff(nodes))
        drawn = forcing.shocks(rng)
        return follow(nodes, *forcing.read(recur(forcing.transitions, drawn[:, None], forcing.which)[:, 0]))
    # Nothing is known of given functions, so halve the step until the states stop changing.
    step, before = min(step, longest) if system.rate else longest, None
    for _ in range(_HALVINGS):
        nodes = _grid(times, step, floats)
        ends, middles = (_evaluate(forces, at) for at in (nodes, (nodes[1:] + nodes[:-1]) / 2))
        found = follow(nodes, ends, np.diff(nodes)[:, None] * (ends[1:] + 4 * middles + ends[:-1]) / 6)
        if before is not None:
            allowed = max(1e-2 * system.least_noise, tolerance * np.abs(before).max())
            if np.abs(found[2] - before).max() <= allowed:
                return found
        step, before = step / 2, found[2]
    raise UndertowError("The forces are too rough to integrate: they must be the same at every call.")


def _evaluate(forces: Sequence[Callable[..., Any]], times: Floats) -> Floats:
    values = np.empty((len(times), len(forces)))
    for r, force in enumerate(forces):
        try:
            column = force(times)
        except (TypeError, ValueError):  # it takes one time, not an array
            column = [force(time) for time in times.tolist()]
        column = checks.numbers(f"The value of forces[{r}]", column)
        if column.size not in (1, len(times)):
            raise UndertowError(f"forces[{r}] must give one number for each time.")
        values[:, r] = column.ravel()
    return values


def extrapolate(
    system: System, end: End, lags: Floats, tolerance: float
) -> Iterator[tuple[Floats, Floats, Floats, Floats]]:
    """`paths_from` one end of the data, with a fixed seed. Lags run away from 0, either way.

    Far from the data, a linearised band would outgrow the set of possible states.
    """
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Floats:
        half = rng.standard_normal((_DRAWS // 2, *shape))
        return np.vstack([half, -half])

    return paths_from(system, end, lags, tolerance, _DRAWS, normal)


def paths_from(
    system: System, end: End, lags: Floats, tolerance: float, draws: int, normal: Callable[..., Floats]
) -> Iterator[tuple[Floats, Floats, Floats, Floats]]:
    """At each lag: the (draws, S, K) states and (draws, R) forces of some paths, and the forces' exact moments.

    `normal(*shape)` gives standard normal numbers of that shape for each draw.
    """
    backward = bool(lags[0] < 0)
    times = np.concatenate([[0], np.abs(lags)])
    step = system.longest_step(float(np.diff(times).max()), tolerance)
    if times[-1] / step > 1e4 + 200 * len(lags):
        raise TooLarge(f"Predicting this far takes {times[-1] / step:.3g} steps. Check the units of the times.")
    nodes = _grid(times, step, 2 * end.hidden_cov.size)
    checks.fits_in_memory("This prediction", 4 * draws * end.states.size, "Ask for it on fewer sequences.")
    forcing = Forcing(system.kernels, np.diff(nodes), backward)
    generators = -system.generators if backward else system.generators
    mean, cov, white = end.hidden, end.hidden_cov, normal(forcing.size)
    loadings = end.crossed @ np.linalg.pinv(factor := root(cov), 1e-6).T
    rest = root(end.state_cov * (1 + 1e-9) - loadings @ loadings.mT)  # what w leaves open of each state
    hidden = mean + white @ factor.T
    states = end.states + np.tensordot(white, loadings, (1, 2))
    states += np.einsum("ski,dsi->dsk", rest, normal(*end.states.shape))
    for gap, which, wanted in zip(np.diff(nodes), forcing.which, np.isin(nodes[1:], times), strict=True):
        move, noise, at = forcing.transitions[which], forcing.noises[which], forcing.values
        before, hidden = hidden, hidden @ move.T + normal(forcing.size) @ root(noise).T
        mean, cov = move @ mean, move @ cov @ move.T + noise
        integrals = hidden[:, forcing.integrals] * forcing.time_scales
        steps = exponentials(generators, np.full(draws, gap), integrals, (hidden - before)[:, at])
        states = states @ steps[:, 0].swapaxes(1, 2)
        if wanted:
            yield states, hidden[:, at], mean[at], cov[at][:, at]


def _normal(rng: np.random.Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape)


def futures(
    system: System,
    ends: Sequence[tuple[float, End]],
    lags: Floats,
    tolerance: float,
    index: Index,
    rng: np.random.Generator,
    columns: Any,
) -> Sample:
    """The rows of `index`: for each sequence, some draws at `lags`. The sequences of one draw share its forces.

    Each draw goes on from one of the `ends`, which come with their odds.
    """
    odds, (count, size) = np.array([each for each, _ in ends]), ends[0][1].states.shape
    draws = index.count // count
    chosen = rng.choice(len(ends), draws, p=odds / odds.sum()) if len(ends) > 1 else np.zeros(draws, np.int64)
    states, forces = np.empty((len(lags), draws, count, size)), np.empty((len(lags), draws, len(system.kernels)))
    for which in np.unique(chosen).tolist():
        own = np.flatnonzero(chosen == which)
        found = paths_from(system, ends[which][1], lags, tolerance, len(own), partial(_normal, rng, len(own)))
        states[:, own], forces[:, own] = list(zip(*found, strict=True))[:2]
    if not np.isfinite(states).all():
        raise UndertowError("The state grows past the largest number. Simulate a shorter span.")
    forces = np.tile(forces.swapaxes(0, 1).reshape(-1, forces.shape[2]), (count, 1))
    values, seen = _observed(system, forces, states.transpose(2, 1, 0, 3).reshape(-1, size), rng, columns)
    return Sample(values, index, observed=seen)
