"""A network's distributions as the columns of tables, alone or with what a fit found."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from undertow.algorithms.discrete.structure import Key
from undertow.arrays import Ints
from undertow.distributions.base import Distribution
from undertow.results.estimates import Estimate
from undertow.results.report import Column

Fitted = Mapping[Key, Mapping[str, Estimate]]  # for each law, by the names of its arguments, as "components.sd"


def kind(law: Distribution) -> str:
    return type(law).__name__ + ", with a mass at zero" * (law.arguments().get("zero_mass") is not None)


def law_columns(
    law: Distribution,
    fitted: Mapping[str, Estimate],
    names: Sequence[str] = (),
    states: Ints | None = None,
    mixture: tuple[str, int] = ("", 0),
) -> Iterator[Column]:
    """A column for each number that a law has for each state, or for some `states`.

    They are grouped under the `names` of the data's columns. The components of a `mixture` come with the prefix of
    their arguments, and the number of their axes that are not states.
    """
    group, (prefix, inner) = ", ".join(names), mixture
    leading = len(law.shape) - inner
    entries = names if len(names) == law.dims else [f"{group}[{at}]" for at in range(law.dims or 0)]
    predictors = [*(f"lag {lag + 1}" for lag in range(law.lags)), *law.inputs]
    for name, value in law.arguments().items():
        if isinstance(value, Distribution):
            yield from law_columns(value, fitted, names, states, (f"{prefix}{name}.", len(value.shape) - leading))
        if not isinstance(value, np.ndarray) or value.shape[: len(law.shape)] != law.shape:
            continue
        estimate = fitted.get(prefix + name, Estimate(value)).by_state(leading, states)
        domain = "probability" if name in ("probs", "weights") else law.domains.get(name)
        for part in np.ndindex(law.shape[leading:]):
            own, suffix = estimate.at(slice(None), *part), _index(part)
            if domain == "covariance" and entries and own.values.ndim > 1:
                yield from _spreads(own, entries, suffix)
                continue
            for at in np.ndindex(value.shape[leading + inner :]):
                heading, above = name + _index((*part, *at)), group
                if name == "probs" and len(at) == 1 and (labels := getattr(law, "labels", ())):
                    heading = str(labels[at[0]])
                elif domain == "coefficient" and own.values.shape[1:] == (len(predictors),):
                    heading = predictors[at[0]]
                elif name != "weights" and own.values.shape[1:] == (len(entries),):
                    heading, above = name + suffix, entries[at[0]]
                yield Column(heading, own.at(slice(None), *at).cells(domain == "probability"), above)


def _index(at: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, at))}]" if at else ""


def _spreads(cov: Estimate, entries: Sequence[str], suffix: str) -> Iterator[Column]:
    """Covariances, or variances alone, as standard deviations and correlations."""
    for at, name in enumerate(entries):
        variance = cov.at(slice(None), *[at] * (cov.values.ndim - 1))
        sd = np.sqrt(variance.values)
        errors = None if variance.errors is None else variance.errors / (2 * sd)
        yield Column(f"sd{suffix}", variance._replace(values=sd, errors=errors).cells(), name)
    for i, j in combinations(range(len(entries)), 2) if cov.values.ndim == 3 else ():
        correlations = cov.values[:, i, j] / np.sqrt(cov.values[:, i, i]) / np.sqrt(cov.values[:, j, j])
        yield Column(f"with {entries[j]}{suffix}", [f"{each:z.2f}" for each in correlations], f"corr. {entries[i]}")
