"""The default method: linearise about a path, smooth with the Kalman kernels, and repeat.

This is Gauss–Newton with multiple shooting, in time proportional to the length. The joint state is every
sequence's x followed by the forces' w. At the optimum, the smoother's covariances are the Laplace bands and
its likelihood is the Laplace evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.data import Index
from undertow.errors import TooLarge, UndertowError
from undertow.forces.forcing import Forcing
from undertow.forces.magnus import chunks, exponentials
from undertow.forces.problem import LEAST_NOISE, START_SPREAD, Moments, Path, Problem, System
from undertow.forces.simulation import recur
from undertow.gaussian import system as linear
from undertow.gaussian.engine import Run
from undertow.gaussian.kernels.layout import SCORE, SMOOTH, WIDE

_MOST_STATES = 500  # in the joint state: a row costs their cube, and Ctrl-C waits for a row
_SETTLED = 0.01  # the distance from the optimum, in posterior standard deviations
_PASSES = 60
_REMEMBERED = 5  # earlier passes, to extrapolate from


def grid(problem: Problem, system: System) -> Problem:
    """The problem on a grid that is fine enough for the Magnus step."""
    _, sequences, size = problem.values.shape
    joint = sequences * size + sum(kernel.states + 1 for kernel in system.kernels)
    if joint > _MOST_STATES:
        raise TooLarge(
            f"{sequences:,} sequences that share forces make a state of {joint:,} numbers, and the limit is "
            f"{_MOST_STATES:,}. If they do not share the same forces, pass them one at a time."
        )
    if system.noise < 0.01 * LEAST_NOISE * problem.size:
        raise UndertowError(
            f"noise is {system.noise:g}, which rounding would swamp beside values of {problem.size:g}. Make it "
            f"at least {0.02 * LEAST_NOISE * problem.size:.1g}."
        )
    longest = float(problem.gaps.max(initial=0))
    step = system.longest_step(longest, problem.tolerance(system)) if longest else 1.0
    nodes = problem.pieces(step).sum() + 1
    if nodes > 1e4 + 200 * len(problem.times):
        raise TooLarge(
            f"The system moves too fast for these times: it would take {nodes:.3g} steps to follow it. Check "
            "that beta and the length scales are in the units of the times (seconds, for dates)."
        )
    remedy = "Work through the data in parts."
    checks.fits_in_memory(f"Smoothing through {nodes:,.0f} steps", nodes * joint * (joint + 20), remedy)
    return problem.subdivided(step)


@dataclass
class _Linearised(linear.System):
    """Makes the moves of each block of rows when the engine asks, so that they never exist all at once."""

    make: Any = None

    def on(self, clock: Ints) -> tuple[Floats, Ints]:
        return self.make(int(clock[0]), int(clock[-1]) + 1)[0], clock - max(clock[0] - 1, 0)


class Found(NamedTuple):
    path: Path
    evidence: float
    settled: bool
    strain: Floats  # at each node, the largest of the forces and their derivatives, in prior standard deviations
    ratio: float = 0.1  # of a step to the one before, near the optimum
    ambiguous: tuple[float, ...] = ()  # the starts of gaps that the state may have crossed in another way


def _blend(paths: Sequence[Path], weights: Any) -> Path:
    return Path(*(np.tensordot(weights, parts, 1) for parts in zip(*paths, strict=True)))


def _extrapolated(trail: list[tuple[Path, Floats]]) -> Path:
    """Anderson's mix of some paths: the one in which the changes that led to them cancel best."""
    paths, changes = zip(*trail, strict=True)
    weights = np.linalg.lstsq((changes[-1] - np.array(changes[:-1])).T, changes[-1], rcond=1e-6)[0]
    return _blend(paths, [*weights, 1 - weights.sum()])


class Smoother:
    """One system on one grid."""

    def __init__(self, problem: Problem, system: System, sizes: Floats | None = None) -> None:
        self.problem, self.system = problem, system
        self.forcing = forcing = Forcing(system.kernels, problem.gaps)
        nodes, sequences, _ = problem.values.shape
        self.sizes = np.tile(problem.sizes(system) if sizes is None else sizes, sequences)
        self.split = split = len(self.sizes)
        self.size = size = split + forcing.size
        self.start = np.zeros((1, 2 * size + 1, size))
        wide, known, _ = linear.parts(self.start[0])
        np.fill_diagonal(wide[:split], START_SPREAD * self.sizes)
        np.fill_diagonal(known[split:, split:], forcing.stationary)
        self.sensors = np.zeros((1, split, size + split + 1))
        picks, noise, _ = linear.sensor_parts(self.sensors[0], size)
        np.fill_diagonal(picks, 1)
        np.fill_diagonal(noise, system.noise**2)
        values = problem.values.reshape(nodes, split)
        self.rows = linear.Rows(Index(np.array([0, nodes])), values, np.empty((nodes, 0)), np.arange(nodes))
        # Outside its span a sequence stands still, so that its prior is that of its own first row.
        self.moving = problem.alive[1:] & problem.alive[:-1]
        # What a step reads from w: the integrals and the new values, and their covariances with all of w.
        read = np.concatenate([forcing.integrals, forcing.values])
        scale = np.concatenate([forcing.length_scales, np.ones(len(forcing.values))])[:, None]
        self.means_read, self.noises_read = (forcing.transitions[:, read] * scale, forcing.noises[:, read] * scale)
        self.noise_read = self.noises_read[:, :, read] * scale.T
        self.means_read[:, np.arange(len(forcing.values), len(read)), forcing.values] -= 1  # value to change

    def moves(self, path: Path, slack: float, first: int, last: int) -> tuple[Floats, Floats]:
        """The start, and then the moves into rows `first` to `last`, linearised about `path`.

        Second comes the derivative of each step's x in its integrals and in its changes.
        `slack` adds noise to x: in the time that the forces take to move it by its size, this share of that.
        """
        steps, split = slice(max(first - 1, 0), last - 1), self.split
        gaps, which, states = self.problem.gaps[steps], self.forcing.which[steps], path.states[steps]
        inputs = path.integrals[steps], path.forces[1:][steps] - path.forces[steps]
        matrices = exponentials(self.system.generators, gaps, *inputs, slopes=True)
        count, sequences, size = states.shape
        moves = np.zeros((1 + max(count, 1), 2 * self.size + 1, self.size))
        moves[0] = self.start
        transition, noise, offset = linear.parts(moves[1 : 1 + count])
        blocks, moving = matrices[:, :1], self.moving[steps]
        if not moving.all():
            blocks, states = (np.where(moving[..., None, None], blocks, np.eye(size)), states * moving[..., None])
        square = transition[:, :split, :split].reshape(count, sequences, size, sequences, size)
        np.einsum("nsksl->nskl", square)[:] = blocks
        pushes = (states[:, None] @ matrices[:, 1:].swapaxes(2, 3)).reshape(count, matrices.shape[1] - 1, split)
        effects = pushes.swapaxes(1, 2)
        np.matmul(effects, self.means_read[which], out=transition[:, :split, split:])
        transition[:, split:, split:] = self.forcing.transitions[which]
        np.matmul(effects, self.noise_read[which] @ pushes, out=noise[:, :split, :split])
        np.matmul(effects, self.noises_read[which], out=noise[:, :split, split:])
        noise[:, split:, :split] = noise[:, :split, split:].swapaxes(1, 2)
        noise[:, split:, split:] = self.forcing.noises[which]
        np.matmul(-np.concatenate(inputs, axis=1)[:, None], pushes, out=offset[:, :, :split])
        if slack:
            variances = self.system.force_rate * gaps[:, None] * (slack * self.sizes) ** 2
            np.einsum("nii->ni", noise)[:, :split] += variances
        return moves, pushes

    def run(self, path: Path, slack: float = 0.0, width: int = 0, values: Floats | None = None) -> Any:
        """The evidence and the joint state's means, with `width` of its variances or covariances on each row."""
        # Blocks are filtered twice, which pays once the whole series is too large for the cache.
        block = max(8, 2**16 // self.size**2) if len(self.rows.values) * self.size**2 > 2**19 else None
        system = _Linearised(
            self.start, self.sensors, WIDE, correlated=False, block=block, make=partial(self.moves, path, slack)
        )
        rows = self.rows if values is None else replace(self.rows, values=values)
        means, spreads = np.empty((len(rows.values), self.size)), np.empty((len(rows.values), width))
        try:
            evidence = Run(system, rows, SMOOTH if width else SCORE, means, spreads).terms.item()
        except TooLarge:
            raise
        except UndertowError:
            raise FloatingPointError from None
        return evidence, means, spreads

    def path(self, means: Floats) -> Path:
        states = means[:, : self.split].reshape(self.problem.values.shape)
        return Path(states, *self.forcing.read(means[:, self.split :]))

    def moments(self, means: Floats, covs: Floats) -> Moments:
        """The marginals of the joint state."""
        (states, forces, _), at = self.path(means), self.split + self.forcing.values
        square = covs[:, : self.split, : self.split].reshape(*states.shape, *states.shape[1:])
        return Moments(states, np.einsum("nsksl->nskl", square), forces, covs[:, at[:, None], at])

    def settle(self, path: Path, until: float = _SETTLED, slack: float = 0.0, passes: int = _PASSES) -> Found:
        """Iterate from `path` to within `until` of an optimum.

        Long steps that stop shrinking are damped. Short ones that shrink slowly, as they do when the
        residuals are large, are extrapolated.
        """
        length, before, slowest, settled = 1.0, math.inf, 0.1, False
        trail: list[tuple[Path, Floats]] = []
        for _ in range(passes):
            try:
                evidence, means, variances = self.run(path, slack, self.size)
            except FloatingPointError:
                return Found(path, -math.inf, False, np.zeros(len(path.states)))
            new, sd = self.path(means), self.path(np.sqrt(variances) + 1e-150)
            change = np.concatenate([((new[at] - path[at]) / sd[at]).ravel() for at in (0, 1)])
            step = float(np.abs(change).max())
            # Steps shrink geometrically, which tells how far there is to go. If tiny ones do not, it is rounding.
            ratio = min(max(step / before, 0.1), 0.99)
            if step * ratio / (1 - ratio) <= until or before <= step < 1e-4:
                path, settled = new, True
                break
            trail = [*trail[-_REMEMBERED:], (new, change)] if step < 2 else []
            slowest = max(slowest, ratio) if len(trail) > 1 else 0.1
            if slowest > 0.3:
                path = _extrapolated(trail)
            else:
                length = min(1.0, 1.5 * length) if step < 0.9 * before else max(0.1, 0.6 * length)
                path = new if length == 1 else _blend([new, path], [length, 1 - length])
            before = step
        strain = np.abs(means[:, self.split :] * self.forcing.stationary).max(axis=1)
        return Found(path, evidence, settled, strain, slowest)

    def draw(self, path: Path, rng: np.random.Generator) -> Path:
        """From the posterior of the model linearised about `path`."""
        joint, split = np.zeros((len(self.rows.values), self.size)), self.split
        joint[0, :split] = START_SPREAD * self.sizes * rng.standard_normal(split)
        joint[:, split:] = self.forcing.shocks(rng)
        for part in chunks(len(joint) - 1, 64 * self.size**2):
            block = joint[part.start : part.stop + 1]
            moves, pushes = self.moves(path, 0.0, part.start + 1, part.start + len(block))
            values, integrals = self.forcing.read(block[:, split:])
            block[1:, :split] = np.einsum("nr,nrk->nk", np.hstack([integrals, values[1:]]), pushes)
            recur(np.ascontiguousarray(linear.parts(moves[1:])[0]), block[:, None])
        seen = joint[:, :split] + self.system.noise * rng.standard_normal(self.rows.values.shape)
        return self.path(joint + self.run(path, 0.0, self.size, self.rows.values - seen)[1])

    def evidence_by_sequence(self, path: Path) -> Floats:
        """Each sequence's log-likelihood given those before it."""
        totals, values = [self.run(path)[0]], self.problem.values.copy()
        for last in range(values.shape[1] - 1, 0, -1):
            values[:, last] = np.nan
            totals.append(self.run(path, values=values.reshape(len(values), -1))[0])
        return np.diff([0, *totals[::-1]])
