"""Inference in an HMM at a cost in proportion to the nonzero entries of its transition matrix."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.sparse import forward_backward, packed
from undertow.algorithms.discrete.sparse.moves import WIDTH
from undertow.algorithms.discrete.sparse.passes import Chain, Forward, Viterbi, from_both_ends
from undertow.algorithms.discrete.structure import Key
from undertow.arrays import Floats, Ints
from undertow.core.columns import Bound
from undertow.core.engine import Pass, Stepper
from undertow.core.model import STATE
from undertow.distributions.base import Distribution
from undertow.distributions.categorical import Categorical
from undertow.models.hmm.chain_engine import ChainEngine
from undertow.models.hmm.emissions import Emissions
from undertow.models.hmm.sparse_transition import SparseTransition
from undertow.models.network.engine import NetworkEngine
from undertow.models.network.regressors import predictors_by_node
from undertow.results import Discrete, Sample

if TYPE_CHECKING:
    from undertow.models.hmm.model import HMM

_NO_COUNTS = np.empty((0, WIDTH))
_TWO_ENDED_ROWS, _TWO_ENDED_MOVES = 128, 2**21  # the least work that repays a second layout and a second thread
_DENSE_STREAMS = 800  # states below which a dense stream is the quicker, since it sets up its kernel only once


def chain_of(moves: SparseTransition, laws: Mapping[Key, Distribution], start: Floats | None = None) -> Chain:
    first, layout = laws[STATE, 0], moves.pattern.layout
    assert isinstance(first, Categorical)
    return Chain(layout, moves.moves, packed.packed_from(first.rows, layout) if start is None else start)


class SparseEngine(ChainEngine):
    """A belief is the packed prediction of the next row's state, with a row for each sequence."""

    model: "HMM"

    @property
    def _moves(self) -> SparseTransition:
        assert self.model._sparse is not None
        return self.model._sparse

    def _forward(self, data: Observations, start: Floats | None = None) -> Forward:
        laws = self.model._network.laws
        return Forward(chain_of(self._moves, laws, start), Emissions(laws, data), data.index)

    def _table(self, rows: int) -> Floats:
        states, remedy = self._moves.pattern.states, "Use fewer rows at a time, or decode, which needs far less."
        checks.fits_in_memory(f"A posterior of {states:,} states on {rows:,} rows", rows * states, remedy)
        return np.empty((rows, states))

    def _unpack(self, beliefs: Floats, probs: Floats) -> None:
        packed.unpack(beliefs, self._moves.pattern.layout.positions, probs)

    def _predicted(self, beliefs: Floats) -> Floats:
        forward_backward.predict(self._moves.moves, beliefs, predicted := np.empty_like(beliefs))
        return predicted

    def score(self, data: Observations, per_sequence: bool) -> Floats:
        moves, laws, rows = self._moves, self.model._network.laws, len(data.index)
        if data.index.count == 1 and rows >= _TWO_ENDED_ROWS and rows * len(moves.probs) >= _TWO_ENDED_MOVES:
            layout = moves.pattern.reversed
            backwards = Chain(layout, moves.reversed, packed.packed_from(np.ones((1, layout.states)), layout))
            return np.array([from_both_ends(chain_of(moves, laws), backwards, Emissions(laws, data), rows)])
        (forward := self._forward(data)).score()
        return forward.terms()

    def score_rows(self, data: Observations) -> Floats:
        (forward := self._forward(data)).score()
        return forward.scores

    def filter(self, data: Observations, start: Floats | None = None, last: bool = False) -> Pass:  # type: ignore[override]
        probs = self._table(len(data.index))
        terms, belief = self._filtered(data, start, probs, last)
        return Pass(self.of_state(probs), terms, belief)

    def _filtered(
        self, data: Observations, start: Floats | None, probs: Floats | None, last: bool = True
    ) -> tuple[Floats, Floats]:
        """Fill any `probs`. Returns each sequence's log-likelihood, and with `last` its belief."""
        forward, count = self._forward(data, start), data.index.count * last
        checks.fits_in_memory(f"The ends of {count:,} sequences", 3 * count * forward.size, "Use fewer at a time.")
        ends = np.empty((count, forward.size))

        def visit(rows: slice, beliefs: Floats) -> None:
            if probs is not None:
                self._unpack(beliefs, probs[rows])
            if last:
                closes = forward.closes[rows]
                ends[closes[closes >= 0]] = beliefs[closes >= 0]

        forward.filter(visit)
        return forward.terms(), self._predicted(ends)

    def before(self, data: Observations, start: Floats | None = None) -> tuple[Floats, Floats]:
        forward, probs, firsts = self._forward(data, start), self._table(len(data.index) + 1), data.index.offsets[:-1]
        forward.filter(lambda rows, beliefs: self._unpack(self._predicted(beliefs), probs[1:][rows]))
        self._unpack(forward.chain.starts, opening := self._table(len(forward.chain.starts)))
        probs[firsts] = opening
        return probs[:-1], forward.terms()

    def after(self, data: Observations, steps: int) -> tuple[Floats, Floats]:
        count, (terms, belief) = data.index.count, self._filtered(data, None, None)
        probs, row = self._table(count * steps), self._table(count)
        for step in range(steps):
            self._unpack(belief, row)
            probs[step::steps], belief = row, self._predicted(belief)
        return probs, terms

    def continued(self, data: Observations | None, steps: int, draws: int, rng: np.random.Generator) -> Ints:
        chances = Categorical(self.model.start[None] if data is None else self.after(data, 1)[0])
        return self._moves.walk(chances.sample(np.arange(chances.states).repeat(draws), rng), steps, rng)

    def smooth(self, data: Observations, start: Floats | None = None) -> Pass:  # type: ignore[override]
        forward, probs = self._forward(data, start), self._table(len(data.index))

        def work(blocks: list[slice]) -> None:
            for rows, posteriors in forward.smoothed(blocks, _NO_COUNTS):
                probs[rows] = posteriors

        forward.each_job(work)
        return Pass(self.of_state(probs), forward.terms(), joints={STATE: self._pairs(data)} if self.joint else None)

    def _pairs(self, data: Observations) -> Discrete:
        """The expected moves, a row at a time."""
        pattern, rows, labels = self._moves.pattern, len(data.index), self.model.labels
        checks.fits_in_memory("The joint posterior", rows * pattern.states**2, "Leave out joint=True.")
        forward, counts = self._forward(data), np.zeros_like(self._moves.moves.chances)
        pairs = np.zeros((rows, pattern.states, pattern.states))
        for row, _ in forward.smoothed([slice(t, t + 1) for t in range(rows)], counts):
            pairs[row, pattern.sources, pattern.targets], counts[:] = counts.take(pattern.layout.places), 0.0
        return Discrete(pairs, (labels, labels), (f"{STATE}[t-1]", STATE))

    def paths(
        self, data: Observations, nodes: Sequence[str], rng: np.random.Generator | None
    ) -> tuple[dict[str, Ints], Floats]:
        if rng is not None:
            return {STATE: (forward := self._forward(data)).drawn(1, rng)[:, 0]}, forward.terms()
        laws = self.model._network.laws
        paths, terms = Viterbi(chain_of(self._moves, laws), Emissions(laws, data), data.index).best(1)
        return {STATE: paths[0]}, terms[:, 0]

    def draw(self, data: Observations, draws: int, rng: np.random.Generator) -> Sample:
        """All draws share one forward pass."""
        index, states = data.index.repeat(draws), self._forward(data).drawn(draws, rng)
        rows = data.index.select(np.arange(data.index.count).repeat(draws))[1]
        return self._sample({STATE: states[rows, np.repeat(np.arange(index.count) % draws, index.lengths)]}, index)

    def _dense(self) -> NetworkEngine | None:
        """The usual engine, if the model's matrix is a dense one."""
        if isinstance(self.model._moves, SparseTransition):
            return None
        return NetworkEngine(self.model, self.nodes, latent=self.latent, known=self.known)

    def forecast(self, past: Bound, future: Bound) -> Pass:
        """Only the dense engine forecasts an autoregression without simulating it."""
        looks_back = any(source.node for terms in predictors_by_node(self.model).values() for source, _ in terms)
        dense = self._dense() if looks_back else None
        return super().forecast(past, future) if dense is None else dense.forecast(past, future)

    def stepper(self, lag: int) -> Stepper:
        dense = self._dense() if self._moves.pattern.states < _DENSE_STREAMS else None
        return super().stepper(lag) if dense is None else dense.stepper(lag)
