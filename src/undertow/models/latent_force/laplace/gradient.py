"""The exact gradient of the Laplace evidence, at a cost that does not depend on the number of parameters.

The smoother's scores give the gradient of a linear model's likelihood by each of its matrices (Koopman and Shephard
1992), and the chain rule takes that back to the parameters and to the path about which the model was linearised.
The path is the smoother's own fixed point, so it moves with the parameters too. That part takes a few more passes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from undertow.algorithms.kalman import system as linear
from undertow.algorithms.kalman.kernels.layout import LEARN
from undertow.algorithms.kalman.run import Run, Scores
from undertow.arrays import Floats
from undertow.models.latent_force.laplace.iteration import Found
from undertow.models.latent_force.laplace.joint import JointSmoother, Steps
from undertow.models.latent_force.ode.forcing import Forcing
from undertow.models.latent_force.ode.magnus import exponentials_gradient
from undertow.models.latent_force.ode.simulation import recur

_NUDGE = 1e-5  # relative, for the derivative of a kernel's discrete steps
_MOST_PASSES = 25


class _Part(NamedTuple):
    """A gradient from one block of rows."""

    steps: slice
    by_numbers: Floats
    by_states: Floats  # on the node before each step
    by_inputs: Floats


class Gradient:
    """By beta, by each of the kernels' `names`, and by each coordinate's noise, end to end in one vector."""

    def __init__(self, smoother: JointSmoother, found: Found, names: tuple[str, ...]) -> None:
        self.smoother, self.path, self.found = smoother, found.path, found
        self.steps = lru_cache(1)(partial(smoother.transitions, found.path, 0.0))
        self.kernel_slopes = [self._kernel_slopes(name) for name in names]
        # The score of each transition's noise, that of each observation, and the mean on the row before.
        self.r, self.u, self.before = (
            np.empty((len(smoother.rows.values), width)) for width in (smoother.size, smoother.split, smoother.size)
        )

    def solve(self, is_enough: Callable[[Floats, float], bool]) -> Floats:
        """`is_enough` is shown the gradient so far, and about what it lacks for one standard error of a parameter.

        With T the smoother's map from a path to the next, this solves (I - Tᵀ) λ = the gradient by the path, by
        minimal residuals, and adds the gradient of λᵀ T.
        """
        direct, by_path = self._pass(self.steps, self.smoother.rows, self._of_evidence)
        assert self.found.sd is not None
        sd = self._joint(*self.found.sd, 1 / self.smoother.forcing.time_scales).ravel()
        target = left = by_path.ravel() * sd
        total, images, gradients = direct, list[Floats](), list[Floats]()
        while len(images) < _MOST_PASSES and not is_enough(total, length := float(np.linalg.norm(left))):
            gradient, by_path = self._of_mean((left / length / (sd + 1e-150)).reshape(by_path.shape))
            images.append(left / length - by_path.ravel() * sd)
            gradients.append(gradient)
            weights = np.linalg.lstsq(np.transpose(images), target)[0]
            total, left = direct + weights @ np.array(gradients), target - weights @ np.array(images)
        return total

    def _joint(self, states: Floats, forces: Floats, integrals: Floats, scales: Floats) -> Floats:
        """The parts of a path in their places in the joint state."""
        smoother, joint = self.smoother, np.zeros(self.r.shape)
        joint[:, : smoother.split] = states.reshape(len(joint), -1)
        joint[:, smoother.split + smoother.forcing.values] = forces
        joint[1:, smoother.split + smoother.forcing.integrals] = integrals * scales
        return joint

    def _kernel_slopes(self, name: str) -> list[Floats]:
        """The derivatives of the forces' tables. No kernel touches another's rows, so all are nudged at once."""
        kernels, forcing = self.smoother.system.kernels, self.smoother.forcing
        values = np.array([getattr(kernel, name, 0.0) for kernel in kernels])
        nudges, ends = _NUDGE * np.where(values > 0, values, 1), []
        for moved in (values - nudges * (values > 0), values + nudges * (values > 0)):
            pairs = zip(kernels, moved.tolist(), strict=True)
            others = [kernel.replace(**{name: value}) if value else kernel for kernel, value in pairs]
            other = Forcing(others, forcing.gaps, time_scales=forcing.time_scales)
            ends.append([other.transitions, other.noises, *other.inputs()])
        rows = [np.repeat(nudges, forcing.integrals + 1 - forcing.values)] * 2 + [np.tile(nudges, 2)] * 3
        return [(high - low) / (2 * each[:, None]) for low, high, each in zip(*ends, rows, strict=True)]

    def _pass(
        self, make: Callable[[int, int], Steps], rows: linear.Rows, visit: Callable[[Scores], _Part]
    ) -> tuple[Floats, Floats]:
        """Smooth, and add up the blocks' gradients by the parameters and by the path."""
        smoother, count = self.smoother, len(self.smoother.system.kernels)
        system = replace(smoother.template, make=make, continuous=True)  # so that each step has its own sums
        parts = Run(system, rows, LEARN, visit=visit, columns=3 * smoother.size + smoother.split).visits
        by_states, by_inputs = np.zeros(self.path.states.shape), np.zeros((len(self.r) + 1, 2 * count))
        for part in parts:
            by_states[part.steps], by_inputs[1:][part.steps] = part.by_states, part.by_inputs
        by_forces = -np.diff(by_inputs[:, count:], axis=0)
        by_path = self._joint(by_states, by_forces, by_inputs[1:-1, :count], smoother.forcing.time_scales)
        return np.sum([part.by_numbers for part in parts], axis=0), by_path

    def _columns(self, scores: Scores) -> tuple[Floats, Floats, Floats]:
        n, p = self.smoother.size, self.smoother.split
        return scores.table[:, :n], scores.table[:, n : n + p], scores.table[:, 2 * n + p :]

    def _of_evidence(self, scores: Scores) -> _Part:
        n, p, rows = self.smoother.size, self.smoother.split, scores.rows
        r, u, before = self.r[rows], self.u[rows], self.before[rows] = self._columns(scores)
        sums = scores.sums.transitions.reshape(-1, 2, scores.size, scores.size)[scores.which, :, :n, :n]
        by_transition = r[:, :, None] * before[:, None] - sums[:, 1]
        by_noise = (r[:, :, None] * r[:, None] - sums[:, 0]) / 2
        by_variances = ((u * u).sum(axis=0) - scores.sums.variances[:: p + 1]) / 2
        return self._chain(rows, by_transition, by_noise, r, by_variances)

    def _of_mean(self, weights: Floats) -> tuple[Floats, Floats]:
        """The gradients of a weighted sum of the smoothed means.

        That sum is the change in the evidence if the prior is tilted by the weights, which only moves the means
        of the prior's noises. So one pass with those means, and with data of 0, gives the changes in the scores.
        """
        smoother, pulls = self.smoother, weights.copy()
        block = smoother.template.block or len(pulls)
        for first in range(0, len(pulls), block)[::-1]:
            last, low = min(first + block, len(pulls)), max(first - 1, 0)
            moves = linear.transition_parts(self.steps(first, last).packed[1 : last - low])[0]
            pulls[low:last] = recur(moves[::-1].mT.copy(), pulls[low:last][::-1, None].copy())[::-1, 0]

        def tilted(first: int, last: int) -> Steps:
            steps, low = self.steps(first, last), max(first - 1, 0)
            wide, noise, offset = linear.transition_parts(packed := steps.packed.copy())
            offset[: last - low] = pulls[low:last, None] @ noise[: last - low]
            offset[0] += pulls[0] @ wide[0] @ wide[0].T
            return steps._replace(packed=packed)

        def visit(scores: Scores) -> _Part:
            rows, (r, u, before) = scores.rows, self._columns(scores)
            r = r + pulls[rows]
            by_transition = r[:, :, None] * self.before[rows, None] + self.r[rows, :, None] * before[:, None]
            half = r[:, :, None] * self.r[rows, None] / 2
            return self._chain(rows, by_transition, half + half.mT, r, (u * self.u[rows]).sum(axis=0))

        return self._pass(tilted, replace(smoother.rows, values=0 * smoother.rows.values), visit)

    def _chain(
        self, rows: slice, by_transition: Floats, by_noise: Floats, by_offset: Floats, by_variances: Floats
    ) -> _Part:
        """The chain rule through `JointSmoother.transitions`, from gradients by the transitions into some rows."""
        smoother, system, forcing = self.smoother, self.smoother.system, self.smoother.forcing
        _, matrices, states, inputs, pushes = self.steps(rows.start, rows.stop)
        steps, into = slice(max(rows.start - 1, 0), rows.stop - 1), slice(0 if rows.start else 1, None)
        x, w, which = slice(smoother.split), slice(smoother.split, None), forcing.which[steps]
        by_F, by_Q, by_c = by_transition[into], by_noise[into], by_offset[into, None, x]
        spread, (count, sequences, size) = pushes @ by_Q[:, x], states.shape

        by_pushes = smoother.means_read[which] @ by_F[:, x, w].mT - inputs[:, :, None] * by_c
        by_pushes += 2 * (smoother.noise_read[which] @ spread[..., x] + smoother.noises_read[which] @ by_Q[:, w, x])
        by_pushes = by_pushes.reshape(count, inputs.shape[1], sequences, size)
        signs = smoother.signs(self.path, steps, matrices)
        factors = smoother.moving[steps, :, None] * (1.0 if signs is None else signs)
        blocks = np.einsum("nsksl->nskl", by_F[:, x, x].reshape(count, sequences, size, sequences, size))
        by_step = (blocks * factors[..., None]).sum(axis=1, keepdims=True)
        by_matrices = np.concatenate([by_step, by_pushes.mT @ states[:, None]], axis=1)
        integrals, changes = np.split(inputs, 2, axis=1)
        by_generators, by_inputs = exponentials_gradient(
            system.generators, smoother.problem.gaps[steps], integrals, changes, by_matrices
        )
        by_numbers = [np.tensordot(by_generators, system.basis, ([1, 2], [1, 2])).ravel()]

        by_tables = by_F[:, w, w], by_Q[:, w, w], pushes @ by_F[:, x, w], 2 * spread[..., w], spread[..., x] @ pushes.mT
        for slopes in self.kernel_slopes:
            terms = [np.einsum("nij,nij->i", by, slope[which]) for by, slope in zip(by_tables, slopes, strict=True)]
            of_inputs = np.reshape(terms[2:], (-1, len(system.kernels))).sum(axis=0)
            by_numbers.append(np.add.reduceat(terms[0] + terms[1], forcing.values) + of_inputs)
        by_numbers.append(2 * np.sqrt(system.variances) * by_variances.reshape(sequences, size).sum(axis=0))
        by_states = (by_pushes @ matrices[:, 1:]).sum(axis=1) * factors
        return _Part(steps, np.concatenate(by_numbers), by_states, by_inputs - np.vecdot(pushes, by_c))
