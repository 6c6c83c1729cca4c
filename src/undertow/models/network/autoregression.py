"""Forecasts of a switching autoregression, several steps ahead.

Given the path of the chain, the new values are jointly normal. So a forecast is a mixture with a component for each
path. Past a limit, paths that differ only in their oldest state are merged by their moments (generalised pseudo-Bayes).
That keeps every mean and variance exact, and only the far-back part of the shape is lost.
"""

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.distributions.linear import Regression
from undertow.distributions.predictive import NormalMixture
from undertow.models.network.nodes import Network
from undertow.models.network.regressors import Regressors

_MOST_PATHS = 256


def applies(network: Network, regressors: Regressors) -> bool:
    """Whether one chain, or none, switches regressions that read only inputs and each other."""
    chain = [(name, 0) for name in network.labels]
    if len(chain) > 1 or network.structure.lags > 1:
        return False
    for key, parents in network.structure.slices[1]:
        if key[0] in network.labels:
            if parents != ((key[0], 1),) or not regressors.are_known(key[0]):
                return False
        elif key[0] in regressors.terms:
            reads = {source.node for source, _ in regressors.terms[key[0]] if source.node}
            if list(parents) != chain or not reads <= regressors.terms.keys() - network.labels.keys():
                return False
    return not network.structure.static


def forecast(
    network: Network, regressors: Regressors, first: Floats, moves: Floats
) -> tuple[dict[str, NormalMixture], bool]:
    """Each regression's mixtures, and whether any paths were merged.

    `first` is the (sequences, K) chances on the first new row, and `moves` the (steps, sequences, K, K) matrices.
    """
    names = regressors.order([], [name for name in regressors.terms if name not in network.labels])
    (count, K), steps, span = first.shape, regressors.steps, regressors.memory + 1
    # The normal vector holds each regression's value on this row and on the rows before.
    size, most = len(names) * span, max(_MOST_PATHS, K * K)
    floats = count * most * (3 * steps * len(names) + 4 * size * size)
    checks.fits_in_memory(f"A forecast of {steps:,} steps", floats, "Ask for fewer steps or sequences.")
    weights, mean, cov = first[:, None], np.zeros((count, 1, size)), np.zeros((count, 1, size, size))
    for source, column in regressors.columns.items():
        if source.node in names:
            at = names.index(source.node) * span
            mean[:, 0, at : at + span - 1] = np.nan_to_num(column[: span - 1][::-1].T)
    older, merged = np.arange(size) - (np.arange(size) % span > 0), False
    found = {name: np.zeros((3, count, steps, most)) for name in names}
    for step in range(steps):
        if step:
            if weights.shape[1] * K > most:
                weights, mean, cov = _merge_oldest(weights, mean, cov, K)
                merged = True
            weights = weights.reshape(count, -1, K, 1) * moves[step][:, None]
        weights = weights.reshape(count, -1)
        mean, cov = mean[..., older].repeat(K, axis=1), cov[..., older[:, None], older].repeat(K, axis=1)
        states = np.arange(weights.shape[1]) % K
        for name in names:
            law, at = network.nodes[name].distribution, names.index(name) * span
            assert isinstance(law, Regression)
            slopes, given = np.zeros((K, size)), regressors.at(name, step)
            for term, (source, lag) in enumerate(regressors.terms[name]):
                if source.node:
                    slopes[:, names.index(source.node) * span + lag] += law.coefficients.reshape(K, -1)[:, term]
                    given[term] = 0
            slopes = slopes[states]
            crossed = np.einsum("ncij,cj->nci", cov, slopes)
            crossed[..., at] = np.vecdot(crossed, slopes) + law.sd.ravel()[states] ** 2
            mean[..., at] = law.linear_predictors(given).T[:, states] + np.vecdot(mean, slopes)
            cov[..., at, :] = cov[..., at] = crossed
            # Places that no path needs repeat the paths, with no weight.
            places = np.arange(most) % len(states)
            found[name][0, :, step, : len(states)] = weights
            found[name][1:, :, step] = mean[:, places, at], np.sqrt(crossed[:, places, at])
    used = weights.shape[1]
    return {name: NormalMixture(*parts[..., :used].reshape(3, -1, used)) for name, parts in found.items()}, merged


def _merge_oldest(weights: Floats, mean: Floats, cov: Floats, K: int) -> tuple[Floats, Floats, Floats]:
    weights, mean, cov = (each.reshape(len(each), K, -1, *each.shape[2:]) for each in (weights, mean, cov))
    total = weights.sum(axis=1, keepdims=True)
    shares = np.where(total > 0, weights / np.where(total > 0, total, 1), 1 / K)
    centre = np.einsum("nkc,nkci->nci", shares, mean)
    apart = mean - centre[:, None]
    return total[:, 0], centre, np.einsum("nkc,nkcij->ncij", shares, cov + apart[..., None] * apart[..., None, :])
