"""Results over time: of one sequence, of a few side by side, or of many in one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from undertow import checks
from undertow.errors import UndertowError
from undertow.plot.canvas import GREY, MOST_PANELS, AxesLike, footnote, grid, left_out, legend, listed, title, wrapped
from undertow.plot.layers import Band, Futures, Key, Line, Numbers, Residuals, Shading, Stack, States
from undertow.plot.panels import Layout, Panel, Rank
from undertow.plot.sequences import MOST_SEQUENCES, carpet_order, choose, draw_carpet, draw_lines, draw_shares, name_of
from undertow.plot.timeline import label_time
from undertow.plot.track import plot_track
from undertow.results.marginals import checked_level
from undertow.results.result import Result

_SIDE_BY_SIDE = 6  # the most sequences that each get panels of their own


def plot_result(
    result: Result[Any],
    names: Sequence[str],
    ax: AxesLike,
    sequence: object,
    level: float | Sequence[float] | None,
    data: bool | checks.Names,
    track: bool | checks.Names,
) -> Axes:
    """Draw what `Result.plot` describes."""
    if level is None:
        level = (0.8, 0.95) if result.index.ahead and track is False else 0.95
    levels = sorted({checked_level(each) for each in np.array(level, object).flat})
    layout = Layout(result, names, data, levels)
    chosen, notes = choose(layout.index, sequence), []
    if len(chosen) > MOST_SEQUENCES:
        notes.append(f"{MOST_SEQUENCES:,} of {len(chosen):,} sequences are drawn, at even steps through them.")
        chosen = [chosen[at] for at in np.linspace(0, len(chosen) - 1, MOST_SEQUENCES).astype(int)]
    if track is not False:
        return plot_track(layout, track, chosen, ax, notes)
    if layout.ahead and result.index.times is None and layout.index.times is not None:
        notes.append("The data have no even step, so the times ahead are approximate.")
    draw = _side_by_side if len(chosen) <= _SIDE_BY_SIDE else _together
    return draw(layout, chosen, ax, notes)


def _with_room(layout: Layout, panels: list[Panel], room: int, notes: list[str]) -> list[Panel]:
    """The panels to draw on `room` axes of the user's, or if that is 0 on a new figure. Those left out are noted."""
    by_rank = sorted(panels, key=lambda panel: panel.rank)
    usual = sum(panel.rank < Rank.SPARE for panel in panels) or len(panels)
    named = sum(panel.rank is Rank.ANSWER for panel in panels) if layout.names or layout.asked else 0
    count = room if named <= room <= len(panels) and room else max(min(usual, MOST_PANELS), named)
    if not count:
        raise UndertowError("This result has nothing to draw without its data. Leave out data=False.")
    kept = {id(panel) for panel in by_rank[:count]}
    missed = [panel for panel in panels if id(panel) not in kept]
    if not (room and layout.names):  # someone who names the variables and gives the axes has chosen what to see
        notes += left_out([x.name + " (the same as above)" * (x.rank is Rank.REPEAT) for x in missed])
    return [panel for panel in panels if id(panel) in kept]


def _side_by_side(layout: Layout, chosen: list[int], ax: AxesLike, notes: list[str]) -> Axes:
    """Each sequence has a column of panels, or a row if it has only one panel."""
    panels = _with_room(layout, layout.panels(), len(listed(ax)) // len(chosen), notes)
    across = len(chosen) if len(panels) > 1 else 1
    down = len(panels) * len(chosen) // across
    size = (max(8, 1.5 + 3 * across), 1.8 + 1.5 * down)
    # Probabilities ahead fill only the end of their panel, so it is kept low.
    heights = [0.5 if layout.ahead and isinstance(panel.layers[-1], States) else 1 for panel in panels]
    sharing = {"sharex": "col", "sharey": "row", "height_ratios": heights} if len(panels) > 1 else {}
    axes = grid(ax, down, across, size, **sharing)
    for at, sequence in enumerate(chosen):
        column, above = axes[at :: len(chosen)], list[object]()
        for panel, each in zip(panels, column, strict=True):
            key = [entry for layer in panel.layers for entry in layer.draw(each, sequence)]
            last, labels = panel.layers[-1], [label for _, label in key]
            # The legend of a panel also serves those below that are drawn alike.
            labels = [(type(last), last.name)] if isinstance(last, States) else labels
            if at % across == across - 1 and not all(label in above for label in labels):
                _legend(each, panel, key)
                above = labels
            if at % across == 0:
                each.set_ylabel(wrapped(panel.name))
            if layout.ahead and len(panel.layers) > 1:
                each.axvline(layout.past.strips(sequence)[0][-1], color=GREY, linewidth=0.8, linestyle="dotted")
            each.margins(x=0.01 if layout.ahead or layout.timeline.continuous else 0)
        label_time(column[-1], layout.index if layout.ahead else layout.result.index, narrow=across > 1)
        if layout.index.count > 1:
            title(column[0], name_of(layout.index, sequence))
    if len(chosen) < layout.index.count:
        notes.insert(0, f"{len(chosen)} of {layout.index.count:,} sequences.")
    return _finished(axes, across, notes)


def _together(layout: Layout, chosen: list[int], ax: AxesLike, notes: list[str]) -> Axes:
    """States are drawn as a carpet, above their shares. Numbers are drawn as a line for each sequence."""
    panels, carpets = [], set()
    for panel in layout.panels():
        if numbers := [layer for layer in panel.layers if isinstance(layer, Numbers)]:
            rank = Rank.DATA if isinstance(panel.layers[-1], Shading) and not layout.asked else Rank.ANSWER
            panels.append(Panel(panel.name, list(numbers), max(panel.rank, rank)))
        for layer in panel.layers:
            # A column of the data may have the name of a hidden variable.
            if isinstance(layer, States) and panel.rank < Rank.REPEAT and (type(layer), layer.name) not in carpets:
                carpets.add((type(layer), layer.name))
                rank = min(panel.rank, Rank.HIDDEN) if isinstance(layer, Shading) else panel.rank
                panels.append(
                    Panel(f"likeliest {layer.name}" if isinstance(layer, Stack) else layer.name, [layer], rank)
                )
    # The shares of the states follow their carpet. Those of the data are left to the eye.
    shares = {}
    for panel in [panel for panel in panels if isinstance(panel.layers[0], States) and panel.rank < Rank.DATA]:
        if layout.timeline.continuous:  # which sequences have a row at a time may well depend on their states
            break
        share = shares[id(panel)] = Panel(f"share of {panel.layers[0].name}", panel.layers, Rank.DATA)
        panels.insert([id(each) for each in panels].index(id(panel)) + 1, share)
    panels = _with_room(layout, panels, len(listed(ax)), notes)
    axes = grid(ax, len(panels), 1, (8, 1.5 + 2 * len(panels)), sharex=True)
    layers = [x for panel in panels if isinstance(x := panel.layers[0], States)]
    chosen = carpet_order(axes[0], sorted(layers, key=lambda x: x.name not in layout.result._static), chosen)
    for panel, each in zip(panels, axes, strict=True):
        first = panel.layers[0]
        if not isinstance(first, States):
            key = [entry for x in panel.layers[::-1] if isinstance(x, Numbers) for entry in draw_lines(each, x, chosen)]
        elif any(panel is share for share in shares.values()):
            key = draw_shares(each, first, chosen, layout.index.weights)
        else:
            key = draw_carpet(each, first, chosen, layout.index)
        _legend(each, panel, key)
        each.set_ylabel(wrapped(panel.name))
        each.margins(x=0)
    label_time(axes[-1], layout.index if layout.ahead else layout.result.index)
    title(axes[0], f"{len(chosen):,} sequences")
    if any(isinstance(layer, Band | Futures) for panel in panels for layer in panel.layers):
        notes.append(f"To see the bands, choose at most {_SIDE_BY_SIDE} sequences.")
    return _finished(axes, 1, notes)


def _legend(ax: Axes, panel: Panel, key: Key) -> None:
    """A lone line needs none, and one behind which states are shaded needs only theirs."""
    last = panel.layers[-1]
    if isinstance(last, States):
        key = key[-len(last.labels) :] if key else key
    if len(panel.layers) > 1 or isinstance(last, Residuals) or not isinstance(last, Line):
        heading = last.name if isinstance(last, Shading) else None
        legend(ax, [handle for handle, _ in key], [label for _, label in key], heading)


def _finished(axes: list[Axes], across: int, notes: list[str]) -> Axes:
    footnote(axes[-across], notes)
    axes[0].figure.align_ylabels(axes[::across])
    return axes[0]
