"""Weighted least squares for each state, and normal vectors with missing cells."""

from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints


def gram(rows: Floats, weights: Floats) -> Floats:
    """The weighted products of the rows with each other, for each state."""
    grams = [(rows * weight) @ rows.T for weight in weights.reshape(-1, rows.shape[1])]
    return np.reshape(grams, (*weights.shape[:-1], len(rows), len(rows)))


def solve(gram: Floats, pull: Floats) -> Floats:
    """Least squares, with a trace of ridge for predictors that are constant or repeat each other."""
    ridge = np.eye(pull.shape[-1]) * (1e-10 * gram + 1e-300)
    return np.asarray(np.linalg.solve(gram + ridge, pull[..., None])[..., 0], np.float64)


class Whitened(NamedTuple):
    """Residuals against the covariance of the cells that each row has. Missing cells have zeros."""

    pulls: Floats  # (S, n, D): the precision times the residual
    distances: Floats  # (S, n): the squared Mahalanobis distance
    log_determinants: Floats  # (S, n)
    cells: Ints  # (n,): how many the row has
    precisions: Floats  # (S, patterns of gaps, D, D)
    patterns: Ints  # (n,)

    def total_precision(self, weights: Floats) -> Floats:
        """The (S, D, D) sum of the rows' precisions, with (S, n) weights."""
        shares = [np.bincount(self.patterns, each, self.precisions.shape[1]) for each in weights]
        return np.asarray(np.einsum("sp,spij->sij", shares, self.precisions))


def whitened(residuals: Floats, cov: Floats) -> Whitened:
    """From (S, n, D) residuals, which are NaN where missing, and (S, D, D) covariances."""
    present, dims = ~np.isnan(residuals[0]), cov.shape[-1]
    masks, patterns = present[:1], np.zeros(len(present), np.int64)
    if not present.all():
        keys = np.ascontiguousarray(np.packbits(present, axis=1))
        _, firsts, patterns = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], return_index=True, return_inverse=True)
        masks, residuals = present[firsts], np.where(present, residuals, 0)
    pairs = masks[:, :, None] & masks[:, None, :]
    roots = np.linalg.cholesky(np.where(pairs, cov[:, None], np.eye(dims)))
    inverses = np.linalg.inv(roots)
    precisions = inverses.mT @ inverses * pairs
    commonest = np.bincount(patterns).argmax()
    pulls = residuals @ precisions[:, commonest]
    if (others := patterns != commonest).any():
        pulls[:, others] = np.vecdot(precisions[:, patterns[others]], residuals[:, others, None])
    logs = 2 * np.log(roots.diagonal(0, -2, -1)).sum(axis=-1)
    distances = np.einsum("snd,snd->sn", pulls, residuals)
    return Whitened(pulls, distances, logs[:, patterns], masks.sum(axis=1)[patterns], precisions, patterns)


def normal_log_density(residuals: Floats, cov: Floats) -> Floats:
    found = whitened(residuals, cov)
    return np.asarray(-0.5 * (found.distances + found.log_determinants + found.cells * np.log(2 * np.pi)))
