"""The HMM recursions as a textbook gives them, in logs."""

import numpy as np
from scipy.special import logsumexp


def recursions(hmm, log_densities):
    """The log-likelihood, the filtered and smoothed states, and the best path's log-probability."""
    with np.errstate(divide="ignore"):
        start, transition = np.log(hmm.start), np.log(hmm.transition)
    forward, backward = np.empty_like(log_densities), np.zeros_like(log_densities)
    forward[0] = best = start + log_densities[0]
    for t in range(1, len(forward)):
        forward[t] = np.logaddexp.reduce(forward[t - 1][:, None] + transition) + log_densities[t]
        backward[-1 - t] = np.logaddexp.reduce(transition + log_densities[-t] + backward[-t], axis=1)
        best = (best[:, None] + transition).max(axis=0) + log_densities[t]

    def normalised(logs):
        return np.exp(logs - logsumexp(logs, axis=1, keepdims=True))

    return logsumexp(forward[-1]), normalised(forward), normalised(forward + backward), best.max()


def path_log_probability(hmm, log_densities, path):
    moves = np.log(hmm.transition[path[:-1], path[1:]]).sum()
    return np.log(hmm.start[path[0]]) + moves + log_densities[np.arange(len(path)), path].sum()
