"""How a chain moves: a diagram of its transitions, and their curves against a covariate."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from undertow import checks
from undertow.arrays import Bools, Floats, Ints
from undertow.core.model import Graph
from undertow.data import Sequences
from undertow.data.covariates import columns_of, held_at
from undertow.distributions.transition import Sojourns, Transition
from undertow.errors import UndertowError
from undertow.models.hmm.sparse_transition import SparseTransition
from undertow.models.network.nodes import spell_parent
from undertow.plot.canvas import INK, AxesLike, colours, footnote, grid, left_out, legend, title, wrapped
from undertow.plot.covariates import Held, held_values, settings
from undertow.plot.graph import arc
from undertow.results.report import chance, number

_MOST_NODES = 10  # the arrows of more states could not be told apart
_MOST_CELLS = 100  # along the side of a sparse matrix that is drawn whole
_MOST_DIAGRAMS = 4  # side by side
_LEAST_ARROW = 0.005  # as a share of all that leaves a state
_NEVER = 1e-9  # a chance this small is one that a fit has driven to 0


class Chain(NamedTuple):
    """A discrete variable that depends on its own last state, with any other parents in given states."""

    name: str
    labels: Sequence[Hashable]
    law: Any
    given: str = ""  # those states, in words
    place: tuple[int | slice, ...] = ()  # and as an index into the law's table

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.law.inputs)


def chains(graph: Graph) -> list[Chain]:
    found = []
    for name, (law, parents) in graph.laws.items():
        if name not in graph.labels or (name, 1) not in parents:
            continue
        states: list[Sequence[int | slice]] = [
            [slice(None)] if each == (name, 1) else range(len(graph.labels[each[0]])) for each in parents
        ]
        for place in islice(product(*states), _MOST_DIAGRAMS + 1):
            others = [(each, at) for each, at in zip(parents, place, strict=True) if isinstance(at, int)]
            given = ", ".join(f"{spell_parent(each)} = {graph.labels[each[0]][at]}" for each, at in others)
            found.append(Chain(name, graph.labels[name], law, given, place))
    if not found:
        raise UndertowError(
            "This picture needs a discrete variable that depends on its own last state, as an HMM's does. "
            'This model has none; plot("graph") shows what depends on what.'
        )
    return found


def plot_transitions(
    graph: Graph,
    data: Sequences | None,
    names: Sequence[str] | None,
    at: Held,
    ax: AxesLike,
    unreached: Mapping[str, Bools],
) -> Axes:
    """Rows of a table that a fit left `unreached` are placeholders, and are not drawn."""
    every = chains(graph)
    nodes = list(dict.fromkeys(chain.name for chain in every))
    names = [checks.choice("columns", name, nodes) for name in names or nodes]
    every = [chain for name in dict.fromkeys(names) for chain in every if chain.name == name]
    found, rest = every[:_MOST_DIAGRAMS], every[_MOST_DIAGRAMS:]
    drawn = {chain.name for chain in found}
    missed = list(dict.fromkeys(f"the other cases of {x.name}" if x.name in drawn else x.name for x in rest))
    held = held_values([name for chain in found for name in chain.inputs], data, at)
    most = max(len(chain.labels) for chain in found)
    side = min(3.2 + 0.55 * most, 7.5)
    if isinstance(found[0].law, Transition) and (sojourns := found[0].law.sojourns()) is not None:
        return _plot_sojourns(found[0], sojourns, grid(ax, 1, 2, (2.3 * side, min(side, 5))))
    axes = grid(ax, 1, len(found), (side * 1.15 * len(found), 2.4 if most < 3 else side))
    for chain, each in zip(found, axes, strict=True):
        law, values = chain.law, {name: held[name] for name in columns_of(chain.inputs)}
        rates = isinstance(law, Transition) and law.continuous
        moves = law.steady(held_at(chain.inputs, values)) if values else law.generator if rates else law.probs
        unknown = unreached.get(f"{chain.name}.probs", unreached.get("transition", np.zeros(moves.shape, bool)))
        if isinstance(law, SparseTransition):
            if len(chain.labels) > _MOST_CELLS:
                title(each, f"{chain.name}: chances of moving, per row")
                _dots(each, law.pattern.sources[~unknown], law.pattern.targets[~unknown], moves[~unknown], law.shape[0])
                continue
            moves, unknown = law.pattern.dense(moves), law.pattern.dense(unknown)
        moves = np.where(unknown.any(axis=-1, keepdims=True), np.nan, moves)
        draw = _diagram if len(chain.labels) <= _MOST_NODES else _matrix
        notes = draw(each, moves[chain.place], chain.labels, rates)
        what = f"rates of moving, per {law.unit or 'unit of time'}" if rates else "chances of moving, per row"
        given = ", ".join(filter(None, [chain.given, settings(values)]))
        title(each, f"{chain.name}: {what}" + f"\nat {given}" * bool(given))
        footnote(each, notes + left_out(missed if each is axes[0] else []))
    return axes[0]


def _plot_sojourns(chain: Chain, sojourns: Sojourns, axes: Sequence[Axes]) -> Axes:
    """The jumps, and beside them the lengths of stays."""
    jumps, lengths = axes
    if len(chain.labels) <= _MOST_NODES:
        footnote(jumps, _diagram(jumps, sojourns.jump, chain.labels, False, sojourns.means))
    else:
        _matrix(jumps, sojourns.jump, chain.labels, False)
    title(jumps, f"{chain.name}: chances of each jump, when a stay ends")
    rows, left = 1 + np.arange(len(sojourns.lengths)), np.flatnonzero(np.isfinite(sojourns.means)).tolist()
    marker, hues = "." * (len(rows) < 60), colours(len(chain.labels))
    lines = [lengths.plot(rows, sojourns.lengths[:, at], color=hues[at], marker=marker)[0] for at in left]
    lengths.set(xlabel="rows", ylabel="probability", ylim=(0, None))
    lengths.locator_params(axis="x", integer=True)
    title(lengths, "the length of a stay")
    legend(lengths, lines, [chain.labels[at] for at in left], chain.name)
    return jumps


def _diagram(
    ax: Axes, moves: Floats, labels: Sequence[Hashable], rates: bool, means: Floats | None = None
) -> list[str]:
    """States around a circle. An arrow is the wider the likelier its move. `means` are those of explicit durations."""
    count, away = len(labels), np.nan_to_num(moves) * ~np.eye(len(labels), dtype=bool)
    angles = math.pi / 2 + math.pi / count - math.tau * np.arange(count) / count
    places, nodes = np.column_stack([np.cos(angles), np.sin(angles)]), []
    for state, colour in enumerate(colours(count)):
        leaving = away[state].sum()
        stay = "no data" if np.isnan(moves[state, state]) else "never left"
        if leaving:
            stay = f"mean stay {1 / leaving:.3g}" if rates else f"stays {chance(moves[state, state])}"
            stay = stay if means is None else f"mean stay {number(means[state], 3)}"
        box = {"boxstyle": "round,pad=0.5", "facecolor": f"{colour}40", "edgecolor": colour}
        text = f"{wrapped(labels[state], 14)}\n{stay}"
        x, y = places[state]
        nodes.append(ax.text(x, y, text, ha="center", va="center", bbox=box, color=INK, zorder=3))
    # A sticky state's way out is drawn however unlikely it is, if it has no likelier one.
    shown = away > _LEAST_ARROW * (
        away.sum(axis=1, keepdims=True) if rates else np.minimum(20 * away.max(axis=1, keepdims=True), 1)
    )
    shown &= rates | (away > _NEVER)
    for start, end in np.argwhere(shown):
        bend = 0.16 * shown[end, start]
        width = 0.6 + 2.6 * away[start, end] / away.max()
        arc(ax, nodes[start], nodes[end], bend, color=colours(count)[start], linewidth=width, mutation_scale=14)
        # The number lies short of the middle, where arrows across the circle would all meet.
        step, along = places[end] - places[start], 0.5 if count < 4 else 0.4
        x, y = places[start] + along * step + 2 * along * (1 - along) * bend * np.array([step[1], -step[0]])
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
        ax.text(x, y, f"{away[start, end]:.2g}", ha="center", va="center", fontsize="small", bbox=box, zorder=5)
    (left, bottom), (right, top) = places.min(axis=0), places.max(axis=0)
    ax.set(xlim=(left - 0.5, right + 0.5), ylim=(bottom - 0.35, top + 0.35), aspect="equal")
    ax.set_axis_off()
    if not (hidden := away[~shown]).any():
        return []
    return [f"Not shown: {np.count_nonzero(hidden)} rare move(s), of {max(hidden.max(), 1e-6):.1g} or less."]


def _matrix(ax: Axes, moves: Floats, labels: Sequence[Hashable], rates: bool) -> list[str]:
    image = ax.imshow(np.maximum(moves, 0), cmap="Blues", norm=PowerNorm(1 / 3, vmin=0))  # rare moves still show
    ax.figure.colorbar(image, ax=ax, label="rate" if rates else "chance", shrink=0.8)
    ax.set(xlabel="to", ylabel="from")
    if len(labels) <= 30:
        ax.set_xticks(range(len(labels)), list(map(wrapped, labels)), rotation=90)
        ax.set_yticks(range(len(labels)), list(map(wrapped, labels)))
    return []


def _dots(ax: Axes, sources: Ints, targets: Ints, chances: Floats, states: int) -> None:
    """A sparse matrix, with a dot for each move and the likeliest on top."""
    order, size = chances.argsort(), max((300 / states) ** 2, 1)
    across, down = targets[order], sources[order]
    dots = ax.scatter(
        across, down, size, chances[order], marker="s", cmap="viridis_r", vmin=0, linewidths=0, rasterized=True
    )
    ax.figure.colorbar(dots, ax=ax, label="chance", shrink=0.8)
    ax.set(xlabel="to", ylabel="from", xlim=(-0.5, states - 0.5), ylim=(states - 0.5, -0.5), aspect="equal")
