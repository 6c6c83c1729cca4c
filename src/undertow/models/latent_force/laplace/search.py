"""The smoother's best optimum: from the data, then with annealed slack, then by retrying each doubtful place.

A turn of nearly π between rows can be read the wrong way round. That leaves large residuals, or a force with
a jerk that strains its prior, and both are local: a long series is mended piece by piece.
"""

import math
from collections.abc import Iterator

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother
from undertow.models.latent_force.laplace.joint import JointSmoother
from undertow.models.latent_force.ode.problem import Path, Problem, System

_LEVELS = np.linspace(-3.3, 3.3, 12)  # of a force, to retry a place from
_CONTEXT = 6  # rows on each side of it
_UNLIKELY = 7.0  # the loss of log evidence at which another optimum is ignored: odds of 1 in 1,000


def _joined(engine: LaplaceSmoother, forces: Floats) -> Path:
    """States that join the data up under these forces: about x = 0 the smoother leaves the forces out."""
    path = engine.problem.path(np.zeros_like(engine.problem.values), forces)
    return path._replace(states=engine.settle(path, slack=2.0, passes=1).path.states)


def _anneal(engine: LaplaceSmoother, path: Path, slack: float) -> Found:
    while slack > 3 * engine.problem.tolerance(engine.system):
        path, slack = engine.settle(path, 0.3, slack, 8).path, slack / 3
    return engine.settle(path)


def _beats(new: Found, old: Found) -> bool:
    return (new.settled, new.evidence) > (old.settled, old.evidence + 0.1)


def first_guess(engine: LaplaceSmoother) -> Found:
    """The optimum nearest to the data with no force."""
    pilot = engine.pilot()
    path = _joined(pilot, np.zeros((len(engine.problem.times), len(engine.system.kernels))))
    # A little slack keeps the first errors of a long series from spreading along it.
    if len(path.states) > 100:
        for slack in (0.05, 0.02):
            path = pilot.settle(path, slack=slack, passes=1).path
    return engine.follow(pilot.settle(path))


def search(engine: LaplaceSmoother) -> Found:
    """The best optimum that can be found."""
    best = first_guess(pilot := engine.pilot())
    if not best.settled or pilot.problem.misfit(best.path.states, pilot.system.noise)[1]:
        again = _anneal(pilot, _joined(pilot, np.zeros_like(best.path.forces)), 0.3)
        best = again if _beats(again, best) else best
    if not best.evidence > -math.inf:
        return engine.follow(best)
    path, ambiguous = _mend(pilot, best)
    if path is not best.path and _beats(again := pilot.settle(path), best):
        best = again
    return engine.follow(best._replace(ambiguous=tuple(sorted(ambiguous))))


def _doubts(problem: Problem, system: System, found: Found) -> Floats:
    """For each gap between rows, a score that is above 1 if it is worth a retry."""
    rows = problem.rows
    gaps = np.diff(problem.times[rows])
    strains = np.maximum(np.maximum.reduceat(found.strain[: rows[-1]], rows[:-1]), found.strain[rows[1:]])
    doubts = [
        problem.residuals(found.path.states, system.noise)[2][1:],
        strains / math.sqrt(2 * math.log(50 * len(rows))),
    ]
    # Across a long gap, the prior leaves the number of whole turns open.
    return np.asarray(np.max([*doubts, *(system.rates[1:] * system.integral_sd(gaps) / 2).T], axis=0))


def _differ(one: Path, other: Path, steps: slice, system: System) -> bool:
    """Whether two paths cross some steps with unlike forces, or by another number of turns."""
    turn = np.abs((one.integrals - other.integrals)[steps].sum(axis=0)) @ system.rates[1:]
    return bool(turn > 2 or np.abs(one.forces - other.forces)[steps].max() > 0.7)


def _trials(forces: Floats, rows: Ints, gap: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Other forces across one gap: at each level, and then with some of its neighbours."""
    count = forces.shape[1]
    for trial in range(2 * len(_LEVELS)):
        left, right = rng.integers(0, 3, 2) * (trial >= len(_LEVELS))
        other, stretch = forces.copy(), slice(rows[max(gap - left, 0)], rows[min(gap + 1 + right, len(rows) - 1)] + 1)
        other[stretch] = rng.choice(_LEVELS, count)
        other[stretch, trial % count] = _LEVELS[trial % len(_LEVELS)]
        yield other


def _mend(engine: LaplaceSmoother, whole: Found) -> tuple[Path, list[float]]:
    """The path with better optima spliced in, and the times after which another force fits about as well."""
    problem, system, ambiguous = engine.problem, engine.system, []
    rows, path = problem.rows, whole.path
    if len(rows) < 2 or not system.force_rate:
        return path, []
    doubts, rng = _doubts(problem, system, whole), np.random.default_rng(0)
    patience = min(20, 3 + len(rows) // 100)  # places that may fail to improve
    for _ in range(len(rows)):
        if not patience or doubts[gap := int(doubts.argmax())] <= 1:
            break
        low, high = max(gap - _CONTEXT, 0), min(gap + 1 + _CONTEXT, len(rows) - 1)
        nodes, steps = slice(rows[low], rows[high] + 1), slice(rows[low], rows[high])
        piece = JointSmoother(Problem(problem.times[nodes], problem.values[nodes], problem.spans), system, engine.sizes)
        best = before = piece.settle(Path(path.states[nodes], path.forces[nodes], path.integrals[steps]))
        optima = [before]
        for forces in _trials(before.path.forces, rows[low : high + 1] - rows[low], gap - low, rng):
            found = piece.settle(piece.settle(_joined(piece, forces), 0.3, 0.1, 3).path, passes=30)
            optima.append(found)  # even one that has not quite settled shows that another path fits
            best = found if found.settled and _beats(found, best) else best
        inside = slice(rows[gap] - rows[low], rows[gap + 1] - rows[low])
        rivals = (other.path for other in optima if other.evidence > best.evidence - _UNLIKELY)
        if any(_differ(rival, best.path, inside, system) for rival in rivals):
            ambiguous.append(float(problem.times[rows[gap]]))
        if best is before:
            patience, doubts[gap] = patience - 1, 0
            continue
        path = Path(*(part.copy() for part in path)) if path is whole.path else path
        path.states[nodes], path.forces[nodes], path.integrals[steps] = best.path
        doubts[low:high] = _doubts(piece.problem, system, best)
        doubts[gap] = 0
    return path, ambiguous
