"""Published fits of real series."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import undertow as ut


@pytest.fixture(scope="module")
def read(shared):
    return lambda name: pd.read_csv(shared / "data" / f"{name}.csv")


@pytest.fixture(scope="module")
def case(shared):
    everything = json.loads((shared / "data/references.json").read_text())
    return lambda series, name: next(each for each in everything[series]["cases"] if each["name"] == name)


@pytest.mark.parametrize("states", [2, 3, 4])
@pytest.mark.parametrize("start", ["free", "stationary"])
def test_earthquakes(read, case, states, start):
    fit = ut.HMM.learn(read("earthquakes")["count"], states, emission=ut.Poisson, start=start)
    found = case("earthquakes", f"poisson{states}_{start}")
    published, reproduced = found["published"], found["reproduced"]
    assert fit.converged and fit.log_likelihood > published["loglik"] - 1e-4
    assert fit.log_likelihood == approx(reproduced.get("loglik") or reproduced["best_loglik"], abs=1e-4)
    assert fit.model.emission.rate == approx(reproduced["rates"], abs=5e-3)
    assert fit.model.log_likelihood(read("earthquakes")["count"]) == approx(fit.log_likelihood, abs=1e-9)
    if "aic" in published:
        assert (fit.aic, fit.bic) == approx((published["aic"], published["bic"]), abs=1e-3)
    if "viterbi_1_based" in reproduced:
        path = fit.model.decode(read("earthquakes")["count"]).states + 1
        assert "".join(map(str, path)) == reproduced["viterbi_1_based"]


def test_bic_picks_three_states_for_earthquakes_and_leaves_the_year_out(read):
    fit = ut.HMM.learn(read("earthquakes"), range(1, 5), start="stationary")
    assert list(fit.candidates) == [1, 2, 3, 4] and len(fit.model.start) == 3
    assert {name: type(law) for name, law in fit.model.emission.items()} == {"count": ut.Poisson}
    assert "700.976" in fit.summary()


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("series", "column", "name"),
    [
        ("speed", "rt", "gauss2"),
        ("geyser", "waiting", "gauss2"),
        ("geyser", "waiting", "gauss3"),
        ("sp500_weekly", "weekly_return", "gauss2"),
    ],
)
def test_gaussian_series(read, case, series, column, name, seed):
    expected = case(series, name)["reproduced"]
    fit = ut.HMM.learn(read(series)[column], len(expected["means"]), rng=seed)
    assert fit.converged and fit.log_likelihood == approx(expected["loglik"], abs=1e-5)
    assert fit.model.emission.mean == approx(expected["means"], rel=1e-3)
    assert fit.model.emission.sd == approx(expected["sds"], rel=1e-3)


def test_speed_in_three_sequences(read, case):
    data = ut.Sequences(read("speed"), by="series")
    fit = ut.HMM.learn(data, 2, emission={"rt": ut.Gaussian})
    assert fit.log_likelihood == approx(case("speed", "gauss2_three_sequences")["reproduced"]["loglik"], abs=1e-5)
    given = case("speed", "mixed_fixed_parameters")
    model, right = given["model"], np.array(given["model"]["p_correct"])
    emission = {"rt": ut.Gaussian(model["means"], model["sds"]), "corr": ut.Categorical(np.c_[1 - right, right])}
    assert ut.HMM(model["start"], model["transition"], emission).log_likelihood(data) == approx(
        given["published"]["loglik"]
    )


def test_speed_with_a_covariate(read, case):
    data = read("speed").assign(z=lambda frame: (frame.Pacc - frame.Pacc.mean()) / frame.Pacc.std())
    fit, expected = (
        ut.HMM.learn(data[["rt", "z"]], 2, covariates="z[t-1]"),
        case("speed", "gauss2_covariate")["reproduced"],
    )
    logit = fit.model.transition
    assert fit.log_likelihood == approx(expected["loglik"], abs=1e-5)
    assert logit.intercept @ [-1, 1] == approx(expected["a"], abs=1e-3)
    assert logit.coefficients[..., 0] @ [-1, 1] == approx(expected["b"], abs=1e-3)
    mixed = ut.HMM.learn(data[["rt", "corr", "Pacc"]], 2, covariates="Pacc[t-1]", starts=4)
    assert mixed.log_likelihood == approx(case("speed", "mixed_covariate")["reproduced"]["loglik"], abs=1e-5)


def test_lambda_phage(read, case):
    bases, expected = read("lambda_phage"), case("lambda_phage", "categorical2")["reproduced"]
    fit = ut.HMM.learn(bases, 2)
    assert fit.log_likelihood == approx(expected["loglik"], abs=1e-4)
    changes = np.flatnonzero(np.diff(fit.model.decode(bases).states)) + 1
    assert changes.tolist() == expected["viterbi_new_segment_starts_0_based"]


def test_elk(read, case):
    frame = read("elk").assign(z=lambda f: (f.dist_water - f.dist_water.mean()) / f.dist_water.std())
    data, found = ut.Sequences(frame, by="id"), case("elk", "gamma_vonmises_covariate")
    given, expected, switch = found["model"], found["reproduced"], 1 - np.eye(2)
    logit = ut.Logit(switch * np.c_[given["a"]], (switch * np.c_[given["b"]])[..., None], "z")
    emission = {
        "step_km": ut.Gamma(given["step_mean"], given["step_sd"], given["zero_mass"]),
        "angle": ut.VonMises(given["angle_mean"], given["concentration"]),
    }
    model = ut.HMM(given["start"], logit, emission)
    assert model.log_likelihood(data) == approx(expected["loglik_at_published_parameters"], abs=1e-6)
    kinds = {"step_km": ut.Gamma, "angle": ut.VonMises}
    for fit in (model.fit(data), ut.HMM.learn(data, 2, emission=kinds, covariates="dist_water", starts=4)):
        assert fit.converged and fit.log_likelihood == approx(expected["max_loglik"], abs=1e-5)
        assert fit.model.emission["step_km"].mean == approx(expected["step_mean"], abs=1e-3)


def test_switching_autoregression_equals_statsmodels(read):
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    growth = read("hamilton_gnp").growth.to_numpy()
    fit = ut.HMM.learn(growth, 2, emission=ut.Regression.of(lags=1), tied="sd", start="stationary", starts=8)
    law, rival = fit.model.emission, MarkovRegression(growth[1:], 2, exog=growth[:-1])
    theirs = rival.smooth([*fit.model.transition[:, 0], *law.intercept, *law.coefficients[:, 0], law.sd[0] ** 2])
    assert fit.converged and fit.log_likelihood == approx(theirs.llf, abs=1e-8)
    assert np.abs(rival.score(theirs.params)).max() < 1e-3
    errors = fit.standard_errors
    ours = [*errors["transition"][:, 0], *errors["intercept"], *errors["coefficients"][:, 0]]
    assert ours == approx(np.sqrt(np.diag(np.linalg.inv(-rival.hessian(theirs.params))))[:6], rel=1e-2)
