"""Forward-backward for a chain whose rows each name their own transition matrix, as in continuous time."""

import math

import numpy as np

from undertow.arrays import In1, In2, In3, IntsIn1, Out2, Out3
from undertow.compiled.jit import kernel

# Underflow loses less than 1e-300 of a belief, which counts by its backward message. Below this, no digit changes.
_LARGEST_MESSAGE = 1e250


@kernel
def uneven_e_step(
    start: In1, matrices: In3, which: IntsIn1, evidence: In2, offsets: IntsIn1, weights: In1,
    posteriors: Out2, by_matrix: Out3,
) -> float:  # fmt: skip
    """The log-likelihood, or NaN if a row is impossible or underflow may have mattered.

    Row t is entered through `matrices[which[t]]`. `evidence` and `posteriors` are (K, rows). The derivatives by each
    matrix are added to `by_matrix`. All results count each sequence by its weight.
    """
    size, log_likelihood = len(start), 0.0
    forward, scales = np.empty((len(which), size)), np.empty(len(which))
    backward, message = np.empty(size), np.empty(size)
    for sequence in range(len(weights)):
        first, end, weight = offsets[sequence], offsets[sequence + 1], weights[sequence]
        product = 1.0  # of the scales, since a log on every row would cost as much as the rest
        for t in range(first, end):
            total, at = 0.0, which[t]
            for j in range(size):
                chance = evidence[j, t]
                if t == first:
                    chance *= start[j]
                elif chance > 0:
                    reached = 0.0
                    for i in range(size):
                        reached += forward[t - 1, i] * matrices[at, i, j]
                    chance *= reached
                forward[t, j] = chance
                total += chance
            if not total > 1e-150:
                return math.nan
            scales[t] = 1 / total
            for j in range(size):
                forward[t, j] *= scales[t]
            product *= total
            if not 1e-100 < product < 1e100:
                log_likelihood, product = log_likelihood + weight * math.log(product), 1.0
        log_likelihood += weight * math.log(product)

        backward.fill(1.0)
        for t in range(end - 1, first - 1, -1):
            for j in range(size):
                if not backward[j] * scales[t] < _LARGEST_MESSAGE:
                    return math.nan
                posteriors[j, t] = weight * forward[t, j] * backward[j]
                message[j] = evidence[j, t] * backward[j] * scales[t]
                backward[j] = 0.0
            at = which[t]
            for j in range(size if t > first else 0):
                if message[j] > 0:
                    for i in range(size):
                        backward[i] += matrices[at, i, j] * message[j]
                        by_matrix[at, i, j] += weight * forward[t - 1, i] * message[j]
    return log_likelihood
