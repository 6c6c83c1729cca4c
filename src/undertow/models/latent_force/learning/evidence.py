"""Beta, the kernels' numbers and the noise, by maximising the evidence: the forces are integrated out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Bools, Floats
from undertow.compiled.threads import parallel_map
from undertow.learning import Learner
from undertow.learning.constraints import Constraints, Ties
from undertow.learning.parameters import Parameter, ParameterSet
from undertow.learning.stop_reason import StopReason
from undertow.models.latent_force.laplace.gradient import Gradient
from undertow.models.latent_force.laplace.iteration import LaplaceSmoother
from undertow.models.latent_force.laplace.joint import JointSmoother
from undertow.models.latent_force.laplace.layout import engine_for
from undertow.models.latent_force.laplace.search import search
from undertow.models.latent_force.learning.prior import Prior
from undertow.models.latent_force.ode.problem import LEAST_NOISE, MOST_STRAIN, Path, Problem, System, log_density_offset

_PASSES = 40
_NUDGE = 1e-4  # in the packed vector, for differences
_SETTLED = 1e-6  # posterior standard deviations
_SHORTEST = 1 / 8  # length scale, in rows: below it the rows see only white noise, whatever the scale
NAMES = ("beta", "length_scale", "frequency", "noise")


@dataclass(eq=False)
class Candidate:
    """A system, with a path near its optimum once one is known: a neighbour's is a warm start."""

    system: System
    path: Path | None = None
    gaps: Floats | None = None  # between the nodes of the path

    def moved(self, system: System) -> "Candidate":
        """Another system, on the path whose coefficients are nearest to these: the data decide those, not beta."""
        if self.path is None or not np.isfinite(system.beta).all():
            return Candidate(system, self.path)
        old, new = (each.balanced.reshape(len(each.beta), -1) for each in (self.system, system))
        change = (old - new) @ np.linalg.pinv(new[1:], 1e-4)
        states, forces, integrals = self.path
        assert self.gaps is not None
        forces, integrals = forces + forces @ change[1:], integrals + integrals @ change[1:]
        return Candidate(
            system, Path(states, forces + change[0], integrals + self.gaps[:, None] * change[0]), self.gaps
        )


class Freedom(NamedTuple):
    """The free entries, and the ties, of each of `NAMES`."""

    masks: tuple[Bools, ...]
    ties: tuple[Ties | None, ...]

    @classmethod
    def of(cls, system: System, constraints: Constraints) -> "Freedom":
        masks, ties = list[Bools](), list[Ties | None]()
        for name, value in zip(NAMES, numbers_of(system), strict=True):
            of_kernels = name not in ("beta", "noise")
            path = ("kernels", name) if of_kernels else (name,)
            has = np.array([name in kernel.learned for kernel in system.kernels] if of_kernels else True)
            masks.append(has & constraints.free(path, value.shape) if has.any() else has)
            ties.append(constraints.ties(path, value, masks[-1]) if has.any() else None)
        constraints.check()
        return cls(tuple(masks), tuple(ties))


def numbers_of(system: System) -> list[Floats]:
    of_kernels = [np.array([getattr(kernel, name, 0.0) for kernel in system.kernels]) for name in NAMES[1:3]]
    return [system.beta, *of_kernels, np.array(system.noise)]


def with_numbers(like: System, numbers: Sequence[Floats]) -> System:
    named = dict(zip(NAMES, numbers, strict=True))
    kernels = tuple(
        kernel.replace(**{name: abs(named[name].item(r)) for name in kernel.learned})
        for r, kernel in enumerate(like.kernels)
    )
    return replace(like, beta=named["beta"], kernels=kernels, noise=named["noise"][()])


class Evidence(Learner[Candidate]):
    """The grid stays fixed. The vector is that of `parameters`, turned by `axes` and stretched by `scales`."""

    def __init__(
        self, problem: Problem, like: System, freedom: Freedom, build: Callable[[System], Any], prior: Prior | None
    ) -> None:
        self.freedom, self.build, self.prior = freedom, build, prior
        self.sizes, self.beta_unit, numbers = problem.sizes(like), like.beta_unit(), numbers_of(like)
        shortest = min(_SHORTEST * problem.spacing, 0.9 * numbers[1].min())
        domains = "coefficient", "floored", "real", "floored"
        units = self.beta_unit, shortest, 1 / (math.tau * like.time_scales), LEAST_NOISE * problem.size
        self.parameters = ParameterSet(
            Parameter(domain, value, 0, free, unit=unit, ties=ties)
            for domain, unit, value, free, ties in zip(domains, units, numbers, *freedom, strict=True)
        )
        self.engine = type(engine_for(problem, like))  # paths pass from one candidate to the next, so it stays
        self.free_parameters = self.parameters.size
        self.observations = int(problem.seen.any(axis=2).sum())
        self.quick_residuals = self.observations * len(problem.spans) <= 1000
        self.scales, self.axes = np.ones(self.free_parameters), np.eye(self.free_parameters)
        self.curvatures = np.ones(self.free_parameters)
        if freedom.masks[0].all() and not freedom.ties[0]:  # the data fix beta far better across the forces than along
            axes = np.linalg.svd(like.beta[1:] / self.beta_unit)[2]
            self.axes[: like.beta.size, : like.beta.size] = np.kron(np.eye(len(like.beta)), axes)

    def calibrate(self, problem: Problem, start: Candidate) -> bool:
        """Scale the vector by the curvature: precise data fix beta a million times better than a length scale.

        Returns whether `start` is valid.
        """
        evidence, (_, found) = self.statistics(start, problem)
        if not found.settled:
            return False
        ends = self._nudged(start, problem, 1e-3, lambda engine, path: engine.evidence(path))
        curvatures = np.nan_to_num(np.abs(ends.sum(axis=0) - 2 * evidence) / 1e-6, posinf=0)
        self.scales = np.maximum(np.sqrt(curvatures) / 10, 1)
        self.curvatures = curvatures / self.scales**2 + 1
        return True

    def curvature(self, parameters: Candidate, statistics: Any) -> Floats:
        return self.curvatures

    def statistics(self, parameters: Candidate, shard: Problem) -> tuple[float, Any]:
        engine = self.engine(shard, parameters.system, self.sizes)
        found = engine.settle(parameters.path or search(engine).path, _SETTLED, passes=_PASSES)
        parameters.path, parameters.gaps = found.path, shard.gaps
        return engine.evidence(found.path) if found.settled else -math.inf, (engine, found)

    def log_prior(self, parameters: Candidate) -> float:
        return 0.0 if self.prior is None else self.prior.at(*numbers_of(parameters.system))[0]

    def gradient(self, parameters: Candidate, statistics: Any) -> Floats:
        (engine, found), system = statistics, parameters.system
        numbers, problem = numbers_of(system), engine.problem
        if not isinstance(engine, JointSmoother):
            return self._by_differences(parameters, problem, found.ratio)
        names = tuple(name for name, free in zip(NAMES[1:3], self.freedom.masks[1:3], strict=True) if free.any())
        extras = [0 * each for each in numbers] if self.prior is None else self.prior.at(*numbers)[1]
        if system.manifold:  # the noise is also in the constant of the density
            ends = [replace(system, noise=system.noise * (1 + nudge)) for nudge in (-_NUDGE, _NUDGE)]
            low, high = (log_density_offset(end, problem.tally, problem.size) for end in ends)
            extras[-1] += (high - low) / (2 * _NUDGE * system.least_noise)

        def packed(by_numbers: Floats) -> Floats:
            by_beta, *by_kernels, by_noise = np.split(
                by_numbers, system.beta.size + len(system.kernels) * np.arange(len(names) + 1)
            )
            named = dict(zip(names, by_kernels, strict=True))
            slopes = [by_beta.reshape(system.beta.shape), *(named.get(name, 0 * numbers[1]) for name in NAMES[1:3])]
            slopes.append(by_noise if numbers[-1].ndim else by_noise.sum())
            slopes = list(map(np.add, slopes, extras))
            return np.asarray(self.axes @ self.parameters.gradient(numbers, slopes) / self.scales)

        def is_enough(by_numbers: Floats, lacking: float) -> bool:
            return bool(lacking <= 1e-6 + 0.02 * np.linalg.norm(packed(by_numbers) / np.sqrt(self.curvatures)))

        return packed(Gradient(engine, found, names).solve(is_enough))

    def _by_differences(self, parameters: Candidate, problem: Problem, ratio: float) -> Floats:
        """For the reduced smoother, which has no scores to give."""
        passes = min(10, round(math.log(0.01) / math.log(ratio)))  # for the path to follow a nudge

        def objective(engine: LaplaceSmoother, path: Path) -> float:
            return engine.evidence(engine.settle(path, 0.0, passes=passes).path) + self.log_prior(
                Candidate(engine.system)
            )

        below, above = self._nudged(parameters, problem, _NUDGE, objective)
        return np.asarray((above - below) / (2 * _NUDGE))

    def _nudged(
        self, at: Candidate, problem: Problem, nudge: float, score: Callable[[LaplaceSmoother, Path], float]
    ) -> Floats:
        """The score below and above each entry of the vector."""

        def one(vector: Floats) -> float:
            moved = self.unpack(vector, at)
            assert moved.path is not None
            return score(self.engine(problem, moved.system, self.sizes), moved.path)

        vectors = list(self.pack(at) + nudge * np.kron([[-1], [1]], np.eye(self.free_parameters)))
        scores = parallel_map(one, vectors) if problem.values.size > 2000 else list(map(one, vectors))
        return np.reshape(scores, (2, -1))

    def pack(self, parameters: Candidate) -> Floats:
        return self.axes @ self.parameters.pack(numbers_of(parameters.system)) * self.scales

    def unpack(self, vector: Floats, like: Candidate) -> Candidate:
        numbers = self.parameters.unpack(vector / self.scales @ self.axes, numbers_of(like.system))
        return like.moved(with_numbers(like.system, numbers))

    def flaw(self, parameters: Candidate, statistics: Any) -> StopReason | None:
        """Whether the residuals are too large, or follow a pattern: a learned noise grows to hide the first."""
        problem, found = statistics[0].problem, statistics[1]
        poor = problem.misfit(found.path.states, parameters.system.noise)[1]
        misfits = poor or found.strain.max() > MOST_STRAIN or problem.patterned(found.path.states)
        return StopReason.MISFIT if misfits else None

    def remarks(self, parameters: Candidate, statistics: Any) -> list[str]:
        if not self.flaw(parameters, statistics):
            return []
        ratio = statistics[0].problem.misfit(statistics[1].path.states, parameters.system.noise)[0]
        return [f"The residuals are {ratio:.2f} times the noise. Try more forces, rougher kernels or another basis."]

    def canonical(self, parameters: Candidate) -> Candidate:
        """Each force's largest coefficient is positive, and forces that can trade places go strongest first."""
        system, path = parameters.system, parameters.path
        assert path is not None
        rows, count = system.beta[1:], len(system.kernels)
        if any(self.freedom.ties):
            return parameters
        free, free_scales = self.freedom.masks[0][1:], self.freedom.masks[1]
        largest = rows[np.arange(count), np.abs(rows / self.beta_unit).argmax(axis=1)]
        signs = np.where((largest < 0) & (free | (rows == 0)).all(axis=1), -1.0, 1.0)
        order = np.arange(count)
        kinds = {(type(kernel), kernel.smoothness) for kernel in system.kernels}
        if len(kinds) == 1 and free.all() and free_scales.all() and len(set(self.freedom.masks[2].tolist())) == 1:
            order = np.argsort(-system.rates[1:], kind="stable")
        beta = np.vstack([system.beta[0], (rows * signs[:, None])[order] + 0.0])
        path = Path(path.states, (path.forces * signs)[:, order], (path.integrals * signs)[:, order])
        return Candidate(
            replace(system, beta=beta, kernels=tuple(system.kernels[r] for r in order)), path, parameters.gaps
        )

    def model(self, parameters: Candidate) -> Any:
        return self.build(parameters.system)

    def estimates(self, parameters: Candidate) -> Mapping[str, Floats]:
        has = {name for kernel in parameters.system.kernels for name in kernel.learned} | {"beta", "noise"}
        return {name: value for name, value in zip(NAMES, numbers_of(parameters.system), strict=True) if name in has}

    def entry(self, name: str, at: tuple[int, ...]) -> str:
        if name == "beta":
            return f"beta[{f'force {at[0] - 1}' if at[0] else 'drift'}, basis {at[1]}]"
        return f"{name}[{'coordinate' if name == 'noise' else 'force'} {at[0]}]" if at else name
