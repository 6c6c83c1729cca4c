"""An HMM as tables: a row for each state, and then its moves."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import TYPE_CHECKING

import numpy as np

from undertow.algorithms.discrete.structure import MAIN
from undertow.arrays import Floats
from undertow.core.model import STATE
from undertow.data.covariates import unlagged
from undertow.distributions.base import Distribution
from undertow.distributions.categorical import Categorical
from undertow.distributions.linear import Softmax
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError
from undertow.models.network.printing import Fitted, kind, law_columns, odds_table
from undertow.results.estimates import NO_DATA, Estimate
from undertow.results.report import MOST_ROWS, Column, Table, number, tabulate

if TYPE_CHECKING:
    from undertow.models.hmm.model import HMM

_FOREVER = 1e9  # rows: a stay this long comes from a chance of leaving that a fit has driven to 0
_STATES = 10  # that are shown
_STATES_WITH_ERRORS = 5  # past which a matrix of moves has no room for standard errors
_STATES_IN_THE_LONG_RUN = 500  # past which the stationary distribution would keep the reader waiting


def tables(model: "HMM", fitted: Fitted, shares: Floats | None = None, held: Floats | None = None) -> Iterator[Table]:
    """`shares` are those of the fitted rows. Moves that depend on covariates are shown where those are `held`."""
    titles, emissions, apart = [], [], []
    for name in model._emitted:
        node = model._network.nodes[name]
        names, law, found = node.columns or [model.column or name], node.distribution, fitted.get((name, MAIN), {})
        if model.continuous and _records_state(law):
            titles.append(f"{names[0]}: recorded without error")
            continue
        is_wide = law.moved() or (law.dims and law.predictors)  # with too many numbers to share a table
        grouped = law.dims or (isinstance(law, Softmax) if is_wide else len(model._emitted) > 1)
        title, own = f"{', '.join(names)}: {kind(law)}", law_columns(law, found, names if grouped else ())
        own = own if name in model._network.labels else _without(model._network.unmeasured, own)
        if is_wide:
            apart.append(tabulate(title, [STATE], zip(model.labels), own, _STATES, 30))
        else:
            titles.append(title)
            emissions.append(own)
    title = "\n".join(titles[:_STATES] + ["..."] * (len(titles) > _STATES))
    columns = chain(_occupancy(model, shares, held, fitted.get((STATE, MAIN), {}).get("probs")), *emissions)
    yield tabulate(title, [STATE], zip(model.labels), columns, _STATES, 20 if len(model.labels) < 7 else 10)
    yield from apart
    yield from _moves(model, fitted, held)


def _records_state(law: Distribution) -> bool:
    return isinstance(law, Categorical) and bool((law.probs % 1 == 0).all())


def _without(states: Sequence[int], columns: Iterator[Column]) -> Iterator[Column]:
    """The numbers of states in which nothing is measured are mere placeholders."""
    for column in columns:
        yield column._replace(cells=["" if at in states else cell for at, cell in enumerate(column.cells)])


def _occupancy(model: "HMM", shares: Floats | None, held: Floats | None, moves: Estimate | None) -> Iterator[Column]:
    inputs, heading = None if held is None else held[None], "share"
    if shares is None and len(model.labels) <= _STATES_IN_THE_LONG_RUN:
        with suppress(UndertowError):  # it has none, or none without covariates
            shares, heading = model.stationary(inputs).ravel(), "long-run share"
    if shares is not None:
        yield Column(heading, [f"{share:.1%}" for share in shares[:MOST_ROWS]])
    with suppress(UndertowError), np.errstate(over="ignore"):
        longest = np.inf if model.continuous else _FOREVER
        stays = model.dwell_times(inputs).ravel()[:MOST_ROWS]
        cells = ["forever" if stay >= longest else number(stay, 3) for stay in stays]
        if moves is not None and moves.unreached is not None and moves.unreached.ndim == 2:
            cells = np.where(moves.unreached[: len(cells)].any(axis=1), NO_DATA, cells).tolist()
        yield Column("mean stay", cells)


def _moves(model: "HMM", fitted: Fitted, held: Floats | None) -> Iterator[Table]:
    law, labels, found = model._moves, model.labels, fitted.get((STATE, MAIN), {})
    opening, own_start = model._network.laws[STATE, 0], fitted.get((STATE, 0), {})
    if isinstance(opening, Softmax):
        yield odds_table("start", opening, own_start, STATE, labels)
    plain = not isinstance(opening, Softmax)
    start = own_start.get("probs", Estimate(model.start if plain else np.full(len(labels), np.nan)))._replace(
        errors=None
    )

    def matrix(title: str, moves: Estimate, chances: bool = True) -> Table:
        moves = moves if len(labels) <= _STATES_WITH_ERRORS else moves._replace(errors=None)
        columns = (Column(f"to {to}", moves.at(slice(None), at).cells(chances)) for at, to in enumerate(labels))
        first = [Column("start", start.cells(chances=True))] if plain else []
        title = title if plain else title.removeprefix("start").removeprefix(",").removeprefix(" and ")
        return tabulate(title, [STATE], zip(labels), chain(first, columns), _STATES, _STATES + 1)

    if not isinstance(law, Transition):
        yield matrix("start and transition", found.get("probs", Estimate(model.transition)))
        return
    own = law.tables(labels, start, found)
    if own is None or law.continuous:
        held, names = np.zeros(len(law.inputs)) if held is None else held, law.inputs
        title = "start and transition"
        if law.continuous:
            title, names = f"start, and rates per {law.unit or 'unit of time'}", tuple(unlagged(names))
        where = ", ".join(f"{name} = {number(value, 4)}" for name, value in zip(names, held, strict=True))
        yield matrix(title + f", at {where}" * bool(names), Estimate(law.steady(held)), not law.continuous)
    yield from _effects(law, labels, found) if own is None else own


def _effects(law: Transition, labels: Sequence[object], found: Mapping[str, Estimate]) -> Iterator[Table]:
    """The numbers of each move. One whose numbers are all zero, which the others are measured against, is left out."""
    arrays = [x for x in law.arguments().values() if isinstance(x, np.ndarray) and x.shape[:2] == law.shape]
    numbers = np.hstack([np.empty((law.states, 0)), *(array.reshape(law.states, -1) for array in arrays)])
    kept = np.flatnonzero(numbers.any(axis=1) & np.isfinite(numbers).all(axis=1))
    moves = list(product(labels, labels))
    if len(kept):
        columns = law_columns(law, found, states=kept)
        yield tabulate(f"transition: {kind(law)}", ["from", "to"], (moves[at] for at in kept), columns, 12)
