"""The arrays of a model during a fit: which entries are free, their bounds, and their place in one vector."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.arrays import Bools, Floats, Ints
from undertow.errors import UndertowError
from undertow.learning.constraints import Ties

_NEGLIGIBLE = 1e-100  # a weight that tells nothing about a state
_LARGEST_SHAPE = 1e6  # past this, differences of log-gamma lose their digits
Map = Callable[[Any], Any]


class Domain(NamedTuple):
    """A map from values to unconstrained numbers, its inverse, and the inverse's derivative at a value."""

    forward: Map
    backward: Map
    stretch: Map
    information: float = 1.0  # roughly what one row tells about the unconstrained number


# Square roots make a bound into an ordinary point, which a step can reach, where logs would put it at infinity.
_SAME = Domain(lambda v: v, lambda u: u, lambda v: 1.0)
_LOG = Domain(lambda v: np.log(np.maximum(v, 1e-300)), np.exp, lambda v: v)
DOMAINS = {
    "real": _SAME,
    "location": _SAME,  # in the data's units
    "coefficient": _SAME,  # in the data's units for each unit of a predictor
    "angle": _SAME,
    "positive": _LOG,
    "spread": _LOG._replace(information=2.0),  # in the data's units, with a floor
    "covariance": _LOG._replace(information=0.5),  # the square of a spread
    "concentration": _LOG._replace(information=0.3),  # one over the square of a spread
    "floored": Domain(lambda v: np.arccosh(np.maximum(v, 1)), np.cosh, lambda v: np.sqrt(v * v - 1)),  # at its unit
    "rate": Domain(np.sqrt, np.square, lambda v: 2 * np.sqrt(v), 4.0),
    "probability": Domain(
        lambda v: np.arcsin(np.sqrt(v)), lambda u: np.sin(u) ** 2, lambda v: 2 * np.sqrt(v * (1 - v)), 4.0
    ),
    "shape": Domain(  # positive, with a simpler law at infinity
        lambda v: np.sqrt(np.maximum(1 / v - 1 / _LARGEST_SHAPE, 0)),
        lambda u: 1 / (u * u + 1 / _LARGEST_SHAPE),
        lambda v: -2 * v * v * np.sqrt(np.maximum(1 / v - 1 / _LARGEST_SHAPE, 0)),
    ),
}


class ParameterSet:
    """The one vector of a fit, in which each block has a stretch. Its methods take a list with a value for each."""

    def __init__(self, blocks: Iterable["Parameter"]) -> None:
        self.blocks = list(blocks)
        ends = list(accumulate((block.size for block in self.blocks), initial=0))
        self.size, self._stretches = ends[-1], [slice(*pair) for pair in pairwise(ends)]

    def pack(self, values: Sequence[Floats]) -> Floats:
        return _joined([block.pack(value) for block, value in zip(self.blocks, values, strict=True)])

    def unpack(self, vector: Floats, like: Sequence[Floats]) -> list[Floats]:
        parts = zip(self.blocks, self._stretches, like, strict=True)
        return [block.unpack(vector[stretch], value) for block, stretch, value in parts]

    def gradient(self, values: Sequence[Floats], slopes: Sequence[Floats]) -> Floats:
        """With respect to the vector, from the `slopes` with respect to the values."""
        parts = zip(self.blocks, values, slopes, strict=True)
        return _joined([block.gradient(value, slope) for block, value, slope in parts])

    def curvature(self, weights: Sequence[Floats]) -> Floats:
        return _joined([block.curvature(weight) for block, weight in zip(self.blocks, weights, strict=True)])


def _joined(parts: list[Floats]) -> Floats:
    return np.concatenate(parts) if parts else np.empty(0)


class Parameter:
    """An array whose first `lead` axes run over states. `tied` means that all states share one value.

    `unit` is a large change in it. `floor` is the least spread, for the domains that have one. With `ties`, the
    vector holds only the leaders, and only the gradient moves them.
    """

    def __init__(
        self,
        domain: str,
        start: Floats,
        lead: int,
        free: Bools,
        tied: bool = False,
        unit: Any = 1.0,
        floor: Any = None,
        ties: Ties | None = None,
    ) -> None:
        self.domain, self.lead, self.tied, self.unit, self.ties = domain, lead, tied, unit, ties
        self.free = free if ties is None else free & ~ties.mask(ties.followers, free.shape)
        self._states = tuple(range(lead))
        self.all_free = bool(self.free.all())
        self._entries = np.flatnonzero(self.free[(0,) * lead] if tied else self.free)  # those that the vector holds
        self.size = self.count = len(self._entries)  # its length in the vector, and its degrees of freedom
        self.low = self.high = None
        if domain == "concentration":
            self.high = np.maximum(np.maximum(floor, 1e-150) ** -2.0, start.max())
        elif domain in ("spread", "covariance"):
            self.low = np.minimum(floor ** (1 + (domain == "covariance")), self._least(start))

    def _least(self, start: Floats) -> Any:
        return start.min(axis=self._states)

    def settle(self, old: Floats, new: Floats, weight: Floats) -> Floats:
        """The allowed value nearest to `new`, given each state's `weight` of evidence for it."""
        if weight.ndim < old.ndim:
            weight = weight.reshape(weight.shape + (1,) * (old.ndim - weight.ndim))
        informed = weight > _NEGLIGIBLE
        if self.tied:
            power, total = 1 + (self.domain == "spread"), weight.sum(axis=self._states)
            pooled = np.where(informed, weight * new**power, 0).sum(axis=self._states) / total
            new, informed = pooled ** (1 / power), total > _NEGLIGIBLE
        return self._allowed(np.where(informed if self.all_free else informed & self.free, new, old), old)

    def _allowed(self, value: Floats, old: Floats | None = None) -> Floats:
        """Within the ties and the bounds. Given the `old` value, the leaders keep it."""
        if self.ties is not None:
            leading = self.ties.mask(self.ties.leaders, value.shape)
            value = self.ties.applied(value if old is None else np.where(leading, old, value))
        return self._bounded(value)

    def _bounded(self, value: Floats) -> Floats:
        if self.low is not None:
            return np.maximum(value, self.low)  # type: ignore[no-any-return]
        return value if self.high is None else np.minimum(value, self.high)

    def _at_bound(self, value: Floats) -> Any:
        if self.low is not None:
            return self.free & (value <= self.low * (1 + 1e-9))
        return self.high is not None and self.free & (value >= self.high * (1 - 1e-9))

    def collapsed(self, value: Floats) -> bool:
        """Whether a state has shrunk onto a few values. A direction that is flat in all states is the data's."""
        flat = self._at_bound(value)
        if flat is False or not flat.any():
            return False
        return flat.ndim == self.lead or bool(np.ptp(flat.sum(axis=-1)))

    def pack(self, value: Floats) -> Floats:
        return DOMAINS[self.domain].forward(value / self.unit).take(self._entries)  # type: ignore[no-any-return]

    def unpack(self, vector: Floats, like: Floats) -> Floats:
        value = DOMAINS[self.domain].backward(self._spread_out(vector)) * self.unit
        return self._allowed(value if self.all_free else np.where(self.free, value, like))

    def _spread_out(self, vector: Floats) -> Floats:
        if len(vector) == self.free.size:
            return vector.reshape(self.free.shape)
        full = np.zeros(self.free.shape[self.lead * self.tied :])
        full.flat[self._entries] = vector
        return full + np.zeros(self.free.shape)

    def _collected(self, terms: Floats) -> Floats:
        return np.take(terms.sum(axis=self._states) if self.tied else terms, self._entries)

    def gradient(self, value: Floats, slope: Floats) -> Floats:
        """With respect to the vector, from the `slope` with respect to the value."""
        slope = slope if self.ties is None else self.ties.folded(slope)
        pull = slope * DOMAINS[self.domain].stretch(value / self.unit) * self.unit
        gradient = self._collected(pull)
        if (flat := self._at_bound(value)) is not False and flat.any():  # a push against a bound moves nothing
            gradient[(self._collected(flat) > 0) & ((gradient < 0) == (self.high is None))] = 0
        return gradient

    def curvature(self, weight: Floats) -> Floats:
        """Roughly the information in states with these weights."""
        weight = weight.reshape(weight.shape + (1,) * (self.free.ndim - weight.ndim))
        return self._collected(weight * self.free) * DOMAINS[self.domain].information + 1


class Covariance(Parameter):
    """Full matrices. The vector holds Cholesky factors in the data's units, with logs on the diagonal."""

    def __init__(
        self, start: Floats, lead: int, free: Bools, tied: bool, unit: Floats, floor: Floats, ties: Ties | None
    ) -> None:
        if (free != free[..., :1, :1]).any():
            raise UndertowError("Single entries of a full cov cannot be fixed. Fix all of a state's, or none.")
        super().__init__("covariance", start, lead, free, tied, unit, floor, ties)
        self._eye = np.eye(len(unit), dtype=bool)
        self._entries = self._entries[np.broadcast_to(np.tri(len(unit), dtype=bool), free.shape).take(self._entries)]
        self.size = self.count = len(self._entries)

    def _least(self, start: Floats) -> Any:
        return (1 / np.linalg.inv(start).diagonal(0, -2, -1)).min(axis=self._states)

    def _floors(self, value: Floats) -> Floats:
        """The least variance in each column. The second bound keeps the matrix invertible in floats."""
        return np.maximum(self.low, 1e-13 * value.diagonal(0, -2, -1))  # type: ignore[arg-type]

    def _spectrum(self, value: Floats) -> tuple[Floats, Floats]:
        """Variances along the principal axes, in units of the floors; and those axes in the data's units."""
        root = np.sqrt(self._floors(value))[..., None]
        variances, axes = np.linalg.eigh(value / root / root.swapaxes(-1, -2))
        return variances, axes * root

    def _bounded(self, value: Floats) -> Floats:
        try:
            np.linalg.cholesky(value - self._eye * self._floors(value)[..., None])
            return value
        except np.linalg.LinAlgError:
            variances, axes = self._spectrum(value)
            raised = value + (axes * np.maximum(1 - variances, 0)[..., None, :]) @ axes.swapaxes(-1, -2)
            return np.where(self.free, (raised + raised.swapaxes(-1, -2)) / 2, value)

    def _at_bound(self, value: Floats) -> Any:
        return self.free[..., 0] & (self._spectrum(value)[0] < 1.01)

    def pack(self, value: Floats) -> Floats:
        root = np.linalg.cholesky(value) / self.unit[:, None]
        return np.take(np.log(root, out=root, where=self._eye), self._entries)

    def unpack(self, vector: Floats, like: Floats) -> Floats:
        root = self._spread_out(vector)
        root = np.where(self._eye, np.exp(root), root) * self.unit[:, None]
        return self._allowed(np.where(self.free, root @ root.swapaxes(-1, -2), like))

    def gradient(self, value: Floats, slope: Floats) -> Floats:
        root, slope = np.linalg.cholesky(value), slope if self.ties is None else self.ties.folded(slope)
        return self._collected(2 * slope @ root * np.where(self._eye, root, self.unit[:, None]))

    def curvature(self, weight: Floats) -> Floats:
        return 3 * super().curvature(weight)


class Simplex(Parameter):
    """Rows of probabilities, whose free entries share what the fixed ones leave. Zeros are fixed.

    The vector holds square roots. `least_count` is a count too small to matter, which keeps a free entry from
    reaching zero, where EM would trap it. A sparse table is flat, and `rows` gives the row of each entry.
    """

    def __init__(
        self, start: Floats, free: Bools, pseudocounts: Any, least_count: float, rows: Ints | None = None
    ) -> None:
        self.rows, free = rows, free & (start > 0)
        free &= self.row_sums(free) > 1
        super().__init__("rate", start, start.ndim - 1, free)
        self.pseudocounts = None if pseudocounts is None else pseudocounts * free
        self._prior = 0.0 if self.pseudocounts is None else self.pseudocounts
        self._least_count = least_count
        self._left = None if self.all_free else self.row_sums(start * free)
        self.count = self.degrees(free)

    def row_sums(self, table: Floats | Bools) -> Floats:
        """In a shape that spreads over the table."""
        if self.rows is None:
            return np.asarray(np.add.reduce(table, axis=-1, keepdims=True, dtype=np.float64))
        return np.bincount(self.rows, table).astype(np.float64, copy=False)[self.rows]

    def degrees(self, free: Bools) -> int:
        """The degrees of freedom of some entries, given that each row has a given sum."""
        counts = free.sum(axis=-1) if self.rows is None else np.bincount(self.rows, free)
        return int(np.maximum(counts - 1, 0).sum())

    def _shared(self, shares: Floats, like: Floats) -> Floats:
        if self._left is None:
            return shares / self.row_sums(shares)
        shares = shares * self.free
        return np.where(self.free, shares / self.row_sums(shares) * self._left, like)

    def counted(self, old: Floats, counts: Floats) -> Floats:
        """The best rows for these counts. Without a `least_count`, a row that has no counts stays as it was."""
        rows = self._shared(counts + (self._least_count + self._prior), old)
        return rows if self._least_count else np.where(np.isnan(rows), old, rows)

    def log_prior(self, value: Floats) -> float:
        if self.pseudocounts is None:
            return 0.0
        return float(np.vdot(self.pseudocounts, np.log(np.where(self.pseudocounts > 0, value, 1))))

    def pack(self, value: Floats) -> Floats:
        return np.sqrt(value.take(self._entries))

    def unpack(self, vector: Floats, like: Floats) -> Floats:
        return self._shared(self._spread_out(vector * vector + 1e-30), like)

    def gradient(self, value: Floats, slope: Floats) -> Floats:
        """`slope` is the counts."""
        counts = (slope + self._prior) * self.free
        expected = value * self.row_sums(counts) / (1 if self._left is None else self._left)
        return self._collected(2 * (counts - expected) / np.sqrt(value + 1e-300))


class TiedSimplex(Simplex):
    """A table in which groups of entries keep their ratios, in one row or across rows.

    Each group, or entry on its own, has one size θ, and A θ gives what the free entries of each row must add up to.
    The best sizes for the counts C are C / Aᵀλ, with a Lagrange multiplier λ for each row.
    """

    def __init__(
        self, start: Floats, free: Bools, pseudocounts: Any, least_count: float, ties: Ties, rows: Ints | None = None
    ) -> None:
        super().__init__(start, free, pseudocounts, least_count, rows)
        leaders, ratios = np.arange(start.size), np.ones(start.size)
        leaders[ties.followers], ratios[ties.followers] = ties.leaders, ties.ratios
        self._group = np.unique(leaders[self._entries], return_inverse=True)[1]
        own = self._entries // start.shape[-1] if rows is None else rows[self._entries]
        own, self._ratios = np.unique(own, return_inverse=True)[1], ratios[self._entries]
        # Rows that are tied throughout repeat each other, as all those of a grid may. Each kind is one row of A.
        marks = np.random.default_rng(0).integers(2**63, size=self._group.max() + 1, dtype=np.uint64)[self._group]
        marks = marks * (self._ratios * 2**40).round().astype(np.uint64)
        marks = np.add.reduceat(marks ^ (marks >> np.uint64(29)), np.flatnonzero(np.diff(own, prepend=-1)))
        _, examples, kinds = np.unique(marks, return_index=True, return_inverse=True)
        self._row, self._sums = kinds[own], np.bincount(own, start.take(self._entries))[examples]
        shape, shown = (len(examples), self._group.max() + 1), examples[self._row] == own
        checks.fits_in_memory(
            "A table with these ties", 4 * shape[0] * shape[1], "Put all its entries in a few groups."
        )
        self._A, self._members = np.zeros(shape), np.bincount(self._group, self._ratios)
        np.add.at(self._A, (self._row[shown], self._group[shown]), self._ratios[shown])
        self.count = int(self._A.shape[1] - np.linalg.matrix_rank(self._A))

    def tied_to(self, entries: Bools) -> Bools:
        """The free entries whose group holds any of these."""
        found = np.zeros(entries.shape, bool)
        found.flat[self._entries] = np.bincount(self._group, entries.take(self._entries))[self._group] > 0
        return found

    def _shared(self, shares: Floats, like: Floats) -> Floats:
        A, shares = self._A, shares.take(self._entries) + 1e-12
        counts, multipliers = np.bincount(self._group, shares), np.bincount(self._row, shares) / self._sums
        for _ in range(200):  # Newton's method
            prices = multipliers @ A
            sizes = counts / prices
            if np.abs(excess := A @ sizes - self._sums).max() < 1e-13:
                table = like.copy()
                table.flat[self._entries] = self._ratios * sizes[self._group]
                return table
            step = _solved(A, sizes / prices, excess)
            multipliers = multipliers + step / max(1, 1.2 * (-(step @ A) / prices).max())  # prices stay positive
        raise UndertowError("No table has rows that add up to 1 under these ties. Tie fewer of its entries.")

    def gradient(self, value: Floats, slope: Floats) -> Floats:
        A, probs = self._A, value.take(self._entries)
        counts = (slope + self._prior).take(self._entries)
        members = self._members
        sizes = np.bincount(self._group, probs) / members
        pulls = np.bincount(self._group, counts) / sizes
        multipliers = _solved(A, sizes / members, A @ (sizes / members * pulls))
        return np.asarray(2 * np.sqrt(probs) * ((pulls - multipliers @ A) / members)[self._group])


def _solved(A: Floats, weights: Floats, right: Floats) -> Floats:
    """Solves A diag(weights) Aᵀ x = right, where rows that are tied throughout repeat each other."""
    scales = np.sqrt(A**2 @ weights)
    return np.asarray(np.linalg.lstsq((A * weights) @ A.T / np.outer(scales, scales), right / scales)[0] / scales)
