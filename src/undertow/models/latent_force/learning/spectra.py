"""A first fit of a kernel to the differences of the data, over a table of length scales and frequencies.

The differences are taken as evenly spaced means of a force, plus differences of white noise. Their likelihood is
that of all short runs of them, which is as quick as Whittle's and does not leak between frequencies.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from undertow.arrays import Floats
from undertow.models.linear_gaussian.processes import Process, QuasiPeriodic

# From these cycles a row, an oscillation is given this roughness, so that the bands allow for what the rows miss:
# first its third harmonic, and then that it may itself be the alias of a faster one.
_ROUGHNESS = {1 / 6: 0.3, 0.32: 0.68, 0.36: 0.88}
_RUN = 16  # differences
_POINTS = 8  # between two rows, to integrate a covariance over
_LENGTH_SCALES = np.geomspace(0.5, 20, 12)  # in rows
_FREQUENCIES = np.linspace(0.02, 0.47, 16)  # in cycles a row
_MOST_CYCLES = 2.5  # in a length scale
_STRENGTHS = np.geomspace(0.2, 4, 14)  # over the sd of the differences


class Best(NamedTuple):
    """For each level of noise."""

    scores: Floats
    kernels: list[Process]  # with time in rows
    strengths: Floats


@lru_cache(16)
def _table(
    kind: type[Process], arguments: tuple[tuple[str, object], ...], run: int
) -> tuple[list[Process], Floats, Floats]:
    """Kernels, and for each the axes in which the noise is white and the force independent, with its variances."""
    like = kind(**dict(arguments))  # type: ignore[arg-type]
    if "frequency" in like.learned:
        pairs = (pair for pair in product(_LENGTH_SCALES[1::2], _FREQUENCIES) if pair[0] * pair[1] < _MOST_CYCLES)
        kernels = [like.replace(length_scale=scale, frequency=frequency) for scale, frequency in pairs]
    else:
        kernels = [like.replace(length_scale=scale) for scale in _LENGTH_SCALES]
    offsets, lags = np.arange(1 - _POINTS, _POINTS) / _POINTS, np.abs(np.arange(run)[:, None] - np.arange(run))
    covariances = np.array([kernel.covariance(np.arange(run)[:, None] + offsets) for kernel in kernels])
    whiten = np.linalg.inv(np.linalg.cholesky(2.0 * (lags == 0) - (lags == 1)))
    variances, axes = np.linalg.eigh(whiten @ (covariances @ (1 - np.abs(offsets)) / _POINTS)[:, lags] @ whiten.T)
    return kernels, variances.clip(min=0), axes.mT @ whiten


def best(rates: Floats, like: Process, noises: Floats) -> Best:
    """The kernel of this kind, and the strength, that explain a series of rates best."""
    unitless = like.arguments() | dict.fromkeys(like.learned, 1.0)
    kernels, variances, axes = _table(type(like), tuple(unitless.items()), run := min(_RUN, len(rates)))
    size = float(np.sqrt(np.mean(rates**2))) or float(noises[0])
    runs = sliding_window_view(rates / size, run)
    squares = np.vecdot(axes @ (runs.T @ runs / len(runs)), axes)
    totals = _STRENGTHS[:, None, None] ** 2 * variances + (noises / size)[:, None, None, None] ** 2
    scores = -(np.log(totals) + squares / totals).sum(axis=3).reshape(len(noises), -1) * len(rates) / run / 2
    strengths, which = np.divmod(scores.argmax(axis=1), len(kernels))
    return Best(scores.max(axis=1), [kernels[at] for at in which], size * _STRENGTHS[strengths])


def in_time(kernel: Process, gap: float) -> Process:
    """A kernel from the table, for rows that lie `gap` apart."""
    if isinstance(kernel, QuasiPeriodic) and kernel.roughness:
        needed = (roughness for cycles, roughness in _ROUGHNESS.items() if kernel.frequency > cycles)
        kernel = kernel.replace(roughness=max([kernel.roughness, *needed]))
    return stretched(kernel, gap)


def stretched(kernel: Process, factor: float) -> Process:
    """The same kernel, slower by this factor."""
    units = {"length_scale": factor, "frequency": 1 / factor}
    return kernel.replace(**{name: getattr(kernel, name) * units[name] for name in kernel.learned})
