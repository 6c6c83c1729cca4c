"""What covariates do to a model: curves against each, of a chain's moves and of every linear parameter."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from undertow import checks
from undertow.algorithms.discrete.structure import MAIN, Key
from undertow.arrays import Floats
from undertow.core.columns import OBSERVATION
from undertow.core.model import STATE, GraphicalModel
from undertow.data import Sequences
from undertow.data.covariates import columns_of, design, held_at, labels_in
from undertow.data.names import listing
from undertow.distributions.base import Distribution
from undertow.distributions.linear import Regression, Softmax
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError
from undertow.learning import Fit
from undertow.models.hmm import chain
from undertow.models.network.nodes import Network, spell_parent
from undertow.plot.canvas import GREY, AxesLike, colours, footnote, grid, left_out, legend, title, wrapped

Held = Mapping[str, float | str]  # a number or a label for each column
_POINTS = 60  # along a curve
_MOST_LINES = 12
_MOST_ACROSS = 6
_MOST_PANELS = 36


class Panel(NamedTuple):
    """Some curves. `read` gives them as (points, lines), from a law and its columns' values at those points."""

    key: Key
    heading: str
    read: Callable[[Distribution, Mapping[str, ArrayLike]], Floats]
    inputs: Sequence[str]  # those that move it
    lines: Sequence[Hashable]
    legend: str
    measure: str = "probability"


def held_values(inputs: Sequence[str], data: Sequences | None, at: Held, free: Sequence[str] = ()) -> Held:
    """The value of each column but the `free` ones: as given in `at`, or else its mean or commonest label."""
    columns = [name for name in columns_of(inputs) if name not in free]
    if unknown := [name for name in at if name not in columns]:
        raise UndertowError(f"at names {unknown[0]!r}, but the covariates to hold are {listing(columns) or 'none'}.")
    held: dict[str, float | str] = {}
    for name in columns:
        labels = labels_in(inputs, name)
        if name in at:
            if np.ndim(at[name]):
                raise UndertowError(f"at[{name!r}] must be one number or label, not {at[name]!r:.60}.")
            held[name] = at[name] if labels else float(checks.numbers(f"at[{name!r}]", at[name]))
        elif data is None:
            example = labels[0] if labels else 0
            raise UndertowError(
                f"The moves depend on {name!r}. Give the data, or a value as in at={{{name!r}: {example!r}}}."
            )
        else:
            held[name] = (
                labels[np.bincount(data.codes(name, labels) + 1, minlength=2)[1:].argmax()]
                if labels
                else float(_values(data, name).mean())
            )
    return held


def settings(held: Held) -> str:
    return ", ".join(
        f"{name} = {value if isinstance(value, str) else format(value, '.4g')}" for name, value in held.items()
    )


def _values(data: Sequences, column: str) -> Floats:
    values = design(data, [column])
    if np.isnan(values).all():
        raise UndertowError(f"The covariate {column!r} has no values in these data.")
    return values[~np.isnan(values)]


def _panels(network: Network, titles: Mapping[str, str]) -> Iterator[Panel]:
    parents = {key: axes for families in network.structure.slices for key, axes in families}
    for key, law in network.laws.items():
        if law.inputs and key in parents:
            cases = list(
                product(*([f"{spell_parent(x)} {label}" for label in network.labels[x[0]]] for x in parents[key]))
            )
            states = [", ".join(map(str, x)) for x in product(*(network.labels[name] for name, _ in parents[key]))]
            name, given = titles.get(key[0], key[0]), ", ".join(map(spell_parent, parents[key]))
            if isinstance(law, Softmax) and len(law.labels) == 2 and parents[key]:
                heading = f"{name} = {network.labels[key[0]][1]}"
                yield Panel(key, heading, lambda law, at: _moves(law, at)[..., 1], law.inputs, states, given)
            elif isinstance(law, Transition):
                yield from _tables(network, key, law, name, [", ".join(case) for case in cases])
            else:
                yield from _parameters(key, law, network.nodes[key[0]].columns or [name], states, given)


def _moves(law: Distribution, at: Mapping[str, ArrayLike]) -> Floats:
    """(points, parents' states, labels)."""
    tables = cast(Transition, law).steady(held_at(law.inputs, at))
    return tables.reshape(len(tables), -1, law.shape[-1])


def _tables(network: Network, key: Key, law: Transition, name: str, cases: Sequence[str]) -> Iterator[Panel]:
    labels, is_chain = network.labels[key[0]], not isinstance(law, Softmax)
    if is_chain and len(law.shape) == 2 and not law.continuous:

        def long_run(law: Distribution, at: Mapping[str, ArrayLike]) -> Floats:
            return chain.stationary(chain.generators(cast(Transition, law), at))

        yield Panel(key, "in the long run", long_run, law.inputs, labels, name)
    for number, case in enumerate(cases):
        if law.continuous and not law.steady(np.zeros(len(law.inputs))).reshape(len(cases), -1)[number].any():
            continue  # the state is never left

        def row(law: Distribution, at: Mapping[str, ArrayLike], number: int = number) -> Floats:
            moves = _moves(law, at)[:, number]
            return np.where(moves > 0, moves, np.nan) if cast(Transition, law).continuous else moves

        heading = f"after {case.replace(f'{STATE}[t-1]', STATE)}" if is_chain else name + f", given {case}" * bool(case)
        heading += " on the first row" * (key[1] != MAIN)
        yield Panel(key, heading, row, law.inputs, labels, name, "rate" if law.continuous else "probability")


def _parameters(
    key: Key, law: Distribution, names: Sequence[str], states: Sequence[str], given: str
) -> Iterator[Panel]:
    moved = {"mean": law.inputs} if isinstance(law, Regression) else law.moved()
    for parameter, inputs in moved.items():
        zero = {name: (labels_in(law.inputs, name) or [0.0])[:1] for name in columns_of(law.inputs)}
        width = _parameter(law, parameter, zero).shape[-1]
        for entry in range(width):

            def read(
                law: Distribution, at: Mapping[str, ArrayLike], parameter: str = parameter, entry: int = entry
            ) -> Floats:
                return _parameter(law, parameter, at)[..., entry]

            name = names[entry] if width == len(names) else ", ".join(names) + f"[{entry}]" * (width > 1)
            measure = "mean, less the part of the lags" if law.lags else parameter
            yield Panel(key, name + " on the first row" * (key[1] != MAIN), read, inputs, states, given, measure)


def _parameter(law: Distribution, name: str, at: Mapping[str, ArrayLike]) -> Floats:
    """(points, states, entries)."""
    inputs = held_at(law.inputs, at)
    if isinstance(law, Regression):
        values = law.linear_predictors(np.pad(inputs, ((0, 0), (law.predictors - len(law.inputs), 0))).T).T
    else:
        plain = law.at(at)
        values = getattr(plain if hasattr(plain, name) else plain.arguments()["components"], name)
    return np.reshape(values, (len(inputs), law.states, -1))


def plot_covariates(
    model: GraphicalModel,
    data: Sequences,
    columns: tuple[str, ...] | None,
    at: Held,
    fit: Fit | None,
    level: float,
    ax: AxesLike,
) -> Axes:
    """For each covariate, a row with a panel for everything that it moves."""
    network = getattr(model, "_network", None)
    if network is None or not (panels := list(_panels(network, {OBSERVATION: OBSERVATION, **model._graph().titles}))):
        raise UndertowError("This picture needs an HMM or a DBN with covariates, and this model has none.")
    inputs = [text for panel in panels for text in network.laws[panel.key].inputs]
    names = tuple(dict.fromkeys(checks.choice("columns", x, columns_of(inputs)) for x in columns or columns_of(inputs)))
    points: dict[str, ArrayLike] = {}
    for name in names:
        values = None if labels_in(inputs, name) else _values(data, name)
        points[name] = labels_in(inputs, name) if values is None else np.linspace(values.min(), values.max(), _POINTS)
    held = held_values(inputs, data, at, free=names if len(names) == 1 else ())
    every = [(name, panel) for name in names for panel in panels if name in columns_of(panel.inputs)]
    drawn = every[:_MOST_PANELS]

    def curves(model: GraphicalModel) -> Floats:
        """All of them end to end, so that the bands take one call."""
        found = []
        for name, panel in drawn:
            law = getattr(model, "_network").laws[panel.key]  # noqa: B009
            values = {**held, name: points[name]}
            found.append(panel.read(law, {x: values[x] for x in columns_of(law.inputs)})[:, :_MOST_LINES].ravel())
        return np.concatenate(found)

    absent = np.isnan(estimate := curves(model))  # the rates of jumps that are ruled out
    ends = [] if fit is None else fit.interval(lambda model: np.where(absent, 0, curves(model)), level)[1:]
    places, across = _places([name for name, _ in drawn])
    down = places[-1] // across + 1
    axes, done = grid(ax, down, across, (1.6 + 2.9 * across, 0.7 + 2.5 * down)), 0
    for number, ((name, panel), place) in enumerate(zip(drawn, places, strict=True)):
        shape = np.size(points[name]), min(len(panel.lines), _MOST_LINES)
        own = [
            np.where(absent, np.nan, x)[done : (done + shape[0] * shape[1])].reshape(shape) for x in (estimate, *ends)
        ]
        done += own[0].size
        following = drawn[number + 1] if number + 1 < len(drawn) else None
        shares_key = following is not None and following[0] == name and following[1][4:6] == panel[4:6]
        _draw(axes[place], name, points[name], data, panel, own, keyed=not shares_key)
    for place in set(range(len(axes))) - set(places):
        axes[place].set_axis_off()
    notes = [f"Others are held at {settings(held)}."] * (len(columns_of(inputs)) > 1)
    notes += [f"The bands are {100 * level:g}% intervals."] * bool(ends)
    notes += [f"Each panel shows its first {_MOST_LINES} curves."] * any(len(x.lines) > _MOST_LINES for _, x in drawn)
    if ends and not np.isfinite(ends).all():
        notes.append("A band is missing where the data do not decide it.")
    missed = dict.fromkeys(f"{panel.heading} against {name}" for name, panel in every[_MOST_PANELS:])
    footnote(axes[(down - 1) * across], notes + left_out(list(missed)))
    return axes[0]


def _places(names: Sequence[str]) -> tuple[list[int], int]:
    """The place of each panel in a grid where each covariate begins a row, and the width of that grid."""
    across, places = min(max(map(names.count, names)), _MOST_ACROSS), [0]
    if across == 1:  # then the covariates stand side by side
        return list(range(len(names))), min(len(names), 3)
    for name, before in zip(names[1:], names, strict=False):
        places.append(places[-1] + 1 if name == before else (places[-1] // across + 1) * across)
    return places, across


def _draw(
    ax: Axes, name: str, points: ArrayLike, data: Sequences, panel: Panel, values: Sequence[Floats], keyed: bool
) -> None:
    """`values` are the (points, lines) estimates, and then any ends of their intervals."""
    (estimate, *ends), lines, count = values, [], values[0].shape[1]
    for line, colour in enumerate(colours(count)):
        if isinstance(points, tuple):  # labels, which get a point each
            x = np.arange(len(points)) + 0.3 * ((line + 0.5) / count - 0.5)
            lines += ax.plot(x, estimate[:, line], "o", color=colour)
            if ends:
                ax.vlines(x, ends[0][:, line], ends[1][:, line], color=colour, alpha=0.5)
        else:
            lines += ax.plot(points, estimate[:, line], color=colour)
            if ends:
                ax.fill_between(points, ends[0][:, line], ends[1][:, line], color=colour, alpha=0.2, linewidth=0)
    if isinstance(points, tuple):
        ax.set_xticks(range(len(points)), [wrapped(label, 12) for label in points], rotation=90 * (len(points) > 4))
        ax.set_xlim(-0.5, len(points) - 0.5)
    else:
        marks = np.unique(np.quantile(_values(data, name), np.linspace(0, 1, 200), method="nearest"))
        ax.plot(
            marks,
            np.full(len(marks), 0.025),
            "|",
            color=GREY,
            markersize=5,
            alpha=0.5,
            transform=ax.get_xaxis_transform(),
        )
    ax.set(xlabel=wrapped(name, 28), ylabel=panel.measure)
    if panel.measure == "probability":
        ax.set_ylim(-0.06, 1.02)
    title(ax, panel.heading)
    if keyed and count > 1:
        legend(ax, lines, panel.lines[:count], panel.legend)
