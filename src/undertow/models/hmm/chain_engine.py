"""The base of an HMM's engine where the transition has recursions of its own.

A subclass works on the state alone. All that follows from the state's chances or draws is here: predictions and
forecasts of the observations, simulation and streams.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.run import impossible_at
from undertow.algorithms.discrete.structure import MAIN
from undertow.arrays import Floats, Ints
from undertow.core.columns import Bound
from undertow.core.engine import Pass, Stepper, Variables, WindowStepper
from undertow.core.model import STATE
from undertow.data import Index
from undertow.data.covariates import design
from undertow.distributions.categorical import Categorical
from undertow.distributions.linear import Softmax
from undertow.errors import ImpossibleEvidence
from undertow.models.network import forecast, simulation
from undertow.models.network.engine import NetworkEngine
from undertow.models.network.futures import Paths, overflow_of
from undertow.models.network.prediction import continuous_nodes, mixture, predicted, predicted_nodes
from undertow.models.network.regressors import Regressors, predictors_by_node
from undertow.results import Discrete, Mixed, Sample


class ChainEngine(NetworkEngine):
    """A belief, as `filter` gives it and `start` takes it, is whatever the subclass likes that pickles."""

    @abstractmethod
    def score(self, data: Observations, per_sequence: bool) -> Floats: ...

    @abstractmethod
    def score_rows(self, data: Observations) -> Floats: ...

    @abstractmethod
    def filter(self, data: Observations, start: Any = None, last: bool = False) -> Pass: ...

    @abstractmethod
    def smooth(self, data: Observations, start: Any = None) -> Pass: ...

    @abstractmethod
    def paths(
        self, data: Observations, nodes: Sequence[str], rng: np.random.Generator | None
    ) -> tuple[dict[str, Ints], Floats]: ...

    @abstractmethod
    def before(self, data: Observations, start: Any = None) -> tuple[Floats, Floats]:
        """The (rows, K) chances of each row's state given the rows before it, and each sequence's log-likelihood."""

    def after(self, data: Observations, steps: int) -> tuple[Floats, Floats]:
        """As `before`, on the `steps` rows that follow each sequence."""
        longer, new = extended(data, steps)
        probs, terms = self.before(longer)
        return probs[new], terms

    def continued(self, data: Observations | None, steps: int, draws: int, rng: np.random.Generator) -> Ints:
        """(sequences * draws, steps) draws of the states that follow each sequence, or without data of a new one."""
        if data is None:
            longer, new = Observations(Index.of_lengths(np.full(draws, steps))), np.arange(draws * steps)
        else:
            longer, new = extended(data.repeat(draws), steps)
        return self.paths(longer, [STATE], rng)[0][STATE][new].reshape(-1, steps)

    def of_state(self, probs: Floats) -> dict[str, Discrete | Mixed]:
        """The variables of a `Pass` that holds these (rows, K) chances."""
        return {STATE: Discrete(probs, self.model._network.labels[STATE])}

    def block(self, data: Observations, index: Index, rows: slice) -> Observations:
        return data.take(index, rows)

    def predict(self, rows: Bound, start: Any = None) -> Pass:
        probs, terms = self.before(self.read(rows), start)
        return Pass(self.predictions(rows, probs), terms)

    def predictions(self, rows: Bound, probs: Floats) -> Variables:
        """The state and the observations on the last of `rows`, from the chances of the state there."""
        names, phases = continuous_nodes(self.model._network), np.ones(len(probs), np.int64)
        variables = {name: predicted(self.model, rows, name, [probs], phases) for name in names}
        network, found = self.model._network, self.of_state(probs)
        for name in predicted_nodes(self.model, ()):
            if isinstance(law := network.laws[name, MAIN], Categorical):
                checks.fits_in_memory(f"Predicting {name!r}", len(probs) * len(law.labels), "Use fewer rows at a time.")
                found[name] = Discrete(probs @ law.rows, law.labels)
                continue
            inputs = design(rows.data, network.laws[name, MAIN].inputs)[len(rows.index) - len(probs) :]
            found[name] = self._of_labels(name, probs, inputs)
        found = found | variables
        return {name: found[name] for name in network.nodes if name in found}

    def _of_labels(self, name: str, probs: Floats, inputs: Floats) -> Discrete:
        """An emission of labels that has covariates, from the chances of the state."""
        law = cast(Softmax, self.model._network.laws[name, MAIN])
        return Discrete(np.einsum("nk,nkl->nl", probs, law.steady(inputs)), law.labels)

    def forecast(self, past: Bound, future: Bound) -> Pass:
        network, data, regressors = self.model._network, self.read(past), Regressors(self.model, past, future)
        floats = len(future.index) * sum(map(len, network.labels.values()))
        checks.fits_in_memory(f"A forecast of {regressors.steps:,} steps", floats, "Ask for fewer steps or sequences.")
        probs, terms = self.after(data, regressors.steps)
        variables, phases = self.of_state(probs), np.ones(len(probs), np.int64)
        for name in list(network.nodes)[1:]:
            if isinstance(law := network.laws[name, MAIN], Categorical):
                variables[name] = Discrete(probs @ law.rows, law.labels)
            elif isinstance(law, Softmax):
                variables[name] = self._of_labels(name, probs, regressors.table(name))
            else:
                predictors = regressors.table(name) if name in regressors.terms else None
                variables[name] = mixture(network, name, [probs], phases, predictors)
        if not (unknown := [name for name in regressors.terms if not regressors.are_known(name)]):
            return Pass(variables, terms)
        paths = self._paths(data, regressors, forecast.DRAWS, np.random.default_rng(0))
        return forecast.averaged(paths, Pass(variables, terms), unknown)

    def simulate(self, rows: Bound, draws: int, rng: np.random.Generator) -> Sample:
        network, steps = self.model._network, len(rows.index)
        simulation.check(network, steps * draws)
        index = Index.of_lengths(np.full(draws, steps)) if rows.index.times is None else rows.index.repeat(draws)
        return self._simulated(self._drawn(None, Regressors(self.model, None, rows), draws, rng), rows, index)

    def futures(self, past: Bound, future: Bound, draws: int, rng: np.random.Generator) -> Sample:
        drawn = self._drawn(self.read(past), Regressors(self.model, past, future), draws, rng)
        return self._simulated(drawn, future, future.index.repeat(draws))

    def _drawn(
        self, past: Observations | None, regressors: Regressors, draws: int, rng: np.random.Generator
    ) -> dict[str, Floats | Ints]:
        """Every node on the new rows. Without predictors, no row has to wait for the one before."""
        if regressors.terms:
            return self._paths(past, regressors, draws, rng).by_row()
        network, states = self.model._network, self.continued(past, regressors.steps, draws, rng).ravel()
        drawn = {name: network.laws[name, MAIN].sample(states, rng) for name in list(network.nodes)[1:]}
        for name in (name for name, values in drawn.items() if not np.isfinite(values).all()):
            raise overflow_of(name)
        return {STATE: states} | drawn

    def _paths(self, past: Observations | None, regressors: Regressors, draws: int, rng: np.random.Generator) -> Paths:
        paths = Paths(self.model, regressors, draws, rng)
        paths.settle(STATE, self.continued(past, regressors.steps, draws, rng).T)
        paths.advance({})
        return paths

    def stepper(self, lag: int) -> Stepper:
        return ChainStepper(self, lag)


def extended(data: Observations, steps: int) -> tuple[Observations, Ints]:
    """The data with blank rows after each sequence, and where those rows are."""
    past, index = data.index, Index.of_lengths(data.index.lengths + steps)
    rows = np.full(len(index), -1)
    rows[index.ages() < np.repeat(past.lengths, index.lengths)] = np.arange(len(past))
    return data.padded(index, rows), np.flatnonzero(rows < 0)


class ChainStepper(WindowStepper):
    """Its window also holds the rows that the emissions look back on."""

    _engine: ChainEngine

    def __init__(self, engine: ChainEngine, lag: int) -> None:
        super().__init__(engine, lag)
        self.memory += max(
            (back for terms in predictors_by_node(engine.model).values() for _, back in terms), default=0
        )

    def put(self, rows: Bound) -> None:
        super().put(replace(rows, before=0))

    def advance(self, number: int) -> float:
        try:
            return super().advance(number)
        except ImpossibleEvidence:
            raise impossible_at(f"row {number} of the stream") from None

    def predict(self, rows: Bound) -> Variables:
        blank = Observations(Index.of_lengths([1]))
        self._engine.read(replace(rows, before=0))  # to refuse what `put` would
        return self._engine.predictions(rows, self._engine.before(blank, self._beliefs[-1])[0])
