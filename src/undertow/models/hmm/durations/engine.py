"""The verbs of an HMM with `Durations`."""

from collections.abc import Mapping, Sequence

import numpy as np

from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.semi_markov import Belief, Forward, simulate
from undertow.algorithms.discrete.structure import MAIN, Key
from undertow.arrays import Floats, Ints
from undertow.core.engine import Pass
from undertow.core.model import STATE
from undertow.distributions.base import Distribution
from undertow.distributions.categorical import Categorical
from undertow.models.hmm.chain_engine import ChainEngine, extended
from undertow.models.hmm.durations.law import Durations
from undertow.models.hmm.emissions import Emissions
from undertow.results import Discrete, Sample


@np.errstate(divide="ignore")
def _chain_of(laws: Mapping[Key, Distribution]) -> tuple[Durations, Floats]:
    """The transition, and the logs of the start."""
    moves, first = laws[STATE, MAIN], laws[STATE, 0]
    assert isinstance(moves, Durations) and isinstance(first, Categorical)
    return moves, np.log(first.probs)


def forward(
    laws: Mapping[Key, Distribution], data: Observations, past: Belief | None = None, best: bool = False
) -> tuple[Forward, Emissions]:
    (moves, start), emissions = _chain_of(laws), Emissions(laws, data)
    return Forward(moves._chain, moves._stays.ages, emissions.logs(), start, data.index, past, best), emissions


class DurationsEngine(ChainEngine):
    def _forward(self, data: Observations, past: Belief | None = None, best: bool = False) -> Forward:
        return forward(self.model._network.laws, data, past, best)[0]

    def score(self, data: Observations, per_sequence: bool) -> Floats:
        return self._forward(data).log_likelihoods

    def score_rows(self, data: Observations) -> Floats:
        return self._forward(data).row_scores()

    def before(self, data: Observations, start: Belief | None = None) -> tuple[Floats, Floats]:
        found = self._forward(data, start).possible()
        return found.predicted(), found.log_likelihoods

    def filter(self, data: Observations, start: Belief | None = None, last: bool = False) -> Pass:  # type: ignore[override]
        found = self._forward(data, start).possible()
        return Pass(self.of_state(found.filtered()), found.log_likelihoods, found.belief() if last else None)

    def smooth(self, data: Observations, start: Belief | None = None) -> Pass:  # type: ignore[override]
        found = self._forward(data, start).possible()
        posteriors, labels, joints = found.backward(), self.model._network.labels[STATE], {}
        if self.joint:
            joints[STATE] = Discrete(found.pairs(posteriors), (labels, labels), (f"{STATE}[t-1]", STATE))
        totals = posteriors.probs @ np.ones(len(labels))  # rounding moves them a little, in a long sequence
        return Pass(self.of_state(posteriors.probs / totals[:, None]), found.log_likelihoods, None, joints)

    def paths(
        self, data: Observations, nodes: Sequence[str], rng: np.random.Generator | None
    ) -> tuple[dict[str, Ints], Floats]:
        found = self._forward(data, best=rng is None).possible()
        return {STATE: found.paths(rng)}, found.log_likelihoods

    def draw(self, data: Observations, draws: int, rng: np.random.Generator) -> Sample:
        return self._sample({STATE: self._forward(data).possible().paths(rng, draws)}, data.index.repeat(draws))

    def continued(self, data: Observations | None, steps: int, draws: int, rng: np.random.Generator) -> Ints:
        if data is None:
            moves, start = _chain_of(self.model._network.laws)
            return simulate(moves._chain, moves._stays.ages, start, draws, steps, rng)
        return self._forward(extended(data, steps)[0]).possible().paths(rng, draws, steps).reshape(-1, steps)
