"""Many sequences, in time proportional to their number.

The ODE is linear, so the states of all S sequences are mixtures of K *carriers*: x_s = Σ_j C[s, j] X_j. About such
a path, the linearised model is exactly

    x_s(t) = Σ_j C[s, j] X_j(t) + Φ(t) δ_s

where the carriers start from known states and answer to the forces, and the flow Φ carries a shift δ_s of each
start. The Kalman kernels smooth only the carriers and the forces, on the data projected onto C. The shifts are
regression effects (de Jong 1991) that meet each other through K² directions for each pattern of gaps, and never
through more than K² a node.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from undertow import checks
from undertow.algorithms.kalman import system as linear
from undertow.algorithms.kalman.kernels.layout import NEVER
from undertow.arrays import Floats, Ints
from undertow.compiled.threads import one_blas_thread
from undertow.data import Index
from undertow.errors import TooLarge
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother, Rival, Step
from undertow.models.latent_force.laplace.joint import MOST_STATES, JointSmoother, smooth
from undertow.models.latent_force.ode.magnus import exponentials
from undertow.models.latent_force.ode.problem import START_SPREAD, End, Moments, Path, Problem, System
from undertow.models.latent_force.ode.simulation import recur

_MOST_DIRECTIONS = 3000  # between the shifts: they cost their cube, and Ctrl-C waits for that
_REMEDY = "Leave out the sequences that have missing cells, or pass fewer at once."
_ENOUGH = 0.03  # the variance of the carriers, relative to their size, that leaving out sequences may add


class ReducedSmoother(LaplaceSmoother):
    def __init__(self, problem: Problem, system: System, sizes: Floats | None = None) -> None:
        super().__init__(problem, system, sizes)
        nodes, sequences, size = problem.values.shape
        spans = np.tile(problem.times[[0, -1]], (size, 1))
        self.carriers = JointSmoother(Problem(problem.times, np.zeros((nodes, size, size)), spans), system, self.sizes)
        # The prior of a sequence's start counts as one more observation, of 0, on its first node.
        self.starts, self.priors = (problem.firsts, np.arange(sequences)), (START_SPREAD * self.sizes) ** -2.0
        self.weights = problem.seen / system.variances
        self.weights[self.starts] += self.priors
        self.rows = np.union1d(problem.rows, problem.firsts)

    def pilot(self) -> JointSmoother:
        """A smoother for a few of the sequences, which at all times say nearly as much of the forces as any do."""
        problem, size = self.problem, len(self.sizes)
        seen = problem.interpolated()[problem.rows] * problem.seen[problem.rows].mean(axis=2, keepdims=True)
        periods = np.unique(problem.times[problem.rows] * self.system.frequency // 2, return_index=True)[1]
        seen *= self.sizes.max() / self.sizes / self.system.noise
        told = np.add.reduceat(seen[..., None] * seen[..., None, :], periods)  # by period and sequence
        least = np.linalg.inv(np.eye(size) + told.sum(axis=1)).trace(axis1=1, axis2=2)
        known, chosen = np.tile(np.eye(size), (len(periods), 1, 1)), list[int]()
        while len(periods) and (len(chosen) + 1) * size + self.carriers.forcing.size <= MOST_STATES:
            doubts = np.linalg.inv(known)
            excess = doubts.trace(axis1=1, axis2=2) - least
            if excess[worst := excess.argmax()] <= _ENOUGH:
                break
            gains = np.tensordot(told[worst], doubts[worst], 2)
            gains[chosen] = -1
            chosen.append(int(gains.argmax()))
            known += told[:, chosen[-1]]
        few = Problem(problem.times, problem.values.take(chosen or [0], axis=1), problem.spans[chosen or [0]])
        return JointSmoother(few, self.system, self.sizes)

    def follow(self, found: Found) -> Found:
        path = found.path._replace(states=np.zeros_like(self.problem.values))
        try:
            flow = _Flow(self, path)
        except FloatingPointError:
            return Found(path, -math.inf, False, found.strain)
        path = path._replace(states=flow.carry(flow.pulls(self.misses(path.states)[0])))
        return self.settle(path)._replace(rivals=tuple(self._follow_rival(found, rival) for rival in found.rivals))

    def _follow_rival(self, found: Found, rival: Rival) -> Rival:
        piece, paths = self.on(self.problem.part(rival.nodes)), (found.path.part(rival.nodes), rival.path)
        best, other = (piece.follow(Found(path, 0.0, True, found.strain)) for path in paths)
        odds = math.exp(min(other.evidence - best.evidence, 30)) if best.settled and other.settled else 0.0
        return rival._replace(path=other.path, odds=odds)

    def misses(self, states: Floats) -> tuple[Floats, float]:
        """The residuals times their weights, and the log density of data and starts but for 2π on each start."""
        problem, noise = self.problem, self.system.noise
        residuals, starts = np.where(problem.seen, problem.values - states, 0.0) / noise, states[self.starts]
        squares = np.vdot(residuals, residuals) + np.vdot(starts, starts * self.priors)
        logs = problem.seen.sum(axis=(0, 1)) @ np.log(math.tau * self.system.variances)
        logs -= len(starts) * np.log(self.priors).sum()
        residuals /= noise
        residuals[self.starts] -= starts * self.priors
        return residuals, self.offset - float(squares + logs) / 2

    @one_blas_thread()
    def step(self, path: Path, slack: float) -> Step:
        model = _Linearisation(self, path, slack)
        evidence, means, variances, shifts = model.solve(model.misses, self.carriers.size)
        sd = self.carriers.path(np.sqrt(variances))
        own = np.tensordot(model.flow.matrices**2, (model.flow.whiten**2).sum(axis=1), (1, 1)).swapaxes(1, 2)
        sd = sd._replace(states=np.sqrt(model.mixes**2 @ sd.states**2 + own))
        return Step(evidence, model.path(means, shifts), sd, self.carriers.strain(means))

    @one_blas_thread()
    def evidence(self, path: Path) -> float:
        model = _Linearisation(self, path, 0.0)
        return model.solve(model.misses, 0)[0]

    @one_blas_thread()
    def posterior(self, path: Path) -> tuple[float, Moments, list[End]]:
        model = _Linearisation(self, path, 0.0)
        evidence, means, covs, shifts = model.solve(model.misses, self.carriers.size**2)
        states = model.path(means, shifts).states
        covs, state_cov, crossed = model.covariances(covs.reshape(len(means), means.shape[1], -1))
        return evidence, *self.carriers.moments(states, state_cov, crossed, means, covs)

    def draws(self, path: Path, count: int, rng: np.random.Generator) -> Iterator[Path]:
        model = _Linearisation(self, path, 0.0)
        for _ in range(count):
            joint = self.carriers.simulate(model.reference, np.zeros(self.carriers.split), rng)
            seen = self.weights * (model.mixes @ self.carriers.path(joint).states)
            seen += np.sqrt(self.weights) * rng.standard_normal(seen.shape)
            _, means, _, shifts = model.solve(model.misses - seen, 0)
            yield model.path(joint + means, shifts)


class _Flow:
    """Φ, and each sequence's regression on it. Shifts are whitened: given the carriers, their variance is 1."""

    def __init__(self, smoother: ReducedSmoother, path: Path) -> None:
        nodes, _, size = path.states.shape
        changes = np.diff(path.forces, axis=0)
        steps = exponentials(smoother.system.generators, smoother.problem.gaps, path.integrals, changes)
        self.matrices = np.zeros((nodes, size, size))  # Φᵀ
        self.matrices[0] = np.eye(size)
        recur(steps[:, 0], self.matrices)
        squares = self.matrices[:, :, None] * self.matrices[:, None]
        self.whiten = _inverse_root(np.tensordot(smoother.weights, squares, ([0, 2], [0, 3])))
        # The prior is on the state at a sequence's own first node.
        volumes = np.linalg.slogdet(self.matrices[smoother.problem.firsts])[1]
        self.log_volume = float(volumes.sum() + np.log(self.whiten.diagonal(axis1=1, axis2=2)).sum())

    def pulls(self, misses: Floats) -> Floats:
        """The shifts that would explain some weighted residuals, if the carriers stayed."""
        return np.asarray(np.einsum("sml,sl->sm", self.whiten, np.tensordot(misses, self.matrices, ([0, 2], [0, 2]))))

    def carry(self, shifts: Floats) -> Floats:
        """What they add to the states."""
        return np.asarray(np.einsum("sml,sm->sl", self.whiten, shifts) @ self.matrices)


class _Linearisation:
    """The model about one path.

    The shifts' posterior precision is I + V (A − I) Vᵀ, where V is `directions`, and A⁻¹ is `loosenᵀ loosen`.
    `effects` is what a shift along each direction takes from the smoothed carriers and forces.
    """

    def __init__(self, smoother: ReducedSmoother, path: Path, slack: float) -> None:
        (nodes, sequences, size), carriers, rows = path.states.shape, smoother.carriers, smoother.rows
        self.smoother, self.flow = smoother, _Flow(smoother, path)
        self.mixes = np.linalg.qr(path.states[0])[0]
        self.reference = path._replace(states=self.mixes.T @ path.states)
        self.misses, self.density = smoother.misses(self.mixes @ self.reference.states)

        # On each node and coordinate, K observations of the carriers stand for those of all the sequences.
        self.merge, leaders = _merged(smoother.problem.alike, self.mixes)
        count = min(len(leaders), len(rows) * size) * size
        checks.fits_in_memory("These sequences", 4 * count * (nodes * carriers.size + sequences * size), _REMEDY)
        if count > _MOST_DIRECTIONS:
            raise TooLarge(
                f"{len(smoother.problem.alike):,} patterns of gaps on {len(rows):,} times are too many. {_REMEDY}"
            )
        roots = np.sqrt(smoother.weights[rows][:, leaders]).swapaxes(1, 2)
        axes, loadings = np.linalg.qr(roots[..., None] * (self.merge.T @ self.mixes))
        self.project = axes.mT / np.where(roots > 0, roots, np.inf)[:, :, None]
        self.picks = np.einsum("nkji,kl->nkjil", loadings, np.eye(size)).reshape(len(rows), size**2, -1)
        self.system = linear.System.zeros(carriers.size, size**2, observations=nodes)
        self.system.transitions = carriers.transitions(self.reference, slack, 0, nodes).packed
        self.system.square_root = NEVER
        self.system.view("observation")[rows, :, : size**2] = self.picks
        self.system.view("observation_cov")[:] = np.eye(size**2)
        self.system.view("initial")[:] = 0  # the carriers start from known states
        self.system.view("initial_mean")[0, : size**2] = self.reference.states[0].ravel()

        reach = np.tensordot(self.flow.matrices[rows], self.flow.whiten[leaders], (1, 2)) * roots[..., None]
        design = (axes.mT[..., None] * reach[:, :, None]).reshape(len(rows) * size**2, -1)
        basis, design = np.linalg.qr(design.T) if count < design.shape[1] else (np.eye(count), design.T)
        self.directions = (self.merge @ basis.reshape(len(leaders), -1)).reshape(sequences * size, count)
        design = design.reshape(count, len(rows), size**2)
        still = replace(self.system, transitions=self.system.transitions.copy())
        still.view("initial_mean")[:] = still.view("transition_offset")[:] = 0
        self.effects = self._smooth(still, design, 0)[1].reshape(count, nodes, -1)
        pulled = (design.swapaxes(0, 1) @ self.picks).swapaxes(0, 1).reshape(count, -1)
        self.loosen = _inverse_root(np.eye(count) - pulled @ self.effects[:, rows, : size**2].reshape(count, -1).T)
        if self.loosen.diagonal().max() > 1e5:  # the difference has kept too few digits
            raise FloatingPointError

    def _smooth(self, system: linear.System, seen: Floats, width: int) -> tuple[float, Floats, Floats]:
        """The carriers and forces, for each of several sets of their observations."""
        count, nodes = len(seen), len(self.reference.states)
        values = np.full((count, nodes, seen.shape[2]), np.nan)
        values[:, self.smoother.rows] = seen
        index, clock = Index(np.arange(count + 1) * nodes), np.tile(np.arange(nodes), count)
        rows = linear.Rows(index, values.reshape(len(clock), -1), np.empty((len(clock), 0)), clock)
        return smooth(system, rows, width)

    def solve(self, misses: Floats, width: int) -> tuple[float, Floats, Floats, Floats]:
        """The evidence, the means of carriers and forces, their covariances given the shifts, and the shifts."""
        smoother, before = self.smoother, self.reference.states
        merged = self.merge.T @ misses[smoother.rows].swapaxes(0, 1).reshape(len(self.mixes), -1)
        projected = self.project @ merged.T.reshape(len(smoother.rows), -1, len(merged), 1)
        surprises = projected.reshape(len(smoother.rows), -1)
        expected = (self.picks @ before[smoother.rows].reshape(len(smoother.rows), -1, 1))[..., 0]
        evidence, means, covariances = self._smooth(self.system, (expected + surprises)[None], width)
        explained = self.mixes @ (smoother.carriers.path(means).states - before)
        pulls = self.flow.pulls(misses - smoother.weights * explained)
        along = pulls.ravel() @ self.directions
        moved = self.loosen @ along @ self.loosen
        shifts = pulls + (self.directions @ (moved - along)).reshape(pulls.shape)
        squares = np.vdot(surprises, surprises) + np.vdot(pulls, shifts) + surprises.size * math.log(math.tau)
        evidence += self.density + squares / 2 + self.flow.log_volume + np.log(self.loosen.diagonal()).sum()
        return float(evidence), means - np.tensordot(moved, self.effects, 1), covariances, shifts

    def path(self, means: Floats, shifts: Floats) -> Path:
        path = self.smoother.carriers.path(means)
        return path._replace(states=self.mixes @ path.states + self.flow.carry(shifts))

    def covariances(self, given: Floats) -> tuple[Floats, Floats, Floats]:
        """Those of the carriers and forces, those of each state, and those between states and w at both ends."""
        (sequences, size), nodes, whiten = self.mixes.shape, len(given), self.flow.whiten
        split, flow = size**2, self.flow.matrices
        effects = np.tensordot(self.loosen, self.effects, 1).swapaxes(0, 1)
        covs = given + effects.mT @ effects
        plain = self.directions.reshape(sequences, size, -1)
        loose = (self.directions @ self.loosen.T).reshape(plain.shape)
        own = whiten.mT @ (np.eye(size) - plain @ plain.mT + loose @ loose.mT) @ whiten
        loadings = -(whiten.mT @ loose).reshape(sequences * size, -1)  # times `effects`, a shift's covariance
        shifted = (loadings @ effects[..., :split]).reshape(nodes, sequences, size, size, size)
        half = flow.mT[:, None] @ (np.einsum("nsljk,sj->nslk", shifted, self.mixes) + own @ flow[:, None] / 2)
        pairs = (self.mixes[:, :, None] * self.mixes[:, None]).reshape(sequences, split)
        carried = covs[:, :split, :split].reshape(nodes, *[size] * 4).swapaxes(2, 3).reshape(nodes, split, split)
        ends = [0, -1]
        crossed = flow[ends].mT[:, None] @ (loadings @ effects[ends, :, split:]).reshape(2, sequences, size, -1)
        crossed += (self.mixes @ covs[ends, :split, split:].reshape(2, size, -1)).reshape(crossed.shape)
        return covs, (pairs @ carried).reshape(half.shape) + half + half.mT, crossed


def _merged(groups: list[Ints], mixes: Floats) -> tuple[Any, Ints]:
    """Orthonormal combinations of the sequences, at most K in each group, that hold all of `mixes`; and one
    sequence from the group of each."""
    from scipy.sparse import csr_array

    size = mixes.shape[1]
    large = [group for group in groups if len(group) > size]
    alone = np.concatenate([np.empty(0, np.int64), *(group for group in groups if len(group) <= size)])
    weights = np.concatenate([np.ones(len(alone)), *(np.linalg.qr(mixes[group])[0].T.ravel() for group in large)])
    members = np.concatenate([alone, *(np.tile(group, size) for group in large)])
    ends = np.cumsum([0] + [1] * len(alone) + [len(group) for group in large for _ in range(size)])
    return csr_array((weights, members, ends), shape=(len(ends) - 1, len(mixes))).T, members[ends[:-1]]


def _inverse_root(matrices: Floats) -> Floats:
    """The inverses of Cholesky factors."""
    from scipy.linalg.lapack import dtrtri

    try:
        roots = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        raise FloatingPointError from None
    if not np.isfinite(roots).all():
        raise FloatingPointError
    return np.asarray(np.linalg.inv(roots) if roots.ndim > 2 else dtrtri(roots, lower=1)[0])
