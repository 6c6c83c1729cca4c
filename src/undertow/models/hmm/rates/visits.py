"""What the rows of a panel say about exact states, and why a row is impossible."""

import numpy as np

from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.structure import MAIN, predictors_of
from undertow.arrays import Bools, Floats
from undertow.core.model import STATE
from undertow.data.names import listing
from undertow.distributions.base import Distribution
from undertow.distributions.categorical import Categorical
from undertow.distributions.transition import Transition
from undertow.errors import BadCell, ImpossibleEvidence, UndertowError
from undertow.models.hmm import chain
from undertow.models.hmm.rates.law import Rates
from undertow.models.network.nodes import Network

MOVES = predictors_of(STATE)  # each row's are whether it enters an exact state, the inputs, and the interval


def rates_of(network: Network) -> Rates:
    law = network.laws[STATE, MAIN]
    assert isinstance(law, Rates)
    return law


def _nonzero(law: Distribution, rows: int) -> Bools:
    """The entries of a table with so many rows that can occur, in any group and whatever its covariates are."""
    if isinstance(law, Transition):
        nonzero = np.isfinite(law.log_matrices(np.zeros((law.predictors, 1)))[..., 0])
    else:
        assert isinstance(law, Categorical)
        nonzero = law.rows > 0
    return np.asarray(nonzero.reshape(-1, rows, nonzero.shape[-1]).any(axis=0))


def _possible(network: Network, data: Observations) -> Bools:
    """The (rows, K) states that each row's labels leave open."""
    size = len(network.labels[STATE])
    possible = np.ones((len(data.index), size), bool)
    for name, codes in data.codes.items():
        table = np.eye(size, dtype=bool) if name == STATE else _nonzero(network.laws[name, MAIN], size)
        possible &= np.vstack([table.T, np.ones(size, bool)]).take(codes, axis=0)
    return possible


def exact_evidence(network: Network, data: Observations, known: bool) -> tuple[Bools, Floats]:
    """The rows that show an exact state, and the (rows, K) evidence that rules those out on other rows with data."""
    exact, possible = network.unmeasured, _possible(network, data)
    is_exact = np.bincount(exact, minlength=possible.shape[1]) > 0
    shown, filled = ~(possible @ ~is_exact) & (possible @ is_exact), np.zeros(len(possible), bool)
    for codes in data.codes.values():
        filled |= codes >= 0
    for name in data.values.keys() & network.nodes.keys():
        filled |= (
            measured := ~np.isnan(data.values[name][:, : network.nodes[name].distribution.dims or 1]).all(axis=1)
        )
        if (wrong := measured & shown).any():
            raise BadCell(
                f"At {data.index.where(int(wrong.argmax()))}, {name!r} has a value, but that row shows an exact state, "
                "in which nothing is measured. Leave the cell missing.",
                name,
            )
    if filled.any() and not known:
        _check_can_be_shown(network, is_exact)
    evidence = np.ones(possible.shape)
    evidence[:, exact] = (shown | ~filled)[:, None]
    return shown, evidence


def _check_can_be_shown(network: Network, is_exact: Bools) -> None:
    """Otherwise every death would pass unnoticed."""
    emitted = network.labels.keys() - {STATE, *network.structure.static}
    tables = [_nonzero(network.laws[name, MAIN], len(is_exact)) for name in emitted]
    for state in network.unmeasured:
        if not any((table[state] & ~table[~is_exact].any(axis=0)).any() for table in tables):
            raise UndertowError(
                f"No column can show that the exact state {network.labels[STATE][state]!r} was entered. Name one with "
                "known=, or with event= in Rates.of; or add a Categorical with a label that no other state emits."
            )


def mark_exact(network: Network, data: Observations, known: bool) -> None:
    """Add that evidence to the data, and mark the first row of each sequence that shows an exact state."""
    shown, data.soft[STATE] = exact_evidence(network, data, known)
    before = shown.cumsum() - shown
    entered = shown & (before == np.repeat(before[data.index.offsets[:-1]], data.index.lengths))
    data.values[MOVES][:, 0] += entered  # a first row stays NaN, since no move leads into it


def why_impossible(network: Network, data: Observations, error: ImpossibleEvidence) -> ImpossibleEvidence:
    """The same error in terms of states and jumps, if zeros among those are its cause."""
    index, labels, law = data.index, network.labels[STATE], rates_of(network)
    possible, reached = _possible(network, data), chain.reachable(law.allowed)
    possible &= data.soft[STATE] > 0 if STATE in data.soft else True
    states, ages = possible & _nonzero(network.laws[STATE, 0], 1), index.ages()
    for rows in np.split(np.argsort(ages, kind="stable"), np.bincount(ages).cumsum())[1:]:
        states[rows] = states[rows - 1] @ reached & possible[rows]
    stuck = states.sum(axis=1) == 0
    if not stuck.any():
        longest = np.nanmax(data.values[MOVES][:, -1]) * law.jumps.max()
        hint = f" The rates are per {law.unit or 'second, if times are dates'}: is that so? Give Rates another unit=."
        return ImpossibleEvidence(f"{error}{hint * bool(longest > 700)}")

    def named(row: Bools) -> str:
        return " or ".join(repr(labels[at]) for at in np.flatnonzero(row))

    row = int(stuck.argmax())
    if not possible[row].any():
        cause = "No state agrees with all of its cells. Correct the row"
    elif not ages[row]:
        cause = f"It shows the state {named(possible[row])}, which start rules out. Correct the row, or the start"
    else:
        cause = (
            f"It shows the state {named(possible[row])}, but no allowed jumps lead there from "
            f"{named(states[row - 1])} on the row before. Correct the row, allow such a jump, or let states be "
            "misclassified"
        )
    others = np.flatnonzero(stuck[index.offsets[1:] - 1])[1:]
    ids = (others if index.ids is None else index.ids[others]).tolist()
    more = f" {len(ids):,} more sequence(s) have an impossible row: {listing(ids, 5)}." if ids else ""
    return ImpossibleEvidence(f"The data are impossible under this model at {index.where(row)}. {cause}.{more}")
