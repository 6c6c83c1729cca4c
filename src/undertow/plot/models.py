"""A model's two-slice graph, and a fit's history."""

from typing import TYPE_CHECKING

import numpy as np

from undertow.core.model import Graph
from undertow.learning import Fit
from undertow.plot.canvas import INK, colours, panels, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_history(fit: Fit, axes: "Axes | None") -> "Axes":
    ax: Axes = panels(axes, 1, (6, 3.2))[0]
    ax.plot(fit.history, color=colours(1)[0], marker="." * (len(fit.history) < 80))
    ax.set(xlabel="pass over the data", ylabel="objective (log-likelihood)")
    ax.locator_params(axis="x", integer=True)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_title(
        plain(f"{fit.stop_reason}: log-likelihood {fit.log_likelihood:.6g}"), loc="left", fontsize="medium", wrap=True
    )
    return ax


def plot_graph(graph: Graph, axes: "Axes | None") -> "Axes":
    """A row for each variable and a column for each slice. Discrete variables are boxes."""
    parents, discrete, static = graph[:3]
    lags = sorted({0, 1} | {lag for family in parents.values() for _, lag in family})
    rows = {name: -at for at, name in enumerate(parents)}
    longest = max(map(len, parents))
    ax: Axes = panels(axes, 1, (len(lags) * (1.6 + 0.08 * longest) + 0.6, 0.8 + 0.62 * len(rows)))[0]
    blue, orange = colours(2)
    boxes = {}
    for name, row in rows.items():
        for lag in [0] if name in static else lags:
            x = -(len(lags) - 1) / 2 if name in static else -lags.index(lag)
            shape = "square,pad=0.45" if name in discrete else "round,pad=0.45,rounding_size=0.9"
            box = {
                "boxstyle": shape,
                "facecolor": "#F3F3F3" if name in static else "white",
                "edgecolor": "#999999" if lag else INK,
            }
            boxes[name, lag] = ax.text(
                x, row, plain(name), ha="center", va="center", bbox=box, color="#666666" if lag else INK, zorder=3
            )
    for name, family in parents.items():
        for parent in family:
            start, end = boxes[parent], boxes[name, 0]
            across, down = np.abs(np.subtract(start.get_position(), end.get_position()))
            # An arc that would pass through other nodes bends around them.
            bend = (
                -0.25 - (0.5 + 0.06 * longest) / down
                if across == 0 and down > 1
                else -0.2
                if down == 0 and across > 1
                else 0.0
            )
            arrow = {
                "arrowstyle": "-|>",
                "color": blue if parent[1] else orange if parent[0] in static else INK,
                "shrinkA": 0,
                "shrinkB": 1,
            }
            arrow |= {
                "patchA": start.get_bbox_patch(),
                "patchB": end.get_bbox_patch(),
                "connectionstyle": f"arc3,rad={bend}",
            }
            ax.annotate("", end.get_position(), start.get_position(), arrowprops=arrow, zorder=4)
    for at, lag in enumerate(lags):
        ax.text(-at, 0.7, f"t − {lag}" if lag else "t", ha="center", va="center", style="italic")
    ax.set(xlim=(0.6 - len(lags), 0.75), ylim=(0.5 - len(rows), 1))
    ax.set_axis_off()
    return ax
