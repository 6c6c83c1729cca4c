"""How each kind of law is fitted: its `Parameter`s, and their update and gradient from its statistics."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Bools, Floats, Ints
from undertow.distributions.base import Distribution
from undertow.distributions.categorical import Categorical
from undertow.distributions.gated_mixture import GatedMixture
from undertow.distributions.linear import LinearLaw, LogOdds
from undertow.distributions.link import IDENTITY, LOG
from undertow.distributions.linked import Linked
from undertow.distributions.mixture import Mixture
from undertow.distributions.von_mises import wrapped
from undertow.errors import UndertowError
from undertow.learning.constraints import Constraints, Path
from undertow.learning.parameters import DOMAINS, Covariance, Parameter, Simplex, TiedSimplex

_SPREADS = {"spread": 1, "covariance": 2, "concentration": -2}  # each domain as a power of a spread
_NO_ROWS = 1e-6  # an expected number of rows that stands for none


def estimator(
    law: Distribution, path: Path, values: Any, constraints: Constraints, least_count: float, least: float = 0.0
) -> "Estimator":
    """`values` are some (rows, D) data of a continuous law, which set its scale.

    A spread does not shrink below `least` times that of the values.
    """
    if isinstance(law, Categorical):
        return TableEstimator(law.probs, "probs", path, constraints, least_count, held=law.for_unseen)
    if isinstance(law, GatedMixture):
        return GatedEstimator(law, path, values, constraints, least)
    if isinstance(law, Mixture):
        return MixtureEstimator(law, path, values, constraints, least)
    if isinstance(law, Linked):
        return LinkedEstimator(law, path, values, constraints, least)
    if isinstance(law, LogOdds):
        return LogOddsEstimator(law, path, values, constraints, least)
    if isinstance(law, LinearLaw):
        return LinearEstimator(law, path, values, constraints, least)
    return Estimator(law, path, values, constraints, least)


def changed(law: Any, values: Mapping[str, Any]) -> Any:
    """A copy with other values. Undertow's own laws skip validation, which would cost more than a small E-step."""
    return law.with_values(values)


class Estimator:
    """Fits a law through its `domains`. All lists run in the order of `parameters`."""

    def __init__(self, law: Distribution, path: Path, values: Floats, constraints: Constraints, least: float) -> None:
        if not law.domains:
            raise UndertowError(
                f'{type(law).__name__} cannot be fitted: name its parameters, as in domains = {{"rate": "positive"}}.'
            )
        self.paths = [(*path, *name.split(".")) for name in law.domains]
        self._shape, scales = law.shape, self._scales(law, values)
        scales["floor"] = np.maximum(scales["floor"], least * scales["location"])
        self._named = {
            name: self._parameter(law, name, own, scales, constraints)
            for name, own in zip(law.domains, self.paths, strict=True)
        }
        self.parameters: list[Parameter] = list(self._named.values())
        # Whether `update` alone reaches the maximum under these constraints.
        self.complete = law.closed_form and all(
            each.ties is None
            and (each.low is not None or not each.tied)
            and (each.all_free or not each.size or each.domain == "covariance")
            for each in self.parameters
        )

    def _scales(self, law: Distribution, values: Floats) -> dict[str, Any]:
        unit, floor = np.array([_scale(column) for column in values.T]).T
        return {"location": unit, "floor": floor} if law.dims else {"location": unit[0], "floor": floor[0]}

    def _free(self, law: Distribution, name: str, path: Path, constraints: Constraints) -> Any:
        return constraints.free(path, np.shape(getattr(law, name)))

    def _lead(self) -> int:
        """The number of axes over which a tied parameter is shared."""
        return len(self._shape)

    def _parameter(
        self, law: Distribution, name: str, path: Path, scales: dict[str, Any], constraints: Constraints
    ) -> Parameter:
        domain = checks.choice(f"The domain of {name}", law.domains[name], DOMAINS)
        start, lead = np.asarray(getattr(law, name), np.float64), self._lead()
        free, tied = self._free(law, name, path, constraints), constraints.shared(path)
        if tied and (free != free[(0,) * lead]).any():
            raise UndertowError(f"{'.'.join(path)} is tied, so it must be fixed in all states or in none.")
        if domain == "covariance" and start.ndim == lead + 2:  # whole matrices are tied, in the ratio of their traces
            ties = constraints.ties(path, start.trace(axis1=-2, axis2=-1), free[..., 0, 0], whole=False)
            return Covariance(start, lead, free, tied, scales["location"], scales["floor"], ties)
        ties = constraints.ties(path, start, free, whole=False)
        return Parameter(domain, start, lead, free, tied, scales.get(domain, 1.0), scales["floor"], ties)

    def values(self, law: Any) -> list[Floats]:
        return [np.asarray(getattr(law, name), np.float64) for name in self._named]

    def build(self, like: Any, values: Sequence[Floats]) -> Any:
        return changed(like, dict(zip(self._named, values, strict=True)))

    def enter(self, law: Any) -> Any:
        """A start within the constraints."""
        pairs = zip(self.parameters, self.values(law), strict=True)
        return self.build(law, [each.settle(value, value, np.ones(self._shape)) for each, value in pairs])

    def leave(self, law: Any) -> Any:
        """The law as the user sees it."""
        return law

    def canonical(self, law: Any) -> Any:
        """With angles between -π and π. Only an estimate is wrapped, so that an interval around it may pass π."""
        pairs = zip(self.parameters, self.values(law), strict=True)
        return self.build(law, [wrapped(value) if each.domain == "angle" else value for each, value in pairs])

    def reordered(self, values: Sequence[Floats], order: Ints, axis: int) -> list[Floats]:
        """The values with the states of one of the law's axes in another order."""
        return [value.take(order, axis) for value in values]

    def collapsed(self, law: Distribution) -> list[bool]:
        """For each parameter, whether a state has shrunk onto a few values."""
        return [each.collapsed(value) for each, value in zip(self.parameters, self.values(law), strict=True)]

    def update(self, law: Any, totals: Floats) -> Any:
        def settle(name: str, value: Floats, weight: Floats) -> Floats:
            return self._named[name].settle(getattr(law, name), value, weight)

        return changed(law, law.update(totals.T.reshape(-1, *self._shape), settle))

    def slopes(self, law: Any, totals: Floats) -> list[Floats]:
        slopes = law.slopes(totals.T.reshape(-1, *self._shape))
        return [slopes[name] for name in self._named]

    def weights(self, law: Any, totals: Floats) -> list[Floats]:
        """The evidence for each parameter in each state, in rows. That for a location grows with precision."""
        weight, precision = totals[:, 0].reshape(self._shape), np.ones(self._shape)
        for each, value in zip(self.parameters, self.values(law), strict=True):
            if each.domain == "spread":
                precision = (self.parameters[0].unit / value) ** 2
            elif each.domain == "covariance":
                variances = value.diagonal(0, -2, -1) if isinstance(each, Covariance) else value
                precision = (self.parameters[0].unit ** 2 / variances).mean(axis=-1)
        return [weight * precision if p.domain in ("location", "coefficient") else weight for p in self.parameters]

    def unreached(self, law: Any, totals: Floats) -> list[Bools]:
        """For each parameter, the states that no row informs."""
        empty = np.abs(totals).max(axis=1).reshape(self._shape) < _NO_ROWS
        return [empty & (not each.tied) for each in self.parameters]


class LinearEstimator(Estimator):
    """Works about the predictors' means, unless a constraint on the intercept pins it to zero."""

    def __init__(self, law: LinearLaw, path: Path, values: Floats, constraints: Constraints, least: float) -> None:
        super().__init__(law, path, values, constraints, least)
        self._centre = _centre(values, law) * _can_centre(*self.parameters[:2])

    def _scales(self, law: Distribution, values: Floats) -> dict[str, Any]:
        unit, floor = np.array([_scale(column) for column in values.T]).T
        own = slice(law.dims) if law.dims else 0
        # Residuals can be far finer than the values. A matrix loses its digits sooner than an sd does.
        return {
            "location": unit[own],
            "coefficient": unit[own, None] / unit[law.dims or 1 :],
            "floor": (1e-2 if law.dims else 1e-4) * floor[own],
        }

    def enter(self, law: Any) -> Any:
        law = super().enter(law)
        centred = law.intercept + law.coefficients @ self._centre
        return changed(law, {"intercept": centred, "centre": self._centre[:, None]})

    def leave(self, law: Any) -> Any:
        return changed(law, {"intercept": law.intercept - law.coefficients @ self._centre, "centre": 0.0})


class LogOddsEstimator(LinearEstimator):
    def __init__(self, law: LogOdds, path: Path, values: Floats, constraints: Constraints, least: float) -> None:
        super().__init__(law, path, values, constraints, least)
        self._against_first = not law.references().any()

    def _lead(self) -> int:
        return len(self._shape) - 1

    def _free(self, law: Any, name: str, path: Path, constraints: Constraints) -> Any:
        free = super()._free(law, name, path, constraints)
        free[~np.isfinite(law.intercept) | (np.arange(law.shape[-1]) == law.references()[..., None])] = False
        return free

    def reordered(self, values: Sequence[Floats], order: Ints, axis: int) -> list[Floats]:
        """If the labels change places, the log-odds are measured against the one that now comes first."""
        values = super().reordered(values, order, axis)
        if self._against_first and axis == self._lead():
            return [value - value.take([0], axis) for value in values]
        return values


class LinkedEstimator(Estimator):
    """As `LinearEstimator`, for each linear parameter."""

    def __init__(self, law: Linked, path: Path, values: Floats, constraints: Constraints, least: float) -> None:
        self._units = np.array([_scale(column)[0] for column in values.T[law.dims or 1 :]])
        super().__init__(law, path, values[:, : law.dims or 1], constraints, least)
        pairs = [(self._named[f"{name}.intercept"], self._named[f"{name}.coefficients"]) for name in law.reads]
        self._centre = _centre(values, law) * all(_can_centre(*pair) for pair in pairs)
        present = values[~np.isnan(values[:, -1]), law.dims or 1 :]
        self._some = present[:: len(present) // 2000 + 1] - self._centre
        self._floor = 1e-3 * np.asarray(self._scales(law, values[:, : law.dims or 1])["floor"])

    def _parameter(
        self, law: Any, name: str, path: Path, scales: dict[str, Any], constraints: Constraints
    ) -> Parameter:
        whole, _, part = name.partition(".")
        if part == "coefficients":
            unit = scales["location"] if law.like.domains[whole] == "location" else 1.0
            scales = scales | {"coefficient": np.expand_dims(unit, -1) / self._units[law.reads[whole]]}
        return super()._parameter(law, name, path, scales, constraints)

    def collapsed(self, law: Any) -> list[bool]:
        """A linear spread has no floor to stop it. It has collapsed if it is far below that floor on some rows."""
        found = dict(zip(self._named, super().collapsed(law), strict=True))
        for name in law.reads:
            if power := _SPREADS.get(law.like.domains[name]):
                intercept, slopes = law.numbers(name)
                logs = (intercept[..., None] + slopes @ self._some[:, law.reads[name]].T) / power
                low = (logs < LOG.forward(self._floor)[..., None]).mean(axis=-1) > 0.02
                found[f"{name}.intercept"] = bool((low & self._named[f"{name}.intercept"].free).any())
        return list(found.values())

    def _shifted(self, law: Linked, sign: int) -> dict[str, Floats]:
        return {
            f"{name}.intercept": law.numbers(name)[0] + sign * law.numbers(name)[1] @ self._centre[reads]
            for name, reads in law.reads.items()
        }

    def enter(self, law: Any) -> Any:
        law = super().enter(law)
        return changed(law, self._shifted(law, 1) | {"centre": self._centre[:, None]})

    def leave(self, law: Any) -> Any:
        return changed(law, self._shifted(law, -1) | {"centre": 0.0})

    def weights(self, law: Any, totals: Floats) -> list[Floats]:
        """The information in each link, in units of the vector."""
        rows, information = totals[:, 0].reshape(self._shape), law.information(totals.T.reshape(-1, *self._shape))
        found = []
        for name in self._named:
            whole = name.partition(".")[0]
            level = self._named.get(f"{whole}.intercept", self._named.get(whole))
            assert level is not None
            known = law.link(whole) is IDENTITY and information[whole].any()
            found.append(information[whole] * np.square(level.unit) if known else rows)
        return found


def _centre(values: Floats, law: Distribution) -> Floats:
    present = values[~np.isnan(values[:, -1]), law.dims or 1 :]
    return np.asarray(present.sum(axis=0) / max(len(present), 1))


def _can_centre(intercept: Parameter, coefficients: Parameter) -> bool:
    pinned = (intercept.tied and not coefficients.tied) or (coefficients.free.any(axis=-1) > intercept.free).any()
    return not pinned and intercept.ties is None


class TableEstimator(Estimator):
    """Rows of probabilities under the attribute `name`. Their statistics are counts. `rows` is as in `Simplex`."""

    def __init__(
        self,
        start: Floats,
        name: str,
        path: Path,
        constraints: Constraints,
        least_count: float,
        rows: Ints | None = None,
        held: Bools | bool = False,
    ) -> None:
        # An HMM's two tables, and a mixture's shares, are arguments in their own right.
        self.paths = [path if name == "probs" and path in (("start",), ("transition",), ("shares",)) else (*path, name)]
        free = constraints.free(self.paths[0], start.shape) & np.logical_not(held)
        prior = constraints.pseudocounts(self.paths[0], start.shape)
        self._table, self._name = Simplex(start, free, prior, least_count, rows), name
        if ties := constraints.ties(self.paths[0], start, self._table.free, whole=False):
            self._table = TiedSimplex(start, free, prior, least_count, ties, rows)
        self.cells = self._table.degrees(free)  # its degrees of freedom, if zeros count too
        self.cells = self._table.count if ties else self.cells
        self.parameters, self._named, self.complete = [self._table], {name: self._table}, True

    def enter(self, law: Any) -> Any:
        return self.update(law, getattr(law, self._name)) if isinstance(self._table, TiedSimplex) else law

    def update(self, law: Any, totals: Floats) -> Any:
        return changed(law, {self._name: self._table.counted(getattr(law, self._name), totals)})

    def slopes(self, law: Any, totals: Floats) -> list[Floats]:
        return [totals]

    def weights(self, law: Any, totals: Floats) -> list[Floats]:
        return [totals.sum(axis=-1) if self._table.rows is None else self._table.row_sums(totals)]

    def unreached(self, law: Any, totals: Floats) -> list[Bools]:
        return [self.weights(law, totals)[0] < _NO_ROWS]


class MixtureEstimator(Estimator):
    def __init__(self, law: Mixture, path: Path, values: Floats, constraints: Constraints, least: float) -> None:
        self._shares = TableEstimator(law.weights, "weights", path, constraints, 1e-10)
        self._inner = estimator(law.components, (*path, "components"), values, constraints, 0.0, least)
        self.paths, self.complete = self._shares.paths + self._inner.paths, self._inner.complete
        self.parameters = self._shares.parameters + self._inner.parameters

    def values(self, law: Any) -> list[Floats]:
        return [law.weights, *self._inner.values(law.components)]

    def build(self, like: Any, values: Sequence[Floats]) -> Any:
        return changed(like, {"weights": values[0], "components": self._inner.build(like.components, values[1:])})

    def enter(self, law: Any) -> Any:
        return changed(self._shares.enter(law), {"components": self._inner.enter(law.components)})

    def leave(self, law: Any) -> Any:
        return changed(law, {"components": self._inner.leave(law.components)})

    def collapsed(self, law: Any) -> list[bool]:
        return [False, *self._inner.collapsed(law.components)]

    def canonical(self, law: Any) -> Any:
        return changed(law, {"components": self._inner.canonical(law.components)})

    def update(self, law: Any, totals: Floats) -> Any:
        counts, rest = _parted(law, totals)
        return changed(self._shares.update(law, counts), {"components": self._inner.update(law.components, rest)})

    def slopes(self, law: Any, totals: Floats) -> list[Floats]:
        counts, rest = _parted(law, totals)
        return [counts, *self._inner.slopes(law.components, rest)]

    def weights(self, law: Any, totals: Floats) -> list[Floats]:
        counts, rest = _parted(law, totals)
        return [counts.sum(axis=-1), *self._inner.weights(law.components, rest)]

    def unreached(self, law: Any, totals: Floats) -> list[Bools]:
        counts, rest = _parted(law, totals)
        return self._shares.unreached(law, counts) + self._inner.unreached(law.components, rest)


class GatedEstimator(Estimator):
    """A mixture with linear weights: the estimator of its gate, and that of its components."""

    def __init__(self, law: GatedMixture, path: Path, values: Floats, constraints: Constraints, least: float) -> None:
        own, gated = law.for_components(values.T).T, law.for_gate(values.T).T
        self._parts = {
            "gate": estimator(law.gate, (*path, "weights"), np.c_[0 * gated[:, :1], gated[:, 1:]], constraints, 0.0),
            "components": estimator(law.components, (*path, "components"), own, constraints, 0.0, least),
        }
        self.paths = [path for each in self._parts.values() for path in each.paths]
        self.parameters = [parameter for each in self._parts.values() for parameter in each.parameters]
        self.complete, self._gate_sums = False, (len(law.gate.inputs) + 2) ** 2

    def _each(self, method: str, law: GatedMixture, totals: Floats | None = None) -> dict[str, Any]:
        """What one method of the estimators gives for each part."""
        sums = [] if totals is None else np.hsplit(totals.reshape(law.gate.states, -1), [self._gate_sums])
        return {
            name: getattr(each, method)(getattr(law, name), *sums[at : at + 1])
            for at, (name, each) in enumerate(self._parts.items())
        }

    def values(self, law: GatedMixture) -> list[Floats]:
        return list(chain(*self._each("values", law).values()))

    def build(self, like: GatedMixture, values: Sequence[Floats]) -> GatedMixture:
        parts = zip(self._parts.items(), (values[:2], values[2:]), strict=True)
        return like.with_values({name: each.build(getattr(like, name), own) for (name, each), own in parts})

    def enter(self, law: GatedMixture) -> GatedMixture:
        return law.with_values(self._each("enter", law))

    def leave(self, law: GatedMixture) -> GatedMixture:
        return law.with_values(self._each("leave", law))

    def canonical(self, law: GatedMixture) -> GatedMixture:
        return law.with_values(self._each("canonical", law))

    def update(self, law: GatedMixture, totals: Floats) -> GatedMixture:
        return law.with_values(self._each("update", law, totals))

    def collapsed(self, law: Any) -> list[bool]:
        return list(chain(*self._each("collapsed", law).values()))

    def slopes(self, law: GatedMixture, totals: Floats) -> list[Floats]:
        return list(chain(*self._each("slopes", law, totals).values()))

    def weights(self, law: GatedMixture, totals: Floats) -> list[Floats]:
        return list(chain(*self._each("weights", law, totals).values()))

    def unreached(self, law: GatedMixture, totals: Floats) -> list[Bools]:
        return list(chain(*self._each("unreached", law, totals).values()))


def _parted(law: Mixture, totals: Floats) -> tuple[Floats, Floats]:
    totals = totals.reshape(law.weights.size, -1)
    return totals[:, 0].reshape(law.weights.shape), totals[:, 1:]


def _scale(column: Floats) -> tuple[float, float]:
    """A column's spread, and the least spread of a state: finer than the gaps between neighbouring values.

    Gaps, unlike the variance, take no notice of outliers or of how far apart the states lie.
    """
    values = column[~np.isnan(column)]
    ordered = np.sort(values[:: len(values) // 1000 + 1])
    if len(values) and ordered[0] == ordered[-1]:
        ordered = np.unique(values)
    gaps = ordered[1:] - ordered[:-1]
    gaps = np.sort(gaps[gaps > 1e-14 * np.abs(ordered[1:])])
    if not len(gaps):
        size = float(np.abs(ordered).max(initial=0)) or 1.0
        return size, 1e-6 * size
    cut = len(ordered) // 6
    return float(ordered[-1 - cut] - ordered[cut]) / 2 or float(gaps.sum()), 0.2 * float(gaps[len(gaps) // 10])
