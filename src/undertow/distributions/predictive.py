"""The distribution of a continuous node whose parents are uncertain: on each row, a mixture over their states.

The rows' mixtures share their components. So for quantiles the components are evaluated once on a grid, a binary
search finds each row's cell, and three or four more evaluations usually narrow that cell to the last digits.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints, Rows
from undertow.distributions.base import Distribution
from undertow.distributions.mixture import Mixture, mixed_moments
from undertow.distributions.quantiles import TOLERANCE, least_roots

_GRID_POINTS = 1024
_BLOCK_FLOATS = 2**16  # rows times states worked on at once, which stay in the cache
_FAR = 1e-5  # an upper tail this small has lost digits as one minus the lower
_LARGEST = float(np.finfo(np.float64).max)


class Predictive(NamedTuple):
    """Row r mixes the states of `laws[k]` with the shares `weights[k][r]`, where k is `choices[r]`."""

    laws: Sequence[Distribution]  # any `initial` ones, then the node's main law
    weights: Sequence[Floats]
    choices: Ints

    @property
    def circular(self) -> bool:
        return self.laws[-1].circular

    def take(self, rows: Rows) -> "Predictive":
        positions = rows if isinstance(rows, slice) else np.arange(len(self.choices))[rows].ravel()
        return Predictive(self.laws, [each[positions] for each in self.weights], self.choices[positions])

    def moments(self) -> tuple[Floats, Floats]:
        """The (rows, D) means and (rows, D, D) covariances; for angles, the circular ones."""
        dims = self.laws[-1].dims or 1
        mean, cov = np.empty((len(self.choices), dims)), np.empty((len(self.choices), dims, dims))
        for law, weights, rows in self._by_law():
            mean[rows], cov[rows] = mixed_moments(weights, law)
        return mean, cov

    def quantile(self, chance: float, upper: bool) -> Floats:
        """The (rows, D) values that leave this `chance` below them, or with `upper` above them."""
        found = np.empty((len(self.choices), self.laws[-1].dims or 1))
        with np.errstate(all="ignore"):  # the search goes where tails vanish
            for law, weights, rows in self._by_law():
                kind = _OnCircle if law.circular else _OnLine
                for at in range(found.shape[1]):
                    found[rows, at] = kind(law.marginal(at), weights).quantile(chance, upper)
        return found

    def tails(self, values: Floats) -> tuple[Floats, Floats]:
        """The chances below and above (rows, D) values. Each has half that of the value itself."""
        found = np.empty((2, *values.shape))
        step = max(_BLOCK_FLOATS // self.laws[-1].states, 64)
        for start in range(0, len(values), step):
            block = slice(start, start + step)
            for law, weights, rows in self.take(block)._by_law():
                x = values[block][rows].T
                tails = _angle_tails(law, weights, x[0]) if law.circular else _tails(law, weights, x)
                found[:, block][:, rows] = np.reshape(tails, (2, len(x), -1)).mT
        return found[0], found[1]

    def _by_law(self) -> Iterator[tuple[Distribution, Floats, Rows]]:
        for number, (law, weights) in enumerate(zip(self.laws, self.weights, strict=True)):
            if (chosen := self.choices == number).any():
                rows = slice(None) if chosen.all() else chosen
                yield law, weights[rows], rows


class _OnLine:
    """Mixtures of the states of a law of single values, one for each row of the (n, S) `weights`."""

    def __init__(self, law: Distribution, weights: Floats) -> None:
        self.law, self.weights, self.whole = law, weights, law.value_range.whole

    def components(self, points: Floats, upper: bool) -> Floats:
        """What each state contributes at each point, with the points on the first axis."""
        return self.law.tail_probability(points[None], upper).T

    def tails(self, components: Floats, rows: Ints, upper: bool) -> Floats:
        """The chances below, or above, one point for each of `rows`, from the `components` there."""
        return np.asarray(np.einsum("ns,ns->n", components, self.weights.take(rows, axis=0)))

    def grid(self, chance: float, upper: bool) -> Floats:
        """Rising points from below every state's quantile to above them all. A mixture's lies between."""
        means, covs = self.law.moments()
        means, sds = np.where(np.isfinite(means), means, 0), np.sqrt(covs[np.isfinite(covs) & (covs > 0)])
        first_step = float(sds.min()) if len(sds) else 1.0
        low, high = np.clip(self.law.value_range[:2], -_LARGEST, _LARGEST)

        def allowed(points: Floats) -> Floats:
            return np.clip(np.floor(points) if self.whole else points, low, high)

        rungs = []
        for origin, end, step in ((means.min(), low, -first_step), (means.max(), high, first_step)):
            while True:
                rungs.append(point := allowed(np.array([origin + step])))
                passed = excess_of(self.components(point, upper), chance, upper) > -TOLERANCE
                if point[0] == end or (passed.all() if step > 0 else not passed.any()):
                    break
                step *= 2
        ladder, share = np.concatenate(rungs), np.linspace(0, 1, _GRID_POINTS)
        even = allowed(ladder.min() * (1 - share) + ladder.max() * share)
        zero = np.clip([0.0], ladder.min(), ladder.max())  # so that no cell straddles it
        return np.unique(np.concatenate([ladder, even, zero]))

    def quantile(self, chance: float, upper: bool) -> Floats:
        """For each row, the value that leaves this `chance` below it, or above it."""
        grid = self.grid(chance, upper)
        table = np.ascontiguousarray(self.components(grid, upper))

        def excess(components: Floats, rows: Ints) -> Floats:
            return excess_of(self.tails(components, rows, upper), chance, upper)

        def solve(rows: Ints) -> Floats:
            before, after = np.zeros(len(rows), np.int64), np.full(len(rows), len(grid) - 1)
            for _ in range(len(grid).bit_length()):
                middle = (before + after) // 2
                passed = excess(table.take(middle, axis=0), rows) > -TOLERANCE
                before, after = np.where(passed, before, middle), np.where(passed, middle, after)
            cells = grid[before], grid[after], excess(table[before], rows), excess(table[after], rows)
            return least_roots(lambda x, which: excess(self.components(x, upper), rows[which]), *cells, self.whole)

        count = len(self.weights)
        blocks = np.array_split(np.arange(count), min(count, 1 + self.weights.size // _BLOCK_FLOATS))
        return np.concatenate([solve(rows) for rows in blocks])


class _OnCircle(_OnLine):
    """Mixtures of angles. Each row's circle is cut opposite its mean direction, and its tails run to that cut."""

    def __init__(self, law: Distribution, weights: Floats) -> None:
        self.cuts = mixed_moments(weights, law)[0][:, 0] - math.pi
        while isinstance(law, Mixture):  # an average of `unwrapped_cdf` would round away small arcs
            weights = (weights[..., None] * law.weights.reshape(law.states, -1)).reshape(len(weights), -1)
            law = law.components
        self.law, self.weights, self.whole = law, weights, False
        self.at_cuts = self.components(self.cuts)

    def components(self, points: Floats, upper: bool = False) -> Floats:
        return np.ascontiguousarray(np.transpose(self.law.unwrapped_cdf(points[None]), (2, 0, 1)))

    def tails(self, components: Floats, rows: Ints, upper: bool) -> Floats:
        whole, part = np.moveaxis(components - self.at_cuts.take(rows, axis=0), 1, 0)
        return super().tails((1 - whole) - part if upper else whole + part, rows, upper)

    def grid(self, chance: float, upper: bool) -> Floats:
        return math.tau * np.linspace(-1, 1, 2 * _GRID_POINTS + 1, dtype=np.float64)


def _angle_tails(law: Distribution, weights: Floats, angles: Floats) -> tuple[Floats, Floats]:
    """The chances below and above each angle, on the circle cut opposite its mixture's mean direction."""
    mixtures, rows = _OnCircle(law, weights), np.arange(len(angles))
    components = mixtures.components(mixtures.cuts + (angles - mixtures.cuts) % math.tau)
    return mixtures.tails(components, rows, upper=False), mixtures.tails(components, rows, upper=True)


def _tails(law: Distribution, weights: Floats, x: Floats) -> tuple[Floats, Floats]:
    """The (D, n) chances below and above each value of a block."""
    below = np.atleast_2d((law.cdf(x) * weights.T).sum(axis=-2))
    above = 1 - below
    for at in np.flatnonzero((above < _FAR).any(axis=1)).tolist():
        entry, far = law.marginal(at), above[at] < _FAR
        tails = entry.tail_probability(x[at, far][None], upper=True)
        if entry.value_range.whole:
            tails = (tails + entry.tail_probability(x[at, far][None] - 1, upper=True)) / 2
        above[at, far] = (tails * weights[far].T).sum(axis=0)
    return below, above


def excess_of(tails: Floats, chance: float, upper: bool) -> Floats:
    """How far past the quantile a point with these tails lies: it rises with the point, and is 0 at the quantile."""
    ratio = np.log(np.maximum(tails, 0) / chance)
    return -ratio if upper else ratio
