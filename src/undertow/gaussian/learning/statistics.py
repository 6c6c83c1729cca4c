"""One pass over the data, summed into what both EM and the gradient need.

A move and a row of sensors are each a regression with Gaussian noise. The smoother's scores give the gradient
of both without inverting a covariance (Koopman and Shephard 1992), and EM follows from that gradient.
"""

from contextlib import nullcontext
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.compiled.threads import one_blas_thread
from undertow.gaussian.engine import Moments, Run
from undertow.gaussian.kernels.layout import LEARN
from undertow.gaussian.learning.free import unflatten
from undertow.gaussian.system import Rows, System, discretise_move, parts, sensor_parts
from undertow.learning.shards import add


class Statistics(NamedTuple):
    gradient: Floats  # by entry of the flat parameters
    variances: Floats  # in the place of each covariance, the sum of the variances of its scores; also of a rate
    before: Floats  # the second moments of [x[t-1] 1 u[t]] over the moves
    during: Floats  # those of [x[t] 1 u[t]] over the rows
    sequences: int


def gather(system: System, data: Rows, coefficients: bool, entries: Ints) -> tuple[float, Statistics]:
    """Without `coefficients`, only covariances are served. In continuous time, only the free `entries` are."""
    large = len(data.values) * system.sensors[0].size > 20_000  # BLAS would start threads that fight ours
    with one_blas_thread() if large else nullcontext():
        run = Run(system, data, LEARN, visit=partial(_stretch, system, data, coefficients, entries))
    return float(run.terms.sum()), reduce(add, run.visits)


def _stretch(system: System, data: Rows, coefficients: bool, entries: Ints, found: Moments) -> Statistics:
    n, p, m, size = system.moves.shape[2], data.values.shape[1], data.inputs.shape[1], found.size
    gradient, variances = np.zeros((2, 2 * system.moves[0].size + system.sensors[0].size))
    by, spread = unflatten(gradient, system), unflatten(variances, system)
    cut = 2 * size * size + p * size
    D, kinds = (found.sums[cut : cut + p * p].reshape(p, p), found.sums[cut + p * p :].reshape(-1, 2, size, size))
    N, E, scores = kinds[:, 0, :n, :n], kinds[:, 1, :n, :n], found.scores
    opening = found.offsets[: -1 if found.opens else 0]
    first = scores[opening, :n]
    scores[opening, :n] = 0

    squares = scores.T @ scores
    by.moves[0, n : 2 * n], by.moves[0, 2 * n] = first.T @ first, first.sum(axis=0)
    by.moves[1, n : 2 * n], by.sensors[0, :, n : n + p] = squares[:n, :n], squares[n:, n:]
    spread.moves[:, n : 2 * n], spread.sensors[0, :, n : n + p] = N[:2], D + D.T - np.diag(D.diagonal())
    gradient -= variances
    gradient /= 2
    by.moves[0, 2 * n] *= 2
    before = during = np.zeros((n + 1 + m, n + 1 + m))
    if coefficients or system.continuous:
        drives = np.column_stack([np.ones(len(scores)), data.inputs[found.rows]])
        earlier, now = found.means[:-1], found.means[1:]
        moved = drives.copy()
        moved[opening] = 0
        V, last = found.sums[: 2 * size * size].reshape(2, size, size)[:, :n, :n]
        (by_F, _, by_c), (by_H, _, by_d) = parts(by.moves[1]), sensor_parts(by.sensors[0], n)
        by_F[:] = scores[:, :n].T @ earlier - E[1]
        by_H[:] = scores[:, n:].T @ now - found.sums[cut - p * size : cut].reshape(p, size)[:, :n]
        driven = drives.T @ scores
        by_c[:], by_d[:] = driven[:, :n], driven[:, n:].T
        square, ends = now.T @ now + V, earlier[opening]
        during = _moments(square, drives.T @ now, drives)
        square += np.outer(earlier[0], earlier[0]) - np.outer(now[-1], now[-1]) - ends.T @ ends
        before = _moments(square - found.closes * last, moved.T @ earlier, moved)
        if system.continuous:
            r = scores[:, :n, None]
            each = np.hstack([r * earlier[:, None], r * r.mT / 2, drives[..., None] * r.mT])
            by_move = np.zeros((len(N), *each.shape[1:]))
            np.add.at(by_move, found.which, each)
            by_move[:, : 2 * n] -= np.hstack([E, N / 2])
            intervals = np.unique(data.clock[found.rows])
            for entry in entries[entries // by.moves[0].size == 1]:
                slope = _slope(system.moves[1], entry - by.moves[0].size, intervals)
                F, Q, c = parts(slope)
                shift = np.concatenate([F, c.mT], axis=2)
                spreading = shift @ before @ shift.mT / max(before[n, n], 1) if shift.any() else Q
                gradient[entry], variances[entry] = np.vdot(slope, by_move[1:]), np.vdot(spreading, N[1:])
    return Statistics(gradient, variances, before, during, len(opening))


def _moments(square: Floats, crossed: Floats, drives: Floats) -> Floats:
    n, moments = len(square), np.empty([len(square) + len(crossed)] * 2)
    moments[:n, :n], moments[n:, :n], moments[:n, n:], moments[n:, n:] = (square, crossed, crossed.T, drives.T @ drives)
    return moments


def _slope(rates: Floats, entry: int, intervals: Floats) -> Floats:
    """The derivative of each move by one rate. That of the state obeys a linear equation too, beside the state."""
    n, change = rates.shape[1], np.zeros(rates.shape)
    change.flat[entry] = 1
    (A, W, c), (dA, dW, dc) = parts(rates), parts(change)
    dW = (dW + dW.T) / 4
    F, Q, c = parts(discretise_move(np.block([[A, dA], [0 * A, A], [0 * W, dW], [dW, W], [dc, c]]), intervals))
    return np.hstack([F[:, :n, n:], Q[:, :n, n:] + Q[:, n:, :n], c[..., :n]])
