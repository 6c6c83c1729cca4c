"""Tests of whether residuals are independent and normal, in sequences with gaps."""

import math
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.data import Index

LAGS = 10


def autocorrelations(values: Floats, index: Index, lags: int) -> tuple[Floats, Ints]:
    """Those at lags 1 to `lags`, and the pairs of values behind each. A pair never spans two sequences."""
    present, ages = np.isfinite(values), index.ages()
    centred = np.where(present, values - values[present].mean(), 0)
    sums, pairs = np.zeros(lags), np.zeros(lags, np.int64)
    for lag in range(1, min(lags, len(values) - 1) + 1):
        paired = (ages[lag:] >= lag) & present[lag:] & present[:-lag]
        sums[lag - 1], pairs[lag - 1] = (centred[lag:] * paired) @ centred[:-lag], np.count_nonzero(paired)
    return sums / max(float(centred @ centred), 1e-300), pairs


class Diagnostics(NamedTuple):
    """`ljung_box` and `jarque_bera` are p-values. What the residuals cannot tell is NaN."""

    autocorrelation: float  # at lag 1
    ljung_box: float
    skewness: float
    excess_kurtosis: float
    jarque_bera: float


def diagnose(values: Floats, index: Index) -> Diagnostics | None:
    """None if there are too few residuals, or they do not vary."""
    from scipy.special import chdtrc

    present = values[np.isfinite(values)]
    if (count := len(present)) < 10 or not present.std() > 1e-8:
        return None
    correlations, pairs = autocorrelations(values, index, min(LAGS, count // 5))
    seen = pairs > 0
    # Ljung and Box divide by count - lag, which is the number of pairs in one sequence without gaps.
    statistic = count * (count + 2) * (correlations[seen] ** 2 / pairs[seen]).sum()
    scores = (present - present.mean()) / present.std()
    squares = scores * scores
    skewness, kurtosis = squares @ scores / count, squares @ squares / count - 3
    return Diagnostics(
        correlations[0] if seen[0] else math.nan,
        chdtrc(seen.sum(), statistic) if seen.any() else math.nan,
        skewness,
        kurtosis,
        chdtrc(2, count / 6 * (skewness**2 + kurtosis**2 / 4)),
    )
