"""Maximum likelihood for a `LinearGaussian`, as the shared driver wants it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from undertow.arrays import Bools, Floats, Ints
from undertow.errors import UndertowError
from undertow.gaussian import arguments, start
from undertow.gaussian.arguments import COVARIANCES
from undertow.gaussian.learning.free import Coordinates, flatten, free_masks, unflatten
from undertow.gaussian.learning.statistics import Statistics, gather
from undertow.gaussian.system import Rows, System, parts, sensor_parts
from undertow.learning import Executor, Fit, Learner, Options, maximise
from undertow.learning.shards import whole_of

if TYPE_CHECKING:
    from undertow.gaussian.model import LinearGaussian

_EXACT = 1e-13  # errors this far below the values are rounding


class Parameters(NamedTuple):
    flat: Floats
    vector: Floats | None = None  # the one it came from: signs in a factor cannot be told from its square


class Regression(NamedTuple):
    """The places of the coefficients and of the noise's covariance."""

    weights: Ints
    noise: Ints


class KalmanLearner(Learner[Parameters]):
    def __init__(
        self,
        model: "LinearGaussian",
        data: Rows,
        fixed: Mapping[str, Bools],
        tied: Mapping[str, tuple[int, ...]],
    ) -> None:
        self.template, self.masks = model, free_masks(model, fixed, whole_of(data).sequences)
        self.free = free = Coordinates(model._plain, self.masks, {**(model.tied or {}), **tied})
        self.free_parameters, self.observations = free.size, whole_of(data).total(_rows_with_data, None)
        if not self.observations:
            raise UndertowError("Every value is missing, so there is nothing to fit.")
        self.magnitudes = np.fmax.reduce(np.abs(data.values), axis=0)
        n = model._sizes["n"]
        (F, Q, c), (H, R, d) = parts(free.places.moves), sensor_parts(free.places.sensors[0], n)
        pairs = (c[0, :1].T, Q[0]), (np.hstack([F[1], c[1].T]), Q[1]), (np.hstack([H, d]), R)
        self.regressions = [Regression(*pair) for pair in pairs]
        self.is_free = np.zeros(len(free.centre), bool)
        self.is_free[np.concatenate([free.entries, *(block.ravel() for block in free.blocks)])] = True
        self.entries, self.correlated = np.flatnonzero(self.is_free), model._plain.correlated
        self.correlated |= bool(np.tril(self.is_free[self.regressions[2].noise], -1).any())
        self.coefficients = len(free.coefficients) > 0
        # EM pays while there are many coefficients to move; for a few variances it only crawls.
        simple = not (model.continuous or model._varying or free.loose)
        self.em_steps = 20 if simple and len(free.coefficients) > n else 0

    def system(self, flat: Floats) -> System:
        model, system = self.template, unflatten(flat.copy(), self.template._plain)
        system.correlated = self.correlated
        for name in COVARIANCES if self.free.loose else ():
            arguments.check_covariance(name, system.view(name))
        if model._has_stationary:
            start.settle(system, model._stationary, model.initial_mean is None)
        if model._varying:
            whole = replace(system, moves=model._plain.moves.copy(), sensors=model._plain.sensors.copy())
            whole.moves[0] = system.moves[0]
            for name in self.masks:
                whole.view(name)[:] = system.view(name)
            return whole
        return system

    def statistics(self, parameters: Parameters, shard: Rows) -> tuple[float, Statistics]:
        system, model = self.system(parameters.flat), self.template
        log_likelihood, found = gather(start.guarded(system), shard, self.coefficients, self.entries)
        if model._has_stationary:
            gradient = unflatten(found.gradient, system).moves
            start.settle_gradient(system, model._stationary, model.initial_mean is None, gradient)
        return log_likelihood, found

    def _moments(self, found: Statistics) -> list[tuple[Regression, Floats, float]]:
        n = self.template._sizes["n"]
        moments = np.array([[found.sequences]], float), found.before, found.during
        counts = found.sequences, found.before[n, n], found.during[n, n]
        return list(zip(self.regressions, moments, counts, strict=True))

    def update(self, parameters: Parameters, statistics: Statistics) -> Parameters:
        flat, gradient, free = parameters.flat.copy(), statistics.gradient, self.free
        best = flat.copy()  # covariances with no constraints
        for (weights, noise), moments, count in self._moments(statistics):
            mask, cov, change = self.is_free[weights], flat[noise], np.zeros(weights.shape)
            if not count or not (mask.any() or self.is_free[noise].any()):
                continue
            sd = np.sqrt(moments.diagonal()) + 1e-300
            for columns in mask[:1] if (mask == mask[0]).all() else np.unique(mask, axis=0):
                rows = (mask == columns).all(axis=1)
                pull = cov[rows][:, rows] @ gradient[weights[rows][:, columns]] / sd[columns]
                correlations = (moments / sd / sd[:, None])[columns][:, columns] + 1e-13 * np.eye(
                    columns.sum()
                )
                change[np.ix_(rows, columns)] = np.linalg.solve(correlations, pull.T).T / sd[columns]
            half = cov @ gradient[noise] @ cov + change @ (moments @ change.T / 2 - gradient[weights].T @ cov)
            flat[weights] += change
            best[noise] += (half + half.T) / count
        for block in free.blocks:
            flat[block] = best[block]
        for group in free.scaled:
            if len(group) == 1:
                flat[group] = best[group]
            else:
                inverse = np.linalg.pinv(flat[group], hermitian=True)
                flat[group] *= np.vdot(inverse, best[group]) / np.vdot(inverse, flat[group])
        return self.unpack(free.pack(flat), parameters)  # which restores the floor

    def gradient(self, parameters: Parameters, statistics: Statistics) -> Floats:
        return self.free.gradient(self.pack(parameters), statistics.gradient)

    def pack(self, parameters: Parameters) -> Floats:
        return self.free.pack(parameters.flat) if parameters.vector is None else parameters.vector

    def unpack(self, vector: Floats, like: Parameters) -> Parameters:
        return Parameters(self.free.unpack(vector), vector)

    def flaw(self, parameters: Parameters, statistics: Statistics) -> str | None:
        precisions = statistics.variances[self.regressions[2].noise.diagonal()] / self.observations
        if (
            np.sqrt(np.abs(precisions)) * _EXACT * np.where(self.magnitudes > 0, self.magnitudes, 1) > 1
        ).any():
            return "the model fits the data exactly, so the likelihood has no maximum"
        return None

    def calibrate(self, data: Executor, flat: Floats, rounds: int) -> Parameters:
        """Bring variances to the scale of the data, and take from there the units of the coordinates.

        A variance is multiplied by the ratio of its scores' squares to their expectation (Fellner and Schall),
        which finds its order of magnitude in a step or two, whatever the units.
        """
        free = self.free
        groups = free.scaled + [
            block[at : at + 1, at : at + 1] for block in free.blocks for at in range(len(block))
        ]
        diagonal = np.concatenate([np.empty(0, np.int64), *(group.diagonal() for group in groups)])
        log_likelihood, found = data.total(self.statistics, Parameters(flat))
        for _ in range(rounds):
            expected, slopes = (
                [np.vdot(flat[g], each[g]) for g in groups] for each in (found.variances, found.gradient)
            )
            ratios = np.array(
                [max(1 + 2 * a / b, 1e-8) if b > 0 else 1 for a, b in zip(slopes, expected, strict=True)]
            )
            if (np.abs(np.log(ratios)) < 2).all() or self.flaw(Parameters(flat), found):
                break
            factors, trial = np.ones(len(flat)), flat.copy()
            factors[diagonal] = np.repeat(np.sqrt(ratios), [len(group) for group in groups])
            for _, noise in self.regressions:
                trial[noise] *= np.outer(factors[noise.diagonal()], factors[noise.diagonal()])
            better, there = data.total(self.statistics, Parameters(trial))
            if not better > log_likelihood:
                break
            flat, log_likelihood, found = trial, better, there
        self._set_units(flat, found)
        return Parameters(flat)

    def _set_units(self, flat: Floats, found: Statistics) -> None:
        """About the change that one row could tell, so that the curvature is much the same in all directions."""
        free, counts = self.free, (found.sequences, self.observations, self.observations)
        for (weights, noise), moments, count in zip(
            self.regressions, (each[1] for each in self._moments(found)), counts, strict=True
        ):
            precisions, own = found.variances[noise.diagonal()] / count, flat[noise.diagonal()]
            variances = np.where(precisions > 0, 1 / precisions, np.where(own > 0, own, 1))
            free.units[noise] = 0.1 * np.outer(np.sqrt(variances), np.sqrt(variances))
            squares = moments.diagonal() / count
            free.units[weights] = np.sqrt(variances[:, None] / np.where(squares > 0, squares, 1))
        rates = free.coefficients[found.variances[free.coefficients] > 0]  # in continuous time
        free.units[rates] = np.sqrt(self.observations / found.variances[rates])
        for group in free.scaled:
            if len(group) > 1 and (precision := np.vdot(flat[group], found.variances[group])) > 0:
                free.units[group[0, 0]] = 0.1 * flat[group[0, 0]] * self.observations / precision

    def estimates(self, parameters: Parameters) -> dict[str, Floats]:
        system = unflatten(parameters.flat, self.template._plain)
        return {name: system.view(name)[0] for name, mask in self.masks.items() if mask.any()}

    def model(self, parameters: Parameters) -> "LinearGaussian":
        """It keeps the kind of start that was fitted, even if its new transition would suggest another."""
        model, changes = self.template, dict[str, Any](self.estimates(parameters))
        if "transition" in changes and model._diffuse.any():
            changes["diffuse"] = model._diffuse
        return model.replace(**changes)


def _rows_with_data(_: None, data: Rows) -> int:
    return int(np.count_nonzero(~np.isnan(data.values).all(axis=1)))


def prepare(model: "LinearGaussian", rows: Rows, fixed: Any, diagonal: Any, scalar: Any) -> KalmanLearner:
    """Put covariances in the forms asked for, and hold them there."""
    held, tied, changes = dict(arguments.read_fixed(fixed, model._sizes)), {}, {}
    scalars = arguments.read_options("scalar", scalar, COVARIANCES)
    for name in arguments.read_options("diagonal", diagonal, COVARIANCES) | scalars:
        if name not in model._arrays or name in model._varying:
            raise UndertowError(f"{name} is not learned here, so it cannot be made diagonal or scalar.")
        cov = model._arrays[name]
        variances, mask = cov.diagonal(), held.get(name, np.zeros(cov.shape, bool))
        if name in scalars and (tie := (variances > 0) & ~mask.diagonal()).any():
            variances, tied[name] = np.where(tie, variances[tie].mean(), variances), tuple(tie.astype(int))
        changes[name], held[name] = (
            np.where(mask, cov, np.diag(variances)),
            mask | ~np.eye(len(cov), dtype=bool),
        )
    return KalmanLearner(model.replace(**changes) if changes else model, rows, held, tied)


def climb(learner: KalmanLearner, rows: Rows, others: Sequence["LinearGaussian"], options: Options) -> Fit:
    """From the learner's own model, and from `others` of the same form."""
    data = whole_of(rows)
    with np.errstate(all="ignore"):
        first = learner.calibrate(data, learner.free.centre, 0 if options.get("max_iter") == 0 else 12)
    starts = [first, *(Parameters(flatten(model._plain)) for model in others)]
    return maximise(learner, data, starts, heat=20, finalists=1, **options)
