"""A model's graph: a row for each variable, and a column for each time slice."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.text import Text

from undertow.core.model import Graph
from undertow.plot.canvas import GREY, INK, AxesLike, colours, grid, wrapped

_MOST_LAGS = 3  # past this many columns of earlier rows, a run of lags with the same arcs shares one


def plot_graph(graph: Graph, axes: AxesLike) -> Axes:
    """Discrete variables are boxes, static ones are grey, and inputs are dashed."""
    columns = _columns(graph)
    column_of = {lag: at for at, lags in enumerate(columns) for lag in lags}
    titles = {name: wrapped(graph.titles.get(name, name), 20) for name in graph.parents}
    longest = max(len(line) for title in titles.values() for line in title.split("\n"))
    height = 0.62 + 0.2 * max(title.count("\n") for title in titles.values())
    size = (len(columns) * (1.6 + 0.08 * longest) + 0.6, 1 + height * len(titles))
    (ax,) = grid(axes, 1, 1, size)
    parents = {(name, column_of[lag]) for family in graph.parents.values() for name, lag in family}
    nodes = {}
    for row, name in enumerate(graph.parents):
        if name in graph.static:
            nodes[name, 0] = _node(ax, graph, name, titles[name], (1 - len(columns)) / 2, -row, past=False)
            continue
        for column in range(len(columns)):
            if (name, column) in parents or (column == 0 and name not in graph.inputs):
                nodes[name, column] = _node(ax, graph, name, titles[name], -column, -row, past=column > 0)
    blue, orange = colours(2)
    for name, family in graph.parents.items():
        for parent, column in dict.fromkeys((parent, column_of[lag]) for parent, lag in family):
            colour = blue if column else orange if parent in graph.static else INK
            start, end = nodes[parent, column], nodes[name, 0]
            arc(ax, start, end, _bend(start, end, list(nodes.values()), longest), color=colour)
    if len(columns) > 1:
        for at, lags in enumerate(columns):
            ends = [f"t − {lag}" if lag else "t" for lag in dict.fromkeys((lags[-1], lags[0]))]
            ax.text(-at, 0.7, " … ".join(ends), ha="center", va="center", style="italic")
    ax.set(xlim=(0.4 - len(columns), 0.75), ylim=(0.2 - len(titles), 1))
    ax.set_axis_off()
    return ax


def _columns(graph: Graph) -> list[list[int]]:
    """The lags that each column stands for, from the present back."""
    arcs: dict[int, set[tuple[str, str]]] = {0: set()}
    for child, family in graph.parents.items():
        for parent, lag in family:
            arcs.setdefault(lag, set()).add((parent, child))
    columns: list[list[int]] = []
    for lag in sorted(arcs):
        if len(arcs) > 1 + _MOST_LAGS and lag > 2 and arcs[lag] == arcs.get(lag - 1):
            columns[-1].append(lag)
        else:
            columns.append([lag])
    return columns


def _node(ax: Axes, graph: Graph, name: str, title: str, x: float, y: float, past: bool) -> Text:
    box = {
        "boxstyle": "square,pad=0.45" if name in graph.labels else "round,pad=0.45,rounding_size=0.9",
        "facecolor": "#F3F3F3" if name in graph.static else "white",
        "edgecolor": "#999999" if past else INK,
        "linestyle": "dashed" if name in graph.inputs else "solid",
    }
    return ax.text(x, y, title, ha="center", va="center", bbox=box, color=GREY if past else INK, zorder=3)


def _bend(start: Text, end: Text, nodes: list[Text], longest: int) -> float:
    """How far an arc must curve to go around the nodes that lie in its way."""
    (x0, y0), (x1, y1) = start.get_position(), end.get_position()
    for x, y in (node.get_position() for node in nodes):
        if x0 == x == x1 and min(y0, y1) < y < max(y0, y1):
            return -0.25 - (0.5 + 0.06 * longest) / abs(y1 - y0)
        if x0 < x < x1 and abs(y0 + (y1 - y0) * (x - x0) / (x1 - x0) - y) < 0.45:
            return (0.07 + 0.13 / (x1 - x0)) * (-1 if y1 > y0 else 1)
    return 0.0


def arc(ax: Axes, start: Text, end: Text, bend: float, **style: Any) -> None:
    """An arrow from the box of one text to that of another."""
    arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "shrinkA": 0, "shrinkB": 1, **style}
    arrow |= {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
    ax.annotate("", end.get_position(), start.get_position(), arrowprops=arrow, zorder=4)
