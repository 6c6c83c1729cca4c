"""Starting points for learning, from the data alone."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.models.latent_force.ode.magnus import exponentials
from undertow.models.latent_force.ode.problem import Problem, System
from undertow.models.linear_gaussian.processes import Process

_TURNS = 4  # the most whole turns between rows that are looked for
_SCANNED = 2000  # pairs of rows


class _Pairs:
    """The data on some nodes and on the next ones, in units of their size."""

    def __init__(self, problem: Problem, filled: Floats, nodes: Ints) -> None:
        alive = (problem.alive[nodes[1:]] & problem.alive[nodes[:-1]])[..., None] / problem.size
        self.gaps = np.diff(problem.times[nodes])
        self.before, self.after = filled[nodes[:-1]] * alive, filled[nodes[1:]] * alive

    def turns(self, basis: Floats, drift: Floats) -> Floats:
        """For each pair, the coefficients of the step that joins it, beyond a known drift."""
        none, field = np.empty((len(self.gaps), 0)), np.tensordot(drift, basis, 1)[None]
        on, back = (exponentials(sign * field, self.gaps / 2, none, none)[:, 0].mT for sign in (1, -1))
        before, after = self.before @ on, self.after @ back
        design = np.einsum("dkl,nsl->nskd", basis, (before + after) / 2).reshape(len(before), -1, len(basis))
        gram = design.mT @ design
        ridge = (1e-2 * np.einsum("ndd->n", gram) / len(basis) + 1e-12)[:, None, None] * np.eye(len(basis))
        turns = np.linalg.solve(gram + ridge, design.mT @ (after - before).reshape(len(before), -1, 1))[..., 0]
        # A chord overstates the angle of a large turn: it is 2 tan(angle / 2).
        chords = np.abs(np.linalg.eigvals(np.tensordot(turns, basis, 1)).imag).max(axis=1) + 1e-9
        return np.asarray(turns * (2 * np.arctan(chords / 2) / chords)[:, None])

    def fast_drift(self, basis: Floats) -> Floats | None:
        """A drift of more than half a turn between rows, if uneven times reveal one."""
        turns, gaps = self.turns(basis, np.zeros(len(basis))), self.gaps[:_SCANNED]
        axis = np.linalg.eigh(turns.T @ turns)[1][:, -1]
        rates, modes = np.linalg.eig(np.tensordot(axis, basis, 1))
        if (speed := np.abs(rates.imag).max()) < 0.1 or np.linalg.cond(modes) > 1e6:
            return None
        # How well each pair agrees after a turn about that axis is a sum over its modes.
        before, after = self.before[:_SCANNED], self.after[:_SCANNED]
        shares = ((after @ modes) * (before @ np.linalg.inv(modes).T)).sum(axis=1)
        speeds = np.linspace(-1, 1, 100 * _TURNS) * _TURNS * math.tau / np.median(gaps)
        angles = 1j * gaps[:, None] * rates.imag / speed
        agreements = np.array([(np.exp(each * angles) * shares).sum().real for each in speeds])
        losses = np.vdot(before, before) + np.vdot(after, after) - 2 * agreements
        slow = np.abs(speeds) * np.median(gaps) < math.pi
        return axis * speeds[losses.argmin()] / speed if losses.min() < 0.8 * losses[slow].min() else None


def from_data(problem: Problem, basis: Floats, kernels: tuple[Process, ...]) -> Iterator[list[System]]:
    """Regress differences of the data on the basis: the mean is the drift, the principal axes the forces.

    Close rows differ mostly by noise, so this is done over longer and longer strides.
    """
    filled, norms, rows = problem.interpolated(), np.linalg.norm(basis, axis=(1, 2)), problem.rows
    units = basis / norms[:, None, None]
    strides = [3**k for k in range(7) if k == 0 or len(rows) > 8 * 3**k]
    trials = [(_Pairs(problem, filled, rows[::stride]), np.zeros(len(basis))) for stride in strides]
    if (fast := trials[0][0].fast_drift(units)) is not None:
        trials.append((trials[0][0], fast))
    for pairs, known in trials:
        turns, gaps = pairs.turns(units, known), pairs.gaps
        gap, drift = float(np.median(gaps)), turns.sum(axis=0) / gaps.sum()
        spread = (turns - gaps[:, None] * drift).T / np.maximum(gaps, gap)
        variances, axes = np.linalg.eigh(spread @ spread.T / len(gaps))
        strengths = np.sqrt(variances.clip(min=max(0.01 * variances[-1], (0.1 / gaps.sum()) ** 2)))
        beta = np.vstack([known + drift, (axes * strengths).T[::-1][: len(kernels)]]) / norms
        # Unequal length scales let the forces find their own directions.
        scaled = [
            tuple(k.replace(length_scale=span * gap * 1.2**-r) for r, k in enumerate(kernels)) for span in (1.5, 4.0)
        ]
        yield [System(basis, beta, each, noise * problem.size) for each, noise in product(scaled, (0.03, 0.2))]
