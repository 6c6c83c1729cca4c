"""Standard errors from the observed information, which is the derivative of the exact gradient."""

import math
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.errors import UndertowError
from undertow.learning.climb import NOWHERE, Surface

_STEP = 1e-4
_FLAT = 1e-3  # a curvature at which a standard error spans thirty units of the vector


def standard_errors(surface: Surface, parameters: Any, log_likelihood: float) -> dict[str, Floats]:
    """One for each entry of the estimates: 0 if it is fixed, NaN if it is on a bound or not identified."""
    learner, centre = surface.learner, surface.at(parameters)
    if not math.isclose(centre.log_likelihood, log_likelihood, rel_tol=1e-8, abs_tol=1e-6):
        raise UndertowError("The data have been changed in place since the fit. Fit again.")
    vector, estimates = learner.pack(parameters), learner.estimates(parameters)
    sizes = [np.size(value) for value in estimates.values()]
    size, remedy = len(vector), "Read .estimates instead."
    checks.fits_in_memory("Finding standard errors", size * (4 * size + 3 * sum(sizes)), remedy)
    information, jacobian = np.zeros((size, size)), np.zeros((sum(sizes), size))
    for at in range(size if surface.gradient(centre) is not None else 0):
        ends = [surface.trial(_moved(vector, at, step), centre) for step in (-_STEP, _STEP)]
        low, high = (None if end is NOWHERE else surface.gradient(end) for end in ends)
        if low is not None and high is not None and np.isfinite(low - high).all():
            information[at] = (low - high) / (2 * _STEP)
    for at in range(size):
        below, above = (
            np.concatenate([np.ravel(value) for value in learner.estimates(end).values()])
            for end in (learner.unpack(_moved(vector, at, step), parameters) for step in (-_STEP, _STEP))
        )
        jacobian[:, at] = (above - below) / (2 * _STEP)
    curvatures, axes = np.linalg.eigh((information + information.T) / 2)
    curved, effects = curvatures > _FLAT, (jacobian @ axes) ** 2
    errors = np.sqrt(effects[:, curved] @ (1 / curvatures[curved]))
    errors[effects[:, ~curved].sum(axis=1) > 1e-3 * effects.sum(axis=1)] = np.nan
    parts = np.split(errors, np.cumsum(sizes)[:-1])
    return {
        name: part.reshape(np.shape(estimates[name])) for name, part in zip(estimates, parts, strict=True)
    }


def _moved(vector: Floats, at: int, step: float) -> Floats:
    moved = vector.copy()
    moved[at] += step
    return moved
