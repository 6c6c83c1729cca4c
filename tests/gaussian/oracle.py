"""Dense Gaussian conditioning, with no recursion."""

import numpy as np


def covariance(rng, n, rank=None):
    root = rng.normal(size=(n, n + 1 if rank is None else rank))
    return root @ root.T / n


def joint(F, c, Q):
    """The mean and covariance of all states, and their loading on row 0. Entry 0 of c and Q describes row 0."""
    rows, n = c.shape
    loading = np.zeros((rows, n, rows, n))
    for t in range(rows):
        if t:
            loading[t] = np.tensordot(F[t], loading[t - 1], 1)
        loading[t, :, t] = np.eye(n)
    loading = loading.reshape(rows * n, rows * n)
    return loading @ c.ravel(), loading @ diagonal(Q) @ loading.T, loading[:, :n]


def diagonal(blocks):
    rows, a, b = blocks.shape
    return np.einsum("ts,tij->tisj", np.eye(rows), blocks).reshape(rows * a, rows * b)


def condition(F, c, Q, H, R, y, diffuse=None):
    """The log-likelihood, the means (rows, n) and the covariance (rows, n, rows, n) of the states given y."""
    (rows, n), p = c.shape, y.shape[1]
    mean, cov, first = joint(F, c, Q)
    seen = ~np.isnan(y.ravel())
    H = diagonal(np.broadcast_to(H, (rows, p, n)))[seen]
    S = H @ cov @ H.T + diagonal(np.broadcast_to(R, (rows, p, p)))[np.ix_(seen, seen)]
    error, gain = y.ravel()[seen] - H @ mean, np.linalg.solve(S, H @ cov).T
    mean, cov, log_det = mean + gain @ error, cov - gain @ H @ cov, np.linalg.slogdet(S)[1]
    square = error @ np.linalg.solve(S, error)
    if diffuse is not None:  # generalised least squares for the unknown start
        A = first[:, diffuse]
        weighted = np.linalg.solve(S, H @ A)
        information, effect = (H @ A).T @ weighted, A - gain @ H @ A
        start = np.linalg.solve(information, weighted.T @ error)
        mean, cov = mean + effect @ start, cov + effect @ np.linalg.solve(information, effect.T)
        square, log_det = square - start @ information @ start, log_det + np.linalg.slogdet(information)[1]
    log_likelihood = -0.5 * (seen.sum() * np.log(2 * np.pi) + log_det + square)
    return log_likelihood, mean.reshape(rows, n), cov.reshape(rows, n, rows, n)


def marginals(cov):
    return np.einsum("titj->tij", cov)
