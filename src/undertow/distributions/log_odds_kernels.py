"""The multinomial logit, compiled: a panel calls it for every few sequences, which is too often for NumPy.

A row of `parameters` holds the number of choices, one choice's intercept and coefficients, and the inputs' centre.
Rows of `x` after the first are the inputs.
"""

import numpy as np

from undertow.arrays import Floats, In2, Out2
from undertow.compiled import simd
from undertow.compiled.jit import kernel, subroutine

_CHOICES, _INTERCEPT, _COEFFICIENTS = range(3)
_HUGE = 1e300  # terms are cut off here, so that their sum is never NaN


def packed(intercept: Floats, coefficients: Floats, centre: Floats | float) -> Floats:
    """The `parameters` of these kernels."""
    inputs = coefficients.shape[-1]
    parameters = np.empty((intercept.size, _COEFFICIENTS + 2 * inputs))
    parameters[:, _CHOICES], parameters[:, _INTERCEPT] = intercept.shape[-1], intercept.ravel()
    parameters[:, _COEFFICIENTS:-inputs], parameters[:, -inputs:] = coefficients.reshape(-1, inputs), np.ravel(centre)
    return parameters


@subroutine
def _design(parameters: Floats, x: Floats) -> Floats:
    """Ones and the centred inputs, with zeros on missing rows."""
    design = np.empty(x.shape)
    for row in range(len(x)):
        centre = parameters[0, parameters.shape[1] - len(x) + row]
        for t in range(x.shape[1]):
            design[row, t] = 0.0 if np.isnan(x[0, t]) else x[row, t] - centre if row else 1.0
    return design


@subroutine
def _log_chances(parameters: Floats, design: Floats, out: Floats) -> None:
    choices = int(parameters[0, _CHOICES])
    for t in range(0, out.shape[1], 16):
        for first in range(0, len(out), choices):
            top, total = simd.splat(-np.inf, 16), simd.splat(0.0, 16)
            for choice in range(first, first + choices):
                odds = simd.splat(parameters[choice, _INTERCEPT], 16)
                for row in range(1, len(design)):
                    term = simd.load(design, (row, t), 16) * parameters[choice, _INTERCEPT + row]
                    odds = odds + simd.maximum(simd.minimum(term, simd.splat(_HUGE, 16)), simd.splat(-_HUGE, 16))
                simd.store(out, (choice, t), odds)
                top = simd.maximum(odds, top)
            for choice in range(first, first + choices):
                simd.store(out, (choice, t), simd.load(out, (choice, t), 16) - top)
                total = total + simd.exp(simd.load(out, (choice, t), 16))
            present, total = simd.load(design, (0, t), 16) > 0.0, simd.log(total)
            for choice in range(first, first + choices):
                simd.store(out, (choice, t), simd.where(present, simd.load(out, (choice, t), 16) - total, 0.0))


@kernel
def log_density(parameters: In2, x: In2, out: Out2) -> None:
    _log_chances(parameters, _design(parameters, x), out)


@kernel
def statistics(parameters: In2, x: In2, weights: In2, totals: Out2) -> None:
    """For each choice: the curvature over 1 and the inputs, bordered by the gradient."""
    choices, (size, n), design = int(parameters[0, _CHOICES]), x.shape, _design(parameters, x)
    logs, curvature, surprise = np.empty(weights.shape), np.empty(n), np.empty(n)
    _log_chances(parameters, design, logs)
    for choice in range(len(weights)):
        first = choice - choice % choices
        for t in range(0, n, 16):
            chance, offered = simd.exp(simd.load(logs, (choice, t), 16)), simd.splat(0.0, 16)
            for other in range(first, first + choices):
                offered = offered + simd.load(weights, (other, t), 16)
            present, expected = simd.load(design, (0, t), 16) > 0.0, chance * offered
            simd.store(curvature, t, simd.where(present, expected - expected * chance, 0.0))
            simd.store(surprise, t, simd.where(present, simd.load(weights, (choice, t), 16) - expected, 0.0))
        for i in range(size):
            slope = 0.0
            for t in range(n):
                slope += surprise[t] * design[i, t]
            totals[choice, i * (size + 1) + size] += slope
            for j in range(i + 1):
                product = 0.0
                for t in range(n):
                    product += curvature[t] * design[i, t] * design[j, t]
                totals[choice, i * (size + 1) + j] += product
                totals[choice, j * (size + 1) + i] += product * (i != j)
