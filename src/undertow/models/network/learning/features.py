"""What the data say about a hidden node, as numbers that can be clustered."""

import math
from collections.abc import Mapping

import numpy as np

from undertow.algorithms.discrete.observations import Observations
from undertow.arrays import Floats, Ints
from undertow.distributions.von_mises import VonMises
from undertow.models.network.learning.clusters import TRIES, cluster
from undertow.models.network.learning.learner import NetworkLearner

PLAIN, TAMED, SHORT_WINDOWS, LONG_WINDOWS = range(4)  # the views
_SYMBOL_FEATURES = 12


class Features:
    """For each hidden node, features of its nearest observed descendants. `codes` are the observed labels."""

    def __init__(
        self, learner: NetworkLearner, data: Observations, codes: Mapping[str, Ints], rng: np.random.Generator
    ) -> None:
        self._learner, self._data, self._codes, self._rng = learner, data, codes, rng
        self._network, self._rows = learner.template._network, len(data.index)
        measured = data.values.keys() & self._network.nodes.keys()
        seen = [name for name in (*data.codes, *data.values) if name in codes or name in measured]
        self._parts = {name: self._describe(name) for name in seen}
        self._found: dict[str, tuple[Floats, Floats]] = {}

    def _describe(self, name: str) -> Floats:
        if name in self._codes:
            size = len(self._network.labels[name])
            table = np.eye(size) if size <= _SYMBOL_FEATURES else self._rng.standard_normal((_SYMBOL_FEATURES, size))
            return _standard(table.take(self._codes[name], axis=1)) / math.sqrt(len(table))
        law = self._network.nodes[name].distribution
        x = complete_block(self._data.values[name][:, : law.dims or 1])
        return _standard(np.vstack([np.cos(x), np.sin(x)]) if law.constructor() is VonMises else x)

    def sources(self, node: str) -> list[str]:
        """The nearest observed descendants."""
        family = {node}
        for _ in self._network.nodes:
            if not any(len(self._parts[name]) for name in self._parts if name in family):
                family |= {key[0] for key, axes in self._learner.parents.items() if family & dict(axes).keys()}
        return [name for name in self._parts if name in family]

    def _levels_and_sums(self, node: str) -> tuple[Floats, Floats]:
        """The sums also cover each feature's size, so that windows can tell calm stretches from wild ones."""
        if node not in self._found:
            near = self.sources(node)
            levels = np.vstack([np.empty((0, self._rows)), *(self._parts[name] for name in near)])
            levels = levels if len(levels) else self._rng.standard_normal((1, self._rows))
            sizes = [_standard(np.sqrt(np.abs(self._parts[name]))) for name in near if name in self._data.values]
            stacked = np.vstack([levels, *sizes])
            sums = np.zeros((len(stacked), self._rows + 1))
            np.cumsum(stacked, axis=1, out=sums[:, 1:])
            self._found[node] = levels, sums
        return self._found[node]

    def view(self, node: str, kind: int) -> Floats:
        """(features, rows): as they are, with their tails drawn in, or averaged over windows.

        A static node has a column for each sequence, with its means, or their ranks in the tamed view.
        """
        (levels, sums), index = self._levels_and_sums(node), self._data.index
        if node in self._network.structure.static:
            means = np.diff(sums[:, index.offsets]) / index.lengths
            if kind != TAMED:
                return np.asarray(means)
            return np.array([np.sort(mean).searchsorted(mean - 1e-9) / len(mean) for mean in means])
        if kind in (PLAIN, TAMED):
            return levels if kind == PLAIN else np.arcsinh(3 * levels)
        longest = max(2, min(self._rows / (10 * len(self._network.labels[node])), self._rows / index.count / 2))
        half = min(round(longest ** ((kind - SHORT_WINDOWS + self._rng.random()) / 2)), self._rows - 1)
        padded = np.hstack([sums[:, :1].repeat(half, axis=1), sums, sums[:, -1:].repeat(half, axis=1)])
        return np.asarray(padded[:, 2 * half + 1 :] - padded[:, : self._rows])


def grouped(features: Floats, size: int, bands: bool, rng: np.random.Generator) -> Ints:
    """Clusters, or uneven bands along a random direction. Noise parts rows that are equal."""
    groups = np.empty(features.shape[1], np.int64)
    if bands:
        along = rng.standard_normal(len(features)) @ features + 1e-6 * rng.random(len(groups))
        ordered = np.sort(along[:: len(along) // 500 + 1])
        cuts = rng.dirichlet(np.full(size, 3)).cumsum()[:-1] * (len(ordered) - 1)
        return np.asarray(ordered[cuts.astype(int)].searchsorted(along))
    cluster(np.ascontiguousarray(features), rng.random(TRIES * size), groups)
    return groups


def complete_block(values: Floats) -> Floats:
    """(rows, D) values as a (D, rows) block, with each gap at its column's mean."""
    x = np.ascontiguousarray(values.T)
    if not (missing := np.isnan(x)).any():
        return x
    means = np.where(missing, 0, x).sum(axis=1) / np.maximum((~missing).sum(axis=1), 1)
    return np.where(missing, means[:, None], x)


def _standard(features: Floats) -> Floats:
    """The features that vary, with mean 0 and variance 1."""
    ranges = np.ptp(features, axis=1)
    centred = features[ranges > 0] / ranges[ranges > 0, None]  # so that squares stay in range
    centred -= centred.mean(axis=1, keepdims=True)
    return np.asarray(centred / np.sqrt(np.vecdot(centred, centred) / centred.shape[1])[:, None])
