"""Dense Gaussian conditioning, with no recursion."""

import numpy as np

import undertow as ut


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


def random_model(rng, n, p, m=0, rows=None, radius=0.9, **changes):
    """With `rows`, every array varies."""
    lead = () if rows is None else (rows,)
    F = rng.normal(size=(*lead, n, n))
    F *= radius / np.abs(np.linalg.eigvals(F)).max(axis=-1)[..., None, None]
    Q, R = (np.reshape([covariance(rng, k) for _ in range(rows or 1)], (*lead, k, k)) for k in (n, p))
    arguments = {
        "transition": F,
        "transition_cov": Q,
        "observation": rng.normal(size=(*lead, p, n)),
        "observation_cov": R,
        "initial_mean": rng.normal(size=n),
        "initial_cov": covariance(rng, n),
        "transition_offset": rng.normal(size=(*lead, n)),
        "observation_offset": rng.normal(size=(*lead, p)),
        "transition_input": rng.normal(size=(*lead, n, m)) if m else None,
        "observation_input": rng.normal(size=(*lead, p, m)) if m else None,
    }
    return ut.LinearGaussian(**arguments | changes)


def random_data(rng, rows, p, m=0, gaps=0.25):
    data = rng.normal(size=(rows, p + m))
    data[:, :p][rng.random((rows, p)) < gaps] = np.nan
    return data


def solve(model, data):
    """`condition` for a discrete-time model that has an explicit start, on one sequence with its inputs last."""
    (p, n), rows = model.observation.shape[-2:], len(data)
    y, u = data[:, :p], data[:, p:, None]

    def each(array, *shape):
        array = np.zeros(shape) if array is None else array
        return np.array(array[:rows] if array.ndim > len(shape) else [array] * rows)

    c = each(model.transition_offset, n) + (each(model.transition_input, n, u.shape[1]) @ u)[..., 0]
    d = each(model.observation_offset, p) + (each(model.observation_input, p, u.shape[1]) @ u)[..., 0]
    Q = each(model.transition_cov, n, n)
    c[0], Q[0] = model.initial_mean, model.initial_cov
    H, R = each(model.observation, p, n), each(model.observation_cov, p, p)
    return condition(each(model.transition, n, n), c, Q, H, R, y - d, model.diffuse)
