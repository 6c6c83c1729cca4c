"""The Kalman verbs beyond the main grid, at odd sizes: on ragged sequences, and with single cells missing."""

from functools import partial

import numpy as np

import undertow as ut
from benchmarks.harness import Case, assert_close
from benchmarks.kalman_rivals import dynamax_job, random_model, simulate, statsmodels_job, statsmodels_smoothers
from benchmarks.suites.kalman import same_states, states_job

TABLE, STEPS = "Kalman, every verb", 7


def with_dynamax(model, sequences, verb):
    """Padded. The filter needs no mask, so there it shares covariances."""
    lengths = np.array(list(map(len, sequences)))
    present = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full((*present.shape, sequences[0].shape[1]), 0.0 if verb == "filter" else np.nan)
    padded[present] = np.concatenate(sequences)

    def check(ours, name, theirs):
        same_states(ours, name, [[np.asarray(part)[present] for part in theirs[0]]] if name == "dynamax" else theirs)

    return {"dynamax": dynamax_job(model, padded, verb)}, check


def verb_cases(row, model, sequences):
    data = ut.Sequences(sequences)
    for verb in ("smooth", "filter"):
        rivals, check = with_dynamax(model, sequences, verb) if len(sequences) > 1 else ({}, same_states)
        rivals["statsmodels"] = statsmodels_job(model, sequences, verb)
        yield Case(TABLE, row, verb, states_job(getattr(model, verb), data), rivals, check)

    def case(verb, ours, theirs, check):
        return Case(TABLE, row, verb, ours, {"statsmodels": theirs}, lambda a, _, b: check(a, b))

    score = statsmodels_job(model, sequences, "score")
    yield case("score", partial(model.log_likelihood, data), score, partial(assert_close, tolerance=1e-6))

    smoothers = statsmodels_smoothers(model, sequences, covariances=False)
    yield case(
        "decode",
        partial(model.decode, data),
        lambda: [each.smooth().smoothed_state.T for each in smoothers],
        lambda ours, theirs: assert_close(ours.states, np.concatenate(theirs), 1e-5),
    )

    def innovations():
        filtered = [each.filter() for each in smoothers]
        return [x.forecasts_error.T / np.sqrt(x.forecasts_error_cov.diagonal()) for x in filtered]

    def same_residuals(ours, theirs):
        ours = ours["observation"].reshape(len(data.index), -1)
        whole = ~np.isnan(ours).any(axis=1)  # statsmodels moves the cells of a row that lacks some
        assert_close(ours[whole], np.concatenate(theirs)[whole], 1e-5)

    yield case("residuals", partial(model.residuals, data), innovations, same_residuals)

    blank = np.full((STEPS, sequences[0].shape[1]), np.nan)
    longer = statsmodels_smoothers(model, [np.vstack([each, blank]) for each in sequences])
    yield case(
        "forecast",
        partial(model.forecast, data, STEPS),
        lambda: [each.filter().forecasts[:, -STEPS:].T for each in longer],
        lambda ours, theirs: assert_close(ours["observation"].mean, np.concatenate(theirs), 1e-5),
    )

    drawers, mean = [each.simulation_smoother(simulation_output=1) for each in smoothers], model.smooth(data).mean

    def alike(ours, theirs, centre=0):
        assert_close((ours["state"] - centre).std() / (np.concatenate(theirs) - centre).std(), 1, 0.1)

    yield case(
        "draw",
        partial(model.sample, given=data, rng=0),
        lambda: [each.simulate() or each.simulated_state.T for each in drawers],
        partial(alike, centre=mean),
    )
    if len(sequences) == 1 and not np.isnan(sequences[0]).any():
        rows = len(sequences[0])
        yield case("simulate", partial(model.sample, rows, rng=0), lambda: [smoothers[0].simulate(rows)[1]], alike)


def cases():
    for states, outputs in ((3, 1), (11, 5)):
        rng = np.random.default_rng(states)
        model = random_model(states, outputs, rng)
        long = simulate(model, 1, 10_007, rng)[0]
        yield from verb_cases(f"{states} states, long", model, [long])
        yield from verb_cases(
            f"{states} states, cells missing", model, [np.where(rng.random(long.shape) < 0.1, np.nan, long)]
        )
        ragged = [each[: rng.integers(5, 62)] for each in simulate(model, 1009, 61, rng)]
        yield from verb_cases(f"{states} states, 1,009 ragged", model, ragged)
