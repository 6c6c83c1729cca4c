"""A track in the plane: positions coloured by state, or their estimate with its uncertainty."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse

from undertow import checks
from undertow.errors import UndertowError
from undertow.plot.canvas import (
    BLUE,
    GREY,
    INK,
    AxesLike,
    colours,
    footnote,
    grid,
    left_out,
    legend,
    plain,
    title,
    wrapped,
)
from undertow.plot.layers import Band, Futures, Key, Layer, Line, Numbers, States
from undertow.plot.panels import Layout
from undertow.plot.sequences import name_of

_ELLIPSES, _PATHS = 25, 20  # the most along one track, and the most simulated tracks
_DOTS = 20_000  # more would merge into the line


def plot_track(layout: Layout, track: bool | checks.Names, chosen: list[int], axes: AxesLike, notes: list[str]) -> Axes:
    estimate, data = _coordinates(layout, track)
    states = _states(layout, notes)
    (ax,) = grid(axes, 1, 1, (7.5, 6))
    coloured = states is not None and not layout.ahead
    for sequence in chosen:
        key: Key = []
        if data:
            points = _points(data, sequence)
            dots: dict[str, Any] = {"color": INK, "markersize": 2.5, "rasterized": len(points) > _DOTS}
            if estimate:
                key += [(ax.plot(*points.T, ".", zorder=1, **dots)[0], "data")]
            elif not coloured:
                key += [(ax.plot(*points.T, ".-", linewidth=0.6, **dots)[0], "data")]
        if estimate:
            key += _draw_estimate(ax, estimate, sequence, layout.levels)
        if states is not None and coloured:
            key += _draw_states(ax, _points(estimate or data, sequence), states, sequence)
        points = _points(data or estimate, sequence)
        if len(points := points[np.isfinite(points).all(axis=1)]):
            key += [(ax.plot(*points[0], "^", color=INK, markerfacecolor="white", zorder=5)[0], "start")]
            if 1 < len(chosen) <= 12:
                name = plain(name_of(layout.index, sequence))
                ax.annotate(name, points[-1], (6, -10), textcoords="offset points", fontsize="small", color=GREY)
    x, y = (wrapped(layer.name, 60) for layer in data or estimate)
    ax.set(xlabel=x, ylabel=y)
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale_view()
    legend(ax, [handle for handle, _ in key], [label for _, label in key], states.name if states and coloured else None)
    if len(chosen) == 1 < layout.index.count:
        title(ax, name_of(layout.index, chosen[0]))
    footnote(ax, [f"{len(chosen):,} of {layout.index.count:,} sequences."] * (len(chosen) < layout.index.count) + notes)
    return ax


def _coordinates(layout: Layout, track: bool | checks.Names) -> tuple[list[Numbers], list[Numbers]]:
    """The estimates of x and y, and the data of x and y. Either may be empty."""
    result, shown = layout.result, {layer.name: layer for layer in layout.columns}
    variables = {name: _numbers(list(layout.layers(name))) for name in result}
    if track is True:
        pairs = [name for name in (*layout.described, *result.shown) if len(variables.get(name, ())) == 2]
        track = pairs[0] if pairs else ()
    names = checks.names("track", track)
    if len(names) == 1 and len(variables.get(names[0], ())) == 2:
        own = [layer.name for layer in layout.described.get(names[0]) or variables[names[0]]]
        data = _numbers(layout.columns if layout.asked else [shown[name] for name in own if name in shown])
        return variables[names[0]], data if len(data) == 2 else []
    if len(names) != 2:
        raise UndertowError('A track needs two coordinates. Name them, as in track=["east", "north"].')
    dimensions = {layer.name: layer for layers in variables.values() for layer in layers}
    estimate = [dimensions[name] for name in names if name in dimensions]
    if len(estimate) == 2:
        data = _numbers([layer for name in names for layer in layout.columns if layer.name == name])
        return estimate, data if len(data) == 2 else []
    if result.data is None or len(data := _numbers(layout.data(names))) != 2:
        raise UndertowError(f"track must name two columns of numbers, but it names {names[0]!r} and {names[1]!r}.")
    return [], data


def _numbers(layers: Sequence[Layer]) -> list[Numbers]:
    return [layer for layer in layers if isinstance(layer, Numbers)]


def _states(layout: Layout, notes: list[str]) -> States | None:
    """The discrete variable that colours the track: the one named, or else the first hidden one."""
    names = layout.names or [name for name in layout.result.shown if name not in layout.described]
    found = [layer for name in names for layer in layout.layers(name) if isinstance(layer, States)]
    if layout.names and (len(found) != 1 or len(layout.names) > 1 or layout.ahead):
        raise UndertowError("Beside track=, name only the one discrete variable that colours the rows of the data.")
    notes += left_out([layer.name for layer in found[0 if layout.ahead else 1 :]])
    return found[0] if found else None


def _points(coordinates: Sequence[Numbers], sequence: int) -> np.ndarray:
    return np.column_stack([layer.values[layer.timeline.rows(sequence)] for layer in coordinates])


def _draw_states(ax: Axes, points: np.ndarray, states: States, sequence: int) -> Key:
    """Each point, and the step that leaves it, takes the colour of its row's likeliest state."""
    rows = states.timeline.rows(sequence)
    palette = colours(len(states.labels))
    known = np.isfinite(points).all(axis=1)
    points, codes = points[known], states.chances(np.arange(rows.start, rows.stop)).argmax(axis=1)[known]
    starts, tints = np.flatnonzero(np.diff(codes, prepend=-1)), to_rgba_array(palette)
    runs = [points[start : stop + 1] for start, stop in pairwise([*starts, len(points)])]
    many = len(points) > _DOTS
    ax.add_collection(LineCollection(runs, colors=tints[codes[starts]], linewidths=1, zorder=3, rasterized=many))
    if not many:
        ax.scatter(points[:, 0], points[:, 1], s=7, c=tints[codes], linewidths=0, zorder=3)
    return [(Line2D([], [], color=c, marker="."), label) for c, label in zip(palette, states.labels, strict=True)]


def _draw_estimate(ax: Axes, estimate: Sequence[Numbers], sequence: int, levels: Sequence[float]) -> Key:
    x, y = estimate
    rows, points = x.timeline.rows(sequence), _points(estimate, sequence)
    if isinstance(x, Futures) and isinstance(y, Futures):
        lines = ax.plot(x.paths[rows, :_PATHS], y.paths[rows, :_PATHS], color=BLUE, linewidth=0.6, alpha=0.6)
        return [(lines[0], f"{len(lines)} of {x.paths.shape[1]:,} draws")]
    if isinstance(x, Band) and isinstance(y, Band):  # a diffuse start has no estimate yet
        points[~np.isfinite(x.variable.sd[rows, x.at] + y.variable.sd[rows, y.at])] = np.nan
    key: Key = [(ax.plot(*points.T, color=BLUE, linewidth=1.2)[0], "path" if isinstance(x, Line) else "mean")]
    if not (isinstance(x, Band) and isinstance(y, Band) and x.variable is y.variable):
        return key
    known = np.flatnonzero(np.isfinite(points).all(axis=1))
    some = known[np.unique(np.linspace(0, len(known) - 1, min(len(known), _ELLIPSES)).astype(int))]
    covs = x.variable.take(rows.start + some).cov[:, [x.at, y.at]][:, :, [x.at, y.at]]
    for level in levels:
        radius = math.sqrt(-2 * math.log1p(-level))  # of the circle that holds this much of a standard normal pair
        for centre, variances, directions in zip(points[some], *np.linalg.eigh(covs), strict=True):
            width, height = 2 * radius * np.sqrt(np.maximum(variances, 0))
            angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
            ax.add_patch(Ellipse(centre, width, height, angle=angle, color=BLUE, alpha=0.18, linewidth=0))
        key += [(patch, f"{100 * level:g}% region") for patch in ax.patches[-1:]]
    return key
