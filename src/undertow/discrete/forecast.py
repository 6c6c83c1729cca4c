"""Forecasts: filter the data, then carry each sequence's last belief through rows with nothing observed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.data import Index
from undertow.discrete.engine.answers import Answers
from undertow.discrete.engine.factors import family_axes
from undertow.discrete.engine.observations import Observations
from undertow.discrete.engine.run import Problem, Start, run
from undertow.discrete.engine.tables import in_ring
from undertow.discrete.kernels.ring import LOG
from undertow.discrete.model import DiscreteModel
from undertow.discrete.planning.template import Template
from undertow.errors import UndertowError
from undertow.results import Continuous, Discrete, Posterior


def forecast(model: DiscreteModel, data: Any, steps: int, method: str) -> Posterior:
    network, steps = model._network, checks.count("steps", steps, 1)
    for name in network.driven:
        raise UndertowError(
            f"{name!r} depends on inputs or on its own past, so it cannot be forecast. For the future states, add "
            "rows that hold the inputs and leave the observations missing, and call filter."
        )
    structure, discrete = network.structure, list(network.labels)
    continuous = [name for name in network.nodes if name not in network.labels]
    sequences, observations = model._observe(data)
    index = sequences.index
    blank = model._problem(Observations(Index.of_lengths([1])), method, discrete, continuous)
    template = blank.plan.template
    floats = index.count * (template.belief_size + 3 * steps * sum(template.answer_sizes))
    checks.fits_in_memory(f"A forecast of {steps:,} steps", floats, "Ask for fewer steps or sequences.")

    past = model._problem(observations, method, [name for name in discrete if name in structure.static])
    outcome = run(past, "score", last=True)
    beliefs = _with_known_nodes(np.exp(outcome.last), past, template)
    parts: dict[str, list[Floats]] = {}
    ages = np.minimum(index.lengths, structure.lags)
    for age in np.unique(ages).tolist():
        chosen = np.flatnonzero(ages == age)
        problem = blank._replace(observations=Observations(Index.of_lengths(np.full(len(chosen), steps))))
        answers = Answers(problem)
        run(problem, "filter", answers.tables.values(), start=Start(in_ring(beliefs[chosen], LOG), age))
        rows = (chosen[:, None] * steps + np.arange(steps)).ravel()
        for name in network.nodes:
            found = (
                [answers.marginal(name)]
                if name in network.labels
                else _moments(model, answers, name, age, steps)
            )
            if name not in parts:
                parts[name] = [np.empty((index.count * steps, *part.shape[1:])) for part in found]
            for whole, part in zip(parts[name], found, strict=True):
                whole[rows] = part
    variables: dict[str, Discrete | Continuous] = {
        name: Discrete(part[0], network.labels[name])
        if name in network.labels
        else Continuous(part[0], part[1], names=network.nodes[name].columns)
        for name, part in parts.items()
    }
    return Posterior(variables, index.future(steps), outcome.log_likelihoods, data=sequences)


def _with_known_nodes(beliefs: Floats, past: Problem, future: Template) -> Floats:
    """Nodes that were sliced out while observed rejoin the interface, certain of their last values."""
    index, codes = past.observations.index, past.observations.codes
    hidden = past.plan.template.interface
    seen = tuple(variable for variable in future.interface if variable not in hidden)
    states = np.zeros(index.count, dtype=np.int64)
    for name, lag in seen:
        last = codes[name][np.maximum(index.offsets[1:] - 1 - lag, 0)]
        states = states * future.counts[name] + np.where(index.lengths > lag, last, 0)
    full = np.zeros((index.count, future.size(seen), beliefs.shape[1]))
    full[np.arange(index.count), states] = beliefs
    order = [1 + (seen + hidden).index(variable) for variable in future.interface]
    return (
        full.reshape(index.count, *future.shape(seen + hidden)).transpose(0, *order).reshape(index.count, -1)
    )


def _moments(model: DiscreteModel, answers: Answers, name: str, age: int, steps: int) -> Sequence[Floats]:
    """The mean and covariance of a continuous node: a mixture over its parents' states."""
    structure = model._network.structure
    dims = model._network.nodes[name].distribution.dims or 1
    mean, cov = np.empty((answers.rows, dims)), np.empty((answers.rows, dims, dims))
    phases = np.minimum(age + np.arange(answers.rows) % steps, structure.lags)
    for phase in range(age, structure.lags + 1):
        key = next(family.key for family in structure.slices[phase] if family.node == name)
        means, covs = model._network.laws[key].moments()
        rows = phases == phase
        weights = answers.tables[family_axes(structure, phase, name)][rows]
        centred = means - means.mean(axis=0)  # keeps the digits of data far from zero
        shift = weights @ centred
        mean[rows] = shift + means.mean(axis=0)
        apart = centred - shift[:, None]
        cov[rows] = np.tensordot(weights, covs, 1) + np.einsum("rs,rsi,rsj->rij", weights, apart, apart)
    return mean, cov
