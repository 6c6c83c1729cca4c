"""A mixture of HMMs as tables: a row for each group, and then each group's HMM."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from undertow.algorithms.discrete.structure import MAIN
from undertow.arrays import Floats
from undertow.core.model import STATE
from undertow.distributions.categorical import Categorical
from undertow.distributions.linear import Softmax
from undertow.models.hmm import printing
from undertow.models.network.printing import Fitted, odds_table
from undertow.results import Posterior
from undertow.results.estimates import Estimate
from undertow.results.report import Column, Table, tabulate

if TYPE_CHECKING:
    from undertow.models.hmm.mixture import MixtureHMM


def tables(
    model: "MixtureHMM", fitted: Fitted, posterior: Posterior | None = None, held: Floats | None = None
) -> Iterator[Table]:
    """`posterior` is the joint one of the fitted rows. `held` is as for an HMM's tables."""
    group = model._hidden[0]
    law, own_shares, columns = model._network.laws[group, MAIN], fitted.get((group, MAIN), {}), list[Column]()
    if isinstance(law, Categorical):
        columns.append(Column("share", own_shares.get("probs", Estimate(law.probs)).cells(chances=True)))
    if posterior is not None:
        membership, weights = posterior.per_sequence(group)[group].probs, posterior.index.weights
        columns = columns or [Column("share", Estimate(np.average(membership, 0, weights)).cells(chances=True))]
        columns += _assignments(membership, weights)
    if columns:
        yield tabulate("", [group], zip(model.labels), columns)
    if isinstance(law, Softmax):
        yield odds_table("shares", law, own_shares, group, model.labels)
    visits = None if posterior is None else _visits(posterior)
    for at, (label, hmm) in enumerate(zip(model.labels, model.hmms, strict=True)):
        own = {key: {name: each.at(at) for name, each in found.items()} for key, found in fitted.items()}
        shares = visits[at] / visits[at].sum() if visits is not None and visits[at].any() else None
        for table in printing.tables(hmm, own, shares, held):
            yield table._replace(title=", ".join(filter(None, [f"{group} {label}", table.title])))


def _assignments(membership: Floats, weights: Floats | None) -> list[Column]:
    """How many sequences have each group as their likeliest, and how sure that is on average."""
    likeliest, groups = membership.argmax(axis=1), membership.shape[1]
    weights = np.ones(len(membership)) if weights is None else weights
    sizes, sums = (np.bincount(likeliest, each, groups) for each in (weights, weights * membership.max(axis=1)))
    sureness = [f"{total / size:.3f}" if size else "n/a" for total, size in zip(sums, sizes, strict=True)]
    return [Column("likeliest for", [f"{size:,.0f}" for size in sizes]), Column("with mean chance", sureness)]


def _visits(posterior: Posterior) -> Floats:
    """The (G, K) expected rows in each state of each group. A sequence's first row shows in its second row's joint."""
    index, joint = posterior.index, posterior.joint(STATE).probs
    weights = np.ones(len(index)) if (given := index.row_weights()) is None else given
    seconds = index.ages() == 1
    return np.asarray(
        np.einsum("t,tgij->gj", weights, joint) + np.einsum("t,tgij->gi", weights[seconds], joint[seconds])
    )
