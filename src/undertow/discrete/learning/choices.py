"""Which distribution suits a column, and a first law of that kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow import checks
from undertow.data import Sequences
from undertow.discrete.engine.predictors import with_predictors
from undertow.discrete.learning.starts import complete_block
from undertow.distributions.base import Distribution, Recipe
from undertow.distributions.categorical import Categorical
from undertow.distributions.gamma import Gamma
from undertow.distributions.gaussian import Gaussian, MultivariateGaussian
from undertow.distributions.negative_binomial import NegativeBinomial
from undertow.distributions.poisson import Poisson
from undertow.errors import UndertowError

_GLANCE = 20_000  # the most rows that a choice or a first law looks at


def suitable(data: Sequences, column: Any) -> type[Distribution]:
    """Labels and codes are categorical, small counts are counts, and amounts that are often 0 are gamma."""
    if not data.is_numeric(column):
        return Categorical
    values = data.numbers([column])
    if values.shape[1] > 1:
        return MultivariateGaussian
    values = values[values == values]
    if not len(values):
        return Gaussian
    whole, least = all((part == np.floor(part)).all() for part in (values[:100], values)), values.min()
    if not whole:
        return Gamma if least == 0 and np.count_nonzero(values == 0) > max(2, len(values) / 50) else Gaussian
    values = values[:_GLANCE]
    levels, counts = np.unique(values, return_counts=True)
    # Counts thin out towards their largest value, and codes do not.
    if len(levels) <= 2 or (len(levels) <= 12 and counts[-1] >= max(5, len(values) / 40)):
        return Categorical
    if least < 0 or np.median(values) > 30:
        return Gaussian
    jumps = np.diff(values) ** 2 / np.maximum(values[1:] + values[:-1], 1)  # about 1 for Poisson's, within a state
    return NegativeBinomial if np.sort(jumps)[: len(jumps) * 9 // 10].mean() > 2 else Poisson


def informative(data: Sequences, column: str) -> bool:
    """False for what cannot be a measurement: dates, free text, constants and row counters."""
    if not data.is_numeric(column):
        if data.column_width(column) not in (None, 1):
            return True
        labels = data.labels(column)
        dates = any(isinstance(label, np.datetime64 | np.timedelta64) for label in labels[:1])
        return not dates and 1 < len(labels) <= max(20, len(data.index) // 2)
    values = data.numbers([column])
    if values.shape[1] > 1:
        return True
    steps = np.diff(values[:, 0])[data.index.inside()]
    counter = len(steps) > 2 and steps[0] > 0 and np.ptp(steps) <= 1e-9 * steps[0]
    return not counter and bool(np.fmin.reduce(values[:, 0]) < np.fmax.reduce(values[:, 0]))


def flat_table(shape: tuple[int, ...], labels: Sequence[Any]) -> Categorical:
    size = float(np.prod([*shape, len(labels)], dtype=float))
    checks.fits_in_memory(f"A table of shape {(*shape, len(labels))}", 40 * size, "Use fewer parents or states.")
    return Categorical(np.full((*shape, len(labels)), 1 / len(labels)), labels)


def labels_of(data: Sequences, column: Any) -> tuple[Any, ...]:
    if not (labels := data.labels(column)):
        raise UndertowError(f"Column {column!r} has no values to learn from. Leave it out.")
    return labels


def first_law(recipe: Recipe, data: Sequences, columns: Sequence[Any], shape: tuple[int, ...]) -> Distribution:
    """The same law in every state, fitted to the columns as a whole."""
    if recipe.kind is Categorical:
        if len(columns) > 1:
            raise UndertowError(f"A Categorical reads one column, not {tuple(columns)}. Give each its own.")
        return flat_table(shape, recipe.options.get("labels") or labels_of(data, columns[0]))
    values = data.numbers(columns)
    for at in np.flatnonzero(np.isnan(np.fmax.reduce(values))).tolist():
        raise UndertowError(f"Column {columns[min(at, len(columns) - 1)]!r} has no values to learn from. Leave it out.")
    if values.shape[1] > 1 and not recipe.takes_vectors:
        raise UndertowError(f"A {recipe.kind.__name__} reads one column, not {values.shape[1]}. Give each its own.")
    inputs, lags = checks.names("inputs", recipe.options.get("inputs", ())), recipe.options.get("lags", 0)
    values = with_predictors(values, data, inputs, checks.count("lags", lags))
    rows = np.flatnonzero(~np.isnan(values).all(axis=1)) if np.isnan(values[:, 0]).any() else np.arange(len(values))
    if not len(rows):
        raise UndertowError("No row has all of its lags and inputs. Use fewer lags, or longer sequences.")
    states = float(np.prod(shape, dtype=float))
    checks.fits_in_memory(f"A distribution of shape {shape}", 1000 * states, "Use fewer parents or states.")
    spread = rows[:: len(rows) // max(10, min(_GLANCE // 10, int(1e6 / states))) + 1]
    ends = [np.nanargmin(values[:, 0]), np.nanargmax(values[:, 0])] if not np.isnan(values[:, 0]).all() else []
    x = complete_block(values[np.append(spread, ends).astype(int)])  # a lone zero must not be overlooked
    return recipe.guess(x, np.ones((*shape, x.shape[1])))
