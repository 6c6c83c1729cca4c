"""Beta, the length scales and the noise, by maximising the evidence: the forces are integrated out."""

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
from undertow.models.latent_force.laplace.iteration import LaplaceSmoother
from undertow.models.latent_force.laplace.layout import engine_for
from undertow.models.latent_force.laplace.search import search
from undertow.models.latent_force.ode.problem import LEAST_NOISE, MOST_STRAIN, Path, Problem, System

_PASSES = 40
_NUDGE = 1e-4  # in the packed vector, for the gradient
_SETTLED = 1e-6  # posterior standard deviations


@dataclass(eq=False)
class Candidate:
    """A system, with a path near its optimum once one is known: a neighbour's is a warm start."""

    system: System
    path: Path | None = None


class Freedom(NamedTuple):
    """The free entries, and the ties, of beta, of the length scales and of the noise."""

    masks: tuple[Bools, ...]
    ties: tuple[Ties | None, ...]

    @classmethod
    def of(cls, system: System, constraints: Constraints) -> "Freedom":
        paths, values = (("beta",), ("kernels", "length_scale"), ("noise",)), numbers_of(system)
        masks = tuple(constraints.free(path, value.shape) for path, value in zip(paths, values, strict=True))
        ties = tuple(map(constraints.ties, paths, values, masks))
        constraints.check()
        return cls(masks, ties)


def numbers_of(system: System) -> list[Floats]:
    return [system.beta, np.array([kernel.length_scale for kernel in system.kernels]), np.array(system.noise)]


def with_numbers(like: System, numbers: Sequence[Floats]) -> System:
    beta, scales, noise = numbers
    kernels = [kernel.replace(length_scale=scale) for kernel, scale in zip(like.kernels, scales.tolist(), strict=True)]
    return System(like.basis, beta, tuple(kernels), float(noise))


class Evidence(Learner[Candidate]):
    """The grid stays fixed."""

    def __init__(self, problem: Problem, like: System, freedom: Freedom, build: Callable[[System], Any]) -> None:
        self.freedom, self.build = freedom, build
        self.sizes, self.beta_unit = problem.sizes(like), like.beta_unit()
        units = {"coefficient": self.beta_unit, "positive": 1 / like.frequency, "floored": LEAST_NOISE * problem.size}
        self.parameters = ParameterSet(
            Parameter(domain, value, 0, free, unit=unit, ties=ties)
            for (domain, unit), value, free, ties in zip(units.items(), numbers_of(like), *freedom, strict=True)
        )
        self.engine = type(engine_for(problem, like))  # paths pass from one candidate to the next, so it stays
        self.free_parameters = self.parameters.size
        self.observations = int(problem.seen.any(axis=2).sum())
        self.scales = np.ones(self.free_parameters)

    def calibrate(self, problem: Problem, start: Candidate) -> bool:
        """Scale the vector by the curvature: precise data fix beta a million times better than a length scale.

        Returns whether `start` is valid.
        """
        evidence, (_, found) = self.statistics(start, problem)
        if not found.settled:
            return False
        ends = self._nudged(start, problem, 1e-3, lambda engine: engine.evidence(found.path))
        curvatures = np.abs(ends.sum(axis=0) - 2 * evidence) / 1e-6
        self.scales = np.where(curvatures < math.inf, np.maximum(np.sqrt(curvatures) / 10, 1), 1)
        return True

    def statistics(self, parameters: Candidate, shard: Problem) -> tuple[float, Any]:
        engine = self.engine(shard, parameters.system, self.sizes)
        found = engine.settle(parameters.path or search(engine).path, _SETTLED, passes=_PASSES)
        parameters.path = found.path
        return engine.evidence(found.path) if found.settled else -math.inf, (shard, found)

    def gradient(self, parameters: Candidate, statistics: Any) -> Floats:
        """By differences, since the evidence also moves with the path about which it is linearised."""
        problem, found = statistics
        passes = min(10, round(math.log(0.01) / math.log(found.ratio)))  # for the path to follow a nudge

        def evidence(engine: LaplaceSmoother) -> float:
            return engine.evidence(engine.settle(found.path, 0.0, passes=passes).path)

        below, above = self._nudged(parameters, problem, _NUDGE, evidence)
        return np.asarray((above - below) / (2 * _NUDGE))

    def _nudged(
        self, at: Candidate, problem: Problem, nudge: float, score: Callable[[LaplaceSmoother], float]
    ) -> Floats:
        """The score below and above each entry of the vector."""

        def one(vector: Floats) -> float:
            return score(self.engine(problem, self.unpack(vector, at).system, self.sizes))

        vectors = list(self.pack(at) + nudge * np.kron([[-1], [1]], np.eye(self.free_parameters)))
        scores = parallel_map(one, vectors) if problem.values.size > 2000 else list(map(one, vectors))
        return np.reshape(scores, (2, -1))

    def pack(self, parameters: Candidate) -> Floats:
        return self.parameters.pack(numbers_of(parameters.system)) * self.scales

    def unpack(self, vector: Floats, like: Candidate) -> Candidate:
        numbers = self.parameters.unpack(vector / self.scales, numbers_of(like.system))
        return Candidate(with_numbers(like.system, numbers), like.path)

    def flaw(self, parameters: Candidate, statistics: Any) -> StopReason | None:
        """Whether the residuals are too large, or follow a pattern: a learned noise grows to hide the first."""
        problem, found = statistics
        poor = problem.misfit(found.path.states, parameters.system.noise)[1]
        misfits = poor or found.strain.max() > MOST_STRAIN or problem.patterned(found.path.states)
        return StopReason.MISFIT if misfits else None

    def remarks(self, parameters: Candidate, statistics: Any) -> list[str]:
        if not self.flaw(parameters, statistics):
            return []
        ratio = statistics[0].misfit(statistics[1].path.states, parameters.system.noise)[0]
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
        if free.all() and free_scales.all() and len({repr(k.replace(length_scale=1)) for k in system.kernels}) == 1:
            order = np.argsort(-system.rates[1:], kind="stable")
        beta = np.vstack([system.beta[0], (rows * signs[:, None])[order] + 0.0])
        path = Path(path.states, (path.forces * signs)[:, order], (path.integrals * signs)[:, order])
        return Candidate(replace(system, beta=beta, kernels=tuple(system.kernels[r] for r in order)), path)

    def model(self, parameters: Candidate) -> Any:
        return self.build(parameters.system)

    def estimates(self, parameters: Candidate) -> Mapping[str, Floats]:
        return dict(zip(("beta", "length_scale", "noise"), numbers_of(parameters.system), strict=True))

    def entry(self, name: str, at: tuple[int, ...]) -> str:
        if name == "beta":
            return f"beta[{f'force {at[0] - 1}' if at[0] else 'drift'}, basis {at[1]}]"
        return f"{name}[force {at[0]}]" if at else name
