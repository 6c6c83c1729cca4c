"""The Picard layers as a linear-Gaussian chain, and EM on it.

    z_0 ~ N(μ ⊗ 1, spread² I),   z_m ~ N(P z_{m−1}, I / λ),   y ~ N(H z_M, σ² I)

A layer stacks a trajectory coordinate by coordinate. P copies the anchor's state to every node and adds the
integral of A(t) z from there. Each window of time has its own chain, and all share the forces.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from undertow.arrays import Bools, Floats
from undertow.learning import Learner
from undertow.models.latent_force.ode.problem import Problem, System


class Window(NamedTuple):
    nodes: slice
    anchor: int  # counted from the window's first node
    integral: Floats  # W: the signed trapezoid integral from the anchor to each node

    @classmethod
    def over(cls, times: Floats, first: int, last: int, anchor: int) -> "Window":
        halves = np.diff(times[first : last + 1], prepend=times[first]) / 2
        integral = (halves[:, None] * (np.eye(len(halves)) + np.eye(len(halves), k=-1))).cumsum(axis=0)
        return cls(slice(first, last + 1), anchor - first, integral - integral[anchor - first])

    def picard(self, field: Floats) -> Floats:
        """P, for A(t) on the window's nodes."""
        count, size = field.shape[:2]
        operator = self.integral[:, None, :] * field.transpose(1, 2, 0)[:, None]
        operator[np.arange(size), :, np.arange(size), self.anchor] += 1
        return operator.reshape(size * count, -1)


class Moments(NamedTuple):
    """What the E-step gives for one window, summed over layers and sequences."""

    log_likelihood: float
    psi0: Floats  # E[z_{m-1} z_{m-1}ᵀ]
    psi1: Floats  # E[z_m z_{m-1}ᵀ]
    psi2: float  # E[z_mᵀ z_m]
    error: float  # E‖y − H z_M‖²
    first: Floats  # E[z_0] of each sequence


def smooth_layers(
    picard: Floats, order: int, start: Floats, spread: float, precision: float, values: Floats, noise: float
) -> Moments:
    """The E-step. `start` and `values` have a column for each sequence.

    Only the last layer is observed, so conditioning on it directly is the Kalman smoother of the chain. The
    prior covariances serve all sequences, and the gains all those with the same gaps.
    """
    size, sequences = start.shape
    means, covs = np.empty((order + 1, size, sequences)), np.empty((order + 1, size, size))
    means[0], covs[0], lagged, jolt = start, spread**2 * np.eye(size), 0.0, np.eye(size) / precision
    for m in range(order):
        step = picard @ covs[m]
        means[m + 1], covs[m + 1], lagged = picard @ means[m], step @ picard.T + jolt, lagged + step
    psi0, psi1 = sequences * covs[:-1].sum(axis=0), sequences * lagged
    psi2, error, log_likelihood = sequences * np.einsum("mii->", covs[1:]), 0.0, 0.0
    groups: dict[bytes, list[int]] = {}
    for s, missing in enumerate(np.isnan(values).T):
        groups.setdefault(missing.tobytes(), []).append(s)
    for members in groups.values():
        seen, count = np.flatnonzero(~np.isnan(values[:, members[0]])), len(members)
        if not len(seen):
            continue
        root = np.linalg.cholesky(covs[-1][seen][:, seen] + noise**2 * np.eye(len(seen)))
        whiten = dtrtri(root, lower=1)[0]
        reach = np.zeros((order + 1, len(seen), size))  # Γ^{-1/2} H P^{M-m}
        reach[-1][:, seen] = whiten
        for m in range(order, 0, -1):
            reach[m - 1] = reach[m] @ picard
        gains = reach @ covs
        surprise = whiten @ (values[seen] - means[-1, seen])[:, members]
        means[:, :, members] += gains.swapaxes(1, 2) @ surprise
        earlier, later = gains[:-1].reshape(-1, size), gains[1:].reshape(-1, size)
        psi0, psi1 = psi0 - count * earlier.T @ earlier, psi1 - count * later.T @ earlier
        psi2 -= count * np.vdot(later, later)
        left = noise**2 * whiten.T @ surprise
        error += np.vdot(left, left) + count * noise**2 * (len(seen) - noise**2 * np.vdot(whiten, whiten))
        log_likelihood -= count * (np.log(root.diagonal()).sum() + len(seen) * math.log(math.tau) / 2)
        log_likelihood -= np.vdot(surprise, surprise) / 2
    earlier, later = (part.swapaxes(1, 2).reshape(-1, size) for part in (means[:-1], means[1:]))
    psi0, psi1, psi2 = psi0 + earlier.T @ earlier, psi1 + later.T @ earlier, psi2 + np.vdot(later, later)
    return Moments(log_likelihood, psi0, psi1, float(psi2), error, means[0])


def quadratic(window: Window, basis: Floats, moments: Moments) -> tuple[Floats, Floats, float]:
    """J, b and a constant, with which E‖z_m − P z_{m−1}‖² sums to `cᵀJc − 2bᵀc + constant`.

    c[n, d] is the coefficient of basis matrix d at node n. It is linear in the forces and in beta, so this
    one quadratic gives both of their M-steps, with no Kronecker product.
    """
    (count, size), integral, anchor = (len(window.integral), basis.shape[1]), window.integral, window.anchor
    psi0, psi1 = (psi.reshape(size, count, size, count) for psi in (moments.psi0, moments.psi1))
    pairs = np.tensordot(basis.swapaxes(1, 2)[:, None] @ basis, psi0, ([2, 3], [0, 2]))
    curvature = (pairs * (integral.T @ integral)).transpose(2, 0, 3, 1).reshape(count * len(basis), -1)
    pull = np.einsum("kjln,jn->nkl", psi1 - psi0[:, anchor, None], integral).reshape(count, -1)
    constant = count * psi0[:, anchor, :, anchor].trace() - 2 * np.einsum("kjk->", psi1[..., anchor])
    return curvature, (pull @ basis.reshape(len(basis), -1).T).ravel(), moments.psi2 + constant


class Guess(NamedTuple):
    u: Floats  # the whitened forces
    beta: Floats
    anchors: Floats  # μ, (windows, S, K)
    precision: float  # λ
    noise: float


class Chain(Learner[Guess]):
    """EM for the forces, μ and λ; also for the `free` entries of beta and, if `floor` is given, for σ."""

    def __init__(
        self,
        problem: Problem,
        system: System,
        factor: Floats,
        windows: Sequence[Window],
        order: int,
        free: Bools | None = None,
        floor: float | None = None,
    ) -> None:
        self.basis, self.factor, self.windows, self.order = system.basis, factor, windows, order
        self.free = np.zeros(system.beta.shape, bool) if free is None else free
        self.floor, self.spread = floor, float(problem.sizes(system).max())
        # Without this prior on beta, the forces would shrink to nothing and beta grow to make up for them.
        self.beta_unit = system.beta_unit()
        self.values = [problem.values[w.nodes].transpose(2, 0, 1).reshape(-1, len(problem.spans)) for w in windows]
        self.observations = sum(int((~np.isnan(values)).sum()) for values in self.values)
        self.free_parameters = int(self.free.sum())

    def _drive(self, u: Floats) -> Floats:
        """The forces after a column of ones, which beta turns into coefficients."""
        return np.column_stack([np.ones(len(self.factor)), self.factor @ u])

    def statistics(self, parameters: Guess, shard: Collection[Floats]) -> tuple[float, list[Moments]]:
        u, beta, anchors, precision, noise = parameters
        field, found = np.tensordot(self._drive(u) @ beta, self.basis, 1), []
        for window, anchor, values in zip(self.windows, anchors, shard, strict=True):
            start = np.repeat(anchor.T, len(window.integral), axis=0)
            picard = window.picard(field[window.nodes])
            found.append(smooth_layers(picard, self.order, start, self.spread, precision, values, noise))
        return sum(moments.log_likelihood for moments in found), found

    def log_prior(self, parameters: Guess) -> float:
        scaled = (parameters.beta / self.beta_unit)[self.free]
        return -float(parameters.u @ parameters.u + scaled @ scaled) / 2

    def normal_equations(self, guess: Guess, forms: Sequence[tuple[Floats, Floats, float]]) -> tuple[Floats, Floats]:
        """The M-step of the forces, λJ + I and λb, in terms of u."""
        curvature, pull = np.eye(len(guess.u)), np.zeros(len(guess.u))
        for window, (weights, linear, _) in zip(self.windows, forms, strict=True):
            effect = (guess.beta[1:].T @ self.factor[window.nodes]).reshape(len(linear), -1)
            curvature += guess.precision * effect.T @ (weights @ effect)
            pull += guess.precision * effect.T @ (linear - weights @ np.tile(guess.beta[0], len(window.integral)))
        return curvature, pull

    def update(self, parameters: Guess, statistics: list[Moments]) -> Guess:
        _, beta, anchors, precision, noise = parameters
        forms = [quadratic(w, self.basis, moments) for w, moments in zip(self.windows, statistics, strict=True)]
        u = np.asarray(np.linalg.solve(*self.normal_equations(parameters, forms)))
        # The same quadratic, now in beta, at the new forces.
        drive, width = self._drive(u), len(self.basis)
        curvature, pull, constant = np.zeros((beta.size, beta.size)), np.zeros(beta.size), 0.0
        for window, (weights, linear, rest) in zip(self.windows, forms, strict=True):
            effect = (drive[window.nodes, None, :, None] * np.eye(width)[:, None]).reshape(len(linear), -1)
            curvature, pull = curvature + effect.T @ weights @ effect, pull + effect.T @ linear
            constant += rest
        flat, free = beta.flatten(), self.free.ravel()
        if free.any():
            prior = np.diag(np.resize(self.beta_unit, beta.size)[free] ** -2.0) / precision
            target = pull[free] - curvature[free][:, ~free] @ flat[~free]
            flat[free] = np.linalg.solve(curvature[free][:, free] + prior, target)
        jolts = constant + float(flat @ (curvature @ flat - 2 * pull))
        precision = self.order * sum(moments.first.size for moments in statistics) / jolts
        if self.floor is not None:
            noise = max(self.floor, math.sqrt(sum(each.error for each in statistics) / self.observations))
        _, sequences, size = anchors.shape
        anchors = np.array([each.first.reshape(size, -1, sequences).mean(axis=1).T for each in statistics])
        return Guess(u, flat.reshape(beta.shape), anchors, precision, noise)

    def pack(self, parameters: Guess) -> Floats:
        u, beta, anchors, precision, noise = parameters
        scales = np.log([precision * self.spread**2, noise / self.spread])
        return np.concatenate([u, (beta / self.beta_unit)[self.free], anchors.ravel() / self.spread, scales])

    def unpack(self, vector: Floats, like: Guess) -> Guess:
        u, free, anchors = np.split(vector[:-2], np.cumsum([len(like.u), self.free_parameters]))
        beta = like.beta.copy()
        beta[self.free] = free * np.broadcast_to(self.beta_unit, beta.shape)[self.free]
        noise = like.noise if self.floor is None else max(self.floor, math.exp(vector[-1]) * self.spread)
        anchors = anchors.reshape(like.anchors.shape) * self.spread
        return Guess(u, beta, anchors, math.exp(vector[-2]) / self.spread**2, noise)

    def model(self, parameters: Guess) -> Guess:
        return parameters

    def estimates(self, parameters: Guess) -> Mapping[str, Floats]:
        return {"beta": parameters.beta}
