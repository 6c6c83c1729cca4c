"""All sequences as one state of the Kalman kernels: each sequence's x, followed by the forces' w.

Time is in proportion to the length, and to the cube of the number of sequences.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from undertow.algorithms.kalman import system as linear
from undertow.algorithms.kalman.kernels.layout import FILTER, NEVER, SCORE, SMOOTH
from undertow.algorithms.kalman.run import Run
from undertow.arrays import Floats, Ints
from undertow.data import Index
from undertow.errors import TooLarge, UndertowError
from undertow.models.latent_force.laplace.iteration import LaplaceSmoother, Step
from undertow.models.latent_force.ode.forcing import Forcing
from undertow.models.latent_force.ode.magnus import chunks, exponentials
from undertow.models.latent_force.ode.problem import START_SPREAD, End, Moments, Normal, Path, Problem, System
from undertow.models.latent_force.ode.simulation import recur

MOST_STATES = 500  # a row costs their cube, and Ctrl-C waits for a row


def smooth(system: linear.System, rows: linear.Rows, width: int, goal: int = SMOOTH) -> tuple[float, Floats, Floats]:
    """The log-likelihood and the means, with `width` of the variances or covariances on each row."""
    means, covariances = np.empty((len(rows.values), system.transitions.shape[2])), np.empty((len(rows.values), width))
    try:
        return float(Run(system, rows, goal, means, covariances).terms.sum()), means, covariances
    except TooLarge:
        raise
    except UndertowError:
        raise FloatingPointError from None


class Steps(NamedTuple):
    """Some steps of the linearised model, and what they were made from."""

    packed: Floats  # the start, and then each step's transition
    matrices: Floats  # (steps, 1 + 2 R, K, K): the Magnus step, and its derivatives in the integrals and changes
    states: Floats  # (steps, S, K): those that it is linearised about, and 0 where a sequence stands still
    inputs: Floats  # (steps, 2 R): the integrals and changes that it is linearised about
    pushes: Floats  # (steps, 2 R, S K): the derivatives of x in those


@dataclass
class LazySystem(linear.System):
    """Makes the transitions of each block of rows when the filter asks, so that they never exist all at once."""

    make: Callable[[int, int], Steps] | None = None

    def on(self, clock: Ints) -> tuple[Floats, Ints]:
        assert self.make is not None
        return self.make(int(clock[0]), int(clock[-1]) + 1).packed, clock - max(clock[0] - 1, 0)


class JointSmoother(LaplaceSmoother):
    def __init__(self, problem: Problem, system: System, sizes: Floats | None = None) -> None:
        super().__init__(problem, system, sizes)
        self.forcing = forcing = Forcing(system.kernels, problem.gaps)
        nodes, sequences, _ = problem.values.shape
        self.scales = np.tile(self.sizes, sequences)
        self.split = split = len(self.scales)
        self.size = size = split + forcing.size
        self.template = template = LazySystem.zeros(size, split)
        template.square_root = NEVER
        if problem.start is None:
            template.prior = np.ones(size)
            np.fill_diagonal(template.view("initial")[0, :split], START_SPREAD * self.scales)
            np.fill_diagonal(template.view("initial_cov")[0, split:, split:], forcing.stationary)
        else:
            template.view("initial_mean")[0], template.view("initial_cov")[0] = problem.start
        np.fill_diagonal(template.view("observation")[0], 1)
        np.fill_diagonal(template.view("observation_cov")[0], np.tile(system.variances, sequences))
        if nodes * size**2 > 2**19:  # blocks are filtered twice, which pays once the series is too large for the cache
            template.block = max(8, 2**16 // size**2)
        values = problem.values.reshape(nodes, split)
        self.rows = linear.Rows(Index(np.array([0, nodes])), values, np.empty((nodes, 0)), np.arange(nodes))
        # Outside its span a sequence stands still, so that its prior is that of its own first row.
        self.moving = problem.alive[1:] & problem.alive[:-1]
        self.means_read, self.noises_read, self.noise_read = forcing.inputs()

    def transitions(self, path: Path, slack: float, first: int, last: int) -> Steps:
        """The start, and then the transitions into rows `first` to `last`, linearised about `path`."""
        steps, split = slice(max(first - 1, 0), last - 1), self.split
        gaps, which, states = self.problem.gaps[steps], self.forcing.which[steps], path.states[steps]
        inputs = path.integrals[steps], path.forces[1:][steps] - path.forces[steps]
        matrices = exponentials(self.system.generators, gaps, *inputs, slopes=True)
        count, sequences, size = states.shape
        packed = linear.System.zeros(self.size, 0, steps=count).transitions
        packed[0] = self.template.transitions[0]
        transition, noise, offset = linear.transition_parts(packed[1 : 1 + count])
        blocks, moving = matrices[:, :1], self.moving[steps]
        if (signs := self.signs(path, steps, matrices)) is not None:
            blocks, states = blocks * signs[..., None], states * signs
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
        np.matmul(-(read := np.concatenate(inputs, axis=1))[:, None], pushes, out=offset[:, :, :split])
        if slack:
            variances = self.system.force_rate * gaps[:, None] * (slack * self.scales) ** 2
            np.einsum("nii->ni", noise)[:, :split] += variances
        return Steps(packed, matrices, states, read, pushes)

    def signs(self, path: Path, steps: slice, matrices: Floats) -> Floats | None:
        """A quaternion and its negative are one rotation, so a step changes the sign wherever the path does.

        Returns -1 for those steps and sequences, and 1 for the rest; or None if there are no such steps.
        """
        if self.system.manifold != "quaternion":
            return None
        flipped = np.vecdot(path.states[steps] @ matrices[:, 0].mT, path.states[1:][steps]) < 0
        return np.where(flipped, -1.0, 1.0)[..., None] if flipped.any() else None

    def _run(self, path: Path, slack: float, width: int, rows: linear.Rows) -> tuple[float, Floats, Floats]:
        system = replace(self.template, make=partial(self.transitions, path, slack))
        evidence, means, covariances = smooth(system, rows, width, SMOOTH if width else SCORE)
        return evidence + self.offset, means, covariances

    def path(self, means: Floats) -> Path:
        states = means[:, : self.split].reshape(self.problem.values.shape)
        return Path(states, *self.forcing.read(means[:, self.split :]))

    def strain(self, means: Floats) -> Floats:
        return np.asarray(np.abs(means[:, self.split :] * self.forcing.stationary).max(axis=1))

    def step(self, path: Path, slack: float) -> Step:
        evidence, means, variances = self._run(path, slack, self.size, self.rows)
        return Step(evidence, self.path(means), self.path(np.sqrt(variances)), self.strain(means))

    def evidence(self, path: Path) -> float:
        return self._run(path, 0.0, 0, self.rows)[0]

    def posterior(self, path: Path) -> tuple[float, Moments, list[End]]:
        evidence, means, covs = self._run(path, 0.0, self.size**2, self.rows)
        covs, shape = covs.reshape(-1, self.size, self.size), self.problem.values.shape
        state_cov = np.einsum("nsksl->nskl", covs[:, : self.split, : self.split].reshape(*shape, *shape[1:]))
        crossed = covs[[0, -1], : self.split, self.split :].reshape(2, *shape[1:], -1)
        return evidence, *self.moments(self.path(means).states, state_cov, crossed, means, covs)

    def filtered(self, path: Path) -> tuple[float, Normal]:
        """The evidence without its `offset`, and the joint state on the last node."""
        system = replace(self.template, make=partial(self.transitions, path, 0.0))
        evidence, means, covs = smooth(system, self.rows, self.size**2, FILTER)
        return evidence, Normal(means[-1], covs[-1].reshape(self.size, self.size))

    def moments(
        self, states: Floats, state_cov: Floats, crossed: Floats, means: Floats, covs: Floats
    ) -> tuple[Moments, list[End]]:
        """The states' moments, and their covariances with w at both ends, joined by w's from the joint state's."""
        hidden, cov, at = means[:, self.split :], covs[:, self.split :, self.split :], self.forcing.values
        ends = [End(states[n], state_cov[n], crossed[n], hidden[n], cov[n]) for n in (0, -1)]
        return Moments(states, state_cov, hidden[:, at], cov[:, at[:, None], at]), ends

    def simulate(self, path: Path, start: Floats, rng: np.random.Generator) -> Floats:
        """A draw of the joint state from the linearised model without its offsets, with x from `start`."""
        joint, split = np.zeros((len(self.rows.values), self.size)), self.split
        joint[0, :split], joint[:, split:] = start, self.forcing.shocks(rng)
        for part in chunks(len(joint) - 1, 64 * self.size**2):
            block = joint[part.start : part.stop + 1]
            packed, *_, pushes = self.transitions(path, 0.0, part.start + 1, part.start + len(block))
            values, integrals = self.forcing.read(block[:, split:])
            block[1:, :split] = np.einsum("nr,nrk->nk", np.hstack([integrals, values[1:]]), pushes)
            recur(np.ascontiguousarray(linear.transition_parts(packed[1:])[0]), block[:, None])
        return joint

    def draws(self, path: Path, count: int, rng: np.random.Generator) -> Iterator[Path]:
        for _ in range(count):
            joint = self.simulate(path, START_SPREAD * self.scales * rng.standard_normal(self.split), rng)
            noise = self.system.noise * rng.standard_normal(self.problem.values.shape)
            seen = joint[:, : self.split] + noise.reshape(len(joint), -1)
            rows = replace(self.rows, values=self.rows.values - seen)
            yield self.path(joint + self._run(path, 0.0, self.size, rows)[1])
