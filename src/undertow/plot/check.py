"""Does this model fit these data? For each column: its density, and its residuals' course, quantiles and memory."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import betaincinv, ndtri

from undertow.arrays import Floats
from undertow.core.model import Graph
from undertow.data import Index, Sequences
from undertow.distributions.base import Distribution
from undertow.errors import UndertowError
from undertow.plot.canvas import BLUE, GREY, INK, AxesLike, colours, footnote, grid, left_out, title, wrapped
from undertow.plot.layers import MOST_COLOURS, Residuals
from undertow.plot.timeline import Timeline, label_time
from undertow.results import Posterior
from undertow.results.diagnostics import autocorrelations
from undertow.results.marginals import headings

_MOST_COLUMNS, _MOST_POINTS = 6, 5000
_BARS: dict[str, Any] = {"color": "#CCCCCC", "linewidth": 0}
_RANGE: dict[str, Any] = {"color": GREY, "alpha": 0.15, "linewidth": 0}
_ON_GREY = "If the model is right, about 95% of the points and bars lie in the pale bands."


class _Mixture(NamedTuple):
    """A column's values, and its law in each state, with the share of those values that each state explains."""

    values: Floats
    law: Distribution
    shares: Floats
    parent: str
    labels: Sequence[Hashable]


def plot_check(
    model: Any, data: Sequences, reading: Mapping[str, Any], columns: Sequence[str] | None, ax: AxesLike
) -> Axes:
    if not hasattr(model, "residuals"):
        raise UndertowError(f"A {type(model).__name__} has no residuals to check. Plot its smooth(data) instead.")
    residuals, posterior = model.residuals(data, **reading), model.smooth(data, **reading)
    found: dict[str, Floats] = {}
    for name, values in residuals.items():
        table = values.reshape(len(values), -1)
        found |= dict(zip(_headings(posterior, name, table.shape[1]), table.T, strict=True))
    mixtures = dict(_mixtures(model._graph(), posterior))
    for name in set(columns or ()) - found.keys():
        raise UndertowError(f"There are no residuals of {name!r}; there are those of {', '.join(found)}.")
    names = list(columns or list(found)[:_MOST_COLUMNS])
    # One column's four panels make a square. Several columns get a row each.
    shape, size = ((2, 2), (9, 6.5)) if len(names) == 1 else ((len(names), 4), (13, 0.4 + 2.8 * len(names)))
    axes = grid(ax, *shape, size)
    for at, name in enumerate(names):
        density, course, quantiles, memory = axes[4 * at : 4 * at + 4]
        scores = found[name][np.isfinite(found[name])]
        if len(scores) < 2:
            raise UndertowError(f"{name!r} has {len(scores)} residual(s) in these data, which is too few to check.")
        if name in mixtures:
            _draw_densities(density, mixtures[name])
        else:
            _draw_normal(density, scores)
        density.set_xlabel(wrapped(name if name in mixtures else f"residual of {name}", 34))
        for each in (course, quantiles):
            each.set_ylabel(wrapped(f"residual of {name}", 30))
        _draw_course(course, found[name], residuals.index)
        _draw_quantiles(quantiles, scores)
        _draw_autocorrelation(memory, found[name], residuals.index)
    notes = [_ON_GREY, *left_out([name for name in found if not columns and name not in names])]
    unweighted = ["Each sequence counts once here, whatever its weight."] * (data.index.weights is not None)
    footnote(axes[-shape[1]], notes + unweighted)
    return axes[0]


def _headings(posterior: Posterior, name: str, width: int) -> list[str]:
    """The data's own names for the dimensions of an observed variable, if they have any."""
    keys = [key for key in posterior.observed_columns.get(name, ()) if isinstance(key, str)]
    return keys if len(keys) == width else headings(name, width)


def _mixtures(graph: Graph, posterior: Posterior) -> Iterator[tuple[str, _Mixture]]:
    """Those of the numeric columns that depend on the state of one variable on the same row, and on nothing else."""
    assert posterior.data is not None
    for name, (law, given) in graph.laws.items():
        if name in graph.labels or name not in posterior.observed_columns or law.predictors:
            continue
        if len(given) != 1 or given[0][1] or (law.dims is not None and not law._defines("marginal")):
            continue
        parent, table = given[0][0], posterior.data.numbers(posterior.observed_columns[name])
        for at, heading in enumerate(_headings(posterior, name, table.shape[1])):
            if (seen := ~np.isnan(table[:, at])).any():
                shares = posterior[parent].probs[seen].mean(axis=0)
                yield heading, _Mixture(table[seen, at], law.marginal(at), shares, parent, graph.labels[parent])


def _bins(values: Floats) -> int:
    return int(np.clip(2 * len(values) ** 0.45, 8, 60))


def _draw_densities(ax: Axes, mixture: _Mixture) -> None:
    """Each state's density times its share, and their sum, over the histogram."""
    values, law = mixture.values, mixture.law
    whole, positive = law.value_range.whole, values[values > 0]
    # Amounts such as step lengths span orders of magnitude, and only a log scale tells their states apart.
    logs = law.value_range.low == 0 and not whole and len(positive) > 1
    logs = logs and bool(np.quantile(positive, 0.99) > 15 * np.median(positive))
    if law.circular:
        low = 0.0 if values.min() >= 0 and values.max() > math.pi else -math.pi
        values, high = low + (values - low) % math.tau, low + math.tau
    else:  # a few far values would squeeze the rest into one bar
        low, high = np.quantile(positive if logs else values, [0.002, 0.998], method="nearest")
        high = high if high > low else low + 1e-6 * (1 + abs(low))
    if whole:
        width = math.ceil((high - low + 1) / (1.5 * _bins(values)))
        edges, x = np.arange(low - 0.5, high + width, width), np.unique(np.linspace(low, high, 400).round())
    else:
        spaced = np.geomspace if logs else np.linspace
        edges = spaced(low, high, _bins(values) + 1)
        x = spaced(low, high, 801)[1::2]  # off the ends, where a law may have a mass or a pole
    heights = np.histogram(values, edges)[0] / (len(values) * np.diff(np.log(edges) if logs else edges))
    ax.stairs(heights, edges, fill=True, **_BARS)
    densities = mixture.shares[:, None] * np.exp(law.log_density(x[None])) * (x if logs else 1)
    marker = "." if whole and len(x) < 60 else ""
    own = densities if len(densities) <= MOST_COLOURS else densities[:0]
    for density, colour in zip(own, colours(len(own)), strict=True):
        ax.plot(x, density, color=colour, marker=marker)
    ax.plot(x, densities.sum(axis=0), color=INK, linestyle="dashed", linewidth=1)
    ax.set(xscale="log" if logs else "linear", ylim=(0, min(1.2 * ax.get_ylim()[1], 2 * heights.max())))
    if not logs:
        ax.locator_params(axis="x", nbins=5)
    ax.set_ylabel("probability" if whole else "density of the log" if logs else "density")
    title(ax, f"by {mixture.parent}" + f" (and {np.mean(values == 0):.2%} zeros)" * bool(logs and (values == 0).any()))
    if len(densities) <= 8:
        labels = [wrapped(label) for label in (*mixture.labels, "all")]
        ax.legend(ax.lines[-len(labels) :], labels, frameon=False, fontsize="x-small")


def _draw_normal(ax: Axes, scores: Floats) -> None:
    reach = max(np.quantile(np.abs(scores), 0.998), 3.5)
    edges, x = np.linspace(-reach, reach, _bins(scores)), np.linspace(-reach, reach, 200)
    ax.stairs(np.histogram(scores, edges)[0] / (len(scores) * np.diff(edges)), edges, fill=True, **_BARS)
    ax.plot(x, np.exp(-x * x / 2) / math.sqrt(math.tau), color=BLUE, label="standard normal")
    ax.set_ylabel("density")
    ax.legend(frameon=False, fontsize="small")
    title(ax, "histogram")


def _draw_course(ax: Axes, scores: Floats, index: Index) -> None:
    Residuals("", Timeline(Timeline.of(index, False).times, index.offsets[[0, -1]], False), scores, True).draw(ax, 0)
    label_time(ax, index, narrow=True)
    title(ax, "residuals")


def _draw_quantiles(ax: Axes, scores: Floats) -> None:
    """The sorted residuals against a normal sample's. The k-th of n uniform values has a beta distribution."""
    count = len(scores)
    ranks = np.arange(1, count + 1)
    if count > _MOST_POINTS:  # the middle is thinned, and the tails are kept whole
        ranks = np.unique([*ranks[:500], *ranks[:: count // 1000], *ranks[-500:]])
    expected, low, high = (ndtri(betaincinv(ranks, count + 1 - ranks, chance)) for chance in (0.5, 0.025, 0.975))
    ax.plot(expected, np.sort(scores)[ranks - 1], ".", color=INK, markersize=3)
    ax.plot(expected[[0, -1]], expected[[0, -1]], color=BLUE, linewidth=1)
    ax.fill_between(expected, low, high, **_RANGE)
    ax.set_xlabel("normal quantile")
    title(ax, "quantiles")


def _draw_autocorrelation(ax: Axes, scores: Floats, index: Index) -> None:
    """Of the residuals, and of their squares, which show a changing variance. No pair spans two sequences."""
    known = np.isfinite(scores)
    lags = np.arange(1, max(min(25, known.sum() // 4, index.lengths.max() - 1), 1) + 1)
    (plain, pairs), (squared, _) = (autocorrelations(values, index, len(lags)) for values in (scores, scores**2))
    bound = 1.96 * np.sqrt(pairs) / known.sum()
    ax.bar(lags, plain, width=0.5, color=BLUE, label="residuals")
    ax.plot(lags, squared, ".", color=colours(2)[1], label="their squares")
    edges, bound = np.append(lags - 0.5, lags[-1] + 0.5), np.append(bound, bound[-1])
    ax.fill_between(edges, -bound, bound, step="post", **_RANGE)
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.set(xlabel="lag, in rows", ylabel="correlation")
    ax.locator_params(axis="x", integer=True)
    ax.margins(y=0.25)
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="upper right")
    title(ax, "autocorrelation")
