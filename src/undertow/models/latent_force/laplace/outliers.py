"""Rows that are far from where all the others put them. Each is left out if it is likelier an outlier than not."""

import math
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from undertow.arrays import Bools, Floats
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother
from undertow.models.latent_force.ode.problem import Moments, Problem, System
from undertow.models.latent_force.ode.rotations import facing

Smoother = TypeVar("Smoother", bound=LaplaceSmoother)
_SPIKE = 6.0  # times the lower quartile of the misses nearby: each outlier spoils five of them
_NEARBY = 15  # runs on each side
_LEAST_SQUARES = 50.0  # of an outlier's standardised error: real motion has heavier tails than a normal law
_ROUNDS = 12


def screened(problem: Problem, system: System) -> Problem:
    """The data without their `spikes`, if the system allows for outliers."""
    return problem.rejecting(problem.outlying | spikes(problem, system)) if system.outliers else problem


def spikes(problem: Problem, system: System) -> Bools:
    """From the data alone: the rows that lie in no run of five which a cubic fits about as well as it does others.

    These are only suspects, but with them in the data the smoother might not settle at all.
    """
    found, values = np.zeros(problem.values.shape[:2], bool), problem.values / problem.size
    for s in range(len(problem.spans)):
        columns = values[:, s, ~np.isnan(values[:, s]).all(axis=0)]
        kept = np.flatnonzero(~np.isnan(columns).any(axis=1) & (columns.shape[1] > 0))
        if len(kept) >= 10:
            found[kept, s] = _in_no_smooth_run(problem.times[kept], columns[kept], system.manifold == "quaternion")
    return found


def _in_no_smooth_run(times: Floats, values: Floats, signless: bool) -> Bools:
    runs = sliding_window_view(times / np.median(np.diff(times)), 5)
    lags = runs[:, :, None] - runs[:, None]
    weights = 1 / np.where(lags == 0, 1, lags).prod(axis=2)  # of a fourth divided difference
    rows = sliding_window_view(values, 5, axis=0).mT
    rows = facing(rows, rows[:, 2:3]) if signless else rows
    misses = np.linalg.norm((weights[:, None] @ rows)[:, 0], axis=1)
    # A long gap may miss by as much as the curve bends in it, and any row by its noise.
    misses /= np.maximum(np.linalg.norm(weights, axis=1), 1 / 3)
    nearby = sliding_window_view(np.pad(misses, _NEARBY, "reflect"), 2 * _NEARBY + 1)
    usual = np.maximum(np.partition(nearby, _NEARBY // 2)[:, _NEARBY // 2], np.quantile(misses, 0.25))
    rough = np.pad(misses > _SPIKE * usual + 1e-9, 4, constant_values=True)
    return np.asarray(sliding_window_view(rough, 5).all(axis=1))


def _peaks(scores: Floats) -> Bools:
    """The positive scores that are the largest within two rows: an outlier makes its neighbours look wrong too."""
    return np.asarray((scores > 0) & (scores >= sliding_window_view(np.pad(scores, 2), 5).max(axis=1)))


def _surprises(problem: Problem, system: System, moments: Moments) -> tuple[Floats, Floats]:
    """Given all the rows that are kept but itself: each row's squared standardised error, and the log of its
    predictive variance over that of an outlier."""
    seen, sd = ~np.isnan(problem.given), np.sqrt(system.variances)
    given = facing(problem.given, moments.states) if system.manifold == "quaternion" else problem.given
    errors, eye = np.where(seen, given - moments.states, 0), np.eye(len(sd))
    # About a row that is left out, the linearised path strays from the real one by the square of its spread.
    curved = (moments.state_cov.trace(axis1=2, axis2=3) / problem.size)[..., None, None] ** 2 * eye
    spread = np.where(problem.outlying[..., None, None], moments.state_cov + curved, -moments.state_cov)
    variances, axes = np.linalg.eigh(eye + spread / sd / sd[:, None] * (seen[..., None] & seen[..., None, :]))
    variances = variances.clip(min=1e-12)
    squares = (((errors / sd)[..., None, :] @ axes)[..., 0, :] ** 2 / variances).sum(axis=2)
    widths = np.log(variances).sum(axis=2) * np.where(problem.outlying, 1, -1)
    cells = np.log(math.tau * system.variances / (2 * problem.size) ** 2)
    widths += seen @ cells - (cells[0] if system.manifold else 0)
    return squares, widths


def _worst_kept(problem: Problem, scores: Floats) -> Bools:
    found = np.zeros(scores.shape, bool)
    for s in np.flatnonzero(((scores > 0) & ~problem.outlying).any(axis=0)).tolist():
        kept = np.flatnonzero(problem.seen[:, s].any(axis=1))
        found[kept[_peaks(scores[kept, s])], s] = True
    return found


def suspects(smoother: LaplaceSmoother, found: Found, rarity: float) -> Bools:
    """The rows that would be rare under a model which may itself have been fitted to outliers.

    By chance alone, the largest squared error is about twice the log of the rows. Theirs is `rarity` times it.
    """
    problem = smoother.problem
    squares, _ = _surprises(problem, smoother.system, smoother.posterior(found.path)[1])
    return _worst_kept(problem, squares - problem.seen.sum(axis=2) - rarity * math.log(2 * problem.tally[0].sum()))


def reject(smoother: Smoother, found: Found) -> tuple[Smoother, Found]:
    """Take rows out and put them back until the model agrees with the choice. Returns what is left, smoothed."""
    tried = {smoother.problem.outlying.tobytes()}
    for _ in range(_ROUNDS):
        if found.sd is None:
            break
        problem = smoother.problem
        chance = smoother.system.outliers
        squares, widths = _surprises(problem, smoother.system, smoother.posterior(found.path)[1])
        odds = np.minimum(math.log(chance / (1 - chance)) + (squares + widths) / 2, (squares - _LEAST_SQUARES) / 2)
        outlying = (problem.outlying & (odds > 0)) | _worst_kept(problem, odds)
        if outlying.tobytes() in tried:
            break
        tried.add(outlying.tobytes())
        smoother = type(smoother)(problem.rejecting(outlying), smoother.system)
        states = found.path.states
        states = facing(states, smoother.problem.values) if smoother.system.manifold == "quaternion" else states
        found = smoother.settle(found.path._replace(states=states))
    return smoother, found
